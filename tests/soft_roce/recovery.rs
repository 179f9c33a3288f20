//! Faults during traffic. With the default retry count Soft-RoCE never gives up on a packet, so
//! wherever packets are dropped it is the plugin's own timer that acts.

use std::time::{Duration, Instant};

use anyhow::Result;
use plugin_loader::wait_for;

use crate::guest::{Guest, PATIENCE, shell};
use crate::traffic::{BOTH_RAILS, FIRST_RAIL, SECOND_RAIL, TCP, Traffic, hosts};

#[test]
fn traffic_moves_to_another_device_then_to_tcp_and_back() -> Result<()> {
    let hosts = hosts();
    let mut guest = Guest::enter()?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(FIRST_RAIL)?;
    // The data arrives, and only its acknowledgements are lost.
    guest.drop_rdma(&[0])?;
    traffic.until(0, |report| {
        report.warnings(&["now takes rxe2", "rxe0 10.77.0.1"]) > 0
    })?;
    traffic.flows_over(SECOND_RAIL)?;
    let report = traffic.report(0)?;
    assert_eq!(report.warnings(&["falling back"]), 0, "{report}");
    guest.drop_rdma(&[3])?;
    traffic.flows_over(TCP)?;
    traffic.until(0, |report| report.warnings(&["falling back"]) > 0)?;
    guest.heal()?;
    traffic.flows_over(FIRST_RAIL)
}

#[test]
fn a_failed_queue_pair_is_replaced_and_rdma_by_name_never_takes_tcp() -> Result<()> {
    let hosts = (hosts().env("RUSTNET_TRANSPORT", "rdma"))
        .rank_env(0, "NCCL_IB_HCA", "rxe0")
        .rank_env(1, "NCCL_IB_HCA", "rxe1")
        // As on InfiniBand, large messages have notices of their own.
        .env("NCCL_IB_ADAPTIVE_ROUTING", "1")
        .env("NCCL_IB_TIMEOUT", "16")
        .env("NCCL_IB_RETRY_CNT", "1")
        .env("RUSTNET_PEER_TIMEOUT", "10");
    let mut guest = Guest::enter()?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(FIRST_RAIL)?;
    // Whichever NIC gives up first spares the other its error. In a guest that stalls, the
    // plugin's own timer can come before both.
    let start = Instant::now();
    while !traffic.either_logged("status 12")? {
        assert!(start.elapsed() < PATIENCE, "no queue pair failed");
        guest.drop_rdma(&[1])?;
        wait_for(Duration::from_secs(4), || {
            std::thread::sleep(Duration::from_millis(100));
            Ok(traffic.either_logged("status 12")?.then_some(()))
        })?;
        guest.heal()?;
        traffic.flows_over(FIRST_RAIL)?;
    }
    guest.drop_rdma(&[1])?;
    for host in 0..2 {
        let report = traffic.until(host, |report| report.failed)?;
        assert!(report.warnings(&["RUSTNET_TRANSPORT=rdma"]) > 0, "{report}");
    }
    Ok(())
}

#[test]
fn a_fused_device_uses_a_rail_again_that_returns_with_another_gid_index() -> Result<()> {
    let hosts = hosts().env("NCCL_NET_MERGE_LEVEL", "PORT");
    let mut guest = Guest::enter()?;
    let mut traffic = Traffic::start(&hosts.input([[0, 1], [0, 1]]))?;
    traffic.flows_over(BOTH_RAILS)?;
    // Another address takes the slot that the old one had.
    guest.change(
        "ip link set veth1 down; ip address flush dev veth1",
        "ip address del 10.88.0.2/24 dev veth1",
    )?;
    traffic.flows_over(SECOND_RAIL)?;
    shell(
        "ip link set veth1 up; ip address add 10.88.0.2/24 dev veth1; sleep 0.2
         ip address add 10.77.0.2/24 dev veth1",
    )?;
    traffic.flows_over(BOTH_RAILS)?;
    assert_eq!(traffic.report(0)?.warnings(&["falling back"]), 0);
    Ok(())
}

#[test]
fn a_receiver_that_only_waits_notices_a_dead_peer_but_not_a_quiet_one() -> Result<()> {
    let hosts = hosts().env("RUSTNET_PEER_TIMEOUT", "3");
    let mut guest = Guest::enter()?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(FIRST_RAIL)?;
    traffic.pause()?;
    traffic.0.signal(0, libc::SIGSTOP);
    std::thread::sleep(Duration::from_secs(5));
    assert!(!traffic.report(1)?.failed);
    guest.discard("")?;
    traffic.until(1, |report| report.failed)?;
    guest.heal()?;

    let mut traffic = Traffic::start(&hosts.env("RUSTNET_PEER_TIMEOUT", "600"))?;
    traffic.flows_over(FIRST_RAIL)?;
    traffic.0.kill(0);
    traffic.until(1, |report| report.failed).map(drop)
}

#[test]
fn rdma_outlives_the_tcp_network() -> Result<()> {
    let hosts = hosts().env("RUSTNET_PEER_TIMEOUT", "2");
    let mut guest = Guest::enter()?;
    let mut traffic = Traffic::start(&hosts)?;
    traffic.flows_over(FIRST_RAIL)?;
    guest.discard("meta l4proto tcp")?;
    std::thread::sleep(std::time::Duration::from_secs(6));
    traffic.flows_over(FIRST_RAIL)
}
