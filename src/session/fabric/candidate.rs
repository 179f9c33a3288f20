//! A fabric link on trial.

use std::io::{IoSlice, IoSliceMut};

use crate::Result;
use crate::transport::Link;

/// Longer than any packet, so that a path which drops only large ones fails too.
static PING: [u8; 9 << 10] = [0; 9 << 10];

pub struct Candidate {
    pub device: usize,
    /// It joins the devices that NCCL chose.
    pub preferred: bool,
    pub link: Result<Box<dyn Link>>,
    sent: usize,
    heard: usize,
}

impl Candidate {
    pub fn new(device: usize, preferred: bool, link: Result<Box<dyn Link>>) -> Self {
        Self {
            device,
            preferred,
            link,
            sent: 0,
            heard: 0,
        }
    }

    pub fn is_proven(&self) -> bool {
        self.link.is_ok() && self.heard == PING.len() && self.sent == PING.len()
    }

    pub fn is_open(&self) -> bool {
        self.link.is_ok() && !self.is_proven()
    }

    /// Does `act` unless the link has failed, and keeps its error.
    pub fn then(&mut self, act: impl FnOnce(&mut dyn Link) -> Result<()>) {
        if let Ok(link) = &mut self.link
            && let Err(error) = act(&mut **link)
        {
            self.link = Err(error);
        }
    }

    /// Moves the ping and its echo on. The founder speaks first: only it knows that both ends are
    /// connected.
    pub fn prove(&mut self, founder: bool) {
        let (mut sent, mut heard) = (self.sent, self.heard);
        self.then(|link| {
            let mut room = [0; PING.len()];
            while heard < PING.len()
                && let count @ 1.. = link.recv(&mut [IoSliceMut::new(&mut room[heard..])])?
            {
                heard += count;
            }
            while sent < PING.len()
                && (founder || heard == PING.len())
                && let count @ 1.. = link.send(&[IoSlice::new(&PING[sent..])])?
            {
                sent += count;
            }
            link.flush().map(drop)
        });
        (self.sent, self.heard) = (sent, heard);
    }
}
