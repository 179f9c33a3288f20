//! When to give up on a peer. The evidence comes from its kernel, never from its threads, so a
//! process that is late or stopped is waited for without limit.

use std::time::{Duration, Instant};

/// A link that has owed an acknowledgement for this long is replaced, if another can be made.
pub const SILENCE: Duration = Duration::from_millis(700);
/// A closed port means a dead process once it has stayed closed this long. Until then it may be
/// a firewall that resets everything for a moment.
const REFUSAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Its host answers, and says that it is gone.
    Dead,
    /// Nothing has got through for this long.
    Unreachable(Duration),
}

#[derive(Debug, Default)]
pub struct Liveness {
    unreachable_since: Option<Instant>,
    refused_since: Option<Instant>,
}

impl Liveness {
    /// The peer's kernel holds a connection of ours and answers on it.
    pub fn reached(&mut self) {
        *self = Self::default();
    }

    /// No connection to the peer has worked since `since`.
    pub fn unreachable(&mut self, since: Instant) {
        self.unreachable_since.get_or_insert(since);
    }

    /// An address that is known to be the peer's turned us away.
    pub fn refused(&mut self, now: Instant) {
        self.refused_since.get_or_insert(now);
    }

    /// That address did something else.
    pub fn not_refused(&mut self) {
        self.refused_since = None;
    }

    pub fn is_reachable(&self) -> bool {
        self.unreachable_since.is_none()
    }

    pub fn verdict(&self, now: Instant, timeout: Duration) -> Option<Loss> {
        let age = |since: Option<Instant>| since.map(|since| now.saturating_duration_since(since));
        if age(self.refused_since).is_some_and(|age| age >= REFUSAL) {
            return Some(Loss::Dead);
        }
        age(self.unreachable_since)
            .filter(|&age| age >= timeout)
            .map(Loss::Unreachable)
    }
}
