//! GPU memory, as the stand-ins for libibverbs and libcuda know it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::time::Instant;

use anyhow::{Result, ensure};
use plugin_loader::net::{CUDA, Comm};
use plugin_loader::{Region, pattern};

pub const LEN: usize = 1 << 20;

/// Memory that the stand-ins can reach, and that kills the process if the CPU touches it.
pub struct Gpu {
    file: File,
    address: usize,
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
        let address = mapped as usize | 1 << 62;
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
                return comm.register_raw(self.address as _, LEN, CUDA);
            }
            // NCCL closes its descriptor at once.
            let file = self.file.try_clone()?;
            comm.register_dmabuf(self.address as _, LEN, LEN as u64, file.as_raw_fd())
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

    /// As a kernel under LL128: takes each line as soon as its last byte is `value`.
    pub fn await_lines(&self, lines: usize, value: u8) -> Result<()> {
        let (mut line, start) = ([0; 128], Instant::now());
        for at in (0..lines).rev().map(|index| (LEN + index * 128) as u64) {
            line[127] = !value;
            while line[127] != value {
                ensure!(start.elapsed().as_secs() < 20, "no flag");
                self.file.read_exact_at(&mut line[127..], at + 127)?;
            }
            self.file.read_exact_at(&mut line[..120], at)?;
            ensure!(line[..120] == [value; 120], "a flag came before its line");
        }
        Ok(())
    }
}
