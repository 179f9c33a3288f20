//! What our own synchronisation is built from. `tests/loom` compiles the files that use this one
//! with loom's models in its place.

pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering};
pub use std::sync::{Mutex, MutexGuard};
pub use std::thread::{sleep, yield_now};

pub use crossbeam_utils::sync::Parker;

/// How often to try a lock before sleeping on it: some tens of microseconds.
pub const SPINS: u32 = 1000;
