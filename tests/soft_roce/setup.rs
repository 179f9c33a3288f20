//! Hosts that differ, or whose RDMA does not work from the start.

use std::fs;

use anyhow::Result;
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Plugin, Source, logger};

use crate::guest::Guest;
use crate::traffic::{BOTH_RAILS, FIRST_RAIL, SECOND_RAIL, TCP, Traffic, hosts};

#[test]
fn hosts_agree_despite_their_gid_indices_and_mtu() -> Result<()> {
    let hosts = hosts();
    let mut guest = Guest::enter()?;
    // The one address that both can use comes last in a table with holes.
    guest.change(
        "ip link set veth1 mtu 1500; ip -4 address flush dev veth1; sleep 0.5
         for n in 1 2 3; do ip address add 10.9$n.0.2/24 dev veth1; done; sleep 0.2
         ip address add 10.77.0.2/24 dev veth1; sleep 0.2
         for n in 1 3; do ip address del 10.9$n.0.2/24 dev veth1; done",
        "ip link set veth1 mtu 9000; ip address del 10.92.0.2/24 dev veth1",
    )?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(FIRST_RAIL)?;
    let report = traffic.report(0)?;
    assert!(report.logged(&["10.77.0.2 (GID 4"]), "{report}");
    assert_eq!(report.warnings(&[]), 0, "{report}");
    Ok(())
}

#[test]
fn a_unique_local_ipv6_address_is_chosen_and_logged() -> Result<()> {
    let hosts = hosts();
    let mut guest = Guest::enter()?;
    // One end keeps its IPv4 address, which it would prefer. Each address counts as local only
    // for packets from the cable, or the kernel would send them over lo.
    guest.change(
        "ip -4 address flush dev veth0
         for n in 0 1; do
             ip address add fd77::$((n + 1))/64 dev veth$n nodad
             until ip -6 route del local fd77::$((n + 1)) table local; do sleep 0.1; done
             ip -6 route add local fd77::$((n + 1)) dev veth$n table 7
             ip -6 rule add iif veth$n table 7
         done",
        "ip address del fd77::1/64 dev veth0; ip address del fd77::2/64 dev veth1
         ip -6 rule flush table 7; ip address add 10.77.0.1/24 dev veth0",
    )?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(FIRST_RAIL)?;
    let report = traffic.report(0)?;
    assert!(report.logged(&["fd77::1 (GID", "fd77::2 (GID"]), "{report}");
    Ok(())
}

#[test]
fn a_blocked_path_is_named_at_connect() -> Result<()> {
    let hosts = (hosts().rank_env(0, "NCCL_IB_HCA", "rxe0")).rank_env(1, "NCCL_IB_HCA", "rxe1");
    let mut guest = Guest::enter()?;
    // As a switch with too small an MTU would.
    guest.discard("udp dport 4791 meta length gt 1500")?;
    let cause = ["10.77.0.1", "10.77.0.2", "blocked"];
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(TCP)?;
    traffic.until(0, |report| report.warnings(&cause) == 1)?;

    guest.drop_rdma(&[0, 1])?;
    let hosts = hosts.env("RUSTNET_TRANSPORT", "rdma");
    let mut traffic = Traffic::start(&hosts.env("RUSTNET_PEER_TIMEOUT", "5"))?;
    let report = traffic.until(0, |report| report.failed)?;
    assert!(report.warnings(&cause) > 0, "{report}");
    Ok(())
}

#[test]
fn rdma_on_one_host_only_means_tcp_or_an_error_by_name() -> Result<()> {
    let hosts = hosts().rank_env(1, "NCCL_IB_DISABLE", "1");
    let _guest = Guest::enter()?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(TCP)?;
    traffic.until(0, |report| report.warnings(&["TCP"]) == 1)?;

    let mut traffic = Traffic::start(&hosts.rank_env(0, "RUSTNET_TRANSPORT", "rdma"))?;
    let report = traffic.until(0, |report| report.failed)?;
    assert!(report.warnings(&["RUSTNET_TRANSPORT=rdma"]) > 0, "{report}");
    Ok(())
}

#[test]
fn two_devices_find_a_host_with_one() -> Result<()> {
    let hosts = hosts().env("NCCL_NET_MERGE_LEVEL", "PORT");
    let _guest = Guest::enter()?;
    // rxe0, which the first and the last pairing start from, cannot reach rxe3.
    let mut hosts = hosts.rank_env(1, "NCCL_IB_HCA", "rxe3");
    for devices in [vec![0], vec![1], vec![0, 1]] {
        hosts = hosts.input([devices, vec![0]]);
        Traffic::start(&hosts)?.flows_over(SECOND_RAIL)?;
    }
    Ok(())
}

#[test]
fn several_queue_pairs_on_each_member_of_a_fused_device() -> Result<()> {
    let hosts = hosts().env("NCCL_NET_MERGE_LEVEL", "PORT");
    let _guest = Guest::enter()?;
    let hosts = hosts.rank_env(0, "NCCL_IB_QPS_PER_CONNECTION", "2");
    Traffic::start(&hosts.input([[0, 1], [0, 1]]))?.flows_over(BOTH_RAILS)
}

#[test]
fn with_a_key_file_rdma_is_used_only_by_name() -> Result<()> {
    let hosts = hosts();
    let _guest = Guest::enter()?;
    let key = tempfile::NamedTempFile::new()?;
    fs::write(&key, "a key that is long enough for the test")?;
    let hosts = hosts.env("RUSTNET_KEY_FILE", key.path());
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(TCP)?;
    assert_eq!(traffic.report(0)?.warnings(&["not encrypted"]), 1);
    drop(traffic);
    Traffic::start(&hosts.env("RUSTNET_TRANSPORT", "rdma"))?.flows_over(FIRST_RAIL)
}

/// One process that starts the plugin and registers 16 MiB. It gives whether that worked, and its
/// warnings.
fn lone_host() -> Launch {
    ranks::enter(|_| {
        let attempt = || {
            let (comm, _peer) = Plugin::load(&Source::own()?, None)?.init()?.pair(0, 0)?;
            comm.register(&Buffer::new(16 << 20)?).map(drop)
        };
        let worked = attempt().is_ok();
        let mut lines = logger::lines();
        lines.retain(|line| line.level == logger::WARN);
        Ok((
            worked,
            Vec::from_iter(lines.into_iter().map(|line| line.text)),
        ))
    });
    Launch::this_test(1).env("NCCL_IB_HCA", "rxe0")
}

fn assert_one_warning(host: &Launch, works: bool, parts: &[&str]) -> Result<()> {
    let (worked, warnings): (bool, Vec<String>) = host.run()?.remove(0);
    assert_eq!((worked, warnings.len()), (works, 1), "{warnings:#?}");
    assert!(
        parts.iter().all(|part| warnings[0].contains(part)),
        "{warnings:#?}"
    );
    Ok(())
}

#[test]
fn unusable_hardware_is_one_warning_or_by_name_an_error() -> Result<()> {
    let _ = lone_host();
    let mut guest = Guest::enter()?;
    let both_ways = |host: Launch, reason: &[&str]| {
        assert_one_warning(&host, true, reason)?;
        assert_one_warning(&host.env("RUSTNET_TRANSPORT", "rdma"), false, reason)
    };
    let hiding = tempfile::tempdir()?;
    fs::write(hiding.path().join("libibverbs.so.1"), "")?;
    let host = lone_host().env("LD_LIBRARY_PATH", hiding.path());
    both_ways(host, &["rxe0", "libibverbs", "install"])?;

    let limited = |bytes: usize| {
        let limit = format!("--memlock={bytes}");
        let unprivileged = [
            "setpriv",
            "--bounding-set=-ipc_lock",
            "--inh-caps=-ipc_lock",
        ];
        lone_host().prefix(0, ["prlimit", &limit].into_iter().chain(unprivileged))
    };
    both_ways(limited(64 << 10), &["limit is 64 KiB", "ulimit -l"])?;
    let size_limit_remedy = ["16777216 bytes", "limit is 8192 KiB", "ulimit -l"];
    assert_one_warning(&limited(8 << 20), false, &size_limit_remedy)?;

    guest.port_down(0)?;
    both_ways(lone_host(), &["rxe0", "port is down"])
}
