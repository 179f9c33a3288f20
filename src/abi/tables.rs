//! The net tables, and the adapters that give older ones the newest one's arguments.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::comm::{self, Size};
use super::connect::{self, legacy};
use super::properties;
use super::sys::{self, ncclDebugLogger_t, ncclProfilerCallback_t, ncclResult_t};
use crate::Plugin;

type Ptr = *mut c_void;

/// Never touched: NCCL may pass null, and RCCL a pointer to something smaller.
type Offload = *mut *mut sys::ncclNetDeviceHandle_t;

/// Defines a table: the slots that all versions fill alike, and those listed. The rest are null.
macro_rules! table {
    ($name:ident: $type:ident { $($slot:ident: $function:expr,)* } null { $($null:ident),* }) => {
        /// This version's table for `P`.
        pub const fn $name<P: Plugin>() -> sys::$type {
            sys::$type {
                name: P::NAME.as_ptr(),
                devices: Some(properties::devices),
                getProperties: Some(properties::get),
                regMr: Some(comm::register),
                regMrDmaBuf: Some(comm::register_dmabuf),
                deregMr: Some(comm::deregister),
                iflush: Some(comm::iflush),
                test: Some(comm::test),
                closeSend: Some(comm::close),
                closeRecv: Some(comm::close),
                closeListen: Some(connect::close_listen),
                $($slot: Some($function),)*
                $($null: None,)*
            }
        }
    };
}

table! { v6: ncclNet_v6_t {
    init: connect::init_legacy::<P>, listen: listen_v6, connect: connect_v6,
    accept: connect::accept, isend: isend_v6, irecv: irecv_v6,
} null {} }

table! { v7: ncclNet_v7_t {
    init: connect::init_legacy::<P>, listen: listen_v6, connect: connect_v7,
    accept: accept_v7, isend: isend_v6, irecv: irecv_v6,
} null { getDeviceMr, irecvConsumed } }

table! { v8: ncclNet_v8_t {
    init: connect::init_legacy::<P>, listen: listen_v6, connect: connect_v7,
    accept: accept_v7, isend: isend_v6, irecv: irecv_v6,
} null { getDeviceMr, irecvConsumed } }

// No fusion here: NCCL 2.24 fails if it is offered and a proposal is then declined.
table! { v9: ncclNet_v9_t {
    init: connect::init_legacy::<P>, listen: listen_v6, connect: connect_v7,
    accept: accept_v7, isend: isend_v6, irecv: irecv_v6,
} null { getDeviceMr, irecvConsumed, makeVDevice } }

table! { v10: ncclNet_v10_t {
    init: init_v10::<P>, listen: listen_v6, connect: connect_v10::<P>,
    accept: accept_v7, isend: comm::isend, irecv: comm::irecv, makeVDevice: properties::fuse,
} null { getDeviceMr, irecvConsumed } }

table! { v11: ncclNet_v11_t {
    init: connect::init::<P>, listen: connect::listen, connect: connect_v11,
    accept: accept_v7, isend: comm::isend, irecv: comm::irecv, makeVDevice: properties::fuse,
    finalize: connect::finalize,
} null { getDeviceMr, irecvConsumed, setNetAttr } }

table! { v12: ncclNet_v12_t {
    init: connect::init::<P>, listen: connect::listen, connect: connect_v11,
    accept: accept_v7, isend: comm::isend, irecv: comm::irecv, makeVDevice: properties::fuse,
    finalize: connect::finalize,
} null { getDeviceMr, irecvConsumed, setNetAttr } }

/// The callback is dropped: NCCL 2.27's crashes under a profiler that did not ask for net events.
unsafe extern "C" fn init_v10<P: Plugin>(
    logger: ncclDebugLogger_t,
    _: ncclProfilerCallback_t,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { connect::init_legacy::<P>(logger) }
}

unsafe extern "C" fn listen_v6(dev: c_int, handle: Ptr, listener: *mut Ptr) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { connect::listen(legacy(), dev, handle, listener) }
}

unsafe extern "C" fn connect_v6(dev: c_int, handle: Ptr, comm: *mut Ptr) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { connect::connect(legacy(), dev, || Ok(None), handle, comm) }
}

unsafe extern "C" fn connect_v7(
    dev: c_int,
    handle: Ptr,
    comm: *mut Ptr,
    _: Offload,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { connect_v6(dev, handle, comm) }
}

unsafe extern "C" fn connect_v10<P: Plugin>(
    dev: c_int,
    config: *mut sys::ncclNetCommConfig_t,
    handle: Ptr,
    comm: *mut Ptr,
    _: Offload,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe {
        let class = || connect::traffic_class::<P>(config);
        connect::connect(legacy(), dev, class, handle, comm)
    }
}

unsafe extern "C" fn connect_v11(
    ctx: Ptr,
    dev: c_int,
    handle: Ptr,
    comm: *mut Ptr,
    _: Offload,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { connect::connect(ctx, dev, || Ok(None), handle, comm) }
}

unsafe extern "C" fn accept_v7(listener: Ptr, comm: *mut Ptr, _: Offload) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { connect::accept(listener, comm) }
}

unsafe extern "C" fn isend_v6<S: Size>(
    comm: Ptr,
    data: Ptr,
    size: S,
    tag: c_int,
    region: Ptr,
    request: *mut Ptr,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { comm::isend(comm, data, size, tag, region, null_mut(), request) }
}

unsafe extern "C" fn irecv_v6<S: Size>(
    comm: Ptr,
    n: c_int,
    data: *mut Ptr,
    sizes: *mut S,
    tags: *mut c_int,
    regions: *mut Ptr,
    request: *mut Ptr,
) -> ncclResult_t {
    // SAFETY: NCCL's contract.
    unsafe { comm::irecv(comm, n, data, sizes, tags, regions, null_mut(), request) }
}
