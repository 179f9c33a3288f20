//! Timing the plugin beside NCCL's built-in transport, on its defaults and tuned by hand.
//!
//! NCCL reads its settings once, so each contender is a job of its own. All stay up, asleep but for
//! their turns. At each size one sample of every setting picks the finalists, whose figures then
//! come from fresh, alternating samples: the best of many noisy samples would flatter the tuning.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use plugin_loader::units::format_size;

use super::api::Operation;
use super::job::{Job, Plan};
use super::rank::{Request, Timing, Trial};
use super::site::Site;
use super::table::{Comparison, Figure, Memory, Row};
use super::{Args, Output};

const TUNABLES: [&str; 3] = [
    "NCCL_SOCKET_NTHREADS",
    "NCCL_NSOCKS_PERTHREAD",
    "NCCL_MIN_NCHANNELS",
];
/// The values tried for [`TUNABLES`], where 0 is unset.
const SWEEP: [[usize; 3]; 12] = [
    [0, 0, 4],
    [0, 0, 8],
    [1, 1, 0],
    [1, 1, 4],
    [1, 1, 8],
    [2, 1, 0],
    [2, 1, 4],
    [2, 1, 8],
    [2, 4, 0],
    [4, 1, 0],
    [4, 1, 4],
    [4, 4, 0],
];
/// Allowed for each rank to start. The driver serves one process at a time.
const START: Duration = Duration::from_secs(2);
const FINALISTS: usize = 2;
/// How long a sample should take.
const SAMPLE_SECONDS: f64 = 0.012;
const MAX_REPEATS: usize = 400;
/// From this size on only bandwidth counts, so a setting that is far behind stays behind.
const BULK: usize = 32 << 20;
const HOPELESS: f64 = 2.0;
/// Up to this size every sample of the plugin is checked, and beyond it the first.
const QUICK_TO_CHECK: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// The plugin
    Plugin,
    /// NCCL's built-in transport on its defaults
    #[value(alias = "socket")]
    Defaults,
    /// The same with its best settings at each size
    Tuned,
}

struct Contender {
    name: String,
    role: Role,
    /// `None` once it has failed.
    job: Option<Job>,
    /// Left out of the rest of this operation's sweep.
    hopeless: bool,
    /// The size and time of its latest sample.
    latest: (usize, f64),
    /// Those that count, at the present size.
    samples: Vec<Timing>,
}

/// Settings for one more contender, such as `RUSTNET_THREADS=2 NCCL_MIN_NCHANNELS=4`.
#[derive(Clone)]
pub struct Variant(Vec<(String, String)>);

impl Variant {
    /// Reads `NAME=VALUE` pairs with spaces between them.
    pub fn parse(text: &str) -> Result<Self> {
        let pair = |word: &str| {
            let pair = word.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) = pair.with_context(|| format!("{word:?} is not NAME=VALUE"))?;
            Ok((name.to_owned(), value.to_owned()))
        };
        let pairs: Vec<_> = text.split_whitespace().map(pair).collect::<Result<_>>()?;
        ensure!(!pairs.is_empty(), "give at least one NAME=VALUE");
        Ok(Self(pairs))
    }

    fn name(&self) -> String {
        let pairs = self.0.iter().map(|(name, value)| format!("{name}={value}"));
        pairs.collect::<Vec<_>>().join(" ")
    }
}

struct Race<'a> {
    site: &'a mut Site,
    output: Output,
    contenders: Vec<Contender>,
    least_repeats: usize,
    failures: Vec<String>,
}

/// Times both operations at every size, with so many `ranks`.
pub fn run(site: &mut Site, args: &Args, output: Output, ranks: usize) -> Result<Comparison> {
    let mut race = Race {
        contenders: start(site, args, ranks)?,
        site,
        output,
        least_repeats: args.repeats.into(),
        failures: Vec::new(),
    };
    let sizes = args.sizes();
    let timeout = race.site.timeout;
    let starting = START * (race.contenders.len() * ranks) as u32;
    race.site.set_timeout(timeout + starting);
    let (built_in, memory) = race.warm_up(sizes.last().map_or(BULK, |&last| last.min(BULK)))?;
    race.site.set_timeout(timeout);
    let mut comparison = Comparison {
        ranks,
        built_in,
        memory,
        rows: Vec::new(),
        failures: Vec::new(),
    };
    output.line(&format!(
        "Sending {}.\n{}",
        args.data,
        comparison.memory_line()
    ));
    for operation in [Operation::AllReduce, Operation::AllToAll] {
        let names = race.contenders.iter().filter(|c| c.role == Role::Plugin);
        let names: Vec<_> = names.map(|contender| contender.name.as_str()).collect();
        output.line(&comparison.heading(operation, &names));
        for contender in &mut race.contenders {
            (contender.hopeless, contender.latest) = (false, (0, 0.0));
        }
        for &bytes in &sizes {
            let row = race.measure(operation, bytes, ranks, args.rounds);
            output.line(&row.to_string());
            comparison.rows.push(row);
        }
    }
    comparison.failures = race.failures;
    Ok(comparison)
}

fn start(site: &mut Site, args: &Args, ranks: usize) -> Result<Vec<Contender>> {
    let nothing = Variant(Vec::new());
    let wanted = |role| args.contenders.is_empty() || args.contenders.contains(&role);
    let mut entries = Vec::new();
    if wanted(Role::Plugin) {
        entries.push((Role::Plugin, site.about.plugin.clone(), nothing.clone()));
    }
    entries.extend(
        args.also
            .iter()
            .map(|v| (Role::Plugin, v.name(), v.clone())),
    );
    if wanted(Role::Defaults) {
        entries.push((Role::Defaults, "defaults".into(), nothing));
    }
    let sweep = match &args.socket_threads[..] {
        [] => SWEEP.to_vec(),
        given => given.iter().map(|&(t, s)| [t, s, 0]).collect(),
    };
    for values in sweep
        .iter()
        .filter(|_| wanted(Role::Tuned) && !args.no_tuning)
    {
        let set = TUNABLES.iter().zip(values).filter(|pair| *pair.1 != 0);
        let variant = Variant(set.map(|(&n, v)| (n.into(), v.to_string())).collect());
        entries.push((Role::Tuned, variant.name(), variant));
    }
    let start = |(index, (role, name, variant)): (usize, (Role, String, Variant))| {
        let cleared = TUNABLES.into_iter().map(|name| (name.to_owned(), None));
        let set = variant.0.into_iter().map(|(name, to)| (name, Some(to)));
        let plan = Plan {
            name: format!("{ranks}ranks-contender{index}"),
            ranks,
            threads: true,
            plugin: role == Role::Plugin,
            env: cleared.chain(set).collect(),
        };
        Ok(Contender {
            name,
            role,
            job: Some(Job::start(site, &plan)?),
            hopeless: false,
            latest: (0, 0.0),
            samples: Vec::new(),
        })
    };
    entries.into_iter().enumerate().map(start).collect()
}

impl Race<'_> {
    /// Has each contender make its connections. Returns the name of the built-in transport, and
    /// the memory that each took.
    fn warm_up(&mut self, largest: usize) -> Result<(String, Vec<Memory>)> {
        let free =
            |job: &mut Job, site: &mut Site| job.ask::<[usize; 2]>(site, &Request::FreeMemory);
        // Once all have their contexts, only the one whose turn it is takes memory.
        for index in 0..self.contenders.len() {
            self.attempt(index, "starting", free);
        }
        let (mut built_in, mut memory) = ("transport".to_owned(), Vec::new());
        for index in 0..self.contenders.len() {
            let started = self.attempt(index, "starting", |job, site| {
                let before = free(job, site)?;
                for operation in [Operation::AllReduce, Operation::AllToAll] {
                    for bytes in [8, largest] {
                        let trial = Trial {
                            operation,
                            bytes,
                            repeats: 1,
                            check: false,
                        };
                        job.ask::<Timing>(site, &Request::Time(trial))?;
                    }
                }
                let after = free(job, site)?;
                let taken = [0, 1].map(|n| before[0][n].saturating_sub(after[0][n]));
                let neighbours = before.len().div_ceil(site.about.hosts);
                let on_gpu = if site.about.posing { neighbours } else { 1 };
                Ok((job.network(site)?, taken[0] / on_gpu, taken[1] / neighbours))
            });
            let Some((network, gpu_bytes, host_bytes)) = started else {
                continue;
            };
            let Contender { name, role, .. } = &self.contenders[index];
            if *role != Role::Plugin {
                built_in = network;
            }
            if *role != Role::Tuned {
                memory.push(Memory {
                    name: name.clone(),
                    gpu_bytes,
                    host_bytes,
                });
            }
        }
        let working = self.contenders.iter().any(|c| c.job.is_some());
        ensure!(working, "no contender works");
        Ok((built_in, memory))
    }

    fn measure(&mut self, operation: Operation, bytes: usize, ranks: usize, rounds: u32) -> Row {
        let mut tuned = Vec::new();
        let mut field = Vec::new();
        for index in 0..self.contenders.len() {
            let contender = &mut self.contenders[index];
            contender.samples.clear();
            let role = contender.role;
            if contender.hopeless {
                continue;
            }
            match self.sample(index, operation, bytes, role == Role::Plugin) {
                Some(timing) if role == Role::Tuned => tuned.push((index, timing.seconds)),
                Some(_) => field.push(index),
                None => {}
            }
        }
        tuned.sort_by(|a, b| a.1.total_cmp(&b.1));
        for &(index, seconds) in tuned.iter().skip(FINALISTS) {
            self.contenders[index].hopeless = bytes >= BULK && seconds > HOPELESS * tuned[0].1;
        }
        field.extend(tuned.iter().take(FINALISTS).map(|(index, _)| index));
        for _ in 0..rounds {
            for &index in &field {
                let check = self.contenders[index].role == Role::Plugin && bytes <= QUICK_TO_CHECK;
                let timing = self.sample(index, operation, bytes, check);
                self.contenders[index].samples.extend(timing);
            }
            field.reverse();
        }

        let figures = |roles: &[Role]| -> Vec<_> {
            let chosen = self.contenders.iter().filter(|c| roles.contains(&c.role));
            let figure = |c: &Contender| Figure::new(&c.name, &c.samples, operation, bytes, ranks);
            chosen.map(figure).collect()
        };
        let best = figures(&[Role::Defaults, Role::Tuned])
            .into_iter()
            .flatten();
        let best = best.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
        Row::new(
            operation,
            bytes,
            figures(&[Role::Plugin]),
            figures(&[Role::Defaults]).pop().flatten(),
            best.filter(|_| !tuned.is_empty()),
        )
    }

    fn sample(
        &mut self,
        index: usize,
        operation: Operation,
        bytes: usize,
        check: bool,
    ) -> Option<Timing> {
        let repeats = match self.contenders[index].latest {
            (0, _) => (BULK / 8 / bytes).clamp(1, 20),
            (size, seconds) => {
                let longest = seconds * bytes as f64 / size as f64;
                ((SAMPLE_SECONDS / longest).ceil() as usize).clamp(1, MAX_REPEATS)
            }
        };
        let request = Request::Time(Trial {
            operation,
            bytes,
            repeats: repeats.max(self.least_repeats),
            check,
        });
        let when = format!("in {operation:?} of {}", format_size(bytes));
        let timings: Vec<Timing> =
            self.attempt(index, &when, |job, site| job.ask(site, &request))?;
        let slowest = timings
            .into_iter()
            .max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
        self.contenders[index].latest = (bytes, slowest.seconds);
        Some(slowest)
    }

    /// A contender that fails drops out, and the others go on.
    fn attempt<T>(
        &mut self,
        index: usize,
        when: &str,
        work: impl FnOnce(&mut Job, &mut Site) -> Result<T>,
    ) -> Option<T> {
        let contender = &mut self.contenders[index];
        let error = match work(contender.job.as_mut()?, self.site) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        contender.job = None;
        let failure = format!("{} failed {when}: {error:#}", contender.name);
        self.output.line(&failure);
        // A setting of the sweep that does not work is merely not the best.
        if contender.role != Role::Tuned {
            self.failures.push(failure);
        }
        None
    }
}
