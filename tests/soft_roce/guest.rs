//! The guest's network: its faults and its counters.

use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};

/// For anything that should happen soon. Emulation on a busy machine is very slow.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Sole use of the guest's network, which is put right again on drop.
pub struct Guest {
    undo: Vec<String>,
    _turn: MutexGuard<'static, ()>,
}

impl Guest {
    /// Fails anywhere else, as the tests would break that machine's network.
    pub fn enter() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        ensure!(
            Path::new("/dev/job/rxe").exists(),
            "this test runs only inside scripts/with-soft-roce: use `make test-rdma`"
        );
        Ok(Self {
            undo: Vec::new(),
            _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
        })
    }

    /// Runs the shell command `change` now, and `undo` at [`heal`](Self::heal).
    pub fn change(&mut self, change: &str, undo: &str) -> Result<()> {
        self.undo.push(undo.into());
        shell(change)
    }

    /// Drops the RoCE packets that arrive at these ends of the cables. Ports stay up.
    pub fn drop_rdma(&mut self, ends: &[usize]) -> Result<()> {
        let ends: Vec<_> = ends.iter().map(|end| format!("veth{end}")).collect();
        self.discard(&format!("iifname {{ {} }} udp dport 4791", ends.join(", ")))
    }

    /// Drops the packets that arrive and meet an nftables `condition`.
    pub fn discard(&mut self, condition: &str) -> Result<()> {
        let table = format!("inet fault{}", self.undo.len());
        let chain = format!("type filter hook input priority 0; {condition} drop;");
        let rules = format!("table {table} {{ chain in {{ {chain} }}; }}");
        self.change(
            &format!("nft '{rules}'"),
            &format!("nft delete table {table}"),
        )
    }

    /// Pulls the cable of `rxe{end}`.
    pub fn port_down(&mut self, end: usize) -> Result<()> {
        let set = format!("ip link set veth{end}");
        self.change(&format!("{set} down"), &format!("{set} up"))
    }

    /// Undoes all changes.
    pub fn heal(&mut self) -> Result<()> {
        self.undo.drain(..).rev().try_for_each(|undo| shell(&undo))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if let Err(error) = self.heal() {
            eprintln!("later tests may fail: {error:#}");
        }
    }
}

pub fn shell(command: &str) -> Result<()> {
    let path = "/usr/sbin:/usr/bin:/sbin:/bin";
    let mut shell = Command::new("/bin/sh");
    let output = shell.env("PATH", path).args(["-ec", command]).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{command}` failed: {errors}");
    Ok(())
}

/// How many packets `rxe{device}` has received.
pub fn packets(device: usize) -> Result<u64> {
    // The kernel caches these counters for 10 ms.
    std::thread::sleep(Duration::from_millis(20));
    let path = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/rcvd_pkts");
    Ok(std::fs::read_to_string(path)?.trim().parse()?)
}
