//! A net plugin of any version, called as NCCL calls it.
//!
//! Objects keep alive what they depend on, so dropping them gives NCCL's order: `deregMr`, close,
//! `finalize`, `dlclose`. Each also has a method that does the same and reports the result.
//! Outputs hold rubbish on entry, as they do under NCCL, and one left unwritten is an error.

mod comm;
mod context;
mod properties;
mod table;

use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, ensure};

pub use comm::{Comm, Done, RecvComm, Region, Request, SendComm, Span};
pub use context::{Context, HANDLE_SIZE, Handle, Listener};
pub use properties::{CUDA, DMABUF, HOST, Properties};
pub use table::{MAX_RECVS, Opaque, Slot, Table};

use crate::logger::{LOGGER, Logger};
use crate::{Library, Source, builtin};

/// The ABI versions that can be loaded.
pub const VERSIONS: std::ops::RangeInclusive<u8> = 6..=12;

/// How many devices one fused device may have.
pub fn max_members(version: u8) -> usize {
    if version >= 12 { 8 } else { 4 }
}

/// One net table of a loaded library. Clones share it, and the last one unloads the library.
#[derive(Clone, Debug)]
pub struct Plugin(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    table: Table,
    library: Arc<Library>,
    /// NCCL's lock around `init` and `finalize`, and whether `init` has succeeded.
    initialised: Mutex<bool>,
}

/// The arguments of `init`.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The communicator's id, which several contexts may share.
    pub id: u64,
    /// The communicator's traffic class; -1 for none.
    pub traffic_class: i32,
    /// The logger.
    pub logger: Option<Logger>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            id: 1,
            traffic_class: -1,
            logger: Some(LOGGER),
        }
    }
}

impl Plugin {
    /// Loads the table of `version`, or the newest one as NCCL does.
    pub fn load(source: &Source, version: Option<u8>) -> Result<Self> {
        let library = Library::open(source.path())?;
        let found = match source {
            Source::File(_) => VERSIONS
                .rev()
                .filter(|&candidate| version.is_none_or(|wanted| wanted == candidate))
                .find_map(|n| Some((library.symbol(&format!("ncclNetPlugin_v{n}"))?, n)))
                .with_context(|| match version {
                    Some(version) => format!("it does not export ncclNetPlugin_v{version}"),
                    None if library.symbol("ncclGetVersion").is_some() => {
                        "it is NCCL itself: put socket: or ib: before its path".into()
                    }
                    None => "it exports none of ncclNetPlugin_v6 to ncclNetPlugin_v12".into(),
                }),
            Source::Socket(_) => builtin::table(&library, "ncclNetSocket"),
            Source::Ib(_) => builtin::table(&library, "ncclNetIb"),
        };
        let (address, found) = found.with_context(|| format!("cannot use {source}"))?;
        ensure!(
            VERSIONS.contains(&found) && version.is_none_or(|wanted| wanted == found),
            "cannot use {source}: it has a v{found} table only"
        );
        let library = Arc::new(library);
        if !matches!(source, Source::File(_)) {
            // NCCL is not made to be unloaded.
            std::mem::forget(library.clone());
        }
        Ok(Self(Arc::new(Loaded {
            // SAFETY: the symbol's name says that it is a table of this version.
            table: unsafe { Table::read(address, found) },
            library,
            initialised: Mutex::new(false),
        })))
    }

    /// The raw functions.
    #[inline]
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// The library, for its other tables.
    pub fn library(&self) -> &Arc<Library> {
        &self.0.library
    }

    /// The table's ABI version.
    pub fn version(&self) -> u8 {
        self.table().version()
    }

    /// The name that `NCCL_NET` selects; empty if it is null.
    pub fn name(&self) -> String {
        let name = self.table().name();
        if name.is_null() {
            return String::new();
        }
        // SAFETY: the entry is a C string in the library, which is loaded.
        unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
    }

    /// Starts a communicator with the default [`Config`].
    pub fn init(&self) -> Result<Context> {
        self.init_with(Config::default())
    }

    /// Starts a communicator. Before v11 only the first one calls the plugin.
    pub fn init_with(&self, config: Config) -> Result<Context> {
        Context::new(self, config)
    }

    /// The number of devices. Call `init` first.
    pub fn devices(&self) -> Result<usize> {
        let mut count = -1;
        // SAFETY: `count` is a valid place for the result.
        unsafe { self.table().devices(&mut count) }.check("devices")?;
        usize::try_from(count).context("devices gave no count")
    }

    /// A device's properties.
    pub fn properties(&self, device: usize) -> Result<Properties> {
        Properties::get(self.table(), device as i32)
    }

    /// Fuses `members` into a new device, and returns its index.
    pub fn make_vdevice(&self, members: &[usize]) -> Result<usize> {
        ensure!(
            self.table().has(Slot::MakeVDevice),
            "the plugin has no makeVDevice"
        );
        let room = max_members(self.version());
        ensure!(members.len() <= room, "at most {room} devices can be fused");
        let mut list = [members.len() as i32; 9];
        for (entry, &member) in list[1..].iter_mut().zip(members) {
            *entry = member as i32;
        }
        let mut device = -1;
        // SAFETY: `list` is as large as any version's struct.
        unsafe { self.table().make_vdevice(&mut device, list.as_mut_ptr()) }
            .check("makeVDevice")?;
        usize::try_from(device).context("makeVDevice gave no device")
    }
}

/// Takes the pointer out of an object that is being closed, so that it is closed once.
fn take(pointer: &mut Opaque) -> Option<Opaque> {
    Some(std::mem::replace(pointer, ptr::null_mut())).filter(|pointer| !pointer.is_null())
}
