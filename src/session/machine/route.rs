//! The ways in which TCP might reach a peer, best first.

use std::net::{IpAddr, SocketAddr};

use crate::transport::tcp::interfaces::Interface;

/// More than this would only slow the search.
pub const MAX_ROUTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The interface to leave by; `None` leaves that to the kernel.
    pub local: Option<usize>,
    pub remote: SocketAddr,
}

impl Route {
    /// A link-local address is taken to be on the link of `scope`.
    pub fn new(local: Option<usize>, mut remote: SocketAddr, scope: &Interface) -> Self {
        if let SocketAddr::V6(remote) = &mut remote {
            remote.set_scope_id(scope.index * u32::from(remote.ip().is_unicast_link_local()));
        }
        Self { local, remote }
    }

    pub fn describe(&self, interfaces: &[Interface]) -> String {
        let local = self
            .local
            .map_or("the kernel's route", |local| &interfaces[local].name);
        format!("{local} to {}", self.remote)
    }

    /// Whether the far end is on the subnet of the near one.
    pub fn is_on_link(&self, interfaces: &[Interface]) -> bool {
        (self.local).is_some_and(|local| interfaces[local].reaches(self.remote.ip()))
    }

    /// That of its interface, in Mbit/s.
    pub fn speed(&self, interfaces: &[Interface]) -> Option<u32> {
        interfaces[self.local?].speed
    }
}

pub fn is_ours(interfaces: &[Interface], ip: IpAddr) -> bool {
    interfaces.iter().any(|own| own.address.ip() == ip)
}

/// Whether `speed` is known to be less than half of `other`.
pub fn is_outclassed(speed: Option<u32>, other: Option<u32>) -> bool {
    speed
        .zip(other)
        .is_some_and(|(speed, other)| speed < other / 2)
}

/// Where a peer listens.
#[derive(Clone, Debug, Default)]
pub struct Listeners {
    /// The first `members` belong to the device that NCCL chose there.
    pub addresses: Vec<SocketAddr>,
    pub members: usize,
    /// Interfaces, each with an address beyond its subnet that it has a route to.
    pub routed: Vec<(usize, IpAddr)>,
}

impl Listeners {
    /// With every route that would be of use, until the kernel has been asked.
    pub fn new(interfaces: &[Interface], addresses: Vec<SocketAddr>, members: usize) -> Self {
        let near = |ip| interfaces.iter().any(|own| own.reaches(ip));
        let far = || addresses.iter().map(SocketAddr::ip).filter(|&ip| !near(ip));
        let pairs = (0..interfaces.len()).flat_map(|local| far().map(move |ip| (local, ip)));
        let routed = pairs
            .filter(|&(local, ip)| interfaces[local].address.is_ipv4() == ip.is_ipv4())
            .collect();
        Self {
            addresses,
            members,
            routed,
        }
    }

    /// Whether the hosts look cabled to each other and to others, without a switch: both have NICs
    /// that lead elsewhere. The device that NCCL names then says nothing about the way to this peer.
    pub fn look_cabled(&self, interfaces: &[Interface]) -> bool {
        let theirs = || self.addresses.iter().map(SocketAddr::ip);
        let mut nics = std::collections::BTreeMap::new();
        for own in interfaces {
            // Bridges and tunnels often have a subnet for each host, or the same address on all.
            let alone = own.prefix_len == if own.address.is_ipv4() { 32 } else { 128 };
            let shared = theirs().any(|ip| own.reaches(ip));
            if !theirs().any(|ip| ip == own.address.ip()) && (shared || !(own.bridge || alone)) {
                *nics.entry(&own.name).or_default() |= shared;
            }
        }
        let shared = nics.values().filter(|shared: &&bool| **shared).count();
        // One of the shared ones may be a management network.
        nics.len() - shared >= shared.max(2) - 1
            && theirs().any(|ip| !interfaces.iter().any(|own| own.reaches(ip)))
    }
}

/// The routes from `chosen` and the other `interfaces` to a peer's `addresses`, the first of which
/// belongs to the device that NCCL chose there.
pub fn candidates(
    interfaces: &[Interface],
    chosen: usize,
    addresses: &[SocketAddr],
    routed: &[(usize, IpAddr)],
) -> Vec<Route> {
    let Some(&primary) = addresses.first() else {
        return Vec::new();
    };
    let rank = |local: Option<usize>, index: usize, remote: SocketAddr| {
        // Bridges and loopback have the same address on every host. If NCCL chose one, the peer
        // may be on this host or not, and a dial to ourselves soon tells.
        let ours = is_ours(interfaces, remote.ip());
        if ours && !is_ours(interfaces, primary.ip()) {
            return None;
        }
        let Some(local) = local else {
            return Some(if ours { 1 } else { 8 });
        };
        let own = interfaces[local].address;
        // Tied to one device, a socket does not reach the other devices of its own host.
        if own.is_ipv4() != remote.is_ipv4() || (ours && own.ip() != remote.ip()) {
            return None;
        }
        let named = (
            interfaces[local].name == interfaces[chosen].name,
            index == 0,
        );
        if interfaces[local].reaches(remote.ip()) {
            return Some(match named {
                (true, true) => 0,
                (true, false) => 2,
                (false, true) => 3,
                (false, false) => 4,
            });
        }
        // On a routed network, pair the interfaces off instead of trying all with all.
        let partner = |ip: IpAddr| {
            let place = addresses.iter().position(|it| it.ip() == ip);
            place.is_some_and(|place| spare(chosen, place) == local)
        };
        let reached = routed.iter().filter(|it| it.0 == local).map(|it| it.1);
        match reached.min_by_key(|&ip| !partner(ip)) == Some(remote.ip()) {
            true if named == (true, true) => Some(0),
            true => Some(5),
            // A link that is down has no routes.
            false => partner(remote.ip()).then_some(if index == 0 { 6 } else { 7 }),
        }
    };
    let locals = || (0..interfaces.len()).map(Some).chain([None]);
    let mut ranked: Vec<_> = (addresses.iter().enumerate())
        .flat_map(|(index, &remote)| locals().map(move |local| (index, local, remote)))
        .filter_map(|(index, local, remote)| {
            Some((rank(local, index, remote)?, index, local, remote))
        })
        .collect();
    ranked.sort_by_key(|&(rank, index, ..)| (rank, index));
    let route = |(_, _, local, remote): (u8, usize, Option<usize>, SocketAddr)| {
        Route::new(local, remote, &interfaces[local.unwrap_or(chosen)])
    };
    ranked.into_iter().take(MAX_ROUTES).map(route).collect()
}

/// The interface at `position` when `chosen` is moved to the front.
fn spare(chosen: usize, position: usize) -> usize {
    match position {
        0 => chosen,
        _ if position <= chosen => position - 1,
        _ => position,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(own: &[&str], peer: &[&str]) -> (Vec<Interface>, Listeners) {
        let address = |ip: &&str| SocketAddr::new(ip.parse().unwrap(), 1);
        let interface = |(index, ip)| Interface::imagine(index, address(ip));
        let interfaces: Vec<_> = own.iter().enumerate().map(interface).collect();
        let listeners = Listeners::new(&interfaces, peer.iter().map(address).collect(), 1);
        (interfaces, listeners)
    }

    /// Where the kernel has a route to everything.
    fn routes(own: &[&str], chosen: usize, peer: &[&str]) -> Vec<String> {
        let (interfaces, peer) = hosts(own, peer);
        candidates(&interfaces, chosen, &peer.addresses, &peer.routed)
            .iter()
            .map(|route| route.describe(&interfaces))
            .collect()
    }

    #[test]
    fn only_hosts_whose_other_nics_lead_elsewhere_look_cabled() {
        let cabled = |own: &[&str], peer: &[&str]| {
            let (interfaces, peer) = hosts(own, peer);
            peer.look_cabled(&interfaces)
        };
        let ours = ["10.0.0.1", "10.0.1.1", "10.0.2.1"];
        assert!(cabled(&ours, &["10.0.0.2", "10.0.1.2", "10.0.3.2"]));
        assert!(!cabled(&ours, &["10.0.0.2", "10.0.1.2", "10.0.2.2"]));
        assert!(!cabled(&ours, &["10.0.0.2"]) && !cabled(&ours, &ours));
    }

    #[test]
    fn the_chosen_rail_comes_first_and_the_other_next() {
        let routes = routes(&["10.0.0.1", "10.0.1.1"], 1, &["10.0.1.2", "10.0.0.2"]);
        assert_eq!(routes[..2], ["eth1 to 10.0.1.2:1", "eth0 to 10.0.0.2:1"]);
    }

    #[test]
    fn crossed_rails_keep_the_chosen_device() {
        assert_eq!(
            routes(&["10.0.0.1", "10.0.1.1"], 0, &["10.0.1.2", "10.0.0.2"])[0],
            "eth0 to 10.0.0.2:1"
        );
    }

    #[test]
    fn a_routed_network_beats_a_shared_management_subnet() {
        assert_eq!(
            routes(&["10.1.0.1", "10.9.9.1"], 0, &["10.2.0.1", "10.9.9.2"])[0],
            "eth0 to 10.2.0.1:1"
        );
    }

    #[test]
    fn an_address_that_both_hosts_have_is_never_tried() {
        let routes = routes(&["10.0.0.1", "172.17.0.1"], 0, &["10.0.0.2", "172.17.0.1"]);
        assert_eq!(
            routes,
            ["eth0 to 10.0.0.2:1", "the kernel's route to 10.0.0.2:1"]
        );
    }
}
