//! The example crates, built as an outsider would build them.

mod libfabric;
mod package;
mod vendor;

use std::ffi::{CStr, c_char};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use object::Object;
use plugin_loader::ranks::{self, Launch, Rank};
use plugin_loader::{Buffer, Library, Plugin, Source, logger};

use crate::{Report, check, machine};

fn shm() -> PathBuf {
    vendor::build("shm-fabric", "libnccl_net_shm.so")
}

/// Each exported symbol, and the name in the table that it stands for.
fn tables(path: &Path) -> Vec<(String, String)> {
    let (bytes, library) = (fs::read(path).unwrap(), Library::open(path).unwrap());
    let exports = object::File::parse(&*bytes).unwrap().exports().unwrap();
    let table = |export: &object::Export| {
        let symbol = String::from_utf8_lossy(export.name()).into_owned();
        assert!(symbol.starts_with("nccl"), "{symbol} is exported");
        // SAFETY: every table of NCCL's starts with its name.
        let name =
            unsafe { CStr::from_ptr(*library.symbol(&symbol).unwrap().cast::<*const c_char>()) };
        (symbol, name.to_string_lossy().into_owned())
    };
    let mut tables: Vec<_> = exports
        .iter()
        .filter(|it| it.name() != b"rustnetDescribe_v1")
        .map(table)
        .collect();
    tables.sort();
    tables
}

#[test]
fn the_fabric_is_under_400_lines() {
    assert!((1..400).contains(&vendor::lines("shm-fabric")));
}

#[test]
fn the_fabric_exports_every_table_under_its_own_name() {
    // It was built beside rustnet's own library, which must have kept its tables.
    let library = shm();
    let mut expected = tables(Source::own().unwrap().path());
    assert!(expected.len() >= 7, "{expected:?}");
    for (_, name) in &mut expected {
        *name = name.replace("rustnet", "shm");
    }
    assert_eq!(tables(&library), expected);
}

#[test]
fn the_fabric_passes_every_case() {
    let library = shm();
    let _machine = machine();
    let mut command = check("--quick --time-scale 8 -j6");
    // A fall-back to TCP is an error.
    let report = Report::of(command.arg(library).env("RUSTNET_TRANSPORT", "fabric"));
    assert_eq!((&*report.plugin, &*report.devices[0]), ("shm", "shm0"));
    report.assert_passed(&[]);
}

const MESSAGE: usize = 1 << 20;
const MESSAGES: usize = 20;

/// This process's rings. See `Header` in the example's ring.rs.
fn rings() -> Result<Vec<File>> {
    let paths = fs::read_dir("/proc/self/fd")?
        .flatten()
        .map(|entry| entry.path());
    let is_ring = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().contains("shm-fabric-"))
    };
    let paths: Vec<_> = paths.filter(is_ring).collect();
    Ok(paths
        .iter()
        .flat_map(|path| File::options().read(true).write(true).open(path))
        .collect())
}

/// Sends checked messages from rank 0 to rank 1, calling `halfway` on the way. Returns the most
/// bytes that any ring of this process has carried, and the last warning.
fn transfer(rank: &Rank, halfway: fn() -> Result<()>) -> Result<(usize, Option<String>)> {
    let context = Plugin::load(&rank.input()?, None)?.init()?;
    let (send, recv) = rank.ring(&context, 0)?;
    let buffer = Buffer::new(MESSAGE)?;
    let (from, into) = (send.register(&buffer)?, recv.register(&buffer)?);
    for seed in 0..MESSAGES as u64 {
        if rank.index() == 0 {
            buffer.fill(.., seed);
            send.send(from.span(..), 0)?;
            continue;
        }
        ensure!(recv.recv(into.span(..), 0)? == MESSAGE);
        buffer.verify(.., seed)?;
        if seed == MESSAGES as u64 / 2 {
            halfway()?;
        }
    }
    let mut most = 0;
    for ring in rings()? {
        let mut written = [0; 8];
        ring.read_exact_at(&mut written, 0)?;
        most = most.max(usize::from_ne_bytes(written));
    }
    let warning = logger::last_warning();
    rank.barrier()?;
    Ok((most, warning))
}

fn two_ranks() -> Launch {
    Launch::this_test(2).input(Source::File(shm()))
}

#[test]
fn data_crosses_the_fabric() {
    ranks::enter(|rank| transfer(rank, || Ok(())));
    // An odd size makes every part of a frame meet the ring's end.
    let launch = two_ranks().env("NCCL_SHM_FABRIC_KIB", "67");
    for (carried, warning) in launch.run::<(usize, Option<String>)>().unwrap() {
        assert!(carried >= MESSAGES * MESSAGE, "only {carried} bytes");
        assert_eq!(warning, None);
    }
}

#[test]
fn a_failed_link_of_the_fabric_is_replaced() {
    let close_rings = || {
        Ok(rings()?
            .iter()
            .try_for_each(|ring| ring.write_all_at(&[1], 256))?)
    };
    ranks::enter(|rank| transfer(rank, close_rings));
    let launch = two_ranks().env("RUSTNET_TRANSPORT", "fabric");
    for (carried, _) in launch.run::<(usize, Option<String>)>().unwrap() {
        // A new ring carried the second part.
        assert!(
            (MESSAGE..MESSAGES * MESSAGE).contains(&carried),
            "{carried} bytes"
        );
    }
}

#[test]
fn a_peer_beyond_the_fabric_is_reached_over_tcp() {
    ranks::enter(|rank| transfer(rank, || Ok(())));
    // Neither can find the other's rings by its process id.
    let container = [
        "unshare",
        "--map-root-user",
        "--pid",
        "--fork",
        "--mount-proc",
    ];
    for (carried, warning) in two_ranks()
        .prefix(1, container)
        .run::<(usize, Option<String>)>()
        .unwrap()
    {
        let warning = warning.unwrap_or_default();
        assert!(carried < MESSAGE, "{carried} bytes");
        assert!(
            warning.contains("TCP") && warning.contains("peer's ring"),
            "{warning}"
        );
    }
}

#[test]
fn our_transports_take_a_vendors_defaults() {
    ranks::enter(|rank| {
        let context = Plugin::load(&rank.input()?, None)?.init()?;
        let _pair = context.pair(0, 0)?;
        let sockets = (3..100).filter_map(|number| {
            // SAFETY: the number is only asked for an option, which fails if it is no socket.
            let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
            socket2::SockRef::from(&descriptor).tos_v4().ok()
        });
        Ok((context.plugin().properties(0)?, sockets.max()))
    });
    let library = package::own_defaults();
    let launch = Launch::this_test(1).input(Source::File(library.clone()));
    let results = launch
        .env("NCCL_IB_DISABLE", "1")
        .run::<(plugin_loader::Properties, u32)>();
    let (device, class) = &results.unwrap()[0];
    assert_eq!(
        (&*device.name, device.speed, device.plane, *class),
        ("lo", 200_000, 0, 104)
    );
    let report = Report::of(check("--quick --time-scale 4 --only transfer/sizes").arg(library));
    assert_eq!(report.plugin, "acme");
    report.assert_passed(&[]);
}
