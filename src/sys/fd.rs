//! Descriptors that a forked child does not keep.
//!
//! Data loaders fork without `exec`. A child that held a killed rank's sockets open would leave
//! its peers waiting for ever.

use std::collections::BTreeSet;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use super::lock;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Held across `fork`, so that the child sees no descriptor half opened or half closed.
    static FORKING: std::cell::Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { std::cell::Cell::new(None) };
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.set(Some(lock(&OPEN))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(std::cell::Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(open)) = FORKING.try_with(std::cell::Cell::take) else {
        return;
    };
    let Some(&first) = open.first() else { return };
    // The numbers stay taken, as their owners may yet close them. Closing one first leaves room
    // for the stand-in even at the limit.
    // SAFETY: the descriptors are ours, and no other thread exists to take a number.
    unsafe {
        libc::close(first);
        let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &fd in open.iter().filter(|&&fd| fd != stand_in) {
            libc::dup3(stand_in, fd, libc::O_CLOEXEC);
        }
        if !open.contains(&stand_in) {
            libc::close(stand_in);
        }
    }
}

/// Owns a descriptor, or something that holds one, and cuts a forked child off from it.
pub struct Fd<T: AsFd = OwnedFd>(Option<T>);

impl<T: AsFd> Fd<T> {
    /// Keeps what `open` returns. It must not wait.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        Self::open_all(|| Ok([open()?])).map(|[fd]| fd)
    }

    pub fn open_all<const N: usize>(
        open: impl FnOnce() -> io::Result<[T; N]>,
    ) -> io::Result<[Self; N]> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: glibc removes the handlers before it would unmap this library.
            _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
        });
        let mut all = lock(&OPEN);
        let opened = open()?;
        all.extend(opened.iter().map(|fd| fd.as_fd().as_raw_fd()));
        Ok(opened.map(|fd| Self(Some(fd))))
    }
}

impl<T: AsFd> Deref for Fd<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl<T: AsFd> AsFd for Fd<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsFd> Drop for Fd<T> {
    fn drop(&mut self) {
        let mut all = lock(&OPEN);
        all.remove(&self.as_fd().as_raw_fd());
        self.0 = None;
    }
}
