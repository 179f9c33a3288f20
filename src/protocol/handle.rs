//! The 128 bytes that NCCL carries from `listen` to `connect`.

use std::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::{MAGIC, VERSION};
use crate::{Error, Result};

pub const HANDLE_LEN: usize = 128;
/// For nine IPv4 addresses with their ports, or three of IPv6.
const ADDRESS_ROOM: usize = 54;

/// Known only to those who were given the handle.
pub type Secret = [u8; 16];

/// One device of one context of one process.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(C)]
pub struct Endpoint {
    /// Random, so that a process which took over a port is not mistaken for the old one.
    pub process: U64,
    pub context: U64,
    pub device: U16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub endpoint: Endpoint,
    pub listen: u64,
    pub secret: Secret,
    /// The device's own first. At least one.
    pub addresses: Vec<SocketAddr>,
    /// For messages only; it may be cut short.
    pub host: String,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packed {
    magic: [u8; 6],
    version: U16,
    endpoint: Endpoint,
    listen: U64,
    secret: Secret,
    /// A bit for each address that is IPv6.
    ipv6: U16,
    /// A port and then an address, for each. Port 0 ends the list.
    addresses: [u8; ADDRESS_ROOM],
    host: [u8; 22],
}

impl Handle {
    pub fn encode(&self) -> [u8; HANDLE_LEN] {
        let mut packed = Packed {
            magic: MAGIC,
            version: VERSION.into(),
            endpoint: self.endpoint,
            listen: self.listen.into(),
            secret: self.secret,
            ..Packed::new_zeroed()
        };
        let (mut room, mut count) = (&mut packed.addresses[..], 0);
        for address in &self.addresses {
            let mut bytes = address.port().to_le_bytes().to_vec();
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend(ip.octets()),
                IpAddr::V6(ip) => bytes.extend(ip.octets()),
            }
            if let Some(place) = room.split_off_mut(..bytes.len()) {
                place.copy_from_slice(&bytes);
                packed.ipv6 |= u16::from(address.is_ipv6()) << count;
                count += 1;
            }
        }
        packed
            .host
            .iter_mut()
            .zip(self.host.bytes())
            .for_each(|(to, byte)| *to = byte);
        transmute!(packed)
    }

    pub fn decode(bytes: &[u8; HANDLE_LEN]) -> Result<Self> {
        let packed: Packed = transmute!(*bytes);
        if packed.magic != MAGIC {
            return Err(Error::usage(
                "the peer's handle is from another transport, not rustnet: that rank probably fell back to one of \
                 NCCL's own; set NCCL_NET_PLUGIN on every host, and NCCL_NET to this plugin's name to see why",
            ));
        }
        check_version(packed.version.get())?;
        let mut rest = &packed.addresses[..];
        let read = |count: u32| {
            let port = u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?);
            let ip = match packed.ipv6.get() >> count & 1 {
                0 => IpAddr::from(<[u8; 4]>::try_from(rest.split_off(..4)?).ok()?),
                _ => IpAddr::from(<[u8; 16]>::try_from(rest.split_off(..16)?).ok()?),
            };
            (port != 0).then(|| SocketAddr::new(ip, port))
        };
        let addresses: Vec<_> = (0..).map_while(read).collect();
        if addresses.is_empty() {
            return Err(Error::usage(
                "the peer's handle holds no address: it was damaged on its way here",
            ));
        }
        let host = String::from_utf8_lossy(&packed.host)
            .trim_end_matches('\0')
            .to_owned();
        Ok(Self {
            endpoint: packed.endpoint,
            listen: packed.listen.get(),
            secret: packed.secret,
            addresses,
            host,
        })
    }
}

pub(super) fn check_version(theirs: u16) -> Result<()> {
    if theirs == VERSION {
        return Ok(());
    }
    // A release names those before it. Each knows the others by their protocol's version alone.
    let release = match theirs {
        2 => "rustnet 0.1.0",
        _ if theirs > VERSION => "a later release of rustnet",
        _ => "an earlier release of rustnet",
    };
    Err(Error::usage(format_args!(
        "the peer runs {release} (protocol version {theirs}) and this host rustnet {} \
         (protocol version {VERSION}); install the same release on every host",
        env!("CARGO_PKG_VERSION")
    )))
}

#[test]
fn another_release_is_named_beside_this_one() {
    let text = check_version(VERSION + 1).unwrap_err().to_string();
    assert!(text.contains("a later release") && text.contains(env!("CARGO_PKG_VERSION")));
    let text = check_version(2).unwrap_err().to_string();
    assert!(text.contains("the peer runs rustnet 0.1.0 (protocol version 2)"));
}
