//! A network plugin for NCCL.

mod error;
pub mod transport;

pub use error::{Error, ErrorKind, Result};
