//! The slow look at a session: whether its links still answer, and whom it is waiting for.

use std::io::IoSliceMut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::super::Guard;
use super::super::dial::{Reason, Search};
use super::super::note::Note;
use super::super::state::KNOCK;
use super::Driver;
use crate::events::Event;
use crate::protocol::liveness::SILENCE;
use crate::{Error, Result};

const BUSY_PERIOD: Duration = Duration::from_millis(100);
const IDLE_PERIOD: Duration = Duration::from_millis(400);
/// How often an idle fabric link is tried, and a better route.
const PROBE_PERIOD: Duration = Duration::from_secs(1);
/// A NIC's own retries take half a minute.
const RAIL_SILENCE: Duration = Duration::from_secs(1);

/// How much had got through on the kind of link that went silent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    Control(u64),
    Lane(u64),
}

pub struct Watch {
    due: Instant,
    probe_due: Instant,
    /// What had been sent at the last probe.
    sent: u64,
    warned: bool,
    /// Retransmissions on the links of this epoch, and of earlier ones.
    retransmissions: (u64, u64),
    /// Links have kept going silent at this mark since then, over this many epochs.
    stuck: Option<(Mark, Instant, u32)>,
    silent: bool,
    socket_lost: bool,
}

impl Watch {
    pub fn new(now: Instant) -> Self {
        Self {
            due: now,
            probe_due: now,
            sent: 0,
            warned: false,
            retransmissions: (0, 0),
            stuck: None,
            silent: false,
            socket_lost: false,
        }
    }

    /// Whether a new link has already failed to get further than the old one.
    pub fn is_futile(&self) -> bool {
        self.stuck.is_some_and(|(.., epochs)| epochs > 0)
    }

    /// Fails if connections keep being made and keep carrying nothing.
    pub fn begin_epoch(&mut self, state: &Guard<'_>, now: Instant) -> Result<()> {
        self.retransmissions = (0, self.retransmissions.0 + self.retransmissions.1);
        (self.probe_due, self.socket_lost) = (now + PROBE_PERIOD, false);
        if std::mem::take(&mut self.silent)
            && let Some((_, since, epochs)) = &mut self.stuck
        {
            *epochs += 1;
            if *epochs > 3 && now - *since >= state.session.directory.settings.peer_timeout {
                return Err(Error::remote(format_args!(
                    "for {:.1?} connections have opened but large packets have not arrived; \
                     check that the MTU is the same along the whole path",
                    now - *since
                )));
            }
        }
        Ok(())
    }
}

impl Driver {
    /// Returns when it is next due.
    pub(super) fn check(&mut self, now: Instant) -> Result<Instant> {
        let session = Arc::clone(&self.session);
        let mut state = session.lock();
        if self.on_rails && self.check_socket(&mut state) {
            self.active_until = now + super::LINGER;
            state.summon = true;
        }
        let busy =
            state.mux.open_requests() > 0 || !state.mux.is_acknowledged() || self.search.is_some();
        self.watch.due = self
            .watch
            .due
            .min(now + if busy { BUSY_PERIOD } else { IDLE_PERIOD });
        if now < self.watch.due {
            return Ok(self.watch.due);
        }
        self.watch.due = now + if busy { BUSY_PERIOD } else { IDLE_PERIOD };
        let probe = now >= self.watch.probe_due;
        if probe {
            self.watch.probe_due = now + PROBE_PERIOD;
        }
        self.check_waiting(&mut state, now);
        self.check_rails(&mut state, probe)?;

        let Some(links) = &mut state.links else {
            return Ok(self.watch.due);
        };
        let socket = links.socket.status();
        let round_trip = links
            .rails
            .first_mut()
            .map_or(socket.round_trip, |rail| rail.link.status().round_trip);
        let mut silence = (socket.silent_for, Mark::Control(state.mux.outbox().acked()));
        let (delivered, mut retransmissions) = (state.mux.delivered(), socket.retransmissions);
        let lanes: Vec<_> = state
            .lanes
            .iter()
            .filter(|lane| lane.outgoing)
            .cloned()
            .collect();
        drop(state);
        for status in lanes
            .iter()
            .filter_map(|lane| lane.with_link(|link| link.status()))
        {
            retransmissions += status.retransmissions;
            if status.silent_for > silence.0 {
                silence = (status.silent_for, Mark::Lane(delivered));
            }
        }
        self.watch.retransmissions.0 = retransmissions;
        let observed = &mut session.lock().observed;
        (observed.round_trip, observed.retransmissions) =
            (round_trip, retransmissions + self.watch.retransmissions.1);

        let reason = self.search.as_ref().map(|search| search.reason);
        match (silence.0 >= SILENCE, reason) {
            (true, None | Some(Reason::Better | Reason::Switch)) => {
                self.suspect(silence.0, silence.1, now)
            }
            // A stopped peer keeps its one probe, or its queue of connections would fill.
            (false, Some(Reason::Silent))
                if !self.search.as_ref().is_some_and(Search::is_connected) =>
            {
                (self.search, self.loss, self.watch.silent) = (None, None, false);
                self.liveness.reached();
            }
            (false, None) if probe && session.end.founder && !self.on_rails && self.rank() > 0 => {
                self.begin_search(Reason::Better, now);
            }
            _ => {}
        }
        Ok(self.watch.due)
    }

    /// With rails, the socket brings only knocks, last words and the peer's end. Returns
    /// whether it knocked.
    fn check_socket(&mut self, state: &mut Guard<'_>) -> bool {
        let Some(links) = state.links.as_mut().filter(|_| !self.watch.socket_lost) else {
            return false;
        };
        let mut bytes = [KNOCK; 4096];
        match links.socket.recv(&mut [IoSliceMut::new(&mut bytes)]) {
            Ok(count) => match bytes[..count].iter().position(|&byte| byte != KNOCK) {
                None => return count > 0,
                Some(start) => {
                    state.lose_links(Error::remote("it has left the fabric"));
                    let words = &bytes[start..count];
                    if let Ok(Note::Failed { .. }) = serde_json::from_slice(words) {
                        state.notes.push(words.to_vec());
                    }
                }
            },
            // An outage of the other network. If it is the peer's, the rails go silent too.
            Err(error)
                if matches!(
                    error.errno(),
                    Some(libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH)
                ) =>
            {
                self.watch.socket_lost = true;
            }
            Err(error) => state.lose_links(error),
        }
        false
    }

    fn suspect(&mut self, silent_for: Duration, mark: Mark, now: Instant) {
        let since = now.checked_sub(silent_for).unwrap_or(now);
        self.watch.silent = true;
        self.watch.stuck = self
            .watch
            .stuck
            .filter(|stuck| stuck.0 == mark && !self.on_rails)
            .or(Some((mark, since, 0)));
        let route = self
            .route
            .map(|route| route.describe(self.session.directory.devices.interfaces()));
        self.loss = Some((
            since,
            Error::remote(format_args!("{} went silent", route.unwrap_or_default())),
        ));
        self.begin_search(Reason::Silent, now);
    }

    fn check_waiting(&mut self, state: &mut Guard<'_>, now: Instant) {
        state.observed.waiting = state.mux.longest_wait(now);
        let timeout = self.session.directory.settings.peer_timeout;
        match state
            .observed
            .waiting
            .filter(|waiting| waiting.age >= timeout)
        {
            None => self.watch.warned = false,
            Some(waiting) if !self.watch.warned && !state.held && self.liveness.is_reachable() => {
                let what = if waiting.sending { "receive" } else { "send" };
                self.session.scope.emit(Event::Stalled {
                    peer: &state.peer(),
                    what,
                    age: waiting.age,
                });
                self.watch.warned = true;
            }
            Some(_) => {}
        }
    }

    fn check_rails(&mut self, state: &mut Guard<'_>, probe: bool) -> Result<()> {
        let (Some(fabric), Some(links), true) = (&self.fabric, &mut state.links, self.on_rails)
        else {
            return Ok(());
        };
        let down = fabric.check_health(&links.rails)?;
        let mut statuses = links.rails.iter_mut().map(|rail| rail.link.status());
        let silent = statuses.find(|status| status.silent_for >= RAIL_SILENCE);
        if let Some(why) = down
            .or(silent.map(|status| Error::remote(format_args!("{} went silent", status.route))))
        {
            state.lose_links(why);
        } else if probe
            && std::mem::replace(&mut self.watch.sent, state.mux.outbox().end())
                == state.mux.outbox().end()
        {
            // Nothing is gained by queueing pings for a peer that is stopped.
            if state.mux.outbox().unsent() == 0 {
                Note::Ping.send(&mut state.mux);
                self.watch.sent = state.mux.outbox().end();
            }
        }
        Ok(())
    }
}
