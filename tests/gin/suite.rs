//! The GIN cases of `rustnet check`: rustnet passes them, and each broken plugin fails its own.

use std::process::Command;

use anyhow::Result;
use plugin_loader::Source;

/// Runs `rustnet check`, and returns whether it passed, and its table.
fn check(arguments: &[&str], fault: &str) -> Result<(bool, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command
        .arg("check")
        .args(arguments)
        .args(["--strict", "--time-scale", "3"]);
    let output = command
        .env("REAL", Source::own()?.path())
        .env("FAULT", fault)
        .output()?;
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    Ok((output.status.success(), text.into()))
}

#[test]
fn an_rma_table_is_checked_too() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("rma.so");
    crate::cc::shared_library(&["-DAS_RMA", "gin/broken.c"], &path)?;
    // The fault is in the GIN table only, which NCCL would pass over.
    let arguments = [
        &path.to_string_lossy(),
        "--quick",
        "--only",
        "gin/signal-arithmetic",
    ];
    let (passed, table) = check(&arguments, "narrow_addition")?;
    assert!(passed, "{table}");
    Ok(())
}

#[test]
fn each_broken_plugin_is_caught_by_its_case() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("broken.so");
    crate::cc::shared_library(&["gin/broken.c"], &path)?;
    for (fault, case, symptom) in [
        ("overtaking", "gin/signal-order", "signal came before its"),
        (
            "increment_by_value",
            "gin/signal-arithmetic",
            "after an increment",
        ),
        (
            "narrow_addition",
            "gin/signal-arithmetic",
            "after adding 0x10000000000",
        ),
        ("short_put", "gin/put", "a put of 7 bytes"),
        ("short_get", "gin/get", "a get of 7 bytes"),
        ("done_at_once", "gin/source-reuse", "a put of"),
        (
            "never_deregisters",
            "gin/after-deregistration",
            "written afterwards",
        ),
        ("reads_its_argument", "gin/foreign-query", "NCCL's memory"),
        ("writes_device_handle", "gin/each-table", "signal 11"),
        ("refuses_when_busy", "gin/no-back-pressure", "no request"),
        ("two_handles", "gin/handles", "ginHandle is 0x8"),
        ("claims_gpu_memory", "gin/properties", "ptrSupport 3"),
    ] {
        let (passed, table) = check(&[&path.to_string_lossy(), "--quick", "--only", case], fault)?;
        let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(!passed && words.contains(symptom), "{fault}:\n{table}");
    }
    Ok(())
}
