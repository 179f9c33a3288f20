//! A lane of a session. Whichever thread holds its lock moves its bytes.

mod schedule;

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard};

use super::pool::Worker;
use super::{Guard, Session};
use crate::protocol::bulk::{Cut, Part};
use crate::protocol::frame::Piece;
use crate::protocol::lane::{Incoming, Landing, Outgoing, Sink, Step};
use crate::sys::{Lock, contain};
use crate::transport::Link;
use crate::{Error, Result};

/// Lanes of one session in each direction.
pub const MAX_LANES: usize = 16;

const IDLE: u8 = 0;
const CALLED: u8 = 1;
const BUSY: u8 = 2;

enum Direction {
    Out(Outgoing),
    In(Incoming),
}

/// `None` once closed.
type Open = Option<(Box<dyn Link>, Direction)>;

/// Which of its session's lanes one is.
#[derive(Clone, Copy)]
pub struct Place {
    pub outgoing: bool,
    pub number: u8,
}

pub struct Lane {
    session: Arc<Session>,
    pub place: Place,
    pub worker: Option<Arc<Worker>>,
    open: Lock<Open>,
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
    pub fn is_busy(&self) -> bool {
        self.activity.load(Relaxed) == BUSY
    }

    /// Waits out the step in progress, and drops the link.
    pub(super) fn close(self: &Arc<Self>) {
        let mut open = self.open.lock();
        // Under the lock, or a second caller would return while the link still holds lent pages.
        let was_open = open.take().is_some();
        drop(open);
        if was_open && let Some(worker) = &self.worker {
            worker.call(self);
        }
    }

    /// Runs `act` on the link, unless it is closed. The session must not be locked.
    pub fn with_link<T>(&self, act: impl FnOnce(&mut dyn Link) -> T) -> Option<T> {
        self.open.lock().as_mut().map(|(link, _)| act(&mut **link))
    }

    /// Moves some bytes. The session must not be locked.
    fn step(&self) -> Step {
        self.step_with(self.open.lock())
    }

    /// Likewise, unless another thread is using the lane.
    pub fn step_if_free(&self) -> Option<Step> {
        self.open.lock_if_free().map(|open| self.step_with(open))
    }

    fn step_with(&self, mut open: MutexGuard<'_, Open>) -> Step {
        // The lock goes first, since ending the session closes this lane.
        contain(move || self.try_step(&mut open)).unwrap_or_else(|error| {
            self.session.abort(error);
            Step::Idle
        })
    }

    fn try_step(&self, open: &mut Open) -> Step {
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

#[cfg(test)]
mod tests {
    use std::io::{IoSlice, IoSliceMut};
    use std::sync::Barrier;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::net::tests::{connected, session_of};
    use crate::settings::Settings;

    /// A link that is slow to go. It meets the barrier when it begins to.
    struct Lingering(Arc<Barrier>);

    impl Link for Lingering {
        fn address(&self) -> Vec<u8> {
            Vec::new()
        }

        fn connect(&mut self, _: &[u8]) -> Result<()> {
            Ok(())
        }

        fn send(&mut self, _: &[IoSlice<'_>]) -> Result<usize> {
            Ok(0)
        }

        fn recv(&mut self, _: &mut [IoSliceMut<'_>]) -> Result<usize> {
            Ok(0)
        }
    }

    impl Drop for Lingering {
        fn drop(&mut self) {
            self.0.wait();
            thread::sleep(Duration::from_millis(50));
        }
    }

    #[test]
    fn no_close_returns_before_the_link_is_gone() {
        let (_context, sender, _receiver) = connected(Settings::default());
        let going = Arc::new(Barrier::new(2));
        let link = Box::new(Lingering(Arc::clone(&going)));
        let (outgoing, number) = (true, 0);
        let lane = Arc::new(Lane::new(
            session_of(&sender),
            link,
            Place { outgoing, number },
            None,
        ));
        thread::scope(|scope| {
            scope.spawn(|| lane.close());
            going.wait();
            lane.close();
            assert_eq!(Arc::strong_count(&going), 1);
        });
    }
}
