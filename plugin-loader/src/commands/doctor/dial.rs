//! Plain connections between two hosts, as NCCL's bootstrap makes them in both directions.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use plugin_loader::hosts::World;

use super::Findings;
use super::local::Host;

/// So many time-outs fit into the wait of the other ranks.
const MOST_ADDRESSES: usize = 8;

/// Has the two hosts of each pair dial each other, and reports one that only dials out. `ranks` has
/// each host's first rank. Every rank calls this.
pub fn both_ways(
    world: &mut World,
    (hosts, ranks): (&[Host], &[usize]),
    pairs: &[[usize; 2]],
    timeout: Duration,
    findings: &mut Findings,
) -> Result<()> {
    let ways = pairs.iter().flat_map(|&[a, b]| [[a, b], [b, a]]);
    let own = ways.clone().find(|[from, _]| ranks[*from] == world.rank());
    let devices = own.iter().flat_map(|[from, _]| &hosts[*from].devices);
    let listeners: Vec<_> = (devices.filter(|device| device.unused.is_none()))
        .filter_map(|device| TcpListener::bind((device.ip()?, 0)).ok())
        .take(MOST_ADDRESSES)
        .collect();
    let addresses = listeners.iter().flat_map(TcpListener::local_addr);
    let addresses: Vec<Vec<SocketAddr>> = world.all_gather(&addresses.collect())?;
    let answers = |address| TcpStream::connect_timeout(address, timeout).is_ok();
    let reached = own.is_some_and(|[_, to]| addresses[ranks[to]].iter().any(answers));
    let reached = world.all_gather(&reached)?;
    for [from, to] in ways {
        if let (false, true, Some(address)) = (
            reached[ranks[from]],
            reached[ranks[to]],
            addresses[ranks[to]].first(),
        ) {
            let (from, to, ip) = (&hosts[from].name, &hosts[to].name, address.ip());
            findings.problem(
                format!("{to} can dial {from}, but cannot be dialled from there at {ip}"),
                format!(
                    "NCCL's bootstrap dials both ways, on any port: open the firewall of {to} to \
                     {from}, or put the two on one network without NAT"
                ),
            );
        }
    }
    Ok(())
}
