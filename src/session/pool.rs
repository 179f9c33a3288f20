//! Workers that move the bytes of lanes, on cores that nothing else needs.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::codec_speed::CODEC_SPEED;
use super::lane::{Lane, Place};
use crate::protocol::bulk::Cut;
use crate::protocol::lane::Step;
use crate::settings::Settings;
use crate::sys::cpu::Cores;
use crate::sys::{self, Interest, Mailbox, Poller, lock};
use crate::transport::Link;

/// Each rank keeps this many cores busy: NCCL's proxy, and the thread that waits for the GPU.
const SPINNING_PER_RANK: usize = 2;
const MOST_WORKERS: usize = 16;
/// A worker stays awake this long after its last piece, which bridges the steps of a collective.
const SPIN: Duration = Duration::from_millis(1);

/// Smaller pieces cost more in calls than they save, and larger ones balance badly.
const PIECE_SIZES: (usize, usize) = (64 << 10, 512 << 10);

const ASLEEP: usize = 1;

pub struct Pool {
    cores: Cores,
    cap: Option<usize>,
    workers: Vec<(Arc<Worker>, JoinHandle<()>)>,
    tokens: u64,
    /// Bytes a second that one core encodes or decodes.
    pub codec_speed: f64,
    /// The simulation cuts messages more finely.
    pub fixed_cut: Option<Cut>,
}

impl Pool {
    pub fn new(settings: &Settings) -> Self {
        Self {
            cores: Cores::count(settings),
            cap: settings.threads,
            workers: Vec::new(),
            tokens: 0,
            codec_speed: *CODEC_SPEED,
            fixed_cut: None,
        }
    }

    /// A worker that competes with a spinning thread for its core costs far more than it brings.
    fn size(&self, ranks: usize) -> usize {
        let free = (self.cores.rank * ranks)
            .min(self.cores.process)
            .saturating_sub(SPINNING_PER_RANK * ranks);
        free.min(self.cap.unwrap_or(MOST_WORKERS))
    }

    /// How many workers each rank has.
    pub fn share(&self, ranks: usize) -> usize {
        self.size(ranks) / ranks
    }

    /// How many lanes a session should send on: one for each worker of a rank, since receiving
    /// costs three times what sending does. There are some to spare for callers that help, and
    /// never so few that one slow flow sets the pace.
    pub fn lanes(&self, ranks: usize) -> usize {
        match self.size(ranks) {
            0 => 3,
            _ => self.share(ranks).clamp(4, 7),
        }
    }

    /// How to cut messages for lanes of which so many have `workers`.
    pub fn cut(&self, workers: usize, ranks: usize) -> Cut {
        self.fixed_cut.unwrap_or(Cut {
            shares: workers.min(self.share(ranks)).max(1),
            sizes: (PIECE_SIZES.0, PIECE_SIZES.1 << usize::from(workers == 0)),
            paced: false,
        })
    }

    /// The same for so many `lanes` that the kernel paces.
    pub fn paced_cut(&self, lanes: usize) -> Cut {
        self.fixed_cut.unwrap_or(Cut {
            shares: lanes.max(1),
            sizes: (PIECE_SIZES.0 / 4, PIECE_SIZES.1),
            paced: true,
        })
    }

    /// The worker for a new lane on `link` and its token there, in a process that holds `ranks`.
    /// `None` leaves the lane to the callers.
    pub fn assign(
        &mut self,
        link: &dyn Link,
        place: Place,
        ranks: usize,
    ) -> Option<(Arc<Worker>, u64)> {
        let size = self.size(ranks);
        let load = |worker: &Worker| lock(&worker.load).before(place);
        if self.workers.len() < size && self.workers.iter().all(|(worker, _)| load(worker).1 > 0) {
            self.workers.extend(Worker::start());
        }
        let (worker, _) = self
            .workers
            .iter()
            .take(size)
            .min_by_key(|(worker, _)| load(worker))?;
        self.tokens += 1;
        worker
            .poller
            .watch(link.descriptor()?, self.tokens, Interest::Edges)
            .ok()?;
        lock(&worker.load).change(place, 1);
        Some((Arc::clone(worker), self.tokens))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for (worker, thread) in self.workers.drain(..) {
            worker.post(Mail::Stop);
            let _ = thread.join();
        }
    }
}

/// What a worker has taken on.
#[derive(Default)]
struct Load {
    /// Incoming lanes, and outgoing ones.
    lanes: [isize; 2],
    /// More for lower lanes, which carry the light traffic.
    weight: isize,
}

impl Load {
    /// Least at the worker that should get a lane. Each direction is shared out by itself.
    fn before(&self, place: Place) -> (isize, isize) {
        (self.lanes[usize::from(place.outgoing)], self.weight)
    }

    fn change(&mut self, place: Place, by: isize) {
        self.lanes[usize::from(place.outgoing)] += by;
        self.weight += by * (256 - isize::from(place.number));
    }
}

enum Mail {
    Adopt(u64, Arc<Lane>),
    /// The lane has pieces to take, or has been closed.
    Look(Arc<Lane>),
    Stop,
}

pub struct Worker {
    poller: Poller,
    load: Mutex<Load>,
    mail: Mailbox<Mail>,
    /// A hint: the address of the lane that it is moving, [`ASLEEP`] or 0.
    serving: AtomicUsize,
}

impl Worker {
    fn start() -> Option<(Arc<Self>, JoinHandle<()>)> {
        let (load, mail, serving) = Default::default();
        let worker = Arc::new(Self {
            poller: Poller::new().ok()?,
            load,
            mail,
            serving,
        });
        let own = Arc::clone(&worker);
        Some((
            worker,
            sys::spawn("rustnet-worker", move || own.run()).ok()?,
        ))
    }

    pub fn adopt(&self, token: u64, lane: &Arc<Lane>) {
        self.post(Mail::Adopt(token, Arc::clone(lane)));
    }

    pub fn call(&self, lane: &Arc<Lane>) {
        self.post(Mail::Look(Arc::clone(lane)));
    }

    pub fn is_busy_besides(&self, lane: &Arc<Lane>) -> bool {
        ![0, ASLEEP, Arc::as_ptr(lane).addr()].contains(&self.serving.load(Ordering::Relaxed))
    }

    pub fn is_asleep(&self) -> bool {
        self.serving.load(Ordering::Relaxed) == ASLEEP
    }

    /// Takes a step on each of the `active` lanes, and drops those that have nothing more to move.
    fn serve(&self, active: &mut Vec<Arc<Lane>>) {
        if active.is_empty() {
            return;
        }
        let mut moved = false;
        // A lane that a caller holds is kept: news of it may have come just after its look.
        active.retain(|lane| {
            self.serving
                .store(Arc::as_ptr(lane).addr(), Ordering::Relaxed);
            let step = lane.step_if_free();
            moved |= step.is_some_and(Step::moved);
            step.is_none_or(Step::moved)
        });
        self.serving.store(0, Ordering::Relaxed);
        if !moved && !active.is_empty() {
            std::thread::yield_now();
        }
    }

    fn post(&self, mail: Mail) {
        self.mail.post(mail, || self.poller.wake());
    }

    fn run(&self) {
        let mut lanes = HashMap::new();
        let (mut active, mut mail) = (Vec::new(), Vec::new());
        let mut last_work = Instant::now();
        let activate = |active: &mut Vec<Arc<Lane>>, lane: &Arc<Lane>| {
            if !active.iter().any(|other| Arc::ptr_eq(other, lane)) {
                active.push(Arc::clone(lane));
            }
        };
        loop {
            self.mail.collect(&mut mail);
            for letter in mail.drain(..) {
                match letter {
                    Mail::Adopt(token, lane) => {
                        activate(&mut active, lanes.entry(token).or_insert(lane))
                    }
                    Mail::Look(lane) if lane.is_retired() => {
                        let before = lanes.len();
                        lanes.retain(|_, other| !Arc::ptr_eq(other, &lane));
                        lock(&self.load).change(lane.place, lanes.len() as isize - before as isize);
                    }
                    Mail::Look(lane) => activate(&mut active, &lane),
                    Mail::Stop => return,
                }
            }
            self.serve(&mut active);

            let mut timeout = Some(Duration::ZERO);
            if !active.is_empty() {
                last_work = Instant::now();
                if active.len() == lanes.len() {
                    continue;
                }
            } else if last_work.elapsed() < SPIN {
                // Costs little on a core of its own, and gives way on one that is not.
                std::thread::yield_now();
            } else if self.mail.may_sleep() {
                timeout = None;
                self.serving.store(ASLEEP, Ordering::Relaxed);
            }
            self.poller.wait(timeout, |token| {
                lanes
                    .get(&token)
                    .into_iter()
                    .for_each(|lane| activate(&mut active, lane))
            });
            if timeout.is_none() {
                self.serving.store(0, Ordering::Relaxed);
            }
        }
    }
}
