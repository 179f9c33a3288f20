//! A link as the layers above see it.

use std::io::{IoSlice, IoSliceMut};
use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::port::{Port, Regions, Totals, region_of};
use super::stream::{MAX_PAYLOAD, Place};
use super::{Endpoint, Hub, ON_GPU, SharedHub};
use crate::sys::copy::copy_in_order;
use crate::transport::{Action, Link, LinkStatus, OneSided, Operation, Peer};
use crate::{Error, ErrorKind, Result};

/// A peer that is only busy acknowledges within this time. One that is stopped cannot be told
/// from a dead endpoint, and gets a new link when it goes on.
const ACK_TIME: Duration = Duration::from_secs(2);
/// An endpoint is suspect if a link on it has heard nothing in its first moments.
const FIRST_WORD: Duration = Duration::from_millis(500);

pub struct MessageLink<E: Endpoint> {
    hub: SharedHub<E>,
    port: u64,
    token: u64,
    peer: Option<Peer>,
    route: String,
    created: Instant,
    /// What the peer owed at the last look, and since when.
    debt: Option<(u64, Instant)>,
}

/// A link's view of its device, under the lock.
struct View<'a, E: Endpoint> {
    port: &'a mut Port<E>,
    regions: &'a Regions<E::Region>,
    totals: &'a mut Totals,
    token: u64,
}

impl<E: Endpoint> View<'_, E> {
    fn push(&mut self) -> Result<()> {
        self.port.push(self.token, self.regions)
    }

    /// One round of all the link's work. It fills `room`, and returns how far.
    fn advance(&mut self, room: &mut [u8]) -> Result<usize> {
        self.port.poll(self.totals);
        let store = |place: Place, bytes: &[u8]| {
            region_of(self.regions, place)?;
            if place.key & ON_GPU != 0 {
                return Err(Error::remote("the peer asked for a copy into GPU memory"));
            }
            // SAFETY: it is host memory, which stays registered while the lock is held.
            unsafe { copy_in_order(bytes, place.address as *mut u8) };
            Ok(())
        };
        let filled = self.port.member(self.token).stream.read(room, store)?;
        match self.push() {
            // What arrived before a failure is still given out.
            Err(error) if filled == 0 => Err(error),
            _ => Ok(filled),
        }
    }

    fn is_flushed(&mut self) -> bool {
        let member = self.port.member(self.token);
        member.packets == 0 && !member.stream.has_packet()
    }
}

impl<E: Endpoint> MessageLink<E> {
    /// A link on the newest port of `hub`, which is `shared` locked.
    pub fn new(
        shared: &SharedHub<E>,
        hub: &mut Hub<E>,
        device: &str,
        peer: Option<Peer>,
    ) -> Result<Self> {
        let (&number, port) = hub.ports.iter_mut().next_back().expect("a port is open");
        Ok(Self {
            token: port.join()?,
            hub: Arc::clone(shared),
            port: number,
            route: peer.map_or(device.into(), |peer| format!("{device} to {}", peer.host())),
            peer,
            created: Instant::now(),
            debt: None,
        })
    }

    fn with<T>(&self, act: impl FnOnce(&mut View<'_, E>) -> T) -> T {
        let Hub {
            ports,
            regions,
            totals,
            ..
        } = &mut *self.hub.lock();
        let port = ports
            .get_mut(&self.port)
            .expect("a port outlives its links");
        act(&mut View {
            port,
            regions,
            totals,
            token: self.token,
        })
    }

    fn silent_for(&self) -> Duration {
        self.debt.map_or(Duration::ZERO, |(_, since)| {
            since.elapsed().saturating_sub(ACK_TIME)
        })
    }
}

impl<E: Endpoint<Region: Send>> Link for MessageLink<E> {
    fn address(&self) -> Vec<u8> {
        self.with(|view| [&self.token.to_le_bytes(), &view.port.address[..]].concat())
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        let (token, address) = (peer.split_first_chunk())
            .ok_or_else(|| Error::remote("the peer's address is too short"))?;
        self.with(|view| {
            let number = view.port.add_peer(address, self.peer.as_ref())?;
            view.port.member(view.token).peer = Some((number, u64::from_le_bytes(*token)));
            Ok(())
        })
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        let Some(part) = parts.iter().find(|part| !part.is_empty()) else {
            return Ok(0);
        };
        self.with(
            |view| match view.port.member(view.token).stream.send(part) {
                0 => view.advance(&mut []),
                taken => Ok(taken),
            },
        )
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let room = parts.iter_mut().find(|part| !part.is_empty());
        self.with(|view| view.advance(room.map_or(&mut [], |part| part)))
    }

    fn flush(&mut self) -> Result<bool> {
        self.with(|view| {
            view.push()?;
            if !view.is_flushed() {
                view.advance(&mut [])?;
            }
            Ok(view.is_flushed())
        })
    }

    fn progress(&mut self) -> Result<()> {
        self.recv(&mut []).map(drop)
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn status(&mut self) -> LinkStatus {
        let (debt, backlog) = self.with(|view| {
            // An error stays, for the next call that can return it.
            let _ = view.advance(&mut []);
            view.port.member(view.token).stream.acknowledge();
            let _ = view.push();
            let stream = &view.port.member(view.token).stream;
            (stream.debt(), stream.backlog())
        });
        if debt != self.debt.map(|(debt, _)| debt) {
            self.debt = debt.map(|debt| (debt, Instant::now()));
        }
        LinkStatus {
            route: self.route.clone(),
            backlog,
            silent_for: self.silent_for(),
            ..LinkStatus::default()
        }
    }
}

impl<E: Endpoint> OneSided for MessageLink<E> {
    unsafe fn post(&mut self, operation: &Operation<'_>) -> Result<bool> {
        if operation.action != Action::Write {
            return Err(Error::new(
                ErrorKind::Internal,
                "a fabric of messages can only write",
            ));
        }
        let len = operation.len;
        let from = Place {
            key: operation.local.local_key(),
            address: operation.local_address,
            len,
        };
        let to = Place {
            key: operation.remote_key,
            address: operation.remote_address as usize,
            len,
        };
        let copied = len <= MAX_PAYLOAD && (from.key | to.key) & ON_GPU == 0;
        self.with(|view| {
            let stream = &mut view.port.member(view.token).stream;
            let posted = match copied {
                // SAFETY: the caller's promise, and it is host memory.
                true => stream.copy(
                    unsafe { slice::from_raw_parts(from.address as *const u8, len) },
                    to,
                ),
                false => stream.transfer(from, to),
            };
            if !posted {
                view.advance(&mut [])?;
            }
            Ok(posted)
        })
    }

    fn completed(&mut self) -> Result<u64> {
        self.with(|view| {
            view.advance(&mut [])?;
            Ok(view.port.member(view.token).stream.completed())
        })
    }

    fn needs_peer(&self) -> bool {
        true
    }
}

impl<E: Endpoint> Drop for MessageLink<E> {
    fn drop(&mut self) {
        let Hub { ports, totals, .. } = &mut *self.hub.lock();
        let Some(port) = ports.get_mut(&self.port) else {
            return;
        };
        let member = port.member(self.token);
        let unheard =
            member.peer.is_some() && !member.stream.heard && self.created.elapsed() >= FIRST_WORD;
        port.leave(self.token, unheard || !self.silent_for().is_zero(), totals);
        if port.is_unused() {
            ports.remove(&self.port);
        }
    }
}
