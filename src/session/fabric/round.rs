//! One attempt to make fabric links.
//!
//! The founder proposes links, the other end answers with its halves, and each link must carry a
//! ping and its echo.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::super::Session;
use super::super::note::{Note, Proposal};
use super::candidate::Candidate;
use crate::Error;

/// For the kernel to find the next hop; it gives up sooner itself.
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// A link that has not echoed by then does not work, unless the peer has not looked at it.
const PROOF_TIME: Duration = Duration::from_secs(1);
/// Once some link has echoed, better ones get this long to follow.
const GRACE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
enum Step {
    /// The founder waits for `Answer`.
    Proposed,
    /// The other end connects its halves.
    Answering,
    /// It then waits for pings.
    Echoing,
    /// The founder waits for echoes. `checked`: the peer has looked for pings that had their time.
    Proving { deadline: Instant, checked: bool },
    /// The founder waits for `Checked`.
    Checking,
}

pub enum Progress {
    /// It next needs a look then, or when a note comes.
    Waiting(Option<Instant>),
    /// The founder knows which candidates work.
    Decided,
}

pub struct Round {
    pub number: u32,
    pub candidates: Vec<Candidate>,
    step: Step,
    /// When the peer was last heard or answered.
    since: Instant,
}

fn tell(session: &Arc<Session>, note: &Note) {
    note.send(&mut session.lock().mux);
}

impl Round {
    /// The founder's start. Each candidate comes with the peer's device that it is meant for.
    pub fn propose(session: &Arc<Session>, number: u32, pairs: Vec<(Candidate, usize)>) -> Self {
        let proposal = |(candidate, device): &(Candidate, usize)| Proposal {
            device: *device,
            address: candidate.address().unwrap_or_default(),
        };
        let links = pairs.iter().map(proposal).collect();
        tell(
            session,
            &Note::Propose {
                round: number,
                links,
            },
        );
        let candidates = pairs.into_iter().map(|pair| pair.0).collect();
        Self {
            number,
            candidates,
            step: Step::Proposed,
            since: Instant::now(),
        }
    }

    /// The other end's start, with candidates that have been told to connect.
    pub fn answer(number: u32, candidates: Vec<Candidate>) -> Self {
        Self {
            number,
            candidates,
            step: Step::Answering,
            since: Instant::now(),
        }
    }

    pub fn handle(&mut self, session: &Arc<Session>, note: Note) {
        let now = Instant::now();
        match (note, self.step) {
            (Note::Answer { round, links }, Step::Proposed) if round == self.number => {
                let mut halves = links.into_iter();
                for candidate in &mut self.candidates {
                    let half = halves.next().unwrap_or(Err("no answer".into()));
                    candidate.connect(
                        half.map_err(|why| Error::remote(format_args!("at the peer: {why:.600}"))),
                    );
                }
                (self.step, self.since) = (
                    Step::Proving {
                        deadline: now + PROOF_TIME,
                        checked: false,
                    },
                    now,
                );
            }
            (Note::Check { round }, Step::Echoing) => {
                self.candidates.iter_mut().for_each(|it| it.prove(false));
                tell(session, &Note::Checked { round });
            }
            (Note::Checked { round }, Step::Checking) if round == self.number => {
                self.step = Step::Proving {
                    deadline: now + GRACE,
                    checked: true,
                };
            }
            _ => {}
        }
    }

    pub fn advance(&mut self, session: &Arc<Session>, now: Instant) -> Progress {
        let age = now.saturating_duration_since(self.since);
        // Each step is mostly over at once, and a path that is blocked need not be watched closely.
        let soon = Progress::Waiting(Some(
            now + (age / 8).clamp(Duration::from_micros(200), GRACE / 4),
        ));
        self.candidates
            .iter_mut()
            .for_each(Candidate::take_connected);
        let connecting = self.any(Candidate::is_connecting);
        match self.step {
            Step::Proposed | Step::Checking => return Progress::Waiting(None),
            Step::Answering => {
                if !connecting || age >= CONNECT_TIME {
                    self.candidates
                        .iter_mut()
                        .for_each(Candidate::stop_connecting);
                    let half = |it: &Candidate| it.address().map_err(|why| why.to_string());
                    let links = self.candidates.iter().map(half).collect();
                    tell(
                        session,
                        &Note::Answer {
                            round: self.number,
                            links,
                        },
                    );
                    (self.step, self.since) = (Step::Echoing, now);
                    return Progress::Waiting(Some(now));
                }
            }
            Step::Echoing => {
                self.candidates.iter_mut().for_each(|it| it.prove(false));
                if !self.any(|it| it.link.is_ok()) {
                    return Progress::Waiting(None);
                }
            }
            Step::Proving {
                mut deadline,
                checked,
            } => {
                self.candidates.iter_mut().for_each(|it| it.prove(true));
                let any_proven = self.any(Candidate::is_proven);
                if any_proven {
                    deadline = deadline.min(now + GRACE);
                } else if connecting && age < CONNECT_TIME {
                    deadline = now + PROOF_TIME;
                }
                self.step = Step::Proving { deadline, checked };
                let awaited = self.any(|it| it.is_open() && (it.preferred || !any_proven));
                if !awaited || (now >= deadline && (any_proven || checked)) {
                    return Progress::Decided;
                } else if now >= deadline {
                    self.step = Step::Checking;
                    tell(session, &Note::Check { round: self.number });
                }
            }
        }
        soon
    }

    /// Whether this end has just echoed a ping, so that the founder may move at any moment.
    pub fn has_echoed(&self) -> bool {
        matches!(self.step, Step::Echoing)
            && self.since.elapsed() < PROOF_TIME
            && self.any(Candidate::is_proven)
    }

    fn any(&self, test: impl Fn(&Candidate) -> bool) -> bool {
        self.candidates.iter().any(test)
    }
}
