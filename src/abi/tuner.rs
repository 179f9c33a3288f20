//! The tuner's table, which applies `Policy` to NCCL's cost table.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{ptr, slice};

use super::boundary::{self, call, invalid, lock, null, store, unsigned};
use super::state;
use super::sys::{self, ncclDebugLogger_t, ncclResult_t};
use crate::Plugin;
use crate::events::Event;
use crate::tuner::{self, Policy};

const TREE: usize = sys::NCCL_ALGO_TREE as usize;
const RING: usize = sys::NCCL_ALGO_RING as usize;
const COLLNET: [u32; 2] = [sys::NCCL_ALGO_COLLNET_DIRECT, sys::NCCL_ALGO_COLLNET_CHAIN];
const LL: usize = sys::NCCL_PROTO_LL as usize;
const LL128: usize = sys::NCCL_PROTO_LL128 as usize;
const SIMPLE: usize = sys::NCCL_PROTO_SIMPLE as usize;

/// The communicators whose network we are, once for each of their ranks in this process.
static CARRIED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Says, while it lives, that a communicator uses our net table. NCCL takes the tuner from this
/// library even for communicators on another network.
pub(super) struct Carried(u64);

impl Carried {
    pub(super) fn new(communicator: u64) -> Self {
        lock(&CARRIED).push(communicator);
        Self(communicator)
    }
}

impl Drop for Carried {
    fn drop(&mut self) {
        let mut carried = lock(&CARRIED);
        if let Some(at) = carried.iter().position(|&id| id == self.0) {
            carried.swap_remove(at);
        }
    }
}

/// What `ctx` points to. It is null for a communicator that is left alone.
struct Tuner {
    policy: Policy,
    ranks: usize,
}

impl Tuner {
    /// Reorders the protocols in `costs`, which has rows of `width`, and gives the channels.
    fn tune(
        &self,
        collective: u32,
        bytes: usize,
        costs: &mut [f32],
        width: usize,
    ) -> Option<usize> {
        let usable = |cost: &f32| *cost >= 0.0;
        // NCCL offers LL128 only if every rank has GPUDirect, or the user asks for it. No rank knows
        // its peers' transports yet, so this is the one sign of TCP that all of them share.
        let mut rows = costs.chunks(width);
        let mut in_network = (COLLNET.iter()).filter_map(|&row| costs.chunks(width).nth(row as _));
        if rows.any(|row| usable(&row[LL128])) || in_network.any(|row| row.iter().any(usable)) {
            return None;
        }
        // A ring passes on one rank's share at a time, unless the data has one root.
        let rooted = matches!(collective, sys::NCCL_FUNC_BROADCAST | sys::NCCL_FUNC_REDUCE);
        let share = if rooted { bytes } else { bytes / self.ranks };
        for (algorithm, hop) in [(TREE, bytes), (RING, share)] {
            let row = &mut costs[algorithm * width..];
            if usable(&row[LL]) && usable(&row[SIMPLE]) {
                let (kept, dropped) = match self.policy.wants_ll(hop) {
                    true => (LL, SIMPLE),
                    false => (SIMPLE, LL),
                };
                // The algorithm keeps its best cost, so that choice stays NCCL's.
                row[kept] = row[LL].min(row[SIMPLE]);
                // Not -1, which rules a choice out up to 2.30 and makes it the cheapest in 2.32.
                row[dropped] = 2.0 * row[kept] + 1.0;
            }
        }
        let (tree, ring) = (TREE * width + LL, RING * width + LL);
        if self.policy.wants_tree(bytes)
            && self.policy.wants_ll(bytes)
            && usable(&costs[tree])
            && usable(&costs[ring])
        {
            costs[tree] = costs[tree].min(costs[ring] / 2.0);
        }
        self.policy.channels(bytes)
    }
}

/// The table `ncclTunerPlugin_v5`.
pub const fn v5<P: Plugin>() -> sys::ncclTuner_v5_t {
    sys::ncclTuner_v5_t {
        name: P::NAME.as_ptr(),
        init: Some(init::<P>),
        getCollInfo: Some(get_coll_info),
        finalize: Some(finalize),
    }
}

unsafe extern "C" fn init<P: Plugin>(
    ctx: *mut *mut c_void,
    communicator: u64,
    ranks: usize,
    hosts: usize,
    logger: ncclDebugLogger_t,
    _nvlink_domains: *mut c_void,
    _model_constants: *mut c_void,
) -> ncclResult_t {
    call("the tuner's init", || {
        // SAFETY: NCCL's contract.
        unsafe { store(ctx, "ctx", ptr::null_mut()) }?;
        if hosts.min(ranks) < 2 || !lock(&CARRIED).contains(&communicator) {
            return Ok(());
        }
        let host = state::host()?;
        let Some(policy) = Policy::in_force(host.settings()) else {
            return Ok(());
        };
        boundary::new_log(P::NAME, logger).emit(Event::Tuning {
            policy: &tuner::describe(host.settings()),
        });
        let tuner = Box::new(Tuner { policy, ranks });
        // SAFETY: NCCL's contract.
        unsafe { store(ctx, "ctx", Box::into_raw(tuner).cast()) }
    })
}

unsafe extern "C" fn get_coll_info(
    ctx: *mut c_void,
    collective: c_int,
    bytes: usize,
    _operations: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    // This one differs between ranks.
    _registered: c_int,
    channels: *mut c_int,
) -> ncclResult_t {
    call("getCollInfo", || {
        // SAFETY: NCCL's contract.
        let Some(tuner) = (unsafe { ctx.cast::<Tuner>().as_ref() }) else {
            return Ok(());
        };
        let rows = unsigned(algorithms, "numAlgo")?;
        let width = unsigned(protocols, "numProto")?;
        if rows <= RING || width <= SIMPLE {
            return Err(invalid("the cost table is too small"));
        }
        if costs.is_null() {
            return Err(null("collCostTable"));
        }
        // SAFETY: NCCL's contract.
        let costs = unsafe { slice::from_raw_parts_mut(costs, rows * width) };
        match tuner.tune(collective as u32, bytes, costs, width) {
            // SAFETY: NCCL's contract. It lowers the count to the channels that it has.
            Some(count) => unsafe { store(channels, "nChannels", count as c_int) },
            None => Ok(()),
        }
    })
}

unsafe extern "C" fn finalize(ctx: *mut c_void) -> ncclResult_t {
    if !ctx.is_null() {
        // SAFETY: `init` made it, and NCCL finalizes it once.
        drop(unsafe { Box::from_raw(ctx.cast::<Tuner>()) });
    }
    sys::ncclSuccess
}
