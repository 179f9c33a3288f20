//! The cases for the net table, one module a topic.

pub mod close;
pub mod connect;
pub mod devices;
pub mod faults;
mod flow;
pub mod gpu;
pub mod group;
pub mod init;
pub mod memory;
pub mod polled;
pub mod progress;
pub mod scale;
pub mod transfer;

use anyhow::Result;
use plugin_loader::net::Comm;
use plugin_loader::{Context, Handle, RecvComm, SendComm, wait};

use super::trial::Trial;
use flow::{Flow, Plan};

/// This rank's end of a connection from rank 0 to rank 1.
enum End {
    Send(SendComm),
    Recv(RecvComm),
}

impl End {
    fn open(trial: &Trial, context: &Context) -> Result<Self> {
        let (rank, device) = (trial.rank, trial.device());
        Ok(match trial.first() {
            true => Self::Send(rank.connect(context, device, 1)?),
            false => Self::Recv(rank.accept(context, device, 0)?),
        })
    }

    fn comm(&self) -> &Comm {
        match self {
            Self::Send(comm) => comm,
            Self::Recv(comm) => comm,
        }
    }

    fn flow(&self, plan: &Plan) -> Result<Flow<'_>> {
        match self {
            Self::Send(comm) => Flow::sending(comm, plan),
            Self::Recv(comm) => Flow::receiving(comm, plan),
        }
    }

    /// Plays this rank's part in `plan`.
    fn carry(&self, plan: &Plan) -> Result<()> {
        self.flow(plan)?.finish()
    }

    fn close(self) -> Result<()> {
        match self {
            Self::Send(comm) => comm.close(),
            Self::Recv(comm) => comm.close(),
        }
    }
}

/// Sends `plan` on one comm while receiving it on the other, from one thread.
fn exchange((send, recv): &(SendComm, RecvComm), plan: &Plan) -> Result<()> {
    flow::finish_all(&mut [Flow::sending(send, plan)?, Flow::receiving(recv, plan)?])
}

/// Opens `count` comms each way between two ranks, all at once from one thread. They are
/// connected in the opposite order to that of their listeners.
fn open_many(trial: &Trial, context: &Context, count: usize) -> Result<Vec<(SendComm, RecvComm)>> {
    let listening = (0..count).map(|_| context.listen(trial.device()));
    let (listeners, handles): (Vec<_>, Vec<_>) = listening.collect::<Result<_>>()?;
    trial.rank.send(trial.peer(), handles)?;
    let mut handles: Vec<Handle> = trial.rank.recv(trial.peer())?;
    let mut listeners: Vec<_> = listeners.into_iter().map(Some).collect();
    let mut sends: Vec<_> = (0..count).map(|_| None).collect();
    let mut recvs = Vec::from_iter((0..count).map(|_| None));
    wait(|| {
        for (send, handle) in sends.iter_mut().zip(&mut handles).rev() {
            if send.is_none() {
                *send = context.connect(trial.device(), handle)?;
            }
        }
        for (recv, slot) in recvs.iter_mut().zip(&mut listeners) {
            if let Some(listener) = slot {
                *recv = listener.accept()?;
            }
            if let Some(listener) = slot.take_if(|_| recv.is_some()) {
                listener.close()?;
            }
        }
        let all = sends.iter().all(Option::is_some) && recvs.iter().all(Option::is_some);
        Ok(all.then_some(()))
    })?;
    Ok(sends
        .into_iter()
        .flatten()
        .zip(recvs.into_iter().flatten())
        .collect())
}
