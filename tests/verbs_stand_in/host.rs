//! A process that has the stand-in's five NICs.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, mem};

use anyhow::{Context as _, Result};
use plugin_loader::ranks::Launch;
use plugin_loader::{Buffer, Context, Library, Plugin, RecvComm, SendComm, Source};

use crate::cc;
use crate::transfer::transfer;

/// The stand-ins, and a sysfs to go with them.
pub static ROOT: LazyLock<PathBuf> = LazyLock::new(|| build().expect("building the stand-in"));

fn build() -> Result<PathBuf> {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs-stand-in");
    let _ = fs::remove_dir_all(&root);
    fs::create_dir_all(root.join("module/nvidia_peermem"))?;
    let versions = "-Wl,--version-script=verbs_stand_in/versions.map";
    cc::shared_library(
        &["verbs_stand_in/verbs.c", versions],
        &root.join("libibverbs.so.1"),
    )?;
    cc::shared_library(&["gin/libcuda.c"], &root.join("libcuda.so.1"))?;
    let functions = ["c1:00.0", "c1:00.1", "1a:00.0", "e1:00.0", "f1:00.0"];
    for (index, function) in functions.iter().enumerate() {
        let pci = root.join(format!("devices/pci0000:00/0000:{function}"));
        let class = root.join(format!("class/infiniband/mlx5_{index}"));
        let types = class.join("ports/1/gid_attrs/types");
        fs::create_dir_all(&pci)?;
        fs::create_dir_all(&types)?;
        symlink("../../../bus/pci", pci.join("subsystem"))?;
        symlink(&pci, class.join("device"))?;
        for slot in [0, 1, 4, 5, 7] {
            let kind = ["IB/RoCE v1\n", "RoCE v2\n"][slot % 2];
            fs::write(types.join(slot.to_string()), kind)?;
        }
    }
    let rate = root.join("class/infiniband/mlx5_2/ports/1/rate");
    fs::write(rate, "800 Gb/sec (4X XDR)\n")?;
    Ok(root)
}

/// One rank of the calling test, with `NAME=VALUE` pairs that spaces separate.
pub fn host(variables: &str) -> Launch {
    let launch = Launch::this_test(1)
        .env("LD_LIBRARY_PATH", &*ROOT)
        .env("SYSFS_PATH", &*ROOT)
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
    // SAFETY: promised by the caller, and the plugin keeps the library open.
    Ok(unsafe { mem::transmute_copy(&symbol) })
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
