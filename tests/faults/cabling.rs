//! Hosts that are cabled to each other without a switch, with nothing set.

use anyhow::{Result, ensure};

use crate::job::{Job, mentions};
use crate::site::{Layout, SWITCH, Site, run};
use crate::stream::Sizes;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// In Mbit/s. The kernel gives the same speed for all of them, so only a measurement can tell.
const CABLE: u32 = 400;
const MANAGEMENT: u32 = 20;

fn manage(site: &Site, count: usize) -> Result<()> {
    (1..).zip(&NAMES[..count]).try_for_each(|(n, host)| {
        let (address, port) = (format!("192.168.0.{n}/24"), format!("{host}0"));
        site.cable(
            [[host, "mgmt", &address], [SWITCH, &port, "lan"]],
            MANAGEMENT,
        )
    })
}

/// The interface at the far end of a host's cable number `n` to `host`.
fn towards(host: usize, n: usize) -> String {
    format!("to{}{n}", NAMES[host])
}

/// Cable `n` between two hosts has the subnet 10.n.XY.0/24, in which host X is X.
fn join(site: &Site, x: usize, y: usize, n: usize) -> Result<()> {
    let subnet = 10 * (x.min(y) + 1) + x.max(y) + 1;
    let [near, far] = [x, y].map(|host| format!("10.{n}.{subnet}.{}/24", host + 1));
    let ends = [
        [NAMES[x], &towards(y, n), &near],
        [NAMES[y], &towards(x, n), &far],
    ];
    site.cable(ends, CABLE)
}

fn ring(site: &Site, count: usize, cables: usize) -> Result<()> {
    manage(site, count)?;
    (0..count * cables).try_for_each(|at| join(site, at % count, (at + 1) % count, at / count))
}

/// The part of what `host` sends that each of its `interfaces` takes.
fn shares(site: &Site, job: &mut Job, host: usize, interfaces: &[&str]) -> Result<Vec<f64>> {
    let sent = || -> Result<Vec<u64>> {
        interfaces
            .iter()
            .map(|it| site.sent_by(NAMES[host], it))
            .collect()
    };
    job.flows()?;
    let before = sent()?;
    (0..4).try_for_each(|_| job.flows())?;
    let moved = Vec::from_iter(
        sent()?
            .iter()
            .zip(before)
            .map(|(now, then)| (now - then) as f64),
    );
    Ok(moved
        .iter()
        .map(|it| it / moved.iter().sum::<f64>())
        .collect())
}

#[test]
fn neighbours_take_their_cable_whichever_devices_are_named() -> Result<()> {
    run(Layout::Empty, |site| {
        ring(site, 3, 1)?;
        // Anything can be sent to a default route, and nothing comes back.
        site.sh("a", "ip route add default via 192.168.0.254")?;
        let mut job = Job::start(&site.ranks_at(&NAMES[..3]), 3)?;
        for devices in [(0, 0), (1, 1), (0, 2), (2, 1)] {
            job.restart(-1)?;
            job.resume()?;
            for host in 0..3 {
                job.join((host, devices.0), ((host + 1) % 3, devices.1), Sizes::Large)?;
            }
            for host in 0..3 {
                let cable = towards((host + 1) % 3, 0);
                let shares = shares(site, &mut job, host, &[&cable, "mgmt"])?;
                ensure!(shares[0] > 0.99, "{devices:?}: {shares:?}\n{}", job.story());
                mentions(&job.lines(host, " takes ").concat(), &[&cable])?;
            }
            job.drain()?;
        }
        job.unwarned()
    })
}

#[test]
fn two_cables_to_a_neighbour_are_both_used() -> Result<()> {
    run(Layout::Empty, |site| {
        ring(site, 3, 2)?;
        let mut job = Job::start(&site.ranks_at(&NAMES[..2]), 2)?;
        job.both_ways(1, Sizes::Large)?;
        // Then one cable is too little even for a busy machine. Slowed under traffic, it would
        // hold acknowledgements back for long enough to look silent.
        job.drain()?;
        for (host, n) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let cable = towards(1 - host, n);
            let slower =
                format!("tc qdisc change dev {cable} root tbf rate 100mbit burst 32k limit 8m");
            site.sh(NAMES[host], &slower)?;
        }
        job.resume()?;
        for host in [0, 1] {
            let cables = [0, 1].map(|n| towards(1 - host, n));
            let shares = shares(site, &mut job, host, &[&cables[0], &cables[1], "mgmt"])?;
            let even = shares[0].min(shares[1]) > 0.2 && shares[2] < 0.01;
            ensure!(even, "{shares:?}\n{}", job.story());
        }
        job.undisturbed()
    })
}

#[test]
fn a_cable_that_is_dead_at_first_draws_a_warning_and_is_taken_once_it_works() -> Result<()> {
    run(Layout::Empty, |site| {
        ring(site, 3, 1)?;
        site.firewall("b", "iifname toa0 drop")?;
        let mut job = Job::start(&site.ranks_at(&NAMES[..2]), 2)?;
        job.join((0, 0), (1, 0), Sizes::Medium)?;
        job.flows()?;
        mentions(&job.warnings(0).concat(), &["now takes mgmt", "tob0 to"])?;
        site.heal()?;
        job.until("the cable", |job| {
            Ok(!job.lines(0, "is back on tob0").is_empty())
        })?;
        let shares = shares(site, &mut job, 0, &["tob0", "mgmt"])?;
        ensure!(shares[0] > 0.9, "{shares:?}");
        job.drain()
    })
}

#[test]
fn five_hosts_with_a_cable_between_each_two_all_meet() -> Result<()> {
    run(Layout::Empty, |site| {
        let pairs = || (0..5).flat_map(|x| (0..x).map(move |y| (x, y)));
        pairs().try_for_each(|(x, y)| join(site, x, y, 0))?;
        let mut job = Job::start(&site.ranks_at(&NAMES), 5)?;
        pairs().try_for_each(|(x, y)| job.join((x, 0), (y, 0), Sizes::Tiny).map(drop))?;
        job.flows()?;
        job.undisturbed()
    })
}

/// The recipe in `docs/switchless.md`: each host reaches the two far cables through the neighbour
/// that is on them.
fn forward(site: &Site) -> Result<()> {
    let subnet = |x: usize, y: usize| format!("10.0.{}{}", x.min(y) + 1, x.max(y) + 1);
    (0..4).try_for_each(|host| {
        let mut script =
            String::from("sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.rp_filter=2\n");
        for via in [(host + 1) % 4, (host + 3) % 4] {
            let (far, near) = (subnet(via, (host + 2) % 4), subnet(host, via));
            script += &format!("ip route add {far}.0/24 via {near}.{}\n", via + 1);
        }
        site.sh(NAMES[host], &script).map(drop)
    })
}

#[test]
fn opposite_hosts_of_a_ring_say_that_they_share_no_cable_until_neighbours_forward() -> Result<()> {
    run(Layout::Empty, |site| {
        ring(site, 4, 1)?;
        let mut job = Job::start(&site.ranks_at(&NAMES[..3]), 3)?;
        job.join((0, 0), (1, 0), Sizes::Tiny)?;
        job.join((0, 0), (2, 0), Sizes::Tiny)?;
        job.flows()?;
        job.until("a warning", |job| Ok(!job.warnings(0).is_empty()))?;
        let warnings = job.warnings(0);
        ensure!(warnings.len() == 1, "{warnings:?}");
        mentions(warnings[0], &["no cable with host-c", "takes mgmt"])?;

        forward(site)?;
        let mut job = Job::flowing(&site.ranks_at(&["a", "c"]), Sizes::Large)?;
        for host in [0, 2] {
            let shares = shares(site, &mut job, host, &["tob0", "tod0", "mgmt"])?;
            ensure!(shares[2] < 0.01, "{shares:?}\n{}", job.story());
        }
        job.undisturbed()
    })
}

#[test]
fn hosts_without_a_common_network_are_told_so() -> Result<()> {
    run(Layout::Empty, |site| {
        (0..4).try_for_each(|host| join(site, host, (host + 1) % 4, 0))?;
        let ranks = site.ranks_at(&["a", "c"]).env("RUSTNET_PEER_TIMEOUT", "1");
        let mut job = Job::start(&ranks, 2)?;
        let (sender, _) = job.join((0, 0), (1, 0), Sizes::Tiny)?;
        let error = job.failure(sender)?;
        ensure!(!error.contains("firewall"), error);
        mentions(&error, &["host-c", "share no network"])
    })
}
