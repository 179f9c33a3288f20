//! Asks the kernel's routing tables, over netlink.

use std::io::{self, Read};
use std::net::IpAddr;

use socket2::{Domain, Protocol, Socket, Type};

use super::interfaces::Interface;
use crate::sys::Fd;

/// Answer with the matching route, and not with a guess that the address is on the link.
const RTM_F_FIB_MATCH: u32 = 0x2000;

pub struct Routes(Fd<Socket>);

impl Routes {
    pub fn open() -> io::Result<Self> {
        let (domain, protocol) = (
            Domain::from(libc::AF_NETLINK),
            Protocol::from(libc::NETLINK_ROUTE),
        );
        Fd::open(|| Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol))).map(Self)
    }

    /// Whether a route leads from `interface` and its address to `remote`.
    pub fn has(&self, interface: &Interface, remote: IpAddr) -> io::Result<bool> {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let (family, bits) = match remote {
            IpAddr::V4(_) => (libc::AF_INET as u8, 32),
            IpAddr::V6(_) => (libc::AF_INET6 as u8, 128),
        };
        let device = if interface.is_loopback() {
            0
        } else {
            interface.index
        };
        // An `nlmsghdr` whose length is filled in last, an `rtmsg`, and attributes.
        let mut query = vec![0; 4];
        query.extend(libc::RTM_GETROUTE.to_ne_bytes());
        query.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
        query.extend(
            [0; 8]
                .into_iter()
                .chain([family, bits, bits, 0, 0, 0, 0, 0]),
        );
        query.extend(RTM_F_FIB_MATCH.to_ne_bytes());
        for (kind, value) in [
            (libc::RTA_DST, octets(remote)),
            (libc::RTA_SRC, octets(interface.address.ip())),
            (libc::RTA_OIF, device.to_ne_bytes().to_vec()),
        ] {
            query.extend((4 + value.len() as u16).to_ne_bytes());
            query.extend(kind.to_ne_bytes().into_iter().chain(value));
        }
        let len = query.len() as u32;
        query[..4].copy_from_slice(&len.to_ne_bytes());
        // The kernel has answered by the time that this returns.
        self.0.send(&query)?;
        let mut answer = [0; 6];
        (&*self.0).read_exact(&mut answer)?;
        Ok(answer[4..] == libc::RTM_NEWROUTE.to_ne_bytes())
    }
}
