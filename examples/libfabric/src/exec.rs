//! Has libfabric's descriptors closed on `exec`, which it never asks for itself. Otherwise a
//! program that a rank starts would keep the rank's ports and connections open.
//!
//! Providers over sockets make them at any time and show them to nobody, so this redirects
//! libfabric's own calls to the C library. The rest of the process is not touched.

use std::ffi::{c_int, c_void};

use libc::{EPOLL_CLOEXEC, SOCK_CLOEXEC, sockaddr, socklen_t};

extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: it takes only numbers.
    unsafe { libc::socket(family, kind | SOCK_CLOEXEC, protocol) }
}

unsafe extern "C" fn socketpair(
    family: c_int,
    kind: c_int,
    protocol: c_int,
    out: *mut c_int,
) -> c_int {
    // SAFETY: the caller has made the same promises.
    unsafe { libc::socketpair(family, kind | SOCK_CLOEXEC, protocol, out) }
}

unsafe extern "C" fn accept(listener: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: as above.
    unsafe { libc::accept4(listener, peer, len, SOCK_CLOEXEC) }
}

extern "C" fn epoll_create(_size: c_int) -> c_int {
    // SAFETY: it takes only a number.
    unsafe { libc::epoll_create1(EPOLL_CLOEXEC) }
}

pub fn close_descriptors() -> plthook::Result<()> {
    let libfabric = plthook::ObjectFile::open_file("libfabric.so.1")?;
    for (name, ours) in [
        ("socket", socket as *const c_void),
        ("socketpair", socketpair as _),
        ("accept", accept as _),
        ("epoll_create", epoll_create as _),
    ] {
        // SAFETY: each has the type of what it replaces, and this library is never unloaded.
        unsafe { libfabric.replace(name, ours) }?.discard();
    }
    Ok(())
}
