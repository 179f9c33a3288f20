//! Carries out one peer's records. Puts land as they come; everything else waits for the puts
//! before it, whose pieces may have travelled on different streams.

use std::collections::VecDeque;

use super::channel::Receiver;
use super::local::Local;
use super::outbox::{Operation, Outbox, Payload, Work};
use super::window::Span;
use super::wire::{Place, Record};
use crate::memory::cuda::Ticket;
use crate::{Error, Result};

/// Beyond this many arrivals, records stay with their sender.
const MOST_WAITING: usize = 1024;
/// Far more answers to gets than NCCL can have open. Holding gets back instead would deadlock two
/// ranks that get from each other.
const MOST_UNSENT: usize = 1 << 20;

enum Arrival {
    /// `to` is missing if the window is gone.
    Bulk {
        slot: u8,
        landing: Payload,
        to: Option<Span>,
    },
    Signal {
        at: Place,
        value: u64,
        context: u32,
    },
    /// A get, the end of its answer, or a drain: these wait until earlier copies to the GPU have finished.
    Settled(Record, Option<Ticket>),
}

pub struct Inbox {
    rank: u32,
    arrivals: VecDeque<Arrival>,
}

impl Inbox {
    pub fn new(rank: u32) -> Self {
        Self {
            rank,
            arrivals: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// Only once the comms are closed.
    pub fn clear(&mut self) {
        self.arrivals.clear();
    }

    /// Takes a put whose bytes are at hand. False means offer it again.
    ///
    /// # Safety
    /// The `len` bytes at `address` must be readable host memory.
    pub unsafe fn put(local: &mut Local, to: Place, address: usize, len: usize) -> Result<bool> {
        match local.windows.find(to, len as u64)? {
            // SAFETY: the caller vouches for the source.
            Some(to) => unsafe { local.store(address, &to) },
            None => Ok(true),
        }
    }

    /// Posts the receive for an announced put. False means offer it again.
    pub fn expect(
        &mut self,
        to: Place,
        len: usize,
        receiver: &Receiver,
        local: &mut Local,
    ) -> Result<bool> {
        let to = local.windows.find(to, len as u64)?;
        let landing = match &to {
            None => {
                let mut bytes = Vec::new();
                crate::sys::heap::lengthen(&mut bytes, len)?;
                Payload::Bytes(bytes)
            }
            Some(to) if !to.window().on_gpu => Payload::Host(to.clone()),
            Some(_) => match local.copier()?.inbound(len) {
                Some(block) => Payload::Staged(block, 0),
                None => return Ok(false),
            },
        };
        // SAFETY: the arrival keeps the landing, and the peer drops its comms before its inbox.
        let slot = unsafe { receiver.post_bulk(&landing, local) }?;
        self.arrivals
            .extend(slot.map(|slot| Arrival::Bulk { slot, landing, to }));
        Ok(slot.is_some())
    }

    /// Queues a signal, a get or the end of an answer. False means offer it again.
    pub fn queue(&mut self, record: Record) -> bool {
        let room = self.arrivals.len() < MOST_WAITING;
        if room {
            self.arrivals.push_back(match record {
                Record::Signal { at, value, context } => Arrival::Signal { at, value, context },
                record => Arrival::Settled(record, None),
            });
        }
        room
    }

    pub fn advance(
        &mut self,
        receiver: Option<&Receiver>,
        outbox: &mut Outbox,
        local: &mut Local,
    ) -> Result<()> {
        while let Some(arrival) = self.arrivals.front_mut() {
            let ready = match arrival {
                Arrival::Bulk { slot, landing, .. } => receiver.map_or(Ok(false), |receiver| {
                    receiver.test_bulk(*slot, landing.range().1)
                })?,
                Arrival::Signal { .. } => !local.signals.is_full(),
                Arrival::Settled(_, ticket) => {
                    local.upload_finished(*ticket.get_or_insert(local.uploads_started()))
                }
            };
            match if ready {
                self.arrivals.pop_front()
            } else {
                None
            } {
                None => break,
                Some(Arrival::Bulk {
                    landing: Payload::Staged(block, _),
                    to: Some(to),
                    ..
                }) => {
                    local.upload(block, &to)?;
                }
                Some(Arrival::Bulk { .. }) => {}
                Some(Arrival::Signal { at, value, context }) => {
                    local.signal((self.rank, context), at, value)?
                }
                Some(Arrival::Settled(Record::Get { from, to, len }, _)) => {
                    if outbox.waiting() >= MOST_UNSENT {
                        return Err(Error::remote("it keeps getting, and reads no answer"));
                    }
                    let from = local.windows.find(from, len)?;
                    let found = from.is_some();
                    if let Some(from) = from {
                        outbox.push(Operation {
                            work: Work::Put { from, to },
                            request: None,
                        });
                    }
                    outbox.tell(Record::Got { found });
                }
                Some(Arrival::Settled(Record::Drain, _)) => outbox.tell(Record::Drained),
                Some(Arrival::Settled(record, _)) => match (record, outbox.gets.pop_front()) {
                    (Record::Got { found: true }, Some(request)) => local.requests.finish(request),
                    (_, Some(_)) => {
                        return Err(Error::usage(
                            "a get came after it had deregistered the window",
                        ));
                    }
                    (_, None) => return Err(Error::remote("it answered a get that nobody made")),
                },
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::Log;

    #[test]
    fn answers_that_nobody_reads_are_bounded() {
        let (mut inbox, mut outbox) = (Inbox::new(0), Outbox::default());
        let mut local = Local::new(Log::silent());
        local.windows.count = 1;
        let (window, offset) = (1, 0);
        let (from, to) = (Place { window, offset }, Place { window, offset });
        let refused = (0..=MOST_UNSENT).position(|_| {
            assert!(inbox.queue(Record::Get { from, to, len: 8 }));
            inbox.advance(None, &mut outbox, &mut local).is_err()
        });
        assert_eq!(refused, Some(MOST_UNSENT));
    }
}
