//! Polling that shares a busy machine.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// Paces a polling loop: it spins at first, and then sleeps for longer and longer. It does not
/// yield, which on a busy machine gives up a whole time slice.
#[derive(Debug, Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Call after a round in which nothing happened.
    pub fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..8 => std::hint::spin_loop(),
            8..200 => thread::sleep(Duration::from_micros(20)),
            _ => thread::sleep(Duration::from_micros(300)),
        }
    }

    /// Call after a round in which something did.
    pub fn reset(&mut self) {
        self.0 = 0;
    }
}

/// Polls until `poll` gives a value. In a rank, the launch's deadline bounds the wait.
pub fn wait<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match poll()? {
            Some(value) => return Ok(value),
            None => backoff.pause(),
        }
    }
}

/// Like [`wait`], but gives up with `None` after `limit`.
pub fn wait_for<T>(
    limit: Duration,
    mut poll: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    wait(|| {
        // The clock is read first, so that a thread that lost the CPU gets one more try.
        let late = start.elapsed() >= limit;
        let value = poll()?;
        Ok((late || value.is_some()).then_some(value))
    })
}
