//! Connections in memory, which retransmit, time out and keep alive as a kernel's do, and fail in
//! every way that a link may. Each has one burst on its way at a time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;

use super::topology::{FABRIC_PORT, PACKET, Port, Topology};
use crate::protocol::blocks::{Ledger, key};
use crate::sys::lock;
use crate::transport::LinkStatus;
use crate::transport::tcp::Reading;

const FIRST_RETRY: u64 = 200_000;
const KEEPALIVE: u64 = 3_000_000;
/// A closed window counts as silent once it has not been probed for this long.
const CLOSED_WINDOW: u64 = 4_000_000;
pub const NEVER: u64 = u64::MAX;

/// How often each thing worth testing has happened.
pub type Tally = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Debug)]
enum Damage {
    /// This end fails at once. The other learns when it next sends.
    Reset(usize),
    /// Likewise, but in its next `send`, whose bytes go out all the same.
    FailSend(usize),
    /// Its packets are dropped for so long.
    Stall(u64),
    /// Bytes move, but no write completes before the connection stalls for good.
    LoseCompletions,
}

pub enum Item {
    Copied(Vec<u8>),
    /// Read only when the other end takes it, as spliced pages are.
    Lent(usize),
    Write {
        from: usize,
        to: usize,
        key: u64,
        label: Option<u32>,
    },
    /// What is left of a labelled write once it has landed. It has no bytes.
    Arrival(u32, usize),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// It sends when it is due: bytes, a probe, or what was lost.
    #[default]
    Idle,
    Sending(usize),
    /// The answer is on its way: an acknowledgement, or if `true` a reset.
    Answering(bool),
}

/// One end of a connection, and what it has sent. Each item has the part of it that is left.
#[derive(Default)]
pub struct End {
    pub port: Port,
    /// What the poller would report, once somebody has the end.
    pub token: Option<u64>,
    /// The fabric device, if it can write directly.
    pub device: Option<usize>,
    pub open: bool,
    pub dropped: bool,
    /// It was destroyed here, or the other end has answered with a reset.
    pub destroyed: bool,
    pub refused: bool,
    pub fails_send: bool,

    pub items: VecDeque<(Item, Range<usize>)>,
    /// Bytes at the front that can be read, and bytes behind them, those of writes included.
    pub arrived: usize,
    pub travelling: usize,
    /// The last so many are still in the link, until it is flushed.
    pub unflushed: usize,
    pub taken: usize,
    pub posted: u64,
    pub landed: u64,
    pub completed: u64,
    /// The other end has been told that no more will come.
    pub ended: bool,

    stage: Stage,
    due: u64,
    sent_at: u64,
    /// Since when an acknowledgement is owed, and the time-outs since.
    owed: Option<u64>,
    timeouts: u32,
    closed_probes: u32,
    heard: u64,
    delivered: u64,
    counters: Reading,
}

#[derive(Default)]
pub struct Wire {
    /// The dialler's is first.
    pub ends: [End; 2],
    stall: Range<u64>,
    /// Strikes after so many more bytes.
    fuse: Option<(usize, Damage)>,
    loses_completions: bool,
    /// The first bytes from the dialler, and whether they were only overheard.
    pub tape: Vec<u8>,
    pub replayed: bool,
}

/// What a rank's kernel has for it.
#[derive(Default)]
pub struct Inbox {
    pub dead: bool,
    pub unaccepted: Vec<usize>,
    pub signalled: Vec<u64>,
    /// Something has arrived or moved.
    pub stirred: bool,
}

pub struct Network {
    pub now: u64,
    pub topology: Topology,
    pub inboxes: Vec<Inbox>,
    pub ledger: Ledger,
    pub tally: Tally,
    pub rng: Rng,
    pub wires: Vec<Wire>,
    live: Vec<usize>,
    /// What a link holds at most, half of it at each end.
    pub room: usize,
    /// Whether links keep bytes back until a later flush.
    pub buffering: bool,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Network>>);

impl Shared {
    pub fn new(mut rng: Rng, ranks: usize, room: usize) -> Self {
        let (ledger, tally, wires, live) = Default::default();
        Self(Arc::new(Mutex::new(Network {
            now: 0,
            topology: Topology::new(&mut rng, ranks),
            inboxes: (0..ranks).map(|_| Inbox::default()).collect(),
            buffering: false,
            ledger,
            tally,
            rng,
            wires,
            live,
            room,
        })))
    }

    pub fn get(&self) -> MutexGuard<'_, Network> {
        lock(&self.0)
    }

    pub fn count(&self, what: &'static str) {
        self.get().count(what);
    }
}

impl End {
    pub fn is_at_arrival(&self) -> bool {
        matches!(self.items.front(), Some((Item::Arrival(..), _)))
    }

    fn is_fabric(&self) -> bool {
        self.port.1 == FABRIC_PORT
    }

    /// Has it send at once, unless it waits for an answer or a time-out.
    pub fn kick(&mut self, now: u64) {
        if self.open && self.owed.is_none() && !(self.destroyed || self.refused) {
            self.due = now;
        }
    }
}

impl Network {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// A TCP connection starts to connect at once, and a fabric's waits for its other half.
    pub fn lay(&mut self, ports: [Port; 2]) -> usize {
        let end = |port| End {
            port,
            due: NEVER,
            heard: self.now,
            ..End::default()
        };
        let mut ends = ports.map(end);
        if !ends[0].is_fabric() {
            ends[0].due = self.now;
        }
        self.live.push(self.wires.len());
        self.wires.push(Wire {
            ends,
            ..Wire::default()
        });
        self.wires.len() - 1
    }

    pub fn read(&self, wire: usize, side: usize) -> Reading {
        let (end, now) = (&self.wires[wire].ends[side], self.now);
        let window_closed = end.closed_probes > 0;
        let silent_for = match end.owed {
            Some(since) if end.is_fabric() || end.timeouts > 1 => now - since,
            Some(since) if end.timeouts == 1 && now - since > FIRST_RETRY => now - since,
            // A write whose completion is lost stays owed.
            _ if end.completed < end.landed => now - end.heard,
            _ if window_closed => (now - end.heard).saturating_sub(CLOSED_WINDOW),
            _ => 0,
        };
        let status = LinkStatus {
            silent_for: Duration::from_micros(silent_for),
            ..end.counters.status.clone()
        };
        Reading {
            status,
            unheard: Duration::from_micros(now - end.heard),
            window_closed,
            ..end.counters
        }
    }

    /// Damages some connection, now or at a random byte to come. Returns whether there was one.
    pub fn harm(&mut self) -> bool {
        let Some(&id) = self.rng.choice(&self.live) else {
            return false;
        };
        let ends = &self.wires[id].ends;
        let damage = match self.rng.u8(..8) {
            0 if ends[0].device.is_some() => Damage::LoseCompletions,
            1 if self.rng.bool() => Damage::FailSend(self.rng.usize(..2)),
            0..5 => Damage::Reset(self.rng.usize(..2)),
            5 => Damage::Stall(NEVER),
            _ => Damage::Stall(self.rng.u64(..1_500_000)),
        };
        match ends[0].travelling + ends[1].travelling {
            0 => self.strike(id, damage),
            bytes => self.wires[id].fuse = Some((self.rng.usize(..bytes), damage)),
        }
        true
    }

    fn strike(&mut self, id: usize, damage: Damage) {
        let wire = &mut self.wires[id];
        let what = match damage {
            Damage::Reset(side) => {
                self.destroy(id, side);
                "resets"
            }
            Damage::FailSend(side) => return wire.ends[side].fails_send = true,
            Damage::Stall(time) => {
                wire.stall = self.now..self.now.saturating_add(time).max(wire.stall.end);
                "stalls"
            }
            Damage::LoseCompletions => {
                wire.loses_completions = true;
                wire.stall = self.now + self.rng.u64(..6 * self.topology.delay)..NEVER;
                "links that lost their completions"
            }
        };
        self.count(what);
    }

    /// The other end is mostly told, and otherwise finds out.
    pub fn destroy(&mut self, id: usize, side: usize) {
        let (ends, told) = (&mut self.wires[id].ends, self.rng.u8(..4) > 0);
        (ends[side].destroyed, ends[side].due) = (true, NEVER);
        if told {
            ends[1 - side].kick(self.now);
        }
        self.signal(id, side);
    }

    /// Ends a process. Its kernel resets what it had open.
    pub fn kill(&mut self, rank: usize) {
        self.inboxes[rank].dead = true;
        for (id, side) in self
            .live
            .clone()
            .into_iter()
            .flat_map(|id| [(id, 0), (id, 1)])
        {
            if self.wires[id].ends[side].port.0 == rank {
                self.destroy(id, side);
                self.wires[id].ends[1 - side].kick(self.now);
            }
        }
    }

    fn signal(&mut self, id: usize, side: usize) {
        let end = &self.wires[id].ends[side];
        let inbox = &mut self.inboxes[end.port.0];
        inbox.signalled.extend(end.token);
        inbox.stirred = true;
    }

    /// Runs the kernels until a rank has news, or `limit` has come.
    pub fn run(&mut self, limit: u64) {
        let gone = |[a, b]: &[End; 2]| a.dropped && (b.dropped || !b.open);
        self.live.retain(|&id| !gone(&self.wires[id].ends));
        while !self.inboxes.iter().any(|inbox| inbox.stirred) {
            let mut next = (NEVER, 0, 0);
            for &id in &self.live {
                let [a, b] = &self.wires[id].ends;
                if a.due < next.0 || b.due < next.0 {
                    next = if a.due <= b.due {
                        (a.due, id, 0)
                    } else {
                        (b.due, id, 1)
                    };
                }
            }
            self.now = self.now.max(next.0.min(limit));
            if next.0 > limit {
                return;
            }
            match self.wires[next.1].ends[next.2].stage {
                Stage::Idle => self.transmit(next.1, next.2),
                Stage::Sending(bytes) => self.arrive(next.1, next.2, bytes),
                Stage::Answering(reset) => self.hear(next.1, next.2, reset),
            }
        }
    }

    /// How many of the first `packets` from `side` get through, and when.
    fn carry(&mut self, id: usize, side: usize, packets: usize, spared: bool) -> (usize, u64) {
        let wire = &self.wires[id];
        if wire.stall.contains(&self.now) {
            return (0, self.now);
        }
        let ports = [wire.ends[side].port, wire.ends[1 - side].port];
        (self.topology).carry(ports, packets, spared, self.now, &mut self.rng)
    }

    fn transmit(&mut self, id: usize, side: usize) {
        let end = &mut self.wires[id].ends[side];
        let ready = end.travelling - end.unflushed;
        let window = match end.is_fabric() {
            true => ready,
            false => (self.room / 2).saturating_sub(end.arrived),
        };
        let bytes = some(&mut self.rng, ready.min(window));
        end.closed_probes = if ready > 0 && bytes == 0 {
            end.closed_probes + 1
        } else {
            0
        };
        end.owed.get_or_insert(self.now);
        end.sent_at = self.now;
        let (packets, timeouts) = (bytes.div_ceil(PACKET), end.timeouts);
        let (through, at) = self.carry(id, side, packets.max(1), timeouts > 3);
        // A port whose queue is only full of our own bursts slows them, and drops nothing.
        let lost = through < packets
            && self
                .topology
                .loses(self.wires[id].ends[1 - side].port, self.now);
        let end = &mut self.wires[id].ends[side];
        end.counters.packets += (packets.min(through + usize::from(lost))) as u64;
        end.counters.status.retransmissions += u64::from(lost || through == 0);
        match through {
            0 if timeouts > 0 || packets < 4 => self.time_out(id, side),
            _ => (end.stage, end.due) = (Stage::Sending(bytes.min(through * PACKET)), at),
        }
    }

    fn time_out(&mut self, id: usize, side: usize) {
        let end = &mut self.wires[id].ends[side];
        let round_trip = end.counters.status.round_trip.unwrap_or_default();
        let wait = match end.open {
            true => (FIRST_RETRY + round_trip.as_micros() as u64) << end.timeouts.min(9),
            false => 1_000_000,
        };
        (end.stage, end.due, end.timeouts) = (Stage::Idle, end.sent_at + wait, end.timeouts + 1);
        if end.dropped && end.timeouts > 4 {
            (end.destroyed, end.due) = (true, NEVER);
        }
    }

    fn arrive(&mut self, id: usize, side: usize, bytes: usize) {
        let wire = &mut self.wires[id];
        let (near, far) = (&wire.ends[side], &wire.ends[1 - side]);
        let (inbox, connecting) = (&mut self.inboxes[far.port.0], !near.open);
        // Nothing reaches memory through a link that has been dropped.
        let withdrawn = near.is_fabric() && near.dropped;
        let closed = far.destroyed || (far.dropped && (far.ended || far.is_fabric()));
        let walled = connecting && self.topology.refuses([near.port, far.port], self.now);
        let (reset, spared) = (closed || inbox.dead || walled, near.timeouts > 3);
        if withdrawn {
            wire.ends[side].due = NEVER;
            return;
        }
        if !reset && !connecting {
            let far = &mut wire.ends[1 - side];
            if !std::mem::replace(&mut far.open, true) {
                inbox.unaccepted.push(id);
                inbox.stirred = true;
                far.due = self.now + KEEPALIVE;
            }
            self.deliver(id, side, bytes);
        }
        if self.wires[id].ends[side].destroyed {
            return;
        }
        match self.carry(id, 1 - side, 1, spared) {
            (0, _) => self.time_out(id, side),
            (_, at) => {
                let end = &mut self.wires[id].ends[side];
                (end.stage, end.due) = (Stage::Answering(reset), at);
            }
        }
    }

    fn hear(&mut self, id: usize, side: usize, reset: bool) {
        let (wire, now) = (&mut self.wires[id], self.now);
        let end = &mut wire.ends[side];
        let news = reset || !end.open || end.counters.acknowledged < end.delivered;
        let (sample, counters) = (Duration::from_micros(now - end.sent_at), &mut end.counters);
        let smoothed = counters.status.round_trip.map(|old| (3 * old + sample) / 4);
        counters.status.round_trip = smoothed.or(Some(sample));
        counters.distance = Some(counters.distance.map_or(sample, |old| old.min(sample)));
        counters.acknowledged = end.delivered;
        (end.stage, end.owed, end.timeouts, end.heard) = (Stage::Idle, None, 0, now);
        (end.refused, end.open) = (reset, end.open || !reset);
        if !wire.loses_completions {
            end.completed = end.landed;
        }
        let closed = end.closed_probes > 0 && end.arrived >= self.room / 2;
        end.due = match end.travelling > end.unflushed {
            _ if reset || end.ended => NEVER,
            true if closed => now + (FIRST_RETRY << end.closed_probes.min(9)),
            false if !end.dropped && end.is_fabric() => NEVER,
            false if !end.dropped => now + KEEPALIVE,
            _ => now,
        };
        if news {
            self.signal(id, side);
        }
    }

    /// Hands over `bytes`, or as many as come before some damage.
    pub fn deliver(&mut self, id: usize, side: usize, mut bytes: usize) {
        let wire = &mut self.wires[id];
        let far_device = wire.ends[1 - side].device;
        let flow = &mut wire.ends[side];
        if let Some((left, _)) = &mut wire.fuse {
            bytes = bytes.min(*left);
            *left -= bytes;
        }
        flow.travelling -= bytes;
        flow.delivered += bytes as u64;
        let (mut index, mut skip, mut budget) = (0, flow.arrived, bytes);
        while budget > 0 {
            let (item, left) = &mut flow.items[index];
            if let Item::Write {
                from,
                to,
                key: given,
                label,
            } = *item
            {
                let (start, len) = (left.start, budget.min(left.len()));
                self.ledger.holder(from + start..from + start + len);
                let buffer = self.ledger.check_landing(to, left.end);
                assert_eq!(
                    given,
                    key(far_device.unwrap(), buffer),
                    "a write had another device's key"
                );
                // SAFETY: the ledger has both ranges, in different buffers.
                unsafe {
                    std::ptr::copy_nonoverlapping(
                        (from + start) as *const u8,
                        (to + start) as *mut u8,
                        len,
                    )
                };
                (left.start, budget) = (start + len, budget - len);
                if left.start == left.end {
                    let size = left.end;
                    flow.items.remove(index);
                    if let Some(label) = label {
                        flow.items.insert(index, (Item::Arrival(label, size), 0..0));
                        index += 1;
                    }
                    flow.landed += 1;
                }
            } else {
                let known = skip.min(left.len());
                let len = budget.min(left.len() - known);
                (skip, budget, index) = (skip - known, budget - len, index + 1);
                flow.arrived += len;
            }
        }
        flow.ended = flow.dropped && flow.travelling == flow.unflushed;
        if bytes > 0 || flow.ended {
            self.signal(id, 1 - side);
        }
        if let Some((_, damage)) = self.wires[id].fuse.take_if(|fuse| fuse.0 == 0) {
            self.count("cuts in mid-stream");
            self.strike(id, damage);
        }
    }
}

/// All of `most` as a rule, but often enough any part of it.
pub fn some(rng: &mut Rng, most: usize) -> usize {
    if most > 0 && rng.u8(..4) == 0 {
        rng.usize(1..=most)
    } else {
        most
    }
}
