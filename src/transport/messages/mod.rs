//! A [`Transport`] for a fabric of reliable messages that may arrive in any order.
//!
//! Such a fabric has one endpoint for all its peers, matches large messages to buffers by tag, and
//! moves nothing unless it is polled. Implement [`Fabric`] and [`Endpoint`], and return
//! [`transport`] from [`Plugin::fabric`](crate::Plugin::fabric). `examples/libfabric` does so.
//!
//! Each link is a stream of bytes, cut into numbered packets and put back in order here. A large
//! write travels beside the stream, from the sender's buffer into the receiver's. Its receive is
//! posted before it is sent, so the fabric need not keep a large message that nobody expects.

mod link;
mod port;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::link::MessageLink;
use self::port::{Port, Region, Regions, Totals};
use super::{Counter, Device, Health, Link, LinkOptions, Memory, Peer, Registration, Transport};
use crate::Result;
use crate::sys::Lock;

/// The largest [`Message`] without a tag.
pub const MAX_PACKET: usize = 16 << 10;
/// The largest [`Message`] with one.
pub const MAX_TAGGED: usize = 4 << 20;
/// How many low bits of a tag are used.
pub const TAG_BITS: u32 = 48;
/// Each [`Message::id`] is below this.
pub const OPERATIONS: usize = 1024;

/// Set in the key of memory that the CPU must not touch.
const ON_GPU: u64 = 1 << 63;

/// A kind of network that carries messages.
pub trait Fabric: Send + Sync + 'static {
    /// What [`open`](Self::open) gives.
    type Endpoint: Endpoint<Region = Self::Region>;
    /// What [`register`](Self::register) gives.
    type Region: Send;

    /// As [`Transport::name`].
    fn name(&self) -> &'static str;

    /// As [`Transport::devices`].
    fn devices(&self) -> &[Device];

    /// Opens an endpoint on `device`. All peers share it. Another is opened once it has failed or
    /// is suspected of that, and the two may then be open together.
    fn open(&self, device: usize) -> Result<Self::Endpoint>;

    /// Lets the endpoints of `device` send from and receive into `memory`, until the result is
    /// dropped. Any thread may call it, also during calls on an endpoint.
    fn register(&self, device: usize, memory: &Memory<'_>) -> Result<Self::Region>;

    /// As [`Registration::fills_in_order`], for tagged messages. Without it, GPU memory cannot be
    /// received into under NCCL's LL and LL128 protocols.
    fn fills_in_order(&self) -> bool {
        false
    }

    /// As [`Transport::health`].
    fn health(&self, _device: usize) -> Health {
        Health::Up
    }

    /// As [`Transport::counters`]. They are shown after this module's own.
    fn counters(&self) -> Vec<Counter> {
        Vec::new()
    }
}

/// Sends messages to any peer, and receives them from all. One thread calls it at a time, and no
/// method may wait for a peer.
///
/// A message arrives whole and once, or else is lost, with or without an error. Dropping the
/// endpoint ends all its operations: nothing may then be written to their memory.
pub trait Endpoint: Send + 'static {
    /// The same as [`Fabric::Region`].
    type Region;

    /// What a peer needs in order to send to it: at most 500 bytes.
    fn address(&self) -> Vec<u8>;

    /// Learns a peer's address, and returns the fabric's number for it. The bytes come from the
    /// network: check them.
    fn add_peer(&mut self, address: &[u8], peer: Option<&Peer>) -> Result<u64>;

    /// Sends a copy of `bytes` without a tag, and with no completion to follow. If it returns
    /// false, as for a message that is too long for that, [`send`](Self::send) is tried.
    fn inject(&mut self, _to: u64, _bytes: &[u8]) -> Result<bool> {
        Ok(false)
    }

    /// Starts a send, or returns false if there is no room now.
    ///
    /// # Safety
    /// The range stays valid until the operation has completed or the endpoint is dropped.
    unsafe fn send(&mut self, to: u64, message: &Message<'_, Self::Region>) -> Result<bool>;

    /// Posts a buffer for one message with this tag, or with none, from any peer. Returns false if
    /// there is no room now. A message without a tag may come before its buffer.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    unsafe fn receive(&mut self, message: &Message<'_, Self::Region>) -> Result<bool>;

    /// Asks for a tagged receive to complete soon, with an error if it has not begun. If it does
    /// not, the endpoint is dropped instead, which makes the other peers' traffic pause.
    fn cancel(&mut self, _id: usize) {}

    /// Makes progress, and appends the operations that have ended. An error means that the whole
    /// endpoint has failed.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()>;
}

/// One send or receive.
#[non_exhaustive]
pub struct Message<'a, R> {
    /// Names it in its [`Completion`]. No two open operations of an endpoint have the same.
    pub id: usize,
    /// What a send and its receive have in common.
    pub tag: Option<u64>,
    /// The first byte.
    pub address: usize,
    /// The length, or for a receive the room.
    pub len: usize,
    /// The registration that holds the range.
    pub region: &'a R,
}

/// The [`Message::id`] of an operation that has ended, and how. For a receive the number is the
/// length of the message.
pub type Completion = (usize, Result<usize>);

/// Presents `fabric` as the links that the rest of rustnet uses.
pub fn transport<F: Fabric>(fabric: F) -> Arc<dyn Transport> {
    let hubs = fabric
        .devices()
        .iter()
        .map(|_| Arc::new(Lock::new(Hub::default())));
    Arc::new(Adapter {
        hubs: hubs.collect(),
        fabric,
    })
}

struct Adapter<F: Fabric> {
    hubs: Box<[SharedHub<F::Endpoint>]>,
    fabric: F,
}

type SharedHub<E> = Arc<Lock<Hub<E>>>;

/// What the links of one device share.
struct Hub<E: Endpoint> {
    /// Oldest first. Each lasts as long as it has links.
    ports: BTreeMap<u64, Port<E>>,
    regions: Regions<E::Region>,
    last_key: u64,
    totals: Totals,
}

impl<E: Endpoint> Default for Hub<E> {
    fn default() -> Self {
        Self {
            ports: BTreeMap::new(),
            regions: BTreeMap::new(),
            last_key: 0,
            totals: Totals::default(),
        }
    }
}

impl<F: Fabric> Transport for Adapter<F> {
    fn name(&self) -> &'static str {
        self.fabric.name()
    }

    fn devices(&self) -> &[Device] {
        self.fabric.devices()
    }

    fn link(&self, device: usize, options: &LinkOptions) -> Result<Box<dyn Link>> {
        let mut hub = self.hubs[device].lock();
        if hub.ports.values().next_back().is_none_or(Port::is_retired) {
            let port = Port::open(&self.fabric, device)?;
            hub.totals.endpoints_opened += 1;
            let number = hub.totals.endpoints_opened;
            hub.ports.insert(number, port);
        }
        let name = &format!("{} {}", self.name(), self.devices()[device].name);
        Ok(Box::new(MessageLink::new(
            &self.hubs[device],
            &mut hub,
            name,
            options.peer,
        )?))
    }

    fn register(
        &self,
        device: usize,
        memory: &Memory<'_>,
    ) -> Result<Option<Arc<dyn Registration>>> {
        let region = Region {
            range: memory.address..memory.address.saturating_add(memory.len),
            own: self.fabric.register(device, memory)?,
        };
        let mut hub = self.hubs[device].lock();
        hub.last_key += 1;
        let key = hub.last_key | if memory.on_gpu { ON_GPU } else { 0 };
        hub.regions.insert(key, region);
        Ok(Some(Arc::new(Registered {
            hub: Arc::clone(&self.hubs[device]),
            key,
            in_order: self.fabric.fills_in_order(),
        })))
    }

    fn health(&self, device: usize) -> Health {
        self.fabric.health(device)
    }

    fn counters(&self) -> Vec<Counter> {
        let own = self
            .devices()
            .iter()
            .zip(&self.hubs)
            .flat_map(|(device, hub)| {
                let totals = hub.lock().totals;
                totals
                    .named()
                    .map(|(name, value)| Counter::new(device, name, value))
            });
        own.chain(self.fabric.counters()).collect()
    }
}

struct Registered<E: Endpoint<Region: Send>> {
    hub: SharedHub<E>,
    key: u64,
    in_order: bool,
}

impl<E: Endpoint<Region: Send>> Registration for Registered<E> {
    fn remote_key(&self) -> u64 {
        self.key
    }

    fn local_key(&self) -> u64 {
        self.key
    }

    fn on_gpu(&self) -> bool {
        self.key & ON_GPU != 0
    }

    fn fills_in_order(&self) -> bool {
        self.in_order
    }
}

impl<E: Endpoint<Region: Send>> Drop for Registered<E> {
    fn drop(&mut self) {
        let mut hub = self.hub.lock();
        hub.ports
            .values_mut()
            .for_each(|port| port.release(self.key));
        let region = hub.regions.remove(&self.key);
        // Unpinning is slow.
        drop(hub);
        drop(region);
    }
}
