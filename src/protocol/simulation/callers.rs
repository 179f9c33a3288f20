//! The two callers of one comm, which use it as NCCL may and check all that they are told.

use std::collections::VecDeque;

use fastrand::Rng;

use super::end::End;
use super::network::Shared;
use super::plan::{Fate, Message, Plan};
use crate::Result;
use crate::protocol::blocks::Block;
use crate::protocol::{CommId, MAX_GROUP, Opening};

const PROOF: [u8; 16] = [7; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Unborn,
    Open { id: CommId, since: u64 },
    Closed,
}

/// The messages of one tag at the sender.
#[derive(Default)]
struct Stream {
    due: VecDeque<&'static [u8]>,
    /// Made for a send that was declined.
    ready: Option<Block>,
    open: VecDeque<(u8, Block)>,
}

pub struct Callers {
    pub plan: Plan,
    network: Shared,
    rng: Rng,
    sender: Life,
    receiver: Life,
    streams: Vec<Stream>,
    /// Receives that have been collected, and those after them that are open.
    collected: usize,
    receives: VecDeque<(u8, Vec<Block>)>,
    /// Kept to the end, to show that nothing touched them again.
    spent: Vec<Block>,
}

impl Callers {
    pub fn new(plan: Plan, network: &Shared, rng: Rng) -> Self {
        let mut streams: Vec<Stream> = Vec::new();
        for message in plan.groups.iter().flatten() {
            streams.resize_with(streams.len().max(message.tag + 1), Stream::default);
            streams[message.tag].due.push_back(message.bytes);
        }
        let (receives, spent) = Default::default();
        let (sender, receiver) = (Life::Unborn, Life::Unborn);
        Self {
            plan,
            network: network.clone(),
            rng,
            sender,
            receiver,
            streams,
            collected: 0,
            receives,
            spent,
        }
    }

    /// A receiver that was never asked for a comm has nothing to close.
    pub fn is_over(&self) -> bool {
        self.sender == Life::Closed && !matches!(self.receiver, Life::Open { .. })
    }

    pub fn describe(&self) -> String {
        let sends: Vec<_> = self
            .streams
            .iter()
            .map(|stream| (stream.open.len(), stream.due.len()))
            .collect();
        format!(
            "{:?}: sender {:?} with {sends:?} open and due; receiver {:?} with {} of {} done and {} open",
            self.plan.fate,
            self.sender,
            self.receiver,
            self.collected,
            self.plan.groups.len(),
            self.receives.len()
        )
    }

    pub fn answer(&mut self, end: &mut End, opening: &Opening, now: u64) {
        assert_eq!(self.receiver, Life::Unborn, "a comm was opened twice");
        if self.plan.fate == Fate::Refused {
            self.receiver = Life::Closed;
            return end.mux.refuse(opening, "the handle is stale");
        }
        let id = end.mux.admit(opening, PROOF, self.plan.gpu.0);
        if self.plan.gpu.1 {
            end.mux.note_gpu_memory(id);
        }
        self.receiver = Life::Open { id, since: now };
    }

    /// `label` names the comm to the other end. If the session is `doomed`, anything may fail.
    pub fn send(&mut self, end: &mut End, label: u64, now: u64, doomed: bool) {
        match self.sender {
            Life::Unborn if end.ended => self.sender = Life::Closed,
            Life::Unborn => {
                self.sender = Life::Open {
                    id: end.mux.open(0, label, PROOF, PROOF),
                    since: now,
                }
            }
            Life::Open { id, since } => {
                let outcome = self.try_send(end, id);
                if self.must_close(outcome, true, now - since, doomed) {
                    let open = self
                        .streams
                        .iter_mut()
                        .flat_map(|stream| stream.open.drain(..));
                    let blocks = open.map(|(_, block)| block).collect();
                    self.close(end, id, blocks);
                    self.sender = Life::Closed;
                }
            }
            Life::Closed => {}
        }
    }

    /// Until it is `free`, the receiver does nothing at all.
    pub fn receive(&mut self, end: &mut End, free: bool, now: u64, doomed: bool) {
        let Life::Open { id, since } = self.receiver else {
            return;
        };
        if now - since < self.plan.late.0 || (self.plan.late.1 && !free) {
            return;
        }
        let outcome = self.try_receive(end, id, doomed);
        if self.must_close(outcome, false, now - since, doomed) {
            let blocks = self
                .receives
                .drain(..)
                .flat_map(|(_, blocks)| blocks)
                .collect();
            self.close(end, id, blocks);
            self.receiver = Life::Closed;
        }
    }

    fn must_close(&self, outcome: Result<bool>, sending: bool, age: u64, doomed: bool) -> bool {
        let fate = self.plan.fate;
        let finished = outcome.unwrap_or_else(|error| {
            let expected = fate != Fate::Finished || doomed;
            assert!(
                expected && !error.to_string().contains("broke the protocol"),
                "{error}; {}",
                self.describe()
            );
            self.network.count("errors that were due");
            true
        });
        finished
            || matches!(fate, Fate::Aborted { sender, after, .. } if sender == sending && age >= after)
    }

    fn close(&mut self, end: &mut End, id: CommId, mut blocks: Vec<Block>) {
        if !blocks.is_empty() {
            self.network.count("closes in mid-transfer");
        }
        if matches!(self.plan.fate, Fate::Aborted { withdraw: true, .. }) {
            // As NCCL does after an abort: the memory is freed before the comm is closed.
            for mut block in blocks.drain(..) {
                if end.mux.withdraw(id, &block.region) {
                    self.network.count("withdrawals in mid-transfer");
                }
                end.unlock();
                block.reuse(&mut self.network.get().ledger);
                self.spent.push(block);
                end.step();
            }
        }
        end.mux.release(id);
        end.unlock();
        blocks.into_iter().for_each(|block| self.reuse(block));
    }

    fn reuse(&mut self, mut block: Block) {
        block.reuse(&mut self.network.get().ledger);
        self.spent.push(block);
    }

    /// Returns whether every send is done.
    fn try_send(&mut self, end: &mut End, id: CommId) -> Result<bool> {
        if !end.mux.is_open(id)? {
            return Ok(false);
        }
        for tag in (0..self.streams.len()).rev() {
            while let Some((slot, block)) = self.streams[tag].open.front()
                && let Some(size) = end.mux.collect_send(id, *slot)?
            {
                assert_eq!(size, block.buffer().len);
                let (_, block) = self.streams[tag].open.pop_front().unwrap();
                self.reuse(block);
            }
            let (stream, depth) = (&mut self.streams[tag], self.plan.depths.0);
            for _ in 0..self.rng.usize(..=depth).min(depth - stream.open.len()) {
                let Some(&bytes) = stream.due.front() else {
                    break;
                };
                let block = stream
                    .ready
                    .get_or_insert_with(|| Block::new(bytes.len(), bytes, self.rng.u8(..8) > 0));
                // SAFETY: the block is unchanged until the send is done or the comm is closed.
                let Some(slot) = (unsafe { end.mux.send(id, block.buffer(), tag as i32) })? else {
                    self.network.count("declined sends");
                    break;
                };
                block.lend(&mut self.network.get().ledger);
                stream.due.pop_front();
                stream
                    .open
                    .extend(stream.ready.take().map(|block| (slot, block)));
            }
        }
        Ok(self
            .streams
            .iter()
            .all(|stream| stream.open.is_empty() && stream.due.is_empty()))
    }

    /// Returns whether every receive is done.
    fn try_receive(&mut self, end: &mut End, id: CommId, doomed: bool) -> Result<bool> {
        let mut sizes = [0; MAX_GROUP];
        while let Some((slot, _)) = self.receives.front()
            && let Some(count) = end.mux.collect_receive(id, *slot, &mut sizes)?
        {
            let (_, blocks) = self.receives.pop_front().unwrap();
            assert_eq!(count, blocks.len());
            for (index, block) in blocks.into_iter().enumerate() {
                let bytes = self.plan.groups[self.collected][index].bytes;
                assert_eq!(sizes[index], bytes.len(), "a buffer got another's message");
                block.check_holds(bytes);
                self.reuse(block);
            }
            self.collected += 1;
        }
        // Pages that a failed sender had lent may show through, but never in a finished receive.
        if self.plan.fate == Fate::Finished && !doomed && self.rng.u8(..4) == 0 {
            for ((_, blocks), group) in self
                .receives
                .iter()
                .zip(&self.plan.groups[self.collected..])
                .take(4)
            {
                blocks
                    .iter()
                    .zip(group)
                    .for_each(|(block, message)| block.check_lines(message.bytes));
            }
        }

        let depth = self.plan.depths.1;
        for _ in 0..self.rng.usize(..=depth).min(depth - self.receives.len()) {
            let Some(group) = self.plan.groups.get(self.collected + self.receives.len()) else {
                break;
            };
            let block = |message: &Message| Block::new(message.capacity, &[], self.rng.u8(..8) > 0);
            let blocks: Vec<_> = group.iter().map(block).collect();
            let buffers: Vec<_> = blocks
                .iter()
                .zip(group)
                .map(|(block, message)| (block.buffer(), message.tag as i32))
                .collect();
            // SAFETY: the blocks are only read until the receive is done or the comm is closed.
            let posted = unsafe { end.mux.receive(id, &buffers, self.plan.polled) };
            if let Ok(None) = posted {
                self.network.count("declined receives");
                break;
            }
            blocks
                .iter()
                .for_each(|block| block.lend(&mut self.network.get().ledger));
            self.receives
                .push_back((posted.clone().ok().flatten().unwrap_or(u8::MAX), blocks));
            posted?;
        }
        Ok(self.collected == self.plan.groups.len())
    }

    pub fn check_end(&self, doomed: bool) {
        if self.plan.fate == Fate::Finished && !doomed {
            assert_eq!(
                self.collected,
                self.plan.groups.len(),
                "{}",
                self.describe()
            );
        }
        self.spent
            .iter()
            .for_each(Block::check_untouched_since_reuse);
    }
}
