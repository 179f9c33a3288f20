//! RDMA over InfiniBand and RoCE. It uses nothing of this crate that a vendor's could not.

mod address;
mod bypass;
mod config;
mod data_direct;
mod discover;
mod gid;
mod link;
mod memory;
mod nic;
mod queue_pair;
mod ring;
mod send_queue;
mod steering;
mod sys;

use std::sync::Arc;

#[doc(hidden)]
pub use self::bypass::{gin_guard, unencrypted_gin};
use self::config::Config;
use self::discover::Survey;
use self::link::VerbsLink;
use self::memory::Region;
use self::nic::Port;
use super::{Device, Health, Link, LinkOptions, Memory, Registration, Transport};
use crate::settings::Environment;
use crate::{Error, ErrorKind, Result};

const DISABLED: &str = "turned off by NCCL_IB_DISABLE";

/// The RDMA ports of this host that work.
pub struct Verbs {
    config: Arc<Config>,
    ports: Vec<Port>,
    devices: Vec<Device>,
}

impl Verbs {
    /// Opens the ports that the `NCCL_IB_*` variables allow. `None` means that there is no RDMA
    /// hardware, or that `NCCL_IB_DISABLE` is set. An error says why none of it can be used.
    pub fn open(env: &Environment) -> Result<Option<Self>> {
        if is_disabled(env)? {
            tracing::info!("RDMA is {DISABLED}");
            return Ok(None);
        }
        let Some((config, survey)) = Survey::take(env)? else {
            return Ok(None);
        };
        if survey.found.is_empty() {
            let text = format!("no RDMA device can be used: {}", survey.reasons());
            return Err(Error::new(ErrorKind::System, text));
        }
        // Hosts often have a spare port that is down, so these are not warnings.
        for (name, reason) in &survey.unused {
            tracing::info!("not using {name}: {reason}");
        }
        for name in survey
            .counted
            .iter()
            .filter(|_| bypass::gdaki_is_allowed(env))
        {
            tracing::warn!(
                "{name} is active but cannot be used, and NCCL's own GIN, which counts it, may take \
                 the wrong NIC; leave it out with NCCL_IB_HCA, or set NCCL_GIN_TYPE=2"
            );
        }
        for (name, reason) in config::without_effect(env) {
            tracing::info!("{name} has no effect: {reason}");
        }
        for found in &survey.found {
            tracing::info!("{} has address {}", found.device.name, found.address);
        }
        let found = survey.found.into_iter();
        let (ports, devices) = found.map(|found| (found.port, found.device)).unzip();
        Ok(Some(Self {
            config,
            ports,
            devices,
        }))
    }

    fn port(&self, device: usize) -> Result<&Port> {
        self.ports.get(device).ok_or_else(|| {
            let text = format!("there is no RDMA device {device}");
            Error::new(ErrorKind::InvalidArgument, text)
        })
    }
}

impl Transport for Verbs {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn link(&self, device: usize, options: &LinkOptions) -> Result<Box<dyn Link>> {
        let port = self.port(device)?;
        let link = VerbsLink::new(port, &self.config, options);
        Ok(Box::new(link.map_err(|error| error.context(port.name()))?))
    }

    fn register(
        &self,
        device: usize,
        memory: &Memory<'_>,
    ) -> Result<Option<Arc<dyn Registration>>> {
        let nic = &self.port(device)?.nic;
        if memory.len == 0 {
            return Ok(None);
        }
        let region = Region::get(nic, memory, self.config.relaxed_ordering)?;
        Ok(Some(region))
    }

    fn addresses(&self, device: usize) -> Vec<std::net::IpAddr> {
        let offer = |port: &Port| gid::offer(port, &port.active()?, &self.config);
        let gids = self.port(device).and_then(offer).unwrap_or_default();
        gids.iter().map(gid::Gid::ip).collect()
    }

    fn health(&self, device: usize) -> Health {
        self.port(device).map_or_else(Health::Fatal, Port::health)
    }
}

fn is_disabled(env: &Environment) -> Result<bool> {
    Ok(env.switch("NCCL_IB_DISABLE")? == Some(true))
}

/// One port, for `rustnet doctor`.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct PortReport {
    pub name: String,
    /// Its GID or LID; empty if it cannot be used.
    pub address: String,
    pub speed: Option<u32>,
    pub mtu: Option<u32>,
    pub numa_node: Option<u32>,
    /// Why it is not used.
    pub unused: Option<String>,
}

/// Every port of this host, used or not.
#[doc(hidden)]
pub fn survey(env: &Environment) -> Result<Vec<PortReport>> {
    let disabled = is_disabled(env)?;
    // The plugin then reads none of the others.
    let defaults = Environment::default();
    let survey = Survey::take(if disabled { &defaults } else { env })?.map(|(_, survey)| survey);
    let survey = survey.unwrap_or_default();
    let usable = survey.found.into_iter().map(|found| PortReport {
        name: found.device.name,
        address: found.address,
        speed: Some(found.device.speed),
        mtu: found.port.active().ok().map(|port| 128 << port.active_mtu),
        numa_node: found.device.numa_node,
        unused: disabled.then(|| DISABLED.into()),
    });
    let others = survey.unused.into_iter().map(|(name, reason)| PortReport {
        name,
        unused: Some(reason),
        ..PortReport::default()
    });
    Ok(usable.chain(others).collect())
}
