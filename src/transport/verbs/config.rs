//! The `NCCL_IB_*` variables, with the meanings and defaults that NCCL's built-in IB gives them.

use std::time::Duration;

use ipnet::IpNet;

use crate::Result;
use crate::settings::{Environment, NameList};

/// The variables that are read, here or where devices are fused, after `NCCL_IB_`.
const HONOURED: &str = "ADAPTIVE_ROUTING ADDR_FAMILY ADDR_RANGE AR_THRESHOLD DATA_DIRECT \
    DEVICE_PCI_ORDER DISABLE ECE_ENABLE FIFO_TC GID_INDEX HCA MERGE_NICS MERGE_VFS \
    PCI_RELAXED_ORDERING PKEY PKEY_VALUE QPS_PER_CONNECTION QUERY_PORT_SPEED RETRY_CNT \
    ROCE_VERSION_NUM ROUTABLE_FLID_GID_INDEX SL TC TIMEOUT";

/// Why others are not, by how their names go on.
const WITHOUT_EFFECT: [(&str, &str); 6] = [
    ("USE_INLINE", "small writes are always inline"),
    (
        "SPLIT_DATA_ON_QPS",
        "whole messages take the queue pairs in turn",
    ),
    ("RESILIENCY_", "failover and recovery are always on"),
    (
        "MQP_RETRY_",
        "a queue pair that cannot connect is always tried again",
    ),
    (
        "SUBNET_",
        "devices that cannot reach each other always give way to ones that can",
    ),
    ("RETURN_ASYNC_EVENTS", "a fatal event is always an error"),
];

/// The built-in's variables that are set and change nothing here, each with the reason.
pub fn without_effect(env: &Environment) -> impl Iterator<Item = (&str, &'static str)> {
    env.variables().filter_map(|name| {
        let rest = (name.strip_prefix("NCCL_IB_")).or(name.strip_prefix("NCCL_GIN_IB_"))?;
        let known = WITHOUT_EFFECT.iter().find(|it| rest.starts_with(it.0));
        let reason = known.map_or("it is an option of NCCL's built-in IB alone", |it| it.1);
        (!HONOURED.split(' ').any(|it| it == rest)).then_some((name, reason))
    })
}

pub struct Config {
    pub devices: Option<NameList>,
    pub gid_index: Option<u8>,
    /// InfiniBand: where to look for a GID that other subnets can reach.
    pub routable_gid_index: u8,
    pub prefer_ipv6: bool,
    pub address_range: Option<IpNet>,
    pub roce_version: u8,
    pub traffic_class: Option<u8>,
    /// For a session's control stream, and for GIN's links.
    pub control_traffic_class: Option<u8>,
    pub gin_traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    /// The NIC waits 4.096 us times two to this power for an acknowledgement; 0 is for ever.
    pub timeout: u8,
    pub retry_count: u8,
    /// The user has chosen one of those two.
    retries_chosen: bool,
    pub pkey_index: u16,
    /// A partition to look for, in place of that index.
    pub pkey: Option<u16>,
    /// For each comm.
    pub queue_pairs: usize,
    /// Whether switches spread packets over paths. Unless the user says, those of InfiniBand do.
    pub adaptive_routing: Option<bool>,
    /// Switches route only plain writes so, which is worth a separate notice above this size.
    pub adaptive_threshold: usize,
    pub relaxed_ordering: bool,
    /// Enhanced connection establishment.
    pub ece: bool,
    pub merge_virtual_functions: bool,
    pub data_direct: bool,
    pub pci_order: bool,
    pub query_speed: bool,
    /// How often to break a queue pair on purpose, and where to say so.
    pub drill: Option<(Duration, tracing::Dispatch)>,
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
        let number = |name, range| env.integer(name, range).ok().flatten();
        let is_on = |name| !matches!(env.switch(name), Ok(Some(false)));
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
            control_traffic_class: number("NCCL_IB_FIFO_TC", 0..=255).map(|class| class as u8),
            gin_traffic_class: number("NCCL_GIN_IB_TC", 0..=255).map(|class| class as u8),
            service_level: byte("NCCL_IB_SL", 15)?,
            // Scripts often hold more than these two fields can, meaning "as much as possible".
            timeout: match integer("NCCL_IB_TIMEOUT", 0..=i32::MAX.into(), 20)? {
                exponent @ 0..32 => exponent as u8,
                _ => 0,
            },
            retry_count: integer("NCCL_IB_RETRY_CNT", 0..=i32::MAX.into(), 7)?.min(7) as u8,
            pkey_index: integer("NCCL_IB_PKEY", 0..=0xffff, 0)? as u16,
            retries_chosen: env
                .text("NCCL_IB_TIMEOUT")
                .or(env.text("NCCL_IB_RETRY_CNT"))
                .is_some(),
            pkey: number("NCCL_IB_PKEY_VALUE", 1..=0xffff).map(|key| key as u16),
            queue_pairs: integer("NCCL_IB_QPS_PER_CONNECTION", 1..=128, 1)? as usize,
            adaptive_routing: level("NCCL_IB_ADAPTIVE_ROUTING", -2)?,
            relaxed_ordering: level("NCCL_IB_PCI_RELAXED_ORDERING", 0)?.unwrap_or(true),
            adaptive_threshold: number("NCCL_IB_AR_THRESHOLD", 0..=i64::MAX).unwrap_or(8 << 10)
                as usize,
            ece: is_on("NCCL_IB_ECE_ENABLE"),
            merge_virtual_functions: is_on("NCCL_IB_MERGE_VFS"),
            data_direct: is_on("NCCL_IB_DATA_DIRECT"),
            pci_order: is_on("NCCL_IB_DEVICE_PCI_ORDER"),
            drill: (env.time("RUSTNET_RDMA_DRILL")?)
                .map(|time| (time, tracing::Dispatch::default())),
            query_speed: is_on("NCCL_IB_QUERY_PORT_SPEED"),
        })
    }

    /// For how long the user has told the NIC to keep trying.
    pub fn chosen_timeout(&self) -> Duration {
        match self.timeout {
            _ if !self.retries_chosen => Duration::ZERO,
            0 => Duration::MAX,
            exponent => Duration::from_nanos(4096 << exponent) * (u32::from(self.retry_count) + 1),
        }
    }
}
