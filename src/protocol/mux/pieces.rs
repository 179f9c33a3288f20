//! Hands the pieces of large messages to lanes, to fabric links or to the control stream.

use std::ops::Range;

use super::Mux;
use super::table::{Comms, Role};
use crate::Result;
use crate::protocol::bulk::{Cut, FabricLink, Part, Queue, Queued, Way};
use crate::protocol::frame::{Frame, MAX_TAIL};
use crate::protocol::liveness::Marks;
use crate::protocol::sender::Sender;
use crate::protocol::{CommId, LINE};
use crate::transport::{Action, Operation};

/// A message goes to the back of its queue after this much, so that it holds up no other comm.
const TURN: usize = 4 << 20;
/// Pieces join the control stream only while it holds less than this.
const LOGGED_AHEAD: usize = 1 << 20;
/// A one-sided message is spread over the fabric links only in shares of this much or more.
const MIN_STRIPE: usize = 64 << 10;

fn sender(comms: &mut Comms, id: CommId) -> Option<&mut Sender> {
    match &mut comms.get(id).ok()?.role {
        Role::Send(sender) => Some(sender),
        Role::Receive(_) => None,
    }
}

/// Takes the next piece of the message at the front of `queue`.
fn take(queue: &mut Queue, comms: &mut Comms, cut: Cut) -> Option<(Queued, Part, bool)> {
    let &(comm, number) = queue.front()?;
    let sender = sender(comms, comm)?;
    let (mut part, source, _) = sender.rest(number)?;
    let on_gpu = source.on_gpu();
    let (start, len) = (part.piece.offset.get() as usize, cut.first(&part.piece));
    if len == part.piece.len.get() as usize {
        queue.pop_front();
    } else if start / TURN != (start + len) / TURN {
        queue.rotate_left(1);
    }
    part.piece.len.set(len as u32);
    sender.advance(number, len, 0);
    Some(((comm, number), part, on_gpu))
}

impl Mux {
    pub(super) fn requeue(&mut self) {
        self.common.bulk.remove(|_| true);
        for (_, comm) in self.comms.iter() {
            if let Role::Send(sender) = &comm.role {
                sender.requeue(&mut self.common);
            }
        }
    }

    /// The local device of each one-sided fabric link of the latest epoch.
    pub fn fabric_devices(&self) -> &[usize] {
        &self.common.bulk.devices
    }

    pub fn way(&self) -> Way {
        self.common.bulk.way
    }

    pub fn set_way(&mut self, way: Way) {
        if std::mem::replace(&mut self.common.bulk.way, way) != way {
            self.requeue();
        }
    }

    pub fn marks(&mut self) -> Marks {
        let mut comms = self.comms.iter();
        let moving =
            comms.any(|(_, comm)| matches!(&comm.role, Role::Send(sender) if sender.is_moving()));
        Marks {
            control: self.common.out.acked(),
            bulk: moving.then_some(self.common.bulk.delivered),
        }
    }

    /// How many messages have pieces for lanes to take.
    pub fn lane_work(&self) -> usize {
        self.common.bulk.lanes.len()
    }

    /// About how many pieces they will make.
    pub fn pieces_waiting(&mut self, cut: Cut) -> usize {
        let bulk = &self.common.bulk;
        let rest = |&(comm, number)| Some(sender(&mut self.comms, comm)?.rest(number)?.0.piece);
        let front = bulk.lanes.front().and_then(rest);
        front.map_or(0, |rest| {
            bulk.share_out(cut).count(&rest) + bulk.lanes.len() - 1
        })
    }

    /// How many large messages are on their way out.
    pub fn moving(&self) -> usize {
        self.common.bulk.moving
    }

    /// The numbers of the last piece before the latest lull, and of the last piece taken.
    pub fn turns(&self) -> Range<u64> {
        self.common.bulk.turns.clone()
    }

    /// Whether large messages are waiting for [`Self::log_pieces`] or [`Self::post_writes`].
    pub fn has_control_work(&self) -> bool {
        !(self.common.bulk.logged.is_empty() && self.common.bulk.direct.is_empty())
    }

    /// The next piece for a lane to send. Its bytes stay valid as for [`Self::send`].
    pub fn take_piece(&mut self, cut: Cut) -> Option<Part> {
        let bulk = &mut self.common.bulk;
        let cut = bulk.share_out(cut);
        let ((comm, index), mut part, _) = take(&mut bulk.lanes, &mut self.comms, cut)?;
        bulk.turns.end += 1;
        part.keep = sender(&mut self.comms, comm)?.keep(index, &part.piece, &self.common);
        Some(part)
    }

    /// The lane that took `part` in this epoch has copied it. That may finish its send.
    pub fn kept(&mut self, part: &Part) {
        let Some((id, index)) = part.keep.map(|keep| keep.message) else {
            return;
        };
        if let Ok(comm) = self.comms.get(id)
            && let Role::Send(sender) = &mut comm.role
            && sender.kept(index, part.piece.len.get() as usize, &mut self.common)
        {
            comm.wake();
        }
    }

    /// Copies pieces that have no better way into the control stream.
    pub fn log_pieces(&mut self) {
        let cut = Cut {
            shares: 1,
            sizes: (LINE, MAX_TAIL),
            paced: false,
        };
        while !self.common.bulk.logged.is_empty()
            && self.common.out.held() < LOGGED_AHEAD
            && self.common.out.admits(MAX_TAIL)
        {
            let common = &mut self.common;
            let Some(((comm, _), Part { piece, address, .. }, on_gpu)) =
                take(&mut common.bulk.logged, &mut self.comms, cut)
            else {
                return;
            };
            // SAFETY: the piece lies in the buffer of a send that is not done.
            match unsafe {
                common
                    .copier
                    .read(address, piece.len.get() as usize, on_gpu)
            } {
                Ok(payload) => common.out.push(Frame::Piece {
                    epoch: common.epoch,
                    piece,
                    payload,
                }),
                Err(error) => self.fail(comm, error),
            }
        }
    }

    /// Posts one-sided writes. The control stream must be flushed next, on the first fabric link.
    pub fn post_writes(&mut self, fabric_links: &mut [FabricLink]) -> Result<()> {
        let count = fabric_links.len();
        let cut = Cut {
            shares: count,
            sizes: (MIN_STRIPE, usize::MAX),
            paced: false,
        };
        while let Some(&(comm, number)) = self.common.bulk.direct.front() {
            let Some(sender) = sender(&mut self.comms, comm) else {
                break;
            };
            let Some((Part { piece, address, .. }, source, target)) = sender.rest(number) else {
                break;
            };
            let len = cut.first(&piece);
            let whole = len == source.len;
            // The first fabric link is the quickest, as only its writes need no notice after them.
            let is_busy = len > self.common.bulk.max_eager()
                && fabric_links.iter().any(|fabric_link| fabric_link.open > 0);
            let index = if whole && !is_busy {
                0
            } else {
                self.common.bulk.next_link
            };
            let fabric_link = &mut fabric_links[index];
            let (Some(local), Some(link)) = (
                source.registration(fabric_link.device),
                fabric_link.link.one_sided(),
            ) else {
                break;
            };
            let operation = Operation {
                action: Action::Write,
                local,
                local_address: address,
                remote_address: target.address + u64::from(piece.offset.get()),
                remote_key: target.keys[index],
                len,
            };
            let queue = link.steer(comm);
            // SAFETY: the send is not done before this completes, and if it is abandoned the
            // links are dropped.
            if !unsafe { link.post(&operation) }? {
                break;
            }
            let labelled = whole && index == 0 && piece.label().is_some_and(|it| link.label(it));
            let in_stream = index == 0 && queue == 0;
            if !labelled && !in_stream {
                link.settle();
            }
            if fabric_link.writes.len() <= queue {
                fabric_link.writes.resize_with(queue + 1, Default::default);
            }
            fabric_link.writes[queue].0.push_back((comm, number));
            fabric_link.open += 1;
            sender.advance(number, len, 1);
            self.common.totals.wire_bytes_sent += len as u64;
            if labelled || (whole && in_stream) {
                sender.notice_early(number, labelled, &mut self.common);
            }
            self.common.bulk.next_link = if index + 1 < count { index + 1 } else { 0 };
            if len == piece.len.get() as usize {
                self.common.bulk.direct.pop_front();
            }
        }
        Ok(())
    }

    /// Finishes the sends whose writes have completed. Returns whether any write is still open.
    pub fn reap_writes(&mut self, fabric_links: &mut [FabricLink]) -> Result<bool> {
        for fabric_link in fabric_links
            .iter_mut()
            .filter(|fabric_link| fabric_link.open > 0)
        {
            let Some(link) = fabric_link.link.one_sided() else {
                continue;
            };
            let in_stream = link.completed()?;
            let queues = fabric_link.writes.iter_mut().enumerate();
            for (queue, (writes, seen)) in queues.filter(|it| !it.1.0.is_empty()) {
                let completed = match queue {
                    0 => in_stream,
                    _ => link.completed_aside(queue),
                };
                while *seen < completed
                    && let Some((comm, number)) = writes.pop_front()
                {
                    (*seen, fabric_link.open) = (*seen + 1, fabric_link.open - 1);
                    if let Some(sender) = sender(&mut self.comms, comm) {
                        sender.write_completed(number, &mut self.common);
                        self.comms.get(comm)?.wake();
                    }
                }
            }
        }
        Ok(fabric_links.iter().any(|fabric_link| fabric_link.open > 0))
    }
}
