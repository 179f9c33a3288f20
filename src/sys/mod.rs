//! The kernel's services, in the forms that living inside someone else's process calls for.

pub mod cpu;
mod fd;
mod lock;
mod poller;

use std::io;
use std::thread::JoinHandle;

pub use fd::Fd;
pub use lock::{Lock, lock};
pub use poller::{Interest, Poller};
use ring::rand::{SecureRandom, SystemRandom};

use crate::{Error, ErrorKind, Result};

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

/// The result of a system call that returns -1 on failure.
pub fn check<T: TryInto<usize>>(returned: T) -> io::Result<usize> {
    returned.try_into().map_err(|_| io::Error::last_os_error())
}

/// Starts a thread that takes none of the application's signals, and that is not confined to
/// the cores to which NCCL pinned the caller.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(|| {
        // SAFETY: the set is filled before it is used.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
        }
        cpu::unpin();
        body();
    });
    thread.map_err(|cause| {
        Error::os(
            "cannot start a thread (see `ulimit -u` and the job's pids.max)",
            cause,
        )
    })
}
