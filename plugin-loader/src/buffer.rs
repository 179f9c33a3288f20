//! Host memory to give to a plugin.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::{io, ptr, slice};

use anyhow::{Context, Result};

use crate::pattern;

/// Zeroed, page-aligned memory. Clones share it, and the last one unmaps it.
///
/// As with NCCL's buffers, a plugin may write to it at any time while a receive is posted: what is
/// read from that range before the receive is done is arbitrary.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Mapping>);

#[derive(Debug)]
struct Mapping {
    address: usize,
    len: usize,
}

impl Buffer {
    /// Maps `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        Self::map(len, libc::MAP_PRIVATE)
    }

    /// Maps `len` bytes of shared memory, as NCCL does when one process sends for another.
    pub fn shared(len: usize) -> Result<Self> {
        Self::map(len, libc::MAP_SHARED)
    }

    fn map(len: usize, sharing: i32) -> Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = sharing | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping affects no other memory.
        let address = unsafe { libc::mmap(ptr::null_mut(), len.max(1), access, flags, -1, 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error()).context(format!("cannot map {len} bytes"));
        }
        let address = address as usize;
        Ok(Self(Arc::new(Mapping { address, len })))
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.address as *mut u8
    }

    /// Writes the [`pattern`] of `seed`, starting at the start of `range`.
    pub fn fill(&self, range: impl RangeBounds<usize>, seed: u64) {
        self.with(range, |bytes| pattern::fill(bytes, seed));
    }

    /// Fails unless `range` holds what [`fill`](Self::fill) writes for `seed`.
    pub fn verify(&self, range: impl RangeBounds<usize>, seed: u64) -> Result<()> {
        self.with(range, |bytes| pattern::verify(bytes, seed))
    }

    /// Sets every byte of `range`.
    pub fn set(&self, range: impl RangeBounds<usize>, value: u8) {
        // SAFETY: the pointer and length are those of a slice.
        self.with(range, |bytes| unsafe {
            bytes.as_mut_ptr().write_bytes(value, bytes.len());
        });
    }

    /// The offset in the buffer of the first byte of `range` that is not `value`.
    pub fn find_other(&self, range: impl RangeBounds<usize>, value: u8) -> Option<usize> {
        let range = resolve(range, self.len());
        self.with(range.clone(), |bytes| {
            let uniform = bytes.first() == Some(&value) && bytes[1..] == bytes[..bytes.len() - 1];
            if uniform {
                return None;
            }
            let at = bytes.iter().position(|&byte| byte != value)?;
            Some(range.start + at)
        })
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.with(offset..offset + bytes.len(), |to| to.copy_from_slice(bytes));
    }

    /// Copies `range` out.
    pub fn read(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        self.with(range, |bytes| bytes.to_vec())
    }

    fn with<T>(&self, range: impl RangeBounds<usize>, access: impl FnOnce(&mut [u8]) -> T) -> T {
        let range = resolve(range, self.len());
        // SAFETY: the range lies in the mapping, and the slice does not leave this module's
        // functions, which only copy and compare plain bytes.
        access(unsafe { slice::from_raw_parts_mut(self.as_ptr().add(range.start), range.len()) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the last reference to the mapping; every registration holds one.
        unsafe { libc::munmap(self.address as *mut _, self.len.max(1)) };
    }
}

/// `range` with both ends explicit. Panics unless it lies within `len`.
#[inline]
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end + 1,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(start <= end && end <= len, "{start}..{end} exceeds {len}");
    start..end
}
