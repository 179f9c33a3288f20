//! rustnet beside NCCL's built-in IB, which runs unmodified on the same stand-in.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use plugin_loader::net::Properties;
use plugin_loader::ranks::{self, Launch, Rank};
use plugin_loader::{Buffer, Context, Plugin, Source, wait};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::{SHAPES, control, exercise, hosts, shaped, stand_in, trace};
use crate::libnccl::libnccl;
use crate::transfer::transfer;

/// rustnet and the built-in, each with `input`. `None` if there is no NCCL.
fn both(shape: &str, variables: &str, input: impl Serialize) -> Option<[Launch; 2]> {
    let launch = |source: Source| {
        let launch = shaped(shape, variables).env("NCCL_SOCKET_IFNAME", "lo");
        launch.input((source, &input))
    };
    // The built-in knows no other place for sysfs.
    let mount = r#"mount --bind "$SYSFS_PATH" /sys && exec "$@""#;
    let theirs =
        launch(Source::Ib(libnccl()?)).prefix(0, ["unshare", "-rm", "sh", "-c", mount, "sh"]);
    Some([launch(Source::own().unwrap()), theirs])
}

fn start<T: DeserializeOwned>(rank: &Rank) -> Result<(Context, T)> {
    let (source, input) = rank.input()?;
    Ok((Plugin::load(&source, None)?.init()?, input))
}

fn results<T: DeserializeOwned>([ours, theirs]: [Launch; 2]) -> Result<[T; 2]> {
    Ok([ours.run()?.remove(0), theirs.run()?.remove(0)])
}

#[test]
fn devices_are_the_built_ins() -> Result<()> {
    ranks::enter(|rank| {
        let (context, ()) = start(rank)?;
        let plugin = context.plugin();
        Result::<Vec<_>>::from_iter((0..plugin.devices()?).map(|at| plugin.properties(at)))
    });
    let others = [
        ("virtual-functions", "NCCL_IB_MERGE_VFS=0"),
        ("switches", "NCCL_IB_DEVICE_PCI_ORDER=0"),
        ("data-direct", "NCCL_IB_DATA_DIRECT=0"),
        ("bond", "NCCL_IB_QUERY_PORT_SPEED=0"),
    ];
    // The built-in cannot read the speed that only sysfs gives on the mixed host.
    let shapes = SHAPES[1..].iter().map(|&shape| (shape, ""));
    for (shape, variables) in shapes.chain(others) {
        let Some(both) = both(shape, variables, ()) else {
            break;
        };
        let [ours, theirs] = results::<Vec<Properties>>(both)?.map(|devices| {
            let describe = |it: &Properties| {
                // NCCL gives both ports of one function the same name, and then sees only one.
                let name = it.name.split(':').next().unwrap();
                let path = it
                    .pci_path
                    .as_deref()
                    .unwrap()
                    .split_once("/devices/")
                    .unwrap()
                    .1;
                let card = devices.iter().position(|other| other.guid == it.guid);
                // Older releases flush for Data Direct only if the plugin asks.
                let flushes = it.force_flush != 0 && !name.ends_with("_dma");
                let memory = (it.pointer_support, it.reg_is_global, flushes);
                let place = (card, it.port, it.rail, it.plane);
                format!(
                    "{name} {path} {place:?} {} {} {memory:?} {}",
                    it.speed, it.latency, it.max_recvs
                )
            };
            Vec::from_iter(devices.iter().map(describe))
        });
        assert!(!ours.is_empty());
        assert_eq!(ours, theirs, "{shape} {variables}");
    }
    Ok(())
}

#[test]
fn queue_pairs_have_the_built_ins_attributes() -> Result<()> {
    ranks::enter(|rank| {
        let (context, (from, to)) = start(rank)?;
        exercise(&context.pair(from, to)?)
    });
    for (shape, variables, devices) in [
        ("switches", "", (0, 5)),
        (
            "mixed",
            "NCCL_IB_SL=3 NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=5 NCCL_IB_PKEY=1",
            (1, 0),
        ),
        ("dual-port", "NCCL_IB_TC=106", (0, 1)),
        ("dual-port", "NCCL_IB_ECE_ENABLE=0", (0, 1)),
        ("dual-port", "NCCL_IB_PKEY_VALUE=0x20", (3, 3)),
        ("bond", "NCCL_IB_TC=106 NCCL_IB_FIFO_TC=160", (0, 0)),
        ("grace", "", (2, 2)),
    ] {
        // The links on which each end flushes for itself are not made alike, and cross no fabric.
        let variables = format!("{variables} NCCL_GDR_FLUSH_DISABLE=1");
        let Some(both) = both(shape, &variables, devices) else {
            break;
        };
        let [ours, theirs] = both.map(|launch| {
            let trace = trace(&launch).unwrap();
            let lines = trace
                .lines()
                .filter_map(|line| line.split_once("connect mlx"));
            BTreeSet::from_iter(lines.map(|line| line.1.to_owned()))
        });
        assert!(!ours.is_empty());
        assert_eq!(ours, theirs, "{shape} {variables}");
    }
    Ok(())
}

/// The NIC and the bytes of each queue pair that has carried a share of the traffic.
fn loads() -> Result<Vec<[u64; 2]>> {
    let mut loads = vec![[0; 2]; 256];
    // SAFETY: that is its type, and there is room for so many.
    let count = unsafe {
        control::<unsafe extern "C" fn(*mut [u64; 2], usize) -> usize>("stand_in_loads")?(
            loads.as_mut_ptr(),
            loads.len(),
        )
    };
    loads.truncate(count);
    let most = loads.iter().map(|load| load[1]).max().unwrap_or(0);
    loads.retain(|load| load[1] > most / 16);
    Ok(loads)
}

/// A switch or a bond hashes each queue pair to one path.
#[test]
fn channels_take_as_many_paths_as_with_the_built_in_and_load_them_evenly() -> Result<()> {
    ranks::enter(|rank| {
        let (context, (members, channels, len)): (_, (Vec<usize>, usize, usize)) = start(rank)?;
        let device = match members[..] {
            [device] => device,
            _ => context.plugin().make_vdevice(&members)?,
        };
        let pairs =
            Result::<Vec<_>>::from_iter((0..channels).map(|_| context.pair(device, device)))?;
        let (source, target) = (Buffer::new(len)?, Buffer::new(len)?);
        let register = |pair: &(_, _)| {
            let (sender, receiver): &(plugin_loader::SendComm, plugin_loader::RecvComm) = pair;
            Ok((sender.register(&source)?, receiver.register(&target)?))
        };
        let regions = Result::<Vec<_>>::from_iter(pairs.iter().map(register))?;
        loads()?;
        for _ in 0..4 {
            let mut open = Vec::new();
            for (pair, (from, to)) in pairs.iter().zip(&regions) {
                for _ in 0..8 {
                    open.push((&*pair.1, wait(|| pair.1.irecv(&[(to.span(..), 0)]))?));
                }
                for _ in 0..8 {
                    open.push((&*pair.0, wait(|| pair.0.isend(from.span(..), 0))?));
                }
            }
            while !open.is_empty() {
                open.retain_mut(|(comm, request)| comm.test(request).unwrap().is_none());
            }
        }
        loads()
    });
    for (shape, variables, input) in [
        ("bond", "", (vec![0], 2, 32 << 10)),
        ("switches", "", (vec![0], 8, 1 << 20)),
        (
            "bond",
            "NCCL_IB_QPS_PER_CONNECTION=4",
            (vec![0], 4, 64 << 10),
        ),
        ("dual-port", "", (vec![0, 1], 2, 1 << 20)),
        ("dual-port", "", (vec![0, 1], 2, 64 << 10)),
    ] {
        let Some(both) = both(shape, variables, &input) else {
            break;
        };
        let [ours, theirs] = results::<Vec<[u64; 2]>>(both)?;
        let bytes = || ours.iter().map(|load| load[1]);
        let (least, most) = (bytes().min().unwrap(), bytes().max().unwrap());
        assert!(
            ours.len() >= theirs.len() && most <= least + least / 8,
            "{shape} {variables} {input:?}: {ours:?} against {theirs:?}"
        );
    }
    Ok(())
}

#[test]
fn a_small_message_does_not_wait_for_another_comms_bulk() -> Result<()> {
    ranks::enter(|rank| {
        let (context, ()) = start(rank)?;
        let (slow, quick) = (context.pair(0, 0)?, context.pair(0, 0)?);
        let (source, target) = (Buffer::new(2 << 20)?, Buffer::new(2 << 20)?);
        let (from, to) = (slow.0.register(&source)?, slow.1.register(&target)?);
        let small = (quick.0.register(&source)?, quick.1.register(&target)?);
        loads()?;
        stand_in().large_write_ms.store(3000, Relaxed);
        let mut receive = wait(|| slow.1.irecv(&[(to.span(1 << 20..), 0)]))?;
        let mut send = wait(|| slow.0.isend(from.span(1 << 20..), 0))?;
        let mut is_open = || {
            anyhow::Ok(slow.0.test(&mut send)?.is_none() && slow.1.test(&mut receive)?.is_none())
        };
        wait(|| Ok((is_open()? && loads()?.iter().any(|it| it[1] >= 1 << 20)).then_some(())))?;
        for len in [8, 8 << 10, 64 << 10] {
            transfer(&quick, small.0.span(..len), small.1.span(..len), || Ok(()))?;
        }
        rank.exit(is_open()?) as Result<bool>
    });
    if let Some(both) = both("switches", "", ()) {
        assert_eq!(results::<bool>(both)?, [true; 2]);
    }
    Ok(())
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// With `--release -- --nocapture` it also shows the CPU time of both ends, where the NIC costs none.
#[test]
fn a_message_takes_no_more_work_requests_and_doorbells_than_with_the_built_in() -> Result<()> {
    const SIZES: [usize; 3] = [8, 64 << 10, 1 << 20];
    const MESSAGES: u32 = if cfg!(debug_assertions) { 256 } else { 4096 };
    ranks::enter(|rank| {
        stand_in().free.store(1, Relaxed);
        let (context, ()) = start(rank)?;
        let pair = context.pair(0, 0)?;
        let (source, target) = (Buffer::new(1 << 20)?, Buffer::new(1 << 20)?);
        let (from, to) = (pair.0.register(&source)?, pair.1.register(&target)?);
        let counters = [
            &stand_in().sends,
            &stand_in().receives,
            &stand_in().doorbells,
        ];
        let round = |len| {
            let start = cpu_time();
            for _ in 0..MESSAGES {
                transfer(&pair, from.span(..len), to.span(..len), || Ok(()))?;
            }
            let [sends, receives, doorbells] = counters.map(|it| it.swap(0, Relaxed) as f64);
            let time = (cpu_time() - start).as_nanos() as f64;
            Ok([time, sends + receives, doorbells].map(|total| total / f64::from(MESSAGES)))
        };
        let median = |len| {
            let mut rounds = Result::<Vec<_>>::from_iter((0..7).map(|_| round(len)))?.split_off(2);
            rounds.sort_by(|a, b| a[0].total_cmp(&b[0]));
            Ok(rounds[2])
        };
        Result::<Vec<_>>::from_iter(SIZES.map(median))
    });
    for shape in ["switches", "bond"] {
        let Some(both) = both(shape, "", ()) else {
            break;
        };
        let [ours, theirs] = results::<Vec<[f64; 3]>>(both)?;
        for ((len, ours), theirs) in SIZES.iter().zip(ours).zip(theirs) {
            println!(
                "{shape}, {len} B: ns, requests, doorbells: {ours:.2?}, built-in {theirs:.2?}"
            );
            // Confirmations and credits take a write of their own once in some dozens of messages.
            ensure!((1..3).all(|at| (1.0..theirs[at] + 0.1).contains(&ours[at])));
        }
    }
    Ok(())
}

#[test]
fn both_carry_data_between_processes() -> Result<()> {
    ranks::enter(|rank| {
        let (context, ()) = start(rank)?;
        let (sender, receiver) = rank.ring(&context, 0)?;
        let buffer = Buffer::new(5 << 20)?;
        let (from, to) = (sender.register(&buffer)?, receiver.register(&buffer)?);
        for (seed, len) in (0..).zip([8, 5000, 100_000, 5 << 20]) {
            if rank.index() == 0 {
                buffer.fill(..len, seed);
                sender.send(from.span(..len), 0)?;
            } else {
                ensure!(receiver.recv(to.span(..), 0)? == len);
                buffer.verify(..len, seed)?;
            }
        }
        rank.barrier()
    });
    for source in [Some(Source::own()?), libnccl().map(Source::Ib)]
        .into_iter()
        .flatten()
    {
        let variables = format!("STAND_IN_WIRE={} NCCL_SOCKET_IFNAME=lo", std::process::id());
        hosts(2, "switches", &variables)
            .input((source, ()))
            .run::<()>()?;
    }
    Ok(())
}
