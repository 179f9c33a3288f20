//! `rustnet nccl`: runs a real NCCL over the plugin, to check it or to time it.

mod api;
mod collective;
mod compare;
pub mod cuda;
mod job;
mod library;
mod log;
mod rank;
mod resets;
mod site;
mod steps;
mod table;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use plugin_loader::hosts::Meeting;
use plugin_loader::{ranks, units};
use serde_json::json;

use super::data::{self, Data};
pub use library::find_nccl;
use site::Site;

const LARGEST: usize = 1 << 30;

/// The options of `rustnet nccl`.
#[derive(clap::Args)]
pub struct Args {
    /// The plugin, as for NCCL_NET_PLUGIN [default: the librustnet.so beside this command]
    plugin: Option<PathBuf>,

    /// libnccl.so.2, or a directory with it [default: the Python environment's, or the system's]
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,

    /// How many hosts to pose as, without a launcher [default: 2,3,4, or 2 with --compare]
    #[arg(long, value_name = "N,...", value_delimiter = ',',
          value_parser = value_parser!(u8).range(2..=16))]
    ranks: Vec<u8>,

    /// Run only these checks [default: operations,bootstrap]
    #[arg(
        long,
        value_name = "SUITE,...",
        value_delimiter = ',',
        ignore_case = true,
        conflicts_with = "compare"
    )]
    only: Vec<verify::Suite>,

    /// Also reset the plugin's sockets so many times under each protocol [default: 100]
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "100",
          value_parser = value_parser!(u64).range(1..=1_000_000), conflicts_with = "compare")]
    resets: Option<u64>,

    /// Fail when the ranks have made no progress for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60,
          value_parser = value_parser!(u64).range(1..=86_400))]
    timeout: u64,

    /// Keep NCCL's log of every rank in this directory
    #[arg(long, value_name = "DIRECTORY")]
    logs: Option<PathBuf>,

    /// Print the results as JSON, and the progress on standard error
    #[arg(long)]
    json: bool,

    /// Time all-reduce and all-to-all beside NCCL's built-in transport, default and hand-tuned
    #[arg(long, help_heading = "Comparison")]
    compare: bool,

    /// Buffer sizes, such as 8,64K,256M [default: every power of two from 8 to 1G]
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_size,
          requires = "compare", help_heading = "Comparison")]
    sizes: Vec<usize>,

    /// How many samples each median is taken from
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000),
          requires = "compare", help_heading = "Comparison")]
    rounds: u32,

    /// The fewest operations in a sample
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000),
          requires = "compare", help_heading = "Comparison")]
    repeats: u16,

    #[arg(long, value_name = "KIND", default_value = "noise", value_parser = Data::parse,
          help = data::HELP, requires = "compare", help_heading = "Comparison")]
    data: Data,

    /// Which contenders run [default: all]
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        ignore_case = true,
        requires = "compare",
        help_heading = "Comparison"
    )]
    contenders: Vec<compare::Role>,

    /// What "tuned" tries, in place of its sweep: 4x2 is 4 threads with 2 sockets each
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = socket_threads,
          requires = "compare", help_heading = "Comparison")]
    socket_threads: Vec<(usize, usize)>,

    /// Also time the plugin with these variables set; may be repeated
    #[arg(long, value_name = "NAME=VALUE ...", value_parser = compare::Variant::parse,
          requires = "compare", help_heading = "Comparison")]
    also: Vec<compare::Variant>,

    /// Leave out the sweep over the built-in transport's settings
    #[arg(long, requires = "compare", help_heading = "Comparison")]
    no_tuning: bool,

    /// Where to write the plot; /dev/null for none
    #[arg(
        long,
        value_name = "FILE",
        default_value = "rustnet-nccl.svg",
        requires = "compare",
        help_heading = "Comparison"
    )]
    plot: PathBuf,

    #[command(flatten)]
    meeting: Meeting,
}

impl Args {
    /// In ascending order.
    fn sizes(&self) -> Vec<usize> {
        let mut sizes = match self.sizes.is_empty() {
            true => (3..=LARGEST.ilog2()).map(|power| 1 << power).collect(),
            false => self.sizes.clone(),
        };
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    fn rank_counts(&self, site: &Site) -> Result<Vec<usize>> {
        if let Some(world) = &site.world {
            ensure!(
                self.ranks.is_empty(),
                "--ranks is for one process alone; here {} were started together",
                world.size()
            );
            return Ok(vec![world.size()]);
        }
        Ok(match &self.ranks[..] {
            [] if self.compare => vec![2],
            [] => vec![2, 3, 4],
            given => given.iter().map(|&count| count.into()).collect(),
        })
    }
}

fn parse_size(text: &str) -> Result<usize> {
    let bytes = units::parse_size(text)?;
    ensure!(
        (4..=LARGEST).contains(&bytes) && bytes.is_multiple_of(4),
        "a size must be a multiple of 4 bytes, from 4 to 1G"
    );
    Ok(bytes)
}

/// Reads NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD from `4x2`, or `4` for `4x1`.
pub fn socket_threads(text: &str) -> Result<(usize, usize)> {
    let (threads, sockets) = text.split_once(['x', 'X']).unwrap_or((text, "1"));
    let number = |text: &str| text.trim().parse::<usize>().ok();
    let within = |&(t, s): &(usize, usize)| (1..=16).contains(&t) && (1..=64 / t).contains(&s);
    let counts = number(threads).zip(number(sockets)).filter(within);
    counts.context("NCCL takes 1 to 16 threads, and at most 64 sockets in all")
}

/// Where text for people goes.
#[derive(Clone, Copy)]
enum Output {
    Standard,
    /// Standard output is for JSON.
    Error,
    /// Another of the launcher's processes reports.
    Nowhere,
}

impl Output {
    fn line(self, text: &str) {
        match self {
            Self::Standard => println!("{text}"),
            Self::Error => eprintln!("{text}"),
            Self::Nowhere => {}
        }
    }
}

/// Runs the checks or the comparison.
pub fn run(args: &Args) -> Result<ExitCode> {
    ranks::enter(rank::serve);
    let mut site = Site::new(args)?;
    let counts = args.rank_counts(&site)?;
    let output = match site.reports() {
        false => Output::Nowhere,
        true if args.json => Output::Error,
        true => Output::Standard,
    };
    output.line(&site.about.to_string());

    let (passed, results, plotted) = if args.compare {
        let run = |&ranks: &usize| compare::run(&mut site, args, output, ranks);
        let all = counts.iter().map(run).collect::<Result<Vec<_>>>()?;
        let plot = || table::plot(&args.plot, &site.about, &all);
        let plotted = (site.reports() && args.plot != Path::new("/dev/null")).then(plot);
        let passed = all.iter().all(|one| one.failures.is_empty());
        (passed, ("comparisons", json!(all)), plotted)
    } else {
        let outcomes = verify::run(&mut site, args, output, &counts)?;
        let passed = outcomes.iter().all(|outcome| outcome.passed);
        (passed, ("checks", json!(outcomes)), None)
    };
    if args.json && site.reports() {
        let mut report = json!(site.about);
        report["passed"] = passed.into();
        report[results.0] = results.1;
        if args.compare {
            report["data"] = args.data.to_string().into();
        }
        println!("{report:#}");
    }
    if plotted.transpose()?.is_some() {
        output.line(&format!("\nThe plot is in {}.", args.plot.display()));
    }
    // A launcher ends the others when one process fails, perhaps before the report is out.
    site.agree(Ok(()))?;
    Ok(ExitCode::from(u8::from(!passed)))
}
