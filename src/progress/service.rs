//! The service thread: it owns the listeners and every session's driver.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Pool;
use super::door::{Caller, Door};
use crate::devices::Devices;
use crate::protocol::handshake::{Purpose, Reply, Request, SessionKey, Verdict};
use crate::session::{Directory, Driver, End, Ending, Pair, Session, Tools};
use crate::settings::Settings;
use crate::sys::{self, contain, lock};
use crate::transport::tcp::Tcp;
use crate::{Error, Result};

/// Two sessions founded within this time of each other, from opposite ends, become one.
const CROSSING: Duration = Duration::from_secs(1);

/// Dropping it ends every session, and joins the thread and the pool.
pub struct Service {
    pub directory: Arc<Directory>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    /// Listens on every interface, since recovery may need any.
    pub fn start(settings: &Arc<Settings>, devices: &Arc<Devices>) -> Result<Self> {
        let tcp = Tcp::new(devices.interfaces(), settings.peer_timeout);
        let listeners = (0..devices.interfaces().len())
            .map(|index| tcp.listen(index, settings.port_range.clone()));
        let listeners = listeners.collect::<Result<Vec<_>>>()?;
        let addresses = listeners.iter().map(|listener| listener.address).collect();
        let directory = Arc::new(Directory::new(
            Arc::clone(settings),
            Arc::clone(devices),
            addresses,
        )?);
        let door = Door::new(Arc::clone(&directory), listeners)?;
        let stop = Arc::new(AtomicBool::new(false));
        let (own, stopped) = (Arc::clone(&directory), Arc::clone(&stop));
        let thread = sys::spawn("rustnet", move || {
            let tools = Tools {
                tcp,
                pool: Pool::new(&own.settings),
                sessions: 0,
                ranks: 1,
            };
            let (drivers, by_end, timers) = Default::default();
            let mut work = Work {
                directory: own,
                door,
                tools,
                drivers,
                by_end,
                timers,
            };
            // After a bug it starts afresh, or later connections would wait for ever.
            while let Err(error) = contain(|| work.run(&stopped)) {
                work.end_all(&error);
            }
            work.end_all(&Error::remote("the plugin was shut down"));
        })?;
        Ok(Self {
            directory,
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.directory.poller.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Work {
    directory: Arc<Directory>,
    door: Door,
    tools: Tools,
    /// By token, each with when it is next due.
    drivers: HashMap<u64, (Driver, Instant)>,
    by_end: HashMap<End, u64>,
    timers: BTreeSet<(Instant, u64)>,
}

impl Work {
    fn run(&mut self, stop: &AtomicBool) {
        let (mut signalled, mut due) = (Vec::new(), Vec::new());
        while !stop.load(Ordering::Acquire) {
            let next = self
                .door
                .tend(Instant::now())
                .into_iter()
                .chain(self.timers.first().map(|timer| timer.0))
                .min();
            let timeout = next.map(|next| next.saturating_duration_since(Instant::now()));
            self.directory
                .poller
                .wait(timeout, |token| signalled.push(token));

            self.directory.take_summoned(&mut due);
            let now = Instant::now();
            due.extend(self.timers.range(..=(now, u64::MAX)).map(|timer| timer.1));
            due.sort_unstable();
            due.dedup();
            signalled.sort_unstable();
            signalled.dedup();
            for token in due.drain(..).filter(|token| !signalled.contains(token)) {
                self.tend(token, false);
            }
            for token in signalled.drain(..) {
                if self.drivers.contains_key(&token) {
                    self.tend(token, true);
                } else if let Some((caller, request)) =
                    self.door.handle(token, &self.tools.tcp, Instant::now())
                {
                    self.receive(caller, &request);
                }
            }
        }
    }

    fn end_all(&mut self, error: &Error) {
        for session in self.directory.sessions() {
            session.abort(error.clone());
            self.directory.remove(&session);
        }
        (self.drivers, self.by_end, self.timers) = Default::default();
    }

    fn add(&mut self, session: Arc<Session>, now: Instant) {
        let local = session.pair.remote.process == session.pair.local.process;
        self.by_end.insert(session.end, session.token);
        self.drivers
            .insert(session.token, (Driver::new(session, now), now));
        self.tools.sessions = self.drivers.len();
        if local {
            self.count_ranks();
        }
    }

    /// Contexts that talk to each other are different ranks, each with threads that spin.
    fn count_ranks(&mut self) {
        let pairs = self.drivers.values().map(|(driver, _)| driver.session.pair);
        let local = pairs.filter(|pair| pair.remote.process == pair.local.process);
        self.tools.ranks = local
            .map(|pair| pair.local.context)
            .collect::<HashSet<_>>()
            .len()
            .max(1);
    }

    fn tend(&mut self, token: u64, signalled: bool) {
        let now = Instant::now();
        if !self.drivers.contains_key(&token) {
            let Some(session) = self.directory.session(token) else {
                return;
            };
            self.add(session, now);
        }
        let Some((driver, due)) = self.drivers.get_mut(&token) else {
            return;
        };
        let session = Arc::clone(&driver.session);
        let _log =
            (!session.scope.closed.load(Ordering::Relaxed)).then(|| session.scope.log.enter());
        self.timers.remove(&(*due, token));
        match contain(|| driver.tend(signalled, &mut self.tools, now))
            .map_err(|error| session.abort(error))
        {
            Ok(Some(next)) => {
                *due = next;
                self.timers.insert((next, token));
            }
            _ => {
                self.drivers.remove(&token);
                self.by_end.remove(&session.end);
                self.directory.remove(&session);
                self.tools.sessions = self.drivers.len();
                if session.pair.remote.process == session.pair.local.process {
                    self.count_ranks();
                }
            }
        }
    }

    /// Finds or makes the session that a caller asks for, if it has that session's key.
    fn receive(&mut self, mut caller: Caller, request: &Request) {
        let now = Instant::now();
        let end = End {
            id: request.session,
            founder: !request.founder,
        };
        // A caller that is dropped for lack of descriptors or memory tries again. A new control
        // link frees those of the old one.
        let shortage = (self.door.shortage()).or_else(|| sys::heap::check_plenty().err());
        let token = match self.by_end.get(&end) {
            Some(_) if shortage.is_some() && request.purpose == Purpose::Lane => return,
            Some(&token) => token,
            None => {
                let Some(session) = self.found(&caller, request, end) else {
                    return self.door.refuse(caller);
                };
                if self.yields(&session) {
                    caller
                        .handshake
                        .reply(&Reply::new(Verdict::Yield), Some(&session.key));
                    let _ = caller.handshake.advance();
                    return;
                }
                if shortage.is_some() {
                    if let Some(listen) = lock(&self.directory.listens).get_mut(&session.listen) {
                        listen.failure = shortage;
                    }
                    return;
                }
                self.directory.adopt(&session);
                self.add(Arc::clone(&session), now);
                session.token
            }
        };
        match self.drivers.get_mut(&token) {
            Some((driver, _)) if caller.handshake.signed_with(&driver.session.key) => {
                driver.answer(
                    caller.handshake,
                    request,
                    (caller.interface, caller.from),
                    &mut self.tools,
                    now,
                );
                self.tend(token, false);
            }
            _ => self.door.refuse(caller),
        }
    }

    fn found(&self, caller: &Caller, request: &Request, end: End) -> Option<Arc<Session>> {
        let listens = lock(&self.directory.listens);
        let listen = listens
            .get(&request.listen.get())
            .filter(|listen| listen.endpoint == request.to)?;
        let (key, scope) = (
            SessionKey::new(&listen.secret, &end.id),
            Arc::clone(&listen.scope),
        );
        let genuine = request.purpose == Purpose::Found && request.founder && listen.vacancies > 0;
        drop(listens);
        if !genuine || !caller.handshake.signed_with(&key) {
            return None;
        }
        let pair = Pair {
            local: request.to,
            remote: request.from,
            traffic_class: request.traffic_class.get().try_into().ok(),
        };
        self.directory
            .create(
                &scope,
                end,
                pair,
                request.listen.get(),
                key,
                "a peer",
                &[caller.from],
            )
            .ok()
    }

    /// NCCL connects both ways at once. With one session for both, acknowledgements ride on data.
    /// Returns whether the peer's `session` must give way to ours.
    fn yields(&self, session: &Session) -> bool {
        let Pair { local, remote, .. } = session.pair;
        let rival = self
            .directory
            .preferred(&session.pair)
            .filter(|ours| ours.end.founder && local != remote);
        let Some(ours) = rival else { return false };
        let mut state = ours.lock();
        if local < remote {
            return state.ending.is_none() && ours.created.elapsed() < CROSSING;
        }
        if state.mux.epoch() == 0 {
            state.end(Ending::Spare);
            self.directory.demote(&ours);
        }
        false
    }
}
