//! The life of a new link until it is used, the same for control connections, lanes and fabric
//! links.

use std::time::{Duration, Instant};

use super::io::{Action, Ask, Cx, LinkId, Step, Target};
use super::route::Route;
use super::timers::{CONNECT, QUICK_CONNECT, REPLY, SILENCE};
use crate::Error;
use crate::protocol::handshake::Purpose;
use crate::transport::tcp::Reading;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// There is no link, and `since` is when the next try is due.
    Waiting,
    Connecting,
    /// The peer's kernel or NIC has it.
    Connected,
    /// The peer's process has answered.
    Ready,
    /// A request is on its way that changes nothing at the peer.
    Probing,
    /// One is on its way that the peer may be acting on.
    Requested,
}

pub struct Dial {
    pub id: LinkId,
    pub phase: Phase,
    pub since: Instant,
    pub started: Instant,
    pub failures: u32,
    /// Why the last try failed.
    pub error: Option<Error>,
    pub reading: Reading,
}

impl Dial {
    pub fn new(due: Instant) -> Self {
        Self {
            id: 0,
            phase: Phase::Waiting,
            since: due,
            started: due,
            failures: 0,
            error: None,
            reading: Reading::default(),
        }
    }

    pub fn open(&mut self, target: Target, cx: &mut Cx<'_>) {
        cx.shared.last_link += 1;
        (self.id, self.started) = (cx.shared.last_link, cx.now);
        self.enter(Phase::Connecting, cx.now);
        cx.act(Action::Open(self.id, target));
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        if phase > self.phase {
            (self.phase, self.since) = (phase, now);
        }
    }

    pub fn is(&self, id: LinkId) -> bool {
        self.phase != Phase::Waiting && self.id == id
    }

    /// Follows `step`, unless that ends the try.
    pub fn update(&mut self, step: &Step, reading: Reading, now: Instant) {
        match step {
            Step::Connected => self.enter(Phase::Connected, now),
            Step::Ready => self.enter(Phase::Ready, now),
            Step::Replied(_) => {}
            Step::Opened(_) | Step::Failed(_) => return,
        }
        self.reading = reading;
    }

    /// `details` are the lane's number, the fabric links to move to, and the loss to leave behind.
    pub fn request(
        &mut self,
        purpose: Purpose,
        route: Route,
        (lane, fabric, loss): (u8, (u32, u32), u8),
        cx: &mut Cx<'_>,
    ) {
        match purpose {
            Purpose::Probe | Purpose::Measure => self.enter(Phase::Probing, cx.now),
            _ => self.enter(Phase::Requested, cx.now),
        }
        let ask = Ask {
            purpose,
            bound: route.local.is_some(),
            lane,
            fabric,
            loss,
        };
        cx.act(Action::Request(self.id, ask));
    }

    /// Whether its failures so far may be mere chance.
    pub fn is_fresh(&self) -> bool {
        self.failures < 5
    }

    /// Whether a TCP connection is not worth waiting for. One that the peer's kernel holds waits
    /// for its process without limit.
    pub fn is_overdue(&self, urgent: bool, cx: &mut Cx<'_>) -> bool {
        // Every fourth try allows for a round trip that is not known yet, and very long.
        let tries = if self.failures % 4 == 3 { 3 } else { 1 };
        match self.phase {
            Phase::Waiting => false,
            Phase::Connecting if urgent && self.is_fresh() && !cx.shared.round_trip.is_zero() => {
                cx.has_run(QUICK_CONNECT, self.since)
            }
            Phase::Connecting => cx.is_due(self.since + cx.time(CONNECT) * tries),
            _ if self.reading.status.silent_for >= cx.time(SILENCE) => true,
            Phase::Connected | Phase::Ready => false,
            Phase::Probing | Phase::Requested => cx.has_run(REPLY, self.since),
        }
    }

    /// Closes the link, if there is one, and has the next try wait for `pause`.
    pub fn close(&mut self, pause: Duration, cx: &mut Cx<'_>) {
        if self.phase != Phase::Waiting {
            cx.act(Action::Close(self.id));
        }
        (self.phase, self.since) = (Phase::Waiting, cx.now + pause);
    }

    pub fn fail(&mut self, error: Error, pause: Duration, cx: &mut Cx<'_>) {
        self.close(pause, cx);
        (self.error, self.failures) = (Some(error), self.failures.saturating_add(1));
    }

    pub fn failed_with(&self, codes: &[i32]) -> bool {
        let errno = self.error.as_ref().and_then(Error::errno);
        errno.is_some_and(|errno| codes.contains(&errno))
    }
}

pub fn no_answer() -> Error {
    Error::remote("no answer")
}

/// The errors of a host that has no room for another connection.
pub const EXHAUSTED: [i32; 4] = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS];
