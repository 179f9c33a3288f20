//! Finding NVIDIA's libraries, and binding their functions at run time.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

const NCCL: &str = "libnccl.so.2";

/// Declares a table of C functions, and `load`, which fills it from a library that stays loaded.
macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn load(path: &std::path::Path) -> Result<&'static Self, libloading::Error> {
                // SAFETY: the user chose to run this library, and the declarations follow its
                // header. It is never unloaded, so the pointers stay valid.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(path)?);
                    let table = Self { $($name: *library.get(stringify!($name).as_bytes())?,)* };
                    Ok(Box::leak(Box::new(table)))
                }
            }
        }
    };
}
pub(super) use functions;

/// The NCCL at or under `given`, else the Python environment's, else the system's.
pub fn find_nccl(given: Option<&Path>) -> Result<PathBuf> {
    let found = match given {
        Some(given) => {
            inside(given).with_context(|| format!("there is no {NCCL} at {}", given.display()))?
        }
        None => match in_python().or_else(in_system) {
            Some(path) => path,
            None => bail!(
                "no {NCCL} in the Python environment or on the library path; give its path, \
                 or install one with `pip install nvidia-nccl-cu13` (-cu12 for CUDA 12)"
            ),
        },
    };
    Ok(found.canonicalize()?)
}

fn inside(path: &Path) -> Option<PathBuf> {
    let places = [path.into(), path.join(NCCL), path.join("lib").join(NCCL)];
    places.into_iter().find(|place: &PathBuf| place.is_file())
}

fn in_python() -> Option<PathBuf> {
    let script = "import importlib.util as u; \
                  print(*u.find_spec('nvidia.nccl').submodule_search_locations, sep='\\n')";
    let mut python = Command::new("python3");
    // Python would import from the working directory first.
    python.args(["-c", script]).current_dir("/");
    let output = python.stdin(Stdio::null()).output().ok()?;
    let places = String::from_utf8(output.stdout).ok()?;
    places.lines().find_map(|place| inside(place.as_ref()))
}

fn in_system() -> Option<PathBuf> {
    // SAFETY: loading NCCL starts nothing, and needs no driver.
    let library = std::mem::ManuallyDrop::new(unsafe { libloading::Library::new(NCCL) }.ok()?);
    // SAFETY: the symbol is only used as an address. On success `dladdr` fills `info`, whose name
    // lives as long as the library.
    unsafe {
        let symbol = *library.get::<*const libc::c_void>(b"ncclGetVersion").ok()?;
        let mut info = std::mem::zeroed();
        let name = (libc::dladdr(symbol, &mut info) != 0).then_some(info.dli_fname)?;
        Some(std::ffi::CStr::from_ptr(name).to_str().ok()?.into())
    }
}
