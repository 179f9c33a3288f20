//! The process that holds NCCL: one rank, or several as threads, doing what the command asks.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use plugin_loader::ranks::{self, PARENT};
use plugin_loader::usage::cpu_time;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{Comm, Element, Nccl, Operation};
use super::collective::Collective;
use super::cuda::{Gpu, Stream};
use super::steps::Step;
use crate::commands::data::{Corpus, Data, Kind};

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// What a process of ranks is started with.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// The number of the first rank on this host.
    pub first: usize,
    /// How many ranks the job has.
    pub size: usize,
    /// Picks the GPU.
    pub local_rank: usize,
    /// A file of NCCL for each rank in the process.
    pub copies: Vec<PathBuf>,
    /// Whether each rank poses as a host.
    pub posing: bool,
    /// What the ranks send.
    pub data: Data,
}

/// What the command asks of every rank.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with how many times the rank reset sockets.
    Step(Step),
    /// Answered with a [`Timing`].
    Time(Trial),
    /// Answered with the free bytes of the GPU and of the host. It makes no communicator.
    FreeMemory,
    /// Destroy the communicator, answer, and exit.
    Finish,
}

/// What a rank tells the command.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// It waits for every rank's value.
    Meet(Value),
    /// It has done what was asked.
    Done(Value),
}

/// An operation to time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Trial {
    /// What to run.
    pub operation: Operation,
    /// The size of each rank's buffer.
    pub bytes: usize,
    /// How many times to run it back to back.
    pub repeats: usize,
    /// Whether to check the result.
    pub check: bool,
}

/// What one operation took.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    /// Wall time.
    pub seconds: f64,
    /// How many cores the process kept busy.
    pub cores: f64,
}

/// A rank's end of its line to the command.
struct Line {
    inbox: Receiver<Value>,
    replies: Sender<(usize, Result<Reply>)>,
}

/// Starts this process's ranks, then carries messages between them and the command.
pub fn serve(process: &ranks::Rank) -> Result<()> {
    let setup: Setup = process.input()?;
    // SAFETY: nothing has used C's standard output yet. NCCL logs there, and the command reads it.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
    let (gpu, first) = (Gpu::open(setup.local_rank)?, setup.first + process.index());
    let copies = (first..).zip(&setup.copies);
    let copies = copies.map(|(rank, path)| load(&setup, path, rank, gpu));
    let corpus = match setup.data {
        Data::Made(Kind::Noise) => None,
        _ => Some(Arc::new(setup.data.load()?)),
    };
    let (replies, collected) = channel();
    let mut inboxes = Vec::new();
    for (rank, nccl) in (first..).zip(copies.collect::<Result<Vec<_>>>()?) {
        let (outbox, inbox) = channel();
        inboxes.push(outbox);
        let (replies, corpus) = (replies.clone(), corpus.clone());
        std::thread::spawn(move || {
            let line = Line {
                inbox,
                replies: replies.clone(),
            };
            if let Err(error) =
                Rank::new(nccl, gpu, rank, setup.size, line, corpus).and_then(Rank::serve)
            {
                let _ = replies.send((rank, Err(error)));
            }
        });
    }
    let mut finishing = false;
    loop {
        let message: Value = process.recv(PARENT)?;
        finishing |= matches!(Request::deserialize(&message), Ok(Request::Finish));
        for inbox in &inboxes {
            // A rank that has gone left its error behind.
            let _ = inbox.send(message.clone());
        }
        let all = collected.iter().take(inboxes.len());
        let mut all = all
            .map(|(rank, reply)| Ok((rank, reply?)))
            .collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|(rank, _)| *rank);
        let all: Vec<_> = all.into_iter().map(|(_, reply)| reply).collect();
        process.send(PARENT, &all)?;
        if finishing && matches!(all[0], Reply::Done(_)) {
            return Ok(());
        }
    }
}

fn load(setup: &Setup, path: &Path, rank: usize, gpu: Gpu) -> Result<Nccl> {
    if setup.posing {
        // SAFETY: the command set the variable, so only its pointer is replaced, and glibc keeps
        // the old value for the threads of the driver and of earlier copies.
        unsafe { std::env::set_var("NCCL_HOSTID", format!("host{rank}")) };
    }
    let nccl = Nccl::load(path)?;
    if setup.copies.len() > 1 {
        // A copy reads the variable once, in its first communicator.
        gpu.select()?;
        nccl.join(&nccl.unique_id()?, 0, 1)?.destroy()?;
    }
    Ok(nccl)
}

/// Pinned memory is not always counted as a process's own, so the whole host is asked.
fn free_on_host() -> Result<usize> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let mut words = text
        .split_whitespace()
        .skip_while(|&word| word != "MemAvailable:");
    Ok(words
        .nth(1)
        .context("/proc/meminfo lacks MemAvailable")?
        .parse::<usize>()?
        << 10)
}

/// One rank of the job.
pub struct Rank {
    /// Its copy of NCCL.
    pub nccl: Nccl,
    /// Its GPU.
    pub gpu: Gpu,
    /// The stream for most work.
    pub stream: Stream,
    rank: usize,
    size: usize,
    line: Line,
    corpus: Option<Arc<Corpus>>,
    /// Counts requests in its upper half, and operations within one in its lower.
    salt: u32,
}

impl Rank {
    fn new(
        nccl: Nccl,
        gpu: Gpu,
        rank: usize,
        size: usize,
        line: Line,
        corpus: Option<Arc<Corpus>>,
    ) -> Result<Self> {
        gpu.select()?;
        Ok(Self {
            nccl,
            gpu,
            stream: gpu.stream()?,
            rank,
            size,
            line,
            corpus,
            salt: 0,
        })
    }

    fn serve(mut self) -> Result<()> {
        let mut world = None;
        loop {
            let request = self.receive()?;
            let answer = self.answer(&request, &mut world)?;
            self.reply(Reply::Done(answer))?;
        }
    }

    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let message = self.line.inbox.recv().context("the command has gone")?;
        Ok(serde_json::from_value(message)?)
    }

    fn reply(&self, reply: Reply) -> Result<()> {
        let sent = self.line.replies.send((self.rank, Ok(reply)));
        sent.map_err(|_| anyhow!("the command has gone"))
    }

    fn answer(&mut self, request: &Request, world: &mut Option<Comm>) -> Result<Value> {
        // Ranks outside a split make fewer operations than the others.
        self.salt = (self.salt | 0xffff).wrapping_add(1);
        let mut comm = || world.take().map_or_else(|| self.communicator(), Ok);
        let (comm, value) = match request {
            Request::Step(step) => {
                let comm = comm()?;
                let (comm, resets) = step.run(self, comm)?;
                (comm, resets.into())
            }
            Request::Time(trial) => {
                let comm = comm()?;
                let timing = self.time(&comm, trial)?;
                (comm, serde_json::to_value(timing)?)
            }
            Request::FreeMemory => return Ok(json!([self.gpu.free_memory()?, free_on_host()?])),
            Request::Finish => return comm()?.destroy().map(|()| Value::Null),
        };
        *world = Some(comm);
        Ok(value)
    }

    /// Waits for all ranks, and returns their values in order.
    pub fn meet<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.reply(Reply::Meet(serde_json::to_value(value)?))?;
        self.receive()
    }

    /// A new communicator of all ranks.
    pub fn communicator(&self) -> Result<Comm> {
        let id = (self.rank == 0).then(|| self.nccl.unique_id());
        let ids = self.meet(id.transpose()?.unwrap_or_default())?;
        self.nccl.join(&ids[0], self.rank, self.size)
    }

    /// An operation on `stream`, with fresh data in its input.
    pub fn prepare(
        &mut self,
        comm: &Comm,
        stream: Stream,
        shape: (Operation, Element, usize),
    ) -> Result<Collective> {
        self.salt = self.salt.wrapping_add(1);
        let collective = Collective::new(comm, stream, shape, self.salt, self.corpus.clone())?;
        collective.fill()?;
        Ok(collective)
    }

    fn time(&mut self, comm: &Comm, trial: &Trial) -> Result<Timing> {
        let (stream, shape) = (self.stream, (trial.operation, Element::Uint32, trial.bytes));
        let collective = self.prepare(comm, stream, shape)?;
        let run = |times| {
            (0..times).try_for_each(|_| collective.launch(comm))?;
            stream.synchronize()
        };
        // Allocating or freeing would wait for the kernel of a rank in this process, and it for us.
        stream.synchronize()?;
        self.meet(())?;
        run((trial.repeats + 2) / 4)?;
        let (start, cpu) = (Instant::now(), cpu_time());
        run(trial.repeats)?;
        let (wall, cpu) = (start.elapsed(), cpu_time() - cpu);
        self.meet(())?;
        comm.check()?;
        if trial.check {
            collective.verify()?;
        }
        collective.free()?;
        Ok(Timing {
            seconds: wall.as_secs_f64() / trial.repeats as f64,
            cores: cpu.div_duration_f64(wall),
        })
    }
}
