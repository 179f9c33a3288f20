//! Data Direct: a second PCI function, beside the GPU, through which a ConnectX-8 reaches dma-bufs.

use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};

use super::sys::{self, ibv_context, ibv_device, ibv_mr, ibv_pd};

type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type GetPath = unsafe extern "C" fn(*mut ibv_context, *mut c_char, usize) -> c_int;
type Register =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int, c_int) -> *mut ibv_mr;

pub struct DataDirect {
    /// That function, in sysfs.
    pub pci_path: PathBuf,
    /// As `ibv_reg_dmabuf_mr`, with [`Self::ACCESS`] after its arguments.
    pub register: Register,
}

impl DataDirect {
    pub const ACCESS: c_int = 1;

    /// # Safety
    /// `context` must be open.
    pub unsafe fn find(context: *mut ibv_context, sysfs: &Path) -> Option<Self> {
        let mut path = [0; libc::PATH_MAX as usize];
        // SAFETY: the types are those of mlx5dv.h at these versions, the library is never closed,
        // and the last byte of `path` stays zero.
        unsafe {
            let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW);
            let library = Some(library).filter(|it| !it.is_null())?;
            let is_supported: IsSupported =
                sys::symbol(library, "mlx5dv_is_supported\0", c"MLX5_1.8")?;
            let get_path: GetPath =
                sys::symbol(library, "mlx5dv_get_data_direct_sysfs_path\0", c"MLX5_1.25")?;
            let register = sys::symbol(library, "mlx5dv_reg_dmabuf_mr\0", c"MLX5_1.25")?;
            let found = is_supported((*context).device)
                && get_path(context, path.as_mut_ptr(), path.len() - 1) == 0;
            let pci_path = sysfs.join(sys::text(path.as_ptr()).trim_start_matches('/'));
            found.then_some(Self { pci_path, register })
        }
    }
}
