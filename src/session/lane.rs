//! A lane of a session. Whichever thread holds its lock moves its bytes.

mod schedule;

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use super::pool::Worker;
use super::{Guard, Session};
use crate::budget::{Lease, Use};
use crate::protocol::bulk::{Cut, Part};
use crate::protocol::frame::Piece;
use crate::protocol::lane::{Incoming, Landing, Outgoing, Sink, Source, Step};
use crate::sys::{Lock, contain, lock};
use crate::transport::{Flow, Link, Meter};
use crate::{Error, Result};

const IDLE: u8 = 0;
const CALLED: u8 = 1;
const BUSY: u8 = 2;

/// What a lane is to do. Once it is leaving, it goes only onwards.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    Working,
    /// It takes no pieces, since fewer lanes are as fast.
    Resting,
    Leaving,
    Left,
}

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
    /// With its last reading, until the link is closed.
    meter: Mutex<Option<(Meter, Flow)>>,
    /// An incoming lane's descriptor. The outgoing ones are reserved before they are dialled.
    _lease: Option<Lease>,
    /// The limit on its rate, or 0. Only the service thread uses it.
    throttle: AtomicU64,
    // These change only under the session's lock.
    retired: AtomicBool,
    duty: AtomicU8,
    activity: AtomicU8,
    /// The length of the piece that it is sending.
    in_hand: AtomicU32,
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
            meter: Mutex::new(link.meter().map(|meter| (meter, Flow::default()))),
            _lease: (session.directory.budget).take(Use::Lanes, (!place.outgoing).into()),
            throttle: 0.into(),
            duty: 0.into(),
            in_hand: 0.into(),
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

    pub(super) fn duty(&self) -> Duty {
        [Duty::Working, Duty::Resting, Duty::Leaving, Duty::Left]
            [usize::from(self.duty.load(Relaxed))]
    }

    pub(super) fn set_duty(&self, duty: Duty) {
        self.duty.store(duty as u8, Relaxed);
    }

    /// What the kernel has counted since the last call.
    pub(super) fn measure(&self) -> Option<Flow> {
        let mut meter = lock(&self.meter);
        let (meter, last) = meter.as_mut()?;
        let before = std::mem::replace(last, meter());
        Some(last.since(&before))
    }

    /// Holds it to so many bytes a second. The session must not be locked.
    pub(super) fn throttle(&self, rate: Option<u64>) {
        if self.throttle.swap(rate.unwrap_or(0), Relaxed) != rate.unwrap_or(0) {
            self.with_link(|link| link.throttle(rate));
        }
    }

    /// Runs `act` on the link of an outgoing lane, unless that has failed or is closed. Once a lane
    /// has given its pieces to the kernel, nothing else would see a reset.
    pub fn inspect<T>(&self, act: impl FnOnce(&mut dyn Link) -> T) -> Option<Result<T>> {
        let mut open = self.open.lock();
        let Some((link, Direction::Out(outgoing))) = open.as_mut() else {
            return None;
        };
        Some(outgoing.listen(&mut **link).map(|()| act(&mut **link)))
    }

    /// Whether it has a piece in hand.
    pub fn is_busy(&self) -> bool {
        self.activity.load(Relaxed) == BUSY
    }

    /// Waits out the step in progress, and drops the link.
    pub(super) fn close(self: &Arc<Self>) {
        *lock(&self.meter) = None;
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
        let link = &mut **link;
        // SAFETY: a request's memory is given back only when its message is kept or done, or after
        // its comm has failed, which retires this lane, and `Session::fence` has closed it. The
        // blocks of a failed comm last until the next epoch.
        let outcome = unsafe {
            match direction {
                Direction::Out(outgoing) => {
                    let pace = link.pace();
                    match outgoing.step(link, &mut Feed(self, pace)) {
                        Ok(Step::Idle) if self.duty() == Duty::Leaving => outgoing.leave(link),
                        outcome => outcome,
                    }
                }
                Direction::In(incoming) => incoming.step(link, &mut &*self),
            }
        };
        match outcome {
            Ok(Step::Left) if self.duty() != Duty::Left => {
                let mut state = self.session.lock();
                self.set_duty(Duty::Left);
                state.wake = true;
            }
            Err(error) => {
                let mut state = self.session.lock();
                if !self.is_retired() {
                    state.lose_links(error);
                }
            }
            Ok(step) => return step,
        }
        Step::Idle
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

/// An outgoing lane, and the bytes that it carries in a millisecond.
struct Feed<'a>(&'a Lane, usize);

impl Source for Feed<'_> {
    /// A slow lane takes small pieces, so that no message waits long for it.
    fn next(&mut self, sent: usize) -> Option<Part> {
        let Self(lane, pace) = *self;
        let mut state = lane.session.lock();
        state.mux.count_on_wire(sent, 0);
        state.lanes_sent.0 += u64::from(lane.in_hand.swap(0, Relaxed));
        state.lanes_sent.1 += sent as u64;
        if lane.worker.is_some() && lane.activity.load(Relaxed) != CALLED {
            lane.activity.store(IDLE, Relaxed);
            state.call_lanes(Some(lane));
        }
        let its_turn = match lane.worker {
            Some(_) => lane.activity.load(Relaxed) == CALLED,
            None => lane.duty() == Duty::Working,
        };
        let cut = state
            .cut
            .filter(|_| its_turn && !lane.is_retired())
            .map(|cut| Cut {
                sizes: (cut.sizes.0, pace.min(cut.sizes.1).max(cut.sizes.0)),
                ..cut
            });
        let mut part = cut.and_then(|cut| state.mux.take_piece(cut));
        if let Some(part) = &mut part {
            lane.turn.store(state.mux.turns().end, Relaxed);
            lane.in_hand.store(part.piece.len.get(), Relaxed);
            // The message before it may only be waiting for its `Done`.
            part.alone = lane.worker.is_none() && state.mux.moving() <= 2;
            let on_the_way = state.mux.moving() * part.piece.size.get() as usize;
            part.compress = state.compress_from.is_some_and(|least| on_the_way >= least);
        }
        lane.activity
            .store(if part.is_some() { BUSY } else { IDLE }, Relaxed);
        part
    }

    fn kept(&mut self, part: &Part) {
        if let Ok(mut state) = self.0.current() {
            state.mux.kept(part);
        }
    }
}

impl Sink for &Lane {
    fn begin(&mut self, piece: &Piece) -> Result<Landing> {
        let mut state = self.current()?;
        // Its frame has most likely arrived too, and spares it a copy.
        if state.mux.has_overtaken(piece) && state.receive() {
            drop(state);
            state = self.current()?;
        }
        state.mux.begin_piece(piece)
    }

    fn end(&mut self, piece: &Piece, received: usize) -> Result<()> {
        let mut state = self.current()?;
        state.mux.count_on_wire(0, received);
        state.mux.end_piece(piece)?;
        if self.worker.is_some() && !state.polled {
            state.transmit();
        }
        Ok(())
    }

    fn refuse(&mut self, piece: &Piece, why: Error) -> Error {
        if let Ok(mut state) = self.current() {
            state.mux.fail(piece.comm.get(), why.clone());
        }
        why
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
