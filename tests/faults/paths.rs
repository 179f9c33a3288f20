//! Links that go down, and paths that swallow packets.

use anyhow::{Context, Result, ensure};

use crate::agent::Order;
use crate::job::{Job, mentions, seconds};
use crate::site::{Layout, SWITCH, Site, run};
use crate::stream::Sizes;

const RAIL: [&str; 2] = ["a0", "b0"];

fn one_rail(site: &Site) -> plugin_loader::ranks::Launch {
    site.ranks(2).env("NCCL_SOCKET_IFNAME", "eth0")
}

#[test]
fn a_link_that_is_down_for_a_while_is_a_pause() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&one_rail(site), Sizes::Mixed)?;
        for (place, device, time) in [("a", "eth0", 3.0), (SWITCH, "b0", 1.0)] {
            site.sh(place, &format!("ip link set dev {device} down"))?;
            job.endure(seconds(time))?;
            site.sh(place, &format!("ip link set dev {device} up"))?;
            job.flows()?;
            println!(
                "measured: {device} down for {time} s is a pause of {:.2?}",
                job.pause()
            );
        }
        job.drain()
    })
}

#[test]
fn connect_waits_for_a_link_that_is_down() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&one_rail(site), 2)?;
        site.sh("a", "ip link set eth0 down")?;
        let (sender, _) = job.join((0, 0), (1, 0), Sizes::Mixed)?;
        job.join((1, 0), (0, 0), Sizes::Mixed)?;
        job.endure(seconds(2.0))?;
        ensure!(!job.comm(sender).open);
        site.sh("a", "ip link set eth0 up")?;
        job.flows()?;
        job.drain()
    })
}

/// Breaks the first rail, sees traffic move to the second, mends it and sees traffic return.
fn fails_over(site: &Site, what: &str, fault: (&str, &str), cure: (&str, &str)) -> Result<()> {
    let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
    job.settles_on(site, 0)?;
    job.pause();
    site.sh(fault.0, fault.1)?;
    job.settles_on(site, 1)?;
    let pause = job.pause();
    ensure!(pause < seconds(6.0), "{pause:?}");
    let warnings = [job.warnings(0), job.warnings(1)].concat().join("\n");
    mentions(&warnings, &["host-", "now takes eth1"])?;
    job.endure(seconds(0.5))?;
    site.sh(cure.0, cure.1)?;
    let back = job.settles_on(site, 0)?;
    println!("measured: {what}: a pause of {pause:.2?}, and back {back:.2?} after the cure");
    job.drain()
}

const HEAL: (&str, &str) = (SWITCH, "nft flush ruleset");

fn swallow(port: &str) -> String {
    format!(
        "nft 'table netdev faults {{ chain hole {{ type filter hook ingress device {port} priority 0; drop; }}; }}'"
    )
}

#[test]
fn a_nic_that_goes_down_is_replaced() -> Result<()> {
    run(Layout::Rails, |site| {
        fails_over(
            site,
            "a NIC down",
            ("b", "ip link set eth0 down"),
            ("b", "ip link set eth0 up"),
        )
    })
}

#[test]
fn an_address_that_is_removed_is_replaced() -> Result<()> {
    run(Layout::Rails, |site| {
        let (fault, cure) = (
            "ip address flush dev eth0",
            "ip address add 10.0.0.1/24 dev eth0",
        );
        fails_over(site, "an address removed", ("a", fault), ("a", cure))
    })
}

#[test]
fn a_routed_path_that_drops_one_direction_is_replaced() -> Result<()> {
    run(Layout::Routed, |site| {
        fails_over(site, "a silent path", (SWITCH, &swallow("a0")), HEAL)
    })
}

#[test]
fn an_ipv6_path_that_drops_everything_is_replaced() -> Result<()> {
    run(Layout::Ipv6, |site| {
        fails_over(site, "a silent IPv6 path", (SWITCH, &swallow("b0")), HEAL)
    })
}

#[test]
fn a_path_that_refuses_is_not_taken_for_a_dead_peer() -> Result<()> {
    run(Layout::Routed, |site| {
        let rule = "iifname { a0, b0 } meta l4proto tcp reject with tcp reset";
        let fault = format!(
            "nft 'table inet faults {{ chain wall {{ type filter hook forward priority 0; {rule}; }}; }}'"
        );
        fails_over(site, "a firewall that refuses", (SWITCH, &fault), HEAL)
    })
}

#[test]
fn a_nic_that_is_deleted_is_replaced_for_new_comms_too() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        site.sh("a", "ip link delete eth0")?;
        job.flows()?;
        job.order_all(|| Order::Init { traffic_class: -1 })?;
        job.both_ways(0, Sizes::Mixed)?;
        job.drain()
    })
}

#[test]
fn an_interface_that_the_filter_forbids_is_never_used() -> Result<()> {
    run(Layout::Rails, |site| {
        site.sh("b", "sysctl -qw net.ipv4.conf.all.rp_filter=2")?;
        let mut job = Job::flowing(&one_rail(site), Sizes::Mixed)?;
        let before = site.sent("a1")? + site.sent("b1")?;
        site.sh(
            "a",
            "ip route add default via 10.0.1.2; ip link set eth0 down",
        )?;
        job.endure(seconds(2.0))?;
        site.sh("a", "ip link set eth0 up")?;
        job.flows()?;
        ensure!(
            site.sent("a1")? + site.sent("b1")? < before + 10_000,
            "eth1 was used"
        );
        job.drain()
    })
}

#[test]
fn a_fused_device_carries_on_with_one_member() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2).env("NCCL_NET_MERGE_LEVEL", "PORT"), 2)?;
        job.order_all(|| Order::Fuse(vec![0, 1]))?;
        job.both_ways(2, Sizes::Large)?;
        for (rail, other) in [(["a1", "b1"], 0), (RAIL, 1)] {
            let both = || {
                ["0", "1"].iter().all(|n| {
                    site.sh("a", &format!("ss -Htn state established src 10.0.{n}.1"))
                        .is_ok_and(|list| !list.is_empty())
                })
            };
            job.until("both members", |_| Ok(both()))?;
            site.filter(&rail, "drop")?;
            job.settles_on(site, other)?;
            site.heal()?;
        }
        job.drain()
    })
}

/// As when one of a fabric's equal-cost paths fails, and takes the flows that hash to it.
#[test]
fn one_flow_that_goes_silent_is_replaced() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&one_rail(site), Sizes::Mixed)?;
        for (host, port) in [("a", "a0"), ("b", "b0")] {
            let sockets = site.sh(host, "ss -HOtni")?;
            let sent = |line: &&str| {
                let count = line
                    .split(' ')
                    .find_map(|field| field.strip_prefix("bytes_sent:"));
                count.and_then(|count| count.parse::<u64>().ok())
            };
            let busiest = sockets.lines().max_by_key(sent).context("no connection")?;
            let ports: Vec<_> = busiest
                .split_whitespace()
                .skip(3)
                .take(2)
                .filter_map(|end| end.rsplit(':').next())
                .collect();
            let before = job.recoveries();
            job.pause();
            site.filter(
                &[port],
                &format!("tcp sport {} tcp dport {} drop", ports[0], ports[1]),
            )?;
            job.until("a recovery", |job| {
                job.healthy().map(|()| job.recoveries() > before)
            })?;
            job.flows()?;
            println!(
                "measured: one silent flow is a pause of {:.2?}",
                job.pause()
            );
        }
        job.drain()
    })
}

/// The hosts send jumbo frames, one at a time, and the switch drops them without a word.
fn shrink_mtu(site: &Site, mtu: u32) -> Result<()> {
    let jumbo = "ip link set eth0 mtu 9000 gso_max_segs 1";
    ["a", "b"]
        .iter()
        .try_for_each(|host| site.sh(host, jumbo).map(drop))?;
    site.sh(
        SWITCH,
        "ip link set dev a0 mtu 9000; ip link set dev b0 mtu 9000",
    )?;
    site.filter(&RAIL, &format!("meta length > {mtu} drop"))
}

#[test]
fn an_mtu_black_hole_is_crossed_with_small_packets() -> Result<()> {
    run(Layout::Rails, |site| {
        shrink_mtu(site, 1500)?;
        let mut job = Job::flowing(&one_rail(site), Sizes::Mixed)?;
        println!(
            "measured: an MTU black hole is a pause of {:.2?}",
            job.pause()
        );
        mentions(&job.warnings(0).join("\n"), &["host-b", "eth0", "MTU"])?;
        job.drain()
    })
}

#[test]
fn a_path_that_carries_only_handshakes_is_left_and_not_returned_to_at_once() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2), 2)?;
        job.join((0, 0), (1, 0), Sizes::Mixed)?;
        job.flows()?;
        site.filter(&RAIL, "meta length > 400 drop")?;
        job.settles_on(site, 1)?;
        println!(
            "measured: a path that carries only handshakes is a pause of {:.2?}",
            job.pause()
        );
        // Connections that were closed would go on sending what they hold.
        site.reset("a", "src 10.0.0.1")?;
        let before = site.sent("a0")?;
        job.endure(seconds(3.0))?;
        ensure!(site.sent("a0")? < before + 10_000, "traffic went back");
        job.drain()
    })
}

/// The greeting fits through, on which the working connection is given up; the request does not.
#[test]
fn a_return_that_fails_in_its_handshake_goes_back_to_the_other_path() -> Result<()> {
    run(Layout::Rails, |site| {
        site.firewall("a", "tcp flags == syn drop")?;
        site.filter(&RAIL, "meta length > 100 drop")?;
        site.firewall("b", "iifname eth0 drop")?;
        let mut job = Job::start(&site.ranks(2), 2)?;
        job.join((0, 0), (1, 0), Sizes::Eager)?;
        job.flows()?;
        let before = job.recoveries();
        site.sh("b", "nft flush ruleset")?;
        job.until("a recovery", |job| {
            job.healthy().map(|()| job.recoveries() > before)
        })?;
        job.drain()
    })
}

/// The switch forgets a connection that is idle for `memory` seconds, and then drops its packets.
fn forgetful(site: &Site, memory: u32) -> Result<()> {
    site.firewall(SWITCH, "ct state invalid drop")?;
    let set =
        |name: &str, value| format!("sysctl -qw net.netfilter.nf_conntrack_tcp_{name}={value};");
    site.sh(
        SWITCH,
        &(set("loose", 0) + &set("timeout_established", memory)),
    )
    .map(drop)
}

#[test]
fn idle_connections_stay_in_a_firewalls_memory() -> Result<()> {
    run(Layout::Routed, |site| {
        forgetful(site, 3)?;
        let mut job = Job::flowing(
            &one_rail(site).env("RUSTNET_PEER_TIMEOUT", "10"),
            Sizes::Mixed,
        )?;
        job.drain()?;
        let before = job.recoveries();
        job.endure(seconds(4.5))?;
        job.resume()?;
        ensure!(job.recoveries() == before, "the firewall forgot them");
        Ok(())
    })
}

#[test]
fn idle_connections_that_a_firewall_forgot_are_replaced() -> Result<()> {
    run(Layout::Routed, |site| {
        forgetful(site, 1)?;
        let mut job = Job::flowing(
            &one_rail(site).env("RUSTNET_PEER_TIMEOUT", "100"),
            Sizes::Mixed,
        )?;
        job.drain()?;
        job.endure(seconds(2.0))?;
        job.resume()?;
        ensure!(job.recoveries() > 0, "the firewall remembered them");
        job.drain()
    })
}
