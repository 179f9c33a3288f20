//! Whether a peer's request for a new link is granted, when requests can cross or come late.

use super::Mux;
use super::handshake::{Purpose, Request};

/// What the answering end knows, apart from its control stream.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// It made the session, and so wins when requests cross.
    pub founder: bool,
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
    if request.purpose == Purpose::Lane {
        return (standing.linked && theirs == ours).then_some(ours);
    }
    let crossed = standing.founder && standing.asking;
    // Without proof that the peer reached our epoch, it may just have missed the last answer.
    let outdated = theirs < ours && (standing.confirmed || mux.is_resumed());
    if crossed || outdated || !mux.outbox().can_rewind(request.received.get()) {
        return None;
    }
    ours.max(theirs).checked_add(1)
}
