//! The ways in which TCP might reach a peer, best first.

use std::net::SocketAddr;

use crate::transport::tcp::interfaces::Interface;

/// More than this would only slow the search.
const MAX_ROUTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The interface to leave by; `None` leaves that to the kernel.
    pub local: Option<usize>,
    pub remote: SocketAddr,
}

impl Route {
    pub fn describe(&self, interfaces: &[Interface]) -> String {
        let local = self
            .local
            .map_or("the kernel's route", |local| &interfaces[local].name);
        format!("{local} to {}", self.remote)
    }
}

/// The routes from `chosen` and the other `interfaces` to a peer's `addresses`, the first of which
/// belongs to the device that NCCL chose there.
pub fn candidates(interfaces: &[Interface], chosen: usize, addresses: &[SocketAddr]) -> Vec<Route> {
    let Some(&primary) = addresses.first() else {
        return Vec::new();
    };
    let is_ours = |remote: SocketAddr| {
        interfaces
            .iter()
            .any(|interface| interface.address.ip() == remote.ip())
    };
    let same_host = is_ours(primary);
    let on_link = |local: usize, remote: SocketAddr| interfaces[local].reaches(remote.ip());
    let rank = |local: Option<usize>, remote: SocketAddr| {
        // Bridges and loopback have the same address on every host.
        if is_ours(remote) != same_host {
            return None;
        }
        let Some(local) = local else {
            return Some(if same_host { 1 } else { 7 });
        };
        let own = interfaces[local].address;
        // Tied to one device, a socket does not reach the other devices of its own host.
        if own.is_ipv4() != remote.is_ipv4() || (same_host && own.ip() != remote.ip()) {
            return None;
        }
        match (local == chosen, remote == primary, on_link(local, remote)) {
            (true, true, true) => Some(0),
            // A routed network, unless another of our interfaces shares the peer's subnet.
            (true, true, false) if !(0..interfaces.len()).any(|other| on_link(other, remote)) => {
                Some(0)
            }
            (true, false, true) => Some(2),
            (false, true, true) => Some(3),
            (false, false, true) => Some(4),
            (true, true, false) => Some(5),
            (_, _, false) => Some(6),
        }
    };
    let locals = || (0..interfaces.len()).map(Some).chain([None]);
    let mut ranked: Vec<_> = (addresses.iter().enumerate())
        .flat_map(|(index, &remote)| locals().map(move |local| (index, local, remote)))
        .filter_map(|(index, local, remote)| Some((rank(local, remote)?, index, local, remote)))
        // On a routed network, pair the spare interfaces off instead of trying all with all.
        .filter(|&(rank, index, local, _)| rank != 6 || local == Some(spare(chosen, index)))
        .collect();
    ranked.sort_by_key(|&(rank, index, ..)| (rank, index));
    let scoped = |(_, _, local, mut remote): (u8, usize, Option<usize>, SocketAddr)| {
        if let SocketAddr::V6(remote) = &mut remote {
            let link_local = remote.ip().is_unicast_link_local();
            remote.set_scope_id(if link_local {
                interfaces[local.unwrap_or(chosen)].index
            } else {
                0
            });
        }
        Route { local, remote }
    };
    ranked.into_iter().take(MAX_ROUTES).map(scoped).collect()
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
    use crate::transport::Device;

    fn routes(own: &[&str], chosen: usize, peer: &[&str]) -> Vec<String> {
        let address = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 1);
        let interface = |(index, ip): (u32, &&str)| {
            let name = format!("eth{index}");
            Interface {
                device: Device::new(&name, 0, 0),
                name,
                index,
                address: address(ip),
                prefix_len: 24,
                mtu: 1500,
            }
        };
        let interfaces: Vec<_> = (0..).zip(own).map(interface).collect();
        let addresses: Vec<_> = peer.iter().map(|ip| address(ip)).collect();
        candidates(&interfaces, chosen, &addresses)
            .iter()
            .map(|route| route.describe(&interfaces))
            .collect()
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
