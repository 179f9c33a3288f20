//! The two ends of the control stream: one run of bytes that outlives the links it crosses.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};

use super::frame::{Frame, MAX_FRAME};
use super::violation;
use crate::budget::{Budget, Lease, Use};
use crate::sys::heap::{self, Grow};
use crate::transport::Link;
use crate::{Error, Result};

/// What either end holds without asking the budget, beside one frame that is longer.
const ALLOWANCE: usize = 16 << 10;

/// Everything written that the peer has not acknowledged, kept to be sent again.
pub struct Outbox {
    bytes: VecDeque<u8>,
    lease: Lease,
    /// The stream offset of the front of `bytes`.
    acked: u64,
    /// How far the current link has taken it.
    sent: u64,
    /// How far any link has.
    furthest: u64,
    /// The end of what a failed send was offered, any part of which may have arrived.
    doubtful: u64,
    /// The end of the last frame that the peer is waiting for.
    urgent: u64,
    /// The end of the last frame that the peer will acknowledge.
    needed: u64,
    /// Why a frame was dropped. So is all after it, and the session must end.
    starved: Option<Error>,
}

impl Outbox {
    pub(super) fn new(budget: &Budget) -> Self {
        Self {
            bytes: VecDeque::new(),
            lease: budget.lease(Use::Buffers),
            acked: 0,
            sent: 0,
            furthest: 0,
            doubtful: 0,
            urgent: 0,
            needed: 0,
            starved: None,
        }
    }

    /// Gives back the memory that it is not using.
    pub(super) fn shrink(&mut self) {
        if self.held() <= ALLOWANCE {
            self.bytes.shrink_to(ALLOWANCE);
            self.lease.resize(0);
        }
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) {
        if self.starved.is_none() {
            match self.bytes.make_room(bytes.len()) {
                Ok(()) => self.bytes.extend(bytes),
                Err(error) => self.starved = Some(error),
            }
        }
    }

    /// Whether a payload of `len` bytes may be added now. When memory is short it waits for
    /// acknowledgements instead, and leaves room for the frames that cannot wait. It does not wait
    /// for all of them: traffic the other way keeps a few such frames unacknowledged for ever.
    #[inline]
    pub(super) fn admits(&mut self, len: usize) -> bool {
        let (wanted, capacity) = (self.held() + len, self.bytes.capacity());
        wanted <= capacity - capacity / 8
            || self.grow(wanted)
            || self.held() <= ALLOWANCE
            || self.is_acknowledged()
    }

    #[cold]
    fn grow(&mut self, wanted: usize) -> bool {
        let size = (wanted + wanted / 4).next_power_of_two();
        (size <= ALLOWANCE || (self.lease.resize(size) && heap::is_plenty()))
            && self.bytes.try_reserve_exact(size - self.held()).is_ok()
    }

    /// Fails if a frame was dropped for lack of memory.
    pub fn check(&self) -> Result<()> {
        self.starved.clone().map_or(Ok(()), Err)
    }

    /// Adds a frame that the next flush must send.
    #[inline]
    pub fn push(&mut self, frame: Frame<'_>) {
        self.push_lazy(frame);
        self.mark_urgent();
    }

    /// Adds a frame that can wait to be sent with others.
    #[inline]
    pub fn push_lazy(&mut self, frame: Frame<'_>) {
        frame.encode(&mut |bytes| self.append(bytes));
        self.needed = self.end();
    }

    pub(super) fn push_ack(&mut self, received: u64) {
        Frame::Ack {
            offset: received as u32,
        }
        .encode(&mut |bytes| self.append(bytes));
        self.mark_urgent();
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acked >= self.needed
    }

    /// Makes the next flush send all there is.
    pub fn mark_urgent(&mut self) {
        self.urgent = self.end();
    }

    pub fn end(&self) -> u64 {
        self.acked + self.bytes.len() as u64
    }

    pub fn held(&self) -> usize {
        self.bytes.len()
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    pub fn furthest(&self) -> u64 {
        self.furthest
    }

    pub fn unsent(&self) -> usize {
        (self.end() - self.sent) as usize
    }

    pub fn is_urgent(&self) -> bool {
        self.sent < self.urgent
    }

    /// Whether the peer can truthfully say that it has read up to `offset`.
    pub fn can_rewind(&self, offset: u64) -> bool {
        (self.acked..=self.furthest.max(self.doubtful)).contains(&offset)
    }

    /// Starts again, on a new link, from what the peer has read.
    pub fn rewind(&mut self, offset: u64) -> Result<()> {
        self.forget(offset)?;
        self.sent = offset;
        self.mark_urgent();
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, low_bits: u32) -> Result<()> {
        let advance = low_bits.wrapping_sub(self.acked as u32) as i32;
        // A replayed acknowledgement may be older than what the handshake said.
        let offset = self.acked + advance.max(0) as u64;
        if offset > self.sent {
            return Err(violation("it acknowledged bytes that were never sent"));
        }
        self.forget(offset)
    }

    fn forget(&mut self, offset: u64) -> Result<()> {
        if !self.can_rewind(offset) {
            return Err(violation(
                "it asked for bytes that it had acknowledged or never got",
            ));
        }
        self.bytes.drain(..(offset - self.acked) as usize);
        (self.acked, self.furthest) = (offset, self.furthest.max(offset));
        Ok(())
    }

    pub(super) fn write(&mut self, link: &mut dyn Link) -> Result<()> {
        while self.unsent() > 0 {
            let skip = (self.sent - self.acked) as usize;
            let taken = match self.bytes.as_slices() {
                (front, []) => link.send(&[IoSlice::new(&front[skip..])]),
                (front, back) if skip >= front.len() => {
                    link.send(&[IoSlice::new(&back[skip - front.len()..])])
                }
                (front, back) => link.send(&[IoSlice::new(&front[skip..]), IoSlice::new(back)]),
            };
            let taken =
                taken.inspect_err(|_| (self.sent, self.doubtful) = (self.end(), self.end()))?;
            if taken == 0 {
                break;
            }
            self.sent += taken as u64;
            self.furthest = self.furthest.max(self.sent);
        }
        Ok(())
    }
}

/// Bytes read from the link that do not make a whole frame yet.
#[derive(Default)]
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The stream offset of `start`.
    received: u64,
}

impl Inbox {
    /// Room for a batch of frames. A session that only sees small ones never grows to it.
    const LARGEST: usize = 4 * MAX_FRAME;
    const SMALLEST: usize = 4096;

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Drops a partial frame: the next link sends it again from its start.
    pub(super) fn discard(&mut self) {
        self.end = self.start;
    }

    /// Gives back its memory, and what `lease` holds for it, unless it has part of a frame.
    pub(super) fn shrink(&mut self, lease: &mut Lease) {
        if self.start == self.end && self.buffer.len() > ALLOWANCE {
            (self.buffer, self.start, self.end) = Default::default();
            lease.resize(0);
        }
    }

    /// To be called before each read. A lack of memory matters only if a frame does not fit.
    #[inline]
    pub(super) fn make_room(&mut self, lease: &mut Lease) -> Result<()> {
        if self.end < self.buffer.len() {
            return Ok(());
        }
        let mut len = (4 * self.end).clamp(Self::SMALLEST, Self::LARGEST);
        if len > ALLOWANCE && !lease.resize(len) {
            len = if self.start == 0 {
                self.end + ALLOWANCE
            } else {
                0
            };
        }
        heap::lengthen(&mut self.buffer, len).or_else(|error| match self.start {
            0 => Err(error),
            _ => Ok(()),
        })
    }

    /// Reads once. Returns how many bytes came, and whether they filled the room.
    pub(super) fn read(&mut self, link: &mut dyn Link) -> Result<(usize, bool)> {
        if self.start == self.end || self.buffer.len() - self.start < MAX_FRAME {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let count = link.recv(&mut [IoSliceMut::new(&mut self.buffer[self.end..])])?;
        self.end += count;
        Ok((count, self.end == self.buffer.len()))
    }

    pub(super) fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let decoded = Frame::decode(&self.buffer[self.start..self.end])?;
        if let Some((_, len)) = decoded {
            self.start += len;
            self.received += len as u64;
        }
        Ok(decoded.map(|(frame, _)| frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::frame::MAX_TAIL;

    #[test]
    fn without_budget_a_payload_waits_for_the_last_and_not_for_small_frames() {
        let mut out = Outbox::new(&Budget::new(0));
        out.push(Frame::Lanes { most: 1 });
        assert!(out.admits(MAX_TAIL));
        let text = &[0; MAX_TAIL];
        out.push(Frame::Note { text });
        assert!(!out.admits(MAX_TAIL));
    }
}
