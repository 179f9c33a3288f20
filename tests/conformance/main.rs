//! `rustnet check` and the loader under it, tested both ways; and our plugin under the suite. Also
//! `rustnet bench`, `run` and `env`.

mod bench;
mod broken;
mod callers;
#[path = "../support/cc.rs"]
mod cc;
mod command;
mod hosts;
mod kit;
mod loader;
#[path = "../support/namespace.rs"]
mod namespace;
mod select;
mod suite;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Deserialize;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// NCCL's own library, or a note that the test is skipped.
fn libnccl() -> Option<PathBuf> {
    let fallback = repository().join(".venv/libnccl.so.2");
    let path = env::var_os("LIBNCCL").map_or(fallback, PathBuf::from);
    if !path.exists() {
        let reason = "NCCL's library is missing: run `make test`, or set LIBNCCL";
        assert!(env::var_os("CI").is_none(), "{reason}");
        eprintln!("skipped: {reason}");
    }
    path.exists().then_some(path)
}

/// The command with these words, on loopback.
fn rustnet(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.args(words.split_whitespace());
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command
}

/// What a successful command printed.
fn printed(output: Output) -> String {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that a command failed with a message that holds `reason`.
fn assert_refused(output: Output, reason: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert!(errors.contains(reason), "{reason:?} is not in: {errors}");
}

/// `rustnet check` with these words.
fn check(words: &str) -> Command {
    rustnet(&format!("check {words}"))
}

/// Held by tests that keep every core busy, so that they do not starve each other's deadlines.
fn machine() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug, Deserialize)]
struct Report {
    plugin: String,
    abi: u8,
    devices: [String; 2],
    cases: Vec<Row>,
}

#[derive(Debug, Deserialize)]
struct Row {
    name: String,
    outcome: String,
    detail: String,
    output: String,
}

impl Report {
    fn of(command: &mut Command) -> Self {
        let Output { stdout, stderr, .. } = command.arg("--json").output().unwrap();
        serde_json::from_slice(&stdout)
            .unwrap_or_else(|_| panic!("no report: {}", String::from_utf8_lossy(&stderr)))
    }

    /// Every case must have passed, except that those whose names start with one of `skippable`
    /// may have been skipped.
    fn assert_passed(&self, skippable: &[&str]) {
        // A sanitizer's or an emulator's own memory would count as the plugin's.
        let instrumented = std::env::var_os("INSTRUMENTED").is_some();
        let excused = |row: &Row| {
            let memory = row.name.starts_with("scale/") && row.detail.contains(" KiB");
            (row.outcome == "skip" && skippable.iter().any(|name| row.name.starts_with(name)))
                || (row.outcome == "fail" && memory && instrumented)
        };
        let bad = self
            .cases
            .iter()
            .filter(|row| row.outcome != "pass" && !excused(row));
        let bad = bad.map(|row| {
            format!(
                "{} {}: {}\n{}",
                row.outcome, row.name, row.detail, row.output
            )
        });
        let bad: String = bad.collect();
        assert!(bad.is_empty(), "{} v{}:\n{bad}", self.plugin, self.abi);
        assert!(!self.cases.is_empty());
    }
}
