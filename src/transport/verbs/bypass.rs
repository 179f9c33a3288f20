//! NCCL opens the NICs itself for GIN, whichever plugin it has.

use std::path::Path;

use super::discover::in_sysfs;
use crate::settings::{Environment, Settings, TransportChoice};

/// Whether NCCL may still take its own GDAKI for GIN, as it does first on Mellanox NICs.
pub(super) fn gdaki_is_allowed(env: &Environment) -> bool {
    !is(env, "NCCL_GIN_ENABLE", 0) && !is(env, "NCCL_GIN_TYPE", 2)
}

fn is(env: &Environment, name: &str, value: i64) -> bool {
    matches!(env.integer(name, value..=value), Ok(Some(_)))
}

/// If there is a key and NCCL could send GIN past the plugin, the variable that rules that out.
pub fn gin_guard(settings: &Settings) -> Option<(&'static str, &'static str)> {
    let env = &settings.env;
    let wants_secrecy = settings.encrypted() && settings.transport != TransportChoice::Rdma;
    match settings.gin {
        _ if !wants_secrecy || is(env, "NCCL_IB_DISABLE", 1) => None,
        true => gdaki_is_allowed(env).then_some(("NCCL_GIN_TYPE", "2")),
        // NCCL's proxy would then run over its built-in IB.
        false => Some(("NCCL_IB_DISABLE", "1")),
    }
}

/// What is wrong and how to mend it, if that guard is missing on a host with RDMA devices.
pub fn unencrypted_gin(settings: &Settings) -> Option<(&'static str, String)> {
    let (name, value) = gin_guard(settings)?;
    let sysfs = settings.env.text("SYSFS_PATH").unwrap_or("/sys");
    let what = "RUSTNET_KEY_FILE is set, but NCCL may send GIN over RDMA by itself, unencrypted";
    let remedy = format!("set {name}={value}, as `rustnet run` does");
    (!in_sysfs(Path::new(sysfs)).is_empty()).then_some((what, remedy))
}
