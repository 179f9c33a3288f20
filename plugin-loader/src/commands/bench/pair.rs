//! The workers of an entrant: two on this host, or one on each. The last is side 1, which receives.

use std::env;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use plugin_loader::hosts::World;
use plugin_loader::ranks::{Group, Launch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exchange::{Sample, Turn};
use super::plan::Entrant;
use super::worker::{Offer, Setup, Start};
use crate::commands::data::Data;

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
const MERGING: &str = "NCCL_NET_MERGE_LEVEL";

pub struct Pair {
    group: Group,
    /// The numbers of this host's workers among all.
    places: Vec<usize>,
    pub offers: Vec<Offer>,
}

impl Pair {
    /// Makes so many `comms` each way between each sender and the receiver.
    pub fn start(
        entrant: &Entrant,
        data: &Data,
        comms: usize,
        world: &mut Option<World>,
        deadline: Duration,
    ) -> Result<Self> {
        let senders = world.as_ref().map_or(1, |world| world.size() - 1);
        let (places, address) = match world {
            Some(world) => (vec![world.rank()], world.local_address()?),
            None => (vec![0, 1], Ipv4Addr::LOCALHOST.into()),
        };
        let mut launch = Launch::this_command(places.len());
        if world.is_some() && env::var_os(INTERFACES).is_none() {
            launch = launch.env_remove(INTERFACES);
        }
        // NCCL asks for a fusion like this one only if the user tells it to, and plugins know that.
        if let Setup::Plugin { devices, .. } = &entrant.setup
            && devices.iter().any(|device| device.contains('+'))
            && env::var_os(MERGING).is_none()
        {
            launch = launch.env(MERGING, "SYS");
        }
        for (name, value) in &entrant.environment {
            launch = match value {
                Some(value) => launch.env(name, value),
                None => launch.env_remove(name),
            };
        }
        let mut pair = Self {
            group: launch.deadline(deadline).show_output().spawn()?,
            places,
            offers: Vec::new(),
        };
        let offers: Vec<Offer> = pair.ask(world, |place| Start {
            setup: entrant.setup.clone(),
            data: data.clone(),
            side: usize::from(place == senders),
            peers: if place == senders { senders } else { 1 },
            comms,
            address,
        })?;
        pair.ask::<_, ()>(world, |place| {
            let (mut offer, handles): (_, Vec<_>) = match place == senders {
                true => {
                    let all = offers[..senders].iter().flat_map(|offer| &offer.handles);
                    (offers[0].clone(), all.collect())
                }
                false => {
                    let all = offers[senders].handles.iter().skip(place * comms);
                    (offers[senders].clone(), all.take(comms).collect())
                }
            };
            offer.handles = handles.into_iter().cloned().collect();
            offer
        })?;
        Ok(Self { offers, ..pair })
    }

    /// One turn: the CPU time of all, and the sender's clock, or the longest if several send.
    pub fn run(&mut self, turn: Turn, world: &mut Option<World>) -> Result<Sample> {
        let all: Vec<Sample> = self.ask(world, |_| Some(turn))?;
        let (senders, receiver) = (&all[..all.len() - 1], all[all.len() - 1]);
        let (sent, arrived) = (senders.iter().map(|s| s.count).sum::<u64>(), receiver.count);
        ensure!(sent == arrived, "{sent} messages left, {arrived} arrived");
        Ok(Sample {
            cpu: all.iter().map(|sample| sample.cpu).sum(),
            wall: match senders {
                [sender] => sender.wall,
                _ => senders
                    .iter()
                    .fold(receiver.wall, |most, s| most.max(s.wall)),
            },
            ..receiver
        })
    }

    /// Lets the workers close their comms and exit.
    pub fn finish(mut self, world: &mut Option<World>) -> Result<()> {
        for worker in 0..self.places.len() {
            self.group.send(worker, None::<Turn>)?;
        }
        share::<()>(self.group.wait(), world).map(drop)
    }

    /// Every worker's answer, on every host.
    fn ask<Q: Serialize, A: Serialize + DeserializeOwned>(
        &mut self,
        world: &mut Option<World>,
        question: impl Fn(usize) -> Q,
    ) -> Result<Vec<A>> {
        for (worker, &place) in self.places.iter().enumerate() {
            self.group.send(worker, question(place))?;
        }
        let answers = (0..self.places.len()).map(|worker| self.group.recv(worker));
        share(answers.collect(), world)
    }
}

/// Joins this host's outcome with the others', so that a failure is one on all.
fn share<A: Serialize + DeserializeOwned>(
    outcome: Result<Vec<A>>,
    world: &mut Option<World>,
) -> Result<Vec<A>> {
    let Some(world) = world else {
        return outcome;
    };
    let mut answers = Vec::new();
    let outcomes = world.all_gather(&outcome.map_err(|error| format!("{error:#}")))?;
    for (rank, outcome) in outcomes.into_iter().enumerate() {
        answers.extend(
            outcome.map_err(|error| match ["first", "second"].get(rank) {
                Some(nth) => anyhow!("on the {nth} host, {error}"),
                None => anyhow!("on host {} of {}, {error}", rank + 1, world.size()),
            })?,
        );
    }
    ensure!(
        answers.len() == world.size(),
        "another host's answer is malformed"
    );
    Ok(answers)
}
