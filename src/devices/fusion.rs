//! Several devices as one, where that helps.

use std::sync::Arc;

use super::Offered;
use crate::settings::Settings;
use crate::transport::Device;
use crate::{Error, ErrorKind, Result};

/// Which of NCCL's proposals to accept.
pub(super) enum Policy {
    /// All: the user asked NCCL for them.
    Asked,
    /// Equal ports of one card.
    Ports,
    /// None, for this reason.
    Never(&'static str),
}

impl Policy {
    pub(super) fn new(settings: &Settings, fabric: bool) -> Result<Self> {
        let env = &settings.env;
        let asked = ["NCCL_NET_FORCE_MERGE", "NCCL_NET_MERGE_LEVEL"];
        Ok(
            if fabric && env.switch("NCCL_IB_MERGE_NICS")? == Some(false) {
                Self::Never("NCCL_IB_MERGE_NICS is 0")
            } else if asked.iter().any(|name| env.text(name).is_some()) {
                Self::Asked
            } else if !fabric && settings.gin {
                // NCCL spreads its channels over the interfaces anyway.
                Self::Never(
                    "NCCL 2.29.2 to 2.30.4 would turn GIN off; NCCL_NET_FORCE_MERGE insists",
                )
            } else {
                Self::Ports
            },
        )
    }

    /// The device that the `parts` of `plain` make.
    pub(super) fn fuse(&self, plain: &[Arc<Offered>], parts: &[usize]) -> Result<Offered> {
        let valid =
            |(at, part): (usize, &usize)| *part < plain.len() && !parts[..at].contains(part);
        if parts.is_empty() || !parts.iter().enumerate().all(valid) {
            let text = format!("cannot fuse {parts:?} out of {} devices", plain.len());
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let devices: Vec<_> = parts.iter().map(|part| &plain[*part].device).collect();
        let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
        let name = names.join("+");
        if let Some(reason) = self.objection(&devices) {
            return Err(Error::usage(format_args!("not fusing {name}: {reason}")));
        }
        let first = devices[0];
        let device = Device {
            name,
            speed: (devices.iter()).fold(0, |sum, device| device.speed.saturating_add(sum)),
            rail: first
                .rail
                .filter(|_| devices.iter().all(|d| d.rail == first.rail)),
            plane: first
                .plane
                .filter(|_| devices.iter().all(|d| d.plane == first.plane)),
            gpu_memory: devices.iter().all(|device| device.gpu_memory),
            dmabuf: devices.iter().all(|device| device.dmabuf),
            force_flush: devices.iter().any(|device| device.force_flush),
            ..first.clone()
        };
        Ok(Offered {
            device,
            members: parts.iter().map(|part| plain[*part].members[0]).collect(),
            parts: parts.to_vec(),
        })
    }

    fn objection(&self, devices: &[&Device]) -> Option<&'static str> {
        match self {
            // NCCL 2.26 wraps every device in a group of one, and asks for ever if refused.
            _ if devices.len() == 1 => None,
            _ if devices
                .iter()
                .any(|d| d.link_layer != devices[0].link_layer) =>
            {
                Some("their link layers differ")
            }
            Self::Asked => None,
            Self::Never(reason) => Some(reason),
            // NCCL proposes all devices without a PCI path as one, whatever they lead to.
            Self::Ports if devices.iter().any(|device| device.pci_path.is_none()) => {
                Some("they may lead to different networks; NCCL_NET_FORCE_MERGE insists")
            }
            Self::Ports if devices.iter().any(|d| d.speed != devices[0].speed) => {
                Some("their speeds differ; NCCL_NET_FORCE_MERGE insists")
            }
            Self::Ports => None,
        }
    }
}
