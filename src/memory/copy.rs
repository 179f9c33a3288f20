//! Copies between frames and the callers' buffers.

use super::Span;
use super::cuda::{Home, Staging};
use crate::Result;
use crate::sys::copy::copy_in_order;

/// Moves the bytes of frames to and from host or GPU memory.
#[derive(Default)]
pub struct Copier {
    /// One for each GPU and context that has been needed.
    staging: Vec<Staging>,
}

impl Copier {
    fn staging(&mut self, address: usize) -> Result<&mut Staging> {
        let home = Home::of(address)?;
        let known = self.staging.iter().position(|it| it.home == home);
        let at = known.unwrap_or(self.staging.len());
        if known.is_none() {
            self.staging.push(Staging::new(home)?);
        }
        Ok(&mut self.staging[at])
    }

    /// # Safety
    /// The range must be readable, and not change while the result lives.
    pub unsafe fn read(&mut self, address: usize, len: usize, on_gpu: bool) -> Result<&[u8]> {
        // SAFETY: the caller's promise.
        unsafe {
            if on_gpu {
                self.staging(address)?.read(address, len)
            } else {
                Ok(std::slice::from_raw_parts(address as *const u8, len))
            }
        }
    }

    /// # Safety
    /// `span` must be writable, and hold `bytes` at `offset`.
    pub unsafe fn write(
        &mut self,
        span: &Span,
        offset: usize,
        bytes: &[u8],
        polled: bool,
    ) -> Result<()> {
        let address = span.address + offset;
        if bytes.is_empty() || !span.on_gpu() {
            // SAFETY: the caller's promise.
            unsafe { copy_in_order(bytes, address as *mut u8) };
            return Ok(());
        }
        let staging = self.staging(address)?;
        staging.buffer()[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: the caller's promise.
        unsafe { staging.write(address, bytes.len(), polled) }
    }
}
