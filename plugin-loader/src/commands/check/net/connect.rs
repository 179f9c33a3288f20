//! Connection set-up.

use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Result, bail, ensure};
use plugin_loader::net::{Config, HANDLE_SIZE, Opaque};
use plugin_loader::{Code, Handle, wait, wait_for};

use super::flow::{self, Flow, Plan};
use super::{End, exchange, open_many};
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::process;
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Connection set-up",
    cases: &[
        Case {
            name: "connect/handle",
            rule: "A handle is 128 bytes at any alignment. It may hold rubbish before `listen`, and is used by another process.",
            consequence: "The plugin overwrites NCCL's own data, or `connect` acts on bytes that `listen` never set.",
            run: handle,
            ..Case::PAIR
        },
        Case {
            name: "connect/never-blocks",
            rule: "`connect` neither waits nor sleeps, even if the listener's process is stopped. It returns a null comm instead.",
            consequence: "One thread makes all of a rank's connections, so two ranks that connect to each other deadlock.",
            one_host: true,
            run: connect_never_blocks,
            ..Case::PAIR
        },
        Case {
            name: "connect/accept-never-blocks",
            rule: "`accept` neither waits nor sleeps, whether nobody has connected or the peer has stopped halfway.",
            consequence: "The rank never gets to its own `connect` calls, and the job deadlocks.",
            one_host: true,
            run: accept_never_blocks,
            ..Case::PAIR
        },
        Case {
            name: "connect/last-call",
            rule: "Once `connect` or `accept` has given a comm, the other side finishes without any further call on this one.",
            consequence: "NCCL makes no call until every connection is up, so set-up hangs.",
            run: last_call,
            ..Case::PAIR
        },
        Case {
            name: "connect/many",
            rule: "128 connects and accepts each way can be in progress at once, in any order, and each pairs with its own handle.",
            consequence: "Channels are crossed, and collectives give wrong results or hang.",
            seconds: 60,
            run: many,
            ..Case::PAIR
        },
        Case {
            name: "connect/listener-closed",
            rule: "A recv comm works after its listen comm is closed. A listen comm can be polled and closed without ever connecting.",
            consequence: "NCCL closes each listen comm right after `accept`, and with shared comms leaves some unused.",
            run: listener_closed,
            ..Case::PAIR
        },
        Case {
            name: "connect/abandoned",
            rule: "Set-up can be dropped after any call. Closes and `finalize` then return at once, and other connections still work.",
            consequence: "`ncclCommAbort` during set-up hangs, and the job cannot restart.",
            run: abandoned,
            ..Case::SOLO
        },
        Case {
            name: "connect/hints",
            rule: "A traffic class, `setNetAttr` at any time, and a null device-handle argument are all accepted.",
            consequence: "Set-up crashes or fails for communicators that are configured so.",
            run: hints,
            ..Case::SOLO
        },
        Case {
            name: "connect/device-handle",
            level: Extra,
            rule: "A plugin without device offload does not write through the device-handle argument.",
            consequence: "Under RCCL it can point at a 4-byte channel number, and memory is corrupted.",
            run: device_handle,
            ..Case::SOLO
        },
        Case {
            name: "connect/foreign-handle",
            level: Extra,
            rule: "`connect` refuses a handle that none of the plugin's listeners made.",
            consequence: "Each rank chooses its transport alone; if one has fallen back to another, the job hangs with no message.",
            run: foreign_handle,
            ..Case::SOLO
        },
    ],
};

fn handle(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = if trial.first() {
        End::open(trial, &context)?
    } else {
        let rubbish = Handle::new(&[0x01; HANDLE_SIZE]);
        let (listener, handle) = context.listen_into(trial.device(), rubbish)?;
        trial.rank.send(0, handle)?;
        End::Recv(trial.promptly("accepting", || wait(|| listener.accept()))?)
    };
    end.carry(&Plan::brief())
}

/// Calls `attempt` up to 21 times, none of which may block. The median shows a sleep, and is not
/// upset by a busy machine.
fn poll_briefly<T>(
    trial: &Trial,
    call: &str,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut times = Vec::new();
    for _ in 0..21 {
        let comm = trial.promptly(&format!("in one call of {call}"), || {
            let start = Instant::now();
            let comm = attempt();
            times.push(start.elapsed());
            comm
        })?;
        if comm.is_some() {
            return Ok(comm);
        }
        thread::sleep(Duration::from_millis(1));
    }
    times.sort();
    let median = times[times.len() / 2];
    ensure!(
        median < trial.seconds(0.01),
        "a call of {call} takes {median:.0?}"
    );
    Ok(None)
}

fn connect_never_blocks(trial: &Trial) -> Result<()> {
    let (context, device) = (trial.init()?, trial.device());
    let end = if trial.first() {
        let mut handle = trial.rank.recv(1)?;
        let mut connect = || context.connect(device, &mut handle);
        let stopped = process::StoppedPeer::wait(trial)?;
        let early = poll_briefly(trial, "connect", &mut connect)?;
        drop(stopped);
        End::Send(early.map_or_else(|| wait(connect), Ok)?)
    } else {
        let (listener, handle) = context.listen(device)?;
        trial.rank.send(0, handle)?;
        process::stop(trial)?;
        End::Recv(wait(|| listener.accept())?)
    };
    end.carry(&Plan::brief())
}

fn accept_never_blocks(trial: &Trial) -> Result<()> {
    let (context, device) = (trial.init()?, trial.device());
    let end = if trial.first() {
        let mut handle = trial.rank.recv(1)?;
        let early = context.connect(device, &mut handle)?;
        process::stop(trial)?;
        End::Send(early.map_or_else(|| wait(|| context.connect(device, &mut handle)), Ok)?)
    } else {
        let (listener, handle) = context.listen(device)?;
        let accept = || listener.accept();
        let stranger = poll_briefly(trial, "accept", accept)?;
        ensure!(
            stranger.is_none(),
            "accept gave a comm before anyone had the handle"
        );
        trial.rank.send(0, handle)?;
        let stopped = process::StoppedPeer::wait(trial)?;
        let early = poll_briefly(trial, "accept", accept)?;
        drop(stopped);
        End::Recv(early.map_or_else(|| wait(accept), Ok)?)
    };
    end.carry(&Plan::brief())
}

fn last_call(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    for _ in 0..5 {
        trial.rank.barrier()?;
        let end = trial.promptly("connecting to a peer that makes no more calls", || {
            End::open(trial, &context)
        })?;
        trial.rank.barrier()?;
        end.carry(&Plan::brief())?;
    }
    Ok(())
}

fn many(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let pairs = open_many(trial, &context, trial.rounds(128))?;
    let mut flows = Vec::new();
    for (index, (send, recv)) in pairs.iter().enumerate() {
        let plan = |from| Plan::new([64, 5000]).seeded(2 * index + from);
        flows.push(Flow::sending(send, &plan(trial.rank.index()))?);
        flows.push(Flow::receiving(recv, &plan(trial.peer()))?);
    }
    flow::finish_all(&mut flows)
}

fn listener_closed(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (unused, _) = context.listen(trial.device())?;
    let end = End::open(trial, &context)?;
    ensure!(
        unused.accept()?.is_none(),
        "a listener accepted another's connection"
    );
    trial.promptly("in closeListen", || unused.close())?;
    trial.rank.barrier()?;
    trial.promptly("moving data with no listener open", || {
        end.carry(&Plan::brief())
    })
}

fn abandoned(trial: &Trial) -> Result<()> {
    let (lasting, device) = (trial.init()?, trial.device());
    for calls in 0..8 {
        let context = lasting.plugin().init()?;
        let (listener, mut handle) = context.listen(device)?;
        let (mut send, mut recv) = (None, None);
        for call in 0..calls {
            match call % 2 {
                0 if send.is_none() => send = context.connect(device, &mut handle)?,
                1 if recv.is_none() => recv = listener.accept()?,
                _ => {}
            }
            thread::sleep(Duration::from_millis(1));
        }
        trial.promptly(&format!("closing after {calls} calls of set-up"), || {
            send.map_or(Ok(()), |comm| comm.close())?;
            recv.map_or(Ok(()), |comm| comm.close())?;
            listener.close()?;
            context.finalize()
        })?;
    }
    exchange(&lasting.pair(device, device)?, &Plan::brief())
}

fn hints(trial: &Trial) -> Result<()> {
    let context = trial.init()?.plugin().init_with(Config {
        traffic_class: 4,
        ..Config::default()
    })?;
    // NCCL ignores the result of a hint.
    let _ = context.set_attributes([-1; 11]);
    let (listener, mut handle) = context.listen(trial.device())?;
    let (mut send, mut recv) = (None, None);
    let pair = wait(|| {
        let _ = context.set_attributes([8, 1, 2, 1, 8, 1, 2, 1, 1 << 4, 1 << 1, 1 << 2]);
        if send.is_none() {
            send = context.connect_with(trial.device(), &mut handle, None)?;
        }
        if recv.is_none() {
            recv = listener.accept_with(None)?;
        }
        Ok(send
            .take_if(|_| recv.is_some())
            .and_then(|send| Some((send, recv.take()?))))
    })?;
    exchange(&pair, &Plan::brief())
}

fn device_handle(trial: &Trial) -> Result<()> {
    let offloads = trial.subject.devices[0].1.device_type != 0;
    trial.skip_unless(!offloads, "it has device offload")?;
    let context = trial.init()?;
    let (listener, mut handle) = context.listen(trial.device())?;
    let channel = 0x0bad_0000_0003 as Opaque;
    let (mut send, mut recv, mut argument) = (None, None, channel);
    wait(|| {
        if send.is_none() {
            send = context.connect_with(trial.device(), &mut handle, Some(&mut argument))?;
        }
        if recv.is_none() {
            recv = listener.accept_with(Some(&mut argument))?;
        }
        ensure!(argument == channel, "it wrote {argument:?} there");
        Ok((send.is_some() && recv.is_some()).then_some(()))
    })
}

fn foreign_handle(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    // Any other bytes might be read as the address of somebody else's host.
    let mut handle = Handle::new(&[0; HANDLE_SIZE]);
    match wait_for(trial.seconds(2.0), || {
        context.connect(trial.device(), &mut handle)
    }) {
        Err(error) if Code::of(&error).is_some() => Ok(()),
        Err(error) => Err(error),
        Ok(None) => bail!("connect keeps trying"),
        Ok(Some(comm)) => {
            mem::forget(comm);
            bail!("connect gave a comm")
        }
    }
}
