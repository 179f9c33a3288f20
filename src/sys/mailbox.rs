//! Messages for a thread that polls while it is busy, and sleeps when it is not.

use super::lock;
use super::sync::{AtomicU8, Mutex, Ordering};

const EMPTY: u8 = 0;
const FILLED: u8 = 1;
/// Empty, and the owner sleeps or is about to.
const ASLEEP: u8 = 2;

/// Any thread posts, and one owner collects. The owner brings its own way to sleep, which must
/// remember a wake-up that comes first.
pub struct Mailbox<T> {
    messages: Mutex<Vec<T>>,
    /// One word, so that a post and a sleep cannot miss each other on any memory model.
    state: AtomicU8,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self {
            messages: Mutex::new(Vec::new()),
            state: AtomicU8::new(EMPTY),
        }
    }
}

impl<T> Mailbox<T> {
    /// Adds `message`, and calls `wake` if the owner may be asleep.
    pub fn post(&self, message: T, wake: impl FnOnce()) {
        lock(&self.messages).push(message);
        if self.state.swap(FILLED, Ordering::Release) == ASLEEP {
            wake();
        }
    }

    /// Moves the messages to `into`, and marks the owner as awake. One load if there are none.
    #[inline]
    pub fn collect(&self, into: &mut Vec<T>) {
        if self.state.load(Ordering::Relaxed) != EMPTY
            && self.state.swap(EMPTY, Ordering::Acquire) == FILLED
        {
            into.append(&mut lock(&self.messages));
        }
    }

    /// Whether the owner may sleep. If so, the next post wakes it. It must collect afterwards.
    #[must_use]
    pub fn may_sleep(&self) -> bool {
        (self.state)
            .compare_exchange(EMPTY, ASLEEP, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    }
}
