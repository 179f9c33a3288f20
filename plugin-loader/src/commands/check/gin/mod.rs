//! Cases for the GIN and RMA tables, on host memory. A library without one skips them.

pub mod ending;
pub mod operations;
pub mod setup;

use anyhow::{Context, Result};
use plugin_loader::gin::{AllToAll, Group, PROXY, Plugin};

use super::trial::Trial;

/// The proxy tables of the library, newest first, after starting a communicator as NCCL does.
fn tables(trial: &Trial) -> Result<(Vec<Plugin>, plugin_loader::Context)> {
    let net = trial.init()?;
    let mut tables = Plugin::all(net.plugin().library());
    tables.retain(|table| {
        let has_devices = table
            .init()
            .and_then(|_| table.devices())
            .is_ok_and(|count| count > 0);
        // The kernels of the higher types drive the NIC themselves, and NCCL makes no data call.
        has_devices
            && !table
                .properties(0)
                .is_ok_and(|device| device.device_type > PROXY)
    });
    trial.skip_unless(!tables.is_empty(), "it offers no device for proxy GIN")?;
    std::mem::forget(net.clone());
    Ok((tables, net))
}

/// The table that the newest NCCL would choose.
fn newest(trial: &Trial) -> Result<Plugin> {
    tables(trial)?
        .0
        .first()
        .copied()
        .context("there is no table")
}

fn join(trial: &Trial) -> Result<Group> {
    Group::join(newest(trial)?, trial.rank, trial.device())
}

/// Shows that `group` works, and closes it.
fn exercise(trial: &Trial, group: Group) -> Result<()> {
    let mut exchange = AllToAll::new(&group, 64 << 10)?;
    for len in [8, 64 << 10, 1000, 0] {
        exchange.round(&group, len)?;
    }
    group.meet(trial.rank)?;
    group.close(exchange.windows())
}
