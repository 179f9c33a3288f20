//! The service thread's part in a session: epochs, recovery, timers, and moving its bytes when
//! no caller does.

mod epoch;
#[cfg(any(test, feature = "fuzzing"))]
pub mod hostile;
mod watch;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::dial::{Reason, Search};
use super::fabric::{self, Negotiator};
use super::lanes::Supply;
use super::note::{About, MAX_LISTED, Note};
use super::route::{self, Route};
use super::{Directory, Ending, Session};
use crate::devices::Offered;
use crate::events::{Event, Labels};
use crate::progress::Pool;
use crate::protocol::liveness::Liveness;
use crate::sys::Interest;
use crate::transport::tcp::Tcp;
use crate::{Error, ErrorKind, Result};

/// How often a session in use is looked at, and so about how long a caller's leftovers wait.
const TICK: Duration = Duration::from_millis(4);
/// On rails only GIN's messages count on this thread, so without GIN ticks slow to this while
/// callers poll. Once they stop, it takes up to two ticks to notice.
const SLOWEST_TICK: Duration = Duration::from_millis(32);
/// Likewise, acknowledgements wait this long for a message to ride on.
const NEWS_ON_RAILS: Duration = Duration::from_millis(250);
/// Ticks go on for this long after a caller's last poll, to spare the next one a wake-up call.
const LINGER: Duration = Duration::from_millis(100);
/// A session without comms is closed after this long, and one that never had any after that.
const IDLE: Duration = Duration::from_millis(100);
const UNUSED: Duration = Duration::from_secs(10);

/// What the service thread lends to each driver.
pub struct Tools {
    pub tcp: Tcp,
    pub pool: Pool,
    /// How many sessions there are.
    pub sessions: usize,
    /// How many ranks share this process.
    pub ranks: usize,
}

pub struct Driver {
    pub session: Arc<Session>,
    /// The peer's listeners, and how many of them belong to its device.
    addresses: Vec<SocketAddr>,
    members: usize,
    routes: Vec<Route>,
    /// Routes whose far end is known to be the peer.
    trusted: Vec<Route>,
    /// That of the latest epoch.
    route: Option<Route>,
    search: Option<Search>,
    liveness: Liveness,
    /// When and why the last links were lost.
    loss: Option<(Instant, Error)>,
    /// The peer is known to be in our epoch.
    confirmed: bool,
    /// A record has failed its check, and that has been said.
    damaged: bool,
    supply: Option<Supply>,
    fabric: Option<Negotiator>,
    on_rails: bool,
    watch: watch::Watch,
    tick: Duration,
    active_until: Instant,
    idle_since: Option<Instant>,
    /// The poller has the links' descriptors, and has yet to report one.
    registered: bool,
    armed: bool,
    /// How far the control stream had been sent when news was first seen waiting, and the time.
    news_at: Option<(u64, Instant)>,
    last_look: Instant,
    /// When it asked to be tended next.
    due: Instant,
}

pub(super) fn introduce(directory: &Directory, device: &Offered) -> Note {
    Note::About(About {
        host: directory.host.clone(),
        pid: std::process::id(),
        labels: Labels::new(&directory.settings.env).to_string(),
        addresses: directory
            .addresses_for(device)
            .into_iter()
            .take(MAX_LISTED)
            .collect(),
        members: directory.interfaces_of(device).len(),
        fabric: fabric::offer(directory, device),
        tuning: crate::tuner::describe(&directory.settings),
    })
}

impl Driver {
    pub fn new(session: Arc<Session>, now: Instant) -> Self {
        let mut driver = Self {
            session,
            addresses: Vec::new(),
            members: 1,
            routes: Vec::new(),
            trusted: Vec::new(),
            route: None,
            search: None,
            liveness: Liveness::default(),
            loss: None,
            confirmed: false,
            damaged: false,
            supply: None,
            fabric: None,
            on_rails: false,
            watch: watch::Watch::new(now),
            tick: TICK,
            active_until: now,
            idle_since: None,
            registered: false,
            armed: false,
            news_at: None,
            last_look: now,
            due: now,
        };
        if driver.session.end.founder {
            driver.begin_search(Reason::Lost, now);
        }
        driver
    }

    fn routes_from(&self, member: usize, addresses: &[SocketAddr]) -> Vec<Route> {
        let directory = &self.session.directory;
        let own = directory.interfaces_of(&self.session.device);
        route::candidates(
            directory.devices.interfaces(),
            own[member % own.len()],
            addresses,
        )
    }

    fn learn_addresses(&mut self, addresses: Vec<SocketAddr>) {
        self.routes = self.routes_from(0, &addresses);
        self.trusted.extend(
            self.routes
                .iter()
                .find(|route| Some(route.remote.ip()) == addresses.first().map(SocketAddr::ip)),
        );
        self.addresses = addresses;
    }

    /// Does all that is due. `signalled` says that the poller reported one of its descriptors.
    /// Returns when to call again, or `None` once the session has ended.
    pub fn tend(&mut self, signalled: bool, tools: &mut Tools, now: Instant) -> Option<Instant> {
        self.armed &= !signalled;
        // If this process was stopped, its own silence says nothing about the peer.
        if now.saturating_duration_since(std::mem::replace(&mut self.last_look, now))
            > Duration::from_secs(2)
        {
            self.liveness.reached();
        }
        let late = now.saturating_duration_since(self.due);
        self.liveness.overslept(late);
        if let Some(search) = &mut self.search {
            search.overslept(late);
        }
        let outcome = self.try_tend(tools, now);
        self.due = *outcome.as_ref().unwrap_or(&now);
        let mut state = self.session.lock();
        if let Err(error) = &outcome {
            state.end(Ending::Failed(error.clone()));
        }
        if state.ending.is_none() {
            return outcome.ok();
        }
        state.summon = false;
        drop(state);
        self.session.fence();
        None
    }

    fn try_tend(&mut self, tools: &mut Tools, now: Instant) -> Result<Instant> {
        let session = Arc::clone(&self.session);
        let mut next = self.attend(now)?;
        let notes = std::mem::take(&mut session.lock().notes);
        for text in notes {
            let note = serde_json::from_slice(&text)
                .map_err(|cause| Error::remote(format_args!("its note is malformed: {cause}")))?;
            self.handle(note, now)?;
        }
        next = next.min(self.check(now)?);

        let mut state = session.lock();
        state.mux.outbox().check()?;
        let (broken, linked) = (state.broken.take(), state.links.is_some());
        let wants_lanes =
            state.wants_lanes && state.mux.is_resumed() && !state.held && !self.on_rails;
        if state.mux.live_comms() > 0 {
            self.idle_since = None;
        } else {
            let limit = if state.mux.was_used() { IDLE } else { UNUSED };
            let due = *self.idle_since.get_or_insert(now) + limit;
            if now >= due || broken.is_some() || session.scope.closed.load(Relaxed) {
                state.end(Ending::Spare);
            }
            next = next.min(due);
        }
        let (ended, epoch) = (state.ending.is_some(), state.mux.epoch());
        drop(state);
        if ended {
            return Ok(now);
        }
        if let Some(why) = broken {
            self.lost(why, now);
        }

        if linked && wants_lanes && self.supply.is_none() {
            self.supply = Some(Supply::new(
                &session,
                epoch,
                &self.lane_routes(),
                tools,
                now,
            ));
        }
        let lanes = self.supply.as_mut().and_then(|supply| {
            let missing = supply.missing();
            let due = supply.advance(&session, tools, now);
            self.armed &= supply.missing() == missing;
            if supply.missing() < missing {
                Some(now)
            } else {
                due
            }
        });
        let fabric = match &mut self.fabric {
            Some(fabric) if linked => fabric.advance(&session)?,
            _ => None,
        };
        // Any other search ends in a new epoch, but a better route may never come back.
        let is_free = (self.search.as_ref()).is_none_or(|search| search.reason == Reason::Better);
        if is_free && self.fabric.as_ref().and_then(Negotiator::chosen).is_some() {
            self.begin_search(Reason::Switch, now);
        }
        let search = self.seek(tools, now)?;

        let mut state = session.lock();
        state.transmit();
        if state.links.is_some() && state.ticking {
            next = next.min(now + self.tick);
        }
        Ok([lanes, fabric, search]
            .into_iter()
            .flatten()
            .fold(next, Instant::min))
    }

    fn handle(&mut self, note: Note, now: Instant) -> Result<()> {
        match note {
            Note::About(_) if self.session.lock().observed.pid.is_some() => {}
            Note::About(mut about) => {
                about.addresses.truncate(MAX_LISTED);
                let session = Arc::clone(&self.session);
                let mut state = session.lock();
                if state.observed.pid.is_some() {
                    return Err(Error::remote("it introduced itself twice"));
                }
                let short = |text: &str| text.chars().take(128).collect();
                let observed = &mut state.observed;
                (observed.host, observed.labels) = (short(&about.host), short(&about.labels));
                (observed.pid, observed.address) =
                    (Some(about.pid), about.addresses.first().copied());
                let ours = &crate::tuner::describe(&session.directory.settings);
                if about.tuning != *ours {
                    let (peer, theirs) = (&state.peer(), &short(&about.tuning));
                    (session.scope).emit(Event::TuningDiffers { peer, theirs, ours });
                }
                self.members = about.members.clamp(1, about.addresses.len().max(1));
                self.learn_addresses(about.addresses);
                if let Some(route) = self.route {
                    self.settle_route(route);
                }
                self.fabric = Negotiator::new(&mut state, about.fabric, now)?;
            }
            Note::Failed { reason, misuse } => {
                let kind = if misuse {
                    ErrorKind::InvalidUsage
                } else {
                    ErrorKind::Remote
                };
                return Err(Error::new(
                    kind,
                    format_args!("the peer gave up, saying of this host: {reason:.600}"),
                ));
            }
            note => {
                if let Some(fabric) = &mut self.fabric {
                    fabric.handle(&self.session, note);
                }
            }
        }
        Ok(())
    }

    /// The control link's route, and the best for each further member of a fused device.
    fn lane_routes(&self) -> Vec<Route> {
        let members = self
            .session
            .directory
            .interfaces_of(&self.session.device)
            .len()
            .max(self.members);
        let mut routes: Vec<_> = self.route.into_iter().collect();
        for member in (0..members).filter(|_| members > 1 && !self.addresses.is_empty()) {
            let mut theirs = self.addresses[..self.members].to_vec();
            theirs.rotate_left(member % self.members);
            let best = self.routes_from(member, &theirs).into_iter().next();
            routes.extend(best.filter(|best| !routes.contains(best)));
        }
        routes
    }

    /// Moves the session's bytes if no caller has since the last look, and has the poller report
    /// more. While callers poll, the poller must not know the links: each packet would wake us.
    fn attend(&mut self, now: Instant) -> Result<Instant> {
        let session = Arc::clone(&self.session);
        let poller = &session.directory.poller;
        let mut state = session.lock();
        let polled = std::mem::take(&mut state.polled);
        let relaxed = polled && self.on_rails && !state.mux.has_standing();
        self.tick = match relaxed {
            true => SLOWEST_TICK.min(2 * self.tick),
            false => TICK,
        };
        let furthest = state.mux.outbox().furthest();
        let waiting = self.news_at.filter(|news| news.0 == furthest);
        self.news_at = (state.mux.has_news()).then(|| waiting.unwrap_or((furthest, now)));
        if waiting.is_some_and(|(_, since)| !relaxed || now - since >= NEWS_ON_RAILS) {
            state.mux.hurry();
        }
        state.ticking = true;
        let mut busy = state.transmit();
        if !polled {
            busy |= state.receive();
            state.transmit();
            state = state.drive_own_lanes(!self.armed);
            busy |= state.transmit();
        }
        if state.mux.outbox().furthest() != furthest {
            state.mux.wake_all();
        }
        let moved = std::mem::take(&mut state.lanes_moved) && !polled;
        if polled || busy {
            self.active_until = now + LINGER;
        }

        let blocked = state.mux.must_flush();
        let lanes: Vec<_> = match polled {
            true if !self.registered => Vec::new(),
            _ => state
                .lanes
                .iter()
                .filter(|lane| lane.worker.is_none())
                .cloned()
                .collect(),
        };
        let rearm = !polled && (!self.armed || blocked || lanes.iter().any(|lane| lane.is_busy()));
        let disarm = polled && self.registered;
        let update = |link: &mut dyn crate::transport::Link, write| match link.descriptor() {
            Some(fd) if rearm => poller.watch(fd, session.token, Interest::Once { write }),
            Some(fd) if disarm => {
                poller.forget(fd);
                Ok(())
            }
            _ => Ok(()),
        };
        let mut unwatched = false;
        if let Some(links) = &mut state.links {
            update(links.control(), blocked)?;
            unwatched = links.control().descriptor().is_none();
        }
        state.ticking = now < self.active_until
            || state.mux.has_news()
            || state.writes_open
            || state.mux.lane_work() > 0;
        let pause = match state.ticking {
            _ if moved || (unwatched && busy && !polled && !blocked) => Duration::ZERO,
            true => self.tick,
            false if unwatched && state.mux.open_requests() > 0 => 3 * TICK,
            false if unwatched => LINGER,
            false => UNUSED,
        };
        drop(state);
        if rearm || disarm {
            for lane in lanes {
                lane.with_link(|link| update(link, lane.is_busy()))
                    .transpose()?;
            }
            (self.registered, self.armed) = (rearm, rearm);
        }
        Ok(now + pause)
    }
}
