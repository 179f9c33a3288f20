//! Finding and opening a plugin's shared library.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt};

use anyhow::{Context, Result, anyhow, ensure};
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

/// Where a plugin comes from. As text: a path or name, `socket:LIBNCCL` or `ib:LIBNCCL`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Source {
    /// A plugin library, given as to `NCCL_NET_PLUGIN`.
    File(PathBuf),
    /// The built-in Socket transport of this `libnccl.so.2`.
    Socket(PathBuf),
    /// The built-in IB transport of this `libnccl.so.2`.
    Ib(PathBuf),
}

impl Source {
    /// The `librustnet.so` that was built or installed with this executable.
    pub fn own() -> Result<Self> {
        let executable = env::current_exe()?;
        let directory = executable.parent().unwrap_or(Path::new("/"));
        // Cargo refreshes the copy in deps/ on every build, and the other only on some.
        ["deps", ".", "../lib/rustnet"]
            .iter()
            .find_map(|place| {
                let path = directory.join(place).join("librustnet.so");
                path.canonicalize().ok()
            })
            .map(Self::File)
            .with_context(|| {
                format!(
                    "librustnet.so is neither in {} nor in ../lib/rustnet from there: \
                     build it with `cargo build --release`, or give a plugin's path",
                    directory.display()
                )
            })
    }

    /// The library's path or name.
    pub fn path(&self) -> &Path {
        let (Self::File(path) | Self::Socket(path) | Self::Ib(path)) = self;
        path
    }
}

impl FromStr for Source {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let source = match text.split_once(':') {
            Some((kind, path)) if kind.eq_ignore_ascii_case("socket") => Self::Socket(path.into()),
            Some((kind, path)) if kind.eq_ignore_ascii_case("ib") => Self::Ib(path.into()),
            _ => Self::File(text.into()),
        };
        ensure!(source.path() != Path::new(""), "the path is empty");
        Ok(source)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self {
            Self::File(_) => "",
            Self::Socket(_) => "socket:",
            Self::Ib(_) => "ib:",
        };
        write!(f, "{prefix}{}", self.path().display())
    }
}

/// A library opened with NCCL's flags. Dropping it calls `dlclose`.
#[derive(Debug)]
pub struct Library(unix::Library);

impl Library {
    /// Opens `name`. A bare name is tried in the working directory, then as NCCL does: on the
    /// library path, as it is and as `libnccl-net-NAME.so`.
    pub fn open(name: &Path) -> Result<Self> {
        // SAFETY: running the constructors of the library that the caller named is the purpose.
        let open = |path: &Path| unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = if name.is_file() {
            open(&Path::new(".").join(name))
        } else {
            let long = format!("libnccl-net-{}.so", name.display());
            open(name).or_else(|first| open(Path::new(&long)).map_err(|_| first))
        };
        library
            .map(Self)
            .map_err(|error| anyhow!("cannot load {}: {error}", name.display()))
    }

    /// The address of an exported symbol.
    pub fn symbol(&self, name: &str) -> Option<*const c_void> {
        // SAFETY: the symbol is only taken as an address.
        let symbol = unsafe { self.0.get::<*const c_void>(name.as_bytes()) };
        symbol.ok().map(|symbol| *symbol).filter(|p| !p.is_null())
    }
}
