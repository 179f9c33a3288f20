//! The paths to a peer, what is known of each, and which is preferred.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::io::Cx;
use super::link::{Dial, Phase};
use super::route::{self, Route};
use super::timers::HOLD_OFF;

/// As a path's loss: connections open, and their data vanishes.
pub const SWALLOWS: u8 = 100;

pub struct Path {
    pub route: Route,
    pub dial: Dial,
    /// An epoch has run on it, so its far end is the peer.
    pub worked: bool,
    /// The percentage of packets that it was seen to lose, and how many probes have since lost none.
    pub loss: u8,
    pub clean_probes: u32,
    pub avoid_until: Instant,
    hold_off: Duration,
}

impl Path {
    /// Avoids it for `factor` times as long as last time, unless that was long ago.
    pub fn avoid(&mut self, factor: u32, now: Instant) {
        self.hold_off = match self.loss {
            SWALLOWS => HOLD_OFF.1,
            _ if now > self.avoid_until + HOLD_OFF.1 => HOLD_OFF.0,
            _ => (self.hold_off * factor).clamp(HOLD_OFF.0, HOLD_OFF.1),
        };
        self.avoid_until = now + self.hold_off;
    }

    pub fn is_avoided(&self, now: Instant) -> bool {
        self.loss > 0 || now < self.avoid_until
    }
}

#[derive(Default)]
pub struct Paths {
    /// Best first.
    pub all: Vec<Path>,
    /// That of the latest epoch.
    pub current: Option<Route>,
    /// The best route for each member of a fused device.
    members: Vec<Route>,
    /// The peer's listener on the device that NCCL chose.
    pub primary: Option<SocketAddr>,
}

impl Paths {
    /// The first `members` of the peer's `addresses` belong to its device. No dial may be open.
    pub fn learn(&mut self, addresses: &[SocketAddr], members: usize, cx: &Cx<'_>) {
        let (interfaces, own) = (&cx.config.interfaces, &cx.config.members);
        let path = |route| Path {
            route,
            dial: Dial::new(cx.now),
            worked: false,
            loss: 0,
            clean_probes: 0,
            avoid_until: cx.now,
            hold_off: Duration::ZERO,
        };
        let routes = route::candidates(interfaces, own[0], addresses);
        self.all = routes.into_iter().map(path).collect();
        self.primary = addresses.first().copied();
        let mut theirs = addresses[..members.min(addresses.len())].to_vec();
        let count = own.len().max(theirs.len());
        self.members.clear();
        for &local in own.iter().cycle().take(count).filter(|_| count > 1) {
            let best = route::candidates(interfaces, local, &theirs);
            self.members.extend(best.first());
            let turn = theirs.len().min(1);
            theirs.rotate_left(turn);
        }
        if let Some(route) = self.current {
            self.take(route);
        }
    }

    /// Notes the route in use. An accepted link comes from a port that is not the peer's
    /// listener, and perhaps from an address that has none.
    pub fn take(&mut self, route: Route) {
        let likeness = |path: &&mut Path| {
            let Route { local, remote } = path.route;
            let same = remote.ip() == route.remote.ip();
            (!same, !same || local != route.local, local.is_some())
        };
        let Some(path) = self.all.iter_mut().min_by_key(likeness) else {
            self.current = Some(route);
            return;
        };
        (self.current, path.worked, path.loss) = (Some(path.route), true, 0);
        path.avoid_until = path.avoid_until.min(path.dial.since);
        // The kernel's routes serve hosts where nothing else does. Elsewhere they could take
        // traffic to an interface that the filter leaves out.
        if !(self.all.iter()).any(|path| path.worked && path.route.local.is_none()) {
            self.all.retain(|path| path.route.local.is_some());
        }
    }

    /// The place of the path in use among all.
    pub fn rank(&self) -> Option<usize> {
        (self.all.iter()).position(|path| Some(path.route) == self.current)
    }

    pub fn in_use(&mut self) -> Option<&mut Path> {
        self.rank().map(|rank| &mut self.all[rank])
    }

    /// The places of all paths, the one to take first. With `stay`, that is the one in use.
    pub fn by_preference(&self, stay: bool, now: Instant) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.all.len()).collect();
        let kept = self.rank().filter(|_| stay);
        order.sort_by_key(|&at| (Some(at) != kept, self.all[at].is_avoided(now)));
        order
    }

    pub fn lane_routes(&self) -> Vec<Route> {
        let others = self.members.iter().filter(|&&it| Some(it) != self.current);
        self.current.into_iter().chain(others.copied()).collect()
    }

    /// The dial that has come furthest, if it has reached `phase`.
    pub fn reached(&self, phase: Phase) -> Option<&Dial> {
        let dials = self.all.iter().map(|path| &path.dial);
        (dials.max_by_key(|dial| dial.phase)).filter(|dial| dial.phase >= phase)
    }

    /// Closes every dial, and has each start afresh after `pause`.
    pub fn reset(&mut self, pause: Duration, cx: &mut Cx<'_>) {
        for path in &mut self.all {
            path.dial.close(pause, cx);
            (path.dial, path.clean_probes) = (Dial::new(cx.now + pause), 0);
        }
    }

    /// Each path that was tried, and what became of it.
    pub fn account(&self, cx: &Cx<'_>) -> String {
        let line = |Path { route, dial, .. }: &Path| {
            let route = route.describe(&cx.config.interfaces);
            match &dial.error {
                Some(error) => Some(format!("{route} ({error})")),
                None => (dial.phase != Phase::Waiting).then(|| format!("{route} (no answer)")),
            }
        };
        // NCCL cuts a line at about 1000 bytes.
        let lines: Vec<_> = self.all.iter().filter_map(line).take(4).collect();
        lines.join(", ")
    }
}
