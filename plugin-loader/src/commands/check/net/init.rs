//! Loading, contexts and unloading.

use std::ptr::null_mut;
use std::{env, mem, thread};

use anyhow::{Result, ensure};
use plugin_loader::logger::{self, LOGGER, WARN};
use plugin_loader::net::{Config, Slot};
use plugin_loader::usage::Usage;
use plugin_loader::{Code, Plugin, wait_for};

use super::flow::{self, Flow, Plan};
use super::{End, exchange};
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::process;
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Loading and contexts",
    cases: &[
        Case {
            name: "init/table",
            rule: "The table has a name, and every function that is not optional. From v11 that includes `finalize`.",
            consequence: "NCCL calls through a null pointer.",
            run: table,
            ..Case::SOLO
        },
        Case {
            name: "init/overlapping",
            rule: "Several contexts live at once, even with one id. `finalize` ends only its own, and `init` works again after the last.",
            consequence: "Destroying one communicator breaks the others, or the next one cannot be created.",
            run: overlapping,
            ..Case::PAIR
        },
        Case {
            name: "init/parallel",
            rule: "Communicators are created, used and destroyed in parallel threads, on one device.",
            consequence: "A process with several GPUs or communicators corrupts the plugin's shared state.",
            run: parallel,
            ..Case::SOLO
        },
        Case {
            name: "init/reload",
            rule: "The library can be unloaded and loaded again, 100 times. No thread outlives its code: join them, or link with `-z nodelete`.",
            consequence: "NCCL unloads the plugin with its last communicator, and the process crashes some time later.",
            seconds: 120,
            run: reload,
            ..Case::SOLO
        },
        Case {
            name: "init/failed",
            rule: "After a failed `init`, `finalize` accepts a null context. Outside text, such as a setting, is never used as the log format.",
            consequence: "NCCL 2.28 and 2.29 finalize after a failure; a host with a wrong setting crashes instead of reporting it.",
            run: failed,
            ..Case::SOLO
        },
        Case {
            name: "init/no-device",
            level: Extra,
            rule: "With no usable device, `init` fails, leaves the context null, and warns with a flag that NCCL prints by default.",
            consequence: "NCCL 2.28.9 can crash on a context that has no devices, and hides a warning that is flagged only `NCCL_NET`.",
            run: no_device,
            ..Case::SOLO
        },
        Case {
            name: "init/null-logger",
            level: Extra,
            rule: "`init` accepts a null logger.",
            consequence: "NCCL always passes one, but other programs that load plugins crash.",
            run: null_logger,
            ..Case::SOLO
        },
        Case {
            name: "init/leftovers",
            level: Extra,
            rule: "The last `finalize` leaves no thread and no descriptor, and reclaims listeners and connects that were never closed.",
            consequence: "After an abort during set-up NCCL closes neither, so a job that restarts in place runs out of descriptors.",
            run: leftovers,
            ..Case::SOLO
        },
    ],
};

fn table(trial: &Trial) -> Result<()> {
    use Slot::*;
    let plugin = trial.load()?;
    ensure!(!plugin.name().is_empty(), "the name is null or empty");
    let always = [
        Init,
        Devices,
        GetProperties,
        Listen,
        Connect,
        Accept,
        RegMr,
        DeregMr,
        Isend,
        Irecv,
        Iflush,
        Test,
        CloseSend,
        CloseRecv,
        CloseListen,
    ];
    for slot in always
        .into_iter()
        .chain((plugin.version() >= 11).then_some(Finalize))
    {
        ensure!(plugin.table().has(slot), "{slot:?} is null");
    }
    Ok(())
}

fn overlapping(trial: &Trial) -> Result<()> {
    let older = trial.init()?;
    let plugin = older.plugin().clone();
    let newer = plugin.init()?;
    let (first, second) = (End::open(trial, &older)?, End::open(trial, &newer)?);
    let plan = Plan::mixed(60, trial.size(1 << 20));
    let mut lasting = second.flow(&plan)?;
    first.carry(&Plan::brief())?;
    lasting.run_until(|flow| Ok(flow.done() >= 20))?;
    first.close()?;
    older.finalize()?;
    trial
        .rank
        .doing("using a context after another was finalized");
    lasting.finish()?;
    End::open(trial, &newer)?.carry(&Plan::brief())?;
    second.close()?;
    newer.finalize()?;
    trial
        .rank
        .doing("using a context made after the last finalize");
    End::open(trial, &plugin.init()?)?.carry(&Plan::brief())
}

fn parallel(trial: &Trial) -> Result<()> {
    let plugin = trial.init()?.plugin().clone();
    let (device, rounds) = (trial.device(), trial.rounds(10));
    let plan = Plan::mixed(40, trial.size(512 << 10));
    let work = |seed| {
        let plan = plan.clone().seeded(seed);
        (0..rounds).try_for_each(|_| exchange(&plugin.init()?.pair(device, device)?, &plan))
    };
    thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || work(seed)));
        let mut results = threads.into_iter().map(|thread| thread.join());
        results.try_for_each(|result| result.expect("a case does not panic"))
    })
}

fn reload(trial: &Trial) -> Result<()> {
    let (device, threads) = (trial.device(), Usage::now()?.threads);
    for round in 0..trial.rounds(100) {
        trial.rank.doing(format!("in round {round}"));
        let plugin = trial.load()?;
        let inside = plugin.table().name();
        let contexts = [plugin.init()?, plugin.init()?];
        let pairs = [
            contexts[0].pair(device, device)?,
            contexts[1].pair(device, device)?,
        ];
        let plan = Plan::new([100, trial.size(256 << 10)]).seeded(round);
        let mut flows = Vec::new();
        for (send, recv) in &pairs {
            flows.extend([Flow::sending(send, &plan)?, Flow::receiving(recv, &plan)?]);
        }
        flow::finish_all(&mut flows)?;
        drop(flows);
        drop((pairs, contexts));
        // A thread that wakes in unmapped code ends the process, and this is all that is known.
        let unloading = "unloading: check that no thread outlives the library";
        trial.rank.doing(unloading);
        drop(plugin);
        // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` takes any address.
        if unsafe { libc::dladdr(inside.cast(), &mut mem::zeroed()) } != 0 {
            trial.note("the library stays in memory when it is closed");
            continue;
        }
        // A joined thread leaves the kernel's count a moment later.
        let alone = || Ok((Usage::now()?.threads <= threads).then_some(()));
        let alone = wait_for(trial.seconds(1.0), alone)?;
        ensure!(alone.is_some(), "a thread outlived the library");
    }
    Ok(())
}

/// Calls `init` with settings that match no device, and returns its result and context.
fn init_without_devices(trial: &Trial) -> Result<(Plugin, Code, plugin_loader::net::Opaque)> {
    for name in ["NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"] {
        // SAFETY: this process has one thread until the plugin is loaded.
        unsafe { env::set_var(name, "=%s%s%s%s%s%s%n") };
    }
    let plugin = trial.load()?;
    mem::forget(plugin.clone());
    let (table, mut context) = (plugin.table(), null_mut());
    // SAFETY: these are the arguments of a communicator with nothing configured.
    let code = unsafe { table.init(&mut context, 1, &mut -1, Some(LOGGER), null_mut()) };
    let has_devices = code == Code::SUCCESS && plugin.devices()? > 0;
    trial.skip_unless(!has_devices, "NCCL's device filters do not apply to it")?;
    Ok((plugin, code, context))
}

fn failed(trial: &Trial) -> Result<()> {
    trial
        .rank
        .doing("in init, with % signs in the device filters");
    let (plugin, code, context) = init_without_devices(trial)?;
    if code != Code::SUCCESS && plugin.version() >= 11 {
        trial.rank.doing("in finalize after a failed init");
        // SAFETY: NCCL 2.28 makes this very call. Only a crash would matter to it.
        let _ = unsafe { plugin.table().finalize(context) };
    }
    Ok(())
}

fn no_device(trial: &Trial) -> Result<()> {
    /// INIT, ENV and BOOTSTRAP.
    const PRINTED: u64 = 0x1 | 0x80 | 0x1000;
    let (_, code, context) = init_without_devices(trial)?;
    ensure!(code != Code::SUCCESS, "init succeeded with no device");
    ensure!(context.is_null(), "init failed and stored a context");
    let hidden = |line: &logger::Line| line.level == WARN && line.flags & PRINTED == 0;
    let hidden = logger::lines().into_iter().find(hidden);
    ensure!(hidden.is_none(), "NCCL would hide the warning {hidden:?}");
    Ok(())
}

fn null_logger(trial: &Trial) -> Result<()> {
    let plugin = trial.load()?;
    mem::forget(plugin.clone());
    let context = plugin.init_with(Config {
        logger: None,
        ..Config::default()
    })?;
    exchange(
        &context.pair(trial.device(), trial.device())?,
        &Plan::brief(),
    )
}

fn leftovers(trial: &Trial) -> Result<()> {
    trial.skip_unless(trial.subject.version >= 11, "finalize is new in v11")?;
    let device = trial.device();
    // What a driver opens once and keeps for the process is not the plugin's leak.
    let plugin = trial.init()?.plugin().clone();
    exchange(&plugin.init()?.pair(device, device)?, &Plan::brief())?;
    let before = Usage::now()?;
    let context = plugin.init()?;
    exchange(
        &context.pair(device, device)?,
        &Plan::new([trial.size(4 << 20)]),
    )?;
    for calls in 0..4 {
        let (listener, mut handle) = context.listen(device)?;
        for _ in 0..calls {
            if context.connect(device, &mut handle)?.is_some() {
                break;
            }
        }
        listener.abandon();
    }
    trial.promptly("in finalize", || context.finalize())?;
    process::settles(trial, &before, 0).map(drop)
}
