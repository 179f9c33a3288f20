//! The slow look at a session: whether its links still answer, and whom it is waiting for.

use std::cmp::Ordering;
use std::io::IoSliceMut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::super::dial::{Reason, Search};
use super::super::note::Note;
use super::super::state::KNOCK;
use super::super::{Guard, Lane};
use super::Driver;
use crate::events::Event;
use crate::protocol::bulk::Way;
use crate::protocol::liveness::{Futility, SILENCE};
use crate::transport::LinkStatus;
use crate::{Error, Result};

const BUSY_PERIOD: Duration = Duration::from_millis(100);
const IDLE_PERIOD: Duration = Duration::from_millis(400);
/// How often an idle fabric link is tried, and a better route.
const PROBE_PERIOD: Duration = Duration::from_secs(1);
/// A NIC's own retries take half a minute.
const RAIL_SILENCE: Duration = Duration::from_secs(1);

/// How often lanes are asked for errors in the first moments of a wait for large messages.
const SWEEP_PERIOD: Duration = Duration::from_millis(15);
/// A route that fails again this soon after traffic returned to it is left alone for longer
/// each time, up to as long.
const PROBATION: Duration = Duration::from_secs(60);

pub struct Watch {
    due: Instant,
    probe_due: Instant,
    sweep_due: Instant,
    /// The mark of large messages at the last sweep, and since when it has been there.
    swept: Option<(u64, Instant)>,
    /// What had been sent at the last probe.
    sent: u64,
    warned_of_stall: bool,
    warned_of_mtu: bool,
    /// Retransmissions on the links of this epoch, and of earlier ones.
    retransmissions: (u64, u64),
    futility: Futility,
    /// This epoch has gone silent, and the last one did on the same route.
    silent: bool,
    relapse: bool,
    /// How many such epochs in a row have gone silent before they carried anything.
    swallowed: u32,
    /// When traffic last returned to a better route, and how long it had stayed away.
    returned: Option<Instant>,
    absence: Duration,
    return_due: Instant,
    socket_lost: bool,
}

impl Watch {
    pub fn new(now: Instant) -> Self {
        Self {
            due: now,
            probe_due: now,
            sweep_due: now,
            swept: None,
            sent: 0,
            warned_of_stall: false,
            warned_of_mtu: false,
            retransmissions: (0, 0),
            futility: Futility::default(),
            silent: false,
            relapse: false,
            swallowed: 0,
            returned: None,
            absence: PROBE_PERIOD,
            return_due: now,
            socket_lost: false,
        }
    }

    /// Whether the route in use has swallowed packets of both sizes.
    pub fn shuns_route(&self) -> bool {
        self.swallowed > 1
    }

    /// A return to a better route has failed, at the price of a pause.
    pub fn postpone_return(&mut self, now: Instant) {
        self.absence = (4 * self.absence).min(PROBATION);
        self.return_due = now + self.absence;
    }

    /// `ranks` are those of the old route and the new. Fails if connections keep being made and
    /// keep carrying nothing.
    pub fn begin_epoch(
        &mut self,
        state: &mut Guard<'_>,
        loss: Option<&Error>,
        ranks: (usize, usize),
        now: Instant,
    ) -> Result<()> {
        self.retransmissions = (0, self.retransmissions.0 + self.retransmissions.1);
        (self.probe_due, self.socket_lost) = (now + PROBE_PERIOD, false);
        match ranks.1.cmp(&ranks.0) {
            Ordering::Less => self.returned = (state.observed.recoveries > 0).then_some(now),
            Ordering::Equal => {}
            Ordering::Greater => {
                self.absence = match self.returned.take() {
                    _ if self.shuns_route() => PROBATION,
                    Some(since) if now - since < PROBATION => (2 * self.absence).min(PROBATION),
                    _ => PROBE_PERIOD,
                };
                self.return_due = now + self.absence;
            }
        }

        let mut marks = state.mux.marks();
        // The peer may have replaced the last epoch before its silence showed here.
        let unrelieved = self.relapse && self.futility.is_stuck(marks);
        self.relapse = std::mem::take(&mut self.silent) || unrelieved;
        if ranks.0 != ranks.1 {
            (self.relapse, self.swallowed, state.small_packets) = (false, 0, false);
        }
        // The fabric has its own deadlines.
        marks.bulk = marks.bulk.filter(|_| state.mux.way() == Way::Lanes);
        let timeout = state.session.directory.settings.peer_timeout;
        let Some(time) = self.futility.begin_epoch(marks, now, timeout) else {
            return Ok(());
        };
        let last = loss.map_or(String::new(), |why| format!(" (last: {why})"));
        Err(Error::remote(format_args!(
            "for {time:.1?} connections have opened but their data has not arrived{last}; \
             check the MTU along the whole path, and firewalls that look into traffic"
        )))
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
            drop(state);
            return Ok(self
                .sweep(now)
                .map_or(self.watch.due, |due| due.min(self.watch.due)));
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
        let marks = state.mux.marks();
        let stuck = !self.on_rails && self.watch.futility.is_stuck(marks);
        if !stuck {
            self.watch.swallowed = 0;
            if state.small_packets && !std::mem::replace(&mut self.watch.warned_of_mtu, true) {
                session.scope.emit(Event::SmallPackets {
                    peer: &state.peer(),
                });
            }
        }
        drop(state);
        let (mut silence, mut retransmissions) = (Duration::ZERO, 0);
        for status in self.look_at_lanes().into_iter().chain([socket]) {
            retransmissions += status.retransmissions;
            silence = silence.max(status.silent_for);
        }
        self.watch.retransmissions.0 = retransmissions;
        let mut state = session.lock();
        state.observed.round_trip = round_trip;
        state.observed.retransmissions = retransmissions + self.watch.retransmissions.1;
        if state.links.is_none() {
            return Ok(now);
        }
        drop(state);

        let reason = self.search.as_ref().map(|search| search.reason);
        let displaced = session.end.founder && !self.on_rails && self.rank() > 0;
        match (silence >= SILENCE, reason) {
            (true, None | Some(Reason::Better | Reason::Switch)) => {
                self.suspect(silence, stuck, now)
            }
            // A stopped peer keeps its one probe, or its queue of connections would fill.
            (false, Some(Reason::Silent))
                if !self.search.as_ref().is_some_and(Search::is_connected) =>
            {
                (self.search, self.loss) = (None, None);
                self.liveness.reached();
            }
            (false, None) if probe && displaced && now >= self.watch.return_due => {
                self.begin_search(Reason::Better, now);
            }
            _ => {}
        }
        Ok(self.watch.due)
    }

    /// Looks at the lanes while large messages wait, and returns when to do so again. Once a lane
    /// has given its pieces to the kernel, nothing else would see that it has been reset.
    fn sweep(&mut self, now: Instant) -> Option<Instant> {
        if self.on_rails {
            return None;
        }
        if now >= self.watch.sweep_due {
            self.watch.sweep_due = now + SWEEP_PERIOD;
            let mark = self.session.lock().mux.marks().bulk;
            match self.watch.swept.filter(|swept| Some(swept.0) == mark) {
                None => self.watch.swept = mark.map(|mark| (mark, now)),
                Some((_, since)) if now - since < BUSY_PERIOD => drop(self.look_at_lanes()),
                Some(_) => {}
            }
        }
        let recent = self.watch.swept.filter(|swept| now - swept.1 < BUSY_PERIOD);
        recent.map(|_| self.watch.sweep_due)
    }

    /// The state of each outgoing lane. One that has failed ends the epoch.
    fn look_at_lanes(&self) -> Vec<LinkStatus> {
        let mut lanes = self.session.lock().lanes.clone();
        lanes.retain(|lane| lane.place.outgoing);
        let look = |lane: Arc<Lane>| {
            let status = lane.with_link(|link| {
                link.recv(&mut [IoSliceMut::new(&mut [0])])?;
                Ok(link.status())
            })?;
            // Only this thread begins epochs, so the lane is of this one or there is none.
            status
                .map_err(|error| self.session.lock().lose_links(error))
                .ok()
        };
        lanes.into_iter().filter_map(look).collect()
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

    /// Looks for a link to replace one that is silent. If that one had itself replaced a silent
    /// one and was `stuck` from its start, the next uses small packets.
    fn suspect(&mut self, silent_for: Duration, stuck: bool, now: Instant) {
        let since = now.checked_sub(silent_for).unwrap_or(now);
        if !std::mem::replace(&mut self.watch.silent, true) && self.watch.relapse && stuck {
            self.watch.swallowed += 1;
            self.session.lock().small_packets = true;
        }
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
            None => self.watch.warned_of_stall = false,
            Some(waiting) if !self.watch.warned_of_stall && self.liveness.is_reachable() => {
                let what = if waiting.sending { "receive" } else { "send" };
                self.session.scope.emit(Event::Stalled {
                    peer: &state.peer(),
                    what,
                    age: waiting.age,
                });
                self.watch.warned_of_stall = true;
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
