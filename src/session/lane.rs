//! A lane of a session, and whoever moves its bytes: a worker, or else the session's callers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

use super::{Guard, Session};
use crate::progress::Worker;
use crate::protocol::bulk::{Cut, Part};
use crate::protocol::frame::Piece;
use crate::protocol::lane::{Incoming, Landing, Outgoing, Sink, Step};
use crate::sys::{Lock, contain};
use crate::transport::Link;
use crate::{Error, Result};

/// Lanes of one session in each direction.
pub const MAX_LANES: usize = 16;
/// The most steps on one lane in one round.
const STEPS: usize = 16;
/// A caller reads a lane that has been quiet only once in this many rounds.
const QUIET_ROUNDS: u8 = 16;

const IDLE: u8 = 0;
const CALLED: u8 = 1;
const BUSY: u8 = 2;

enum Direction {
    Out(Outgoing),
    In(Incoming),
}

/// Which of its session's lanes one is.
#[derive(Clone, Copy)]
pub struct Place {
    pub outgoing: bool,
    pub number: u8,
}

pub struct Lane {
    session: Arc<Session>,
    pub place: Place,
    pub(super) worker: Option<Arc<Worker>>,
    /// `None` once closed.
    open: Lock<Option<(Box<dyn Link>, Direction)>>,
    // These change only under the session's lock.
    retired: AtomicBool,
    activity: AtomicU8,
    /// The number of the last piece that it took.
    turn: AtomicU64,
    /// A hint: how many looks have found nothing to read.
    quiet: AtomicU8,
}

impl Lane {
    pub(super) fn new(
        session: &Arc<Session>,
        link: Box<dyn Link>,
        place: Place,
        worker: Option<Arc<Worker>>,
    ) -> Self {
        let direction = if place.outgoing {
            Direction::Out(Outgoing::default())
        } else {
            Direction::In(Incoming::default())
        };
        Self {
            session: Arc::clone(session),
            place,
            worker,
            open: Lock::new(Some((link, direction))),
            retired: false.into(),
            activity: IDLE.into(),
            turn: 0.into(),
            quiet: 0.into(),
        }
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    pub(super) fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    /// Whether it has a piece in hand.
    pub(super) fn is_busy(&self) -> bool {
        self.activity.load(Relaxed) == BUSY
    }

    /// Waits out the step in progress, and drops the link.
    pub(super) fn close(self: &Arc<Self>) {
        let closed = self.open.lock().take();
        if let (Some(_), Some(worker)) = (closed, &self.worker) {
            worker.call(self);
        }
    }

    /// Runs `act` on the link, unless it is closed. The session must not be locked.
    pub fn with_link<T>(&self, act: impl FnOnce(&mut dyn Link) -> T) -> Option<T> {
        self.open.lock().as_mut().map(|(link, _)| act(&mut **link))
    }

    /// Moves some bytes. The session must not be locked.
    pub fn step(&self) -> Step {
        contain(|| self.try_step()).unwrap_or_else(|error| {
            self.session.abort(error);
            Step::Idle
        })
    }

    fn try_step(&self) -> Step {
        let mut open = self.open.lock();
        let Some((link, direction)) = open.as_mut().filter(|_| !self.is_retired()) else {
            return Step::Idle;
        };
        // SAFETY: a request's memory is given back only when its message is done, or after its
        // comm has failed, which retires this lane, and `Session::fence` has closed it.
        let outcome = unsafe {
            match direction {
                Direction::Out(outgoing) => {
                    let pace = link.pace();
                    outgoing.step(&mut **link, || self.next_part(pace))
                }
                Direction::In(incoming) => incoming.step(&mut **link, &mut &*self),
            }
        };
        outcome.unwrap_or_else(|error| {
            let mut state = self.session.lock();
            if !self.is_retired() {
                state.lose_links(error);
            }
            Step::Idle
        })
    }

    /// A slow lane takes small pieces, so that no message waits long for it.
    fn next_part(&self, pace: usize) -> Option<Part> {
        let mut state = self.session.lock();
        if self.worker.is_some() && self.activity.load(Relaxed) != CALLED {
            self.activity.store(IDLE, Relaxed);
            state.call_lanes(Some(self));
        }
        let its_turn = self.worker.is_none() || self.activity.load(Relaxed) == CALLED;
        let cut = state
            .cut
            .filter(|_| its_turn && !self.is_retired())
            .map(|cut| Cut {
                sizes: (cut.sizes.0, pace.min(cut.sizes.1).max(cut.sizes.0)),
                ..cut
            });
        let mut part = cut.and_then(|cut| state.mux.take_piece(cut));
        if let Some(part) = &mut part {
            self.turn.store(state.mux.turns().end, Relaxed);
            // The message before it may only be waiting for its `Done`.
            part.alone = self.worker.is_none() && state.mux.moving() <= 2;
        }
        self.activity
            .store(if part.is_some() { BUSY } else { IDLE }, Relaxed);
        part
    }

    fn current(&self) -> Result<Guard<'_>> {
        let state = self.session.lock();
        if self.is_retired() {
            Err(Error::remote("its epoch is over"))
        } else {
            Ok(state)
        }
    }
}

impl Sink for &Lane {
    fn begin(&mut self, piece: &Piece) -> Result<Landing> {
        self.current()?.mux.begin_piece(piece)
    }

    fn end(&mut self, piece: &Piece) -> Result<()> {
        let mut state = self.current()?;
        state.mux.end_piece(piece)?;
        if self.worker.is_some() && !state.polled {
            state.transmit();
        }
        Ok(())
    }
}

impl<'a> Guard<'a> {
    /// Calls a lane for each piece that waits, and wakes its worker unless it is the one `asking`.
    ///
    /// Lanes take turns, or the quickest to send would swamp its far end. After a lull the lowest
    /// come first, so that light traffic keeps few threads awake.
    pub(super) fn call_lanes(&mut self, asking: Option<&Lane>) {
        let Some(cut) = self.cut else { return };
        let pieces = self.mux.pieces_waiting(cut);
        let doing = |activity| {
            self.lanes.iter().filter(move |lane| {
                lane.place.outgoing
                    && lane.worker.is_some()
                    && lane.activity.load(Relaxed) == activity
            })
        };
        let lull = self.mux.turns().start;
        for _ in doing(CALLED).count()..pieces {
            let Some(lane) = doing(IDLE).min_by_key(|lane| lane.turn.load(Relaxed).max(lull))
            else {
                return;
            };
            lane.activity.store(CALLED, Relaxed);
            if let Some(worker) = &lane.worker
                && !asking.is_some_and(|asking| std::ptr::eq(asking, &**lane))
            {
                worker.call(lane);
            }
        }
    }

    /// Moves the lanes that have no worker, with the lock released meanwhile. Unless `thorough`,
    /// it passes over those that are unlikely to have anything.
    pub(super) fn drive_own_lanes(mut self, thorough: bool) -> Self {
        let session = self.session;
        self.rounds = self.rounds.wrapping_add(1);
        for index in 0..self.lanes.len() {
            let Some(lane) = self.lanes.get(index).filter(|lane| lane.worker.is_none()) else {
                continue;
            };
            let due = if lane.place.outgoing {
                lane.is_busy() || self.mux.lane_work() > 0
            } else {
                let lively = lane.place.number == 0 || lane.quiet.load(Relaxed) < QUIET_ROUNDS;
                self.mux.expects_pieces()
                    && (lively
                        || self.rounds as u8 % QUIET_ROUNDS == lane.place.number % QUIET_ROUNDS)
            };
            if !(due || thorough) {
                continue;
            }
            let lane = Arc::clone(lane);
            drop(self);
            let mut moved = 0;
            while moved < STEPS {
                let step = lane.step();
                moved += usize::from(step.moved());
                // The caller may be waiting for just that piece.
                if step != Step::Moved && !(thorough && step == Step::Landed) {
                    break;
                }
            }
            lane.quiet.store(
                if moved > 0 {
                    0
                } else {
                    lane.quiet.load(Relaxed).saturating_add(1)
                },
                Relaxed,
            );
            self = session.lock();
            self.lanes_moved |= moved > 0;
        }
        self
    }
}
