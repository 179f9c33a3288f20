//! One link's bytes in both directions: records, cut into packets and put back in order.
//!
//! A large write takes four steps, each told by one of the [`Marks`] that every packet bears:
//!
//! 1. Its record arrives, and the receiver posts the buffer: `cleared`.
//! 2. The sender sends the bytes. That completes while they are still unchanged: `vouched`. Some
//!    fabrics let the receiver fetch them even after the sender has given up its buffer.
//! 3. The receiver has both the bytes and that word, and reads on past the record: `consumed`.
//! 4. The sender sees that, and counts the write as complete.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::MAX_TAGGED;
use crate::{Error, Result};

/// How far a sender may be ahead of what its peer has consumed.
const WINDOW: usize = 512 << 10;
/// The most that one record carries. Two copies of this much cost less than a large write's steps.
pub const MAX_PAYLOAD: usize = 64 << 10;

/// How far one end has got. Each only grows, so packets may overtake one another.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Marks {
    /// Bytes of the stream that have arrived without a gap.
    received: U64,
    consumed: U64,
    /// Counts of transfers.
    cleared: U64,
    vouched: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// Names the link at the receiving end.
    pub token: U64,
    /// Where in the stream the rest of the packet belongs.
    offset: U64,
    marks: Marks,
}

/// The kinds of record: bytes for `recv`, a write with its bytes, and a write without them.
const BYTES: u32 = 1;
const COPY: u32 = 2;
const TRANSFER: u32 = 3;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    kind: U32,
    len: U32,
    /// For a write, where it goes.
    key: U64,
    address: U64,
}

const RECORD: usize = size_of::<Record>();

/// A range of registered memory.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub key: u64,
    pub address: usize,
    pub len: usize,
}

impl Place {
    fn part(self, offset: usize, most: usize) -> Self {
        let (address, len) = (
            self.address.wrapping_add(offset),
            most.min(self.len - offset),
        );
        Self {
            address,
            len,
            ..self
        }
    }
}

/// The tagged messages of one direction, numbered from the link's start.
#[derive(Default)]
pub struct Transfers {
    /// Each with whether it has completed here.
    open: VecDeque<(Place, bool)>,
    first: u64,
    posted: u64,
    finished: u64,
}

impl Transfers {
    /// So many are with the fabric at once.
    const DEPTH: u64 = 16;

    /// The number and the memory of the next one to post, if that is below `limit`.
    fn next(&self, limit: u64) -> Option<(u64, Place)> {
        let (place, _) = self.open.get((self.posted - self.first) as usize)?;
        (self.posted < limit.min(self.first + Self::DEPTH)).then_some((self.posted, *place))
    }

    fn finish(&mut self, number: u64) {
        self.open[(number - self.first) as usize].1 = true;
        self.finished += 1;
    }

    fn pop_finished(&mut self) -> bool {
        let finished = self.open.front().is_some_and(|transfer| transfer.1);
        if finished {
            self.open.pop_front();
            self.first += 1;
        }
        finished
    }
}

/// A stretch of a stream, addressed by offsets in it.
#[derive(Default)]
struct Stretch {
    bytes: Vec<u8>,
    base: u64,
}

impl Stretch {
    fn end(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    fn at(&mut self, range: Range<u64>) -> &mut [u8] {
        &mut self.bytes[(range.start - self.base) as usize..(range.end - self.base) as usize]
    }

    /// Forgets what is before `offset`, once that is no less than what would have to be moved.
    fn forget(&mut self, offset: u64) {
        if offset - self.base >= self.end() - offset {
            self.bytes.drain(..(offset - self.base) as usize);
            self.base = offset;
        }
    }
}

#[derive(Default)]
pub struct Stream {
    theirs: Marks,
    /// Ours, as last sent.
    told: Marks,
    /// The peer waits for our marks.
    urgent: bool,
    pub heard: bool,

    out: Stretch,
    sent: u64,
    outgoing: Transfers,
    /// Where the last record of each open write ends.
    writes: VecDeque<u64>,
    completed: u64,

    inbox: Stretch,
    /// Packets behind a gap.
    early: BinaryHeap<Reverse<(u64, u64)>>,
    received: u64,
    /// The end of the last whole record.
    parsed: u64,
    consumed: u64,
    /// The whole records from `consumed` on, each with the part of the stream that is its payload.
    records: VecDeque<(u32, Place, Range<u64>)>,
    incoming: Transfers,
}

fn violation(what: &str) -> Error {
    Error::remote(format_args!("the peer broke the fabric's protocol: {what}"))
}

impl Stream {
    fn room(&self) -> usize {
        WINDOW - (self.out.end() - self.theirs.consumed.get()) as usize
    }

    fn append(&mut self, kind: u32, place: Place, payload: &[u8]) {
        let record = Record {
            kind: kind.into(),
            len: (place.len as u32).into(),
            key: place.key.into(),
            address: (place.address as u64).into(),
        };
        self.out.bytes.extend_from_slice(record.as_bytes());
        self.out.bytes.extend_from_slice(payload);
    }

    /// Takes bytes from the front of `bytes`, and returns how many.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        let len = (bytes.len().min(MAX_PAYLOAD)).min(self.room().saturating_sub(RECORD));
        if len > 0 {
            self.append(
                BYTES,
                Place {
                    len,
                    ..Place::default()
                },
                &bytes[..len],
            );
        }
        len
    }

    /// Queues a write of at most [`MAX_PAYLOAD`] bytes as a copy, if there is room.
    pub fn copy(&mut self, bytes: &[u8], to: Place) -> bool {
        let fits = RECORD + bytes.len() <= self.room();
        if fits {
            self.append(COPY, to, bytes);
            self.writes.push_back(self.out.end());
        }
        fits
    }

    /// Queues a write as tagged messages, if there is room.
    pub fn transfer(&mut self, from: Place, to: Place) -> bool {
        let offsets = (0..from.len).step_by(MAX_TAGGED);
        let fits = RECORD * offsets.len() <= self.room();
        if fits {
            for offset in offsets {
                self.append(TRANSFER, to.part(offset, MAX_TAGGED), &[]);
                self.outgoing
                    .open
                    .push_back((from.part(offset, MAX_TAGGED), false));
            }
            self.writes.push_back(self.out.end());
        }
        fits
    }

    /// How many writes are in the peer's memory.
    pub fn completed(&mut self) -> u64 {
        while self
            .writes
            .front()
            .is_some_and(|&end| end <= self.theirs.consumed.get())
        {
            self.writes.pop_front();
            self.completed += 1;
        }
        self.completed
    }

    fn marks(&self) -> Marks {
        Marks {
            received: self.received.into(),
            consumed: self.consumed.into(),
            cleared: self.incoming.posted.into(),
            vouched: self.outgoing.first.into(),
        }
    }

    pub fn has_packet(&self) -> bool {
        self.urgent || self.sent < self.out.end()
    }

    /// Writes the next packet for the link `token` into `room`, and returns its length.
    pub fn packet(&mut self, token: u64, room: &mut [u8]) -> usize {
        let (head, rest) = room.split_at_mut(size_of::<Header>());
        let header = Header {
            token: token.into(),
            offset: self.sent.into(),
            marks: self.marks(),
        };
        head.copy_from_slice(header.as_bytes());
        let len = rest.len().min((self.out.end() - self.sent) as usize);
        rest[..len].copy_from_slice(self.out.at(self.sent..self.sent + len as u64));
        head.len() + len
    }

    /// The fabric has taken that packet.
    pub fn packet_sent(&mut self, len: usize) {
        self.sent += (len - size_of::<Header>()) as u64;
        self.out.forget(self.sent);
        (self.told, self.urgent) = (self.marks(), false);
    }

    /// Takes in a packet, and returns whether it has overtaken another.
    pub fn arrive(&mut self, header: &Header, bytes: &[u8]) -> Result<bool> {
        let (new, old) = (header.marks, &mut self.theirs);
        let start = header.offset.get();
        let end = start.saturating_add(bytes.len() as u64);
        if new.received.max(new.consumed).get() > self.sent {
            return Err(violation("it acknowledged bytes that were never sent"));
        }
        *old = Marks {
            received: old.received.max(new.received),
            consumed: old.consumed.max(new.consumed),
            cleared: old.cleared.max(new.cleared),
            vouched: old.vouched.max(new.vouched),
        };
        self.heard = true;
        if bytes.is_empty() {
            return Ok(false);
        }
        if start < self.received || end - self.consumed > WINDOW as u64 || self.early.len() > WINDOW
        {
            return Err(violation("a packet came twice, or without credit"));
        }
        if start == self.inbox.end() {
            self.inbox.bytes.extend_from_slice(bytes);
        } else {
            let len = (end.max(self.inbox.end()) - self.inbox.base) as usize;
            self.inbox.bytes.resize(len, 0);
            self.inbox.at(start..end).copy_from_slice(bytes);
        }
        if start > self.received {
            self.early.push(Reverse((start, end)));
            return Ok(true);
        }
        self.received = end;
        while let Some(&Reverse((start, end))) = self.early.peek()
            && start <= self.received
        {
            self.early.pop();
            self.received = self.received.max(end);
        }
        self.parse().map(|()| false)
    }

    fn parse(&mut self) -> Result<()> {
        while let Ok((record, _)) =
            Record::read_from_prefix(self.inbox.at(self.parsed..self.received))
        {
            let (kind, len) = (record.kind.get(), record.len.get() as usize);
            let payload = match (kind, len) {
                (BYTES | COPY, 1..=MAX_PAYLOAD) => len,
                (TRANSFER, 1..=MAX_TAGGED) => 0,
                _ => return Err(violation("a record is malformed")),
            };
            let start = self.parsed + RECORD as u64;
            let end = start + payload as u64;
            if end > self.received {
                break;
            }
            let place = Place {
                key: record.key.get(),
                address: record.address.get() as usize,
                len,
            };
            if kind == TRANSFER {
                self.incoming.open.push_back((place, false));
            }
            self.records.push_back((kind, place, start..end));
            self.parsed = end;
        }
        Ok(())
    }

    /// Reads on into `room` as far as writes have landed, and returns how many bytes it filled.
    /// `store` puts a copied write in its place.
    pub fn read(
        &mut self,
        room: &mut [u8],
        mut store: impl FnMut(Place, &[u8]) -> Result<()>,
    ) -> Result<usize> {
        let mut filled = 0;
        while let Some((kind, place, payload)) = self.records.front_mut() {
            let bytes = self.inbox.at(payload.clone());
            match *kind {
                BYTES => {
                    let len = bytes.len().min(room.len() - filled);
                    room[filled..][..len].copy_from_slice(&bytes[..len]);
                    (filled, payload.start) = (filled + len, payload.start + len as u64);
                    if len < bytes.len() {
                        self.consumed = payload.start;
                        break;
                    }
                }
                COPY => match store(*place, bytes) {
                    // The bytes so far are good, and the next call meets the error again.
                    Err(_) if filled > 0 => break,
                    stored => stored?,
                },
                _ if self.incoming.first < self.theirs.vouched.get()
                    && self.incoming.pop_finished() => {}
                _ => break,
            }
            self.urgent |= *kind != BYTES;
            self.consumed = payload.end;
            self.records.pop_front();
        }
        self.inbox.forget(self.consumed);
        self.urgent |= self.consumed - self.told.consumed.get() >= WINDOW as u64 / 4;
        Ok(filled)
    }

    /// The next tagged send or receive to give to the fabric.
    pub fn next_transfer(&self, sending: bool) -> Option<(u64, Place)> {
        match sending {
            true => self.outgoing.next(self.theirs.cleared.get()),
            false => self.incoming.next(u64::MAX),
        }
    }

    pub fn transfer_posted(&mut self, sending: bool) {
        match sending {
            true => self.outgoing.posted += 1,
            false => (self.incoming.posted, self.urgent) = (self.incoming.posted + 1, true),
        }
    }

    pub fn transfer_finished(&mut self, sending: bool, number: u64) {
        if !sending {
            return self.incoming.finish(number);
        }
        self.outgoing.finish(number);
        while self.outgoing.pop_finished() {
            self.urgent = true;
        }
    }

    /// Has the next packet go even without bytes, if the peer has not heard of some that came.
    pub fn acknowledge(&mut self) {
        self.urgent |= self.told.received.get() < self.received;
    }

    /// Bytes that have not been acknowledged.
    pub fn backlog(&self) -> usize {
        (self.out.end() - self.theirs.received.get()) as usize
    }

    /// If the peer owes something, a number that changes whenever it delivers.
    pub fn debt(&self) -> Option<u64> {
        let transfers = [&self.outgoing, &self.incoming];
        let owed = self.backlog() > 0
            || !self.writes.is_empty()
            || transfers.iter().any(|it| !it.open.is_empty());
        let Marks {
            received,
            consumed,
            cleared,
            vouched,
        } = self.theirs;
        let counts = [received, consumed, cleared, vouched]
            .map(U64::get)
            .into_iter();
        owed.then(|| {
            counts
                .chain(transfers.map(|it| it.finished))
                .fold(0, u64::wrapping_add)
        })
    }
}
