//! A stream of checked messages on one comm, driven as NCCL's progress thread does it: several
//! requests in flight, and only the oldest tested.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plugin_loader::net::{Comm, Request};
use plugin_loader::{Backoff, Buffer, RecvComm, Region, SendComm, wait_for};

/// What memory holds wherever no message should be.
pub const BLANK: u8 = 0xee;
/// Blank bytes on each side of a message.
const MARGIN: usize = 256;

/// The messages that both ends agree on.
#[derive(Clone)]
pub struct Plan {
    pub sizes: Vec<usize>,
    /// How much larger than its message each receive is.
    pub slack: usize,
    /// Requests in flight.
    pub depth: usize,
    /// Sets the contents apart from other flows'.
    pub seed: u64,
}

impl Plan {
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        Self {
            sizes: sizes.into_iter().collect(),
            slack: 0,
            depth: 8,
            seed: 0,
        }
    }

    /// A few messages, to see that a connection works.
    pub fn brief() -> Self {
        Self::new([8, 1000, 60_000])
    }

    /// `count` messages of up to `largest` bytes, with every magnitude as likely as another.
    pub fn mixed(count: usize, largest: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(count as u64);
        Self::new((0..count).map(|_| {
            let limit = largest >> random.u32(..=largest.max(1).ilog2());
            random.usize(limit / 2..=limit)
        }))
    }

    pub fn seeded(self, seed: usize) -> Self {
        let seed = seed as u64;
        Self { seed, ..self }
    }

    fn slots(&self) -> usize {
        self.depth.min(self.sizes.len()).max(1)
    }

    fn stride(&self) -> usize {
        self.sizes.iter().max().unwrap_or(&0) + self.slack + 3 * MARGIN
    }

    /// The bytes of memory that a flow needs.
    pub fn memory(&self) -> usize {
        self.slots() * self.stride()
    }
}

enum Side<'a> {
    Send(&'a SendComm),
    Recv(&'a RecvComm),
}

/// One end of a [`Plan`] under way. Every buffer is checked and then blanked as soon as its request
/// is done, so that early completions and late or stray writes show.
pub struct Flow<'a> {
    side: Side<'a>,
    plan: Plan,
    stride: usize,
    buffer: Buffer,
    region: Region,
    requests: VecDeque<Request>,
    /// How many messages have had their buffer made ready, and how many are done.
    prepared: usize,
    done: usize,
}

impl<'a> Flow<'a> {
    pub fn sending(comm: &'a SendComm, plan: &Plan) -> Result<Self> {
        Self::new(Side::Send(comm), plan, Buffer::new(plan.memory())?)
    }

    pub fn receiving(comm: &'a RecvComm, plan: &Plan) -> Result<Self> {
        Self::new(Side::Recv(comm), plan, Buffer::new(plan.memory())?)
    }

    /// This rank's part in `plan`, in `buffer`, which must hold [`Plan::memory`] bytes.
    pub fn in_buffer(end: &'a super::End, plan: &Plan, buffer: Buffer) -> Result<Self> {
        match end {
            super::End::Send(comm) => Self::new(Side::Send(comm), plan, buffer),
            super::End::Recv(comm) => Self::new(Side::Recv(comm), plan, buffer),
        }
    }

    fn new(side: Side<'a>, plan: &Plan, buffer: Buffer) -> Result<Self> {
        buffer.set(.., BLANK);
        Ok(Self {
            region: side.comm().register(&buffer)?,
            side,
            plan: plan.clone(),
            stride: plan.stride(),
            buffer,
            requests: VecDeque::new(),
            prepared: 0,
            done: 0,
        })
    }

    /// How many messages are done.
    pub fn done(&self) -> usize {
        self.done
    }

    /// How many requests are outstanding.
    pub fn in_flight(&self) -> usize {
        self.requests.len()
    }

    pub fn finished(&self) -> bool {
        self.done == self.plan.sizes.len()
    }

    /// Where message `index` lies. Its alignment varies.
    fn place(&self, index: usize) -> Range<usize> {
        let start = index % self.plan.slots() * self.stride + MARGIN + index * 37 % MARGIN;
        start..start + self.plan.sizes[index]
    }

    fn surroundings(&self, index: usize) -> Range<usize> {
        let place = self.place(index);
        place.start - MARGIN..place.end + self.plan.slack + MARGIN
    }

    fn seed(&self, index: usize) -> u64 {
        (self.plan.seed << 24) + index as u64
    }

    /// Posts requests until the plugin declines or the plan's depth is reached. True if any was.
    pub fn post(&mut self) -> Result<bool> {
        let before = self.requests.len();
        let end = self.plan.sizes.len().min(self.done + self.plan.depth);
        for index in self.done + before..end {
            let place = self.place(index);
            if self.prepared == index {
                self.prepared += 1;
                if let Some(earlier) = index.checked_sub(self.plan.slots()) {
                    self.untouched(self.surroundings(earlier))?;
                }
                if let Side::Send(_) = self.side {
                    self.buffer.fill(place.clone(), self.seed(index));
                }
            }
            let request = match self.side {
                Side::Send(comm) => comm.isend(self.region.span(place), 0)?,
                Side::Recv(comm) => {
                    let room = self.region.span(place.start..place.end + self.plan.slack);
                    comm.irecv(&[(room, 0)])?
                }
            };
            let Some(request) = request else { break };
            self.requests.push_back(request);
        }
        Ok(self.requests.len() > before)
    }

    /// Posts what it can and tests the oldest request. True if anything happened.
    pub fn poll(&mut self) -> Result<bool> {
        let posted = self.post()?;
        let Some(request) = self.requests.front_mut() else {
            return Ok(posted);
        };
        let Some(done) = self.side.comm().test(request)? else {
            return Ok(posted);
        };
        let (index, place) = (self.done, self.place(self.done));
        self.inspect(index, done.size())
            .with_context(|| format!("message {index}, of {} bytes", place.len()))?;
        self.requests.pop_front();
        self.done += 1;
        Ok(true)
    }

    fn inspect(&self, index: usize, reported: usize) -> Result<()> {
        let place = self.place(index);
        ensure!(reported == place.len(), "test gave its size as {reported}");
        if let Side::Recv(_) = self.side {
            self.buffer.verify(place.clone(), self.seed(index))?;
        }
        self.buffer.set(place.clone(), BLANK);
        match self.buffer.find_other(self.surroundings(index), BLANK) {
            Some(at) => bail!(
                "a stray write at offset {} from its start",
                at as isize - place.start as isize
            ),
            None => Ok(()),
        }
    }

    fn untouched(&self, range: Range<usize>) -> Result<()> {
        ensure!(
            self.buffer.find_other(range, BLANK).is_none(),
            "a buffer was written after its request was done"
        );
        Ok(())
    }

    /// Fails if anything was written since the last request was done.
    pub fn still_blank(&self) -> Result<()> {
        self.untouched(0..self.buffer.len())
    }

    /// Polls until `enough` holds or every message is done.
    pub fn run_until(&mut self, mut enough: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        let mut backoff = Backoff::default();
        while !self.finished() && !enough(self)? {
            match self.poll()? {
                true => backoff.reset(),
                false => backoff.pause(),
            }
        }
        Ok(())
    }

    /// Polls for `time`, or until every message is done.
    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        let step = || self.poll().map(|_| self.finished().then_some(()));
        wait_for(time, step).map(drop)
    }

    /// Polls until every message is done.
    pub fn run(&mut self) -> Result<()> {
        self.run_until(|_| Ok(false))
    }

    /// Polls until every message is done, and deregisters.
    pub fn finish(mut self) -> Result<()> {
        self.run()?;
        self.deregister().map(drop)
    }

    /// Calls `deregMr` whatever is outstanding, and gives up the memory.
    pub fn deregister(self) -> Result<Buffer> {
        self.region.deregister()?;
        Ok(self.buffer)
    }
}

impl Side<'_> {
    fn comm(&self) -> &Comm {
        match self {
            Self::Send(comm) => comm,
            Self::Recv(comm) => comm,
        }
    }
}

/// Polls `flows` in turn until all are finished.
pub fn finish_all(flows: &mut [Flow]) -> Result<()> {
    let mut backoff = Backoff::default();
    while !flows.iter().all(Flow::finished) {
        let poll = |busy, flow: &mut Flow| anyhow::Ok(flow.poll()? || busy);
        match flows.iter_mut().try_fold(false, poll)? {
            true => backoff.reset(),
            false => backoff.pause(),
        }
    }
    Ok(())
}
