//! Which of a port's addresses (GIDs) to use. Tables are read for every link: indices move
//! whenever an address is added or a port comes back.

use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::{fmt, fs};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::config::Config;
use super::nic::{Port, is_infiniband};
use super::sys;
use crate::{Error, Result};

/// How many GIDs one end offers the other.
pub const MAX_OFFERED: usize = 8;

/// An entry of a GID table, in the form that peers swap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Gid {
    pub raw: [u8; 16],
    pub index: u8,
    /// The RoCE version; 0 on InfiniBand.
    pub version: u8,
    /// How far it is from what its host wants; 0 is best.
    pub rank: u8,
}

impl Gid {
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.raw).to_canonical()
    }

    fn is_link_local(&self) -> bool {
        Ipv6Addr::from(self.raw).is_unicast_link_local()
    }

    /// Empty slots read as zeroes, or as a prefix alone.
    fn is_set(&self) -> bool {
        self.raw != [0; 16] && !(self.is_link_local() && self.raw[8..] == [0; 8])
    }

    /// InfiniBand: the LID by which other subnets reach this port; 0 if there is none.
    pub fn routable_lid(&self) -> u16 {
        u16::from_be_bytes([self.raw[4], self.raw[5]])
    }

    /// InfiniBand: the subnet's number.
    pub fn subnet(&self) -> u16 {
        u16::from_be_bytes([self.raw[6], self.raw[7]])
    }

    fn can_reach(&self, other: &Self) -> bool {
        let kind = |gid: &Self| (gid.version, gid.ip().is_ipv4(), gid.is_link_local());
        self.version == 0 || kind(self) == kind(other)
    }

    /// A guess, as tables hold no prefix lengths: one /24, or one /64.
    fn is_near(&self, other: &Self) -> bool {
        let len = if self.ip().is_ipv4() { 15 } else { 8 };
        self.raw[..len] == other.raw[..len]
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (GID {}", self.ip(), self.index)?;
        match self.version {
            0 => f.write_str(")"),
            version => write!(f, ", RoCE v{version})"),
        }
    }
}

/// `gids`, for a message.
pub fn list(gids: &[Gid]) -> String {
    if gids.is_empty() {
        return "no GID".into();
    }
    let names: Vec<_> = gids.iter().map(Gid::to_string).collect();
    names.join(", ")
}

/// The GIDs that `port` offers, best first; at least one.
pub fn offer(port: &Port, attributes: &sys::ibv_port_attr, config: &Config) -> Result<Vec<Gid>> {
    if is_infiniband(attributes) {
        let routable = query(port, config.routable_gid_index).filter(|gid| gid.routable_lid() != 0);
        let gid = routable.or_else(|| query(port, 0));
        return Ok(vec![gid.unwrap_or_default()]);
    }
    // A container may be shown the addresses of the host and of other containers too.
    let is_ours = |gid: &Gid| gid.is_link_local() || UdpSocket::bind((gid.ip(), 0)).is_ok();
    select(&roce_table(port, attributes), config, is_ours)
}

fn select(table: &[Gid], config: &Config, is_ours: impl Fn(&Gid) -> bool) -> Result<Vec<Gid>> {
    let mut gids = table.to_vec();
    let cause = if let Some(index) = config.gid_index {
        gids.retain(|gid| gid.index == index);
        format!("NCCL_IB_GID_INDEX={index} names an empty slot; unset it")
    } else if let Some(range) = &config.address_range {
        gids.retain(|gid| range.contains(&gid.ip()));
        format!("no address lies in NCCL_IB_ADDR_RANGE={range}; correct or unset it")
    } else {
        "RoCE needs an IP address on the port's interface; give it one".into()
    };
    if gids.is_empty() {
        return Err(Error::usage(format_args!(
            "{cause} (the port has {})",
            list(table)
        )));
    }
    for gid in &mut gids {
        let faults = [
            !is_ours(gid),
            gid.is_link_local(),
            gid.version != config.roce_version,
            gid.ip().is_ipv6() != config.prefer_ipv6,
        ];
        gid.rank = (faults.iter()).fold(0, |rank, &fault| 2 * rank + u8::from(fault));
    }
    gids.sort_by_key(|gid| (gid.rank, gid.index));
    gids.truncate(MAX_OFFERED);
    Ok(gids)
}

/// The best two GIDs that can talk to each other. The peer, with the lists swapped, finds the same.
pub fn pair(ours: &[Gid], theirs: &[Gid]) -> Option<(Gid, Gid)> {
    let pairs = ours.iter().flat_map(|a| theirs.iter().map(|b| (*a, *b)));
    pairs.filter(|(a, b)| a.can_reach(b)).min_by_key(|(a, b)| {
        let sum = |x: u8, y: u8| u16::from(x) + u16::from(y);
        let (x, y) = ((a.raw, a.version), (b.raw, b.version));
        let order = (sum(a.index, b.index), x.min(y), x.max(y));
        (sum(a.rank, b.rank), !a.is_near(b), order)
    })
}

/// The filled slots that an address handle can name, which are the first 256.
fn roce_table(port: &Port, attributes: &sys::ibv_port_attr) -> Vec<Gid> {
    let slots = usize::try_from(attributes.gid_tbl_len).unwrap_or(0);
    let slot_by_slot = || {
        let read = |index| {
            let gid = query(port, index)?;
            // Slots of other containers cannot be read.
            let kind =
                fs::read_to_string(port.directory().join(format!("gid_attrs/types/{index}")));
            let version = if kind.ok()?.contains("v2") { 2 } else { 1 };
            Some(Gid { version, ..gid })
        };
        (0..=u8::MAX).take(slots).filter_map(read).collect()
    };
    whole_table(port, slots).unwrap_or_else(slot_by_slot)
}

/// One call instead of hundreds, from rdma-core 32 on.
fn whole_table(port: &Port, slots: usize) -> Option<Vec<Gid>> {
    let query = port.nic.library._ibv_query_gid_table?;
    // The kernel takes at most 64 KiB.
    let room = (slots * usize::from(port.nic.limits.phys_port_cnt)).min(1024);
    let mut entries = vec![sys::ibv_gid_entry::default(); room];
    let size = size_of::<sys::ibv_gid_entry>();
    // SAFETY: the context is open, and `entries` has room for that many of that size.
    let count = unsafe { query(port.nic.context, entries.as_mut_ptr(), room, 0, size) };
    entries.truncate(usize::try_from(count).ok()?);
    entries.retain(|entry| entry.port_num == u32::from(port.number));
    let gids = entries.iter().filter_map(|entry| {
        Some(Gid {
            // SAFETY: every view of this union is plain bytes.
            raw: unsafe { entry.gid.raw },
            index: entry.gid_index.try_into().ok()?,
            version: 1 + u8::from(entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2),
            rank: 0,
        })
    });
    Some(gids.filter(Gid::is_set).collect())
}

fn query(port: &Port, index: u8) -> Option<Gid> {
    let mut gid = sys::ibv_gid::default();
    // SAFETY: the context is open, `gid` is writable, and every view of it is plain bytes.
    let raw = unsafe {
        let query = port.nic.library.ibv_query_gid;
        sys::done(query(port.nic.context, port.number, index.into(), &mut gid)).ok()?;
        gid.raw
    };
    let gid = Gid {
        raw,
        index,
        ..Gid::default()
    };
    gid.is_set().then_some(gid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn defaults() -> Config {
        Config::read(&Default::default()).unwrap()
    }

    /// As mlx5 fills it: each address as RoCE v1, then as v2.
    fn table(addresses: &[&str]) -> Vec<Gid> {
        let entries = addresses.iter().flat_map(|text| [(text, 1), (text, 2)]);
        let gid = |((text, version), index): ((&&str, u8), u8)| Gid {
            raw: match text.parse().unwrap() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            },
            index,
            version,
            rank: 0,
        };
        entries.zip(0..).map(gid).collect()
    }

    fn offered(addresses: &[&str], config: &Config) -> Vec<Gid> {
        let is_ours = |gid: &Gid| !gid.ip().to_string().starts_with("172.");
        select(&table(addresses), config, is_ours).unwrap()
    }

    #[test]
    fn the_best_gid_is_routable_ours_and_as_the_settings_say() {
        let all = ["fe80::1", "172.16.0.1", "fd00::1", "10.0.0.1", "10.1.0.1"];
        let best = |change: fn(&mut Config)| {
            let mut config = defaults();
            change(&mut config);
            offered(&all, &config)[0].to_string()
        };
        assert_eq!(best(|_| ()), "10.0.0.1 (GID 7, RoCE v2)");
        assert_eq!(best(|c| c.prefer_ipv6 = true), "fd00::1 (GID 5, RoCE v2)");
        assert_eq!(best(|c| c.roce_version = 1), "10.0.0.1 (GID 6, RoCE v1)");
        assert_eq!(best(|c| c.gid_index = Some(0)), "fe80::1 (GID 0, RoCE v1)");
        assert_eq!(
            best(|c| c.address_range = "10.1.0.0/16".parse().ok()),
            "10.1.0.1 (GID 9, RoCE v2)"
        );
    }

    #[test]
    fn both_ends_pick_the_same_pair() {
        let hosts: [&[&str]; 5] = [
            &["fe80::1", "10.0.0.1", "10.1.0.1", "fd00::1"],
            &["fe80::2", "10.1.0.2", "10.0.0.2"],
            &["fe80::3", "fd00::3"],
            &["10.9.0.4", "10.1.0.4"],
            &["fe80::5"],
        ];
        let offers = hosts.map(|host| offered(host, &defaults()));
        for a in &offers {
            for b in &offers {
                assert_eq!(pair(a, b), pair(b, a).map(|(x, y)| (y, x)));
            }
        }
        let peer = |i: usize| pair(&offers[0], &offers[i]).unwrap().1.ip().to_string();
        assert_eq!([2, 3, 4].map(peer), ["fd00::3", "10.1.0.4", "fe80::5"]);
        assert_eq!(pair(&offers[3], &offers[4]), None);
    }
}
