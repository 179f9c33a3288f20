//! The few calls of the CUDA driver that we make. libcuda is opened at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use crate::{Error, ErrorKind, Result};

/// A context, stream or event. The driver lets any thread use them.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
#[repr(transparent)]
pub struct Handle(usize);

pub const NOT_READY: c_int = 600;
pub const POINTER_CONTEXT: c_int = 1;
pub const POINTER_DEVICE_ORDINAL: c_int = 9;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const HOST_ALLOC_PORTABLE: c_uint = 1;
/// The stack of each GPU thread, the buffer of `printf`, and the heap of `malloc`.
pub const KERNEL_LIMITS: [c_int; 3] = [0, 1, 2];
const CAPTURE_MODE_RELAXED: c_int = 2;
const MEMORY_HOST: c_int = 1;
const MEMORY_DEVICE: c_int = 2;

/// One side of a [`Rows`].
#[derive(Default)]
#[repr(C)]
struct Side {
    corner: [usize; 2],
    kind: c_int,
    host: usize,
    device: u64,
    array: Handle,
    pitch: usize,
}

/// A two-dimensional copy, `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Rows {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

impl Rows {
    /// `2 * width` bytes in a row, from the host to the GPU.
    pub fn two(host: usize, gpu: usize, width: usize) -> Self {
        Self::column(host, gpu, (width, width), 2)
    }

    /// The first `width` of every `pitch` bytes, `height` times.
    pub fn column(host: usize, gpu: usize, (width, pitch): (usize, usize), height: usize) -> Self {
        let side = |kind| Side {
            kind,
            pitch,
            ..Side::default()
        };
        Self {
            from: Side {
                host,
                ..side(MEMORY_HOST)
            },
            to: Side {
                device: gpu as u64,
                ..side(MEMORY_DEVICE)
            },
            width,
            height,
        }
    }
}

/// Stores a word in one piece, once all that the stream did before is visible.
pub type Store<Word> = unsafe extern "C" fn(Handle, u64, Word, c_uint) -> c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            /// From CUDA 12.0.
            pub cuCtxGetId: Option<unsafe extern "C" fn(Handle, *mut u64) -> c_int>,
            /// From CUDA 11.7.
            pub cuStreamWriteValue32_v2: Option<Store<u32>>,
            pub cuStreamWriteValue64_v2: Option<Store<u64>>,
            _library: libloading::Library,
        }

        fn open() -> Result<Driver, libloading::Error> {
            // SAFETY: this is NVIDIA's driver, and the signatures are those of cuda.h.
            unsafe {
                let library = libloading::Library::new("libcuda.so.1")?;
                Ok(Driver {
                    $($name: *library.get(concat!(stringify!($name), "\0").as_bytes())?,)*
                    cuCtxGetId: library.get(b"cuCtxGetId\0").ok().map(|it| *it),
                    cuStreamWriteValue32_v2: library.get(b"cuStreamWriteValue32_v2\0").ok().map(|it| *it),
                    cuStreamWriteValue64_v2: library.get(b"cuStreamWriteValue64_v2\0").ok().map(|it| *it),
                    _library: library,
                })
            }
        }
    };
}

functions! {
    cuGetErrorString(c_int, *mut *const c_char);
    cuPointerGetAttribute(*mut c_void, c_int, u64);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetDevice(*mut c_int);
    cuCtxCreate_v2(*mut Handle, c_uint, c_int);
    cuCtxSetLimit(c_int, usize);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    cuMemcpy2DAsync_v2(*const Rows, Handle);
}

/// Calls the driver, and turns a failure into an error that names the call.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(super) use call;

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        let opened = DRIVER.get_or_init(|| {
            open().map_err(|cause| {
                let text = format!(
                    "GPU memory needs NVIDIA's driver: {cause}; make libcuda.so.1 visible to this process"
                );
                Error::new(ErrorKind::System, text)
            })
        });
        opened.as_ref().map_err(Error::clone)
    }

    pub fn check(&self, name: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver stores a static C string, or nothing for a code that it does not know.
        let text = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() {
                c"unknown error"
            } else {
                CStr::from_ptr(text)
            }
        };
        let text = format!("{name} failed: {} ({code})", text.to_string_lossy());
        Err(Error::new(ErrorKind::System, text))
    }

    /// Runs `calls` in `context`, and leaves the thread, which may be NCCL's, as it was.
    pub fn within<T>(&self, context: Handle, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // While any thread captures a graph, the default mode forbids us even to query an event.
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointers are to locals, and the driver checks the handle.
        unsafe {
            call!(self, cuCtxPushCurrent_v2(context))?;
            (self.cuThreadExchangeStreamCaptureMode)(&mut mode);
            let result = calls();
            (self.cuThreadExchangeStreamCaptureMode)(&mut mode);
            (self.cuCtxPopCurrent_v2)(&mut Handle::default());
            result
        }
    }
}
