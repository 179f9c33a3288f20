//! Registered memory, and the parts of it that requests name.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::reach::Reach;
use crate::events::{Event, Log};
use crate::settings::Environment;
use crate::sys::{Fd, lock};
use crate::transport::{Memory, Registration, Transport};
use crate::{Error, ErrorKind, Result};

/// Between two tries at a registration that has failed.
const RETRY: Duration = Duration::from_secs(1);

/// A region's standing with one device.
struct Slot {
    reach: Reach,
    registration: OnceLock<Option<Arc<dyn Registration>>>,
    failed: Mutex<Option<Instant>>,
}

/// A copy of a dma-buf's descriptor, since NCCL closes its own as soon as it has registered.
struct KeptDmabuf(Fd, u64);

static KEPT: AtomicU64 = AtomicU64::new(0);

impl KeptDmabuf {
    /// `None` once an eighth of the process's descriptors are kept so.
    fn new((fd, offset): (BorrowedFd<'_>, u64)) -> Option<Self> {
        let kept = Self(Fd::open(|| fd.try_clone_to_owned()).ok()?, offset);
        // SAFETY: this call has no preconditions.
        let limit = unsafe { libc::sysconf(libc::_SC_OPEN_MAX) };
        (KEPT.fetch_add(1, Relaxed) < limit as u64 / 8).then_some(kept)
    }
}

impl Drop for KeptDmabuf {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

/// A registered range. It is registered with further devices as recovery moves traffic to them.
pub struct Region {
    this: Weak<Self>,
    memory: Memory<'static>,
    dmabuf: Option<KeptDmabuf>,
    fabric: Option<Arc<dyn Transport>>,
    slots: Box<[Slot]>,
    log: Log,
}

impl Region {
    /// Registers `memory` with the `devices` of `fabric`, if there is one.
    pub(crate) fn new(
        memory: &Memory<'_>,
        fabric: Option<&Arc<dyn Transport>>,
        devices: &[usize],
        (env, log): (&Environment, &Log),
    ) -> Result<Arc<Self>> {
        let all = fabric.map_or(&[][..], |fabric| fabric.devices());
        let slot = |other| {
            let reaches = devices
                .iter()
                .map(|&chosen| Reach::of(other, &all[chosen], env));
            Slot {
                reach: memory
                    .on_gpu
                    .then(|| reaches.max())
                    .flatten()
                    .unwrap_or(Reach::Full),
                registration: OnceLock::new(),
                failed: Mutex::default(),
            }
        };
        let mut slots: Box<[Slot]> = all.iter().map(slot).collect();
        if let Some(fabric) = fabric.filter(|_| memory.len > 0) {
            for &device in devices {
                slots[device].registration = fabric.register(device, memory)?.into();
            }
        } else if memory.on_gpu && memory.len > 0 {
            let text = "this device takes host memory only, as its properties say";
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let is_spare =
            |slot: &&mut Slot| slot.reach > Reach::None && slot.registration.get().is_none();
        let mut spares = slots.iter_mut().filter(is_spare).peekable();
        let wanted = memory.dmabuf.filter(|_| spares.peek().is_some());
        let dmabuf = wanted.and_then(KeptDmabuf::new);
        if wanted.is_some() && dmabuf.is_none() {
            spares.for_each(|slot| slot.reach = Reach::None);
        }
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
            slots,
            log: log.clone(),
        }))
    }

    /// Its registration with one of the fabric's devices, unless that device cannot take it.
    pub fn registration(&self, device: usize) -> Option<&dyn Registration> {
        let slot = self
            .slots
            .get(device)
            .filter(|slot| slot.reach > Reach::None)?;
        if slot.registration.get().is_none() {
            self.register_late(device, slot);
        }
        slot.registration.get()?.as_deref()
    }

    #[cold]
    fn register_late(&self, device: usize, slot: &Slot) {
        let mut failed = lock(&slot.failed);
        let Some(fabric) =
            (self.fabric.as_ref()).filter(|_| failed.is_none_or(|at| at.elapsed() >= RETRY))
        else {
            return;
        };
        let dmabuf = self.dmabuf.as_ref().map(|kept| (kept.0.as_fd(), kept.1));
        match fabric.register(
            device,
            &Memory {
                dmabuf,
                ..self.memory
            },
        ) {
            Ok(registration) => drop(slot.registration.set(registration)),
            Err(error) if failed.replace(Instant::now()).is_none() => {
                self.log.emit(Event::LateRegistration { error: &error })
            }
            Err(_) => {}
        }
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

    /// The same for a write to it, while a kernel may be reading if it is `polled`.
    pub fn landing(&self, device: usize, polled: bool) -> Option<&dyn Registration> {
        let is_near = self.region.as_ref()?.slots.get(device)?.reach == Reach::Full;
        (self.registration(device)).filter(|it| !polled || (is_near && it.fills_in_order()))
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
