//! A star of TCP connections around rank 0, carrying lines of JSON.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Place;
use crate::units::printable;

const MAX_LINE: u64 = 64 << 20;
const MAX_HELLO: u64 = 4096;
/// How long a connection that says nothing may hold up the others.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(20);
/// Lets rank 0 time out first, since it knows who is missing.
const GRACE: Duration = Duration::from_secs(2);

/// What rank 0 sends: everybody's values, or why there are none.
type Verdict<T> = std::result::Result<T, String>;

#[derive(Serialize, Deserialize)]
struct Hello {
    version: String,
    job: String,
    size: usize,
    rank: usize,
}

/// The processes of one run. All must make the same calls in the same order.
pub struct World {
    place: Place,
    /// Rank 0 has one for each other rank, in order; the others have one, to rank 0.
    lines: Vec<Line>,
    timeout: Duration,
}

impl World {
    /// Waits as rank 0 for all the others.
    pub(super) fn host(place: Place, listener: &TcpListener, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout;
        let mut lines: Vec<Option<Line>> = (1..place.size).map(|_| None).collect();
        listener.set_nonblocking(true)?;
        while lines.iter().any(Option::is_none) && Instant::now() < deadline {
            match listener.accept() {
                // Whatever is not one of our ranks is dropped, and the wait goes on.
                Ok((stream, _)) => drop(admit(&place, stream, &mut lines)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(RETRY),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error).context("cannot accept another rank"),
            }
        }
        let missing = (1..place.size).filter(|rank| lines[rank - 1].is_none());
        let missing: Vec<_> = missing.take(16).collect();
        let verdict = match missing.is_empty() {
            true => Ok(()),
            false => Err(anyhow!(
                "ranks {missing:?} did not reach rank 0 at {} within {timeout:?}; check that they \
                 run and that no firewall blocks the port, or raise --meet-timeout",
                listener.local_addr()?
            )),
        };
        let mut world = Self {
            place,
            lines: lines.into_iter().flatten().collect(),
            timeout,
        };
        world.announce(verdict)?;
        Ok(world)
    }

    /// Connects to rank 0, which may start later.
    pub(super) fn join(place: Place, host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout;
        let stream = loop {
            match connect(host, port) {
                Ok(stream) => break stream,
                Err(error) if Instant::now() >= deadline => bail!(
                    "cannot reach rank 0 at {host}:{port} within {timeout:?}: {error}; check that \
                     it runs and that no firewall blocks the port, or raise --meet-timeout"
                ),
                Err(_) => sleep(5 * RETRY),
            }
        };
        let mut world = Self {
            lines: vec![Line::new(stream, timeout)?],
            place,
            timeout,
        };
        let hello = Hello {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            job: world.place.job.clone(),
            size: world.place.size,
            rank: world.place.rank,
        };
        world.ask::<()>(&hello)?;
        Ok(world)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// How many processes there are: at least two.
    pub fn size(&self) -> usize {
        self.place.size
    }

    /// This process's number on its host.
    pub fn local_rank(&self) -> usize {
        self.place.local_rank
    }

    /// An address of this host that another rank has reached.
    pub fn local_address(&self) -> Result<IpAddr> {
        let line = self.lines.first().context("there is no other rank")?;
        let address = line.0.get_ref().local_addr()?;
        Ok(address.ip().to_canonical())
    }

    /// Sets how long each later call waits for the slowest rank.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Every rank's `value`, in rank order. An error names the rank that failed to give one.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        if self.rank() != 0 {
            return self.ask(value);
        }
        let deadline = Instant::now() + self.timeout;
        let others = self.lines.iter_mut().zip(1..).map(|(line, rank)| {
            let value = line.read::<Value>(deadline, MAX_LINE);
            value.with_context(|| format!("no word from rank {rank}"))
        });
        let own = serde_json::to_value(value).map_err(Into::into);
        let values = std::iter::once(own).chain(others).collect();
        let values = Value::Array(self.announce(values)?);
        serde_json::from_value(values).context("the ranks were not given the same command")
    }

    /// Rank 0's `value`.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T> {
        let mine = (self.rank() == 0).then(|| serde_json::to_value(value));
        let all = self.all_gather(&mine.transpose()?.unwrap_or_default())?;
        let first = all.into_iter().next().unwrap_or_default();
        serde_json::from_value(first).context("the ranks were not given the same command")
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(&()).map(drop)
    }

    fn announce<T: Serialize>(&mut self, outcome: Result<T>) -> Result<T> {
        let verdict = outcome.as_ref().map_err(|error| format!("{error:#}"));
        for line in &mut self.lines {
            // A rank that has gone is reported by the next call, which reads from it.
            let _ = line.write(&verdict);
        }
        outcome
    }

    fn ask<T: DeserializeOwned>(&mut self, question: &impl Serialize) -> Result<T> {
        let deadline = Instant::now() + self.timeout + GRACE;
        let line = &mut self.lines[0];
        let verdict = line.write(question);
        let verdict = verdict.and_then(|()| line.read::<Verdict<T>>(deadline, MAX_LINE));
        let verdict = verdict.context("no word from rank 0")?;
        verdict.map_err(|reason| anyhow!("rank 0 says: {}", printable(&reason)))
    }
}

fn connect(host: &str, port: u16) -> std::io::Result<TcpStream> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for address in (host, port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, HELLO_TIMEOUT));
    }
    outcome
}

/// Puts `stream` in its rank's place, or tells it why it has none.
fn admit(place: &Place, stream: TcpStream, lines: &mut [Option<Line>]) -> Result<()> {
    let mut line = Line::new(stream, Duration::from_secs(60))?;
    let hello: Hello = line.read(Instant::now() + HELLO_TIMEOUT, MAX_HELLO)?;
    let version = env!("CARGO_PKG_VERSION");
    let refusal = match lines.get_mut(hello.rank.wrapping_sub(1)) {
        _ if hello.version != version => format!("it runs version {version}; install the same"),
        Some(free @ None) if (&hello.job, hello.size) == (&place.job, place.size) => {
            *free = Some(line);
            return Ok(());
        }
        _ => "this port belongs to another run; choose another".to_owned(),
    };
    line.write(&Verdict::<()>::Err(refusal))
}

struct Line(BufReader<TcpStream>);

impl Line {
    fn new(stream: TcpStream, write_timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(write_timeout))?;
        Ok(Self(BufReader::new(stream)))
    }

    fn write(&mut self, value: &impl Serialize) -> Result<()> {
        let mut text = serde_json::to_vec(value)?;
        text.push(b'\n');
        Ok(self.0.get_mut().write_all(&text)?)
    }

    fn read<T: DeserializeOwned>(&mut self, deadline: Instant, limit: u64) -> Result<T> {
        let mut text = Vec::new();
        while text.last() != Some(&b'\n') {
            let left = deadline.saturating_duration_since(Instant::now());
            let wait = left.max(Duration::from_millis(1));
            self.0.get_ref().set_read_timeout(Some(wait))?;
            let mut ready = match self.0.fill_buf() {
                Ok([]) => bail!("it has exited, or its connection was closed"),
                Ok(ready) => ready.take(limit - text.len() as u64),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("time ran out"),
                Err(error) => return Err(error.into()),
            };
            let taken = ready.read_until(b'\n', &mut text)?;
            self.0.consume(taken);
            ensure!(taken > 0, "it sent more than {limit} bytes at once");
            ensure!(!left.is_zero() || text.ends_with(b"\n"), "time ran out");
        }
        serde_json::from_slice(&text).context("it was not given the same command")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn place(rank: usize) -> Place {
        Place {
            size: 3,
            ..Place::in_pair(rank)
        }
    }

    /// Runs `body` as each of three ranks, after a stranger has sent junk.
    fn run<T: Send>(body: impl Fn(World) -> T + Sync) -> Vec<T> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut stranger = connect("127.0.0.1", port).unwrap();
        stranger.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let enter = |rank| match rank {
            0 => body(World::host(place(0), &listener, LONG).unwrap()),
            _ => body(World::join(place(rank), "127.0.0.1", port, LONG).unwrap()),
        };
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|rank| scope.spawn(move || enter(rank)));
            threads.map(|thread| thread.join().unwrap()).into()
        })
    }

    #[test]
    fn every_rank_gets_every_value() {
        let results = run(|mut world| {
            world.barrier().unwrap();
            let all = world.all_gather(&(world.rank() * 10)).unwrap();
            (all, world.broadcast(&(world.rank() + 7)).unwrap())
        });
        assert_eq!(results, vec![(vec![0, 10, 20], 7); 3]);
    }

    #[test]
    fn a_rank_that_exits_is_named_to_all() {
        let errors = run(|mut world| (world.rank() != 2).then(|| world.barrier().unwrap_err()));
        for error in &errors[..2] {
            let text = format!("{:#}", error.as_ref().unwrap());
            assert!(text.contains("rank 2: it has exited"), "{text}");
        }
    }

    #[test]
    fn ranks_that_never_come_are_named() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let error = World::host(place(0), &listener, RETRY).err().unwrap();
        assert!(error.to_string().starts_with("ranks [1, 2] did not reach"));
    }
}
