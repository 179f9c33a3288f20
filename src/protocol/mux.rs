//! All the comms of one session, over one control stream.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crossbeam_utils::sync::Unparker;

use super::bulk::{Bulk, Way};
use super::frame::{Frame, Piece, Proof};
use super::receiver::{Landing, Receiver};
use super::sender::Sender;
use super::stream::{Inbox, Outbox};
use super::{MAX_GROUP, REPLAY_LIMIT, WINDOW, violation};
use crate::memory::{Buffer, Copier, Region};
use crate::transport::Link;
use crate::{Error, ErrorKind, Result};

/// This side's number for a comm. It is reused once both sides have closed the comm.
pub type CommId = u32;

/// An acknowledgement is sent for its own sake after this many bytes.
const ACK_EVERY: usize = 256 << 10;
/// Only a peer that asks for replies and never acknowledges them gets the outbox this far.
const OUTBOX_LIMIT: usize = 16 * REPLAY_LIMIT;
const MAX_REASON: usize = 600;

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

/// The comm that has waited longest with no request finishing.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub sending: bool,
    pub age: Duration,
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

pub(super) enum Role {
    Send(Sender),
    Receive(Receiver),
}

pub(super) struct Comm {
    pub role: Role,
    /// Until the peer has answered `Open`: the proof that it must give.
    awaited: Option<Proof>,
    /// Once set, `Close` has been sent or will answer `Opened`.
    error: Option<Error>,
    /// The peer will say no more about it.
    peer_closed: bool,
    released: bool,
    waker: Option<Unparker>,
    /// How many requests had been collected at some time, with others waiting ever since.
    sample: Option<(u32, Instant)>,
}

impl Comm {
    pub(super) fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.unpark();
        }
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }
}

#[derive(Default)]
pub(super) struct Comms {
    table: Vec<Option<Box<Comm>>>,
    free: Vec<CommId>,
    /// Those that the peer has not closed.
    live: usize,
}

impl Comms {
    pub(super) fn get(&mut self, id: CommId) -> Result<&mut Comm> {
        let comm = self
            .table
            .get_mut(id as usize)
            .and_then(Option::as_deref_mut);
        comm.ok_or_else(|| violation(format_args!("it named comm {id}, which is not open")))
    }

    pub(super) fn iter(&mut self) -> impl Iterator<Item = (CommId, &mut Comm)> {
        (0..)
            .zip(&mut self.table)
            .filter_map(|(id, comm)| Some((id, comm.as_deref_mut()?)))
    }

    fn add(&mut self, role: impl FnOnce(CommId) -> Role, awaited: Option<Proof>) -> CommId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.table.push(None);
            self.table.len() as CommId - 1
        });
        let role = role(id);
        let comm = Comm {
            role,
            awaited,
            error: None,
            peer_closed: false,
            released: false,
            waker: None,
            sample: None,
        };
        self.table[id as usize] = Some(Box::new(comm));
        self.live += 1;
        id
    }

    fn update(&mut self, id: CommId, peer_closed: bool, released: bool) {
        let Ok(comm) = self.get(id) else { return };
        let newly_closed = peer_closed && !comm.peer_closed;
        comm.peer_closed |= peer_closed;
        comm.released |= released;
        if comm.peer_closed && comm.released {
            self.table[id as usize] = None;
            self.free.push(id);
        }
        self.live -= usize::from(newly_closed);
    }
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
}

/// The control stream.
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
        // Acknowledgements count here, or a peer that sends nothing else would keep them all.
        let untold = (self.inbox.received() - self.told) as usize;
        if any && untold.max(self.common.out.unsent()) >= ACK_EVERY {
            self.owed = true;
            self.hurry();
        }
        Ok(any)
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
        let comm = self.comms.get(id)?;
        if comm.error.is_some() {
            return Ok(());
        }
        let outcome = match &mut comm.role {
            Role::Send(sender) => sender.handle(frame, common),
            Role::Receive(receiver) => receiver.handle(frame, common),
        };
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
        self.common.out.rewind(peer_received)?;
        self.inbox.discard();
        self.fence_wanted = false;
        self.common.epoch = epoch;
        self.common.bulk.restart(rails, way);
        for (_, comm) in self.comms.iter() {
            match &mut comm.role {
                Role::Send(sender) => sender.restart(),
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

/// Opening and closing comms.
impl Mux {
    /// Asks the peer for a comm to its listener `listen`. It must answer with `awaited`.
    pub fn open(&mut self, listen: u64, label: u64, proof: Proof, awaited: Proof) -> CommId {
        let from = self
            .comms
            .add(|id| Role::Send(Sender::new(id)), Some(awaited));
        self.common.out.push(Frame::Open {
            from,
            listen,
            label,
            proof,
        });
        self.used = true;
        from
    }

    pub fn is_open(&mut self, id: CommId) -> Result<bool> {
        let comm = self.comms.get(id)?;
        comm.awaited
            .map_or(Ok(true), |_| comm.check().map(|()| false))
    }

    /// If the comm `may_use_gpu` memory, nothing is sent eagerly until it is known not to.
    pub fn admit(&mut self, opening: &Opening, proof: Proof, may_use_gpu: bool) -> CommId {
        let from = self.comms.add(
            |_| Role::Receive(Receiver::new(opening.from, may_use_gpu)),
            None,
        );
        let credit = if may_use_gpu { 0 } else { WINDOW };
        self.common.out.push(Frame::Opened {
            comm: opening.from,
            from,
            credit,
            proof,
        });
        self.used = true;
        from
    }

    pub fn refuse(&mut self, opening: &Opening, reason: &str) {
        self.common.out.push(Frame::Close {
            comm: opening.from,
            misuse: true,
            reason: reason.as_bytes(),
        });
    }

    fn opened(&mut self, id: CommId, from: u32, credit: u32, proof: Proof) -> Result<()> {
        let comm = self.comms.get(id)?;
        let (Role::Send(sender), true) = (&mut comm.role, comm.awaited == Some(proof)) else {
            return Err(violation(
                "it accepted a comm without proof of the handle's secret",
            ));
        };
        comm.awaited = None;
        sender.opened(from, credit);
        if comm.error.is_some() {
            self.common.out.push(Frame::Close {
                comm: from,
                misuse: false,
                reason: b"it gave up connecting",
            });
        }
        Ok(())
    }

    fn closed(&mut self, id: CommId, misuse: bool, reason: &[u8]) -> Result<()> {
        self.comms.get(id)?;
        let kind = if misuse {
            ErrorKind::InvalidUsage
        } else {
            ErrorKind::Remote
        };
        let reason = String::from_utf8_lossy(&reason[..reason.len().min(MAX_REASON)]);
        self.fail(
            id,
            Error::new(kind, format_args!("the peer ended this comm: {reason}")),
        );
        self.comms.update(id, true, false);
        Ok(())
    }

    /// Ends a comm at both ends. Messages that have arrived whole can still be received.
    pub(super) fn fail(&mut self, id: CommId, error: Error) {
        let Ok(comm @ Comm { error: None, .. }) = self.comms.get(id) else {
            return;
        };
        let (peer, reachable) = match &mut comm.role {
            Role::Send(sender) => (sender.peer, sender.abandon(&mut self.common)),
            Role::Receive(receiver) => (receiver.peer, receiver.abandon(&error, &mut self.common)),
        };
        self.fence_wanted |= reachable;
        if comm.awaited.is_none() {
            let (text, misuse) = (error.to_string(), error.kind() == ErrorKind::InvalidUsage);
            let reason = &text.as_bytes()[..text.len().min(MAX_REASON)];
            self.common.out.push(Frame::Close {
                comm: peer,
                misuse,
                reason,
            });
        }
        comm.error = Some(error);
        comm.wake();
    }

    /// Ends every comm. The peer is not waited for.
    pub fn fail_all(&mut self, error: &Error) {
        for id in 0..self.comms.table.len() as CommId {
            self.fail(id, error.clone());
            self.comms.update(id, true, false);
        }
    }

    /// Ends every comm, as their owner would.
    pub fn close_all(&mut self) {
        for id in 0..self.comms.table.len() as CommId {
            self.fail(
                id,
                Error::remote("its communicator was destroyed or aborted; see that rank's log"),
            );
        }
    }

    /// The owner is done with the comm.
    pub fn release(&mut self, id: CommId) {
        self.fail(id, Error::remote("it was closed, as when a communicator is destroyed or aborted; see that rank's log"));
        if let Ok(comm) = self.comms.get(id) {
            self.common.open_requests -= comm.role.activity().0;
            comm.waker = None;
        }
        self.comms.update(id, false, true);
    }

    /// Fails the comm if an unfinished request uses `region`. Returns whether it has failed.
    pub fn withdraw(&mut self, id: CommId, region: &Region) -> bool {
        let Ok(comm) = self.comms.get(id) else {
            return false;
        };
        let in_use = match &comm.role {
            Role::Send(sender) => sender.uses(region),
            Role::Receive(receiver) => receiver.uses(region),
        };
        let failed = in_use || comm.error.is_some();
        if in_use {
            self.fail(
                id,
                Error::remote(
                    "memory was deregistered in mid-transfer, as when a communicator is aborted",
                ),
            );
        }
        failed
    }

    pub fn note_gpu_memory(&mut self, id: CommId) {
        if let Ok(Comm {
            role: Role::Receive(receiver),
            ..
        }) = self.comms.get(id)
        {
            receiver.has_gpu_memory = true;
        }
    }

    pub fn set_waker(&mut self, id: CommId, waker: Unparker) {
        if let Ok(comm) = self.comms.get(id) {
            comm.waker = Some(waker);
        }
    }

    /// For sends that finished because the link took their bytes.
    pub fn wake_all(&mut self) {
        self.comms.iter().for_each(|(_, comm)| comm.wake());
    }

    pub fn check(&mut self, id: CommId) -> Result<()> {
        self.comms.get(id)?.check()
    }

    /// Comms that the peer has not closed.
    pub fn live_comms(&self) -> usize {
        self.comms.live
    }

    pub fn was_used(&self) -> bool {
        self.used
    }

    /// Ages requests by sampling, so that no message pays for reading the clock.
    pub fn longest_wait(&mut self, now: Instant) -> Option<Waiting> {
        let waits = self.comms.iter().filter_map(|(_, comm)| {
            let (open, collected) = comm.role.activity();
            let refused = matches!(&comm.role, Role::Send(sender) if sender.refused);
            if (open == 0 && !refused) || comm.error.is_some() {
                comm.sample = None;
                return None;
            }
            let since = comm
                .sample
                .filter(|sample| sample.0 == collected)
                .map_or(now, |sample| sample.1);
            comm.sample = Some((collected, since));
            Some(Waiting {
                sending: matches!(comm.role, Role::Send(_)),
                age: now.saturating_duration_since(since),
            })
        });
        waits.max_by_key(|waiting| waiting.age)
    }
}

impl Role {
    /// Requests open, and collected so far.
    fn activity(&self) -> (usize, u32) {
        match self {
            Self::Send(sender) => (sender.open(), sender.collected),
            Self::Receive(receiver) => (receiver.open(), receiver.collected),
        }
    }
}

fn wrong_direction() -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        "a comm carries data one way only",
    )
}

/// Requests.
impl Mux {
    /// Returns the request's slot, or `None` to be asked again.
    ///
    /// # Safety
    /// `buffer` stays readable and unchanged until the request is done, or the comm has failed
    /// and the links that it had then are gone.
    pub unsafe fn send(&mut self, id: CommId, buffer: Buffer<'_>, tag: i32) -> Result<Option<u8>> {
        let comm = self.comms.get(id)?;
        comm.check()?;
        let Role::Send(sender) = &mut comm.role else {
            return Err(wrong_direction());
        };
        // SAFETY: the caller's promise.
        let outcome = unsafe { sender.post(buffer, tag, &mut self.common) };
        outcome.inspect_err(|error| self.fail(id, error.clone()))
    }

    pub fn collect_send(&mut self, id: CommId, slot: u8) -> Result<Option<usize>> {
        let comm = self.comms.get(id)?;
        let Role::Send(sender) = &mut comm.role else {
            return Err(wrong_direction());
        };
        // The receiver may have closed on getting bytes that the link has not reported gone.
        let link_busy = self.link_busy && comm.error.is_none();
        match sender.collect(slot, link_busy, &mut self.common)? {
            None => comm.check().map(|()| None),
            done => Ok(done),
        }
    }

    /// Returns the request's slot, or `None` to be asked again. A GPU kernel reads `polled`
    /// buffers while they fill.
    ///
    /// # Safety
    /// The buffers stay writable, and are otherwise unused, for as long as in [`Self::send`].
    pub unsafe fn receive(
        &mut self,
        id: CommId,
        buffers: &[(Buffer<'_>, i32)],
        polled: bool,
    ) -> Result<Option<u8>> {
        let comm = self.comms.get(id)?;
        let Role::Receive(receiver) = &mut comm.role else {
            return Err(wrong_direction());
        };
        // SAFETY: the caller's promise.
        let outcome = unsafe { receiver.post(buffers, polled, &mut self.common) };
        outcome.inspect_err(|error| self.fail(id, error.clone()))
    }

    pub fn collect_receive(
        &mut self,
        id: CommId,
        slot: u8,
        sizes: &mut [usize; MAX_GROUP],
    ) -> Result<Option<usize>> {
        let comm = self.comms.get(id)?;
        let Role::Receive(receiver) = &mut comm.role else {
            return Err(wrong_direction());
        };
        match receiver.collect(slot, sizes, &mut self.common)? {
            None => comm.check().map(|()| None),
            done => Ok(done),
        }
    }

    /// Where a piece that is arriving on a lane goes. After an error the lane is useless.
    pub fn begin_piece(&mut self, piece: &Piece) -> Result<Landing> {
        self.with_receiver(piece, |receiver, _| receiver.begin(piece))
    }

    /// The piece given to [`Self::begin_piece`] is in place.
    pub fn end_piece(&mut self, piece: &Piece) -> Result<()> {
        self.with_receiver(piece, |receiver, common| receiver.end(piece, common))
    }

    fn with_receiver<T>(
        &mut self,
        piece: &Piece,
        act: impl FnOnce(&mut Receiver, &mut Common) -> Result<T>,
    ) -> Result<T> {
        let comm = self.comms.get(piece.comm.get())?;
        comm.check()?;
        let Role::Receive(receiver) = &mut comm.role else {
            return Err(wrong_direction());
        };
        let outcome = act(receiver, &mut self.common);
        comm.wake();
        outcome.inspect_err(|error| self.fail(piece.comm.get(), error.clone()))
    }
}
