//! The hosts' ports, with their rates, delays and queues, and the faults that strike them.
//! Times are in microseconds.

use std::ops::Range;

use fastrand::Rng;

/// Short, so that a few bytes make enough packets for loss to be measured.
pub const PACKET: usize = 256;
/// A host's two NICs come before it.
pub const FABRIC_PORT: usize = 2;

/// A rank, and one of its ports.
pub type Port = (usize, usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Everything is dropped on the way in, and on the way out.
    Drops(bool, bool),
    /// So many in a hundred packets are, on the way in.
    Loses(u8),
    /// A firewall refuses new connections, in both directions.
    Refuses,
    /// Others keep its queue full, so that it drops so many in a hundred.
    Crowded(u8),
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub port: Port,
    pub trouble: Trouble,
    pub time: Range<u64>,
}

#[derive(Debug)]
pub struct Topology {
    /// One way, and in bytes a microsecond.
    pub delay: u64,
    rate: u64,
    /// The longest wait in a port's queue, and when each port will have emptied it.
    pub queue: u64,
    busy_until: Vec<[u64; 3]>,
    pub longest_wait: u64,
    pub faults: Vec<Fault>,
    /// Bursts in a row that a full queue has dropped whole.
    starved: u32,
}

impl Topology {
    pub fn new(rng: &mut Rng, ranks: usize) -> Self {
        Self {
            delay: [10, 100, 100, 1000, 10_000, 50_000][rng.usize(..6)],
            rate: [12, 125, 1250][rng.usize(..3)],
            queue: [5000, 20_000, 100_000][rng.usize(..3)],
            busy_until: vec![[0; 3]; ranks],
            longest_wait: 0,
            faults: Vec::new(),
            starved: 0,
        }
    }

    fn troubles(&self, port: Port, now: u64) -> impl Iterator<Item = Trouble> {
        let active = move |fault: &&Fault| fault.port == port && fault.time.contains(&now);
        self.faults.iter().filter(active).map(|fault| fault.trouble)
    }

    /// Whether packets to `port` may be lost.
    pub fn loses(&self, port: Port, now: u64) -> bool {
        self.troubles(port, now).any(|it| it != Trouble::Refuses)
    }

    pub fn refuses(&self, ports: [Port; 2], now: u64) -> bool {
        (ports.iter()).any(|&port| self.troubles(port, now).any(|it| it == Trouble::Refuses))
    }

    /// Sends a burst. Returns how many of its first `packets` get through, and when. With `spared`,
    /// a queue drops none, as nothing could tell a flow that it starves for ever from a broken one.
    pub fn carry(
        &mut self,
        [from, to]: [Port; 2],
        packets: usize,
        spared: bool,
        now: u64,
        rng: &mut Rng,
    ) -> (usize, u64) {
        let mut wait = self.busy_until[to.0][to.1].saturating_sub(now);
        let (mut loss, mut overflow) = (0, 0);
        for trouble in self.troubles(to, now) {
            match trouble {
                Trouble::Drops(true, _) => return (0, now),
                Trouble::Loses(percent) => loss = percent,
                Trouble::Crowded(percent) => (overflow, wait) = (percent, self.queue),
                _ => {}
            }
        }
        if (self.troubles(from, now)).any(|it| matches!(it, Trouble::Drops(_, true))) {
            return (0, now);
        }
        let spared = spared || self.starved >= 3;
        let odds = loss.max(if spared { 0 } else { overflow });
        let room = (self.queue.saturating_sub(wait) * self.rate) as usize / PACKET;
        let fitting = if overflow > 0 {
            packets
        } else {
            packets.min(room.max(1))
        };
        let through = match odds {
            0 => fitting,
            _ => (0..fitting).take_while(|_| rng.u8(..100) >= odds).count(),
        };
        if overflow > 0 {
            self.starved = if through == 0 { self.starved + 1 } else { 0 };
        }
        let sent = now + wait.min(self.queue) + (through * PACKET) as u64 / self.rate;
        self.longest_wait = self.longest_wait.max(sent - now);
        if overflow == 0 {
            self.busy_until[to.0][to.1] = sent;
        }
        (through, sent + self.delay)
    }
}
