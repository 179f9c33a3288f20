//! Failing cleanly when memory runs short.
//!
//! Rust ends the process when a plain allocation fails, and even reporting an error allocates. So
//! new work asks first with [`check_plenty`], and whatever grows with traffic does so through
//! [`Grow`]. Both stop early enough to leave room for what is small and short-lived.

use std::collections::{TryReserveError, VecDeque};
use std::ptr;

use super::soft_limit;
use crate::{Error, Result};

/// What must be free for new work to start.
const PLENTY: usize = 16 << 20;
/// What a buffer must leave free when it grows.
const HEADROOM: usize = 1 << 20;
/// A buffer up to this size does not ask: `malloc` may have room that the kernel has not.
const SMALL: usize = 4 << 10;

fn can_map(bytes: usize) -> bool {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping that is never touched affects no other memory.
    unsafe {
        let trial = libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0);
        trial != libc::MAP_FAILED && libc::munmap(trial, bytes) == 0
    }
}

/// Whether there is memory for new work, or for a buffer that only adds speed.
pub fn is_plenty() -> bool {
    can_map(PLENTY)
}

/// To be asked before new work: a comm, a peer, a lane or a thread.
pub fn check_plenty() -> Result<()> {
    is_plenty().then_some(()).ok_or_else(shortage)
}

#[cold]
fn shortage() -> Error {
    let limit = |resource| match soft_limit(resource) {
        libc::RLIM_INFINITY => "no limit".into(),
        bytes => format!("{} MiB", bytes >> 20),
    };
    Error::out_of_memory(format_args!(
        "too little memory is left: free some, or raise `ulimit -v` ({}), `ulimit -d` ({}) or \
         the host's vm.overcommit_ratio and vm.max_map_count",
        limit(libc::RLIMIT_AS as _),
        limit(libc::RLIMIT_DATA as _)
    ))
}

/// A collection that grows with a comm's traffic.
pub trait Grow {
    /// Makes sure that `more` entries can be added without an allocation.
    fn make_room(&mut self, more: usize) -> Result<()>;
}

#[cold]
fn grow(bytes: usize, reserve: impl FnOnce() -> Result<(), TryReserveError>) -> Result<()> {
    // A collection may double.
    if bytes > SMALL && !can_map(bytes.saturating_mul(2).saturating_add(HEADROOM)) {
        return Err(shortage());
    }
    reserve().map_err(|_| shortage())
}

macro_rules! impl_grow {
    ($($collection:ident),*) => {$(
        impl<T> Grow for $collection<T> {
            #[inline]
            fn make_room(&mut self, more: usize) -> Result<()> {
                if self.capacity() - self.len() >= more {
                    return Ok(());
                }
                let bytes = self.len().saturating_add(more).saturating_mul(size_of::<T>());
                grow(bytes, || self.try_reserve(more))
            }
        }
    )*};
}

impl_grow!(Vec, VecDeque);

/// Lengthens `bytes` to at least `len`.
#[inline]
pub fn lengthen(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    if bytes.len() < len {
        bytes.make_room(len - bytes.len())?;
        bytes.resize(len, 0);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_that_cannot_be_had_is_an_error_and_nothing_is_lost() {
        let mut bytes = vec![7];
        for len in [1 << 60, usize::MAX] {
            let error = lengthen(&mut bytes, len).unwrap_err();
            assert!(error.to_string().contains("ulimit -v"), "{error}");
        }
        lengthen(&mut bytes, 1 << 20).unwrap();
        assert_eq!((bytes[0], bytes.len()), (7, 1 << 20));
    }
}
