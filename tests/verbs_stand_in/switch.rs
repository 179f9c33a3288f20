//! The move onto RDMA takes a new TCP connection, so faults on TCP can stand in its way.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use plugin_loader::ranks::{self, Launch};

use crate::host::{Event, assert_holds, exercise, host, raise, start, trace};
use crate::namespace::namespace;

/// A host with one NIC, two interfaces, and an nftables `rule` for all that it receives.
fn walled(variables: &str, rule: &str) -> Launch {
    let script = format!(
        "nic eth0 10.0.0.1/24; nic eth1 10.0.1.1/24
        nft 'table inet wall {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}'"
    );
    let launch = host(variables).env("NCCL_IB_HCA", "mlx5_0");
    let launch = launch.env("NCCL_SOCKET_IFNAME", "eth");
    launch.prefix(0, namespace(&script))
}

#[test]
fn rdma_returns_while_the_best_tcp_route_is_still_being_tried() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(0, 0)?;
        raise(0, Event::PortError)?;
        // By then the session is on TCP, and looks for its first route.
        thread::sleep(Duration::from_millis(1500));
        raise(0, Event::PortActive)?;
        exercise(&pair)
    });
    let trace = trace(&walled("", "ip daddr 10.0.0.1 drop"))?;
    assert_holds(&trace, &["to 10.0.1.1:", "failed with: eth0 to 10.0.0.1:"]);
    Ok(())
}

const ONE_CONNECTION: &str = "tcp flags == syn numgen inc mod 1000000 != 0 drop";

/// No lane can be made either.
#[test]
fn without_a_second_connection_tcp_takes_over() -> Result<()> {
    ranks::enter(|_| exercise(&start()?.pair(0, 0)?));
    let trace = trace(&walled("RUSTNET_TRANSPORT=auto", ONE_CONNECTION))?;
    assert_holds(
        &trace,
        &["falling back to TCP", "new TCP connection", "no answer"],
    );
    Ok(())
}

#[test]
fn without_a_second_connection_rdma_by_name_is_an_error() -> Result<()> {
    ranks::enter(|_| {
        ensure!(start()?.pair(0, 0).and_then(|it| exercise(&it)).is_err());
        Ok(())
    });
    let trace = trace(&walled("RUSTNET_PEER_TIMEOUT=3", ONE_CONNECTION))?;
    assert_holds(
        &trace,
        &["new TCP connection", "RUSTNET_TRANSPORT=rdma forbids"],
    );
    Ok(())
}
