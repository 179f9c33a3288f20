//! Sends without a copy: `vmsplice` lends pages to a pipe, and `splice` passes them to a socket.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::link::moved;
use crate::Result;
use crate::settings::Environment;
use crate::sys::cpu::local_ranks;
use crate::sys::{Fd, check, lock};

const PIPE_SIZE: libc::c_int = 1 << 20;
/// With a smaller pipe, as past `fs.pipe-user-pages-soft`, the calls cost more than the copy.
const SMALLEST_PIPE: libc::c_int = 64 << 10;

/// More are held only by links that are blocked, and those have time to copy.
const MOST_PIPES: usize = 24;

/// Past `fs.pipe-user-pages-soft` every new pipe of this user shrinks, so the ranks of a host share
/// half of that.
fn most_pipes(allowance: usize, ranks: usize) -> usize {
    match allowance {
        0 => MOST_PIPES,
        _ => (allowance / 2 / ranks.max(1) / PIPE_SIZE as usize).min(MOST_PIPES),
    }
}

static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let pages = std::fs::read_to_string("/proc/sys/fs/pipe-user-pages-soft").unwrap_or_default();
    let pages: usize = pages.trim().parse().unwrap_or(16 << 10);
    // SAFETY: this call has no preconditions.
    let allowance = pages.saturating_mul(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    most_pipes(allowance, local_ranks(&Environment::capture(&[])))
});
static PIPES: AtomicUsize = AtomicUsize::new(0);

type Spare = Mutex<Vec<Pipe>>;

/// Empty pipes, shared so that only a link that is sending holds one. They close with the last
/// link that used one.
#[derive(Clone, Default)]
pub struct Pipes(Arc<Mutex<Weak<Spare>>>);

struct Pipe {
    read: Fd,
    write: Fd,
    held: usize,
}

impl Pipe {
    fn new() -> Option<Self> {
        let ends = || io::pipe().map(|(read, write)| [OwnedFd::from(read), write.into()]);
        let [read, write] = Fd::open_all(ends).ok()?;
        // SAFETY: neither request touches memory.
        let size = unsafe {
            libc::fcntl(write.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_SIZE);
            libc::fcntl(write.as_raw_fd(), libc::F_GETPIPE_SZ)
        };
        // A sandbox may allow `vmsplice` and refuse `splice`, which must be known before a loan.
        // SAFETY: it moves nothing.
        let allowed = unsafe { libc::splice(-1, null_mut(), -1, null_mut(), 0, 0) } == 0
            || io::Error::last_os_error().raw_os_error() == Some(libc::EBADF);
        PIPES.fetch_add(1, Relaxed);
        let held = 0;
        Some(Self { read, write, held }).filter(|_| allowed && size >= SMALLEST_PIPE)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.fetch_sub(1, Relaxed);
    }
}

pub struct Splicer {
    pipes: Pipes,
    spare: Option<Arc<Spare>>,
    /// A pipe that the socket has not emptied.
    pending: Option<Pipe>,
    refused: bool,
}

impl Splicer {
    pub fn new(pipes: Pipes) -> Self {
        Self {
            pipes,
            spare: None,
            pending: None,
            refused: false,
        }
    }

    pub fn is_usable(&self) -> bool {
        !self.refused
    }

    fn spare(&mut self) -> &Spare {
        self.spare.get_or_insert_with(|| {
            let mut shared = lock(&self.pipes.0);
            let spare = shared.upgrade().unwrap_or_default();
            *shared = Arc::downgrade(&spare);
            spare
        })
    }

    /// Takes bytes from the front of `payload`. `None` if they have to be copied instead, as for
    /// pages that cannot be pinned. Nothing may be pending.
    pub fn lend(&mut self, socket: BorrowedFd<'_>, payload: &[u8]) -> Result<Option<usize>> {
        let spare = lock(self.spare()).pop();
        if spare.is_none() && PIPES.load(Relaxed) >= *LIMIT {
            return Ok(None);
        }
        let Some(mut pipe) = spare.or_else(Pipe::new) else {
            self.refused = true;
            return Ok(None);
        };
        let range = libc::iovec {
            iov_base: payload.as_ptr().cast_mut().cast(),
            iov_len: payload.len(),
        };
        // SAFETY: the range is only read, and stays unchanged as `Link::send_stable` promises.
        let lent = check(unsafe {
            libc::vmsplice(pipe.write.as_raw_fd(), &range, 1, libc::SPLICE_F_NONBLOCK)
        });
        // A bad address is about this buffer; anything else is about this process.
        self.refused = lent
            .as_ref()
            .is_err_and(|cause| cause.raw_os_error() != Some(libc::EFAULT));
        pipe.held = *lent.as_ref().unwrap_or(&0);
        self.pending = Some(pipe);
        self.flush(socket)?;
        Ok(lent.ok())
    }

    /// Returns whether nothing is pending.
    #[inline]
    pub fn flush(&mut self, socket: BorrowedFd<'_>) -> Result<bool> {
        while let Some(pipe) = self.pending.as_mut().filter(|pipe| pipe.held > 0) {
            let (from, to, len) = (pipe.read.as_raw_fd(), socket.as_raw_fd(), pipe.held);
            let splice = || {
                // SAFETY: both descriptors are open, and no memory of ours is named.
                check(unsafe {
                    libc::splice(
                        from,
                        null_mut(),
                        to,
                        null_mut(),
                        len,
                        libc::SPLICE_F_NONBLOCK,
                    )
                })
            };
            match moved("send", without_sigpipe(len, splice))? {
                0 => return Ok(false),
                count => pipe.held -= count,
            }
        }
        if let Some(pipe) = self.pending.take() {
            lock(self.spare()).push(pipe);
        }
        Ok(true)
    }
}

/// `splice` has no `MSG_NOSIGNAL`, and may raise the signal even when it moved some of `len`.
fn without_sigpipe(len: usize, splice: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    // SAFETY: each set is initialised before it is read, and the thread's mask is put back.
    unsafe {
        let (mut sigpipe, mut before) = std::mem::zeroed();
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        let outcome = splice();
        if libc::sigismember(&before, libc::SIGPIPE) == 0 {
            if outcome.as_ref().map_or_else(
                |cause| cause.raw_os_error() == Some(libc::EPIPE),
                |&count| count < len,
            ) {
                libc::sigtimedwait(
                    &sigpipe,
                    null_mut(),
                    &libc::timespec {
                        tv_sec: 0,
                        tv_nsec: 0,
                    },
                );
            }
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &sigpipe, null_mut());
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ranks_of_a_host_leave_half_of_the_users_pipes() {
        let pipes = [1, 8, 64].map(|ranks| super::most_pipes(64 << 20, ranks));
        assert_eq!((pipes, super::most_pipes(0, 8)), ([24, 4, 0], 24));
    }
}
