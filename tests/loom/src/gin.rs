//! The thread that serves a GIN group while NCCL does not, over an engine that only counts work.

#[path = "../../../src/gin/backstop.rs"]
mod backstop;

use std::sync::Arc;

use loom::thread;

use crate::events::Log;
use crate::sys::model;
use crate::sys::sync::Parker;
use backstop::Shared;
use engine::Engine;

pub mod stand_in {
    pub struct Error;

    pub enum ErrorKind {
        Internal,
    }

    impl Error {
        pub fn new(_: ErrorKind, _: &str) -> Self {
            Self
        }
    }

    pub mod events {
        pub struct Log;

        pub enum Event {
            GinStuck { text: &'static str },
        }

        impl Log {
            pub fn enter(&self) -> Self {
                Self
            }

            pub fn emit(&self, _: Event) {}
        }
    }
}

mod engine {
    use super::*;

    pub const STUCK: std::time::Duration = std::time::Duration::MAX;

    pub enum Pace {
        Woken,
        Spinning,
    }

    pub struct Engine {
        /// How many more rounds the work in hand takes.
        pub rounds: u32,
        pub finished: Arc<Parker>,
    }

    impl Engine {
        pub fn advance(&mut self, _: Pace) -> Result<(), ()> {
            if self.rounds == 1 {
                self.finished.unpark();
            }
            self.rounds = self.rounds.saturating_sub(1);
            Ok(())
        }

        pub fn is_idle(&self) -> bool {
            self.rounds == 0
        }

        pub fn fail(&mut self, _: &crate::Error) {}
    }
}

/// `caller` starts work as `Group` does, and never comes back for it.
fn the_thread_finishes_and_stops(caller: fn(&Shared, &Parker)) {
    model(move || {
        let [parker, finished] = [(); 2].map(|()| Arc::new(Parker::default()));
        let shared = Arc::new(Shared::new(Engine {
            rounds: 0,
            finished: Arc::clone(&finished),
        }));
        let theirs = (Arc::clone(&shared), Arc::clone(&parker));
        let thread = thread::spawn(move || theirs.0.serve(&theirs.1, &Log));
        caller(&shared, &parker);
        finished.park();
        shared.stop.store(true, crate::sys::sync::Ordering::Release);
        parker.unpark();
        thread.join().unwrap();
    });
}

#[test]
fn work_that_is_submitted_and_never_polled_is_finished() {
    the_thread_finishes_and_stops(|shared, parker| {
        shared.lock().rounds = 2;
        parker.unpark();
    });
}

#[test]
fn work_that_a_caller_polls_once_is_finished() {
    the_thread_finishes_and_stops(|shared, parker| {
        let mut engine = shared.lock();
        engine.rounds = 2;
        shared
            .polled
            .store(true, crate::sys::sync::Ordering::Relaxed);
        engine.advance(engine::Pace::Spinning).unwrap();
        // Still under the lock, so the thread may wake and find it taken.
        parker.unpark();
    });
}
