//! Devices and their properties.

use std::collections::HashSet;
use std::ffi::{CStr, c_char};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plugin_loader::net::{CUDA, DMABUF, HOST, Slot, max_members};
use plugin_loader::{Plugin, Properties};

use super::exchange;
use super::flow::Plan;
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Devices",
    cases: &[
        Case {
            name: "devices/properties",
            rule: "`getProperties` fills the struct of its own version and no more. Names are unique, host memory is supported, and the limits are in range.",
            consequence: "NCCL passes the struct uninitialised. It merges devices of one name, and fails set-up if `maxP2pBytes` is 0.",
            run: properties,
            ..Case::SOLO
        },
        Case {
            name: "devices/strings",
            rule: "`name` and `pciPath` stay valid and unchanged while the library is loaded.",
            consequence: "NCCL keeps the pointers, and builds its topology from freed or reused memory.",
            run: strings,
            ..Case::SOLO
        },
        Case {
            name: "devices/each",
            rule: "Every device that is offered can connect to itself, with `connect` and `accept` taking turns in one thread.",
            consequence: "NCCL may choose any device; its bootstrap and its GPUDirect probe connect from one thread, and hang.",
            run: each,
            ..Case::SOLO
        },
        Case {
            name: "devices/fused",
            rule: "If `makeVDevice` agrees, the device that it gives is counted, has a name of its own and its members' speed, and carries data.",
            consequence: "NCCL hides the members and uses only the fused device, so the host has no working NIC.",
            run: fused,
            ..Case::SOLO
        },
        Case {
            name: "devices/topology",
            level: Extra,
            rule: "Every field is written. No two devices share `guid` and `port`, `pciPath` exists, and an unknown rail or plane is -1, not 0.",
            consequence: "NCCL gives two NICs one bandwidth budget, or takes all for one rail, and uses fewer channels than it could.",
            run: topology,
            ..Case::SOLO
        },
        Case {
            name: "devices/out-of-range",
            level: Extra,
            rule: "A device number that does not exist is an error.",
            consequence: "A stale topology file makes the plugin read outside its device list.",
            run: out_of_range,
            ..Case::SOLO
        },
    ],
};

fn all(plugin: &Plugin) -> Result<Vec<Properties>> {
    (0..plugin.devices()?)
        .map(|device| plugin.properties(device))
        .collect()
}

fn properties(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let mut names = HashSet::new();
    for (index, device) in all(context.plugin())?.into_iter().enumerate() {
        sound(&device, trial.subject.version).with_context(|| format!("device {index}"))?;
        ensure!(
            names.insert(device.name.clone()),
            "two devices are named {:?}",
            device.name
        );
    }
    Ok(())
}

fn sound(device: &Properties, version: u8) -> Result<()> {
    // NCCL does not act on these, or its own transports leave them out in some release.
    const UNUSED: [&str; 6] = [
        "vProps.ndevs",
        "regIsGlobal",
        "netDeviceVersion",
        "maxCollBytes",
        "maxMultiRequestSize",
        "maxComms",
    ];
    let unset = device
        .unset
        .iter()
        .find(|name| !UNUSED.contains(&name.as_str()));
    if let Some(name) = unset {
        anyhow::bail!("{name} is not written");
    }
    ensure!(!device.name.is_empty(), "name is null or empty");
    let kinds = device.pointer_support;
    ensure!(
        kinds & HOST != 0 && kinds & !(HOST | CUDA | DMABUF) == 0,
        "ptrSupport is {kinds:#x}"
    );
    ensure!(device.max_recvs >= 1, "maxRecvs is {}", device.max_recvs);
    ensure!(device.latency >= 0.0, "latency is {}", device.latency);
    let (bytes, members) = (device.max_p2p_bytes, device.member_count);
    ensure!((1..=1 << 40).contains(&bytes), "maxP2pBytes is {bytes}");
    ensure!(
        (0..=max_members(version) as i32).contains(&members),
        "vProps.ndevs is {members}"
    );
    Ok(())
}

fn strings(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (plugin, mut kept) = (context.plugin(), Vec::new());
    // SAFETY: the plugin promises C strings that last; a crash here is the case's result.
    let read = |text: *const c_char| unsafe { CStr::from_ptr(text) }.to_owned();
    for device in 0..plugin.devices()? {
        // The two strings come first in every version.
        let mut raw = [std::ptr::null::<c_char>(); 64];
        // SAFETY: `raw` is aligned and larger than any version's struct.
        unsafe {
            plugin
                .table()
                .get_properties(device as i32, raw.as_mut_ptr().cast())
        }
        .check("getProperties")?;
        let texts = raw[..2].iter().filter(|text| !text.is_null());
        kept.extend(texts.map(|&text| (text, read(text))));
    }
    exchange(
        &context.pair(trial.device(), trial.device())?,
        &Plan::brief(),
    )?;
    plugin.init()?.finalize()?;
    for (text, was) in kept {
        ensure!(read(text) == was, "{was:?} has become {:?}", read(text));
    }
    Ok(())
}

fn each(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    for device in 0..context.plugin().devices()? {
        let what = format!("connecting device {device} to itself");
        let pair = trial.promptly(&what, || context.pair(device, device))?;
        exchange(&pair, &Plan::brief()).with_context(|| format!("device {device}"))?;
    }
    Ok(())
}

fn fused(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let plugin = context.plugin();
    trial.skip_unless(
        plugin.table().has(Slot::MakeVDevice),
        "it has no makeVDevice",
    )?;
    let before = all(plugin)?;
    // NCCL 2.24 to 2.26 also ask for groups of one.
    let groups = [&[0, 1][..], &[0]].into_iter();
    let made = groups
        .filter(|members| members.len() <= before.len())
        .find_map(|members| Some((members, plugin.make_vdevice(members).ok()?)));
    trial.skip_unless(made.is_some(), "it declines to fuse its devices")?;
    let (members, index) = made.context("skipped above")?;
    ensure!(
        index < plugin.devices()?,
        "devices does not count device {index}"
    );
    let device = plugin.properties(index)?;
    sound(&device, plugin.version())?;
    let taken = before.iter().any(|other| other.name == device.name);
    ensure!(
        members.len() == 1 || !taken,
        "it is named {:?} too",
        device.name
    );
    let speed: i32 = members.iter().map(|&member| before[member].speed).sum();
    ensure!(
        device.speed == speed,
        "its speed is {}, not {speed}",
        device.speed
    );
    trial.note(format!("made {}", device.name));
    exchange(
        &context.pair(index, index)?,
        &Plan::mixed(40, trial.size(4 << 20)),
    )
}

fn topology(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (devices, mut budgets) = (all(context.plugin())?, HashSet::new());
    for device in &devices {
        let name = &device.name;
        ensure!(
            device.unset.is_empty(),
            "{name} leaves {:?} unwritten",
            device.unset
        );
        ensure!(device.speed > 0, "{name} has speed {}", device.speed);
        ensure!(
            budgets.insert((device.guid, device.port)),
            "{name} repeats a guid and port"
        );
        if let Some(path) = &device.pci_path {
            ensure!(
                Path::new(path).exists(),
                "{name} has pciPath {path:?}, which does not exist"
            );
        }
    }
    let zeroed = devices.len() > 1 && devices.iter().all(|d| (d.rail, d.plane) == (0, 0));
    ensure!(!zeroed, "every device is on rail 0 and plane 0");
    Ok(())
}

fn out_of_range(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let count = context.plugin().devices()?;
    // The second is -1 as an `int`.
    for device in [count, usize::MAX, 1 << 20] {
        let number = device as i32;
        trial.rank.doing(format!("asking for device {number}"));
        ensure!(
            context.listen(device).is_err(),
            "listen accepts device {number}"
        );
        let properties = context.plugin().properties(device);
        ensure!(properties.is_err(), "getProperties accepts device {number}");
    }
    Ok(())
}
