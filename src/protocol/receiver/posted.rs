//! One posted buffer, and how much of its message has landed.

use std::ops::Range;

use crate::Result;
use crate::memory::Span;
use crate::protocol::common::Common;
use crate::protocol::frame::Target;
use crate::protocol::{oversize, violation};

/// Far more gaps in one message than its lanes can leave.
const MAX_GAPS: usize = 4096;

#[derive(Default)]
pub struct Posted {
    /// Its place in `buffers`, under a count that tells it from earlier ones there.
    pub id: u32,
    /// `None` once nothing more may be written to it.
    pub span: Option<Span>,
    pub polled: bool,
    /// The sender has been told of it.
    pub exposed: bool,
    pub size: Option<usize>,
    /// Sorted, and never adjacent.
    pub landed: Vec<Range<u32>>,
    /// Pieces that lanes are in the middle of.
    pub writers: u32,
}

impl Posted {
    #[inline]
    pub fn set_size(&mut self, size: usize) -> Result<()> {
        let capacity = self.span.as_ref().map_or(0, |span| span.len);
        if size > capacity {
            return Err(oversize(size, capacity));
        }
        if *self.size.get_or_insert(size) != size {
            return Err(violation("it gave one message two sizes"));
        }
        Ok(())
    }

    /// Gives it to a message that the sender has not matched with it.
    #[inline]
    pub fn assign(&mut self, size: usize) -> Result<()> {
        if self.size.is_some() {
            return Err(violation("it sent two messages to one buffer"));
        }
        self.set_size(size)
    }

    /// `payload` must end within the size that was set.
    #[inline]
    pub fn write(&self, offset: usize, payload: &[u8], common: &mut Common) -> Result<()> {
        let Some(span) = &self.span else {
            return Ok(());
        };
        // SAFETY: the buffer is ours while `span` is set, and `set_size` held the size to it.
        unsafe { common.copier.write(span, offset, payload, self.polled) }
    }

    pub fn expose(&mut self, common: &mut Common) -> Target {
        let Some(span) = &self.span else {
            return Target::default();
        };
        common.exposed += usize::from(!std::mem::replace(&mut self.exposed, true));
        common.bulk.target(self.id, span, self.polled)
    }

    #[inline]
    pub fn hide(&mut self, common: &mut Common) {
        common.exposed -= usize::from(std::mem::take(&mut self.exposed));
    }

    #[inline]
    pub fn close(&mut self, common: &mut Common) {
        self.span = None;
        self.hide(common);
    }

    /// Forgets what new links cannot go on from, and returns the first byte that it lacks.
    pub fn restart(&mut self) -> u32 {
        self.writers = 0;
        self.landed.retain(|range| range.start == 0);
        self.landed.first().map_or(0, |range| range.end)
    }
}

pub fn merge(ranges: &mut Vec<Range<u32>>, mut new: Range<u32>) -> Result<()> {
    let at = ranges.partition_point(|range| range.end <= new.start);
    if ranges.get(at).is_some_and(|next| next.start < new.end) || ranges.len() > MAX_GAPS {
        return Err(violation("its pieces overlap, or leave too many gaps"));
    }
    if ranges.get(at).is_some_and(|next| next.start == new.end) {
        new.end = ranges.remove(at).end;
    }
    match ranges[..at].last_mut() {
        Some(previous) if previous.end == new.start => previous.end = new.end,
        _ => ranges.insert(at, new),
    }
    Ok(())
}
