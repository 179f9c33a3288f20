//! The frames of the control stream, and the header of a piece. See `docs/protocol.md`.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{LINE, MAX_FABRIC_LINKS, MAX_MESSAGE, violation};
use crate::Result;

/// The most bytes that follow a frame's words.
pub const MAX_TAIL: usize = 64 << 10;
const MAX_WORDS: usize = 8;
const HEADER: usize = 8;
/// The longest frame.
pub const MAX_FRAME: usize = HEADER + 4 * MAX_WORDS + MAX_TAIL;

/// Shows that its sender holds a handle's secret.
pub type Proof = [u8; 16];

/// A posted receive buffer, as the sender knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub buffer: u32,
    pub capacity: u32,
    pub on_gpu: bool,
    /// Zero unless there are keys.
    pub address: u64,
    /// One key for each fabric link if it can be written directly, or none.
    pub key_count: u8,
    pub keys: [u64; MAX_FABRIC_LINKS],
}

impl Target {
    /// The place that the receiver finds for a pushed message.
    pub fn pushed(buffer: u32, size: usize) -> Self {
        Self {
            buffer,
            capacity: size as u32,
            ..Self::default()
        }
    }
}

/// Says where the bytes that follow it belong.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Piece {
    pub comm: U32,
    pub buffer: U32,
    /// Of the whole message.
    pub size: U32,
    pub offset: U32,
    pub len: U32,
}

impl Piece {
    /// Names its buffer in the 31 bits that go with a write: the comm, and the number's low half.
    pub fn label(&self) -> Option<u32> {
        (self.comm.get() < 1 << 15).then(|| self.comm.get() << 16 | self.buffer.get() & 0xffff)
    }

    /// The two parts of a [`Self::label`].
    pub fn unlabel(label: u32) -> (u32, u16) {
        (label >> 16, label as u16)
    }

    /// The bytes of the message that it covers, if they are a legal cut.
    pub fn range(&self) -> Result<std::ops::Range<usize>> {
        let (size, start) = (self.size.get() as usize, self.offset.get() as usize);
        let end = start + self.len.get() as usize;
        let whole_lines = start % LINE == 0 && (end.is_multiple_of(LINE) || end == size);
        if size > MAX_MESSAGE || end > size || start == end || !whole_lines {
            return Err(violation(format_args!(
                "a piece covers {start}..{end} of {size} bytes"
            )));
        }
        Ok(start..end)
    }
}

/// `comm` is always the number that the frame's reader gave to the comm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// The low 32 bits of how much of the stream has been read.
    Ack {
        offset: u32,
    },
    /// Ends the `Need` frames that open an epoch.
    Resumed {
        epoch: u32,
    },
    /// For the session, not for a comm.
    Note {
        text: &'a [u8],
    },
    Open {
        from: u32,
        listen: u64,
        label: u64,
        proof: Proof,
    },
    Opened {
        comm: u32,
        from: u32,
        credit: u32,
        proof: Proof,
    },
    Close {
        comm: u32,
        misuse: bool,
        reason: &'a [u8],
    },
    /// A whole small message.
    Eager {
        comm: u32,
        tag: i32,
        payload: &'a [u8],
    },
    /// Stands for a large message in the order of messages.
    ReadyToSend {
        comm: u32,
        tag: i32,
        size: u32,
        slot: u32,
    },
    /// Stands for a large message whose pieces are sent at once, under its own number.
    Push {
        comm: u32,
        tag: i32,
        size: u32,
    },
    /// A buffer that was still free after `seen` messages.
    ReadyToReceive {
        comm: u32,
        tag: i32,
        seen: u32,
        target: Target,
    },
    /// The buffer for an `ReadyToSend`, unless it was announced.
    ClearToSend {
        comm: u32,
        slot: u32,
        target: Target,
    },
    /// A buffer that lacks everything from byte `from` on.
    Need {
        comm: u32,
        from: u32,
        target: Target,
    },
    Credit {
        comm: u32,
        bytes: u32,
        seen: u32,
    },
    Done {
        comm: u32,
        buffer: u32,
        seen: u32,
    },
    /// More of the session's window, or a request for some back.
    Room {
        bytes: u32,
        recalled: u32,
    },
    /// The window that a sender would like, and what it gives back.
    Want {
        size: u32,
        returned: u32,
    },
    /// How many lanes the frame's reader may have.
    Lanes {
        most: u32,
    },
    /// Part of a large message that has no better way. Void after `epoch`.
    Piece {
        epoch: u32,
        piece: Piece,
        payload: &'a [u8],
    },
    /// The message was written directly. Void after `epoch`, unless that is zero.
    Placed {
        comm: u32,
        buffer: u32,
        size: u32,
        epoch: u32,
    },
}

fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

fn whole(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline]
fn put(out: &mut impl FnMut(&[u8]), kind: u8, words: &[u32], tail: &[u8]) {
    let mut head = [U32::ZERO; 2 + MAX_WORDS];
    head[0].set(u32::from(kind) | (words.len() as u32) << 8);
    head[1].set(tail.len() as u32);
    head[2..]
        .iter_mut()
        .zip(words)
        .for_each(|(to, &word)| to.set(word));
    out(head[..2 + words.len()].as_bytes());
    out(tail);
}

fn put_target(out: &mut impl FnMut(&[u8]), kind: u8, [a, b, c]: [u32; 3], target: &Target) {
    let [low, high] = halves(target.address);
    let words = [
        a,
        b,
        c,
        target.buffer,
        target.capacity,
        u32::from(target.on_gpu),
        low,
        high,
    ];
    put(
        out,
        kind,
        &words,
        target.keys.map(U64::new)[..target.key_count.into()].as_bytes(),
    );
}

fn target(words: &[u32], tail: &[u8]) -> Option<Target> {
    let &[buffer, capacity, on_gpu @ 0..=1, low, high] = words else {
        return None;
    };
    let given = <[U64]>::ref_from_bytes(tail).ok()?;
    let mut keys = [0; MAX_FABRIC_LINKS];
    keys.get_mut(..given.len())?
        .iter_mut()
        .zip(given)
        .for_each(|(key, word)| *key = word.get());
    let (address, key_count) = (whole(low, high), given.len() as u8);
    address.checked_add(capacity.into())?;
    Some(Target {
        buffer,
        capacity,
        on_gpu: on_gpu > 0,
        address,
        key_count,
        keys,
    })
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn encode(&self, out: &mut impl FnMut(&[u8])) {
        match *self {
            Self::Ack { offset } => put(out, 1, &[offset], &[]),
            Self::Resumed { epoch } => put(out, 2, &[epoch], &[]),
            Self::Note { text } => put(out, 3, &[], text),
            Self::Open {
                from,
                listen,
                label,
                ref proof,
            } => {
                let ([a, b], [c, d]) = (halves(listen), halves(label));
                put(out, 4, &[from, a, b, c, d], proof);
            }
            Self::Opened {
                comm,
                from,
                credit,
                ref proof,
            } => put(out, 5, &[comm, from, credit], proof),
            Self::Close {
                comm,
                misuse,
                reason,
            } => put(out, 6, &[comm, misuse.into()], reason),
            Self::Eager { comm, tag, payload } => put(out, 7, &[comm, tag as u32], payload),
            Self::ReadyToSend {
                comm,
                tag,
                size,
                slot,
            } => put(out, 8, &[comm, tag as u32, size, slot], &[]),
            Self::ReadyToReceive {
                comm,
                tag,
                seen,
                ref target,
            } => put_target(out, 9, [comm, tag as u32, seen], target),
            Self::ClearToSend {
                comm,
                slot,
                ref target,
            } => put_target(out, 10, [comm, slot, 0], target),
            Self::Need {
                comm,
                from,
                ref target,
            } => put_target(out, 11, [comm, from, 0], target),
            Self::Credit { comm, bytes, seen } => put(out, 12, &[comm, bytes, seen], &[]),
            Self::Done { comm, buffer, seen } => put(out, 13, &[comm, buffer, seen], &[]),
            Self::Piece {
                epoch,
                piece:
                    Piece {
                        comm,
                        buffer,
                        size,
                        offset,
                        ..
                    },
                payload,
            } => {
                put(
                    out,
                    14,
                    &[epoch, comm.get(), buffer.get(), size.get(), offset.get()],
                    payload,
                );
            }
            Self::Placed {
                comm,
                buffer,
                size,
                epoch,
            } => put(out, 15, &[comm, buffer, size, epoch], &[]),
            Self::Room { bytes, recalled } => put(out, 16, &[bytes, recalled], &[]),
            Self::Want { size, returned } => put(out, 17, &[size, returned], &[]),
            Self::Lanes { most } => put(out, 18, &[most], &[]),
            Self::Push { comm, tag, size } => put(out, 19, &[comm, tag as u32, size], &[]),
        }
    }

    /// The frame at the start of `bytes` and its length, or `None` if it is not whole yet.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>> {
        let Some((&[kind, count, a, b, len @ ..], rest)) = bytes.split_first_chunk::<HEADER>()
        else {
            return Ok(None);
        };
        let (count, len) = (usize::from(count), u32::from_le_bytes(len) as usize);
        let malformed = || {
            violation(format_args!(
                "a frame of kind {kind} has {count} words and {len} bytes"
            ))
        };
        if count > MAX_WORDS || len > MAX_TAIL || [a, b] != [0, 0] {
            return Err(malformed());
        }
        let Some(body) = rest.get(..4 * count + len) else {
            return Ok(None);
        };
        let (head, tail) = body.split_at(4 * count);
        let mut words = [0; MAX_WORDS];
        for (word, bytes) in words.iter_mut().zip(head.as_chunks().0) {
            *word = u32::from_le_bytes(*bytes);
        }
        let frame = Self::from_parts(kind, &words[..count], tail).ok_or_else(malformed)?;
        Ok(Some((frame, HEADER + body.len())))
    }

    fn from_parts(kind: u8, words: &[u32], tail: &'a [u8]) -> Option<Self> {
        Some(match (kind, words, tail) {
            (1, &[offset], []) => Self::Ack { offset },
            (2, &[epoch], []) => Self::Resumed { epoch },
            (3, [], text) => Self::Note { text },
            (4, &[from, a, b, c, d], proof) => Self::Open {
                from,
                listen: whole(a, b),
                label: whole(c, d),
                proof: proof.try_into().ok()?,
            },
            (5, &[comm, from, credit], proof) => Self::Opened {
                comm,
                from,
                credit,
                proof: proof.try_into().ok()?,
            },
            (6, &[comm, misuse @ (0 | 1)], reason) => Self::Close {
                comm,
                misuse: misuse == 1,
                reason,
            },
            (7, &[comm, tag], payload) => Self::Eager {
                comm,
                tag: tag as i32,
                payload,
            },
            (8, &[comm, tag, size, slot], []) => Self::ReadyToSend {
                comm,
                tag: tag as i32,
                size,
                slot,
            },
            (9, &[comm, tag, seen, ref rest @ ..], keys) => Self::ReadyToReceive {
                comm,
                tag: tag as i32,
                seen,
                target: target(rest, keys)?,
            },
            (10, &[comm, slot, 0, ref rest @ ..], keys) => Self::ClearToSend {
                comm,
                slot,
                target: target(rest, keys)?,
            },
            (11, &[comm, from, 0, ref rest @ ..], keys) => Self::Need {
                comm,
                from,
                target: target(rest, keys)?,
            },
            (12, &[comm, bytes, seen], []) => Self::Credit { comm, bytes, seen },
            (13, &[comm, buffer, seen], []) => Self::Done { comm, buffer, seen },
            (14, &[epoch, comm, buffer, size, offset], payload) => {
                let [comm, buffer, size, offset, len] =
                    [comm, buffer, size, offset, payload.len() as u32].map(U32::new);
                Self::Piece {
                    epoch,
                    piece: Piece {
                        comm,
                        buffer,
                        size,
                        offset,
                        len,
                    },
                    payload,
                }
            }
            (15, &[comm, buffer, size, epoch], []) => Self::Placed {
                comm,
                buffer,
                size,
                epoch,
            },
            (16, &[bytes, recalled], []) => Self::Room { bytes, recalled },
            (17, &[size, returned], []) => Self::Want { size, returned },
            (18, &[most], []) => Self::Lanes { most },
            (19, &[comm, tag, size], []) => Self::Push {
                comm,
                tag: tag as i32,
                size,
            },
            _ => return None,
        })
    }
}
