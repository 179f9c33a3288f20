//! Work on its way to the NIC: batched behind one doorbell, cut into chunks, and signalled once.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::{io, ptr};

use super::queue_pair::{QueuePair, SEND_DEPTH};
use super::sys;

/// How much work may wait for a doorbell or for room in the queue pair.
const WAITING: usize = 64;
/// Work requests per doorbell.
const BATCH: usize = 32;
/// Longer operations are cut up, so that a slow path still shows progress and is not taken for dead.
const CHUNK: usize = 2 << 20;

/// What a piece of [`Work`] is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A one-sided operation of the caller's.
    Operation,
    /// Such an operation that counts as complete only with the work after it.
    Prelude,
    /// A record, which ends at this position of the stream.
    Record(u64),
    Credit,
}

#[derive(Clone, Copy)]
pub struct Work {
    pub purpose: Purpose,
    pub opcode: sys::ibv_wr_opcode,
    /// Whether the CPU may copy the bytes into the work request.
    pub may_inline: bool,
    pub local_address: u64,
    pub local_key: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    pub len: usize,
    /// What an addition adds, or a write's immediate.
    pub operand: u64,
}

/// How far the work has got, in each of the units that somebody waits on.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub requests: u64,
    pub operations: u64,
    pub position: u64,
    pub credits: u64,
    pub labels: u32,
}

pub struct SendQueue {
    /// The `wr_id` of its requests.
    id: u64,
    waiting: VecDeque<Work>,
    /// The marks of the signalled requests in flight, oldest first.
    signalled: VecDeque<Mark>,
    last_signalled: u64,
    pub posted: Mark,
    pub completed: Mark,
}

impl SendQueue {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            waiting: VecDeque::with_capacity(WAITING + 1),
            signalled: VecDeque::with_capacity(SEND_DEPTH),
            last_signalled: 0,
            posted: Mark::default(),
            completed: Mark::default(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.waiting.len() < WAITING
    }

    /// Whether the NIC has been given everything.
    pub fn is_flushed(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether the NIC has work that is not known to be complete.
    pub fn is_busy(&self) -> bool {
        self.posted.requests > self.completed.requests
    }

    /// # Safety
    /// The local range must be registered, and stay valid until the work has completed or the
    /// queue pair is gone.
    pub unsafe fn push(&mut self, work: Work) {
        self.waiting.push_back(work);
    }

    /// Makes the operation that was just pushed complete only with `work`.
    ///
    /// # Safety
    /// As for [`Self::push`].
    pub unsafe fn extend_last(&mut self, work: Work) {
        if let Some(last) = self.waiting.back_mut()
            && last.purpose == Purpose::Operation
        {
            last.purpose = Purpose::Prelude;
            self.waiting.push_back(work);
        }
    }

    /// The length of the write that was just pushed.
    pub fn last_len(&self) -> Option<usize> {
        self.waiting.back().map(|last| last.len)
    }

    /// Gives `immediate` to that write, if it stays one request, whose completion at the peer then
    /// has its length.
    pub fn label_last(&mut self, immediate: u32) -> bool {
        let last = (self.waiting.back_mut()).filter(|last| last.len <= CHUNK);
        let Some(last) = last else { return false };
        (last.opcode, last.operand) = (sys::IBV_WR_RDMA_WRITE_WITH_IMM, immediate.into());
        true
    }

    /// Takes in the oldest completion that was due.
    pub fn complete(&mut self) {
        self.completed = self.signalled.pop_front().unwrap_or(self.completed);
    }

    /// Hands the NIC as much of the waiting work as it has room for.
    pub fn ring(&mut self, pair: &mut QueuePair) -> io::Result<()> {
        while !self.is_flushed() {
            let mut batch = [const { MaybeUninit::uninit() }; BATCH];
            let mut first = ptr::null_mut();
            let mut last_link: *mut *mut sys::ibv_send_wr = &raw mut first;
            let room = SEND_DEPTH - (self.posted.requests - self.completed.requests) as usize;
            for slot in batch.iter_mut().take(room) {
                let Some(next) = self.next_request(pair.max_inline) else {
                    break;
                };
                let (request, range) = slot.write(next);
                request.sg_list = range;
                let request = ptr::from_mut(request);
                // SAFETY: both point at locals that live until the end of this round.
                unsafe {
                    *last_link = request;
                    last_link = &raw mut (*request).next;
                }
            }
            if first.is_null() {
                return Ok(());
            }
            // SAFETY: the chain was just built, and `push` was promised the memory.
            unsafe { pair.post_send(first)? };
        }
        Ok(())
    }

    fn next_request(&mut self, max_inline: usize) -> Option<(sys::ibv_send_wr, sys::ibv_sge)> {
        let rest = self.waiting.front_mut()?;
        let work = *rest;
        let len = work.len.min(CHUNK);
        self.posted.requests += 1;
        if len < work.len {
            rest.len -= len;
            rest.local_address += len as u64;
            rest.remote_address = rest.remote_address.wrapping_add(len as u64);
        } else {
            self.waiting.pop_front();
            match work.purpose {
                Purpose::Operation => {
                    let is_labelled = work.opcode == sys::IBV_WR_RDMA_WRITE_WITH_IMM;
                    self.posted.labels = self.posted.labels.wrapping_add(is_labelled.into());
                    self.posted.operations += 1;
                }
                Purpose::Prelude => {}
                Purpose::Record(end) => self.posted.position = end,
                Purpose::Credit => self.posted.credits += 1,
            }
        }
        let mut request = sys::ibv_send_wr {
            wr_id: self.id,
            opcode: work.opcode,
            ..Default::default()
        };
        let is_covered = work.purpose == Purpose::Prelude && len == work.len;
        if self.should_signal(if is_covered { 0 } else { len }) {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
            self.last_signalled = self.posted.requests;
            self.signalled.push_back(self.posted);
        }
        if work.may_inline && len <= max_inline {
            request.send_flags |= sys::IBV_SEND_INLINE;
        }
        if work.opcode == sys::IBV_WR_ATOMIC_FETCH_AND_ADD {
            request.wr.atomic.remote_addr = work.remote_address;
            request.wr.atomic.rkey = work.remote_key;
            request.wr.atomic.compare_add = work.operand;
        } else {
            request.wr.rdma.remote_addr = work.remote_address;
            request.wr.rdma.rkey = work.remote_key;
            request.__bindgen_anon_1.imm_data = (work.operand as u32).to_be();
        }
        request.num_sge = 1;
        let range = sys::ibv_sge {
            addr: work.local_address,
            length: len as u32,
            lkey: work.local_key,
        };
        Some((request, range))
    }

    /// A completion covers all earlier requests. So the last behind a doorbell is signalled, and
    /// others only if they take long or the queue would otherwise fill.
    fn should_signal(&self, len: usize) -> bool {
        self.waiting.is_empty()
            || len >= 64 << 10
            || self.posted.requests - self.last_signalled >= SEND_DEPTH as u64 / 4
    }
}
