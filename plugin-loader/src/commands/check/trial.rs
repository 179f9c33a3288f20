//! A case as one of its processes sees it.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use plugin_loader::ranks::Rank;
use plugin_loader::{Context, Plugin, Properties, Source};
use serde::{Deserialize, Serialize};

/// How hard the cases press, and how long they wait.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    pub time: f64,
    pub quick: bool,
    pub max_size: usize,
}

impl Scale {
    pub fn seconds(&self, seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds * self.time)
    }
}

/// The plugin under test.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub source: Source,
    pub name: String,
    pub version: u8,
    /// The device of the even ranks and that of the odd ones.
    pub devices: [(usize, Properties); 2],
    pub scale: Scale,
    /// How many cores the smaller host has.
    pub cores: usize,
}

impl Subject {
    /// Whether both devices offer one of these kinds of memory.
    pub fn takes(&self, kinds: i32) -> bool {
        (self.devices.iter()).all(|(_, device)| device.pointer_support & kinds != 0)
    }
}

/// What a child process is to do.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Start the plugin, and return the [`Subject`].
    Probe {
        source: Source,
        version: Option<u8>,
        devices: Vec<String>,
        scale: Scale,
    },
    /// Run the case of this name, and return a [`Verdict`].
    Case(String, Box<Subject>),
}

/// How a process ends a case that it did not fail.
#[derive(Default, Serialize, Deserialize)]
pub struct Verdict {
    pub skipped: Option<String>,
    pub note: Option<String>,
}

impl Job {
    pub fn run(self, rank: &Rank) -> Result<serde_json::Value> {
        Ok(match self {
            Self::Probe {
                source,
                version,
                devices,
                scale,
            } => serde_json::to_value(probe(source, version, &devices, scale)?)?,
            Self::Case(name, subject) => {
                let case = super::cases().find(|case| case.name == name);
                let trial = Trial {
                    rank,
                    subject: *subject,
                    note: RefCell::default(),
                };
                (case.context("no such case")?.run)(&trial)?;
                serde_json::to_value(trial.verdict())?
            }
        })
    }
}

fn probe(source: Source, version: Option<u8>, wanted: &[String], scale: Scale) -> Result<Subject> {
    let plugin = Plugin::load(&source, version)?;
    let context = plugin.init()?;
    let all = (0..plugin.devices()?).map(|device| plugin.properties(device));
    let all = all.collect::<Result<Vec<_>>>()?;
    ensure!(!all.is_empty(), "it has no devices");
    let find = |text: &String| {
        let named = all.iter().position(|device| device.name == text.trim());
        let index = named.or_else(|| text.trim().parse().ok().filter(|&index| index < all.len()));
        let names: Vec<_> = all.iter().map(|device| &device.name).collect();
        let index = index.with_context(|| format!("it has no device {text:?}, only {names:?}"))?;
        anyhow::Ok((index, all[index].clone()))
    };
    let subject = Subject {
        source,
        name: plugin.name(),
        version: plugin.version(),
        devices: [find(&wanted[0])?, find(&wanted[wanted.len() - 1])?],
        scale,
        cores: std::thread::available_parallelism().map_or(1, usize::from),
    };
    // Whether it survives `finalize` and unloading is for the cases to say.
    std::mem::forget(context);
    Ok(subject)
}

pub struct Trial<'a> {
    pub rank: &'a Rank,
    pub subject: Subject,
    note: RefCell<Option<String>>,
}

impl Trial<'_> {
    /// Whether this is rank 0, the sender in cases with one direction.
    pub fn first(&self) -> bool {
        self.rank.index() == 0
    }

    /// The other of two ranks.
    pub fn peer(&self) -> usize {
        self.rank.index() ^ 1
    }

    /// This rank's net device.
    pub fn device(&self) -> usize {
        self.subject.devices[self.rank.index() % 2].0
    }

    pub fn load(&self) -> Result<Plugin> {
        Plugin::load(&self.subject.source, Some(self.subject.version))
    }

    /// Loads the plugin and starts a communicator. The library is never unloaded.
    pub fn init(&self) -> Result<Context> {
        let plugin = self.load()?;
        std::mem::forget(plugin.clone());
        plugin.init()
    }

    /// `wanted` bytes, or as many as the options and both devices allow.
    pub fn size(&self, wanted: usize) -> usize {
        let devices = self.subject.devices.iter();
        let limits = devices.map(|(_, device)| device.max_p2p_bytes as usize);
        limits.fold(wanted.min(self.subject.scale.max_size), usize::min)
    }

    /// `full`, or a tenth of it with `--quick`.
    pub fn rounds(&self, full: usize) -> usize {
        match self.subject.scale.quick {
            true => full.div_ceil(10),
            false => full,
        }
    }

    /// A deadline, stretched by `--time-scale`.
    pub fn seconds(&self, seconds: f64) -> Duration {
        self.subject.scale.seconds(seconds)
    }

    /// A pause that gives the plugin time to misbehave; shorter with `--quick`.
    pub fn pause(&self, milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds) / if self.subject.scale.quick { 4 } else { 1 }
    }

    /// Runs a step that has nothing to wait for, and fails the case if it is stuck for long.
    pub fn promptly<T>(&self, what: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
        self.rank.within(self.seconds(5.0), what, step)
    }

    /// Tells the other of two ranks to go on.
    pub fn signal(&self) -> Result<()> {
        self.rank.send(self.peer(), ())
    }

    /// Sleeps, making no call to the plugin, until the peer's [`signal`](Self::signal).
    pub fn await_signal(&self) -> Result<()> {
        self.rank.recv(self.peer())
    }

    /// Whether the peer's [`signal`](Self::signal) has come.
    pub fn signalled(&self) -> Result<bool> {
        Ok(self.rank.try_recv::<()>(self.peer())?.is_some())
    }

    /// Adds a measurement to the report.
    pub fn note(&self, text: impl Into<String>) {
        self.note.replace(Some(text.into()));
    }

    /// Ends the case as skipped unless `applies` holds on every rank. All ranks must call it.
    pub fn skip_unless(&self, applies: bool, reason: &str) -> Result<()> {
        if self.rank.all_gather(applies)?.contains(&false) {
            self.rank.exit(Verdict {
                skipped: Some(reason.into()),
                note: None,
            });
        }
        Ok(())
    }

    /// What this process reports if it ends now.
    pub fn verdict(&self) -> Verdict {
        Verdict {
            skipped: None,
            note: self.note.take(),
        }
    }
}
