//! A reliable-connected queue pair and the completion queue that those of a link share.

use std::sync::Arc;
use std::{io, ptr};

use super::address::{Endpoint, Path};
use super::config::Config;
use super::memory::{access, pinning_failed};
use super::nic::{Nic, Port};
use super::{ring, sys};
use crate::{Error, Result};

/// Work requests that the send queue holds.
pub const SEND_DEPTH: usize = 128;
/// Receive requests are replaced this many at a time.
pub const RECEIVE_BATCH: usize = 16;
/// Enough that no gated record finds none, however late its reader is. A labelled write can, and
/// the NIC then tries it again.
pub const RECEIVE_DEPTH: usize = 2 * ring::MAX_GATED;
/// Set in the `wr_id` of a receive request, above its queue pair's place in the link.
pub const RECEIVE: u64 = 1 << 63;

// A length is overwritten only long after it has been read, or sent.
const _: () = assert!(SEND_DEPTH + RECEIVE_DEPTH <= ring::LENGTHS);

/// Verbs has no query for the inline limit. The first fills a 256-byte work request on mlx5.
pub const INLINE_RECORDS: &[u32] = &[220, 96, 48, 0];
/// These fit a 64-byte one.
pub const INLINE_LENGTHS: &[u32] = &[8, 0];

pub struct Completions {
    nic: Arc<Nic>,
    raw: *mut sys::ibv_cq,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Completions {}

impl Completions {
    /// With room for all that so many `pairs` can have outstanding.
    pub fn new(nic: &Arc<Nic>, pairs: usize) -> Result<Self> {
        let (entries, none) = (
            (pairs * (SEND_DEPTH + RECEIVE_DEPTH)) as i32,
            ptr::null_mut(),
        );
        // SAFETY: the context is open.
        let raw = unsafe { (nic.library.ibv_create_cq)(nic.context, entries, none, none, 0) };
        Ok(Self {
            raw: sys::made(raw)
                .map_err(|cause| pinning_failed("cannot create a completion queue", cause))?,
            nic: Arc::clone(nic),
        })
    }

    /// Fills the front of `room` with completions and returns how many.
    pub fn poll(&mut self, room: &mut [sys::ibv_wc]) -> io::Result<usize> {
        let poll = self.nic.operations().poll_cq;
        let poll = poll.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is valid, and `room` holds that many entries.
        let count = unsafe { poll(self.raw, room.len() as i32, room.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| io::Error::other("the completion queue is broken"))
    }

    pub fn status_text(&self, status: sys::ibv_wc_status) -> String {
        // SAFETY: this gives a static string for any value.
        unsafe { sys::text((self.nic.library.ibv_wc_status_str)(status)) }
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: it is ours and is not used again.
        unsafe { (self.nic.library.ibv_destroy_cq)(self.raw) };
    }
}

/// It must be dropped before its [`Completions`].
pub struct QueuePair {
    nic: Arc<Nic>,
    raw: *mut sys::ibv_qp,
    /// The most bytes that a work request can carry within itself.
    pub max_inline: usize,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// It takes the first of the `inline` sizes that the driver allows.
    pub fn new(
        port: &Port,
        completions: &Completions,
        inline: &[u32],
        pkey_index: u16,
    ) -> Result<Self> {
        let nic = &port.nic;
        let mut pair = Self {
            nic: Arc::clone(nic),
            raw: ptr::null_mut(),
            max_inline: 0,
        };
        let created = (inline[1..].iter())
            .fold(pair.create(completions, inline[0]), |last, &size| {
                last.or_else(|_| pair.create(completions, size))
            });
        created.map_err(|cause| {
            pinning_failed("cannot create a reliable-connected queue pair", cause)
        })?;
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            pkey_index,
            port_num: port.number,
            qp_access_flags: access(nic),
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        pair.modify(attributes, mask).map_err(|cause| {
            Error::os(
                format_args!("cannot set up a queue pair with NCCL_IB_PKEY={pkey_index}"),
                cause,
            )
        })?;
        Ok(pair)
    }

    fn create(&mut self, completions: &Completions, inline: u32) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: completions.raw,
            recv_cq: completions.raw,
            qp_type: sys::IBV_QPT_RC,
            cap: sys::ibv_qp_cap {
                max_send_wr: SEND_DEPTH as u32,
                max_recv_wr: RECEIVE_DEPTH as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline,
            },
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue are valid.
        self.raw = sys::made(unsafe {
            (self.nic.library.ibv_create_qp)(self.nic.domain, &mut attributes)
        })?;
        self.max_inline = inline as usize;
        Ok(())
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is valid.
        unsafe { (*self.raw).qp_num }
    }

    /// The vendor and the options that it offers for enhanced connection establishment, by which
    /// two NICs agree on adaptive routing and congestion control. Zeros if it has none.
    pub fn ece(&self) -> [u32; 2] {
        let mut ece = sys::Ece::default();
        // SAFETY: the queue pair is valid, and `ece` is writable.
        let known = (self.nic.library.ibv_query_ece)
            .is_some_and(|query| unsafe { query(self.raw, &mut ece) } == 0);
        if known { [ece[0], ece[1]] } else { [0; 2] }
    }

    /// On RoCE the kernel resolves the next hop here, which takes a second if that is unreachable.
    pub fn connect(
        &mut self,
        ours: &Endpoint,
        (theirs, number): (&Endpoint, u32),
        path: &Path,
        config: &Config,
    ) -> io::Result<()> {
        let [vendor, options] = theirs.ece.map(|word| word.get());
        if let Some(set) = self
            .nic
            .library
            .ibv_set_ece
            .filter(|_| vendor != 0 && ours.ece[0] == vendor)
        {
            // SAFETY: the queue pair is valid. The NIC keeps those options that it has too.
            sys::done(unsafe { set(self.raw, &mut [vendor, options, 0]) })?;
        }
        let receiving = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: path.vector,
            path_mtu: path.mtu,
            dest_qp_num: number,
            rq_psn: theirs.first_packet.get(),
            max_dest_rd_atomic: ours.read_depth,
            min_rnr_timer: 12, // 0.64 ms
            ..Default::default()
        };
        let mask = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.modify(receiving, mask)?;
        let sending = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTS,
            sq_psn: ours.first_packet.get(),
            timeout: config.timeout,
            retry_cnt: config.retry_count,
            rnr_retry: 7, // without limit
            max_rd_atomic: ours.read_depth.min(theirs.read_depth),
            ..Default::default()
        };
        let mask = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(sending, mask)
    }

    /// Fails all its requests, as a fault would.
    pub fn fail(&mut self) -> io::Result<()> {
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_ERR,
            ..Default::default()
        };
        self.modify(attributes, 0)
    }

    fn modify(&mut self, mut attributes: sys::ibv_qp_attr, mask: u32) -> io::Result<()> {
        let mask = (mask | sys::IBV_QP_STATE) as i32;
        // SAFETY: the queue pair is valid.
        sys::done(unsafe { (self.nic.library.ibv_modify_qp)(self.raw, &mut attributes, mask) })
    }

    /// Posts a chain of requests with one doorbell.
    ///
    /// # Safety
    /// The chain must be well formed, and the memory it names must stay valid until it completes.
    pub unsafe fn post_send(&mut self, first: *mut sys::ibv_send_wr) -> io::Result<()> {
        let post = self.nic.operations().post_send;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: promised by the caller.
        sys::done(unsafe { post(self.raw, first, &mut ptr::null_mut()) })
    }

    /// Posts [`RECEIVE_BATCH`] requests without buffers, for writes with an immediate to use up.
    pub fn post_receives(&mut self, id: u64) -> io::Result<()> {
        let post = self.nic.operations().post_recv;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        let mut requests = [sys::ibv_recv_wr {
            wr_id: RECEIVE | id,
            ..Default::default()
        }; RECEIVE_BATCH];
        let first = requests.as_mut_ptr();
        // SAFETY: the chain stays within the array, and names no memory.
        sys::done(unsafe {
            for i in 1..RECEIVE_BATCH {
                (*first.add(i - 1)).next = first.add(i);
            }
            post(self.raw, first, &mut ptr::null_mut())
        })
    }
}

impl Drop for QueuePair {
    /// Once the queue pair is destroyed, the NIC neither reads nor writes on its behalf.
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it is ours and is not used again.
            unsafe { (self.nic.library.ibv_destroy_qp)(self.raw) };
        }
    }
}
