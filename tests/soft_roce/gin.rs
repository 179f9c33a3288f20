//! GIN on its direct links, and what happens when they fail.

use anyhow::{Context, Result, ensure};
use plugin_loader::gin::{AllToAll, Group, STRICT_ORDER, Signal};
use plugin_loader::ranks::{self, Launch, PARENT, Rank};
use plugin_loader::{logger, wait};

use crate::guest::{Guest, PATIENCE};

#[path = "../gin/gpu.rs"]
mod gpu;

const SIZES: [usize; 4] = [8, 200_000, 3000, 0];

/// Even ranks are at one end of the first cable, and odd ones at the other.
fn hosts(count: usize) -> Launch {
    let launch = Launch::this_test(count).deadline(3 * PATIENCE);
    (0..count).fold(launch, |launch, rank| {
        launch.rank_env(rank, "NCCL_IB_HCA", format!("rxe{}", rank % 2))
    })
}

fn logged(text: &str) -> bool {
    logger::lines().iter().any(|line| line.text.contains(text))
}

/// Makes rounds until rank 0 has heard from the parent, and some more.
fn exchange_through_a_fault(rank: &Rank, group: &Group) -> Result<()> {
    let mut exchange = AllToAll::new(group, SIZES[1])?;
    let mut rounds = || {
        SIZES
            .into_iter()
            .try_for_each(|len| exchange.round(group, len))
    };
    rounds()?;
    rank.send(PARENT, ())?;
    while !rank.all_gather(rank.try_recv::<()>(PARENT)?.is_some())?[0] {
        rounds()?;
    }
    rounds()?;
    group.meet(rank)
}

fn with_fault(launch: Launch, fault: impl FnOnce(&mut Guest) -> Result<()>) -> Result<()> {
    let mut guest = Guest::enter()?;
    let mut ranks = launch.env("RUSTNET_PEER_TIMEOUT", "16").spawn()?;
    (0..2).try_for_each(|rank| ranks.recv::<()>(rank))?;
    fault(&mut guest)?;
    ranks.send(0, ())?;
    ranks.wait::<()>().map(drop)
}

#[test]
fn puts_gets_and_signals_are_all_done_by_the_nic() -> Result<()> {
    ranks::enter(|rank| {
        let group = gpu::join(rank)?;
        let mut exchange = AllToAll::new(&group, SIZES[1])?;
        SIZES
            .into_iter()
            .try_for_each(|len| exchange.round(&group, len))?;
        let AllToAll { send, recv, .. } = &exchange;
        send.buffer.fill(..1000, rank.index() as u64);
        group.meet(rank)?;
        let peer = rank.index() ^ 1;
        group.finish([group.get((0, peer), (send, 0), (recv, 0), 1000)?])?;
        recv.buffer.verify(..1000, peer as u64)?;
        group.meet(rank)?;
        group.close(exchange.windows())?;
        ensure!(logged("direct operations and 0 by message") && logger::last_warning().is_none());
        Ok(())
    });
    let _guest = Guest::enter()?;
    hosts(2).run::<()>().map(drop)
}

#[test]
fn signals_applied_by_the_target_survive_lost_acknowledgements() -> Result<()> {
    ranks::enter(|rank| {
        exchange_through_a_fault(rank, &gpu::join(rank)?)?;
        ensure!(logged("without its direct link"));
        Ok(())
    });
    with_fault(hosts(2).env("RUSTNET_GIN_SIGNALS", "target"), |guest| {
        guest.drop_rdma(&[0])
    })
}

#[test]
fn a_blocked_path_fails_set_up_in_time_and_names_the_rank() -> Result<()> {
    ranks::enter(|rank| {
        ensure!(gpu::join(rank).is_err(), "it connected");
        logger::last_warning().context("no warning")
    });
    let mut guest = Guest::enter()?;
    guest.drop_rdma(&[0, 1])?;
    let hosts = hosts(3).env("RUSTNET_TRANSPORT", "rdma");
    let errors = hosts.env("RUSTNET_PEER_TIMEOUT", "2").run::<String>()?;
    // Whoever gives up first has the cause, and the others may only point to it.
    let has = |text: &'static str| move |error: &String| error.contains(text);
    assert!(errors.iter().all(has("connect: rank ")), "{errors:?}");
    assert!(errors.iter().any(has("is blocked")), "{errors:?}");
    Ok(())
}

/// Left pinned, its pages would stand in for whatever is next mapped and registered there.
#[test]
fn a_window_that_a_peer_never_matches_is_unpinned() -> Result<()> {
    ranks::enter(|rank| {
        let group = gpu::join(rank)?;
        if rank.index() == 1 {
            group.close([])?;
            return rank.barrier();
        }
        ensure!(group.window(8 << 20, 0).is_err());
        let status = std::fs::read_to_string("/proc/self/status")?;
        let pinned = status
            .split_whitespace()
            .skip_while(|word| *word != "VmPin:");
        let kibibytes: usize = pinned.skip(1).take(1).collect::<String>().parse()?;
        ensure!(kibibytes < 8 << 10, "{kibibytes} KiB are pinned");
        rank.barrier()
    });
    let _guest = Guest::enter()?;
    hosts(2).run::<()>().map(drop)
}

#[test]
fn an_add_in_doubt_is_an_error_on_every_rank() -> Result<()> {
    ranks::enter(|rank| {
        let group = gpu::join(rank)?;
        let window = group.window(8, STRICT_ORDER)?;
        rank.send(PARENT, ())?;
        let add = || group.signal((0, 1), Signal::Increment(&window, 0));
        if rank.index() == 0 {
            rank.recv::<()>(PARENT)?;
            group
                .finish([add()?])
                .err()
                .context("the add was reported done")?;
        }
        wait(|| Ok(group.has_failed()?.then_some(())))?;
        ensure!(add().is_err() && logged("RUSTNET_GIN_SIGNALS=target"));
        // It did arrive, so a second try would have been wrong.
        ensure!(window.word(0) == rank.index() as u64);
        rank.barrier()
    });
    with_fault(hosts(2), |guest| guest.drop_rdma(&[0]))
}

#[test]
fn a_port_that_goes_down_while_idle_costs_no_signal() -> Result<()> {
    ranks::enter(|rank| {
        let group = gpu::join(rank)?;
        let mut exchange = AllToAll::new(&group, SIZES[1])?;
        exchange.round(&group, 8)?;
        rank.send(PARENT, ())?;
        wait(|| Ok(logged("without its direct link to rank 1").then_some(())))?;
        rank.barrier()?;
        SIZES
            .into_iter()
            .try_for_each(|len| exchange.round(&group, len))?;
        group.meet(rank)
    });
    with_fault(hosts(2), |guest| guest.port_down(1))
}

#[test]
fn nics_stop_adding_before_the_target_starts() -> Result<()> {
    ranks::enter(|rank| {
        const BURSTS: u64 = 20;
        let group = gpu::join(rank)?;
        let window = group.window(8, STRICT_ORDER)?;
        for _ in 0..BURSTS {
            let burst = (0..8).map(|_| group.signal((0, 0), Signal::Add(&window, 0, 3)));
            group.finish(burst.collect::<Result<Vec<_>>>()?)?;
        }
        if rank.index() == 0 {
            group.await_word(&window, 0, 3 * 3 * 8 * BURSTS, &mut Vec::new())?;
        }
        ensure!(logged("not by NICs") == (rank.index() == 0) && logger::last_warning().is_none());
        group.meet(rank)
    });
    let _guest = Guest::enter()?;
    hosts(3)
        .rank_env(2, "RUSTNET_GIN_SIGNALS", "target")
        .run::<()>()
        .map(drop)
}

#[test]
fn windows_that_the_nic_cannot_reach_are_staged_behind_direct_writes() -> Result<()> {
    ranks::enter(|rank| {
        let group = gpu::join(rank)?;
        // First the signals alone are on the GPU, and then everything is.
        for gpu_from in [2, 0] {
            let mut index = 0..;
            let mut exchange = AllToAll::with(&group, SIZES[1], |len, flags| {
                match index.next() >= Some(gpu_from) {
                    true => gpu::window(&group, len, flags),
                    false => group.window(len, flags),
                }
            })?;
            SIZES
                .into_iter()
                .try_for_each(|len| exchange.round(&group, len))?;
        }
        group.meet(rank)?;
        group.close([])?;
        ensure!(!logged("after 0 direct operations") && logger::last_warning().is_none());
        Ok(())
    });
    let _guest = Guest::enter()?;
    gpu::run(hosts(2))
}
