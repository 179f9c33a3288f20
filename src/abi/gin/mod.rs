//! The GIN tables: thin adapters that give each version the arguments of the newest.
//!
//! NCCL passes a `ctx` that may be null or the net table's, and does not pair `init` with
//! `finalize`, so all state lives in listeners and groups. Every context of a group shares its
//! one order per peer, so the handle for a set of contexts is the group's own.

mod operations;
mod setup;

use std::ffi::{c_int, c_void};

use super::sys::{self, ncclResult_t};
use crate::Plugin;

type Ptr = *mut c_void;

/// Defines a table: the slots that all versions fill alike, and those listed.
macro_rules! table {
    ($name:ident: $type:ident { $($slot:ident: $function:expr,)* }) => {
        /// This version's table for `P`.
        pub const fn $name<P: Plugin>() -> sys::$type {
            sys::$type {
                name: P::NAME.as_ptr(),
                init: Some(setup::init::<P>),
                devices: Some(setup::devices),
                listen: Some(setup::listen::<P>),
                regMrSym: Some(setup::register),
                regMrSymDmaBuf: Some(setup::register_dmabuf),
                deregMrSym: Some(setup::deregister),
                closeColl: Some(setup::close),
                closeListen: Some(setup::close_listen),
                test: Some(operations::test),
                ginProgress: Some(operations::progress),
                queryLastError: Some(setup::has_failed),
                finalize: Some(setup::nothing),
                $($slot: $function,)*
            }
        }
    };
}

table! { v11: ncclGin_v11_t {
    getProperties: Some(setup::properties_v11), connect: Some(setup::connect),
    createContext: None, destroyContext: None, iput: Some(put_v11), iputSignal: Some(signal_v11),
} }

table! { v12: ncclGin_v12_t {
    getProperties: Some(setup::properties_v11), connect: Some(connect_v12),
    createContext: None, destroyContext: None, iput: Some(put_v12), iputSignal: Some(signal_v12),
} }

table! { v13: ncclGin_v13_t {
    getProperties: Some(setup::properties_v12), connect: Some(setup::connect),
    createContext: Some(setup::create_contexts::<P>), destroyContext: Some(setup::nothing),
    iput: Some(operations::put), iputSignal: Some(operations::put_signal),
    iget: Some(operations::get), iflush: Some(operations::flush),
} }

/// Defines an older slot as a call of the newest.
macro_rules! adapt {
    ($($name:ident($($parameter:ident: $type:ty),*) => $call:expr;)*) => {$(
        unsafe extern "C" fn $name($($parameter: $type),*) -> ncclResult_t {
            // SAFETY: NCCL's contract.
            unsafe { $call }
        }
    )*};
}

adapt! {
    connect_v12(ctx: Ptr, handles: *mut Ptr, ranks: c_int, rank: c_int, _contexts: c_int,
        _depth: c_int, listener: Ptr, group: *mut Ptr)
        => setup::connect(ctx, handles, ranks, rank, listener, group);
    put_v11(group: Ptr, from_at: u64, from: Ptr, size: usize, to_at: u64, to: Ptr, peer: u32,
        request: *mut Ptr)
        => operations::put(group, 0, from_at, from, size, to_at, to, peer, request);
    put_v12(group: Ptr, from_at: u64, from: Ptr, size: usize, to_at: u64, to: Ptr, peer: u32,
        context: c_int, request: *mut Ptr)
        => operations::put(group, context, from_at, from, size, to_at, to, peer, request);
    signal_v11(group: Ptr, from_at: u64, from: Ptr, size: usize, to_at: u64, to: Ptr, peer: u32,
        signal_at: u64, signal: Ptr, value: u64, op: u32, request: *mut Ptr)
        => operations::put_signal(group, 0, from_at, from, size, to_at, to, peer, signal_at,
            signal, value, op, request);
    signal_v12(group: Ptr, from_at: u64, from: Ptr, size: usize, to_at: u64, to: Ptr, peer: u32,
        signal_at: u64, signal: Ptr, value: u64, op: u32, context: c_int, request: *mut Ptr)
        => operations::put_signal(group, context, from_at, from, size, to_at, to, peer, signal_at,
            signal, value, op, request);
}
