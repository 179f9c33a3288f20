//! Finds the fastest paths to a peer before the first connection, where the device that NCCL names
//! is no guide: between hosts without a switch, or beside a much faster NIC.
//!
//! Each interface sends one padded probe after another. All share this thread and the peer's, so a
//! busy or stopped process holds them back alike.

use std::time::{Duration, Instant};

use super::io::{Action, Cx, Step, Target};
use super::link::{Phase, no_answer};
use super::note::Note;
use super::paths::Paths;
use super::route::{Route, is_outclassed};
use super::timers::{HEAD_START, RACE};
use crate::protocol::handshake::Purpose;

struct Entrant {
    /// Its place among the paths.
    at: usize,
    route: Route,
    on_link: bool,
    speed: Option<u32>,
    greeted: bool,
    probes: u32,
}

pub struct Race {
    entrants: Vec<Entrant>,
    /// The first entrant is NCCL's choice, over a router. If it works, the network is no ring.
    routed: bool,
    /// When the peer first answered.
    began: Option<Instant>,
}

impl Race {
    /// `None` if there is nothing to find out.
    pub fn new(paths: &mut Paths, cx: &Cx<'_>) -> Option<Self> {
        let interfaces = &cx.config.interfaces;
        let device = |route: Route| route.local.map(|local| &interfaces[local].name);
        let mut entrants: Vec<Entrant> = Vec::new();
        for (at, path) in paths.all.iter().enumerate().filter(|(_, path)| !path.own) {
            let (route, on_link) = (path.route, path.route.is_on_link(interfaces));
            let is_routed = |local| paths.peer.routed.contains(&(local, route.remote.ip()));
            let rival = entrants
                .iter()
                .position(|it| device(it.route) == device(route));
            // A default route leads anywhere, so an interface may enter with one of each kind.
            let is_new =
                rival.is_none_or(|it| on_link && entrants[it..].iter().all(|it| !it.on_link));
            if is_new && (on_link || route.local.is_some_and(is_routed)) {
                let (speed, greeted, probes) = (route.speed(interfaces), false, 0);
                entrants.push(Entrant {
                    at,
                    route,
                    on_link,
                    speed,
                    greeted,
                    probes,
                });
            }
        }
        let fastest = entrants.iter().map(|it| it.speed).max()?;
        let outclassed = is_outclassed(entrants[0].speed, fastest);
        let is_open = entrants.len() > 1 && (outclassed || paths.cabled);
        if !(is_open && cx.config.initiator && cx.config.fabric.is_none()) {
            return None;
        }
        let Route { local, remote } = entrants[0].route;
        let named =
            local == Some(cx.config.members[0]) && remote.ip() == paths.peer.addresses[0].ip();
        let routed = named && !entrants[0].on_link && !outclassed;
        for other in entrants.iter().skip(1).filter(|_| routed) {
            paths.all[other.at].dial.since += cx.time(HEAD_START);
        }
        Some(Self {
            entrants,
            routed,
            began: None,
        })
    }

    pub fn has_winner(&self) -> bool {
        self.lead() > 0
    }

    fn lead(&self) -> u32 {
        self.entrants.iter().map(|it| it.probes).max().unwrap_or(0)
    }

    fn is_decided(&self, cx: &mut Cx<'_>) -> bool {
        let mut reached = RACE.iter().filter(|(probes, _)| self.lead() >= *probes);
        (self.began).is_some_and(|began| reached.any(|&(_, time)| cx.has_run(time, began)))
    }

    /// The dial on the path `at` has taken a `step`.
    pub fn update(&mut self, at: usize, step: Step, paths: &mut Paths, cx: &mut Cx<'_>) {
        let (counts, dial) = (!self.is_decided(cx), &mut paths.all[at].dial);
        match (step, self.entrants.iter_mut().find(|it| it.at == at)) {
            (Step::Replied(_), Some(entrant)) => {
                entrant.probes += u32::from(counts);
                dial.close(Duration::ZERO, cx);
            }
            (Step::Failed(error), _) => dial.fail(error, Duration::ZERO, cx),
            _ => {}
        }
    }

    /// Returns whether the race is over, and the paths are in their order.
    pub fn tick(&mut self, paths: &mut Paths, cx: &mut Cx<'_>) -> bool {
        let (decided, mut running) = (self.is_decided(cx), false);
        for (place, entrant) in self.entrants.iter_mut().enumerate() {
            let (dial, route) = (&mut paths.all[entrant.at].dial, entrant.route);
            let trusted = self.routed && place == 0;
            match dial.phase {
                Phase::Waiting if dial.error.is_some() || decided => {}
                Phase::Waiting if cx.is_due(dial.since) => {
                    let (lane, small_packets) = (false, false);
                    dial.open(
                        Target::Tcp {
                            route,
                            lane,
                            small_packets,
                        },
                        cx,
                    );
                }
                Phase::Ready if trusted => {
                    entrant.probes = 1;
                    return true;
                }
                Phase::Ready => {
                    entrant.greeted = true;
                    self.began.get_or_insert(cx.now);
                    dial.request(Purpose::Measure, route, Default::default(), cx);
                }
                _ if dial.is_overdue(false, cx) => dial.fail(no_answer(), Duration::ZERO, cx),
                _ => {}
            }
            // A path that ought to work is given its time to answer.
            let awaited =
                !entrant.greeted && dial.phase != Phase::Waiting && (entrant.on_link || trusted);
            running |= dial.error.is_none() && (awaited || !decided);
        }
        if !running && self.lead() > 0 {
            self.finish(paths, cx);
        } else if !running {
            // Link speeds are all that is known.
            let best = self.entrants.iter().map(|it| it.speed).max().flatten();
            let able = (self.entrants.iter()).filter(|it| !is_outclassed(it.speed, best));
            paths.reset(Duration::ZERO, cx);
            paths.favour(able.map(|it| it.route).collect(), Vec::new(), cx);
        }
        !running
    }

    fn finish(&self, paths: &mut Paths, cx: &mut Cx<'_>) {
        let worked = || self.entrants.iter().filter(|it| it.probes > 0);
        // Probes cannot tell fast links apart, as the processors are their limit.
        let best = worked().map(|it| it.speed).max().flatten();
        let able = |it: &&Entrant| !is_outclassed(it.speed, best);
        let lead = worked().filter(able).map(|it| it.probes).max().unwrap_or(0);
        let is_fast = |it: &&Entrant| able(it) && 3 * it.probes >= 2 * lead;
        // A way round through other hosts would take their cables too.
        let direct = worked().filter(is_fast).any(|it| it.on_link);
        let fast = worked().filter(is_fast).filter(|it| it.on_link == direct);
        let fast: Vec<_> = fast.map(|it| it.route).collect();
        let slow = (self.entrants.iter()).filter(|it| it.on_link && it.greeted && !is_fast(it));
        let slow: Vec<_> = slow.map(|it| it.route).collect();
        let is_absent = |(place, it): &(usize, &Entrant)| {
            let faster = is_outclassed(best, it.speed);
            let trusted = self.routed && *place == 0 && (!direct || faster);
            let failed = faster || paths.all[it.at].dial.error.is_some();
            it.probes == 0 && failed && able(it) && (it.on_link || trusted)
        };
        let absent = self.entrants.iter().enumerate().filter(is_absent);
        let absent = absent.map(|(_, it)| it.route).collect();

        cx.act(Action::Slow(bits(&slow)));
        let interfaces = &cx.config.interfaces;
        let ends = |routes: &[Route]| {
            let ends =
                |route: &Route| Some((interfaces[route.local?].address.ip(), route.remote.ip()));
            routes.iter().filter_map(ends).collect()
        };
        Note::Raced {
            fast: ends(&fast),
            slow: ends(&slow),
        }
        .send(cx.mux);
        paths.reset(Duration::ZERO, cx);
        paths.favour(absent, fast, cx);
    }
}

/// A bit for the interface of each route.
pub fn bits(routes: &[Route]) -> u64 {
    let locals = routes.iter().filter_map(|route| route.local);
    locals.fold(0, |bits, local| bits | 1u64.unbounded_shl(local as u32))
}
