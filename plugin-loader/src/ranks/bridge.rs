//! Ranks on two hosts. Each host's parent runs its own, and the two pass on their messages.

use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Failure, Group, Message};
use crate::hosts::World;

impl Group {
    /// Like [`wait`](Self::wait), while the other process of `world` does the same for its
    /// [`share`](super::Launch::share). Both get the results of all ranks, host by host, or the
    /// same [`Failure`]. Any other error means that the other host is lost.
    pub fn wait_with<T: DeserializeOwned>(&mut self, world: &mut World) -> Result<Vec<T>> {
        type Round = (Vec<(usize, Message)>, Result<Option<Vec<Value>>, ()>);
        loop {
            self.watch_for(Duration::from_micros(500));
            let state = self.check().map(|()| self.results()).map_err(drop);
            let mut rounds = world.all_gather::<Round>(&(self.take_mail(), state))?;
            for (to, message) in std::mem::take(&mut rounds[1 - world.rank()].0) {
                self.deliver(to, message);
            }
            let states = rounds.into_iter().map(|round| round.1);
            let Ok(results) = states.collect::<Result<Vec<_>, ()>>() else {
                return Err(self.failure_with(world)?.into());
            };
            if let Some(results) = results.into_iter().collect::<Option<Vec<_>>>() {
                return Ok(serde_json::from_value(results.concat().into())?);
            }
        }
    }

    fn failure_with(&mut self, world: &mut World) -> Result<Failure> {
        self.watch_for(Duration::ZERO);
        let (mut failures, mut output) = (Vec::new(), String::new());
        let hosts = world.all_gather(&(self.check().err(), self.tails()))?;
        for ((failure, tails), host) in hosts.into_iter().zip(["first", "second"]) {
            failures
                .extend(failure.map(|it| (it.kind, format!("on the {host} host, {}", it.reason))));
            output += &tails;
        }
        failures.sort();
        let (kinds, reasons): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
        let kind = kinds.first().copied().unwrap_or(super::FailureKind::Error);
        Ok(Failure {
            kind,
            reason: reasons.join("; "),
            output,
        })
    }
}
