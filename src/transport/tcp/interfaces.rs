//! Finds the host's network interfaces, and chooses among them as NCCL's users expect.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{fs, io, ptr};

use crate::settings::{Environment, NameList};
use crate::transport::Device;
use crate::{Error, Result};

/// What NCCL assumes for a link whose speed is unknown, in Mbit/s.
const UNKNOWN_SPEED: u32 = 10_000;
/// In its place if no interface tells its speed, as in most virtual machines. NCCL then opens four
/// channels, for send and receive too, and so keeps enough in flight to occupy several lanes.
const UNRIVALLED_SPEED: u32 = 400_000;

/// Addresses of one interface that are used beside its best.
const FURTHER_ADDRESSES: usize = 4;

/// An interface that can carry traffic, with one of its addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    /// The kernel's name for it.
    pub name: String,
    /// The kernel's number for it.
    pub index: u32,
    /// Its best address, with port 0 and, if that is link-local, the scope.
    pub address: SocketAddr,
    /// The length of that address's subnet prefix.
    pub prefix_len: u8,
    /// The largest packet.
    pub mtu: u32,
    /// In Mbit/s, if the kernel knows it.
    pub speed: Option<u32>,
    /// It is a bridge, as containers and virtual machines hang on.
    pub bridge: bool,
    /// What NCCL is told about it.
    pub device: Device,
}

impl Interface {
    /// Whether `other` is on this interface's subnet.
    pub fn reaches(&self, other: IpAddr) -> bool {
        on_subnet((self.address.ip(), self.prefix_len), other)
    }

    /// Loopback leads nowhere itself, but may hold an address that is routed to this host.
    pub fn is_loopback(&self) -> bool {
        self.name == "lo"
    }

    /// One of a simulated host.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn imagine(index: usize, address: SocketAddr) -> Self {
        let name = format!("eth{index}");
        Self {
            device: Device::new(&name, 0, 0),
            name,
            index: index as u32,
            address,
            prefix_len: 24,
            mtu: 1500,
            speed: None,
            bridge: false,
        }
    }
}

fn on_subnet((own, prefix_len): (IpAddr, u8), other: IpAddr) -> bool {
    ipnet::IpNet::new(own, prefix_len).is_ok_and(|subnet| subnet.contains(&other))
}

/// Any interface of the host, and whether it is used.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The interface. Its address is unspecified if it has none.
    pub interface: Interface,
    /// Why it is not used.
    pub unused: Option<String>,
    /// In Mbit/s, if the kernel knows it.
    pub speed: Option<u32>,
    tunnel: bool,
}

/// The interfaces to use, in NCCL's order. Having none is an error that says why.
pub fn select(env: &Environment) -> Result<Vec<Interface>> {
    let (mut chosen, mut reasons) = (Vec::new(), Vec::new());
    let mut any_speed = false;
    for candidate in survey(env)? {
        any_speed |= candidate.unused.is_none() && candidate.speed.is_some();
        match candidate.unused {
            None => chosen.push(candidate.interface),
            Some(reason) => reasons.push(format!("{}: {reason}", candidate.interface.name)),
        }
    }
    if chosen.is_empty() {
        reasons.truncate(8);
        return Err(Error::usage(format_args!(
            "no usable network interface ({}); bring one up or correct NCCL_SOCKET_IFNAME, and \
             see `rustnet doctor`",
            reasons.join("; ")
        )));
    }
    for interface in chosen.iter_mut().filter(|_| !any_speed) {
        interface.device.speed = UNRIVALLED_SPEED;
    }
    Ok(chosen)
}

/// Every interface of the host, each with its verdict.
pub fn survey(env: &Environment) -> Result<Vec<Candidate>> {
    let ipv4 = env.parsed("NCCL_SOCKET_FAMILY", "AF_INET or AF_INET6", is_ipv4)?;
    let entries = entries()?;
    // NCCL ignores a value of one character, and its bootstrap must agree with us.
    let filter = env.text("NCCL_SOCKET_IFNAME").filter(|text| text.len() > 1);
    let root = filter.map_or_else(|| root_address(env), |_| None);
    let mut candidates = candidates(&entries, ipv4, root);
    match filter.zip(env.names("NCCL_SOCKET_IFNAME")?) {
        Some((text, list)) => apply_filter(&mut candidates, text, &list),
        None => apply_default_order(&mut candidates, root),
    }
    let used = candidates.iter_mut().filter(|c| c.unused.is_none());
    for (position, candidate) in used.enumerate() {
        // Equal positions on different hosts count as one rail, as with NCCL's own transport.
        candidate.interface.device.guid = position as u64;
    }
    Ok(candidates)
}

fn is_ipv4(family: &str) -> Option<bool> {
    match family.to_ascii_uppercase().as_str() {
        "AF_INET" => Some(true),
        "AF_INET6" => Some(false),
        _ => None,
    }
}

/// The `chosen` interfaces with the addresses that they have now, and then each again for every
/// further address. One that has lost all keeps its old one, which may come back.
pub fn with_addresses(chosen: &[Interface], env: &Environment) -> Result<Vec<Interface>> {
    let (entries, ipv4) = (entries()?, env.text("NCCL_SOCKET_FAMILY").and_then(is_ipv4));
    let (mut all, mut further) = (Vec::new(), Vec::new());
    for old in chosen {
        let own = entries.iter().filter(|entry| entry.name == old.name);
        let mut addresses: Vec<_> = own.filter_map(|entry| entry.address_of(ipv4)).collect();
        addresses.sort_by_key(|&(ip, _)| (ip != old.address.ip(), link_local(ip)));
        let renew = |&(ip, prefix_len): &(IpAddr, u8)| Interface {
            device: old.device.clone(),
            ..describe(&old.name, ip, prefix_len)
        };
        all.push(addresses.first().map_or_else(|| old.clone(), renew));
        let useful = |(ip, _): &&(IpAddr, u8)| !(link_local(*ip) || ip.is_loopback());
        let others = addresses.iter().skip(1).filter(useful);
        further.extend(others.take(FURTHER_ADDRESSES).map(renew));
    }
    all.append(&mut further);
    Ok(all)
}

/// These `addresses` of this host, each with the length of its subnet's prefix.
pub fn subnets_of(addresses: &[IpAddr]) -> Vec<ipnet::IpNet> {
    let own = entries().into_iter().flatten().filter_map(|it| it.address);
    own.filter(|(ip, _)| addresses.contains(ip) && !link_local(*ip))
        .filter_map(|(ip, prefix_len)| ipnet::IpNet::new(ip, prefix_len).ok())
        .collect()
}

fn apply_filter(candidates: &mut [Candidate], text: &str, list: &NameList) {
    for candidate in candidates.iter_mut() {
        if !list.allows(&candidate.interface.name, None) {
            candidate.unused = Some(format!("left out by NCCL_SOCKET_IFNAME={text}"));
        }
    }
    // Whoever lists what to leave out cannot foresee every stray veth.
    if list.excludes() {
        keep_best(candidates, |candidate| match candidate.doubt() {
            Some(doubt) => (1, doubt),
            None if candidate.interface.address.ip().is_loopback() => (2, "loopback"),
            None => (0, ""),
        });
    }
}

fn apply_default_order(candidates: &mut [Candidate], root: Option<IpAddr>) {
    keep_best(candidates, |candidate| {
        let named = |prefix| candidate.interface.name.starts_with(prefix);
        match candidate.doubt() {
            None if named("ib") => (0, ""),
            _ if root.is_some_and(|root| candidate.interface.reaches(root)) => {
                (1, "not InfiniBand")
            }
            _ if is_dockers(&candidate.interface.name) => (4, "a container bridge"),
            _ if named("lo") => (5, "loopback"),
            _ if named("virbr") => (6, "a virtual machine bridge"),
            Some(doubt) => (3, doubt),
            None if root.is_some() => (2, "neither InfiniBand nor on NCCL_COMM_ID's subnet"),
            None => (2, "not InfiniBand"),
        }
    });
}

/// Keeps the usable candidates of the lowest rank. `rank` also says what is wrong with the others.
fn keep_best(candidates: &mut [Candidate], rank: impl Fn(&Candidate) -> (u8, &'static str)) {
    let usable = candidates.iter().filter(|c| c.unused.is_none());
    let Some(best) = usable.min_by_key(|c| rank(c).0) else {
        return;
    };
    let (best, preferred) = (rank(best).0, best.interface.name.clone());
    for candidate in candidates.iter_mut().filter(|c| c.unused.is_none()) {
        let (rank, flaw) = rank(candidate);
        candidate.unused = (rank > best).then(|| format!("{flaw}; {preferred} is preferred"));
    }
}

impl Candidate {
    /// Why other hosts probably cannot reach it.
    fn doubt(&self) -> Option<&'static str> {
        if link_local(self.interface.address.ip()) {
            Some("only a link-local address")
        } else {
            self.tunnel.then_some("a tunnel")
        }
    }
}

/// Docker names the bridge of a further network `br-` and twelve digits of its id.
fn is_dockers(name: &str) -> bool {
    let is_id = |id: &str| id.len() == 12 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    name.starts_with("docker") || name.strip_prefix("br-").is_some_and(is_id)
}

fn link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

fn root_address(env: &Environment) -> Option<IpAddr> {
    let mut addresses = env.text("NCCL_COMM_ID")?.to_socket_addrs().ok()?;
    Some(addresses.next()?.ip())
}

/// One record of `getifaddrs`.
struct Entry {
    name: String,
    flags: libc::c_int,
    address: Option<(IpAddr, u8)>,
}

impl Entry {
    /// Its address, unless `ipv4` asks for the other family.
    fn address_of(&self, ipv4: Option<bool>) -> Option<(IpAddr, u8)> {
        (self.address).filter(|(ip, _)| ipv4.is_none_or(|ipv4| ipv4 == ip.is_ipv4()))
    }
}

fn candidates(entries: &[Entry], ipv4: Option<bool>, root: Option<IpAddr>) -> Vec<Candidate> {
    let address = |entry: &Entry| entry.address_of(ipv4);
    // The first record of each name wins, and the sort is stable: NCCL's order, but an address
    // that only neighbours can reach comes last. One on the root's subnet comes first, unless
    // InfiniBand is chosen anyway.
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_by_key(|entry| match (address(entry), root) {
        (Some(own), Some(root)) if on_subnet(own, root) && !entry.name.starts_with("ib") => 0,
        (Some((ip, _)), _) => 1 + u8::from(link_local(ip)),
        (None, _) => 3,
    });

    let mut candidates: Vec<Candidate> = Vec::new();
    for entry in &entries {
        if candidates.iter().any(|c| c.interface.name == entry.name) {
            continue;
        }
        let unused = if entry.flags & libc::IFF_UP == 0 {
            Some("down")
        } else if entry.flags & libc::IFF_RUNNING == 0 {
            Some("no carrier")
        } else if address(entry).is_some() {
            None
        } else if ipv4.is_some() {
            Some("no address of NCCL_SOCKET_FAMILY")
        } else {
            Some("no address")
        };
        // No other host reaches 127.0.0.1, but a host's routed address is often beside it.
        let own = entries.iter().filter(|other| other.name == entry.name);
        let best = own
            .filter_map(|it| address(it))
            .min_by_key(|(ip, _)| ip.is_loopback());
        let (ip, prefix_len) = best.unwrap_or((IpAddr::from([0; 4]), 0));
        let interface = describe(&entry.name, ip, prefix_len);
        candidates.push(Candidate {
            speed: interface.speed,
            interface,
            unused: unused.map(String::from),
            tunnel: entry.flags & libc::IFF_POINTOPOINT != 0,
        });
    }
    candidates
}

fn describe(name: &str, ip: IpAddr, prefix_len: u8) -> Interface {
    let index = query(name, libc::SIOCGIFINDEX as _).unwrap_or(0);
    let mut device = Device::new(name, 0, UNKNOWN_SPEED);
    let mut speed = None;
    let sysfs = Path::new("/sys/class/net").join(name);
    // After `unshare`, sysfs still shows the interfaces of the namespace that mounted it.
    if number(&sysfs.join("ifindex")) == Some(index) {
        speed = number(&sysfs.join("speed")).filter(|speed| *speed > 0);
        device.speed = speed.unwrap_or(UNKNOWN_SPEED);
        device.pci_path = pci_function(&sysfs);
        device.numa_node =
            (device.pci_path.as_ref()).and_then(|pci| number(&pci.join("numa_node")));
    }
    Interface {
        name: name.into(),
        index,
        address: match ip {
            IpAddr::V6(v6) if link_local(ip) => SocketAddrV6::new(v6, 0, 0, index).into(),
            _ => SocketAddr::new(ip, 0),
        },
        prefix_len,
        mtu: query(name, libc::SIOCGIFMTU as _).unwrap_or(0),
        speed,
        bridge: sysfs.join("bridge").exists(),
        device,
    }
}

/// The number in a sysfs file; `None` also for the -1 that means unknown.
fn number(path: &Path) -> Option<u32> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The PCI function behind an interface. A virtio device sits one level below it.
fn pci_function(sysfs: &Path) -> Option<PathBuf> {
    let device = fs::canonicalize(sysfs.join("device")).ok()?;
    let on_pci =
        |path: &&Path| fs::read_link(path.join("subsystem")).is_ok_and(|bus| bus.ends_with("pci"));
    device.ancestors().take(2).find(on_pci).map(Path::to_owned)
}

/// Asks the kernel for one integer about an interface.
fn query(name: &str, request: libc::Ioctl) -> Option<u32> {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).ok()?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut query: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in query.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(name.bytes())
    {
        *to = from as libc::c_char;
    }
    // SAFETY: these requests take an `ifreq` and store an int at the start of its union.
    unsafe {
        let done = libc::ioctl(socket.as_raw_fd(), request, &mut query) == 0;
        done.then_some(query.ifr_ifru.ifru_mtu as u32)
    }
}

fn entries() -> Result<Vec<Entry>> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        let cause = io::Error::last_os_error();
        return Err(Error::os("cannot list network interfaces", cause));
    }
    let mut entries = Vec::new();
    // SAFETY: the records, and the names and addresses that they point to, live until freed here.
    unsafe {
        let mut next = list;
        while let Some(record) = next.as_ref() {
            let label = CStr::from_ptr(record.ifa_name).to_string_lossy();
            let prefix_len = match ip_address(record.ifa_netmask) {
                Some(IpAddr::V4(mask)) => mask.to_bits().count_ones(),
                Some(IpAddr::V6(mask)) => mask.to_bits().count_ones(),
                None => 0,
            };
            entries.push(Entry {
                // `eth0:1` labels a further address of `eth0`.
                name: label.split(':').next().unwrap_or_default().into(),
                flags: record.ifa_flags as libc::c_int,
                address: ip_address(record.ifa_addr).map(|ip| (ip, prefix_len as u8)),
            });
            next = record.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    Ok(entries)
}

/// # Safety
/// `address` is null, or points to a socket address of the family that it states.
unsafe fn ip_address(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(address.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(address.sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Making a real tunnel takes a privilege, so this starts from the kernel's records.
    #[test]
    fn a_tunnel_is_used_only_for_want_of_better() {
        let entry = |name: &str, flags| Entry {
            name: name.into(),
            flags: libc::IFF_UP | libc::IFF_RUNNING | flags,
            address: Some((IpAddr::from([192, 0, 2, 1]), 24)),
        };
        for (other, expected) in [("eth0", "eth0"), ("docker0", "tun0")] {
            let mut all = candidates(
                &[entry("tun0", libc::IFF_POINTOPOINT), entry(other, 0)],
                None,
                None,
            );
            apply_default_order(&mut all, None);
            all.retain(|candidate| candidate.unused.is_none());
            let names: Vec<_> = all.iter().map(|c| c.interface.name.as_str()).collect();
            assert_eq!(names, [expected]);
        }
    }
}
