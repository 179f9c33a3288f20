//! Large messages that were sent without waiting for a buffer.
//!
//! One lands in the caller's buffer if that is known when its first piece comes, and otherwise in
//! a block. Its frame and its pieces travel apart, so either may be first.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};

use super::Receiver;
use super::posted::Posted;
use crate::Result;
use crate::budget::Block;
use crate::memory::Span;
use crate::protocol::common::Common;
use crate::protocol::frame::MAX_TAIL;
use crate::protocol::{MAX_SENDS, PUSHED, violation};

/// By the number that pieces give. The hash is fixed so that a simulation can be repeated.
pub type Table = HashMap<u32, Pushed, BuildHasherDefault<DefaultHasher>>;

pub struct Pushed {
    /// Exposed until it is whole.
    pub posted: Posted,
    size: usize,
    block: Option<Block>,
    /// The caller's buffer that it is for.
    buffer: Option<u32>,
}

impl Pushed {
    pub fn is_whole(&self) -> bool {
        !self.posted.exposed
    }
}

impl Receiver {
    /// Whether `number` is that of a pushed message whose frame has not come.
    pub fn is_to_come(&self, number: u32) -> bool {
        number >= PUSHED && number.wrapping_sub(self.seen) & !PUSHED < PUSHED / 2
    }

    pub(super) fn pushed(&mut self, number: u32) -> Result<&mut Pushed> {
        let pushed = self.pushed.get_mut(&number);
        pushed.ok_or_else(|| violation("it sent data for a message that it has not pushed"))
    }

    /// Makes an entry for a message, unless there is one.
    pub(super) fn expect(&mut self, number: u32, size: usize, common: &mut Common) -> Result<()> {
        if self.is_to_come(number) && !self.pushed.contains_key(&number) {
            if !(1..=Block::LARGEST).contains(&size) {
                return Err(violation(format_args!("it pushed {size} bytes")));
            }
            common.window.charge(Block::size_for(size))?;
            common.exposed += 1;
            let posted = Posted {
                id: number,
                exposed: true,
                size: Some(size),
                landed: self.spare_ranges.pop().unwrap_or_default(),
                ..Posted::default()
            };
            let pushed = Pushed {
                posted,
                size,
                block: None,
                buffer: None,
            };
            self.pushed.insert(number, pushed);
        }
        if self.pushed(number)?.size != size {
            return Err(violation("it gave one message two sizes"));
        }
        Ok(())
    }

    /// Decides where a message lands, if this is its first piece.
    pub(super) fn make_place(
        &mut self,
        number: u32,
        size: usize,
        common: &mut Common,
    ) -> Result<()> {
        self.expect(number, size, common)?;
        let waiting = |it: &&mut Pushed| it.posted.span.is_none() && !it.is_whole();
        let Some(pushed) = self.pushed.get_mut(&number).filter(waiting) else {
            return Ok(());
        };
        match (pushed.buffer).map(|id| &self.buffers[id as usize % MAX_SENDS]) {
            Some(Posted {
                span: Some(span),
                polled,
                ..
            }) if !span.on_gpu() => {
                (pushed.posted.span, pushed.posted.polled) = (Some(span.clone()), *polled);
            }
            _ => {
                let block = pushed.block.insert(common.budget.block(size)?);
                pushed.posted.span = Some(Span::plain(block.address(), size));
            }
        }
        Ok(())
    }

    /// The caller's buffer `id` is the one for message `number`.
    pub(super) fn bind(&mut self, number: u32, id: u32, common: &mut Common) -> Result<()> {
        let pushed = self.pushed(number)?;
        pushed.buffer = Some(id);
        let size = pushed.size;
        let assign = |posted: &mut Posted| posted.assign(size).map(|()| posted.hide(common));
        if let Err(error) = self.unfilled(id).and_then(assign) {
            self.discard(number, common);
            return Err(error);
        }
        self.deliver(number, common)
    }

    /// Finishes the receive of a message, if that is whole and has its buffer.
    pub(super) fn deliver(&mut self, number: u32, common: &mut Common) -> Result<()> {
        let pushed = self.pushed(number)?;
        let Some(id) = pushed.buffer.filter(|_| pushed.is_whole()) else {
            return Ok(());
        };
        let (block, size) = (pushed.block.take(), pushed.size);
        self.discard(number, common);
        if let Some(block) = block {
            // SAFETY: pieces have filled that much of the block, and none is still being written.
            let bytes = unsafe { std::slice::from_raw_parts(block.address() as *const u8, size) };
            let posted = self.unfilled(id)?;
            for (offset, chunk) in (0..).step_by(MAX_TAIL).zip(bytes.chunks(MAX_TAIL)) {
                posted.write(offset, chunk, common)?;
            }
        }
        self.complete(id, common);
        Ok(())
    }

    /// Removes a message's entry, and frees its part of the window.
    pub(super) fn discard(&mut self, number: u32, common: &mut Common) {
        let Some(mut pushed) = self.pushed.remove(&number) else {
            return;
        };
        let cost = Block::size_for(pushed.size);
        match self.is_to_come(number) {
            true => common.window.uncharge(cost),
            false => common.window.release(cost, &mut common.out),
        }
        if !pushed.is_whole() {
            self.interrupted = true;
            common.condemned.extend(pushed.block);
        }
        pushed.posted.close(common);
        pushed.posted.landed.clear();
        self.spare_ranges.push(pushed.posted.landed);
    }

    /// Discards the messages that are not waiting for a buffer.
    pub(super) fn discard_unlisted(&mut self, common: &mut Common) {
        let lost = |(&number, pushed): (&u32, &Pushed)| {
            (!pushed.is_whole() || pushed.buffer.is_some() || self.is_to_come(number))
                .then_some(number)
        };
        for number in Vec::from_iter(self.pushed.iter().filter_map(lost)) {
            self.discard(number, common);
        }
    }
}
