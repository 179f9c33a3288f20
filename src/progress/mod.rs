//! The plugin's own threads: one for set-up, timers and recovery, and a pool for large messages.

mod door;
mod pool;
mod service;

pub use pool::{Pool, Worker};
pub use service::Service;
