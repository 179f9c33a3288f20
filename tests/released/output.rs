//! What programs read: JSON and metrics.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use plugin_loader::Plugin;
use plugin_loader::ranks::{self, Launch};
use serde_json::Value;

use crate::{Facts, executable, hold, hold_if, library, printed, rustnet};

/// Adds the path and the type of everything in `value`.
fn walk(path: &str, value: &Value, facts: &mut Facts) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            (items.iter()).for_each(|item| walk(&format!("{path}[]"), item, facts));
            "array"
        }
        Value::Object(members) => {
            (members.iter()).for_each(|(key, item)| walk(&format!("{path}.{key}"), item, facts));
            "object"
        }
    };
    facts.insert(format!("{path} {kind}"));
}

/// Holds the keys and types of named documents. Which values are null depends on the host.
fn hold_json(name: &str, documents: &[(&str, String)]) {
    let mut facts = Facts::new();
    for (name, text) in documents {
        walk(name, &serde_json::from_str(text).expect(text), &mut facts);
    }
    hold_if(name, &facts, |line| {
        let (path, kind) = line.rsplit_once(' ').unwrap();
        let mut now = (facts.iter()).filter_map(|fact| fact.strip_prefix(path)?.strip_prefix(' '));
        now.any(|now| now == kind || now == "null" || kind == "null")
    });
}

#[test]
fn json_of_the_commands() {
    let stand_in = tempfile::tempdir().unwrap();
    for name in ["libcuda.so.1", "libnccl.so.2"] {
        let arguments = ["-O1", "-w", "-Wl,-Bsymbolic", "nccl/stand_in.c"];
        crate::cc::shared_library(&arguments, &stand_in.path().join(name)).unwrap();
    }
    let documents = [
        ("env", "env"),
        ("check", "check --only devices/properties"),
        ("check-list", "check --list"),
        (
            "bench",
            "bench --only plugin --sizes 64K --rounds 1 --time 1",
        ),
        ("doctor", "doctor --local --nccl libnccl.so.2"),
        ("nccl", "nccl --ranks 2 --only bootstrap"),
        ("nccl-compare", "nccl --compare --sizes 8 --rounds 1"),
    ];
    let documents = documents.map(|(name, words)| {
        let mut command = rustnet(&format!("{words} --json"));
        command.current_dir(&stand_in);
        for variable in ["LD_LIBRARY_PATH", "STAND_IN_DIR"] {
            command.env(variable, stand_in.path());
        }
        (name, printed(&mut command))
    });
    hold_json("json", &documents);
}

#[test]
fn json_of_doctor_between_hosts() {
    let both = r#""$0" doctor --listen 127.0.0.1 >/dev/null &
        "$0" doctor --connect 127.0.0.1 --json && wait $!"#;
    let prefix = crate::namespace::namespace("");
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]).args(["sh", "-c", both]);
    let text = printed(command.arg(executable()).env("NCCL_SOCKET_IFNAME", "lo"));
    let mut document: Value = serde_json::from_str(&text).unwrap();
    // The rest is held above, and depends on what is installed.
    document["hosts"].take();
    hold_json("json-hosts", &[("doctor", document.to_string())]);
}

/// Each metric's type, and each of its labels.
fn metrics(text: &str) -> Facts {
    let mut facts = Facts::new();
    for line in text.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            facts.insert(name_and_type.into());
        } else if let Some((name, labels)) = line.split_once('{') {
            let labels = labels
                .split("\",")
                .filter_map(|label| label.split_once('='));
            facts.extend(labels.map(|(label, _)| format!("{name} {label}=")));
        }
    }
    facts
}

#[test]
fn counters_from_top_and_over_http() {
    ranks::enter(|_| {
        let context = Plugin::load(&library(), None)?.init()?;
        let _pair = context.pair(0, 0)?;
        let top = |format| printed(Command::new(executable()).args(["top", "-i", "0.1", format]));
        let get = |path| {
            let (mut stream, mut reply) = (TcpStream::connect("127.0.0.1:9480")?, String::new());
            stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
            stream.read_to_string(&mut reply)?;
            anyhow::Ok(reply.split_once("\r\n\r\n").unwrap().1.to_owned())
        };
        // The round trip is known only after a while.
        let measured = |text: &String| text.contains("rustnet_round_trip_seconds{");
        let scraped = plugin_loader::wait(|| Ok(Some(get("/metrics")?).filter(measured)))?;
        let json = get("/metrics.json")?;
        Ok([scraped, top("--prometheus"), json, top("--json")])
    });
    let launch = Launch::this_test(1).prefix(0, crate::namespace::namespace(""));
    let launch = launch.env("RUSTNET_METRICS_LISTEN", "9480");
    let launch = (launch.env("SLURM_JOB_ID", "1").env("RANK", "0")).env("POD_NAME", "pod");
    let [scraped, listed, json, top] = launch.run::<[String; 4]>().unwrap().remove(0);
    hold("metrics", &metrics(&scraped));
    hold("metrics", &metrics(&listed));
    hold_json("json-counters", &[("http", json), ("top", top)]);
}
