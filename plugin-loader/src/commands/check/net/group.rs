//! Tags and grouped receives, for plugins whose `maxRecvs` is above 1.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use plugin_loader::net::{MAX_RECVS, Request};
use plugin_loader::{Buffer, RecvComm, SendComm, wait};

use super::End;
use super::flow::BLANK;
use crate::commands::check::case::{Case, Topic};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Grouped receives, if `maxRecvs` is above 1",
    cases: &[
        Case {
            name: "group/tags",
            rule: "A receive of several buffers is filled by tag, whatever the order of the sends. It is done when all are, and `test` gives every size.",
            consequence: "In all-to-all, ranks get data that was meant for their neighbours.",
            run: |trial| play(trial, 1, |width| vec![(0..width).collect(); 10]),
            ..Case::PAIR
        },
        Case {
            name: "group/run-ahead",
            rule: "One tag may run several messages ahead of the others. Each goes to the oldest free buffer with its tag, or is declined.",
            consequence: "When GPUs that share a NIC drift apart, their messages are swapped or the comm deadlocks.",
            run: |trial| play(trial, 8, varied),
            ..Case::PAIR
        },
        Case {
            name: "group/single",
            rule: "Tags count even when a receive has one buffer.",
            consequence: "Connections that share a comm get each other's data.",
            run: |trial| play(trial, 8, |width| (0..24).map(|n| vec![n % width]).collect()),
            ..Case::PAIR
        },
        Case {
            name: "group/capacity",
            rule: "A comm holds 32 receives of `maxRecvs` buffers each, and a send for every one of those.",
            consequence: "A shared comm stalls under a large all-to-all.",
            run: capacity,
            ..Case::PAIR
        },
    ],
};

/// For each receive, the connections whose buffers it holds.
type Groups = Vec<Vec<usize>>;

fn varied(width: usize) -> Groups {
    let mut random = fastrand::Rng::with_seed(1);
    let group = |_| {
        let mut members: Vec<_> = (0..width).collect();
        random.shuffle(&mut members);
        members.truncate(random.usize(1..=width));
        members
    };
    (0..60).map(group).collect()
}

/// Receives and their messages, each with a place of its own in one buffer.
struct Script {
    groups: Groups,
    width: usize,
    room: usize,
    buffer: Buffer,
}

impl Script {
    fn new(trial: &Trial, room: usize, groups: impl Fn(usize) -> Groups) -> Result<Self> {
        let devices = trial.subject.devices.iter();
        let width = devices.fold(MAX_RECVS, |width, (_, d)| width.min(d.max_recvs as usize));
        trial.skip_unless(width > 1, "maxRecvs is 1")?;
        let groups = groups(width);
        let buffer = Buffer::new(groups.len() * width * room)?;
        Ok(Self {
            groups,
            width,
            room,
            buffer,
        })
    }

    /// A tag is a rank, not an index.
    fn tag(connection: usize) -> i32 {
        1000 + 17 * connection as i32
    }

    /// The bytes of a message, and its seed.
    fn message(&self, group: usize, connection: usize) -> (Range<usize>, u64) {
        let number = group * self.width + connection;
        let sizes = [self.room, 8, 0, self.room / 3, 700.min(self.room)];
        let start = number * self.room;
        (start..start + sizes[number % sizes.len()], number as u64)
    }

    /// The messages of one connection, in order.
    fn messages(&self, connection: usize) -> VecDeque<(Range<usize>, u64)> {
        let groups = self.groups.iter().enumerate();
        let mine = groups.filter(|(_, members)| members.contains(&connection));
        mine.map(|(group, _)| self.message(group, connection))
            .collect()
    }

    /// Sends as the connections of a shared comm do: each tests its own oldest request, and has up
    /// to `ahead` in flight. The last connection always gets the first turn.
    fn send(&self, comm: &SendComm, ahead: usize, test_early: bool) -> Result<()> {
        let region = comm.register(&self.buffer)?;
        let mut waiting: Vec<_> = (0..self.width).map(|n| self.messages(n)).collect();
        for (place, seed) in waiting.iter().flatten() {
            self.buffer.fill(place.clone(), *seed);
        }
        let mut flying: Vec<VecDeque<(Request, Range<usize>)>> =
            waiting.iter().map(|_| VecDeque::new()).collect();
        wait(|| {
            let testing = test_early || waiting.iter().all(VecDeque::is_empty);
            for (connection, (waiting, flying)) in
                waiting.iter_mut().zip(&mut flying).enumerate().rev()
            {
                while flying.len() < ahead
                    && let Some((place, _)) = waiting.front().cloned()
                    && let Some(request) =
                        comm.isend(region.span(place.clone()), Self::tag(connection))?
                {
                    flying.push_back((request, place));
                    waiting.pop_front();
                }
                if testing
                    && let Some((request, place)) = flying.front_mut()
                    && comm.test(request)?.is_some()
                {
                    self.buffer.set(place.clone(), BLANK);
                    flying.pop_front();
                }
            }
            let idle =
                waiting.iter().all(VecDeque::is_empty) && flying.iter().all(VecDeque::is_empty);
            Ok(idle.then_some(()))
        })
    }

    fn receive(&self, comm: &RecvComm, depth: usize) -> Result<()> {
        self.buffer.set(.., BLANK);
        let region = comm.register(&self.buffer)?;
        let (mut flying, mut done) = (VecDeque::new(), 0);
        wait(|| {
            for group in done + flying.len()..self.groups.len().min(done + depth) {
                let part = |&connection: &usize| {
                    let start = self.message(group, connection).0.start;
                    (region.span(start..start + self.room), Self::tag(connection))
                };
                let parts: Vec<_> = self.groups[group].iter().map(part).collect();
                let Some(request) = comm.irecv(&parts)? else {
                    break;
                };
                flying.push_back(request);
            }
            if let Some(request) = flying.front_mut()
                && let Some(result) = comm.test(request)?
            {
                for (&connection, &size) in self.groups[done].iter().zip(result.sizes()) {
                    self.inspect(done, connection, size).with_context(|| {
                        format!("receive {done}, tag {}", Self::tag(connection))
                    })?;
                }
                flying.pop_front();
                done += 1;
            }
            Ok((done == self.groups.len()).then_some(()))
        })
    }

    fn inspect(&self, group: usize, connection: usize, size: usize) -> Result<()> {
        let (place, seed) = self.message(group, connection);
        ensure!(
            size == place.len(),
            "the size is {size}, not {}",
            place.len()
        );
        let rest = place.end..place.start + self.room;
        ensure!(
            self.buffer.find_other(rest, BLANK).is_none(),
            "a write past the message"
        );
        self.buffer.verify(place, seed)
    }
}

fn play(trial: &Trial, ahead: usize, groups: fn(usize) -> Groups) -> Result<()> {
    let script = Script::new(trial, trial.size(128 << 10), groups)?;
    let context = trial.init()?;
    match End::open(trial, &context)? {
        End::Send(comm) => script.send(&comm, ahead, true),
        End::Recv(comm) => script.receive(&comm, 8),
    }
}

fn capacity(trial: &Trial) -> Result<()> {
    let script = Script::new(trial, 2048, |width| vec![(0..width).collect(); 32])?;
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    trial.promptly(
        "posting a full comm's requests before testing a send",
        || match &end {
            End::Send(comm) => script.send(comm, 32, false),
            End::Recv(comm) => script.receive(comm, 32),
        },
    )
}
