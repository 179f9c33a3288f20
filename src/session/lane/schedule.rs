//! Which lane takes the next piece, and what a session's callers do for its lanes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{CALLED, Duty, IDLE, Lane};
use crate::protocol::lane::Step;
use crate::session::Guard;

/// The most steps on one lane in one round.
const STEPS: usize = 16;
/// A caller reads a lane that has been quiet only once in this many rounds.
const QUIET_ROUNDS: u8 = 16;

impl<'a> Guard<'a> {
    pub fn lanes_going(&self, outgoing: bool) -> impl Iterator<Item = &Arc<Lane>> {
        (self.lanes.iter()).filter(move |lane| lane.place.outgoing == outgoing)
    }

    /// Has the service thread take over at once what a caller leaves of the pieces that it began.
    pub(in crate::session) fn hand_over_lanes(&mut self) {
        if (self.lanes.iter()).any(|lane| lane.worker.is_none() && lane.is_busy()) {
            (self.polled, self.wake) = (false, true);
        }
    }

    /// Calls a lane for each piece that waits, and wakes its worker unless it is the one `asking`.
    ///
    /// Lanes take turns, or the quickest to send would swamp its far end. After a lull the lowest
    /// come first, so that light traffic keeps few threads awake.
    pub(in crate::session) fn call_lanes(&mut self, asking: Option<&Lane>) {
        let Some(cut) = self.cut else { return };
        let pieces = self.mux.pieces_waiting(cut);
        let doing = |activity| {
            self.lanes.iter().filter(move |lane| {
                lane.place.outgoing
                    && lane.worker.is_some()
                    && lane.duty() == Duty::Working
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

    /// Takes a step on one lane whose worker is busy with another or asleep, with the lock released
    /// meanwhile. NCCL's thread would only spin, and where cores are few it adds half again.
    pub(in crate::session) fn help_workers(mut self) -> Self {
        self.helped = (self.helped + 1).checked_rem(self.lanes.len()).unwrap_or(0);
        let is_due = |lane: &&Arc<Lane>| match lane.place.outgoing {
            true => lane.activity.load(Relaxed) == CALLED,
            false => self.mux.expects_pieces(),
        };
        // Over distance workers fall asleep between messages, and are slow to wake.
        let far = self.mux.sends_ahead();
        let is_neglected = |lane: &&Arc<Lane>| {
            (lane.worker.as_ref())
                .is_some_and(|worker| worker.is_busy_besides(lane) || (far && worker.is_asleep()))
        };
        let lane = self
            .lanes
            .get(self.helped)
            .filter(is_due)
            .filter(is_neglected);
        let Some(lane) = lane.cloned() else {
            return self;
        };
        let session = self.session;
        drop(self);
        // The step may have begun something, or used up what would have woken the worker.
        if (lane.step_if_free()).is_some_and(|step| step.moved() || lane.place.outgoing)
            && let Some(worker) = &lane.worker
        {
            worker.call(&lane);
        }
        session.lock()
    }

    /// Moves the lanes that have no worker, with the lock released meanwhile. Unless `thorough`,
    /// it passes over those that are unlikely to have anything.
    pub fn drive_own_lanes(mut self, thorough: bool) -> Self {
        let session = self.session;
        self.rounds = self.rounds.wrapping_add(1);
        for index in 0..self.lanes.len() {
            let Some(lane) = self.lanes.get(index).filter(|lane| lane.worker.is_none()) else {
                continue;
            };
            let due = if lane.place.outgoing {
                lane.is_busy() || (self.mux.lane_work() > 0 && lane.duty() == Duty::Working)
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
