//! Registration, GPU memory and flushes.

use anyhow::{Context, Result, ensure};
use plugin_loader::{Buffer, ranks};

use crate::gpu::{Gpu, LEN};
use crate::host::{exercise, host, shaped, start, trace};
use crate::transfer::transfer;

#[test]
fn gpu_memory_moves_and_is_flushed_without_the_cpu_touching_it() -> Result<()> {
    ranks::enter(|rank| {
        let pair = start()?.pair(1, 2)?;
        let (source, target) = (Gpu::new(rank.input()?)?, Gpu::new(rank.input()?)?);
        let (from, to) = (source.register(&pair.0)?, target.register(&pair.1)?);
        let plain = Buffer::new(LEN)?;
        let (plain_from, plain_to) = (pair.0.register(&plain)?, pair.1.register(&plain)?);
        for (seed, len) in (0..).step_by(2).zip([1, 8, 64, 5000, LEN]) {
            source.fill(len, seed)?;
            transfer(&pair, from.span(..len), to.span(..len), || {
                target.verify(len, seed)
            })?;
            let mut flush = pair
                .1
                .iflush(&[to.span(..len)])?
                .context("nothing was flushed")?;
            plugin_loader::wait(|| Ok(pair.1.test_without_sizes(&mut flush)?.then_some(())))?;
            transfer(&pair, from.span(..len), plain_to.span(..len), || {
                plain.verify(..len, seed)
            })?;
            // As under LL, where the sender's buffer stays on the host.
            plain.fill(..len, seed + 1);
            transfer(&pair, plain_from.span(..len), to.span(..len), || {
                target.verify(len, seed + 1)
            })?;
        }
        transfer(&pair, from.span(..0), to.span(..0), || Ok(()))?;
        ensure!(
            pair.1
                .iflush(&[to.span(..0), plain_to.span(..8)])?
                .is_none()
        );
        Ok(())
    });
    for dmabuf in [false, true] {
        let trace = trace(&host("").input(dmabuf))?;
        assert_eq!(trace.contains("dma-buf"), dmabuf, "{trace}");
        assert_eq!(trace.matches("read on mlx5_1").count(), 5, "{trace}");
    }
    Ok(())
}

#[test]
fn a_buffer_is_pinned_once_and_never_through_a_stale_entry() -> Result<()> {
    const POOL: usize = 3 << 20;
    ranks::enter(|_| {
        let context = start()?;
        let pairs = [context.pair(1, 2)?, context.pair(1, 2)?];
        let pool = Buffer::new(POOL)?;
        let first = pairs[0].0.register(&pool)?;
        let second = pairs[1].0.register(&pool)?;
        // A part that stays must not keep the whole alive, which may be unmapped next.
        let _part = pairs[0].0.register_part(&pool, ..64)?;
        first.deregister()?;
        println!("one is left");
        second.deregister()?;
        println!("none is left");
        exercise(&pairs[0])
    });
    let trace = trace(&host("NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_2"))?;
    let pinned = trace
        .matches(&format!("register {POOL} bytes relaxed"))
        .count();
    let (_, between) = trace.split_once("one is left").context("no mark")?;
    let (between, _) = between.split_once("none is left").context("no mark")?;
    assert_eq!(
        between.matches(&format!("release {POOL} ")).count(),
        pinned,
        "{trace}"
    );
    assert!(
        (1..=3).contains(&pinned),
        "more than once a device: {trace}"
    );

    let trace = crate::host::trace(&host("NCCL_IB_PCI_RELAXED_ORDERING=0"))?;
    assert!(
        trace.contains("strict") && !trace.contains("relaxed"),
        "{trace}"
    );
    Ok(())
}

#[test]
fn thousands_of_dmabufs_fit_the_usual_limit_on_descriptors() -> Result<()> {
    ranks::enter(|_| {
        let (pair, gpu) = (start()?.pair(1, 2)?, Gpu::new(true)?);
        Result::<Vec<_>>::from_iter((0..3000).map(|_| gpu.register(&pair.1))).map(drop)
    });
    let host = host("").prefix(0, ["prlimit", "--nofile=1024"]);
    host.run::<()>().map(drop)
}

#[test]
fn dmabufs_take_data_direct_where_a_nic_has_it() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(0, 1)?;
        let (source, target) = (Gpu::new(true)?, Gpu::new(true)?);
        let (from, to) = (source.register(&pair.0)?, target.register(&pair.1)?);
        source.fill(LEN, 1)?;
        transfer(&pair, from.span(..), to.span(..), || target.verify(LEN, 1))
    });
    for (variables, count) in [("", 2), ("NCCL_IB_DATA_DIRECT=0", 0)] {
        let trace = trace(&shaped("data-direct", variables))?;
        assert_eq!(
            trace.matches("through Data Direct").count(),
            count,
            "{trace}"
        );
    }
    Ok(())
}
