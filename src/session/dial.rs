//! Dialling a peer: one attempt, and the search for a control link over every route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::route::Route;
use super::{Session, Tools};
use crate::protocol::handshake::{Handshake, Progress, Purpose, Reply, Request, Verdict};
use crate::protocol::liveness::{Liveness, SILENCE};
use crate::sys::{self, Interest};
use crate::transport::{Link, Transport};
use crate::{Error, Result};

/// A connection that the peer's kernel has not taken by then is made anew, from another port:
/// the kernel's own retries back off too far.
const PATIENCE: Duration = Duration::from_millis(600);
/// Lesser routes are tried this long after the best.
const HEAD_START: Duration = Duration::from_millis(200);
const STAGGER: Duration = Duration::from_millis(15);
/// How long a connected but unanswered attempt keeps lesser routes from being tried.
const SLOW_PEER: Duration = Duration::from_secs(2);

pub enum Outcome {
    Pending,
    /// The right process has answered, and waits for [`Attempt::ask`].
    Greeted,
    Replied(Reply),
}

pub struct Attempt {
    handshake: Handshake,
    started: Instant,
    patience: Duration,
    pub asked: bool,
}

impl Attempt {
    pub fn start(
        session: &Session,
        route: Route,
        failures: u32,
        tools: &Tools,
        now: Instant,
    ) -> Result<Self> {
        let options = session.link_options();
        let mut link = match route.local {
            Some(local) => tools.tcp.link(local, &options),
            None => tools.tcp.routed_link(route.remote, &options),
        }?;
        link.connect(route.remote.to_string().as_bytes())?;
        let directory = &session.directory;
        if let Some(fd) = link.descriptor() {
            directory.poller.watch(fd, session.token, Interest::Edges)?;
        }
        let handshake = Handshake::new(
            link,
            true,
            directory.process,
            sys::random()?,
            directory.settings.key,
        );
        // Every fourth try allows for a very long round trip.
        let patience = PATIENCE * if failures % 4 == 3 { 3 } else { 1 };
        Ok(Self {
            handshake,
            started: now,
            patience,
            asked: false,
        })
    }

    pub fn advance(&mut self, session: &Session, now: Instant) -> Result<Outcome> {
        match self.handshake.advance()? {
            Progress::Greeted { process } if process == session.pair.remote.process.get() => {
                Ok(Outcome::Greeted)
            }
            Progress::Greeted { .. } => Err(Error::os(
                "another process has its port",
                std::io::Error::from_raw_os_error(libc::ECONNREFUSED),
            )),
            Progress::Replied(reply)
                if reply.verdict == Verdict::Unknown
                    || self.handshake.signed_with(&session.key) =>
            {
                Ok(Outcome::Replied(reply))
            }
            Progress::Replied(_) => Err(Error::remote(
                "the answer was not signed with the session's key",
            )),
            _ if now - self.started < self.patience => Ok(Outcome::Pending),
            _ if self.handshake.is_connected()
                && self.handshake.link().status().silent_for < SILENCE =>
            {
                Ok(Outcome::Pending)
            }
            _ => Err(Error::remote("no answer")),
        }
    }

    pub fn ask(&mut self, session: &Session, request: &Request) {
        self.handshake.request(request, &session.key);
        self.asked = true;
        // A failure shows again in `advance`.
        let _ = self.handshake.advance();
    }

    pub fn into_link(self, session: &Session) -> Box<dyn Link> {
        let link = self.handshake.into_link();
        link.descriptor()
            .inspect(|&fd| session.directory.poller.forget(fd));
        link
    }

    /// Whether the peer's kernel has held the connection for long enough to rule out something
    /// that accepts and resets.
    fn shows_life(&mut self, now: Instant) -> bool {
        let held = self.handshake.is_connected() && now - self.started >= HEAD_START;
        held && self.handshake.link().status().silent_for < SILENCE
    }
}

impl Session {
    pub(super) fn request(&self, purpose: Purpose, route: Route, epoch: u32) -> Request {
        Request {
            purpose,
            session: self.end.id,
            founder: self.end.founder,
            from: self.pair.local,
            to: self.pair.remote,
            listen: self.listen.into(),
            traffic_class: self.pair.traffic_class.map_or(u16::MAX, u16::from).into(),
            bound: route.local.is_some(),
            epoch: epoch.into(),
            received: 0.into(),
            round: 0.into(),
            rails: 0.into(),
            lane: 0,
        }
    }
}

/// How soon to try again after `failures` in a row.
pub fn backoff(failures: u32) -> Duration {
    Duration::from_millis(match failures {
        0..6 => 1 << failures,
        6..100 => 40,
        _ => 200,
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// There is no link.
    Lost,
    /// A link has gone silent. It is kept until another is made.
    Silent,
    /// A route above the one in use may be back.
    Better,
    /// Fabric links are ready, and a new epoch is the way onto them.
    Switch,
}

struct Try {
    route: Route,
    attempt: Option<Attempt>,
    due: Instant,
    failures: u32,
    /// The address is known to be the peer's, so a refusal there means something.
    trusted: bool,
    last_error: Option<Error>,
}

/// Looks for a new control link.
pub struct Search {
    pub reason: Reason,
    tries: Vec<Try>,
}

pub enum Found {
    Nothing,
    /// [`Search::ask`] must follow.
    Greeted(usize),
    Replied(Route, Reply, Box<Attempt>),
    /// Trying again cannot help.
    Hopeless(Error),
}

impl Search {
    /// Tries `favoured` routes from `start` on, and the others a little later.
    pub fn new(
        reason: Reason,
        routes: &[Route],
        favoured: impl Fn(usize) -> bool,
        trusted: &[Route],
        start: Instant,
    ) -> Self {
        let entry = |(rank, &route): (usize, &Route)| Try {
            route,
            attempt: None,
            due: if favoured(rank) {
                start
            } else {
                start + HEAD_START + STAGGER * rank as u32
            },
            failures: 0,
            trusted: trusted.iter().any(|trusted| trusted.remote == route.remote),
            last_error: None,
        };
        Self {
            reason,
            tries: routes.iter().enumerate().map(entry).collect(),
        }
    }

    /// Whether a request is on its way, which the peer may be acting on.
    pub fn has_asked(&self) -> bool {
        self.tries
            .iter()
            .filter_map(|entry| entry.attempt.as_ref())
            .any(|attempt| attempt.asked)
    }

    pub fn is_connected(&self) -> bool {
        self.tries
            .iter()
            .filter_map(|entry| entry.attempt.as_ref())
            .any(|attempt| attempt.handshake.is_connected())
    }

    pub fn advance(
        &mut self,
        session: &Arc<Session>,
        liveness: &mut Liveness,
        first: bool,
        tools: &Tools,
        now: Instant,
    ) -> Found {
        let asked = self.has_asked();
        let (mut outranked, mut alive) = (false, false);
        for (index, entry) in self.tries.iter_mut().enumerate() {
            let outcome = match &mut entry.attempt {
                Some(attempt) => attempt.advance(session, now),
                None if now < entry.due || outranked || asked => continue,
                None => Attempt::start(session, entry.route, entry.failures, tools, now)
                    .and_then(|attempt| entry.attempt.insert(attempt).advance(session, now)),
            };
            match outcome {
                Ok(Outcome::Greeted) if !asked => return Found::Greeted(index),
                Ok(Outcome::Replied(reply)) => {
                    entry.failures += 1;
                    entry.due = now + backoff(entry.failures);
                    liveness.reached();
                    return entry.attempt.take().map_or(Found::Nothing, |attempt| {
                        Found::Replied(entry.route, reply, Box::new(attempt))
                    });
                }
                Ok(_) => {
                    if let Some(attempt) = &mut entry.attempt {
                        outranked |=
                            attempt.handshake.is_connected() && now - attempt.started < SLOW_PEER;
                        alive |= attempt.shows_life(now);
                    }
                }
                Err(error) => {
                    let exhausted = matches!(
                        error.errno(),
                        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
                    );
                    if first
                        && (exhausted
                            || (entry.trusted && error.kind() == crate::ErrorKind::InvalidUsage))
                    {
                        return Found::Hopeless(error);
                    }
                    if entry.trusted && error.errno() == Some(libc::ECONNREFUSED) {
                        liveness.refused(now);
                    } else if entry
                        .attempt
                        .as_ref()
                        .is_some_and(|attempt| attempt.handshake.is_connected())
                    {
                        liveness.not_refused();
                    }
                    entry.due = now
                        + if self.reason == Reason::Better {
                            PATIENCE
                        } else {
                            backoff(entry.failures)
                        };
                    (entry.attempt, entry.last_error) = (None, Some(error));
                    entry.failures += 1;
                }
            }
        }
        if alive {
            liveness.reached();
        }
        Found::Nothing
    }

    /// Commits to the attempt that was greeted.
    pub fn ask(&mut self, index: usize, session: &Session, request: impl Fn(Route) -> Request) {
        self.reason = Reason::Lost;
        for (at, entry) in self.tries.iter_mut().enumerate() {
            match &mut entry.attempt {
                Some(attempt) if at == index => attempt.ask(session, &request(entry.route)),
                other => *other = None,
            }
        }
    }

    /// When something is next due, if no descriptor says so first.
    pub fn next(&self, now: Instant) -> Instant {
        let due = self
            .tries
            .iter()
            .filter(|entry| entry.attempt.is_none() && entry.due > now)
            .map(|entry| entry.due);
        due.fold(now + Duration::from_millis(50), Instant::min)
    }

    /// Each route that was tried, and what became of it.
    pub fn account(&self, session: &Session) -> String {
        let interfaces = session.directory.devices.interfaces();
        let tried = self
            .tries
            .iter()
            .filter(|entry| entry.attempt.is_some() || entry.last_error.is_some());
        let line = |entry: &Try| {
            let outcome = entry
                .last_error
                .as_ref()
                .map_or("no answer".into(), Error::to_string);
            format!("{} ({outcome})", entry.route.describe(interfaces))
        };
        // NCCL cuts a line at about 1000 bytes.
        tried.take(4).map(line).collect::<Vec<_>>().join(", ")
    }
}
