//! The messages that came before their buffers, in their order.

use std::collections::VecDeque;

use crate::Result;
use crate::protocol::{MAX_SENDS, violation};
use crate::sys::heap::Grow;

/// Gaps of fewer bytes are not worth closing.
const SMALL: usize = 16 << 10;

#[derive(Clone, Copy)]
pub enum Body {
    Stashed { at: usize },
    Waiting { slot: u32 },
    Pushed { number: u32 },
}

struct Message {
    tag: i32,
    size: u32,
    body: Body,
}

#[derive(Default)]
pub struct Early {
    messages: VecDeque<Message>,
    offers: usize,
    /// The bytes of eager messages, and how many of them are still waiting.
    stash: Vec<u8>,
    live: usize,
    used: bool,
}

impl Early {
    #[inline]
    pub fn add(&mut self, tag: i32, size: usize, body: Body) -> Result<()> {
        let is_offer = matches!(body, Body::Waiting { .. });
        if is_offer && self.offers == MAX_SENDS {
            return Err(violation("it offered more messages than it can have open"));
        }
        self.messages.make_room(1)?;
        (self.offers, self.used) = (self.offers + usize::from(is_offer), true);
        let size = size as u32;
        self.messages.push_back(Message { tag, size, body });
        Ok(())
    }

    #[inline]
    pub fn stash(&mut self, tag: i32, payload: &[u8]) -> Result<()> {
        if self.live == 0 {
            self.stash.clear();
        } else if self.stash.len() >= 2 * self.live + self.messages.len().max(SMALL) {
            self.compact();
        }
        self.stash.make_room(payload.len())?;
        let at = self.stash.len();
        self.add(tag, payload.len(), Body::Stashed { at })?;
        self.stash.extend_from_slice(payload);
        self.live += payload.len();
        Ok(())
    }

    fn compact(&mut self) {
        let mut end = 0;
        for message in &mut self.messages {
            if let Body::Stashed { at } = &mut message.body {
                let size = message.size as usize;
                self.stash.copy_within(*at..*at + size, end);
                (*at, end) = (end, end + size);
            }
        }
        self.stash.truncate(end);
    }

    /// Removes the first message with `tag`, and gives its size.
    #[inline]
    pub fn take(&mut self, tag: i32) -> Option<(usize, Body)> {
        let at = self.messages.iter().position(|it| it.tag == tag)?;
        self.remove(at)
    }

    #[inline]
    fn remove(&mut self, at: usize) -> Option<(usize, Body)> {
        let Message { size, body, .. } = self.messages.remove(at)?;
        match body {
            Body::Stashed { .. } => self.live -= size as usize,
            Body::Waiting { .. } => self.offers -= 1,
            Body::Pushed { .. } => {}
        }
        Some((size as usize, body))
    }

    /// Those of a message that was just taken. An empty one may have been placed past the end.
    #[inline]
    pub fn bytes(&self, at: usize, size: usize) -> &[u8] {
        self.stash.get(at..at + size).unwrap_or_default()
    }

    pub fn bodies(&self) -> impl Iterator<Item = Body> {
        self.messages.iter().map(|message| message.body)
    }

    /// Removes the last message, if there are more than `count`.
    pub fn pop_past(&mut self, count: usize) -> Option<(usize, Body)> {
        self.remove(count.max(self.messages.len().checked_sub(1)?))
    }

    pub fn shrink(&mut self) {
        if !std::mem::take(&mut self.used) && self.messages.is_empty() {
            *self = Self::default();
        }
    }
}
