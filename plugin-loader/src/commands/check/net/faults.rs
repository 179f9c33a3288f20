//! Peers that die, connections that are reset, and strangers.

use std::io::Write;
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use plugin_loader::{Code, logger, wait};

use super::End;
use super::flow::Plan;
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::process;
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Faults",
    cases: &[
        Case {
            name: "faults/sender-killed",
            level: Extra,
            rule: "When the sender is killed, the oldest receive fails within 1 s.",
            consequence: "NCCL has no time-out and does not watch its peers: the job hangs until someone notices.",
            run: |trial| lose(trial, trial.first(), Loss::Killed),
            ..Case::PAIR
        },
        Case {
            name: "faults/receiver-killed",
            level: Extra,
            rule: "When the receiver is killed, a send that still needs it fails within 1 s.",
            consequence: "The job hangs until someone notices.",
            run: |trial| lose(trial, !trial.first(), Loss::Killed),
            ..Case::PAIR
        },
        Case {
            name: "faults/killed-with-child",
            level: Extra,
            rule: "A killed peer is an error within 1 s even if a child that it forked lives on.",
            consequence: "Data loaders keep a dead rank's sockets open, and the job hangs.",
            run: |trial| lose(trial, trial.first(), Loss::KilledWithChild),
            ..Case::PAIR
        },
        Case {
            name: "faults/sender-aborts",
            level: Extra,
            rule: "When the sender closes its comm, a receive that is still waiting fails within 1 s, even if the sender has forked.",
            consequence: "`ncclCommAbort` on one rank leaves the others hanging.",
            run: |trial| lose(trial, trial.first(), Loss::Aborts),
            ..Case::PAIR
        },
        Case {
            name: "faults/receiver-aborts",
            level: Extra,
            rule: "When the receiver closes its comm, a send that still needs it fails within 1 s, even if the receiver has forked.",
            consequence: "`ncclCommAbort` on one rank leaves the others hanging.",
            run: |trial| lose(trial, !trial.first(), Loss::Aborts),
            ..Case::PAIR
        },
        Case {
            name: "faults/reset",
            level: Extra,
            rule: "When its TCP connections are reset in mid-transfer, every message still arrives once and in order.",
            consequence: "NCCL retries nothing, so one reset by a firewall or an overlay network ends the job.",
            seconds: 60,
            run: reset,
            ..Case::PAIR
        },
        Case {
            name: "faults/strangers",
            level: Extra,
            rule: "Strangers on its TCP port, whether they close at once, speak HTTP or stay silent, neither block nor fail `accept`, and cause few warnings.",
            consequence: "A port scan or a metrics scraper hangs the job at start-up.",
            run: strangers,
            ..Case::PAIR
        },
    ],
};

#[derive(PartialEq)]
enum Loss {
    Killed,
    KilledWithChild,
    Aborts,
}

fn lose(trial: &Trial, is_lost: bool, loss: Loss) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    // Far more than could be buffered, so the survivor cannot finish alone.
    let mut flow = end.flow(&Plan::new(vec![trial.size(1 << 20); 100_000]))?;
    if is_lost {
        flow.run_until(|flow| Ok(flow.done() >= 10))?;
        if loss != Loss::Killed {
            process::fork_idler()?;
        }
        if loss != Loss::Aborts {
            trial.signal()?;
            trial.rank.die(trial.verdict());
        }
        flow.deregister()?;
        end.close()?;
        trial.signal()?;
        return trial.await_signal();
    }
    let mut since = None;
    let result = flow.run_until(|_| {
        if since.is_none() && trial.signalled()? {
            since = Some(Instant::now());
        }
        Ok(since.is_some_and(|since| since.elapsed() > trial.seconds(1.0)))
    });
    let Err(error) = result else {
        bail!("no error after {:.0?}", trial.seconds(1.0));
    };
    let Some(code) = Code::of(&error) else {
        return Err(error);
    };
    let took = since.map(|since| since.elapsed()).unwrap_or_default();
    trial.note(format!("{code} after {} ms", took.as_millis()));
    trial.signal()?;
    trial.promptly("in deregMr", || flow.deregister())?;
    trial.promptly("closing a failed comm", || end.close())
}

fn reset(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let connected = process::tcp_sockets()?
        .iter()
        .any(|socket| socket.peer_addr().is_ok());
    trial.skip_unless(connected, "it has no TCP connection")?;
    let mut flow = end.flow(&Plan::mixed(400, trial.size(2 << 20)))?;
    let mut resets = 0;
    for turn in 0..3 {
        flow.run_until(|flow| Ok(flow.done() >= 50 + 100 * turn + 50 * trial.rank.index()))?;
        resets += process::tcp_sockets()?
            .into_iter()
            .filter(process::reset)
            .count();
    }
    flow.finish()?;
    let resets: usize = trial.rank.all_gather(resets)?.iter().sum();
    ensure!(
        resets > 0,
        "this kernel does not let the case reset a connection"
    );
    trial.note(format!("{resets} connections reset"));
    Ok(())
}

fn strangers(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (listener, handle) = context.listen(trial.device())?;
    let sockets = process::tcp_sockets()?.into_iter();
    let listening = sockets.filter(|socket| socket.is_listener().unwrap_or(false));
    let ports: Vec<_> = listening
        .filter_map(|socket| socket.local_addr().ok()?.as_socket())
        .collect();
    trial.skip_unless(!ports.is_empty(), "it listens on no TCP port")?;
    if trial.first() {
        return End::open(trial, &context)?.carry(&Plan::brief());
    }
    const REQUEST: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
    let mut silent = Vec::new();
    for visit in 0..trial.rounds(150) {
        for port in &ports {
            let mut stream = TcpStream::connect_timeout(port, trial.seconds(5.0))?;
            // The plugin is free to have hung up already.
            let _ = match visit % 3 {
                0 => stream.write_all(&REQUEST[..visit % 8]),
                1 => stream.write_all(REQUEST),
                _ => {
                    silent.push(stream);
                    Ok(())
                }
            };
        }
        let comm = trial.promptly("in accept, with strangers connected", || listener.accept())?;
        ensure!(comm.is_none(), "a stranger was accepted");
    }
    trial.rank.send(0, handle)?;
    let comm = trial.promptly("accepting the real peer", || wait(|| listener.accept()))?;
    End::Recv(comm).carry(&Plan::brief())?;
    let warnings = logger::lines()
        .iter()
        .filter(|line| line.level == logger::WARN)
        .count();
    ensure!(warnings <= 10, "it logged {warnings} warnings");
    Ok(())
}
