//! Connections that are reset.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::agent::Order;
use crate::job::{Job, POOLS, mentions, seconds};
use crate::site::{HOSTS, Layout, Site, run, some_packets};
use crate::stream::Sizes;

/// A firewall's reset in place of some packets. Only their sender learns of it.
fn reject(percent: usize) -> String {
    let chosen = some_packets(percent);
    format!("tcp flags & (syn | rst) == 0 {chosen} reject with tcp reset")
}

/// Resets all the connections of one host, or about half of them.
pub fn reset_some(site: &Site) -> Result<()> {
    let port = fastrand::u16(32768..61000);
    let filter = [
        "".into(),
        format!("sport gt :{port}"),
        format!("dport gt :{port}"),
    ];
    site.reset(HOSTS[fastrand::usize(..2)], &filter[fastrand::usize(..3)])?;
    // Some hit the recovery from the last, however fast or slow the machine is.
    sleep(Duration::from_millis(1 << fastrand::u32(..9)));
    Ok(())
}

#[test]
fn traffic_resumes_at_once() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Medium)?;
        job.pause();
        job.endure(seconds(0.3))?;
        let usual = job.pause();
        let mut pauses = Vec::new();
        for round in 0..20 {
            ensure!(site.reset(HOSTS[round % 2], "")? > 0, "nothing was reset");
            job.flows()?;
            pauses.push(job.pause());
        }
        pauses.sort();
        let (median, worst) = (pauses[10], pauses[19]);
        println!(
            "measured: pause at a reset {median:.0?}, at worst {worst:.0?}; without one {usual:.0?}"
        );
        ensure!(
            median < seconds(0.6) + usual && job.recoveries() >= 20,
            "{pauses:?}"
        );
        job.drain()
    })
}

#[test]
fn a_storm_loses_nothing_and_leaks_nothing() -> Result<()> {
    run(Layout::Rails, |site| {
        for cores in POOLS {
            // Or more lanes would count as a leak.
            let ranks = site.ranks(2).env("RUSTNET_FLOWS", "4");
            let mut job = Job::flowing(&ranks.env("RUSTNET_CORES", cores), Sizes::Mixed)?;
            job.join((0, 0), (1, 0), Sizes::Eager)?;
            job.join((1, 0), (0, 0), Sizes::Large)?;
            job.flows()?;
            let before = job.usage(0)?;
            job.amid(|| reset_some(site), |job| job.recovers(200))?;
            job.flows()?;
            job.drain()?;
            let after = job.usage(0)?;
            let bounded = after.descriptors <= before.descriptors + 16
                && after.threads == before.threads
                && after.memory < before.memory + (32 << 20);
            ensure!(bounded, "{before:?} became {after:?}");
        }
        Ok(())
    })
}

#[test]
fn set_up_recovery_and_close_survive_a_reset_at_any_packet() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2), 2)?;
        HOSTS
            .iter()
            .try_for_each(|host| site.firewall(host, &reject(4)))?;
        for _ in 0..20 {
            let (there, here) = (
                job.listen((1, 0), Sizes::Tiny)?,
                job.listen((0, 0), Sizes::Tiny)?,
            );
            // Both dial at once, as under NCCL.
            let sizes = Sizes::Tiny;
            job.group.send(
                1,
                Order::Connect {
                    device: 0,
                    sizes,
                    handle: here.1,
                },
            )?;
            let sender = job.connect((0, 0), there.1, sizes)?;
            job.hear(1)?;
            job.expect(sender, there.0);
            job.expect(job.newest(1), here.0);
            job.flows()?;
            job.drain()?;
            job.restart(-1)?;
            job.resume()?;
        }
        ensure!(job.recoveries() >= 10, "too few resets");
        Ok(())
    })
}

#[test]
fn resets_that_only_one_end_sees_are_survived() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        HOSTS
            .iter()
            .try_for_each(|host| site.firewall(host, &reject(1)))?;
        job.recovers(60)?;
        site.heal()?;
        job.flows()?;
        job.drain()
    })
}

/// The sender has handed its messages to the kernel, and has no reason to touch that socket again.
#[test]
fn a_reset_of_a_lane_that_the_receiver_misses_is_noticed() -> Result<()> {
    run(Layout::Rails, |site| {
        for cores in POOLS {
            // Keep-alives would take 10 s.
            let ranks = site
                .ranks(2)
                .env("RUSTNET_CORES", cores)
                .env("RUSTNET_PEER_TIMEOUT", "100");
            let mut job = Job::start(&ranks, 2)?;
            job.join((0, 0), (1, 0), Sizes::Medium)?;
            job.flows()?;
            job.drain()?;
            site.firewall("b", "meta length > 1000 drop")?;
            job.order(
                0,
                Order::Post {
                    sends: true,
                    receives: true,
                },
            )?;
            sleep(seconds(0.05));
            site.firewall(
                "b",
                "meta length > 1000 limit rate 1/hour burst 1 packets reject with tcp reset",
            )?;
            let start = std::time::Instant::now();
            job.resume()?;
            let took = start.elapsed();
            ensure!(took < seconds(5.0) && job.recoveries() > 0, "{took:?}");
            site.heal()?;
        }
        Ok(())
    })
}

#[test]
fn listeners_that_are_destroyed_come_back() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        for host in HOSTS {
            ensure!(site.reset(host, "state listening")? == 2, "no listeners");
            // For too long without one, the host would look dead.
            job.until("listeners", |_| {
                Ok(site.sh(host, "ss -Hltn")?.lines().count() == 2)
            })?;
        }
        site.reset("a", "")?;
        job.flows()?;
        job.order(0, Order::Init { traffic_class: -1 })?;
        job.both_ways(1, Sizes::Tiny)?;
        job.drain()
    })
}

/// An abort unmaps its buffers, so a resend that touched them would crash the rank.
#[test]
fn an_abort_amid_resets_spares_other_comms() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        let abort_some = |job: &mut Job| {
            for round in 0..8 {
                let (sender, receiver) =
                    job.join((round % 2, 0), (1 - round % 2, 0), Sizes::Large)?;
                job.until("a message", |job| Ok(job.comm(receiver).done > 0))?;
                let (aborted, other) = if round < 4 {
                    (sender, receiver)
                } else {
                    (receiver, sender)
                };
                job.order(aborted.0, Order::Close(aborted.1))?;
                mentions(&job.failure(other)?, &["ncclRemoteError", "aborted"])?;
            }
            Ok(())
        };
        job.amid(
            || reset_some(site).map(|()| sleep(seconds(0.1))),
            abort_some,
        )?;
        job.flows()?;
        job.drain()
    })
}
