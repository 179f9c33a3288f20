//! Moves a session from TCP onto the fabric, and back there after a failure.
//!
//! The founder proposes links, the other end answers with its halves, and each link must carry a
//! ping and its echo. A new epoch then starts on the best that did.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::note::{FabricOffer, MAX_LISTED, Note, Proposal};
use super::{Guard, Session};
use crate::events::Event;
use crate::protocol::MAX_RAILS;
use crate::protocol::bulk::{Rail, Way};
use crate::settings::TransportChoice;
use crate::transport::{Health, Link, Transport};
use crate::{Error, Result};

const PING: [u8; 8] = *b"rustnet?";
/// A link that has not echoed by then does not work.
const PROOF_TIME: Duration = Duration::from_secs(1);
/// Once some link has echoed, better ones get this long to follow.
const GRACE: Duration = Duration::from_millis(300);
const RETRY: Duration = Duration::from_secs(2);
/// Links in one round: a bit each in the handshake.
const MAX_CANDIDATES: usize = 24;

struct Candidate {
    device: usize,
    /// It joins the devices that NCCL chose.
    preferred: bool,
    link: Result<Box<dyn Link>>,
    sent: usize,
    heard: usize,
}

impl Candidate {
    fn new(device: usize, preferred: bool, link: Result<Box<dyn Link>>) -> Self {
        Self {
            device,
            preferred,
            link,
            sent: 0,
            heard: 0,
        }
    }

    fn is_proven(&self) -> bool {
        self.link.is_ok() && self.heard == PING.len() && self.sent == PING.len()
    }

    fn is_open(&self) -> bool {
        self.link.is_ok() && !self.is_proven()
    }

    fn then(&mut self, act: impl FnOnce(&mut dyn Link) -> Result<()>) {
        if let Ok(link) = &mut self.link
            && let Err(error) = act(&mut **link)
        {
            self.link = Err(error);
        }
    }

    /// The founder speaks first: only it knows that both ends are connected.
    fn prove(&mut self, founder: bool) {
        let (mut sent, mut heard) = (self.sent, self.heard);
        self.then(|link| {
            if heard < PING.len() {
                heard += link.recv(&mut [IoSliceMut::new(&mut [0; PING.len()][heard..])])?;
            }
            if sent < PING.len() && (founder || heard == PING.len()) {
                sent += link.send(&[IoSlice::new(&PING[sent..])])?;
            }
            link.flush().map(drop)
        });
        (self.sent, self.heard) = (sent, heard);
    }
}

enum Phase {
    /// The founder proposes again at this time, if ever.
    Resting(Option<Instant>),
    Proposed,
    Proving {
        deadline: Instant,
    },
    /// A bit for each candidate to move to.
    Chosen(u32),
}

pub struct Negotiator {
    transport: Arc<dyn Transport>,
    theirs: FabricOffer,
    phase: Phase,
    round: u32,
    candidates: Vec<Candidate>,
    /// How good the rails in use are; zero on TCP.
    score: usize,
    /// Other devices than the chosen ones are worth trying.
    troubled: bool,
    /// Since when messages have waited for the fabric.
    held_since: Instant,
}

fn score<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> usize {
    candidates
        .map(|candidate| 1 + usize::from(candidate.preferred))
        .sum()
}

impl Negotiator {
    /// `None` if the two ends have no fabric in common, and TCP will do.
    pub fn new(
        state: &mut Guard<'_>,
        theirs: Option<FabricOffer>,
        now: Instant,
    ) -> Result<Option<Self>> {
        let Some(transport) = state.session.directory.devices.fabric().cloned() else {
            return Ok(None);
        };
        let usable = |theirs: &FabricOffer| {
            theirs.name == transport.name()
                && !theirs.members.is_empty()
                && theirs.allowed.len().max(theirs.members.len()) <= MAX_LISTED
        };
        let Some(theirs) = theirs.filter(usable) else {
            let why = format!(
                "it offers no {} device; see its log, or run `rustnet doctor` there",
                transport.name()
            );
            if is_required(state.session) {
                return Err(Error::usage(format_args!(
                    "{why}; RUSTNET_TRANSPORT=rdma forbids falling back to TCP"
                )));
            }
            fall_back(state, &why);
            return Ok(None);
        };
        let (phase, candidates) = (Phase::Resting(Some(now)), Vec::new());
        Ok(Some(Self {
            transport,
            theirs,
            phase,
            round: 0,
            candidates,
            score: 0,
            troubled: false,
            held_since: now,
        }))
    }

    /// The pairs of devices, ours and theirs, that NCCL meant to be used.
    fn preferred(&self, session: &Session) -> Vec<(usize, usize)> {
        let (ours, theirs) = (&session.device.members, &self.theirs.members);
        let pairs = ours.len().max(theirs.len());
        let all = (0..pairs * self.transport.links_per_device().max(1)).take(MAX_RAILS);
        all.map(|index| {
            (
                ours[index % pairs % ours.len()],
                theirs[index % pairs % theirs.len()],
            )
        })
        .collect()
    }

    /// Other pairs, those that keep one of the chosen devices first.
    fn spare(&self, session: &Session, preferred: &[(usize, usize)]) -> Vec<(usize, usize)> {
        let ours = session.directory.devices.allowed().iter().enumerate();
        let all = ours.flat_map(|(i, &ours)| {
            self.theirs
                .allowed
                .iter()
                .enumerate()
                .map(move |(j, &theirs)| (i == j, ours, theirs))
        });
        let mut pairs: Vec<_> = all
            .filter(|&(_, ours, theirs)| !preferred.contains(&(ours, theirs)))
            .collect();
        pairs.sort_by_key(|&(same_rail, ours, theirs)| {
            let kept =
                session.device.members.contains(&ours) || self.theirs.members.contains(&theirs);
            (!kept, !same_rail)
        });
        pairs
            .into_iter()
            .map(|(_, ours, theirs)| (ours, theirs))
            .collect()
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
        let preferred = self.preferred(session);
        let spare = if self.troubled && self.score == 0 {
            self.spare(session, &preferred)
        } else {
            Vec::new()
        };
        let mut links = Vec::new();
        self.candidates.clear();
        for (index, &(ours, theirs)) in preferred
            .iter()
            .chain(&spare)
            .take(MAX_CANDIDATES)
            .enumerate()
        {
            let link = self.link(session, ours);
            links.push(Proposal {
                device: theirs,
                address: link.as_ref().map(|link| link.address()).unwrap_or_default(),
            });
            self.candidates
                .push(Candidate::new(ours, index < preferred.len(), link));
        }
        self.round += 1;
        self.phase = Phase::Proposed;
        Note::Propose {
            round: self.round,
            links,
        }
        .send(&mut session.lock().mux);
    }

    pub fn handle(&mut self, session: &Arc<Session>, note: Note, now: Instant) {
        match note {
            Note::Propose { round, links } if !session.end.founder => {
                self.candidates.clear();
                for Proposal { device, address } in links.into_iter().take(MAX_CANDIDATES) {
                    let link = if address.is_empty() {
                        Err(Error::remote("not offered"))
                    } else {
                        self.link(session, device)
                    };
                    let mut candidate = Candidate::new(device, false, link);
                    candidate.then(|link| link.connect(&address));
                    self.candidates.push(candidate);
                }
                let half = |candidate: &Candidate| {
                    candidate
                        .link
                        .as_ref()
                        .map(|link| link.address())
                        .map_err(Error::to_string)
                };
                Note::Answer {
                    round,
                    links: self.candidates.iter().map(half).collect(),
                }
                .send(&mut session.lock().mux);
                (self.round, self.phase) = (
                    round,
                    Phase::Proving {
                        deadline: now + 2 * PROOF_TIME,
                    },
                );
            }
            Note::Answer { round, links }
                if round == self.round && matches!(self.phase, Phase::Proposed) =>
            {
                for (candidate, half) in self.candidates.iter_mut().zip(links) {
                    candidate.then(|link| {
                        link.connect(
                            &half.map_err(|why| Error::remote(why).context("at the peer"))?,
                        )
                    });
                }
                self.phase = Phase::Proving {
                    deadline: Instant::now() + PROOF_TIME,
                };
            }
            Note::Fallback { reason } if self.score == 0 && !is_required(session) => {
                fall_back(&mut session.lock(), &reason)
            }
            _ => {}
        }
    }

    /// Returns when it next needs a look.
    pub fn advance(&mut self, session: &Arc<Session>, now: Instant) -> Result<Option<Instant>> {
        let founder = session.end.founder;
        match self.phase {
            Phase::Resting(Some(due)) if founder && now >= due => self.propose(session),
            Phase::Proving { mut deadline } => {
                self.candidates
                    .iter_mut()
                    .for_each(|candidate| candidate.prove(founder));
                let awaited = |candidate: &Candidate| {
                    candidate.is_open() && (candidate.preferred || !founder)
                };
                let any_proven = self.candidates.iter().any(Candidate::is_proven);
                if founder && any_proven {
                    deadline = deadline.min(now + GRACE);
                    self.phase = Phase::Proving { deadline };
                }
                let open = self
                    .candidates
                    .iter()
                    .any(|candidate| awaited(candidate) || (!any_proven && candidate.is_open()));
                if open && now < deadline {
                    return Ok(Some(now + Duration::from_millis(1)));
                }
                self.phase = Phase::Resting(None);
                if founder {
                    self.choose(session, now)?;
                } else {
                    self.candidates
                        .iter_mut()
                        .filter(|candidate| candidate.is_open())
                        .for_each(|candidate| {
                            candidate.link = Err(Error::remote("no ping"));
                        });
                }
            }
            _ => {}
        }
        if !founder && self.score == 0 && is_required(session) && self.round > 1 {
            self.check_patience(session, "no link carried a ping", now)?;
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
                .filter(|(_, candidate)| candidate.is_proven())
        };
        let mut best: Vec<_> = proven()
            .filter(|(_, candidate)| candidate.preferred)
            .collect();
        if best.is_empty() {
            best.extend(proven().take(1));
        }
        if score(best.iter().map(|&(_, candidate)| candidate)) > self.score {
            self.phase = Phase::Chosen(best.iter().map(|(index, _)| 1 << index).sum());
            return Ok(());
        }
        let why = self.explain();
        self.candidates.clear();
        let spares_left = !std::mem::replace(&mut self.troubled, true)
            && !self.spare(session, &self.preferred(session)).is_empty();
        self.phase = Phase::Resting(Some(if spares_left { now } else { now + RETRY }));
        if self.score > 0 || spares_left {
            return Ok(());
        }
        if is_required(session) {
            return self.check_patience(session, &why, now);
        }
        let mut state = session.lock();
        if state.held {
            fall_back(&mut state, &why);
            Note::Fallback { reason: why }.send(&mut state.mux);
        }
        Ok(())
    }

    fn check_patience(&self, session: &Session, why: &str, now: Instant) -> Result<()> {
        let waited = now - self.held_since;
        // The founder knows more, so it gets to speak first.
        let limit = session.directory.settings.peer_timeout
            + if session.end.founder {
                Duration::ZERO
            } else {
                2 * RETRY
            };
        if waited < limit {
            return Ok(());
        }
        Err(Error::remote(format_args!(
            "no {} path for {waited:.1?}: {why}; RUSTNET_TRANSPORT=rdma forbids falling back to TCP",
            self.transport.name()
        )))
    }

    fn explain(&mut self) -> String {
        let Some(candidate) = self.candidates.first_mut() else {
            return String::new();
        };
        let (name, device) = (
            self.transport.name(),
            &self.transport.devices()[candidate.device].name,
        );
        match &mut candidate.link {
            Ok(link) => format!(
                "{name} traffic is blocked on {device} {}, though TCP works; check firewalls, MTU and cabling",
                link.status().route
            ),
            Err(error) => format!("no {name} link on {device}: {error}"),
        }
    }

    /// The round and the candidates that the next epoch should start on.
    pub fn chosen(&self) -> Option<(u32, u32)> {
        match self.phase {
            Phase::Chosen(bits) => Some((self.round, bits)),
            _ => None,
        }
    }

    /// An epoch starts, on the given candidates if they are all here, or else on TCP.
    pub fn begin_epoch(
        &mut self,
        session: &Session,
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
        if self.score > 0 {
            (self.held_since, self.troubled) = (now, true);
        }
        self.score = score(taken.iter());
        let retry = match self.score {
            0 => Some(now),
            score if score < 2 * self.preferred(session).len() => Some(now + RETRY),
            _ => None,
        };
        self.phase = Phase::Resting(retry);
        taken
            .into_iter()
            .filter_map(|candidate| Some(Rail::new(candidate.link.ok()?, candidate.device)))
            .collect()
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

fn is_required(session: &Session) -> bool {
    session.directory.settings.transport == TransportChoice::Rdma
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
