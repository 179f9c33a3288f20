//! `rustnet check` between two hosts, which are network namespaces.

use std::process::{Command, Output};

use crate::namespace::namespace;
use crate::{Report, broken, machine};

/// Runs `rustnet check` with `words` on two hosts that a cable joins, and with `more` on the
/// second. Gives what the first printed, and the worse of their statuses.
fn between(words: &str, more: &str, fault: &str) -> Output {
    const SCRIPT: &str = r#"
        rustnet=$1 words=$2 more=$3
        mount -t tmpfs none /run
        ip netns add far
        ip link add near type veth peer name far netns far
        ip address add 10.0.0.1/24 dev near && ip link set near up
        ip -n far address add 10.0.0.2/24 dev far && ip -n far link set far up
        ip -n far link set lo up
        until ip link show near | grep -q 'state UP' && ip -n far link show far | grep -q 'state UP'
        do sleep 0.01; done
        FAULT=$4 ip netns exec far "$rustnet" check $words $more --connect 10.0.0.1 >/dev/null &
        "$rustnet" check $words --listen 10.0.0.1 --meet-timeout 30
        wait $!"#;
    let host = namespace("");
    let mut command = Command::new(&host[0]);
    command.args(&host[1..]).args(["sh", "-ec", SCRIPT, "sh"]);
    command.args([env!("CARGO_BIN_EXE_rustnet"), words, more, fault]);
    command
        .env("NCCL_IB_DISABLE", "1")
        .env_remove("NCCL_SOCKET_IFNAME");
    command.output().unwrap()
}

#[test]
fn cases_run_over_the_cable() {
    let _machine = machine();
    let cases =
        "init/table,transfer/sizes,bootstrap-ring,close/exit,sender-killed,faults/reset,gin/put";
    let output = between(
        &format!("--json --quick --strict --time-scale 8 --only {cases}"),
        "",
        "",
    );
    let report: Report = serde_json::from_str(&crate::printed(output)).unwrap();
    assert_eq!(report.devices, ["near", "far"]);
    report.assert_passed(&[]);
    let exit = report.cases.iter().find(|row| row.name == "close/exit");
    assert_eq!(exit.unwrap().detail, "on each host alone");
}

#[test]
fn a_failure_on_the_second_host_is_reported_on_the_first() {
    let words = format!("{} --quick --only close/null", broken::LIBRARY.display());
    let output = between(&words, "", "close-needs-comm");
    let text = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(1));
    assert!(
        text.contains("on the second host, rank 0 died of signal 11"),
        "{text}"
    );
}

#[test]
fn hosts_with_different_options_say_so() {
    crate::assert_refused(
        between("--only init/table", "--quick", ""),
        "different options",
    );
}
