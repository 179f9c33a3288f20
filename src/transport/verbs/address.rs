//! What two ends of a link tell each other, and the path that follows from it.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::config::Config;
use super::gid::{self, Gid, MAX_OFFERED};
use super::ring::MAX_SIDES;
use super::sys;
use crate::{Error, Result};

/// Changes whenever [`Endpoint`] or the ring's records do.
pub const FORMAT: u8 = 3;

/// One end of a link.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Endpoint {
    pub format: u8,
    /// An `ibv_mtu`.
    pub mtu: u8,
    pub has_atomics: u8,
    /// How many reads and additions it can serve at once.
    pub read_depth: u8,
    pub lid: U16,
    /// The first carries the ring, and the others are side queues.
    pub pair_count: u8,
    pub pairs: [U32; 1 + MAX_SIDES],
    pub first_packet: U32,
    pub ring_key: U32,
    pub ring_address: U64,
    /// Keys the check words of the records in its ring.
    pub ring_seed: U64,
    /// The vendor and the options of its enhanced connection establishment, or zeros.
    pub ece: [U32; 2],
    pub gid_count: u8,
    pub gids: [Gid; MAX_OFFERED],
}

impl Endpoint {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let valid = |end: &Self| {
            end.format == FORMAT
                && (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&end.mtu.into())
                && (1..=MAX_OFFERED).contains(&end.gid_count.into())
                && (1..=1 + MAX_SIDES).contains(&end.pair_count.into())
                && (end.pairs.iter().chain([&end.first_packet])).all(|it| it.get() < 1 << 24)
                && end.ring_address.get() < u64::MAX - u64::from(u32::MAX)
        };
        let end = Self::read_from_bytes(bytes).ok().filter(valid);
        end.ok_or_else(|| {
            Error::remote(
                "the peer's RDMA address cannot be read; use one rustnet release on all hosts",
            )
        })
    }

    fn gids(&self) -> &[Gid] {
        &self.gids[..self.gid_count.into()]
    }

    pub fn is_infiniband(&self) -> bool {
        self.gids[0].version == 0
    }

    /// Its best address, as an operator would name it.
    pub fn describe(&self) -> String {
        self.name(&self.gids[0])
    }

    fn name(&self, gid: &Gid) -> String {
        if self.is_infiniband() {
            return format!("LID {} on InfiniBand", self.lid);
        }
        gid.to_string()
    }
}

/// How this host's port sends.
#[derive(Clone, Copy)]
pub struct Source {
    pub port: u8,
    /// InfiniBand: the port wants a global header even within its subnet.
    pub needs_header: bool,
    /// The communicator's, and the one that the user has set in its place.
    pub traffic_class: Option<u8>,
    pub chosen_class: Option<u8>,
}

/// The way from one end to the other.
pub struct Path {
    pub vector: sys::ibv_ah_attr,
    pub mtu: sys::ibv_mtu,
    /// Both addresses, for messages.
    pub route: String,
}

impl Path {
    pub fn new(
        ours: &Endpoint,
        theirs: &Endpoint,
        source: Source,
        config: &Config,
    ) -> Result<Self> {
        if ours.is_infiniband() != theirs.is_infiniband() {
            return Err(Error::remote(format_args!(
                "{} cannot reach {}: one port is InfiniBand and the other RoCE; choose ports of \
                 one kind with NCCL_IB_HCA",
                ours.describe(),
                theirs.describe()
            )));
        }
        let (from, to) = gid::pair(ours.gids(), theirs.gids()).ok_or_else(|| {
            Error::remote(format_args!(
                "no address family and RoCE version is common to {} here and {} at the peer; give \
                 both ports addresses of one kind, and unset NCCL_IB_GID_INDEX",
                gid::list(ours.gids()),
                gid::list(theirs.gids())
            ))
        })?;
        let mut vector = sys::ibv_ah_attr {
            port_num: source.port,
            sl: config.service_level.or(source.traffic_class).unwrap_or(0) & 0xf,
            ..Default::default()
        };
        let mut global = true;
        if ours.is_infiniband() {
            let routed = from.subnet() != to.subnet();
            global = routed || source.needs_header;
            vector.dlid = match to.routable_lid() {
                lid if routed && lid != 0 => lid,
                _ => theirs.lid.get(),
            };
        }
        if global {
            vector.is_global = 1;
            vector.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: to.raw },
                flow_label: 0,
                sgid_index: from.index,
                hop_limit: u8::MAX,
                traffic_class: source.chosen_class.or(source.traffic_class).unwrap_or(0),
            };
        }
        Ok(Self {
            vector,
            mtu: ours.mtu.min(theirs.mtu).into(),
            route: format!("{} to {}", ours.name(&from), theirs.name(&to)),
        })
    }
}
