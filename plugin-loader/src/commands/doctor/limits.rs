//! The limits of the host and the process that bite.

use std::ops::RangeInclusive;
use std::{fs, thread};

use plugin_loader::units::format_size;
use plugin_loader::usage::raise_descriptor_limit;
use rustnet::settings::Settings;
use serde::{Deserialize, Serialize};

use super::{Findings, Severity};

const MIB: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Limits {
    /// What affinity and the cgroup's quota leave.
    cores: usize,
    /// The hard limit, to which NCCL raises the soft one.
    descriptors: u64,
    /// In bytes; `None` if there is no limit.
    memlock: Option<u64>,
    tcp_send_buffer: Option<u64>,
    tcp_receive_buffer: Option<u64>,
    ephemeral_ports: Option<RangeInclusive<u64>>,
}

impl Limits {
    pub fn read() -> Self {
        let ports = sysctl("ip_local_port_range");
        Self {
            cores: thread::available_parallelism().map_or(1, usize::from),
            descriptors: raise_descriptor_limit(),
            memlock: memlock(),
            tcp_send_buffer: sysctl("tcp_wmem").pop(),
            tcp_receive_buffer: sysctl("tcp_rmem").pop(),
            ephemeral_ports: ports.first().zip(ports.last()).map(|(a, b)| *a..=*b),
        }
    }

    pub fn judge(&self, settings: &Settings, rdma: bool, findings: &mut Findings) {
        let severity = |fatal| {
            if fatal {
                Severity::Problem
            } else {
                Severity::Warning
            }
        };
        if self.cores < 2 {
            findings.warning(
                "this process may use one core, which NCCL's own thread keeps busy",
                "give each rank 4 cores or more: srun --cpus-per-task, mpirun --bind-to numa, or \
                 the pod's CPU limit",
            );
        }
        if self.descriptors < 4096 {
            findings.add(
                severity(self.descriptors < 256),
                format!("a process may open only {} descriptors", self.descriptors),
                "ulimit -n 65536, or docker run --ulimit nofile=65536",
            );
        }
        // One connection of NCCL's registers over 9 MiB.
        if let Some(limit) = self.memlock.filter(|_| rdma) {
            findings.add(
                severity(limit < 16 * MIB),
                format!("RDMA may register only {} of memory", size(Some(limit))),
                "ulimit -l unlimited, or docker run --ulimit memlock=-1",
            );
        }
        for (name, limit) in [
            ("tcp_wmem", self.tcp_send_buffer),
            ("tcp_rmem", self.tcp_receive_buffer),
        ] {
            if limit.is_some_and(|limit| limit < 2 * MIB) {
                findings.warning(
                    format!("net.ipv4.{name} keeps TCP's window under {}", size(limit)),
                    format!("sysctl -w net.ipv4.{name}='4096 131072 16777216'"),
                );
            }
        }
        let Some((low, high)) = self.ephemeral_ports.clone().map(|r| r.into_inner()) else {
            return;
        };
        if high - low < 1024 {
            findings.warning(
                format!("outgoing connections have only ports {low}-{high}"),
                "sysctl -w net.ipv4.ip_local_port_range='32768 60999'",
            );
        }
        if let Some((first, last)) = settings.port_range.clone().map(|r| r.into_inner())
            && u64::from(first) <= high
            && low <= u64::from(last)
        {
            findings.warning(
                format!("outgoing connections ({low}-{high}) may take RUSTNET_PORT_RANGE's ports"),
                format!(
                    "choose ports under {low}, or list them in net.ipv4.ip_local_reserved_ports"
                ),
            );
        }
    }

    pub fn rows(&self) -> [[String; 2]; 4] {
        let (send, receive) = (size(self.tcp_send_buffer), size(self.tcp_receive_buffer));
        let memlock = self.memlock.map_or("unlimited".into(), |n| size(Some(n)));
        [
            ("cores", self.cores.to_string()),
            ("descriptors", self.descriptors.to_string()),
            ("memlock", memlock),
            ("socket buffers", format!("send {send}, receive {receive}")),
        ]
        .map(|(name, value)| [name.into(), value])
    }
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("unknown".into(), |bytes| format_size(bytes as usize))
}

fn sysctl(name: &str) -> Vec<u64> {
    let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
    text.split_whitespace().flat_map(str::parse).collect()
}

fn memlock() -> Option<u64> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let field = |text: String, name| {
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        value.split_whitespace().next().map(String::from)
    };
    // The capability lifts the limit only in the first user namespace, which maps every user.
    let capabilities = field(read("status"), "CapEff:");
    let capabilities = capabilities.and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let exempt = capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0)
        && read("uid_map").trim_end().ends_with("4294967295");
    let limit = field(read("limits"), "Max locked memory")?.parse().ok();
    limit.filter(|_| !exempt)
}
