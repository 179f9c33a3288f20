//! One side of one entrant, in a process of its own. It answers each of its parent's messages.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use plugin_loader::ranks::{PARENT, Rank};
use plugin_loader::{Handle, Listener, Plugin, Source, wait_for};
use serde::{Deserialize, Serialize};

use super::bare::{self, Stream};
use super::comms::{self, Duplex};
use super::exchange::{PATIENCE, Sample, Turn};
use crate::commands::data::Data;

#[derive(Clone, Serialize, Deserialize)]
pub enum Setup {
    Plugin {
        source: Source,
        devices: [String; 2],
        /// Whether a missing device is an error.
        strict: bool,
    },
    Bare {
        streams: usize,
        splice: bool,
    },
}

/// The parent's first message.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub setup: Setup,
    pub data: Data,
    pub side: usize,
    /// How many workers the other side has.
    pub peers: usize,
    /// How many comms go each way to each of them.
    pub comms: usize,
    /// Where bare sockets listen.
    pub address: IpAddr,
}

/// The answer to it. The second message is one that holds the other side's handles for this worker.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Offer {
    pub plugin: String,
    pub device: String,
    pub handles: Vec<Handle>,
    address: Option<SocketAddr>,
}

pub fn serve(rank: &Rank) -> Result<()> {
    let Start {
        setup,
        data,
        side,
        peers,
        comms,
        address,
    } = rank.recv(PARENT)?;
    let corpus = &Arc::new(data.load()?);
    match setup {
        Setup::Plugin {
            source,
            devices,
            strict,
        } => {
            let plugin = Plugin::load(&source, None)?;
            let context = plugin.init()?;
            let device = find_device(&plugin, &devices[side]);
            let device = device.or_else(|error| if strict { Err(error) } else { Ok(0) })?;
            let listening = (0..peers * comms).map(|_| context.listen(device));
            let (listeners, handles): (Vec<_>, _) = listening.collect::<Result<_>>()?;
            let offer = Offer {
                plugin: plugin.name(),
                device: plugin.properties(device)?.name,
                handles,
                address: None,
            };
            let ends = listeners.into_iter().zip(swap(rank, offer)?.handles);
            let duplexes = ends.map(|(listener, handle)| join(&context, device, listener, handle));
            let duplexes = duplexes.collect::<Result<Vec<_>>>()?;
            ensure!(duplexes.len() == peers * comms, "too few handles came");
            take_turns(rank, |turn| match peers {
                1 => comms::run(&duplexes, turn, side, corpus, || ()),
                _ => Ok(comms::gather(&duplexes, turn, corpus, |error| {
                    rank.fail(&error)
                })),
            })
        }
        Setup::Bare { streams, splice } => {
            let listener = TcpListener::bind((address, 0))?;
            let offer = Offer {
                device: address.to_string(),
                address: Some(listener.local_addr()?),
                ..Offer::default()
            };
            let peer = swap(rank, offer)?.address.context("no address came")?;
            let streams = (0..streams).map(|_| match side {
                0 => Stream::connect(peer, splice),
                _ => Stream::accept(&listener, splice),
            });
            let streams = streams.collect::<Result<Vec<_>>>()?;
            drop(listener);
            take_turns(rank, |turn| bare::run(&streams, turn, side, corpus))
        }
    }
}

fn join(
    context: &plugin_loader::Context,
    device: usize,
    listener: Listener,
    mut handle: Handle,
) -> Result<Duplex> {
    let (mut sender, mut receiver) = (None, None);
    wait_for(PATIENCE, || {
        if sender.is_none() {
            sender = context.connect(device, &mut handle)?;
        }
        if receiver.is_none() {
            receiver = listener.accept()?;
        }
        Ok((sender.is_some() && receiver.is_some()).then_some(()))
    })?;
    listener.close()?;
    let duplex = sender.zip(receiver);
    duplex.with_context(|| format!("no connection within {PATIENCE:?}"))
}

fn swap(rank: &Rank, offer: Offer) -> Result<Offer> {
    rank.send(PARENT, offer)?;
    rank.recv(PARENT)
}

fn take_turns(rank: &Rank, run: impl Fn(Turn) -> Result<Sample>) -> Result<()> {
    rank.send(PARENT, ())?;
    while let Some(turn) = rank.recv(PARENT)? {
        // Said before the comms close, so that it comes before the error that the peer then gets.
        let sample = run(turn).unwrap_or_else(|error| rank.fail(&error));
        rank.send(PARENT, sample)?;
    }
    Ok(())
}

/// The device of this name or number, or a new one that fuses several.
fn find_device(plugin: &Plugin, wanted: &str) -> Result<usize> {
    let names = (0..plugin.devices()?).map(|device| Ok(plugin.properties(device)?.name));
    let names = names.collect::<Result<Vec<_>>>()?;
    let members = wanted.split('+').map(str::trim).map(|member| {
        let named = names.iter().position(|name| name == member);
        let found = named.or(member.parse().ok().filter(|&device| device < names.len()));
        found.with_context(|| format!("there is no device {member:?}: the plugin has {names:?}"))
    });
    match members.collect::<Result<Vec<_>>>()?.as_slice() {
        &[device] => Ok(device),
        members => plugin.make_vdevice(members),
    }
}
