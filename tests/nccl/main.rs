//! `rustnet nccl` without a GPU: over a stand-in for CUDA and NCCL, it must pass what is right,
//! catch what is wrong, and say what is missing. `make test-gpu` runs it over the real ones.

mod links;

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use serde_json::Value;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

/// A directory with both libraries.
static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nccl-stand-in");
    fs::create_dir_all(&directory).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/nccl/stand_in.c");
    for name in ["libcuda.so.1", "libnccl.so.2"] {
        // Renamed into place, since other test processes may be using the last one.
        let draft = tempfile::NamedTempFile::new_in(&directory).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", source, "-o"]);
        assert!(cc.arg(draft.path()).status().unwrap().success());
        draft.persist(directory.join(name)).unwrap();
    }
    directory
});

/// The working directory of one test.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// `rustnet nccl` with these words, where neither Python nor a launcher is in sight.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
        command.arg("nccl").args(words.split_whitespace());
        command
            .current_dir(&self.0)
            .env_clear()
            .env("PATH", "/none");
        command.env("LD_LIBRARY_PATH", &*STAND_IN);
        command.env("STAND_IN_DIR", self.0.path());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The outputs of `count` processes that are started as `mpirun` would.
    fn launch(
        &self,
        count: usize,
        words: &str,
        adjust: impl Fn(usize, &mut Command),
    ) -> Vec<Output> {
        // Bound but not listening, it keeps the port for rank 0 and from other tests.
        let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        reserved.set_reuse_address(true).unwrap();
        let any = SocketAddr::from(([127, 0, 0, 1], 0));
        reserved.bind(&any.into()).unwrap();
        let address = reserved.local_addr().unwrap().as_socket().unwrap();
        let words = format!("{words} --rendezvous {address}");
        let start = |rank: usize| {
            let mut command = self.command(&words);
            command.env("OMPI_COMM_WORLD_RANK", rank.to_string());
            command.env("OMPI_COMM_WORLD_SIZE", count.to_string());
            adjust(rank, &mut command);
            command.spawn().unwrap()
        };
        let children: Vec<_> = (0..count).map(start).collect();
        let outputs = children.into_iter().map(|child| child.wait_with_output());
        outputs.map(Result::unwrap).collect()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

fn report(output: &Output) -> Value {
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    assert_eq!(
        report["passed"],
        output.status.success(),
        "{}",
        text(output)
    );
    report
}

/// The name and error of each check that failed.
fn failures(output: &Output) -> Vec<(String, String)> {
    let report = report(output);
    let checks = report["checks"].as_array().unwrap().iter();
    let failure = |c: &Value| Some((c["name"].as_str()?.into(), c["error"].as_str()?.into()));
    checks.filter_map(failure).collect()
}

fn assert_refused(command: &mut Command, reasons: &[&str]) {
    let output = command.output().unwrap();
    let text = text(&output);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{text}");
    assert!(reasons.iter().all(|reason| text.contains(reason)), "{text}");
}

#[test]
fn every_check_passes_with_each_rank_as_a_host() {
    let host = Host::new();
    let output = host
        .command("--ranks 3 --json --logs logs")
        .output()
        .unwrap();
    assert_eq!(failures(&output), []);
    let report = report(&output);
    assert_eq!(report["nccl"], "2.99.1");
    assert_eq!(report["checks"].as_array().unwrap().len(), 20);
    let log = host.read("logs/3ranks-bootstrap-try1-rank2.log");
    let settings = "NCCL_HOSTID=host2\nNCCL_SOCKET_IFNAME=lo\nNCCL_OOB_NET_ENABLE=1\n";
    assert!(log.contains(settings) && !log.contains("CUDA_"), "{log}");
}

#[test]
fn one_wrong_bit_fails_its_check_and_no_other() {
    let host = Host::new();
    let mut command = host.command("--ranks 2 --only operations --json");
    let failures = failures(&command.env("STAND_IN_FAULT", "wrong").output().unwrap());
    let [(name, error)] = &failures[..] else {
        panic!("{failures:?}");
    };
    assert_eq!(name, "operations: broadcast");
    assert!(error.starts_with("rank 1 failed: wrong data"), "{error}");
    assert!(error.contains("element 1500006 "), "{error}");
}

#[test]
fn a_crash_is_reported_with_the_last_warning() {
    let host = Host::new();
    let mut command = host.command("--ranks 2 --only operations");
    let reasons = ["rank 1 died of signal 6", "NCCL WARN the last words"];
    assert_refused(command.env("STAND_IN_FAULT", "crash"), &reasons);
}

#[test]
fn a_hang_ends_at_the_time_out() {
    let host = Host::new();
    let mut command = host.command("--ranks 2 --only operations --timeout 1");
    assert_refused(
        command.env("STAND_IN_FAULT", "hang"),
        &["was stuck after 1s"],
    );
}

#[test]
fn falling_back_fails_even_if_only_one_rank_does_it_later() {
    for fault in ["fall-back", "forget"] {
        let host = Host::new();
        let mut command = host.command("--ranks 2 --only operations");
        let reason = "NCCL fell back to Socket instead of using rustnet";
        assert_refused(command.env("STAND_IN_FAULT", fault), &[reason]);
    }
}

#[test]
fn resets_never_pass_without_being_made_or_risk_other_sockets() {
    let host = Host::new();
    let mut command = host.command("--ranks 2 --only resets");
    command.env("RUSTNET_PORT_RANGE", "1024-65535");
    assert_refused(&mut command, &["set RUSTNET_PORT_RANGE to a range outside"]);
    command.env_remove("RUSTNET_PORT_RANGE");
    assert_refused(&mut command, &["found no connection to reset"]);
}

#[test]
fn what_is_missing_is_named_with_its_remedy() {
    let host = Host::new();
    // The loader stops at a file that is no library, so a real driver stays hidden too.
    fs::write(host.0.path().join("libcuda.so.1"), "").unwrap();
    let mut command = host.command("--nccl absent");
    command.env("LD_LIBRARY_PATH", host.0.path());
    let reasons = [
        "no NVIDIA driver",
        "need no GPU",
        "no libnccl.so.2 at absent",
    ];
    assert_refused(&mut command, &reasons);
    let mut command = host.command("");
    assert_refused(command.env("STAND_IN_FAULT", "no-gpu"), &["nvidia-smi"]);
    for (words, reason) in [
        ("--nccl libcuda.so.1", "is not NCCL 2.18 or later"),
        ("absent.so", "cannot load absent.so"),
        ("--ranks 1", "2..=16"),
        ("--sizes 8", "--compare"),
        ("--compare --sizes 2G", "from 4 to 1G"),
        ("--compare --also 4", "is not NAME=VALUE"),
    ] {
        assert_refused(&mut host.command(words), &[reason]);
    }
}

#[test]
fn under_a_launcher_each_process_is_a_rank_and_the_first_reports() {
    let outputs = Host::new().launch(3, "--only bootstrap --json", |_, _| {});
    assert_eq!(failures(&outputs[0]), []);
    assert_eq!(report(&outputs[0])["checks"][0]["ranks"], 3);
    for output in &outputs[1..] {
        assert!(output.status.success() && text(output).is_empty());
    }
}

#[test]
fn under_a_launcher_all_learn_which_rank_is_at_fault() {
    for (fault, reason) in [
        ("no-gpu", "NCCL needs a GPU"),
        ("fall-back", "NCCL fell back"),
    ] {
        let outputs = Host::new().launch(2, "--only bootstrap", |rank, command| {
            command.env("STAND_IN_FAULT", ["", fault][rank]);
        });
        assert!(outputs.iter().all(|output| output.status.code() == Some(1)));
        let text = text(&outputs[0]);
        assert!(text.contains(&format!("at rank 1: {reason}")), "{text}");
    }
}

#[test]
fn a_comparison_gives_ratios_and_a_plot_from_clean_settings() {
    let host = Host::new();
    let mut command = host.command("--compare --sizes 64K,8 --rounds 2 --json --logs .");
    command.args(["--also", "NCCL_MIN_NCHANNELS=3"]);
    let report = report(&command.env("NCCL_MIN_NCHANNELS", "7").output().unwrap());
    assert_eq!(report["passed"], true);
    let rows = report["comparisons"][0]["rows"].as_array().unwrap();
    let bytes: Vec<_> = rows.iter().map(|row| &row["bytes"]).collect();
    assert_eq!(bytes, [8, 65536, 8, 65536]);
    for row in rows {
        let time = |figure: &Value| figure["microseconds"].as_f64().unwrap();
        let variant = &row["plugins"][1];
        assert_eq!(variant["samples"].as_array().unwrap().len(), 2);
        assert!(time(&row["tuned"]) <= time(&row["defaults"]));
        let ratio = variant["against_tuned"].as_f64().unwrap();
        assert!((ratio * time(variant) / time(&row["tuned"]) - 1.0).abs() < 1e-9);
    }
    assert!(host.read("rustnet-nccl.svg").contains("Socket, tuned"));
    let log = |n: usize| host.read(&format!("2ranks-contender{n}-rank0.log"));
    assert!(log(0).contains("NCCL_HOSTID=host0") && log(0).contains("NCCL_HOSTID=host1"));
    assert!(log(0).contains("MAX_CONNECTIONS=32\nCUDA_DEVICE_MAX_COPY_CONNECTIONS=2\n"));
    assert!(log(1).contains("NCCL_MIN_NCHANNELS=3"));
    assert!(log(2).contains("network Socket") && !log(2).contains("NCHANNELS"));
    assert_eq!(report["data"], "noise");
    assert!((0..3).all(|n| !log(n).contains("sent a constant")));
}

#[test]
fn a_comparison_sends_the_kind_of_data_that_is_asked_for_and_checks_it() {
    let host = Host::new();
    fs::write(
        host.0.path().join("tensors"),
        (0..=250).collect::<Vec<u8>>(),
    )
    .unwrap();
    let command = |data: &str| {
        let words = "--compare --contenders plugin --sizes 64K --rounds 1 --json --logs .";
        host.command(&format!("{words} --data {data}"))
    };
    for data in ["zeros", "tensors"] {
        let report = report(&command(data).output().unwrap());
        assert!(
            report["passed"] == true && report["data"] == data,
            "{report}"
        );
        let log = host.read("2ranks-contender0-rank0.log");
        assert_eq!(log.contains("sent a constant"), data == "zeros");
    }
    let mut spoilt = command("tensors");
    assert_refused(
        spoilt.env("STAND_IN_FAULT", "wrong-receive"),
        &["wrong data"],
    );
}
