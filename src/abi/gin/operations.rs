//! The data path. Windows and requests are small numbers in the guise of pointers.

use std::ffi::c_int;
use std::num::NonZeroU32;
use std::ptr;
use std::sync::LazyLock;

use super::Ptr;
use super::setup::group;
use crate::Result;
use crate::abi::boundary::{call, call_with, invalid, store};
use crate::abi::sys::{self, ncclResult_t};
use crate::events::Log;
use crate::gin::{Group, Place, Put, Request, Signal};

/// NCCL ignores some errors and calls again at once, for ever. The group has logged its failure.
static QUIET: LazyLock<Log> = LazyLock::new(Log::silent);

/// What is not one of our numbers becomes 0, which no window has.
pub(super) fn number(handle: Ptr) -> u32 {
    handle.addr().try_into().unwrap_or(0)
}

fn place(window: Ptr, offset: u64) -> Place {
    Place {
        window: number(window),
        offset,
    }
}

/// Runs the entry point `name`, which starts an operation.
unsafe fn start(
    name: &str,
    handle: Ptr,
    request: *mut Ptr,
    body: impl FnOnce(&Group) -> Result<Option<Request>>,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    call(name, || unsafe {
        store(request, "request", ptr::null_mut())?;
        let started = body(group(handle)?)?.map_or(0, |request| request.0.get());
        store(
            request,
            "request",
            ptr::without_provenance_mut(started as usize),
        )
    })
}

pub(super) unsafe extern "C" fn put(
    group: Ptr,
    _context: c_int,
    from_offset: u64,
    from: Ptr,
    len: usize,
    to_offset: u64,
    to: Ptr,
    peer: u32,
    request: *mut Ptr,
) -> ncclResult_t {
    let put = Put {
        from: place(from, from_offset),
        to: place(to, to_offset),
        len,
    };
    let body = |group: &Group| group.put(peer as usize, put, None).map(Some);
    // SAFETY: NCCL's contract.
    unsafe { start("iput", group, request, body) }
}

pub(super) unsafe extern "C" fn put_signal(
    group: Ptr,
    context: c_int,
    from_offset: u64,
    from: Ptr,
    len: usize,
    to_offset: u64,
    to: Ptr,
    peer: u32,
    signal_offset: u64,
    signal: Ptr,
    value: u64,
    op: u32,
    request: *mut Ptr,
) -> ncclResult_t {
    let body = |group: &Group| {
        let value = match op {
            sys::NCCL_NET_SIGNAL_OP_INC => 1,
            sys::NCCL_NET_SIGNAL_OP_ADD => value,
            _ => return Err(invalid(format_args!("{op} is no operation on a signal"))),
        };
        let put = Put {
            from: place(from, from_offset),
            to: place(to, to_offset),
            len,
        };
        let signal = Signal {
            at: place(signal, signal_offset),
            value,
            context: context as u32,
        };
        group.put(peer as usize, put, Some(signal)).map(Some)
    };
    // SAFETY: NCCL's contract.
    unsafe { start("iputSignal", group, request, body) }
}

pub(super) unsafe extern "C" fn get(
    group: Ptr,
    _context: c_int,
    from_offset: u64,
    from: Ptr,
    len: usize,
    to_offset: u64,
    to: Ptr,
    peer: u32,
    request: *mut Ptr,
) -> ncclResult_t {
    let (from, to) = (place(from, from_offset), place(to, to_offset));
    let body = |group: &Group| group.get(peer as usize, from, to, len).map(Some);
    // SAFETY: NCCL's contract.
    unsafe { start("iget", group, request, body) }
}

pub(super) unsafe extern "C" fn flush(
    group: Ptr,
    _context: c_int,
    _window: Ptr,
    _peer: u32,
    request: *mut Ptr,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { start("iflush", group, request, Group::flush) }
}

pub(super) unsafe extern "C" fn test(handle: Ptr, request: Ptr, done: *mut c_int) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    call_with(Some(&QUIET), "test", || unsafe {
        store(done, "done", 0)?;
        let request = NonZeroU32::new(number(request)).ok_or_else(|| invalid("no such request"))?;
        store(done, "done", group(handle)?.test(Request(request))?.into())
    })
}

pub(super) unsafe extern "C" fn progress(handle: Ptr) -> ncclResult_t {
    call_with(Some(&QUIET), "ginProgress", || {
        // SAFETY: NCCL's contract.
        unsafe { group(handle) }?.progress()
    })
}
