//! The bodies of the targets in `fuzz/`. Each takes any bytes, and panics only on a bug.

mod handshake;
mod mux;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use handshake::handshake;
pub use mux::mux;

use super::frame::{Frame, MAX_FRAME};
use super::handle::{HANDLE_LEN, Handle};
use super::{LINE, MAGIC, MAX_EAGER, MAX_MESSAGE, VERSION};
use crate::Result;
use crate::sys::lock;
use crate::transport::{Link, OneSided, Operation};

/// A fuzzer's bytes, read as choices. Past their end every choice is the first.
pub(crate) struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(*self.0.split_off_first().unwrap_or(&0)) % limit
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn bytes(&mut self) -> &'a [u8] {
        let len = self.below(256).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Mostly small, or next to a limit.
    pub fn number(&mut self) -> u32 {
        let edges = [LINE, MAX_EAGER, 1 << 16, MAX_MESSAGE, 1 << 31, 1 << 32];
        match self.below(8) {
            0..3 => self.below(4) as u32,
            3 | 4 => (LINE * self.below(8)) as u32,
            5 => self.below(256) as u32,
            6 => (edges[self.below(edges.len())] + self.below(3) - 1) as u32,
            _ => u32::from_le_bytes([(); 4].map(|()| self.below(256) as u8)),
        }
    }

    /// As a rule the `likely` value, which takes the fuzzer past the first check.
    pub fn near(&mut self, likely: u32) -> u32 {
        if self.below(16) < 15 {
            likely
        } else {
            self.number()
        }
    }
}

/// A link whose far end is whoever holds a clone.
#[derive(Clone, Default)]
pub(crate) struct Pipe(Arc<Mutex<Held>>);

#[derive(Default)]
struct Held {
    incoming: VecDeque<u8>,
    outgoing: Vec<u8>,
    /// The local range of each one-sided write.
    writes: Vec<Range<usize>>,
    completed: u64,
    /// The label and the length of each of the far end's labelled writes.
    arrivals: VecDeque<(u32, usize)>,
}

impl Pipe {
    pub fn feed(&self, bytes: &[u8]) {
        lock(&self.0).incoming.extend(bytes);
    }

    fn feed_arrival(&self, label: u32, len: usize) {
        lock(&self.0).arrivals.push_back((label, len));
    }

    fn unread(&self) -> usize {
        lock(&self.0).incoming.len()
    }

    pub fn said(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.0).outgoing)
    }

    /// Completes the writes that are open, and returns them.
    fn written(&self) -> Vec<Range<usize>> {
        let mut held = lock(&self.0);
        held.completed += held.writes.len() as u64;
        std::mem::take(&mut held.writes)
    }
}

impl Link for Pipe {
    fn address(&self) -> Vec<u8> {
        b"pipe".into()
    }

    fn connect(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        let outgoing = &mut lock(&self.0).outgoing;
        parts
            .iter()
            .for_each(|part| outgoing.extend_from_slice(part));
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let incoming = &mut lock(&self.0).incoming;
        let count = (&*incoming.make_contiguous()).read_vectored(parts)?;
        incoming.drain(..count);
        Ok(count)
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }
}

impl OneSided for Pipe {
    unsafe fn post(&mut self, operation: &Operation<'_>) -> Result<bool> {
        let start = operation.local_address;
        lock(&self.0).writes.push(start..start + operation.len);
        Ok(true)
    }

    fn arrival(&mut self) -> Option<(u32, usize)> {
        lock(&self.0).arrivals.pop_front()
    }

    fn completed(&mut self) -> Result<u64> {
        Ok(lock(&self.0).completed)
    }
}

fn encoded(frame: Frame<'_>) -> Vec<u8> {
    let mut encoded = Vec::new();
    frame.encode(&mut |bytes| encoded.extend_from_slice(bytes));
    encoded
}

/// A handle is refused, or has an address and survives being passed on.
pub fn handle(data: &[u8]) {
    let mut bytes = [0; HANDLE_LEN];
    let len = data.len().min(HANDLE_LEN);
    bytes[..len].copy_from_slice(&data[..len]);
    assert!(Handle::decode(&bytes).is_err() || bytes.starts_with(&MAGIC));
    bytes[..8].copy_from_slice(&[&MAGIC[..], &VERSION.to_le_bytes()].concat());
    if let Ok(handle) = Handle::decode(&bytes) {
        assert!(
            handle
                .addresses
                .first()
                .is_some_and(|first| first.port() != 0)
        );
        let again = Handle::decode(&handle.encode()).unwrap();
        assert_eq!(
            Handle {
                host: handle.host.clone(),
                ..again
            },
            handle
        );
    }
}

/// A frame has one encoding, and is neither taken before it is whole nor waited for past the limit.
pub fn frames(data: &[u8]) {
    let check = |bytes: &[u8]| match Frame::decode(bytes) {
        Ok(Some((frame, len))) => {
            assert_eq!(encoded(frame), bytes[..len]);
            assert!(matches!(Frame::decode(&bytes[..len - 1]), Ok(None)));
        }
        Ok(None) => assert!(bytes.len() < MAX_FRAME),
        Err(_) => {}
    };
    check(data);
    let mut choices = Choices(data);
    let (kind, count, len) = (choices.below(21), choices.below(10), 8 * choices.below(10));
    let words = [kind as u32 | (count as u32) << 8, choices.near(len as u32)];
    let body: Vec<_> = (0..count + len / 4).map(|_| choices.number()).collect();
    check(&Vec::from_iter(
        words
            .iter()
            .chain(&body)
            .flat_map(|word| word.to_le_bytes()),
    ));
}
