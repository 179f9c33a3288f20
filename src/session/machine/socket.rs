//! Replaces the TCP connection beside fabric links, which go on meanwhile.
//!
//! Its loss may mean that the peer has died or has dropped its links, or only that the management
//! network has had a fault. A new connection tells which. Both ends make one, so as to learn that,
//! and the initiator's is kept.

use std::time::Duration;

use super::io::{Action, Cx, Step, Target};
use super::link::{Dial, Phase, no_answer};
use super::route::Route;
use super::timers::PROBE_PAUSE;
use crate::protocol::handshake::{Purpose, Verdict};
use crate::transport::tcp::Reading;
use crate::{Error, Result};

pub fn tick(dial: &mut Dial, route: Route, cx: &mut Cx<'_>) {
    match dial.phase {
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
        // It joins the epoch as a lane would.
        Phase::Ready => dial.request(Purpose::Lane, route, Default::default(), cx),
        _ if dial.is_overdue(false, cx) => dial.fail(no_answer(), PROBE_PAUSE, cx),
        _ => {}
    }
}

/// An error means that the peer no longer has its ends of the fabric links.
pub fn update(dial: &mut Dial, step: Step, reading: Reading, cx: &mut Cx<'_>) -> Result<()> {
    dial.update(&step, reading, cx.now);
    match step {
        Step::Replied(reply) => match reply.verdict {
            Verdict::Welcome if cx.config.initiator => {
                cx.act(Action::ReplaceSocket(dial.id));
                *dial = Dial::new(cx.now);
            }
            Verdict::Welcome | Verdict::Full => dial.close(PROBE_PAUSE, cx),
            Verdict::Busy | Verdict::Unknown => {
                return Err(Error::remote("it has left the fabric"));
            }
        },
        Step::Failed(error) if error.errno() == Some(libc::ECONNREFUSED) => return Err(error),
        // A process that is dying may still take the first.
        Step::Failed(error) if dial.is_fresh() => dial.fail(error, Duration::ZERO, cx),
        Step::Failed(error) => dial.fail(error, PROBE_PAUSE, cx),
        _ => {}
    }
    Ok(())
}
