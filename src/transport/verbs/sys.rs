//! libibverbs, opened at run time. Only its types are compiled in, so the plugin loads without it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

use crate::{Error, ErrorKind, Result};

pub use generated::*;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}

const FILE: &CStr = c"libibverbs.so.1";

/// `ibv_ece`: a vendor, its options, and a mask that must be 0.
pub type Ece = [u32; 3];

/// Declares [`Library`]. Each symbol is asked for by version: most also exist as 1.0, with
/// another ABI.
macro_rules! library {
    (
        required { $($name:ident @ $version:literal: fn($($arg:ty),*) $(-> $ret:ty)?;)* }
        optional { $($opt:ident @ $since:literal: fn($($opt_arg:ty),*) -> $opt_ret:ty;)* }
    ) => {
        /// The functions that are exported. The data path is reached through `ibv_context::ops`.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
            $(pub $opt: Option<unsafe extern "C" fn($($opt_arg),*) -> $opt_ret>,)*
        }

        impl Library {
            /// # Safety
            /// `handle` must be libibverbs, and stay open.
            unsafe fn resolve(handle: *mut c_void) -> Result<Self> {
                // SAFETY: each type is the prototype that the symbol has at that version.
                unsafe {
                    Ok(Self {
                        $($name: symbol(handle, concat!(stringify!($name), "\0"), $version)
                            .ok_or_else(|| unusable(concat!("it lacks ", stringify!($name))))?,)*
                        $($opt: symbol(handle, concat!(stringify!($opt), "\0"), $since),)*
                    })
                }
            }
        }
    };
}

library! {
    required {
        ibv_fork_init @ c"IBVERBS_1.1": fn() -> c_int;
        ibv_get_sysfs_path @ c"IBVERBS_1.0": fn() -> *const c_char;
        ibv_get_device_list @ c"IBVERBS_1.1": fn(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list @ c"IBVERBS_1.1": fn(*mut *mut ibv_device);
        ibv_open_device @ c"IBVERBS_1.1": fn(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device @ c"IBVERBS_1.1": fn(*mut ibv_context) -> c_int;
        ibv_query_device @ c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_get_async_event @ c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event @ c"IBVERBS_1.1": fn(*mut ibv_async_event);
        ibv_alloc_pd @ c"IBVERBS_1.1": fn(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ c"IBVERBS_1.1": fn(*mut ibv_pd) -> c_int;
        ibv_reg_mr @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr @ c"IBVERBS_1.1": fn(*mut ibv_mr) -> c_int;
        ibv_create_cq @ c"IBVERBS_1.1":
            fn(*mut ibv_context, c_int, *mut c_void, *mut c_void, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ c"IBVERBS_1.1": fn(*mut ibv_cq) -> c_int;
        ibv_create_qp @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp @ c"IBVERBS_1.1": fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp @ c"IBVERBS_1.1": fn(*mut ibv_qp) -> c_int;
        ibv_wc_status_str @ c"IBVERBS_1.1": fn(ibv_wc_status) -> *const c_char;
    }
    optional {
        ibv_reg_mr_iova2 @ c"IBVERBS_1.8":
            fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_query_pkey @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_query_ece @ c"IBVERBS_1.10": fn(*mut ibv_qp, *mut Ece) -> c_int;
        ibv_set_ece @ c"IBVERBS_1.10": fn(*mut ibv_qp, *mut Ece) -> c_int;
        ibv_query_port_speed @ c"IBVERBS_1.16": fn(*mut ibv_context, u32, *mut u64) -> c_int;
        _ibv_query_gid_table @ c"IBVERBS_1.11":
            fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_reg_dmabuf_mr @ c"IBVERBS_1.12":
            fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        ibv_is_fork_initialized @ c"IBVERBS_1.13": fn() -> ibv_fork_status;
    }
}

impl Library {
    /// The process's copy. It is never closed: providers leave destructors behind.
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY
            .get_or_init(Self::open)
            .as_ref()
            .map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        // SAFETY: the name is a C string, `dlerror` gives one after a failure, and the handle is
        // never closed.
        unsafe {
            let handle = libc::dlopen(FILE.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(unusable(&text(libc::dlerror())));
            }
            Self::resolve(handle)
        }
    }

    /// Before Linux 5.12, a fork would move pinned pages away from under the NIC.
    pub fn prepare_for_fork(&self) {
        // SAFETY: neither call has preconditions.
        unsafe {
            if self.ibv_is_fork_initialized.map(|ask| ask()) != Some(IBV_FORK_UNNEEDED) {
                (self.ibv_fork_init)();
            }
        }
    }
}

/// # Safety
/// `handle` must be open, `name` must end in a NUL, and `F` must be the symbol's function type.
pub unsafe fn symbol<F>(handle: *mut c_void, name: &str, version: &CStr) -> Option<F> {
    // SAFETY: promised by the caller.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr().cast(), version.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

fn unusable(cause: &str) -> Error {
    Error::new(
        ErrorKind::System,
        format_args!(
            "libibverbs cannot be loaded ({cause}); install rdma-core (Debian and Ubuntu: \
             libibverbs1 and ibverbs-providers)"
        ),
    )
}

/// # Safety
/// `pointer` must be null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: promised by the caller.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_string_lossy().into_owned()
}

/// The result of a call that gives an object, or null and sets `errno`.
pub fn made<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() {
        return Err(io::Error::last_os_error());
    }
    Ok(object)
}

/// The result of a call that gives 0 or an error number. Some providers give -1 and set `errno`.
pub fn done(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}
