//! Lanes: links that carry pieces of large messages one way. Their bytes move outside the
//! session's lock, straight between the link and the callers' buffers.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use super::receiver::Landing;
pub use incoming::{Incoming, Sink};
pub use outgoing::{Outgoing, Source};

use super::frame::Piece;

/// What comes before the bytes of each piece.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub piece: Piece,
    pub coding: U32,
}

const HEADER: usize = size_of::<Header>();

// The values of `Header::coding`.
pub const RAW: u32 = 0;
/// Each block of the codec follows its length. One of its full length is not encoded.
pub const BLOCKS: u32 = 1;
/// There is no piece, and none will follow. It is answered with one byte.
pub const GOODBYE: u32 = 2;

/// The length that comes before a block.
const PREFIX: usize = size_of::<U32>();

/// How a step on a lane ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Bytes moved, and more may.
    Moved,
    /// The same, and they completed an incoming piece.
    Landed,
    /// The link has no room, or nothing to read.
    Blocked,
    /// There is nothing to send.
    Idle,
    /// Both ends are done with the link, and nothing is lost by dropping it.
    Left,
}

impl Step {
    pub fn moved(self) -> bool {
        matches!(self, Self::Moved | Self::Landed)
    }

    fn after(bytes: usize) -> Self {
        if bytes == 0 {
            Self::Blocked
        } else {
            Self::Moved
        }
    }
}
