//! Moves a session from TCP onto the fabric, and back there after a failure.
//!
//! In a round, the initiator proposes links, the other end answers with its halves, and each link
//! must echo a ping. Rounds go on until one proves better links than those in use.

use std::time::{Duration, Instant};

use super::io::{Action, Cx, LinkId, Step, Target};
use super::link::{Dial, Phase};
use super::note::{FabricOffer, MAX_LISTED, Note, Proposal};
use super::pairs::{self, Pair};
use super::timers::{ECHO, ECHO_GRACE, FABRIC_BRIEF, FABRIC_CONNECT, FABRIC_RETRY};
use crate::events::Event;
use crate::protocol::MAX_FABRIC_LINKS;
use crate::protocol::bulk::Way;
use crate::transport::tcp::Reading;
use crate::{Error, Result};

/// Spare links in one round. Later rounds try the rest in turn.
const SPARES: usize = 6;
/// After so many sets of links in a row that carried nothing, a ping no longer counts as proof.
const WASTED: u32 = 3;
const FORBIDDEN: &str = "RUSTNET_TRANSPORT=rdma forbids falling back to TCP";

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The initiator starts a round at this time, if ever.
    Resting(Option<Instant>),
    /// It opens its halves, waits for the `Answer`, and waits for echoes.
    Opening,
    Proposed,
    Proving {
        deadline: Instant,
        checked: bool,
    },
    /// Some have not come, and it asks whether the peer has looked for pings.
    Checking,
    /// It has a bit for each link to move to.
    Chosen(u32),
    /// The other end connects its halves, and echoes.
    Answering,
    Echoing(Instant),
}

struct Candidate {
    dial: Dial,
    /// The peer's device, or this end's address once that is known.
    proposal: Proposal,
}

pub struct Fabric {
    pub name: &'static str,
    preferred: Vec<Pair>,
    /// They are tried beside the preferred pairs, and take their place if only they work.
    cabled: Vec<Pair>,
    spare: Vec<Pair>,
    /// How many spares have been tried. `None` while the preferred pairs have not failed.
    tried: Option<usize>,
    /// One of the ends forbids TCP.
    required: bool,
    stage: Stage,
    round: u32,
    /// The preferred ones first.
    links: Vec<Candidate>,
    /// How good the links in use are; zero on TCP.
    score: usize,
    /// When this epoch began, and how many messages had passed by then.
    epoch: (Instant, u64),
    /// Since when no links have been of use, how many sets were tried, and how the last was lost.
    away_since: Instant,
    wasted: u32,
    loss: Option<Error>,
}

impl Fabric {
    /// `None` if the two ends have no fabric in common, and TCP will do.
    pub fn new(theirs: Option<FabricOffer>, cx: &mut Cx<'_>) -> Result<Option<Self>> {
        let Some((name, ours)) = &cx.config.fabric else {
            return Ok(None);
        };
        let sane = |list: &[usize]| list.len() <= MAX_LISTED && list.iter().all(|it| it >> 16 == 0);
        let usable = |it: &FabricOffer| {
            it.name == *name && !it.members.is_empty() && sane(&it.members) && sane(&it.allowed)
        };
        let Some(theirs) = theirs.filter(usable) else {
            let why =
                format!("it offers no {name} device; see its log, or run `rustnet doctor` there");
            if ours.required {
                return Err(Error::usage(format_args!("{why}; {FORBIDDEN}")));
            }
            fall_back(&why, cx);
            return Ok(None);
        };
        Ok(Some(Self {
            name,
            preferred: pairs::preferred(ours, &theirs),
            cabled: pairs::cabled(ours, &theirs),
            spare: pairs::spare(ours, &theirs),
            tried: None,
            required: ours.required || theirs.required,
            stage: Stage::Resting(Some(cx.now)),
            round: 0,
            links: Vec::new(),
            score: 0,
            epoch: (cx.now, 0),
            away_since: cx.now,
            wasted: 0,
            loss: None,
        }))
    }

    fn open(&mut self, device: usize, theirs: usize, cx: &mut Cx<'_>) -> &mut Dial {
        let (mut dial, address) = (Dial::new(cx.now), Vec::new());
        dial.open(Target::Fabric { device }, cx);
        let device = theirs;
        let proposal = Proposal { device, address };
        self.links.push(Candidate { dial, proposal });
        let last = self.links.len() - 1;
        &mut self.links[last].dial
    }

    /// Closes the links of this round, and starts the next `after` so long, if ever.
    fn rest(&mut self, after: Option<Duration>, cx: &mut Cx<'_>) {
        (self.links.drain(..)).for_each(|mut link| link.dial.close(Duration::ZERO, cx));
        self.stage = Stage::Resting(after.map(|after| cx.now + after));
        cx.wake(cx.now);
    }

    fn retry_pause(&self, now: Instant) -> Option<Duration> {
        Some(((now - self.epoch.0) / 8).clamp(FABRIC_RETRY.0, FABRIC_RETRY.1))
    }

    pub fn update(&mut self, id: LinkId, step: &Step, reading: &Reading, cx: &mut Cx<'_>) {
        for link in self.links.iter_mut().filter(|link| link.dial.is(id)) {
            link.dial.update(step, reading.clone(), cx.now);
            match step {
                Step::Opened(address) => link.proposal.address.clone_from(address),
                Step::Failed(error) => link.dial.fail(error.clone(), Duration::ZERO, cx),
                _ => {}
            }
        }
    }

    pub fn handle(&mut self, note: Note, cx: &mut Cx<'_>) {
        let initiator = cx.config.initiator;
        match (note, self.stage) {
            (Note::Propose { round, links }, _) if !initiator => {
                self.rest(None, cx);
                (self.round, self.stage) = (round, Stage::Answering);
                for Proposal { device, address } in
                    links.into_iter().take(MAX_FABRIC_LINKS + SPARES)
                {
                    let address = Some(address).filter(|address| !address.is_empty());
                    let dial = self.open(device, 0, cx);
                    connect(dial, address.ok_or(Error::remote("not offered")), cx);
                }
            }
            (Note::Answer { round, links }, Stage::Proposed) if round == self.round => {
                let mut halves = links.into_iter();
                for link in &mut self.links {
                    let half = halves.next().unwrap_or(Err("no answer".into()));
                    let blame = |why| Error::remote(format_args!("at the peer: {why:.600}"));
                    connect(&mut link.dial, half.map_err(blame), cx);
                }
                let (deadline, checked) = (cx.now + cx.time(ECHO), false);
                self.stage = Stage::Proving { deadline, checked };
            }
            (Note::Check { round }, Stage::Echoing(_)) => Note::Checked { round }.send(cx.mux),
            (Note::Checked { round }, Stage::Checking) if round == self.round => {
                let (deadline, checked) = (cx.now + cx.time(ECHO_GRACE), true);
                self.stage = Stage::Proving { deadline, checked };
            }
            (Note::Fallback { reason }, _) if !initiator && self.score == 0 && !self.required => {
                let here = (self.loss.as_ref()).map(|loss| format!(" (seen here: {loss})"));
                fall_back(&format!("{reason:.600}{}", here.unwrap_or_default()), cx);
            }
            _ => {}
        }
    }

    pub fn tick(&mut self, cx: &mut Cx<'_>) -> Result<()> {
        let (now, round) = (cx.now, self.round);
        let mut connecting = false;
        let joining = matches!(self.stage, Stage::Answering | Stage::Proving { .. });
        for Candidate { dial, .. } in self.links.iter_mut().filter(|_| joining) {
            if dial.phase == Phase::Connecting && cx.is_due(dial.since + FABRIC_CONNECT) {
                let late = Error::remote("the peer's address cannot be resolved in time");
                dial.fail(late, Duration::ZERO, cx);
            }
            connecting |= dial.phase == Phase::Connecting;
        }
        match self.stage {
            Stage::Resting(Some(due)) if cx.config.initiator && cx.is_due(due) => self.start(cx)?,
            Stage::Opening => {
                let links = self.links.iter().map(|it| it.proposal.clone()).collect();
                Note::Propose { round, links }.send(cx.mux);
                self.stage = Stage::Proposed;
            }
            Stage::Answering if !connecting => {
                let half = |it: &Candidate| match &it.dial.error {
                    None => Ok(it.proposal.address.clone()),
                    Some(error) => Err(error.to_string()),
                };
                let links = self.links.iter().map(half).collect();
                Note::Answer { round, links }.send(cx.mux);
                self.stage = Stage::Echoing(now);
            }
            Stage::Proving { deadline, checked } => {
                let proven = self.proven().next().is_some();
                let deadline = match proven {
                    true => deadline.min(now + cx.time(ECHO_GRACE)),
                    false if connecting => now + cx.time(ECHO),
                    false => deadline,
                };
                self.stage = Stage::Proving { deadline, checked };
                let awaited = if proven {
                    self.preferred.len()
                } else {
                    usize::MAX
                };
                let mut phases = self.links.iter().take(awaited).map(|it| it.dial.phase);
                let open = phases.any(|it| matches!(it, Phase::Connecting | Phase::Connected));
                if !open || (cx.is_due(deadline) && checked) {
                    self.choose(cx)?;
                } else if now >= deadline {
                    self.stage = Stage::Checking;
                    Note::Check { round }.send(cx.mux);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn start(&mut self, cx: &mut Cx<'_>) -> Result<()> {
        let useless = self.wasted >= WASTED && cx.now - self.away_since >= FABRIC_BRIEF;
        if useless && self.give_up(self.explain(None), cx)? {
            self.wasted = WASTED - 1;
            self.rest(Some(FABRIC_RETRY.1), cx);
            return Ok(());
        }
        let mut pairs = self.preferred.clone();
        if self.tried.is_none() {
            pairs.extend(&self.cabled);
        } else if let Some(tried) = self.tried.filter(|_| self.score == 0) {
            let spares = self
                .spare
                .iter()
                .cycle()
                .skip(tried % self.spare.len().max(1));
            pairs.extend(spares.take(SPARES.min(self.spare.len())));
        }
        for (ours, theirs) in pairs {
            self.open(ours, theirs, cx);
        }
        (self.round, self.stage) = (self.round + 1, Stage::Opening);
        cx.wake(cx.now);
        Ok(())
    }

    fn proven(&self) -> impl Iterator<Item = usize> {
        (0..self.links.len()).filter(|&at| self.links[at].dial.phase == Phase::Ready)
    }

    fn score(&self, places: &[usize]) -> usize {
        places.len()
            + places
                .iter()
                .filter(|&&at| at < self.preferred.len())
                .count()
    }

    fn choose(&mut self, cx: &mut Cx<'_>) -> Result<()> {
        let preferred = self.preferred.len();
        if self.tried.is_none() && self.proven().next() >= Some(preferred) {
            // They are no detour: NCCL's choice never was a path.
            self.preferred = std::mem::take(&mut self.cabled);
            self.spare.retain(|pair| !self.preferred.contains(pair));
            self.rest(Some(Duration::ZERO), cx);
            return Ok(());
        }
        let count = self.proven().filter(|&at| at < preferred).count().max(1);
        let best: Vec<_> = self.proven().take(count).collect();
        if self.score(&best) > self.score {
            let failed = (0..preferred).find(|at| self.score == 0 && !best.contains(at));
            if let Some(failed) = failed {
                let route = &self.links[best[0]].dial.reading.status.route;
                let (peer, why) = (&cx.peer(), &self.explain(self.links.get(failed)));
                cx.log(Event::Rerouted { peer, route, why });
            }
            self.stage = Stage::Chosen(best.iter().map(|at| 1 << at).sum());
            return Ok(());
        }
        let (spares, why) = (
            self.tried.map_or(0, |_| self.links.len() - preferred),
            self.explain(self.links.first()),
        );
        self.tried = Some(self.tried.unwrap_or(0) + spares);
        if self.score == 0 && spares == 0 && !self.spare.is_empty() {
            self.rest(Some(Duration::ZERO), cx);
            return Ok(());
        }
        self.rest(self.retry_pause(cx.now), cx);
        self.give_up(why, cx).map(drop)
    }

    /// Drops the chosen links, since no epoch could be started on them.
    pub fn call_off(&mut self, tried: &str, cx: &mut Cx<'_>) -> Result<()> {
        self.rest(self.retry_pause(cx.now), cx);
        let why = format!(
            "{} works, but moving onto it takes a new TCP connection; tried {tried}; \
             check firewalls and this host's limits",
            self.name
        );
        self.give_up(why, cx).map(drop)
    }

    /// If there are no fabric links, lets TCP take over and returns true, unless that is forbidden.
    fn give_up(&self, why: String, cx: &mut Cx<'_>) -> Result<bool> {
        if self.score == 0 && self.required {
            self.check_deadline(&format!("{why}; {FORBIDDEN}"), cx)?;
        } else if self.score == 0 {
            fall_back(&why, cx);
            Note::Fallback { reason: why }.send(cx.mux);
        }
        Ok(self.score == 0 && !self.required)
    }

    fn check_deadline(&self, why: &str, cx: &mut Cx<'_>) -> Result<()> {
        let (name, waited) = (self.name, cx.now - self.away_since);
        match cx.is_due(self.away_since + cx.config.peer_timeout) {
            true => Err(Error::remote(format!(
                "no {name} path for {waited:.1?}: {why}"
            ))),
            false => Ok(()),
        }
    }

    fn explain(&self, failed: Option<&Candidate>) -> String {
        let name = self.name;
        match (failed.map(|it| (&it.dial.error, &it.dial)), &self.loss) {
            (Some((None, dial)), _) => format!(
                "{name} from {} is blocked, though TCP works; check firewalls (RoCE: UDP port 4791), \
                 routes and MTU",
                dial.reading.status.route
            ),
            (Some((Some(error), _)), _) => format!("the {name} link does not work: {error}"),
            (None, Some(loss)) => format!("{name} links keep failing under load: {loss}"),
            (None, None) => format!("{name} links keep failing under load"),
        }
    }

    /// The round and the links that the next epoch should start on.
    pub fn chosen(&self) -> Option<(u32, u32)> {
        match self.stage {
            Stage::Chosen(bits) => Some((self.round, bits)),
            _ => None,
        }
    }

    /// The links of this epoch are gone. Returns whether the initiator has probably dropped them
    /// for those that this end has just echoed on.
    pub fn lost(&mut self, why: &Error, cx: &Cx<'_>) -> bool {
        if self.score > 0 {
            self.loss = Some(why.clone());
        }
        let expected = |since| self.score == 0 || cx.now - since < cx.time(ECHO);
        matches!(self.stage, Stage::Echoing(since) if expected(since))
            && self.proven().next().is_some()
    }

    /// An epoch starts, on the `wanted` links if they are all here, or else on TCP.
    pub fn begin_epoch(&mut self, (round, bits): (u32, u32), cx: &mut Cx<'_>) -> Vec<Dial> {
        let mut places: Vec<_> = self.proven().filter(|at| bits >> at & 1 == 1).collect();
        let whole = places.len() == bits.count_ones() as usize && places.len() <= MAX_FABRIC_LINKS;
        places.retain(|_| whole && round == self.round);
        let totals = cx.mux.totals();
        let messages = totals.messages_sent + totals.messages_received;
        let (began, before) = std::mem::replace(&mut self.epoch, (cx.now, messages));
        if self.score > 0 {
            let useless = places.is_empty() && messages == before && cx.now - began < FABRIC_BRIEF;
            self.wasted = if useless { self.wasted + 1 } else { 0 };
            self.tried = Some(0);
            if self.wasted <= 1 {
                self.away_since = cx.now;
            }
        }
        cx.shared.held = places.is_empty() && (cx.shared.held || self.score > 0);
        self.score = self.score(&places);
        let take = |at: usize| std::mem::replace(&mut self.links[at].dial, Dial::new(cx.now));
        let taken = places.into_iter().map(take).collect();
        let pause = match self.score {
            0 => Some(FABRIC_RETRY.0 / 8 * self.wasted.saturating_sub(1).min(WASTED)),
            score => (score < 2 * self.preferred.len()).then_some(FABRIC_RETRY.0),
        };
        self.rest(pause, cx);
        taken
    }
}

fn connect(dial: &mut Dial, peer: Result<Vec<u8>>, cx: &mut Cx<'_>) {
    match peer {
        _ if dial.phase == Phase::Waiting => {}
        Ok(address) => {
            dial.since = cx.now;
            cx.act(Action::Connect(dial.id, address));
        }
        Err(error) => dial.fail(error, Duration::ZERO, cx),
    }
}

fn fall_back(why: &str, cx: &mut Cx<'_>) {
    if std::mem::take(&mut cx.shared.held) {
        let peer = &cx.peer();
        cx.log(Event::FellBack { peer, why });
        if !cx.observed.transport.is_empty() {
            cx.mux.set_way(Way::Lanes);
        }
        cx.mux.wake_all();
    }
}
