//! Large messages between getting a place at the receiver and arriving there.

use super::{Sender, State};
use crate::Result;
use crate::budget::{Block, Lease};
use crate::memory::Span;
use crate::protocol::bulk::{Keep, Part};
use crate::protocol::common::Common;
use crate::protocol::frame::{Frame, Piece, Target};
use crate::protocol::{LINE, PUSHED, violation};
use crate::sys::heap::Grow;

/// The frames that trail labelled writes are sent once they make up this much.
const LAZY_LIMIT: usize = 2 << 10;
/// A comm keeps no more copies than this, so that its transfers' numbers fit.
const MOST_COPIES: usize = 8192;

pub struct Transfer {
    /// Its send, until a copy has taken the place of the caller's buffer.
    slot: Option<u8>,
    pub source: Span,
    target: Target,
    /// How far the control stream must be sent for the receiver to finish it.
    needs: u64,
    copy: Option<Copy>,
    /// The first byte that no link has been given.
    next: usize,
    /// What the receiver held when this epoch began.
    resumed_at: usize,
    /// One-sided writes that have not completed.
    writes: u32,
    /// A label or a `Placed` frame follows those writes on their link.
    noticed: bool,
    /// The receiver has it all, though writes have yet to complete here.
    received: bool,
}

/// Lanes fill it piece by piece, as they take them. So a send is never done far ahead of the link.
struct Copy {
    block: Block,
    _lease: Lease,
    /// The bytes that lanes have been told to copy, and those that they have.
    assigned: usize,
    filled: usize,
}

impl Transfer {
    /// The message's frame ends at `framed` in the control stream.
    pub fn new(slot: u8, source: Span, target: Target, framed: u64) -> Self {
        Self {
            slot: Some(slot),
            source,
            target,
            needs: if target.buffer >= PUSHED { framed } else { 0 },
            copy: None,
            next: 0,
            resumed_at: 0,
            writes: 0,
            noticed: false,
            received: false,
        }
    }

    fn is_queued(&self) -> bool {
        self.next < self.source.len
    }
}

impl Sender {
    pub(super) fn start(&mut self, transfer: Transfer, common: &mut Common) -> Result<()> {
        self.transfers.make_room(self.spare.is_empty().into())?;
        self.moving.make_room(1)?;
        let index = self.spare.pop().unwrap_or_else(|| {
            self.transfers.push(None);
            (self.transfers.len() - 1) as u16
        });
        (common.bulk).enqueue((self.id, index), &transfer.source, &transfer.target);
        self.transfers[usize::from(index)] = Some(transfer);
        self.moving.push_back(index);
        common.bulk.moving += 1;
        Ok(())
    }

    fn transfer(&mut self, index: u16) -> Option<&mut Transfer> {
        self.transfers.get_mut(usize::from(index))?.as_mut()
    }

    fn find(&mut self, buffer: u32) -> Option<(u16, &mut Transfer)> {
        let fills = |index: &u16| {
            (self.transfers[usize::from(*index)].as_ref())
                .is_some_and(|transfer| transfer.target.buffer == buffer)
        };
        let index = self.moving.iter().copied().find(fills)?;
        Some((index, self.transfer(index)?))
    }

    fn remove(&mut self, index: u16, common: &mut Common) -> Option<Transfer> {
        let transfer = self.transfers[usize::from(index)].take()?;
        let at = self.moving.iter().position(|&other| other == index)?;
        self.moving.remove(at);
        self.spare.push(index);
        common.bulk.stop_moving();
        if transfer.slot.is_none() {
            common.bulk.kept -= transfer.source.len;
        }
        Some(transfer)
    }

    /// Its send is done once the control stream is sent as far as `logged`.
    fn finish(&mut self, index: u16, logged: u64, common: &mut Common) {
        let Some(transfer) = self.remove(index, common) else {
            return;
        };
        if transfer.is_queued() {
            common.bulk.remove(|queued| queued == (self.id, index));
        }
        if let Some(slot) = transfer.slot {
            self.slots[usize::from(slot)].state = State::Logged(logged.max(transfer.needs));
        }
    }

    /// One-sided sends finish by themselves, so `buffer` may be that of one that is gone.
    pub(super) fn received(&mut self, buffer: u32, common: &mut Common) -> Result<()> {
        let Some((index, transfer)) = self.find(buffer) else {
            return Ok(());
        };
        if (transfer.copy.as_ref()).is_some_and(|copy| copy.filled < copy.assigned) {
            return Err(violation("it has all of a message that is not sent yet"));
        }
        transfer.received = true;
        if transfer.writes == 0 {
            self.finish(index, 0, common);
        }
        common.bulk.delivered += 1;
        Ok(())
    }

    pub(super) fn need(&mut self, from: usize, target: Target, common: &mut Common) -> Result<()> {
        let known = self
            .announced
            .iter_mut()
            .find(|announced| announced.1.buffer == target.buffer);
        if let Some(announced) = known {
            announced.1 = target;
        } else if let Some((_, transfer)) = self.find(target.buffer) {
            if from >= transfer.source.len
                || !from.is_multiple_of(LINE)
                || target.capacity != transfer.target.capacity
                || common.bulk.resumed
            {
                return Err(violation(
                    "it asked for the rest of a message from a place where none can start",
                ));
            }
            common.bulk.delivered += u64::from(from > transfer.resumed_at);
            (transfer.target, transfer.next, transfer.resumed_at) = (target, from, from);
        }
        Ok(())
    }

    /// The rest of a message, which [`Self::advance`] then shortens.
    pub fn rest(&mut self, index: u16) -> Option<(Part, &Span, &Target)> {
        let comm = self.peer;
        let Transfer {
            source,
            target,
            next,
            ..
        } = self.transfer(index).filter(|it| it.is_queued())?;
        let [size, offset, len] = [source.len, *next, source.len - *next].map(|it| it as u32);
        let [comm, buffer, size, offset, len] =
            [comm, target.buffer, size, offset, len].map(Into::into);
        let part = Part {
            piece: Piece {
                comm,
                buffer,
                size,
                offset,
                len,
            },
            address: source.address + *next,
            alone: false,
            keep: None,
            compress: false,
        };
        Some((part, source, target))
    }

    pub fn advance(&mut self, index: u16, bytes: usize, writes: u32) {
        if let Some(transfer) = self.transfer(index) {
            transfer.next += bytes;
            transfer.writes += writes;
        }
    }

    /// Where a lane is to copy the `piece` that it has taken, if its message is to have a copy.
    pub fn keep(&mut self, index: u16, piece: &Piece, common: &Common) -> Option<Keep> {
        let (message, is_few) = ((self.id, index), self.moving.len() < MOST_COPIES);
        let transfer = self.transfer(index).filter(|it| it.slot.is_some())?;
        let (size, offset) = (transfer.source.len, piece.offset.get() as usize);
        if offset == 0 && size < common.ahead.end && is_few {
            transfer.copy = common.budget.copy(size).map(|(block, _lease)| Copy {
                block,
                _lease,
                assigned: 0,
                filled: 0,
            });
        }
        let copy = transfer.copy.as_mut()?;
        copy.assigned += piece.len.get() as usize;
        let address = copy.block.address() + offset;
        Some(Keep { address, message })
    }

    /// So many `bytes` have been copied. Returns whether that has finished the send.
    pub fn kept(&mut self, index: u16, bytes: usize, common: &mut Common) -> bool {
        let Some(transfer) = self.transfer(index) else {
            return false;
        };
        let (Some(copy), size) = (&mut transfer.copy, transfer.source.len) else {
            return false;
        };
        copy.filled += bytes;
        let Some(slot) = transfer.slot.take_if(|_| copy.filled == size) else {
            return false;
        };
        transfer.source = Span::plain(copy.block.address(), size);
        common.bulk.kept += size;
        self.slots[usize::from(slot)].state = State::Logged(transfer.needs);
        true
    }

    /// The whole message was posted on the control link, so its notice need not wait for it.
    /// A `labelled` write is its own notice.
    pub fn notice_early(&mut self, index: u16, labelled: bool, common: &mut Common) {
        let comm = self.peer;
        if let Some(transfer) = self.transfer(index) {
            transfer.noticed = true;
            if labelled {
                if common.out.unsent() >= LAZY_LIMIT {
                    common.out.mark_urgent();
                }
                return;
            }
            let (buffer, size) = (transfer.target.buffer, transfer.source.len as u32);
            common.out.push(Frame::Placed {
                comm,
                buffer,
                size,
                epoch: common.epoch,
            });
        }
    }

    pub fn write_completed(&mut self, index: u16, common: &mut Common) {
        let comm = self.peer;
        let Some(transfer) = self.transfer(index) else {
            return;
        };
        transfer.writes -= 1;
        if transfer.writes > 0 || transfer.is_queued() {
            return;
        }
        // An early notice dies with its epoch; this one stands in for it then.
        let (buffer, size) = (transfer.target.buffer, transfer.source.len as u32);
        common.out.push_lazy(Frame::Placed {
            comm,
            buffer,
            size,
            epoch: 0,
        });
        let mut logged = 0;
        if !transfer.noticed {
            common.out.mark_urgent();
            logged = common.out.end();
        }
        common.bulk.delivered += 1;
        self.finish(index, logged, common);
    }

    pub fn is_moving(&self) -> bool {
        !self.moving.is_empty()
    }

    /// Whatever the old links held is lost; `Need` frames will say what arrived.
    pub fn restart(&mut self, common: &mut Common) {
        // The receiver may read that offer on links where its size does not count as large.
        self.was_large = false;
        for index in 0..self.transfers.len() as u16 {
            match self.transfer(index) {
                Some(Transfer { received: true, .. }) => self.finish(index, 0, common),
                Some(transfer) => {
                    (transfer.next, transfer.writes, transfer.noticed) = (0, 0, false);
                    transfer.copy.take_if(|_| transfer.slot.is_some());
                }
                None => {}
            }
        }
    }

    pub fn requeue(&self, common: &mut Common) {
        for &index in &self.moving {
            if let Some(transfer) = &self.transfers[usize::from(index)]
                && transfer.is_queued()
            {
                (common.bulk).enqueue((self.id, index), &transfer.source, &transfer.target);
            }
        }
    }

    pub(super) fn drop_transfers(&mut self, common: &mut Common) {
        common.bulk.remove(|(comm, _)| comm == self.id);
        while let Some(&index) = self.moving.front()
            && let Some(transfer) = self.remove(index, common)
        {
            // A receiver may close as soon as it has it, which can be before a write completes.
            if let Some(slot) = transfer.slot.filter(|_| transfer.received) {
                self.slots[usize::from(slot)].state = State::Logged(0);
            }
            common.condemned.extend(transfer.copy.map(|it| it.block));
        }
    }
}
