//! The listening sockets, and connections that have not yet shown that they belong to a session.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::handshake;
use crate::events::Event;
use crate::protocol::handshake::{Handshake, Progress, Reply, Request, Verdict};
use crate::session::Directory;
use crate::sys::{self, Fd, Interest, lock};
use crate::transport::Link;
use crate::transport::tcp::{Listener, Tcp};
use crate::{Error, ErrorKind, Result};

/// A peer whose handshake is cut short dials again, so neither limit turns it away for good.
const DEADLINE: Duration = Duration::from_secs(10);
const MOST_WAITING: usize = 1024;
/// Connections taken at a time, so that a flood leaves time for the sessions.
const BATCH: usize = 32;
/// How long a caller keeps its place when others need it: before it has greeted, and after.
/// Meanwhile those wait in the kernel's queue. Busy peers that evicted one another would all
/// start again, and be slower still.
const GRACE: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(3)];
/// How long the listeners rest when there is no place or descriptor to accept with.
const REST: Duration = Duration::from_millis(10);

pub struct Caller {
    pub handshake: Handshake,
    pub interface: usize,
    pub from: SocketAddr,
    since: Instant,
}

pub struct Acceptor {
    directory: Arc<Directory>,
    tcp: Arc<Tcp>,
    listeners: Vec<Listener>,
    /// By token, and so oldest first.
    waiting: BTreeMap<u64, Caller>,
    capacity: usize,
    /// Given up when descriptors run out, to learn whether it is a new peer who calls, a known
    /// one or a stranger. The error stays until it has been got back.
    spare: Option<Fd<File>>,
    shortage: Option<Error>,
    resting_until: Option<Instant>,
    strays: u64,
    mismatches: u64,
}

fn spare() -> Option<Fd<File>> {
    Fd::open(|| File::open("/dev/null")).ok()
}

impl Acceptor {
    /// A listener's token is its place in the list.
    pub fn new(directory: Arc<Directory>, tcp: Arc<Tcp>, listeners: Vec<Listener>) -> Result<Self> {
        let capacity =
            (sys::soft_limit(libc::RLIMIT_NOFILE as _) as usize / 4).clamp(8, MOST_WAITING);
        let acceptor = Self {
            directory,
            tcp,
            listeners,
            waiting: BTreeMap::new(),
            capacity,
            spare: spare(),
            shortage: None,
            resting_until: None,
            strays: 0,
            mismatches: 0,
        };
        acceptor.watch_listeners()?;
        Ok(acceptor)
    }

    fn watch_listeners(&self) -> Result<()> {
        let mut listeners = (0..).zip(&self.listeners);
        listeners.try_for_each(|(token, listener)| {
            self.directory
                .poller
                .watch(listener.as_fd(), token, Interest::Level)
        })
    }

    /// Deals with what the poller reported. Returns a caller that has made its request.
    pub fn handle(&mut self, token: u64, now: Instant) -> Option<(Caller, Request)> {
        if (token as usize) < self.listeners.len() {
            self.accept(token as usize, now);
            return None;
        }
        let error = match self.waiting.get_mut(&token)?.handshake.advance() {
            Ok(Progress::Requested(request)) => {
                return self.waiting.remove(&token).map(|caller| (caller, request));
            }
            Ok(_) => return None,
            Err(error) => error,
        };
        self.expel(token, &error);
        None
    }

    fn accept(&mut self, at: usize, now: Instant) {
        for taken in 0..BATCH {
            // Only the first is known to exist, and `accept` wants a descriptor even for none.
            if taken > 0 && self.waiting.len() >= self.capacity {
                return;
            }
            if self.waiting.len() >= self.capacity && !self.make_room(now) {
                return self.rest(now);
            }
            let accepted = match self.tcp.accept(&self.listeners[at]) {
                Err(error) if taken == 0 => self.accept_despite(error, at, now),
                accepted => accepted.ok().flatten(),
            };
            let Some((link, from)) = accepted else { return };
            self.admit(link, self.listeners[at].device, from, now);
        }
    }

    /// Starts the handshake of a new connection, and returns its token.
    pub fn admit(
        &mut self,
        link: Box<dyn Link>,
        interface: usize,
        from: SocketAddr,
        since: Instant,
    ) -> Option<u64> {
        let (directory, token) = (&self.directory, self.directory.token());
        *lock(&directory.starved) = None;
        let handshake = handshake(directory, link, false, token).ok()?;
        let caller = Caller {
            handshake,
            interface,
            from,
            since,
        };
        self.waiting.insert(token, caller);
        Some(token)
    }

    fn accept_despite(
        &mut self,
        mut error: Error,
        at: usize,
        now: Instant,
    ) -> Option<(Box<dyn Link>, SocketAddr)> {
        if error.errno() == Some(libc::EINVAL) {
            match self.tcp.listen_again(&self.listeners[at]) {
                Ok(listener) => {
                    self.listeners[at] = listener;
                    self.rest(now);
                    return None;
                }
                Err(failure) => error = failure,
            }
        } else if self.spare.take().is_some() {
            self.shortage = Some(error.clone());
            if let Ok(accepted) = self.tcp.accept(&self.listeners[at]) {
                return accepted;
            }
        }
        if self.waiting.is_empty() {
            lock(&self.directory.starved).get_or_insert((error, Instant::now()));
        }
        if !self.make_room(now) {
            self.rest(now);
        }
        None
    }

    /// Drops the oldest caller that has had its time, if there is one.
    fn make_room(&mut self, now: Instant) -> bool {
        let slow = |caller: &Caller| {
            now - caller.since >= GRACE[usize::from(caller.handshake.is_greeted())]
        };
        let Some((&token, _)) = self.waiting.iter().find(|(_, caller)| slow(caller)) else {
            return false;
        };
        self.expel(
            token,
            &Error::remote("it was too slow while others were waiting"),
        );
        true
    }

    /// Why the process cannot afford to keep another connection, if it cannot.
    pub fn shortage(&mut self) -> Option<Error> {
        if self.shortage.is_some() {
            self.spare = spare();
            self.shortage.take_if(|_| self.spare.is_some());
        }
        self.shortage.clone()
    }

    fn rest(&mut self, now: Instant) {
        self.listeners
            .iter()
            .for_each(|listener| self.directory.poller.forget(listener.as_fd()));
        self.resting_until = Some(now + REST);
    }

    fn expel(&mut self, token: u64, error: &Error) {
        if let Some(caller) = self.waiting.remove(&token) {
            self.report(caller.from, error);
        }
    }

    /// Tells a caller, without a signature, that nothing here answers to its request.
    pub fn refuse(&mut self, mut caller: Caller) {
        caller.handshake.reply(&Reply::new(Verdict::Unknown), None);
        let _ = caller.handshake.advance();
        self.report(
            caller.from,
            &Error::remote("it holds no handle or session of this process"),
        );
    }

    /// Logs the first, the tenth, the hundredth and so on.
    fn report(&mut self, from: SocketAddr, error: &Error) {
        let mismatch = error.kind() == ErrorKind::InvalidUsage;
        let count = if mismatch {
            &mut self.mismatches
        } else {
            &mut self.strays
        };
        *count += 1;
        if 10u64.pow(count.ilog10()) == *count
            && let Some(scope) = self.directory.any_scope()
        {
            scope.emit(if mismatch {
                Event::TurnedAway { from, error }
            } else {
                Event::Strangers {
                    count: *count,
                    from,
                    error,
                }
            });
        }
    }

    /// Does what is due, and returns when more is.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.shortage();
        while let Some((&token, _)) = self
            .waiting
            .first_key_value()
            .filter(|(_, caller)| now >= caller.since + DEADLINE)
        {
            self.expel(token, &Error::remote("it did not finish its handshake"));
        }
        if self.resting_until.is_some_and(|until| now >= until) {
            self.resting_until = self.watch_listeners().err().map(|_| now + REST);
        }
        let oldest = self
            .waiting
            .first_key_value()
            .map(|(_, caller)| caller.since + DEADLINE);
        oldest.into_iter().chain(self.resting_until).min()
    }
}
