//! Reports transfers to NCCL's profiler, in the form that profilers know from NCCL's sockets.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::sys::{self, ncclProfilerCallback_t};

/// One for each send in flight, or for each buffer of each receive.
const EVENTS: usize = 256;

/// The open events of one comm, whose data calls come from one thread at a time.
pub(super) struct Profiler {
    callback: ncclProfilerCallback_t,
    /// Made when a profiler first takes an event: NCCL passes its callback even without one.
    events: OnceLock<Box<[AtomicPtr<c_void>; EVENTS]>>,
}

impl Profiler {
    pub(super) fn new(callback: ncclProfilerCallback_t) -> Self {
        let events = OnceLock::new();
        Self { callback, events }
    }

    /// Starts event number `index`, under the step of NCCL's that `parent` stands for.
    #[inline]
    pub(super) unsafe fn start(&self, index: usize, parent: *mut c_void, recv: bool, len: usize) {
        // NCCL reads through `parent` without looking.
        let Some(callback) = self.callback.filter(|_| !parent.is_null()) else {
            return;
        };
        let mut description = sys::ncclProfilerSocket_v1_t {
            kind: 1,
            transfer: sys::ncclProfilerSocket_v1_t__bindgen_ty_1 {
                // A message is not tied to one descriptor.
                fd: -1,
                receiving: recv.into(),
                bytes: len,
            },
        };
        let (mut event, id) = (ptr::null_mut(), sys::NCCL_PROFILER_SOCKET_V1.into());
        let (start, description) = (sys::NCCL_PROFILER_START as c_int, &raw mut description);
        // SAFETY: `parent` came with this request, and `id` says what `description` is.
        unsafe { callback(&mut event, start, parent, id, description.cast()) };
        if !event.is_null() {
            let none = || Box::new([const { AtomicPtr::new(ptr::null_mut()) }; EVENTS]);
            self.events.get_or_init(none)[index].store(event, Relaxed);
        }
    }

    /// Stops those of the events `indices` that were started.
    #[inline]
    pub(super) fn stop(&self, indices: std::ops::Range<usize>) {
        let (Some(events), Some(callback)) = (self.events.get(), self.callback) else {
            return;
        };
        for event in events.get(indices).unwrap_or_default() {
            let (mut event, null) = (event.swap(ptr::null_mut(), Relaxed), ptr::null_mut());
            if !event.is_null() {
                // SAFETY: the callback made this event, and a stop reads nothing else.
                unsafe { callback(&mut event, sys::NCCL_PROFILER_STOP as c_int, null, 0, null) };
            }
        }
    }
}
