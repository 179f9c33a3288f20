//! The traffic of one turn, the same for every contender.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use plugin_loader::Buffer;
use serde::{Deserialize, Serialize};

use crate::commands::data::Corpus;

/// Requests in flight, and slots in a buffer: what NCCL has on one connection.
pub const DEPTH: usize = 8;
/// How long a worker waits for anything to happen.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pattern {
    /// Side 1 answers each message with one of the same size.
    PingPong,
    /// Side 0 sends as fast as it can.
    Stream,
    /// A ping-pong, while side 0 streams through another comm.
    Loaded,
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PingPong => "ping-pong",
            Self::Stream => "stream",
            Self::Loaded => "ping-pong beside a stream",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Turn {
    pub pattern: Pattern,
    pub size: usize,
    pub warm_up: Duration,
    pub time: Duration,
}

impl Turn {
    fn echoes(self) -> bool {
        self.pattern != Pattern::Stream
    }
}

/// The timed part of a turn.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Messages, or round trips.
    pub count: u64,
    pub wall: Duration,
    pub cpu: Duration,
    /// Bytes that arrived through the other comm of [`Pattern::Loaded`].
    pub load: usize,
}

impl Sample {
    pub fn rate(&self) -> f64 {
        self.count as f64 / self.wall.as_secs_f64()
    }
}

/// One side's memory for a turn. Message `n` goes from slot `n % count` to the same slot.
pub struct Slots {
    pub outgoing: Buffer,
    pub incoming: Buffer,
    pub size: usize,
    count: usize,
    corpus: Arc<Corpus>,
}

impl Slots {
    pub fn new(turn: Turn, side: usize, count: usize, corpus: &Arc<Corpus>) -> Result<Self> {
        let slots = Self {
            outgoing: Buffer::new(count * turn.size)?,
            incoming: Buffer::new(count * turn.size)?,
            size: turn.size,
            count,
            corpus: corpus.clone(),
        };
        if side == 0 || turn.echoes() {
            for slot in 0..count {
                corpus.fill(&slots.outgoing, slots.range(slot), slot as u64);
            }
        }
        Ok(slots)
    }

    pub fn range(&self, message: usize) -> std::ops::Range<usize> {
        let start = message % self.count * self.size;
        start..start + self.size
    }
}

/// A path each way. A message is full, or empty to mark the end of a phase.
pub trait Wire {
    /// Returns once the message is on its way.
    fn send(&mut self, full: bool) -> Result<()>;
    /// Waits for the next message, and says whether it is full.
    fn receive(&mut self) -> Result<bool>;
    /// How many messages have been received, empty ones included.
    fn received(&self) -> usize;
}

/// One side's part in a turn, over one wire.
pub struct Exchange<'a, W> {
    pub wire: W,
    pub slots: &'a Slots,
    pub turn: Turn,
    pub side: usize,
}

impl<W: Wire> Exchange<'_, W> {
    /// Opens windows and fills caches, then wipes what arrived so that only later data can pass.
    /// Side 0 is let go once `ready` has returned on side 1.
    pub fn warm_up(&mut self, ready: impl FnOnce()) -> Result<()> {
        self.phase(Some(self.turn.warm_up))?;
        if self.receives() {
            self.slots.incoming.set(.., 0xa5);
        }
        ready();
        self.end().map(drop)
    }

    /// Returns when side 1 has everything that was sent, with how much more that was.
    pub fn end(&mut self) -> Result<u64> {
        self.phase(None)
    }

    /// The timed part. Side 0 returns when side 1 has everything.
    pub fn run(&mut self) -> Result<u64> {
        self.phase(Some(self.turn.time))
    }

    /// Checks what the last messages of [`run`](Self::run), `count` in all, left in their slots.
    pub fn verify(&self, count: u64) -> Result<()> {
        if !self.receives() {
            return Ok(());
        }
        let full = (0..self.wire.received() - 1).rev().take(count as usize);
        for message in full.take(self.slots.count) {
            let seed = (message % self.slots.count) as u64;
            let checked =
                self.slots
                    .corpus
                    .verify(&self.slots.incoming, self.slots.range(message), seed);
            checked.context("wrong data arrived")?;
        }
        Ok(())
    }

    fn receives(&self) -> bool {
        self.side == 1 || self.turn.echoes()
    }

    /// Full messages for `time`, then an empty one each way.
    fn phase(&mut self, time: Option<Duration>) -> Result<u64> {
        let (wire, echo) = (&mut self.wire, self.turn.echoes());
        let mut count = 0;
        if self.side == 1 {
            while wire.receive()? {
                count += 1;
                if echo {
                    wire.send(true)?;
                }
            }
            wire.send(false)?;
            return Ok(count);
        }
        let start = Instant::now();
        // Reading the clock must stay a small part of the time that a small message takes.
        let batch = if self.turn.size <= 4096 { 16 } else { 1 };
        while time.is_some_and(|time| count == 0 || start.elapsed() < time) {
            for _ in 0..batch {
                wire.send(true)?;
                ensure!(!echo || wire.receive()?, "an answer came empty");
            }
            count += batch;
        }
        wire.send(false)?;
        ensure!(!wire.receive()?, "a message came that was never sent");
        Ok(count)
    }
}

/// Polls as NCCL's proxy thread does, which yields after a pass that achieved nothing.
pub fn spin<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut since = None;
    loop {
        for _ in 0..1024 {
            match poll()? {
                Some(value) => return Ok(value),
                None => thread::yield_now(),
            }
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < PATIENCE, "nothing has moved for {PATIENCE:?}");
    }
}
