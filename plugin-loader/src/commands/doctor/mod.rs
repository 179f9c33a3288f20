//! `rustnet doctor`: whether a job would work here, and between hosts.

mod dial;
mod limits;
mod local;
mod matrix;
mod nccl;
mod probe;
mod settings;
mod vendor;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use plugin_loader::hosts::{Meeting, Place, World};
use plugin_loader::units::printable;
use plugin_loader::{Source, ranks};
use serde::{Deserialize, Serialize};

pub use settings::configured;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if a job would fail, and with 0 if there are at most warnings.\n\
                  Run it with the job's own environment, container and user. Under mpirun, srun \
                  or torchrun,\nor with --listen and --connect, it also tries every pair of \
                  devices between the hosts."
)]
pub struct Args {
    /// A vendor's plugin that is made with rustnet, as for NCCL_NET_PLUGIN [default: rustnet]
    plugin: Option<Source>,

    /// The libnccl.so.2 that jobs use, or its directory [default: Python's, then the system's]
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,

    /// Print one JSON document
    #[arg(long)]
    json: bool,

    /// Examine only this host, even if a launcher's variables are set
    #[arg(long, conflicts_with_all = ["listen", "connect", "rendezvous"])]
    local: bool,

    /// Between hosts: how long a pair of devices may stay silent
    #[arg(long, value_name = "SECONDS", default_value_t = 3,
          value_parser = clap::value_parser!(u64).range(1..=600))]
    timeout: u64,

    #[command(flatten)]
    meeting: Meeting,
}

/// Something wrong, and what to do about it.
#[derive(Clone, Serialize, Deserialize)]
struct Finding {
    severity: Severity,
    what: String,
    fix: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// A job would fail.
    Problem,
    /// A job would be slower, or less safe, than it could be.
    Warning,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, severity: Severity, what: impl ToString, fix: impl ToString) {
        self.0.push(Finding {
            severity,
            what: what.to_string(),
            fix: fix.to_string(),
        });
    }

    fn problem(&mut self, what: impl ToString, fix: impl ToString) {
        self.add(Severity::Problem, what, fix);
    }

    fn warning(&mut self, what: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, what, fix);
    }

    fn would_work(&self) -> bool {
        self.0.iter().all(|f| f.severity != Severity::Problem)
    }
}

#[derive(Serialize)]
struct Report {
    would_work: bool,
    findings: Findings,
    hosts: Vec<local::Host>,
    links: Vec<matrix::Link>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    ranks::enter(|rank| probe::run(rank, args.plugin.clone()));
    let (host, mut findings) = local::examine(args.nccl.as_deref(), args.plugin.as_ref())?;
    let (mut hosts, mut links, mut own, mut prints) = (vec![host], Vec::new(), 0, true);
    let world = meet(args).unwrap_or_else(|error| {
        let fix = "start this command on every rank, or add --local to examine only this host";
        findings.problem(format!("{error:#}"), fix);
        None
    });
    if let Some(mut world) = world {
        let timeout = Duration::from_secs(args.timeout);
        let survey = matrix::survey(&mut world, hosts.remove(0), findings, timeout)?;
        (hosts, links, findings, own) = (survey.hosts, survey.links, survey.findings, survey.own);
        // Under a launcher all ranks share one terminal.
        prints = world.rank() == 0 || args.meeting.connect.is_some();
    }
    findings.0.sort_by_key(|finding| finding.severity);
    let report = Report {
        would_work: findings.would_work(),
        findings,
        hosts,
        links,
    };
    if prints && args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else if prints {
        report.hosts[own].print();
        matrix::print(&report.hosts, &report.links);
        print_verdict(&report);
    }
    Ok(ExitCode::from(u8::from(!report.would_work)))
}

fn meet(args: &Args) -> Result<Option<World>> {
    if args.local {
        return Ok(None);
    }
    // A shell in a job's pod has the job's variables, and nobody else will come.
    if let Ok(Some(Place {
        launcher,
        size,
        local_rank: 0,
        ..
    })) = Place::from_launcher()
    {
        eprintln!("Meeting {size} ranks, as {launcher}'s variables say; --local skips that.");
    }
    args.meeting.join()
}

fn print_verdict(report: &Report) {
    for finding in &report.findings.0 {
        let label = match finding.severity {
            Severity::Problem => "PROBLEM",
            Severity::Warning => "warning",
        };
        println!("\n{label}: {}", printable(&finding.what));
        println!("    fix: {}", printable(&finding.fix));
    }
    let verdict = if report.would_work { "work" } else { "FAIL" };
    println!("\nA job would {verdict}.");
}
