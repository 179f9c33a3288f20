//! A byte stream as records that one end writes into a ring which the other polls.
//!
//! A record is a header word, a check word and the payload, and starts on a cache line. A NIC may
//! place the bytes of a write in any order, so no single byte can say that a record is whole. The
//! check word does: it covers every word of the record and its position in the stream.
//!
//! The payload may start with marks, each of which says how many labelled writes had completed on
//! one side queue. The rest of it is not handed out before those have been.
//!
//! This file only reads and writes memory. Each ring is a mirror: a record is built at the offset
//! in the outbox at which it lands in the peer's inbox.

use std::io::{self, IoSlice, IoSliceMut};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sys::load_fence;
use crate::{Error, Result};

/// Bytes in each direction's ring.
pub const RING: usize = 64 << 10;
/// The least room that a gated record takes, which bounds how many can be unread.
const GATED_SPAN: usize = 1 << 10;
/// How many gated records can be unread.
pub const MAX_GATED: usize = RING / GATED_SPAN;
/// The most side queues of one link.
pub const MAX_SIDES: usize = 32;
/// Places for the lengths of one side queue's labelled writes, which they take in turn.
pub const LENGTHS: usize = 256;

const LINE: usize = 64;
const HEADER: usize = 16;
const SEVEN_BITS: u8 = 0x7f;
const MAX_PAYLOAD: usize = RING / 2 - HEADER;

// Offsets in the shared memory. The credit words lie outside the rings, so they always have room.
const INBOX: usize = 0;
const OUTBOX: usize = RING;
const CREDIT_IN: usize = 2 * RING;
const CREDIT_OUT: usize = CREDIT_IN + 2 * LINE;
/// A line that holds nothing, for reads whose result does not matter.
pub const SCRATCH: usize = CREDIT_OUT + LINE;
/// For each side queue, the lengths that have come in and then those that go out.
const SIDES: usize = SCRATCH + LINE;
const SIDE: usize = 2 * LENGTHS * size_of::<u64>();
/// A mark holds a side queue's number and, above it, a count of its labelled writes.
const MARK: usize = size_of::<u32>();

/// Bytes to write from our memory to the peer's, as offsets into each.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// The first word of a record.
#[derive(Clone, Copy)]
struct Header {
    len: u16,
    /// The record may be read only once its work completion has been seen.
    gated: bool,
    /// Tells most stale bytes from a record without reading further.
    lap: u8,
    marks: u8,
    /// The low bits of the position up to which the sender has read its own inbox.
    credit: u32,
}

impl Header {
    fn lap(position: u64) -> u8 {
        (position / RING as u64 + 1) as u8 & SEVEN_BITS
    }

    fn pack(self) -> u64 {
        let word = u64::from(self.len)
            | u64::from(self.gated) << 16
            | u64::from(self.lap) << 17
            | u64::from(self.marks) << 24
            | u64::from(self.credit) << 32;
        word.to_le()
    }

    fn unpack(word: u64) -> Self {
        let word = u64::from_le(word);
        Self {
            len: word as u16,
            gated: word >> 16 & 1 == 1,
            lap: (word >> 17) as u8 & SEVEN_BITS,
            marks: (word >> 24) as u8,
            credit: (word >> 32) as u32,
        }
    }

    /// Bytes on the wire.
    fn size(self) -> usize {
        HEADER + usize::from(self.len).next_multiple_of(16)
    }

    /// The distance to the next record.
    fn span(self) -> u64 {
        let least = if self.gated { GATED_SPAN } else { LINE };
        self.size().next_multiple_of(LINE).max(least) as u64
    }
}

/// Both directions of one end. Positions count bytes since the start of the stream.
pub struct Ring {
    memory: *mut u8,
    pub size: usize,
    seed: u64,
    peer_seed: u64,
    /// Where our next record goes.
    written: u64,
    /// Up to where the peer is known to have read.
    credit: u64,
    /// Where the record that is being read, or awaited, starts.
    read: u64,
    /// That record once it is whole, and how much of its payload has been handed out.
    open: Option<(Header, usize)>,
    /// The value of `read` that the peer was last told.
    told: u64,
    gated_read: u64,
    /// For each side queue, our labelled writes that have completed and the peer's that have been
    /// handed out, and a bit if the peer has yet to hear of the first.
    labels_completed: [u32; MAX_SIDES],
    labels_read: [u32; MAX_SIDES],
    unmarked: u32,
}

// SAFETY: the ring owns its memory.
unsafe impl Send for Ring {}

impl Ring {
    /// `seed` should be random.
    pub fn new(seed: u64, sides: usize) -> Result<Self> {
        let size = SIDES + sides * SIDE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this asks for fresh pages, and changes no existing mapping.
        let memory = unsafe { libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) };
        if memory == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            return Err(Error::os("allocating an RDMA ring", cause));
        }
        Ok(Self {
            memory: memory.cast(),
            size,
            seed,
            peer_seed: 0,
            written: 0,
            credit: 0,
            read: 0,
            open: None,
            told: 0,
            gated_read: 0,
            labels_completed: [0; MAX_SIDES],
            labels_read: [0; MAX_SIDES],
            unmarked: 0,
        })
    }

    pub fn join(&mut self, peer_seed: u64) {
        self.peer_seed = peer_seed;
    }

    pub fn address(&self) -> usize {
        self.memory as usize
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// Builds one record from `parts`, less their first `skip` bytes, and returns how many bytes
    /// it holds. The NIC must be done with all records before position `sent`.
    pub fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        mut skip: usize,
        gated: bool,
        sent: u64,
    ) -> Option<(usize, Transfer)> {
        let room = |ring: &Self| RING - (ring.written - ring.credit.min(sent)) as usize;
        if room(self) < RING / 2 {
            let word = u64::from_le(self.word(CREDIT_IN).load(Ordering::Acquire));
            let credit = self.widen(word as u32);
            if word == credit_word(self.seed, credit) {
                self.credit = credit;
            }
        }
        if room(self) < if gated { GATED_SPAN } else { LINE } {
            return None;
        }
        let offset = self.written as usize % RING;
        let capacity = (room(self).min(RING - offset) - HEADER).min(MAX_PAYLOAD);
        let mut marked = 0;
        while self.unmarked != 0 && marked < capacity {
            let side = self.unmarked.trailing_zeros();
            let mark = self.labels_completed[side as usize] << 8 | side;
            // SAFETY: the place is aligned, and in room of the outbox that the NIC is done with.
            unsafe {
                (self
                    .memory
                    .add(OUTBOX + offset + HEADER + marked)
                    .cast::<u32>())
                .write(mark.to_le())
            };
            (self.unmarked, marked) = (self.unmarked ^ 1 << side, marked + MARK);
        }
        let mut len = marked;
        for part in parts {
            let skipped = skip.min(part.len());
            skip -= skipped;
            let count = (part.len() - skipped).min(capacity - len);
            // SAFETY: the target ends within the outbox, in room that the NIC is done with.
            unsafe {
                let target = self.memory.add(OUTBOX + offset + HEADER + len);
                ptr::copy_nonoverlapping(part[skipped..].as_ptr(), target, count);
            }
            len += count;
        }
        if len == 0 {
            return None;
        }
        let header = Header {
            len: len as u16,
            gated,
            lap: Header::lap(self.written),
            marks: (marked / MARK) as u8,
            credit: self.tell(),
        };
        let from = OUTBOX + offset;
        let check = self.check(self.peer_seed, self.written, header, from);
        self.word(from).store(header.pack(), Ordering::Relaxed);
        self.word(from + 8).store(check.to_le(), Ordering::Relaxed);
        self.written += header.span();
        let transfer = Transfer {
            from,
            to: INBOX + offset,
            len: header.size(),
        };
        Some((len - marked, transfer))
    }

    /// Fills `parts` from whole records, of which `gates` gated ones may have been read in all.
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>], gates: u64) -> usize {
        let mut total = 0;
        for part in parts {
            let mut filled = 0;
            while filled < part.len() {
                let Some((header, taken)) = self.readable(gates) else {
                    return total + filled;
                };
                let count = (usize::from(header.len) - taken).min(part.len() - filled);
                // SAFETY: `arrived` found the record whole and within the inbox, and the peer has
                // no credit to overwrite it.
                unsafe {
                    let offset = INBOX + self.read as usize % RING + HEADER + taken;
                    let target = part[filled..].as_mut_ptr();
                    ptr::copy_nonoverlapping(self.memory.add(offset), target, count);
                }
                filled += count;
                self.open = Some((header, taken + count));
                if taken + count == usize::from(header.len) {
                    self.open = None;
                    self.read += header.span();
                    self.gated_read += u64::from(header.gated);
                }
            }
            total += filled;
        }
        total
    }

    /// The next record, unless it has yet to arrive, or waits for its gate or a labelled write.
    #[inline]
    fn readable(&mut self, gates: u64) -> Option<(Header, usize)> {
        if self.open.is_none() {
            self.open = Some((self.arrived()?, 0));
        }
        let (header, taken) = self.open.as_mut()?;
        while *taken < usize::from(header.marks) * MARK {
            let offset = INBOX + self.read as usize % RING + HEADER + *taken;
            // SAFETY: `arrived` found the marks within a record that is whole.
            let mark = u32::from_le(unsafe { self.memory.add(offset).cast::<u32>().read() });
            let read = self.labels_read[mark as usize % MAX_SIDES] << 8;
            if (read.wrapping_sub(mark & !0xff) as i32) < 0 {
                return None;
            }
            *taken += MARK;
        }
        (!header.gated || self.gated_read < gates).then_some((*header, *taken))
    }

    /// Says that so many labelled writes have completed on `side`.
    pub fn labels_completed(&mut self, side: usize, count: u32) {
        let known = std::mem::replace(&mut self.labels_completed[side], count);
        self.unmarked |= u32::from(known != count) << side;
    }

    /// Counts one of the peer's labelled writes on `side` as handed out.
    pub fn read_label(&mut self, side: usize) {
        self.labels_read[side] = self.labels_read[side].wrapping_add(1);
    }

    fn length_at(side: usize, label: u32) -> usize {
        SIDES + side * SIDE + label as usize % LENGTHS * size_of::<u64>()
    }

    /// Builds the length of the labelled write with this number on `side`.
    pub fn write_length(&mut self, side: usize, label: u32, len: usize) -> Transfer {
        let to = Self::length_at(side, label);
        let from = to + SIDE / 2;
        self.word(from)
            .store((len as u64).to_le(), Ordering::Relaxed);
        Transfer { from, to, len: 8 }
    }

    /// What the peer has built so, once its completion has been seen.
    pub fn read_length(&self, side: usize, label: u32) -> usize {
        u64::from_le(
            self.word(Self::length_at(side, label))
                .load(Ordering::Relaxed),
        ) as usize
    }

    /// Whether so much was read since our last record that the peer should be told separately.
    pub fn owes_credit(&self) -> bool {
        self.read - self.told >= RING as u64 / 2
    }

    /// Builds a credit. The one before must have completed, or it could land after this one.
    pub fn write_credit(&mut self) -> Transfer {
        self.tell();
        let word = credit_word(self.peer_seed, self.told);
        self.word(CREDIT_OUT).store(word.to_le(), Ordering::Relaxed);
        Transfer {
            from: CREDIT_OUT,
            to: CREDIT_IN,
            len: 8,
        }
    }

    fn tell(&mut self) -> u32 {
        // Our reads of the inbox must be over before the peer may overwrite it.
        load_fence();
        self.told = self.read;
        self.read as u32
    }

    /// The credit with these low bits. Credits come by two routes, so one may be old: that gives
    /// the present credit.
    fn widen(&self, low_bits: u32) -> u64 {
        let gain = u64::from(low_bits.wrapping_sub(self.credit as u32));
        let new = gain <= self.written - self.credit && gain.is_multiple_of(LINE as u64);
        self.credit + if new { gain } else { 0 }
    }

    /// The header of the next record, if all of that has arrived.
    fn arrived(&mut self) -> Option<Header> {
        let offset = self.read as usize % RING;
        let at = INBOX + offset;
        let header = Header::unpack(self.word(at).load(Ordering::Relaxed));
        if header.lap != Header::lap(self.read) || offset + header.size() > RING {
            return None;
        }
        let check = u64::from_le(self.word(at + 8).load(Ordering::Relaxed));
        let is_sane = usize::from(header.len) >= (usize::from(header.marks) * MARK).max(1);
        if !is_sane || check != self.check(self.seed, self.read, header, at) {
            return None;
        }
        load_fence();
        self.credit = self.widen(header.credit);
        Some(header)
    }

    /// The check word of the record at offset `at`.
    fn check(&self, seed: u64, position: u64, header: Header, at: usize) -> u64 {
        let load = |offset| u64::from_le(self.word(offset).load(Ordering::Relaxed));
        let key = mix(seed ^ ODD[0], ODD[1]);
        let mut state = mix(position ^ seed, u64::from_le(header.pack()) ^ key);
        let mut offset = at + HEADER;
        while offset < at + header.size() {
            state = mix(load(offset) ^ state, load(offset + 8) ^ key);
            offset += 16;
        }
        state
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(offset < self.size && offset.is_multiple_of(8));
        // SAFETY: all offsets are aligned and within the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.memory.add(offset).cast()) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours and is not used again.
        unsafe { libc::munmap(self.memory.cast(), self.size) };
    }
}

/// The fractions of the golden ratio and of pi.
const ODD: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0x243f_6a88_85a3_08d3];

/// The folded multiplication of wyhash. A library's hash would need a slice, which memory that a
/// NIC is still writing cannot be.
#[inline(always)]
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a).wrapping_mul(u128::from(b));
    product as u64 ^ (product >> 64) as u64
}

/// The low bits of `position`, and a check that neither a torn nor a 4 GiB old word passes.
fn credit_word(seed: u64, position: u64) -> u64 {
    mix(position ^ seed, ODD[0]) << 32 | u64::from(position as u32)
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Offsets at the peer, and their bytes.
    type Bytes = Vec<(usize, u8)>;

    /// One direction of a NIC that places the bytes of all writes in flight in a random order.
    #[derive(Default)]
    struct Wire {
        /// Each write's bytes not yet placed, whether it is gated, and the position it completes.
        writes: VecDeque<(Bytes, bool, Option<u64>)>,
        sent: u64,
        gates: u64,
    }

    impl Wire {
        fn post(&mut self, ring: &Ring, transfer: Transfer, gated: bool, end: Option<u64>) {
            // SAFETY: a transfer lies within the ring's memory.
            let bytes =
                unsafe { std::slice::from_raw_parts(ring.memory.add(transfer.from), transfer.len) };
            let bytes = (transfer.to..).zip(bytes.iter().copied()).collect();
            self.writes.push_back((bytes, gated, end));
        }

        fn place_some(&mut self, target: &Ring, random: &mut fastrand::Rng) {
            for (bytes, ..) in &mut self.writes {
                let keep = [0, 1, bytes.len() / 2, bytes.len()][random.usize(..4)];
                while bytes.len() > keep {
                    let (offset, byte) = bytes.swap_remove(random.usize(..bytes.len()));
                    // SAFETY: as above.
                    unsafe { *target.memory.add(offset) = byte };
                }
            }
            while self.writes.front().is_some_and(|write| write.0.is_empty()) {
                let (_, gated, end) = self.writes.pop_front().unwrap();
                self.gates += u64::from(gated);
                self.sent = end.unwrap_or(self.sent);
            }
        }
    }

    #[test]
    fn a_record_waits_for_the_labelled_writes_that_completed_before_it() {
        let [mut a, mut b] = [1, 2].map(|seed| Ring::new(seed, MAX_SIDES).unwrap());
        a.join(2);
        b.join(1);
        let mut random = fastrand::Rng::with_seed(7);
        let start = [u32::MAX - 500; MAX_SIDES];
        (a.labels_completed, b.labels_read) = (start, start);
        for _ in 0..if cfg!(miri) { 10 } else { 3000 } {
            let sides = Vec::from_iter((0..random.usize(..40)).map(|_| random.usize(..MAX_SIDES)));
            for &side in &sides {
                a.labels_completed(side, a.labels_completed[side].wrapping_add(1));
            }
            a.credit = b.read;
            // At the ring's end the marks may fill a record by themselves.
            let mut count = 0;
            while count == 0 {
                let transfer;
                (count, transfer) = a.write(&[IoSlice::new(b"!")], 0, false, a.written).unwrap();
                // SAFETY: a transfer lies within the memory of both rings.
                unsafe {
                    (b.memory.add(transfer.to)).copy_from(a.memory.add(transfer.from), transfer.len)
                };
            }
            let mut heard = [0; 8];
            for side in sides {
                assert_eq!(b.read(&mut [IoSliceMut::new(&mut heard)], 0), 0);
                b.read_label(side);
            }
            assert_eq!(
                (b.read(&mut [IoSliceMut::new(&mut heard)], 0), heard[0]),
                (1, b'!')
            );
        }
    }

    #[test]
    fn a_stream_survives_any_placement_order_and_the_wrap_of_credits() {
        let mut random = fastrand::Rng::with_seed(4);
        let scale = if cfg!(miri) { 1 } else { 200 };
        let stream: Vec<u8> = (0..3000 * scale).map(|_| random.u8(..2)).collect();
        let (mut a, mut b) = (Ring::new(1, 0).unwrap(), Ring::new(2, 0).unwrap());
        a.join(2);
        b.join(1);
        let start = (1 << 32) - 2 * RING as u64;
        (a.written, a.credit, b.read, b.told) = (start, start, start, start);
        let (mut there, mut back) = (Wire::default(), Wire::default());
        there.sent = start;
        let (mut taken, mut received, mut gated_written) = (0, Vec::new(), 0);
        for _ in 0..100 * scale {
            let len = (1 << random.usize(..16)).min(stream.len() - taken);
            let (front, rest) = stream[taken..taken + len].split_at(len / 3);
            let (parts, gated) = ([front, rest].map(IoSlice::new), random.bool());
            if let Some((count, transfer)) = a.write(&parts, 0, gated, there.sent) {
                there.post(&a, transfer, gated, Some(a.written));
                taken += count;
                gated_written += u64::from(gated);
                assert!(gated_written - b.gated_read <= MAX_GATED as u64);
            }
            there.place_some(&b, &mut random);
            back.place_some(&a, &mut random);
            let mut buffer = vec![0; 1 << random.usize(..14)];
            let count = b.read(&mut [IoSliceMut::new(&mut buffer)], there.gates);
            received.extend_from_slice(&buffer[..count]);
            assert!(b.gated_read <= there.gates);
            if b.owes_credit() && back.writes.is_empty() {
                let credit = b.write_credit();
                back.post(&b, credit, false, None);
            }
        }
        assert!(received == stream, "{} bytes arrived", received.len());
    }
}
