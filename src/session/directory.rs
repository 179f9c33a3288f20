//! The sessions and listeners of a process, and how to call its service thread.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::state::{Observed, State};
use super::{End, Pair, Scope, Session};
use crate::devices::{Devices, Offered};
use crate::protocol::handle::{Endpoint, Handle, Secret};
use crate::protocol::handshake::{SessionKey, comm_proofs, same_proof};
use crate::protocol::{CommId, Mux, Opening};
use crate::settings::Settings;
use crate::sys::{self, Lock, Poller, lock};
use crate::{Error, Result};

/// What stands behind a handle.
pub struct Listen {
    pub scope: Arc<Scope>,
    pub endpoint: Endpoint,
    pub secret: Secret,
    /// How many more comms it takes.
    pub vacancies: usize,
    pub arrivals: VecDeque<Arrival>,
    /// Why a holder of the handle could not be let in.
    pub failure: Option<Error>,
}

/// A comm that waits to be accepted.
pub struct Arrival {
    pub session: Arc<Session>,
    pub comm: CommId,
    pub label: u64,
}

#[derive(Default)]
struct Sessions {
    all: HashMap<u64, Arc<Session>>,
    /// Where new comms go.
    preferred: HashMap<Pair, Arc<Session>>,
}

/// No other lock is taken under any of its own.
pub struct Directory {
    pub settings: Arc<Settings>,
    pub devices: Arc<Devices>,
    pub process: u64,
    pub host: String,
    /// Where each interface listens.
    pub addresses: Vec<SocketAddr>,
    pub poller: Poller,
    pub listens: Mutex<HashMap<u64, Listen>>,
    /// Why no connection can be accepted, and since when.
    pub starved: Mutex<Option<(Error, Instant)>>,
    sessions: Mutex<Sessions>,
    summoned: Mutex<Vec<u64>>,
    tokens: AtomicU64,
}

impl Directory {
    pub fn new(
        settings: Arc<Settings>,
        devices: Arc<Devices>,
        addresses: Vec<SocketAddr>,
    ) -> Result<Self> {
        Ok(Self {
            settings,
            devices,
            process: u64::from_ne_bytes(sys::random()?),
            host: sys::host_name(),
            poller: Poller::new()?,
            listens: Mutex::default(),
            starved: Mutex::default(),
            sessions: Mutex::default(),
            summoned: Mutex::default(),
            // The lower ones are the listeners'.
            tokens: AtomicU64::new(addresses.len() as u64),
            addresses,
        })
    }

    /// A number that the poller has not been given before.
    pub fn token(&self) -> u64 {
        self.tokens.fetch_add(1, Relaxed)
    }

    pub fn endpoint(&self, scope: &Scope, device: usize) -> Endpoint {
        Endpoint {
            process: self.process.into(),
            context: scope.id.into(),
            device: (device as u16).into(),
        }
    }

    /// The interfaces that stand for `device`. A fabric's devices are set up over the first.
    pub fn interfaces_of<'a>(&self, device: &'a Offered) -> &'a [usize] {
        if self.devices.fabric().is_some() {
            &[0]
        } else {
            &device.members
        }
    }

    /// Every listener, those of `device` first.
    pub fn addresses_for(&self, device: &Offered) -> Vec<SocketAddr> {
        let own = self.interfaces_of(device);
        let others = (0..self.addresses.len()).filter(|index| !own.contains(index));
        own.iter()
            .copied()
            .chain(others)
            .map(|index| self.addresses[index])
            .collect()
    }

    pub fn summon(&self, token: u64) {
        let mut summoned = lock(&self.summoned);
        summoned.push(token);
        if summoned.len() == 1 {
            drop(summoned);
            self.poller.wake();
        }
    }

    pub fn take_summoned(&self, into: &mut Vec<u64>) {
        into.append(&mut lock(&self.summoned));
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        lock(&self.sessions).all.values().cloned().collect()
    }

    /// Some live context, for events that belong to none.
    pub fn any_scope(&self) -> Option<Arc<Scope>> {
        let listening = lock(&self.listens)
            .values()
            .next()
            .map(|listen| Arc::clone(&listen.scope));
        let open = |scope: &Arc<Scope>| !scope.closed.load(Relaxed);
        listening.or_else(|| {
            lock(&self.sessions)
                .all
                .values()
                .map(|session| Arc::clone(&session.scope))
                .find(open)
        })
    }

    pub fn session(&self, token: u64) -> Option<Arc<Session>> {
        lock(&self.sessions).all.get(&token).cloned()
    }

    pub fn preferred(&self, pair: &Pair) -> Option<Arc<Session>> {
        lock(&self.sessions).preferred.get(pair).cloned()
    }

    /// The session for a comm to `handle`: the one there is, or a new one.
    pub fn session_for(
        self: &Arc<Self>,
        scope: &Arc<Scope>,
        pair: Pair,
        handle: &Handle,
    ) -> Result<Arc<Session>> {
        if let Some(session) = self.preferred(&pair) {
            // If the peer founded it, the link may fail before the peer has said where it listens.
            session.lock().known_addresses.clone_from(&handle.addresses);
            return Ok(session);
        }
        let end = End {
            id: sys::random()?,
            founder: true,
        };
        let key = SessionKey::new(&handle.secret, &end.id);
        let session = self.create(
            scope,
            end,
            pair,
            handle.listen,
            key,
            &handle.host,
            &handle.addresses,
        )?;
        let mut sessions = lock(&self.sessions);
        // The peer may have founded one meanwhile.
        let chosen = sessions
            .preferred
            .entry(pair)
            .or_insert_with(|| Arc::clone(&session))
            .clone();
        if Arc::ptr_eq(&chosen, &session) {
            sessions.all.insert(session.token, session);
            drop(sessions);
            self.summon(chosen.token);
        }
        Ok(chosen)
    }

    /// Lists a session that the peer founded.
    pub fn adopt(&self, session: &Arc<Session>) {
        let mut sessions = lock(&self.sessions);
        sessions.all.insert(session.token, Arc::clone(session));
        sessions
            .preferred
            .entry(session.pair)
            .or_insert_with(|| Arc::clone(session));
    }

    #[allow(clippy::too_many_arguments)]
    pub fn create(
        self: &Arc<Self>,
        scope: &Arc<Scope>,
        end: End,
        pair: Pair,
        listen: u64,
        key: SessionKey,
        host: &str,
        addresses: &[SocketAddr],
    ) -> Result<Arc<Session>> {
        let device = self.devices.get(pair.local.device.get().into())?;
        let observed = Observed {
            host: host.into(),
            address: addresses.first().copied(),
            ..Observed::default()
        };
        let held = self.devices.fabric().is_some();
        let known_addresses = if end.founder {
            addresses.to_vec()
        } else {
            Vec::new()
        };
        let mut state = State {
            observed,
            held,
            known_addresses,
            ticking: true,
            ..State::default()
        };
        super::driver::introduce(self, &device).send(&mut state.mux);
        Ok(Arc::new(Session {
            end,
            pair,
            listen,
            key,
            scope: Arc::clone(scope),
            device,
            created: Instant::now(),
            token: self.token(),
            directory: Arc::clone(self),
            state: Lock::new(state),
        }))
    }

    /// Sends no more comms to a session that has ended.
    pub fn demote(&self, session: &Session) {
        let mut sessions = lock(&self.sessions);
        if sessions
            .preferred
            .get(&session.pair)
            .is_some_and(|preferred| preferred.token == session.token)
        {
            sessions.preferred.remove(&session.pair);
        }
    }

    pub fn remove(&self, session: &Session) {
        self.demote(session);
        lock(&self.sessions).all.remove(&session.token);
    }

    /// Answers a peer that asks for a comm.
    pub(super) fn admit(&self, session: &Arc<Session>, mux: &mut Mux, opening: &Opening) {
        let mut listens = lock(&self.listens);
        let listen = listens
            .get_mut(&opening.listen)
            .filter(|listen| listen.endpoint == session.pair.local);
        let proven = listen.and_then(|listen| {
            let (expected, answer) = comm_proofs(&listen.secret, &session.end.id, opening.label);
            (same_proof(&expected, &opening.proof) && listen.vacancies > 0)
                .then_some((listen, answer))
        });
        let Some((listen, answer)) = proven else {
            return mux.refuse(opening, STALE);
        };
        let device = &session.device.device;
        let comm = mux.admit(opening, answer, device.gpu_memory || device.dmabuf);
        listen.vacancies -= 1;
        listen.arrivals.push_back(Arrival {
            session: Arc::clone(session),
            comm,
            label: opening.label,
        });
    }
}

pub(super) const STALE: &str =
    "the handle is stale: its listener was closed, as after an abort on that rank; see its log";
