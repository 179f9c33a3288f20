//! examples/libfabric on the real libfabric. Each test names its provider, and stays on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use plugin_loader::ranks::{self, Launch, PARENT, Rank};
use plugin_loader::{Buffer, Library, Plugin, Source, logger};
use rustnet::metrics::Snapshot;

use super::vendor;
use crate::{Report, cc, machine, namespace::namespace, printed, repository, rustnet};

static LIBRARY: LazyLock<PathBuf> =
    LazyLock::new(|| vendor::build("libfabric", "libnccl_net_libfabric.so"));

/// `rustnet` with these words and the plugin, on a host of its own: the shm provider leaves the
/// memory of killed processes behind.
fn alone(provider: &str, words: &str) -> Command {
    let host = namespace("mount -t tmpfs none /dev/shm");
    let mut command = Command::new(&host[0]);
    command.args(&host[1..]).arg(env!("CARGO_BIN_EXE_rustnet"));
    command.args(words.split(' ')).arg(&*LIBRARY);
    command
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("FI_PROVIDER", provider);
    command
}

#[test]
fn it_is_under_700_lines() {
    assert!((1..700).contains(&vendor::lines("libfabric")));
}

#[test]
fn it_passes_every_case_on_shm() {
    let mut command = alone("shm", "check --strict --quick --time-scale 8 -j6");
    let _machine = machine();
    let report = Report::of(command.env("RUSTNET_TRANSPORT", "fabric"));
    assert_eq!((&*report.plugin, &*report.devices[0]), ("libfabric", "shm"));
    report.assert_passed(&[]);
}

#[test]
fn its_sockets_are_closed_on_exec() {
    let mut command = alone("tcp", "check --quick --time-scale 8 --only close/on-exec");
    Report::of(command.env("RUSTNET_TRANSPORT", "fabric")).assert_passed(&[]);
}

const FAULTY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/libfaulty-provider.so");
const SIZES: [usize; 4] = [1 << 20, 8, 40_000, 3000];
const MESSAGES: usize = 40;

/// Sends checked messages from rank 0 to rank 1, and sets `provider_fault` at rank 0 halfway.
/// Returns the counters and the last warning.
fn transfer(rank: &Rank) -> Result<(Snapshot, Option<String>)> {
    let (source, fault): (Source, i32) = rank.input()?;
    let context = Plugin::load(&source, None)?.init()?;
    let (send, recv) = rank.ring(&context, 0)?;
    let buffer = Buffer::new(SIZES[0])?;
    let (from, into) = (send.register(&buffer)?, recv.register(&buffer)?);
    for (seed, len) in (0..).zip(SIZES.into_iter().cycle().take(MESSAGES)) {
        if rank.index() == 1 {
            ensure!(recv.recv(into.span(..), 0)? == len);
            buffer.verify(..len, seed)?;
            continue;
        }
        if fault > 0 && seed == MESSAGES as u64 / 2 {
            let switch = Library::open(Path::new(FAULTY))?.symbol("provider_fault");
            // SAFETY: that is its type, and a preloaded library stays.
            unsafe { &*switch.context("no switch")?.cast::<AtomicI32>() }.store(fault, Relaxed);
        }
        buffer.fill(..len, seed);
        send.send(from.span(..len), 0)?;
    }
    rank.barrier()?;
    let seen = (
        rustnet::metrics::own().context("no counters")?,
        logger::last_warning(),
    );
    rank.send(PARENT, ())?;
    rank.recv::<()>(PARENT)?;
    Ok(seen)
}

/// Runs [`transfer`], and returns what each rank saw and what the commands `looks` said about the receiver.
fn run(
    fault: i32,
    variables: &[(&str, &str)],
    looks: &[&str],
) -> (Vec<(Snapshot, Option<String>)>, String) {
    let launch = Launch::this_test(2).input((Source::File(LIBRARY.clone()), fault));
    let launch = variables
        .iter()
        .fold(launch, |launch, (name, value)| launch.env(name, value));
    let mut group = launch.spawn().unwrap();
    (0..2).for_each(|rank| group.recv(rank).unwrap());
    let look = |words| {
        printed(
            rustnet(&format!("{words} --pid {}", group.pid(1)))
                .output()
                .unwrap(),
        )
    };
    let shown = looks.iter().map(look).collect();
    (0..2).for_each(|rank| group.send(rank, ()).unwrap());
    (group.wait().unwrap(), shown)
}

fn counter(snapshot: &Snapshot, name: &str) -> usize {
    snapshot
        .fabric
        .iter()
        .find(|it| it.name == name)
        .unwrap()
        .value as usize
}

#[test]
fn packets_that_overtake_are_put_in_order_and_the_commands_show_it() {
    ranks::enter(transfer);
    // Longer packets then take a round trip, and shorter ones pass them.
    let variables = [
        ("FI_PROVIDER", "tcp"),
        ("FI_OFI_RXM_BUFFER_SIZE", "8192"),
        ("FI_OFI_RXM_SAR_LIMIT", "0"),
    ];
    let (seen, shown) = run(0, &variables, &["top -i 0.05", "top --prometheus"]);
    let (snapshot, warning) = &seen[1];
    assert_eq!(
        (&*snapshot.peers[0].transport, warning),
        ("libfabric", &None)
    );
    assert!(counter(snapshot, "packets_out_of_order") > 0);
    assert_eq!(
        counter(snapshot, "tagged_bytes_received"),
        MESSAGES / SIZES.len() * SIZES[0]
    );
    for part in [
        "libfabric 0.1.0 lo provider_errors 0",
        r#"plugin_version="0.1.0""#,
        r#"device="lo",counter="endpoints_opened"} 1"#,
    ] {
        let shown = shown.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(shown.contains(part), "{shown}");
    }
}

#[test]
fn after_an_error_or_a_dead_endpoint_tcp_takes_over_and_nothing_is_lost() {
    ranks::enter(transfer);
    let sources = [
        "conformance/kit/faulty_provider.c",
        "-Wl,--no-as-needed",
        "-lfabric",
    ];
    cc::shared_library(&sources, Path::new(FAULTY)).unwrap();
    for fault in [1, 2] {
        let (seen, _) = run(
            fault,
            &[("FI_PROVIDER", "shm"), ("LD_PRELOAD", FAULTY)],
            &[],
        );
        let placed = counter(&seen[1].0, "tagged_bytes_received");
        assert_eq!(placed, MESSAGES / 2 / SIZES.len() * SIZES[0]);
        for (snapshot, warning) in seen {
            assert_eq!(snapshot.peers[0].transport, "tcp");
            let warning = warning.unwrap_or_default();
            assert!(
                warning.contains("TCP") && warning.contains("fi_endpoint"),
                "{warning}"
            );
        }
    }
}

#[test]
fn doctor_shows_its_release_settings_devices_and_findings() {
    let doctor = |command: &mut Command| {
        let text = printed(command.output().unwrap());
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let text = doctor(&mut alone("shm", "doctor --local"));
    for part in [
        "plugin libfabric 0.1.0",
        "transport fabric",
        "shm fabric - 10 Gbit/s",
        "FI_PROVIDER shm environment NCCL_LIBFABRIC_DEVICES all default",
        "warning: the shm provider joins only the ranks of one host",
    ] {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
    let text = doctor(alone("shm", "doctor --local").env("NCCL_LIBFABRIC_DEVICES", "efa"));
    assert!(
        text.contains("transport tcp") && text.contains("allows no device"),
        "{text}"
    );
}

#[test]
fn its_packages_leave_other_jobs_alone() {
    let work = tempfile::tempdir().unwrap();
    let mut script = Command::new(repository().join("tests/conformance/kit/install-plugin"));
    script
        .arg(&*LIBRARY)
        .arg("libfabric")
        .env("FI_PROVIDER", "shm");
    printed(script.current_dir(&work).output().unwrap());
}
