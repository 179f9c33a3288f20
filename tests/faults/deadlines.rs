//! Peers that are gone, and peers that only seem to be.

use std::time::Instant;

use anyhow::{Result, ensure};
use libc::{SIGCONT, SIGKILL, SIGSTOP};

use crate::agent::Order;
use crate::job::{Job, mentions, seconds};
use crate::site::{HOSTS, Layout, run};
use crate::stream::Sizes;

const TIMEOUT: &str = "RUSTNET_PEER_TIMEOUT";
const PORTS: [&str; 4] = ["a0", "a1", "b0", "b1"];

#[test]
fn with_no_path_left_every_request_fails_and_says_why() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2).env(TIMEOUT, "2"), Sizes::Mixed)?;
        let start = Instant::now();
        site.filter(&PORTS, "drop")?;
        let error = job.failure((0, 0))?;
        let took = start.elapsed();
        println!("measured: with a time-out of 2 s, after {took:.2?}: {error}");
        ensure!(took >= seconds(2.0), "it gave up after {took:?}");
        let tried = [
            "eth0 to 10.0.0.2:",
            "eth1 to 10.0.1.2:",
            "unreachable for",
            TIMEOUT,
        ];
        mentions(&error, &tried)?;
        mentions(
            &error,
            &["ncclRemoteError", "host-b (10.0.0.2:", "over eth0"],
        )?;
        mentions(&job.failure((0, 1))?, &tried)?;
        for comm in [(1, 0), (1, 1)] {
            mentions(
                &job.failure(comm)?,
                &["host-a (10.0.0.1:", "unreachable for"],
            )?;
        }
        // The process is not spoilt for later communicators.
        site.heal()?;
        job.restart(-1)?;
        job.both_ways(0, Sizes::Mixed)
    })
}

#[test]
fn a_receiver_that_only_waits_learns_that_the_path_is_gone() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2).env(TIMEOUT, "1"), 2)?;
        let (sender, receiver) = job.join((0, 0), (1, 0), Sizes::Mixed)?;
        job.flows()?;
        job.drain()?;
        job.endure(seconds(2.0))?;
        let start = Instant::now();
        site.filter(&PORTS, "drop")?;
        mentions(&job.failure(receiver)?, &["host-a", "unreachable for"])?;
        println!(
            "measured: with a time-out of 1 s, a waiting receiver fails after {:.2?}",
            start.elapsed()
        );
        // The sender had no request open.
        job.endure(seconds(1.0))?;
        job.order(
            0,
            Order::Post {
                sends: true,
                receives: true,
            },
        )?;
        mentions(&job.failure(sender)?, &["host-b", "unreachable for"])
    })
}

#[test]
fn a_blocked_port_fails_connect_with_its_address() -> Result<()> {
    run(Layout::Rails, |site| {
        let ranks = site
            .ranks(2)
            .env(TIMEOUT, "1")
            .env("RUSTNET_PORT_RANGE", "7000");
        let mut job = Job::start(&ranks, 2)?;
        for verdict in ["drop", "reject", "reject with icmpx admin-prohibited"] {
            site.firewall("b", &format!("tcp dport 7000 {verdict}"))?;
            let (sender, _) = job.join((0, 0), (1, 0), Sizes::Tiny)?;
            mentions(
                &job.failure(sender)?,
                &["connect", "host-b", "eth0 to 10.0.0.2:7000", "firewall"],
            )?;
            site.heal()?;
        }
        Ok(())
    })
}

#[test]
fn connections_that_open_and_never_carry_data_are_an_error() -> Result<()> {
    run(Layout::Rails, |site| {
        let ranks = site
            .ranks(2)
            .env(TIMEOUT, "1")
            .env("NCCL_SOCKET_IFNAME", "eth0");
        for (sizes, verdict, cause) in [
            (Sizes::Mixed, "drop", "MTU"),
            (Sizes::Eager, "reject with tcp reset", "firewalls"),
            (Sizes::Large, "reject with tcp reset", "firewalls"),
        ] {
            let mut job = Job::start(&ranks, 2)?;
            let (sender, receiver) = job.join((0, 0), (1, 0), sizes)?;
            job.flows()?;
            site.firewall(
                "b",
                &format!("meta l4proto tcp meta length > 500 {verdict}"),
            )?;
            mentions(&job.failure(sender)?, &["host-b", "eth0", cause])?;
            mentions(&job.failure(receiver)?, &["host-a"])?;
            site.heal()?;
        }
        Ok(())
    })
}

#[test]
fn a_killed_peer_is_an_error_at_once() -> Result<()> {
    run(Layout::Rails, |site| {
        for (victim, stopped) in [(0, false), (1, false), (1, true)] {
            let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
            if stopped {
                job.signal(victim, SIGSTOP);
                site.reset("a", "")?;
                job.endure(seconds(0.5))?;
            }
            let start = Instant::now();
            job.signal(victim, SIGKILL);
            let (host, pid) = (
                format!("host-{}", HOSTS[victim]),
                format!("pid {}", job.group.pid(victim)),
            );
            for comm in 0..2 {
                let error = job.failure((1 - victim, comm))?;
                mentions(
                    &error,
                    &[
                        "ncclRemoteError",
                        &host,
                        &pid,
                        "over eth0",
                        "exited or was killed",
                    ],
                )?;
            }
            let took = start.elapsed();
            println!("measured: a killed peer is an error after {took:.2?}");
            ensure!(took < seconds(4.0), "{took:?}");
        }
        Ok(())
    })
}

#[test]
fn a_stopped_peer_is_waited_for_through_resets_with_one_warning() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2).env(TIMEOUT, "1"), Sizes::Mixed)?;
        // On a starved machine the set-up may have drawn one too.
        let earlier = job.warnings(0).len();
        job.signal(1, SIGSTOP);
        job.endure(seconds(2.0))?;
        for host in ["a", "b", "a"] {
            ensure!(site.reset(host, "")? > 0, "nothing was reset");
            job.endure(seconds(1.5))?;
        }
        let warnings = &job.warnings(0)[earlier..];
        ensure!(warnings.len() == 1, "{warnings:?}");
        mentions(
            warnings[0],
            &["waiting for host-b (10.0.0.2:", "over eth0", "stopped"],
        )?;
        job.signal(1, SIGCONT);
        job.flows()?;
        job.drain()
    })
}

/// Its window stays closed, and the kernel's probes of that become rare.
#[test]
fn a_stopped_peer_is_waited_for_until_its_host_goes() -> Result<()> {
    run(Layout::Rails, |site| {
        site.sh("a", "sysctl -qw net.ipv4.tcp_rmem='4096 65536 65536'")?;
        let mut job = Job::flowing(&site.ranks(2).env(TIMEOUT, "1"), Sizes::Large)?;
        job.signal(0, SIGSTOP);
        job.endure(seconds(7.0))?;
        site.filter(&PORTS, "drop")?;
        mentions(&job.failure((1, 1))?, &["host-a", "unreachable for"])
    })
}

#[test]
fn a_peer_that_is_stopped_during_set_up_or_late_is_no_fault() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2).env(TIMEOUT, "1"), 2)?;
        job.order(
            1,
            Order::Post {
                sends: true,
                receives: false,
            },
        )?;
        let (receiver, handle) = job.listen((1, 0), Sizes::Eager)?;
        job.signal(1, SIGSTOP);
        let sender = job.connect((0, 0), handle, Sizes::Eager)?;
        job.expect(sender, receiver);
        job.endure(seconds(2.5))?;
        job.signal(1, SIGCONT);
        job.until("a send", |job| {
            job.healthy().map(|()| job.comm(sender).done > 0)
        })?;
        for host in HOSTS {
            site.reset(host, "")?;
            job.endure(seconds(1.2))?;
        }
        let held = job.comm(sender).done * (32 << 10);
        ensure!(
            held < 2 << 20,
            "{held} bytes are held for a receiver that takes none"
        );
        job.until("a warning", |job| Ok(!job.warnings(0).is_empty()))?;
        let warnings = job.warnings(0);
        ensure!(warnings.len() == 1, "{warnings:?}");
        mentions(warnings[0], &["waiting for host-b", "to receive"])?;
        job.resume()?;
        job.drain()
    })
}

/// As when a scheduler suspends a whole job, and the network changes meanwhile.
#[test]
fn time_spent_stopped_does_not_count_against_the_peer() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2).env(TIMEOUT, "3"), Sizes::Mixed)?;
        site.filter(&PORTS, "drop")?;
        site.reset("a", "")?;
        job.endure(seconds(0.2))?;
        (0..2).for_each(|rank| job.signal(rank, SIGSTOP));
        job.endure(seconds(3.5))?;
        (0..2).for_each(|rank| job.signal(rank, SIGCONT));
        job.endure(seconds(0.1))?;
        site.heal()?;
        job.flows()?;
        job.drain()
    })
}
