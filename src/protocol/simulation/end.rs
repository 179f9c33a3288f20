//! One end of a session: the real protocol, driven as `session` drives it but by hand.

use std::io::IoSliceMut;

use fastrand::Rng;

use super::network::Shared;
use crate::protocol::bulk::{Cut, Part, Rail, Way};
use crate::protocol::epoch::{Standing, judge};
use crate::protocol::frame::Piece;
use crate::protocol::handle::Endpoint;
use crate::protocol::handshake::{
    Handshake, Progress, Purpose, Reply, Request, SessionKey, Verdict,
};
use crate::protocol::lane::{Incoming, Landing, Outgoing, Sink};
use crate::protocol::{Fault, Mux, Notice, Opening};
use crate::transport::Link;
use crate::{Error, Result};

/// Ticks of silence after which a link is replaced, and a caller is sent away.
const SILENCE: u64 = 6;
const DOOR_DEADLINE: u64 = 40;

/// How an end behaves, for a whole schedule.
#[derive(Clone)]
pub struct Habits {
    pub key: SessionKey,
    pub key_file: Option<[u8; 32]>,
    /// Of four new epochs, how many it proposes on rails.
    pub rails: u8,
    pub lanes: u8,
    pub cut: Cut,
}

struct Links {
    socket: Box<dyn Link>,
    rails: Vec<Rail>,
    outgoing: Vec<(Box<dyn Link>, Outgoing)>,
    incoming: Vec<(Box<dyn Link>, Incoming)>,
    /// The wires under all of those.
    wires: Vec<usize>,
}

struct Call {
    handshake: Handshake,
    wire: usize,
    request: Option<Request>,
    /// It says again what it overheard.
    replayed: bool,
}

pub struct End {
    pub mux: Mux,
    pub openings: Vec<Opening>,
    /// New connections for the other end to accept.
    pub dialled: Vec<usize>,
    pub ended: bool,
    network: Shared,
    rng: Rng,
    founder: bool,
    habits: Habits,
    links: Option<Links>,
    confirmed: bool,
    searching: bool,
    attempt: Option<Call>,
    lane_attempts: Vec<Call>,
    callers: Vec<Call>,
}

impl Links {
    fn control(&mut self) -> &mut dyn Link {
        self.rails
            .first_mut()
            .map_or(&mut *self.socket, |rail| &mut *rail.link)
    }
}

impl End {
    pub fn new(network: &Shared, rng: Rng, founder: bool, habits: Habits) -> Self {
        Self {
            mux: Mux::default(),
            openings: Vec::new(),
            dialled: Vec::new(),
            ended: false,
            network: network.clone(),
            rng,
            founder,
            habits,
            links: None,
            confirmed: false,
            searching: founder,
            attempt: None,
            lane_attempts: Vec::new(),
            callers: Vec::new(),
        }
    }

    /// Does some of what there is to do, as threads that race each other would.
    pub fn step(&mut self) {
        if self.ended {
            return self.callers.clear();
        }
        if self.rng.u8(..4) > 0 {
            self.answer_calls();
            self.watch();
            self.seek();
            self.supply_lanes();
        }
        if self.rng.u8(..4) > 0 {
            self.receive();
            self.unlock();
        }
        if let Err(error) = self.drive_lanes() {
            self.lose_links(&error);
        }
        if self.rng.u8(..4) > 0 {
            self.transmit();
        }
    }

    pub fn describe(&self) -> String {
        let (mux, links) = (&self.mux, self.links.as_ref());
        format!(
            "epoch {} on {:?}, resumed: {}, searching: {}, {:?}, {} bytes unsent, {} read, {} sent",
            mux.epoch(),
            links.map(|links| (&links.wires, links.rails.len())),
            mux.is_resumed(),
            self.searching,
            mux.way(),
            mux.outbox().unsent(),
            mux.received(),
            mux.outbox().furthest()
        )
    }

    /// What releasing the session's lock does.
    pub fn unlock(&mut self) {
        if self.mux.fence_wanted() && self.links.is_some() {
            self.network.count("fences");
            let _ = self.try_transmit();
            self.drop_links();
        }
    }

    /// Looks for a new link while keeping the old one, as for a better route.
    pub fn redial(&mut self) {
        self.searching |= self.mux.epoch() > 0;
    }

    /// Moves large messages to another way, as when lanes cannot be made or the fabric may return.
    pub fn change_way(&mut self, way: Way) {
        if self
            .links
            .as_ref()
            .is_some_and(|links| links.rails.is_empty() || way == Way::Logged)
        {
            self.network.count("changes of way");
            self.mux.set_way(way);
        }
    }

    pub fn give_up(&mut self) {
        self.drop_links();
        self.mux.fail_all(&Error::remote("the peer is lost"));
        (self.ended, self.attempt) = (true, None);
    }

    fn transmit(&mut self) {
        if let Err(error) = self.try_transmit() {
            self.lose_links(&error);
        }
    }

    fn try_transmit(&mut self) -> Result<()> {
        let Some(links) = &mut self.links else {
            return Ok(());
        };
        let before = self.mux.outbox().end();
        self.mux.log_pieces();
        if self.mux.outbox().end() > before {
            self.network.count("logged pieces");
        }
        if !links.rails.is_empty() {
            self.mux.post_writes(&mut links.rails)?;
            self.mux.flush(links.control())?;
            self.mux.reap_writes(&mut links.rails)?;
        }
        self.mux.flush(links.control())
    }

    /// Returns whether anything had arrived.
    fn receive(&mut self) -> bool {
        let Some(links) = &mut self.links else {
            return false;
        };
        let outcome = self.mux.read(links.control());
        while let Some(notice) = self.mux.next_notice() {
            if let Notice::Open(opening) = notice {
                self.openings.push(opening);
            }
        }
        match outcome {
            Ok(any) => return any,
            Err(Fault::Link(_)) => self.drop_links(),
            Err(Fault::Peer(error)) => panic!("{error}"),
        }
        false
    }

    fn lose_links(&mut self, why: &Error) {
        assert!(!why.to_string().contains("broke the protocol"), "{why}");
        while self.receive() {}
        self.drop_links();
    }

    fn drop_links(&mut self) {
        if self.links.take().is_some() {
            self.mux.set_way(Way::Held);
            self.lane_attempts.clear();
            self.searching = true;
        }
    }

    fn watch(&mut self) {
        let Some(links) = &mut self.links else { return };
        let network = self.network.get();
        self.searching |= links
            .wires
            .iter()
            .any(|&wire| network.silent_for(wire) >= SILENCE);
        drop(network);
        if links.rails.is_empty() {
            let laneless = self.habits.lanes == 0;
            if (laneless || self.mux.way() == Way::Held) && self.rng.u8(..4) == 0 {
                self.mux
                    .set_way(if laneless { Way::Logged } else { Way::Lanes });
            }
        } else if !matches!(links.socket.recv(&mut [IoSliceMut::new(&mut [0])]), Ok(0)) {
            self.lose_links(&Error::remote("it left the rails"));
        }
    }

    fn drive_lanes(&mut self) -> Result<()> {
        let Some(links) = &mut self.links else {
            return Ok(());
        };
        let (mux, cut, rng) = (&mut self.mux, self.habits.cut, &mut self.rng);
        for (link, lane) in &mut links.outgoing {
            // SAFETY: a buffer is reused only when it is done, or after `unlock`.
            let mut step = || unsafe {
                lane.step(&mut **link, || {
                    mux.take_piece(cut).map(|part| Part {
                        alone: part.piece.buffer.get() % 2 == 0,
                        ..part
                    })
                })
            };
            while rng.u8(..6) > 0 && step()?.moved() {}
        }
        let mut sink = Checked(mux, &self.network);
        for (link, lane) in &mut links.incoming {
            // SAFETY: likewise.
            while rng.u8(..6) > 0 && unsafe { lane.step(&mut **link, &mut sink) }?.moved() {}
        }
        Ok(())
    }
}

/// Making links.
impl End {
    fn call(&mut self, wire: usize, dialler: bool) -> Call {
        let link = self.network.plug(wire, usize::from(!dialler));
        let nonce = self.rng.u128(..).to_le_bytes();
        let handshake = Handshake::new(link, dialler, 0, nonce, self.habits.key_file);
        Call {
            handshake,
            wire,
            request: None,
            replayed: false,
        }
    }

    fn dial(&mut self) -> Call {
        let wire = self.network.get().lay(false);
        self.dialled.push(wire);
        self.call(wire, true)
    }

    pub fn accept(&mut self, wire: usize, replayed: bool) {
        let call = Call {
            replayed,
            ..self.call(wire, false)
        };
        self.callers.push(call);
    }

    fn ask(&self, call: &mut Call, purpose: Purpose, rails: (usize, usize)) {
        let request = call.request.insert(Request {
            purpose,
            session: [0; 16],
            founder: self.founder,
            from: Endpoint::default(),
            to: Endpoint::default(),
            listen: 0.into(),
            traffic_class: 0.into(),
            bound: false,
            epoch: self.mux.epoch().into(),
            received: self.mux.received().into(),
            round: (rails.0 as u32).into(),
            rails: (rails.1 as u32).into(),
            lane: 0,
        });
        call.handshake.request(request, &self.habits.key);
        let _ = call.handshake.advance();
    }

    /// `None` once the call is to be given up.
    fn advance(&self, call: &mut Call, patience: u64) -> Option<Progress> {
        let progress = call.handshake.advance().ok()?;
        match progress {
            Progress::Waiting if self.network.get().silent_for(call.wire) >= patience => {
                return None;
            }
            Progress::Requested(_) | Progress::Replied(_) => {
                assert_eq!(call.handshake.signed_with(&self.habits.key), !call.replayed);
            }
            _ => {}
        }
        Some(progress)
    }

    fn seek(&mut self) {
        if !self.searching {
            return;
        }
        let mut call = self.attempt.take().unwrap_or_else(|| self.dial());
        match (self.advance(&mut call, SILENCE), call.request) {
            (Some(Progress::Waiting), _) => self.attempt = Some(call),
            (Some(Progress::Greeted { .. }), _) => {
                self.lose_links(&Error::remote("replaced"));
                let count = if self.rng.u8(..4) < self.habits.rails {
                    self.rng.usize(1..=3)
                } else {
                    0
                };
                let one_sided = self.rng.u8(..8) > 0;
                let wires: Vec<_> = (0..count)
                    .map(|_| self.network.get().lay(one_sided))
                    .collect();
                self.ask(
                    &mut call,
                    Purpose::Resume,
                    (wires.first().map_or(0, |&first| first), count),
                );
                self.attempt = Some(call);
            }
            (Some(Progress::Replied(reply)), Some(request))
                if reply.verdict == Verdict::Welcome =>
            {
                self.establish(call, &request, &reply, true);
            }
            _ => {}
        }
    }

    fn supply_lanes(&mut self) {
        let Some(links) = self.links.as_ref().filter(|links| links.rails.is_empty()) else {
            return;
        };
        let have = links.outgoing.len() + self.lane_attempts.len();
        if self.mux.lane_work() > 0 && self.mux.is_resumed() && have < self.habits.lanes.into() {
            let call = self.dial();
            self.lane_attempts.push(call);
        }
        for mut call in std::mem::take(&mut self.lane_attempts) {
            match (self.advance(&mut call, SILENCE), &mut self.links) {
                (Some(Progress::Waiting), _) => self.lane_attempts.push(call),
                (Some(Progress::Greeted { .. }), _) => {
                    self.ask(&mut call, Purpose::Lane, (0, 0));
                    self.lane_attempts.push(call);
                }
                (Some(Progress::Replied(reply)), Some(links))
                    if reply.verdict == Verdict::Welcome =>
                {
                    links.wires.push(call.wire);
                    links
                        .outgoing
                        .push((call.handshake.into_link(), Outgoing::default()));
                    if self.mux.way() == Way::Logged {
                        self.mux.set_way(Way::Lanes);
                    }
                }
                _ => {}
            }
        }
    }

    fn answer_calls(&mut self) {
        for mut call in std::mem::take(&mut self.callers) {
            match self.advance(&mut call, DOOR_DEADLINE) {
                Some(Progress::Requested(_)) if call.replayed => {
                    self.network.count("replayed handshakes refused")
                }
                Some(Progress::Requested(request)) => self.answer(call, &request),
                Some(_) => self.callers.push(call),
                None => {}
            }
        }
    }

    fn judge(&self, request: &Request) -> Option<u32> {
        let standing = Standing {
            founder: self.founder,
            asking: self
                .attempt
                .as_ref()
                .is_some_and(|call| call.request.is_some()),
            confirmed: self.confirmed,
            linked: self.links.is_some(),
        };
        if request.purpose != Purpose::Lane && standing.asking {
            self.network.count("crossing requests");
        }
        judge(request, standing, &self.mux)
    }

    fn answer(&mut self, mut call: Call, request: &Request) {
        let lane = request.purpose == Purpose::Lane;
        let mut granted = self.judge(request);
        if granted.is_some() && !lane {
            self.lose_links(&Error::remote("replaced"));
            granted = self.judge(request);
        }
        if request.epoch.get() < self.mux.epoch() {
            self.network
                .count(granted.map_or("old requests refused", |_| "old requests granted"));
        }
        let reply = Reply {
            verdict: granted.map_or(Verdict::Busy, |_| Verdict::Welcome),
            epoch: granted.unwrap_or(0).into(),
            received: self.mux.received().into(),
            on_rails: request.rails.get() > 0 && self.rng.u8(..8) > 0,
        };
        call.handshake.reply(&reply, Some(&self.habits.key));
        let sent = matches!(call.handshake.advance(), Ok(Progress::Finished));
        match (granted, &mut self.links) {
            (Some(_), Some(links)) if lane && sent => {
                links.wires.push(call.wire);
                links
                    .incoming
                    .push((call.handshake.into_link(), Incoming::default()));
            }
            (Some(_), _) if !lane => {
                self.establish(call, request, &reply, false);
                if !sent {
                    self.lose_links(&Error::remote("no room for the reply"));
                }
            }
            _ => {}
        }
    }

    /// A request names its rails as a run of wires.
    fn establish(&mut self, call: Call, request: &Request, reply: &Reply, dialler: bool) {
        let (side, first) = (usize::from(!dialler), request.round.get() as usize);
        let count = if reply.on_rails {
            request.rails.get() as usize
        } else {
            0
        };
        let mut wires: Vec<_> = (first..first + count).collect();
        let rail = |&wire| {
            let device = self.network.get().device(wire, side);
            Rail::new(self.network.plug(wire, side), device)
        };
        let mut rails: Vec<_> = wires.iter().map(rail).collect();
        let devices: Vec<_> = rails
            .iter_mut()
            .filter_map(|rail| rail.link.one_sided().map(|_| rail.device))
            .collect();
        let way = match self.rng.u8(..4) {
            _ if reply.on_rails || self.habits.lanes == 0 => Way::Logged,
            0 => Way::Held,
            _ => Way::Lanes,
        };
        let received = if dialler {
            reply.received
        } else {
            request.received
        }
        .get();
        if received < self.mux.outbox().furthest() {
            self.network.count("replays of the control stream");
        }
        if received > self.mux.outbox().acked() {
            self.network.count("lost acknowledgements");
        }
        self.mux
            .resume(reply.epoch.get(), received, &devices, way)
            .unwrap();
        wires.push(call.wire);
        let (socket, outgoing, incoming) = (call.handshake.into_link(), Vec::new(), Vec::new());
        self.links = Some(Links {
            socket,
            rails,
            outgoing,
            incoming,
            wires,
        });
        (self.confirmed, self.searching, self.attempt) = (dialler, false, None);
        self.transmit();
    }
}

struct Checked<'a>(&'a mut Mux, &'a Shared);

impl Sink for Checked<'_> {
    fn begin(&mut self, piece: &Piece) -> Result<Landing> {
        let landing = self.0.begin_piece(piece)?;
        let mut network = self.1.get();
        network
            .ledger
            .check_landing(landing.address, piece.len.get() as usize);
        network.count("pieces on lanes");
        Ok(landing)
    }

    fn end(&mut self, piece: &Piece) -> Result<()> {
        self.0.end_piece(piece)
    }
}
