//! One operation with its buffers: what goes in, and what must come out.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::api::{Comm, Element, Operation};
use super::cuda::{Memory, Stream};
use crate::commands::data::Corpus;

/// Data repeats after this many elements, so that a gibibyte is quick to make and to check. It is
/// prime, so that no piece of a message can land a whole period from its place.
const PERIOD: usize = 16_381;
/// How many periods are copied at a time.
const BLOCK: usize = 16;

/// A share of a buffer: the sum of share number `share` of the inputs of `ranks`.
struct Content {
    ranks: Range<usize>,
    share: usize,
}

/// An operation that is ready to launch, any number of times.
pub struct Collective {
    operation: Operation,
    element: Element,
    /// Elements in a share. A buffer has one share, or one for each rank.
    count: usize,
    rank: usize,
    size: usize,
    /// Makes the data differ from that of earlier operations, which NCCL's buffers still hold.
    salt: u32,
    /// What to send instead of noise. A sum of its words would be data of another kind, so an
    /// all-reduce takes the largest.
    corpus: Option<Arc<Corpus>>,
    stream: Stream,
    input: Memory,
    output: Memory,
}

impl Collective {
    /// Allocates buffers, the larger of about `bytes`. Every rank must give the same `salt`.
    pub fn new(
        comm: &Comm,
        stream: Stream,
        (operation, element, bytes): (Operation, Element, usize),
        salt: u32,
        corpus: Option<Arc<Corpus>>,
    ) -> Result<Self> {
        let (inputs, outputs) = shares(operation, comm.size);
        let count = (bytes / element.size() / inputs.max(outputs)).max(1);
        Ok(Self {
            operation,
            element,
            count,
            rank: comm.rank,
            size: comm.size,
            salt,
            corpus,
            stream,
            input: stream.allocate(inputs * count * element.size())?,
            output: stream.allocate(outputs * count * element.size())?,
        })
    }

    /// Writes this rank's input.
    pub fn fill(&self) -> Result<()> {
        let len = self.count * self.element.size();
        for share in 0..shares(self.operation, self.size).0 {
            let start = self.input.address + (share * len) as u64;
            let ranks = self.rank..self.rank + 1;
            let block = self.block(&Content { ranks, share });
            self.stream.upload(start, &block)?;
            let mut done = block.len();
            while done < len {
                let more = done.min(len - done);
                self.stream.copy(start + done as u64, start, more)?;
                done += more;
            }
        }
        self.stream.synchronize()
    }

    /// Queues the operation.
    pub fn launch(&self, comm: &Comm) -> Result<()> {
        let buffers = (self.input.address, self.output.address);
        let kind = (self.element, self.corpus.is_some());
        comm.launch(self.operation, buffers, self.count, kind, self.stream)
    }

    /// Checks every element of the output.
    pub fn verify(&self) -> Result<()> {
        let (width, len) = (self.element.size(), self.count * self.element.size());
        for (share, content) in self.result().iter().enumerate() {
            let block = self.block(content);
            let mut seen = vec![0; block.len()];
            for start in (0..len).step_by(block.len()) {
                let (at, part) = (share * len + start, block.len().min(len - start));
                let (seen, wanted) = (&mut seen[..part], &block[..part]);
                let address = self.output.address + at as u64;
                self.stream.download(address, seen)?;
                if seen == wanted {
                    continue;
                }
                let pairs = seen.chunks(width).zip(wanted.chunks(width));
                if let Some((index, (seen, wanted))) = pairs.enumerate().find(|(_, (a, b))| a != b)
                {
                    bail!(
                        "wrong data from {:?} of {} x {:?}: element {} is {seen:02x?}, not {wanted:02x?}",
                        self.operation,
                        self.count,
                        self.element,
                        at / width + index,
                    );
                }
            }
        }
        Ok(())
    }

    /// Frees the buffers.
    pub fn free(self) -> Result<()> {
        self.stream.free(self.input)?;
        self.stream.free(self.output)
    }

    /// What each share of this rank's output must hold.
    fn result(&self) -> Vec<Content> {
        let (me, size) = (self.rank, self.size);
        let sum = |ranks, share| Content { ranks, share };
        let from = |rank, share| sum(rank..rank + 1, share);
        match self.operation {
            Operation::Reduce if me != size - 1 => vec![],
            Operation::AllReduce | Operation::Reduce => vec![sum(0..size, 0)],
            Operation::Broadcast => vec![from(size - 1, 0)],
            Operation::AllGather => (0..size).map(|rank| from(rank, 0)).collect(),
            Operation::ReduceScatter => vec![sum(0..size, me)],
            Operation::SendReceive => vec![from((me + size - 1) % size, 0)],
            Operation::AllToAll => (0..size).map(|rank| from(rank, me)).collect(),
        }
    }

    /// The bytes that `content` starts with, and repeats.
    fn block(&self, content: &Content) -> Vec<u8> {
        if let Some(corpus) = &self.corpus {
            return self.largest_words(content, corpus);
        }
        // Whole numbers this small add up exactly, in any order.
        let bits = match self.element {
            Element::Uint32 => u32::BITS,
            Element::Float => f32::MANTISSA_DIGITS - self.size.next_power_of_two().ilog2(),
            Element::Double => f64::MANTISSA_DIGITS - self.size.next_power_of_two().ilog2(),
        };
        let mut sums = vec![0u64; self.count.min(PERIOD)];
        for rank in content.ranks.clone() {
            let mut random = fastrand::Rng::with_seed(self.seed(rank, content));
            for sum in &mut sums {
                *sum += random.u64(..) >> (64 - bits);
            }
        }
        let mut bytes = Vec::with_capacity(sums.len() * self.element.size());
        for sum in sums {
            match self.element {
                Element::Uint32 => bytes.extend_from_slice(&(sum as u32).to_ne_bytes()),
                Element::Float => bytes.extend_from_slice(&(sum as f32).to_ne_bytes()),
                Element::Double => bytes.extend_from_slice(&(sum as f64).to_ne_bytes()),
            }
        }
        bytes.repeat((self.count / PERIOD).clamp(1, BLOCK))
    }

    fn largest_words(&self, content: &Content, corpus: &Corpus) -> Vec<u8> {
        let whole_periods = (PERIOD * BLOCK).next_multiple_of(corpus.period());
        let mut words = vec![[0; 4]; self.count.min(whole_periods / 4)];
        for rank in content.ranks.clone() {
            for (at, piece) in corpus.pieces(self.seed(rank, content), 4 * words.len()) {
                for (word, other) in words[at / 4..].iter_mut().zip(piece.as_chunks().0) {
                    let [a, b] = [*word, *other].map(u32::from_ne_bytes);
                    *word = a.max(b).to_ne_bytes();
                }
            }
        }
        words.into_flattened()
    }

    fn seed(&self, rank: usize, content: &Content) -> u64 {
        u64::from(self.salt) << 32 | (rank * self.size + content.share) as u64
    }
}

/// How many shares the input and the output have.
fn shares(operation: Operation, ranks: usize) -> (usize, usize) {
    match operation {
        Operation::AllGather => (1, ranks),
        Operation::ReduceScatter => (ranks, 1),
        Operation::AllToAll => (ranks, ranks),
        _ => (1, 1),
    }
}
