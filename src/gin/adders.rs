//! Who changes this process's signals: NICs, or the process itself.
//!
//! A NIC's add is not atomic with respect to ours, and one word can be reached through several
//! groups. So the first signal that we must apply ourselves waits until every group has had its
//! peers stop their adds, and NICs stay out until the last group has closed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

struct Counts {
    groups: usize,
    open_to_nics: usize,
}

static COUNTS: Mutex<Counts> = Mutex::new(Counts {
    groups: 0,
    open_to_nics: 0,
});
/// Written only under the lock of `COUNTS`.
static TAKEN_OVER: AtomicBool = AtomicBool::new(false);

fn counts() -> MutexGuard<'static, Counts> {
    crate::sys::lock(&COUNTS)
}

/// One group's part in the agreement.
pub struct Adders {
    open_to_nics: bool,
    ours: bool,
}

impl Adders {
    pub fn new(wants_nics: bool) -> Self {
        let mut counts = counts();
        let open_to_nics = wants_nics && !TAKEN_OVER.load(Ordering::Relaxed);
        counts.groups += 1;
        counts.open_to_nics += usize::from(open_to_nics);
        Self {
            open_to_nics,
            ours: false,
        }
    }

    /// Whether this group's peers may be adding.
    pub fn open_to_nics(&self) -> bool {
        self.open_to_nics
    }

    /// Whether they must be told to stop.
    pub fn must_close(&self) -> bool {
        self.open_to_nics && TAKEN_OVER.load(Ordering::Relaxed)
    }

    /// They have stopped.
    pub fn close(&mut self) {
        counts().open_to_nics -= usize::from(std::mem::take(&mut self.open_to_nics));
    }

    /// Asks for the signals. Once this is true, it stays so.
    pub fn take_over(&mut self) -> bool {
        if !self.ours {
            let counts = counts();
            TAKEN_OVER.store(true, Ordering::Relaxed);
            self.ours = counts.open_to_nics == 0;
        }
        self.ours
    }
}

impl Drop for Adders {
    fn drop(&mut self) {
        self.close();
        let mut counts = counts();
        counts.groups -= 1;
        if counts.groups == 0 {
            TAKEN_OVER.store(false, Ordering::Relaxed);
        }
    }
}
