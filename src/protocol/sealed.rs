//! A link whose bytes are encrypted and authenticated, as Noise transport messages.
//!
//! `snow` makes the keys, but its own transport copies each message before it works on it. Here
//! `ring` works in place, and a test holds the result to `snow`'s.

use std::io::{IoSlice, IoSliceMut, Read};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::error::Unspecified;
use snow::HandshakeState;

use crate::memory::copy_in_order;
use crate::sys::heap::lengthen;
use crate::transport::{Link, LinkStatus, Meter};
use crate::{Error, Result};

/// A record's length and its complement. A length that was damaged upwards would otherwise be
/// found out only by bytes that may never come.
const LENGTH: usize = 4;
const TAG: usize = 16;
/// Noise's limit, less what keeps a record and its length within one 64 KiB packet.
const MAX_PLAIN: usize = 63 << 10;
const MAX_RECORD: usize = LENGTH + u16::MAX as usize;
/// Records for one system call. More would push the first out of the cache.
const BATCH: usize = 4;
const SMALLEST: usize = 4096;
/// Records under one key: 4 GiB at most. TLS 1.3 allows AES-GCM 2^24.5 records of 16 KiB, which
/// is 90 times as much (RFC 8446, 5.5).
const RECORDS_PER_KEY: u64 = 1 << 16;

pub struct Sealed {
    link: Box<dyn Link>,
    sealing: Cipher,
    /// `None` once a record has failed its check.
    opening: Option<Cipher>,
    outgoing: Vec<u8>,
    unsent: Range<usize>,
    incoming: Vec<u8>,
    /// The part of `incoming` that has been verified, and what has arrived behind it.
    verified: Range<usize>,
    unopened: Range<usize>,
}

/// One direction's key, and the number of its next record. Both ends count the records, so both
/// change the key at the same one without a word.
struct Cipher {
    key: LessSafeKey,
    number: u64,
}

impl Cipher {
    fn new(key: [u8; 32]) -> Self {
        let key = UnboundKey::new(&aead::AES_256_GCM, &key).expect("the key has 256 bits");
        Self {
            key: LessSafeKey::new(key),
            number: 0,
        }
    }

    /// The key and the nonce of the next record. The last nonce is kept for [`Self::rekey`].
    fn next(&mut self) -> Result<(&LessSafeKey, Nonce), Unspecified> {
        let number = self.number;
        if number > 0 && number.is_multiple_of(RECORDS_PER_KEY) {
            self.rekey()?;
        }
        self.number = number.checked_add(1).ok_or(Unspecified)?;
        Ok((&self.key, nonce(number)))
    }

    /// Noise's `Rekey`: the new key is zeros encrypted with the old one. The count goes on.
    #[cold]
    fn rekey(&mut self) -> Result<(), Unspecified> {
        let mut key = [0; 32];
        let _tag =
            (self.key).seal_in_place_separate_tag(nonce(u64::MAX), Aad::empty(), &mut key)?;
        self.key = Self::new(key).key;
        Ok(())
    }

    fn seal(&mut self, plain: &mut [u8]) -> Result<aead::Tag, Unspecified> {
        let (key, nonce) = self.next()?;
        key.seal_in_place_separate_tag(nonce, Aad::empty(), plain)
    }

    fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<&'a mut [u8], Unspecified> {
        let (key, nonce) = self.next()?;
        key.open_in_place(nonce, Aad::empty(), record)
    }
}

/// Noise's nonce for AES-GCM: 32 zero bits, then the number.
fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; aead::NONCE_LEN];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

fn encode(len: u16) -> [u8; LENGTH] {
    (u32::from(len) | u32::from(!len) << 16).to_le_bytes()
}

fn forged() -> Error {
    Error::os(
        "a record was damaged or forged on its way here",
        std::io::Error::from_raw_os_error(libc::EBADMSG),
    )
}

impl Sealed {
    /// `noise` must have finished its handshake.
    pub fn new(link: Box<dyn Link>, mut noise: HandshakeState) -> Self {
        assert!(noise.is_handshake_finished());
        let (ours, theirs) = match noise.dangerously_get_raw_split() {
            (first, second) if noise.is_initiator() => (first, second),
            (first, second) => (second, first),
        };
        Self {
            link,
            sealing: Cipher::new(ours),
            opening: Some(Cipher::new(theirs)),
            outgoing: Vec::new(),
            unsent: 0..0,
            incoming: Vec::new(),
            verified: 0..0,
            unopened: 0..0,
        }
    }

    /// Verifies the next record, once the last is used up. False if it has not arrived whole.
    fn open_record(&mut self) -> Result<bool> {
        loop {
            let key = self.opening.as_mut().ok_or_else(forged)?;
            let Range { start, end } = self.unopened;
            let mut needed = LENGTH;
            if let Some((length, rest)) = self.incoming[start..end].split_first_chunk_mut() {
                let len = u32::from_le_bytes(*length) as u16;
                if *length != encode(len) {
                    return Err(forged());
                }
                needed += usize::from(len);
                if let Some(record) = rest.get_mut(..needed - LENGTH) {
                    let Ok(plain) = key.open(record) else {
                        self.opening = None;
                        return Err(forged());
                    };
                    self.verified = start + LENGTH..start + LENGTH + plain.len();
                    self.unopened.start += needed;
                    return Ok(true);
                }
            }
            let room = self.room(needed)?;
            match (self.link).recv(&mut [IoSliceMut::new(&mut self.incoming[room])])? {
                0 => return Ok(false),
                count => self.unopened.end += count,
            }
        }
    }

    /// Where to read to, given that the next record takes `needed` bytes. No record starts so
    /// near the buffer's end that it would have to be moved.
    fn room(&mut self, needed: usize) -> Result<Range<usize>> {
        const LAST_START: usize = BATCH * MAX_RECORD;
        let was_full = self.unopened.end == self.incoming.len();
        if self.unopened.is_empty() {
            self.unopened = 0..0;
        }
        let longer = (4 * self.incoming.len()).clamp(SMALLEST, LAST_START + MAX_RECORD);
        if was_full && lengthen(&mut self.incoming, longer).is_err() {
            // Short of memory, one record at a time will do.
            self.incoming.copy_within(self.unopened.clone(), 0);
            self.unopened = 0..self.unopened.len();
            lengthen(&mut self.incoming, needed)?;
        }
        let limit = LAST_START.max(self.unopened.start + needed);
        Ok(self.unopened.end..limit.min(self.incoming.len()))
    }
}

impl Link for Sealed {
    fn address(&self) -> Vec<u8> {
        self.link.address()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        self.link.connect(peer)
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let mut total = total.min(BATCH * MAX_PLAIN);
        if lengthen(&mut self.outgoing, total + BATCH * (LENGTH + TAG)).is_err() {
            // Short of memory, less at a time will do.
            lengthen(&mut self.outgoing, SMALLEST)?;
            total = total.min(self.outgoing.len() - BATCH * (LENGTH + TAG));
        }
        // Records of one size, so that none is left with a few bytes.
        let Some(share) = (total > 0).then(|| total.div_ceil(total.div_ceil(MAX_PLAIN))) else {
            return Ok(0);
        };
        let len = total + total.div_ceil(share) * (LENGTH + TAG);
        let (mut parts, mut part) = (parts.iter(), &[][..]);
        for record in self.outgoing[..len].chunks_mut(LENGTH + share + TAG) {
            let (length, body) = record.split_at_mut(LENGTH);
            length.copy_from_slice(&encode(body.len() as u16));
            let (plain, tag) = body.split_at_mut(body.len() - TAG);
            let mut filled = part.read(plain)?;
            while filled < plain.len()
                && let Some(next) = parts.next()
            {
                part = next;
                filled += part.read(&mut plain[filled..])?;
            }
            let sealed = self.sealing.seal(plain);
            let sealed = sealed.map_err(|_| Error::remote("the connection's key is used up"))?;
            tag.copy_from_slice(sealed.as_ref());
        }
        self.unsent = 0..len;
        self.flush()?;
        Ok(total)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let mut total = 0;
        for part in parts {
            let mut filled = 0;
            while filled < part.len() {
                if self.verified.is_empty() {
                    match self.open_record() {
                        Ok(true) => {}
                        // The next call meets the failure again.
                        Err(error) if total == 0 => return Err(error),
                        _ => return Ok(total),
                    }
                }
                let count = self.verified.len().min(part.len() - filled);
                let plain = &self.incoming[self.verified.start..][..count];
                // SAFETY: `part` has room for `count` more bytes.
                unsafe { copy_in_order(plain, part[filled..].as_mut_ptr()) };
                self.verified.start += count;
                filled += count;
                total += count;
            }
        }
        Ok(total)
    }

    fn flush(&mut self) -> Result<bool> {
        if !self.unsent.is_empty() {
            self.unsent.start += self
                .link
                .send(&[IoSlice::new(&self.outgoing[self.unsent.clone()])])?;
        }
        Ok(self.unsent.is_empty() && self.link.flush()?)
    }

    fn pace(&mut self) -> usize {
        self.link.pace()
    }

    fn throttle(&mut self, rate: Option<u64>) {
        self.link.throttle(rate);
    }

    fn meter(&self) -> Option<Meter> {
        self.link.meter()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.link.descriptor()
    }

    fn status(&mut self) -> LinkStatus {
        self.link.status()
    }
}

#[cfg(test)]
mod tests {
    use snow::TransportState;

    use super::*;
    use crate::protocol::handshake::NOISE;
    use crate::protocol::hostile::Pipe;

    /// Our end, the bytes under it, and `snow`'s own transport as its peer.
    fn pair(initiator: bool) -> (Sealed, Pipe, TransportState) {
        let builder = || {
            snow::Builder::new(NOISE.parse().unwrap())
                .psk(0, &[7; 32])
                .unwrap()
        };
        let mut ends =
            [builder().build_initiator(), builder().build_responder()].map(Result::unwrap);
        for _ in 0..2 {
            let mut message = [0; 96];
            let len = ends[0].write_message(&[], &mut message).unwrap();
            ends[1].read_message(&message[..len], &mut []).unwrap();
            ends.reverse();
        }
        ends.rotate_left(usize::from(!initiator));
        let ([ours, theirs], pipe) = (ends, Pipe::default());
        let ours = Sealed::new(Box::new(pipe.clone()), ours);
        (ours, pipe, theirs.into_transport_mode().unwrap())
    }

    fn record(noise: &mut TransportState, plain: &[u8]) -> Vec<u8> {
        let mut body = vec![0; plain.len() + TAG];
        noise.write_message(plain, &mut body).unwrap();
        [&encode(body.len() as u16)[..], &body].concat()
    }

    #[test]
    fn records_are_those_of_snows_own_transport() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut stream = vec![0; 1 << 20];
        random.fill(&mut stream);
        for initiator in [true, false] {
            let (mut ours, pipe, mut theirs) = pair(initiator);
            let mut rest = &stream[..];
            while !rest.is_empty() {
                let (front, back) = rest[..rest.len().min(1 << random.usize(..20))].split_at(1);
                let parts = [front, &[], back].map(IoSlice::new);
                rest = &rest[ours.send(&parts).unwrap()..];
                while !ours.flush().unwrap() {}
            }
            let (said, mut heard, mut plain) = (pipe.said(), Vec::new(), vec![0; MAX_RECORD]);
            let mut rest = &said[..];
            while let Some((len, tail)) = rest.split_first_chunk() {
                let (body, tail) = tail.split_at((u32::from_le_bytes(*len) as u16).into());
                let len = theirs.read_message(body, &mut plain).unwrap();
                heard.extend_from_slice(&plain[..len]);
                rest = tail;
            }
            assert!(heard == stream);

            for size in [1000, usize::from(u16::MAX) - TAG] {
                for chunk in stream.chunks(size) {
                    pipe.feed(&record(&mut theirs, chunk));
                }
                heard.fill(0);
                let count = ours.recv(&mut [IoSliceMut::new(&mut heard)]).unwrap();
                assert!(heard[..count] == stream);
            }
        }
    }

    #[test]
    fn each_direction_changes_its_key_where_snow_does() {
        let (mut ours, pipe, mut theirs) = pair(true);
        for round in 1..=3 {
            // The counts skip to just before the change, to keep the test short.
            let start = round * RECORDS_PER_KEY - 2;
            ours.sealing.number = start;
            theirs.set_receiving_nonce(start);
            for _ in 0..4 {
                assert_eq!(ours.send(&[IoSlice::new(b"ping")]).unwrap(), 4);
                while !ours.flush().unwrap() {}
            }
            let (said, mut plain) = (pipe.said(), [0; 4 + TAG]);
            let records: Vec<_> = said.chunks(LENGTH + 4 + TAG).collect();
            assert_eq!(records.len(), 4);
            for (index, record) in records.into_iter().enumerate() {
                if index == 2 {
                    assert!(theirs.read_message(&record[LENGTH..], &mut plain).is_err());
                    theirs.rekey_incoming();
                }
                theirs.read_message(&record[LENGTH..], &mut plain).unwrap();
                assert_eq!(&plain[..4], b"ping");
            }
        }

        // `snow` cannot skip when it sends.
        for number in 0..2 * RECORDS_PER_KEY + 2 {
            if number > 0 && number % RECORDS_PER_KEY == 0 {
                theirs.rekey_outgoing();
            }
            pipe.feed(&record(&mut theirs, &[number as u8]));
            let mut byte = [0];
            assert_eq!(ours.recv(&mut [IoSliceMut::new(&mut byte)]).unwrap(), 1);
            assert_eq!(byte, [number as u8]);
        }
    }

    #[test]
    fn any_damaged_bit_shows_without_more_bytes() {
        for bit in 0..8 * (LENGTH + 4 + TAG) {
            let (mut ours, pipe, mut theirs) = pair(true);
            let mut last = record(&mut theirs, b"last");
            last[bit / 8] ^= 1 << (bit % 8);
            pipe.feed(&last);
            let outcome = ours.recv(&mut [IoSliceMut::new(&mut [0; 4])]);
            assert_eq!(outcome.unwrap_err().errno(), Some(libc::EBADMSG), "{bit}");
        }
    }

    #[test]
    fn nothing_of_a_damaged_record_or_after_it_is_handed_out() {
        let (mut ours, pipe, mut theirs) = pair(true);
        let mut records = [b"good", b"evil", b"late"].map(|text| record(&mut theirs, text));
        records[1][LENGTH] ^= 1;
        pipe.feed(&records.concat());
        let mut buffer = *b"............";
        assert_eq!(ours.recv(&mut [IoSliceMut::new(&mut buffer)]).unwrap(), 4);
        for _ in 0..2 {
            let error = ours.recv(&mut [IoSliceMut::new(&mut buffer)]).unwrap_err();
            assert_eq!(error.errno(), Some(libc::EBADMSG));
        }
        assert_eq!(&buffer, b"good........");
    }
}
