//! A set of ranks with one environment, driven from outside so that a hang or crash is reported.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use plugin_loader::ranks::{Failure, Group, Launch};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::log;
use super::rank::{Reply, Request, Setup};
use super::site::Site;

/// How a job differs from the others of a run.
pub struct Plan {
    /// Starts the names of its logs.
    pub name: String,
    /// How many ranks it has.
    pub ranks: usize,
    /// Whether ranks on this host are threads of one process, whose kernels can overlap.
    pub threads: bool,
    /// Whether it uses the plugin, or what NCCL has built in.
    pub plugin: bool,
    /// Variables to set, or to remove.
    pub env: Vec<(String, Option<String>)>,
}

/// Running ranks, which are killed when this is dropped. After an error it is of no more use.
pub struct Job {
    group: Group,
    processes: usize,
    /// The number of the first rank on this host.
    first: usize,
    /// The network that NCCL must use.
    network: Option<String>,
    /// Where to keep the logs, less the rank's number.
    keep: Option<PathBuf>,
}

impl Job {
    /// Starts this host's ranks, without waiting for them.
    pub fn start(site: &mut Site, plan: &Plan) -> Result<Self> {
        let job = Self::spawn(site, plan);
        site.agree(job)
    }

    fn spawn(site: &Site, plan: &Plan) -> Result<Self> {
        let (first, local_rank, here) = match &site.world {
            Some(world) => (world.rank(), world.local_rank(), 1),
            None => (0, 0, plan.ranks),
        };
        let (processes, threads) = if plan.threads { (1, here) } else { (here, 1) };
        let copies = (0..threads).map(|nth| site.private_nccl(nth));
        let launch = Launch::this_command(processes).input(Setup {
            first,
            size: plan.ranks,
            local_rank,
            copies: copies.collect::<Result<_>>()?,
            posing: site.about.posing,
            data: site.data.clone(),
        });
        Ok(Self {
            group: with_environment(launch, site, plan).spawn()?,
            processes,
            first,
            network: plan.plugin.then(|| site.about.plugin.clone()),
            keep: site.logs.as_ref().map(|logs| logs.join(&plan.name)),
        })
    }

    /// Has every rank do `request`, and returns their answers.
    pub fn ask<T: DeserializeOwned>(
        &mut self,
        site: &mut Site,
        request: &Request,
    ) -> Result<Vec<T>> {
        let mut replies = self.exchange(site, request)?;
        loop {
            let (mut met, mut done) = (Vec::new(), Vec::new());
            for reply in replies {
                match reply {
                    Reply::Meet(value) => met.push(value),
                    Reply::Done(value) => done.push(value),
                }
            }
            if met.is_empty() {
                return Ok(serde_json::from_value(Value::Array(done))?);
            }
            ensure!(done.is_empty(), "the ranks were not given the same command");
            replies = self.exchange(site, &met)?;
        }
    }

    /// The network that has carried the traffic so far. Fails if NCCL fell back from the plugin.
    pub fn network(&self, site: &mut Site) -> Result<String> {
        site.agree(log::carrier(&self.log(), self.network.as_deref()))
    }

    /// Has the ranks destroy their communicator and exit, and fails if they do not do so cleanly.
    pub fn finish(mut self, site: &mut Site) -> Result<()> {
        self.ask::<()>(site, &Request::Finish)?;
        let exited = self.group.wait::<()>().map(drop);
        site.agree(exited.map_err(|error| self.explain(error)))
    }

    /// Tells every rank `message`, and returns the next reply of each.
    fn exchange(&mut self, site: &mut Site, message: &impl Serialize) -> Result<Vec<Reply>> {
        self.group.renew_deadline(site.timeout);
        (0..self.processes).try_for_each(|to| self.group.send(to, message))?;
        let mine = (0..self.processes).map(|from| self.group.recv::<Vec<Reply>>(from));
        let mine = mine.collect::<Result<Vec<_>>>();
        let all = site.gather(mine.map_err(|error| self.explain(error)))?;
        Ok(all.into_iter().flatten().flatten().collect())
    }

    /// Adds what the logs know of the cause.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let text = self.log();
        let used = self
            .network
            .as_ref()
            .map(|name| log::uses_only(&text, name));
        if let Some(Err(fell_back)) = used {
            return fell_back;
        }
        let mut failure = match error.downcast::<Failure>() {
            Ok(failure) => failure,
            Err(other) => return other,
        };
        // Under a launcher, the group's first rank is not the job's.
        let first = format!("rank {}", self.first);
        failure.reason = failure.reason.replacen("rank 0", &first, 1);
        failure.reason += &log::quote(&text, &["NCCL WARN", "panicked at"]);
        failure.output.clear();
        failure.into()
    }

    fn log(&self) -> String {
        (0..self.processes).map(|n| self.group.output(n)).collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let Some(stem) = &self.keep else { return };
        for process in 0..self.processes {
            let path = format!("{}-rank{}.log", stem.display(), self.first + process);
            if let Err(error) = std::fs::write(&path, self.group.output(process)) {
                eprintln!("rustnet: cannot write {path}: {error}");
            }
        }
    }
}

fn with_environment(mut launch: Launch, site: &Site, plan: &Plan) -> Launch {
    // The log is the proof of what carried the traffic. An empty value outranks nccl.conf.
    launch = launch
        .env("NCCL_DEBUG", "INFO")
        .env("NCCL_DEBUG_FILE", "")
        .env("NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP,ENV");
    launch = match plan.plugin {
        true => launch.env("NCCL_NET_PLUGIN", &site.about.plugin_path),
        false => launch.env("NCCL_NET_PLUGIN", "none").env_remove("NCCL_NET"),
    };
    if site.about.posing {
        // Each rank fills in the name. NVLink between hosts would bypass the network.
        launch = launch.env("NCCL_HOSTID", "").env("NCCL_MNNVL_ENABLE", "0");
    }
    // Hosts and containers may share a name.
    let met_at = site.world.as_ref().and_then(|it| it.local_address().ok());
    let apart = site.about.hosts > 1 || met_at.is_some_and(|it| !it.is_loopback());
    if apart && std::env::var_os("NCCL_SOCKET_IFNAME").is_none() {
        launch = launch.env_remove("NCCL_SOCKET_IFNAME");
    }
    if plan.threads && site.world.is_none() {
        // Else two ranks' streams can share a hardware queue, where each kernel waits for the other.
        // Each copy engine would get as many, and a dozen such processes exhaust the GPU's queues.
        launch = launch
            .env("CUDA_DEVICE_MAX_CONNECTIONS", "32")
            .env("CUDA_DEVICE_MAX_COPY_CONNECTIONS", "2");
    }
    plan.env
        .iter()
        .fold(launch, |launch, (name, value)| match value {
            Some(value) => launch.env(name, value),
            None => launch.env_remove(name),
        })
}
