//! Sends that are reported done before they have arrived, as they are on a full link.

use anyhow::{Result, ensure};
use libc::SIGKILL;

use crate::agent::Order;
use crate::job::{Comm, Job, mentions};
use crate::site::{Layout, Site, run};
use crate::stream::Sizes;

/// A comm whose sends are all done, while some of their bytes have yet to cross a slow link.
fn ahead(site: &Site, from: usize) -> Result<(Job, Comm, Comm)> {
    let slow = "for n in 0 1; do ip link set eth$n gso_max_segs 1
        tc qdisc replace dev eth$n root tbf rate 30mbit burst 32k limit 8m; done";
    site.sh(["a", "b"][from], slow)?;
    // Each holds some pieces, and all together half a second of them.
    let mut job = Job::start(&site.ranks(2).env("RUSTNET_FLOWS", "12"), 2)?;
    let (sender, receiver) = job.join((from, 0), (1 - from, 0), Sizes::Large)?;
    job.until("a full link", |job| Ok(job.comm(receiver).done >= 10))?;
    job.order(from, Order::Settle)?;
    job.order(1 - from, Order::Report)?;
    let early = job.comm(sender).done > job.comm(receiver).done;
    ensure!(early, "no send was done before it arrived");
    Ok((job, sender, receiver))
}

/// The receiver gets `sent` messages, and then hears that the sender has gone.
fn all_arrive(job: &mut Job, receiver: Comm, sent: usize) -> Result<()> {
    let error = job.failure(receiver)?;
    let done = job.comm(receiver).done;
    ensure!(done == sent, "{done} of {sent} arrived: {error}");
    Ok(())
}

#[test]
fn they_arrive_after_a_close_through_resets_and_a_failover() -> Result<()> {
    run(Layout::Rails, |site| {
        let (mut job, sender, receiver) = ahead(site, 0)?;
        let (sent, before) = (job.comm(sender).done, site.sent("a1")?);
        site.filter(&["a0"], "drop")?;
        job.order(0, Order::Close(sender.1))?;
        site.reset("a", "")?;
        job.until("a recovery", |job| Ok(job.recoveries() > 0))?;
        site.reset("b", "")?;
        all_arrive(&mut job, receiver, sent)?;
        ensure!(
            site.sent("a1")? > before + 50_000,
            "nothing was left to send"
        );
        Ok(())
    })
}

#[test]
fn they_arrive_after_the_last_communicator_has_gone() -> Result<()> {
    run(Layout::Rails, |site| {
        let (mut job, sender, receiver) = ahead(site, 1)?;
        let sent = job.comm(sender).done;
        job.order(1, Order::Finalize)?;
        all_arrive(&mut job, receiver, sent)
    })
}

#[test]
fn an_exit_waits_for_as_long_as_they_take() -> Result<()> {
    run(Layout::Rails, |site| {
        let (mut job, sender, receiver) = ahead(site, 1)?;
        let sent = job.comm(sender).done;
        // Some seconds for what is left, which is more than a silent peer is given at first.
        site.sh(
            "b",
            "tc qdisc change dev eth0 root tbf rate 4mbit burst 4k limit 8m",
        )?;
        job.exit(1)?;
        all_arrive(&mut job, receiver, sent)
    })
}

#[test]
fn the_receiver_gets_an_error_if_their_sender_is_killed() -> Result<()> {
    run(Layout::Rails, |site| {
        let (mut job, sender, receiver) = ahead(site, 0)?;
        let post = |sends, receives| Order::Post { sends, receives };
        job.order(1, post(false, false))?;
        job.order(0, post(true, false))?;
        job.until("sends that have no receive", |job| {
            Ok(job.comm(sender).done > job.comm(receiver).posted)
        })?;
        job.signal(0, SIGKILL);
        job.order(1, post(false, true))?;
        mentions(&job.failure(receiver)?, &["host-a", "exited or was killed"])
    })
}
