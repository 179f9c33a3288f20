//! The receiving end of a lane.

use std::io::{IoSlice, IoSliceMut};

use rustnet_codec::{MAX_BLOCK, decode};
use zerocopy::IntoBytes;

use super::{BLOCKS, GOODBYE, HEADER, Header, Landing, PREFIX, RAW, Step};
use crate::memory::{DIRECT_LANDING, copy_in_order};
use crate::protocol::frame::Piece;
use crate::protocol::violation;
use crate::sys::heap::lengthen;
use crate::transport::Link;
use crate::{Error, Result};

/// Where pieces go.
pub trait Sink {
    fn begin(&mut self, piece: &Piece) -> Result<Landing>;
    /// It took `received` bytes of the link.
    fn end(&mut self, piece: &Piece, received: usize) -> Result<()>;
    /// The piece cannot be read. Returns the error that ends the lane.
    fn refuse(&mut self, piece: &Piece, why: Error) -> Error;
}

/// The piece in hand.
struct Current {
    header: Header,
    /// Where its next byte goes, and how many are missing.
    landing: Landing,
    missing: usize,
    received: usize,
}

#[derive(Default)]
pub struct Incoming {
    /// The next header, or the next block's length, and how much of that has been read.
    header: Header,
    header_len: usize,
    current: Option<Current>,
    /// The length of the block in hand, and how much of it `scratch` holds.
    block: Option<(usize, usize)>,
    scratch: Vec<u8>,
    /// The goodbye has been answered.
    left: bool,
}

impl Incoming {
    /// Reads some of the piece in hand, or of the next one.
    ///
    /// # Safety
    /// Each landing stays writable until its piece has ended or this lane is dropped.
    pub unsafe fn step(&mut self, link: &mut dyn Link, sink: &mut impl Sink) -> Result<Step> {
        let began = self.current.is_none();
        let mut current = match self.current.take() {
            Some(current) => current,
            None => {
                let count = self.read_header(link, HEADER)?;
                let Header { piece, coding } = self.header;
                match coding.get() {
                    _ if self.header_len < HEADER => return Ok(Step::after(count)),
                    RAW | BLOCKS => self.header_len = 0,
                    GOODBYE => return self.leave(link),
                    other => {
                        let why = violation(format_args!("a piece has coding {other}"));
                        return Err(sink.refuse(&piece, why));
                    }
                }
                Current {
                    header: self.header,
                    landing: sink.begin(&piece)?,
                    missing: piece.len.get() as usize,
                    received: HEADER,
                }
            }
        };
        let Header { piece, coding } = current.header;
        // SAFETY: the caller's promise.
        let count = unsafe {
            match coding.get() {
                RAW => self.read_raw(link, &mut current)?,
                _ => self.read_block(link, &mut current, sink)?,
            }
        };
        if current.missing == 0 {
            link.confirm()?;
            sink.end(&piece, current.received)?;
            return Ok(Step::Landed);
        }
        self.current = Some(current);
        Ok(Step::after(count + usize::from(began)))
    }

    /// Reads until `len` bytes of `header` are there. Returns how many came.
    fn read_header(&mut self, link: &mut dyn Link, len: usize) -> Result<usize> {
        let count = match &mut self.header.as_mut_bytes()[self.header_len..len] {
            [] => 0,
            rest => link.recv(&mut [IoSliceMut::new(rest)])?,
        };
        self.header_len += count;
        Ok(count)
    }

    fn leave(&mut self, link: &mut dyn Link) -> Result<Step> {
        self.left = self.left || link.send(&[IoSlice::new(&[0])])? == 1;
        Ok(match self.left && link.flush()? {
            true => Step::Left,
            false => Step::Blocked,
        })
    }

    /// Returns how many bytes came.
    ///
    /// # Safety
    /// What `current` is missing must be writable.
    unsafe fn read_raw(&mut self, link: &mut dyn Link, current: &mut Current) -> Result<usize> {
        let (to, missing) = (current.landing.address as *mut u8, current.missing);
        let count = if current.landing.polled || !DIRECT_LANDING {
            lengthen(&mut self.scratch, MAX_BLOCK)?;
            let room = &mut self.scratch[..MAX_BLOCK.min(missing)];
            let count = link.recv(&mut [IoSliceMut::new(room)])?;
            // SAFETY: the caller's promise, and `count` is no more than is missing.
            unsafe { copy_in_order(&room[..count], to) };
            count
        } else {
            // SAFETY: the caller's promise.
            let rest = unsafe { std::slice::from_raw_parts_mut(to, missing) };
            let count = link.recv(&mut [
                IoSliceMut::new(rest),
                IoSliceMut::new(self.header.as_mut_bytes()),
            ])?;
            self.header_len = count.saturating_sub(missing);
            count - self.header_len
        };
        current.advance(count, count);
        Ok(count)
    }

    /// Returns how many bytes came. A block is decoded apart, so that a malformed one leaves no
    /// trace and lines land in order.
    ///
    /// # Safety
    /// What `current` is missing must be writable.
    unsafe fn read_block(
        &mut self,
        link: &mut dyn Link,
        current: &mut Current,
        sink: &mut impl Sink,
    ) -> Result<usize> {
        let (piece, raw_len) = (current.header.piece, current.missing.min(MAX_BLOCK));
        let mut malformed = || {
            let why = violation("a compressed piece is malformed");
            Err(sink.refuse(&piece, why))
        };
        let mut count = 0;
        if self.block.is_none() {
            count = self.read_header(link, PREFIX)?;
            if self.header_len < PREFIX {
                return Ok(count);
            }
            // The length was read into the header's first word.
            let len = self.header.piece.comm.get() as usize;
            if !(1..=raw_len).contains(&len) {
                return malformed();
            }
            lengthen(&mut self.scratch, 2 * MAX_BLOCK)?;
            self.header_len = 0;
            self.block = Some((len, 0));
        }
        let (len, held) = self.block.take().unwrap_or_default();
        let (encoded, decoded) = self.scratch.split_at_mut(MAX_BLOCK);
        let (encoded, decoded) = (&mut encoded[..len], &mut decoded[..raw_len]);
        let follows = if current.missing == raw_len {
            HEADER
        } else {
            PREFIX
        };
        let more = link.recv(&mut [
            IoSliceMut::new(&mut encoded[held..]),
            IoSliceMut::new(&mut self.header.as_mut_bytes()[..follows]),
        ])?;
        if held + more < len {
            self.block = Some((len, held + more));
            return Ok(count + more);
        }
        self.header_len = held + more - len;
        let raw = match len == raw_len {
            true => encoded,
            false if decode(encoded, decoded).is_ok() => decoded,
            false => return malformed(),
        };
        // SAFETY: the caller's promise, and `raw` is no more than is missing.
        unsafe { copy_in_order(raw, current.landing.address as *mut u8) };
        current.advance(raw_len, PREFIX + len);
        Ok(count + more)
    }
}

impl Current {
    fn advance(&mut self, landed: usize, received: usize) {
        self.landing.address += landed;
        self.missing -= landed;
        self.received += received;
    }
}
