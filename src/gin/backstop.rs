//! The thread that serves a group while NCCL does not: nothing is called for an arriving put.
//!
//! NCCL's spinning thread is quicker, since it needs no waking, so this one keeps out of its way.

use std::sync::{PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::engine::{Engine, Pace, STUCK};
use crate::events::{Event, Log};
use crate::sys::sync::{AtomicBool, Mutex, MutexGuard, Ordering, Parker, sleep};
use crate::{Error, ErrorKind};

/// How soon it notices that NCCL has stopped calling.
const STAND_BY: Duration = Duration::from_millis(1);
/// How often it looks at a group with nothing to do.
const IDLE: Duration = Duration::from_millis(100);

pub struct Shared {
    engine: Mutex<Engine>,
    /// Set by each round that a caller makes.
    pub polled: AtomicBool,
    pub stop: AtomicBool,
}

impl Shared {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine: Mutex::new(engine),
            polled: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(after_panic)
    }

    /// `None` while another thread is at work.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, Engine>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(after_panic(poisoned)),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub fn serve(&self, parker: &Parker, log: &Log) {
        let _guard = log.enter();
        let mut last_idle = Instant::now();
        let mut last_round = Some(Instant::now());
        while !self.stop.load(Ordering::Acquire) {
            // Asleep rather than parked, so that a completion costs its caller no system call.
            if self.polled.swap(false, Ordering::Relaxed) {
                last_round = Some(Instant::now());
                sleep(STAND_BY);
                continue;
            }
            let Some(mut engine) = self.try_lock() else {
                if last_round.take_if(|time| time.elapsed() > STUCK).is_some() {
                    let text = "GIN is held up inside the CUDA driver, probably by a call of the application \
                                that waits for a kernel, which in turn waits for GIN; \
                                RUSTNET_GIN_CONTEXT=private cures that";
                    log.emit(Event::GinStuck { text });
                }
                sleep(STAND_BY);
                continue;
            };
            // The engine keeps the error for the next caller.
            let _ = engine.advance(Pace::Woken);
            let idle = engine.is_idle();
            drop(engine);
            last_round = Some(Instant::now());
            if idle {
                parker.park_timeout(IDLE);
                last_idle = Instant::now();
            } else {
                // Copies and direct links wake nobody.
                parker.park_timeout((last_idle.elapsed() / 16).min(STAND_BY));
            }
        }
    }
}

fn after_panic<'a>(poisoned: PoisonError<MutexGuard<'a, Engine>>) -> MutexGuard<'a, Engine> {
    let mut engine = poisoned.into_inner();
    engine.fail(&Error::new(
        ErrorKind::Internal,
        "a thread panicked; this is a bug in the plugin",
    ));
    engine
}
