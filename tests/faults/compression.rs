//! `RUSTNET_COMPRESS`, judged by the bytes that cross the switch.

use anyhow::{Result, ensure};

use crate::agent::Order;
use crate::job::Job;
use crate::keys::keyed;
use crate::resets::reset_some;
use crate::site::{Layout, Site, run};
use crate::stream::Sizes;

const COMPRESS: &str = "RUSTNET_COMPRESS";

/// Whether each of the two hosts sends clearly fewer bytes than its messages have.
fn compressing(site: &Site, job: &mut Job) -> Result<[bool; 2]> {
    let mut count = |goal| -> Result<[(usize, u64); 2]> {
        let done = |job: &Job| [job.comm((0, 0)).done, job.comm((1, 1)).done];
        job.until("messages", |job| Ok(done(job).iter().all(|&it| it >= goal)))?;
        job.drain()?;
        let [a, b] = done(job);
        let counts = [(a, site.sent("a0")?), (b, site.sent("b0")?)];
        let (sends, receives) = (true, true);
        job.order_all(|| Order::Post { sends, receives })?;
        Ok(counts)
    };
    let before = count(16)?;
    let after = count(before[0].0.max(before[1].0) + 10)?;
    Ok([0, 1].map(|host| {
        let payload: usize = (before[host].0..after[host].0)
            .map(|n| Sizes::Tensors.of(n))
            .sum();
        ((after[host].1 - before[host].1) as f64) < 0.9 * payload as f64
    }))
}

fn slow_links(site: &Site) -> Result<()> {
    let slow = "tc qdisc replace dev eth0 root tbf rate 60mbit burst 64k limit 8m";
    site.sh("a", slow).and(site.sh("b", slow)).map(drop)
}

#[test]
fn a_full_link_is_compressed_unless_the_sender_forbids_it() -> Result<()> {
    run(Layout::Rails, |site| {
        slow_links(site)?;
        let launch = site.ranks(2).rank_env(0, COMPRESS, " 'Off'\r");
        let mut job = Job::flowing(&launch, Sizes::Tensors)?;
        ensure!(compressing(site, &mut job)? == [false, true]);
        job.drain()
    })
}

#[test]
fn with_a_key_it_must_be_asked_for() -> Result<()> {
    run(Layout::Rails, |site| {
        slow_links(site)?;
        let launch = keyed(site)?.rank_env(0, COMPRESS, "auto");
        let mut job = Job::flowing(&launch, Sizes::Tensors)?;
        ensure!(compressing(site, &mut job)? == [true, false]);
        job.drain()
    })
}

#[test]
fn compressed_traffic_is_exact_through_resets_and_a_failover() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&site.ranks(2).env(COMPRESS, "on"), Sizes::Tensors)?;
        ensure!(compressing(site, &mut job)? == [true; 2]);
        job.amid(|| reset_some(site), |job| job.recovers(20))?;
        site.filter(&["a0", "b0"], "drop")?;
        job.settles_on(site, 1)?;
        job.drain()
    })
}
