//! The shortest round trip between two addresses, shared by all connections between them.
//!
//! A connection that opens behind a standing queue would take the queue for distance. Older ones
//! have seen the path without it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use socket2::Socket;

use crate::sys::lock;

/// By our address and the peer's. It is forgotten with their last connection, as routes change.
type Table = HashMap<(Option<IpAddr>, IpAddr), Weak<AtomicU32>>;

#[derive(Clone, Default)]
pub struct Distances(Arc<Mutex<Table>>);

impl Distances {
    /// That of a socket which is connected to `peer`, or connecting.
    pub fn of(&self, socket: &Socket, peer: IpAddr) -> Distance {
        let local = socket.local_addr().ok().and_then(|it| it.as_socket());
        let mut table = lock(&self.0);
        if table.len() == table.capacity() {
            table.retain(|_, distance| distance.strong_count() > 0);
        }
        let entry = table.entry((local.map(|it| it.ip()), peer)).or_default();
        let distance = entry.upgrade().map(Distance).unwrap_or_default();
        *entry = Arc::downgrade(&distance.0);
        distance
    }
}

/// In microseconds. Until a round trip has been timed it is the largest number, as in the kernel.
#[derive(Clone)]
pub struct Distance(Arc<AtomicU32>);

impl Default for Distance {
    fn default() -> Self {
        Self(Arc::new(u32::MAX.into()))
    }
}

impl Distance {
    /// Takes note of what one connection has seen, and returns the least of all.
    pub fn update(&self, info: &libc::tcp_info) -> Option<Duration> {
        // A sandbox may report nothing.
        let seen = Some(info.tcpi_min_rtt).filter(|&time| time > 0)?;
        let least = self.0.fetch_min(seen, Relaxed).min(seen);
        (least < u32::MAX).then(|| Duration::from_micros(least.into()))
    }
}
