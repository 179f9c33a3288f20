//! RDMA over InfiniBand and RoCE. It uses nothing of this crate that a vendor's could not.

mod address;
mod config;
mod discover;
mod gid;
mod link;
mod memory;
mod nic;
mod queue_pair;
mod ring;
mod send_queue;
mod sys;

use std::path::Path;
use std::sync::Arc;

use self::config::Config;
use self::discover::DeviceList;
use self::link::VerbsLink;
use self::memory::Region;
use self::nic::Port;
use self::sys::Library;
use super::{Device, Health, Link, LinkOptions, Memory, Registration, Transport};
use crate::settings::Environment;
use crate::{Error, ErrorKind, Result};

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
        if env.switch("NCCL_IB_DISABLE")? == Some(true) {
            tracing::info!("RDMA is turned off by NCCL_IB_DISABLE");
            return Ok(None);
        }
        let list = match Library::get() {
            Ok(library) => DeviceList::new(library),
            Err(error) => {
                return match discover::in_sysfs(Path::new("/sys")).as_slice() {
                    [] => Ok(None),
                    names => Err(error.context(format_args!("RDMA on {}", names.join(", ")))),
                };
            }
        };
        if list.is_empty() && discover::in_sysfs(&list.sysfs).is_empty() {
            return Ok(None);
        }
        let config = Arc::new(Config::read(env)?);
        let survey = list.survey(&config);
        if survey.found.is_empty() {
            let text = format!("no RDMA device can be used: {}", survey.reasons());
            return Err(Error::new(ErrorKind::System, text));
        }
        // Hosts often have a spare port that is down, so these are not warnings.
        for (name, reason) in &survey.unusable {
            tracing::info!("not using {name}: {reason}");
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
        let link = VerbsLink::new(port, &self.config, options.traffic_class);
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

    fn health(&self, device: usize) -> Health {
        self.port(device).map_or_else(Health::Fatal, Port::health)
    }

    fn links_per_device(&self) -> usize {
        self.config.queue_pairs
    }
}
