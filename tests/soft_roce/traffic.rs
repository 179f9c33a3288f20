//! Two hosts, played by two processes, with checked messages flowing from the first to the second.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use plugin_loader::ranks::{self, Group, Launch, PARENT, Rank};
use plugin_loader::{Backoff, Buffer, Plugin, Source, logger};
use serde::{Deserialize, Serialize};

use crate::guest::{PATIENCE, packets};

/// Message `n` has the size at `n % 5`: inline, eager and written in place.
const SIZES: [usize; 5] = [8, 3000, 100_001, 70, 300_000];
const SLOT: usize = 1 << 19;
const DEPTH: usize = 4;
/// Enough messages that most were posted after the round began.
const ROUND: usize = 20;
/// The packets of 4 KiB that a round takes.
const ROUND_PACKETS: u64 = 400;

#[derive(Serialize, Deserialize)]
enum Order {
    Report,
    Pause,
}

/// What a host has seen so far.
#[derive(Serialize, Deserialize)]
pub struct Report {
    messages: usize,
    pub failed: bool,
    lines: Vec<logger::Line>,
}

impl Report {
    fn new(messages: usize, failed: bool) -> Self {
        Self {
            messages,
            failed,
            lines: logger::lines(),
        }
    }

    /// How many warnings hold all of `parts`.
    pub fn warnings(&self, parts: &[&str]) -> usize {
        let warnings = self.lines.iter().filter(|line| line.level == logger::WARN);
        warnings.filter(|line| holds(line, parts)).count()
    }

    /// Whether a line of any level holds all of `parts`.
    pub fn logged(&self, parts: &[&str]) -> bool {
        self.lines.iter().any(|line| holds(line, parts))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} messages, failed: {}", self.messages, self.failed)?;
        self.lines
            .iter()
            .try_for_each(|line| writeln!(f, "{}", line.text))
    }
}

fn holds(line: &logger::Line, parts: &[&str]) -> bool {
    parts.iter().all(|part| line.text.contains(part))
}

/// Two ranks of the calling test, with the even and the odd devices. Call it first: in a rank it
/// does not return.
pub fn hosts() -> Launch {
    ranks::enter::<()>(|rank| {
        let Err(error) = run(rank);
        // The plugin's own errors are for the test to judge. Wrong bytes are not.
        if plugin_loader::Code::of(&error).is_none() {
            return Err(error);
        }
        loop {
            rank.recv::<Order>(PARENT)?;
            rank.send(PARENT, Report::new(0, true))?;
        }
    });
    Launch::this_test(2)
        .rank_env(0, "NCCL_IB_HCA", "rxe0,rxe2")
        .rank_env(1, "NCCL_IB_HCA", "rxe1,rxe3")
        .input(Devices::from([vec![0], vec![0]]))
        .deadline(10 * PATIENCE)
}

/// The input of [`hosts`]: for each, its device or the devices that it fuses.
pub type Devices = [Vec<usize>; 2];

fn run(rank: &Rank) -> Result<Infallible> {
    let context = Plugin::load(&Source::own()?, None)?.init()?;
    let device = match rank.input::<Devices>()?[rank.index()].as_slice() {
        [device] => *device,
        members => context.plugin().make_vdevice(members)?,
    };
    let sender = (rank.index() == 0).then(|| rank.connect(&context, device, 1));
    let receiver = (rank.index() == 1).then(|| rank.accept(&context, device, 0));
    let (sender, receiver) = (sender.transpose()?, receiver.transpose()?);
    let comm = sender
        .as_deref()
        .or(receiver.as_deref())
        .context("a third rank")?;
    let buffer = Buffer::new(DEPTH * SLOT)?;
    let region = comm.register(&buffer)?;
    let place = |n: usize| n % DEPTH * SLOT..n % DEPTH * SLOT + SIZES[n % SIZES.len()];
    let (mut requests, mut done, mut filled) = (VecDeque::new(), 0, 0);
    let (mut paused, mut backoff) = (false, Backoff::default());
    loop {
        let next = done + requests.len();
        if requests.len() < DEPTH && !paused {
            if sender.is_some() && filled == next {
                buffer.fill(place(next), next as u64);
                filled += 1;
            }
            let span = region.span(place(next));
            requests.extend(match (&sender, &receiver) {
                (Some(comm), _) => comm.isend(span, 0)?,
                (_, comm) => comm.as_ref().context("no comm")?.irecv(&[(span, 0)])?,
            });
        }
        let oldest = requests.front_mut().map(|request| comm.test(request));
        if let Some(result) = oldest.transpose()?.flatten() {
            ensure!(
                result.size() == place(done).len(),
                "message {done} has another size"
            );
            if receiver.is_some() {
                buffer.verify(place(done), done as u64)?;
            }
            // A buffer that is done with must be neither read nor written again.
            buffer.set(place(done), 0xee);
            requests.pop_front();
            done += 1;
            backoff.reset();
        } else {
            backoff.pause();
        }
        match rank.try_recv(PARENT)? {
            None => continue,
            Some(order) => paused |= matches!(order, Order::Pause),
        }
        rank.send(PARENT, Report::new(done, false))?;
    }
}

/// Running [`hosts`]. Dropping it ends them.
pub struct Traffic(pub Group);

impl Traffic {
    pub fn start(hosts: &Launch) -> Result<Self> {
        hosts.spawn().map(Self)
    }

    pub fn report(&mut self, host: usize) -> Result<Report> {
        self.0.send(host, Order::Report)?;
        self.0.recv(host)
    }

    pub fn either_logged(&mut self, text: &str) -> Result<bool> {
        Ok(self.report(0)?.logged(&[text]) || self.report(1)?.logged(&[text]))
    }

    /// Stops the sender from posting, so that the receiver only waits.
    pub fn pause(&mut self) -> Result<()> {
        self.0.send(0, Order::Pause)?;
        self.0.recv::<Report>(0).map(drop)
    }

    /// Asks `host` until its report is `good`.
    pub fn until(&mut self, host: usize, good: impl Fn(&Report) -> bool) -> Result<Report> {
        let start = Instant::now();
        loop {
            let report = self.report(host)?;
            if good(&report) {
                return Ok(report);
            }
            if report.failed || start.elapsed() > PATIENCE {
                bail!("host {host} did not get there: {report}");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Waits for a round of messages, and returns which of rxe1 and rxe3 carried a share of it.
    fn round(&mut self) -> Result<[bool; 2]> {
        let before = [packets(1)?, packets(3)?];
        let first = self.report(1)?.messages;
        let last = self.until(1, |now| now.messages >= first + ROUND)?.messages;
        let share = ROUND_PACKETS * (last - first) as u64 / ROUND as u64 / 5;
        Ok([packets(1)? - before[0], packets(3)? - before[1]].map(|count| count >= share))
    }

    /// Waits until the messages flow over exactly these rails; over none means TCP.
    pub fn flows_over(&mut self, rails: [bool; 2]) -> Result<()> {
        let start = Instant::now();
        loop {
            let used = self.round()?;
            if used == rails {
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                bail!(
                    "rails {used:?} are used, not {rails:?}: {}",
                    self.report(0)?
                );
            }
        }
    }
}

pub const FIRST_RAIL: [bool; 2] = [true, false];
pub const SECOND_RAIL: [bool; 2] = [false, true];
pub const BOTH_RAILS: [bool; 2] = [true, true];
pub const TCP: [bool; 2] = [false, false];
