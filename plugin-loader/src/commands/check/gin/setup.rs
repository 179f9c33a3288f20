//! Tables, devices, connecting and registering.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, ensure};
use plugin_loader::gin::{AllToAll, Group, NEVER_RESET, PROXY, STRICT_ORDER, Signal};
use plugin_loader::usage::Usage;
use plugin_loader::{Buffer, wait};

use super::{exercise, join, newest, tables};
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "GIN: setting up",
    cases: &[
        Case {
            name: "gin/versions",
            level: Extra,
            rule: "It exports `ncclGinPlugin_v11` and `ncclGinPlugin_v13`.",
            consequence: "Without the first there is no GIN before NCCL 2.29.7; without the second, none in 2.30.3 and 2.30.4, and later only through an RMA table.",
            run: versions,
            ..Case::SOLO
        },
        Case {
            name: "gin/properties",
            rule: "The GIN table reports type 2 and a `maxRecvs` that is a power of two. Its devices have the names, order and `ptrSupport` of the net table's.",
            consequence: "NCCL uses `maxRecvs` as a ring mask, and one topology node for both tables: a claim of GPU memory in one sends it to the other.",
            run: properties,
            ..Case::SOLO
        },
        Case {
            name: "gin/each-table",
            rule: "Every table that it exports carries an all-to-all. `createContext` gets NULL for the device handle.",
            consequence: "GIN fails or crashes on the NCCL releases that choose that table.",
            run: each_table,
            ..Case::PAIR
        },
        Case {
            name: "gin/foreign-ctx",
            rule: "`ctx` may be NULL (v11, v12) or the net table's (`connect`, from v13), and `init` is not paired with `finalize`.",
            consequence: "A second communicator, or the first `ncclPutSignal`, crashes.",
            run: foreign_context,
            ..Case::PAIR
        },
        Case {
            name: "gin/foreign-query",
            rule: "In `ncclGinPlugin_v13`, `queryLastError` is NULL or does not dereference its argument.",
            consequence: "NCCL 2.30.3 and 2.30.4 pass a struct of their own, so `ncclCommGetAsyncError` crashes or reports nonsense.",
            run: foreign_query,
            ..Case::SOLO
        },
        Case {
            name: "gin/handles",
            rule: "`regMrSym` returns one value as both handles, not NULL and below 2^63.",
            consequence: "NCCL passes either to `iput`, one of them through a field of 63 bits.",
            run: handles,
            ..Case::PAIR
        },
        Case {
            name: "gin/late-rank",
            rule: "`connect` and `regMrSym` wait for a late rank, and a window may be used the moment that it is registered. Its size may differ between ranks.",
            consequence: "NCCL calls each once, and launches kernels without a barrier.",
            ranks: 3,
            run: late_rank,
            ..Case::PAIR
        },
        Case {
            name: "gin/register-while-busy",
            rule: "Windows can be registered and deregistered while another thread makes data calls.",
            consequence: "NCCL's proxy thread runs on during `ncclCommWindowRegister`.",
            run: register_while_busy,
            ..Case::PAIR
        },
        Case {
            name: "gin/64-ranks",
            level: Extra,
            rule: "64 ranks make an all-to-all, with at most 16 descriptors and 2 MiB for each peer, and no thread.",
            consequence: "Large jobs run out of descriptors or memory.",
            ranks: 64,
            seconds: 180,
            run: many_ranks,
            ..Case::PAIR
        },
    ],
};

fn versions(trial: &Trial) -> Result<()> {
    let (tables, _) = tables(trial)?;
    for symbol in ["ncclGinPlugin_v11", "ncclGinPlugin_v13"] {
        ensure!(
            tables.iter().any(|table| table.symbol() == symbol),
            "it lacks {symbol}"
        );
    }
    Ok(())
}

fn properties(trial: &Trial) -> Result<()> {
    let (tables, net) = tables(trial)?;
    for table in tables {
        let (symbol, count, net_count) =
            (table.symbol(), table.devices()?, net.plugin().devices()?);
        ensure!(
            count == net_count,
            "{symbol} has {count} devices, and the net table {net_count}"
        );
        for device in 0..count {
            let (ours, nets) = (table.properties(device)?, net.plugin().properties(device)?);
            let name = format!("device {device} of {symbol}");
            ensure!(
                ours.device_type == PROXY,
                "{name} has netDeviceType {}",
                ours.device_type
            );
            let max_recvs = ours.max_recvs;
            ensure!(
                max_recvs > 0 && max_recvs.count_ones() == 1,
                "{name} has maxRecvs {max_recvs}"
            );
            let [ours, nets] = [ours, nets]
                .map(|it| format!("{:?} with ptrSupport {}", it.name, it.pointer_support));
            ensure!(
                ours == nets,
                "{name} is {ours}, but in the net table {nets}"
            );
        }
    }
    Ok(())
}

fn each_table(trial: &Trial) -> Result<()> {
    tables(trial)?.0.into_iter().try_for_each(|table| {
        let group = Group::join(table, trial.rank, trial.device());
        group
            .and_then(|group| exercise(trial, group))
            .context(table.symbol())
    })
}

fn foreign_context(trial: &Trial) -> Result<()> {
    let (tables, net) = tables(trial)?;
    for table in tables {
        let (own, spare) = (table.init()?, table.init()?);
        let (contexts, finalized) = match table.version() {
            ..13 => ([ptr::null_mut(); 2], ptr::null_mut()),
            _ => ([own, net.raw()], spare),
        };
        // SAFETY: NCCL 2.29.7 and 2.30.7 pass these.
        let group = unsafe {
            table.finalize(finalized)?;
            Group::join_with(table, trial.rank, trial.device(), contexts, || Ok(()))
        };
        group
            .and_then(|group| exercise(trial, group))
            .context(table.symbol())?;
    }
    Ok(())
}

fn foreign_query(trial: &Trial) -> Result<()> {
    let table = tables(trial)?
        .0
        .into_iter()
        .find(|table| table.symbol() == "ncclGinPlugin_v13");
    trial.skip_unless(table.is_some(), "it has no ncclGinPlugin_v13")?;
    let table = table.context("there is no table")?;
    let _group = Group::join(table, trial.rank, trial.device())?;
    let foreign = Buffer::new(4096)?;
    foreign.set(.., 0xa5);
    // SAFETY: NCCL 2.30.4 passes such a pointer.
    let failed = unsafe { table.has_failed(foreign.as_ptr().cast()) }?;
    ensure!(
        !failed,
        "it reported an error that it read from NCCL's memory"
    );
    Ok(())
}

fn handles(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    for flags in [0, STRICT_ORDER, STRICT_ORDER | NEVER_RESET] {
        let [host, kernel] = group.window(4096, flags)?.handles;
        ensure!(
            host == kernel && (1..1 << 63).contains(&host),
            "mhandle is {host:#x} and ginHandle is {kernel:#x}"
        );
    }
    group.meet(trial.rank)
}

fn late_rank(trial: &Trial) -> Result<()> {
    let (table, me) = (newest(trial)?, trial.rank.index());
    let dawdle = |late: usize| thread::sleep(trial.pause(if me == late { 1000 } else { 0 }));
    let between = || {
        dawdle(1);
        Ok(())
    };
    // SAFETY: this is the plugin's own `ctx`.
    let group = unsafe {
        Group::join_with(
            table,
            trial.rank,
            trial.device(),
            [table.init()?; 2],
            between,
        )
    }?;
    dawdle(2);
    let window = group.window(4096 << me, STRICT_ORDER)?;
    let last_word = |rank: usize| (4096 << rank) - 8;
    let signals =
        (0..3).map(|peer| group.signal((0, peer), Signal::Increment(&window, last_word(peer))));
    group.finish(signals.collect::<Result<Vec<_>>>()?)?;
    group.await_word(&window, last_word(me), 3, &mut Vec::new())?;
    group.meet(trial.rank)
}

fn register_while_busy(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let mut exchange = AllToAll::new(&group, 64 << 10)?;
    let (rounds, finished) = (trial.rounds(500), AtomicBool::new(false));
    thread::scope(|scope| {
        let proxy = scope.spawn(|| {
            (0..rounds).try_for_each(|round| exchange.round(&group, 1 << (round % 17)))?;
            wait(|| {
                group
                    .progress()
                    .map(|()| finished.load(Ordering::Relaxed).then_some(()))
            })
        });
        let registered =
            (0..rounds / 2).try_for_each(|_| group.deregister(group.window(4096, 0)?).map(drop));
        if let Err(error) = registered.and_then(|()| trial.rank.barrier()) {
            trial.rank.fail(&error);
        }
        finished.store(true, Ordering::Relaxed);
        proxy
            .join()
            .map_err(|_| anyhow!("the proxy thread panicked"))?
    })?;
    group.meet(trial.rank)
}

fn many_ranks(trial: &Trial) -> Result<()> {
    let table = newest(trial)?;
    let before = Usage::now()?;
    let group = Group::join(table, trial.rank, trial.device())?;
    let mut exchange = AllToAll::new(&group, 40 << 10)?;
    for len in [8, 40 << 10] {
        exchange.round(&group, len)?;
    }
    let (after, peers) = (Usage::now()?, group.ranks() - 1);
    let descriptors = after.descriptors.saturating_sub(before.descriptors);
    let (memory, threads) = (
        after.memory.saturating_sub(before.memory),
        after.threads.saturating_sub(before.threads),
    );
    let cost = format!(
        "{peers} peers cost {descriptors} descriptors, {} MiB and {threads} threads",
        memory >> 20
    );
    let cores = thread::available_parallelism()?.get();
    ensure!(
        descriptors <= 32 + 16 * peers && memory >> 20 <= 64 + 2 * peers && threads <= 8 + cores,
        "{cost}"
    );
    trial.note(cost);
    group.meet(trial.rank)?;
    group.close(exchange.windows())
}
