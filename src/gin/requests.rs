//! The requests that callers hold, in a table that grows to the most ever open at once.

use std::num::NonZeroU32;

use super::invalid;
use crate::Result;

/// An operation that can be tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub NonZeroU32);

enum Slot {
    Free,
    /// With the round in which it was last tested.
    Open(Option<u64>),
    Done,
}

/// What a test found.
pub enum Status {
    Done,
    Open,
    /// Open, and no round has passed since it was last tested: nobody else is making progress.
    Neglected,
}

#[derive(Default)]
pub struct Requests {
    slots: Vec<Slot>,
    free: Vec<Request>,
}

impl Request {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Requests {
    pub fn open(&mut self) -> Request {
        let request = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::Free);
            Request(NonZeroU32::MIN.saturating_add(self.slots.len() as u32 - 1))
        });
        self.slots[request.index()] = Slot::Open(None);
        request
    }

    pub fn finish(&mut self, request: Option<Request>) {
        if let Some(request) = request {
            self.slots[request.index()] = Slot::Done;
        }
    }

    pub fn any_open(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot, Slot::Open(_)))
    }

    /// Frees the request if it is done.
    pub fn test(&mut self, request: Request, round: u64) -> Result<Status> {
        match self.slots.get_mut(request.index()) {
            None | Some(Slot::Free) => Err(invalid("the request is not open")),
            Some(Slot::Open(tested)) if *tested == Some(round) => Ok(Status::Neglected),
            Some(Slot::Open(tested)) => {
                *tested = Some(round);
                Ok(Status::Open)
            }
            Some(slot @ Slot::Done) => {
                *slot = Slot::Free;
                self.free.push(request);
                Ok(Status::Done)
            }
        }
    }
}
