//! `rustnet doctor` on a host with RDMA ports.

use std::process::Command;

use serde_json::{Value, json};

use crate::host::ROOT;

#[test]
fn doctor_lists_each_port_and_a_low_memlock_limit() {
    // In a user namespace not even root is exempt from the limit.
    let output = Command::new("unshare")
        .args(["-r", "prlimit", "--memlock=1048576"])
        .args([env!("CARGO_BIN_EXE_rustnet"), "doctor", "--json"])
        .envs([
            ("LD_LIBRARY_PATH", &*ROOT),
            ("SYSFS_PATH", &ROOT.join("mixed")),
        ])
        .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_HCA", "^mlx5_1")])
        .output()
        .unwrap();
    // The stand-in prints its trace there too.
    let text = String::from_utf8(output.stdout).unwrap();
    let json = &text[text.find("{\n").unwrap()..=text.rfind('}').unwrap()];
    let report: Value = serde_json::from_str(json).unwrap();
    let host = &report["hosts"][0];
    let port = |name: &str| {
        let mut devices = host["devices"].as_array().unwrap().iter();
        devices.find(|device| device["name"] == name).unwrap()
    };
    let used = port("mlx5_2");
    assert_eq!(
        json!([host["transport"], used["speed"], used["unused"]]),
        json!(["rdma", 800_000, null])
    );
    assert!(
        used["address"].is_string() && used["mtu"].is_u64(),
        "{used}"
    );
    assert!(port("mlx5_1")["unused"].to_string().contains("NCCL_IB_HCA"));
    assert!(port("mlx5_4")["unused"].is_string());

    let worst = report["findings"][0].to_string();
    assert!(
        worst.contains("only 1 MiB") && worst.contains("ulimit -l"),
        "{worst}"
    );
    assert_eq!(output.status.code(), Some(1));
}
