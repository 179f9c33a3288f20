//! One message between two comms of one thread.

use anyhow::Result;
use plugin_loader::net::Span;
use plugin_loader::{RecvComm, SendComm, wait};

/// Sends `source` to `target`, and calls `on_arrival` the moment that the receive is done.
pub fn transfer(
    (sender, receiver): &(SendComm, RecvComm),
    source: Span<'_>,
    target: Span<'_>,
    on_arrival: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut receive = wait(|| receiver.irecv(&[(target, 0)]))?;
    let mut send = Some(wait(|| sender.isend(source, 0))?);
    wait(|| {
        if let Some(request) = &mut send
            && sender.test(request)?.is_some()
        {
            send = None;
        }
        receiver.test(&mut receive)
    })?;
    on_arrival()?;
    send.map_or(Ok(()), |request| sender.wait(request).map(drop))
}
