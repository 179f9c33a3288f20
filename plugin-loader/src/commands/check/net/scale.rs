//! What comms cost, over time and in numbers.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use plugin_loader::usage::{self, Usage};
use plugin_loader::{RecvComm, SendComm};

use super::flow::Plan;
use super::{End, exchange, open_many};
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::process;
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Resources",
    cases: &[
        Case {
            name: "scale/cycles",
            rule: "Opening, using and closing a connection 1,000 times leaves no descriptors, threads or memory behind.",
            consequence: "A service that creates and destroys communicators runs out of them.",
            seconds: 120,
            run: cycles,
            ..Case::PAIR
        },
        Case {
            name: "scale/comms",
            level: Extra,
            rule: "With 1,024 comms each way to one peer, each takes at most one descriptor and 64 KiB, and no thread.",
            consequence: "All-to-all opens peers × channels × 2 comms on every rank, and a large job hits the host's limits.",
            seconds: 120,
            run: comms,
            ..Case::PAIR
        },
        Case {
            name: "scale/idle",
            level: Extra,
            rule: "With those comms open and no request posted, the plugin uses under 1 % of a core.",
            consequence: "Spinning threads take the CPU from data loading.",
            seconds: 120,
            run: idle,
            ..Case::PAIR
        },
    ],
};

fn cycles(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let cycle = |plan: &Plan| {
        let end = End::open(trial, &context)?;
        end.carry(plan)?;
        end.close()
    };
    // Pools and caches may fill at first.
    (0..10).try_for_each(|_| cycle(&Plan::new([64, trial.size(1 << 20)])))?;
    let before = Usage::now()?;
    (0..trial.rounds(1000)).try_for_each(|round| cycle(&Plan::new([64, 5000]).seeded(round)))?;
    trial.rank.barrier()?;
    let grown = process::settles(trial, &before, 16)?
        .memory
        .saturating_sub(before.memory);
    ensure!(grown < 8 << 20, "memory grew by {} KiB", grown >> 10);
    trial.rank.barrier()
}

fn use_each(pairs: &[(SendComm, RecvComm)]) -> Result<()> {
    pairs
        .iter()
        .try_for_each(|pair| exchange(pair, &Plan::new([1000])))
}

fn comms(trial: &Trial) -> Result<()> {
    let count = trial.rounds(1024);
    let enough = usage::raise_descriptor_limit() >= 4 * count as u64;
    trial.skip_unless(enough, "the hard limit on descriptors is too low")?;
    let context = trial.init()?;
    // What the first comms bring with them, such as a pool of threads, is the constant.
    let first = open_many(trial, &context, 4)?;
    let bulk = Plan::new([trial.size(4 << 20); 2]);
    first.iter().try_for_each(|pair| exchange(pair, &bulk))?;
    trial.rank.barrier()?;
    let (before, start) = (Usage::now()?, Instant::now());
    let pairs = open_many(trial, &context, count)?;
    let took = start.elapsed();
    use_each(&pairs)?;
    let after = Usage::now()?;
    let descriptors = after.descriptors.saturating_sub(before.descriptors);
    let threads = after.threads.saturating_sub(before.threads);
    let each = after.memory.saturating_sub(before.memory) / (2 * count);
    let summary = format!(
        "{count} each way opened in {} ms: {descriptors} descriptors, {threads} threads, {:.1} KiB each",
        took.as_millis(),
        each as f64 / 1024.0
    );
    ensure!(
        descriptors <= 2 * count + 16 && threads <= 16 && each <= 64 << 10,
        "{summary}"
    );
    trial.note(summary);
    trial.rank.barrier()
}

fn idle(trial: &Trial) -> Result<()> {
    let count = trial.rounds(1024);
    let enough = usage::raise_descriptor_limit() >= 4 * count as u64;
    trial.skip_unless(enough, "the hard limit on descriptors is too low")?;
    let context = trial.init()?;
    let pairs = open_many(trial, &context, count)?;
    use_each(&pairs)?;
    exchange(&pairs[0], &Plan::new([trial.size(4 << 20); 2]))?;
    trial.rank.barrier()?;
    // Threads may spin for a moment after their last work.
    thread::sleep(trial.pause(500));
    let (before, start) = (usage::cpu_time(), Instant::now());
    thread::sleep(trial.pause(2000));
    let percent = 100.0 * (usage::cpu_time() - before).div_duration_f64(start.elapsed());
    let summary = format!("{percent:.2} % of a core");
    ensure!(
        percent < trial.subject.scale.time.max(1.0),
        "it used {summary}"
    );
    trial.note(summary);
    trial.rank.barrier()
}
