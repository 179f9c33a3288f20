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

/// Fails if memory is nearly used up. Rust ends the process when an allocation fails, so the last
/// of it is kept for the comms that exist.
pub fn check_memory() -> Result<()> {
    const RESERVE: usize = 16 << 20;
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: a new mapping that is never touched affects no other memory.
    unsafe {
        let trial = libc::mmap(std::ptr::null_mut(), RESERVE, access, flags, -1, 0);
        if trial != libc::MAP_FAILED {
            libc::munmap(trial, RESERVE);
            return Ok(());
        }
    }
    let limit = |resource| match soft_limit(resource) {
        libc::RLIM_INFINITY => "no limit".into(),
        bytes => format!("{} MiB", bytes >> 20),
    };
    Err(Error::new(
        ErrorKind::System,
        format_args!(
            "less than {} MiB of memory is left for a new comm: free some, or raise `ulimit -v` ({}), \
         `ulimit -d` ({}) or the host's vm.overcommit_ratio and vm.max_map_count",
            RESERVE >> 20,
            limit(libc::RLIMIT_AS as _),
            limit(libc::RLIMIT_DATA as _)
        ),
    ))
}

/// The limit in force on a resource, such as `RLIMIT_NOFILE`.
pub fn soft_limit(resource: libc::c_int) -> libc::rlim_t {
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
