//! The memory that transfers read and write.

mod copy;
pub mod cuda;
mod reach;
mod region;

pub use crate::sys::copy::LINE;
pub(crate) use crate::sys::copy::{DIRECT_LANDING, copy_in_order};
pub(crate) use copy::Copier;
pub(crate) use region::Span;
pub use region::{Buffer, Region};
