//! What the file itself exports, needs and is called.

use std::process::Command;

use plugin_loader::ranks::{self, Launch};
use plugin_loader::usage::Usage;
use plugin_loader::{Plugin, Source, wait};

fn readelf(option: &str) -> String {
    let mut command = Command::new("readelf");
    command.args(["--wide", option]).env("LC_ALL", "C");
    let output = command.arg(Source::own().unwrap().path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_exports_nccls_tables_and_nothing_else() {
    let symbols = readelf("--dyn-syms");
    let rows = symbols
        .lines()
        .map(|line| line.split_whitespace().collect());
    let mut net = Vec::new();
    for row in rows.filter(|row: &Vec<_>| row.len() >= 8 && row[6].parse::<u32>().is_ok()) {
        if row[4] == "LOCAL" {
            continue;
        }
        let (size, kind, name) = (row[2], row[3], row[7]);
        let table = name.starts_with("nccl") && name.contains("Plugin_v") && kind == "OBJECT";
        assert!(table, "{name} is exported");
        if let Some(version) = name.strip_prefix("ncclNetPlugin_v") {
            net.push((version.parse().unwrap(), size.parse().unwrap()));
        }
    }
    net.sort();
    let sizes = [136, 152, 152, 160, 160, 176, 176];
    assert_eq!(net, (6..=12).zip(sizes).collect::<Vec<(u8, u8)>>());
}

#[test]
fn it_needs_only_the_c_runtime_and_answers_to_nccls_default_name() {
    let section = readelf("--dynamic");
    let values = |tag: &'static str| {
        let lines = section.lines().filter(move |line| line.contains(tag));
        lines.map(|line| line.split(['[', ']']).nth(1).unwrap())
    };
    let runtime = "libc.so libm.so libdl.so librt.so libpthread.so libgcc_s.so ld-linux";
    assert!(values("(NEEDED)").count() > 0);
    for needed in values("(NEEDED)") {
        let known = runtime.split(' ').any(|name| needed.starts_with(name));
        assert!(known, "it needs {needed}");
    }
    assert_eq!(values("(SONAME)").collect::<Vec<_>>(), ["libnccl-net.so"]);
    assert!(section.contains("NODELETE"), "{section}");
}

/// NCCL 2.28 and 2.29 forget the name that they were given when they unload a plugin.
#[test]
fn after_an_unload_the_default_name_finds_it_again_and_nothing_was_left() {
    ranks::enter(|_| {
        let mut source = Source::own()?;
        let mut idle = None;
        for _ in 0..20 {
            let plugin = Plugin::load(&source, None)?;
            assert_eq!(plugin.name(), "rustnet");
            let (first, second) = (plugin.init()?, plugin.init()?);
            first.listen(0)?.0.abandon();
            first.finalize()?;
            crate::exercise(&second, 0)?;
            second.finalize()?;
            source = Source::File("libnccl-net.so".into());

            // The kernel counts a thread for a moment after it has been joined.
            let held = || Usage::now().map(|usage| (usage.threads, usage.descriptors));
            let (threads, descriptors) = *idle.get_or_insert(held()?);
            wait(|| held().map(|now| (now.0 <= threads && now.1 <= descriptors).then_some(())))?;
        }
        Ok(())
    });
    Launch::this_test(1).run::<()>().unwrap();
}
