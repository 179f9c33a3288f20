//! Large messages that have their buffers: which way each goes, and in what order.

mod cut;

use std::collections::VecDeque;
use std::ops::Range;

pub use cut::Cut;

use super::frame::{Frame, MAX_TAIL, Piece, Target};
use super::liveness::Marks;
use super::mux::{CommId, Comms, Mux, Role};
use super::sender::Sender;
use super::{LINE, MAX_EAGER};
use crate::Result;
use crate::memory::Span;
use crate::transport::{Action, Link, Operation};

/// A message goes to the back of its queue after this much, so that it holds up no other comm.
const TURN: usize = 4 << 20;
/// Pieces join the control stream only while it holds less than this.
const LOGGED_AHEAD: usize = 1 << 20;
/// A one-sided message is spread over the rails only in shares of this much or more.
const MIN_STRIPE: usize = 64 << 10;
/// Past this, the copies of an eager message cost more than a one-sided write and its notice.
const MAX_EAGER_ON_RAILS: usize = 4 << 10;

/// How large messages travel when they cannot be written directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    /// They wait.
    #[default]
    Held,
    /// On lanes, unless GPU memory is involved.
    Lanes,
    /// Copied into the control stream, which is slow but always there.
    Logged,
}

/// A piece, and where its bytes are.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub piece: Piece,
    pub address: usize,
    /// Its sender has nothing else to do, so what counts is how soon it arrives.
    pub alone: bool,
}

/// One link of a fabric. The first of a session also carries the control stream.
pub struct Rail {
    pub link: Box<dyn Link>,
    /// The local device.
    pub device: usize,
    writes: VecDeque<(CommId, u8)>,
    completed: u64,
}

impl Rail {
    pub fn new(link: Box<dyn Link>, device: usize) -> Self {
        Self {
            link,
            device,
            writes: VecDeque::new(),
            completed: 0,
        }
    }
}

type Queue = VecDeque<(CommId, u8)>;

#[derive(Default)]
pub(super) struct Bulk {
    /// The peer has said what it lacks in this epoch.
    pub resumed: bool,
    /// Grows when a large message has reached the peer, or is resumed further on.
    pub delivered: u64,
    /// Messages that have their buffers and are not done.
    pub moving: usize,
    /// The pieces that lanes have taken since none was moving, counted from the first ever.
    turns: Range<u64>,
    way: Way,
    /// The local device of each rail, if they are one-sided.
    devices: Vec<usize>,
    next_rail: usize,
    direct: Queue,
    lanes: Queue,
    logged: Queue,
    /// Messages that only rails can carry, while there are none but some may come.
    stranded: Queue,
    expects_rails: bool,
}

impl Bulk {
    pub fn restart(&mut self, devices: &[usize], way: Way) {
        self.remove(|_, _| true);
        (self.resumed, self.way, self.next_rail) = (false, way, 0);
        devices.clone_into(&mut self.devices);
    }

    pub fn stop_moving(&mut self, messages: usize) {
        self.moving -= messages;
        if self.moving == 0 {
            self.turns.start = self.turns.end;
        }
    }

    /// Cutting a message up shortens its journey, but only while lanes would otherwise be idle.
    fn share_out(&self, cut: Cut) -> Cut {
        let shares = cut.shares.div_ceil(self.moving.max(1));
        Cut { shares, ..cut }
    }

    /// Whether messages can be written directly.
    pub fn has_rails(&self) -> bool {
        !self.devices.is_empty()
    }

    /// The largest message that is worth copying rather than placing.
    pub fn max_eager(&self) -> usize {
        if self.has_rails() {
            MAX_EAGER_ON_RAILS
        } else {
            MAX_EAGER
        }
    }

    pub fn target(&self, buffer: u32, span: &Span, polled: bool) -> Target {
        let mut target = Target {
            buffer,
            capacity: span.len as u32,
            on_gpu: span.on_gpu(),
            direct_only: polled && span.on_gpu(),
            ..Target::default()
        };
        for (key, &device) in target.keys.iter_mut().zip(&self.devices) {
            let registration = span.registration(device);
            let Some(registration) = registration.filter(|it| !polled || it.fills_in_order())
            else {
                return target;
            };
            *key = registration.remote_key();
        }
        if !self.devices.is_empty() {
            (target.address, target.key_count) = (span.address as u64, self.devices.len() as u8);
        }
        target
    }

    pub fn enqueue(&mut self, comm: CommId, slot: u8, source: &Span, target: &Target) {
        let direct = target.key_count > 0
            && usize::from(target.key_count) == self.devices.len()
            && self
                .devices
                .iter()
                .all(|&device| source.registration(device).is_some());
        let queue = match self.way {
            _ if !self.resumed => return,
            _ if direct => &mut self.direct,
            Way::Held => return,
            _ if target.direct_only && self.expects_rails => &mut self.stranded,
            Way::Lanes if !source.on_gpu() && !target.on_gpu => &mut self.lanes,
            _ => &mut self.logged,
        };
        queue.push_back((comm, slot));
    }

    pub fn remove(&mut self, unwanted: impl Fn(CommId, u8) -> bool) {
        for queue in [
            &mut self.direct,
            &mut self.lanes,
            &mut self.logged,
            &mut self.stranded,
        ] {
            queue.retain(|&(comm, slot)| !unwanted(comm, slot));
        }
    }
}

fn sender(comms: &mut Comms, id: CommId) -> Option<&mut Sender> {
    match &mut comms.get(id).ok()?.role {
        Role::Send(sender) => Some(sender),
        Role::Receive(_) => None,
    }
}

/// Takes the next piece of the message at the front of `queue`.
fn take(queue: &mut Queue, comms: &mut Comms, cut: Cut) -> Option<(CommId, Part, bool)> {
    let &(comm, slot) = queue.front()?;
    let sender = sender(comms, comm)?;
    let (mut part, source, _) = sender.rest(slot)?;
    let on_gpu = source.on_gpu();
    let (start, len) = (part.piece.offset.get() as usize, cut.first(&part.piece));
    if len == part.piece.len.get() as usize {
        queue.pop_front();
    } else if start / TURN != (start + len) / TURN {
        queue.rotate_left(1);
    }
    part.piece.len.set(len as u32);
    sender.advance(slot, len, 0);
    Some((comm, part, on_gpu))
}

impl Mux {
    pub(super) fn requeue(&mut self) {
        self.common.bulk.remove(|_, _| true);
        for (_, comm) in self.comms.iter() {
            if let Role::Send(sender) = &comm.role {
                sender.requeue(&mut self.common);
            }
        }
    }

    /// Says whether the session is on TCP only until it has rails.
    pub fn expect_rails(&mut self, expected: bool) {
        self.common.bulk.expects_rails = expected;
    }

    /// Whether a message cannot go on without rails.
    pub fn is_stranded(&self) -> bool {
        !self.common.bulk.stranded.is_empty()
    }

    /// The local device of each one-sided rail of the latest epoch.
    pub fn rail_devices(&self) -> &[usize] {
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
        let rest = |&(comm, slot)| Some(sender(&mut self.comms, comm)?.rest(slot)?.0.piece);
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

    /// Whether large messages are waiting for [`Self::log_pieces`] or [`Self::drive_rails`].
    pub fn has_control_work(&self) -> bool {
        !(self.common.bulk.logged.is_empty() && self.common.bulk.direct.is_empty())
    }

    /// The next piece for a lane to send. Its bytes stay valid as for [`Self::send`].
    pub fn take_piece(&mut self, cut: Cut) -> Option<Part> {
        let bulk = &mut self.common.bulk;
        let cut = bulk.share_out(cut);
        let (_, part, _) = take(&mut bulk.lanes, &mut self.comms, cut)?;
        bulk.turns.end += 1;
        Some(part)
    }

    /// Copies pieces that have no better way into the control stream.
    pub fn log_pieces(&mut self) {
        let cut = Cut {
            shares: 1,
            sizes: (LINE, MAX_TAIL),
        };
        while !self.common.bulk.logged.is_empty()
            && self.common.out.held() < LOGGED_AHEAD
            && self.common.out.admits(MAX_TAIL)
        {
            let common = &mut self.common;
            let Some((comm, Part { piece, address, .. }, on_gpu)) =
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

    /// Posts one-sided writes. The control stream must be flushed next, on the first rail.
    pub fn post_writes(&mut self, rails: &mut [Rail]) -> Result<()> {
        let count = rails.len();
        let cut = Cut {
            shares: count,
            sizes: (MIN_STRIPE, usize::MAX),
        };
        while let Some(&(comm, slot)) = self.common.bulk.direct.front() {
            let Some(sender) = sender(&mut self.comms, comm) else {
                break;
            };
            let Some((Part { piece, address, .. }, source, target)) = sender.rest(slot) else {
                break;
            };
            let len = cut.first(&piece);
            let whole = len == source.len;
            let index = if whole { 0 } else { self.common.bulk.next_rail };
            let rail = &mut rails[index];
            let (Some(local), Some(link)) =
                (source.registration(rail.device), rail.link.one_sided())
            else {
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
            // SAFETY: the send is not done before this completes, and if it is abandoned the
            // links are dropped.
            if !unsafe { link.post(&operation) }? {
                break;
            }
            if index > 0 {
                link.settle();
            }
            let labelled = whole && piece.label().is_some_and(|label| link.label(label));
            rail.writes.push_back((comm, slot));
            sender.advance(slot, len, 1);
            if whole {
                sender.notice_early(slot, labelled, &mut self.common);
            } else {
                self.common.bulk.next_rail = (index + 1) % count;
            }
            if len == piece.len.get() as usize {
                self.common.bulk.direct.pop_front();
            }
        }
        Ok(())
    }

    /// Finishes the sends whose writes have completed. Returns whether any write is still open.
    pub fn reap_writes(&mut self, rails: &mut [Rail]) -> Result<bool> {
        for rail in rails.iter_mut().filter(|rail| !rail.writes.is_empty()) {
            let Some(link) = rail.link.one_sided() else {
                continue;
            };
            let completed = link.completed()?;
            while rail.completed < completed
                && let Some((comm, slot)) = rail.writes.pop_front()
            {
                rail.completed += 1;
                if let Some(sender) = sender(&mut self.comms, comm) {
                    sender.write_completed(slot, &mut self.common);
                    self.comms.get(comm)?.wake();
                }
            }
        }
        Ok(rails.iter().any(|rail| !rail.writes.is_empty()))
    }
}
