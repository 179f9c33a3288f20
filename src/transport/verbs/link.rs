//! A link: one queue pair that carries a ring each way, and the caller's one-sided operations.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::address::{Endpoint, FORMAT, Path, Source};
use super::config::Config;
use super::memory::Region;
use super::nic::{Port, is_infiniband};
use super::queue_pair::{QueuePair, RECEIVE_BATCH, RECEIVE_DEPTH, RECEIVE_ID};
use super::ring::{self, Ring, Transfer};
use super::send_queue::{Purpose, SendQueue, Work};
use super::{gid, sys};
use crate::transport::{Action, Link, LinkStatus, Memory, OneSided, Operation};
use crate::{Error, ErrorKind, Result};

/// Reads and additions in flight on one link.
const READ_DEPTH: i32 = 16;
/// Completions taken in one call.
const POLL_BATCH: usize = 16;
/// Tells the immediate of a labelled write from that of a gated record.
const LABELLED: u32 = 1 << 31;
/// Switches route only plain writes adaptively, which is worth a separate notice above this size.
const ADAPTIVE_THRESHOLD: usize = 8 << 10;

pub struct VerbsLink {
    // Dropped in this order: the queue pair must be gone before the memory it reaches.
    pair: QueuePair,
    region: Arc<Region>,
    ring: Ring,
    queue: SendQueue,
    completions: [sys::ibv_wc; POLL_BATCH],
    config: Arc<Config>,
    source: Source,
    ours: Endpoint,
    theirs: Endpoint,
    device: String,
    route: String,
    /// Why the link cannot be used: it is not connected yet, or has failed.
    broken: Option<Error>,
    operations: u64,
    /// How many of them the caller knows to be complete.
    told: u64,
    credits: u64,
    /// While fewer operations than this are complete, the next record must be gated.
    gate_until: u64,
    /// Gated records whose completion has been seen.
    gates: u64,
    /// Receive requests used up, by gated records and labelled writes.
    receives: usize,
    /// The peer's labelled writes that have not been handed out.
    arrivals: VecDeque<(u32, usize)>,
    longest_labelled: usize,
    /// Since when the count of completed requests has had this value with more due.
    stuck: Option<(u64, Instant)>,
}

impl VerbsLink {
    pub fn new(port: &Port, config: &Arc<Config>, traffic_class: Option<u8>) -> Result<Self> {
        let nic = &port.nic;
        let attributes = port.active()?;
        let gids = gid::offer(port, &attributes, config)?;
        let random = RandomState::new();
        let seed = random.hash_one("ring");
        let ring = Ring::new(seed)?;
        let memory = Memory {
            address: ring.address(),
            len: ring::SIZE,
            on_gpu: false,
            dmabuf: None,
            // A record must push earlier, relaxed writes ahead of it across PCIe.
            strict_order: true,
        };
        let region = Region::get(nic, &memory, false)?;
        let pair = QueuePair::new(port, config)?;
        let read_depth = (nic.limits.max_qp_rd_atom).min(nic.limits.max_qp_init_rd_atom);
        let mut ours = Endpoint {
            format: FORMAT,
            mtu: attributes.active_mtu as u8,
            has_atomics: nic.has_atomics().into(),
            read_depth: read_depth.clamp(0, READ_DEPTH) as u8,
            lid: attributes.lid.into(),
            queue_pair: pair.number().into(),
            // Random, so that late packets for an earlier queue pair of this number are refused.
            first_packet: (random.hash_one("packet") as u32 >> 8).into(),
            ring_key: region.remote_key.into(),
            ring_address: (ring.address() as u64).into(),
            ring_seed: seed.into(),
            gid_count: gids.len() as u8,
            gids: Default::default(),
        };
        ours.gids[..gids.len()].copy_from_slice(&gids);
        let source = Source {
            port: port.number,
            needs_header: is_infiniband(&attributes)
                && u32::from(attributes.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            traffic_class,
        };
        Ok(Self {
            pair,
            region,
            ring,
            queue: SendQueue::new(),
            completions: Default::default(),
            config: Arc::clone(config),
            source,
            ours,
            theirs: Endpoint::default(),
            device: port.name(),
            route: format!("{} {}", port.name(), ours.describe()),
            broken: Some(Error::new(ErrorKind::Internal, "the link is not connected")),
            operations: 0,
            told: 0,
            credits: 0,
            gate_until: 0,
            gates: 0,
            receives: 0,
            arrivals: VecDeque::with_capacity(ring::MAX_LABELS),
            longest_labelled: match config
                .adaptive_routing
                .unwrap_or(is_infiniband(&attributes))
            {
                true => ADAPTIVE_THRESHOLD,
                false => usize::MAX,
            },
            stuck: None,
        })
    }

    /// This end's best address, as an operator would name it.
    pub fn describe(&self) -> String {
        self.ours.describe()
    }

    fn usable(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    fn work(&self, purpose: Purpose, opcode: sys::ibv_wr_opcode, transfer: Transfer) -> Work {
        Work {
            purpose,
            opcode,
            may_inline: opcode != sys::IBV_WR_RDMA_READ,
            local_address: (self.ring.address() + transfer.from) as u64,
            local_key: self.region.local_key,
            remote_address: self.theirs.ring_address.get() + transfer.to as u64,
            remote_key: self.theirs.ring_key.get(),
            len: transfer.len,
            operand: 0,
        }
    }

    fn push(&mut self, purpose: Purpose, opcode: sys::ibv_wr_opcode, transfer: Transfer) {
        let work = self.work(purpose, opcode, transfer);
        // SAFETY: the ring is registered, and outlives the queue pair.
        unsafe { self.queue.push(work) };
    }

    /// Queues records for as much of `parts`, from byte `taken` on, as has room.
    fn push_records(&mut self, parts: &[IoSlice<'_>], mut taken: usize, total: usize) -> usize {
        while taken < total && self.queue.has_room() {
            // Only a receive completion proves to the peer that earlier writes have landed.
            let gated = self.queue.completed.operations < self.gate_until;
            let sent = self.queue.completed.position;
            let Some((count, transfer)) = self.ring.write(parts, taken, gated, sent) else {
                break;
            };
            let opcode = if gated {
                sys::IBV_WR_RDMA_WRITE_WITH_IMM
            } else {
                sys::IBV_WR_RDMA_WRITE
            };
            self.push(Purpose::Record(self.ring.written()), opcode, transfer);
            self.gate_until = 0;
            taken += count;
        }
        taken
    }

    fn push_credit(&mut self) {
        if self.queue.completed.credits == self.credits && self.queue.has_room() {
            let transfer = self.ring.write_credit();
            self.push(Purpose::Credit, sys::IBV_WR_RDMA_WRITE, transfer);
            self.credits += 1;
        }
    }

    fn ring_doorbell(&mut self) -> Result<()> {
        if self.queue.is_flushed() {
            return Ok(());
        }
        let rung = self.queue.ring(&mut self.pair);
        rung.map_err(|cause| self.call_failed(cause))
    }

    fn reap(&mut self) -> Result<()> {
        loop {
            let polled = self.pair.poll(&mut self.completions);
            let count = polled.map_err(|cause| self.call_failed(cause))?;
            for i in 0..count {
                let sys::ibv_wc { status, wr_id, .. } = self.completions[i];
                if status != sys::IBV_WC_SUCCESS {
                    return Err(self.work_failed(status, self.completions[i].vendor_err));
                }
                match wr_id {
                    RECEIVE_ID => self
                        .received(self.completions[i])
                        .map_err(|cause| self.call_failed(cause))?,
                    _ => self.queue.complete(),
                }
            }
            if count < POLL_BATCH {
                return Ok(());
            }
        }
    }

    fn received(&mut self, completion: sys::ibv_wc) -> io::Result<()> {
        // SAFETY: both members of the union are 32-bit integers.
        let immediate = u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data });
        if immediate & LABELLED == 0 {
            self.gates += 1;
        } else if self.arrivals.len() < ring::MAX_LABELS {
            (self.arrivals).push_back((immediate & !LABELLED, completion.byte_len as usize));
        } else {
            return Err(io::Error::other("the peer wrote past its credit"));
        }
        self.receives += 1;
        if self.receives.is_multiple_of(RECEIVE_BATCH) {
            self.pair.post_receives()?;
        }
        Ok(())
    }

    /// Starts what waits, takes in completions, and starts what those made room for.
    fn advance(&mut self) -> Result<()> {
        self.usable()?;
        self.ring_doorbell()?;
        self.reap()?;
        self.ring_doorbell()
    }

    #[cold]
    fn call_failed(&mut self, cause: io::Error) -> Error {
        let error = Error::os(format_args!("RDMA from {} failed", self.route), cause);
        self.broken.insert(error).clone()
    }

    #[cold]
    fn work_failed(&mut self, status: sys::ibv_wc_status, vendor_code: u32) -> Error {
        let advice = match status {
            sys::IBV_WC_RETRY_EXC_ERR => self.when_silent(),
            sys::IBV_WC_WR_FLUSH_ERR => "the port went down, or the queue pair was broken",
            sys::IBV_WC_REM_ACCESS_ERR => "the peer has deregistered the memory, or has closed",
            sys::IBV_WC_LOC_PROT_ERR | sys::IBV_WC_REM_OP_ERR => {
                "a NIC cannot reach a buffer; for GPU memory, check PCIe ACS and the IOMMU"
            }
            _ => "see `dmesg` on both hosts",
        };
        let error = Error::remote(format_args!(
            "RDMA from {} failed: {} (status {status}, vendor code {vendor_code:#x}); {advice}",
            self.route,
            self.pair.status_text(status)
        ));
        self.broken.insert(error).clone()
    }

    fn when_silent(&self) -> &'static str {
        if self.ours.is_infiniband() {
            "the peer is gone or the path is blocked: check that both ports share a subnet \
             manager and a partition (NCCL_IB_PKEY)"
        } else {
            "the peer is gone or the path is blocked: check routes and MTU between these GIDs, \
             and that UDP port 4791 is let through"
        }
    }
}

impl Link for VerbsLink {
    fn address(&self) -> Vec<u8> {
        self.ours.as_bytes().to_vec()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        self.theirs = Endpoint::parse(peer)?;
        let path = Path::new(&self.ours, &self.theirs, self.source, &self.config)
            .map_err(|error| error.context(&self.device))?;
        self.route = format!("{} {}", self.device, path.route);
        self.ring.join(self.theirs.ring_seed.get());
        for _ in 0..RECEIVE_DEPTH / RECEIVE_BATCH {
            let posted = self.pair.post_receives();
            posted.map_err(|cause| self.call_failed(cause))?;
        }
        let connected = (self.pair).connect(&self.ours, &self.theirs, &path, &self.config);
        connected.map_err(|cause| {
            Error::remote(format_args!(
                "RDMA from {} cannot be set up: {cause}; {}",
                self.route,
                self.when_silent()
            ))
        })?;
        self.broken = None;
        Ok(())
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        self.usable()?;
        let total = parts.iter().map(|part| part.len()).sum();
        let mut taken = self.push_records(parts, 0, total);
        if taken < total {
            self.advance()?;
            taken = self.push_records(parts, taken, total);
        }
        self.ring_doorbell()?;
        if !self.queue.is_flushed() {
            self.advance()?;
        }
        Ok(taken)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let mut count = self.ring.read(parts, self.gates);
        if count == 0 {
            let (receives, outcome) = (self.receives, self.advance());
            if self.receives != receives {
                count = self.ring.read(parts, self.gates);
            }
            // A failure waits until all that came before it has been handed out.
            if count == 0 && self.arrivals.is_empty() {
                outcome?;
            }
        }
        if self.ring.owes_credit() && self.broken.is_none() {
            self.push_credit();
            // A failure is kept for the next call: these bytes have arrived.
            let _ = self.ring_doorbell();
        }
        Ok(count)
    }

    fn flush(&mut self) -> Result<bool> {
        if !self.queue.is_flushed() {
            self.advance()?;
        }
        Ok(self.queue.is_flushed())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    /// Silence is timed from call to call, so that the data path reads no clock.
    fn status(&mut self) -> LinkStatus {
        // A failure is kept for the next call that can report it.
        if self.broken.is_none() && self.reap().is_ok() {
            let _ = self.ring_doorbell();
        }
        let completed = self.queue.completed;
        self.stuck = self.queue.is_busy().then(|| match self.stuck {
            Some(stuck) if stuck.0 == completed.requests => stuck,
            _ => (completed.requests, Instant::now()),
        });
        LinkStatus {
            route: self.route.clone(),
            backlog: (self.ring.written() - completed.position) as usize,
            silent_for: self.stuck.map_or(Duration::ZERO, |stuck| stuck.1.elapsed()),
            ..LinkStatus::default()
        }
    }
}

impl OneSided for VerbsLink {
    unsafe fn post(&mut self, operation: &Operation<'_>) -> Result<bool> {
        self.usable()?;
        if !self.queue.has_room() {
            self.advance()?;
            if !self.queue.has_room() {
                return Ok(false);
            }
        }
        let (opcode, addend) = match operation.action {
            Action::Write => (sys::IBV_WR_RDMA_WRITE, 0),
            Action::Read => (sys::IBV_WR_RDMA_READ, 0),
            Action::Add(addend) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, addend),
        };
        let is_write = operation.action == Action::Write;
        let work = Work {
            purpose: Purpose::Operation,
            opcode,
            may_inline: is_write && !operation.local.on_gpu(),
            local_address: operation.local_address as u64,
            local_key: operation.local.local_key() as u32,
            remote_address: operation.remote_address,
            remote_key: operation.remote_key as u32,
            len: operation.len,
            operand: addend,
        };
        // SAFETY: promised by the caller.
        unsafe { self.queue.push(work) };
        self.operations += 1;
        if is_write {
            self.gate_until = self.operations;
        }
        Ok(true)
    }

    /// A NIC acknowledges a write on receipt, but answers a read only after the writes before it.
    fn settle(&mut self) {
        if self.reads() {
            let (from, to, len) = (ring::SCRATCH, ring::SCRATCH, 8);
            let read = self.work(
                Purpose::Operation,
                sys::IBV_WR_RDMA_READ,
                Transfer { from, to, len },
            );
            // SAFETY: the ring is registered, and outlives the queue pair.
            unsafe { self.queue.extend_last(read) };
        }
    }

    fn label(&mut self, label: u32) -> bool {
        let labelled = self.ring.has_room_for_label()
            && self
                .queue
                .label_last(label | LABELLED, self.longest_labelled);
        if labelled {
            // Later records wait for its receive completion, which covers earlier writes too.
            self.ring.write_label();
            self.gate_until = 0;
        }
        labelled
    }

    fn arrival(&mut self) -> Option<(u32, usize)> {
        let is_next = !self.arrivals.is_empty() && self.ring.read_label(self.gates);
        is_next.then(|| self.arrivals.pop_front())?
    }

    fn completed(&mut self) -> Result<u64> {
        let mut outcome = Ok(());
        if self.queue.completed.operations < self.operations {
            outcome = self.advance();
        }
        // A failure waits until what completed before it has been told: an add must not be in doubt.
        let completed = self.queue.completed.operations;
        if std::mem::replace(&mut self.told, completed) == completed {
            outcome?;
        }
        Ok(completed)
    }

    fn reads(&self) -> bool {
        self.ours.read_depth.min(self.theirs.read_depth) > 0
    }

    fn reads_and_adds(&self) -> bool {
        self.reads() && self.ours.has_atomics != 0 && self.theirs.has_atomics != 0
    }
}
