//! The `NCCL_IB_*` variables, with the meanings and defaults that NCCL's built-in IB gives them.

use ipnet::IpNet;

use crate::Result;
use crate::settings::{Environment, NameList};

pub struct Config {
    pub devices: Option<NameList>,
    pub gid_index: Option<u8>,
    /// InfiniBand: where to look for a GID that other subnets can reach.
    pub routable_gid_index: u8,
    pub prefer_ipv6: bool,
    pub address_range: Option<IpNet>,
    pub roce_version: u8,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    /// The NIC waits 4.096 us times two to this power for an acknowledgement; 0 is for ever.
    pub timeout: u8,
    pub retry_count: u8,
    pub pkey_index: u16,
    pub queue_pairs: usize,
    /// Whether switches spread packets over paths. Unless the user says, those of InfiniBand do.
    pub adaptive_routing: Option<bool>,
    pub relaxed_ordering: bool,
}

impl Config {
    pub fn read(env: &Environment) -> Result<Self> {
        // NCCL's defaults are negative, and job scripts sometimes spell them out.
        let byte = |name, most| -> Result<Option<u8>> {
            let value = env.integer(name, -1..=most)?;
            Ok(value.and_then(|value| value.try_into().ok()))
        };
        let integer = |name, range, default| {
            Ok::<_, crate::Error>(env.integer(name, range)?.unwrap_or(default))
        };
        let level = |name, least| match env.integer(name, least..=2) {
            Ok(value) => Ok(value.filter(|&value| value != -2).map(|value| value != 0)),
            Err(error) => env.switch(name).or(Err(error)),
        };
        let family = |text: &str| match text.to_ascii_uppercase().as_str() {
            "AF_INET" => Some(false),
            "AF_INET6" => Some(true),
            _ => None,
        };
        let range = |text: &str| text.parse().ok();
        Ok(Self {
            devices: env.names("NCCL_IB_HCA")?,
            gid_index: byte("NCCL_IB_GID_INDEX", 255)?,
            routable_gid_index: byte("NCCL_IB_ROUTABLE_FLID_GID_INDEX", 255)?.unwrap_or(1),
            prefer_ipv6: env.parsed("NCCL_IB_ADDR_FAMILY", "AF_INET or AF_INET6", family)?
                == Some(true),
            address_range: env.parsed(
                "NCCL_IB_ADDR_RANGE",
                "a network such as 10.0.0.0/8",
                range,
            )?,
            roce_version: integer("NCCL_IB_ROCE_VERSION_NUM", 1..=2, 2)? as u8,
            traffic_class: byte("NCCL_IB_TC", 255)?,
            service_level: byte("NCCL_IB_SL", 15)?,
            // Scripts often hold more than these two fields can, meaning "as much as possible".
            timeout: match integer("NCCL_IB_TIMEOUT", 0..=i32::MAX.into(), 20)? {
                exponent @ 0..32 => exponent as u8,
                _ => 0,
            },
            retry_count: integer("NCCL_IB_RETRY_CNT", 0..=i32::MAX.into(), 7)?.min(7) as u8,
            pkey_index: integer("NCCL_IB_PKEY", 0..=0xffff, 0)? as u16,
            queue_pairs: integer("NCCL_IB_QPS_PER_CONNECTION", 1..=128, 1)? as usize,
            adaptive_routing: level("NCCL_IB_ADAPTIVE_ROUTING", -2)?,
            relaxed_ordering: level("NCCL_IB_PCI_RELAXED_ORDERING", 0)?.unwrap_or(true),
        })
    }
}
