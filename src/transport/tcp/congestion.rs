//! Which congestion control a connection uses where the host's is BBR.
//!
//! BBR paces each packet by a timer, and probes for the round trip by all but stopping. That is
//! worth it on a long or lossy path. On a short and clean one it only costs CPU and time.

use std::time::Duration;

use socket2::Socket;

/// Within a building.
const SHORT_ROUND_TRIP: Duration = Duration::from_micros(500);
/// A path is lossy once this many packets were resent, and more than one in so many.
const LOSSY: (u32, u32) = (8, 5000);

pub fn is_bbr(socket: &Socket) -> bool {
    (socket.tcp_congestion()).is_ok_and(|name| name.starts_with(b"bbr\0"))
}

/// Changes BBR for CUBIC. Once connected, a socket would go on pacing.
pub fn shun_bbr(socket: &Socket) {
    // A host may keep CUBIC from its users, never Reno. On short paths the two act alike.
    if is_bbr(socket) && socket.set_tcp_congestion(b"cubic").is_err() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

/// Undoes [`shun_bbr`] if `info` shows a path that BBR suits, and says whether it does.
pub fn restore_bbr(socket: &Socket, info: &libc::tcp_info, distance: Option<Duration>) -> bool {
    let resent = info.tcpi_total_retrans;
    let lossy = resent >= LOSSY.0 && resent > info.tcpi_data_segs_out / LOSSY.1;
    let suits = lossy || distance >= Some(SHORT_ROUND_TRIP);
    suits && socket.set_tcp_congestion(b"bbr").is_ok()
}
