//! A network plugin for NCCL.

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
pub mod devices;
mod error;
#[doc(hidden)]
pub mod events;
mod gin;
mod knobs;
pub mod memory;
#[doc(hidden)]
pub mod metrics;
#[doc(hidden)]
pub mod net;
mod plugin;
mod progress;
#[doc(hidden)]
pub mod protocol;
mod session;
pub mod settings;
mod sys;
pub mod transport;
mod tuner;

pub use error::{Error, ErrorKind, Result};
pub use plugin::{Plugin, Rustnet};
