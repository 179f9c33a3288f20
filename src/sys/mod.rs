//! The kernel's services, in the forms that living inside someone else's process calls for.

mod barrier;
pub mod copy;
pub mod cpu;
mod fd;
pub mod heap;
mod lock;
mod mailbox;
mod poller;
pub mod sync;

use std::io;
use std::sync::{Arc, Barrier};
use std::thread::JoinHandle;

pub use barrier::{load_fence, store_fence};
pub use fd::Fd;
pub use lock::{Lock, lock};
pub use mailbox::Mailbox;
pub use poller::{Interest, Poller};
use ring::rand::{SecureRandom, SystemRandom};

use crate::{Error, ErrorKind, Result};

/// Scratch memory for a NIC, alone on its page. Registering exposes whole pages to peers, and
/// before Linux 5.12 takes them away from a forked child.
#[repr(align(65536))]
pub struct Page(#[expect(dead_code, reason = "only the NIC uses it")] u8);

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled
        .map(|()| bytes)
        .map_err(|_| Error::new(ErrorKind::System, "the kernel gave no random bytes"))
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// Runs `work`, so that a bug fails one session and does not leave all of them hanging.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(|_| panicked())
}

/// What ends a session in which a thread has panicked.
pub fn panicked() -> Error {
    Error::new(
        ErrorKind::Internal,
        "the plugin panicked; please report this as a bug",
    )
}

/// The limit in force on a resource, such as `RLIMIT_NOFILE`.
pub fn soft_limit(resource: libc::c_int) -> libc::rlim_t {
    if cfg!(miri) {
        return libc::RLIM_INFINITY;
    }
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    limit.rlim_cur
}

/// The result of a system call that returns -1 on failure.
pub fn check<T: TryInto<usize>>(returned: T) -> io::Result<usize> {
    returned.try_into().map_err(|_| io::Error::last_os_error())
}

/// Starts a thread that takes none of the application's signals, and that is not confined to
/// the cores to which NCCL pinned the caller. It has begun when this returns: glibc would end the
/// process if memory had run out by its start.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    heap::check_plenty()?;
    let started = Arc::new(Barrier::new(2));
    let starting = Arc::clone(&started);
    let start = move || {
        cpu::unpin();
        starting.wait();
        body();
    };
    // SAFETY: each set is filled before it is used, and the caller's mask is put back.
    let thread = unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        // The thread inherits the mask, so no signal can come before it has one.
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(start);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    };
    if thread.is_ok() {
        started.wait();
    }
    thread.map_err(|cause| {
        Error::os(
            "cannot start a thread (see `ulimit -u` and the job's pids.max)",
            cause,
        )
    })
}
