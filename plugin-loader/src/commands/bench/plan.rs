//! What to measure, and who takes part.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use plugin_loader::Source;
use plugin_loader::units::{format_size, parse_size};
use serde::{Deserialize, Serialize};

use super::Args;
use super::exchange::{DEPTH, Pattern, Turn};
use super::worker::Setup;
use crate::commands::data::{self, Data};
use crate::commands::nccl::{find_nccl, socket_threads};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Each worker maps `DEPTH` times this, once or twice.
const MAX_SIZE: usize = 256 * MIB;
const THREADS: &str = "NCCL_SOCKET_NTHREADS";
const SOCKETS: &str = "NCCL_NSOCKS_PERTHREAD";
const TUNED: &str = "Socket, tuned";

/// The options that must be the same on both hosts.
#[derive(clap::Args, Clone, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// What to measure [default: latency,rate,bandwidth,cpu]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    measure: Vec<Measure>,

    /// Message sizes up to 256M, such as 8,64K,1M; 8..4M doubles from one to the other
    /// [default: a sweep that suits each measure]
    #[arg(long, value_delimiter = ',', value_parser = sizes)]
    sizes: Vec<Sizes>,

    #[arg(long, value_name = "KIND", default_value = "noise", value_parser = Data::parse, help = data::HELP)]
    pub data: Data,

    /// Which contenders run [default: all that can]
    #[arg(
        long,
        value_name = "CONTENDERS",
        value_delimiter = ',',
        ignore_case = true
    )]
    only: Vec<Contender>,

    /// One more contender: the plugin with these variables, or another plugin, or both. May be
    /// repeated
    #[arg(long, value_name = "'[PLUGIN] [NAME=VALUE]...'", value_parser = variant)]
    with: Vec<Variant>,

    /// The values of NCCL_SOCKET_NTHREADS that "tuned" tries; 4x2 also sets NCCL_NSOCKS_PERTHREAD
    /// [default: from 1 to 8, as far as there are cores]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = socket_threads)]
    socket_threads: Vec<(usize, usize)>,

    /// Turns for each contender at each point; the median counts
    #[arg(long, default_value_t = 3, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1000))]
    pub rounds: usize,

    /// The timed part of one turn
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 100,
          value_parser = clap::value_parser!(u64).range(1..=600_000))]
    pub time: u64,

    /// The traffic before it [default: a quarter of --time]
    #[arg(long, value_name = "MILLISECONDS", value_parser = clap::value_parser!(u64).range(..=600_000))]
    warm_up: Option<u64>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    /// Half the round trip of a ping-pong, over a comm each way
    Latency,
    /// Messages a second through one comm, 8 in flight
    Rate,
    /// Bytes a second, likewise
    Bandwidth,
    /// CPU time of both processes for each GB, likewise
    Cpu,
    /// The round trip of a ping-pong while another comm fills the link, and that comm's bandwidth
    Loaded,
    #[value(skip)]
    Load,
}

impl Measure {
    pub const ALL: [Self; 6] = [
        Self::Latency,
        Self::Rate,
        Self::Bandwidth,
        Self::Cpu,
        Self::Loaded,
        Self::Load,
    ];

    pub fn pattern(self) -> Pattern {
        match self {
            Self::Latency => Pattern::PingPong,
            Self::Loaded | Self::Load => Pattern::Loaded,
            _ => Pattern::Stream,
        }
    }
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Contender {
    /// The plugin
    Plugin,
    /// NCCL's Socket on its defaults
    Socket,
    /// NCCL's Socket with the best thread count at each size
    Tuned,
    /// NCCL's IB, where there are RDMA devices
    Ib,
    /// Plain TCP with the best number of streams, by send or vmsplice
    Bare,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Sizes(Vec<usize>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Variant {
    text: String,
    plugin: Option<Source>,
    environment: Vec<(String, Option<String>)>,
}

impl Options {
    /// The sizes at which `measure` is wanted.
    pub fn sizes(&self, measure: Measure) -> Vec<usize> {
        let wanted = match measure.pattern() {
            Pattern::Loaded => self.measure.contains(&Measure::Loaded),
            _ => self.measure.is_empty() || self.measure.contains(&measure),
        };
        match measure {
            _ if !wanted => Vec::new(),
            _ if !self.sizes.is_empty() => self.sizes.iter().flat_map(|s| s.0.clone()).collect(),
            Measure::Latency => vec![8, KIB, 16 * KIB, 64 * KIB, MIB],
            Measure::Loaded | Measure::Load => vec![8 * KIB],
            Measure::Rate => vec![8, 128, KIB],
            _ => vec![16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB],
        }
    }

    /// A turn's warm-up and timed part.
    fn times(&self) -> (Duration, Duration) {
        let time = Duration::from_millis(self.time);
        (self.warm_up.map_or(time / 4, Duration::from_millis), time)
    }

    /// How long a turn sends.
    pub fn longest(&self) -> Duration {
        self.times().0 + self.times().1
    }

    /// The turns that give the wanted measures, each once.
    pub fn points(&self) -> Vec<Turn> {
        let (warm_up, time) = self.times();
        let turns = Measure::ALL.into_iter().flat_map(|measure| {
            let pattern = measure.pattern();
            let sizes = self.sizes(measure).into_iter();
            sizes.map(move |size| Turn {
                pattern,
                size,
                warm_up,
                time,
            })
        });
        let mut turns: Vec<_> = turns.collect();
        turns.sort();
        turns.dedup();
        turns
    }
}

fn sizes(text: &str) -> Result<Sizes> {
    let (low, high) = text.split_once("..").unwrap_or((text, text));
    let (low, high) = (parse_size(low)?, parse_size(high)?);
    let most = format_size(MAX_SIZE);
    ensure!(low > 0 && high <= MAX_SIZE, "sizes go from 1 B to {most}");
    ensure!(
        low <= high,
        "a range goes from the smaller size to the larger"
    );
    let doubling = std::iter::successors(Some(low), |size| Some(size * 2));
    Ok(Sizes(doubling.take_while(|&size| size <= high).collect()))
}

fn variant(text: &str) -> Result<Variant> {
    let mut variant = Variant {
        text: text.split_whitespace().collect::<Vec<_>>().join(" "),
        plugin: None,
        environment: Vec::new(),
    };
    ensure!(!variant.text.is_empty(), "it is empty");
    for word in text.split_whitespace() {
        match word.split_once('=') {
            Some(("", _)) => bail!("{word:?} lacks a variable's name"),
            Some((name, value)) => variant.environment.push((name.into(), Some(value.into()))),
            None if variant.plugin.is_some() => bail!("{word:?} is not NAME=VALUE"),
            None => variant.plugin = Some(word.parse()?),
        }
    }
    Ok(variant)
}

pub fn devices(text: &str) -> Result<[String; 2]> {
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    let both = [first, second].map(|name| name.trim().to_owned());
    let plain = |name: &String| !name.is_empty() && !name.contains(',');
    ensure!(both.iter().all(plain), "give one device, or two");
    Ok(both)
}

/// What a machine brings to the race.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub cores: usize,
    rdma: bool,
}

impl Host {
    pub fn this() -> Self {
        Self {
            name: plugin_loader::hosts::name(),
            cores: thread::available_parallelism().map_or(1, usize::from),
            rdma: fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some()),
        }
    }
}

/// One way of running one contender.
pub struct Entrant {
    /// The contender. Of several entrants with this name, the fastest at each point counts.
    pub name: String,
    /// What tells this one from those others.
    pub setting: String,
    pub setup: Setup,
    /// Variables to set, or to remove.
    pub environment: Vec<(String, Option<String>)>,
    /// Whether the run goes on if it cannot start.
    pub optional: bool,
    /// Whether it also competes for "tuned", under another name.
    untuned: bool,
}

impl Entrant {
    fn new(name: &str, setup: Setup) -> Self {
        Self {
            name: name.into(),
            setting: String::new(),
            setup,
            environment: Vec::new(),
            optional: false,
            untuned: false,
        }
    }

    pub fn label(&self) -> String {
        match self.setting.as_str() {
            "" => self.name.clone(),
            setting => format!("{} ({setting})", self.name),
        }
    }

    /// A ping-pong over bare sockets has one message in flight, so it takes one plain stream.
    pub fn runs(&self, turn: Turn) -> bool {
        match self.setup {
            Setup::Bare { streams, splice } if turn.pattern == Pattern::PingPong => {
                streams == 1 && !splice
            }
            _ => true,
        }
    }
}

pub struct Plan {
    pub entrants: Vec<Entrant>,
}

impl Plan {
    pub fn new(args: &Args, hosts: &[Host]) -> Result<Self> {
        let options = &args.options;
        let named = |contender| options.only.contains(&contender);
        let wanted = |contender| options.only.is_empty() || named(contender);
        // On one host the two sides share the cores.
        let cores = hosts.iter().map(|host| host.cores).min().unwrap_or(1) * hosts.len().min(2) / 2;
        let counts = [1, 2, 4, 6, DEPTH].into_iter();
        let counts = counts.filter(|&count| count <= cores.max(2));
        let setup = |source, strict| Setup::Plugin {
            source,
            devices: args.device.clone(),
            strict,
        };
        let plugin = || args.plugin.clone().map_or_else(Source::own, Ok);

        let mut entrants = Vec::new();
        if wanted(Contender::Plugin) {
            entrants.push(Entrant::new("plugin", setup(plugin()?, true)));
        }
        for variant in &options.with {
            let source = variant.plugin.clone().map_or_else(plugin, Ok)?;
            // The same variant twice shows the noise, so it is not taken for a sweep.
            let twins = entrants
                .iter()
                .filter(|e| e.name.trim_end_matches('\'') == variant.text);
            let name = variant.text.clone() + &"'".repeat(twins.count());
            entrants.push(Entrant {
                environment: variant.environment.clone(),
                ..Entrant::new(&name, setup(source, true))
            });
        }
        if let Some(nccl) = &args.against {
            let nccl = find_nccl(nccl.as_deref())?;
            let socket = setup(Source::Socket(nccl.clone()), false);
            if wanted(Contender::Socket) || wanted(Contender::Tuned) {
                entrants.push(Entrant {
                    environment: vec![(THREADS.into(), None), (SOCKETS.into(), None)],
                    untuned: true,
                    ..Entrant::new("Socket", socket.clone())
                });
            }
            let mut sweep = options.socket_threads.clone();
            if sweep.is_empty() {
                sweep.extend(counts.clone().map(|threads| (threads, 1)));
                sweep.extend([(2, 2), (4, 2)].iter().filter(|(t, _)| *t <= cores));
            }
            for (threads, sockets) in sweep.into_iter().filter(|_| wanted(Contender::Tuned)) {
                let values = [(THREADS, threads), (SOCKETS, sockets)];
                entrants.push(Entrant {
                    setting: format!("{threads}x{sockets}"),
                    environment: values.map(|(k, v)| (k.into(), Some(v.to_string()))).into(),
                    ..Entrant::new(TUNED, socket.clone())
                });
            }
            if named(Contender::Ib) || wanted(Contender::Ib) && hosts.iter().all(|h| h.rdma) {
                entrants.push(Entrant {
                    optional: !named(Contender::Ib),
                    ..Entrant::new("IB", setup(Source::Ib(nccl), false))
                });
            }
        } else {
            let built_in = [Contender::Socket, Contender::Tuned, Contender::Ib];
            ensure!(
                !built_in.into_iter().any(named),
                "the built-in transports need --against LIBNCCL"
            );
        }
        let plain = hosts.len() <= 2 && options.sizes(Measure::Loaded).is_empty();
        ensure!(
            plain || !named(Contender::Bare),
            "bare sockets run neither with --measure loaded nor among more than two hosts"
        );
        for streams in counts.filter(|_| plain && wanted(Contender::Bare)) {
            for (splice, call) in [(false, "send"), (true, "vmsplice")] {
                entrants.push(Entrant {
                    setting: format!("{streams} {call}"),
                    optional: splice,
                    ..Entrant::new("bare sockets", Setup::Bare { streams, splice })
                });
            }
        }
        Ok(Self { entrants })
    }

    /// Each contender's name and entrants.
    pub fn columns(&self) -> Vec<(&str, Vec<usize>)> {
        let mut names: Vec<_> = self.entrants.iter().map(|e| e.name.as_str()).collect();
        names.dedup();
        let members = |name: &str| {
            let belongs = |e: &Entrant| e.name == name || e.untuned && name == TUNED;
            let all = 0..self.entrants.len();
            all.filter(|&i| belongs(&self.entrants[i])).collect()
        };
        names.into_iter().map(|n| (n, members(n))).collect()
    }
}
