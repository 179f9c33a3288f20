//! Cases for the GIN and RMA tables, on host memory. A library without one skips them.

pub mod ending;
pub mod operations;
pub mod setup;

use anyhow::{Context, Result};
use plugin_loader::gin::{AllToAll, Group, Plugin};

use super::trial::Trial;

/// The proxy tables of the library, newest first, after starting a communicator as NCCL does.
fn tables(trial: &Trial) -> Result<(Vec<Plugin>, plugin_loader::Context)> {
    let net = trial.init()?;
    let mut tables = Plugin::all(net.plugin().library());
    trial.skip_unless(
        !tables.is_empty(),
        "it exports no GIN or RMA table with a data path",
    )?;
    let has_devices = |table: &Plugin| {
        table
            .init()
            .and_then(|_| table.devices())
            .is_ok_and(|count| count > 0)
    };
    tables.retain(has_devices);
    trial.skip_unless(!tables.is_empty(), "it offers no GIN device")?;
    // Its kernels drive the NIC themselves, and NCCL makes no data call.
    let on_gpu = |table: &Plugin| {
        table
            .properties(0)
            .is_ok_and(|device| device.device_type > 2)
    };
    tables.retain(|table| !on_gpu(table));
    trial.skip_unless(!tables.is_empty(), "its GIN runs on the GPU")?;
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
