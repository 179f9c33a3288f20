//! What the kernel counts of one connection's sending.

use std::time::Duration;

/// Reads a link's counters without its lock. It must be dropped before the link is.
pub type Meter = Box<dyn Fn() -> Flow + Send>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    /// Bytes that the peer's host has acknowledged.
    pub acknowledged: u64,
    /// Packets of data, and those that were sent again.
    pub packets: u64,
    pub resent: u64,
    /// Bytes that are not acknowledged.
    pub backlog: usize,
    /// The shortest round trip, which no queue has lengthened.
    pub distance: Option<Duration>,
}

impl Flow {
    /// With its counters taken from `before` on. The kernel's packet counters wrap.
    pub fn since(&self, before: &Self) -> Self {
        Self {
            acknowledged: self.acknowledged.saturating_sub(before.acknowledged),
            packets: self.packets.saturating_sub(before.packets),
            resent: self.resent.saturating_sub(before.resent),
            ..*self
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.acknowledged += other.acknowledged;
        self.packets += other.packets;
        self.resent += other.resent;
        self.backlog += other.backlog;
        self.distance = self.distance.into_iter().chain(other.distance).min();
    }
}
