//! Registered memory, and the parts of it that requests name.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock, Weak};

use crate::sys::Fd;
use crate::transport::{Memory, Registration, Transport};
use crate::{Error, ErrorKind, Result};

type Slot = OnceLock<Option<Arc<dyn Registration>>>;

/// Scratch memory for a NIC, alone on its page. Registering exposes whole pages to peers, and
/// before Linux 5.12 takes them away from a forked child.
#[repr(align(65536))]
pub(crate) struct Page(#[expect(dead_code, reason = "only the NIC uses it")] u8);

/// A registered range. It is registered with further devices as recovery moves traffic to them.
pub struct Region {
    this: Weak<Self>,
    memory: Memory<'static>,
    /// NCCL closes its own descriptor as soon as the registration returns.
    dmabuf: Option<(Fd, u64)>,
    fabric: Option<Arc<dyn Transport>>,
    registrations: Box<[Slot]>,
}

impl Region {
    /// Registers `memory` with the `devices` of `fabric`, if there is one.
    pub(crate) fn new(
        memory: &Memory<'_>,
        fabric: Option<&Arc<dyn Transport>>,
        devices: &[usize],
    ) -> Result<Arc<Self>> {
        let count = fabric.map_or(0, |fabric| fabric.devices().len());
        let mut registrations: Box<[Slot]> = (0..count).map(|_| Slot::new()).collect();
        if let Some(fabric) = fabric.filter(|_| memory.len > 0) {
            for &device in devices {
                registrations[device] = fabric.register(device, memory)?.into();
            }
        } else if memory.on_gpu && memory.len > 0 {
            let text = "this device takes host memory only, as its properties say";
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let dmabuf = match memory.dmabuf {
            Some((fd, offset)) if count > devices.len() => {
                let copy = Fd::open(|| fd.try_clone_to_owned());
                Some((
                    copy.map_err(|cause| Error::os("cannot keep a dma-buf open", cause))?,
                    offset,
                ))
            }
            _ => None,
        };
        let Memory {
            address,
            len,
            on_gpu,
            strict_order,
            ..
        } = *memory;
        let memory = Memory {
            address,
            len,
            on_gpu,
            strict_order,
            dmabuf: None,
        };
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            memory,
            dmabuf,
            fabric: fabric.cloned(),
            registrations,
        }))
    }

    /// Its registration with one of the fabric's devices, unless that device cannot take it.
    pub fn registration(&self, device: usize) -> Option<&dyn Registration> {
        let late = || {
            let dmabuf = self
                .dmabuf
                .as_ref()
                .map(|(fd, offset)| (fd.as_fd(), *offset));
            self.fabric
                .as_ref()?
                .register(
                    device,
                    &Memory {
                        dmabuf,
                        ..self.memory
                    },
                )
                .ok()?
        };
        self.registrations.get(device)?.get_or_init(late).as_deref()
    }

    pub(crate) fn downgrade(&self) -> Weak<Self> {
        self.this.clone()
    }

    fn holds(&self, address: usize, len: usize) -> bool {
        address
            .checked_sub(self.memory.address)
            .is_some_and(|offset| offset.saturating_add(len) <= self.memory.len)
    }
}

/// The memory of one send or receive.
#[derive(Clone, Copy, Default)]
pub struct Buffer<'a> {
    /// Its first byte.
    pub address: usize,
    /// Its length.
    pub len: usize,
    /// The region that holds it. Host memory needs none, but may be slower without.
    pub region: Option<&'a Region>,
}

impl Buffer<'_> {
    pub(crate) fn on_gpu(&self) -> bool {
        self.region.is_some_and(|region| region.memory.on_gpu)
    }

    /// # Safety
    /// It must be empty, or readable host memory.
    pub(crate) unsafe fn bytes(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }

    pub(crate) fn span(&self) -> Span {
        Span {
            address: self.address,
            len: self.len,
            region: self.region.and_then(|region| region.this.upgrade()),
        }
    }
}

/// A [`Buffer`] that keeps its region alive.
#[derive(Clone)]
pub(crate) struct Span {
    pub address: usize,
    pub len: usize,
    region: Option<Arc<Region>>,
}

impl Span {
    /// Host memory that no fabric knows.
    pub fn plain(address: usize, len: usize) -> Self {
        let region = None;
        Self {
            address,
            len,
            region,
        }
    }

    pub fn on_gpu(&self) -> bool {
        self.region
            .as_ref()
            .is_some_and(|region| region.memory.on_gpu)
    }

    pub fn registration(&self, device: usize) -> Option<&dyn Registration> {
        self.region
            .as_ref()
            .filter(|region| region.holds(self.address, self.len))?
            .registration(device)
    }

    /// Whether deregistering `region` takes this memory away. NCCL registers one pool many times,
    /// so addresses decide only for a span that names no region.
    pub fn lies_in(&self, region: &Region) -> bool {
        match &self.region {
            Some(own) => std::ptr::eq(&**own, region),
            None => self.len > 0 && region.holds(self.address, 1),
        }
    }
}
