//! Running out of descriptors, ports and memory.

use anyhow::{Context, Result, ensure};
use plugin_loader::ranks::Launch;

use crate::agent::Order;
use crate::job::{Comm, Job, mentions, seconds};
use crate::keys::keyed;
use crate::site::{Layout, run};
use crate::stream::Sizes;

const INIT: Order = Order::Init { traffic_class: -1 };

#[test]
fn without_descriptors_new_comms_fail_and_old_ones_live_on() -> Result<()> {
    run(Layout::Rails, |site| {
        // Lanes that come and go would free descriptors.
        let mut job = Job::flowing(&site.ranks(2).env("RUSTNET_FLOWS", "2"), Sizes::Mixed)?;
        job.order(0, Order::LimitDescriptors(100))?;
        job.order(0, Order::HoardDescriptors { leave: 0 })?;
        let remedy = ["ncclSystemError", "100 descriptors", "ulimit -n"];
        let (sender, _) = job.join((0, 1), (1, 1), Sizes::Tiny)?;
        mentions(&job.failure(sender)?, &remedy)?;
        job.order(1, INIT)?;
        let (_, receiver) = job.join((1, 1), (0, 1), Sizes::Tiny)?;
        mentions(&job.failure(receiver)?, &remedy)?;
        job.flows()?;
        site.reset("b", "")?;
        job.flows()?;

        job.order(0, Order::Relent)?;
        job.order_all(|| INIT)?;
        job.both_ways(1, Sizes::Tiny)?;
        job.drain()
    })
}

#[test]
fn the_last_descriptor_is_enough_for_a_peer() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2).env("RUSTNET_PORT_RANGE", "7000"), 2)?;
        let (receiver, handle) = job.listen((0, 0), Sizes::Mixed)?;
        job.order(0, Order::LimitDescriptors(100))?;
        job.order(0, Order::HoardDescriptors { leave: 1 })?;
        let sender = job.connect((1, 0), handle, Sizes::Mixed)?;
        job.expect(sender, receiver);
        job.flows()?;
        job.join((0, 0), (1, 0), Sizes::Mixed)?;
        job.flows()?;
        mentions(&job.warnings(0).join("\n"), &["more slowly", "ulimit -n"])?;
        // A peer that is known needs no descriptor, and a stranger gets none.
        let _stranger = site.on("b", || Ok(std::net::TcpStream::connect("10.0.0.1:7000")?))?;
        let (receiver, handle) = job.listen((0, 0), Sizes::Tiny)?;
        job.endure(seconds(1.5))?;
        let sender = job.connect((1, 0), handle, Sizes::Tiny)?;
        job.expect(sender, receiver);
        job.flows()?;
        job.drain()
    })
}

#[test]
fn without_ports_new_comms_fail_and_old_ones_live_on() -> Result<()> {
    run(Layout::Rails, |site| {
        let ranks = site
            .ranks(2)
            .env("NCCL_SOCKET_IFNAME", "eth0")
            .env("RUSTNET_PEER_TIMEOUT", "2");
        let mut job = Job::flowing(&ranks, Sizes::Mixed)?;
        site.sh("a", "sysctl -qw net.ipv4.ip_local_port_range='7000 7001' net.ipv4.ip_local_reserved_ports=7000-7001")?;
        job.order(0, INIT)?;
        let (sender, _) = job.join((0, 0), (1, 0), Sizes::Tiny)?;
        mentions(
            &job.failure(sender)?,
            &["host-b", "out of ports", "ip_local_port_range (7000-7001)"],
        )?;
        // The other end still has ports to dial from.
        site.reset("a", "")?;
        job.flows()?;
        job.drain()
    })
}

#[test]
fn without_memory_new_comms_fail_and_old_ones_live_on() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        job.order(0, Order::LimitMemory(4 << 20))?;
        let remedy = ["ncclSystemError", "MiB", "ulimit -v"];
        let (sender, _) = job.join((0, 0), (1, 0), Sizes::Tiny)?;
        mentions(&job.failure(sender)?, &remedy)?;
        job.order(
            0,
            Order::Listen {
                device: 0,
                sizes: Sizes::Tiny,
                count: 1,
            },
        )?;
        mentions(&job.failure(job.newest(0))?, &remedy)?;
        site.reset("a", "")?;
        job.flows()?;
        job.order(0, Order::Relent)?;
        job.both_ways(0, Sizes::Tiny)?;
        job.drain()
    })
}

/// Two ranks with 6 MiB of address space left each, and `comms` that have carried nothing yet, each
/// from the given rank.
fn starved(ranks: Launch, comms: &[(usize, Sizes)]) -> Result<(Job, Vec<(Comm, Comm)>)> {
    // One arena, so that no thread keeps free memory of its own.
    let mut job = Job::start(&ranks.env("MALLOC_ARENA_MAX", "1"), 2)?;
    job.order_all(|| Order::Post {
        sends: false,
        receives: false,
    })?;
    let pairs = comms
        .iter()
        .map(|&(from, sizes)| job.join((from, 0), (1 - from, 0), sizes));
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    job.opens()?;
    job.order_all(|| Order::LimitMemory(6 << 20))?;
    Ok((job, pairs))
}

const NO_MEMORY: [&str; 3] = ["ncclSystemError", "free some", "ulimit -v"];

#[test]
fn comms_start_their_traffic_and_recover_with_little_memory() -> Result<()> {
    run(Layout::Rails, |site| {
        let (mut job, _) = starved(
            site.ranks(2),
            &[(0, Sizes::Mixed), (1, Sizes::Eager), (1, Sizes::Large)],
        )?;
        job.resume()?;
        mentions(&job.warnings(0).join("\n"), &["more slowly", "ulimit -v"])?;
        site.reset("a", "")?;
        job.flows()?;
        job.drain()
    })
}

#[test]
fn without_memory_only_what_keeps_growing_fails() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut comms = [(0, Sizes::Eager); 24];
        comms[..2].fill((1, Sizes::Tiny));
        let (mut job, pairs) = starved(keyed(site)?, &comms)?;
        // The receiver is late, so it must keep more messages than it can.
        let (sends, receives) = (true, false);
        job.order(0, Order::Post { sends, receives })?;
        let failed = |job: &Job| pairs.iter().find(|pair| job.comm(pair.0).error.is_some());
        job.until("a failure", |job| Ok(failed(job).is_some()))?;
        let &(sender, receiver) = failed(&job).context("no failure")?;
        mentions(&job.failure(sender)?, &["host-b", "ulimit -v"])?;
        pairs[2..].iter().for_each(|pair| job.excuse(pair.0));
        job.resume()?;
        mentions(&job.failure(receiver)?, &NO_MEMORY)?;

        // A new connection makes do with small buffers.
        site.reset("a", "")?;
        job.flows()?;
        job.drain()
    })
}

#[test]
fn eight_ranks_on_a_host_share_a_firewalls_opening() -> Result<()> {
    run(Layout::Rails, |site| {
        for host in ["a", "b"] {
            site.firewall(
                host,
                "tcp flags & (syn | ack) == syn tcp dport != 7000-7007 drop",
            )?;
        }
        let mut job = Job::start(&site.ranks(17).env("RUSTNET_PORT_RANGE", "7000-7007"), 17)?;
        let sizes = Sizes::Tiny;
        let listen = || Order::Listen {
            device: 0,
            sizes,
            count: 13,
        };
        (0..16).try_for_each(|rank| job.group.send(rank, listen()))?;
        let handles: Vec<_> = (0..16).map(|rank| job.hear(rank)).collect::<Result<_>>()?;
        // 208 comms, within hosts and between them.
        for (to, handles) in handles.into_iter().enumerate() {
            for (comm, handle) in handles.into_iter().enumerate() {
                let sender = job.connect(((to + 1 + comm) % 16, 0), handle, sizes)?;
                job.expect(sender, (to, comm));
            }
            job.order_all(|| Order::Post {
                sends: false,
                receives: false,
            })?;
        }
        job.resume()?;
        job.drain()?;
        job.order(16, listen())?;
        mentions(
            &job.failure((16, 0))?,
            &["RUSTNET_PORT_RANGE=7000-7007", "taken", "widen"],
        )?;
        for host in ["a", "b"] {
            let outside = site.sh(host, "ss -Hltn 'sport lt :7000 or sport gt :7007'")?;
            ensure!(outside.is_empty(), "{outside}");
        }
        Ok(())
    })
}
