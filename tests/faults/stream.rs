//! Endless checked traffic over one comm. Each message's size and bytes follow from its number.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use plugin_loader::net::{Comm, Request};
use plugin_loader::{Buffer, RecvComm, Region, SendComm, pattern};
use serde::{Deserialize, Serialize};

const DEPTH: usize = 4;
/// Twice the depth, so that a slot lies idle for a while and a late write to it shows.
const SLOTS: usize = 2 * DEPTH;
/// What a slot holds while it has no message.
const BLANK: u8 = 0xee;
const LINE: usize = 128;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Sizes {
    Mixed,
    /// All fit into one packet.
    Tiny,
    /// All are of one page.
    Small,
    /// All are sent without waiting for their receive.
    Eager,
    /// None is, but each fits into a socket.
    Medium,
    /// All are cut into pieces, if there are workers.
    Large,
    /// The same, and they compress.
    Tensors,
}

impl Sizes {
    fn all(self) -> &'static [usize] {
        match self {
            Self::Mixed => &[8, 0, 614_400, 1000, 32 << 10, 33_000, 131_200, 1, 300_001],
            Self::Tiny => &[200, 0, 8],
            Self::Eager => &[32 << 10, 20_000],
            Self::Medium => &[40_000],
            Self::Small => &[4096],
            Self::Large | Self::Tensors => &[614_400, 300_001],
        }
    }

    pub fn of(self, number: usize) -> usize {
        self.all()[number % self.all().len()]
    }

    fn message(self, number: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.of(number)];
        pattern::fill(&mut bytes, number as u64);
        if let Self::Tensors = self {
            for word in bytes.as_chunks_mut().0 {
                *word = (u128::from_le_bytes(*word) & (u128::MAX / 0xffff * 0x03ff)).to_le_bytes();
            }
        }
        bytes
    }
}

pub enum End {
    Send(SendComm),
    Receive(RecvComm),
}

pub struct Stream {
    region: Region,
    end: End,
    buffer: Buffer,
    sizes: Sizes,
    open: VecDeque<Request>,
    pub done: usize,
}

impl End {
    fn comm(&self) -> &Comm {
        match self {
            Self::Send(comm) => comm,
            Self::Receive(comm) => comm,
        }
    }
}

impl Stream {
    pub fn new(end: End, sizes: Sizes) -> Result<Self> {
        let largest = sizes.all().iter().max().context("no sizes")?;
        let buffer = Buffer::new(SLOTS * (largest + 1).next_multiple_of(LINE))?;
        buffer.set(.., BLANK);
        let region = end.comm().register(&buffer)?;
        Ok(Self {
            region,
            end,
            buffer,
            sizes,
            open: VecDeque::new(),
            done: 0,
        })
    }

    pub fn sends(&self) -> bool {
        matches!(self.end, End::Send(_))
    }

    pub fn posted(&self) -> usize {
        self.done + self.open.len()
    }

    /// Where a message's slot starts, where the message ends, and where the slot does.
    fn place(&self, number: usize) -> (usize, usize, usize) {
        let slot = self.buffer.len() / SLOTS;
        let start = number % SLOTS * slot;
        (start, start + self.sizes.of(number), start + slot)
    }

    fn is_polled(number: usize) -> bool {
        number.is_multiple_of(2)
    }

    fn check_blank(&self, start: usize, end: usize) -> Result<()> {
        let written = self.buffer.find_other(start..end, BLANK);
        ensure!(
            written.is_none(),
            "byte {written:?} was written outside any open receive"
        );
        Ok(())
    }

    /// Fills the pipeline.
    pub fn post(&mut self) -> Result<()> {
        while self.open.len() < DEPTH {
            let number = self.posted();
            let (start, end, limit) = self.place(number);
            let request = match &self.end {
                End::Send(comm) => {
                    self.buffer.write(start, &self.sizes.message(number));
                    comm.isend(self.region.span(start..end), 0)?
                }
                End::Receive(comm) => {
                    self.check_blank(start, limit)?;
                    let span = self.region.span(start..limit);
                    match Self::is_polled(number) {
                        true => comm.irecv_polled(span, 0)?,
                        false => comm.irecv(&[(span, 0)])?,
                    }
                }
            };
            let Some(request) = request else { break };
            self.open.push_back(request);
        }
        Ok(())
    }

    /// Tests only the oldest request, as NCCL does. Returns whether any finished.
    pub fn collect(&mut self) -> Result<bool> {
        let before = self.done;
        while let Some(request) = self.open.front_mut()
            && let Some(done) = self.end.comm().test(request)?
        {
            let (number, (start, end, _)) = (self.done, self.place(self.done));
            ensure!(
                done.size() == end - start,
                "message {number} has {} bytes",
                done.size()
            );
            let (found, expected) = (self.buffer.read(start..end), self.sizes.message(number));
            ensure!(
                found == expected,
                "message {number} is wrong from byte {:?} on",
                found.iter().zip(&expected).position(|(a, b)| a != b)
            );
            // At the sender too, so that a resend from a finished buffer shows.
            self.buffer.set(start..end, BLANK);
            self.open.pop_front();
            self.done += 1;
        }
        Ok(self.done > before)
    }

    /// Reads the open receives as a GPU would: they may hold nothing but final bytes, and the
    /// last word of a line vouches for the rest.
    pub fn audit(&self) -> Result<()> {
        for number in (self.done..self.posted()).filter(|_| !self.sends()) {
            let (start, ..) = self.place(number);
            let expected = self.sizes.message(number);
            for (at, expected) in (start..).step_by(LINE).zip(expected.chunks_exact(LINE)) {
                // SAFETY: the word is aligned, and inside the mapping.
                let flag =
                    unsafe { AtomicU64::from_ptr(self.buffer.as_ptr().add(at + LINE - 8).cast()) };
                let flagged = flag.load(Ordering::Acquire).to_ne_bytes() == expected[LINE - 8..];
                let line = self.buffer.read(at..at + LINE);
                if line == expected || (!flagged && line == [BLANK; LINE]) {
                    continue;
                }
                ensure!(
                    !(flagged && Self::is_polled(number)),
                    "a flag of message {number} landed before its line"
                );
                let honest = line
                    .iter()
                    .zip(expected)
                    .all(|(&seen, &right)| seen == right || seen == BLANK);
                ensure!(honest, "the buffer of message {number} holds a wrong byte");
            }
        }
        Ok(())
    }
}
