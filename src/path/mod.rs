//! Fits a session's sending to its path: how far that is, how fast, and what limits it.
//!
//! It makes no system call and reads no clock. It is given samples of the kernel's counters, and
//! judges only stretches in which there was always something to send.

mod flows;
mod headroom;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::time::{Duration, Instant};

use flows::Flows;
use headroom::Headroom;

use crate::protocol::MAX_EAGER;
use crate::transport::Flow;

/// Samples further apart than this say nothing of the time between.
const LONGEST_GAP: Duration = Duration::from_millis(50);
/// A stretch lasts this long, or two round trips.
const STRETCH: Duration = Duration::from_millis(12);
/// With so much unacknowledged, it is the network that a sender waits for.
const BACKLOG: usize = 96 << 10;
/// A link counts as full once it has carried this much that way. A receiver that stalls looks the
/// same, but takes little.
const PROOF: u64 = 1 << 20;
/// It no longer does after so many samples of traffic that has not filled it.
const DOUBTS: u32 = 150;
/// Bytes a second that a path is taken to carry until it shows more: 10 Gbit/s.
const ASSUMED_RATE: f64 = 1.25e9;
/// A message goes ahead of its buffer if a round trip at this rate would carry it. Larger ones
/// fill the path as they are, with the requests that NCCL keeps open.
const AHEAD_RATE: f64 = 2.5e9;
/// Nearer than this, waiting for the peer costs less than a copy.
const NEAR: Duration = Duration::from_micros(100);
/// From this distance and size on, a message is quicker on a lane. The kernel paces a connection
/// by what it has carried, and the control connection has carried little.
const PACED: (Duration, usize) = (Duration::from_millis(1), 4 << 10);
/// A thread also copies, sends and receives, so the codec gets this part of its time.
const CODEC_SHARE: f64 = 1.0 / 6.0;
/// Past this rate no number of threads makes compression worth its delay.
const FASTEST_FULL: f64 = 5e9;
/// Compression that has proved slower rests for the first time, doubled up to the second.
const REST: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));
/// While compressed traffic does not take the link's known rate, that may have changed. It is then
/// measured again over so many plain stretches, with pauses that double from the first to the second.
const REMEASURE: (u32, Duration, Duration) = (2, Duration::from_secs(1), Duration::from_secs(16));

/// What has happened on the outgoing lanes since the last sample.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// Counters are differences, and the distance is the least of any connection.
    pub flow: Flow,
    /// Large messages were on their way throughout.
    pub busy: bool,
    /// Pieces are waiting for a lane now.
    pub queued: bool,
    /// Lanes that take no more pieces still have some to deliver.
    pub draining: bool,
    /// The bytes of the pieces that lanes have sent, and what those came to on the wire.
    pub payload: u64,
    pub wire: u64,
    pub lanes: usize,
    /// The small messages so far of comms that carry no large ones.
    pub interactive: u64,
}

/// What this host can spend on the session.
#[derive(Clone, Copy)]
pub struct Means {
    /// The lanes that keep its threads busy, and the most that it may have.
    pub usual_lanes: usize,
    pub most_lanes: usize,
    pub threads: f64,
    /// Bytes a second that one of them encodes.
    pub codec_speed: f64,
    /// Bytes a second that the device says it carries. A virtual one may carry any other amount.
    pub port_rate: f64,
}

impl Means {
    /// Below this rate, cores can keep ahead of a link even if they copy and compress.
    fn spare_rate(&self) -> f64 {
        FASTEST_FULL.min(self.threads * self.codec_speed * CODEC_SHARE)
    }
}

/// Sums over busy samples.
#[derive(Clone, Copy, Default)]
struct Stretch {
    time: Duration,
    /// The parts of that time with a backlog, with pieces that no lane had room for, and with either.
    backlogged: Duration,
    blocked: Duration,
    pressed: Duration,
    /// The backlog, in byte-seconds.
    held: f64,
    draining: bool,
    acknowledged: u64,
    packets: u64,
    resent: u64,
    payload: u64,
    wire: u64,
}

impl Stretch {
    fn add(&mut self, time: Duration, sample: &Sample) {
        let backlogged = sample.flow.backlog >= BACKLOG;
        let blocked = sample.queued;
        self.time += time;
        self.draining |= sample.draining;
        self.held += sample.flow.backlog as f64 * time.as_secs_f64();
        self.backlogged += time * backlogged.into();
        self.blocked += time * blocked.into();
        self.pressed += time * (backlogged || blocked).into();
        self.acknowledged += sample.flow.acknowledged;
        self.packets += sample.flow.packets;
        self.resent += sample.flow.resent;
        self.payload += sample.payload;
        self.wire += sample.wire;
    }

    fn is_mostly(&self, part: Duration) -> bool {
        3 * part > 2 * self.time
    }

    /// In bytes a second, on the wire.
    fn rate(&self) -> f64 {
        self.acknowledged as f64 / self.time.as_secs_f64()
    }

    /// For how long a byte stayed with the kernel.
    fn delay(&self) -> f64 {
        self.held / self.acknowledged.max(1) as f64
    }

    fn ratio(&self) -> f64 {
        (self.payload as f64 / self.wire.max(1) as f64).max(1.0)
    }
}

/// A link that the cores could outrun.
#[derive(Clone, Copy, Default)]
struct Full {
    rate: f64,
    /// Samples since it was last seen full, and the stretches in a row that compression has slowed.
    doubts: u32,
    slowed: u32,
    /// The stretches that are yet to go uncompressed, to measure it.
    plain: u32,
    /// When it may next be measured so, and the pause before that.
    pause: Option<(Instant, Duration)>,
}

impl Full {
    fn remeasure(&mut self, now: Instant) {
        if self.pause.is_none_or(|(until, _)| now >= until) {
            let time = (self.pause).map_or(REMEASURE.1, |(_, last)| REMEASURE.2.min(2 * last));
            (self.plain, self.pause) = (REMEASURE.0, Some((now + time, time)));
        }
    }
}

#[derive(Default)]
pub struct Path {
    /// The shortest round trip, which no queue has lengthened.
    distance: Option<Duration>,
    sampled: Option<Instant>,
    stretch: Stretch,
    /// The rate of the last stretch.
    rate: f64,
    /// The bytes of the latest stretches that looked like a full link.
    filled: u64,
    payload_rate: f64,
    full: Option<Full>,
    /// Until when compression rests, and for how long.
    rest: Option<(Instant, Duration)>,
    flows: Flows,
    headroom: Headroom,
}

impl Path {
    pub fn sample(&mut self, now: Instant, sample: &Sample, means: &Means) {
        self.locate(sample.flow.distance);
        self.full.take_if(|full| {
            full.doubts += 1;
            full.doubts > DOUBTS
        });
        let time = (self.sampled.replace(now)).map(|last| now.saturating_duration_since(last));
        let Some(time) = time.filter(|&time| sample.busy && time <= LONGEST_GAP) else {
            self.headroom.update(now, sample.interactive, None);
            return;
        };
        self.stretch.add(time, sample);
        if self.stretch.time >= STRETCH.max(2 * self.distance()) {
            let stretch = std::mem::take(&mut self.stretch);
            let held_back = self.limit().is_some();
            let rate = self
                .full
                .filter(|_| self.flows.is_settled())
                .map(|it| it.rate);
            (self.headroom).update(now, sample.interactive, rate);
            if held_back {
                self.full.iter_mut().for_each(|full| full.doubts = 0);
                return;
            }
            self.judge(now, &stretch, means);
            let start = self.first_lanes(means);
            (self.flows).judge(now, &stretch, self.distance(), (start, sample.lanes), means);
        }
    }

    fn judge(&mut self, now: Instant, stretch: &Stretch, means: &Means) {
        let rate = stretch.rate();
        self.payload_rate += (rate * stretch.ratio() - self.payload_rate) / 4.0;
        // A link that carries nothing has failed, which is another matter.
        let filled = stretch.is_mostly(stretch.backlogged) && rate > 0.0;
        let filled = filled && rate < means.spare_rate();
        let proven = filled && self.filled >= PROOF;
        self.rate = rate;
        self.filled = if filled {
            self.filled + stretch.acknowledged
        } else {
            0
        };
        let Some(full) = &mut self.full else {
            self.full = proven.then_some(Full {
                rate,
                ..Full::default()
            });
            return;
        };
        if filled {
            full.doubts = 0;
        }
        let compressed = stretch.ratio() > 1.02;
        if compressed && !(0.8..1.15).contains(&(rate / full.rate)) {
            full.remeasure(now);
        }
        let measured = !compressed && full.plain > 0;
        full.plain -= u32::from(measured);
        if filled && (!compressed || rate > full.rate) {
            full.rate += (rate - full.rate) / 4.0;
        }
        if compressed && stretch.is_mostly(stretch.pressed) {
            let slowed = rate * stretch.ratio() < 0.95 * full.rate;
            full.slowed = if slowed { full.slowed + 1 } else { 0 };
        }
        if full.slowed >= 4 {
            // The cores of one end are the limit now, or else the link has become slower.
            let recent = self
                .rest
                .filter(|&(end, last)| now < end + 4 * last + 10 * REST.0);
            let time = recent.map_or(REST.0, |(_, last)| REST.1.min(2 * last));
            (self.rest, full.slowed) = (Some((now + time, time)), 0);
        }
        if rate > if measured { 1.0 } else { 1.2 } * means.spare_rate() {
            self.full = None;
        }
    }

    /// Takes note of some connection's shortest round trip.
    pub fn locate(&mut self, distance: Option<Duration>) {
        self.distance = self.distance.into_iter().chain(distance).min();
    }

    pub fn forget_traffic(&mut self) {
        *self = Self {
            distance: self.distance,
            ..Self::default()
        };
    }

    pub fn distance(&self) -> Duration {
        self.distance.unwrap_or_default()
    }

    /// The bytes a second that large messages are held to.
    pub fn limit(&self) -> Option<f64> {
        self.headroom.limit()
    }

    /// Whether it is so far that the kernel spreads each connection's packets over time.
    pub fn is_paced(&self) -> bool {
        self.distance() >= PACED.0
    }

    /// The bytes that fill it.
    pub fn in_flight(&self) -> usize {
        (ASSUMED_RATE.max(self.rate) * self.distance().as_secs_f64()) as usize
    }

    /// The sizes of the messages that should go on lanes without waiting for the peer. On a full
    /// link any reply queues behind the bytes in flight.
    pub fn ahead(&self, has_lanes: bool) -> Range<usize> {
        let distance = self.distance();
        let largest = match distance {
            _ if self.full.is_some() => usize::MAX,
            _ if distance < NEAR => 0,
            _ => (AHEAD_RATE * distance.as_secs_f64()) as usize,
        };
        match has_lanes && self.is_paced() {
            true => PACED.1..largest,
            false => MAX_EAGER + 1..largest,
        }
    }

    /// How many bytes must be on their way for compression to gain more than its first block
    /// takes. `None` if it gains nothing.
    pub fn compress_from(&self, now: Instant, means: &Means) -> Option<usize> {
        let rests = self.rest.is_some_and(|(until, _)| now < until);
        let full = self.full.filter(|full| !rests && full.plain == 0)?;
        let blocks = 8.0 * full.rate / means.codec_speed;
        Some((blocks * rustnet_codec::MAX_BLOCK as f64) as usize)
    }

    fn first_lanes(&self, means: &Means) -> usize {
        let in_flight = ASSUMED_RATE * self.distance().as_secs_f64();
        flows::to_hold(in_flight).max(means.usual_lanes)
    }

    /// How many lanes should take pieces, and how many should stay open.
    pub fn lanes(&self, means: &Means) -> (usize, usize) {
        let start = self.first_lanes(means);
        let (used, kept) = self.flows.count().unwrap_or((start, start));
        let used = used.max(flows::to_carry(self.payload_rate).min(means.usual_lanes));
        let kept = kept.max(means.usual_lanes);
        (used.min(means.most_lanes), kept.min(means.most_lanes))
    }
}
