//! Running the checks, and saying which passed.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::api::Operation;
use super::job::{Job, Plan};
use super::rank::Request;
use super::site::Site;
use super::steps::Step;
use super::{Args, Output, resets};

/// After this many, what is wrong is known, and each more could cost a time-out.
const MAX_FAILURES: usize = 3;

/// A set of checks that share their processes.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Suite {
    /// Every operation, groups, splits, several communicators, abort and restart
    Operations,
    /// NCCL's own bootstrap ring over the plugin (NCCL_OOB_NET_ENABLE=1)
    Bootstrap,
    /// All-reduce under LL, LL128 and Simple while the plugin's sockets are reset
    Resets,
}

/// How one check went.
#[derive(Serialize)]
pub struct Outcome {
    ranks: usize,
    name: String,
    /// Whether it passed.
    pub passed: bool,
    seconds: f64,
    resets: u64,
    error: Option<String>,
}

/// Checks in one environment.
struct Group {
    name: String,
    env: Vec<(&'static str, String)>,
    steps: Vec<(&'static str, Step)>,
}

impl Group {
    fn plan(&self, ranks: usize, failures: usize) -> Plan {
        let env = self.env.iter().cloned();
        Plan {
            name: format!("{ranks}ranks-{}-try{}", self.name, failures + 1),
            ranks,
            threads: false,
            plugin: true,
            env: env.map(|(name, to)| (name.into(), Some(to))).collect(),
        }
    }
}

/// Runs the chosen suites with each of these `counts` of ranks.
pub fn run(site: &mut Site, args: &Args, output: Output, counts: &[usize]) -> Result<Vec<Outcome>> {
    let groups = site.agree(groups(args))?;
    let (mut outcomes, mut failures) = (Vec::new(), 0);
    let all = counts
        .iter()
        .flat_map(|&n| groups.iter().map(move |group| (n, group)));
    for (ranks, group) in all {
        let mut job = None;
        let steps = group.steps.iter().map(|(name, step)| (*name, Some(step)));
        for (name, step) in steps.chain([("destroy and exit", None)]) {
            let start = Instant::now();
            let result = match step {
                Some(step) => attempt(site, &group.plan(ranks, failures), &mut job, step),
                None => match job.take() {
                    Some(job) => job.finish(site).map(|()| 0),
                    None => continue,
                },
            };
            failures += usize::from(result.is_err());
            let outcome = Outcome {
                ranks,
                name: format!("{}: {name}", group.name),
                passed: result.is_ok(),
                seconds: start.elapsed().as_secs_f64(),
                resets: *result.as_ref().unwrap_or(&0),
                error: result.err().map(|error| format!("{error:#}")),
            };
            output.line(&outcome.to_string());
            outcomes.push(outcome);
            if failures == MAX_FAILURES {
                output.line(&format!("Stopped after {failures} failures."));
                return Ok(outcomes);
            }
        }
    }
    let (total, plugin) = (outcomes.len(), &site.about.plugin);
    output.line(&match failures {
        0 => format!("All {total} checks passed, over {plugin}."),
        _ => format!("{failures} of {total} checks failed. --logs keeps NCCL's logs."),
    });
    Ok(outcomes)
}

/// Runs `step` on the ranks that passed the last one, or else on new ones.
fn attempt(site: &mut Site, plan: &Plan, kept: &mut Option<Job>, step: &Step) -> Result<u64> {
    let mut job = kept.take().map_or_else(|| Job::start(site, plan), Ok)?;
    let resets: Vec<u64> = job.ask(site, &Request::Step(step.clone()))?;
    job.network(site)?;
    *kept = Some(job);
    Ok(resets.into_iter().sum())
}

fn groups(args: &Args) -> Result<Vec<Group>> {
    let chosen = |suite| {
        let by_default = match suite {
            Suite::Resets => args.resets.is_some(),
            _ => args.only.is_empty(),
        };
        by_default || args.only.contains(&suite)
    };
    let mut groups = Vec::new();
    if chosen(Suite::Operations) {
        groups.push(Group {
            name: "operations".into(),
            env: vec![],
            steps: vec![
                ("a barrier, from a unique id", Step::Barrier),
                ("all-reduce", Step::Single(Operation::AllReduce)),
                ("broadcast", Step::Single(Operation::Broadcast)),
                ("reduce", Step::Single(Operation::Reduce)),
                ("all-gather", Step::Single(Operation::AllGather)),
                ("reduce-scatter", Step::Single(Operation::ReduceScatter)),
                ("send and receive", Step::Single(Operation::SendReceive)),
                ("all-to-all", Step::Single(Operation::AllToAll)),
                ("grouped calls", Step::Grouped),
                ("float, double and complex sums", Step::Floats),
                ("double and float in one group", Step::MixedPrecision),
                ("split into all ranks", Step::Split { subset: false }),
                ("split into a subset", Step::Split { subset: true }),
                ("three communicators at once", Step::Concurrent),
                ("abort and start again", Step::Abort),
                ("destroy and start again", Step::Recreate),
            ],
        });
    }
    if chosen(Suite::Bootstrap) {
        groups.push(Group {
            name: "bootstrap".into(),
            env: vec![("NCCL_OOB_NET_ENABLE", "1".into())],
            steps: vec![
                ("all-gather", Step::Single(Operation::AllGather)),
                ("split into all ranks", Step::Split { subset: false }),
            ],
        });
    }
    if chosen(Suite::Resets) {
        let (times, ports) = (args.resets.unwrap_or(100), resets::plugin_ports()?);
        let range = format!("{}-{}", ports.start(), ports.end());
        let step = Step::Resets { times, ports };
        groups.extend(["LL", "LL128", "Simple"].map(|protocol| Group {
            name: format!("resets-{protocol}"),
            env: vec![
                ("NCCL_PROTO", protocol.into()),
                ("RUSTNET_PORT_RANGE", range.clone()),
            ],
            steps: vec![("all-reduce", step.clone())],
        }));
    }
    Ok(groups)
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { ranks, seconds, .. } = self;
        let verdict = if self.passed { "PASS" } else { "FAIL" };
        write!(
            f,
            "{verdict}  {ranks} ranks  {:<44}{seconds:6.1} s",
            self.name
        )?;
        if self.resets > 0 {
            write!(f, "  {} resets", self.resets)?;
        }
        self.error.iter().try_for_each(|e| write!(f, "\n  {e}"))
    }
}
