//! rustnet's TCP and RDMA transports, set up for one kind of cluster.

use std::ffi::CStr;
use std::sync::Arc;

use rustnet::settings::Settings;
use rustnet::transport::{Device, Transport};
use rustnet::{Plugin, Result, Rustnet};

struct Acme;

impl Plugin for Acme {
    const NAME: &'static CStr = c"acme";
    const DEFAULTS: &'static [(&str, &str)] = &[("RUSTNET_THREADS", "4"), ("NCCL_IB_SL", "1")];

    fn fabric(settings: &Settings) -> Result<Option<Arc<dyn Transport>>> {
        Rustnet::fabric(settings)
    }

    /// The NICs under-report their speed, `eth2` is cabled to rail 2, and one is for storage.
    fn select_device(_transport: &str, device: &mut Device) -> bool {
        device.speed = 200_000;
        device.rail = device.name.strip_prefix("eth").and_then(|n| n.parse().ok());
        device.plane = Some(0);
        device.name != "storage0"
    }

    fn traffic_class(requested: Option<u8>) -> Option<u8> {
        requested.or(Some(104))
    }
}

rustnet::export_plugin!(Acme);
