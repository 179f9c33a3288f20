//! Finds the ports that work, and says why each of the others does not.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::config::Config;
use super::data_direct::DataDirect;
use super::link::VerbsLink;
use super::nic::{Nic, Port, is_infiniband};
use super::sys::{self, Library};
use crate::settings::Environment;
use crate::transport::{Device, LinkOptions};
use crate::{Error, ErrorKind, Result};

/// What modules that let a NIC pin GPU memory by address put in sysfs.
const PEER_MEMORY: [&str; 4] = [
    "kernel/mm/memory_peers/amdkfd",
    "module/nvidia_peermem",
    "kernel/mm/memory_peers/nv_mem",
    "kernel/mm/memory_peers/nv_mem_nc",
];

const FILTERED: &str = "left out by NCCL_IB_HCA";

/// A port that works.
pub struct Found {
    pub port: Port,
    pub device: Device,
    /// Its best address at the time.
    pub address: String,
}

/// What the host has.
#[derive(Default)]
pub struct Survey {
    /// In the order of their PCI addresses, which hosts of one build share.
    pub found: Vec<Found>,
    /// Each device or port that is not used, and why.
    pub unused: Vec<(String, String)>,
    /// Those of them that NCCL's built-in IB counts all the same.
    pub counted: Vec<String>,
}

/// The devices that the kernel shows, whether or not libibverbs can drive them.
pub fn in_sysfs(sysfs: &Path) -> Vec<String> {
    let entries = fs::read_dir(sysfs.join("class/infiniband"));
    let entries = entries.into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

/// The devices that libibverbs can drive.
struct DeviceList {
    library: &'static Library,
    raw: *mut *mut sys::ibv_device,
    len: usize,
    sysfs: PathBuf,
}

impl DeviceList {
    fn new(library: &'static Library) -> Self {
        let mut len = 0;
        // SAFETY: `len` is writable, and the path is a C string.
        let (raw, sysfs) = unsafe {
            let raw = (library.ibv_get_device_list)(&mut len);
            (raw, sys::text((library.ibv_get_sysfs_path)()))
        };
        Self {
            library,
            raw,
            // A kernel without RDMA gives no list at all.
            len: if raw.is_null() { 0 } else { len as usize },
            sysfs: sysfs.into(),
        }
    }

    fn survey(&self, config: &Arc<Config>, mut undriven: Vec<String>) -> Survey {
        let mut survey = Survey::default();
        self.library.prepare_for_fork();
        for index in 0..self.len {
            // SAFETY: the list has `len` valid entries.
            let (device, name, transport) = unsafe {
                let device = *self.raw.add(index);
                let name = sys::text((*device).name.as_ptr());
                (device, name, (*device).transport_type)
            };
            undriven.retain(|other| *other != name);
            let list = config.devices.as_ref();
            if list.is_some_and(|list| (1..=8).all(|port| !list.allows(&name, Some(port)))) {
                survey.unused.push((name, FILTERED.into()));
                continue;
            }
            let nic = match transport {
                // SAFETY: the list is not freed yet.
                sys::IBV_TRANSPORT_IB => unsafe { Nic::open(self.library, device) },
                _ => Err(Error::new(
                    ErrorKind::System,
                    "it is neither InfiniBand nor RoCE (EFA and iWARP need plugins of their own)",
                )),
            };
            match nic {
                Ok(mut nic) => {
                    if config.data_direct && nic.takes_dmabuf() {
                        // SAFETY: the context is open.
                        nic.data_direct = unsafe { DataDirect::find(nic.context, &self.sysfs) };
                    }
                    self.add_ports(&Arc::new(nic), config, &mut survey);
                }
                Err(error) => survey.unused.push((name, error.to_string())),
            }
        }
        for name in undriven {
            let reason = "libibverbs does not list it; install its provider (ibverbs-providers), \
                          and in a container pass /dev/infiniband in";
            survey.unused.push((name, reason.into()));
        }
        survey.arrange(config);
        survey
    }

    fn add_ports(&self, nic: &Arc<Nic>, config: &Arc<Config>, survey: &mut Survey) {
        for number in 1..=nic.limits.phys_port_cnt {
            let nic = Arc::clone(nic);
            let port = Port { nic, number };
            let name = port.name();
            let list = config.devices.as_ref();
            if list.is_some_and(|list| !list.allows(&port.nic.name, Some(number.into()))) {
                survey.unused.push((name, FILTERED.into()));
                continue;
            }
            let is_active = port.active().is_ok();
            match self.try_port(port, config) {
                Ok(found) => survey.found.push(found),
                Err(error) => {
                    survey.counted.extend(is_active.then(|| name.clone()));
                    survey.unused.push((name, error.to_string()));
                }
            }
        }
    }

    fn try_port(&self, port: Port, config: &Arc<Config>) -> Result<Found> {
        // Making a link shows a missing GID, a bad partition or a low memlock limit now, while
        // another transport can still be chosen.
        let address = VerbsLink::new(&port, config, &LinkOptions::default())?.describe();
        let nic = &port.nic;
        let guid = match nic.limits.sys_image_guid {
            0 => nic.limits.node_guid,
            guid => guid,
        };
        let mut device = Device::new(port.name(), u64::from_be(guid), speed(&port, config)?);
        device.port = port.number.into();
        device.link_layer = match is_infiniband(&port.active()?) {
            true => "InfiniBand",
            false => "Ethernet",
        };
        device.pci_path = pci_function(&nic.directory).ok();
        device.numa_node = (device.pci_path.as_ref())
            .and_then(|path| fs::read_to_string(path.join("numa_node")).ok())
            .and_then(|text| text.trim().parse().ok());
        let list = config.devices.as_ref();
        if let Some(entry) = list.and_then(|list| list.find(&nic.name, Some(device.port))) {
            (device.rail, device.plane) = (entry.rail, entry.plane);
        }
        // Without a PCI function the driver copies with the CPU.
        let has_module = |path| self.sysfs.join(path).exists();
        device.gpu_memory = device.pci_path.is_some() && PEER_MEMORY.iter().any(has_module);
        device.dmabuf = nic.takes_dmabuf();
        Ok(Found {
            port,
            device,
            address,
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the list is ours, and devices that were opened outlive it by design.
            unsafe { (self.library.ibv_free_device_list)(self.raw) };
        }
    }
}

impl Survey {
    /// `None` if the host has no RDMA hardware; its settings are then not even read.
    pub fn take(env: &Environment) -> Result<Option<(Arc<Config>, Self)>> {
        let list = Library::get().map(DeviceList::new);
        let names = in_sysfs(list.as_ref().map_or(Path::new("/sys"), |list| &list.sysfs));
        if names.is_empty() && !list.as_ref().is_ok_and(|list| list.len > 0) {
            return Ok(None);
        }
        let config = Arc::new(Config::read(env)?);
        let survey = match list {
            Ok(list) => list.survey(&config, names),
            Err(error) => Self {
                unused: (names.into_iter().map(|name| (name, error.to_string()))).collect(),
                ..Self::default()
            },
        };
        Ok(Some((config, survey)))
    }

    fn arrange(&mut self, config: &Config) {
        if config.pci_order {
            self.found.sort_by_cached_key(|Found { device, .. }| {
                let function = device.pci_path.as_deref().and_then(Path::file_name);
                let name = (device.name.len(), device.name.clone());
                (function.is_none(), function.map(ToOwned::to_owned), name)
            });
        }
        // NCCL tells a card by its path, and counts the bandwidth of equal ports once. Yet each
        // function of a card has a path of its own, and calls its port 1.
        for index in 0..self.found.len() {
            let (earlier, rest) = self.found.split_at_mut(index);
            let Found { device, port, .. } = &mut rest[0];
            let Some(path) = &mut device.pci_path else {
                continue;
            };
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let card = match config.merge_virtual_functions {
                true => name.rsplit_once(':').map(|(bus, _)| format!("{bus}:00.0")),
                false => name.rsplit_once('.').map(|(slot, _)| format!("{slot}.0")),
            };
            card.inspect(|card| path.set_file_name(card));
            if let Some(direct) = &port.nic.data_direct {
                // As NCCL names it. Its notices and its data take different ways to the GPU.
                (device.name, device.force_flush) = (format!("{}_dma", device.name), true);
                path.clone_from(&direct.pci_path);
            }
            let same_card = earlier
                .iter()
                .filter(|it| it.device.pci_path == device.pci_path);
            device.port += same_card.count() as i32;
        }
    }

    /// Why nothing was found, with the devices that share a reason named together.
    pub fn reasons(&self) -> String {
        let mut groups: Vec<(Vec<&str>, &str)> = Vec::new();
        for (name, reason) in &self.unused {
            match groups.iter_mut().find(|group| group.1 == reason) {
                Some(group) => group.0.push(name),
                None => groups.push((vec![name], reason)),
            }
        }
        let lines = groups.iter();
        let lines = lines.map(|(names, reason)| format!("{}: {reason}", names.join(", ")));
        lines.collect::<Vec<_>>().join("; ")
    }
}

/// The PCI function behind a device. That of a sub-function is some levels up.
fn pci_function(directory: &Path) -> io::Result<PathBuf> {
    let device = directory.join("device").canonicalize()?;
    let on_pci =
        |path: &&Path| fs::read_link(path.join("subsystem")).is_ok_and(|bus| bus.ends_with("pci"));
    let function = device.ancestors().find(on_pci).map(Path::to_owned);
    function.ok_or(io::ErrorKind::NotFound.into())
}

/// In Mbit/s. Only the newest query knows a bond's, and sysfs knows rates newer than our headers.
fn speed(port: &Port, config: &Config) -> Result<u32> {
    let mut hundreds = 0;
    if let Some(query) = port.nic.library.ibv_query_port_speed.filter(|_| config.query_speed)
        // SAFETY: the context is open and `hundreds` is writable.
        && unsafe { query(port.nic.context, port.number.into(), &mut hundreds) } == 0
        && let Ok(speed @ 1..) = u32::try_from(hundreds.saturating_mul(100))
    {
        return Ok(speed);
    }
    let rate = fs::read_to_string(port.directory().join("rate")).unwrap_or_default();
    let gigabits = rate.split_whitespace().next().map(str::parse::<f64>);
    if let Some(Ok(gigabits @ 1.0..)) = gigabits {
        return Ok((gigabits * 1000.0) as u32);
    }
    // Both fields have one bit set.
    let pick = |table: &[u32], bits: u8| {
        *table
            .get(bits.trailing_zeros() as usize)
            .unwrap_or(&table[0])
    };
    let attributes = port.active()?;
    let lane = [
        2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000,
    ];
    Ok(pick(&[1, 4, 8, 12, 2], attributes.active_width) * pick(&lane, attributes.active_speed))
}
