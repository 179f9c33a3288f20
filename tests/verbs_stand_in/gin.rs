//! GIN's direct links.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use plugin_loader::gin::{Group, Plugin, STRICT_ORDER, Signal};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Library, Source, logger, wait};

use crate::host::{assert_holds, control, host, hosts, stand_in, trace};

#[test]
fn an_add_that_was_answered_is_not_in_doubt_when_a_later_write_fails() -> Result<()> {
    ranks::enter(|rank| {
        const LEN: usize = 1 << 20;
        let library = Box::leak(Box::new(Library::open(Source::own()?.path())?));
        let group = Group::join(Plugin::all(library)[0], rank, 0)?;
        let (from, to) = (group.window(LEN, 0)?, group.window(LEN, 0)?);
        let signals = group.window(8, STRICT_ORDER)?;
        from.buffer.fill(.., 1);
        stand_in().large_writes_fail.store(1, Relaxed);
        // So that the plugin's own thread stands by, and all go out in one round.
        group.progress()?;
        let signal = group.signal((0, 0), Signal::Increment(&signals, 0))?;
        let put = |len| group.put((0, 0), (&from, 0), (&to, 0), len, None);
        // The completion of the first covers the add, and is polled together with the failure.
        group.finish([signal, put(64 << 10)?, put(LEN)?])?;
        ensure!(signals.word(0) == 1);
        to.buffer.verify(.., 1)
    });
    assert_holds(
        &trace(&host("NCCL_IB_PCI_RELAXED_ORDERING=0"))?,
        &["status 4"],
    );
    Ok(())
}

/// Two ranks, of which the first puts and signals.
fn two_ranks() -> Launch {
    static WIRES: AtomicUsize = AtomicUsize::new(0);
    let wire = format!("gin-{}-{}", std::process::id(), WIRES.fetch_add(1, Relaxed));
    hosts(2, "bond", "").env("STAND_IN_WIRE", wire)
}

#[test]
fn a_direct_link_comes_back_and_no_put_overtakes_another() -> Result<()> {
    ranks::enter(|rank| {
        const LEN: usize = 256 << 10;
        let library = Box::leak(Box::new(Library::open(Source::own()?.path())?));
        let group = Group::join(Plugin::all(library)[0], rank, 0)?;
        let (from, to) = (group.window(LEN, 0)?, group.window(LEN, 0)?);
        let signals = group.window(8, STRICT_ORDER)?;
        let is_back = || {
            logger::lines()
                .iter()
                .any(|it| it.text.contains("has its direct link"))
        };
        let mut last = 0;
        if rank.index() == 0 {
            // SAFETY: that is its type.
            unsafe { control::<extern "C" fn()>("stand_in_break_pairs")?() };
            let mut more = 3;
            while more > 0 {
                last += 1;
                from.buffer.fill(.., last);
                group.finish([group.put((0, 1), (&from, 0), (&to, 0), LEN, None)?])?;
                more -= u32::from(is_back());
                std::thread::sleep(Duration::from_millis(5));
            }
            group.finish([group.signal((0, 1), Signal::Increment(&signals, 0))?])?;
        }
        let last = rank.all_gather(last)?[0];
        if rank.index() == 1 {
            wait(|| {
                group
                    .progress()
                    .map(|()| (signals.word(0) == 1).then_some(()))
            })?;
            to.buffer.verify(.., last)?;
        }
        rank.barrier()
    });
    two_ranks().run::<()>().map(drop)
}

#[test]
fn direct_links_take_the_traffic_class_that_is_asked_for_and_keep_their_adds() -> Result<()> {
    ranks::enter(|rank| {
        let library = Box::leak(Box::new(Library::open(Source::own()?.path())?));
        let group = Group::join(Plugin::all(library)[0], rank, 0)?;
        let signals = group.window(8, STRICT_ORDER)?;
        for round in 0..50 {
            // The other rank's adds are under way meanwhile.
            if round == 10 * rank.index() {
                group.ask_for_traffic_class(96)?;
            }
            group.finish([group.signal((0, 1 - rank.index()), Signal::Increment(&signals, 0))?])?;
        }
        wait(|| {
            group
                .progress()
                .map(|()| (signals.word(0) == 50).then_some(()))
        })?;
        ensure!(logger::last_warning().is_none());
        ensure!(
            !logger::lines()
                .iter()
                .any(|it| it.text.contains("not by NICs"))
        );
        rank.barrier()
    });
    for (chosen, used) in [("", "tc=96;"), ("32", "tc=32;")] {
        let ranks = two_ranks().env("NCCL_GIN_IB_TC", chosen);
        let trace = trace(&ranks.env("NCCL_DEBUG", "INFO"))?;
        let last = trace.lines().rfind(|line| line.starts_with("connect "));
        assert!(last.is_some_and(|line| line.contains(used)), "{trace}");
    }
    Ok(())
}
