//! The paths to a peer, what is known of each, and which is preferred.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::io::Cx;
use super::link::{Dial, Phase};
use super::route::{self, Listeners, Route};
use super::timers::HOLD_OFF;

/// As a path's loss: connections open, and their data vanishes.
pub const BLACK_HOLE: u8 = 100;

pub struct Path {
    pub route: Route,
    pub dial: Dial,
    /// An epoch has run on it, so its far end is the peer.
    pub worked: bool,
    /// Its far address is one of this host's.
    pub own: bool,
    /// Its last connection was taken, and closed without a greeting.
    pub hung_up: bool,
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
            BLACK_HOLE => HOLD_OFF.1,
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
    /// Paths that go first whatever NCCL named, and those of them that share the lanes.
    favoured: Vec<Route>,
    fast: Vec<Route>,
    pub peer: Listeners,
    pub cabled: bool,
}

impl Paths {
    /// No dial may be open.
    pub fn learn(&mut self, peer: Listeners, cx: &Cx<'_>) {
        let (interfaces, own) = (&cx.config.interfaces, &cx.config.members);
        let path = |route: Route| Path {
            route,
            dial: Dial::new(cx.now),
            worked: false,
            own: route::is_ours(interfaces, route.remote.ip()),
            hung_up: false,
            loss: 0,
            clean_probes: 0,
            avoid_until: cx.now,
            hold_off: Duration::ZERO,
        };
        let mut routes = route::candidates(interfaces, own[0], &peer.addresses, &peer.routed);
        routes.retain(|route| !self.favoured.contains(route));
        self.all = self
            .favoured
            .iter()
            .copied()
            .chain(routes)
            .map(path)
            .collect();
        let mut theirs = peer.addresses[..peer.members.min(peer.addresses.len())].to_vec();
        let count = own.len().max(theirs.len());
        self.members.clear();
        for &local in own.iter().cycle().take(count).filter(|_| count > 1) {
            let best = route::candidates(interfaces, local, &theirs, &peer.routed);
            self.members.extend(best.first());
            let turn = theirs.len().min(1);
            theirs.rotate_left(turn);
        }
        (self.cabled, self.peer) = (peer.look_cabled(interfaces), peer);
        if let Some(route) = self.current {
            self.take(route);
        }
    }

    /// Puts the `fast` paths before all others, and before them the `absent` ones that may be
    /// faster. No dial may be open.
    pub fn favour(&mut self, absent: Vec<Route>, fast: Vec<Route>, cx: &Cx<'_>) {
        (self.favoured, self.fast) = ([absent, fast.clone()].concat(), fast);
        self.learn(self.peer.clone(), cx);
    }

    /// Whether a refusal at the address of the path `at` comes from the peer's host, as far as can
    /// be known before it has answered.
    pub fn is_likeliest(&self, at: usize) -> bool {
        let foreign = self.all.iter().find(|path| !path.own);
        let ip = |path: &Path| path.route.remote.ip();
        ip(foreign.unwrap_or(&self.all[0])) == ip(&self.all[at])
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
        let own = path.own;
        self.all.iter_mut().for_each(|path| path.clean_probes = 0);
        self.all.retain(|path| path.own == own);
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
        let shared = match self.current {
            Some(route) if self.fast.contains(&route) => &self.fast[..],
            _ if self.fast.is_empty() => &self.members,
            _ => &[],
        };
        let others = shared.iter().filter(|&&it| Some(it) != self.current);
        self.current.into_iter().chain(others.copied()).collect()
    }

    /// Every route that carries traffic.
    pub fn describe(&self, cx: &Cx<'_>) -> String {
        let describe = |route: &Route| route.describe(&cx.config.interfaces);
        Vec::from_iter(self.lane_routes().iter().map(describe)).join(" and ")
    }

    /// The routes between these addresses, the peer's first.
    pub fn between(&self, ends: &[(IpAddr, IpAddr)], cx: &Cx<'_>) -> Vec<Route> {
        let route = |&(theirs, ours): &(IpAddr, IpAddr)| {
            let local = (cx.config.interfaces.iter()).position(|it| it.address.ip() == ours)?;
            let remote = *self.peer.addresses.iter().find(|it| it.ip() == theirs)?;
            Some(Route::new(
                Some(local),
                remote,
                &cx.config.interfaces[local],
            ))
        };
        ends.iter()
            .take(route::MAX_ROUTES)
            .filter_map(route)
            .collect()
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
            path.dial = Dial::new(cx.now + pause);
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
