//! The parent's side: relays messages, watches the ranks and ends them.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, fs, mem};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{Message, PARENT};

/// Running ranks. Dropping it kills them, and whatever they forked.
#[derive(Debug)]
pub struct Group {
    members: Vec<Member>,
    /// Messages for each rank of another host.
    away: Vec<(usize, Receiver<Message>)>,
    events: Receiver<(usize, Message)>,
    started: Instant,
    deadline: Duration,
}

#[derive(Debug)]
struct Member {
    rank: usize,
    child: Child,
    socket: UnixStream,
    outbox: Sender<Message>,
    reader: Option<JoinHandle<()>>,
    output: NamedTempFile,
    inbox: VecDeque<Value>,
    doing: Option<String>,
    /// When the current step began, and how long it may take.
    step: Option<(Instant, Duration)>,
    result: Option<Result<Value, String>>,
    end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Exit(i32),
    Signal(i32),
}

/// Why a launch failed. [`Group`]'s errors can be downcast to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// What kind of failure it was.
    pub kind: FailureKind,
    /// Which rank failed and how.
    pub reason: String,
    /// The last lines that the ranks wrote.
    pub output: String,
}

/// How a rank failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FailureKind {
    /// It ended without a result, or badly after giving one.
    Crash,
    /// Its body returned an error.
    Error,
    /// It was still running at the deadline.
    Hang,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{}\n{}", self.reason, self.output).trim_end())
    }
}

impl std::error::Error for Failure {}

impl Group {
    pub(super) fn start(
        commands: Vec<Option<Command>>,
        input: &Value,
        deadline: Duration,
        show_output: bool,
    ) -> Result<Self> {
        let count = commands.len();
        let (report, events) = mpsc::channel();
        let (outboxes, queues): (Vec<_>, Vec<_>) = (0..count).map(|_| mpsc::channel()).unzip();
        for (index, outbox) in outboxes
            .iter()
            .enumerate()
            .filter(|it| commands[it.0].is_some())
        {
            let input = input.clone();
            outbox.send(Message::Start {
                index,
                count,
                input,
            })?;
        }
        let mut group = Self {
            members: Vec::new(),
            away: Vec::new(),
            events,
            started: Instant::now(),
            deadline,
        };
        for (index, (command, queue)) in commands.into_iter().zip(queues).enumerate() {
            let Some(mut command) = command else {
                group.away.push((index, queue));
                continue;
            };
            let (socket, theirs) = UnixStream::pair()?;
            let (reading, writing) = (socket.try_clone()?, socket.try_clone()?);
            let output = NamedTempFile::new().context("cannot create a temporary file")?;
            if !show_output {
                command.stdout(output.as_file().try_clone()?);
                command.stderr(output.as_file().try_clone()?);
            }
            let child = command.stdin(OwnedFd::from(theirs)).spawn();
            let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
            let (peers, report) = (outboxes.clone(), report.clone());
            thread::spawn(move || queue.iter().try_for_each(|message| message.write(&writing)));
            group.members.push(Member {
                rank: index,
                child,
                socket,
                outbox: outboxes[index].clone(),
                reader: Some(thread::spawn(move || {
                    relay(index, reading, &peers, &report)
                })),
                output,
                inbox: VecDeque::new(),
                doing: None,
                step: None,
                result: None,
                end: None,
            });
        }
        Ok(group)
    }

    /// The process id of a rank, or of its prefix command if that does not `exec`.
    pub fn pid(&self, rank: usize) -> u32 {
        self.members[rank].child.id()
    }

    /// Gives the ranks `deadline` from now, for a parent that sets them one task after another.
    pub fn renew_deadline(&mut self, deadline: Duration) {
        (self.started, self.deadline) = (Instant::now(), deadline);
    }

    /// Sends a signal to a rank's process. After `SIGSTOP` it waits until every thread has stopped.
    pub fn signal(&self, rank: usize, signal: i32) {
        // SAFETY: the child is not reaped before `drop`, so the id is still its own.
        unsafe { libc::kill(self.pid(rank) as i32, signal) };
        if signal == libc::SIGSTOP {
            let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
            // SAFETY: all zeros is a valid `siginfo_t`.
            unsafe { libc::waitid(libc::P_PID, self.pid(rank), &mut mem::zeroed(), flags) };
        }
    }

    /// Kills a rank on purpose. It counts as having returned `()` or `None`.
    pub fn kill(&mut self, rank: usize) {
        self.members[rank].result.get_or_insert(Ok(Value::Null));
        self.signal(rank, libc::SIGKILL);
    }

    /// Sends `value` to a rank, which gets it from [`PARENT`].
    pub fn send(&self, to: usize, value: impl Serialize) -> Result<()> {
        let (peer, value) = (PARENT, serde_json::to_value(value)?);
        // A rank that is gone shows in the next `recv` or `wait`.
        let _ = self.members[to].outbox.send(Message::Data { peer, value });
        Ok(())
    }

    /// Waits for the next value that rank `from` sends to [`PARENT`].
    pub fn recv<T: DeserializeOwned>(&mut self, from: usize) -> Result<T> {
        loop {
            if let Some(value) = self.members[from].inbox.pop_front() {
                return Ok(serde_json::from_value(value)?);
            }
            self.check()?;
            if self.members[from].end.is_some() {
                bail!("rank {from} ended without sending what its parent waits for");
            }
            self.watch();
        }
    }

    /// Waits for every rank to end, and returns their results. The first failure ends the wait.
    pub fn wait<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        loop {
            self.check()?;
            match self.results() {
                Some(results) => return Ok(serde_json::from_value(results.into())?),
                None => self.watch(),
            }
        }
    }

    /// What the ranks returned, once all have ended.
    pub(super) fn results(&self) -> Option<Vec<Value>> {
        let values = self.members.iter().flat_map(|m| m.result.iter().flatten());
        let ended = self.members.iter().all(|member| member.end.is_some());
        ended.then(|| values.cloned().collect())
    }

    /// What has been sent to the ranks of another host.
    pub(super) fn take_mail(&self) -> Vec<(usize, Message)> {
        let queues = self.away.iter();
        queues
            .flat_map(|(to, queue)| queue.try_iter().map(|it| (*to, it)))
            .collect()
    }

    pub(super) fn deliver(&self, to: usize, message: Message) {
        let member = self.members.iter().find(|member| member.rank == to);
        let _ = member.map(|member| member.outbox.send(message));
    }

    /// What a rank has written so far, its plugin's warnings included.
    pub fn output(&self, rank: usize) -> String {
        let bytes = fs::read(self.members[rank].output.path()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }

    /// Takes in what has happened, waiting briefly if nothing has.
    fn watch(&mut self) {
        self.watch_for(Duration::from_millis(5));
    }

    pub(super) fn watch_for(&mut self, pause: Duration) {
        let first = self.events.recv_timeout(pause);
        if matches!(first, Err(mpsc::RecvTimeoutError::Disconnected)) {
            thread::sleep(pause / 10);
        }
        self.members.iter_mut().for_each(Member::notice_end);
        for (rank, message) in first.into_iter().chain(self.events.try_iter()) {
            let Some(member) = self.members.iter_mut().find(|it| it.rank == rank) else {
                continue;
            };
            match message {
                Message::Data { value, .. } => member.inbox.push_back(value),
                Message::Doing(what, limit) => {
                    member.doing = what;
                    member.step = limit.map(|limit| (Instant::now(), limit));
                }
                Message::Finished(result) => member.result = Some(result),
                Message::Start { .. } => {}
            }
        }
    }

    pub(super) fn check(&mut self) -> Result<(), Failure> {
        let late = (self.started.elapsed() > self.deadline).then_some(self.deadline);
        if self.members.iter().all(|m| m.failure(late).is_none()) {
            return Ok(());
        }
        // A rank's failure often shows first as its peer's error, so the rest get time to speak.
        let grace = Instant::now() + Duration::from_secs(1);
        let silent = |member: &Member| member.end.is_none() && member.failure(late).is_none();
        while self.members.iter().any(silent) && Instant::now() < grace {
            self.watch();
        }
        let failures = self.members.iter().filter_map(|member| {
            let (kind, text) = member.failure(late)?;
            Some((kind, format!("rank {} {text}", member.rank)))
        });
        let mut failures: Vec<_> = failures.collect();
        failures.sort_by_key(|(kind, _)| *kind);
        let Some(&(kind, _)) = failures.first() else {
            return Ok(());
        };
        let reasons: Vec<_> = failures.into_iter().take(4).map(|(_, text)| text).collect();
        Err(Failure {
            kind,
            reason: reasons.join("; "),
            output: self.tails(),
        })
    }

    pub(super) fn tails(&self) -> String {
        (0..self.members.len()).map(|n| self.tail(n)).collect()
    }

    fn tail(&self, member: usize) -> String {
        let (output, rank) = (self.output(member), self.members[member].rank);
        let lines: Vec<_> = output.lines().filter(|line| !line.is_empty()).collect();
        let last = &lines[lines.len().saturating_sub(20)..];
        last.iter().map(|l| format!("[{rank}] {l}\n")).collect()
    }
}

impl Member {
    /// Leaves the process a zombie, so that its id stays reserved for `kill`.
    fn notice_end(&mut self) {
        if self.end.is_some() {
            return;
        }
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` fills in a child's fields.
        self.end = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            libc::waitid(libc::P_PID, self.child.id(), &mut info, flags);
            (info.si_pid() != 0).then(|| match info.si_code {
                libc::CLD_EXITED => End::Exit(info.si_status()),
                _ => End::Signal(info.si_status()),
            })
        };
        if self.end.is_some() {
            // Its last words are read before it is judged, even if a fork holds the socket open.
            let _ = self.socket.shutdown(Shutdown::Both);
            self.reader.take().map(JoinHandle::join);
        }
    }

    fn failure(&self, late: Option<Duration>) -> Option<(FailureKind, String)> {
        let overdue = self.step.filter(|(start, limit)| start.elapsed() > *limit);
        let late = overdue.map(|(_, limit)| limit).or(late);
        let (kind, text) = match (&self.result, self.end) {
            (Some(Err(error)), _) => return Some((FailureKind::Error, format!("failed: {error}"))),
            (Some(Ok(_)), Some(End::Exit(0) | End::Signal(libc::SIGKILL))) => return None,
            (_, Some(End::Exit(code))) => (FailureKind::Crash, format!("exited with code {code}")),
            (_, Some(End::Signal(signal))) => {
                // SAFETY: `strsignal` returns a C string for any number.
                let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
                let text = format!("died of signal {signal} ({name})");
                (FailureKind::Crash, text)
            }
            (_, None) => (FailureKind::Hang, format!("was stuck after {:.0?}", late?)),
        };
        Some(match (&self.result, &self.doing) {
            (Some(_), _) => (kind, format!("{text} while exiting")),
            (None, Some(doing)) => (kind, format!("{text} while {doing}")),
            (None, None) => (kind, text),
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // SAFETY: the child leads this process group and is not yet reaped, so the id is its own.
        unsafe { libc::kill(-(self.child.id() as i32), libc::SIGKILL) };
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Passes each message from rank `from` to the rank that it is for, or else to the parent.
fn relay(
    from: usize,
    socket: UnixStream,
    peers: &[Sender<Message>],
    parent: &Sender<(usize, Message)>,
) {
    for line in BufReader::new(socket).lines().map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(Message::Data { peer, value }) if peer < peers.len() => {
                let _ = peers[peer].send(Message::Data { peer: from, value });
            }
            Ok(message) => drop(parent.send((from, message))),
            Err(_) => break,
        }
    }
}
