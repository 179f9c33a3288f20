//! What users are told about settings that do not do what they expect.

use std::fs;
use std::process::Command;

use anyhow::Result;
use plugin_loader::net::CUDA;
use plugin_loader::{logger, ranks};

use crate::host::{ROOT, assert_holds, host, shaped, start, trace};

/// The command on the mixed host, and what it prints.
fn rustnet(words: &str, variables: &[(&str, &str)]) -> Result<String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command
        .args(words.split(' '))
        .envs(variables.iter().copied());
    command
        .env("LD_LIBRARY_PATH", &*ROOT)
        .env("SYSFS_PATH", ROOT.join("mixed"));
    Ok(String::from_utf8(command.output()?.stdout)?)
}

#[test]
fn gin_does_not_leave_unencrypted_without_a_word() -> Result<()> {
    ranks::enter(|_| start().map(|_| logger::lines().iter().any(|it| it.text.contains("GIN"))));
    let key = tempfile::NamedTempFile::new()?;
    fs::write(&key, "0123456789abcdef0123456789abcdef")?;
    let key = key.path().to_str().unwrap();
    for (variables, warned) in [
        ("", true),
        ("RUSTNET_TRANSPORT=tcp", true),
        ("NCCL_GIN_TYPE=2", false),
        ("NCCL_GIN_TYPE=2 RUSTNET_GIN=off", true),
        ("NCCL_IB_DISABLE=1", false),
        ("RUSTNET_TRANSPORT=rdma", false),
    ] {
        let host = host(&format!(
            "RUSTNET_TRANSPORT=auto RUSTNET_KEY_FILE={key} {variables}"
        ));
        assert_eq!(host.run::<bool>()?, [warned], "{variables}");
    }
    let keyed = ("RUSTNET_KEY_FILE", key);
    assert_holds(&rustnet("doctor", &[keyed])?, &["NCCL_GIN_TYPE=2"]);
    assert_holds(&rustnet("env", &[keyed])?, &["NCCL_GIN_TYPE='2'"]);
    assert_holds(
        &rustnet("env", &[keyed, ("RUSTNET_GIN", "off")])?,
        &["NCCL_IB_DISABLE='1'"],
    );
    assert!(!rustnet("env", &[])?.contains("NCCL_GIN_TYPE"));
    Ok(())
}

#[test]
fn doctor_reads_no_rdma_setting_that_the_plugin_would_not() -> Result<()> {
    let variables = [("NCCL_IB_DISABLE", "1"), ("NCCL_IB_ADDR_RANGE", "wide")];
    let report = rustnet("doctor", &variables)?;
    assert!(
        report.contains("turned off by NCCL_IB_DISABLE") && !report.contains("not valid"),
        "{report}"
    );
    Ok(())
}

#[test]
fn a_port_that_shifts_nccls_numbers_and_settings_without_effect_are_named() -> Result<()> {
    ranks::enter(|_| {
        drop(start()?);
        logger::lines()
            .iter()
            .for_each(|line| println!("{}", line.text));
        Ok(())
    });
    let range = "NCCL_IB_ADDR_RANGE=127.0.1.0/24";
    assert_holds(
        &trace(&shaped("grace", range))?,
        &["mlx5_0 is active", "NCCL_GIN_TYPE=2"],
    );
    let ruled_out = trace(&shaped("grace", &format!("{range} NCCL_GIN_TYPE=2")))?;
    assert!(!ruled_out.contains("is active"), "{ruled_out}");

    let named = trace(&host(
        "NCCL_IB_USE_INLINE=1 NCCL_IB_RESILIENCY_PORT_FAILOVER=1 NCCL_IB_NEW=1 NCCL_IB_TC=3",
    ))?;
    let parts = [
        "USE_INLINE has no effect",
        "PORT_FAILOVER has no effect",
        "NCCL_IB_NEW has no effect",
    ];
    assert_holds(&named, &parts);
    assert!(!named.contains("NCCL_IB_TC has"), "{named}");
    Ok(())
}

#[test]
fn amds_driver_allows_gpu_memory_too() -> Result<()> {
    ranks::enter(|_| Ok(start()?.plugin().properties(0)?.pointer_support & CUDA != 0));
    let sysfs = tempfile::tempdir()?;
    for part in ["nics", "class"] {
        std::os::unix::fs::symlink(ROOT.join("bond").join(part), sysfs.path().join(part))?;
    }
    let offered = || host("").env("SYSFS_PATH", sysfs.path()).run::<bool>();
    assert_eq!(offered()?, [false]);
    fs::create_dir_all(sysfs.path().join("kernel/mm/memory_peers/amdkfd"))?;
    assert_eq!(offered()?, [true]);
    Ok(())
}

/// The command that docs/rdma.md gives to the first user.
#[test]
fn a_drill_breaks_queue_pairs_under_checked_traffic() -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    let words =
        "bench --only plugin --with RUSTNET_RDMA_DRILL=0.1 --measure bandwidth --sizes 8,64K";
    command
        .args(words.split(' '))
        .args(["--rounds", "1", "--time", "500"]);
    command
        .env("LD_LIBRARY_PATH", &*ROOT)
        .env("SYSFS_PATH", ROOT.join("switches"));
    command.env("STAND_IN_WIRE", format!("drill-{}", std::process::id()));
    let output = command
        .envs([("STAND_IN_QUIET", "1"), ("RUSTNET_TRANSPORT", "rdma")])
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && errors.contains("has broken a queue pair"),
        "{errors}"
    );
    Ok(())
}
