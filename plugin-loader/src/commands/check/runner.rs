//! Runs each case in processes of its own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use plugin_loader::Source;
use plugin_loader::ranks::{Failure, FailureKind, Launch};

use super::case::Case;
use super::report::{Outcome, Row};
use super::trial::{Job, Scale, Subject, Verdict};

/// Starts the plugin once, in a child, to learn what it is.
pub fn probe(
    source: Source,
    version: Option<u8>,
    devices: &[String],
    scale: Scale,
) -> Result<Subject> {
    let title = format!("cannot start {source}");
    let job = Job::Probe {
        source,
        version,
        devices: devices.into(),
        scale,
    };
    let launch = Launch::new(1, ["check"]).deadline(scale.seconds(30.0));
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
                    let _ = sender.send(run_case(subject, case));
                }
            });
        }
        drop(sender);
        rows.into_iter().for_each(&mut report);
    });
}

fn run_case(subject: &Subject, case: &'static Case) -> Row {
    let start = Instant::now();
    let ranks = match subject.scale.quick {
        true => case.ranks.min(4),
        false => case.ranks,
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    if ranks > 8 * cores.max(2) {
        return Row {
            case,
            outcome: Outcome::Skip,
            seconds: 0.0,
            detail: format!("{ranks} polling processes need {} cores", ranks.div_ceil(8)),
            output: String::new(),
        };
    }
    let result = Launch::new(ranks, ["check"])
        .input(Job::Case(case.name.into(), subject.clone().into()))
        .deadline(subject.scale.seconds(case.seconds.into()))
        .run::<Option<Verdict>>();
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
