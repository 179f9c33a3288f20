//! Makes lanes of new links.

use std::sync::Arc;

use super::Session;
use super::lane::{Lane, MAX_LANES, Place};
use super::pool::Pool;
use crate::protocol::bulk::{Cut, Way};
use crate::transport::Link;

/// Smaller pieces cost more in calls than they save, and larger ones balance badly.
const PIECE_SIZES: (usize, usize) = (64 << 10, 512 << 10);

/// Makes `link` a lane, unless `epoch` is over.
pub fn attach(
    session: &Arc<Session>,
    link: Box<dyn Link>,
    outgoing: bool,
    number: u8,
    epoch: u32,
    pool: &mut Pool,
    ranks: usize,
) {
    let place = Place { outgoing, number };
    let (worker, token) = pool.assign(&*link, place, ranks).unzip();
    let lane = Arc::new(Lane::new(session, link, place, worker));
    let mut state = session.lock();
    let same_way = |other: &&Arc<Lane>| other.place.outgoing == outgoing;
    let current = state.links.is_some() && state.mux.epoch() == epoch;
    if let (Some(worker), Some(token)) = (&lane.worker, token) {
        worker.adopt(token, &lane);
    }
    // Dials that the peer gave up on can leave more behind than it uses.
    if !current || state.lanes.iter().filter(same_way).count() >= 2 * MAX_LANES {
        lane.retire();
        drop(state);
        return lane.close();
    }
    let at = state
        .lanes
        .partition_point(|other| other.place.number <= number);
    state.lanes.insert(at, lane);
    if outgoing {
        let threads = state
            .lanes
            .iter()
            .filter(same_way)
            .filter(|lane| lane.worker.is_some())
            .count();
        let largest = if threads == 0 {
            2 * PIECE_SIZES.1
        } else {
            PIECE_SIZES.1
        };
        state.cut = Some(Cut {
            shares: threads.min(pool.share(ranks)).max(1),
            sizes: (PIECE_SIZES.0, largest),
        });
        if state.mux.way() == Way::Logged {
            state.mux.set_way(Way::Lanes);
        }
    }
}
