//! Joining the ranks of a group, and waiting for all of them in a collective call.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_utils::sync::Parker;

use super::channel::{Receiver, Sender};
use super::direct::Nic;
use super::engine::Engine;
use super::group::Group;
use super::invalid;
use super::local::Local;
use super::peer::Peer;
use crate::events::{Event, Log};
use crate::net::{self, ConnectOptions, Context, Host};
use crate::settings::{GinSignals, Settings};
use crate::transport::Health;
use crate::{Error, Result};

/// One rank's end of a group that is not connected yet.
pub struct Listener {
    listener: net::Listener,
    context: Arc<Context>,
    host: Arc<Host>,
    log: Log,
    dev: usize,
    traffic_class: Option<u8>,
}

impl Listener {
    /// Listens on the offered device `dev`. The handle must reach every other rank.
    pub fn new(
        host: &Arc<Host>,
        log: Log,
        dev: usize,
        traffic_class: Option<u8>,
    ) -> Result<(Self, [u8; 128])> {
        let context = Arc::new(Context::new(host, log.clone(), traffic_class));
        let (listener, handle) = context.listen(dev)?;
        Ok((
            Self {
                listener,
                context,
                host: Arc::clone(host),
                log,
                dev,
                traffic_class,
            },
            handle,
        ))
    }

    /// Returns once every rank, whose handles these are, has called it.
    pub fn connect(&self, handles: &[[u8; 128]], rank: usize) -> Result<Group> {
        let ranks = handles.len();
        if rank >= ranks || u32::try_from(ranks).is_err() {
            return Err(invalid(format_args!(
                "there is no rank {rank} among {ranks}"
            )));
        }
        let settings = self.host.settings();
        let mut patience = Patience::new("connect", settings, &self.log);
        let mut ends: Vec<_> = handles.iter().map(|_| (None, None)).collect();
        let label = |rank: usize| (ranks as u64) << 32 | rank as u64;
        loop {
            for (peer, (send, _)) in ends.iter_mut().enumerate() {
                if peer != rank && send.is_none() {
                    let options = ConnectOptions {
                        label: label(rank),
                        ..Default::default()
                    };
                    let connected = self.context.connect(self.dev, &handles[peer], options);
                    *send =
                        connected.map_err(|error| error.context(format_args!("rank {peer}")))?;
                }
            }
            while let Some(comm) = self.listener.accept()? {
                let (its_ranks, peer) = (comm.label() >> 32, comm.label() as u32 as usize);
                match ends.get_mut(peer) {
                    Some((_, recv @ None)) if comm.label() == label(peer) && peer != rank => {
                        *recv = Some(comm)
                    }
                    _ => {
                        return Err(Error::usage(format_args!(
                            "{} joined as rank {peer} of {its_ranks}, which does not fit rank {rank} of {ranks}",
                            comm.peer()
                        )));
                    }
                }
            }
            let missing = (0..ranks)
                .filter(|&peer| peer != rank && !matches!(ends[peer], (Some(_), Some(_))));
            if patience.over(missing.map(|peer| format!("rank {peer}")))? {
                break;
            }
        }

        let parker = Parker::new();
        let peers = ends.into_iter().zip(0..).map(|((send, recv), peer)| {
            let comms = send.zip(recv).map(|(send, recv)| {
                send.wake_on_completion(parker.unparker().clone());
                recv.wake_on_completion(parker.unparker().clone());
                (Sender::new(send), Receiver::new(recv))
            });
            Peer::new(peer, comms)
        });
        let nic = self.nic().unwrap_or_else(|error| {
            self.log.emit(Event::GinLinkLost {
                peer: "any rank",
                error: &error,
            });
            None
        });
        let nic_adds = settings.gin_signals == GinSignals::Auto;
        let engine = Engine::new(
            peers.collect(),
            rank,
            nic,
            nic_adds,
            Local::new(self.log.clone()),
        );
        let group = Group::start(engine, parker, &self.host, &self.context, &self.log)?;
        group.wait_for_peers(patience, Peer::link_settled)?;
        Ok(group)
    }

    fn nic(&self) -> Result<Option<Nic>> {
        let devices = self.host.devices();
        let Some(fabric) = devices.fabric() else {
            return Ok(None);
        };
        let members = devices.get(self.dev)?.members.clone();
        let device = members
            .into_iter()
            .find(|&member| matches!(fabric.health(member), Health::Up));
        let device = device.ok_or_else(|| Error::remote("the device is down"))?;
        let patience = (self.host.settings().peer_timeout / 4).max(Duration::from_secs(1));
        Nic::new(fabric, device, self.traffic_class, patience)
    }
}

/// The wait for other ranks in a collective call. They may be minutes late and still come.
pub struct Patience<'a> {
    call: &'static str,
    log: &'a Log,
    start: Instant,
    warn_after: Option<Duration>,
    limit: Duration,
}

impl<'a> Patience<'a> {
    pub fn new(call: &'static str, settings: &Settings, log: &'a Log) -> Self {
        let (warn_after, limit) = (Some(settings.peer_timeout), settings.gin_timeout);
        Self {
            call,
            log,
            start: Instant::now(),
            warn_after,
            limit,
        }
    }

    /// True if nobody is `missing`. Otherwise it pauses, or fails once the time is up.
    pub fn over(&mut self, missing: impl Iterator<Item = String>) -> Result<bool> {
        const NAMED: usize = 8;
        let mut missing = missing.peekable();
        if missing.peek().is_none() {
            return Ok(true);
        }
        let waited = self.start.elapsed();
        if waited > self.limit || self.warn_after.take_if(|time| waited > *time).is_some() {
            let mut names = missing.by_ref().take(NAMED).collect::<Vec<_>>().join(", ");
            if missing.peek().is_some() {
                names += &format!(" and {} more", missing.count());
            }
            let text = format!("GIN has waited {waited:.1?} for {names} to {}", self.call);
            if waited > self.limit {
                let remedy =
                    "all ranks must make the same calls; RUSTNET_GIN_TIMEOUT sets the limit";
                return Err(Error::remote(format_args!("{text} ({remedy})")));
            }
            self.log.emit(Event::GinStuck { text: &text });
        }
        pause(waited);
        Ok(false)
    }
}

/// Sleeps for longer the longer something has already taken.
pub fn pause(waited: Duration) {
    thread::sleep((waited / 16).clamp(Duration::from_micros(20), Duration::from_millis(50)));
}
