//! A rank's side.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{env, process};

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{MARKER, Message};
use crate::{Context, Handle, RecvComm, SendComm, wait};

/// In a process started by [`Launch`](super::Launch), runs `body`, hands its result to the parent
/// and exits. In any other process, does nothing.
pub fn enter<T: Serialize>(body: impl FnOnce(&Rank) -> Result<T>) {
    if env::var_os(MARKER).is_none() {
        return;
    }
    // SAFETY: the call only asks for a signal when the parent ends.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    crate::usage::raise_descriptor_limit();
    let rank = Rank::join().unwrap_or_else(|error| {
        eprintln!("{MARKER} is set, but no parent answers: {error:#}");
        process::exit(2)
    });
    match body(&rank) {
        Ok(output) => rank.exit(output),
        Err(error) => rank.fail(&error),
    }
}

/// One process of a launch, and its side channel.
#[derive(Debug)]
pub struct Rank {
    index: usize,
    count: usize,
    input: Value,
    socket: RefCell<BufReader<UnixStream>>,
    inbox: RefCell<VecDeque<(usize, Value)>>,
}

impl Rank {
    fn join() -> Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.peer_addr()?;
        let mut socket = BufReader::new(socket);
        let Message::Start {
            index,
            count,
            input,
        } = read(&mut socket)?
        else {
            bail!("its first message is not a start");
        };
        Ok(Self {
            index,
            count,
            input,
            socket: socket.into(),
            inbox: RefCell::default(),
        })
    }

    /// This rank's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many ranks there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The value given to [`Launch::input`](super::Launch::input).
    pub fn input<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(T::deserialize(&self.input)?)
    }

    /// Sends `value` to a rank or to [`PARENT`](super::PARENT), without waiting for it.
    pub fn send(&self, to: usize, value: impl Serialize) -> Result<()> {
        let value = serde_json::to_value(value)?;
        self.post(&Message::Data { peer: to, value })
    }

    /// Sleeps until the next value from `from` arrives.
    pub fn recv<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        loop {
            match self.try_recv(from)? {
                Some(value) => return Ok(value),
                None => self.fetch()?,
            }
        }
    }

    /// The next value from `from`, if it has arrived.
    pub fn try_recv<T: DeserializeOwned>(&self, from: usize) -> Result<Option<T>> {
        loop {
            let position = self.inbox.borrow().iter().position(|(at, _)| *at == from);
            if let Some((_, value)) = position.and_then(|at| self.inbox.borrow_mut().remove(at)) {
                return Ok(Some(serde_json::from_value(value)?));
            }
            if !self.readable() {
                return Ok(None);
            }
            self.fetch()?;
        }
    }

    /// Every rank's `value`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        (0..self.count).try_for_each(|to| self.send(to, &value))?;
        (0..self.count).map(|from| self.recv(from)).collect()
    }

    /// Sleeps until every rank has called this.
    pub fn barrier(&self) -> Result<()> {
        self.all_gather(()).map(drop)
    }

    /// Says what this rank is about to do, for the report if it hangs or crashes.
    pub fn doing(&self, what: impl Into<String>) {
        let _ = self.post(&Message::Doing(Some(what.into()), None));
    }

    /// Runs `step`. If that takes longer than `limit`, the launch fails as a hang in `what`.
    pub fn within<T>(&self, limit: Duration, what: &str, step: impl FnOnce() -> T) -> T {
        let _ = self.post(&Message::Doing(Some(what.into()), Some(limit)));
        let result = step();
        let _ = self.post(&Message::Doing(None, None));
        result
    }

    /// Connects from `device` to rank `to`, which must call [`accept`](Self::accept).
    pub fn connect(&self, context: &Context, device: usize, to: usize) -> Result<SendComm> {
        let mut handle: Handle = self.recv(to)?;
        wait(|| context.connect(device, &mut handle))
    }

    /// Accepts on `device` from rank `from`, which must call [`connect`](Self::connect).
    pub fn accept(&self, context: &Context, device: usize, from: usize) -> Result<RecvComm> {
        let (listener, handle) = context.listen(device)?;
        self.send(from, handle)?;
        let comm = wait(|| listener.accept())?;
        listener.close()?;
        Ok(comm)
    }

    /// A comm to the next rank and one from the previous. With two ranks: one each way.
    pub fn ring(&self, context: &Context, device: usize) -> Result<(SendComm, RecvComm)> {
        let (listener, handle) = context.listen(device)?;
        self.send((self.index + self.count - 1) % self.count, handle)?;
        let mut handle = self.recv((self.index + 1) % self.count)?;
        context.join(device, &mut handle, &listener)
    }

    /// Ends this rank with `output` now. Exit handlers run, but nothing is closed or dropped.
    pub fn exit(&self, output: impl Serialize) -> ! {
        let output = serde_json::to_value(output).map_err(|error| error.to_string());
        let _ = self.post(&Message::Finished(output));
        process::exit(0)
    }

    /// Ends this rank with `error` now.
    pub fn fail(&self, error: &anyhow::Error) -> ! {
        let _ = self.post(&Message::Finished(Err(format!("{error:#}"))));
        process::exit(1)
    }

    /// Counts this rank as finished with `output`, and ends it with SIGKILL.
    pub fn die(&self, output: impl Serialize) -> ! {
        let output = serde_json::to_value(output).map_err(|error| error.to_string());
        let _ = self.post(&Message::Finished(output));
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
        process::abort()
    }

    fn post(&self, message: &Message) -> Result<()> {
        Ok(message.write(self.socket.borrow().get_ref())?)
    }

    fn readable(&self) -> bool {
        let socket = self.socket.borrow();
        let mut entry = libc::pollfd {
            fd: socket.get_ref().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: `entry` is one valid entry.
        !socket.buffer().is_empty() || unsafe { libc::poll(&mut entry, 1, 0) } > 0
    }

    fn fetch(&self) -> Result<()> {
        if let Message::Data { peer, value } = read(&mut self.socket.borrow_mut())? {
            self.inbox.borrow_mut().push_back((peer, value));
        }
        Ok(())
    }
}

fn read(socket: &mut BufReader<UnixStream>) -> Result<Message> {
    let mut line = String::new();
    ensure!(socket.read_line(&mut line)? > 0, "the parent is gone");
    Ok(serde_json::from_str(&line)?)
}
