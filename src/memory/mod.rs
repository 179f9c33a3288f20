//! The memory that transfers read and write.

mod copy;
pub mod cuda;
mod reach;
mod region;

pub use copy::LINE;
pub(crate) use copy::{Copier, DIRECT_LANDING, copy_in_order};
pub use region::{Buffer, Region};
pub(crate) use region::{Page, Span};
