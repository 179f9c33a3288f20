//! Shows that steady traffic allocates nothing, in the caller or in a worker.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::comm::{self, Caller, Comm, End};
use super::sys::{NCCL_PTR_HOST, ncclSuccess};
use crate::events::Log;
use crate::net::tests::{connected, wait_for};
use crate::settings::Settings;

const SIZES: [usize; 6] = [0, 8, 4096, 32 << 10, 40 << 10, 300 << 10];

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_CALLER: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Spares other tests a system call for each allocation.
static MEASURING: AtomicBool = AtomicBool::new(false);

fn is_worker() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: a thread's name takes 16 bytes at most.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(b"rustnet-worker")
}

// SAFETY: all is passed on to the system's allocator. By default, growing calls `alloc` too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_CALLER.get() || (MEASURING.load(Relaxed) && is_worker()) {
            ALLOCATIONS.fetch_add(1, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Relaxed);
    MEASURING.store(true, Relaxed);
    IS_CALLER.set(true);
    work();
    IS_CALLER.set(false);
    MEASURING.store(false, Relaxed);
    ALLOCATIONS.load(Relaxed) - before
}

/// One end of a comm as NCCL holds it, with a registered buffer for each size.
struct Side {
    comm: *mut c_void,
    region: *mut c_void,
    bytes: Vec<u8>,
}

impl Side {
    fn new(end: End) -> Self {
        let comm = Comm::export(
            end,
            &Caller {
                log: Log::silent(),
                profiler: None,
            },
        );
        let (mut bytes, mut region) = (vec![1; SIZES.iter().sum()], null_mut());
        // SAFETY: the comm is open, and the bytes outlive the region.
        let code = unsafe {
            comm::register(
                comm,
                bytes.as_mut_ptr().cast(),
                bytes.len(),
                NCCL_PTR_HOST as _,
                &mut region,
            )
        };
        assert_eq!(code, ncclSuccess);
        Self {
            comm,
            region,
            bytes,
        }
    }

    fn post(&mut self, sending: bool, polled: bool) -> [*mut c_void; SIZES.len()] {
        let mut offset = 0;
        SIZES.map(|mut size| {
            let mut data = self.bytes.as_mut_ptr().wrapping_add(offset).cast();
            offset += size;
            wait_for(|| {
                let mut request = std::ptr::without_provenance_mut(polled.into());
                // SAFETY: the range lies in the region, and is left alone until it is done.
                let code = unsafe {
                    match sending {
                        true => comm::isend(
                            self.comm,
                            data,
                            size,
                            0,
                            self.region,
                            null_mut(),
                            &mut request,
                        ),
                        false => comm::irecv(
                            self.comm,
                            1,
                            &mut data,
                            &mut size,
                            &mut 0,
                            &mut self.region,
                            null_mut(),
                            &mut request,
                        ),
                    }
                };
                assert_eq!(code, ncclSuccess);
                (!request.is_null()).then_some(request)
            })
        })
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        // SAFETY: neither is used again.
        unsafe {
            comm::deregister(self.comm, self.region);
            comm::close(self.comm);
        }
    }
}

/// Sends each size, with receivers that are early and late, and buffers that are polled and not.
fn exchange(sender: &mut Side, receiver: &mut Side) {
    for round in 0..8 {
        let (late, polled) = (round % 2 == 1, round % 4 == 3);
        let early = (!late).then(|| receiver.post(false, polled));
        let sends = sender.post(true, false);
        let mut open = [sends, early.unwrap_or_else(|| receiver.post(false, polled))];
        wait_for(|| {
            for request in open
                .as_flattened_mut()
                .iter_mut()
                .filter(|request| !request.is_null())
            {
                let mut done = 0;
                // SAFETY: the request is open.
                let code = unsafe { comm::test(*request, &mut done, null_mut()) };
                assert_eq!(code, ncclSuccess);
                if done == 1 {
                    *request = null_mut();
                }
            }
            open.as_flattened()
                .iter()
                .all(|request| request.is_null())
                .then_some(())
        });
    }
}

#[test]
fn steady_traffic_allocates_nothing() {
    assert_eq!(
        allocations_in(|| drop(std::hint::black_box(Box::new(0)))),
        1
    );
    for (cores, key) in [(1, None), (6, None), (6, Some([1; 32]))] {
        let (_context, sender, receiver) = connected(Settings {
            cores: Some(cores),
            key,
            ..Settings::default()
        });
        let mut sender = Side::new(End::Send(sender));
        let mut receiver = Side::new(End::Recv(receiver));
        // Queues grow until they have seen their peak, and when that comes is up to the scheduler.
        let counts = (0..40).map(|_| allocations_in(|| exchange(&mut sender, &mut receiver)));
        let counts: Vec<_> = counts.collect();
        let late = counts[20..].iter().filter(|&&count| count > 0).count();
        assert!(late <= 4, "with {cores} cores it goes on: {counts:?}");
    }
}
