//! What rustnet promises beyond the contract when things go wrong.

use anyhow::{Context, Result, ensure};
use plugin_loader::gin::{Group, Signal};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Code, wait};

use crate::gpu::{join, table};

fn failure<T>(result: Result<T>, code: Code, parts: &[&str]) -> Result<()> {
    let error = result.err().context("the call succeeded")?;
    let text = format!("{error:#}");
    ensure!(
        Code::of(&error) == Some(code) && parts.iter().all(|part| text.contains(part)),
        "{text}"
    );
    Ok(())
}

#[test]
fn connect_names_the_rank_that_is_missing() -> Result<()> {
    ranks::enter(|rank| {
        let table = table()?;
        let stay_away = || match rank.index() {
            1 => rank.barrier().map(|()| rank.exit(())),
            _ => Ok(()),
        };
        // SAFETY: this is the plugin's own `ctx`.
        let joined = unsafe { Group::join_with(table, rank, 0, [table.init()?; 2], stay_away) };
        failure(
            joined,
            Code::REMOTE,
            &["for rank 1 to connect", "RUSTNET_GIN_TIMEOUT"],
        )?;
        rank.barrier()
    });
    Launch::this_test(2)
        .env("RUSTNET_GIN_TIMEOUT", "1")
        .run::<()>()
        .map(drop)
}

#[test]
fn registration_names_the_rank_that_is_missing_and_the_others_hear_of_it() -> Result<()> {
    ranks::enter(|rank| {
        let group = join(rank)?;
        match rank.index() {
            0 => failure(
                group.window(8, 0),
                Code::REMOTE,
                &["for rank 2 (", "to register a window"],
            )?,
            1 => failure(
                group.window(8, 0),
                Code::REMOTE,
                &["rank 0", "for rank 2 ("],
            )?,
            _ => wait(|| Ok(group.has_failed()?.then_some(())))?,
        }
        rank.barrier()
    });
    Launch::this_test(3)
        .rank_env(0, "RUSTNET_GIN_TIMEOUT", "4")
        .run::<()>()
        .map(drop)
}

#[test]
fn bad_arguments_are_named_and_spoil_nothing() -> Result<()> {
    ranks::enter(|rank| {
        let group = join(rank)?;
        let window = group.window(64 << rank.index(), 0)?;
        let put = |peer, from, to| group.put((0, peer), (&window, from), (&window, to), 8, None);
        if rank.index() == 1 {
            let invalid = Code::INVALID_ARGUMENT;
            failure(put(2, 0, 0), invalid, &["no rank 2 among 2"])?;
            failure(put(0, 121, 0), invalid, &["offset 121", "which has 128"])?;
            failure(put(0, 0, 57), invalid, &["at rank 0", "which has 64"])?;
            failure(
                group.get((0, 0), (&window, 57), (&window, 0), 8),
                invalid,
                &["which has 64"],
            )?;
            failure(
                group.signal((0, 0), Signal::Increment(&window, 4)),
                invalid,
                &["aligned"],
            )?;
            group.finish([
                put(0, 120, 56)?,
                group.signal((0, 0), Signal::Increment(&window, 0))?,
            ])?;
        } else {
            group.await_word(&window, 0, 1, &mut Vec::new())?;
        }
        group.meet(rank)
    });
    Launch::this_test(2).run::<()>().map(drop)
}

#[test]
fn puts_for_a_window_or_a_rank_that_is_gone_are_dropped_and_gets_fail() -> Result<()> {
    ranks::enter(|rank| {
        const LEN: usize = 2 << 20;
        let group = join(rank)?;
        let (doomed, kept) = (group.window(LEN, 0)?, group.window(8, 0)?);
        if rank.index() == 1 {
            let buffer = group.deregister(doomed)?;
            rank.barrier()?;
            group.await_word(&kept, 0, 1, &mut Vec::new())?;
            ensure!(buffer.find_other(.., 0).is_none());
            group.close([kept])?;
            return rank.barrier();
        }
        doomed.buffer.set(.., 1);
        let put = |len, signal| {
            group.put(
                (0, 1),
                (&doomed, 0),
                (&doomed, 0),
                len,
                Some(Signal::Increment(signal, 0)),
            )
        };
        rank.barrier()?;
        group.finish([put(8, &doomed)?, put(LEN, &kept)?])?;
        rank.barrier()?;
        group.finish([put(LEN, &kept)?])?;
        let get = group.get((0, 1), (&kept, 0), (&kept, 0), 8)?;
        failure(
            group.finish([get]),
            Code::INVALID_USAGE,
            &["rank 1", "closed"],
        )
    });
    Launch::this_test(2).run::<()>().map(drop)
}

#[test]
fn an_idle_group_is_not_reported_as_waiting() -> Result<()> {
    ranks::enter(|rank| {
        let _group = join(rank)?;
        std::thread::sleep(std::time::Duration::from_millis(2500));
        let lines = plugin_loader::logger::lines();
        let waits = lines.iter().find(|line| line.text.contains("waiting for"));
        ensure!(waits.is_none(), "{waits:?}");
        rank.barrier()
    });
    let launch = Launch::this_test(2).env("RUSTNET_PEER_TIMEOUT", "2");
    launch.run::<()>().map(drop)
}

#[test]
fn ranks_that_close_together_warn_of_nothing() -> Result<()> {
    ranks::enter(|rank| {
        (0..10).try_for_each(|_| join(rank)?.close([]))?;
        Ok(plugin_loader::logger::last_warning())
    });
    assert_eq!(
        Launch::this_test(3).run::<Option<String>>()?,
        [None, None, None]
    );
    Ok(())
}

#[test]
fn off_offers_no_device() -> Result<()> {
    ranks::enter(|_| table()?.init().and_then(|_| table()?.devices()));
    let counts = Launch::this_test(2)
        .rank_env(0, "RUSTNET_GIN", " Off")
        .run::<usize>()?;
    assert_eq!(counts, [0, 1]);
    Ok(())
}
