//! Runs each case in processes of its own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use plugin_loader::Source;
use plugin_loader::hosts::World;
use plugin_loader::ranks::{Failure, FailureKind, Launch};
use plugin_loader::units::printable;

use super::case::Case;
use super::report::{Outcome, Row};
use super::trial::{Job, Scale, Subject, Verdict};

fn launch(ranks: usize, between_hosts: bool) -> Launch {
    let launch = Launch::new(ranks, ["check"]);
    match between_hosts && env::var_os("NCCL_SOCKET_IFNAME").is_none() {
        true => launch.env_remove("NCCL_SOCKET_IFNAME"),
        false => launch,
    }
}

/// Starts the plugin once, in a child, to learn what it is.
pub fn probe(
    source: Source,
    version: Option<u8>,
    devices: &[String],
    scale: Scale,
    between_hosts: bool,
) -> Result<Subject> {
    let title = format!("cannot start {source}");
    let job = Job::Probe {
        source,
        version,
        devices: devices.into(),
        scale,
    };
    let launch = launch(1, between_hosts).deadline(scale.seconds(30.0));
    let mut subjects = launch.input(job).run().map_err(|error| {
        let text = error.to_string();
        anyhow!("{title}: {}", text.trim_start_matches("rank 0 failed: "))
    })?;
    subjects.pop().context(title)
}

/// Runs `cases`, `jobs` at a time, and reports each as it ends.
pub fn run(subject: &Subject, cases: &[&'static Case], jobs: usize, mut report: impl FnMut(Row)) {
    let next = AtomicUsize::new(0);
    let (sender, rows) = mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..jobs.min(cases.len()) {
            let (sender, next) = (sender.clone(), &next);
            scope.spawn(move || {
                while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let _ = sender.send(run_case(subject, case, None));
                }
            });
        }
        drop(sender);
        rows.into_iter().for_each(&mut report);
    });
}

/// Checks that the other host is to do the same, and returns what the two have to test: the even
/// ranks' device is the first host's, and the odd ranks' the second's.
pub fn agree(world: &mut World, own: &Result<Subject>, cases: &[&Case]) -> Result<Subject> {
    let names: Vec<_> = cases.iter().map(|case| case.name.to_owned()).collect();
    let said = own.as_ref().cloned().map_err(|error| format!("{error:#}"));
    let mut hosts = Vec::new();
    for ((subject, cases), host) in world
        .all_gather(&(said, names))?
        .into_iter()
        .zip(["first", "second"])
    {
        hosts.push((
            subject.map_err(|why| anyhow!("on the {host} host: {}", printable(&why)))?,
            cases,
        ));
    }
    let [(first, cases), (second, others)] = &hosts[..] else {
        unreachable!("there are two hosts");
    };
    ensure!(
        (&first.name, first.version, first.scale, cases)
            == (&second.name, second.version, second.scale, others),
        "the two hosts have different plugins, or were given different options"
    );
    Ok(Subject {
        devices: [first.devices[0].clone(), second.devices[1].clone()],
        cores: first.cores.min(second.cores),
        ..hosts[world.rank()].0.clone()
    })
}

/// Runs `cases` in turn with the other host. One that cannot be shared is run whole on each.
pub fn run_between(
    world: &mut World,
    (shared, own): (&Subject, &Subject),
    cases: &[&'static Case],
    mut report: impl FnMut(Row),
) -> Result<()> {
    let own = &Subject {
        cores: shared.cores,
        ..own.clone()
    };
    for case in cases {
        let subject = if case.is_shared() { shared } else { own };
        let mut row = run_case(subject, case, Some(world));
        if case.one_host && row.outcome == Outcome::Pass {
            row.detail = "on each host alone".into();
        }
        world
            .barrier()
            .with_context(|| format!("the other host was lost in {}", case.name))?;
        report(row);
    }
    Ok(())
}

fn run_case(subject: &Subject, case: &'static Case, world: Option<&mut World>) -> Row {
    let start = Instant::now();
    let ranks = match subject.scale.quick {
        true => case.ranks.min(4),
        false => case.ranks,
    };
    if ranks > 8 * subject.cores.max(2) {
        return Row {
            case,
            outcome: Outcome::Skip,
            seconds: 0.0,
            detail: format!("{ranks} polling processes need {} cores", ranks.div_ceil(8)),
            output: String::new(),
        };
    }
    let mut launch = launch(ranks, world.is_some())
        .input(Job::Case(case.name.into(), subject.clone().into()))
        .deadline(subject.scale.seconds(case.seconds.into()));
    let result: Result<Vec<Option<Verdict>>> = match world {
        None => launch.run(),
        Some(world) => {
            if case.is_shared() {
                launch = launch.share(world.rank());
            }
            launch.spawn().and_then(|mut group| group.wait_with(world))
        }
    };
    let (outcome, detail, output) = match result.map_err(anyhow::Error::downcast::<Failure>) {
        Ok(verdicts) => {
            let verdicts = || verdicts.iter().flatten();
            let note = verdicts().find_map(|verdict| verdict.note.clone());
            match verdicts().find_map(|verdict| verdict.skipped.clone()) {
                Some(reason) => (Outcome::Skip, reason, String::new()),
                None => (Outcome::Pass, note.unwrap_or_default(), String::new()),
            }
        }
        Err(Ok(failure)) => {
            let outcome = match failure.kind {
                FailureKind::Crash => Outcome::Crash,
                FailureKind::Error => Outcome::Fail,
                FailureKind::Hang => Outcome::Hang,
            };
            (outcome, failure.reason, failure.output)
        }
        Err(Err(error)) => (Outcome::Fail, format!("{error:#}"), String::new()),
    };
    Row {
        case,
        outcome,
        seconds: (start.elapsed().as_secs_f64() * 1e3).round() / 1e3,
        detail,
        output,
    }
}
