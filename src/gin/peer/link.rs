//! The life of the direct link to one peer: made, dropped after a fault, and made again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Peer;
use crate::events::Event;
use crate::gin::direct::{Direct, Nic};
use crate::gin::local::Local;
use crate::gin::outbox::{Operation, Work};
use crate::gin::wire::Record;
use crate::{Error, Result};

/// The pause before a new link doubles from the first to the second.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// How far the change to a link of another traffic class has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Renewal {
    #[default]
    None,
    Asked,
    /// The peer has asked.
    Due,
}

#[derive(Default)]
pub struct Life {
    nic: Option<Arc<Nic>>,
    /// When to offer a new link, and the pause that led there.
    retry: Option<(Instant, Duration)>,
    /// The user has been told that there is no link.
    missed: bool,
    /// Puts by message must land before any takes a new link, which could overtake them.
    must_drain: bool,
    drains_unanswered: u32,
    renewal: Renewal,
}

impl Peer {
    /// Offers the peer its first direct link, or tells it that there is none.
    pub fn start(&mut self, nic: Option<&Arc<Nic>>, local: &Local) {
        self.life.nic = nic.cloned();
        (self.we_add, self.it_adds) = (local.accepts_adds, local.accepts_adds);
        self.offer_link(false, local);
    }

    fn offer_link(&mut self, again: bool, local: &Local) {
        let opened =
            (self.life.nic.as_ref()).map_or(Ok(None), |nic| Direct::open(nic, self.is_self));
        self.direct = opened.unwrap_or_else(|error| {
            self.miss(&error, local);
            None
        });
        let accepts_adds = local.accepts_adds;
        self.it_adds &= accepts_adds;
        let description = self.direct.as_ref().map(Direct::description);
        if again && description.is_none() {
            return;
        }
        // A rank has no other end to ask.
        let again = again && !self.is_self;
        let work = Work::Tell(
            Record::Link {
                accepts_adds,
                again,
            },
            description.unwrap_or_default(),
        );
        self.outbox.push(Operation {
            work,
            request: None,
        });
    }

    fn miss(&mut self, error: &Error, local: &Local) {
        if !std::mem::replace(&mut self.life.missed, true) && !self.leaving {
            let peer = &self.name;
            local.log.emit(Event::GinLinkLost { peer, error });
        }
        self.postpone();
    }

    fn postpone(&mut self) {
        let pause = self
            .life
            .retry
            .map_or(RETRY.0, |(_, last)| (2 * last).min(RETRY.1));
        self.life.retry = Some((Instant::now() + pause, pause));
    }

    /// Whether the direct link is known to work, or not to.
    pub fn link_settled(&self) -> bool {
        self.direct
            .as_ref()
            .is_none_or(|it| it.is_up() && !it.is_outdated())
            && self.fenced.is_none()
            && self.life.renewal == Renewal::None
    }

    /// Whether operations must wait for the link, or for a new one.
    pub(super) fn awaits_link(&mut self, local: &mut Local) -> bool {
        let Some(direct) = self.direct.as_ref().filter(|_| self.fenced.is_none()) else {
            return self.fenced.is_some();
        };
        if !direct.is_up() {
            // One message would rule out the NIC's adds for good.
            return self.we_add;
        }
        if std::mem::take(&mut self.life.missed) {
            local.log.emit(Event::GinLinkBack { peer: &self.name });
        }
        // No add may be under way at either end when the link is dropped.
        match self.life.renewal {
            Renewal::None if !direct.is_outdated() => {}
            Renewal::None if direct.is_idle() => {
                self.life.renewal = Renewal::Asked;
                self.outbox.tell(Record::Renew);
                return true;
            }
            Renewal::Due if direct.is_idle() => {
                self.drop_link(local);
                self.offer_link(true, local);
                return true;
            }
            _ => return true,
        }
        if std::mem::take(&mut self.life.must_drain) {
            self.life.drains_unanswered += 1;
            self.outbox.tell(Record::Drain);
        }
        self.life.drains_unanswered > 0
    }

    /// An operation goes by message for want of a link. That is the time to try for a new one.
    pub(super) fn go_without_link(&mut self, local: &Local) {
        self.life.must_drain = true;
        if self.direct.is_none()
            && self
                .life
                .retry
                .is_some_and(|(due, _)| due <= Instant::now())
        {
            self.postpone();
            self.offer_link(true, local);
        }
    }

    /// Gives up the direct link, unless an add is on it whose outcome may yet be learnt.
    pub fn retire_link(&mut self, cause: &Error, local: &mut Local) {
        if (self.direct.as_ref()).is_some_and(|direct| direct.is_up() && !direct.is_adding()) {
            self.fence(cause, local);
        }
    }

    pub(super) fn fence(&mut self, cause: &Error, local: &mut Local) {
        if self.direct.is_some() {
            self.miss(cause, local);
            self.drop_link(local);
        }
    }

    fn drop_link(&mut self, local: &mut Local) {
        let flight = self.direct.take().map(|it| it.fence(&mut local.requests));
        (self.fenced, self.life.renewal) = (Some(flight.unwrap_or_default()), Renewal::None);
        self.outbox.tell(Record::Fence);
    }

    /// Takes a record that is about the link.
    pub(super) fn handle_link(
        &mut self,
        record: Record,
        payload: &[u8],
        local: &mut Local,
    ) -> Result<()> {
        match record {
            Record::Link { .. } if payload.is_empty() => self.direct = None,
            Record::Link {
                accepts_adds,
                again,
            } => {
                self.we_add &= accepts_adds;
                // Offers that cross answer each other.
                if again && self.direct.is_none() {
                    self.offer_link(false, local);
                }
                match self.direct.as_mut().map(|direct| direct.join(payload)) {
                    Some(Ok(())) => self.outbox.tell(Record::Connected),
                    Some(Err(error)) => self.fence(&error, local),
                    None => {}
                }
            }
            Record::Connected => self.direct.iter_mut().for_each(Direct::prove),
            Record::Renew if self.fenced.is_none() && self.direct.is_some() => {
                self.life.renewal = Renewal::Due
            }
            Record::Drained if self.life.drains_unanswered > 0 => self.life.drains_unanswered -= 1,
            Record::Fence => {
                if self.fenced.is_none() {
                    if self.life.renewal == Renewal::None {
                        self.miss(&Error::remote("the peer gave it up"), local);
                    }
                    self.drop_link(local);
                }
                return self.repeat_fenced();
            }
            _ => {}
        }
        Ok(())
    }

    /// Both ends of the link are gone: what was on it goes first over the comms.
    fn repeat_fenced(&mut self) -> Result<()> {
        for operation in self.fenced.take().into_iter().flatten().rev() {
            if matches!(operation.work, Work::Signal { at, .. } if self.windows.contains_key(&at.window))
            {
                return Err(Error::remote(
                    "the link failed under an atomic add, so a signal may or may not have arrived; \
                     RUSTNET_GIN_SIGNALS=target makes signals survive this",
                ));
            }
            self.queue.push_front(operation);
        }
        Ok(())
    }
}
