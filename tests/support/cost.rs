//! What a piece of work costs the calling thread: allocations and system calls, in any library.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_long;
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, mem, thread};

use anyhow::{Result, ensure};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Takes the place of one of glibc's allocators, for every library of this process.
/// A sanitizer needs that place itself.
macro_rules! count {
    ($($name:ident = $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[cfg(not(sanitized))]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut libc::c_void {
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> *mut libc::c_void;
            }
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
            // SAFETY: it is the function that the caller meant.
            unsafe { $real($($argument),*) }
        }
    )*};
}

count! {
    malloc = __libc_malloc(size: usize);
    calloc = __libc_calloc(count: usize, size: usize);
    realloc = __libc_realloc(block: *mut libc::c_void, size: usize);
}

/// How often this thread has allocated.
pub fn allocations() -> usize {
    ALLOCATIONS.get()
}

/// A record of one thread's system calls, which seccomp shows to another thread before they run.
pub struct SystemCalls(Arc<Mutex<Vec<c_long>>>);

impl SystemCalls {
    /// Watches the calling thread for the rest of its life, so call it only in a rank.
    pub fn watch() -> Result<Self> {
        let (calls, listener) = (Arc::new(Mutex::new(Vec::new())), Arc::new(OnceLock::new()));
        // SAFETY: it takes nothing.
        let watched = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
        let shared = (Arc::clone(&calls), Arc::clone(&listener));
        thread::spawn(move || {
            // Waking this thread would be a system call, which only this thread can let through.
            while shared.1.get().is_none() {
                thread::yield_now();
            }
            loop {
                permit_next(*shared.1.wait(), |thread, call| {
                    if thread == watched {
                        shared.0.lock().unwrap().push(call);
                    }
                });
            }
        });
        let mut always = libc::sock_filter {
            code: (libc::BPF_RET | libc::BPF_K) as u16,
            jt: 0,
            jf: 0,
            k: libc::SECCOMP_RET_USER_NOTIF,
        };
        let program = libc::sock_fprog {
            len: 1,
            filter: &raw mut always,
        };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: the kernel copies the program.
        let fd = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &program,
            )
        };
        ensure!(fd >= 0, "seccomp: {}", io::Error::last_os_error());
        listener.get_or_init(|| fd as i32);
        Ok(Self(calls))
    }

    /// Checks that nine runs of `work` in ten allocate nothing and make just the `expected` calls.
    /// The rest may grow a buffer or carry an acknowledgement.
    pub fn expect(&self, expected: &[c_long], work: impl Fn() -> Result<()>) -> Result<()> {
        const RUNS: usize = 200;
        (0..RUNS).try_for_each(|_| work())?;
        let (mut costs, mut contended) = (BTreeMap::<_, usize>::new(), 0);
        for _ in 0..RUNS {
            self.take();
            let before = allocations();
            work()?;
            let (count, mut calls) = (allocations() - before, self.take());
            contended += usize::from(calls.contains(&libc::SYS_futex));
            calls.retain(|call| *call != libc::SYS_futex);
            *costs.entry((count, calls)).or_default() += 1;
        }
        let clean = costs.get(&(0, expected.to_vec())).unwrap_or(&0);
        ensure!(
            *clean >= RUNS * 9 / 10,
            "runs by their allocations and system calls: {costs:?}"
        );
        // How often the service thread meets this one at a lock is up to the scheduler, and being
        // watched makes it common. Handing work to another thread would show in every run.
        ensure!(contended < RUNS, "every run used a futex");
        Ok(())
    }

    /// The numbers of the calls since the last time, less the sleeps of the loader's polling and
    /// the readings of a clock that has no vDSO.
    fn take(&self) -> Vec<c_long> {
        let mut calls = mem::take(&mut *self.0.lock().unwrap());
        calls.retain(|call| ![libc::SYS_clock_nanosleep, libc::SYS_clock_gettime].contains(call));
        calls
    }
}

/// Waits for a system call, shows its thread and number to `see`, and lets it run.
fn permit_next(listener: i32, see: impl FnOnce(u32, c_long)) {
    // SAFETY: each ioctl gets the structure that it takes, and the first must be all zeros.
    unsafe {
        let mut notice: libc::seccomp_notif = mem::zeroed();
        if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) == 0 {
            see(notice.pid, notice.data.nr.into());
            let answer = libc::seccomp_notif_resp {
                id: notice.id,
                val: 0,
                error: 0,
                flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            };
            libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer);
        }
    }
}
