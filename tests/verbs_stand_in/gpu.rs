//! GPU memory, as the stand-ins for libibverbs and libcuda know it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use anyhow::Result;
use plugin_loader::net::{CUDA, Comm};
use plugin_loader::{Region, pattern};

pub const LEN: usize = 1 << 20;

/// Memory that the stand-ins can reach, and that kills the process if the CPU touches it.
pub struct Gpu {
    file: File,
    address: *mut u8,
    dmabuf: bool,
}

impl Gpu {
    /// It starts [`LEN`] bytes into its file.
    pub fn new(dmabuf: bool) -> Result<Self> {
        let file = tempfile::tempfile()?;
        file.set_len(2 * LEN as u64)?;
        let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: this is a new mapping.
        let mapped = unsafe {
            libc::mmap(
                null_mut(),
                LEN,
                access,
                libc::MAP_SHARED,
                descriptor,
                LEN as i64,
            )
        };
        let address = mapped.map_addr(|address| address | 1 << 62).cast();
        Ok(Self {
            file,
            address,
            dmabuf,
        })
    }

    pub fn register(&self, comm: &Comm) -> Result<Region> {
        // SAFETY: the memory is never unmapped.
        unsafe {
            if !self.dmabuf {
                return comm.register_raw(self.address, LEN, CUDA);
            }
            // NCCL closes its descriptor at once.
            let file = self.file.try_clone()?;
            comm.register_dmabuf(self.address, LEN, LEN as u64, file.as_raw_fd())
        }
    }

    pub fn fill(&self, len: usize, seed: u64) -> Result<()> {
        let mut bytes = vec![0; len];
        pattern::fill(&mut bytes, seed);
        Ok(self.file.write_all_at(&bytes, LEN as u64)?)
    }

    pub fn verify(&self, len: usize, seed: u64) -> Result<()> {
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, LEN as u64)?;
        pattern::verify(&bytes, seed)
    }
}
