//! Dialling a peer: one attempt, and the search for a control link over every route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::route::Route;
use super::{Session, Tools};
use crate::protocol::handshake::{Handshake, Progress, Purpose, Reply, Request, Verdict};
use crate::protocol::liveness::{Liveness, SILENCE};
use crate::sys::{self, Interest};
use crate::transport::{Link, Transport};
use crate::{Error, ErrorKind, Result};

/// A connection that the peer's kernel has not taken by then is made anew, from another port:
/// the kernel's own retries back off too far.
const PATIENCE: Duration = Duration::from_millis(600);
/// Lesser routes are tried this long after the best.
const HEAD_START: Duration = Duration::from_millis(200);
const STAGGER: Duration = Duration::from_millis(15);
/// How long a connected but unanswered attempt keeps lesser routes from being tried.
const SLOW_PEER: Duration = Duration::from_secs(1);
/// The same for a first connection, when a whole job may be queueing at that port.
const CROWDED_PEER: Duration = Duration::from_secs(10);
/// How long a route that has answered waits for a better one, and how long a connection must be
/// held to rule out something that accepts and resets.
const MOMENT: Duration = Duration::from_millis(25);

pub enum Outcome {
    Pending,
    /// The right process has answered, and waits for [`Attempt::ask`].
    Greeted,
    Replied(Reply),
}

pub struct Attempt {
    handshake: Handshake,
    started: Instant,
    /// When the peer's kernel was seen to have taken it, and when its process answered.
    connected: Option<Instant>,
    greeted: Option<Instant>,
    patience: Duration,
    /// The same for its reply. It grows, since a crowded peer gains nothing from a new attempt.
    reply_patience: Duration,
    pub asked: bool,
}

impl Attempt {
    pub fn start(
        session: &Arc<Session>,
        route: Route,
        for_lane: bool,
        failures: u32,
        tools: &Tools,
        now: Instant,
    ) -> Result<Self> {
        let options = session.link_options();
        let mut link = match route.local {
            Some(local) => tools.tcp.link(local, &options),
            None => tools.tcp.routed_link(route.remote, &options),
        }?;
        if for_lane && session.directory.settings.own_congestion {
            tools.tcp.shun_bbr(&*link);
        }
        if session.lock().small_packets {
            tools.tcp.use_small_packets(&*link);
        }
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
            connected: None,
            greeted: None,
            patience,
            reply_patience: 2 * PATIENCE * (1 + failures.min(4)),
            asked: false,
        })
    }

    pub fn advance(&mut self, session: &Session, now: Instant) -> Result<Outcome> {
        let progress = self.handshake.advance()?;
        self.connected = self
            .connected
            .or(self.handshake.is_connected().then_some(now));
        match progress {
            Progress::Greeted { process } if process == session.pair.remote.process.get() => {
                self.greeted.get_or_insert(now);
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
            // Its reply may be what was lost, which our kernel cannot see. If the process has
            // been stopped meanwhile, the next attempt waits for it.
            _ if self
                .greeted
                .is_some_and(|since| now - since >= self.reply_patience) =>
            {
                Err(Error::remote("no answer after its greeting"))
            }
            _ if self.is_held() => Ok(Outcome::Pending),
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

    /// Whether the peer's kernel has the connection, and still answers on it.
    fn is_held(&mut self) -> bool {
        self.connected.is_some() && self.handshake.link().status().silent_for < SILENCE
    }

    /// Whether it looks like one that waits for a process that is late or stopped.
    fn shows_life(&mut self, now: Instant) -> bool {
        let lasting = self.connected.is_some_and(|since| now - since >= MOMENT);
        lasting && self.is_held()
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

impl Try {
    /// Starts an attempt if there is none. After an error there is none.
    fn advance(&mut self, session: &Arc<Session>, tools: &Tools, now: Instant) -> Result<Outcome> {
        let mut attempt = match self.attempt.take() {
            Some(attempt) => attempt,
            None => Attempt::start(session, self.route, false, self.failures, tools, now)?,
        };
        let outcome = attempt.advance(session, now)?;
        self.attempt = Some(attempt);
        Ok(outcome)
    }

    fn rest(&mut self, reason: Reason, now: Instant) {
        let pause = if reason == Reason::Better {
            PATIENCE
        } else {
            backoff(self.failures)
        };
        (self.due, self.failures) = (now + pause, self.failures.saturating_add(1));
    }
}

fn is_hopeless(error: &Error, trusted: bool) -> bool {
    let exhausted = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS];
    error
        .errno()
        .is_some_and(|errno| exhausted.contains(&errno))
        || (trusted && error.kind() == ErrorKind::InvalidUsage)
}

/// Looks for a new control link.
pub struct Search {
    pub reason: Reason,
    /// When it began, or the peer's kernel last held one of its attempts.
    hopeful: Instant,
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
            hopeful: start,
            tries: routes.iter().enumerate().map(entry).collect(),
        }
    }

    /// How many routes it tries.
    pub fn routes(&self) -> usize {
        self.tries.len()
    }

    fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.tries.iter().filter_map(|entry| entry.attempt.as_ref())
    }

    /// Whether a request is on its way, which the peer may be acting on.
    pub fn has_asked(&self) -> bool {
        self.attempts().any(|attempt| attempt.asked)
    }

    pub fn is_connected(&self) -> bool {
        self.attempts().any(|attempt| attempt.connected.is_some())
    }

    /// Our own thread was `late`, and tried nothing meanwhile.
    pub fn overslept(&mut self, late: Duration) {
        self.hopeful += late;
    }

    /// Whether no attempt has got through for `time`.
    pub fn is_blocked(&self, time: Duration, now: Instant) -> bool {
        now >= self.hopeful + time && !self.is_connected()
    }

    /// The `first` link of a session gives up on errors that waiting seldom cures.
    pub fn advance(
        &mut self,
        session: &Arc<Session>,
        liveness: &mut Liveness,
        first: bool,
        tools: &Tools,
        now: Instant,
    ) -> Found {
        let asked = self.has_asked();
        let slow_peer = if first { CROWDED_PEER } else { SLOW_PEER };
        // Whether a better route is being tried, and whether it has connected.
        let (mut contested, mut outranked) = (false, false);
        let (mut alive, mut refused) = (false, false);
        for (index, entry) in self.tries.iter_mut().enumerate() {
            if entry.attempt.is_none() && (now < entry.due || outranked || asked) {
                continue;
            }
            let unanswered = |attempt: &Attempt| attempt.asked && now - attempt.started >= PATIENCE;
            let swallowed = entry.attempt.as_ref().is_some_and(unanswered);
            let outcome = entry.advance(session, tools, now);
            let Some(attempt) = &mut entry.attempt else {
                let Err(error) = outcome else { continue };
                if first && is_hopeless(&error, entry.trusted) {
                    return Found::Hopeless(error);
                }
                refused |= entry.trusted && error.errno() == Some(libc::ECONNREFUSED);
                entry.rest(self.reason, now);
                if swallowed {
                    // It would greet first again, and no other route would get a turn.
                    entry.due += 2 * HEAD_START;
                }
                entry.last_error = Some(error);
                continue;
            };
            let waited = attempt.greeted.is_some_and(|since| now - since >= MOMENT);
            match outcome {
                Ok(Outcome::Greeted) if !asked && (!contested || waited) => {
                    liveness.not_refused();
                    return Found::Greeted(index);
                }
                Ok(Outcome::Replied(reply)) => {
                    entry.rest(self.reason, now);
                    let attempt = entry.attempt.take();
                    return attempt.map_or(Found::Nothing, |it| {
                        Found::Replied(entry.route, reply, Box::new(it))
                    });
                }
                _ => {}
            }
            contested = true;
            outranked |= attempt
                .connected
                .is_some_and(|since| now - since < slow_peer);
            // A peer can be stopped after its greeting, but not every time.
            alive |= attempt.shows_life(now) && (attempt.greeted.is_none() || entry.failures < 3);
        }
        if alive {
            self.hopeful = now;
            liveness.reached();
        } else if refused && liveness.refused(now) {
            // Only another route can tell a firewall from a dead process, and there is little time.
            self.tries
                .iter_mut()
                .filter(|entry| entry.failures == 0)
                .for_each(|entry| entry.due = now);
        }
        Found::Nothing
    }

    /// Commits to the attempt that was greeted.
    pub fn ask(&mut self, index: usize, session: &Session, request: impl Fn(Route) -> Request) {
        self.reason = Reason::Lost;
        for (at, entry) in self.tries.iter_mut().enumerate() {
            match &mut entry.attempt {
                Some(attempt) if at == index => attempt.ask(session, &request(entry.route)),
                Some(_) if at < index => {
                    (entry.last_error).get_or_insert_with(|| Error::remote("no answer"));
                    entry.attempt = None;
                }
                other => *other = None,
            }
        }
    }

    /// When something is next due, if no descriptor says so first.
    pub fn next(&self, now: Instant) -> Instant {
        let due = |entry: &Try| match &entry.attempt {
            Some(attempt) if now - attempt.started < HEAD_START || attempt.greeted.is_some() => {
                now + MOMENT
            }
            Some(_) => now + 4 * MOMENT,
            None if entry.due >= now => entry.due,
            // It waits for a better route.
            None => now + 4 * MOMENT,
        };
        self.tries
            .iter()
            .map(due)
            .fold(now + PATIENCE, Instant::min)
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
