//! The two callers of one comm, which use it as NCCL may and check all that they are told.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;

use super::plan::{Fate, Message, Plan};
use super::rank::Rank;
use super::wire::{NEVER, Shared};
use crate::Result;
use crate::protocol::blocks::Block;
use crate::protocol::handle::Handle;
use crate::protocol::{CommId, MAX_GROUP, Mux};
use crate::session::{Connect, Pair, Session};
use crate::sys::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Unborn,
    Connecting(CommId),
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
    handle: Handle,
    /// The microseconds that the plan's ticks stand for.
    tick: u64,
    sender: Life,
    receiver: Life,
    /// That of the sender, and that of the receiver.
    sessions: [Option<Arc<Session>>; 2],
    /// When the sender began to connect, and how long that took.
    began: Option<u64>,
    pub set_up: u64,
    next_send: u64,
    /// A caller has done something, or has chosen to leave something for its next turn.
    eager: bool,
    streams: Vec<Stream>,
    /// Receives that have been collected, and those after them that are open.
    collected: usize,
    receives: VecDeque<(u8, Vec<Block>)>,
    /// Kept to the end, to show that nothing touched them again.
    spent: Vec<Block>,
}

impl Callers {
    pub fn new(plan: Plan, rank: &Rank, network: &Shared, tick: u64, rng: Rng) -> Self {
        let handle = rank.directory.listen(&rank.scope, 0).unwrap();
        if plan.fate == Fate::Refused {
            lock(&rank.directory.listens).remove(&handle.listen);
        }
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
            handle,
            tick,
            sender,
            receiver,
            sessions: [None, None],
            began: None,
            set_up: 0,
            next_send: 0,
            eager: false,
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
            "{} to {}, {:?}: sender {:?} with {sends:?} open and due; receiver {:?} with {} of {} done and {} open",
            self.plan.from,
            self.plan.to,
            self.plan.fate,
            self.sender,
            self.receiver,
            self.collected,
            self.plan.groups.len(),
            self.receives.len()
        )
    }

    /// Its session, if it has sent all and stays open only to watch that.
    pub fn lingering(&self) -> Option<&Arc<Session>> {
        let open = matches!(self.sender, Life::Open { .. });
        self.sessions[0]
            .as_ref()
            .filter(|_| open && self.plan.lingers)
    }

    /// If the peer is `doomed`, anything may fail. Returns when the caller next has work of its own.
    pub fn send(&mut self, rank: &mut Rank, now: u64, doomed: bool) -> u64 {
        let session = self.sessions[0].clone();
        let (outcome, since) = match (self.sender, session) {
            (Life::Closed, _) => return NEVER,
            (Life::Connecting(id), Some(session)) => {
                let failure = session.poll(|mux| mux.check(id).map(|()| None::<()>)).err();
                match (session.connect(id, &self.handle), failure) {
                    (Connect::Open, _) => {
                        self.sender = Life::Open { id, since: now };
                        self.set_up = now - self.began.unwrap_or(now);
                        return now;
                    }
                    (Connect::Elsewhere, _) => {
                        session.release(id);
                        self.sender = Life::Unborn;
                        return now;
                    }
                    (Connect::Pending, failure) => (failure.map_or(Ok(false), Err), self.began),
                }
            }
            (Life::Open { id, since }, Some(session)) => {
                let mut state = session.lock();
                let post = !state.held && now >= self.next_send;
                let outcome = self.try_send(&mut state.mux, id, post, now);
                let watching = |done| done && !(self.plan.lingers && state.mux.check(id).is_ok());
                (outcome.map(watching), Some(since))
            }
            _ => {
                let pair = Pair {
                    local: rank.directory.endpoint(&rank.scope, 0),
                    remote: self.handle.endpoint,
                    traffic_class: None,
                };
                self.began.get_or_insert(now);
                let opened = rank.directory.open(&rank.scope, pair, &self.handle, 0);
                if let Some((session, id)) = opened.unwrap() {
                    rank.remember(&session);
                    (self.sender, self.sessions[0]) = (Life::Connecting(id), Some(session));
                }
                return now;
            }
        };
        self.follow_up(outcome, true, since.unwrap_or(now), now, doomed)
    }

    /// Until it is `free`, the receiver does nothing at all.
    pub fn receive(&mut self, rank: &mut Rank, free: bool, now: u64, doomed: bool) -> u64 {
        let mut listens = lock(&rank.directory.listens);
        let listen = listens.get_mut(&self.handle.listen);
        let arrival = listen.and_then(|listen| listen.arrivals.pop_front());
        drop(listens);
        if let Some(arrival) = arrival {
            assert_eq!(self.receiver, Life::Unborn, "a comm was opened twice");
            rank.remember(&arrival.session);
            let (id, since) = (arrival.comm, now);
            if self.plan.gpu.1 && arrival.session.device.device.gpu_memory {
                arrival.session.lock().mux.note_gpu_memory(id);
            }
            (self.receiver, self.sessions[1]) = (Life::Open { id, since }, Some(arrival.session));
        }
        let (Life::Open { id, since }, Some(session)) = (self.receiver, self.sessions[1].clone())
        else {
            return NEVER;
        };
        let start = since + self.plan.late.0 * self.tick;
        if now < start || (self.plan.late.1 && !free) {
            return if now < start { start } else { NEVER };
        }
        let mut state = session.lock();
        let outcome = self.try_receive(&mut state.mux, id, doomed);
        let watching = |done| done && !(self.plan.lingers && state.mux.check(id).is_ok());
        let outcome = outcome.map(watching);
        drop(state);
        self.follow_up(outcome, false, since, now, doomed)
    }

    /// Closes one end if its time has come. Returns when it next has work of its own.
    fn follow_up(
        &mut self,
        outcome: Result<bool>,
        sending: bool,
        since: u64,
        now: u64,
        doomed: bool,
    ) -> u64 {
        let finished = outcome.unwrap_or_else(|error| {
            let expected = self.plan.fate != Fate::Finished || doomed;
            let violation = error.to_string().contains("broke the protocol");
            assert!(expected && !violation, "a request failed: {error}");
            self.network.count("errors that were due");
            true
        });
        let abort = match self.plan.fate {
            Fate::Aborted { sender, after, .. } if sender == sending => since + after * self.tick,
            _ => NEVER,
        };
        if finished || now >= abort {
            self.close(sending);
        }
        match std::mem::take(&mut self.eager) {
            false if sending && self.next_send > now => abort.min(self.next_send),
            false => abort,
            true => now,
        }
    }

    /// The process of `rank` has died.
    pub fn abandon(&mut self, rank: &Rank) {
        if [self.plan.from, self.plan.to].contains(&rank.number) {
            self.close(self.plan.from == rank.number);
        }
    }

    fn close(&mut self, sending: bool) {
        let (life, mut blocks): (_, Vec<_>) = if sending {
            let open = self.streams.iter_mut().flat_map(|it| it.open.drain(..));
            (&mut self.sender, open.map(|(_, block)| block).collect())
        } else {
            let open = self.receives.drain(..);
            (&mut self.receiver, open.flat_map(|it| it.1).collect())
        };
        let life = std::mem::replace(life, Life::Closed);
        let session = self.sessions[usize::from(!sending)].take();
        let (Life::Open { id, .. } | Life::Connecting(id), Some(session)) = (life, session) else {
            return;
        };
        self.eager = true;
        self.plan.lingers = false;
        if !blocks.is_empty() {
            self.network.count("closes in mid-transfer");
        }
        if matches!(self.plan.fate, Fate::Aborted { withdraw: true, .. }) {
            // As NCCL does after an abort: the memory is freed before the comm is closed.
            for block in blocks.drain(..) {
                if session.withdraw(id, &block.region) {
                    self.network.count("withdrawals in mid-transfer");
                }
                self.reuse(block);
                let _ = session.poll(|_| Ok(None::<()>));
            }
        }
        session.release(id);
        blocks.into_iter().for_each(|block| self.reuse(block));
    }

    fn reuse(&mut self, mut block: Block) {
        block.reuse(&mut self.network.get().ledger);
        self.spent.push(block);
        self.eager = true;
    }

    /// Returns whether every send is done.
    fn try_send(&mut self, mux: &mut Mux, id: CommId, post: bool, now: u64) -> Result<bool> {
        for tag in (0..self.streams.len()).rev() {
            while let Some((slot, block)) = self.streams[tag].open.front()
                && let Some(size) = mux.collect_send(id, *slot)?
            {
                assert_eq!(size, block.buffer().len);
                let (_, block) = self.streams[tag].open.pop_front().unwrap();
                self.reuse(block);
            }
            let (stream, depth) = (&mut self.streams[tag], self.plan.depths.0);
            let count = self.rng.usize(..=depth);
            for turn in 0..depth - stream.open.len() {
                let Some(&bytes) = stream.due.front().filter(|_| post && now >= self.next_send)
                else {
                    break;
                };
                if turn == count {
                    self.eager = true;
                    break;
                }
                let block = stream
                    .ready
                    .get_or_insert_with(|| Block::new(bytes.len(), bytes, self.rng.u8(..8) > 0));
                // SAFETY: the block is unchanged until the send is done or the comm is closed.
                let Some(slot) = (unsafe { mux.send(id, block.buffer(), tag as i32) })? else {
                    self.network.count("declined sends");
                    break;
                };
                block.lend(&mut self.network.get().ledger);
                stream.due.pop_front();
                (self.next_send, self.eager) = (now + self.plan.pace, true);
                stream
                    .open
                    .extend(stream.ready.take().map(|block| (slot, block)));
            }
        }
        let waits = |it: &Stream| !it.open.is_empty() || !it.due.is_empty();
        if !post && self.streams.iter().any(|it| !it.due.is_empty()) {
            mux.check(id)?;
        }
        Ok(!self.streams.iter().any(waits))
    }

    /// Returns whether every receive is done.
    fn try_receive(&mut self, mux: &mut Mux, id: CommId, doomed: bool) -> Result<bool> {
        let mut sizes = [0; MAX_GROUP];
        while let Some((slot, _)) = self.receives.front()
            && let Some(count) = mux.collect_receive(id, *slot, &mut sizes)?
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
        let count = self.rng.usize(..=depth);
        for turn in 0..depth - self.receives.len() {
            let Some(group) = self.plan.groups.get(self.collected + self.receives.len()) else {
                break;
            };
            if turn == count {
                self.eager = true;
                break;
            }
            let block = |message: &Message| Block::new(message.capacity, &[], self.rng.u8(..8) > 0);
            let blocks: Vec<_> = group.iter().map(block).collect();
            let buffers: Vec<_> = blocks
                .iter()
                .zip(group)
                .map(|(block, message)| (block.buffer(), message.tag as i32))
                .collect();
            // SAFETY: the blocks are only read until the receive is done or the comm is closed.
            let posted = unsafe { mux.receive(id, &buffers, self.plan.polled) };
            if let Ok(None) = posted {
                self.network.count("declined receives");
                break;
            }
            blocks
                .iter()
                .for_each(|block| block.lend(&mut self.network.get().ledger));
            self.receives
                .push_back((posted.clone().ok().flatten().unwrap_or(u8::MAX), blocks));
            self.eager = true;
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
