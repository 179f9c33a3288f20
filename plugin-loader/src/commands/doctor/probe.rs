//! Tries one pair of devices through the real library, in a child process at each end.

use std::collections::VecDeque;
use std::env;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use plugin_loader::hosts::World;
use plugin_loader::ranks::{Launch, PARENT, Rank};
use plugin_loader::{
    Buffer, CallError, Handle, Plugin, RecvComm, SendComm, Source, logger, wait_for,
};
use serde::{Deserialize, Serialize};

use super::local::{Device, Kind};

const ROUND_TRIPS: usize = 41;
const MESSAGE: usize = 512 << 10;
const DEPTH: usize = 8;
const STREAM_TIME: Duration = Duration::from_millis(250);

/// What one end saw, as far as it got.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Seen {
    /// Half the median round trip of 8 bytes, in seconds.
    pub latency: Option<f64>,
    /// The least of those round trips, which queues and busy cores have lengthened the least.
    pub least_round_trip: Option<f64>,
    /// Towards this end, in bytes per second.
    pub bandwidth: Option<f64>,
    /// Whether the device could not reach the peer, and the kernel's route was taken instead.
    pub routed: bool,
    pub error: Option<String>,
}

/// This rank's part in one trial.
pub struct Part<'a> {
    /// The only device to use, or `None` for what a job would do, recovery included.
    pub device: Option<&'a Device>,
    pub peer: usize,
}

/// Runs one trial between each two ranks that have a `part`. Every rank calls this.
pub fn trial(world: &mut World, part: Option<Part<'_>>, timeout: Duration) -> Result<Seen> {
    let started = part.as_ref().map(|part| {
        let mut child = launch(part, world.rank() < part.peer, timeout).spawn()?;
        let handle: Handle = child.recv(0)?;
        anyhow::Ok((child, handle))
    });
    let handle = started.as_ref().and_then(|s| Some(&s.as_ref().ok()?.1));
    let mut handles: Vec<Option<Handle>> = world.all_gather(&handle.cloned())?;
    let Some((started, part)) = started.zip(part) else {
        return Ok(Seen::default());
    };
    let seen = started.and_then(|(mut child, _)| {
        let Some(handle) = handles.swap_remove(part.peer) else {
            return Ok(Seen::default());
        };
        child.send(0, handle)?;
        Ok(child.wait()?.remove(0))
    });
    Ok(seen.unwrap_or_else(|error| Seen {
        error: Some(format!("{error:#}")),
        ..Seen::default()
    }))
}

/// The longest that a trial may take.
pub fn deadline(timeout: Duration) -> Duration {
    10 * timeout + Duration::from_secs(20)
}

fn launch(part: &Part<'_>, leads: bool, timeout: Duration) -> Launch {
    let mut launch = Launch::this_command(1)
        .input((
            leads,
            timeout,
            part.device.and_then(|device| device.number).unwrap_or(0),
        ))
        .deadline(deadline(timeout))
        .env("RUSTNET_PEER_TIMEOUT", timeout.as_secs().to_string())
        .env("RUSTNET_METRICS", "on")
        .env_remove("RUSTNET_METRICS_LISTEN");
    if env::var_os("NCCL_SOCKET_IFNAME").is_none() {
        launch = launch.env_remove("NCCL_SOCKET_IFNAME");
    }
    // Left any other way, the plugin would route round the very fault that is looked for.
    let Some(device) = part.device else {
        return launch;
    };
    let (list, port) = match device.kind {
        Kind::Fabric => return launch.env("RUSTNET_TRANSPORT", "fabric"),
        Kind::Tcp => ("NCCL_SOCKET_IFNAME", ""),
        Kind::Rdma if device.name.contains(':') => ("NCCL_IB_HCA", ""),
        Kind::Rdma => ("NCCL_IB_HCA", ":1"),
    };
    let launch = launch.env("RUSTNET_TRANSPORT", device.kind.name());
    launch.env(list, format!("={}{port}", device.name))
}

/// The child's body.
pub fn run(rank: &Rank, plugin: Option<Source>) -> Result<Seen> {
    let (leads, timeout, device): (bool, Duration, usize) = rank.input()?;
    let context = Plugin::load(&plugin.map_or_else(Source::own, Ok)?, None)?.init()?;
    let (listener, handle) = context.listen(device)?;
    rank.send(PARENT, handle)?;
    let mut handle: Handle = rank.recv(PARENT)?;

    // The plugin's own error says more than our time-out, so let it come first.
    let patience = timeout + Duration::from_secs(2);
    let mut seen = Seen::default();
    let mut measure = || {
        let send = within(patience, "no connection was made", || {
            context.connect(device, &mut handle)
        })?;
        let recv = within(patience, "the peer did not connect", || listener.accept())?;
        let ends = Ends {
            send,
            recv,
            patience,
        };
        let times = ends.ping_pong(leads)?;
        seen.latency = Some(times[ROUND_TRIPS / 2].as_secs_f64() / 2.0);
        seen.least_round_trip = Some(times[0].as_secs_f64());
        if leads {
            ends.stream_out()?;
        }
        seen.bandwidth = Some(ends.stream_in()?);
        let peers = rustnet::metrics::own()
            .map(|own| own.peers)
            .unwrap_or_default();
        seen.routed = peers
            .iter()
            .any(|peer| peer.route.starts_with("the kernel's route"));
        // A vendor's other devices cannot be hidden from its plugin.
        seen.routed |= logger::last_warning().is_some_and(|text| text.contains(" now takes "));
        if !leads {
            ends.stream_out()?;
        }
        anyhow::Ok(())
    };
    seen.error = measure().err().map(|error| {
        let warning = error
            .downcast_ref::<CallError>()
            .and_then(|e| e.warning.clone());
        warning.unwrap_or(format!("{error:#}"))
    });
    Ok(seen)
}

fn within<T>(limit: Duration, what: &str, poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_for(limit, poll)?.with_context(|| format!("{what} in {} s", limit.as_secs()))
}

struct Ends {
    send: SendComm,
    recv: RecvComm,
    patience: Duration,
}

impl Ends {
    fn wait<T>(&self, poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        within(self.patience, "nothing moved", poll)
    }

    /// The round trips, shortest first.
    fn ping_pong(&self, leads: bool) -> Result<Vec<Duration>> {
        let buffer = Buffer::new(16)?;
        let (source, target) = (self.send.register(&buffer)?, self.recv.register(&buffer)?);
        let send = || {
            let mut request = self.wait(|| self.send.isend(source.span(..8), 0))?;
            self.wait(|| self.send.test(&mut request))
        };
        let mut times = Vec::new();
        for _ in 0..ROUND_TRIPS {
            let start = Instant::now();
            let mut request = self.wait(|| self.recv.irecv(&[(target.span(8..), 0)]))?;
            leads.then(send).transpose()?;
            self.wait(|| self.recv.test(&mut request))?;
            (!leads).then(send).transpose()?;
            times.push(start.elapsed());
        }
        times.sort();
        Ok(times)
    }

    /// Sends for a while, and ends with an empty message.
    fn stream_out(&self) -> Result<()> {
        let buffer = Buffer::new(MESSAGE)?;
        buffer.fill(.., 1);
        let source = self.send.register(&buffer)?;
        let (start, mut requests, mut len) = (Instant::now(), VecDeque::new(), MESSAGE);
        loop {
            while len > 0 && requests.len() < DEPTH {
                if start.elapsed() > STREAM_TIME && !requests.is_empty() {
                    len = 0;
                }
                requests.push_back(self.wait(|| self.send.isend(source.span(..len), 0))?);
            }
            let Some(mut oldest) = requests.pop_front() else {
                return Ok(());
            };
            self.wait(|| self.send.test(&mut oldest))?;
        }
    }

    fn stream_in(&self) -> Result<f64> {
        let buffer = Buffer::new(DEPTH * MESSAGE)?;
        let target = self.recv.register(&buffer)?;
        let post = |index: usize| {
            let offset = index % DEPTH * MESSAGE;
            self.wait(|| {
                self.recv
                    .irecv(&[(target.span(offset..offset + MESSAGE), 0)])
            })
        };
        let start = Instant::now();
        let mut requests = (0..DEPTH).map(post).collect::<Result<Vec<_>>>()?;
        let mut count = 0;
        while self
            .wait(|| self.recv.test(&mut requests[count % DEPTH]))?
            .size()
            > 0
        {
            requests[count % DEPTH] = post(count)?;
            count += 1;
        }
        let bandwidth = (count * MESSAGE) as f64 / start.elapsed().as_secs_f64();
        buffer.verify(..MESSAGE, 1).context("data was corrupted")?;
        Ok(bandwidth)
    }
}
