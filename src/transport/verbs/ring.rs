//! A byte stream as records that one end writes into a ring which the other polls.
//!
//! A record is a header word, a check word and the payload, and starts on a cache line. A NIC may
//! place the bytes of a write in any order, so no single byte can say that a record is whole. The
//! check word does: it covers every word of the record and its position in the stream.
//!
//! This file only reads and writes memory. Each ring is a mirror: a record is built at the offset
//! in the outbox at which it lands in the peer's inbox.

use std::io::{self, IoSlice, IoSliceMut};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::memory::load_fence;
use crate::{Error, Result};

/// Bytes in each direction's ring.
pub const RING: usize = 64 << 10;
/// The least room that a gated record takes, which bounds how many can be unread.
const GATED_SPAN: usize = 1 << 10;
/// How many gated records can be unread.
pub const MAX_GATED: usize = RING / GATED_SPAN;
/// How many labelled writes can be unread. Headers count them modulo twice this.
pub const MAX_LABELS: usize = 64;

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
/// Bytes of memory for one link.
pub const SIZE: usize = SCRATCH + LINE;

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
    /// The labelled writes that the sender has made before this record, and has read.
    labels: u8,
    labels_read: u8,
    /// The low bits of the position up to which the sender has read its own inbox.
    credit: u32,
}

impl Header {
    fn lap(position: u64) -> u8 {
        (position / RING as u64 + 1) as u8 & SEVEN_BITS
    }

    /// The credit is a multiple of [`LINE`], which leaves its low six bits to the field before.
    fn pack(self) -> u64 {
        let word = u64::from(self.len)
            | u64::from(self.gated) << 16
            | u64::from(self.lap) << 17
            | u64::from(self.labels) << 24
            | u64::from(self.labels_read) << 31
            | u64::from(self.credit) << 32;
        word.to_le()
    }

    fn unpack(word: u64) -> Self {
        let word = u64::from_le(word);
        let seven_bits = |shift: u32| (word >> shift) as u8 & SEVEN_BITS;
        Self {
            len: word as u16,
            gated: word >> 16 & 1 == 1,
            lap: seven_bits(17),
            labels: seven_bits(24),
            labels_read: seven_bits(31),
            credit: (word >> 32) as u32 & !(LINE as u32 - 1),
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
    /// Our labelled writes, those of them that the peer has read, and the peer's that we have.
    labels: u8,
    label_credit: u8,
    labels_read: u8,
}

// SAFETY: the ring owns its memory.
unsafe impl Send for Ring {}

impl Ring {
    /// `seed` should be random.
    pub fn new(seed: u64) -> Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this asks for fresh pages, and changes no existing mapping.
        let memory = unsafe { libc::mmap(ptr::null_mut(), SIZE, access, flags, -1, 0) };
        if memory == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            return Err(Error::os("allocating an RDMA ring", cause));
        }
        Ok(Self {
            memory: memory.cast(),
            seed,
            peer_seed: 0,
            written: 0,
            credit: 0,
            read: 0,
            open: None,
            told: 0,
            gated_read: 0,
            labels: 0,
            label_credit: 0,
            labels_read: 0,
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
        let mut len = 0;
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
            labels: self.labels,
            labels_read: self.labels_read,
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
        Some((len, transfer))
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
        self.open.filter(|(header, _)| {
            header.labels == self.labels_read && (!header.gated || self.gated_read < gates)
        })
    }

    /// Whether the peer has a receive request for another labelled write.
    pub fn has_room_for_label(&self) -> bool {
        usize::from(self.labels.wrapping_sub(self.label_credit) & SEVEN_BITS) < MAX_LABELS
    }

    /// Puts a labelled write before the next record.
    pub fn write_label(&mut self) {
        self.labels = (self.labels + 1) & SEVEN_BITS;
    }

    /// Passes a labelled write whose completion has been seen, unless a record comes before it.
    pub fn read_label(&mut self, gates: u64) -> bool {
        let is_next = self.readable(gates).is_none();
        self.labels_read = (self.labels_read + u8::from(is_next)) & SEVEN_BITS;
        is_next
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
        if header.len == 0 || check != self.check(self.seed, self.read, header, at) {
            return None;
        }
        load_fence();
        (self.credit, self.label_credit) = (self.widen(header.credit), header.labels_read);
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
        debug_assert!(offset < SIZE && offset.is_multiple_of(8));
        // SAFETY: all offsets are aligned and within the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.memory.add(offset).cast()) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours and is not used again.
        unsafe { libc::munmap(self.memory.cast(), SIZE) };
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
    fn labelled_writes_keep_their_place_among_records_and_their_bound() {
        let (mut a, mut b) = (Ring::new(1).unwrap(), Ring::new(2).unwrap());
        a.join(2);
        b.join(1);
        let say = |from: &mut Ring, to: &Ring| {
            let (_, transfer) = from
                .write(&[IoSlice::new(b"!")], 0, false, from.written)
                .unwrap();
            // SAFETY: a transfer lies within the memory of both rings.
            unsafe {
                (to.memory.add(transfer.to)).copy_from(from.memory.add(transfer.from), transfer.len)
            };
        };
        let hear = |ring: &mut Ring| ring.read(&mut [IoSliceMut::new(&mut [0; 8])], 0);
        for _ in 0..5 {
            say(&mut a, &b);
            for _ in 0..MAX_LABELS {
                assert!(a.has_room_for_label());
                a.write_label();
            }
            assert!(!a.has_room_for_label());
            say(&mut a, &b);
            assert!(!b.read_label(0));
            assert_eq!(hear(&mut b), 1);
            for _ in 0..MAX_LABELS {
                assert_eq!((hear(&mut b), b.read_label(0)), (0, true));
            }
            assert_eq!(hear(&mut b), 1);
            say(&mut b, &a);
            assert_eq!(hear(&mut a), 1);
        }
    }

    #[test]
    fn a_stream_survives_any_placement_order_and_the_wrap_of_credits() {
        let mut random = fastrand::Rng::with_seed(4);
        let stream: Vec<u8> = (0..600_000).map(|_| random.u8(..2)).collect();
        let (mut a, mut b) = (Ring::new(1).unwrap(), Ring::new(2).unwrap());
        a.join(2);
        b.join(1);
        let start = (1 << 32) - 2 * RING as u64;
        (a.written, a.credit, b.read, b.told) = (start, start, start, start);
        let (mut there, mut back) = (Wire::default(), Wire::default());
        there.sent = start;
        let (mut taken, mut received, mut gated_written) = (0, Vec::new(), 0);
        for _ in 0..20_000 {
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
