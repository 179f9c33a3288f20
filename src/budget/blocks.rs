//! Memory for whole messages. Freed blocks are kept for the next message, until they lie idle.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use super::Budget;
use crate::sys::lock;
use crate::{Error, Result};

const SMALLEST: usize = 64 << 10;
const CLASSES: usize = 9;
/// A spare block that nobody has needed for this long goes back to the kernel.
const IDLE: Duration = Duration::from_secs(10);

/// The spare blocks of one size.
#[derive(Default)]
struct Class {
    addresses: Vec<usize>,
    /// So many have been here since the last trim.
    idle: usize,
}

#[derive(Default)]
pub(super) struct Spare {
    classes: [Class; CLASSES],
    /// Bytes in all blocks, spare or not.
    mapped: usize,
    trimmed: Option<Instant>,
    /// Where each block in use ends.
    #[cfg(any(test, feature = "fuzzing"))]
    taken: std::collections::BTreeMap<usize, usize>,
}

impl Spare {
    fn pop(&mut self, class: usize) -> Option<usize> {
        let Class { addresses, idle } = &mut self.classes[class];
        let address = addresses.pop();
        *idle = addresses.len().min(*idle);
        address
    }

    /// Returns whether there was one.
    fn unmap_one(&mut self, class: usize) -> bool {
        let Some(address) = self.pop(class) else {
            return false;
        };
        self.mapped -= SMALLEST << class;
        // SAFETY: it is a whole mapping that no block refers to.
        unsafe { libc::munmap(address as *mut _, SMALLEST << class) };
        true
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        (0..CLASSES).for_each(|class| while self.unmap_one(class) {});
    }
}

/// Whoever takes a block holds a lease that covers it.
pub struct Block {
    budget: Budget,
    class: usize,
    address: usize,
}

impl Block {
    /// The longest message that a block holds.
    pub const LARGEST: usize = SMALLEST << (CLASSES - 1);

    /// The size of the block for `len` bytes.
    pub fn size_for(len: usize) -> usize {
        len.next_power_of_two().max(SMALLEST)
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut spare = lock(&self.budget.0.spare);
        spare.classes[self.class].addresses.push(self.address);
        #[cfg(any(test, feature = "fuzzing"))]
        spare.taken.remove(&self.address);
    }
}

impl Budget {
    /// Room for `len` bytes, at most [`Block::LARGEST`].
    pub fn block(&self, len: usize) -> Result<Block> {
        let size = Block::size_for(len);
        let class = (size / SMALLEST).ilog2() as usize;
        let mut spare = lock(&self.0.spare);
        let address = match spare.pop(class) {
            Some(address) => address,
            None => {
                // Spare blocks have no lease, so they make way well before the budget is full.
                for other in 0..CLASSES {
                    while spare.mapped + size > self.0.memory / 2 && spare.unmap_one(other) {}
                }
                let address = map(size)?;
                spare.mapped += size;
                address
            }
        };
        #[cfg(any(test, feature = "fuzzing"))]
        spare.taken.insert(address, address + len);
        Ok(Block {
            budget: self.clone(),
            class,
            address,
        })
    }

    /// Gives idle blocks back to the kernel. To be called every few seconds.
    pub fn trim(&self, now: Instant) {
        let mut spare = lock(&self.0.spare);
        if now.saturating_duration_since(*spare.trimmed.get_or_insert(now)) < IDLE {
            return;
        }
        spare.trimmed = Some(now);
        for class in 0..CLASSES {
            (0..spare.classes[class].idle).for_each(|_| _ = spare.unmap_one(class));
            spare.classes[class].idle = spare.classes[class].addresses.len();
        }
    }

    /// The start of the block in use that holds `range`.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn holder(&self, range: std::ops::Range<usize>) -> Option<usize> {
        let spare = lock(&self.0.spare);
        let (&start, &end) = spare.taken.range(..=range.start).next_back()?;
        (range.end <= end).then_some(start)
    }
}

fn map(size: usize) -> Result<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping affects no other memory.
    match unsafe { libc::mmap(null_mut(), size, access, flags, -1, 0) } {
        libc::MAP_FAILED => Err(Error::os(
            "cannot keep a message that came before its receive",
            std::io::Error::last_os_error(),
        )),
        address => Ok(address as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapped(budget: &Budget) -> usize {
        lock(&budget.0.spare).mapped
    }

    #[test]
    fn a_block_is_used_again_until_it_has_lain_idle() {
        let (budget, start) = (Budget::default(), Instant::now());
        budget.trim(start);
        let addresses = [(); 2].map(|()| budget.block(100 << 10).unwrap().address());
        assert_eq!(addresses[0], addresses[1]);
        budget.trim(start + IDLE);
        drop(budget.block(100 << 10));
        budget.trim(start + 2 * IDLE);
        assert_eq!(mapped(&budget), 128 << 10);
        budget.trim(start + 3 * IDLE);
        assert_eq!(mapped(&budget), 0);
    }

    #[test]
    fn spare_blocks_make_way_for_those_of_another_size() {
        let budget = Budget::new(2 << 20);
        drop([(); 16].map(|()| budget.block(SMALLEST)));
        let _large = budget.block(512 << 10).unwrap();
        assert_eq!(mapped(&budget), 1 << 20);
    }
}
