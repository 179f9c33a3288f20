//! All the comms of one session, over one control stream.

mod lifecycle;
mod requests;
mod table;

use std::collections::VecDeque;

pub use requests::Waiting;
pub(super) use table::{Comms, Role};

use super::bulk::{Bulk, Way};
use super::frame::{Frame, Piece, Proof};
use super::stream::{Inbox, Outbox};
use super::{REPLAY_LIMIT, violation};
use crate::memory::Copier;
use crate::transport::Link;
use crate::{Error, Result};

/// This side's number for a comm. It is reused once both sides have closed the comm.
pub type CommId = u32;

/// An acknowledgement is sent for its own sake after this many bytes.
const ACK_EVERY: usize = 256 << 10;
/// Only a peer that asks for replies and never acknowledges them gets the outbox this far.
const OUTBOX_LIMIT: usize = 16 * REPLAY_LIMIT;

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

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
}

/// What the comms share.
#[derive(Default)]
pub(super) struct Common {
    pub out: Outbox,
    pub bulk: Bulk,
    pub copier: Copier,
    pub totals: Totals,
    /// Counts the sets of links. Zero before the first.
    pub epoch: u32,
    /// Buffers that the peer may be filling.
    pub exposed: usize,
    /// Requests that callers have yet to collect.
    pub open_requests: usize,
}

/// One side of a session: its comms, and the control stream in both directions.
#[derive(Default)]
pub struct Mux {
    pub(super) comms: Comms,
    pub(super) common: Common,
    inbox: Inbox,
    notices: VecDeque<Notice>,
    /// Something other than acknowledgements has been read since the last one sent.
    owed: bool,
    /// How much had been read by then.
    told: u64,
    /// A failed comm's memory is still within reach of the links.
    fence_wanted: bool,
    /// The link holds bytes that it has yet to push on.
    link_busy: bool,
    used: bool,
    has_standing: bool,
}

impl Mux {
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

    /// Makes the next flush send what was waiting for company, acknowledgements too.
    pub fn hurry(&mut self) {
        self.acknowledge();
        self.common.out.hurry();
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
            self.inbox.make_room().map_err(Fault::Peer)?;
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
            && self.common.bulk.has_rails()
            && let Some(link) = link.one_sided()
        {
            while let Some((label, size)) = link.arrival() {
                any = true;
                self.arrived(label, size).map_err(Fault::Peer)?;
            }
        }
        // Acknowledgements count here, or a peer that sends nothing else would keep them all.
        let untold = (self.inbox.received() - self.told) as usize;
        if any && untold.max(self.common.out.unsent()) >= ACK_EVERY {
            self.owed = true;
            self.hurry();
        }
        Ok(any)
    }

    fn arrived(&mut self, label: u32, size: usize) -> Result<()> {
        let (id, buffer) = Piece::unlabel(label);
        self.deliver(id, |role, common| match role {
            Role::Send(_) => Err(violation("it wrote to a comm that it receives on")),
            Role::Receive(receiver) => receiver.arrived(buffer, size, common),
        })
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
            Frame::Piece { piece, .. } => piece.comm.get(),
            Frame::Eager { comm, .. }
            | Frame::Offer { comm, .. }
            | Frame::Announce { comm, .. }
            | Frame::Grant { comm, .. }
            | Frame::Need { comm, .. }
            | Frame::Credit { comm, .. }
            | Frame::Done { comm, .. }
            | Frame::Placed { comm, .. } => comm,
        };
        self.deliver(id, |role, common| match role {
            Role::Send(sender) => sender.handle(frame, common),
            Role::Receive(receiver) => receiver.handle(frame, common),
        })
    }

    /// Has a comm `act` on what the peer sent, unless it has failed. An error fails only the comm.
    fn deliver(
        &mut self,
        id: CommId,
        act: impl FnOnce(&mut Role, &mut Common) -> Result<()>,
    ) -> Result<()> {
        let comm = self.comms.get(id)?;
        if comm.error.is_some() {
            return Ok(());
        }
        let outcome = act(&mut comm.role, &mut self.common);
        comm.wake();
        if let Err(error) = outcome {
            self.fail(id, error);
        }
        Ok(())
    }

    /// Begins `epoch` on new links. The old ones are gone and nothing still uses them. The peer
    /// has read `peer_received` bytes; `rails` are the local devices of the one-sided links.
    pub fn resume(
        &mut self,
        epoch: u32,
        peer_received: u64,
        rails: &[usize],
        way: Way,
    ) -> Result<()> {
        // Frames of an earlier epoch with this number would come back to life.
        if epoch <= self.common.epoch {
            return Err(violation("it went back to an earlier epoch"));
        }
        self.common.out.rewind(peer_received)?;
        self.inbox.discard();
        self.fence_wanted = false;
        self.common.epoch = epoch;
        self.common.bulk.restart(rails, way);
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
    pub fn has_news(&self) -> bool {
        self.owed || self.link_busy || self.common.out.unsent() > 0
    }

    /// Whether the links must be dropped, because a failed comm's memory is within their reach.
    pub fn fence_wanted(&self) -> bool {
        self.fence_wanted
    }

    /// Whether the peer has everything that matters. Acknowledgements are not acknowledged.
    pub fn is_acknowledged(&self) -> bool {
        self.common.out.is_acknowledged()
    }

    pub fn expects_pieces(&self) -> bool {
        self.common.exposed > 0
    }

    pub fn open_requests(&self) -> usize {
        self.common.open_requests
    }

    pub fn totals(&self) -> Totals {
        self.common.totals
    }
}
