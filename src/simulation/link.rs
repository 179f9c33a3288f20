//! The simulated network as a rank's code sees it: links, a fabric, and the calls that make them.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::sync::{MutexGuard, mpsc};

use super::topology::{FABRIC_PORT, Port};
use super::wire::{Item, Network, Shared, some};
use crate::budget::Budget;
use crate::progress::{self, Connecting};
use crate::protocol::blocks::{FABRIC, key};
use crate::session::Session;
use crate::session::machine::Route;
use crate::transport::tcp::Reading;
use crate::transport::{
    Action, Device, Flow, Link, LinkOptions, LinkStatus, Meter, OneSided, Operation, Transport,
};
use crate::{Error, Result};

/// The length of a greeting, after which a listener's next byte is its verdict.
const GREETING: usize = 33;

pub fn address((rank, nic): Port) -> SocketAddr {
    ([10, 0, nic as u8, 1 + rank as u8], 7000).into()
}

/// One rank's kernel and fabric.
#[derive(Clone)]
pub struct Host {
    pub network: Shared,
    pub rank: usize,
    /// Whether it has descriptors for lanes.
    pub lanes: bool,
    pub one_sided: bool,
    pub links_per_device: usize,
}

fn locate(address: &[u8]) -> (usize, usize) {
    let number = usize::from_le_bytes(address.try_into().unwrap());
    (number / 2, number % 2)
}

impl progress::Network for Host {
    fn dial(&self, session: &Session, route: Route, lane: bool, _: bool) -> Result<Box<dyn Link>> {
        if lane && !self.lanes {
            self.network.count("lanes that could not be had");
            return Err(Error::os(
                "socket",
                io::Error::from_raw_os_error(libc::EMFILE),
            ));
        }
        let IpAddr::V4(ip) = route.remote.ip() else {
            unreachable!("the hosts have only IPv4");
        };
        let [.., nic, host] = ip.octets().map(usize::from);
        let mut network = self.network.get();
        let wire = network.lay([(self.rank, route.local.unwrap_or(nic)), (host - 1, nic)]);
        network.wires[wire].ends[0].token = Some(session.token);
        network.count(if lane { "lanes dialled" } else { "dials" });
        Ok(Plug::boxed(&self.network, wire, 0))
    }

    fn adopt(&self, session: &Session, link: &dyn Link, _: usize) {
        let wire = &mut self.network.get().wires[locate(&link.address()).0];
        assert!(!wire.replayed, "a replayed handshake was believed");
        wire.ends[1].token = Some(session.token);
    }

    fn keep_routed(&self, _: &Session, pairs: &mut Vec<(usize, IpAddr)>) {
        pairs.clear();
    }

    fn read(&self, link: &mut dyn Link) -> Reading {
        let (wire, side) = locate(&link.address());
        self.network.get().read(wire, side)
    }

    fn connect_fabric(&self, mut link: Box<dyn Link>, peer: Vec<u8>) -> Result<Connecting> {
        let (sender, receiver) = mpsc::channel();
        drop(sender.send(link.connect(&peer).map(|()| link)));
        Ok(receiver)
    }
}

impl Transport for Host {
    fn name(&self) -> &'static str {
        FABRIC.name()
    }

    fn devices(&self) -> &[Device] {
        FABRIC.devices()
    }

    fn link(&self, device: usize, _: &LinkOptions) -> Result<Box<dyn Link>> {
        let mut network = self.network.get();
        let wire = network.lay([(self.rank, FABRIC_PORT); 2]);
        network.wires[wire].ends[0].device = self.one_sided.then_some(device);
        Ok(Plug::boxed(&self.network, wire, 0))
    }

    fn links_per_device(&self) -> usize {
        self.links_per_device
    }
}

pub struct Plug {
    network: Shared,
    wire: usize,
    side: usize,
}

impl Plug {
    pub fn boxed(network: &Shared, wire: usize, side: usize) -> Box<dyn Link> {
        let network = network.clone();
        Box::new(Self {
            network,
            wire,
            side,
        })
    }

    /// For `reading`, what came before a reset from the other end can still be had.
    fn open(&self, reading: bool) -> Result<MutexGuard<'_, Network>> {
        let network = self.network.get();
        let ends = &network.wires[self.wire].ends;
        let (near, far) = (&ends[self.side], &ends[1 - self.side]);
        let unread = reading && (far.arrived > 0 || far.is_at_arrival());
        if near.destroyed || (near.refused && !unread) {
            let code = if near.open {
                libc::ECONNRESET
            } else {
                libc::ECONNREFUSED
            };
            return Err(Error::os("socket", io::Error::from_raw_os_error(code)));
        }
        Ok(network)
    }

    fn put(&mut self, copied: &[&[u8]], lent: &[u8]) -> Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let network = &mut *self.open(false)?;
        let wire = &mut network.wires[self.wire];
        let flow = &mut wire.ends[self.side];
        let room = network.room.saturating_sub(flow.arrived + flow.travelling);
        let offered = lent.len() + copied.iter().map(|part| part.len()).sum::<usize>();
        if !flow.open || room.min(offered) == 0 {
            return Ok(0);
        }
        // Like a socket, a new connection takes a handshake whole.
        let young = flow.taken < 256 && offered < 256;
        let total = match young {
            true => offered.min(room),
            false => some(&mut network.rng, offered.min(room)),
        };
        let mut bytes = Vec::new();
        for part in copied {
            bytes.extend_from_slice(&part[..part.len().min(total - bytes.len())]);
        }
        if self.side == 0 && young {
            wire.tape.extend_from_slice(&bytes);
        }
        let busy = self.side == 1 && flow.taken == GREETING && bytes.first() == Some(&2);
        let (address, len) = (lent.as_ptr() as usize, bytes.len());
        if len > 0 {
            flow.items.push_back((Item::Copied(bytes), 0..len));
        }
        if total > len {
            network.ledger.holder(address..address + lent.len());
            flow.items.push_back((Item::Lent(address), 0..total - len));
        }
        (flow.travelling, flow.taken) = (flow.travelling + total, flow.taken + total);
        if network.buffering && !young {
            flow.unflushed = network.rng.usize(..=total);
        }
        flow.kick(network.now);
        network.inboxes[flow.port.0].stirred = true;
        let (fails, ready) = (flow.fails_send, flow.travelling - flow.unflushed);
        if busy {
            network.count("requests that crossed, came late or probed");
        }
        if fails {
            let far = &network.wires[self.wire].ends[1 - self.side];
            if far.open && !far.dropped && !far.destroyed {
                network.deliver(self.wire, self.side, ready);
            }
            network.destroy(self.wire, self.side);
            network.count("sends that failed after their bytes left");
            return Err(Error::remote("reset"));
        }
        Ok(total)
    }
}

impl Link for Plug {
    fn address(&self) -> Vec<u8> {
        (2 * self.wire + self.side).to_le_bytes().into()
    }

    /// The fabric half that was made second becomes the far end of the first.
    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        let (network, (theirs, _)) = (&mut *self.network.get(), locate(peer));
        if theirs < self.wire {
            let own = &mut network.wires[self.wire].ends[0];
            let (port, device) = (own.port, own.device);
            own.dropped = true;
            (self.wire, self.side) = (theirs, 1);
            let end = &mut network.wires[theirs].ends[1];
            (end.port, end.device) = (port, device);
        }
        network.wires[self.wire].ends[self.side].open = true;
        Ok(())
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        self.put(&[&parts[0], parts.get(1).map_or(&[], |part| part)], &[])
    }

    fn send_stable(&mut self, header: &[u8], payload: &[u8]) -> Result<usize> {
        let (mut network, bytes) = (self.network.get(), payload.as_ptr_range());
        let holds = |it: &Budget| it.holder(bytes.start.addr()..bytes.end.addr()).is_some();
        let what = match network.ledger.budgets.iter().any(holds) {
            true => "pieces sent from a copy",
            false => "pieces lent to lanes",
        };
        network.count(what);
        drop(network);
        self.put(&[header], payload)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let network = &mut *self.open(true)?;
        let ends = &mut network.wires[self.wire].ends;
        let rank = ends[self.side].port.0;
        let flow = &mut ends[1 - self.side];
        // A write on a side queue overtakes the bytes before it.
        let has_arrival = || {
            flow.items
                .iter()
                .any(|it| matches!(it.0, Item::Arrival(..)))
        };
        if flow.is_at_arrival() || (self.wire % 2 == 1 && has_arrival()) {
            return Ok(0);
        }
        if flow.arrived == 0 {
            return if flow.ended {
                Err(Error::remote("closed"))
            } else {
                Ok(0)
            };
        }
        let before = flow.arrived;
        for part in parts {
            let mut filled = 0;
            while filled < part.len() && flow.arrived > 0 && !flow.is_at_arrival() {
                let (item, left) = &mut flow.items[0];
                let len = left.len().min(flow.arrived).min(part.len() - filled);
                part[filled..][..len].copy_from_slice(match item {
                    Item::Copied(bytes) => &bytes[left.start..][..len],
                    // SAFETY: no block is freed before the end of the schedule.
                    Item::Lent(address) => unsafe {
                        std::slice::from_raw_parts((*address + left.start) as *const u8, len)
                    },
                    _ => unreachable!("writes leave the queue as they arrive"),
                });
                (left.start, filled, flow.arrived) =
                    (left.start + len, filled + len, flow.arrived - len);
                if left.start == left.end {
                    flow.items.pop_front();
                }
            }
        }
        network.inboxes[rank].stirred = true;
        if flow.travelling > flow.unflushed {
            flow.kick(network.now);
        }
        Ok(before - flow.arrived)
    }

    fn flush(&mut self) -> Result<bool> {
        let network = &mut *self.open(false)?;
        let flow = &mut network.wires[self.wire].ends[self.side];
        if flow.unflushed > 0 {
            network.inboxes[flow.port.0].stirred = true;
            network.inboxes[flow.port.0].signalled.extend(flow.token);
            if network.rng.u8(..3) == 0 {
                flow.unflushed = 0;
                flow.kick(network.now);
            }
        }
        Ok(flow.unflushed == 0)
    }

    fn confirm(&mut self) -> Result<()> {
        let far = &self.open(true)?.wires[self.wire].ends[1 - self.side];
        if far.dropped || far.destroyed {
            return Err(Error::remote("what it lent may have changed"));
        }
        Ok(())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        let device = self.network.get().wires[self.wire].ends[self.side].device;
        device.map(|_| self as _)
    }

    fn meter(&self) -> Option<Meter> {
        let (network, wire, side) = (self.network.clone(), self.wire, self.side);
        Some(Box::new(move || {
            let network = network.get();
            let (reading, backlog) = (
                network.read(wire, side),
                network.wires[wire].ends[side].travelling,
            );
            Flow {
                acknowledged: reading.acknowledged,
                packets: reading.packets,
                resent: reading.status.retransmissions,
                backlog,
                distance: reading.distance,
            }
        }))
    }

    fn status(&mut self) -> LinkStatus {
        self.network.get().read(self.wire, self.side).status
    }
}

impl OneSided for Plug {
    unsafe fn post(&mut self, operation: &Operation<'_>) -> Result<bool> {
        let Operation {
            local_address: from,
            remote_key,
            len,
            ..
        } = *operation;
        let flushed = self.flush()?;
        let network = &mut *self.open(false)?;
        let source = network.ledger.holder(from..from + len);
        assert_eq!(operation.action, Action::Write);
        assert_eq!(
            operation.local.remote_key(),
            key(
                network.wires[self.wire].ends[self.side].device.unwrap(),
                source
            )
        );
        let flow = &mut network.wires[self.wire].ends[self.side];
        if !flushed || flow.posted - flow.completed == 4 {
            return Ok(false);
        }
        let to = operation.remote_address as usize;
        flow.items.push_back((
            Item::Write {
                from,
                to,
                key: remote_key,
                label: None,
            },
            0..len,
        ));
        (flow.posted, flow.travelling) = (flow.posted + 1, flow.travelling + len);
        flow.kick(network.now);
        network.count("direct writes");
        Ok(true)
    }

    fn label(&mut self, given: u32) -> bool {
        let network = &mut *self.network.get();
        let flow = &mut network.wires[self.wire].ends[self.side];
        let Some((Item::Write { label, .. }, _)) = flow.items.back_mut() else {
            panic!("no write came before its label");
        };
        *label = network.rng.bool().then_some(given);
        label.is_some()
    }

    fn arrival(&mut self) -> Option<(u32, usize)> {
        let network = &mut *self.open(true).ok()?;
        let flow = &mut network.wires[self.wire].ends[1 - self.side];
        let mut items = flow
            .items
            .iter()
            .take(if self.wire % 2 == 1 { usize::MAX } else { 1 });
        let at = items.position(|it| matches!(it.0, Item::Arrival(..)))?;
        let (Item::Arrival(label, size), _) = flow.items.remove(at)? else {
            return None;
        };
        if at > 0 {
            network.count("labelled writes that overtook bytes");
        }
        network.count("labelled writes");
        Some((label, size))
    }

    fn completed(&mut self) -> Result<u64> {
        Ok(self.open(false)?.wires[self.wire].ends[self.side].completed)
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        let network = &mut *self.network.get();
        let end = &mut network.wires[self.wire].ends[self.side];
        end.dropped = true;
        end.kick(network.now);
    }
}
