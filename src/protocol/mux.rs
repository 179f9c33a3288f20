//! All the comms of one session, over one control stream.

mod lifecycle;
mod pieces;
mod requests;
mod table;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use requests::Waiting;
use table::{Comms, Role};

use super::bulk::Way;
use super::common::{Common, Totals};
use super::frame::{Frame, Piece, Proof};
use super::stream::{Inbox, Outbox};
use super::window::ROOMY;
use super::{CommId, MAX_LANES, REPLAY_LIMIT, eager_cost, violation};
use crate::budget::{Block, Budget, Lease, Use};
use crate::transport::Link;
use crate::{Error, Result};

/// An acknowledgement is sent for its own sake after this many bytes.
const ACK_EVERY: usize = 256 << 10;
/// Only a peer that asks for replies and never acknowledges them gets the outbox this far.
const OUTBOX_LIMIT: usize = 16 * REPLAY_LIMIT;

/// Buffers that no message has passed through for this long are given back.
const IDLE: Duration = Duration::from_secs(10);

/// Why the control stream stopped.
#[derive(Debug)]
pub enum Fault {
    /// Another link can take over.
    Link(Error),
    /// The session cannot go on.
    Peer(Error),
}

/// What the peer said to the session rather than to a comm.
#[derive(Debug)]
pub enum Notice {
    /// To be answered with [`Mux::admit`] or [`Mux::refuse`].
    Open(Opening),
    Note(Vec<u8>),
}

#[derive(Debug)]
pub struct Opening {
    pub from: u32,
    pub listen: u64,
    pub label: u64,
    pub proof: Proof,
}

/// One side of a session: its comms, and the control stream in both directions.
pub struct Mux {
    comms: Comms,
    common: Common,
    inbox: Inbox,
    inbox_lease: Lease,
    /// Counts this session among those that share the budget.
    _counted: Option<Lease>,
    /// How many lanes the peer lets us have.
    lanes_allowed: usize,
    /// How many messages there had been at a review, and since when.
    unchanged: Option<(u64, Instant)>,
    notices: VecDeque<Notice>,
    /// Something other than acknowledgements has been read since the last one sent.
    owed: bool,
    /// A piece has. Its sender may be short of memory, and wait with the next until it hears so.
    awaited: bool,
    /// How much had been read at the last acknowledgement.
    told: u64,
    /// A failed comm's memory is still within reach of the links.
    fence_wanted: bool,
    /// The link holds bytes that it has yet to push on.
    link_busy: bool,
    used: bool,
    has_standing: bool,
}

impl Default for Mux {
    fn default() -> Self {
        Self::new(&Budget::default())
    }
}

impl Mux {
    pub(crate) fn new(budget: &Budget) -> Self {
        Self {
            comms: Comms::default(),
            common: Common::new(budget),
            inbox: Inbox::default(),
            inbox_lease: budget.lease(Use::Buffers),
            _counted: budget.take(Use::Sessions, 1),
            lanes_allowed: MAX_LANES,
            unchanged: None,
            notices: VecDeque::new(),
            owed: false,
            awaited: false,
            told: 0,
            fence_wanted: false,
            link_busy: false,
            used: false,
            has_standing: false,
        }
    }

    /// Lets messages of these `sizes` go ahead of their buffers, on a path that holds
    /// `in_flight` bytes. They are copied, so that their sends are done once a lane has them.
    pub fn send_ahead(&mut self, sizes: Range<usize>, in_flight: usize) {
        self.common.ahead = sizes.start.max(1)..sizes.end.min(Block::LARGEST + 1);
        // Credit comes back a round trip after the bytes have left the path.
        self.common.window_wanted = (ROOMY + 2 * in_flight).next_multiple_of(ROOMY);
    }

    pub fn sends_ahead(&self) -> bool {
        !self.common.ahead.is_empty()
    }

    /// Whether a message has been pushed since the last call. Its frame should leave before its
    /// pieces do.
    pub fn has_pushed(&mut self) -> bool {
        std::mem::take(&mut self.common.pushed)
    }

    /// How many small messages have been sent on comms that carry no large ones.
    pub fn interactive(&self) -> u64 {
        self.common.interactive
    }

    /// Follows the budget, and gives back memory that lies idle. To be called about once a second.
    pub fn review(&mut self, now: Instant) {
        let common = &mut self.common;
        common.window.review(now, &mut common.out);
        let messages = common.totals.messages_sent + common.totals.messages_received;
        let since = self.unchanged.filter(|it| it.0 == messages);
        let (_, since) = *self.unchanged.insert(since.unwrap_or((messages, now)));
        let idle = now.saturating_duration_since(since) >= IDLE;
        if idle || common.budget.is_tight(Use::Buffers) {
            common.out.shrink();
            self.inbox.shrink(&mut self.inbox_lease);
        }
        for (_, comm) in self.comms.iter() {
            if let Role::Receive(receiver) = &mut comm.role {
                receiver.shrink();
            }
        }
    }

    pub fn allow_lanes(&mut self, most: usize) {
        self.common.out.push(Frame::Lanes { most: most as u32 });
    }

    pub fn lanes_allowed(&self) -> usize {
        self.lanes_allowed
    }

    /// Sends whatever the peer is waiting for, and with it everything else.
    pub fn flush(&mut self, link: &mut dyn Link) -> Result<()> {
        if self.common.out.is_urgent() {
            self.acknowledge();
            self.common.out.write(link)?;
            self.link_busy = true;
        }
        if self.link_busy {
            self.link_busy = !link.flush()?;
        }
        Ok(())
    }

    /// Makes the next flush send the frames that were being batched, acknowledgements too.
    pub fn flush_soon(&mut self) {
        self.acknowledge();
        self.common.out.mark_urgent();
    }

    fn acknowledge(&mut self) {
        if std::mem::take(&mut self.owed) {
            self.told = self.inbox.received();
            self.common.out.push_ack(self.told);
        }
    }

    /// Reads what has arrived and acts on it. Returns whether anything had.
    pub fn read(&mut self, link: &mut dyn Link) -> Result<bool, Fault> {
        let mut any = false;
        // The bound keeps one call short however fast the peer sends.
        for _ in 0..4 {
            (self.inbox.make_room(&mut self.inbox_lease)).map_err(Fault::Peer)?;
            let (count, more) = self.inbox.read(link).map_err(Fault::Link)?;
            if count == 0 {
                break;
            }
            any = true;
            let mut inbox = std::mem::take(&mut self.inbox);
            let outcome = self.handle_all(&mut inbox);
            self.inbox = inbox;
            outcome.map_err(Fault::Peer)?;
            if !more {
                break;
            }
        }
        if !any
            && self.common.bulk.is_one_sided()
            && let Some(link) = link.one_sided()
        {
            while let Some((label, size)) = link.arrival() {
                any = true;
                self.arrived(label, size).map_err(Fault::Peer)?;
            }
        }
        // Acknowledgements count here, or a peer that sends nothing else would keep them all.
        let untold = (self.inbox.received() - self.told) as usize;
        if any && (self.awaited || untold.max(self.common.out.unsent()) >= ACK_EVERY) {
            (self.owed, self.awaited) = (true, false);
            self.flush_soon();
        }
        Ok(any)
    }

    fn arrived(&mut self, label: u32, size: usize) -> Result<()> {
        let (id, buffer) = Piece::unlabel(label);
        self.deliver(id, |role, common| match role {
            Role::Send(_) => Err(violation("it wrote to a comm that it receives on")),
            Role::Receive(receiver) => receiver.arrived(buffer, size, common),
        })
        .map(drop)
    }

    fn handle_all(&mut self, inbox: &mut Inbox) -> Result<()> {
        while let Some(frame) = inbox.next_frame()? {
            self.owed |= !matches!(frame, Frame::Ack { .. });
            self.handle(frame)?;
        }
        if self.common.out.held() > OUTBOX_LIMIT {
            return Err(violation("it does not acknowledge what it reads"));
        }
        Ok(())
    }

    fn handle(&mut self, frame: Frame<'_>) -> Result<()> {
        let common = &mut self.common;
        let id = match frame {
            Frame::Ack { offset } => return common.out.acknowledge(offset),
            Frame::Resumed { epoch } => {
                if epoch == common.epoch && !common.bulk.resumed {
                    common.bulk.resumed = true;
                    self.requeue();
                }
                return Ok(());
            }
            Frame::Note { text } => {
                self.notices.push_back(Notice::Note(text.to_vec()));
                return Ok(());
            }
            Frame::Open {
                from,
                listen,
                label,
                proof,
            } => {
                self.notices.push_back(Notice::Open(Opening {
                    from,
                    listen,
                    label,
                    proof,
                }));
                return Ok(());
            }
            Frame::Opened {
                comm,
                from,
                credit,
                proof,
            } => return self.opened(comm, from, credit, proof),
            Frame::Close {
                comm,
                misuse,
                reason,
            } => return self.closed(comm, misuse, reason),
            Frame::Room { bytes, recalled } => {
                common.credit.add(bytes, recalled, &mut common.out);
                return Ok(());
            }
            Frame::Want { size, returned } => {
                return common.window.want(size, returned, &mut common.out);
            }
            Frame::Lanes { most } => {
                self.lanes_allowed = MAX_LANES.min(most as usize);
                return Ok(());
            }
            Frame::Piece { piece, .. } => {
                self.awaited = true;
                piece.comm.get()
            }
            Frame::Eager { comm, .. }
            | Frame::Push { comm, .. }
            | Frame::ReadyToSend { comm, .. }
            | Frame::ReadyToReceive { comm, .. }
            | Frame::ClearToSend { comm, .. }
            | Frame::Need { comm, .. }
            | Frame::Credit { comm, .. }
            | Frame::Done { comm, .. }
            | Frame::Placed { comm, .. } => comm,
        };
        let delivered = self.deliver(id, |role, common| match role {
            Role::Send(sender) => sender.handle(frame, common),
            Role::Receive(receiver) => receiver.handle(frame, common),
        })?;
        let cost = match frame {
            _ if delivered => return Ok(()),
            Frame::Eager { payload, .. } => eager_cost(payload.len()),
            Frame::Push { size, .. } => {
                // Its pieces must not reach a later comm with this number.
                self.fence_wanted = true;
                Block::size_for(size as usize)
            }
            _ => return Ok(()),
        };
        self.common.window.pass(cost, &mut self.common.out)
    }

    /// Has a comm `act` on what the peer sent. An error fails only the comm. Returns false if it
    /// had failed before.
    #[inline]
    fn deliver(
        &mut self,
        id: CommId,
        act: impl FnOnce(&mut Role, &mut Common) -> Result<()>,
    ) -> Result<bool> {
        let comm = self.comms.get(id)?;
        if comm.error.is_some() {
            return Ok(false);
        }
        let outcome = act(&mut comm.role, &mut self.common);
        comm.wake();
        let delivered = |_: &mut Error| !comm.role.has_copies();
        if let Some(error) = outcome.err().or_else(|| comm.closing.take_if(delivered)) {
            self.fail(id, error);
        }
        Ok(true)
    }

    /// Begins `epoch` on new links. The old ones are gone and nothing still uses them. The peer
    /// has read `peer_received` bytes; `fabric_links` are the local devices of the one-sided links.
    pub fn resume(
        &mut self,
        epoch: u32,
        peer_received: u64,
        fabric_links: &[usize],
        way: Way,
    ) -> Result<()> {
        // Frames of an earlier epoch with this number would come back to life.
        if epoch <= self.common.epoch {
            return Err(violation("it went back to an earlier epoch"));
        }
        self.common.out.rewind(peer_received)?;
        self.inbox.discard();
        self.fence_wanted = false;
        self.common.condemned.clear();
        self.common.epoch = epoch;
        self.common.bulk.restart(fabric_links, way);
        for (_, comm) in self.comms.iter() {
            match &mut comm.role {
                Role::Send(sender) => sender.restart(&mut self.common),
                Role::Receive(receiver) => receiver.restart(&mut self.common),
            }
            comm.wake();
        }
        self.common.out.push(Frame::Resumed { epoch });
        Ok(())
    }

    pub fn note(&mut self, text: &[u8]) {
        self.common.out.push(Frame::Note { text });
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn epoch(&self) -> u32 {
        self.common.epoch
    }

    /// Whether the peer has been heard in this epoch.
    pub fn is_resumed(&self) -> bool {
        self.common.bulk.resumed
    }

    pub fn received(&self) -> u64 {
        self.inbox.received()
    }

    pub fn outbox(&self) -> &Outbox {
        &self.common.out
    }

    /// Whether a flush has work to do.
    pub fn must_flush(&self) -> bool {
        self.link_busy || self.common.out.is_urgent()
    }

    /// Whether the peer has yet to be told something, urgent or not.
    pub fn has_unsent(&self) -> bool {
        self.owed || self.link_busy || self.common.out.unsent() > 0
    }

    /// Whether the links must be dropped, because a failed comm's memory is within their reach.
    pub fn fence_wanted(&self) -> bool {
        self.fence_wanted
    }

    /// Whether the peer has everything that matters. Acknowledgements are not acknowledged.
    pub fn is_acknowledged(&self) -> bool {
        self.common.out.is_acknowledged() && self.common.bulk.kept == 0
    }

    /// About how many bytes of sends that were reported done the peer may still lack.
    pub fn outstanding(&self) -> usize {
        self.common.out.held() + self.common.bulk.kept
    }

    pub fn expects_pieces(&self) -> bool {
        self.common.exposed > 0
    }

    pub fn open_requests(&self) -> usize {
        self.common.open_requests
    }

    #[inline]
    pub fn totals(&self) -> Totals {
        let mut totals = self.common.totals;
        totals.wire_bytes_sent += self.common.out.furthest();
        totals.wire_bytes_received += self.inbox.received();
        totals
    }

    /// A lane has `sent` or `received` so many bytes.
    pub fn count_on_wire(&mut self, sent: usize, received: usize) {
        self.common.totals.wire_bytes_sent += sent as u64;
        self.common.totals.wire_bytes_received += received as u64;
    }
}
