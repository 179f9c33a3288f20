//! A reliable-connected queue pair with a completion queue of its own.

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
/// Enough that no gated record or labelled write finds none, however late its reader is.
pub const RECEIVE_DEPTH: usize = ring::MAX_GATED + ring::MAX_LABELS + RECEIVE_BATCH;
/// The `wr_id` of every receive request.
pub const RECEIVE_ID: u64 = u64::MAX;

/// Verbs has no query for the inline limit. The first fills a 256-byte work request on mlx5.
const INLINE_SIZES: [u32; 4] = [220, 96, 48, 0];

pub struct QueuePair {
    nic: Arc<Nic>,
    completions: *mut sys::ibv_cq,
    raw: *mut sys::ibv_qp,
    /// The most bytes that a work request can carry within itself.
    pub max_inline: usize,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(port: &Port, config: &Config) -> Result<Self> {
        let nic = &port.nic;
        let entries = (SEND_DEPTH + RECEIVE_DEPTH) as i32;
        let none = ptr::null_mut();
        // SAFETY: the context is open.
        let completions =
            unsafe { (nic.library.ibv_create_cq)(nic.context, entries, none, none, 0) };
        let mut pair = Self {
            completions: sys::made(completions)
                .map_err(|cause| pinning_failed("cannot create a completion queue", cause))?,
            nic: Arc::clone(nic),
            raw: ptr::null_mut(),
            max_inline: 0,
        };
        let created = (INLINE_SIZES[1..].iter())
            .fold(pair.create(INLINE_SIZES[0]), |last, &size| {
                last.or_else(|_| pair.create(size))
            });
        created.map_err(|cause| {
            pinning_failed("cannot create a reliable-connected queue pair", cause)
        })?;
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            pkey_index: config.pkey_index,
            port_num: port.number,
            qp_access_flags: access(nic),
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        pair.modify(attributes, mask).map_err(|cause| {
            let index = config.pkey_index;
            Error::os(
                format_args!("cannot set up a queue pair with NCCL_IB_PKEY={index}"),
                cause,
            )
        })?;
        Ok(pair)
    }

    fn create(&mut self, inline: u32) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: self.completions,
            recv_cq: self.completions,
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

    /// On RoCE the kernel resolves the next hop here, which takes a second if that is unreachable.
    pub fn connect(
        &mut self,
        ours: &Endpoint,
        theirs: &Endpoint,
        path: &Path,
        config: &Config,
    ) -> io::Result<()> {
        let receiving = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: path.vector,
            path_mtu: path.mtu,
            dest_qp_num: theirs.queue_pair.get(),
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

    fn modify(&mut self, mut attributes: sys::ibv_qp_attr, mask: u32) -> io::Result<()> {
        let mask = (mask | sys::IBV_QP_STATE) as i32;
        // SAFETY: the queue pair is valid.
        sys::done(unsafe { (self.nic.library.ibv_modify_qp)(self.raw, &mut attributes, mask) })
    }

    fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table does not change.
        unsafe { &(*self.nic.context).ops }
    }

    /// Posts a chain of requests with one doorbell.
    ///
    /// # Safety
    /// The chain must be well formed, and the memory it names must stay valid until it completes.
    pub unsafe fn post_send(&mut self, first: *mut sys::ibv_send_wr) -> io::Result<()> {
        let post = self.operations().post_send;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: promised by the caller.
        sys::done(unsafe { post(self.raw, first, &mut ptr::null_mut()) })
    }

    /// Posts [`RECEIVE_BATCH`] requests without buffers, for writes with an immediate to use up.
    pub fn post_receives(&mut self) -> io::Result<()> {
        let post = self.operations().post_recv;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        let mut requests = [sys::ibv_recv_wr {
            wr_id: RECEIVE_ID,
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

    /// Fills the front of `room` with completions and returns how many.
    pub fn poll(&mut self, room: &mut [sys::ibv_wc]) -> io::Result<usize> {
        let poll = self.operations().poll_cq;
        let poll = poll.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is valid, and `room` holds that many entries.
        let count = unsafe { poll(self.completions, room.len() as i32, room.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| io::Error::other("the completion queue is broken"))
    }

    pub fn status_text(&self, status: sys::ibv_wc_status) -> String {
        // SAFETY: this gives a static string for any value.
        unsafe { sys::text((self.nic.library.ibv_wc_status_str)(status)) }
    }
}

impl Drop for QueuePair {
    /// Once the queue pair is destroyed, the NIC neither reads nor writes on its behalf.
    fn drop(&mut self) {
        // SAFETY: both are ours and are not used again.
        unsafe {
            if !self.raw.is_null() {
                (self.nic.library.ibv_destroy_qp)(self.raw);
            }
            (self.nic.library.ibv_destroy_cq)(self.completions);
        }
    }
}
