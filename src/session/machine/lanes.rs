//! Dials an epoch's outgoing lanes, until it has as many as the data path wants.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::io::{Action, Cx, Demand, LinkId, Step, Target};
use super::link::{Dial, EXHAUSTED, Phase, no_answer};
use super::route::Route;
use super::timers::{FIRST_LANE, NO_ROOM, PROBE_PAUSE, backoff};
use crate::Error;
use crate::events::Event;
use crate::protocol::bulk::Way;
use crate::protocol::handshake::{Purpose, Verdict};
use crate::transport::tcp::Reading;

#[derive(Default)]
pub struct Lanes {
    dials: BTreeMap<u8, Dial>,
    /// Since when lanes have been wanted and there has been none.
    lacking: Option<Instant>,
    warned: bool,
}

impl Lanes {
    /// Lanes are spread over `routes`, one for each member of the device or cable to the peer.
    pub fn tick(&mut self, demand: Demand, routes: &[Route], small_packets: bool, cx: &mut Cx<'_>) {
        let wanted = demand.lanes_wanted;
        let mut room = wanted.saturating_sub(demand.lanes_open.count_ones() as usize);
        let mut free = (0..128).filter(|number| demand.lanes_open >> number & 1 == 0);
        while self.dials.len() < room
            && let Some(number) = free.next()
        {
            self.dials.entry(number).or_insert(Dial::new(cx.now));
        }
        self.dials.retain(|&number, dial| {
            let route = routes[usize::from(number) % routes.len()];
            let surplus = room == 0;
            room = room.saturating_sub(1);
            match dial.phase {
                // The peer may have made it a lane, and would take its closing for a fault.
                Phase::Requested => return true,
                _ if surplus => dial.close(Duration::ZERO, cx),
                Phase::Waiting if cx.is_due(dial.since) => {
                    let target = Target::Tcp {
                        route,
                        lane: true,
                        small_packets,
                    };
                    dial.open(target, cx);
                }
                Phase::Ready => dial.request(Purpose::Lane, route, (number, (0, 0), 0), cx),
                _ if dial.is_overdue(false, cx) => dial.fail(no_answer(), Duration::ZERO, cx),
                _ => {}
            }
            !surplus
        });
        let lacks = wanted > 0 && demand.lanes_open == 0;
        self.lacking = lacks.then(|| self.lacking.unwrap_or(cx.now));
        if (self.lacking).is_some_and(|since| cx.has_run(FIRST_LANE, since)) {
            cx.mux.set_way(Way::Logged);
        }
    }

    pub fn update(&mut self, id: LinkId, step: Step, reading: Reading, cx: &mut Cx<'_>) {
        let Some((&number, dial)) = self.dials.iter_mut().find(|(_, dial)| dial.is(id)) else {
            return;
        };
        dial.update(&step, reading, cx.now);
        let pause = match dial.failures {
            0..8 => backoff(dial.failures),
            _ => PROBE_PAUSE,
        };
        match step {
            Step::Replied(reply) if reply.verdict == Verdict::Welcome => {
                self.dials.remove(&number);
                cx.act(Action::AddLane {
                    link: id,
                    number,
                    outgoing: true,
                });
            }
            Step::Replied(reply) => {
                let full = reply.verdict == Verdict::Full;
                let why = Error::remote("the peer did not take it");
                dial.fail(why, if full { NO_ROOM } else { pause }, cx);
            }
            Step::Failed(error) if error.errno().is_some_and(|it| EXHAUSTED.contains(&it)) => {
                if !std::mem::replace(&mut self.warned, true) {
                    cx.log(Event::Degraded { error: &error });
                }
                dial.fail(error, NO_ROOM, cx);
            }
            Step::Failed(error) => dial.fail(error, pause, cx),
            _ => {}
        }
    }

    pub fn close(&mut self, cx: &mut Cx<'_>) {
        (self.dials.values_mut()).for_each(|dial| dial.close(Duration::ZERO, cx));
    }
}
