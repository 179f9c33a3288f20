//! Faults that need GPU memory, or a NIC that misbehaves.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use plugin_loader::{Buffer, ranks, wait, wait_for};

use crate::gpu::{Gpu, LEN};
use crate::host::{Event, assert_holds, exercise, host, raise, stand_in, start, trace};
use crate::transfer::transfer;

/// One card, talking to itself, leaves no other device to move to.
const ONE_NIC: &str = "NCCL_IB_HCA=mlx5_0 RUSTNET_TRANSPORT=auto";

#[test]
fn a_fatal_event_is_an_error_with_cause_and_remedy_at_both_ends() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(1, 2)?;
        exercise(&pair)?;
        raise(0, Event::DeviceFatal)?;
        let buffer = Buffer::new(LEN)?;
        let (from, to) = (pair.0.register(&buffer)?, pair.1.register(&buffer)?);
        ensure!(pair.0.send(from.span(..), 0).is_err() && pair.1.recv(to.span(..), 0).is_err());
        Ok(())
    });
    let trace = trace(&host("RUSTNET_TRANSPORT=auto"))?;
    let parts = [
        "acknowledged event 8",
        "mlx5_0 reported a fatal",
        "dmesg",
        "the peer gave up",
    ];
    assert_holds(&trace, &parts);
    Ok(())
}

#[test]
fn a_dmabuf_follows_the_traffic_to_another_device() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(1, 2)?;
        let (source, target) = (Gpu::new(true)?, Gpu::new(true)?);
        let (from, to) = (source.register(&pair.0)?, target.register(&pair.1)?);
        raise(1, Event::PortError)?;
        source.fill(LEN, 1)?;
        transfer(&pair, from.span(..), to.span(..), || target.verify(LEN, 1))?;
        let mut flush = pair
            .1
            .iflush(&[to.span(..)])?
            .context("nothing was flushed")?;
        wait(|| Ok(pair.1.test_without_sizes(&mut flush)?.then_some(())))
    });
    let trace = trace(&host(""))?;
    assert!(
        trace.contains("read on") && !trace.contains("read on mlx5_1"),
        "{trace}"
    );
    Ok(())
}

#[test]
fn a_flush_outlasts_a_passing_fault_and_reports_a_lasting_one() -> Result<()> {
    ranks::enter(|rank| {
        let (pair, target) = (start()?.pair(1, 2)?, Gpu::new(false)?);
        let to = target.register(&pair.1)?;
        stand_in().reads_fail.store(1, Relaxed);
        let mut flush = pair
            .1
            .iflush(&[to.span(..)])?
            .context("nothing was flushed")?;
        let mut done = || Ok(pair.1.test_without_sizes(&mut flush)?.then_some(()));
        if rank.input()? {
            ensure!(wait_for(Duration::from_millis(200), &mut done)?.is_none());
            stand_in().reads_fail.store(0, Relaxed);
            return wait(done);
        }
        ensure!(wait(done).is_err());
        Ok(())
    });
    trace(&host("").input(true))?;
    let trace = trace(&host("RUSTNET_PEER_TIMEOUT=2").input(false))?;
    assert_holds(&trace, &["cannot flush GPU memory", "status 12"]);
    Ok(())
}

#[test]
fn tcp_takes_over_gpu_buffers_through_staging() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(0, 0)?;
        let (source, target) = (Gpu::new(false)?, Gpu::new(false)?);
        let (from, to) = (source.register(&pair.0)?, target.register(&pair.1)?);
        raise(0, Event::PortError)?;
        for (seed, len) in (0..).zip([LEN, 8, 100_001]) {
            source.fill(len, seed)?;
            transfer(&pair, from.span(..len), to.span(..len), || {
                target.verify(len, seed)
            })?;
            ensure!(pair.1.iflush(&[to.span(..len)])?.is_none());
        }
        Ok(())
    });
    assert_holds(
        &trace(&host(ONE_NIC))?,
        &["falling back to TCP", "port is down"],
    );
    Ok(())
}

#[test]
fn links_that_carry_pings_and_nothing_more_give_way_to_tcp() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(0, 0)?;
        stand_in().large_writes_fail.store(1, Relaxed);
        exercise(&pair)
    });
    assert_holds(
        &trace(&host(ONE_NIC))?,
        &["keep failing under load", "status 4"],
    );
    Ok(())
}
