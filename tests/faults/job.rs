//! The test's side of its ranks.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use plugin_loader::Handle;
use plugin_loader::logger::{Line, WARN};
use plugin_loader::ranks::{Group, Launch};
use plugin_loader::usage::Usage;

use crate::agent::{Order, Progress};
use crate::site::{HOSTS, Site};
use crate::stream::Sizes;

/// For anything that should take a moment. It is far below the default peer time-out.
pub const PATIENCE: Duration = Duration::from_secs(15);
/// `RUSTNET_CORES` for no workers, and for two.
pub const POOLS: [&str; 2] = ["2", "4"];

/// A rank, and the number of one of its comms.
pub type Comm = (usize, usize);

pub struct Job {
    pub group: Group,
    ranks: Vec<Seen>,
    /// The two ends of each connection that should work.
    pairs: Vec<(Comm, Comm)>,
}

#[derive(Default)]
struct Seen {
    comms: Vec<Progress>,
    log: Vec<Line>,
    usage: Option<Usage>,
    pause: Duration,
    /// It is stopped or dead.
    absent: bool,
}

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

/// Fails unless `text` has every one of `parts`.
pub fn mentions(text: &str, parts: &[&str]) -> Result<()> {
    let missing: Vec<_> = parts.iter().filter(|part| !text.contains(**part)).collect();
    ensure!(missing.is_empty(), "{missing:?} is missing from: {text}");
    Ok(())
}

impl Site {
    /// Ranks without privileges, on hosts named `host-a` and `host-b`. Those on the first have
    /// workers and the others have none.
    pub fn ranks(&self, count: usize) -> Launch {
        self.ranks_on(count, |rank| rank % 2)
    }

    /// The same, with each rank on the host that `place` gives it.
    pub fn ranks_on(&self, count: usize, place: impl Fn(usize) -> usize) -> Launch {
        let hosts: Vec<_> = (0..count).map(|rank| HOSTS[place(rank)]).collect();
        self.ranks_at(&hosts).env("NCCL_SOCKET_IFNAME", "eth")
    }

    /// A rank on each of `hosts`, with no filter on its interfaces.
    pub fn ranks_at(&self, hosts: &[&str]) -> Launch {
        let launch = Launch::this_test(hosts.len()).deadline(seconds(120.0));
        let launch = launch.env_remove("NCCL_SOCKET_IFNAME");
        hosts.iter().enumerate().fold(launch, |launch, (rank, &host)| {
            let script = format!(r#"hostname host-{host}; exec setpriv --bounding-set=-all --inh-caps=-all "$0" "$@""#);
            let prefix = ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-ec", &script];
            launch.prefix(rank, prefix).rank_env(rank, "RUSTNET_CORES", POOLS[usize::from(host == HOSTS[0])])
        })
    }
}

impl Job {
    /// Starts `count` ranks, each with a communicator.
    pub fn start(launch: &Launch, count: usize) -> Result<Self> {
        let ranks = (0..count).map(|_| Seen::default()).collect();
        let mut job = Self {
            group: launch.spawn()?,
            ranks,
            pairs: Vec::new(),
        };
        job.order_all(|| Order::Init { traffic_class: -1 })?;
        Ok(job)
    }

    /// Two ranks with traffic flowing both ways on device 0. Rank 0 dialled.
    pub fn flowing(launch: &Launch, sizes: Sizes) -> Result<Self> {
        let mut job = Self::start(launch, 2)?;
        job.both_ways(0, sizes)?;
        Ok(job)
    }

    pub fn both_ways(&mut self, device: usize, sizes: Sizes) -> Result<()> {
        self.join((0, device), (1, device), sizes)?;
        self.flows()?;
        self.join((1, device), (0, device), sizes)?;
        self.flows()
    }

    /// Returns the handles that the order made.
    pub fn order(&mut self, rank: usize, order: Order) -> Result<Vec<Handle>> {
        self.group.send(rank, order)?;
        self.hear(rank)
    }

    /// Waits for the answer to an order that was sent through `group`.
    pub fn hear(&mut self, rank: usize) -> Result<Vec<Handle>> {
        let status: crate::agent::Status = self.group.recv(rank)?;
        let seen = &mut self.ranks[rank];
        let pauses = status
            .comms
            .iter()
            .filter(|comm| !comm.sends)
            .map(|comm| comm.pause);
        seen.pause = pauses.fold(seen.pause, Duration::max);
        (seen.comms, seen.usage) = (status.comms, status.usage);
        seen.log.extend(status.log);
        Ok(status.handles)
    }

    pub fn order_all(&mut self, order: impl Fn() -> Order) -> Result<()> {
        let present: Vec<_> = (0..self.ranks.len())
            .filter(|&rank| !self.ranks[rank].absent)
            .collect();
        present
            .iter()
            .try_for_each(|&rank| self.group.send(rank, order()))?;
        present
            .iter()
            .try_for_each(|&rank| self.hear(rank).map(drop))
    }

    pub fn listen(
        &mut self,
        (rank, device): (usize, usize),
        sizes: Sizes,
    ) -> Result<(Comm, Handle)> {
        let handle = self
            .order(
                rank,
                Order::Listen {
                    device,
                    sizes,
                    count: 1,
                },
            )?
            .pop();
        let comm = self.newest(rank);
        Ok((
            comm,
            handle.with_context(|| format!("{:?}", self.comm(comm).error))?,
        ))
    }

    pub fn connect(
        &mut self,
        (rank, device): (usize, usize),
        handle: Handle,
        sizes: Sizes,
    ) -> Result<Comm> {
        self.order(
            rank,
            Order::Connect {
                device,
                sizes,
                handle,
            },
        )?;
        Ok(self.newest(rank))
    }

    /// Begins a connection between two pairs of rank and device, which is expected to work.
    pub fn join(
        &mut self,
        from: (usize, usize),
        to: (usize, usize),
        sizes: Sizes,
    ) -> Result<(Comm, Comm)> {
        let (receiver, handle) = self.listen(to, sizes)?;
        let sender = self.connect(from, handle, sizes)?;
        self.expect(sender, receiver);
        Ok((sender, receiver))
    }

    /// Has [`Self::flows`] and [`Self::drain`] cover a connection.
    pub fn expect(&mut self, sender: Comm, receiver: Comm) {
        self.pairs.push((sender, receiver));
    }

    /// The opposite, for the connection of `comm`.
    pub fn excuse(&mut self, comm: Comm) {
        self.pairs.retain(|pair| pair.0 != comm && pair.1 != comm);
    }

    /// Ends every comm and communicator, and starts new communicators.
    pub fn restart(&mut self, traffic_class: i32) -> Result<()> {
        self.pairs.clear();
        // A rank that still tested its receives would warn that the peer has ended them.
        self.order_all(|| Order::Abandon)?;
        self.order_all(|| Order::Finalize)?;
        self.order_all(|| Order::Init { traffic_class })
    }

    pub fn newest(&self, rank: usize) -> Comm {
        (rank, self.ranks[rank].comms.len() - 1)
    }

    pub fn comm(&self, (rank, comm): Comm) -> &Progress {
        &self.ranks[rank].comms[comm]
    }

    /// Sends `SIGSTOP`, `SIGCONT` or `SIGKILL`.
    pub fn signal(&mut self, rank: usize, signal: i32) {
        self.ranks[rank].absent = signal != libc::SIGCONT;
        match signal {
            libc::SIGKILL => self.group.kill(rank),
            _ => self.group.signal(rank, signal),
        }
    }

    pub fn exit(&mut self, rank: usize) -> Result<()> {
        self.ranks[rank].absent = true;
        self.group.send(rank, Order::Exit)
    }

    pub fn last_usage(&self, rank: usize) -> Option<Usage> {
        self.ranks[rank].usage
    }

    /// Watches the ranks until `reached`, and returns how long that took.
    pub fn until(
        &mut self,
        what: &str,
        mut reached: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<Duration> {
        let start = Instant::now();
        loop {
            let late = start.elapsed() > PATIENCE;
            self.order_all(|| Order::Report)?;
            if reached(self).with_context(|| self.story())? {
                return Ok(start.elapsed());
            }
            ensure!(!late, "waited in vain for {what}\n{}", self.story());
            sleep(seconds(0.02));
        }
    }

    /// Waits until every connection that should work is open.
    pub fn opens(&mut self) -> Result<()> {
        let opened = self.until("the comms", |job| {
            let open = |&(from, to): &(Comm, Comm)| job.comm(from).open && job.comm(to).open;
            Ok(job.pairs.iter().all(open))
        });
        opened.map(drop)
    }

    /// Fails if a connection that should work has failed.
    pub fn healthy(&self) -> Result<()> {
        let mut comms = self
            .pairs
            .iter()
            .flat_map(|&(sender, receiver)| [sender, receiver]);
        match comms.find_map(|comm| Some((comm, self.comm(comm).error.as_ref()?))) {
            Some(((rank, comm), error)) => bail!("comm {comm} of rank {rank} failed: {error}"),
            None => Ok(()),
        }
    }

    /// Lets `time` pass, in which nothing may fail.
    pub fn endure(&mut self, time: Duration) -> Result<()> {
        sleep(time);
        self.until("nothing", |job| job.healthy().map(|()| true))
            .map(drop)
    }

    /// Waits until every connection has delivered messages that had not been posted yet.
    pub fn flows(&mut self) -> Result<()> {
        self.order_all(|| Order::Report)?;
        let goals: Vec<_> = self
            .pairs
            .iter()
            .map(|&(from, to)| (to, self.comm(from).posted + 9))
            .collect();
        let reached = |job: &Self| goals.iter().all(|&(to, goal)| job.comm(to).done >= goal);
        self.until("traffic", |job| job.healthy().map(|()| reached(job)))
            .map(drop)
    }

    /// Stops the senders, and waits until each message has arrived.
    pub fn drain(&mut self) -> Result<()> {
        self.order_all(|| Order::Post {
            sends: false,
            receives: true,
        })?;
        let drained = |job: &Self| {
            let mut pairs = job
                .pairs
                .iter()
                .map(|&(from, to)| (job.comm(from), job.comm(to)));
            pairs.all(|(from, to)| from.done == from.posted && to.done == from.posted)
        };
        self.until("the last messages", |job| {
            job.healthy().map(|()| drained(job))
        })
        .map(drop)
    }

    pub fn resume(&mut self) -> Result<()> {
        self.order_all(|| Order::Post {
            sends: true,
            receives: true,
        })?;
        self.flows()
    }

    /// Waits for `comm` to fail, and returns the error.
    pub fn failure(&mut self, comm: Comm) -> Result<String> {
        self.until("an error", |job| Ok(job.comm(comm).error.is_some()))?;
        self.excuse(comm);
        Ok(self.comm(comm).error.clone().unwrap_or_default())
    }

    /// The longest time that a receiver has gone without a message since the last call.
    pub fn pause(&mut self) -> Duration {
        let pauses = self
            .ranks
            .iter_mut()
            .map(|seen| std::mem::take(&mut seen.pause));
        pauses.max().unwrap_or_default()
    }

    pub fn usage(&mut self, rank: usize) -> Result<Usage> {
        self.order(rank, Order::Report)?;
        self.ranks[rank]
            .usage
            .context("it has no descriptor or memory to look with")
    }

    /// The lines of `rank` that have `text`.
    pub fn lines(&self, rank: usize, text: &str) -> Vec<&str> {
        let lines = self.ranks[rank].log.iter().map(|line| &*line.text);
        lines.filter(|line| line.contains(text)).collect()
    }

    pub fn warnings(&self, rank: usize) -> Vec<&str> {
        let warnings = self.ranks[rank]
            .log
            .iter()
            .filter(|line| line.level == WARN);
        warnings.map(|line| &*line.text).collect()
    }

    /// Fails if a rank has replaced a connection or warned of anything.
    pub fn undisturbed(&self) -> Result<()> {
        self.check_alarms(|rank| [self.lines(rank, "reconnect"), self.warnings(rank)].concat())
    }

    /// Fails if one has warned. Ending comms with open receives does replace connections.
    pub fn unwarned(&self) -> Result<()> {
        self.check_alarms(|rank| self.warnings(rank))
    }

    fn check_alarms<'a>(&self, alarms: impl Fn(usize) -> Vec<&'a str>) -> Result<()> {
        let alarms: Vec<_> = (0..self.ranks.len()).flat_map(alarms).collect();
        ensure!(alarms.is_empty(), "{alarms:#?}");
        Ok(())
    }

    /// How often either of two ranks has got a lost connection back.
    pub fn recoveries(&self) -> usize {
        self.lines(0, "reconnected to").len() + self.lines(1, "reconnected to").len()
    }

    /// Waits for `most` recoveries, or on a slow machine for a few.
    pub fn recovers(&mut self, most: usize) -> Result<()> {
        let start = Instant::now();
        for goal in 1..=most {
            if goal > 10 && start.elapsed() > seconds(4.0) {
                break;
            }
            if self.recoveries() < goal {
                self.until("a recovery", |job| {
                    job.healthy().map(|()| job.recoveries() >= goal)
                })?;
            }
        }
        Ok(())
    }

    /// Waits until both hosts send nearly everything by `ethN`, and returns how long that took.
    pub fn settles_on(&mut self, site: &Site, n: usize) -> Result<Duration> {
        let start = Instant::now();
        loop {
            let shares = self.shares(site)?;
            let waited = start.elapsed();
            if shares.iter().all(|share| share[n] > 0.98) {
                return Ok(waited);
            }
            ensure!(
                waited < PATIENCE,
                "traffic is not on eth{n}: {shares:?}\n{}",
                self.story()
            );
        }
    }

    /// For each host, the part of some traffic that it sends by each of its devices.
    fn shares(&mut self, site: &Site) -> Result<[[f64; 2]; 2]> {
        let sent = || ["a0", "a1", "b0", "b1"].map(|port| site.sent(port).unwrap_or(0) as f64);
        let before = sent();
        self.flows()?;
        let after = sent();
        let [a0, a1, b0, b1] = [0, 1, 2, 3].map(|port| after[port] - before[port]);
        Ok([[a0, a1], [b0, b1]].map(|host| host.map(|bytes| bytes / (host[0] + host[1]))))
    }

    /// Repeats `disturb` on another thread while `act` runs.
    pub fn amid(
        &mut self,
        mut disturb: impl FnMut() -> Result<()> + Send,
        act: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (running, ended) = std::sync::mpsc::channel::<()>();
        thread::scope(|scope| {
            let seed = fastrand::u64(..);
            let disturber = scope.spawn(move || {
                fastrand::seed(seed);
                while ended.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                    disturb()?;
                }
                Ok(())
            });
            let outcome = act(self);
            drop(running);
            outcome.and(disturber.join().expect("it panicked"))
        })
    }

    pub fn story(&self) -> String {
        let of_rank = |(rank, seen): (usize, &Seen)| {
            let lines = &seen.log[seen.log.len().saturating_sub(12)..];
            let lines = lines.iter().map(|line| format!("[{rank}] {}\n", line.text));
            let mut comms = Vec::from_iter(seen.comms.iter().enumerate());
            comms.sort_by_key(|(_, comm)| comm.done);
            let slowest = comms.iter().take(8);
            let comms = slowest.map(|(number, comm)| format!("[{rank}] {number}: {comm:?}\n"));
            lines.chain(comms).collect::<String>()
        };
        self.ranks.iter().enumerate().map(of_rank).collect()
    }
}
