//! A fabric link on trial.

use std::io::{IoSlice, IoSliceMut};
use std::sync::mpsc::{self, Receiver, TryRecvError};

use crate::transport::Link;
use crate::{Error, Result, sys};

/// Longer than any packet, so that a path which drops only large ones fails too.
static PING: [u8; 9 << 10] = [0; 9 << 10];

pub struct Candidate {
    pub device: usize,
    /// It joins the devices that NCCL chose.
    pub preferred: bool,
    pub link: Result<Box<dyn Link>>,
    /// Where the link is while it connects.
    connecting: Option<Receiver<Result<Box<dyn Link>>>>,
    sent: usize,
    heard: usize,
}

impl Candidate {
    pub fn new(device: usize, preferred: bool, link: Result<Box<dyn Link>>) -> Self {
        Self {
            device,
            preferred,
            link,
            connecting: None,
            sent: 0,
            heard: 0,
        }
    }

    pub fn is_proven(&self) -> bool {
        self.link.is_ok() && self.heard == PING.len() && self.sent == PING.len()
    }

    pub fn is_open(&self) -> bool {
        self.is_connecting() || (self.link.is_ok() && !self.is_proven())
    }

    pub fn is_connecting(&self) -> bool {
        self.connecting.is_some()
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        self.link
            .as_ref()
            .map(|link| link.address())
            .map_err(Error::clone)
    }

    /// Connects on a thread of its own. On RoCE the kernel first looks for the next hop, for a
    /// whole second if there is none, and every other peer would wait for that.
    pub fn connect(&mut self, peer: Result<Vec<u8>>) {
        let late = Err(Error::remote(
            "the peer's address cannot be resolved in time",
        ));
        let (sender, receiver) = mpsc::channel();
        let started = std::mem::replace(&mut self.link, late).and_then(|mut link| {
            let peer = peer?;
            sys::spawn("rustnet-connect", move || {
                drop(sender.send(link.connect(&peer).map(|()| link)))
            })
        });
        match started {
            Ok(_) => self.connecting = Some(receiver),
            Err(error) => self.link = Err(error),
        }
    }

    /// Takes the link back if it has finished connecting.
    pub fn take_connected(&mut self) {
        match self.connecting.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return,
            Some(Ok(link)) => self.link = link,
            Some(Err(TryRecvError::Disconnected)) => {}
        }
        self.stop_connecting();
    }

    pub fn stop_connecting(&mut self) {
        self.connecting = None;
    }

    /// Does `act` unless the link has failed, and keeps its error.
    fn then(&mut self, act: impl FnOnce(&mut dyn Link) -> Result<()>) {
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
