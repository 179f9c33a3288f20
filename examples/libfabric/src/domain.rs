//! Finding and opening a provider's devices.

use std::ffi::c_void;
use std::iter::successors;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustnet::Result;
use rustnet::settings::Environment;
use rustnet::transport::{Device, Memory};

use crate::fi::*;

/// That of the headers. An older number would keep efa from using its devices' RDMA.
const API: u32 = FI_MAJOR_VERSION << 16 | FI_MINOR_VERSION;

pub struct Domain {
    // Closed in this order.
    pub domain: Owned<fid_domain>,
    _fabric: Owned<fid_fabric>,
    pub info: Info,
    pub provider: String,
    pub errors: AtomicU64,
}

/// What the plugin needs of a provider. It asks for no ordering.
fn offers() -> Result<Info> {
    // SAFETY: `fi_dupinfo` allocates every part of the hints.
    unsafe {
        let hints = Info(fi_dupinfo(null()));
        let wanted = hints.0.as_mut().expect("there is memory for the hints");
        wanted.caps = (FI_MSG | FI_TAGGED).into();
        wanted.mode = FI_CONTEXT | FI_CONTEXT2;
        (*wanted.ep_attr).type_ = FI_EP_RDM;
        let domain = &mut *wanted.domain_attr;
        (domain.threading, domain.resource_mgmt) = (FI_THREAD_SAFE, FI_RM_ENABLED);
        // Control, then data, whose name differs between releases. Neither may start a thread.
        (&raw mut (*wanted.domain_attr).control_progress)
            .cast::<[fi_progress; 2]>()
            .write([FI_PROGRESS_MANUAL; 2]);
        let modes =
            FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        (*wanted.domain_attr).mr_mode = modes as i32;
        let mut found = null_mut();
        let code = fi_getinfo(API, null(), null(), 0, hints.0, &mut found);
        check("fi_getinfo", code as isize).map(|_| Info(found))
    }
}

/// Opens each device that the settings allow.
pub fn open_all(env: &Environment) -> Result<Vec<(Device, Arc<Domain>)>> {
    let (devices, interfaces) = (env.names(crate::DEVICES)?, env.names("NCCL_SOCKET_IFNAME")?);
    let offers = offers()?;
    let mut opened: Vec<(Device, Arc<Domain>)> = Vec::new();
    // SAFETY: the list lives as long as `offers`, and its parts are there unless they are null.
    unsafe {
        let mut infos = Vec::from_iter(successors(offers.0.as_ref(), |info| info.next.as_ref()));
        // A provider's own endpoints come before those that a layer such as ofi_rxm puts on it.
        infos.sort_by_key(|info| text((*info.fabric_attr).prov_name).contains(';'));
        for info in infos {
            let name = text((*info.domain_attr).name);
            let provider = text((*info.fabric_attr).prov_name);
            // The devices of providers such as tcp are the host's interfaces.
            let is_interface = Path::new("/sys/class/net").join(&name).exists();
            let list = devices
                .as_ref()
                .or(interfaces.as_ref().filter(|_| is_interface));
            let allowed = list.map_or(name != "lo", |list| list.allows(&name, None));
            // The best offer comes first.
            let is_new = |(device, domain): &(Device, Arc<Domain>)| {
                device.name != name && domain.provider == provider
            };
            if allowed && opened.iter().all(is_new) {
                let device = describe(info, name, opened.len());
                let domain = Domain::open(info, provider).map_err(|it| it.context(&device.name))?;
                opened.push((device, Arc::new(domain)));
            }
        }
    }
    opened.sort_by(|(a, _), (b, _)| (&a.pci_path, &a.name).cmp(&(&b.pci_path, &b.name)));
    Ok(opened)
}

/// # Safety
/// `info` is from `fi_getinfo`.
unsafe fn describe(info: &fi_info, name: String, index: usize) -> Device {
    let mut device = Device::new(name, index as u64, 10_000);
    // SAFETY: the caller's promise; the bus's type says what the union holds.
    unsafe {
        let Some(nic) = info.nic.as_ref() else {
            return device;
        };
        if let Some(link) = nic.link_attr.as_ref().filter(|link| link.speed > 0) {
            device.speed = (link.speed / 1_000_000) as u32;
        }
        if let Some(bus) = nic
            .bus_attr
            .as_ref()
            .filter(|bus| bus.bus_type == FI_BUS_PCI)
        {
            let fi_pci_attr {
                domain_id,
                bus_id,
                device_id,
                function_id,
            } = bus.attr.pci;
            let id = format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}");
            device.pci_path = Path::new("/sys/bus/pci/devices")
                .join(id)
                .canonicalize()
                .ok();
        }
    }
    device
}

impl Domain {
    /// # Safety
    /// `info` is from `fi_getinfo`.
    unsafe fn open(info: &fi_info, provider: String) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let own = Owned::new("fi_fabric", |out| {
                fi_fabric(info.fabric_attr, out, null_mut()) as isize
            })?;
            let (fabric, info) = (own.0, Info(fi_dupinfo(info)));
            Ok(Self {
                domain: Owned::new("fi_domain", |out| {
                    call!(fabric.ops.domain(info.0, out, null_mut()))
                })?,
                _fabric: own,
                info,
                provider,
                errors: AtomicU64::new(0),
            })
        }
    }

    /// A domain of the tcp provider goes on polling the half-open connections of a closed
    /// endpoint, and crashes. There each endpoint gets its own.
    pub fn for_one_endpoint(&self) -> Result<Option<Self>> {
        // SAFETY: `info` is a copy of one from `fi_getinfo`.
        let open = || unsafe { Self::open(&*self.info.0, self.provider.clone()) };
        ["tcp", "net"]
            .contains(&&*self.provider)
            .then(open)
            .transpose()
    }

    /// Peers never reach memory by address, so only some providers need to know of it.
    pub fn register(self: &Arc<Self>, memory: &Memory<'_>) -> Result<Region> {
        static KEYS: AtomicU64 = AtomicU64::new(1);
        let (domain, start) = (self.domain.0, memory.address as *const c_void);
        let (access, key) = ((FI_SEND | FI_RECV).into(), KEYS.fetch_add(1, Relaxed));
        // SAFETY: the domain is open, and the range stays mapped while it is registered.
        unsafe {
            let needed = (*(*self.info.0).domain_attr).mr_mode & FI_MR_LOCAL as i32 != 0;
            let register = |out| {
                call!(
                    domain
                        .mr
                        .reg(start, memory.len, access, 0, key, 0, out, null_mut())
                )
            };
            let own = needed
                .then(|| Owned::new("fi_mr_reg", register))
                .transpose()?;
            Ok(Region {
                own,
                _domain: Arc::clone(self),
            })
        }
    }
}

pub struct Region {
    own: Option<Owned<fid_mr>>,
    _domain: Arc<Domain>,
}

impl Region {
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: the registration is open.
        self.own
            .as_ref()
            .map_or(null_mut(), |own| unsafe { (*own.0).mem_desc })
    }
}
