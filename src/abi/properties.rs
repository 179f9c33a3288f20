//! Devices, and their properties in each version's layout.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use super::boundary::{call, invalid, lock, null, store, unsigned};
use super::state;
use super::sys::{self, ncclResult_t};
use crate::Result;
use crate::devices::Devices;
use crate::events::Event;
use crate::net::{MAX_GROUP, MAX_MESSAGE};

/// The newest layout, from which the others are cut.
pub fn v12(devices: &Devices, dev: c_int) -> Result<sys::ncclNetProperties_v12_t> {
    let offered = devices.get(unsigned(dev, "dev")?)?;
    let device = &offered.device;
    let flag = |set: bool, bit: u32| if set { bit } else { 0 };
    let mut parts = sys::ncclNetVDeviceProps_v12_t::default();
    for (slot, part) in parts.devs.iter_mut().zip(&offered.parts) {
        *slot = *part as c_int;
        parts.ndevs += 1;
    }
    Ok(sys::ncclNetProperties_v12_t {
        name: intern(device.name.as_bytes())?,
        pciPath: match &device.pci_path {
            Some(path) => intern(path.as_os_str().as_bytes())?,
            None => std::ptr::null(),
        },
        guid: device.guid,
        ptrSupport: (sys::NCCL_PTR_HOST
            | flag(device.gpu_memory, sys::NCCL_PTR_CUDA)
            | flag(device.dmabuf, sys::NCCL_PTR_DMABUF)) as c_int,
        regIsGlobal: (device.gpu_memory || device.dmabuf).into(),
        forceFlush: device.force_flush.into(),
        speed: device.speed.try_into().unwrap_or(c_int::MAX),
        port: device.port,
        latency: device.latency,
        maxComms: 65536,
        maxRecvs: MAX_GROUP as c_int,
        netDeviceType: 0,
        netDeviceVersion: 0,
        vProps: parts,
        maxP2pBytes: MAX_MESSAGE,
        maxCollBytes: 1 << 29,
        maxMultiRequestSize: 1,
        railId: device.rail.unwrap_or(-1),
        planeId: device.plane.unwrap_or(-1),
    })
}

/// Defines the properties of an older version: the fields that all have, and those listed.
macro_rules! older {
    ($name:ident, $type:ident $(, $field:ident)* $(; $parts:ident)?) => {
        /// The properties of `dev` in this version's layout.
        pub fn $name(devices: &Devices, dev: c_int) -> Result<sys::$type> {
            let all = v12(devices, dev)?;
            Ok(sys::$type {
                name: all.name,
                pciPath: all.pciPath,
                guid: all.guid,
                ptrSupport: all.ptrSupport,
                speed: all.speed,
                port: all.port,
                latency: all.latency,
                maxComms: all.maxComms,
                maxRecvs: all.maxRecvs,
                $($field: all.$field,)*
                $(vProps: sys::$parts {
                    ndevs: all.vProps.ndevs.min(4),
                    devs: std::array::from_fn(|index| all.vProps.devs[index]),
                },)?
            })
        }
    };
}

older! { v6, ncclNetProperties_v6_t }
older! { v7, ncclNetProperties_v7_t, netDeviceType, netDeviceVersion }
older! { v8, ncclNetProperties_v8_t, netDeviceType, netDeviceVersion, regIsGlobal }
older! { v9, ncclNetProperties_v9_t, netDeviceType, netDeviceVersion, regIsGlobal, forceFlush,
    maxP2pBytes, maxCollBytes; ncclNetVDeviceProps_v9_t
}
older! { v10, ncclNetProperties_v10_t, netDeviceType, netDeviceVersion, regIsGlobal, forceFlush,
    maxP2pBytes, maxCollBytes; ncclNetVDeviceProps_v10_t
}
older! { v11, ncclNetProperties_v11_t, netDeviceType, netDeviceVersion, regIsGlobal, forceFlush,
    maxP2pBytes, maxCollBytes, maxMultiRequestSize; ncclNetVDeviceProps_v11_t
}

/// A copy of `text` that lives as long as the process, since NCCL keeps the pointer.
fn intern(text: &[u8]) -> Result<*const c_char> {
    static STRINGS: Mutex<BTreeSet<Box<CStr>>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).map_err(|_| invalid("a device's name or path holds a NUL"))?;
    let mut strings = lock(&STRINGS);
    strings.insert(text.as_c_str().into());
    Ok(strings
        .get(&*text)
        .map_or(std::ptr::null(), |kept| kept.as_ptr()))
}

/// One version's properties.
pub(super) trait Properties: Sized {
    fn of(devices: &Devices, dev: c_int) -> Result<Self>;
}

/// One version's list of devices to fuse: its stated length, and its entries.
pub(super) trait Parts {
    fn get(&self) -> (c_int, &[c_int]);
}

macro_rules! implement {
    ($($name:ident: $type:ident $(, $parts:ident)?;)*) => {$(
        impl Properties for sys::$type {
            fn of(devices: &Devices, dev: c_int) -> Result<Self> {
                $name(devices, dev)
            }
        }
        $(impl Parts for sys::$parts {
            fn get(&self) -> (c_int, &[c_int]) {
                (self.ndevs, &self.devs)
            }
        })?
    )*};
}

implement! {
    v6: ncclNetProperties_v6_t;
    v7: ncclNetProperties_v7_t;
    v8: ncclNetProperties_v8_t;
    v9: ncclNetProperties_v9_t;
    v10: ncclNetProperties_v10_t, ncclNetVDeviceProps_v10_t;
    v11: ncclNetProperties_v11_t, ncclNetVDeviceProps_v11_t;
    v12: ncclNetProperties_v12_t, ncclNetVDeviceProps_v12_t;
}

pub(super) unsafe extern "C" fn devices(count: *mut c_int) -> ncclResult_t {
    call("devices", || {
        let found = state::host()?.devices().count() as c_int;
        // SAFETY: NCCL's contract.
        unsafe { store(count, "count", found) }
    })
}

pub(super) unsafe extern "C" fn get<T: Properties>(dev: c_int, out: *mut T) -> ncclResult_t {
    call("getProperties", || {
        let properties = T::of(state::host()?.devices(), dev)?;
        // SAFETY: NCCL's contract.
        unsafe { store(out, "properties", properties) }
    })
}

pub(super) unsafe extern "C" fn fuse<T: Parts>(dev: *mut c_int, parts: *mut T) -> ncclResult_t {
    let mut declined = false;
    let code = call("makeVDevice", || {
        // SAFETY: NCCL's contract.
        let (count, parts) = unsafe { parts.as_ref() }
            .ok_or_else(|| null("parts"))?
            .get();
        let parts = parts.get(..unsigned(count, "ndevs")?);
        let parts = parts.ok_or_else(|| invalid(format_args!("cannot fuse {count} devices")))?;
        let parts = parts.iter().map(|part| unsigned(*part, "devs"));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if dev.is_null() {
            return Err(null("dev"));
        }
        let (host, log) = (state::host()?, super::boundary::latest_log());
        match host.devices().fuse(&parts) {
            // NCCL goes on with the plain devices, so this is no warning.
            Err(error) if error.kind() == crate::ErrorKind::InvalidUsage => {
                log.emit(Event::NotFused { error: &error });
                declined = true;
                Ok(())
            }
            fused => {
                let fused = fused?;
                let device = &host.devices().get(fused)?.device;
                let (name, speed) = (device.name.as_str(), device.speed);
                log.emit(Event::Fused { name, speed });
                // SAFETY: NCCL's contract.
                unsafe { store(dev, "dev", fused as c_int) }
            }
        }
    });
    if declined {
        sys::ncclInvalidUsage
    } else {
        code
    }
}
