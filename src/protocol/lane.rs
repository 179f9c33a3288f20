//! Lanes: links that carry pieces of large messages one way. Their bytes move outside the
//! session's lock, straight between the link and the callers' buffers.

use std::io::{IoSlice, IoSliceMut};

use zerocopy::IntoBytes;

use super::bulk::Part;
use super::frame::Piece;
pub use super::receiver::Landing;
use crate::Result;
use crate::memory::{DIRECT_LANDING, copy_in_order};
use crate::sys::heap::lengthen;
use crate::transport::Link;

const HEADER: usize = size_of::<Piece>();
const SCRATCH: usize = 64 << 10;
/// So much of any piece is lent rather than copied.
const LENT_ALWAYS: usize = 128 << 10;

/// How a step on a lane ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Bytes moved, and more may.
    Moved,
    /// The same, and they completed an incoming piece.
    Landed,
    /// The link has no room, or nothing to read.
    Blocked,
    /// There is nothing to send.
    Idle,
}

impl Step {
    pub fn moved(self) -> bool {
        matches!(self, Self::Moved | Self::Landed)
    }
}

/// The sending end of a lane.
#[derive(Default)]
pub struct Outgoing {
    /// The piece in hand, and how much of its header and payload the link has taken.
    current: Option<(Part, usize)>,
}

impl Outgoing {
    /// Sends some of the piece in hand, or of the `next` one.
    ///
    /// # Safety
    /// Each part's bytes stay readable until its message is done or this lane is dropped.
    pub unsafe fn step(
        &mut self,
        link: &mut dyn Link,
        next: impl FnOnce() -> Option<Part>,
    ) -> Result<Step> {
        if self.current.is_none() {
            if !link.flush()? {
                return Ok(Step::Blocked);
            }
            self.current = next().map(|part| (part, 0));
        }
        let Some((part, taken)) = &mut self.current else {
            return Ok(Step::Idle);
        };
        let (len, skip) = (part.piece.len.get() as usize, taken.saturating_sub(HEADER));
        // SAFETY: the caller's promise; the message is not done while some of it is unsent.
        let payload =
            unsafe { std::slice::from_raw_parts((part.address + skip) as *const u8, len - skip) };
        let header = &part.piece.as_bytes()[HEADER.min(*taken)..];
        // The receiver's copy is the slower half of a transfer. A sender with time to spare shares
        // the work, by copying the second half into large pages that are then in a cache.
        let lent = if part.alone {
            (len / 2).max(LENT_ALWAYS).min(len)
        } else {
            len
        };
        let count = match lent.saturating_sub(skip) {
            0 => link.send(&[IoSlice::new(header), IoSlice::new(payload)]),
            lent => link.send_stable(header, &payload[..lent]),
        }?;
        *taken += count;
        if *taken == HEADER + len {
            self.current = None;
        }
        Ok(if count == 0 {
            Step::Blocked
        } else {
            Step::Moved
        })
    }
}

/// Where pieces go.
pub trait Sink {
    fn begin(&mut self, piece: &Piece) -> Result<Landing>;
    fn end(&mut self, piece: &Piece) -> Result<()>;
}

/// The receiving end of a lane.
#[derive(Default)]
pub struct Incoming {
    header: Piece,
    header_len: usize,
    /// The piece in hand, where its next byte goes, and how many are missing.
    current: Option<(Piece, Landing, usize)>,
    scratch: Vec<u8>,
}

impl Incoming {
    /// Reads some of the piece in hand, or of the next one.
    ///
    /// # Safety
    /// Each landing stays writable until its piece has ended or this lane is dropped.
    pub unsafe fn step(&mut self, link: &mut dyn Link, sink: &mut impl Sink) -> Result<Step> {
        let mut moved = false;
        if self.current.is_none() {
            if self.header_len < HEADER {
                let count = link.recv(&mut [IoSliceMut::new(
                    &mut self.header.as_mut_bytes()[self.header_len..],
                )])?;
                self.header_len += count;
                if self.header_len < HEADER {
                    return Ok(if count == 0 {
                        Step::Blocked
                    } else {
                        Step::Moved
                    });
                }
            }
            self.current = Some((
                self.header,
                sink.begin(&self.header)?,
                self.header.len.get() as usize,
            ));
            (self.header_len, moved) = (0, true);
        }
        let Some((piece, landing, missing)) = &mut self.current else {
            return Ok(Step::Blocked);
        };

        let count = if landing.polled || !DIRECT_LANDING {
            lengthen(&mut self.scratch, SCRATCH)?;
            let count =
                link.recv(&mut [IoSliceMut::new(&mut self.scratch[..SCRATCH.min(*missing)])])?;
            // SAFETY: the caller's promise, and `count` is no more than is missing.
            unsafe { copy_in_order(&self.scratch[..count], landing.address as *mut u8) };
            count
        } else {
            // SAFETY: the caller's promise.
            let rest =
                unsafe { std::slice::from_raw_parts_mut(landing.address as *mut u8, *missing) };
            let count = link.recv(&mut [
                IoSliceMut::new(rest),
                IoSliceMut::new(self.header.as_mut_bytes()),
            ])?;
            self.header_len = count.saturating_sub(*missing);
            count - self.header_len
        };
        landing.address += count;
        *missing -= count;
        if *missing == 0 {
            link.confirm()?;
            sink.end(piece)?;
            self.current = None;
            return Ok(Step::Landed);
        }
        Ok(if moved || count > 0 {
            Step::Moved
        } else {
            Step::Blocked
        })
    }
}
