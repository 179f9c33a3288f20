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

/// Changes BBR for CUBIC, and says whether it has. A socket that was connected under BBR would go
/// on pacing, so this is for new ones and for listeners.
pub fn shun_bbr(socket: &Socket) -> bool {
    let is_bbr = (socket.tcp_congestion()).is_ok_and(|name| name.starts_with(b"bbr\0"));
    // A host may keep CUBIC from its users, never Reno. On short paths the two act alike.
    let set = |name: &[u8]| socket.set_tcp_congestion(name).is_ok();
    is_bbr && (set(b"cubic") || set(b"reno"))
}

/// Undoes [`shun_bbr`] if `info` shows a path that BBR suits, and says whether it does.
pub fn restore_bbr(socket: &Socket, info: &libc::tcp_info, distance: Option<Duration>) -> bool {
    let resent = info.tcpi_total_retrans;
    let lossy = resent >= LOSSY.0 && resent > info.tcpi_data_segs_out / LOSSY.1;
    let suits = lossy || distance >= Some(SHORT_ROUND_TRIP);
    suits && socket.set_tcp_congestion(b"bbr").is_ok()
}
