//! The few calls of the CUDA driver that running a collective takes.
//!
//! Nothing here frees on drop: freeing waits for running kernels, and after a failure they never end.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::library::functions;

type Handle = *mut c_void;

const NOT_READY: c_int = 600;
const STREAM_NON_BLOCKING: c_uint = 1;

functions!(Driver {
    cuInit(c_uint) -> c_int;
    cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    cuDeviceGetCount(*mut c_int) -> c_int;
    cuDeviceGet(*mut c_int, c_int) -> c_int;
    cuDeviceGetName(*mut u8, c_int, c_int) -> c_int;
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int) -> c_int;
    cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
    cuCtxSetCurrent(Handle) -> c_int;
    cuMemAlloc_v2(*mut u64, usize) -> c_int;
    cuMemFree_v2(u64) -> c_int;
    cuMemGetInfo_v2(*mut usize, *mut usize) -> c_int;
    cuMemsetD8Async(u64, u8, usize, Handle) -> c_int;
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle) -> c_int;
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle) -> c_int;
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle) -> c_int;
    cuStreamCreate(*mut Handle, c_uint) -> c_int;
    cuStreamQuery(Handle) -> c_int;
    cuStreamSynchronize(Handle) -> c_int;
});

/// Calls the driver, and names the function if it fails.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

impl Driver {
    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: on success the driver points `text` at a static string.
        let text = unsafe {
            let known = (self.cuGetErrorString)(code, &mut text) == 0;
            known.then(|| CStr::from_ptr(text).to_string_lossy())
        };
        bail!("{function}: {} ({code})", text.unwrap_or_default())
    }
}

/// One GPU.
#[derive(Clone, Copy)]
pub struct Gpu {
    driver: &'static Driver,
    device: c_int,
}

impl Gpu {
    /// The GPU for the process that is `local_rank` on its host. They are dealt out in turn.
    pub fn open(local_rank: usize) -> Result<Self> {
        const REMEDY: &str = "`rustnet check` and `rustnet bench` need no GPU";
        let driver = Driver::load("libcuda.so.1".as_ref()).map_err(|error| {
            anyhow!(
                "NCCL needs a GPU, and this host has no NVIDIA driver ({error}). Install the \
                 driver, or start the container with GPUs; {REMEDY}"
            )
        })?;
        let (mut count, mut device) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe {
            let started = call!(driver, cuInit(0));
            let counted = started.and_then(|()| call!(driver, cuDeviceGetCount(&mut count)));
            counted.map_err(|error| {
                anyhow!(
                    "NCCL needs a GPU, and the NVIDIA driver offers none ({error}). Check \
                     `nvidia-smi` and CUDA_VISIBLE_DEVICES; {REMEDY}"
                )
            })?;
            ensure!(count > 0, "the NVIDIA driver offers no GPU; {REMEDY}");
            let ordinal = (local_rank % count as usize) as c_int;
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
        }
        Ok(Self { driver, device })
    }

    /// The product's name.
    pub fn name(self) -> Result<String> {
        let (mut name, device) = ([0; 256], self.device);
        // SAFETY: the driver is told of one byte less than there is.
        unsafe { call!(self.driver, cuDeviceGetName(name.as_mut_ptr(), 255, device)) }?;
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into())
    }

    /// Tells this GPU from all others.
    pub fn uuid(self) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: a UUID has 16 bytes.
        unsafe { call!(self.driver, cuDeviceGetUuid_v2(&mut uuid, self.device)) }?;
        Ok(uuid)
    }

    /// Makes this the calling thread's GPU, for NCCL too.
    pub fn select(self) -> Result<()> {
        let (driver, mut context) = (self.driver, null_mut());
        // SAFETY: the context is retained for the life of the process.
        unsafe {
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, self.device))?;
            call!(driver, cuCtxSetCurrent(context))
        }
    }

    /// The bytes of the selected GPU that no process holds.
    pub fn free_memory(self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// A stream on the selected GPU, which lasts as long as the process.
    pub fn stream(self) -> Result<Stream> {
        let (driver, mut handle) = (self.driver, null_mut());
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(driver, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) }?;
        Ok(Stream { driver, handle })
    }
}

/// GPU memory. The driver refuses copies that leave it.
pub struct Memory {
    /// Where it starts.
    pub address: u64,
}

/// A queue of work on the GPU.
#[derive(Clone, Copy)]
pub struct Stream {
    driver: &'static Driver,
    /// What NCCL takes as a stream.
    pub handle: Handle,
}

impl Stream {
    /// Allocates memory, and queues filling it with a byte that no result consists of.
    pub fn allocate(self, len: usize) -> Result<Memory> {
        let mut address = 0;
        // SAFETY: the fill covers exactly the new allocation.
        unsafe {
            call!(self.driver, cuMemAlloc_v2(&mut address, len))
                .with_context(|| format!("cannot allocate {len} bytes on the GPU"))?;
            call!(
                self.driver,
                cuMemsetD8Async(address, 0xa5, len, self.handle)
            )?;
        }
        Ok(Memory { address })
    }

    /// Frees `memory` once the stream's work is done.
    pub fn free(self, memory: Memory) -> Result<()> {
        self.synchronize()?;
        // SAFETY: `memory` is consumed, so it is freed once.
        unsafe { call!(self.driver, cuMemFree_v2(memory.address)) }
    }

    /// Copies `bytes` to the GPU.
    pub fn upload(self, to: u64, bytes: &[u8]) -> Result<()> {
        let (from, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: `bytes` is borrowed until the copy has ended.
        unsafe {
            call!(
                self.driver,
                cuMemcpyHtoDAsync_v2(to, from, len, self.handle)
            )
        }?;
        self.synchronize()
    }

    /// Fills `bytes` from the GPU.
    pub fn download(self, from: u64, bytes: &mut [u8]) -> Result<()> {
        let (to, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: `bytes` is borrowed until the copy has ended.
        unsafe {
            call!(
                self.driver,
                cuMemcpyDtoHAsync_v2(to, from, len, self.handle)
            )
        }?;
        self.synchronize()
    }

    /// Queues a copy within the GPU.
    pub fn copy(self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        unsafe {
            call!(
                self.driver,
                cuMemcpyDtoDAsync_v2(to, from, len, self.handle)
            )
        }
    }

    /// Whether all queued work has ended.
    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: the stream is never destroyed.
        match unsafe { (self.driver.cuStreamQuery)(self.handle) } {
            NOT_READY => Ok(false),
            code => self.driver.check("cuStreamQuery", code).map(|()| true),
        }
    }

    /// Waits for all queued work.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { call!(self.driver, cuStreamSynchronize(self.handle)) }
    }
}
