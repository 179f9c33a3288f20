//! `epoll`, with a way for other threads to end the wait.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use super::{Fd, check};
use crate::{Error, Result};

const WAKE: u64 = u64::MAX;

/// What to report about a descriptor.
#[derive(Clone, Copy, Debug)]
pub enum Interest {
    /// That it can be read, for as long as it can.
    Level,
    /// Each time it becomes readable or writable.
    Edges,
    /// That it can be read, or also written, once.
    Once { write: bool },
}

pub struct Poller {
    epoll: Fd,
    wake: Fd,
}

impl Poller {
    pub fn new() -> Result<Self> {
        // SAFETY: a call that succeeded returned a descriptor that nobody else owns.
        let own = |fd: libc::c_int| check(fd).map(|_| unsafe { OwnedFd::from_raw_fd(fd) });
        // SAFETY: neither call has a precondition.
        let opened = Fd::open_all(|| unsafe {
            let epoll = own(libc::epoll_create1(libc::EPOLL_CLOEXEC))?;
            Ok([
                epoll,
                own(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK))?,
            ])
        });
        let [epoll, wake] =
            opened.map_err(|cause| Error::os("cannot create an epoll instance", cause))?;
        let poller = Self { epoll, wake };
        // Each write is an edge, so the counter is never read.
        poller.control(
            libc::EPOLL_CTL_ADD,
            poller.wake.as_raw_fd(),
            WAKE,
            libc::EPOLLIN | libc::EPOLLET,
        )?;
        Ok(poller)
    }

    fn control(
        &self,
        operation: libc::c_int,
        fd: libc::c_int,
        token: u64,
        events: libc::c_int,
    ) -> io::Result<()> {
        let mut event = libc::epoll_event {
            events: events as u32,
            u64: token,
        };
        // SAFETY: `event` outlives the call.
        check(unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) })
            .map(drop)
    }

    /// Watches `fd`, in place of any earlier interest, until it is closed or forgotten.
    pub fn watch(&self, fd: BorrowedFd<'_>, token: u64, interest: Interest) -> Result<()> {
        let events = libc::EPOLLIN
            | match interest {
                Interest::Level => 0,
                Interest::Edges => libc::EPOLLOUT | libc::EPOLLET,
                Interest::Once { write } => {
                    libc::EPOLLONESHOT | if write { libc::EPOLLOUT } else { 0 }
                }
            };
        let control = |operation| self.control(operation, fd.as_raw_fd(), token, events);
        let watched = control(libc::EPOLL_CTL_MOD).or_else(|_| control(libc::EPOLL_CTL_ADD));
        watched.map_err(|cause| {
            Error::os(
                "cannot watch a socket (see fs.epoll.max_user_watches)",
                cause,
            )
        })
    }

    pub fn forget(&self, fd: BorrowedFd<'_>) {
        let _ = self.control(libc::EPOLL_CTL_DEL, fd.as_raw_fd(), 0, 0);
    }

    pub fn wake(&self) {
        // SAFETY: the descriptor is open.
        unsafe { libc::eventfd_write(self.wake.as_raw_fd(), 1) };
    }

    /// Gives `ready` the token of each descriptor that is. The time is rounded up to milliseconds.
    pub fn wait(&self, timeout: Option<Duration>, ready: impl FnMut(u64)) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let millis = timeout.map_or(-1, |time| {
            time.as_nanos().div_ceil(1_000_000).min(60_000) as libc::c_int
        });
        // SAFETY: the kernel writes no more events than there is room for.
        let count = unsafe {
            libc::epoll_wait(
                self.epoll.as_raw_fd(),
                events.as_mut_ptr(),
                events.len() as _,
                millis,
            )
        };
        events[..count.max(0) as usize]
            .iter()
            .map(|event| event.u64)
            .filter(|&token| token != WAKE)
            .for_each(ready);
    }
}
