//! Moves a session from TCP onto the fabric, and back there after a failure.
//!
//! The founder proposes links, the other end answers with its halves, and each link must carry a
//! ping and its echo. A new epoch then starts on the best that did.

mod candidate;
mod pairs;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::candidate::Candidate;
use self::pairs::Pair;
use super::note::{FabricOffer, MAX_LISTED, Note, Proposal};
use super::{Directory, Guard, Session};
use crate::devices::Offered;
use crate::events::Event;
use crate::protocol::MAX_RAILS;
use crate::protocol::bulk::{Rail, Way};
use crate::settings::TransportChoice;
use crate::transport::{Health, Link, Transport};
use crate::{Error, Result};

/// A link that has not echoed by then does not work, unless the peer has not looked at it.
const PROOF_TIME: Duration = Duration::from_secs(1);
/// Once some link has echoed, better ones get this long to follow.
const GRACE: Duration = Duration::from_millis(300);
/// The pause between rounds grows from the first to the second while nothing changes.
const RETRY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
/// Spare links in one round. Later rounds try the rest in turn.
const SPARES: usize = 6;
/// Connecting to an address that nobody has can hold this thread in the kernel for a second. A
/// round gives up on its other links after this long.
const CONNECT_TIME: Duration = Duration::from_millis(2500);
/// Rails that are lost sooner, with no message through, were of no use.
const BRIEF: Duration = Duration::from_secs(5);
/// After so many of those in a row, and for [`BRIEF`] in all, a ping no longer counts as proof.
const FUTILE: u32 = 3;

enum Phase {
    /// The founder proposes again at this time, if ever.
    Resting(Option<Instant>),
    /// The founder waits for `Answer`.
    Proposed,
    /// The founder waits for echoes. `checked`: the peer has looked for pings that had their time.
    Proving { deadline: Instant, checked: bool },
    /// The founder waits for `Checked`.
    Checking,
    /// A bit for each candidate to move to.
    Chosen(u32),
    /// The other end waits for pings.
    Echoing,
}

pub struct Negotiator {
    transport: Arc<dyn Transport>,
    preferred: Vec<Pair>,
    spare: Vec<Pair>,
    /// How many spares have been tried since the rails were lost.
    tried: usize,
    /// One of the ends forbids TCP.
    required: bool,
    phase: Phase,
    round: u32,
    round_began: Instant,
    candidates: Vec<Candidate>,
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
        state.mux.expect_rails();
        Ok(Some(Self {
            transport,
            preferred: pairs::preferred(&ours, &theirs),
            spare: pairs::spare(&ours, &theirs),
            tried: 0,
            required: ours.required || theirs.required,
            phase: Phase::Resting(Some(now)),
            round: 0,
            round_began: now,
            candidates: Vec::new(),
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
            Health::Up => self.transport.link(device, &session.link_options()),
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
        let first = self.tried % self.spare.len().max(1);
        let spare = self.spare[first..]
            .iter()
            .chain(&self.spare[..first])
            .take(wanted);
        self.candidates.clear();
        let mut links = Vec::new();
        for (index, &(ours, theirs)) in self.preferred.iter().chain(spare).enumerate() {
            let link = self.link(session, ours);
            let address = link.as_ref().map(|link| link.address()).unwrap_or_default();
            links.push(Proposal {
                device: theirs,
                address,
            });
            self.candidates
                .push(Candidate::new(ours, index < self.preferred.len(), link));
        }
        (self.round, self.phase) = (self.round + 1, Phase::Proposed);
        Note::Propose {
            round: self.round,
            links,
        }
        .send(&mut session.lock().mux);
    }

    pub fn handle(&mut self, session: &Arc<Session>, note: Note) {
        let (founder, began) = (session.end.founder, Instant::now());
        let in_time = || match began.elapsed() < CONNECT_TIME {
            true => Ok(()),
            false => Err(Error::remote("not tried")),
        };
        match (note, &self.phase) {
            (Note::Propose { round, links }, _) if !founder => {
                self.candidates.clear();
                for Proposal { device, address } in links.into_iter().take(MAX_RAILS + SPARES) {
                    let link = match address.is_empty() {
                        true => Err(Error::remote("not offered")),
                        false => in_time().and_then(|()| self.link(session, device)),
                    };
                    let mut candidate = Candidate::new(device, false, link);
                    candidate.then(|link| link.connect(&address));
                    self.candidates.push(candidate);
                }
                let half = |it: &Candidate| {
                    it.link
                        .as_ref()
                        .map(|link| link.address())
                        .map_err(Error::to_string)
                };
                let links = self.candidates.iter().map(half).collect();
                Note::Answer { round, links }.send(&mut session.lock().mux);
                (self.round, self.round_began, self.phase) =
                    (round, Instant::now(), Phase::Echoing);
            }
            (Note::Answer { round, links }, Phase::Proposed) if round == self.round => {
                let mut halves = links.into_iter();
                for candidate in &mut self.candidates {
                    let half = halves.next().unwrap_or(Err("no answer".into()));
                    let half =
                        half.map_err(|why| Error::remote(format_args!("at the peer: {why:.600}")));
                    candidate.then(|link| in_time().and(half).and_then(|half| link.connect(&half)));
                }
                self.round_began = Instant::now();
                self.phase = Phase::Proving {
                    deadline: self.round_began + PROOF_TIME,
                    checked: false,
                };
            }
            (Note::Check { round }, _) if !founder => {
                self.candidates.iter_mut().for_each(|it| it.prove(false));
                Note::Checked { round }.send(&mut session.lock().mux);
            }
            (Note::Checked { round }, Phase::Checking) if round == self.round => {
                self.phase = Phase::Proving {
                    deadline: began + GRACE,
                    checked: true,
                };
            }
            (Note::Fallback { reason }, _) if !founder && self.score == 0 && !self.required => {
                let here = self
                    .loss
                    .as_ref()
                    .map(|loss| format!(" (seen here: {loss})"));
                fall_back(
                    &mut session.lock(),
                    &format!("{reason:.600}{}", here.unwrap_or_default()),
                );
            }
            _ => {}
        }
    }

    /// Returns when it next needs a look.
    pub fn advance(&mut self, session: &Arc<Session>) -> Result<Option<Instant>> {
        let (founder, now) = (session.end.founder, Instant::now());
        if self.score == 0 {
            self.check_wait(session, now)?;
        }
        // Echoes mostly come at once, and a path that is blocked need not be watched closely.
        let pause = ((now - self.round_began) / 8).clamp(Duration::from_micros(200), GRACE / 4);
        match self.phase {
            Phase::Resting(Some(due)) if founder && now >= due => {
                if self.futile >= FUTILE
                    && now - self.away_since >= BRIEF
                    && self.give_up(session, now)?
                {
                    self.futile = FUTILE - 1;
                    self.phase = Phase::Resting(Some(now + RETRY.1));
                } else {
                    self.propose(session);
                }
            }
            Phase::Echoing => {
                self.candidates.iter_mut().for_each(|it| it.prove(false));
                if self.candidates.iter().any(Candidate::is_open) {
                    return Ok(Some(now + pause));
                }
                // An echo may still be on its way out.
                return Ok((!self.candidates.is_empty()).then_some(now + GRACE / 4));
            }
            Phase::Proving {
                mut deadline,
                checked,
            } => {
                self.candidates.iter_mut().for_each(|it| it.prove(true));
                let any_proven = self.candidates.iter().any(Candidate::is_proven);
                if any_proven {
                    deadline = deadline.min(now + GRACE);
                    self.phase = Phase::Proving { deadline, checked };
                }
                let mut open = self.candidates.iter().filter(|it| it.is_open());
                let awaited = open.any(|it| it.preferred || !any_proven);
                if awaited && now < deadline {
                    return Ok(Some(deadline.min(now + pause)));
                } else if awaited && !any_proven && !checked {
                    self.phase = Phase::Checking;
                    Note::Check { round: self.round }.send(&mut session.lock().mux);
                } else {
                    self.choose(session, now)?;
                }
            }
            _ => {}
        }
        Ok(match self.phase {
            Phase::Resting(due) => due.filter(|_| founder),
            _ => None,
        })
    }

    fn choose(&mut self, session: &Arc<Session>, now: Instant) -> Result<()> {
        let proven = || {
            self.candidates
                .iter()
                .enumerate()
                .filter(|(_, it)| it.is_proven())
        };
        let mut best: Vec<_> = proven().filter(|(_, it)| it.preferred).collect();
        if best.is_empty() {
            best.extend(proven().take(1));
        }
        if score(best.iter().map(|&(_, candidate)| candidate)) > self.score {
            self.phase = Phase::Chosen(best.iter().map(|(index, _)| 1 << index).sum());
            return Ok(());
        }
        let had_spares = self.candidates.len() > self.preferred.len();
        let spares_next = !had_spares && !self.spare.is_empty() && self.score == 0;
        if self.score == 0 && !spares_next {
            self.give_up(session, now)?;
        }
        self.tried += self.candidates.len() - self.preferred.len();
        self.candidates.clear();
        self.troubled = true;
        let pause = ((now - self.epoch.0) / 8).clamp(RETRY.0, RETRY.1);
        self.phase = Phase::Resting(Some(if spares_next { now } else { now + pause }));
        Ok(())
    }

    /// Lets TCP take over and returns true, unless that is forbidden.
    fn give_up(&mut self, session: &Arc<Session>, now: Instant) -> Result<bool> {
        let why = self.explain();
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

    fn explain(&mut self) -> String {
        let name = self.name();
        match (
            self.candidates.first_mut().map(|it| &mut it.link),
            &self.loss,
        ) {
            (Some(Ok(link)), _) => format!(
                "{name} from {} is blocked, though TCP works; check firewalls (RoCE: UDP port 4791), \
                 routes and MTU",
                link.status().route
            ),
            (Some(Err(error)), _) => format!("no {name} link works: {error}"),
            (None, Some(loss)) => format!("{name} links keep failing under load: {loss}"),
            (None, None) => format!("{name} links keep failing under load"),
        }
    }

    /// The round and the candidates that the next epoch should start on.
    pub fn chosen(&self) -> Option<(u32, u32)> {
        match self.phase {
            Phase::Chosen(bits) => Some((self.round, bits)),
            _ => None,
        }
    }

    /// Whether the founder has reason to drop the links in use for better ones.
    pub fn expects_switch(&self) -> bool {
        matches!(self.phase, Phase::Echoing)
            && self.round_began.elapsed() < PROOF_TIME
            && self.candidates.iter().any(Candidate::is_proven)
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
        let bits = wanted
            .filter(|&(round, _)| round == self.round)
            .map_or(0, |(_, bits)| bits);
        let all = std::mem::take(&mut self.candidates).into_iter().enumerate();
        let mut taken: Vec<_> = all
            .filter(|(index, it)| bits >> index & 1 == 1 && it.is_proven())
            .map(|(_, it)| it)
            .collect();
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
            0 => Some(now + GRACE * self.futile.saturating_sub(1).min(FUTILE)),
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
