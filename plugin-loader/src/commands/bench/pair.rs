//! The two workers of an entrant: both on this host, or one here and one there.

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

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
const MERGING: &str = "NCCL_NET_MERGE_LEVEL";

pub struct Pair {
    group: Group,
    /// The side that each of this host's workers plays.
    sides: Vec<usize>,
    pub offers: Vec<Offer>,
}

impl Pair {
    pub fn start(entrant: &Entrant, world: &mut Option<World>, deadline: Duration) -> Result<Self> {
        let (sides, address) = match world {
            Some(world) => (vec![world.rank()], world.local_address()?),
            None => (vec![0, 1], Ipv4Addr::LOCALHOST.into()),
        };
        let mut launch = Launch::this_command(sides.len());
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
            sides,
            offers: Vec::new(),
        };
        let offers: Vec<Offer> = pair.ask(world, |side| Start {
            setup: entrant.setup.clone(),
            side,
            address,
        })?;
        pair.ask::<_, ()>(world, |side| &offers[1 - side])?;
        Ok(Self { offers, ..pair })
    }

    /// One turn: side 0's clock, and the CPU time of both.
    pub fn run(&mut self, turn: Turn, world: &mut Option<World>) -> Result<Sample> {
        let both: Vec<Sample> = self.ask(world, |_| Some(turn))?;
        let (sent, arrived) = (both[0].count, both[1].count);
        ensure!(sent == arrived, "{sent} messages left, {arrived} arrived");
        Ok(Sample {
            cpu: both[0].cpu + both[1].cpu,
            ..both[0]
        })
    }

    /// Lets the workers close their comms and exit.
    pub fn finish(mut self, world: &mut Option<World>) -> Result<()> {
        for worker in 0..self.sides.len() {
            self.group.send(worker, None::<Turn>)?;
        }
        share::<()>(self.group.wait(), world).map(drop)
    }

    /// Both sides' answers, on both hosts.
    fn ask<Q: Serialize, A: Serialize + DeserializeOwned>(
        &mut self,
        world: &mut Option<World>,
        question: impl Fn(usize) -> Q,
    ) -> Result<Vec<A>> {
        for (worker, &side) in self.sides.iter().enumerate() {
            self.group.send(worker, question(side))?;
        }
        let answers = (0..self.sides.len()).map(|worker| self.group.recv(worker));
        share(answers.collect(), world)
    }
}

/// Joins this host's outcome with the other's, so that a failure is one on both.
fn share<A: Serialize + DeserializeOwned>(
    outcome: Result<Vec<A>>,
    world: &mut Option<World>,
) -> Result<Vec<A>> {
    let Some(world) = world else {
        return outcome;
    };
    let mut answers = Vec::new();
    let outcomes = world.all_gather(&outcome.map_err(|error| format!("{error:#}")))?;
    for (outcome, side) in outcomes.into_iter().zip(["first", "second"]) {
        answers.extend(outcome.map_err(|error| anyhow!("on the {side} host, {error}"))?);
    }
    ensure!(answers.len() == 2, "the other host's answer is malformed");
    Ok(answers)
}
