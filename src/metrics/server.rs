//! Answers `rustnet top` and Prometheus from a thread of its own, so also when the job is stuck.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Type};

use super::{Snapshot, http, local};
use crate::events::{Event, Labels, Log};
use crate::net::Host;
use crate::sys::{self, Fd};
use crate::{Error, Result};

type Socket = Fd<socket2::Socket>;

/// Clients of each kind at once. The oldest makes room for the next.
const MAX_CLIENTS: usize = 8;
const CLIENT_TIME: Duration = Duration::from_secs(5);
/// The rest after each round of new clients, which bounds what a flood of them costs the job.
const REST: Duration = Duration::from_millis(10);

/// Serves a host's counters until it is dropped.
pub(crate) struct Server {
    stop: Socket,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Opens what the settings ask for. A job does not fail for want of counters.
    pub(crate) fn start(
        plugin: String,
        version: Option<&'static str>,
        host: &Arc<Host>,
        log: &Log,
    ) -> Option<Self> {
        let warn = |error| log.emit(Event::MetricsUnavailable { error: &error });
        let settings = host.settings();
        let local = settings.metrics.then(listen_locally);
        let remote = (settings.metrics_listen.clone()).map(|(a, ports)| listen(a, ports, log));
        let doors = [(local, false), (remote, true)].into_iter();
        let doors = doors.filter_map(|(listener, http)| {
            Some(Door {
                listener: listener?.map_err(warn).ok()?,
                http,
                clients: VecDeque::new(),
            })
        });
        let doors: Vec<_> = doors.collect();
        if doors.is_empty() {
            return None;
        }
        let (host, labels) = (Arc::clone(host), Labels::new(&settings.env));
        let snapshot = move || Snapshot {
            plugin: plugin.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            labels: labels.clone(),
            peers: host.report(),
            plugin_version: version.map(String::from),
            fabric: host
                .devices()
                .fabric()
                .map_or(Vec::new(), |it| it.counters()),
        };
        let start = || {
            let pair = || socket2::Socket::pair(Domain::UNIX, Type::STREAM, None).map(Into::into);
            let [stop, stopped] = Fd::open_all(pair)?;
            let thread = sys::spawn("rustnet-metrics", move || serve(doors, &stopped, &snapshot))?;
            let thread = Some(thread);
            Ok(Self { stop, thread })
        };
        start().map_err(warn).ok()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn listen_locally() -> Result<Socket> {
    let nonce = u64::from_ne_bytes(sys::random()?);
    let open = || bind(Domain::UNIX, &local::address(nonce)?);
    open().map_err(|cause| Error::os("cannot open the socket for `rustnet top`", cause))
}

fn listen(mut address: SocketAddr, ports: RangeInclusive<u16>, log: &Log) -> Result<Socket> {
    for port in ports {
        address.set_port(port);
        match bind(Domain::for_address(address), &address.into()) {
            Ok(listener) => {
                log.emit(Event::MetricsServed { address });
                return Ok(listener);
            }
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            Err(cause) => {
                let text = format!("RUSTNET_METRICS_LISTEN: cannot listen on {address}: {cause}");
                return Err(Error::usage(text));
            }
        }
    }
    Err(Error::usage(
        "every port of RUSTNET_METRICS_LISTEN is taken; give a range with one for each process",
    ))
}

fn bind(domain: Domain, address: &SockAddr) -> io::Result<Socket> {
    let socket = Fd::open(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None))?;
    socket.set_reuse_address(true)?;
    socket.bind(address)?;
    socket.listen(64)?;
    Ok(socket)
}

/// A listener and its clients.
struct Door {
    listener: Socket,
    http: bool,
    clients: VecDeque<Client>,
}

struct Client {
    socket: Socket,
    since: Instant,
    request: Vec<u8>,
    /// What is left to send, once that is known.
    reply: Option<VecDeque<u8>>,
}

fn serve(mut doors: Vec<Door>, stopped: &Socket, snapshot: &impl Fn() -> Snapshot) {
    loop {
        let clients = || doors.iter().flat_map(|door| &door.clients);
        let listeners = doors.iter().map(|door| (&door.listener, false));
        let waits = [(stopped, false)].into_iter().chain(listeners);
        let waits = waits.chain(clients().map(|client| (&client.socket, client.reply.is_some())));
        let waits = waits.map(|(socket, writes)| libc::pollfd {
            fd: socket.as_raw_fd(),
            events: if writes { libc::POLLOUT } else { libc::POLLIN },
            revents: 0,
        });
        let mut waits: Vec<_> = waits.collect();
        let timeout = if clients().count() == 0 { -1 } else { 1000 };
        // SAFETY: the pointer and the length are those of `waits`.
        unsafe { libc::poll(waits.as_mut_ptr(), waits.len() as _, timeout) };
        if waits[0].revents != 0 {
            return;
        }
        let knocked = waits[1..=doors.len()].iter().any(|wait| wait.revents != 0);
        for door in &mut doors {
            door.admit(snapshot);
            door.clients.retain_mut(|client| {
                let blocked = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
                client.advance(snapshot).is_err_and(blocked) && client.since.elapsed() < CLIENT_TIME
            });
        }
        if knocked {
            std::thread::sleep(REST);
        }
    }
}

impl Door {
    fn admit(&mut self, snapshot: &impl Fn() -> Snapshot) {
        for _ in 0..MAX_CLIENTS / 2 {
            let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
            let Ok(socket) = Fd::open(|| Ok(self.listener.accept4(flags)?.0)) else {
                return;
            };
            let reply = match self.http {
                true => None,
                false if local::trusted(&socket) => serde_json::to_vec(&snapshot()).ok(),
                false => continue,
            };
            if self.clients.len() == MAX_CLIENTS {
                self.clients.pop_front();
            }
            self.clients.push_back(Client {
                socket,
                since: Instant::now(),
                request: Vec::new(),
                reply: reply.map(Into::into),
            });
        }
    }
}

impl Client {
    /// Reads and writes until the exchange is over or would block.
    fn advance(&mut self, snapshot: &impl Fn() -> Snapshot) -> io::Result<()> {
        let mut chunk = [0; http::MAX_REQUEST];
        loop {
            match &mut self.reply {
                Some(reply) if reply.is_empty() => return Ok(()),
                Some(reply) => {
                    let sent =
                        (self.socket).send_with_flags(reply.as_slices().0, libc::MSG_NOSIGNAL)?;
                    reply.drain(..sent);
                }
                None => match (&*self.socket).read(&mut chunk)? {
                    0 => return Ok(()),
                    len => {
                        self.request.extend(&chunk[..len]);
                        self.reply = http::reply(&self.request, snapshot).map(Into::into);
                    }
                },
            }
        }
    }
}
