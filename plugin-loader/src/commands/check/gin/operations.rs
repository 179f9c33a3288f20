//! Puts, signals and gets.

use std::thread;

use anyhow::{Context, Result, ensure};
use plugin_loader::gin::{AllToAll, STRICT_ORDER, Signal, Slot};
use plugin_loader::wait;

use super::join;
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::process::{self, StoppedPeer};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "GIN: operations",
    cases: &[
        Case {
            name: "gin/put",
            rule: "A put of any size, 0 included, at any alignment, to any rank, itself included, changes exactly its bytes.",
            consequence: "Wrong data, with no error.",
            ranks: 3,
            seconds: 60,
            run: put,
            ..Case::PAIR
        },
        Case {
            name: "gin/signal-arithmetic",
            rule: "An increment adds 1 whatever `value` holds; an addition uses all 64 bits and wraps. A bare signal has NULL handles, and may be any word of a window.",
            consequence: "Kernels wait for ever, or go on too early.",
            run: arithmetic,
            ..Case::PAIR
        },
        Case {
            name: "gin/signal-contention",
            rule: "Signals from all ranks and contexts to one word are each applied once.",
            consequence: "Barriers hang now and then.",
            ranks: 3,
            run: contention,
            ..Case::PAIR
        },
        Case {
            name: "gin/signal-order",
            rule: "A signal becomes visible only after its own payload and every earlier put on its context.",
            consequence: "Kernels read data that has not arrived.",
            seconds: 60,
            run: |trial| all_to_all(trial, false),
            ..Case::PAIR
        },
        Case {
            name: "gin/signal-reset",
            rule: "A signal adds to what its word holds now: kernels zero it without telling the plugin.",
            consequence: "After `resetSignal` the old value comes back, and kernels go on too early.",
            seconds: 60,
            run: |trial| all_to_all(trial, true),
            ..Case::PAIR
        },
        Case {
            name: "gin/source-reuse",
            rule: "Once a put is done, its source may be overwritten.",
            consequence: "The peer gets the next round's data.",
            run: source_reuse,
            ..Case::PAIR
        },
        Case {
            name: "gin/no-back-pressure",
            rule: "It accepts 32 × `maxRecvs` puts for each context and peer without blocking, even while the peer is stopped.",
            consequence: "NCCL never repeats a put that gave no request, and a call that blocks stalls every peer.",
            one_host: true,
            run: no_back_pressure,
            ..Case::PAIR
        },
        Case {
            name: "gin/test-alone",
            rule: "A put onto its own source finishes through `test` alone.",
            consequence: "`ncclWaitSignal` in a CUDA graph hangs.",
            run: test_alone,
            ..Case::SOLO
        },
        Case {
            name: "gin/get",
            rule: "A get from any rank, itself included, has changed exactly its bytes once it is done and flushed.",
            consequence: "Wrong data, with no error.",
            seconds: 60,
            run: get,
            ..Case::PAIR
        },
        Case {
            name: "gin/passive-target",
            level: Extra,
            rule: "Puts and signals arrive while the target makes no call at all.",
            consequence: "From NCCL 2.30.3 `ginProgress` is called only while a context exists, and never after an error.",
            run: passive_target,
            ..Case::PAIR
        },
        Case {
            name: "gin/bounds",
            level: Extra,
            rule: "An offset outside a window, here or at the peer, is an error.",
            consequence: "`putValue` in NCCL 2.28.7 to 2.29.3 passes a wild offset, and memory is corrupted or leaked.",
            run: bounds,
            ..Case::PAIR
        },
    ],
};

/// Around the sizes at which plugins change their ways.
fn sizes(trial: &Trial) -> Vec<usize> {
    let powers = [8, 4 << 10, 16 << 10, 32 << 10, 512 << 10].into_iter();
    let around = powers.flat_map(|size| [size - 1, size, size + 1]);
    around
        .chain([0, 1, 64 << 20])
        .map(|size| trial.size(size))
        .collect()
}

fn put(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let (me, room) = (group.rank(), trial.size(64 << 20) + 64);
    let (source, target) = (group.window(room, 0)?, group.window(room, 0)?);
    let (signals, mut sent) = (group.window(8, STRICT_ORDER)?, 0);
    for (len, distance) in sizes(trial)
        .into_iter()
        .flat_map(|len| [(len, 0), (len, 1)])
    {
        sent += 1;
        let (from, to, way) = (sent % 7, 1 + sent % 13, (sent, (me + distance) % 3));
        source
            .buffer
            .fill(from..from + len, (sent * 3 + way.1) as u64);
        target.buffer.set(..to + len + 32, 0xee);
        group.meet(trial.rank)?;
        let signal = Some(Signal::Increment(&signals, 0));
        group.finish([group.put(way, (&source, from), (&target, to), len, signal)?])?;
        group.await_word(&signals, 0, sent as u64, &mut Vec::new())?;
        let what = || format!("a put of {len} bytes from offset {from} to {to}");
        target
            .buffer
            .verify(to..to + len, (sent * 3 + me) as u64)
            .with_context(what)?;
        let stray = [0..to, to + len..to + len + 32]
            .into_iter()
            .find_map(|range| target.buffer.find_other(range, 0xee));
        ensure!(
            stray.is_none(),
            "{} changed the byte at {}",
            what(),
            stray.unwrap_or(0)
        );
    }
    group.meet(trial.rank)
}

fn arithmetic(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let window = group.window(4096, 0)?;
    let (at, done, way) = (1032, 4088, (0, trial.peer()));
    let mut expected = 0u64;
    for (step, value) in (1..).zip([
        None,
        Some(0),
        Some(1 << 40),
        Some(u64::MAX - 4),
        Some(7),
        None,
    ]) {
        let signal = value.map_or(Signal::Increment(&window, at), |value| {
            Signal::Add(&window, at, value)
        });
        expected = expected.wrapping_add(value.unwrap_or(1));
        group.finish([
            group.signal(way, signal)?,
            group.signal(way, Signal::Add(&window, done, 1))?,
        ])?;
        group.await_word(&window, done, step, &mut Vec::new())?;
        plugin_loader::wait_for(trial.seconds(1.0), || {
            group
                .progress()
                .map(|()| (window.word(at) == expected).then_some(()))
        })?;
        let what = value.map_or("an increment".into(), |value| format!("adding {value:#x}"));
        ensure!(
            window.word(at) == expected,
            "after {what} the word is {:#x}, not {expected:#x}",
            window.word(at)
        );
        group.meet(trial.rank)?;
    }
    Ok(())
}

fn contention(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let (window, bursts) = (group.window(8, STRICT_ORDER)?, trial.rounds(300));
    for _ in 0..bursts {
        let burst = (0..48).map(|turn| group.signal((turn, turn % 3), Signal::Add(&window, 0, 3)));
        group.finish(burst.collect::<Result<Vec<_>>>()?)?;
    }
    let total = 48 * 3 * bursts as u64;
    group.await_word(&window, 0, total, &mut Vec::new())?;
    group.meet(trial.rank)?;
    ensure!(
        window.word(0) == total,
        "the word is {}, not {total}",
        window.word(0)
    );
    Ok(())
}

fn all_to_all(trial: &Trial, reset: bool) -> Result<()> {
    let group = join(trial)?;
    let most = trial.size(if reset { 64 << 10 } else { 8 << 20 });
    let mut exchange = AllToAll::new(&group, most)?;
    exchange.reset = reset;
    (0..trial.rounds(200))
        .try_for_each(|round| exchange.round(&group, most >> (3 * (round % 5))))?;
    group.meet(trial.rank)
}

fn source_reuse(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let most = trial.size(16 << 20);
    let (window, signals) = (group.window(most, 0)?, group.window(8, STRICT_ORDER)?);
    for (round, len) in (1..).zip([8, 4 << 10, most / 16, most, most, most]) {
        if trial.first() {
            window.buffer.fill(..len, round);
            group.finish([group.put((0, 1), (&window, 0), (&window, 0), len, None)?])?;
            window.buffer.set(len - 8..len, 0);
            window.buffer.set(..len, 0);
            group.finish([group.signal((0, 1), Signal::Increment(&signals, 0))?])?;
        } else {
            group.await_word(&signals, 0, round, &mut Vec::new())?;
            window
                .buffer
                .verify(..len, round)
                .with_context(|| format!("a put of {len} bytes"))?;
        }
        group.meet(trial.rank)?;
    }
    Ok(())
}

fn no_back_pressure(trial: &Trial) -> Result<()> {
    const LEN: usize = 64 << 10;
    let group = join(trial)?;
    let (window, signals) = (group.window(LEN, 0)?, group.window(8, STRICT_ORDER)?);
    let count = 32
        * group.plugin().properties(trial.device())?.max_recvs.max(1) as usize
        * group.contexts();
    if trial.first() {
        window.buffer.fill(.., 1);
        let stopped = StoppedPeer::wait(trial)?;
        let put = |turn| {
            let len = if turn % 16 == 0 { LEN } else { 1024 };
            let request = group.put(
                (turn, 1),
                (&window, 0),
                (&window, 0),
                len,
                Some(Signal::Increment(&signals, 0)),
            );
            group.progress().and(request)
        };
        let open = trial.promptly("putting to a stopped peer", || {
            (0..count).map(put).collect::<Result<Vec<_>>>()
        })?;
        drop(stopped);
        group.finish(open)?;
    } else {
        process::stop(trial)?;
        group.await_word(&signals, 0, count as u64, &mut Vec::new())?;
        window.buffer.verify(.., 1)?;
    }
    group.meet(trial.rank)
}

fn test_alone(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let window = group.window(8, STRICT_ORDER)?;
    window.buffer.fill(.., 1);
    let request = group.put((0, 0), (&window, 0), (&window, 0), 8, None)?;
    trial.promptly("testing without ginProgress", || {
        wait(|| Ok(group.test(&request)?.then_some(())))
    })?;
    window.buffer.verify(.., 1)
}

fn get(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    trial.skip_unless(group.plugin().has(Slot::Iget), "it has no iget")?;
    let room = trial.size(64 << 20) + 64;
    let (source, target) = (group.window(room, 0)?, group.window(room, 0)?);
    for (turn, len) in sizes(trial).into_iter().enumerate() {
        let (from, to) = (turn % 7, 1 + turn % 13);
        source
            .buffer
            .fill(from..from + len, (2 * turn + group.rank()) as u64);
        group.meet(trial.rank)?;
        for peer in 0..2 {
            target.buffer.set(..to + len + 32, 0xee);
            group.finish([group.get((turn, peer), (&source, from), (&target, to), len)?])?;
            group.flush(turn)?;
            let what = || format!("a get of {len} bytes from rank {peer}");
            target
                .buffer
                .verify(to..to + len, (2 * turn + peer) as u64)
                .with_context(what)?;
            let stray = [0..to, to + len..to + len + 32]
                .into_iter()
                .find_map(|range| target.buffer.find_other(range, 0xee));
            ensure!(
                stray.is_none(),
                "{} changed the byte at {}",
                what(),
                stray.unwrap_or(0)
            );
        }
        group.meet(trial.rank)?;
    }
    Ok(())
}

fn passive_target(trial: &Trial) -> Result<()> {
    let group = join(trial)?;
    let len = trial.size(8 << 20);
    let (window, signals) = (group.window(len, 0)?, group.window(8, STRICT_ORDER)?);
    if trial.first() {
        window.buffer.fill(.., 1);
        thread::sleep(trial.pause(400));
        group.finish([group.put(
            (0, 1),
            (&window, 0),
            (&window, 0),
            len,
            Some(Signal::Increment(&signals, 0)),
        )?])?;
    } else {
        trial.promptly("waiting without a call", || {
            wait(|| Ok((signals.word(0) == 1).then_some(())))
        })?;
        window.buffer.verify(.., 1)?;
    }
    group.meet(trial.rank)
}

fn bounds(trial: &Trial) -> Result<()> {
    let table = super::newest(trial)?;
    let wild = usize::MAX - 7;
    // An error may be final, so each attempt has a group of its own.
    for (from, to, word) in [
        (4089, 0, 0),
        (wild, 0, 0),
        (0, 4089, 0),
        (0, wild, 0),
        (0, 8, 4096),
    ] {
        let group = plugin_loader::gin::Group::join(table, trial.rank, trial.device())?;
        let window = group.window(4096, STRICT_ORDER)?;
        if trial.first() {
            let put = group.put(
                (0, 1),
                (&window, from),
                (&window, to),
                8,
                Some(Signal::Increment(&window, word)),
            );
            let refused = put.and_then(|request| group.finish([request])).is_err();
            ensure!(
                refused,
                "8 bytes from {from:#x} to {to:#x}, with a signal at {word:#x}, fitted 4096 bytes"
            );
            trial.signal()?;
        } else {
            wait(|| {
                // The target may learn of the error too.
                let _ = group.progress();
                Ok(trial.signalled()?.then_some(()))
            })?;
        }
    }
    Ok(())
}
