//! Who must be calling for data to move, and how long a peer may take.

use std::thread;

use anyhow::Result;

use super::End;
use super::flow::{self, Plan};
use crate::commands::check::case::{Case, Topic};
use crate::commands::check::process;
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Progress",
    cases: &[
        Case {
            name: "progress/last-test",
            rule: "After one side's last request is done, the other finishes without any further call on that side.",
            consequence: "NCCL's progress thread sleeps when it has nothing to do, so the last message of a collective hangs.",
            run: last_test,
            ..Case::PAIR
        },
        Case {
            name: "progress/late-receiver",
            rule: "Sends may be posted long before their receives, with no error and no loss.",
            consequence: "Ranks can be minutes apart, for instance while one writes a checkpoint; the job fails.",
            run: |trial| late(trial, !trial.first()),
            ..Case::PAIR
        },
        Case {
            name: "progress/late-sender",
            rule: "Receives may be posted long before their sends, with no error.",
            consequence: "A healthy job fails when one rank is slow.",
            run: |trial| late(trial, trial.first()),
            ..Case::PAIR
        },
        Case {
            name: "progress/stopped-peer",
            rule: "A peer whose process is stopped in mid-transfer is waited for, and the transfer goes on with it.",
            consequence: "Attaching a debugger or a profiler to one rank ends the job.",
            one_host: true,
            run: stopped_peer,
            ..Case::PAIR
        },
        Case {
            name: "progress/independent-comms",
            rule: "A comm whose receiver is late does not hold up another between the same two processes.",
            consequence: "Channels and communicators that wait for each other deadlock.",
            run: independent_comms,
            ..Case::PAIR
        },
    ],
};

fn last_test(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    for size in [8, 4096, 100_000, 4 << 20] {
        let mut flow = end.flow(&Plan::new([trial.size(size); 3]))?;
        trial.promptly("waiting for a peer that makes no more calls", || flow.run())?;
        trial.rank.barrier()?;
    }
    Ok(())
}

fn late(trial: &Trial, is_late: bool) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let sizes = [16, 60_000, 0, trial.size(4 << 20), 1000];
    let mut flow = end.flow(&Plan::new(sizes.repeat(4)))?;
    if is_late {
        trial.await_signal()?;
        thread::sleep(trial.pause(2000));
    } else {
        flow.post()?;
        trial.signal()?;
    }
    flow.finish()
}

fn stopped_peer(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    for stopped in 0..2 {
        let mut flow = end.flow(&Plan::new([trial.size(1 << 20); 24]))?;
        trial.rank.barrier()?;
        if trial.rank.index() == stopped {
            flow.run_for(trial.pause(4))?;
            process::stop(trial)?;
        } else {
            flow.post()?;
            let _stopped = process::StoppedPeer::wait(trial)?;
            flow.run_for(trial.pause(1000))?;
        }
        flow.finish()?;
    }
    Ok(())
}

fn independent_comms(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let ends = (0..5).map(|_| End::open(trial, &context));
    let ends = ends.collect::<Result<Vec<_>>>()?;
    // Enough small and large messages to fill any buffer that the comms might share.
    let plan = |(index, end): (usize, _)| {
        let size = trial.size([2000, 60_000, 1 << 20, 16_000][index]);
        End::flow(
            end,
            &Plan::new(vec![size; if size < 100_000 { 200 } else { 12 }]).seeded(index),
        )
    };
    let mut held = ends[1..]
        .iter()
        .enumerate()
        .map(plan)
        .collect::<Result<Vec<_>>>()?;
    let mut free = ends[0].flow(&Plan::mixed(60, trial.size(1 << 20)))?;
    let mut push = || held.iter_mut().try_for_each(|flow| flow.poll().map(drop));
    if trial.first() {
        (0..400).try_for_each(|_| push())?;
    }
    trial.promptly("using a comm while others have a late receiver", || {
        free.run_until(|_| {
            if trial.first() {
                push().map(|()| false)
            } else {
                Ok(false)
            }
        })
    })?;
    flow::finish_all(&mut held)
}
