//! The command's flags and exit statuses.

use crate::{Facts, hold, printed, rustnet};

/// Each flag and whether it takes a value, and the words that it allows, from the short help.
fn flags(subcommand: &str) -> Facts {
    let (mut facts, mut subject) = (Facts::new(), String::new());
    for line in printed(&mut rustnet(&format!("{subcommand} -h"))).lines() {
        let head = line.trim_start().split("  ").next().unwrap();
        if head.starts_with('-') {
            let is_flag = |word: &&str| word.starts_with('-');
            let forms: &[&str] = match head.split(' ').find(|word| !is_flag(word)) {
                None => &[""],
                Some(value) if value.starts_with('[') => &["", " VALUE"],
                Some(_) => &[" VALUE"],
            };
            for flag in head.split(' ').take_while(is_flag) {
                subject = format!("{subcommand} {}", flag.trim_end_matches([',', '.']));
                facts.extend(forms.iter().map(|form| format!("{subject}{form}")));
            }
        } else if line.starts_with("  <") || line.starts_with("  [") {
            subject = subcommand.into();
            facts.insert(format!("{subject} ARGUMENT"));
        }
        if let Some((_, rest)) = line.split_once("[possible values: ") {
            let words = rest.split(']').next().unwrap().split(", ");
            facts.extend(words.map(|word| format!("{subject} {word}")));
        }
    }
    facts.iter().map(|fact| fact.trim().into()).collect()
}

#[test]
fn flags_of_every_subcommand() {
    let subcommands = " bench nccl run env check doctor top completions";
    hold("flags", &subcommands.split(' ').flat_map(flags).collect());
}

#[test]
fn the_names_of_the_cases_of_check() {
    let list = printed(&mut rustnet("check --list --json"));
    let list: serde_json::Value = serde_json::from_str(&list).unwrap();
    let cases = list.as_array().unwrap().iter();
    let names = cases.map(|case| case["name"].as_str().unwrap().into());
    hold("cases", &names.collect());
}

#[test]
fn exit_statuses() {
    let bench = "bench --only plugin --measure latency --sizes 8 --rounds 1 --time 1";
    for (words, transport, status) in [
        ("--version", "auto", 0),
        ("", "auto", 2),
        ("bench --no-such-flag", "auto", 2),
        (bench, "tcp", 0),
        (bench, "udp", 1),
        ("check --only devices/properties", "tcp", 0),
        ("check --only devices/properties", "udp", 1),
        ("check /no/such/plugin", "auto", 1),
        ("doctor --local", "tcp", 0),
        ("doctor --local", "udp", 1),
        ("nccl --nccl /no/such/library", "auto", 1),
        ("env", "auto", 0),
        ("env --plugin /no/such/plugin", "auto", 1),
        ("run -- true", "auto", 0),
        ("run -- timeout 0.01 sleep 9", "auto", 124),
        ("top --interval 0.1", "auto", 0),
        ("completions bash", "auto", 0),
    ] {
        let output = rustnet(words).env("RUSTNET_TRANSPORT", transport).output();
        let output = output.unwrap();
        assert_eq!(output.status.code(), Some(status), "{words}: {output:?}");
    }
}
