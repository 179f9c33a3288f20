//! The plugin's own threads: one for set-up, timers and recovery, and a pool for large messages.

mod door;
mod pool;
mod service;

pub use pool::{Pool, Worker};
pub use service::Service;

use crate::{Error, ErrorKind, Result};

/// Runs `work`, so that a bug fails one session and does not leave all of them hanging.
fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.map_err(|_| {
        Error::new(
            ErrorKind::Internal,
            "a thread of the plugin panicked; please report this as a bug",
        )
    })
}
