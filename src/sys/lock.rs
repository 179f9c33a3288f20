//! Locks that outlive a panic, and one that spinning threads can share.

use std::sync::{PoisonError, TryLockError};
use std::time::Instant;

use super::sync::{AtomicU32, Mutex, MutexGuard, Ordering::Relaxed, SPINS, spin_loop, yield_now};

/// Locks `mutex` even if a panic, which is reported where it is caught, poisoned it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A mutex held across system calls that do not block. Sleeping for one of those would cost more
/// than the call, and a thread that polls would take a plain mutex again before a sleeper woke.
#[derive(Default)]
pub struct Lock<T> {
    mutex: Mutex<T>,
    waiting: AtomicU32,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self {
            mutex: Mutex::new(value),
            waiting: AtomicU32::new(0),
        }
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.mutex.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Like [`Self::lock`], but gives up at `deadline`.
    pub fn lock_before(&self, deadline: Instant) -> Option<MutexGuard<'_, T>> {
        self.waiting.fetch_add(1, Relaxed);
        let guard = loop {
            match self.try_lock() {
                None if Instant::now() < deadline => yield_now(),
                guard => break guard,
            }
        };
        self.waiting.fetch_sub(1, Relaxed);
        guard
    }

    /// Like [`Self::try_lock`], but gives way to a thread that is waiting.
    #[inline]
    pub fn lock_if_free(&self) -> Option<MutexGuard<'_, T>> {
        (self.waiting.load(Relaxed) == 0).then(|| self.try_lock())?
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.lock_if_free().unwrap_or_else(|| self.queue())
    }

    #[cold]
    fn queue(&self) -> MutexGuard<'_, T> {
        (0..SPINS.div_ceil(20))
            .take_while(|_| self.waiting.load(Relaxed) > 0)
            .for_each(|_| spin_loop());
        self.waiting.fetch_add(1, Relaxed);
        let spun = (0..SPINS).find_map(|_| {
            spin_loop();
            self.try_lock()
        });
        let guard = spun.unwrap_or_else(|| lock(&self.mutex));
        self.waiting.fetch_sub(1, Relaxed);
        guard
    }
}
