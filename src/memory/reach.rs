//! Which NICs may stand in for the one that NCCL chose for a GPU buffer.
//!
//! NCCL allows GPUDirect only over NICs near the GPU, and then counts on the PCIe path for the
//! order of writes: it leaves out the flush, and lets kernels read lines as they arrive.

use std::path::{Path, PathBuf};

use crate::settings::Environment;
use crate::transport::Device;

/// What a NIC may do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    None,
    /// Anything but fill it while a kernel reads it.
    Unpolled,
    Full,
}

impl Reach {
    /// That of `other`, for a GPU buffer that NCCL has registered with `chosen`.
    pub fn of(other: &Device, chosen: &Device, env: &Environment) -> Self {
        // Below one root port, both NICs meet the GPU in a switch, or both at the same CPU.
        if root_port(other) == root_port(chosen) {
            return Self::Full;
        }
        let level = env.text("NCCL_NET_GDR_LEVEL").unwrap_or_default();
        // NCCL also takes the levels by their old numbers.
        let is_allowed = match (&*level.to_ascii_uppercase(), level.parse::<u32>()) {
            ("SYS", _) | (_, Ok(4..)) => true,
            ("PHB", _) | (_, Ok(3)) => {
                other.numa_node.is_some() && other.numa_node == chosen.numa_node
            }
            _ => false,
        };
        if is_allowed {
            Self::Unpolled
        } else {
            Self::None
        }
    }
}

fn root_port(device: &Device) -> Option<PathBuf> {
    let path = device.pci_path.as_deref()?;
    let is_bus = |path: &Path| {
        (path.file_name()).is_some_and(|it| it.as_encoded_bytes().starts_with(b"pci"))
    };
    let port = path.ancestors().find(|it| it.parent().is_some_and(is_bus));
    Some(port.unwrap_or(path).into())
}
