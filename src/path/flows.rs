//! How many flows a path gets: more while they add speed, and fewer when that costs none.
//!
//! Each change is a trial. The rate is measured before and after, and the better count stays.

use std::time::{Duration, Instant};

use super::{Means, Stretch};

/// What one connection keeps in flight with the kernel's default buffers.
const HELD_BY_ONE: f64 = 1.5e6;
/// The most that are opened before any has shown its worth.
const MOST_UNPROVEN: usize = 16;
/// Bytes a second of payload that a flow's thread is asked to copy, compress and send.
const CARRIED_BY_ONE: f64 = 6e8;
const SLOW: f64 = 5e7;
/// Beyond this, fewer flows are not tried: each would take long to grow.
const FAR: Duration = Duration::from_millis(5);
/// In seconds. Bytes that are acknowledged sooner have waited for cores, not for the network.
const HELD_UP: f64 = 250e-6;
/// Measuring a rate takes this long, or two stretches. New flows get half of that to start.
const MEASURE: Duration = Duration::from_millis(48);
/// More flows must give this much more, and fewer this little less.
const GAIN: f64 = 1.15;
const LOSS: f64 = 0.96;
/// Flows that lose this part of their packets are only taking from other senders, unless half as
/// many carry less than the second part.
const CONGESTED: f64 = 0.05;
const POLICED: f64 = 0.65;
/// The pause after trials that changed nothing is the first, doubled up to the second.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// How many flows keep so many bytes in flight.
pub fn to_hold(bytes: f64) -> usize {
    MOST_UNPROVEN.min((bytes / HELD_BY_ONE) as usize)
}

/// How many flows carry so many bytes of payload a second. One alone may stumble, but on a slow
/// link the bursts of two already make a queue.
pub fn to_carry(rate: f64) -> usize {
    (1 + (rate / CARRIED_BY_ONE) as usize).max(1 + usize::from(rate > SLOW))
}

#[derive(Clone, Copy)]
struct Trial {
    from: usize,
    count: usize,
    /// The rate with the count that it started from.
    before: f64,
}

#[derive(Default)]
pub struct Flows {
    /// `None` until a trial has changed it.
    settled: Option<usize>,
    trial: Option<Trial>,
    /// The stretches since the count changed, less the first ones, and how long those were.
    sum: Stretch,
    stretches: u32,
    skipped: Duration,
    /// For how long some of the count have not been open.
    lacking: Duration,
    grown: bool,
    /// Fewer flows are tried next.
    downwards: bool,
    /// When the next trial may begin, and the pause before that.
    pause: Option<(Instant, Duration)>,
    /// The rate that the settled count gave, and how many stretches in a row have had half of it.
    expected: (f64, u32),
}

impl Flows {
    /// How many should be used, and how many kept open.
    pub fn count(&self) -> Option<(usize, usize)> {
        match self.trial {
            Some(Trial { from, count, .. }) => Some((count, from.max(count))),
            None => self.settled.map(|count| (count, count)),
        }
    }

    /// Whether trials have found the count, for the time being.
    pub fn is_settled(&self) -> bool {
        self.trial.is_none() && self.pause.is_some() && !self.downwards
    }

    /// `start` is the count before any trial, and `open` how many lanes there are.
    pub(super) fn judge(
        &mut self,
        now: Instant,
        stretch: &Stretch,
        distance: Duration,
        (start, open): (usize, usize),
        means: &Means,
    ) {
        let count = self.count().map_or(start, |it| it.0).min(means.most_lanes);
        // Over distance there is a backlog even when the callers are the limit.
        let limited = stretch.is_mostly(stretch.backlogged)
            && stretch.acknowledged > 0
            && stretch.delay() >= HELD_UP
            && (distance < FAR || stretch.blocked == stretch.time);
        let slowed = limited && stretch.rate() < self.expected.0 / 2.0;
        self.expected.1 = if slowed { self.expected.1 + 1 } else { 0 };
        if self.expected.1 == 8 && self.trial.is_none() {
            (self.pause, self.downwards) = (None, false);
        }
        let paused = self.pause.is_some_and(|(until, _)| now < until);
        self.lacking = if open < count {
            self.lacking + stretch.time
        } else {
            Duration::ZERO
        };
        if self.lacking > PAUSE.0 && self.trial.take().is_some() {
            return self.turn(now);
        }
        if (open < count && self.lacking <= PAUSE.0) || paused || !(limited || self.trial.is_some())
        {
            return;
        }
        let Some((rate, loss)) = self.measure(stretch, distance) else {
            return;
        };
        if let Some(Trial { from, before, .. }) = self.trial.take() {
            let kept = match count > from {
                true => rate > GAIN * before && loss < CONGESTED,
                false => rate >= before * if loss < CONGESTED { LOSS } else { POLICED },
            };
            if !kept {
                return self.turn(now);
            }
            self.grown = count > from;
            (self.settled, self.pause) = (Some(count), None);
        }
        self.expected = (rate, 0);
        let next = match self.downwards {
            true if count > start => start.max(count / 2),
            true if distance < FAR && loss >= CONGESTED => count.div_ceil(2),
            false if (0.8..1.05).contains(&(rate / means.port_rate)) => count,
            false if loss < CONGESTED => means.most_lanes.min(2 * count),
            true if distance < FAR => to_carry(rate),
            _ => count,
        };
        if next == count || (self.downwards && next > count) {
            return self.turn(now);
        }
        self.trial = Some(Trial {
            from: count,
            count: next,
            before: rate,
        });
    }

    /// The rate, and the part of the packets that was lost, once enough has been seen.
    fn measure(&mut self, stretch: &Stretch, distance: Duration) -> Option<(f64, f64)> {
        if stretch.draining {
            self.skipped = Duration::ZERO;
        }
        // Slow start takes some eight round trips.
        if self.skipped < (MEASURE / 2).max(8 * distance) {
            self.skipped += stretch.time;
            return None;
        }
        self.sum.time += stretch.time;
        self.sum.acknowledged += stretch.acknowledged;
        self.sum.packets += stretch.packets;
        self.sum.resent += stretch.resent;
        self.stretches += 1;
        if self.sum.time < MEASURE || self.stretches < 2 {
            return None;
        }
        let sum = std::mem::take(&mut self.sum);
        (self.stretches, self.skipped) = Default::default();
        Some((sum.rate(), sum.resent as f64 / sum.packets.max(1) as f64))
    }

    /// Nothing more is to be gained in this direction. After both, it pauses.
    fn turn(&mut self, now: Instant) {
        // Fewer are known to be slower if more have just been faster.
        self.downwards = !std::mem::take(&mut self.grown) && !self.downwards;
        if !self.downwards {
            let time = self
                .pause
                .map_or(PAUSE.0, |(_, last)| PAUSE.1.min(2 * last));
            self.pause = Some((now + time, time));
        }
    }
}
