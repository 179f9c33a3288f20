//! Where the ranks run: all on this host's first GPU, or one with each process of a launcher.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use plugin_loader::hosts::World;
use plugin_loader::ranks::{Failure, FailureKind};
use plugin_loader::{Plugin, Source};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use super::api::Nccl;
use super::cuda::Gpu;
use super::{Args, Data, find_nccl};

/// What was run, for the report.
#[derive(Serialize)]
pub struct About {
    /// NCCL's release.
    pub nccl: String,
    /// Its file.
    pub nccl_path: PathBuf,
    /// The plugin's name, as NCCL logs it.
    pub plugin: String,
    /// Its file.
    pub plugin_path: PathBuf,
    /// The GPU's product name.
    pub gpu: String,
    /// How many real hosts take part.
    pub hosts: usize,
    /// Whether each rank poses as a host, because NCCL would otherwise use no network or refuse.
    pub posing: bool,
}

impl fmt::Display for About {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "NCCL {}: {}", self.nccl, self.nccl_path.display())?;
        writeln!(f, "Plugin {}: {}", self.plugin, self.plugin_path.display())?;
        let plural = if self.hosts == 1 { "" } else { "s" };
        write!(f, "{} on {} host{plural}", self.gpu, self.hosts)?;
        match self.posing {
            true => f.write_str("; each rank poses as a host of its own"),
            false => Ok(()),
        }
    }
}

/// What all jobs of one run share.
pub struct Site {
    /// What is run.
    pub about: About,
    /// The launcher's other processes.
    pub world: Option<World>,
    /// How long ranks may stay silent.
    pub timeout: Duration,
    /// Where the ranks' logs are kept.
    pub logs: Option<PathBuf>,
    /// What the ranks send.
    pub data: Data,
    scratch: TempDir,
}

impl Site {
    /// Meets the other processes, and makes sure that each has a GPU, NCCL and the plugin.
    pub fn new(args: &Args) -> Result<Self> {
        let timeout = Duration::from_secs(args.timeout);
        let mut world = args.meeting.join()?;
        let found = survey(args, world.as_ref().map_or(0, World::local_rank));
        let (mut about, place) = agree(&mut world, found)?;
        let places = gather(&mut world, Ok(place))?;
        let gpus: HashSet<_> = places.iter().map(|place| place.1).collect();
        about.hosts = HashSet::<_>::from_iter(places.iter().map(|place| &place.0)).len();
        about.posing = about.hosts == 1 || gpus.len() < places.len();
        let mut site = Self {
            about,
            world,
            timeout,
            logs: args.logs.clone(),
            data: args.data.clone(),
            scratch: tempfile::tempdir().context("cannot make a temporary directory")?,
        };
        site.set_timeout(timeout);
        Ok(site)
    }

    /// Sets how long ranks may stay silent.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        if let Some(world) = &mut self.world {
            // Another process first has to find that its rank is stuck, and end it.
            world.set_timeout(2 * timeout + Duration::from_secs(60));
        }
    }

    /// Whether this process writes the report.
    pub fn reports(&self) -> bool {
        self.world.as_ref().is_none_or(|world| world.rank() == 0)
    }

    /// The values of all the launcher's processes. If one gives an error, all get it.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, mine: Result<T>) -> Result<Vec<T>> {
        gather(&mut self.world, mine)
    }

    /// This process's own value, unless any process has an error.
    pub fn agree<T>(&mut self, mine: Result<T>) -> Result<T> {
        agree(&mut self.world, mine)
    }

    /// A file of NCCL for the `nth` rank in a process. The loader shares one file's state.
    pub fn private_nccl(&self, nth: usize) -> Result<PathBuf> {
        let original: &Path = &self.about.nccl_path;
        if nth == 0 {
            return Ok(original.into());
        }
        let copy = self.scratch.path().join(format!("libnccl-{nth}.so"));
        if !copy.exists() {
            std::fs::copy(original, &copy)
                .with_context(|| format!("cannot copy NCCL to {}; set TMPDIR", copy.display()))?;
        }
        Ok(copy)
    }
}

/// Also gives the host's name and the GPU's id.
fn survey(args: &Args, local_rank: usize) -> Result<(About, (String, [u8; 16]))> {
    let gpu = Gpu::open(local_rank);
    let nccl_path = find_nccl(args.nccl.as_deref());
    let (gpu, nccl_path) = match (gpu, nccl_path) {
        (Err(no_gpu), Err(no_nccl)) => return Err(anyhow!("{no_gpu:#}. Also, {no_nccl:#}")),
        (gpu, nccl_path) => (gpu?, nccl_path?),
    };
    let source = args
        .plugin
        .clone()
        .map_or_else(Source::own, |path| Ok(Source::File(path)))?;
    if let Some(logs) = &args.logs {
        let made = std::fs::create_dir_all(logs);
        made.with_context(|| format!("--logs: cannot make {}", logs.display()))?;
    }
    let about = About {
        nccl: Nccl::load(&nccl_path)?.version()?,
        nccl_path,
        plugin: Plugin::load(&source, None)?.name(),
        // A name on the library path stays as it is.
        plugin_path: source.path().canonicalize().unwrap_or(source.path().into()),
        gpu: gpu.name()?,
        hosts: 1,
        posing: true,
    };
    let host = plugin_loader::hosts::name();
    Ok((about, (host, gpu.uuid()?)))
}

fn agree<T>(world: &mut Option<World>, mine: Result<T>) -> Result<T> {
    match mine {
        Ok(value) => gather(world, Ok(())).map(|_| value),
        Err(error) => Err(gather::<()>(world, Err(error)).expect_err("one process has failed")),
    }
}

fn gather<T: Serialize + DeserializeOwned>(
    world: &mut Option<World>,
    mine: Result<T>,
) -> Result<Vec<T>> {
    let Some(world) = world else {
        return Ok(vec![mine?]);
    };
    let all = world.all_gather(&mine.map_err(|error| {
        let failure = error.downcast_ref::<Failure>();
        let hung = failure.is_some_and(|failure| failure.kind == FailureKind::Hang);
        (hung, format!("{error:#}"))
    }))?;
    let errors = all.iter().enumerate();
    let errors = errors.filter_map(|(rank, value)| Some((rank, value.as_ref().err()?)));
    // Ranks that only waited in vain are seldom the cause.
    match errors.min_by_key(|(_, (hung, _))| *hung) {
        Some((rank, (_, reason))) => Err(anyhow!("at rank {rank}: {reason}")),
        None => Ok(all.into_iter().flatten().collect()),
    }
}
