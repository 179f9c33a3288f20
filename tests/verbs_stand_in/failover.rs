//! Where traffic goes after a fault, and what is no fault.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use plugin_loader::{Buffer, Library, logger, ranks, wait, wait_for};

use crate::gpu::{Gpu, LEN};
use crate::host::{Event, assert_holds, exercise, host, raise, shaped, stand_in, start, trace};
use crate::transfer::transfer;

/// A counter or a switch of the stand-in for libcuda.
fn cuda(name: &str) -> Result<&'static AtomicI32> {
    let library = Box::leak(Box::new(Library::open(Path::new("libcuda.so.1"))?));
    let symbol = library.symbol(name).context("not the stand-in")?;
    // SAFETY: that is its type, and the library stays open.
    Ok(unsafe { &*symbol.cast() })
}

fn wait_for_warning(part: &str) -> Result<()> {
    wait(|| Ok(logger::last_warning().filter(|text| text.contains(part)))).map(drop)
}

/// Through a far NIC, NCCL's LL128 can read half a line, and Simple can read before the data lands.
#[test]
fn gpu_buffers_take_only_the_nics_that_nccl_would_allow() -> Result<()> {
    ranks::enter(|rank| {
        let pair = start()?.pair(0, 0)?;
        let (source, target) = (Gpu::new(false)?, Gpu::new(false)?);
        let (from, to) = (source.register(&pair.0)?, target.register(&pair.1)?);
        for nic in rank.input::<Vec<i32>>()? {
            raise(nic, Event::PortError)?;
        }
        wait_for_warning("now takes")?;
        let staged = |polled: bool| {
            let (uploads, seed) = (cuda("stand_in_uploads")?, polled.into());
            source.fill(8192, seed)?;
            let receive = wait(|| match polled {
                true => pair.1.irecv_polled(to.span(..8192), 0),
                false => pair.1.irecv(&[(to.span(..8192), 0)]),
            })?;
            pair.0.send(from.span(..8192), 0)?;
            pair.1.wait(receive)?;
            target.verify(8192, seed)?;
            anyhow::Ok(uploads.swap(0, Relaxed) > 0)
        };
        Ok([staged(false)?, staged(true)?])
    });
    // The first device is mlx5_6. It shares a switch with mlx5_7, and a CPU with mlx5_4 and mlx5_5.
    for (level, down, staged) in [
        ("", vec![6], [false, false]),
        ("", vec![6, 7], [true, true]),
        ("phb", vec![6, 7], [false, true]),
        ("PHB", vec![4, 5, 6, 7], [true, true]),
        ("SYS", vec![4, 5, 6, 7], [false, true]),
    ] {
        let host = shaped("switches", "").env("NCCL_NET_GDR_LEVEL", level);
        assert_eq!(
            host.input(&down).run::<[bool; 2]>()?,
            [staged],
            "{level} {down:?}"
        );
    }
    Ok(())
}

#[test]
fn staging_has_a_context_of_its_own_and_shows_no_flag_before_its_line() -> Result<()> {
    ranks::enter(|_| {
        const LINES: usize = 5;
        let pair = start()?.pair(0, 0)?;
        let (source, target) = (Buffer::new(LINES * 128)?, Gpu::new(false)?);
        let (from, to) = (pair.0.register(&source)?, target.register(&pair.1)?);
        raise(0, Event::PortError)?;
        wait_for_warning("falling back")?;
        cuda("stand_in_backwards")?.store(1, Relaxed);
        for (value, lines) in [(1, LINES), (2, 1)] {
            source.set(.., value);
            std::thread::scope(|scope| {
                let kernel = scope.spawn(|| target.await_lines(lines, value));
                let receive = wait(|| pair.1.irecv_polled(to.span(..lines * 128), 0))?;
                pair.0.send(from.span(..lines * 128), 0)?;
                pair.1.wait(receive)?;
                kernel.join().unwrap()
            })?;
        }
        ensure!(cuda("stand_in_contexts")?.load(Relaxed) == 1);
        Ok(())
    });
    host("NCCL_IB_HCA=mlx5_0 RUSTNET_TRANSPORT=auto")
        .run::<()>()
        .map(drop)
}

#[test]
fn a_registration_that_fails_after_a_failover_is_reported_and_tried_again() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(0, 0)?;
        let (source, target) = (Buffer::new(LEN)?, Buffer::new(LEN)?);
        let (from, to) = (pair.0.register(&source)?, pair.1.register(&target)?);
        let send = || transfer(&pair, from.span(..), to.span(..), || Ok(()));
        stand_in().registrations_fail.store(1, Relaxed);
        raise(0, Event::PortError)?;
        send()?;
        stand_in().registrations_fail.store(0, Relaxed);
        std::thread::sleep(Duration::from_millis(1100));
        send()
    });
    let registered = format!("register {LEN} bytes relaxed on mlx5_1");
    let trace = trace(&host("NCCL_IB_HCA=mlx5_0,mlx5_1"))?;
    assert_holds(&trace, &["mlx5_1 cannot register", &registered]);
    Ok(())
}

/// With one subnet for each cable, the devices that NCCL pairs up may not be the ones that meet.
#[test]
fn devices_that_cannot_meet_give_way_to_ones_that_can() -> Result<()> {
    ranks::enter(|_| exercise(&start()?.pair(0, 1)?));
    assert_holds(&trace(&shaped("grace", ""))?, &["now takes"]);
    Ok(())
}

#[test]
fn congestion_causes_no_failover_and_a_longer_time_out_is_kept() -> Result<()> {
    ranks::enter(|rank| {
        let pair = start()?.pair(1, 2)?;
        let (source, target) = (Buffer::new(LEN)?, Buffer::new(LEN)?);
        let (from, to) = (pair.0.register(&source)?, pair.1.register(&target)?);
        let made = stand_in().pairs_made.load(Relaxed);
        if rank.input()? {
            stand_in().paused.store(1, Relaxed);
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(1800));
                stand_in().paused.store(0, Relaxed);
            });
        } else {
            stand_in().large_write_ms.store(1800, Relaxed);
        }
        transfer(&pair, from.span(..), to.span(..), || Ok(()))?;
        Ok(stand_in().pairs_made.load(Relaxed) == made)
    });
    for (variables, paused, kept) in [
        ("", false, true),
        ("NCCL_IB_TIMEOUT=22", true, true),
        ("", true, false),
    ] {
        assert_eq!(
            host(variables).input(paused).run::<bool>()?,
            [kept],
            "{variables} {paused}"
        );
    }
    Ok(())
}

/// The descriptors of this process's TCP connections that are open both ways.
fn connections() -> Vec<i32> {
    let is_established = |&fd: &i32| {
        // The first byte of `tcp_info` is the state.
        let (mut state, mut len) = (0_u8, 1);
        // SAFETY: `state` has room for `len` bytes.
        unsafe {
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut state).cast(),
                &mut len,
            )
        };
        state == 1
    };
    (0..256).filter(is_established).collect()
}

#[test]
fn a_reset_of_the_tcp_connection_leaves_the_queue_pairs_alone() -> Result<()> {
    ranks::enter(|_| {
        let others = connections();
        let ours = || Vec::from_iter(connections().into_iter().filter(|fd| !others.contains(fd)));
        let pair = start()?.pair(1, 2)?;
        let made = stand_in().pairs_made.load(Relaxed);
        for end in [0, 1, 0] {
            let ends = wait(|| Ok(<[i32; 2]>::try_from(ours()).ok()))?;
            // SAFETY: the descriptor stays open.
            unsafe { libc::shutdown(ends[end], libc::SHUT_RDWR) };
            exercise(&pair)?;
            let replaced = wait_for(Duration::from_secs(20), || {
                Ok((ours().len() == 2).then_some(()))
            });
            replaced?.context("the connection is not replaced")?;
            exercise(&pair)?;
        }
        ensure!(
            stand_in().pairs_made.load(Relaxed) == made,
            "new queue pairs"
        );
        Ok(())
    });
    host("").run::<()>().map(drop)
}

#[test]
fn the_last_finalize_leaves_no_thread_that_is_connecting() -> Result<()> {
    ranks::enter(|_| {
        let threads = || {
            let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
            names
                .filter(|name| name.starts_with("rustnet-connect"))
                .count()
        };
        let context = start()?;
        stand_in().connect_ms.store(300, Relaxed);
        let (listener, mut handle) = context.listen(1)?;
        wait(|| Ok((context.connect(2, &mut handle)?.is_none() && threads() > 0).then_some(())))?;
        drop(listener);
        context.finalize()?;
        // A thread that has been joined is listed for a moment longer.
        let since = Instant::now();
        while threads() > 0 {
            ensure!(
                since.elapsed() < Duration::from_millis(100),
                "a thread is left"
            );
        }
        Ok(())
    });
    host("").run::<()>().map(drop)
}
