//! Loads any NCCL network plugin through its C ABI, as NCCL does.

pub mod hosts;
pub mod plot;
pub mod units;
