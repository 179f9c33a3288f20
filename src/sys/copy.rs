//! Copies into buffers that a GPU kernel may be reading.
//!
//! Under NCCL's LL and LL128 protocols a kernel takes each 8 or 128 bytes as soon as the flag at
//! their end shows, so that flag must be the last to become visible.

use super::store_fence;

/// The line of NCCL's LL128 protocol. Messages are cut only at multiples of it.
pub const LINE: usize = 128;

/// Whether the kernel's socket copy may fill a buffer that is not known to be polled. On x86 it
/// keeps the order that NCCL's own sockets rely on; elsewhere nothing says so.
pub const DIRECT_LANDING: bool = cfg!(target_arch = "x86_64");

/// Copies `from` to `to` in whole words, with the last word of every line after the rest of it.
///
/// # Safety
/// `to` must be writable for as many bytes, and not overlap `from`.
pub unsafe fn copy_in_order(from: &[u8], to: *mut u8) {
    let (mut from, mut to, end) = (from.as_ptr(), to, to.addr() + from.len());
    // SAFETY: both pointers advance together and stop at `end`; `to` is aligned for each store.
    unsafe {
        while to.addr() < end {
            let left = end - to.addr();
            let step = if to.addr() % LINE == 0 && left >= LINE {
                copy_line(from, to);
                LINE
            } else if to.addr() % 8 == 0 && left >= 8 {
                if to.addr() % LINE == LINE - 8 {
                    store_fence();
                }
                to.cast::<u64>()
                    .write_volatile(from.cast::<u64>().read_unaligned());
                8
            } else {
                store_fence();
                to.write_volatile(from.read());
                1
            };
            (from, to) = (from.add(step), to.add(step));
        }
    }
}

/// # Safety
/// Both must be valid for a line, and `to` aligned to one.
#[inline(always)]
unsafe fn copy_line(from: *const u8, to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    type Word = std::arch::x86_64::__m128i;
    #[cfg(not(target_arch = "x86_64"))]
    type Word = u64;
    const WORDS: usize = LINE / size_of::<Word>();
    // SAFETY: the caller's promise.
    unsafe {
        let line = from.cast::<[Word; WORDS]>().read_unaligned();
        for (index, word) in line.into_iter().enumerate() {
            if index == WORDS - 1 {
                store_fence();
            }
            to.cast::<Word>().add(index).write_volatile(word);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_bytes_at_every_alignment() {
        let source: Vec<u8> = (1..=255).cycle().take(3 * LINE).collect();
        for start in (0..=LINE).step_by(if cfg!(miri) { 31 } else { 1 }) {
            for len in [0, 1, 7, 8, 9, LINE - 1, LINE, LINE + 1, 3 * LINE] {
                let mut buffer = vec![0; 5 * LINE];
                // SAFETY: the buffer is longer than the furthest end.
                unsafe { copy_in_order(&source[..len], buffer[start..].as_mut_ptr()) };
                let mut expected = vec![0; 5 * LINE];
                expected[start..start + len].copy_from_slice(&source[..len]);
                assert_eq!(buffer, expected, "{len} bytes at {start}");
            }
        }
    }
}
