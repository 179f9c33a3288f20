//! Moves a session from TCP onto the fabric, and back there after a failure.
//!
//! The founder starts rounds until one proves better links than those in use. A new epoch then
//! starts on them.

mod candidate;
mod pairs;
mod round;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::candidate::Candidate;
use self::pairs::Pair;
use self::round::{Progress, Round};
use super::note::{FabricOffer, MAX_LISTED, Note, Proposal};
use super::{Directory, Guard, Session};
use crate::devices::Offered;
use crate::events::Event;
use crate::protocol::MAX_RAILS;
use crate::protocol::bulk::{Rail, Way};
use crate::settings::TransportChoice;
use crate::transport::{Health, Link, LinkOptions, Peer, Transport};
use crate::{Error, Result};

/// The pause between rounds grows from the first to the second while nothing changes.
const RETRY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
/// Spare links in one round. Later rounds try the rest in turn.
const SPARES: usize = 6;
/// Rails that are lost sooner, with no message through, were of no use.
const BRIEF: Duration = Duration::from_secs(5);
/// After so many of those in a row, and for [`BRIEF`] in all, a ping no longer counts as proof.
const FUTILE: u32 = 3;

enum Phase {
    /// The founder proposes again at this time, if ever.
    Resting(Option<Instant>),
    Trying(Round),
    /// With a bit for each candidate to move to.
    Chosen(Round, u32),
}

pub struct Negotiator {
    transport: Arc<dyn Transport>,
    options: LinkOptions,
    preferred: Vec<Pair>,
    spare: Vec<Pair>,
    /// How many spares have been tried since the rails were lost.
    tried: usize,
    /// One of the ends forbids TCP.
    required: bool,
    phase: Phase,
    rounds: u32,
    /// How good the rails in use are; zero on TCP.
    score: usize,
    /// Other devices than the chosen ones are worth trying.
    troubled: bool,
    /// When this epoch began, and how many messages had passed by then.
    epoch: (Instant, u64),
    /// Since when no rails have been of use, how many were tried, and how the last were lost.
    away_since: Instant,
    futile: u32,
    loss: Option<Error>,
}

/// What this end tells the peer about its fabric.
pub fn offer(directory: &Directory, device: &Offered) -> Option<FabricOffer> {
    let listed = |devices: &[usize]| devices.iter().copied().take(MAX_LISTED).collect();
    directory.devices.fabric().map(|fabric| FabricOffer {
        name: fabric.name().into(),
        members: listed(&device.members),
        allowed: listed(directory.devices.allowed()),
        links: fabric.links_per_device(),
        required: directory.settings.transport == TransportChoice::Rdma,
    })
}

fn score<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> usize {
    candidates
        .map(|candidate| 1 + usize::from(candidate.preferred))
        .sum()
}

const FORBIDDEN: &str = "RUSTNET_TRANSPORT=rdma forbids falling back to TCP";

impl Negotiator {
    /// `None` if the two ends have no fabric in common, and TCP will do.
    pub fn new(
        state: &mut Guard<'_>,
        theirs: Option<FabricOffer>,
        now: Instant,
    ) -> Result<Option<Self>> {
        let session = state.session;
        let ours = offer(&session.directory, &session.device);
        let Some((transport, ours)) = session.fabric().cloned().zip(ours) else {
            return Ok(None);
        };
        let usable = |theirs: &FabricOffer| {
            theirs.name == ours.name
                && !theirs.members.is_empty()
                && theirs.allowed.len().max(theirs.members.len()) <= MAX_LISTED
                && theirs
                    .allowed
                    .iter()
                    .chain(&theirs.members)
                    .all(|&device| device <= u16::MAX.into())
        };
        let Some(theirs) = theirs.filter(usable) else {
            let why = format!(
                "it offers no {} device; see its log, or run `rustnet doctor` there",
                ours.name
            );
            if ours.required {
                return Err(Error::usage(format_args!("{why}; {FORBIDDEN}")));
            }
            fall_back(state, &why);
            return Ok(None);
        };
        state.mux.expect_rails(true);
        let (process, seen) = (session.pair.remote.process.get(), &state.observed);
        Ok(Some(Self {
            transport,
            options: LinkOptions {
                peer: seen.pid.map(|pid| Peer::new(process, pid, &seen.host)),
                ..session.link_options()
            },
            preferred: pairs::preferred(&ours, &theirs),
            spare: pairs::spare(&ours, &theirs),
            tried: 0,
            required: ours.required || theirs.required,
            phase: Phase::Resting(Some(now)),
            rounds: 0,
            score: 0,
            troubled: false,
            epoch: (now, 0),
            away_since: now,
            futile: 0,
            loss: None,
        }))
    }

    fn link(&self, session: &Session, device: usize) -> Result<Box<dyn Link>> {
        if !session.directory.devices.allowed().contains(&device) {
            return Err(Error::remote("no such device"));
        }
        match self.transport.health(device) {
            Health::Up => self.transport.link(device, &self.options),
            Health::Down(why) => Err(Error::remote(why)),
            Health::Fatal(error) => Err(error),
        }
    }

    fn propose(&mut self, session: &Arc<Session>) {
        let wanted = if self.troubled && self.score == 0 {
            SPARES
        } else {
            0
        };
        let (tried, untried) = self.spare.split_at(self.tried % self.spare.len().max(1));
        let pairs = self
            .preferred
            .iter()
            .chain(untried.iter().chain(tried).take(wanted));
        let candidates = pairs.enumerate().map(|(index, &(ours, theirs))| {
            let preferred = index < self.preferred.len();
            (
                Candidate::new(ours, preferred, self.link(session, ours)),
                theirs,
            )
        });
        let candidates = candidates.collect();
        self.rounds += 1;
        self.phase = Phase::Trying(Round::propose(session, self.rounds, candidates));
    }

    pub fn handle(&mut self, session: &Arc<Session>, note: Note) {
        let founder = session.end.founder;
        match note {
            Note::Propose { round, links } if !founder => {
                self.phase = Phase::Resting(None);
                let half = |Proposal { device, address }| {
                    let link = match address.is_empty() {
                        true => Err(Error::remote("not offered")),
                        false => self.link(session, device),
                    };
                    let mut candidate = Candidate::new(device, false, link);
                    candidate.connect(Ok(address));
                    candidate
                };
                let candidates = links
                    .into_iter()
                    .take(MAX_RAILS + SPARES)
                    .map(half)
                    .collect();
                self.phase = Phase::Trying(Round::answer(round, candidates));
            }
            Note::Fallback { reason } if !founder && self.score == 0 && !self.required => {
                let here = self
                    .loss
                    .as_ref()
                    .map(|loss| format!(" (seen here: {loss})"));
                let why = format!("{reason:.600}{}", here.unwrap_or_default());
                fall_back(&mut session.lock(), &why);
            }
            note => {
                if let Phase::Trying(round) = &mut self.phase {
                    round.handle(session, note);
                }
            }
        }
    }

    /// Returns when it next needs a look.
    pub fn advance(&mut self, session: &Arc<Session>) -> Result<Option<Instant>> {
        let (founder, now) = (session.end.founder, Instant::now());
        if self.score == 0 {
            self.check_wait(session, now)?;
        }
        match std::mem::replace(&mut self.phase, Phase::Resting(None)) {
            Phase::Resting(Some(due)) if founder && now >= due => {
                let futile = self.futile >= FUTILE && now - self.away_since >= BRIEF;
                if futile && self.give_up(session, self.explain(None), now)? {
                    self.futile = FUTILE - 1;
                    self.phase = Phase::Resting(Some(now + RETRY.1));
                } else {
                    self.propose(session);
                }
            }
            Phase::Trying(mut round) => match round.advance(session, now) {
                Progress::Decided => self.phase = self.choose(session, round, now)?,
                Progress::Waiting(due) => {
                    self.phase = Phase::Trying(round);
                    return Ok(due);
                }
            },
            phase => self.phase = phase,
        }
        Ok(match self.phase {
            Phase::Resting(due) => due.filter(|_| founder),
            _ => None,
        })
    }

    fn choose(&mut self, session: &Arc<Session>, mut round: Round, now: Instant) -> Result<Phase> {
        let proven = || {
            round
                .candidates
                .iter()
                .enumerate()
                .filter(|(_, it)| it.is_proven())
        };
        let mut best: Vec<_> = proven().filter(|(_, it)| it.preferred).collect();
        if best.is_empty() {
            best.extend(proven().take(1));
        }
        if score(best.iter().map(|&(_, candidate)| candidate)) > self.score {
            let bits = best.iter().map(|(index, _)| 1 << index).sum();
            let first = best[0].0;
            if self.score == 0 {
                self.report_detour(session, &mut round, first);
            }
            return Ok(Phase::Chosen(round, bits));
        }
        let spares = round.candidates.len() - self.preferred.len();
        (self.troubled, self.tried) = (true, self.tried + spares);
        if self.score == 0 {
            if spares == 0 && !self.spare.is_empty() {
                return Ok(Phase::Resting(Some(now)));
            }
            self.give_up(session, self.explain(round.candidates.first_mut()), now)?;
        }
        Ok(self.rest(now))
    }

    fn rest(&self, now: Instant) -> Phase {
        let pause = ((now - self.epoch.0) / 8).clamp(RETRY.0, RETRY.1);
        Phase::Resting(Some(now + pause))
    }

    /// Drops the chosen links, since no epoch could be started on them.
    pub fn call_off(&mut self, session: &Arc<Session>, tried: &str, now: Instant) -> Result<()> {
        self.phase = self.rest(now);
        if self.score == 0 {
            let why = format!(
                "{} works, but moving onto it takes a new TCP connection; tried {tried}; \
                 check firewalls and this host's limits",
                self.name()
            );
            self.give_up(session, why, now)?;
        }
        Ok(())
    }

    /// Warns if traffic is about to go without a pair of devices that NCCL chose.
    fn report_detour(&self, session: &Arc<Session>, round: &mut Round, first: usize) {
        let mut candidates = round.candidates.iter_mut();
        let Some(failed) = candidates.find(|it| it.preferred && !it.is_proven()) else {
            return;
        };
        let why = &self.explain(Some(failed));
        if let Ok(link) = &mut round.candidates[first].link {
            let (peer, route) = (&session.lock().peer(), &link.status().route);
            session.scope.emit(Event::Rerouted { peer, route, why });
        }
    }

    /// Lets TCP take over and returns true, unless that is forbidden.
    fn give_up(&self, session: &Arc<Session>, why: String, now: Instant) -> Result<bool> {
        if !self.required {
            let mut state = session.lock();
            fall_back(&mut state, &why);
            Note::Fallback { reason: why }.send(&mut state.mux);
        } else if now - self.away_since >= session.directory.settings.peer_timeout {
            return Err(self.no_path(now, format_args!("{why}; {FORBIDDEN}")));
        }
        Ok(!self.required)
    }

    /// Fails if what only the fabric can carry has waited too long, or its device is gone for good.
    fn check_wait(&self, session: &Arc<Session>, now: Instant) -> Result<()> {
        for &device in &session.device.members {
            if let Health::Fatal(error) = self.transport.health(device) {
                return Err(error);
            }
        }
        let overdue = now.saturating_duration_since(self.away_since)
            >= session.directory.settings.peer_timeout;
        if overdue && session.lock().mux.is_stranded() {
            return Err(self.no_path(now, format_args!("TCP cannot fill GPU memory under LL or LL128 without risking a wrong sum; repair the \
                     path, or set NCCL_PROTO=Simple or NCCL_NET_GDR_LEVEL=LOC"
                ),
            ));
        }
        Ok(())
    }

    fn no_path(&self, now: Instant, rest: std::fmt::Arguments<'_>) -> Error {
        let (name, waited) = (self.name(), now - self.away_since);
        Error::remote(format_args!("no {name} path for {waited:.1?}: {rest}"))
    }

    fn explain(&self, failed: Option<&mut Candidate>) -> String {
        let name = self.name();
        match (failed.map(|it| &mut it.link), &self.loss) {
            (Some(Ok(link)), _) => format!(
                "{name} from {} is blocked, though TCP works; check firewalls (RoCE: UDP port 4791), \
                 routes and MTU",
                link.status().route
            ),
            (Some(Err(error)), _) => format!("the {name} link does not work: {error}"),
            (None, Some(loss)) => format!("{name} links keep failing under load: {loss}"),
            (None, None) => format!("{name} links keep failing under load"),
        }
    }

    /// The round and the candidates that the next epoch should start on.
    pub fn chosen(&self) -> Option<(u32, u32)> {
        match &self.phase {
            Phase::Chosen(round, bits) => Some((round.number, *bits)),
            _ => None,
        }
    }

    /// Whether the founder has reason to drop the links in use for better ones.
    pub fn expects_switch(&self) -> bool {
        matches!(&self.phase, Phase::Trying(round) if round.has_echoed())
    }

    /// Notes why the links of this epoch are gone.
    pub fn lost(&mut self, why: &Error) {
        if self.score > 0 {
            self.loss = Some(why.clone());
        }
    }

    /// An epoch starts, on the given candidates if they are all here, or else on TCP.
    pub fn begin_epoch(
        &mut self,
        session: &Arc<Session>,
        wanted: Option<(u32, u32)>,
        now: Instant,
    ) -> Vec<Rail> {
        let (candidates, bits) = match (
            std::mem::replace(&mut self.phase, Phase::Resting(None)),
            wanted,
        ) {
            (Phase::Trying(round) | Phase::Chosen(round, _), Some((number, bits)))
                if number == round.number =>
            {
                (round.candidates, bits)
            }
            _ => (Vec::new(), 0),
        };
        let is_taken = |(index, it): &(usize, Candidate)| bits >> index & 1 == 1 && it.is_proven();
        let taken = candidates.into_iter().enumerate().filter(is_taken);
        let mut taken: Vec<_> = taken.map(|(_, it)| it).collect();
        if taken.len() != bits.count_ones() as usize || taken.len() > MAX_RAILS {
            taken.clear();
        }
        let totals = session.lock().mux.totals();
        let messages = totals.messages_sent + totals.messages_received;
        let (began, before) = std::mem::replace(&mut self.epoch, (now, messages));
        if self.score > 0 {
            let useless = taken.is_empty() && messages == before && now - began < BRIEF;
            self.futile = if useless { self.futile + 1 } else { 0 };
            (self.troubled, self.tried) = (true, 0);
            if self.futile <= 1 {
                self.away_since = now;
            }
        }
        self.score = score(taken.iter());
        self.phase = Phase::Resting(match self.score {
            0 => Some(now + RETRY.0 / 8 * self.futile.saturating_sub(1).min(FUTILE)),
            score if score < 2 * self.preferred.len() => Some(now + RETRY.0),
            _ => None,
        });
        let rail = |it: Candidate| Some(Rail::new(it.link.ok()?, it.device));
        taken.into_iter().filter_map(rail).collect()
    }

    /// `Ok(Some(why))` if a device under `rails` is down, and an error if one is lost for good.
    pub fn check_health(&self, rails: &[Rail]) -> Result<Option<Error>> {
        for rail in rails {
            match self.transport.health(rail.device) {
                Health::Up => {}
                Health::Down(why) => return Ok(Some(Error::remote(why))),
                Health::Fatal(error) => return Err(error),
            }
        }
        Ok(None)
    }

    pub fn name(&self) -> &'static str {
        self.transport.name()
    }
}

fn fall_back(state: &mut Guard<'_>, why: &str) {
    if std::mem::take(&mut state.held) {
        state.session.scope.emit(Event::FellBack {
            peer: &state.peer(),
            why,
        });
        if state.links.is_some() {
            state.mux.set_way(Way::Lanes);
        }
        state.mux.wake_all();
    }
}
