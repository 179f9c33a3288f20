//! An open verbs device, its ports and its asynchronous events.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, mem, ptr};

use super::data_direct::DataDirect;
use super::memory::Cache;
use super::sys::{self, Library};
use crate::transport::Health;
use crate::{Error, ErrorKind, Result};

/// A device with the one protection domain that all its links and registrations share.
pub struct Nic {
    pub library: &'static Library,
    pub context: *mut sys::ibv_context,
    pub domain: *mut sys::ibv_pd,
    pub name: String,
    /// Its directory in sysfs.
    pub directory: PathBuf,
    pub limits: sys::ibv_device_attr,
    pub data_direct: Option<DataDirect>,
    pub cache: Cache,
    events: Mutex<Events>,
}

#[derive(Default)]
struct Events {
    fatal: Option<Error>,
    /// The ports that were active when last asked, with no event since.
    active: Vec<u8>,
}

// SAFETY: libibverbs is thread-safe, and the pointers never change.
unsafe impl Send for Nic {}
// SAFETY: as above.
unsafe impl Sync for Nic {}

impl Nic {
    /// # Safety
    /// `device` must be an entry of a device list that has not been freed.
    pub unsafe fn open(library: &'static Library, device: *mut sys::ibv_device) -> Result<Self> {
        // SAFETY: `device` is valid, and each object is checked before the next call uses it.
        unsafe {
            let context = sys::made((library.ibv_open_device)(device)).map_err(|cause| {
                Error::new(
                    ErrorKind::System,
                    format_args!(
                        "cannot be opened ({cause}); this process needs access to \
                         /dev/infiniband/{}",
                        sys::text((*device).dev_name.as_ptr())
                    ),
                )
            })?;
            let mut nic = Self {
                library,
                context,
                domain: ptr::null_mut(),
                name: sys::text((*device).name.as_ptr()),
                directory: sys::text((*device).ibdev_path.as_ptr()).into(),
                limits: sys::ibv_device_attr::default(),
                data_direct: None,
                cache: Cache::default(),
                events: Mutex::default(),
            };
            sys::done((library.ibv_query_device)(context, &mut nic.limits))
                .map_err(|cause| Error::os("cannot be queried", cause))?;
            nic.domain = sys::made((library.ibv_alloc_pd)(context))
                .map_err(|cause| Error::os("gives no protection domain", cause))?;
            let events = (*context).async_fd;
            let flags = libc::fcntl(events, libc::F_GETFL) | libc::O_NONBLOCK;
            sys::done(libc::fcntl(events, libc::F_SETFL, flags))
                .map_err(|cause| Error::os("its events cannot be read", cause))?;
            Ok(nic)
        }
    }

    pub fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table does not change.
        unsafe { &(*self.context).ops }
    }

    pub fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != sys::IBV_ATOMIC_NONE
    }

    /// Whether the driver takes dma-bufs: only then does it get as far as the bad descriptor.
    pub fn takes_dmabuf(&self) -> bool {
        self.library.ibv_reg_dmabuf_mr.is_some_and(|register| {
            // SAFETY: the domain is valid, and with this descriptor nothing can be registered.
            let trial = sys::made(unsafe { register(self.domain, 0, 0, 0, -1, 0) });
            let refusal = trial.err().and_then(|cause| cause.raw_os_error());
            !matches!(
                refusal,
                Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS | libc::ENOTTY)
            )
        })
    }

    /// Takes in the events so far. Those of queue pairs need no action: they show in completions.
    fn read_events(&self, events: &mut Events) {
        while events.fatal.is_none() {
            let mut event = sys::ibv_async_event::default();
            // SAFETY: the context is open, and its event descriptor does not block.
            let lost =
                if unsafe { (self.library.ibv_get_async_event)(self.context, &mut event) } == 0 {
                    // SAFETY: the event was just read.
                    unsafe { (self.library.ibv_ack_async_event)(&mut event) };
                    events.active.clear();
                    event.event_type == sys::IBV_EVENT_DEVICE_FATAL
                } else if io::Error::last_os_error().raw_os_error() == Some(libc::EIO) {
                    // The kernel has taken the device away from this process.
                    true
                } else {
                    return;
                };
            events.fatal = lost.then(|| {
                Error::new(
                    ErrorKind::System,
                    format_args!(
                        "{} reported a fatal device error; see `dmesg` for the driver's reason, \
                         then reset or replace the NIC, or leave it out with NCCL_IB_HCA=^={0}",
                        self.name
                    ),
                )
            });
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: everything made from the device holds a reference to it, and so is gone.
        unsafe {
            if !self.domain.is_null() {
                (self.library.ibv_dealloc_pd)(self.domain);
            }
            (self.library.ibv_close_device)(self.context);
        }
    }
}

/// One port of a device: what NCCL calls a device.
#[derive(Clone)]
pub struct Port {
    pub nic: Arc<Nic>,
    pub number: u8,
}

impl Port {
    /// The device's name, with the port's number after it unless that is 1.
    pub fn name(&self) -> String {
        match self.number {
            1 => self.nic.name.clone(),
            number => format!("{}:{number}", self.nic.name),
        }
    }

    /// Its directory in sysfs.
    pub fn directory(&self) -> PathBuf {
        self.nic.directory.join(format!("ports/{}", self.number))
    }

    /// Its present attributes; an error if it is not active.
    pub fn active(&self) -> Result<sys::ibv_port_attr> {
        // A newer library may fill a longer struct than the one we were built with.
        // SAFETY: all zeroes is a valid value of these C structs.
        let mut room: [sys::ibv_port_attr; 2] = unsafe { mem::zeroed() };
        // SAFETY: the context is open and `room` is writable.
        sys::done(unsafe {
            (self.nic.library.ibv_query_port)(self.nic.context, self.number, room.as_mut_ptr())
        })
        .map_err(|cause| Error::os("the port cannot be queried", cause))?;
        let cause = match room[0].state {
            sys::IBV_PORT_ACTIVE => return Ok(room[0]),
            sys::IBV_PORT_INIT | sys::IBV_PORT_ARMED => {
                "the port has a link but is not active; check that a subnet manager is running"
            }
            _ => "the port is down; check its cable, its switch port and `rdma link`",
        };
        Err(Error::new(ErrorKind::System, cause))
    }

    /// The place of `key` in its table of partitions, as a full member or a limited one.
    pub fn find_partition(&self, key: u16) -> Result<u16> {
        let holds = |&index: &u16| {
            let (query, mut entry) = (self.nic.library.ibv_query_pkey, 0);
            // SAFETY: the context is open and `entry` is writable.
            query.is_some_and(|query| unsafe { query(self.nic.context, self.number, index.into(), &mut entry) } == 0)
                && (u16::from_be(entry) ^ key) & 0x7fff == 0
        };
        (0..self.active()?.pkey_tbl_len).find(holds).ok_or_else(|| {
            Error::usage(format_args!(
                "the port is not in the partition NCCL_IB_PKEY_VALUE={key:#x}; see `pkeys` in {}",
                self.directory().display()
            ))
        })
    }

    /// Asks the driver, which may ask the firmware, only after an event or while the port is down.
    pub fn health(&self) -> Health {
        let events = self.nic.events.lock();
        let mut events = events.unwrap_or_else(PoisonError::into_inner);
        self.nic.read_events(&mut events);
        if let Some(error) = &events.fatal {
            return Health::Fatal(error.clone());
        }
        if !events.active.contains(&self.number) {
            if let Err(cause) = self.active() {
                return Health::Down(cause.context(self.name()).to_string());
            }
            events.active.push(self.number);
        }
        Health::Up
    }
}

/// Whether a port is InfiniBand rather than RoCE. Old drivers name no link layer.
pub fn is_infiniband(attributes: &sys::ibv_port_attr) -> bool {
    u32::from(attributes.link_layer) != sys::IBV_LINK_LAYER_ETHERNET
}
