//! Troubles that look like faults and are none, and a fault that looks like none.

use anyhow::{Context, Result, ensure};
use libc::{SIGCONT, SIGSTOP};
use rustnet::protocol::handshake::Request;

use crate::agent::Order;
use crate::job::{Job, mentions, seconds};
use crate::site::{HOSTS, Layout, SWITCH, Site, run, some_packets};
use crate::stream::Sizes;

fn post(sends: bool) -> Order {
    let receives = true;
    Order::Post { sends, receives }
}

#[test]
fn a_firewall_on_one_path_and_an_outage_on_the_other_is_a_pause() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        let rule = "iifname eth0 tcp flags == syn reject with tcp reset";
        (HOSTS.iter()).try_for_each(|host| site.firewall(host, rule))?;
        // First with traffic on the path that refuses, and then on the one that drops.
        for reset in [true, false] {
            site.filter(&["a1", "b1"], "drop")?;
            if reset {
                site.reset("a", "")?;
            }
            job.endure(seconds(2.0))?;
            site.sh(SWITCH, "nft flush ruleset")?;
            job.settles_on(site, 1)?;
        }
        job.drain()
    })
}

/// It has greeted the lanes, and their requests reach it only once it is stopped.
#[test]
fn a_peer_that_is_stopped_while_lanes_are_dialled_has_nothing_reset() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2), 2)?;
        job.order(0, post(false))?;
        let (sender, _) = job.join((0, 0), (1, 0), Sizes::Large)?;
        job.until("the comm", |job| Ok(job.comm(sender).open))?;
        let (headers, signature) = (52, 32);
        let length = headers + size_of::<Request>() + signature;
        site.filter(&["a0"], &format!("ip length {length} counter drop"))?;
        job.order(0, post(true))?;
        job.until("a request for a lane", |_| {
            Ok(!site.sh(SWITCH, "nft list ruleset")?.contains("packets 0 "))
        })?;
        job.signal(1, SIGSTOP);
        site.heal()?;
        job.endure(seconds(2.0))?;
        job.signal(1, SIGCONT);
        job.flows()?;
        job.drain()?;
        job.undisturbed()
    })
}

#[test]
fn eleven_senders_into_one_slow_port_raise_no_alarm() -> Result<()> {
    run(Layout::Rails, |site| {
        let port = "tc qdisc add dev b0 root tbf rate 100mbit burst 16k latency 5ms";
        site.sh(SWITCH, port)?;
        let mut job = Job::start(&site.ranks_on(12, |rank| usize::from(rank == 0)), 12)?;
        job.order_all(|| post(false))?;
        for rank in 1..12 {
            job.join((rank, 0), (0, 0), Sizes::Large)?;
        }
        // A queue that is older than a session would pass for distance.
        job.opens()?;
        job.order_all(|| post(true))?;
        job.endure(seconds(15.0))?;
        let counters = site.sh(SWITCH, "tc -s qdisc show dev b0")?;
        ensure!(!counters.contains("dropped 0,"), "{counters}");
        job.drain()?;
        job.undisturbed()
    })
}

#[test]
fn a_job_that_is_stopped_for_longer_than_the_time_out_accuses_nobody() -> Result<()> {
    run(Layout::Rails, |site| {
        let ranks = site.ranks(2).env("RUSTNET_PEER_TIMEOUT", "3");
        let mut job = Job::flowing(&ranks, Sizes::Mixed)?;
        (0..2).for_each(|rank| job.signal(rank, SIGSTOP));
        job.endure(seconds(4.0))?;
        for rank in 0..2 {
            job.signal(rank, SIGCONT);
            job.endure(seconds(0.3))?;
        }
        job.flows()?;
        job.drain()?;
        job.undisturbed()
    })
}

/// Its windows close, and by then the kernel probes them so seldom that they look silent.
#[test]
fn a_rank_that_is_stopped_for_long_keeps_its_connections() -> Result<()> {
    run(Layout::Rails, |site| {
        site.sh("a", "sysctl -qw net.ipv4.tcp_rmem='4096 65536 65536'")?;
        let mut job = Job::flowing(&site.ranks(2), Sizes::Large)?;
        job.signal(0, SIGSTOP);
        job.endure(seconds(14.0))?;
        job.signal(0, SIGCONT);
        job.flows()?;
        job.drain()?;
        job.undisturbed()
    })
}

#[test]
fn a_lossy_path_is_left_until_it_is_well() -> Result<()> {
    run(Layout::Rails, |site| {
        // Or the switch would drop many packets as one.
        site.sh("b", "ip link set eth0 gso_max_segs 1")?;
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        // Only the end that did not initiate the session sees its packets lost.
        site.filter(&["b0"], &format!("{} drop", some_packets(15)))?;
        let left = job.until("a move", |job| {
            job.healthy().map(|()| !job.warnings(1).is_empty())
        })?;
        job.settles_on(site, 1)?;
        for rank in 0..2 {
            let warnings = job.warnings(rank).concat();
            mentions(&warnings, &["now takes eth1", "% of its packets"])?;
        }
        job.endure(seconds(4.0))?;
        ensure!(job.lines(0, "is back on").is_empty(), "it went back");
        site.heal()?;
        let back = job.settles_on(site, 0)?;
        println!(
            "measured: a lossy path is left after {left:.2?}, and back {back:.2?} after the cure"
        );
        job.drain()
    })
}

/// How many connections the two hosts have dialled.
fn dials(site: &Site) -> Result<u64> {
    let of_host = |host: &&str| -> Result<u64> {
        let counter = site.sh(host, "nstat -asz TcpActiveOpens")?;
        Ok(counter
            .split_whitespace()
            .nth(2)
            .context("no counter")?
            .parse()?)
    };
    HOSTS.iter().map(of_host).sum()
}

#[test]
fn ranks_that_all_connect_at_once_never_keep_dialling() -> Result<()> {
    run(Layout::Rails, |site| {
        const CYCLES: u64 = 40;
        let (mut job, sizes) = (Job::start(&site.ranks(4), 4)?, Sizes::Tiny);
        job.order_all(|| post(false))?;
        for _ in 0..CYCLES {
            let (device, count) = (0, 3);
            let listen = || Order::Listen {
                device,
                sizes,
                count,
            };
            let handles = (0..4).map(|rank| job.order(rank, listen()));
            let handles = handles.collect::<Result<Vec<_>>>()?;
            for (step, from) in (0..3).flat_map(|step| (0..4).map(move |from| (step, from))) {
                let handle = handles[(from + 1 + step) % 4][step].clone();
                job.group.send(
                    from,
                    Order::Connect {
                        device,
                        sizes,
                        handle,
                    },
                )?;
            }
            (0..12).try_for_each(|answer| job.hear(answer % 4).map(drop))?;
            job.until("every comm", |job| {
                Ok((0..24).all(|comm| job.comm((comm % 4, comm / 4)).open))
            })?;
            job.restart(-1)?;
        }
        // Each of six pairs dials from both ends, and the loser may ask a few times more.
        let each = dials(site)? / CYCLES;
        println!("measured: four ranks dial {each} times to join");
        ensure!(each <= 36, "{each} dials in a cycle");
        Ok(())
    })
}
