//! The memory that transfers read and write.

mod copy;
pub mod cuda;
mod region;

pub(crate) use copy::{Copier, DIRECT_LANDING, copy_in_order};
pub(crate) use region::Span;
pub use region::{Buffer, Region};
