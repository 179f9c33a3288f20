//! A process that has the stand-in's NICs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::AtomicI64;
use std::{fs, mem};

use anyhow::{Context as _, Result, ensure};
use plugin_loader::ranks::Launch;
use plugin_loader::{Buffer, Context, Library, Plugin, RecvComm, SendComm, Source};

use crate::cc;
use crate::transfer::transfer;

/// The hosts that `make-host` knows.
pub const SHAPES: [&str; 7] = [
    "mixed",
    "switches",
    "dual-port",
    "bond",
    "virtual-functions",
    "grace",
    "data-direct",
];

/// The stand-ins, and a sysfs for each shape.
pub static ROOT: LazyLock<PathBuf> = LazyLock::new(|| build().expect("building the stand-in"));

fn build() -> Result<PathBuf> {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs-stand-in");
    let _ = fs::remove_dir_all(&root);
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/verbs_stand_in");
    for shape in SHAPES {
        let mut make = Command::new(tests.join("make-host"));
        ensure!(make.arg(shape).arg(root.join(shape)).status()?.success());
    }
    ensure!(
        Command::new(tests.join("make-library"))
            .arg(&root)
            .status()?
            .success()
    );
    cc::shared_library(&["gin/libcuda.c"], &root.join("libcuda.so.1"))?;
    Ok(root)
}

/// One rank of the calling test, with `NAME=VALUE` pairs that spaces separate.
pub fn host(variables: &str) -> Launch {
    shaped("mixed", variables)
}

/// The same on a host of another shape.
pub fn shaped(shape: &str, variables: &str) -> Launch {
    hosts(1, shape, variables)
}

pub fn hosts(count: usize, shape: &str, variables: &str) -> Launch {
    let launch = Launch::this_test(count)
        .env("LD_LIBRARY_PATH", &*ROOT)
        .env("SYSFS_PATH", ROOT.join(shape))
        .env("RUSTNET_TRANSPORT", "rdma");
    let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
    pairs.fold(launch, |launch, (name, value)| launch.env(name, value))
}

/// Runs `host`, and returns what the stand-in printed.
pub fn trace(host: &Launch) -> Result<String> {
    let mut group = host.spawn()?;
    group.wait::<()>()?;
    Ok(group.output(0))
}

pub fn assert_holds(trace: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| trace.contains(part)), "{trace}");
}

pub fn start() -> Result<Context> {
    Plugin::load(&Source::own()?, None)?.init()
}

/// One of the stand-in's functions for tests.
///
/// # Safety
/// `F` must be its type.
pub unsafe fn control<F>(name: &str) -> Result<F> {
    let library = Library::open(Path::new("libibverbs.so.1"))?;
    let symbol = library.symbol(name).context("not the stand-in")?;
    // SAFETY: promised by the caller, and the library is never unloaded.
    Ok(unsafe { mem::transmute_copy(&symbol) })
}

/// `struct controls` of library/stand_in.h.
#[repr(C)]
pub struct Controls {
    pub large_writes_fail: AtomicI64,
    pub reads_fail: AtomicI64,
    pub registrations_fail: AtomicI64,
    pub paused: AtomicI64,
    pub large_write_ms: AtomicI64,
    pub connect_ms: AtomicI64,
    pub free: AtomicI64,
    pub sends: AtomicI64,
    pub receives: AtomicI64,
    pub doorbells: AtomicI64,
    pub pairs_made: AtomicI64,
}

pub fn stand_in() -> &'static Controls {
    // SAFETY: that is its type.
    unsafe { control("stand_in") }.unwrap()
}

/// Sends checked messages of all kinds through host memory.
pub fn exercise(pair: &(SendComm, RecvComm)) -> Result<()> {
    let (source, target) = (Buffer::new(1 << 20)?, Buffer::new(1 << 20)?);
    let (from, to) = (pair.0.register(&source)?, pair.1.register(&target)?);
    for (seed, len) in (0..).zip([8, 5000, 100_000, 1 << 20, 1 << 17]) {
        source.fill(..len, seed);
        transfer(pair, from.span(..len), to.span(..len), || {
            target.verify(..len, seed)
        })?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Event {
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
}

/// Raises `event` on `mlx5_{nic}`.
pub fn raise(nic: i32, event: Event) -> Result<()> {
    // SAFETY: that is its type.
    unsafe { control::<extern "C" fn(i32, i32)>("stand_in_event")?(nic, event as i32) };
    Ok(())
}
