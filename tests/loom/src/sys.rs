//! The lock and the workers' mailbox.

#[path = "../../../src/sys/lock.rs"]
mod lock;
#[path = "../../../src/sys/mailbox.rs"]
mod mailbox;

use std::sync::Arc;
use std::time::Instant;

use loom::thread;

use lock::{Lock, lock};
use mailbox::Mailbox;
use sync::Parker;

pub mod sync {
    use std::time::Duration;

    use loom::sync::Condvar;
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering};
    pub use loom::sync::{Mutex, MutexGuard};
    pub use loom::thread::yield_now;

    /// Few, so that some orders reach the sleep behind them.
    pub const SPINS: u32 = 1;

    pub fn spin_loop() {}

    pub fn sleep(_: Duration) {
        yield_now();
    }

    /// Remembers one wake-up, as `crossbeam`'s parker and an `eventfd` do.
    #[derive(Default)]
    pub struct Parker(Mutex<bool>, Condvar);

    impl Parker {
        pub fn unpark(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub fn park(&self) {
            let mut woken = self.0.lock().unwrap();
            while !std::mem::take(&mut *woken) {
                woken = self.1.wait(woken).unwrap();
            }
        }

        /// A long wait never ends by itself here: whoever relies on its end has lost a wake-up.
        pub fn park_timeout(&self, time: Duration) {
            match time > Duration::from_millis(10) {
                true => self.park(),
                false => yield_now(),
            }
        }
    }
}

/// Explores every order in which threads are preempted at most three times.
pub fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(body);
}

#[test]
fn the_lock_loses_no_update_and_is_free_again_after_any_mix_of_takers() {
    model(|| {
        let count = Arc::new(Lock::new(0));
        type Taker = fn(&Lock<u32>) -> Option<()>;
        let takers: [Taker; 3] = [
            |count| Some(count.lock()).map(|mut count| *count += 1),
            |count| count.lock_if_free().map(|mut count| *count += 1),
            |count| (count.lock_before(Instant::now())).map(|mut count| *count += 1),
        ];
        let threads = takers.map(|take| {
            let count = Arc::clone(&count);
            thread::spawn(move || take(&count))
        });
        let taken = threads.into_iter().filter_map(|one| one.join().unwrap());
        let taken = taken.count() as u32;
        // A waiter that stayed counted would shut out every poller for good.
        assert_eq!(count.lock_if_free().map(|count| *count), Some(taken));
    });
}

#[test]
fn the_mailbox_delivers_everything_in_order_to_an_owner_that_sleeps() {
    model(|| {
        let shared = Arc::new((Mailbox::default(), Parker::default()));
        for messages in [&[1, 2][..], &[3]] {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                for &message in messages {
                    shared.0.post(message, || shared.1.unpark());
                }
            });
        }
        let ((mailbox, parker), mut received) = (&*shared, Vec::new());
        loop {
            mailbox.collect(&mut received);
            if received.len() == 3 {
                break;
            }
            match mailbox.may_sleep() {
                true => parker.park(),
                false => thread::yield_now(),
            }
        }
        received.retain(|&message| message != 3);
        assert_eq!(received, [1, 2]);
    });
}

#[test]
fn the_mailbox_loses_nothing_when_a_socket_wakes_its_owner() {
    model(|| {
        let shared = Arc::new((Mailbox::default(), Parker::default()));
        let poster = Arc::clone(&shared);
        thread::spawn(move || poster.0.post((), || poster.1.unpark()));
        let ((mailbox, parker), mut received) = (&*shared, Vec::new());
        let _ = mailbox.may_sleep();
        mailbox.collect(&mut received);
        while received.is_empty() {
            match mailbox.may_sleep() {
                true => parker.park(),
                false => thread::yield_now(),
            }
            mailbox.collect(&mut received);
        }
    });
}
