//! From one set of links to the next, whichever end dials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::super::dial::{Found, Reason, Search};
use super::super::directory::STALE;
use super::super::fabric::Negotiator;
use super::super::route::Route;
use super::super::state::Links;
use super::super::{Ending, lanes};
use super::{Driver, Tools};
use crate::events::Event;
use crate::protocol::bulk::{Rail, Way};
use crate::protocol::epoch::{Standing, judge};
use crate::protocol::handshake::{Handshake, Progress, Purpose, Reply, Request, Verdict};
use crate::protocol::liveness::Loss;
use crate::sys::Interest;
use crate::transport::Link;
use crate::{Error, Result};

/// The end that did not found the session waits this long, so that redials seldom cross.
const DEFERENCE: Duration = Duration::from_millis(10);
/// A move onto the fabric that can make no connection for this long is called off.
const SWITCH_TIME: Duration = Duration::from_secs(4);

impl Driver {
    /// The place of the route in use among all; past the end if it is not one of them.
    pub(super) fn rank(&self) -> usize {
        self.routes
            .iter()
            .position(|&route| Some(route) == self.route)
            .unwrap_or(self.routes.len())
    }

    pub(super) fn begin_search(&mut self, reason: Reason, now: Instant) {
        if self.addresses.is_empty() {
            let addresses = std::mem::take(&mut self.session.lock().known_addresses);
            self.learn_addresses(addresses);
        }
        let rank = self.rank();
        let routes = if reason == Reason::Better {
            &self.routes[..rank]
        } else {
            &self.routes[..]
        };
        let favoured = |index| match reason {
            Reason::Lost => index == 0 || index == rank,
            // A route that connects and then swallows data must not always win.
            Reason::Silent => index != rank || !self.watch.shuns_route(),
            Reason::Better => index == 0,
            Reason::Switch => index == rank,
        };
        let start = if self.session.end.founder {
            now
        } else {
            now + DEFERENCE
        };
        self.search = Some(Search::new(reason, routes, favoured, &self.trusted, start));
    }

    pub(super) fn lost(&mut self, why: Error, now: Instant) {
        self.session.fence();
        let (peer, error) = (&self.session.lock().peer(), &why);
        if why.errno() == Some(libc::EBADMSG) && !std::mem::replace(&mut self.damaged, true) {
            self.session.scope.emit(Event::Damaged { peer, error });
        }
        if let Some(fabric) = &mut self.fabric {
            fabric.lost(&why);
        }
        if !self.fabric.as_ref().is_some_and(Negotiator::expects_switch) {
            self.session.scope.emit(Event::LinkLost { peer, error });
            self.loss.get_or_insert((now, why));
        }
        self.supply = None;
        // Attempts that are under way may be all that shows a stopped peer to be alive.
        match &mut self.search {
            Some(search) if search.reason != Reason::Better => search.reason = Reason::Lost,
            _ => self.begin_search(Reason::Lost, now),
        }
    }

    /// Drops the links on purpose, and waits until nothing uses them. What has been read from
    /// the control stream is then final.
    fn close_epoch(&mut self) {
        let mut state = self.session.lock();
        state.lose_links(Error::remote("replaced"));
        (state.broken, state.summon) = (None, false);
        drop(state);
        self.session.fence();
        self.supply = None;
    }

    /// Carries on the search for a control link. Returns when it next needs a look.
    pub(super) fn seek(&mut self, tools: &mut Tools, now: Instant) -> Result<Option<Instant>> {
        let session = Arc::clone(&self.session);
        let Some(search) = &mut self.search else {
            return Ok(None);
        };
        let first = self.route.is_none();
        // Working rails show that the peer is there, whatever has become of TCP.
        if search.reason == Reason::Lost || (search.reason == Reason::Silent && !self.on_rails) {
            self.liveness.unreachable(now);
        }
        match search.advance(&session, &mut self.liveness, first, tools, now) {
            Found::Nothing => {}
            Found::Hopeless(error) => return Err(error),
            Found::Greeted(index) => self.ask(index),
            Found::Replied(route, reply, attempt) => match reply.verdict {
                Verdict::Welcome => {
                    let wanted = self
                        .fabric
                        .as_ref()
                        .and_then(Negotiator::chosen)
                        .filter(|_| reply.on_rails);
                    let rails = self.take_rails(wanted, now);
                    self.establish(
                        attempt.into_link(&session),
                        rails,
                        route,
                        reply.epoch.get(),
                        reply.received.get(),
                        now,
                    )?;
                    self.confirmed = true;
                    return Ok(Some(now));
                }
                Verdict::Busy => {}
                Verdict::Yield => session.lock().end(Ending::Spare),
                Verdict::Unknown => {
                    let why = if first {
                        STALE
                    } else {
                        "it has given up on this connection; see that rank's log"
                    };
                    session.lock().end(Ending::Unknown(Error::remote(why)));
                }
            },
        }
        let Some(search) = &self.search else {
            return Ok(None);
        };
        if matches!(search.reason, Reason::Better | Reason::Switch) {
            self.liveness.reached();
        }
        match search.reason {
            // It gave up its link for a better route, and lost that too.
            Reason::Lost if search.routes() < self.routes.len() && !search.has_asked() => {
                self.watch.postpone_return(now);
                self.begin_search(Reason::Lost, now);
                return Ok(Some(now));
            }
            Reason::Switch if search.is_blocked(SWITCH_TIME, now) => {
                let tried = search.account(&session);
                self.search = None;
                if let Some(fabric) = &mut self.fabric {
                    fabric.call_off(&session, &tried, now)?;
                }
                return Ok(Some(now));
            }
            _ => {}
        }
        let timeout = session.directory.settings.peer_timeout;
        // An attempt that has connected is seen to its end.
        let verdict = self.liveness.verdict(now, timeout);
        let Some(loss) = verdict.filter(|_| !search.is_connected()) else {
            return Ok(Some(search.next(now)));
        };
        let before = self
            .loss
            .as_ref()
            .map_or(String::new(), |(_, why)| format!(" (first: {why})"));
        let tried = search.account(&session);
        Err(match loss {
            Loss::Dead if first => Error::remote(format_args!(
                "its port is closed; tried {tried}; if that rank has not exited, \
                 open the port in the firewall or choose open ones with RUSTNET_PORT_RANGE"
            )),
            Loss::Dead => Error::remote(format_args!(
                "its process has exited or was killed{before}; tried {tried}; the cause is in that rank's log"
            )),
            Loss::Unreachable(time) => Error::remote(format_args!(
                "unreachable for {time:.1?}{before}; tried {tried}; \
                 check that host, its links and firewalls, or raise RUSTNET_PEER_TIMEOUT"
            )),
        })
    }

    fn ask(&mut self, index: usize) {
        self.close_epoch();
        let session = &self.session;
        let (epoch, received) = {
            let state = session.lock();
            (state.mux.epoch(), state.mux.received().into())
        };
        let purpose = if epoch == 0 {
            Purpose::Found
        } else {
            Purpose::Resume
        };
        let (round, rails) = self
            .fabric
            .as_ref()
            .and_then(Negotiator::chosen)
            .unwrap_or_default();
        let (round, rails) = (round.into(), rails.into());
        if let Some(search) = &mut self.search {
            search.ask(index, session, |route| Request {
                received,
                round,
                rails,
                ..session.request(purpose, route, epoch)
            });
        }
    }

    /// Answers a peer whose signed `request` came from `from` to the listener of `interface`.
    pub fn answer(
        &mut self,
        mut handshake: Handshake,
        request: &Request,
        (interface, from): (usize, SocketAddr),
        tools: &mut Tools,
        now: Instant,
    ) {
        let session = Arc::clone(&self.session);
        let mut granted = self.judge(request);
        if granted.is_some() && request.purpose != Purpose::Lane {
            self.close_epoch();
            granted = self.judge(request);
            if granted.is_none() {
                self.lost(Error::remote("a late request ended the connection"), now);
            }
        }
        let mut reply = Reply::new(granted.map_or(Verdict::Busy, |_| Verdict::Welcome));
        let mut rails = Vec::new();
        if let Some(epoch) = granted.filter(|_| request.purpose != Purpose::Lane) {
            rails = self.take_rails(Some((request.round.get(), request.rails.get())), now);
            reply.epoch = epoch.into();
            (reply.received, reply.on_rails) =
                (session.lock().mux.received().into(), !rails.is_empty());
        }
        handshake.reply(&reply, Some(&session.key));
        // A new connection has room for a reply; one that has not is as good as reset.
        let sent = matches!(handshake.advance(), Ok(Progress::Finished));
        let link = handshake.into_link();
        link.descriptor()
            .inspect(|&fd| session.directory.poller.forget(fd));
        tools.tcp.assign(&*link, interface, &session.link_options());
        let Some(epoch) = granted else { return };
        if request.purpose == Purpose::Lane {
            if sent {
                lanes::attach(&session, link, false, request.lane, epoch, tools);
                self.armed = false;
            }
            return;
        }
        let route = Route {
            local: request.bound.then_some(interface),
            remote: from,
        };
        let outcome = self.establish(link, rails, route, epoch, request.received.get(), now);
        self.confirmed = false;
        match outcome {
            Err(error) => session.abort(error),
            Ok(()) if !sent => session
                .lock()
                .lose_links(Error::remote("the connection failed during its handshake")),
            Ok(()) => {}
        }
    }

    fn judge(&self, request: &Request) -> Option<u32> {
        let state = self.session.lock();
        let standing = Standing {
            founder: self.session.end.founder,
            asking: self.search.as_ref().is_some_and(Search::has_asked),
            confirmed: self.confirmed,
            linked: state.links.is_some(),
        };
        judge(request, standing, &state.mux).filter(|_| state.ending.is_none())
    }

    fn take_rails(&mut self, wanted: Option<(u32, u32)>, now: Instant) -> Vec<Rail> {
        self.fabric.as_mut().map_or(Vec::new(), |fabric| {
            fabric.begin_epoch(&self.session, wanted, now)
        })
    }

    /// Notes the route in use. An accepted link comes from a port that is not the peer's
    /// listener, and perhaps from an address that has none.
    pub(super) fn settle_route(&mut self, mut route: Route) {
        let same = |known: &&Route| known.remote.ip() == route.remote.ip();
        let known = self
            .routes
            .iter()
            .filter(same)
            .min_by_key(|known| (known.local != route.local, known.local.is_some()));
        let routed = || self.routes.iter().find(|known| known.local.is_none());
        if let Some(&known) = known.or_else(routed).or(self.routes.first()) {
            route = known;
            if !self.trusted.contains(&route) {
                self.trusted.push(route);
            }
            // The kernel's routes serve hosts where nothing else does. Elsewhere they could take
            // traffic to an interface that the filter leaves out.
            if self.trusted.iter().all(|trusted| trusted.local.is_some()) {
                self.routes.retain(|route| route.local.is_some());
            }
        }
        self.route = Some(route);
    }

    fn establish(
        &mut self,
        socket: Box<dyn Link>,
        mut rails: Vec<Rail>,
        route: Route,
        epoch: u32,
        received: u64,
        now: Instant,
    ) -> Result<()> {
        let session = Arc::clone(&self.session);
        let (search, old_rank, first) = (self.search.take(), self.rank(), self.route.is_none());
        let left_rails = std::mem::replace(&mut self.on_rails, !rails.is_empty());
        self.settle_route(route);
        self.liveness.reached();
        (self.armed, self.registered) = (false, false);
        if let Some(fd) = socket.descriptor().filter(|_| self.on_rails) {
            session
                .directory
                .poller
                .watch(fd, session.token, Interest::Edges)?;
        }

        let mut state = session.lock();
        if state.ending.is_some() {
            return Ok(());
        }
        state.held = !self.on_rails && (state.held || left_rails);
        let way = match (self.on_rails, state.held) {
            (true, _) => Way::Logged,
            (_, true) => Way::Held,
            _ => Way::Lanes,
        };
        let one_sided = rails.iter_mut().all(|rail| rail.link.one_sided().is_some());
        let devices: Vec<_> = rails
            .iter()
            .map(|rail| rail.device)
            .filter(|_| one_sided)
            .collect();
        (state.mux).expect_rails(self.fabric.is_some() && !self.on_rails);
        state.mux.resume(epoch, received, &devices, way)?;

        let interfaces = session.directory.devices.interfaces();
        let route = match rails.first_mut() {
            Some(rail) => rail.link.status().route,
            None => self.route.unwrap_or(route).describe(interfaces),
        };
        let peer = state.peer();
        let loss = self.loss.take();
        if let Some((since, _)) = &loss {
            state.observed.recoveries += 1;
            session.scope.emit(Event::Reconnected {
                peer: &peer,
                route: &route,
                after: now - *since,
            });
        }
        let last = loss.as_ref().map(|(_, why)| why);
        self.watch
            .begin_epoch(&mut state, last, (old_rank, self.rank()), now)?;
        if self.on_rails {
            session.scope.emit(Event::OnFabric {
                peer: &peer,
                route: &route,
            });
        } else if let Some(search) = search.filter(|_| self.rank() > 0 && (first || old_rank == 0))
        {
            let why = loss.map_or_else(|| search.account(&session), |(_, why)| why.to_string());
            session.scope.emit(Event::Rerouted {
                peer: &peer,
                route: &route,
                why: &why,
            });
        } else if self.rank() == 0 && old_rank > 0 && !first {
            session.scope.emit(Event::Returned {
                peer: &peer,
                route: &route,
            });
        }
        state.observed.transport = self
            .fabric
            .as_ref()
            .filter(|_| self.on_rails)
            .map_or("tcp", Negotiator::name);
        state.observed.route = route;
        state.links = Some(Links { socket, rails });
        state.transmit();
        Ok(())
    }
}
