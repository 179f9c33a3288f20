//! A network plugin for NCCL.

#[doc(hidden)]
pub mod devices;
mod error;
#[doc(hidden)]
pub mod events;
pub mod memory;
mod plugin;
pub mod settings;
pub mod transport;

pub use error::{Error, ErrorKind, Result};
pub use plugin::{Plugin, Rustnet};
