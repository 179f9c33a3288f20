//! How many cores this process may use.

use std::num::NonZero;

use crate::settings::{Environment, Settings};

/// How launchers say how many ranks share this host.
const LOCAL_RANKS: [&str; 4] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
];

fn affinity(thread: libc::pid_t) -> libc::cpu_set_t {
    // SAFETY: all zeros is the empty set, which a failed call leaves as it is.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sched_getaffinity(thread, size_of::<libc::cpu_set_t>(), &mut set);
        set
    }
}

/// Lets this thread run wherever the process's main thread may, too.
pub fn unpin() {
    let (mut own, main) = (affinity(0), affinity(std::process::id() as libc::pid_t));
    // SAFETY: every index lies within the sets.
    unsafe {
        for cpu in (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &main)) {
            libc::CPU_SET(cpu, &mut own);
        }
        libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &own);
    }
}

/// The cores of this process, and those of each rank on this host.
#[derive(Clone, Copy, Debug)]
pub struct Cores {
    pub process: usize,
    pub rank: usize,
}

impl Cores {
    /// From the calling thread's affinity, the cgroup's quota, and the launcher.
    pub fn count(settings: &Settings) -> Self {
        if let Some(rank) = settings.cores {
            return Self {
                process: usize::MAX,
                rank,
            };
        }
        let process = std::thread::available_parallelism().map_or(1, NonZero::get);
        let ranks = local_ranks(&settings.env);
        // SAFETY: neither call has a precondition.
        let (online, allowed) = unsafe {
            (
                libc::sysconf(libc::_SC_NPROCESSORS_ONLN),
                libc::CPU_COUNT(&affinity(0)),
            )
        };
        // A rank that is bound to some cores has been given its share already.
        let shared = match is_bound(allowed, online, settings.env.text(LOCAL_RANKS[0]).is_some()) {
            true => online as usize,
            false => process,
        };
        Self {
            process,
            rank: process.min(shared / ranks.max(1)),
        }
    }
}

/// How many ranks share this host. Without a launcher each GPU is taken to have one.
pub fn local_ranks(env: &Environment) -> usize {
    // Slurm writes `8(x4)`.
    let leading = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    let told = LOCAL_RANKS.iter().find_map(|name| leading(env.text(name)?));
    told.unwrap_or_else(|| std::fs::read_dir("/proc/driver/nvidia/gpus").map_or(1, Iterator::count))
}

/// Whether the `allowed` cores are this rank's own. torchrun starts its ranks itself, so if it has
/// the same, they are a cpuset that all of them share.
fn is_bound(allowed: i32, online: i64, under_torchrun: bool) -> bool {
    // SAFETY: neither call has a precondition.
    let inherited = || unsafe { libc::CPU_EQUAL(&affinity(0), &affinity(libc::getppid())) };
    i64::from(allowed) < online && !(under_torchrun && inherited())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpuset_that_torchrun_has_too_is_shared() {
        assert!(!is_bound(32, 128, true));
        assert!(is_bound(32, 128, false));
        assert!(!is_bound(128, 128, false));
    }
}
