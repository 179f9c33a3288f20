//! Both ends of a lane, joined by a link that delivers a few bytes at a time.

use super::*;
use crate::protocol::bulk::Part;
use crate::protocol::hostile::Pipe;
use crate::{Error, Result};

struct Parts(Vec<Part>);

impl Source for Parts {
    fn next(&mut self, _: usize) -> Option<Part> {
        self.0.pop()
    }

    fn kept(&mut self, _: &Part) {}
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    received: usize,
    refused: bool,
}

impl Sink for Buffer {
    fn begin(&mut self, piece: &Piece) -> Result<Landing> {
        let address = self.bytes[piece.range()?].as_mut_ptr().expose_provenance();
        let polled = piece.offset.get() > 0;
        Ok(Landing { address, polled })
    }

    fn end(&mut self, _: &Piece, received: usize) -> Result<()> {
        self.received += received;
        Ok(())
    }

    fn refuse(&mut self, _: &Piece, why: Error) -> Error {
        self.refused = true;
        why
    }
}

/// What a lane sends for `message`, cut in two at `cut`.
fn wire(message: &[u8], cut: usize) -> Vec<u8> {
    let part = |range: std::ops::Range<usize>| {
        let mut piece = Piece::default();
        piece.size.set(message.len() as u32);
        piece.offset.set(range.start as u32);
        piece.len.set(range.len() as u32);
        Part {
            piece,
            address: message[range].as_ptr().expose_provenance(),
            alone: false,
            keep: None,
            compress: true,
        }
    };
    let mut parts = Parts(vec![part(0..cut), part(cut..message.len())]);
    let (mut lane, mut link) = (Outgoing::default(), Pipe::default());
    // SAFETY: the message outlives the lane.
    while unsafe { lane.step(&mut link, &mut parts) }.unwrap() != Step::Idle {}
    link.said()
}

fn receive(wire: &[u8], size: usize, chunk: usize) -> (Buffer, Result<()>) {
    let (mut lane, mut link) = (Incoming::default(), Pipe::default());
    let mut buffer = Buffer {
        bytes: vec![0; size],
        ..Buffer::default()
    };
    let outcome = wire.chunks(chunk).try_for_each(|chunk| {
        link.feed(chunk);
        // SAFETY: the buffer outlives the lane.
        while unsafe { lane.step(&mut link, &mut buffer) }?.moved() {}
        Ok(())
    });
    (buffer, outcome)
}

#[test]
fn pieces_arrive_whole_whichever_of_their_blocks_shrink() {
    let (mut rng, mut shrunk) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..40 {
        let mut message = vec![0; rng.usize(129..300_000)];
        for run in message.chunks_mut(90_000) {
            rng.fill(run);
            let mask = [3, 0xff][rng.usize(..2)];
            run.iter_mut().step_by(2).for_each(|byte| *byte &= mask);
        }
        let wire = wire(&message, 128 * rng.usize(1..=(message.len() - 1) / 128));
        let (buffer, outcome) = receive(&wire, message.len(), [3, 1447, 70_000][rng.usize(..3)]);
        assert!(outcome.is_ok() && buffer.bytes == message);
        assert_eq!(buffer.received, wire.len());
        shrunk += usize::from(wire.len() < message.len());
    }
    assert!((10..40).contains(&shrunk), "{shrunk}");
}

#[test]
fn a_malformed_block_is_refused_and_nothing_of_it_lands() {
    let good = wire(&[1; 4096], 128);
    let len = u32::from_le_bytes(good[HEADER..][..PREFIX].try_into().unwrap());
    for wrong in [0, len - 1, len + 1, 4096, u32::MAX] {
        let mut wire = good.clone();
        wire[HEADER..][..PREFIX].copy_from_slice(&wrong.to_le_bytes());
        let (buffer, outcome) = receive(&wire, 4096, 100);
        assert!(outcome.unwrap_err().to_string().contains("malformed"));
        assert!(buffer.refused && buffer.bytes == [0; 4096]);
    }
}
