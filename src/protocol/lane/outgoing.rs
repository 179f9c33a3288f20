//! The sending end of a lane.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;

use rustnet_codec::{MAX_BLOCK, SLACK, encode};
use zerocopy::IntoBytes;

use super::{BLOCKS, GOODBYE, HEADER, Header, PREFIX, RAW, Step};
use crate::Result;
use crate::protocol::bulk::Part;
use crate::protocol::violation;
use crate::sys::heap::lengthen;
use crate::transport::Link;

/// So much of any piece is lent rather than copied.
const LENT_ALWAYS: usize = 128 << 10;
const STAGING: usize = HEADER + PREFIX + MAX_BLOCK + SLACK;

/// Where pieces come from.
pub trait Source {
    /// `sent` is how many bytes the link has taken since the last call.
    fn next(&mut self, sent: usize) -> Option<Part>;
    /// The bytes of `part` are in its [`Part::keep`].
    fn kept(&mut self, part: &Part);
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    /// The piece in hand, and how much of its header and payload the link has taken.
    Raw(Part, usize),
    /// What is left to encode, and what the link has yet to take of `staging`.
    Blocks(Range<usize>, Range<usize>),
    /// How much of the goodbye the link has taken.
    Leaving(usize),
    Left,
}

#[derive(Default)]
pub struct Outgoing {
    state: State,
    staging: Vec<u8>,
    sent: usize,
}

/// # Safety
/// The range of addresses must be readable while the result lives.
unsafe fn bytes<'a>(range: Range<usize>) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(range.start as *const u8, range.len()) }
}

impl Outgoing {
    /// Sends some of the piece in hand, or of the next one.
    ///
    /// # Safety
    /// Each part's bytes stay readable until it is kept, its message is done or this lane is
    /// dropped. The same goes for its copy, which nothing else writes.
    pub unsafe fn step(&mut self, link: &mut dyn Link, source: &mut impl Source) -> Result<Step> {
        if let State::Idle = self.state {
            if !link.flush()? {
                return Ok(Step::Blocked);
            }
            let Some(mut part) = source.next(std::mem::take(&mut self.sent)) else {
                return Ok(Step::Idle);
            };
            if let Some(keep) = part.keep {
                let (from, len) = (part.address as *const u8, part.piece.len.get() as usize);
                // SAFETY: the caller's promise.
                unsafe { std::ptr::copy_nonoverlapping(from, keep.address as *mut u8, len) };
                source.kept(&part);
                (part.address, part.alone) = (keep.address, false);
            }
            // SAFETY: the caller's promise.
            self.state = unsafe { self.compressed(&part) }.unwrap_or(State::Raw(part, 0));
        }
        let (count, finished) = match &mut self.state {
            State::Raw(part, taken) => {
                // SAFETY: the caller's promise; the message is not done while some of it is unsent.
                let count = unsafe { send_raw(link, part, *taken) }?;
                *taken += count;
                (count, *taken == HEADER + part.piece.len.get() as usize)
            }
            State::Blocks(rest, staged) => {
                if staged.start == staged.end {
                    // SAFETY: as above.
                    *staged = HEADER..unsafe { stage(rest, &mut self.staging) };
                }
                let count = link.send(&[IoSlice::new(&self.staging[staged.clone()])])?;
                staged.start += count;
                (count, staged.start == staged.end && rest.start == rest.end)
            }
            _ => return self.leave(link),
        };
        if finished {
            self.state = State::Idle;
        }
        self.sent += count;
        Ok(Step::after(count))
    }

    /// Begins to send `part` in blocks, if that is wanted and its first block shrinks.
    ///
    /// # Safety
    /// Its bytes must be readable.
    unsafe fn compressed(&mut self, part: &Part) -> Option<State> {
        if !part.compress || lengthen(&mut self.staging, STAGING).is_err() {
            return None;
        }
        let mut rest = part.address..part.address + part.piece.len.get() as usize;
        let raw = rest.start..rest.end.min(rest.start + MAX_BLOCK);
        // SAFETY: the caller's promise.
        let len = encode(
            unsafe { bytes(raw.clone()) },
            body(&mut self.staging, raw.len()),
        )?;
        let (piece, coding) = (part.piece, BLOCKS.into());
        self.staging[..HEADER].copy_from_slice(Header { piece, coding }.as_bytes());
        rest.start = raw.end;
        Some(State::Blocks(rest, 0..prefix(&mut self.staging, len)))
    }

    /// Takes a step towards giving up the link. The piece in hand goes first.
    pub fn leave(&mut self, link: &mut dyn Link) -> Result<Step> {
        let taken = match self.state {
            State::Idle => 0,
            State::Leaving(taken) => taken,
            State::Left => return Ok(Step::Left),
            State::Raw(..) | State::Blocks(..) => return Ok(Step::Blocked),
        };
        let goodbye = Header {
            coding: GOODBYE.into(),
            ..Header::default()
        };
        let count = match &goodbye.as_bytes()[taken..] {
            [] => 0,
            rest => link.send(&[IoSlice::new(rest)])?,
        };
        self.state = State::Leaving(taken + count);
        link.flush()?;
        self.listen(link)?;
        Ok(match self.state {
            State::Left => Step::Left,
            _ => Step::Blocked,
        })
    }

    /// Fails if the link has. Nothing else would notice once it has taken all pieces.
    pub fn listen(&mut self, link: &mut dyn Link) -> Result<()> {
        if matches!(self.state, State::Left) || link.recv(&mut [IoSliceMut::new(&mut [0])])? == 0 {
            return Ok(());
        }
        let State::Leaving(HEADER) = self.state else {
            return Err(violation("it wrote on a lane that it reads"));
        };
        self.state = State::Left;
        Ok(())
    }
}

/// Where a block of `len` raw bytes is staged.
fn body(staging: &mut [u8], len: usize) -> &mut [u8] {
    &mut staging[HEADER + PREFIX..][..len + SLACK]
}

/// Puts its length before a staged block, and returns where that ends.
fn prefix(staging: &mut [u8], len: usize) -> usize {
    staging[HEADER..][..PREFIX].copy_from_slice(&(len as u32).to_le_bytes());
    HEADER + PREFIX + len
}

/// Stages the first block of `rest`, and returns where it ends.
///
/// # Safety
/// The addresses in `rest` must be readable.
unsafe fn stage(rest: &mut Range<usize>, staging: &mut [u8]) -> usize {
    // SAFETY: the caller's promise.
    let raw = unsafe { bytes(rest.start..rest.end.min(rest.start + MAX_BLOCK)) };
    let body = body(staging, raw.len());
    let len = encode(raw, body).unwrap_or_else(|| {
        body[..raw.len()].copy_from_slice(raw);
        raw.len()
    });
    rest.start += raw.len();
    prefix(staging, len)
}

/// Offers the link what it has not `taken` of the header and the bytes of `part`.
///
/// # Safety
/// Those bytes must be readable.
unsafe fn send_raw(link: &mut dyn Link, part: &Part, taken: usize) -> Result<usize> {
    let (len, skip) = (part.piece.len.get() as usize, taken.saturating_sub(HEADER));
    // SAFETY: the caller's promise.
    let payload = unsafe { bytes(part.address + skip..part.address + len) };
    let (piece, coding) = (part.piece, RAW.into());
    let header = Header { piece, coding };
    let header = &header.as_bytes()[HEADER.min(taken)..];
    // The receiver's copy is the slower half of a transfer. A sender with time to spare shares
    // the work, by copying the second half into large pages that are then in a cache.
    let lent = if part.alone {
        (len / 2).max(LENT_ALWAYS).min(len)
    } else {
        len
    };
    match lent.saturating_sub(skip) {
        0 => link.send(&[IoSlice::new(header), IoSlice::new(payload)]),
        lent => link.send_stable(header, &payload[..lent]),
    }
}
