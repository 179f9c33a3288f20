//! The benchmarks in scripts/, and the testbed under them. A link can only be slower than it was
//! asked to be, so nothing here fails on a busy machine.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::{Host, STAND_IN, text};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

impl Host {
    /// A benchmark of the checkout at `root`, with the stand-in for NCCL.
    fn script(&self, root: impl AsRef<Path>, words: &str) -> Command {
        let mut words = words.split_whitespace();
        let name = words.next().unwrap();
        let mut command = Command::new(root.as_ref().join("scripts").join(name));
        command
            .args(words)
            .args(["--rounds", "1", "--json", "report"]);
        command
            .current_dir(&self.0)
            .env("STAND_IN_DIR", self.0.path());
        command.env("COMMAND", env!("CARGO_BIN_EXE_rustnet"));
        command.env("LIBNCCL", "none");
        command
    }

    fn outcome(&self, command: &mut Command, success: bool) -> (Value, String) {
        let output = command.output().unwrap();
        assert_eq!(output.status.success(), success, "{}", text(&output));
        (
            serde_json::from_str(&self.read("report")).unwrap(),
            text(&output),
        )
    }
}

/// Runs Python in which `bed` is the testbed that `arguments` describe.
fn in_testbed(arguments: &str, body: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("program.py");
    let body = body.replace('\n', "\n        ");
    let source = format!(
        "from testbed import *\ndef body():\n    with Testbed({arguments}) as bed:\n        \
         {body}\n    return True\nmain(body)"
    );
    fs::write(&program, source).unwrap();
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", format!("{ROOT}/scripts"));
    python.env("COMMAND", env!("CARGO_BIN_EXE_rustnet"));
    python.arg(program).output().unwrap()
}

fn json_of(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(output)))
}

#[test]
fn no_network_carries_more_than_its_rate_and_each_says_what_it_sent() {
    let host = Host::new();
    let mut command = host.script(ROOT, "bench-networks far-lossy loaded --sizes 16K");
    command.env("MBIT", "80").env("TIME", "50");
    let (report, text) = host.outcome(&mut command, true);
    let far = &report[0]["results"][0]["figures"][0];
    assert!(far["median"].as_f64().unwrap() < 0.0105, "{text}");
    assert_eq!(report[1]["results"][0]["measure"], "loaded");
    assert!(text.contains("messages of 16 KiB, noise"), "{text}");
}

#[test]
fn senders_share_the_port_of_their_receiver() {
    let output = in_testbed(
        "Link(80), hosts=4",
        "words = 'bench --json --measure bandwidth --sizes 16K --rounds 1 --time 100'.split()\n\
         print(json.dumps(bed.report([rustnet(), *words], '10.99.0.1', 120)))",
    );
    let report = json_of(&output);
    assert_eq!(report["hosts"].as_array().unwrap().len(), 4);
    let total = report["results"][0]["figures"][0]["median"].as_f64();
    assert!(total.unwrap() < 0.02, "{report}");
}

#[test]
fn a_flow_keeps_to_its_cap() {
    let output = in_testbed(
        "Link(1000, flow_mbit=8)",
        "words = 'bench --json --only bare --measure latency --sizes 64K --rounds 1'.split()\n\
         print(json.dumps(bed.report([rustnet(), *words], '10.99.0.1', 120)))",
    );
    // 64 KiB take 65 ms, less what a full bucket lets pass.
    let microseconds = json_of(&output)["results"][0]["figures"][0]["median"].as_f64();
    assert!(microseconds.unwrap() > 20_000.0, "{}", text(&output));
}

#[test]
fn doctor_names_the_option_for_a_long_round_trip_until_it_is_used() {
    let output = in_testbed(
        "Link(100, round_trip_ms=6)",
        "doctor = [rustnet(), 'doctor', '--json', '--timeout', '10']\n\
         run = [rustnet(), 'run', '--round-trip', '6ms', '--']\n\
         print(json.dumps([bed.report(c, '10.98.0.1', 120) for c in (doctor, run + doctor)]))",
    );
    let reports = json_of(&output);
    let least = reports[0]["links"][0]["least_round_trip_seconds"].as_f64();
    assert!(least.unwrap() >= 0.006, "{reports}");
    let line = format!("rustnet run --round-trip {:.0}ms --", least.unwrap() * 1e3);
    assert!(reports[0].to_string().contains(&line), "{reports}");
    assert!(
        !reports[1].to_string().contains("--round-trip"),
        "{reports}"
    );
}

#[test]
fn a_testbed_whose_owner_is_killed_leaves_no_process() {
    // Each of its processes holds the pipe of standard error, which is read to its end.
    let output = in_testbed(
        "Link(100, round_trip_ms=1)",
        "ranks = bed.launch(['sh', '-c', 'echo; exec sleep 1d'], {}, '', stdout=subprocess.PIPE)\n\
         print(sum(len(rank.stdout.readline()) for rank in ranks))\n\
         __import__('shutil').rmtree(bed.scratch)\n\
         os.kill(os.getpid(), signal.SIGKILL)",
    );
    assert_eq!((output.status.code(), text(&output)), (None, "2\n".into()));
}

#[test]
fn nccl_over_links_gives_ratios_the_wire_and_memory_though_a_contender_fails() {
    let host = Host::new();
    let words = "bench-nccl --round-trips 20 --sizes 64K --repeats 1 --buffers plugin \
                 --with STAND_IN_FAULT=fall-back";
    let mut command = host.script(ROOT, words);
    command
        .env("LIBNCCL", &*STAND_IN)
        .env("LD_LIBRARY_PATH", &*STAND_IN);
    let (report, text) = host.outcome(&mut command, false);
    assert!(text.contains("STAND_IN_FAULT=fall-back failed"), "{text}");
    let memory = report[0]["memory"].as_array().unwrap().iter();
    let memory: Vec<_> = memory.map(|entry| &entry["gpu_bytes"]).collect();
    assert_eq!(memory, [4 << 20, 32 << 20, 4 << 20]);
    for (nth, wire) in [20.055, 10.027].into_iter().enumerate() {
        let row = &report[0]["rows"][nth];
        assert!(
            (row["wire_ms"].as_f64().unwrap() - wire).abs() < 0.001,
            "{row}"
        );
        let of = |name: &str, field: &str| row["figures"][name][field].as_f64().unwrap();
        let better = of("Socket", "ms").min(of("Socket, tuned", "ms"));
        for name in ["rustnet", "with --round-trip"] {
            let ratio = of(name, "over_better_socket");
            assert!(
                (ratio * of(name, "ms") / better - 1.0).abs() < 1e-9,
                "{row}"
            );
        }
    }
}

#[test]
fn pytorch_over_links_fails_if_losses_differ_and_outlives_a_contender() {
    let host = Host::new();
    let (root, job) = (host.0.path(), host.0.path().join("examples/pytorch"));
    let mut copy = Command::new("cp");
    assert!(
        copy.arg("-r")
            .arg(format!("{ROOT}/scripts"))
            .arg(root)
            .status()
            .unwrap()
            .success()
    );
    fs::create_dir_all(&job).unwrap();
    fs::write(job.join("timed.py"), include_str!("job_stand_in.py")).unwrap();
    fs::write(root.join("weights"), "").unwrap();
    let run = |more: &str, success| {
        let words = format!("bench-pytorch --state weights --jobs DDP --only plugin,tuned {more}");
        host.outcome(&mut host.script(root, &words), success)
    };

    let (report, text) = run("--gbit 10,5", true);
    assert!(text.contains("the same, bit for bit"), "{text}");
    let row = &report["links"][1]["rows"][0];
    assert_eq!(row["wire_ms"].as_f64().unwrap().round(), 1673.0);
    assert_eq!(row["figures"]["rustnet"]["samples"], json!([250.0, 250.0]));
    assert_eq!(row["figures"]["rustnet"]["over_better_socket"], 2.0);

    let (report, text) = run("--with LOSS=2 --with DIE=time", false);
    assert!(text.contains("THE CONTENDERS DIFFER"), "{text}");
    assert!(
        text.contains("DIE=time failed") && text.contains("last words"),
        "{text}"
    );
    assert_eq!(report["verdicts"].as_object().unwrap().len(), 3);
}
