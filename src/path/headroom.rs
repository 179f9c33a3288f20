//! Keeps large messages just under a full link's rate while small ones share it, so that no queue
//! stands in front of those.
//!
//! The rate is always one that was measured with no limit. So other senders' queues cannot talk
//! it down, as they would a control that went by delay.

use std::time::{Duration, Instant};

/// The part of the link that large messages then get.
const SHARE: f64 = 0.95;
/// Small messages count once there are so many in this time.
const TRAFFIC: (u64, Duration) = (4, Duration::from_millis(100));
/// The limit holds for the first time, and is then lifted for the second to measure the link.
const CYCLE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_millis(100));

#[derive(Default)]
pub struct Headroom {
    /// How many small messages there had been at some time.
    counted: Option<(u64, Instant)>,
    limit: Option<f64>,
    /// When it was last set or lifted.
    changed: Option<Instant>,
}

impl Headroom {
    pub fn limit(&self) -> Option<f64> {
        self.limit
    }

    /// `small` counts those messages, and `rate` is that of the link if it is full.
    pub fn update(&mut self, now: Instant, small: u64, rate: Option<f64>) {
        let (before, since) = *self.counted.get_or_insert((small, now));
        if now < since + TRAFFIC.1 {
            return;
        }
        self.counted = Some((small, now));
        let rate = rate.filter(|_| small - before >= TRAFFIC.0 && now < since + 2 * TRAFFIC.1);
        let has_lasted = |time| self.changed.is_none_or(|changed| now >= changed + time);
        self.limit = match (self.limit, rate) {
            (None, Some(rate)) if has_lasted(CYCLE.1) => Some(SHARE * rate),
            (Some(_), _) if rate.is_none() || has_lasted(CYCLE.0) => None,
            _ => return,
        };
        self.changed = Some(now);
    }
}
