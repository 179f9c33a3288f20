//! What two processes agree on. Nothing here opens a socket, starts a thread or reads a clock:
//! links and the time are passed in. `docs/protocol.md` describes the bytes and the rules.

#[cfg(any(test, feature = "fuzzing"))]
pub mod blocks;
pub mod bulk;
pub mod epoch;
pub mod frame;
pub mod handle;
pub mod handshake;
#[cfg(any(test, feature = "fuzzing"))]
pub mod hostile;
pub mod lane;
pub mod liveness;
mod mux;
mod receiver;
mod sealed;
mod sender;
mod stream;

use std::fmt::Display;

pub use mux::{CommId, Fault, Mux, Notice, Opening, Totals, Waiting};
pub use stream::Outbox;

use crate::{Error, ErrorKind};

/// Raised by any change to the handle, the handshake or the frames.
pub const VERSION: u16 = 3;
/// Opens every handle and every connection.
pub const MAGIC: [u8; 6] = *b"rustnt";

/// The largest message.
pub const MAX_MESSAGE: usize = 1 << 30;
/// Buffers in one grouped receive.
pub const MAX_GROUP: usize = 8;
/// Open receives on one comm.
pub const MAX_RECEIVES: usize = 32;
/// Open sends on one comm.
pub const MAX_SENDS: usize = MAX_RECEIVES * MAX_GROUP;
/// Fabric links in one session.
pub const MAX_RAILS: usize = 8;
/// Messages are cut only at multiples of this, the line of NCCL's LL128 protocol.
pub const LINE: usize = 128;

/// The largest message that is sent without waiting for its receive.
pub const MAX_EAGER: usize = 32 << 10;
/// What a receiver may have to hold for one comm: each eager message's size plus its overhead.
pub(crate) const WINDOW: u32 = 512 << 10;
const EAGER_OVERHEAD: u32 = 64;
/// Credit is given back once this much is due.
const REFUND: u32 = WINDOW / 4;
/// No payload joins the outbox while it holds this much.
pub(crate) const REPLAY_LIMIT: usize = 4 << 20;

/// The peer sent something that no correct rustnet would.
fn violation(what: impl Display) -> Error {
    Error::new(
        ErrorKind::Remote,
        format_args!("the peer broke the protocol: {what}; please report this as a bug"),
    )
}

fn oversize(size: usize, capacity: usize) -> Error {
    Error::usage(format_args!(
        "a send of {size} bytes met a receive of {capacity} bytes; \
         check that all ranks make the same calls with the same sizes and NCCL settings"
    ))
}
