//! The sending end of one comm.
//!
//! The nth message with a tag fills the nth buffer with that tag. The receiver works that out
//! from the order of `Eager` and `Offer` frames. To spare large messages a round trip it also
//! announces buffers ahead, and this end then does the same matching.

use std::collections::VecDeque;

use super::bulk::Part;
use super::frame::{Frame, Piece, Target};
use super::mux::{CommId, Common};
use super::{
    EAGER_OVERHEAD, LINE, MAX_MESSAGE, MAX_SENDS, REFUND, REPLAY_LIMIT, oversize, violation,
};
use crate::memory::{Buffer, Region, Span};
use crate::sys::heap::Grow;
use crate::{Error, ErrorKind, Result};

/// A run of tiny messages is gathered until it fills a packet.
const GATHER: usize = 1400;
/// The frames that trail labelled writes are sent once they make up this much.
const LAZY_LIMIT: usize = 2 << 10;

#[derive(Default)]
enum State {
    #[default]
    Free,
    /// Done once a link has taken the control stream this far.
    Logged(u64),
    /// Large, and waiting for its buffer. Its offer ends here in the control stream.
    Offered(Span, u64),
    Moving(Transfer),
    Abandoned,
}

struct Transfer {
    source: Span,
    target: Target,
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

#[derive(Default)]
struct Slot {
    size: usize,
    state: State,
}

/// A message whose buffer is not known here.
struct Unpaired {
    number: u32,
    tag: i32,
    /// If it is large.
    slot: Option<u8>,
}

#[derive(Default)]
pub struct Sender {
    id: CommId,
    pub peer: u32,
    pub collected: u32,
    /// The last send was told to ask again, so the caller waits even with no request open.
    pub refused: bool,
    slots: Vec<Slot>,
    free: Vec<u8>,
    /// The slots in `Moving`, oldest first.
    moving: VecDeque<u8>,
    /// Messages so far.
    count: u32,
    unpaired: VecDeque<Unpaired>,
    announced: VecDeque<(i32, Target)>,
    credit: u32,
    /// Whether the latest message was too large to go eagerly.
    was_large: bool,
    /// Where the latest eager message ends in the control stream.
    last_eager: u64,
    /// The tag of the latest eager messages, and the least of their cost that is still out.
    run: (i32, u32),
}

impl Sender {
    pub fn new(id: CommId) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }

    pub fn opened(&mut self, peer: u32, credit: u32) {
        (self.peer, self.credit) = (peer, credit);
    }

    pub fn open(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// # Safety
    /// As for [`super::Mux::send`].
    pub unsafe fn post(
        &mut self,
        buffer: Buffer<'_>,
        tag: i32,
        common: &mut Common,
    ) -> Result<Option<u8>> {
        let size = buffer.len;
        if size > MAX_MESSAGE {
            let text = format_args!("a send of {size} bytes is over the limit of {MAX_MESSAGE}");
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        self.refused = true;
        if self.open() == MAX_SENDS || common.out.held() >= REPLAY_LIMIT {
            return Ok(None);
        }
        let paired = self
            .announced
            .iter()
            .position(|announced| announced.0 == tag);
        let to_gpu = paired.is_some_and(|at| self.announced[at].1.on_gpu);
        let small = size == 0 || (size <= common.bulk.max_eager() && !buffer.on_gpu() && !to_gpu);
        let cost = size as u32 + EAGER_OVERHEAD;
        let eager = small && cost <= self.credit;
        // Waiting for credit is safe only if the messages ahead of this one, with its tag, will
        // bring some. Otherwise the receiver may want this one before any other.
        if small && !eager && self.run.0 == tag && self.run.1 >= REFUND {
            return Ok(None);
        }
        if eager && !common.out.admits(size) {
            return Ok(None);
        }
        self.slots.make_room(self.free.is_empty().into())?;
        self.unpaired.make_room(1)?;

        self.refused = false;
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            (self.slots.len() - 1) as u8
        });
        common.open_requests += 1;
        let target = paired
            .and_then(|at| self.announced.remove(at))
            .map(|announced| announced.1);
        if target.is_none() {
            self.unpaired.push_back(Unpaired {
                number: self.count,
                tag,
                slot: (!eager).then_some(slot),
            });
        }
        self.count = self.count.wrapping_add(1);
        let follows_large = std::mem::replace(&mut self.was_large, size > common.bulk.max_eager());

        let comm = self.peer;
        if eager {
            // SAFETY: the caller's promise, and it is not GPU memory unless it is empty.
            let payload = unsafe { buffer.bytes() };
            common.out.push(Frame::Eager { comm, tag, payload });
            common.out.check()?;
            self.credit -= cost;
            self.last_eager = common.out.end();
            self.run = (
                tag,
                if self.run.0 == tag {
                    self.run.1.saturating_add(cost)
                } else {
                    cost
                },
            );
            self.slots[usize::from(slot)] = Slot {
                size,
                state: State::Logged(common.out.end()),
            };
            return Ok(Some(slot));
        }
        common.out.push_lazy(Frame::Offer {
            comm,
            tag,
            size: size as u32,
            slot: slot.into(),
        });
        self.slots[usize::from(slot)] = Slot {
            size,
            state: State::Offered(buffer.span(), common.out.end()),
        };
        match target {
            Some(target) => self.pair(slot, target, common)?,
            // In a run of large messages the buffer will be announced unasked.
            None if follows_large && self.was_large && common.bulk.has_rails() => {}
            None => common.out.hurry(),
        }
        Ok(Some(slot))
    }

    pub fn collect(
        &mut self,
        slot: u8,
        link_busy: bool,
        may_gather: bool,
        common: &mut Common,
    ) -> Result<Option<usize>> {
        match self.slots.get_mut(usize::from(slot)) {
            None
            | Some(Slot {
                state: State::Free, ..
            }) => Err(Error::new(
                ErrorKind::InvalidArgument,
                "this request is not open",
            )),
            Some(entry) => {
                let reached = if link_busy {
                    common.out.acked()
                } else {
                    common.out.furthest()
                };
                // The caller must come back for a later message, and this one can leave with that.
                let gathers =
                    |end| may_gather && end < self.last_eager && common.out.unsent() < GATHER;
                if !matches!(entry.state, State::Logged(end) if end <= reached || gathers(end)) {
                    return Ok(None);
                }
                entry.state = State::Free;
                self.free.push(slot);
                self.collected = self.collected.wrapping_add(1);
                common.open_requests -= 1;
                common.totals.messages_sent += 1;
                common.totals.bytes_sent += entry.size as u64;
                Ok(Some(entry.size))
            }
        }
    }

    pub fn handle(&mut self, frame: Frame<'_>, common: &mut Common) -> Result<()> {
        match frame {
            Frame::Credit { bytes, seen, .. } => {
                self.credit = self.credit.saturating_add(bytes);
                self.run.1 = self.run.1.saturating_sub(bytes);
                self.forget_seen(seen);
            }
            Frame::Announce {
                tag, seen, target, ..
            } => {
                self.forget_seen(seen);
                let at = self.unpaired.iter().position(|message| message.tag == tag);
                match at.and_then(|at| self.unpaired.remove(at)) {
                    Some(Unpaired {
                        slot: Some(slot), ..
                    }) => self.pair(slot, target, common)?,
                    Some(_) => {}
                    None if self.announced.len() < MAX_SENDS => {
                        self.announced.make_room(1)?;
                        self.announced.push_back((tag, target))
                    }
                    None => {
                        return Err(violation(
                            "it announced more buffers than it can have posted",
                        ));
                    }
                }
            }
            Frame::Grant { slot, target, .. } => {
                let slot = u8::try_from(slot)
                    .map_err(|_| violation("it granted a send that cannot exist"))?;
                self.unpaired.retain(|message| message.slot != Some(slot));
                self.pair(slot, target, common)?;
            }
            Frame::Need { from, target, .. } => self.need(from as usize, target, common)?,
            // One-sided sends finish by themselves, so this may name one that is gone.
            Frame::Done { buffer, .. } => {
                if let Some((slot, transfer)) = self.find(buffer) {
                    transfer.received = true;
                    if transfer.writes == 0 {
                        self.finish(slot, 0, common);
                    }
                    common.bulk.delivered += 1;
                }
            }
            _ => return Err(violation("it sent data on a comm that it receives on")),
        }
        Ok(())
    }

    /// The receiver has dealt with these: it matches them itself.
    fn forget_seen(&mut self, seen: u32) {
        while self
            .unpaired
            .front()
            .is_some_and(|message| (message.number.wrapping_sub(seen) as i32) < 0)
        {
            self.unpaired.pop_front();
        }
    }

    fn pair(&mut self, slot: u8, target: Target, common: &mut Common) -> Result<()> {
        let Some(Slot {
            size,
            state: state @ State::Offered(..),
        }) = self.slots.get_mut(usize::from(slot))
        else {
            return Err(violation(
                "it gave a buffer to a send that was not waiting for one",
            ));
        };
        if *size > target.capacity as usize {
            return Err(oversize(*size, target.capacity as usize));
        }
        let State::Offered(source, offered) = std::mem::take(state) else {
            unreachable!()
        };
        if *size == 0 {
            // Its offer says it all.
            common.out.hurry();
            *state = State::Logged(offered);
            return Ok(());
        }
        common.bulk.enqueue(self.id, slot, &source, &target);
        *state = State::Moving(Transfer {
            source,
            target,
            next: 0,
            resumed_at: 0,
            writes: 0,
            noticed: false,
            received: false,
        });
        self.moving.push_back(slot);
        common.bulk.moving += 1;
        Ok(())
    }

    fn need(&mut self, from: usize, target: Target, common: &mut Common) -> Result<()> {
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

    fn transfer(&mut self, slot: u8) -> Option<&mut Transfer> {
        match self.slots.get_mut(usize::from(slot)) {
            Some(Slot {
                state: State::Moving(transfer),
                ..
            }) => Some(transfer),
            _ => None,
        }
    }

    fn find(&mut self, buffer: u32) -> Option<(u8, &mut Transfer)> {
        let fills = |slot: &u8| matches!(&self.slots[usize::from(*slot)].state, State::Moving(transfer) if transfer.target.buffer == buffer);
        let slot = self.moving.iter().copied().find(fills)?;
        Some((slot, self.transfer(slot)?))
    }

    fn finish(&mut self, slot: u8, logged: u64, common: &mut Common) {
        if self
            .transfer(slot)
            .is_some_and(|transfer| transfer.next < transfer.source.len)
        {
            common
                .bulk
                .remove(|comm, queued| (comm, queued) == (self.id, slot));
        }
        self.slots[usize::from(slot)].state = State::Logged(logged);
        self.forget_finished(common);
    }

    fn forget_finished(&mut self, common: &mut Common) {
        let before = self.moving.len();
        self.moving
            .retain(|&slot| matches!(self.slots[usize::from(slot)].state, State::Moving(_)));
        common.bulk.stop_moving(before - self.moving.len());
    }

    /// The rest of the message in `slot`, which [`Self::advance`] then shortens.
    pub fn rest(&mut self, slot: u8) -> Option<(Part, &Span, &Target)> {
        let comm = self.peer;
        let Transfer {
            source,
            target,
            next,
            ..
        } = self.transfer(slot).filter(|it| it.next < it.source.len)?;
        let [comm, buffer, size, offset, len] = [
            comm,
            target.buffer,
            source.len as u32,
            *next as u32,
            (source.len - *next) as u32,
        ]
        .map(Into::into);
        Some((
            Part {
                piece: Piece {
                    comm,
                    buffer,
                    size,
                    offset,
                    len,
                },
                address: source.address + *next,
                alone: false,
            },
            source,
            target,
        ))
    }

    pub fn advance(&mut self, slot: u8, bytes: usize, writes: u32) {
        if let Some(transfer) = self.transfer(slot) {
            transfer.next += bytes;
            transfer.writes += writes;
        }
    }

    /// The whole message was posted on the control link, so its notice need not wait for it.
    /// A `labelled` write is its own notice.
    pub fn notice_early(&mut self, slot: u8, labelled: bool, common: &mut Common) {
        let comm = self.peer;
        if let Some(transfer) = self.transfer(slot) {
            transfer.noticed = true;
            if labelled {
                if common.out.unsent() >= LAZY_LIMIT {
                    common.out.hurry();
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

    pub fn write_completed(&mut self, slot: u8, common: &mut Common) {
        let comm = self.peer;
        let Some(transfer) = self.transfer(slot) else {
            return;
        };
        transfer.writes -= 1;
        if transfer.writes > 0 || transfer.next < transfer.source.len {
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
            common.out.hurry();
            logged = common.out.end();
        }
        common.bulk.delivered += 1;
        self.finish(slot, logged, common);
    }

    pub fn is_moving(&self) -> bool {
        !self.moving.is_empty()
    }

    /// Whatever the old links held is lost; `Need` frames will say what arrived.
    pub fn restart(&mut self, common: &mut Common) {
        // The receiver may read that offer on links where its size does not count as large.
        self.was_large = false;
        for slot in &mut self.slots {
            match &mut slot.state {
                State::Moving(Transfer { received: true, .. }) => slot.state = State::Logged(0),
                State::Moving(transfer) => {
                    (transfer.next, transfer.writes, transfer.noticed) = (0, 0, false)
                }
                _ => {}
            }
        }
        self.forget_finished(common);
    }

    pub fn requeue(&self, common: &mut Common) {
        for &slot in &self.moving {
            if let State::Moving(transfer) = &self.slots[usize::from(slot)].state
                && transfer.next < transfer.source.len
            {
                common
                    .bulk
                    .enqueue(self.id, slot, &transfer.source, &transfer.target);
            }
        }
    }

    pub fn uses(&self, region: &Region) -> bool {
        self.slots.iter().any(|slot| match &slot.state {
            State::Offered(source, _) | State::Moving(Transfer { source, .. }) => {
                source.lies_in(region)
            }
            _ => false,
        })
    }

    /// Drops the large messages. Returns whether a link may still be reading one.
    pub fn abandon(&mut self, common: &mut Common) -> bool {
        common.bulk.remove(|comm, _| comm == self.id);
        for slot in &mut self.slots {
            match slot.state {
                // A receiver may close as soon as it has it, which can be before a write completes.
                State::Moving(Transfer { received: true, .. }) => slot.state = State::Logged(0),
                State::Offered(..) | State::Moving(_) => slot.state = State::Abandoned,
                _ => {}
            }
        }
        let was_moving = self.is_moving();
        self.forget_finished(common);
        was_moving
    }
}
