//! `rustnet bench`: races a plugin against NCCL's built-in transports and bare sockets.
//!
//! Each entrant is a pair of worker processes, which sleep while the others take their turns.
//! Between hosts each side drives its own worker, and both reach the same decisions from the same
//! samples.

mod bare;
mod comms;
mod exchange;
mod pair;
mod plan;
mod report;
mod worker;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use plugin_loader::hosts::{Meeting, World};
use plugin_loader::units::format_size;
use plugin_loader::{Source, plot, ranks};

use exchange::{Pattern, Sample, Turn};
use pair::Pair;
use plan::{Host, Options, Plan};
use report::Report;

/// After a round, a setting of a sweep stays in the race only if it has this share of the best.
const CUT_OFF: f64 = 0.75;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rustnet bench --against libnccl.so.2 --plot sweep.svg
  rustnet bench --measure bandwidth --sizes 64K..4M --only plugin --with RUSTNET_THREADS=2
  rustnet bench --listen          (and on the other host: rustnet bench --connect HOST)")]
pub struct Args {
    /// The plugin, as for NCCL_NET_PLUGIN [default: the librustnet.so of this command]
    plugin: Option<Source>,

    /// Also run the built-in transports of this libnccl.so.2, from one of NVIDIA's wheels; without
    /// a path, of the Python environment's or the system's
    #[arg(long, value_name = "LIBNCCL")]
    against: Option<Option<PathBuf>>,

    /// The device, by name or number; or one for each side. A+B fuses two. A built-in that lacks it
    /// uses its first
    #[arg(long, value_name = "DEVICE[,DEVICE]", default_value = "0", value_parser = plan::devices)]
    device: [String; 2],

    #[command(flatten)]
    options: Options,

    /// Print every sample as JSON, instead of tables
    #[arg(long)]
    json: bool,

    /// Also draw the sweep
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    meeting: Meeting,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    ranks::enter(worker::serve);
    if let Some(folder) = args.plot.as_ref().and_then(|path| path.parent()) {
        let exists = folder.as_os_str().is_empty() || folder.is_dir();
        ensure!(exists, "--plot: there is no folder {}", folder.display());
    }
    let mut world = args.meeting.join()?;
    let hosts = agree(args, &mut world)?;
    let mut plan = Plan::new(args, &hosts)?;
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build: for true figures use `cargo build --release`.");
    }

    let points = args.options.points();
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {wide_msg}")?;
    let progress = ProgressBar::new((points.len() * args.options.rounds) as u64).with_style(style);
    let mut pairs = start(args, &mut plan, &mut world, &progress)?;
    let mut report = Report::new(&args.options, hosts, &plan, &pairs);
    for turn in points {
        let samples = race(turn, &plan, &mut pairs, &mut world, &progress, args)?;
        report.add(turn, &args.options, &plan, &samples);
    }
    progress.finish_and_clear();
    for (pair, entrant) in pairs.into_iter().zip(&plan.entrants) {
        pair.finish(&mut world).with_context(|| entrant.label())?;
    }

    let text = match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => report.to_string(),
    };
    io::stdout().write_all(text.as_bytes())?;
    if let Some(path) = &args.plot {
        plot::write_svg(path, &report.heading(), &report.panels())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The hosts that take part, once it is certain that they mean to run the same turns.
fn agree(args: &Args, world: &mut Option<World>) -> Result<Vec<Host>> {
    let Some(world) = world else {
        return Ok(vec![Host::this()]);
    };
    let size = world.size();
    let streams = |turn: &Turn| turn.pattern == Pattern::Stream;
    ensure!(
        size == 2 || args.options.points().iter().all(streams),
        "with {size} ranks all send to the last, so --measure must be rate, bandwidth or cpu"
    );
    let request = (args.options.clone(), args.against.is_some());
    let all = world.all_gather(&(request, Host::this()))?;
    ensure!(
        all.iter().all(|other| other.0 == all[0].0),
        "the two sides were given different options; only paths, devices and output may differ"
    );
    world.set_timeout(4 * (exchange::PATIENCE + args.options.longest()));
    Ok(all.into_iter().map(|(_, host)| host).collect())
}

/// Starts and connects every entrant. One that nobody asked for by name may drop out.
fn start(
    args: &Args,
    plan: &mut Plan,
    world: &mut Option<World>,
    progress: &ProgressBar,
) -> Result<Vec<Pair>> {
    // Only a plugin that blocks inside a call gets this far: the workers have their own deadlines.
    let points = args.options.points();
    let comms = 1 + usize::from(points.iter().any(|turn| turn.pattern == Pattern::Loaded));
    let turns = points.len() * args.options.rounds * plan.entrants.len();
    let each = 2 * args.options.longest() + Duration::from_secs(5);
    let deadline = 4 * exchange::PATIENCE + each * turns as u32;
    let mut pairs = Vec::new();
    while let Some(entrant) = plan.entrants.get(pairs.len()) {
        progress.set_message(format!("starting {}", entrant.label()));
        match Pair::start(entrant, &args.options.data, comms, world, deadline)
            .with_context(|| entrant.label())
        {
            Ok(pair) => pairs.push(pair),
            Err(error) if entrant.optional => {
                progress.suspend(|| eprintln!("Leaving out {error:#}"));
                plan.entrants.remove(pairs.len());
            }
            Err(error) => return Err(error),
        }
    }
    Ok(pairs)
}

/// Every entrant's samples at one point. They alternate, and another one opens each round.
fn race(
    turn: Turn,
    plan: &Plan,
    pairs: &mut [Pair],
    world: &mut Option<World>,
    progress: &ProgressBar,
    args: &Args,
) -> Result<Vec<Vec<Sample>>> {
    let mut samples = vec![Vec::new(); pairs.len()];
    let mut field: Vec<_> = (0..pairs.len()).collect();
    field.retain(|&index| plan.entrants[index].runs(turn));
    for _ in 0..args.options.rounds {
        for &index in &field {
            let (label, size) = (plan.entrants[index].label(), format_size(turn.size));
            let what = format!("{label}, {} of {size}", turn.pattern);
            progress.set_message(what.clone());
            samples[index].push(pairs[index].run(turn, world).context(what)?);
        }
        let speed = |index: usize| report::median(samples[index].iter().map(Sample::rate));
        let leaders = plan.columns().into_iter().flat_map(|(_, mut members)| {
            // Against one that has left the race, the last in a column could be dropped too.
            members.retain(|index| field.contains(index));
            let best = members.iter().map(|&i| speed(i)).fold(0.0, f64::max);
            let close = move |&index: &usize| speed(index) >= CUT_OFF * best;
            members.into_iter().filter(close)
        });
        let leaders: Vec<_> = leaders.collect();
        field.retain(|index| leaders.contains(index));
        let shift = field.len().min(1);
        field.rotate_left(shift);
        progress.inc(1);
    }
    Ok(samples)
}
