//! A rank that calls the plugin as NCCL's proxy does, and takes its orders from the test.

use std::fs::{self, File};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use plugin_loader::net::Config;
use plugin_loader::ranks::{PARENT, Rank};
use plugin_loader::usage::Usage;
use plugin_loader::{Code, Context, Handle, Listener, Plugin, Source, logger};
use serde::{Deserialize, Serialize};

use crate::stream::{End, Sizes, Stream};

/// Each is answered with a [`Status`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Starts a communicator, which later comms belong to.
    Init {
        traffic_class: i32,
    },
    Fuse(Vec<usize>),
    /// Adds this many comms, which are accepted as their peers arrive.
    Listen {
        device: usize,
        sizes: Sizes,
        count: usize,
    },
    Connect {
        device: usize,
        sizes: Sizes,
        handle: Handle,
    },
    /// Connects from a new communicator. It has no answer.
    Meet {
        sizes: Sizes,
        handle: Handle,
    },
    /// Whether to post more sends, and more receives.
    Post {
        sends: bool,
        receives: bool,
    },
    /// Posts no more sends, and answers as soon as all are done.
    Settle,
    /// Ends the process with nothing closed. It has no answer.
    Exit,
    /// Closes a comm, as an abort would.
    Close(usize),
    /// Makes no more calls on its comms, and leaves them open.
    Abandon,
    /// Closes every comm and communicator.
    Finalize,
    LimitDescriptors(u64),
    /// Opens descriptors until so many are left.
    HoardDescriptors {
        leave: usize,
    },
    /// Limits the address space to so many more bytes.
    LimitMemory(u64),
    /// Has seccomp refuse a system call, perhaps only with this second argument.
    Refuse(i64, Option<u32>),
    /// Gives back descriptors and memory.
    Relent,
    Report,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// In the order in which they were asked for.
    pub comms: Vec<Progress>,
    pub handles: Vec<Handle>,
    /// The plugin's lines since the last status.
    pub log: Vec<logger::Line>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub open: bool,
    pub sends: bool,
    pub posted: usize,
    pub done: usize,
    /// The longest time between two messages that has ended since the last status.
    pub pause: Duration,
    /// What a call of the plugin returned, and its last warning.
    pub error: Option<String>,
}

enum Stage {
    Accepting(Listener, Sizes),
    Connecting(Context, usize, Handle, Sizes),
    Open(Stream),
    Closed,
}

struct Slot {
    stage: Stage,
    progress: Progress,
    last_done: Option<Instant>,
}

struct Agent {
    slots: Vec<Slot>,
    abandoned: Vec<Slot>,
    contexts: Vec<Context>,
    plugin: Plugin,
    sends: bool,
    receives: bool,
    hoard: Vec<File>,
}

/// Wrong data ends the rank, and so the test. The plugin's errors are only reported.
pub fn serve(rank: &Rank) -> Result<()> {
    let status = fs::read_to_string("/proc/self/status")?;
    ensure!(
        status.contains("CapEff:\t0000000000000000"),
        "a rank has privileges"
    );
    let plugin = Plugin::load(&Source::own()?, None)?;
    let (slots, contexts, hoard) = Default::default();
    let mut agent = Agent {
        slots,
        abandoned: Vec::new(),
        contexts,
        plugin,
        sends: true,
        receives: true,
        hoard,
    };
    loop {
        while let Some(order) = rank.try_recv(PARENT)? {
            if let Order::Exit = order {
                std::mem::forget(agent);
                return Ok(());
            }
            if let Some(status) = agent.obey(order)? {
                rank.send(PARENT, status)?;
            }
        }
        for slot in agent
            .slots
            .iter_mut()
            .filter(|slot| slot.progress.error.is_none())
        {
            let outcome = slot.advance(agent.sends, agent.receives);
            slot.note(outcome)?;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

impl Agent {
    fn obey(&mut self, order: Order) -> Result<Option<Status>> {
        let mut status = Status::default();
        let context = || self.contexts.last().cloned().context("no communicator");
        match order {
            Order::Init { traffic_class } => {
                let config = Config {
                    traffic_class,
                    ..Config::default()
                };
                self.contexts.push(self.plugin.init_with(config)?);
            }
            Order::Fuse(members) => drop(self.plugin.make_vdevice(&members)?),
            Order::Listen {
                device,
                sizes,
                count,
            } => {
                let context = context()?;
                for _ in 0..count {
                    let mut slot = Slot::new(Stage::Closed);
                    let outcome = context.listen(device).map(|(listener, handle)| {
                        slot.stage = Stage::Accepting(listener, sizes);
                        status.handles.push(handle);
                    });
                    slot.note(outcome)?;
                    self.slots.push(slot);
                }
            }
            Order::Connect {
                device,
                sizes,
                handle,
            } => {
                let stage = Stage::Connecting(context()?, device, handle, sizes);
                self.slots.push(Slot::new(stage));
            }
            Order::Meet { sizes, handle } => {
                self.slots.push(Slot::new(Stage::Connecting(
                    self.plugin.init()?,
                    0,
                    handle,
                    sizes,
                )));
                return Ok(None);
            }
            Order::Post { sends, receives } => (self.sends, self.receives) = (sends, receives),
            Order::Settle => {
                self.sends = false;
                for slot in self.slots.iter_mut().filter(|slot| slot.progress.sends) {
                    while slot.advance(false, false).map(|()| slot.progress.done)?
                        < slot.progress.posted
                    {
                        thread::sleep(Duration::from_millis(1));
                    }
                }
            }
            Order::Exit => unreachable!("the loop takes it"),
            Order::Close(comm) => self.slots[comm] = Slot::new(Stage::Closed),
            Order::Abandon => self.abandoned.append(&mut self.slots),
            Order::Finalize => {
                self.slots.clear();
                self.abandoned.clear();
                self.contexts.drain(..).try_for_each(Context::finalize)?;
            }
            Order::LimitDescriptors(most) => limit(libc::RLIMIT_NOFILE as _, most)?,
            Order::HoardDescriptors { leave } => {
                self.hoard
                    .extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
                self.hoard.truncate(self.hoard.len() - leave);
            }
            Order::LimitMemory(more) => {
                let sizes = fs::read_to_string("/proc/self/statm")?;
                let pages: u64 = sizes.split(' ').next().unwrap_or_default().parse()?;
                // SAFETY: the call has no precondition.
                let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
                limit(libc::RLIMIT_AS as _, pages * page + more)?;
            }
            Order::Refuse(call, argument) => refuse(call, argument)?,
            Order::Relent => {
                self.hoard.clear();
                limit(libc::RLIMIT_AS as _, u64::MAX)?;
            }
            Order::Report => {
                for slot in &self.slots {
                    if let Stage::Open(stream) = &slot.stage {
                        stream.audit()?;
                    }
                }
            }
        }
        for slot in &mut self.slots {
            status.comms.push(slot.progress.clone());
            slot.progress.pause = Duration::ZERO;
        }
        status.log = logger::take();
        // Looking takes a descriptor, which may be the one that the plugin was left.
        status.usage = self.hoard.is_empty().then(Usage::now).and_then(Result::ok);
        Ok(Some(status))
    }
}

fn limit(resource: i32, most: u64) -> Result<()> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for both calls.
    let outcome = unsafe {
        libc::getrlimit(resource as _, &mut limit);
        limit.rlim_cur = most.min(limit.rlim_max);
        libc::setrlimit(resource as _, &limit)
    };
    ensure!(outcome == 0, std::io::Error::last_os_error());
    Ok(())
}

fn refuse(call: i64, argument: Option<u32>) -> Result<()> {
    let step = |code: u32, k, jf| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let unless = |value, skip| step(libc::BPF_JMP | libc::BPF_JEQ, value, skip);
    let mut steps = [
        load(0),
        unless(call as u32, 3),
        load(24),
        unless(argument.unwrap_or(0), argument.is_some().into()),
        step(
            libc::BPF_RET,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let (len, filter) = (steps.len() as u16, steps.as_mut_ptr());
    let program = libc::sock_fprog { len, filter };
    // SAFETY: the program outlives the calls. Threads that start later inherit it.
    let outcome = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program)
    };
    ensure!(outcome == 0, std::io::Error::last_os_error());
    Ok(())
}

impl Slot {
    fn new(stage: Stage) -> Self {
        Self {
            stage,
            progress: Progress::default(),
            last_done: None,
        }
    }

    fn advance(&mut self, sends: bool, receives: bool) -> Result<()> {
        let opened = match &mut self.stage {
            Stage::Accepting(listener, sizes) => {
                listener.accept()?.map(|comm| (End::Receive(comm), *sizes))
            }
            Stage::Connecting(context, device, handle, sizes) => context
                .connect(*device, handle)?
                .map(|comm| (End::Send(comm), *sizes)),
            Stage::Open(stream) => {
                if if stream.sends() { sends } else { receives } {
                    stream.post()?;
                }
                if stream.collect()? {
                    let now = Instant::now();
                    let pause = now - self.last_done.replace(now).unwrap_or(now);
                    self.progress.pause = self.progress.pause.max(pause);
                }
                (self.progress.posted, self.progress.done) = (stream.posted(), stream.done);
                None
            }
            Stage::Closed => None,
        };
        if let Some((end, sizes)) = opened {
            let stream = Stream::new(end, sizes)?;
            (self.progress.open, self.progress.sends) = (true, stream.sends());
            self.stage = Stage::Open(stream);
        }
        Ok(())
    }

    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if Code::of(&error).is_some() => {
                self.progress.error = Some(error.to_string());
                if let Stage::Open(stream) = &mut self.stage {
                    self.progress.done = stream.done;
                    let again = stream.post().and_then(|()| stream.collect());
                    ensure!(again.is_err(), "a later call succeeded after: {error}");
                }
                Ok(())
            }
            other => other,
        }
    }
}
