//! The memory and the descriptors that all sessions of a process share.
//!
//! A refusal never fails anything: whoever is refused takes a slower way that needs less.

mod blocks;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub use blocks::Block;

use crate::settings::DEFAULT_MEMORY;
use crate::sys::soft_limit;

/// More lanes than this add nothing, unless there are so many peers that each has just one.
const ENOUGH_LANES: usize = 1024;

/// What a [`Lease`] counts.
#[derive(Clone, Copy, Debug)]
pub enum Use {
    /// Bytes of copies that are kept for replay, and of the control streams' buffers.
    Buffers,
    /// Bytes that peers may send before their receives are posted.
    Windows,
    /// Lanes in either direction, one descriptor each.
    Lanes,
    // The rest have no limit. They say among how many the others are shared.
    Sessions,
    /// Sessions whose peer has asked for a larger window.
    LargeWindows,
    /// Directions of sessions that have lanes.
    LaneUsers,
    /// Sessions that are sending large messages.
    Senders,
}

const USES: usize = Use::Senders as usize + 1;

struct Shared {
    memory: usize,
    descriptors: usize,
    used: [AtomicUsize; USES],
    spare: Mutex<blocks::Spare>,
}

#[derive(Clone)]
pub struct Budget(Arc<Shared>);

impl Default for Budget {
    fn default() -> Self {
        Self::new(DEFAULT_MEMORY)
    }
}

impl Budget {
    /// Half of the process's descriptors are left to NCCL and the application.
    pub fn new(memory: usize) -> Self {
        let limit = soft_limit(libc::RLIMIT_NOFILE as _) / 2;
        Self(Arc::new(Shared {
            memory,
            descriptors: limit.try_into().unwrap_or(usize::MAX),
            used: Default::default(),
            spare: Mutex::default(),
        }))
    }

    pub fn used(&self, of: Use) -> usize {
        self.0.used[of as usize].load(Relaxed)
    }

    pub fn limit(&self, of: Use) -> usize {
        match of {
            Use::Buffers | Use::Windows => self.0.memory / 2,
            // A session's own connection comes before any lane.
            Use::Lanes => {
                let sessions = self.used(Use::Sessions);
                (self.0.descriptors.saturating_sub(sessions)).min(ENOUGH_LANES.max(2 * sessions))
            }
            _ => usize::MAX,
        }
    }

    /// An even share of the limit on `of`, for each of those that `among` counts.
    pub fn share(&self, of: Use, among: Use) -> usize {
        self.limit(of) / self.used(among).max(1)
    }

    /// A lease of nothing yet.
    pub fn lease(&self, of: Use) -> Lease {
        Lease {
            budget: self.clone(),
            of,
            size: 0,
        }
    }

    /// A lease of `size`, if that much is left.
    pub fn take(&self, of: Use, size: usize) -> Option<Lease> {
        let mut lease = self.lease(of);
        lease.resize(size).then_some(lease)
    }

    pub fn left(&self, of: Use) -> usize {
        self.limit(of).saturating_sub(self.used(of))
    }

    /// Whether so little is left that idle parts should be given back at once.
    pub fn is_tight(&self, of: Use) -> bool {
        self.left(of) < self.limit(of) / 16
    }

    /// Room for a copy of `len` bytes. Copies leave an eighth to the control streams.
    pub fn copy(&self, len: usize) -> Option<(Block, Lease)> {
        let size = Block::size_for(len);
        if self.left(Use::Buffers) < size + self.limit(Use::Buffers) / 8 {
            return None;
        }
        let lease = self.take(Use::Buffers, size)?;
        Some((self.block(len).ok()?, lease))
    }
}

/// A part of the budget, until it is dropped.
pub struct Lease {
    budget: Budget,
    of: Use,
    size: usize,
}

impl Lease {
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns false, and stays as it is, if that much is not left.
    pub fn resize(&mut self, size: usize) -> bool {
        if size == self.size {
            return true;
        }
        let (limit, old) = (self.budget.limit(self.of), self.size);
        let change = |used: usize| {
            let used = used - old + size;
            (size < old || used <= limit).then_some(used)
        };
        let used = &self.budget.0.used[self.of as usize];
        let granted = used.fetch_update(Relaxed, Relaxed, change).is_ok();
        if granted {
            self.size = size;
        }
        granted
    }

    /// Grows towards `size` by what is left, and returns by how much.
    pub fn grow_towards(&mut self, size: usize) -> usize {
        let more = size
            .saturating_sub(self.size)
            .min(self.budget.left(self.of));
        if self.resize(self.size + more) {
            more
        } else {
            0
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_never_pass_the_limit_and_give_all_back() {
        let budget = Budget::new(200);
        let mut first = budget.take(Use::Windows, 70).unwrap();
        assert!(budget.take(Use::Windows, 31).is_none());
        let mut second = budget.lease(Use::Windows);
        assert_eq!(second.grow_towards(50), 30);
        assert!(!first.resize(71) && first.resize(10) && second.resize(90));
        drop((first, second));
        assert_eq!(budget.used(Use::Windows), 0);
    }
}
