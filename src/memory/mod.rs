//! The memory that transfers read and write.

pub mod cuda;
