//! Living on when the process has no memory left.
//!
//! Rust ends the process when an allocation fails, and even reporting an error allocates. So what
//! `malloc` refuses comes from a reserve, and whatever grows with use asks first: new work with
//! [`check_plenty`], and comms that exist with [`afford`]. The last of the reserve is thereby left
//! for what is small and short-lived.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{TryReserveError, VecDeque};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use linked_list_allocator::Heap;

use super::{lock, soft_limit};
use crate::{Error, Result};

const RESERVE: usize = 16 << 20;
/// Whatever is larger must be ready for a refusal.
const LARGEST: usize = 2 << 20;
/// Buffers up to this size may go on growing after larger ones were refused.
const MODEST: usize = 64 << 10;

/// Never touched until it is needed, so it costs address space only.
static mut SPACE: [MaybeUninit<u8>; RESERVE] = [MaybeUninit::uninit(); RESERVE];
static HEAP: Mutex<Heap> = Mutex::new(Heap::empty());

/// The system's allocator, with a reserve for when that fails. With it, a lack of memory is an
/// error from a call rather than the end of the process. It serves only the library that names it:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: rustnet::Allocator = rustnet::Allocator;
/// ```
pub struct Allocator;

fn is_reserved(address: *mut u8) -> bool {
    address.addr().wrapping_sub((&raw const SPACE).addr()) < RESERVE
}

#[cold]
fn from_reserve(layout: Layout) -> *mut u8 {
    if layout.size() > LARGEST {
        return ptr::null_mut();
    }
    let mut heap = lock(&HEAP);
    if heap.size() == 0 {
        // SAFETY: this happens once, and nothing else uses the space.
        unsafe { heap.init((&raw mut SPACE).cast(), RESERVE) };
    }
    (heap.allocate_first_fit(layout)).map_or(ptr::null_mut(), NonNull::as_ptr)
}

// SAFETY: each block comes from one of two sound allocators, and its address tells which.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = NonNull::new(unsafe { System.alloc(layout) });
        block.map_or_else(|| from_reserve(layout), NonNull::as_ptr)
    }

    /// `calloc` leaves fresh pages untouched.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise, and only a new block of that size is written.
        unsafe {
            let block = NonNull::new(System.alloc_zeroed(layout)).or_else(|| {
                NonNull::new(from_reserve(layout)).inspect(|new| new.write_bytes(0, layout.size()))
            });
            block.map_or(ptr::null_mut(), NonNull::as_ptr)
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and the block goes back to where it came from.
        unsafe {
            if is_reserved(block) {
                lock(&HEAP).deallocate(NonNull::new_unchecked(block), layout);
            } else {
                System.dealloc(block, layout);
            }
        }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise. A `realloc` that fails leaves the old block as it was.
        unsafe {
            if !is_reserved(old)
                && let Some(new) = NonNull::new(System.realloc(old, layout, size))
            {
                return new.as_ptr();
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                ptr::copy_nonoverlapping(old, new, size.min(layout.size()));
                self.dealloc(old, layout);
            }
            new
        }
    }
}

/// Whether as much as the reserve holds could still be had from the kernel.
pub fn is_plenty() -> bool {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping that is never touched affects no other memory.
    unsafe {
        let trial = libc::mmap(ptr::null_mut(), RESERVE, access, flags, -1, 0);
        trial != libc::MAP_FAILED && libc::munmap(trial, RESERVE) == 0
    }
}

/// To be asked before new work: a comm, a peer, a lane or a thread.
pub fn check_plenty() -> Result<()> {
    is_plenty().then_some(()).ok_or_else(shortage)
}

/// To be asked before something that a comm holds grows to about `bytes`.
pub fn afford(bytes: usize) -> Result<()> {
    check_reserve(if bytes <= MODEST { 3 } else { 2 })
}

/// To be asked before a registration. These stop first, so that comms still have room to grow.
pub fn afford_registration() -> Result<()> {
    check_reserve(1)
}

fn check_reserve(quarters: usize) -> Result<()> {
    if lock(&HEAP).used() < RESERVE / 4 * quarters {
        return Ok(());
    }
    check_plenty()
}

#[cold]
fn shortage() -> Error {
    let limit = |resource| match soft_limit(resource) {
        libc::RLIM_INFINITY => "no limit".into(),
        bytes => format!("{} MiB", bytes >> 20),
    };
    Error::out_of_memory(format_args!(
        "less than {} MiB of memory is left: free some, or raise `ulimit -v` ({}), `ulimit -d` ({}) \
         or the host's vm.overcommit_ratio and vm.max_map_count",
        RESERVE >> 20,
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
    afford(bytes)?;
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
                grow((self.len() + more) * size_of::<T>(), || self.try_reserve(more))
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
