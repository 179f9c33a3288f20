//! Whether a peer's request for a new link is granted, when requests can cross or come late.

use super::Mux;
use super::handshake::{Purpose, Request};

/// What the answering end knows, apart from its control stream.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// It made the session, and so wins when requests cross.
    pub initiator: bool,
    /// A request of its own is on its way.
    pub asking: bool,
    /// The peer began the current epoch, by answering such a request.
    pub confirmed: bool,
    /// The current epoch's links are up.
    pub linked: bool,
}

/// The epoch that the link will belong to, or `None` if the answer is `Busy`.
///
/// What the old control link still holds can show a request to be out of date. So a request for
/// a control link is judged twice: before that link is read out and dropped, and after.
pub fn judge(request: &Request, standing: Standing, mux: &Mux) -> Option<u32> {
    let (ours, theirs) = (mux.epoch(), request.epoch.get());
    match request.purpose {
        Purpose::Lane => return (standing.linked && theirs == ours).then_some(ours),
        Purpose::Probe | Purpose::Measure => return None,
        Purpose::Initiate | Purpose::Resume => {}
    }
    let crossed = standing.initiator && standing.asking;
    // Without proof that the peer reached our epoch, it may just have missed the last answer.
    let outdated = theirs < ours && (standing.confirmed || mux.is_resumed());
    if crossed || outdated || !mux.outbox().can_rewind(request.received.get()) {
        return None;
    }
    ours.max(theirs).checked_add(1)
}

#[cfg(test)]
mod tests {
    use zerocopy::TryFromBytes;

    use super::*;
    use crate::protocol::bulk::Way;

    /// What an end in epoch 5 says to a request from `epoch`.
    fn verdict(purpose: Purpose, epoch: u32, standing: Standing) -> Option<u32> {
        let mut mux = Mux::default();
        mux.resume(5, 0, &[], Way::Lanes).unwrap();
        let request = Request {
            purpose,
            epoch: epoch.into(),
            received: 0.into(),
            ..Request::try_read_from_bytes(&[1; size_of::<Request>()]).unwrap()
        };
        judge(&request, standing, &mux)
    }

    const ASKING: Standing = Standing {
        initiator: true,
        asking: true,
        confirmed: true,
        linked: true,
    };

    /// If both won, each would drop the other's link, and they would start again.
    #[test]
    fn of_two_requests_that_cross_only_the_initiators_wins() {
        let other = Standing {
            initiator: false,
            ..ASKING
        };
        assert_eq!(verdict(Purpose::Resume, 5, ASKING), None);
        assert_eq!(verdict(Purpose::Resume, 5, other), Some(6));
        assert_eq!(verdict(Purpose::Resume, u32::MAX, other), None);
    }

    #[test]
    fn a_lane_joins_only_the_epoch_that_it_was_dialled_in() {
        let verdicts = [4, 5, 6].map(|epoch| verdict(Purpose::Lane, epoch, ASKING));
        assert_eq!(verdicts, [None, Some(5), None]);
    }
}
