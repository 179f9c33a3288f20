//! One schedule: its ranks, what befalls them, and what must be true of it.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use fastrand::Rng;

use super::callers::Callers;
use super::link::{Host, Plug, address};
use super::plan::{self, Fate};
use super::rank::{Rank, Site};
use super::topology::{FABRIC_PORT, Fault, Trouble};
use super::wire::{NEVER, Shared, Tally};
use crate::Error;
use crate::events::Level;
use crate::protocol::bulk::{Cut, Way};
use crate::protocol::frame::MAX_FRAME;
use crate::protocol::{LINE, REPLAY_LIMIT};
use crate::session::Ending;
use crate::settings::{Compress, Settings};
use crate::sys::lock;

const SECOND: u64 = 1_000_000;
/// Many times what the longest schedule takes.
const DEADLINE: u64 = 400 * SECOND;
/// A rank with nothing to do is woken up to this late, as by a busy host.
const LATENESS: u64 = 45_000;
/// Round trips until a comm is open, on TCP and on a fabric, and the time that threads may add.
const SET_UP: ([u64; 2], u64) = ([12, 28], 30_000);
/// What a race adds: round trips, and dials.
const RACE: (u64, u64) = (80, 20);

/// What the log says, and what is counted for it.
const LINES: [(&str, &str); 8] = [
    ("reconnected to", "recoveries"),
    ("in mid-transfer", "fences"),
    ("now takes", "failovers"),
    ("% of its packets", "failovers for loss"),
    ("is back on", "fail-backs"),
    ("falling back", "falls back to TCP"),
    ("went silent", "silent fabric links"),
    ("holds no handle", "strangers refused"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Story {
    /// Nothing happens to anybody.
    Calm,
    /// No fault either: processes are stopped, and others' traffic fills a port's queue.
    Stopped,
    Crowded,
    /// Connections are damaged at random bytes, among short troubles of all other kinds.
    Chaos,
    /// One port of rank 0 has a trouble, and perhaps the other a short one.
    BadPort,
    /// Rank 0 is killed, or cut off for good.
    Killed,
    CutOff,
}

pub struct World {
    story: Story,
    site: Site,
    rng: Rng,
    network: Shared,
    ranks: Vec<Rank>,
    comms: Vec<Callers>,
    now: u64,
    /// About a third of a round trip.
    tick: u64,
    faults_left: u32,
    next_fault: u64,
    /// When all that passes has passed, and the interface that rank 0 should then be using.
    healed: u64,
    /// A port loses some of its packets for good.
    lossy: bool,
    best_route: &'static str,
    /// Without the timer that flushes what is batched, no request may wait for it either.
    timed_flush: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let story = match rng.u8(..100) {
            0..8 => Story::Calm,
            8..16 => Story::Stopped,
            16..18 => Story::Crowded,
            18..23 => Story::BadPort,
            23..26 => Story::Killed,
            26..28 => Story::CutOff,
            _ => Story::Chaos,
        };
        let count = if rng.u8(..12) == 0 {
            rng.usize(3..=8)
        } else {
            2
        };
        let (plans, roomy) = plan::draw(&mut rng, count, story);
        let rooms = [4 << 10, 24 << 10, 256 << 10, 256 << 10];
        let room = if roomy {
            1 << 20
        } else {
            rooms[rng.usize(..4)]
        };
        let network = Shared::new(rng.fork(), count, room);
        network.get().buffering = story == Story::Chaos && rng.u8(..3) == 0;
        let settings = Settings {
            cores: Some(2),
            // Key exchanges are slow in a debug build.
            key: (rng.u16(..400) == 0).then_some([3; 32]),
            memory: 1 << [20, 23, 28, 28][rng.usize(..4)],
            flows: (rng.u8(..8) == 0).then(|| rng.usize(1..6)),
            compress: (rng.u8(..4) == 0).then_some(Compress::On),
            ..Settings::default()
        };
        let mut site = Site {
            uneven: false,
            settings: Arc::new(settings),
            nics: if story == Story::BadPort {
                2
            } else {
                rng.usize(1..=2)
            },
            fabric: story != Story::Crowded && rng.u8(..4) == 0,
            gpu: plans[0].gpu.0,
            start: Instant::now(),
        };
        let plain = !(site.fabric || matches!(story, Story::BadPort | Story::Crowded));
        site.uneven = plain && site.nics == 2 && rng.u8(..6) == 0;
        let best_route = if site.uneven { "eth1" } else { "eth0" };
        let (one_sided, links_per_device) = (rng.u8(..8) > 0, rng.usize(1..=3));
        let rank = |rank| {
            let host = Host {
                network: network.clone(),
                rank,
                lanes: story != Story::Chaos || rng.u8(..6) > 0,
                one_sided,
                links_per_device,
            };
            let least = if roomy { 32 << 10 } else { LINE << rng.u8(..4) };
            let (shares, sizes) = (rng.usize(1..6), (least, 256 << 10));
            Rank::new(
                &site,
                host,
                Cut {
                    shares,
                    sizes,
                    paced: shares % 2 == 0,
                },
                &mut rng,
            )
        };
        let mut ranks: Vec<_> = (0..count).map(rank).collect();
        let tick = (2 * network.get().topology.delay / 3).max(20);
        let callers = |mut plan: plan::Plan| {
            // Traffic that is paced must last for as many round trips on a far path.
            plan.pace = plan.pace.max(12 * tick * plan.pace.min(1));
            let receiver = &mut ranks[plan.to];
            Callers::new(plan, receiver, &network, tick, rng.fork())
        };
        let comms = plans.into_iter().map(callers).collect();
        let faults_left = match story {
            Story::Calm => 0,
            Story::Chaos => rng.u32(1..8),
            Story::Stopped => rng.u32(1..4),
            _ => 1,
        };
        // A queue that is older than the connection cannot be told from distance.
        let lead_in = u64::from(story == Story::Crowded) * (40 * tick + SET_UP.1);
        Self {
            story,
            site,
            network,
            ranks,
            comms,
            now: 0,
            tick,
            faults_left,
            next_fault: tick * rng.u64(1..80) + lead_in,
            healed: 0,
            lossy: false,
            best_route,
            timed_flush: story != Story::Chaos || rng.bool(),
            rng,
        }
    }

    pub fn run(&mut self) -> Tally {
        let (mut settled, mut over, mut turns) = (false, 0, 0);
        while !self.is_over() {
            assert!(
                self.now < DEADLINE,
                "it never ends, or never on the best path"
            );
            turns += 1;
            assert!(turns < 200_000, "it spins");
            if self.faults_left > 0 && self.now >= self.next_fault {
                self.faults_left -= 1;
                self.disturb();
                let pace = [3, 15, 60][self.rng.usize(..3)];
                self.next_fault = self.now + self.rng.u64(..self.tick * pace);
            }
            if !settled
                && self.faults_left == 0
                && self.now >= self.healed
                && (self.is_on_best_path() || self.has_missed_loss())
            {
                settled = true;
                self.comms
                    .iter_mut()
                    .for_each(|comm| comm.plan.lingers = false);
                self.ranks.iter_mut().for_each(|rank| rank.due = self.now);
            }
            let mut next = if self.faults_left > 0 {
                self.next_fault
            } else {
                DEADLINE
            };
            (0..self.ranks.len()).for_each(|rank| next = next.min(self.step(rank)));
            // Some comms wait for others to close.
            let count = self.comms.iter().filter(|comm| comm.is_over()).count();
            if std::mem::replace(&mut over, count) < count {
                next = next.min(self.now + 1);
                self.ranks.iter_mut().for_each(|rank| rank.due = next);
            }
            let mut network = self.network.get();
            network.run(next);
            self.now = network.now;
        }
        self.check();
        std::mem::take(&mut self.network.get().tally)
    }

    fn is_over(&self) -> bool {
        self.comms.iter().all(Callers::is_over)
            && (self.ranks.iter()).all(|rank| rank.directory.sessions().is_empty())
    }

    fn is_doomed(&self, ranks: [usize; 2]) -> bool {
        matches!(self.story, Story::Killed | Story::CutOff) && ranks.contains(&0)
    }

    /// Whether the comm that lingers, which is rank 0's, has its traffic where it should be.
    fn is_on_best_path(&self) -> bool {
        let Some(session) = self.comms.iter().find_map(Callers::lingering) else {
            return self.comms.iter().all(|comm| !comm.plan.lingers);
        };
        let seen = &session.lock().observed;
        match self.site.fabric {
            _ if self.is_doomed([0; 2]) => false,
            true => !["", "tcp"].contains(&seen.transport),
            false => seen.transport == "tcp" && seen.route.starts_with(self.best_route),
        }
    }

    /// Light traffic can end before its losses prove anything. That may happen only seldom.
    fn has_missed_loss(&self) -> bool {
        let missed = self.lossy && self.now >= DEADLINE / 10 * 9;
        if missed {
            self.network.count(super::MISSED);
        }
        missed
    }

    fn trouble(&mut self, port: (usize, usize), trouble: Trouble, after: u64, lasting: u64) {
        self.lossy |= lasting == NEVER && matches!(trouble, Trouble::Loses(15));
        let time = self.now + after..(self.now + after).saturating_add(lasting);
        if lasting != NEVER {
            self.healed = self.healed.max(time.end);
        }
        let fault = Fault {
            port,
            trouble,
            time,
        };
        self.network.get().topology.faults.push(fault);
    }

    fn stop(&mut self, longest: u64) {
        let time = self.rng.u64(..longest);
        let (one, all) = (self.rng.usize(..self.ranks.len()), self.rng.u8(..3) == 0);
        for rank in self.ranks.iter_mut().filter(|it| all || it.number == one) {
            // A whole job may stand for longer than the time-out, but nothing says that one rank may.
            let until = self.now + if all { 5 * time } else { time } + self.rng.u64(..50_000);
            rank.stopped_until = rank.stopped_until.max(until);
        }
        self.network.count("stopped processes");
    }

    fn disturb(&mut self) {
        let (rank, nic) = (
            self.rng.usize(..self.ranks.len()),
            self.rng.usize(..self.site.nics),
        );
        let ways = [(true, true), (true, false), (false, true)][self.rng.usize(..3)];
        let (drops, short) = (Trouble::Drops(ways.0, ways.1), self.rng.u64(..2 * SECOND));
        match (self.story, self.rng.u8(..64)) {
            (Story::Calm, _) => {}
            (Story::Stopped, pick) => self.stop(if pick < 32 { 2 * SECOND } else { 25 * SECOND }),
            (Story::Crowded, pick) => {
                self.trouble((0, 0), Trouble::Crowded(5 + pick / 4), 0, 4 * SECOND)
            }
            (Story::Killed, _) => {
                self.network.get().kill(0);
                self.ranks[0].work.end_all(&Error::remote("killed"));
                self.healed = self.now;
            }
            (Story::CutOff, _) => {
                (0..=FABRIC_PORT).for_each(|at| self.trouble((0, at), drops, 0, NEVER))
            }
            (Story::BadPort, pick) => {
                let lasting = [NEVER, 2 * short + 3 * SECOND][self.rng.usize(..2)];
                // A connection that is made in time outlives a firewall that refuses new ones.
                self.best_route = match pick {
                    _ if lasting != NEVER => "eth0",
                    0..44 => "eth1",
                    _ => "eth",
                };
                self.healed = self.now + 5 * SECOND;
                match pick {
                    _ if self.site.fabric => self.trouble((0, FABRIC_PORT), drops, 0, 2 * short),
                    0..20 => self.trouble((0, 0), Trouble::Loses(15), 0, lasting),
                    20..44 => self.trouble((0, 0), drops, 0, lasting),
                    _ => {
                        self.trouble((0, 0), Trouble::Refuses, 0, lasting);
                        self.trouble((0, 1), drops, short / 2, 2 * SECOND);
                        let sessions = self.ranks[0].directory.sessions();
                        (sessions.iter())
                            .for_each(|it| it.lock().lose_links(Error::remote("reset")));
                    }
                }
            }
            (Story::Chaos, 0..3) => {
                let mut network = self.network.get();
                let count = network.wires.len();
                let Some(old) = network.wires.get(self.rng.usize(..count.max(1))) else {
                    return;
                };
                let (tape, ports) = (old.tape.clone(), old.ends.each_ref().map(|end| end.port));
                if ports[0].1 != FABRIC_PORT {
                    let wire = network.lay(ports);
                    (
                        network.wires[wire].replayed,
                        network.wires[wire].ends[0].open,
                    ) = (true, true);
                    drop(network);
                    let _ = Plug::boxed(&self.network, wire, 0).send(&[IoSlice::new(&tape)]);
                    self.network.count("replayed handshakes");
                }
            }
            (Story::Chaos, 3..7) => self.stop(30 * self.tick),
            (Story::Chaos, 7..10) => self.trouble((rank, nic), drops, 0, short),
            (Story::Chaos, 10..12) => self.trouble((rank, nic), Trouble::Refuses, 0, short / 6),
            (Story::Chaos, 12..18) => {
                for session in self.ranks[rank].directory.sessions() {
                    let mut state = session.lock();
                    if state.mux.way() == Way::Lanes {
                        state.mux.set_way(Way::Logged);
                        self.network.count("changes of way");
                    }
                }
            }
            (Story::Chaos, 18..22) => {
                // As when descriptors run short.
                for session in self.ranks[rank].directory.sessions() {
                    let mut state = session.lock();
                    if state.lanes_going(false).count() > 0 {
                        state.mux.allow_lanes(self.rng.usize(..2));
                        self.network.count("lanes sent away");
                    }
                }
            }
            (Story::Chaos, _) => drop(self.network.get().harm()),
        }
    }

    /// Runs a rank's threads, if they have reason to. Returns when they next do.
    fn step(&mut self, number: usize) -> u64 {
        let (now, doomed) = (self.now, self.is_doomed([0; 2]));
        let stirred = |network: &Shared| std::mem::take(&mut network.get().inboxes[number].stirred);
        let rank = &mut self.ranks[number];
        if stirred(&self.network) {
            (rank.due, rank.stirred) = (now, now);
        }
        if now < rank.due.max(rank.stopped_until) {
            return rank.due.max(rank.stopped_until);
        }
        if self.network.get().inboxes[number].dead {
            rank.work.end_all(&Error::remote("killed"));
            self.comms.iter_mut().for_each(|comm| comm.abandon(rank));
            rank.due = NEVER;
            return NEVER;
        }
        // Whether the comm before is closed, and whether all are.
        let (mut free, mut idle, mut due) = (true, true, NEVER);
        for comm in &mut self.comms {
            let doomed = doomed && [comm.plan.from, comm.plan.to].contains(&0);
            if comm.plan.to == number {
                due = due.min(comm.receive(rank, free, now, doomed));
            } else if comm.plan.from == number && (free || !comm.plan.follows) {
                due = due.min(comm.send(rank, now, doomed));
            }
            free = comm.is_over() || comm.plan.lingers;
            idle &= free;
        }
        for session in &rank.sessions {
            let state = session.lock();
            let (held, open) = (state.mux.outbox().held(), state.mux.open_requests());
            drop(state);
            assert!(
                held <= REPLAY_LIMIT + 2 * MAX_FRAME,
                "the replay buffer holds {held} bytes"
            );
            if held >= REPLAY_LIMIT {
                self.network.count("full replay buffers");
            }
            if open > 0 && self.rng.u8(..4) > 0 {
                let _ = session.poll(|_| Ok(None::<()>));
            }
        }
        if idle
            && self.faults_left == 0
            && self.comms.iter().all(Callers::is_over)
            && self.rng.u8(..8) == 0
        {
            rank.scope.closed.store(true, Relaxed);
        }
        rank.work.tools.timed_flush = self.timed_flush || idle;
        let asked = rank.serve(now);
        if stirred(&self.network) {
            (due, rank.stirred) = (now, now);
        }
        let rested = now + (2 * (now - rank.stirred)).min(LATENESS);
        rank.due = due
            .min(asked.max(rested))
            .max(now + self.rng.u64(1..self.tick.min(200)));
        rank.due
    }

    fn check(&mut self) {
        // A comm that is given up in mid-transfer takes the links with it.
        let orderly = self
            .comms
            .iter()
            .all(|comm| comm.plan.fate == Fate::Finished);
        let faultless = matches!(self.story, Story::Calm | Story::Stopped | Story::Crowded);
        let mut alarmed = false;
        for rank in &self.ranks {
            for session in &rank.sessions {
                let state = session.lock();
                assert!(state.mux.open_requests() == 0 && !state.mux.expects_pieces());
                assert!(state.mux.lane_work() == 0 && !state.mux.has_control_work());
                let is_first = |it: SocketAddr| (0..2).any(|nic| it.ip() == address((0, nic)).ip());
                let peer = usize::from(!state.observed.address.is_some_and(is_first));
                let Some(Ending::Failed(error)) = &state.ending else {
                    continue;
                };
                let text = error.to_string();
                let causes: &[_] = match self.story {
                    _ if !self.is_doomed([rank.number, peer]) => &[],
                    Story::Killed if rank.number == 0 => continue,
                    Story::Killed => &["was killed (", "was killed;", "its port is closed"],
                    _ => &["unreachable for"],
                };
                assert!(
                    causes.iter().any(|it| text.contains(it)),
                    "a false verdict: {text}"
                );
                self.network.count("true verdicts");
            }
            for (level, line) in lock(&rank.log).iter() {
                let alarm = *level == Level::Warn || line.starts_with("reconnect");
                alarmed |= alarm && faultless && orderly;
                // A queue can drop a flow's every retry, and then a probe's, as a fault would.
                assert!(
                    !alarmed || self.story == Story::Crowded,
                    "a false alarm: {line}"
                );
                let counted = LINES.iter().filter(|(text, _)| line.contains(text));
                counted.for_each(|(_, what)| self.network.count(what));
            }
        }
        for comm in &self.comms {
            comm.check_end(self.is_doomed([comm.plan.from, comm.plan.to]));
        }
        let network = &mut *self.network.get();
        if self.story == Story::Calm && orderly {
            let round_trip = 2 * network.topology.delay + network.topology.longest_wait;
            let race = if self.site.uneven { RACE } else { (0, 0) };
            let bound = (SET_UP.0[usize::from(self.site.fabric)] + race.0) * round_trip + SET_UP.1;
            let slowest = (self.comms.iter().filter(|comm| !comm.plan.follows))
                .map(|comm| comm.set_up)
                .max()
                .unwrap_or(0);
            assert!(
                slowest <= bound,
                "set-up took {slowest} µs, and {bound} are allowed"
            );
            let dials = network.tally["dials"];
            assert!(
                dials <= (6 + race.1) * self.comms.len() as u64,
                "set-up took {dials} dials"
            );
        }
        if self.story == Story::BadPort {
            let epochs = self.ranks[0]
                .sessions
                .iter()
                .map(|it| it.lock().mux.epoch());
            assert!(
                !orderly || epochs.max() <= Some(8),
                "traffic keeps changing its path"
            );
        }
        if self.story == Story::Crowded {
            network.count(super::CONGESTED[usize::from(alarmed)]);
        }
        if self.site.uneven {
            network.count("races");
        }
        if self.ranks.len() > 2 {
            network.count("schedules with more than two ranks");
        }
    }

    pub fn describe(&self) -> String {
        let comms = self.comms.iter().map(|comm| comm.describe() + "\n");
        let parts: String = comms.chain(self.ranks.iter().map(Rank::describe)).collect();
        let (story, now, network) = (self.story, self.now, self.network.get());
        format!(
            "{story:?} at {now} µs, with {:?}\n{parts}",
            network.topology
        )
    }
}

impl Drop for World {
    /// Sessions and their directory hold each other.
    fn drop(&mut self) {
        (self.ranks.iter_mut()).for_each(|rank| {
            rank.work.end_all(&Error::remote("over"));
            lock(&rank.directory.listens).clear();
        });
    }
}
