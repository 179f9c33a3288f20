//! The system calls that make and measure links. The simulation has its own.

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};
use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::protocol::handshake::Handshake;
use crate::session::machine::{Route, Step};
use crate::session::{Directory, Session};
use crate::sys::{self, Interest};
use crate::transport::tcp::{Reading, Routes, Tcp};
use crate::transport::{Link, Transport};
use crate::{Error, Result};

/// Longer than any packet, so that a path which drops only large ones fails too.
static PING: [u8; 9 << 10] = [0; 9 << 10];

/// Gives a fabric link back once it has connected.
pub type Connecting = Receiver<Result<Box<dyn Link>>>;

pub trait Network: Send + Sync {
    /// Starts a connection, perhaps for a `lane`, and perhaps with `small` packets.
    fn dial(
        &self,
        session: &Session,
        route: Route,
        lane: bool,
        small: bool,
    ) -> Result<Box<dyn Link>>;

    /// Gives a connection that came to `interface` the options of its session.
    fn adopt(&self, session: &Session, link: &dyn Link, interface: usize);

    /// Keeps the pairs of an interface and an address that a route may join.
    fn keep_routed(&self, session: &Session, pairs: &mut Vec<(usize, IpAddr)>);

    fn read(&self, link: &mut dyn Link) -> Reading;

    fn connect_fabric(&self, link: Box<dyn Link>, peer: Vec<u8>) -> Result<Connecting>;
}

impl Network for Tcp {
    fn dial(
        &self,
        session: &Session,
        route: Route,
        _lane: bool,
        small: bool,
    ) -> Result<Box<dyn Link>> {
        let options = session.link_options();
        let mut link = match route.local {
            Some(local) => self.link(local, &options),
            None => self.routed_link(route.remote, &options),
        }?;
        if small {
            self.use_small_packets(&*link);
        }
        link.connect(route.remote.to_string().as_bytes())?;
        Ok(link)
    }

    fn adopt(&self, session: &Session, link: &dyn Link, interface: usize) {
        self.assign(link, interface, &session.link_options());
    }

    fn keep_routed(&self, session: &Session, pairs: &mut Vec<(usize, IpAddr)>) {
        if let Some(Ok(routes)) = (!pairs.is_empty()).then(Routes::open) {
            let interfaces = &session.directory.interfaces;
            pairs.retain(|&(local, ip)| routes.has(&interfaces[local], ip).unwrap_or(true));
        }
    }

    fn read(&self, link: &mut dyn Link) -> Reading {
        Tcp::read(link)
    }

    /// On RoCE the kernel first looks for the next hop, for a whole second if there is none. So
    /// this takes a thread, or every other peer would wait.
    fn connect_fabric(&self, mut link: Box<dyn Link>, peer: Vec<u8>) -> Result<Connecting> {
        let (sender, receiver) = mpsc::channel();
        let connect = move || drop(sender.send(link.connect(&peer).map(|()| link)));
        let thread = sys::spawn("rustnet-connect", connect)?;
        join_connects(JoinHandle::is_finished);
        CONNECTS.with_borrow_mut(|threads| threads.push(thread));
        Ok(receiver)
    }
}

thread_local! {
    static CONNECTS: RefCell<Vec<JoinHandle<()>>> = const { RefCell::new(Vec::new()) };
}

/// Waits for those of the threads that this one has started, to connect fabric links, that are `due`.
pub fn join_connects(due: impl Fn(&JoinHandle<()>) -> bool) {
    CONNECTS.with_borrow_mut(|threads| {
        (threads.extract_if(.., |it| due(it))).for_each(|thread| drop(thread.join()));
    });
}

/// Starts a handshake on `link`, whose events the poller is to report as `token`.
pub fn handshake(
    directory: &Directory,
    link: Box<dyn Link>,
    dialler: bool,
    token: u64,
) -> Result<Handshake> {
    if let Some(fd) = link.descriptor() {
        directory.poller.watch(fd, token, Interest::Edges)?;
    }
    let (process, key) = (directory.process, directory.settings.key);
    Ok(Handshake::new(link, dialler, process, sys::random()?, key))
}

/// A fabric link's handshake: a ping and its echo.
pub struct Echo {
    pub device: usize,
    /// `None` while it connects.
    pub link: Option<Box<dyn Link>>,
    connecting: Option<(Connecting, Instant)>,
    sent: usize,
    heard: usize,
}

impl Echo {
    pub fn new(device: usize, link: Box<dyn Link>) -> Self {
        Self {
            device,
            link: Some(link),
            connecting: None,
            sent: 0,
            heard: 0,
        }
    }

    pub fn connect(&mut self, network: &dyn Network, peer: Vec<u8>, now: Instant) -> Result<()> {
        let link = self.link.take().ok_or(Error::remote("it was closed"))?;
        self.connecting = Some((network.connect_fabric(link, peer)?, now));
        Ok(())
    }

    /// Nothing signals its progress. That is mostly quick, and a blocked path needs no close watch.
    pub fn next_look(&self, now: Instant) -> Option<Instant> {
        let pause = (now - self.connecting.as_ref()?.1) / 8;
        Some(now + pause.clamp(Duration::from_micros(200), Duration::from_millis(75)))
    }

    /// The initiator speaks first: only it knows that both ends are connected.
    pub fn advance(&mut self, initiator: bool) -> Result<Option<(Step, Reading)>> {
        let Some((connecting, _)) = &self.connecting else {
            return Ok(None);
        };
        if let Ok(link) = connecting.try_recv() {
            self.link = Some(link?);
        }
        let Some(link) = &mut self.link else {
            return Ok(None);
        };
        let mut room = [0; PING.len()];
        while self.heard < PING.len()
            && let count @ 1.. = link.recv(&mut [IoSliceMut::new(&mut room[self.heard..])])?
        {
            self.heard += count;
        }
        while self.sent < PING.len()
            && (initiator || self.heard == PING.len())
            && let count @ 1.. = link.send(&[IoSlice::new(&PING[self.sent..])])?
        {
            self.sent += count;
        }
        link.flush()?;
        let reading = Reading {
            status: link.status(),
            ..Reading::default()
        };
        let echoed = self.sent + self.heard == 2 * PING.len();
        Ok(Some((
            if echoed { Step::Ready } else { Step::Connected },
            reading,
        )))
    }
}
