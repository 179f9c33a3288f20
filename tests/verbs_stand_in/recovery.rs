//! Faults that need GPU memory, or a NIC that misbehaves.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use plugin_loader::net::Request;
use plugin_loader::{Buffer, RecvComm, SendComm, logger, ranks, wait, wait_for};

use crate::gpu::{Gpu, LEN};
use crate::host::{Event, assert_holds, control, exercise, host, raise, start, trace};
use crate::transfer::transfer;

/// One card, talking to itself, leaves no other device to move to.
const ONE_NIC: &str = "NCCL_IB_HCA=mlx5_0 RUSTNET_TRANSPORT=auto";

fn wait_for_fallback() -> Result<()> {
    wait(|| Ok(logger::last_warning().filter(|text| text.contains("falling back")))).map(drop)
}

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
        // SAFETY: that is its type.
        let break_reads = unsafe { control::<extern "C" fn(bool)>("stand_in_break_reads")? };
        break_reads(true);
        let mut flush = pair
            .1
            .iflush(&[to.span(..)])?
            .context("nothing was flushed")?;
        let mut done = || Ok(pair.1.test_without_sizes(&mut flush)?.then_some(()));
        if rank.input()? {
            ensure!(wait_for(Duration::from_millis(200), &mut done)?.is_none());
            break_reads(false);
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

/// Tests a send and its receive until `limit`, and says whether the receive is done.
fn arrives(
    pair: &(SendComm, RecvComm),
    (send, receive): &mut (Option<Request>, Request),
    limit: Duration,
) -> Result<bool> {
    let done = wait_for(limit, || {
        if let Some(request) = send
            && pair.0.test(request)?.is_some()
        {
            *send = None;
        }
        pair.1.test(receive)
    });
    Ok(done?.is_some())
}

#[test]
fn gpu_memory_that_a_kernel_polls_waits_for_rdma_and_is_never_copied() -> Result<()> {
    ranks::enter(|rank| {
        let pair = start()?.pair(0, 0)?;
        let (source, target) = (Buffer::new(4096)?, Gpu::new(false)?);
        let (from, to) = (pair.0.register(&source)?, target.register(&pair.1)?);
        raise(0, Event::PortError)?;
        wait_for_fallback()?;
        source.fill(.., 2);
        target.fill(4096, 1)?;
        let (port_returns, marked) = rank.input()?;
        let receive = wait(|| match marked {
            true => pair.1.irecv_polled(to.span(..4096), 0),
            false => pair.1.irecv(&[(to.span(..4096), 0)]),
        })?;
        let mut requests = (Some(wait(|| pair.0.isend(from.span(..), 0))?), receive);
        let long = Duration::from_secs(30);
        if port_returns {
            ensure!(!arrives(&pair, &mut requests, Duration::from_millis(300))?);
            raise(0, Event::PortActive)?;
            ensure!(arrives(&pair, &mut requests, long)?);
        } else {
            ensure!(arrives(&pair, &mut requests, long).is_err());
        }
        target.verify(4096, if port_returns { 2 } else { 1 })
    });
    trace(&host(ONE_NIC).input((true, true)))?;
    // Without the mark, any receive may be one that is polled.
    let host = host(ONE_NIC).env("NCCL_NET_OPTIONAL_RECV_COMPLETION", "0");
    let trace = trace(&host.env("RUSTNET_PEER_TIMEOUT", "3").input((false, false)))?;
    assert_holds(&trace, &["wrong sum", "NCCL_PROTO=Simple"]);
    Ok(())
}

#[test]
fn links_that_carry_pings_and_nothing_more_give_way_to_tcp() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(0, 0)?;
        // SAFETY: that is its type.
        unsafe { control::<extern "C" fn()>("stand_in_break_large_writes")?() };
        exercise(&pair)
    });
    assert_holds(
        &trace(&host(ONE_NIC))?,
        &["keep failing under load", "status 4"],
    );
    Ok(())
}
