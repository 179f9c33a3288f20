//! Opening comms, and every way in which they end.

use crossbeam_utils::sync::Unparker;

use super::table::{Comm, Role};
use super::{Mux, Opening};
use crate::memory::Region;
use crate::protocol::frame::{Frame, Proof};
use crate::protocol::receiver::Receiver;
use crate::protocol::sender::Sender;
use crate::protocol::{CommId, WINDOW, violation};
use crate::{Error, ErrorKind, Result};

const MAX_REASON: usize = 600;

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
        self.common.window.open(&mut self.common.out);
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

    pub(super) fn opened(
        &mut self,
        id: CommId,
        from: u32,
        credit: u32,
        proof: Proof,
    ) -> Result<()> {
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

    pub(super) fn closed(&mut self, id: CommId, misuse: bool, reason: &[u8]) -> Result<()> {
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
    pub fn fail(&mut self, id: CommId, error: Error) {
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
        for id in 0..self.comms.limit() {
            self.fail(id, error.clone());
            self.comms.update(id, true, false);
        }
    }

    /// Ends a comm once the peer has the messages that were reported sent. With a large send
    /// still open, that is at once.
    fn close(&mut self, id: CommId, why: Error) {
        match self.comms.get(id) {
            Ok(comm) if comm.role.has_copies() => _ = comm.closing.get_or_insert(why),
            _ => self.fail(id, why),
        }
    }

    /// Ends every comm, as their owner would.
    pub fn close_all(&mut self) {
        for id in 0..self.comms.limit() {
            self.close(
                id,
                Error::remote("its communicator was destroyed or aborted; see that rank's log"),
            );
        }
    }

    /// The owner is done with the comm.
    pub fn release(&mut self, id: CommId) {
        self.close(id, Error::remote("it was closed, as when a communicator is destroyed or aborted; see that rank's log"));
        if let Ok(comm) = self.comms.get(id) {
            self.common.open_requests -= comm.role.activity().0;
            comm.waker = None;
            if let Role::Receive(receiver) = &mut comm.role {
                receiver.drop_early(0, &mut self.common);
            }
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
}
