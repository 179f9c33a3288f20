//! Keeps a session supplied with lanes, once it has large messages to send.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dial::{Attempt, Outcome, backoff};
use super::lane::{Lane, MAX_LANES, Place};
use super::route::Route;
use super::state::Links;
use super::{Session, Tools};
use crate::events::Event;
use crate::protocol::bulk::{Cut, Way};
use crate::protocol::handshake::{Purpose, Request, Verdict};
use crate::sys::heap;
use crate::transport::Link;
use crate::{Error, Result};

/// With no lane by then, pieces go through the control stream until there is one.
const DEADLINE: Duration = Duration::from_millis(250);
/// The lanes of a process are shared out among its sessions, down to one each.
const PROCESS_LANES: usize = 256;
/// Beyond this round trip, what limits a lane is its window rather than its worker.
const DISTANT: Duration = Duration::from_millis(2);
/// Smaller pieces cost more in calls than they save, and larger ones balance badly.
const PIECE_SIZES: (usize, usize) = (64 << 10, 512 << 10);

struct Dial {
    number: u8,
    route: Route,
    attempt: Option<Attempt>,
    due: Instant,
    failures: u32,
}

/// The lanes that one epoch still lacks.
pub struct Supply {
    epoch: u32,
    since: Instant,
    dials: Vec<Dial>,
    total: usize,
    warned: bool,
}

impl Supply {
    /// Spreads lanes over `routes`: one for each member of the device.
    pub fn new(
        session: &Arc<Session>,
        epoch: u32,
        routes: &[Route],
        tools: &Tools,
        now: Instant,
    ) -> Self {
        let is_distant = |links: &Links| tools.tcp.distance(&*links.socket) > DISTANT;
        let wanted = match session.lock().links.as_ref().is_some_and(is_distant) {
            true => MAX_LANES,
            false => tools.pool.lanes(tools.ranks),
        };
        let total = wanted
            .min(PROCESS_LANES / tools.sessions.max(1))
            .max(1)
            .next_multiple_of(routes.len().max(1))
            .min(MAX_LANES);
        let dial = |(number, &route)| Dial {
            number,
            route,
            attempt: None,
            due: now,
            failures: 0,
        };
        let dials = (0..total as u8)
            .zip(routes.iter().cycle())
            .map(dial)
            .collect();
        Self {
            epoch,
            since: now,
            dials,
            total,
            warned: false,
        }
    }

    pub fn missing(&self) -> usize {
        self.dials.len()
    }

    /// Returns when it next needs a look.
    pub fn advance(
        &mut self,
        session: &Arc<Session>,
        tools: &mut Tools,
        now: Instant,
    ) -> Option<Instant> {
        let (epoch, mut starved) = (self.epoch, None);
        self.dials
            .retain_mut(|dial| match dial.advance(session, epoch, tools, now) {
                Ok(None) => true,
                Ok(Some(link)) => {
                    attach(session, link, true, dial.number, epoch, tools);
                    false
                }
                Err(error) => {
                    dial.due = now
                        + if dial.failures < 8 {
                            backoff(dial.failures)
                        } else {
                            Duration::from_millis(500)
                        };
                    (dial.attempt, dial.failures) = (None, dial.failures + 1);
                    if matches!(error.errno(), Some(libc::EMFILE | libc::ENOMEM)) {
                        starved.get_or_insert(error);
                    }
                    true
                }
            });
        if let Some(error) = starved.filter(|_| !std::mem::replace(&mut self.warned, true)) {
            session.scope.emit(Event::Degraded { error: &error });
        }
        if self.dials.len() == self.total && now - self.since >= DEADLINE {
            let mut state = session.lock();
            if state.mux.way() == Way::Lanes {
                state.mux.set_way(Way::Logged);
            }
        }
        let next = |dial: &Dial| {
            if dial.attempt.is_some() {
                now + Duration::from_millis(50)
            } else {
                dial.due
            }
        };
        self.dials.iter().map(next).min()
    }
}

impl Dial {
    fn advance(
        &mut self,
        session: &Arc<Session>,
        epoch: u32,
        tools: &Tools,
        now: Instant,
    ) -> Result<Option<Box<dyn Link>>> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            None if now < self.due => return Ok(None),
            None => {
                heap::check_plenty()?;
                let attempt = Attempt::start(session, self.route, true, self.failures, tools, now)?;
                self.attempt.insert(attempt)
            }
        };
        match attempt.advance(session, now)? {
            Outcome::Pending => {}
            Outcome::Greeted => {
                attempt.ask(
                    session,
                    &Request {
                        lane: self.number,
                        ..session.request(Purpose::Lane, self.route, epoch)
                    },
                );
            }
            Outcome::Replied(reply) if reply.verdict == Verdict::Welcome => {
                return Ok(self
                    .attempt
                    .take()
                    .map(|attempt| attempt.into_link(session)));
            }
            Outcome::Replied(_) => return Err(Error::remote("the peer is in another epoch")),
        }
        Ok(None)
    }
}

/// Makes `link` a lane, unless `epoch` is over.
pub fn attach(
    session: &Arc<Session>,
    link: Box<dyn Link>,
    outgoing: bool,
    number: u8,
    epoch: u32,
    tools: &mut Tools,
) {
    let place = Place { outgoing, number };
    let (worker, token) = tools.pool.assign(&*link, place, tools.ranks).unzip();
    let lane = Arc::new(Lane::new(session, link, place, worker));
    let mut state = session.lock();
    let same_way = |other: &&Arc<Lane>| other.place.outgoing == outgoing;
    let current = state.links.is_some() && state.mux.epoch() == epoch;
    if let (Some(worker), Some(token)) = (&lane.worker, token) {
        worker.adopt(token, &lane);
    }
    // Dials that the peer gave up on can leave more behind than it uses.
    if !current || state.lanes.iter().filter(same_way).count() >= 2 * MAX_LANES {
        lane.retire();
        drop(state);
        return lane.close();
    }
    let at = state
        .lanes
        .partition_point(|other| other.place.number <= number);
    state.lanes.insert(at, lane);
    if outgoing {
        let threads = state
            .lanes
            .iter()
            .filter(same_way)
            .filter(|lane| lane.worker.is_some())
            .count();
        let largest = if threads == 0 {
            2 * PIECE_SIZES.1
        } else {
            PIECE_SIZES.1
        };
        state.cut = Some(Cut {
            shares: threads.min(tools.pool.share(tools.ranks)).max(1),
            sizes: (PIECE_SIZES.0, largest),
        });
        if state.mux.way() == Way::Logged {
            state.mux.set_way(Way::Lanes);
        }
    }
}
