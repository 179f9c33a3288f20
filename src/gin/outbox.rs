//! Turns operations for one peer into records, in order, fetching payloads from the GPU ahead.

use std::collections::VecDeque;

use super::local::Local;
use super::requests::Request;
use super::window::Span;
use super::wire::{INLINE, PIECE, Place, Record};
use crate::Result;
use crate::memory::cuda::{Block, Ticket};

/// Bulk pieces under way to one peer. A slow peer can hold no more blocks than this.
const BULK_AHEAD: usize = 10;
/// Pieces of any size that are prepared and not yet sent.
const PIECES_AHEAD: usize = 64;

pub enum Work {
    Put {
        from: Span,
        to: Place,
    },
    Get {
        from: Place,
        to: Span,
    },
    Signal {
        at: Place,
        value: u64,
        context: u32,
    },
    /// A read by the NIC, which makes earlier writes on that path visible to the GPU.
    Flush {
        at: Place,
    },
    Tell(Record, Vec<u8>),
}

/// Of the steps of one call, only the last carries the request.
pub struct Operation {
    pub work: Work,
    pub request: Option<Request>,
}

pub enum Payload {
    Bytes(Vec<u8>),
    Host(Span),
    Staged(Block, Ticket),
}

pub struct Piece {
    pub record: Record,
    pub payload: Payload,
    pub request: Option<Request>,
}

impl Payload {
    /// Its address in host memory, and its length.
    pub fn range(&self) -> (usize, usize) {
        match self {
            Self::Bytes(bytes) => (bytes.as_ptr() as usize, bytes.len()),
            Self::Host(span) => (span.address(), span.len()),
            Self::Staged(block, _) => (block.address(), block.size()),
        }
    }
}

#[derive(Default)]
pub struct Outbox {
    queue: VecDeque<Operation>,
    pieces: VecDeque<Piece>,
    bulk_pieces: usize,
    /// The gets that the peer has yet to answer.
    pub gets: VecDeque<Option<Request>>,
}

impl Outbox {
    pub fn push(&mut self, operation: Operation) {
        self.queue.push_back(operation);
    }

    pub fn tell(&mut self, record: Record) {
        self.push(Operation {
            work: Work::Tell(record, Vec::new()),
            request: None,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.pieces.is_empty()
    }

    /// How many operations have not been prepared.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// Prepares as many pieces as there is room for, given `bulk_sent` that are still under way.
    pub fn prepare(&mut self, local: &mut Local, bulk_sent: usize) -> Result<()> {
        while self.pieces.len() < PIECES_AHEAD
            && let Some(Operation { work, request }) = self.queue.front_mut()
        {
            let mut payload = Payload::Bytes(Vec::new());
            let mut whole = true;
            let record = match work {
                Work::Put { from, to } => {
                    let len = from.len().min(PIECE);
                    if len > INLINE && self.bulk_pieces + bulk_sent >= BULK_AHEAD {
                        break;
                    }
                    let Some(fetched) = fetch(from, len, local)? else {
                        break;
                    };
                    (payload, whole) = (fetched, from.len() == 0);
                    let to = std::mem::replace(to, to.after(len));
                    self.bulk_pieces += usize::from(len > INLINE);
                    if len > INLINE {
                        Record::Bulk {
                            to,
                            len: len as u64,
                        }
                    } else {
                        Record::Put { to }
                    }
                }
                Work::Get { from, to } => {
                    self.gets.push_back(request.take());
                    Record::Get {
                        from: *from,
                        to: to.place(),
                        len: to.len() as u64,
                    }
                }
                &mut Work::Signal { at, value, context } => Record::Signal { at, value, context },
                Work::Tell(record, bytes) => {
                    payload = Payload::Bytes(std::mem::take(bytes));
                    *record
                }
                // The link that it was meant for is gone.
                Work::Flush { .. } => {
                    local.requests.finish(*request);
                    self.queue.pop_front();
                    continue;
                }
            };
            let request = request.filter(|_| whole);
            self.pieces.push_back(Piece {
                record,
                payload,
                request,
            });
            if whole {
                self.queue.pop_front();
            }
        }
        Ok(())
    }

    /// The next piece, if its payload is in host memory by now.
    pub fn pop(&mut self, local: &Local) -> Option<Piece> {
        if let (Payload::Staged(block, ticket), Some(copier)) =
            (&self.pieces.front()?.payload, &local.copier)
            && !copier.downloads.has_filled(block, *ticket)
        {
            return None;
        }
        let piece = self.pieces.pop_front()?;
        self.bulk_pieces -= usize::from(matches!(piece.record, Record::Bulk { .. }));
        Some(piece)
    }

    /// Undoes [`Self::pop`].
    pub fn put_back(&mut self, piece: Piece) {
        self.bulk_pieces += usize::from(matches!(piece.record, Record::Bulk { .. }));
        self.pieces.push_front(piece);
    }

    /// Drops everything, and passes each request to `dropped`. True if a get was among it.
    pub fn discard(&mut self, local: &mut Local, dropped: &mut Vec<Request>) -> bool {
        let Self {
            queue,
            pieces,
            gets,
            ..
        } = std::mem::take(self);
        let any_get = !gets.is_empty() || queue.iter().any(Operation::is_get);
        dropped.extend(queue.iter().filter_map(|operation| operation.request));
        for piece in pieces {
            dropped.extend(piece.request);
            if let (Payload::Staged(block, _), Some(copier)) = (piece.payload, &mut local.copier) {
                copier.downloads.hold(block);
            }
        }
        any_get
    }
}

impl Operation {
    /// Cuts off the first `len` bytes of a longer put or get.
    pub fn split_front(&mut self, len: usize) -> Option<Self> {
        let work = match &mut self.work {
            Work::Put { from, to } if from.len() > len => Work::Put {
                from: from.split_front(len),
                to: std::mem::replace(to, to.after(len)),
            },
            Work::Get { from, to } if to.len() > len => Work::Get {
                from: std::mem::replace(from, from.after(len)),
                to: to.split_front(len),
            },
            _ => return None,
        };
        Some(Self {
            work,
            request: None,
        })
    }

    pub fn is_get(&self) -> bool {
        matches!(self.work, Work::Get { .. })
    }
}

/// Takes `len` bytes off the front of `from`, unless they need a block and none is free.
fn fetch(from: &mut Span, len: usize, local: &mut Local) -> Result<Option<Payload>> {
    if !from.window().on_gpu {
        return Ok(Some(Payload::Host(from.split_front(len))));
    }
    let copier = local.copier()?;
    let Some(mut block) = copier.outbound(len) else {
        return Ok(None);
    };
    let source = from.split_front(len).address();
    block.watch(source);
    // SAFETY: deregistration waits for the copies, and the piece keeps the block until then.
    let ticket = unsafe { copier.downloads.download(source, block.address(), len) }?;
    Ok(Some(Payload::Staged(block, ticket)))
}
