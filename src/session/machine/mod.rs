//! A session's whole life as one state machine. It makes no system call and reads no clock: it is
//! told what has happened, and asked what to do. `docs/architecture.md` has its diagram.

mod fabric;
mod health;
#[cfg(any(test, feature = "fuzzing"))]
pub mod hostile;
mod io;
mod lanes;
mod life;
mod link;
pub mod note;
mod pairs;
mod paths;
mod race;
mod route;
mod search;
mod socket;
mod timers;

use std::time::Instant;

pub use io::{Action, Ask, Begin, Config, Demand, Ending, Event, LinkId, Observed, Step, Target};
use io::{Cx, Shared};
pub use life::STALE;
use life::{Life, State};
pub use route::Route;

use crate::protocol::Mux;

pub struct Machine {
    config: Config,
    shared: Shared,
    life: Life,
    created: Instant,
}

impl Machine {
    pub fn new(config: Config, now: Instant) -> Self {
        let shared = Shared {
            held: config.fabric.is_some(),
            timeout: Some(now),
            ..Shared::default()
        };
        Self {
            config,
            shared,
            life: Life::new(now),
            created: now,
        }
    }

    /// The comms are in `mux`, and what reports show is in `observed`.
    pub fn handle(&mut self, now: Instant, event: Event, mux: &mut Mux, observed: &mut Observed) {
        let cx = &mut Cx {
            now,
            mux,
            observed,
            config: &self.config,
            shared: &mut self.shared,
        };
        match event {
            Event::Tick(_) => cx.shared.timeout = None,
            _ => cx.wake(now),
        }
        if let Err(error) = self.life.handle(event, cx) {
            self.life.state = State::Closed(Ending::Failed(error));
        }
    }

    /// The next thing to do. All must be done, in order, before the next [`Event::Tick`].
    pub fn poll_action(&mut self) -> Option<Action> {
        self.shared.actions.pop_front()
    }

    /// When the next [`Event::Tick`] is due. `None` once the session has ended.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.shared.timeout.filter(|_| self.ending().is_none())
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.life.state {
            State::Closed(ending) => Some(ending),
            _ => None,
        }
    }

    /// Whether new messages must wait, because the fabric may yet take them.
    pub fn holds_messages(&self) -> bool {
        self.shared.held
    }

    /// An id for a link that the peer has dialled.
    pub fn name_link(&mut self) -> LinkId {
        self.shared.last_link += 1;
        self.shared.last_link
    }

    /// Whether a session that the peer initiates at this moment has crossed this one.
    pub fn is_new(&self, now: Instant) -> bool {
        self.ending().is_none() && (now < self.created + timers::CROSSING || self.life.is_asking())
    }
}
