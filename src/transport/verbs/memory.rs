//! Memory regions, and the cache that lets all comms share one region for one buffer.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, io};

use super::data_direct::DataDirect;
use super::nic::Nic;
use super::sys;
use crate::transport::{Memory, Registration};
use crate::{Error, ErrorKind, Result};

/// The regions that are in use on one device.
///
/// A region is shared only among requests for exactly its pages, and ends with its last user. So
/// some user always vouches for every page, and no entry outlives an `munmap`. Sharing with a
/// request for a part would break that: the rest could be unmapped and mapped anew meanwhile.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<Pages, Weak<Region>>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Pages {
    start: usize,
    len: usize,
    on_gpu: bool,
    relaxed: bool,
}

impl Cache {
    fn lock(&self) -> MutexGuard<'_, HashMap<Pages, Weak<Region>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Pages that the device can reach.
pub struct Region {
    nic: Arc<Nic>,
    raw: *mut sys::ibv_mr,
    pages: Pages,
    pub local_key: u32,
    pub remote_key: u32,
}

// SAFETY: libibverbs is thread-safe, and `raw` is used only to deregister.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// A region that holds `memory`. `relaxed` allows PCIe relaxed ordering.
    pub fn get(nic: &Arc<Nic>, memory: &Memory<'_>, relaxed: bool) -> Result<Arc<Self>> {
        // SAFETY: this call has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = memory.address / page * page;
        let end = memory.address.checked_add(memory.len);
        let Some(end) = end.and_then(|end| end.checked_next_multiple_of(page)) else {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format_args!("{} bytes at {:#x} cannot exist", memory.len, memory.address),
            ));
        };
        let pages = Pages {
            start,
            len: end - start,
            on_gpu: memory.on_gpu,
            relaxed: relaxed && !memory.strict_order && nic.library.ibv_reg_mr_iova2.is_some(),
        };
        if let Some(region) = nic.cache.lock().get(&pages).and_then(Weak::upgrade) {
            return Ok(region);
        }
        // Pinning is slow, so it is done unlocked. Two racing threads just get a region each.
        let dmabuf = memory
            .dmabuf
            .map(|(file, offset)| (file.as_raw_fd(), offset / page as u64 * page as u64));
        let raw = register(nic, pages, dmabuf).map_err(|cause| refusal(nic, memory, cause))?;
        // SAFETY: `raw` was just made.
        let (local_key, remote_key) = unsafe { ((*raw).lkey, (*raw).rkey) };
        let region = Arc::new(Self {
            nic: Arc::clone(nic),
            raw,
            pages,
            local_key,
            remote_key,
        });
        nic.cache.lock().insert(pages, Arc::downgrade(&region));
        Ok(region)
    }
}

/// What peers may do to the memory of a device.
pub fn access(nic: &Nic) -> u32 {
    let atomics = if nic.has_atomics() {
        sys::IBV_ACCESS_REMOTE_ATOMIC
    } else {
        0
    };
    sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_READ | atomics
}

fn register(nic: &Nic, pages: Pages, dmabuf: Option<(i32, u64)>) -> io::Result<*mut sys::ibv_mr> {
    let Pages { start, len, .. } = pages;
    let (library, domain) = (nic.library, nic.domain);
    let mut access = access(nic) | sys::IBV_ACCESS_LOCAL_WRITE;
    if pages.relaxed {
        access |= sys::IBV_ACCESS_RELAXED_ORDERING;
    }
    // SAFETY: the domain is valid, and the kernel checks the range and the descriptor.
    sys::made(unsafe {
        match (dmabuf, library.ibv_reg_mr_iova2) {
            (Some((file, offset)), _) => {
                if let Some(direct) = &nic.data_direct {
                    let (register, extra) = (direct.register, DataDirect::ACCESS);
                    return sys::made(register(
                        domain,
                        offset,
                        len,
                        start as u64,
                        file,
                        access as i32,
                        extra,
                    ));
                }
                let register = library
                    .ibv_reg_dmabuf_mr
                    .ok_or(io::ErrorKind::Unsupported)?;
                register(domain, offset, len, start as u64, file, access as i32)
            }
            // Only this entry point passes optional flags on.
            (None, Some(register)) if pages.relaxed => {
                register(domain, start as *mut _, len, start as u64, access)
            }
            (None, _) => (library.ibv_reg_mr)(domain, start as *mut _, len, access as i32),
        }
    })
}

fn refusal(nic: &Nic, memory: &Memory<'_>, cause: io::Error) -> Error {
    let (kind, remedy) = match (memory.dmabuf, memory.on_gpu) {
        (Some(_), _) => ("a dma-buf", "NCCL_DMABUF_ENABLE=0 avoids dma-bufs"),
        (None, true) => (
            "GPU memory",
            "load nvidia_peermem, or turn GPUDirect off with NCCL_NET_GDR_LEVEL=LOC",
        ),
        (None, false) => {
            let doing = format_args!("{} cannot register {} bytes", nic.name, memory.len);
            return pinning_failed(doing, cause);
        }
    };
    Error::new(
        ErrorKind::System,
        format_args!(
            "{} cannot register {} bytes of {kind}: {cause}; {remedy}",
            nic.name, memory.len
        ),
    )
}

/// The error of a call that locks pages, with the limit on those if it may be the cause.
pub fn pinning_failed(doing: impl fmt::Display, cause: io::Error) -> Error {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    // A limit of 0 gives EPERM.
    let out_of_pages = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    if !out_of_pages || limit.rlim_cur == libc::RLIM_INFINITY {
        return Error::os(doing, cause);
    }
    Error::new(
        ErrorKind::System,
        format_args!(
            "{doing}: {cause}; the memlock limit is {} KiB: raise it with `ulimit -l unlimited` \
             (Docker: --ulimit memlock=-1; systemd and Slurm: LimitMEMLOCK=infinity)",
            limit.rlim_cur / 1024
        ),
    )
}

impl Registration for Region {
    fn remote_key(&self) -> u64 {
        self.remote_key.into()
    }

    fn local_key(&self) -> u64 {
        self.local_key.into()
    }

    fn on_gpu(&self) -> bool {
        self.pages.on_gpu
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut cache = self.nic.cache.lock();
        if (cache.get(&self.pages)).is_some_and(|entry| entry.strong_count() == 0) {
            cache.remove(&self.pages);
        }
        drop(cache);
        // SAFETY: `raw` is ours and is not used again.
        unsafe { (self.nic.library.ibv_dereg_mr)(self.raw) };
    }
}
