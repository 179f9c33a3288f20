//! Many peers, and one process's memory and descriptors.

use anyhow::{Result, ensure};

use crate::agent::Order;
use crate::job::{Job, seconds};
use crate::site::{Layout, run};
use crate::stream::Sizes;

/// `PEERS` tries another number, with limits in proportion.
fn peers() -> Result<usize> {
    Ok(std::env::var("PEERS").map_or(Ok(90), |count| count.parse())?)
}

/// So many communicators of rank 0 each get a comm to rank 1, and so a session.
fn meet(job: &mut Job, count: usize, sizes: Sizes) -> Result<()> {
    for _ in 0..count {
        let (receiver, handle) = job.listen((1, 0), sizes)?;
        job.group.send(0, Order::Meet { sizes, handle })?;
        job.expect((0, receiver.1), receiver);
    }
    job.order(0, Order::Report).map(drop)
}

#[test]
fn lanes_give_way_to_new_peers() -> Result<()> {
    run(Layout::Rails, |site| {
        // In so deep a queue, BBR leaves some of the last flows a hundredth of the others' share.
        site.sh("a", "echo reno >/proc/sys/net/ipv4/tcp_congestion_control")?;
        let (mut job, peers) = (Job::start(&site.ranks(2), 2)?, peers()?);
        let link = format!("root tbf rate {}mbit burst 128k limit 8m", peers * 40 / 9);
        site.sh("a", &format!("tc qdisc change dev eth0 {link}"))?;
        job.order(1, Order::LimitDescriptors(2 * peers as u64 + 40))?;
        job.restart(-1)?;
        for _ in 0..3 {
            meet(&mut job, peers / 3, Sizes::Medium)?;
            job.flows()?;
        }
        job.until("lanes to leave", |job| {
            job.healthy()?;
            Ok(job
                .last_usage(1)
                .is_some_and(|it| it.descriptors <= peers + 40))
        })?;
        job.flows()?;
        job.drain()?;
        ensure!(
            job.recoveries() == 0,
            "a lane's leaving was taken for a fault"
        );
        let far = job.lines(0, " ms away");
        ensure!(far.is_empty(), "a queue passed for distance: {far:?}");
        Ok(())
    })
}

#[test]
fn a_receiver_that_posts_nothing_holds_no_more_than_its_budget() -> Result<()> {
    run(Layout::Rails, |site| {
        let peers = peers()?;
        let budget = peers << 17;
        let launch = site.ranks(2).env("RUSTNET_MEMORY", budget.to_string());
        let mut job = Job::start(&launch, 2)?;
        let post = |sends, receives| move || Order::Post { sends, receives };
        job.order_all(post(false, false))?;
        meet(&mut job, peers, Sizes::Small)?;
        job.opens()?;
        let before = [job.usage(0)?.memory, job.usage(1)?.memory];
        job.order_all(post(true, false))?;
        job.endure(seconds(2.0))?;
        let early: usize = (0..peers).map(|comm| job.comm((0, comm)).done).sum();
        ensure!(early > peers, "only {early} messages came early");
        for (rank, before) in before.into_iter().enumerate() {
            let grown = job.usage(rank)?.memory.saturating_sub(before);
            println!("measured: rank {rank} took {grown} bytes of a budget of {budget}");
            ensure!(grown <= budget, "rank {rank} took {grown} bytes");
        }
        job.resume()?;
        job.drain()
    })
}
