//! Two ends of a session under random faults, with no sockets, threads or real time.
//!
//! A seed fixes a whole schedule. `SEEDS=FIRST..END cargo test --lib simulation` runs others, or
//! one that failed.

mod callers;
mod end;
mod network;
mod plan;

use std::io::IoSlice;
use std::ops::Range;

use callers::Callers;
use end::{End, Habits};
use fastrand::Rng;
use network::{Shared, Tally};

use super::bulk::{Cut, Way};
use super::frame::MAX_FRAME;
use super::handshake::SessionKey;
use super::{LINE, REPLAY_LIMIT};

const SCHEDULES: u64 = 10_000;
/// Many times what the longest schedule takes.
const DEADLINE: u64 = 5000;

struct World {
    rng: Rng,
    network: Shared,
    ends: [End; 2],
    comms: Vec<Callers>,
    now: u64,
    faults_left: u32,
    next_fault: u64,
    /// The most ticks between two faults.
    pace: u64,
    /// Until when each end is stopped, as by a debugger.
    stopped: [u64; 2],
    /// When each end gives the other up.
    doom: Option<[u64; 2]>,
    /// Without the timer that sends what waits for company, no request may wait for it either.
    timer: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (plans, roomy) = plan::draw(&mut rng);
        let room = if roomy {
            1 << 20
        } else {
            [4 << 10, 24 << 10, 256 << 10, 256 << 10][rng.usize(..4)]
        };
        let network = Shared::new(rng.fork(), room);
        let (key, rails) = (
            SessionKey::new(&[1; 16], &[2; 16]),
            [0, 0, 2, 4][rng.usize(..4)],
        );
        // Key exchanges are slow in a debug build.
        let key_file = (rng.u16(..400) == 0).then_some([3; 32]);
        let ends = [true, false].map(|founder| {
            let least = if roomy { 32 << 10 } else { LINE << rng.u8(..4) };
            let cut = Cut {
                shares: rng.usize(1..6),
                sizes: (least, 256 << 10),
            };
            let habits = Habits {
                key: key.clone(),
                key_file,
                rails,
                lanes: rng.u8(..4),
                cut,
            };
            End::new(&network, rng.fork(), founder, habits)
        });
        let comms = plans
            .into_iter()
            .map(|plan| Callers::new(plan, &network, rng.fork()))
            .collect();
        Self {
            network,
            ends,
            comms,
            now: 0,
            faults_left: rng.u32(1..8),
            next_fault: rng.u64(1..25),
            pace: [3, 10, 30][rng.usize(..3)],
            stopped: [0; 2],
            doom: None,
            timer: rng.bool(),
            rng,
        }
    }

    fn run(mut self) -> Tally {
        let mut struck = false;
        while !(struck && self.is_over()) {
            if self.faults_left > 0 && self.now >= self.next_fault {
                // Every schedule has a broken link at least.
                if struck {
                    self.disturb()
                } else {
                    struck = self.network.get().harm()
                }
                self.faults_left -= u32::from(struck);
                self.next_fault = self.now + self.rng.u64(..self.pace);
            }
            self.tick();
            let stuck = || {
                self.comms
                    .iter()
                    .map(Callers::describe)
                    .chain(self.ends.iter().map(End::describe))
                    .collect::<Vec<_>>()
            };
            assert!(self.now < DEADLINE, "it never ends: {:#?}", stuck());
        }
        for end in &self.ends {
            assert!(end.mux.open_requests() == 0 && !end.mux.expects_pieces());
            assert!(end.mux.lane_work() == 0 && !end.mux.has_control_work());
        }
        self.comms
            .iter()
            .for_each(|comm| comm.check_end(self.doom.is_some()));
        std::mem::take(&mut self.network.get().tally)
    }

    fn is_over(&self) -> bool {
        let settled =
            |end: &End| end.mux.live_comms() == 0 && (end.ended || end.mux.is_acknowledged());
        self.comms.iter().all(Callers::is_over) && self.ends.iter().all(settled)
    }

    fn disturb(&mut self) {
        let side = self.rng.usize(..2);
        match self.rng.u8(..64) {
            0 if self.doom.is_none() => {
                self.doom = Some([(); 2].map(|()| self.now + self.rng.u64(..20)));
                self.network.count("lost peers");
            }
            1..4 => {
                let mut network = self.network.get();
                let (recording, wire) = (network.recording(), network.lay(false));
                drop(network);
                let mut link = self.network.plug(wire, 0);
                link.send(&[IoSlice::new(&recording)]).unwrap();
                self.ends[side].accept(wire, true);
            }
            4..8 => {
                self.stopped[side] = self.now + self.rng.u64(..30);
                self.network.count("stopped processes");
            }
            8..14 => self.ends[side]
                .change_way([Way::Held, Way::Lanes, Way::Logged][self.rng.usize(..3)]),
            14..19 => self.ends[side].redial(),
            19..24 => self.ends.iter_mut().for_each(End::redial),
            _ => drop(self.network.get().harm()),
        }
    }

    fn tick(&mut self) {
        self.now += 1;
        self.network.get().tick();
        for side in [0, 1] {
            if self.now < self.stopped[side] {
                continue;
            }
            for wire in std::mem::take(&mut self.ends[1 - side].dialled) {
                self.ends[side].accept(wire, false);
            }
            let (end, doomed) = (&mut self.ends[side], self.doom.is_some());
            if !end.ended && self.doom.is_some_and(|doom| self.now >= doom[side]) {
                end.give_up();
            }
            // Whether the comm before is closed, and whether all before are.
            let (mut free, mut idle) = (true, true);
            for (label, comm) in (0..).zip(&mut self.comms) {
                if comm.plan.from != side {
                    comm.receive(end, free, self.now, doomed);
                } else if free || !comm.plan.follows {
                    comm.send(end, label, self.now, doomed);
                }
                end.unlock();
                free = comm.is_over();
                idle &= free;
            }
            if (self.timer && self.rng.u8(..4) == 0) || idle {
                end.mux.hurry();
            }
            end.step();
            for opening in std::mem::take(&mut end.openings) {
                if !end.ended {
                    self.comms[opening.label as usize].answer(end, &opening, self.now);
                }
            }
            let held = end.mux.outbox().held();
            assert!(
                held <= REPLAY_LIMIT + 2 * MAX_FRAME,
                "the replay buffer holds {held} bytes"
            );
            if held >= REPLAY_LIMIT {
                self.network.count("full replay buffers");
            }
        }
    }
}

fn run(seeds: impl Iterator<Item = u64>) -> Tally {
    let mut total = Tally::new();
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| World::new(seed).run());
        add(
            &mut total,
            outcome.unwrap_or_else(|_| panic!("to see it again, set SEEDS={seed}..{}", seed + 1)),
        );
    }
    total
}

fn add(total: &mut Tally, tally: Tally) {
    for (what, count) in tally {
        *total.entry(what).or_default() += count;
    }
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SEEDS").ok()?;
    let bounds = text
        .split_once("..")
        .and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    Some(bounds.expect("SEEDS is a range, such as 0..1000"))
}

#[test]
fn every_message_arrives_once_whole_and_in_order() {
    let seeds = chosen_seeds().unwrap_or(0..SCHEDULES);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let mut total = Tally::new();
    std::thread::scope(|scope| {
        let share = |index| seeds.clone().skip(index).step_by(threads);
        let threads: Vec<_> = (0..threads)
            .map(share)
            .map(|seeds| scope.spawn(|| run(seeds)))
            .collect();
        threads
            .into_iter()
            .for_each(|thread| add(&mut total, thread.join().unwrap()));
    });
    println!("{total:#?}");
    // A simulation that has stopped reaching something must not go on passing.
    for what in [
        "changes of way",
        "closes in mid-transfer",
        "crossing requests",
        "cuts in mid-stream",
        "declined receives",
        "declined sends",
        "direct writes",
        "errors that were due",
        "fences",
        "full replay buffers",
        "labelled writes",
        "links that lost their completions",
        "logged pieces",
        "lost acknowledgements",
        "lost peers",
        "old requests granted",
        "old requests refused",
        "pieces on lanes",
        "replayed handshakes refused",
        "replays of the control stream",
        "resets",
        "sends that failed after their bytes left",
        "stalls",
        "stopped processes",
        "withdrawals in mid-transfer",
    ] {
        let count = total.get(what).unwrap_or(&0);
        assert!(
            *count >= 10 || seeds.end - seeds.start < SCHEDULES,
            "only {count} {what}"
        );
    }
}

#[test]
fn a_seed_fixes_its_schedule() {
    assert_eq!(run(0..20), run(0..20));
}
