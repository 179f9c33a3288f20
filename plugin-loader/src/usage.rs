//! What this process holds and has spent.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// This process's resources at one moment.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
    /// Resident memory that no file backs, in bytes.
    pub memory: usize,
    /// User and system time of all threads.
    pub cpu: Duration,
}

impl Usage {
    /// Reads them from `/proc`.
    pub fn now() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value
                .and_then(|value| value.split_whitespace().next()?.parse::<usize>().ok())
                .with_context(|| format!("/proc/self/status lacks {name}"))
        };
        Ok(Self {
            // One of them is the listing's own.
            descriptors: fs::read_dir("/proc/self/fd")?.count() - 1,
            threads: field("Threads:")?,
            memory: (field("RssAnon:")? + field("RssShmem:")?) << 10,
            cpu: cpu_time(),
        })
    }
}

/// User and system time of all threads of this process.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Raises the soft limit on descriptors to the hard one, as NCCL does, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for both calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_max;
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
    limit.rlim_cur
}
