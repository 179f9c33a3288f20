//! An NCCL plugin for libfabric, in host memory. `FI_PROVIDER` names the provider.

mod domain;
mod endpoint;
mod exec;
mod fi;

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustnet::settings::Settings;
use rustnet::transport::messages::{self, Fabric};
use rustnet::transport::{Counter, Device, Memory, Transport};
use rustnet::{Error, ErrorKind, Finding, Plugin, Result};

use domain::{Domain, Region};
use endpoint::Rdm;

const PROVIDER: &str = "FI_PROVIDER";
const DEVICES: &str = "NCCL_LIBFABRIC_DEVICES";

struct Libfabric {
    devices: Vec<Device>,
    domains: Vec<Arc<Domain>>,
}

impl Plugin for Libfabric {
    const NAME: &'static CStr = c"libfabric";
    const VERSION: Option<&'static str> = Some(env!("CARGO_PKG_VERSION"));
    const SETTINGS: &'static [(&str, &str)] = &[(PROVIDER, "none"), (DEVICES, "all")];

    fn fabric(settings: &Settings) -> Result<Option<Arc<dyn Transport>>> {
        let unusable = |why: String| Error::new(ErrorKind::System, why);
        // Left to itself libfabric tries every provider, and hosts might settle on different ones.
        let wanted = settings.env.text(PROVIDER);
        let wanted =
            wanted.ok_or_else(|| unusable(format!("set {PROVIDER} to a provider, such as efa")))?;
        let over_sockets =
            ["tcp", "udp", "net"].map(|name| wanted.to_ascii_lowercase().contains(name));
        if over_sockets.contains(&true)
            && let Err(error) = exec::close_descriptors()
        {
            tracing::info!("programs that this one starts inherit libfabric's sockets: {error}");
        }
        let blame = |error: Error| error.context(format_args!("{PROVIDER}={wanted}"));
        let (devices, domains): (Vec<_>, Vec<_>) = domain::open_all(&settings.env)
            .map_err(blame)?
            .into_iter()
            .unzip();
        let Some(first) = domains.first() else {
            return Err(blame(unusable(format!(
                "{DEVICES} or NCCL_SOCKET_IFNAME allows no device"
            ))));
        };
        // SAFETY: it takes nothing and cannot fail.
        let version = unsafe { fi::fi_version() };
        let (major, minor) = (version >> 16, version & 0xffff);
        tracing::info!("libfabric {major}.{minor}, provider {}", first.provider);
        Ok(Some(messages::transport(Self { devices, domains })))
    }

    fn examine(settings: &Settings) -> Vec<Finding> {
        let provider = settings.env.text(PROVIDER).unwrap_or_default();
        let reach = Finding::warning(
            "the shm provider joins only the ranks of one host; others would be reached over TCP",
            format!("set {PROVIDER} to the provider of your network"),
        );
        Vec::from_iter(provider.eq_ignore_ascii_case("shm").then_some(reach))
    }
}

rustnet::export_plugin!(Libfabric);

impl Fabric for Libfabric {
    type Endpoint = Rdm;
    type Region = Region;

    fn name(&self) -> &'static str {
        "libfabric"
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn open(&self, device: usize) -> Result<Rdm> {
        Rdm::open(&self.domains[device])
    }

    fn register(&self, device: usize, memory: &Memory<'_>) -> Result<Region> {
        match memory.on_gpu {
            true => Err(Error::usage("this plugin takes host memory only")),
            false => self.domains[device].register(memory),
        }
    }

    fn counters(&self) -> Vec<Counter> {
        let errors = self
            .domains
            .iter()
            .map(|domain| domain.errors.load(Relaxed));
        let errors = self.devices.iter().zip(errors);
        errors
            .map(|(device, count)| Counter::new(device, "provider_errors", count))
            .collect()
    }
}
