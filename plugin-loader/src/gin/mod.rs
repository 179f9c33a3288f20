//! A GIN or RMA plugin of any proxy version, called as NCCL's proxy thread calls it.
//!
//! Closing is explicit, since its order is part of what there is to test. Whatever is not closed
//! stays valid until the process ends.

mod exchange;
mod group;

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use anyhow::{Context, Result};

pub use exchange::AllToAll;
pub use group::{Group, NEVER_RESET, Request, STRICT_ORDER, Signal, Window};

use crate::logger::{LOGGER, Logger};
use crate::net::Opaque;
use crate::{Library, Properties};

/// The `netDeviceType` of a plugin that NCCL's proxy thread drives.
pub const PROXY: i32 = 2;

/// The tables with a data path, newest first.
pub const TABLES: [(&str, u8); 5] = [
    ("ncclRmaPlugin_v14", 14),
    ("ncclRmaPlugin_v13", 13),
    ("ncclGinPlugin_v13", 13),
    ("ncclGinPlugin_v12", 12),
    ("ncclGinPlugin_v11", 11),
];

/// A table's entries, in order. Before v13 there are no `Iget` and `Iflush`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Slot {
    Name,
    Init,
    Devices,
    GetProperties,
    Listen,
    Connect,
    CreateContext,
    RegMrSym,
    RegMrSymDmaBuf,
    DeregMrSym,
    DestroyContext,
    CloseColl,
    CloseListen,
    Iput,
    IputSignal,
    Iget,
    Iflush,
    Test,
    Progress,
    QueryLastError,
    Finalize,
}

/// Calls a slot as a C function of the given argument types, and checks its result.
macro_rules! call {
    ($plugin:expr, $slot:ident $name:literal ($($value:expr => $type:ty),*)) => {{
        let address = $plugin.slots[$crate::gin::Slot::$slot as usize];
        anyhow::ensure!(address != 0, "{} is NULL in {}", $name, $plugin.symbol);
        // SAFETY: this is the slot's signature in this version, and the values are what NCCL
        // could pass there.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $crate::Code>(address)($($value),*)
        }.check($name)?
    }};
}
use call;

/// A copy of one table. Its library must stay loaded while it is used.
#[derive(Clone, Copy, Debug)]
pub struct Plugin {
    symbol: &'static str,
    version: u8,
    slots: [usize; Slot::Finalize as usize + 1],
}

impl Plugin {
    /// Every one of [`TABLES`] that `library` exports, newest first.
    pub fn all(library: &Library) -> Vec<Self> {
        let read = |&(symbol, version): &(&'static str, u8)| {
            let mut entry = library.symbol(symbol)?.cast::<usize>();
            let slots = std::array::from_fn(|index| {
                if version < 13 && [Slot::Iget as usize, Slot::Iflush as usize].contains(&index) {
                    return 0;
                }
                let next = entry.wrapping_add(1);
                // SAFETY: the symbol's name says that it is a table with this entry.
                unsafe { mem::replace(&mut entry, next).read() }
            });
            Some(Self {
                symbol,
                version,
                slots,
            })
        };
        TABLES.iter().filter_map(read).collect()
    }

    /// The table's symbol.
    pub fn symbol(&self) -> &'static str {
        self.symbol
    }

    /// The table's version.
    pub fn version(&self) -> u8 {
        self.version
    }

    /// Whether the entry exists and is not null.
    pub fn has(&self, slot: Slot) -> bool {
        self.slots[slot as usize] != 0
    }

    /// Starts a communicator, and returns its `ctx`.
    pub fn init(&self) -> Result<Opaque> {
        let mut context = ptr::null_mut();
        call!(self, Init "init"(&mut context => *mut Opaque, 1 => u64, LOGGER => Logger));
        Ok(context)
    }

    /// Ends a communicator.
    ///
    /// # Safety
    /// `context` must be one that NCCL could pass.
    pub unsafe fn finalize(&self, context: Opaque) -> Result<()> {
        call!(self, Finalize "finalize"(context => Opaque));
        Ok(())
    }

    /// The number of devices. Call `init` first.
    pub fn devices(&self) -> Result<usize> {
        let mut count = -1;
        call!(self, Devices "devices"(&mut count => *mut c_int));
        usize::try_from(count).context("devices gave no count")
    }

    /// A device's properties.
    pub fn properties(&self, device: usize) -> Result<Properties> {
        let layout = if self.version < 13 { 11 } else { 12 };
        Properties::read(layout, device as i32, |place| {
            call!(self, GetProperties "getProperties"(device as c_int => c_int, place => *mut c_void));
            Ok(())
        })
    }

    /// What `queryLastError` says of `contexts`; false if there is no such entry.
    ///
    /// # Safety
    /// `contexts` must be a pointer that NCCL could pass.
    pub unsafe fn has_failed(&self, contexts: Opaque) -> Result<bool> {
        let mut failed = 0;
        if self.has(Slot::QueryLastError) {
            call!(self, QueryLastError "queryLastError"(contexts => Opaque, &mut failed => *mut u8));
        }
        Ok(failed != 0)
    }
}
