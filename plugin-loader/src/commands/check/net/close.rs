//! Teardown, abort, exit and fork.

use std::ptr::null_mut;
use std::{fs, thread};

use anyhow::{Result, ensure};
use plugin_loader::{Code, Context};

use super::flow::{self, Flow, Plan};
use super::{End, exchange};
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::process;
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Teardown",
    cases: &[
        Case {
            name: "close/sender-first",
            rule: "What was reported sent arrives, even if the sender closes and finalizes before the receiver has asked for it.",
            consequence: "The last collective of a job fails on the slower ranks.",
            run: |trial| sender_leaves(trial, false),
            ..Case::PAIR
        },
        Case {
            name: "close/sender-exits",
            rule: "What was reported sent arrives, even if the sender exits right after its last `test` and closes nothing.",
            consequence: "A program that ends without destroying its communicator fails on the slower ranks.",
            run: |trial| sender_leaves(trial, true),
            ..Case::PAIR
        },
        Case {
            name: "close/receiver-first",
            rule: "A receiver that closes right after its last message causes no error for those sends, nor for other comms.",
            consequence: "A job that has finished its work reports a remote error.",
            run: receiver_first,
            ..Case::PAIR
        },
        Case {
            name: "close/abort-receiver",
            rule: "`deregMr` succeeds at once with receives outstanding, and nothing is written to that memory afterwards.",
            consequence: "`ncclCommAbort` frees the buffers before it closes the comm, and the plugin overwrites whatever comes there next.",
            run: |trial| abort(trial, !trial.first()),
            ..Case::PAIR
        },
        Case {
            name: "close/abort-sender",
            rule: "`deregMr` succeeds at once with sends outstanding, and that memory is not read afterwards. The peer never completes a receive with wrong data.",
            consequence: "`ncclCommAbort` crashes the process that was trying to recover.",
            run: |trial| abort(trial, trial.first()),
            ..Case::PAIR
        },
        Case {
            name: "close/stopped-peer",
            rule: "`deregMr`, the closes and `finalize` return and succeed without the peer's help.",
            consequence: "`ncclCommAbort` hangs exactly when it is needed, and the job cannot restart.",
            one_host: true,
            run: stopped_peer,
            ..Case::PAIR
        },
        Case {
            name: "close/null",
            rule: "`closeSend`, `closeRecv` and `deregMr` accept a null comm or handle.",
            consequence: "NCCL makes these calls after a failed set-up, and a crash hides the first error.",
            run: null,
            ..Case::SOLO
        },
        Case {
            name: "close/exit",
            rule: "A process can exit in mid-transfer, promptly and cleanly. Its peer may get an error, but no `SIGPIPE`.",
            consequence: "One rank's exit hangs, or kills the others before they can save their state.",
            one_host: true,
            run: exit,
            ..Case::PAIR
        },
        Case {
            name: "close/fork",
            rule: "Transfers go on unharmed when the process forks, whether the child lives on or exits.",
            consequence: "Starting or ending a data loader corrupts or breaks the rank's connections.",
            run: fork,
            ..Case::PAIR
        },
        Case {
            name: "close/on-exec",
            level: Extra,
            rule: "The plugin's descriptors are closed on `exec`.",
            consequence: "A program that a rank has started keeps its ports and connections open after the rank has died.",
            run: on_exec,
            ..Case::SOLO
        },
    ],
};

/// More than any socket's buffers hold, so that requests stay outstanding.
fn bulk(trial: &Trial) -> Plan {
    Plan::new(vec![trial.size(2 << 20); 64])
}

/// Takes an error code from the plugin as the peer's doing, unlike wrong data.
fn tolerate_error(result: Result<()>) -> Result<()> {
    result.or_else(|error| Code::of(&error).map(drop).ok_or(error))
}

fn sender_leaves(trial: &Trial, by_exit: bool) -> Result<()> {
    let context = trial.init()?;
    let ends = [End::open(trial, &context)?, End::open(trial, &context)?];
    let small = Plan::new([8, 0, 3000, 20_000, 1]);
    let mut flows = [
        ends[0].flow(&Plan::new([trial.size(1 << 20), 100]))?,
        ends[1].flow(&small)?,
    ];
    if !trial.first() {
        flows[0].run()?;
        thread::sleep(trial.pause(400));
        return trial.promptly("receiving from a sender that has left", || flows[1].run());
    }
    flow::finish_all(&mut flows)?;
    if by_exit {
        trial.rank.exit(trial.verdict());
    }
    drop(flows);
    ends.into_iter().try_for_each(End::close)?;
    context.finalize()
}

fn receiver_first(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let lasting = End::open(trial, &context)?;
    for size in [64, trial.size(256 << 10)] {
        let end = End::open(trial, &context)?;
        let mut flow = end.flow(&Plan::new([size; 4]))?;
        if trial.first() {
            // A slow poller, so that the close comes before some of its tests.
            while !flow.finished() {
                flow.poll()?;
                thread::sleep(trial.pause(20));
            }
        }
        flow.finish()?;
        end.close()?;
    }
    lasting.carry(&Plan::brief())
}

fn tear_down(trial: &Trial, ends: impl IntoIterator<Item = End>, context: Context) -> Result<()> {
    for end in ends {
        trial.promptly("in closeSend or closeRecv", || end.close())?;
    }
    trial.promptly("in finalize", || context.finalize())
}

fn abort(trial: &Trial, aborts: bool) -> Result<()> {
    const CANARY: u8 = 0x11;
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let mut flow = end.flow(&bulk(trial))?;
    if !aborts {
        // The abort may come first, and then the second message never completes.
        let mut aborted = false;
        tolerate_error(flow.run_until(|flow| {
            aborted = trial.signalled()?;
            Ok(aborted || flow.done() >= 2)
        }))?;
        if !aborted {
            trial.await_signal()?;
        }
        tolerate_error(flow.run_for(trial.pause(400)))?;
        trial.signal()?;
        drop(flow);
        return tear_down(trial, [end], context);
    }
    // The peer pauses after two messages, which leaves later ones begun here.
    flow.run_until(|flow| Ok(flow.done() >= 2 || (flow.done() == 1 && !trial.first())))?;
    flow.run_for(trial.pause(100))?;
    let buffer = trial.promptly("in deregMr", || flow.deregister())?;
    // A sender's memory is unmapped, so that reading it crashes; a receiver's is watched.
    let watched = (!trial.first())
        .then_some(buffer)
        .inspect(|buffer| buffer.set(.., CANARY));
    trial.signal()?;
    trial.await_signal()?;
    let closed = tear_down(trial, [end], context);
    let stray = watched.and_then(|buffer| buffer.find_other(.., CANARY));
    ensure!(stray.is_none(), "memory was written after deregMr");
    closed
}

fn stopped_peer(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (send, recv) = trial.rank.ring(&context, trial.device())?;
    let ends = [End::Send(send), End::Recv(recv)];
    let mut flows = [ends[0].flow(&bulk(trial))?, ends[1].flow(&bulk(trial))?];
    if !trial.first() {
        flows
            .iter_mut()
            .try_for_each(|flow| flow.post().map(drop))?;
        process::stop(trial)?;
        trial.rank.exit(trial.verdict());
    }
    let _stopped = process::StoppedPeer::wait(trial)?;
    for mut flow in flows {
        flow.run_for(trial.pause(50))?;
        trial.promptly("in deregMr", || flow.deregister())?;
    }
    tear_down(trial, ends, context)
}

fn null(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let pair = context.pair(trial.device(), trial.device())?;
    let table = context.plugin().table();
    trial.rank.doing("in a call with a null comm or handle");
    // SAFETY: NCCL makes these very calls.
    unsafe {
        table.dereg_mr(pair.0.raw(), null_mut()).check("deregMr")?;
        table.dereg_mr(pair.1.raw(), null_mut()).check("deregMr")?;
        table.close_send(null_mut()).check("closeSend")?;
        table.close_recv(null_mut()).check("closeRecv")?;
    }
    exchange(&pair, &Plan::brief())
}

fn exit(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (send, recv) = trial.rank.ring(&context, trial.device())?;
    let mut flows = [
        Flow::sending(&send, &bulk(trial))?,
        Flow::receiving(&recv, &bulk(trial))?,
    ];
    let poll = |flows: &mut [Flow; 2]| flows.iter_mut().try_for_each(|flow| flow.poll().map(drop));
    if !trial.first() {
        plugin_loader::wait(|| poll(&mut flows).map(|()| (flows[1].done() >= 2).then_some(())))?;
        trial.rank.send(0, std::process::id())?;
        trial.rank.within(trial.seconds(5.0), "exiting", || {
            trial.rank.exit(trial.verdict())
        });
    }
    trial.rank.doing("using comms whose peer has exited");
    let peer: u32 = plugin_loader::wait(|| {
        tolerate_error(poll(&mut flows))?;
        trial.rank.try_recv(1)
    })?;
    process::await_state(peer, 'Z')?;
    // The first write after a reset fails with an error; it is the second that raises SIGPIPE.
    for _ in 0..3 {
        flows
            .iter_mut()
            .try_for_each(|flow| tolerate_error(flow.run_for(trial.pause(40))))?;
    }
    Ok(())
}

fn fork(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let mut flow = end.flow(&Plan::mixed(200, trial.size(1 << 20)))?;
    flow.run_until(|flow| Ok(flow.done() >= 40))?;
    process::fork_idler()?;
    flow.run_until(|flow| Ok(flow.done() >= 80))?;
    let child = process::fork(|| ())?;
    trial.promptly("waiting for a forked child to exit", || {
        process::reap(child)
    })?;
    flow.finish()?;
    End::open(trial, &context)?.carry(&Plan::brief())
}

fn on_exec(trial: &Trial) -> Result<()> {
    let inherited = || {
        let mut numbers = process::descriptors()?;
        // SAFETY: reading the flags of any number is harmless.
        numbers.retain(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } == 0);
        anyhow::Ok(numbers)
    };
    let before = inherited()?;
    let context = trial.init()?;
    let _listener = context.listen(trial.device())?;
    let pair = context.pair(trial.device(), trial.device())?;
    exchange(&pair, &Plan::new([100, trial.size(4 << 20)]))?;
    let new = inherited()?
        .into_iter()
        .filter(|number| !before.contains(number));
    let new: Vec<_> = new
        .flat_map(|number| fs::read_link(format!("/proc/self/fd/{number}")))
        .collect();
    ensure!(new.is_empty(), "these would be inherited: {new:?}");
    Ok(())
}
