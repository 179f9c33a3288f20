//! Which congestion control a lane uses where the host's is BBR.
//!
//! BBR paces each packet by a timer, and probes for the round trip by all but stopping. That is
//! worth it on a long or lossy path. On a short and clean one it only costs CPU and time.

use socket2::SockRef;

/// In microseconds: within a building.
const SHORT_ROUND_TRIP: u32 = 500;
/// A path is lossy once this many packets were resent, and more than one in so many.
const LOSSY: (u32, u32) = (8, 5000);

/// Changes BBR for CUBIC, and says whether it did. Once connected, a socket would go on pacing.
pub fn shun_bbr(socket: SockRef<'_>) -> bool {
    // A host may keep CUBIC from its users, never Reno. On short paths the two act alike.
    let set = |name: &str| socket.set_tcp_congestion(name.as_bytes()).is_ok();
    (socket.tcp_congestion()).is_ok_and(|name| name.starts_with(b"bbr\0"))
        && (set("cubic") || set("reno"))
}

/// Undoes [`shun_bbr`] if `info` shows a path that BBR suits, and says whether it does.
pub fn restore_bbr(socket: SockRef<'_>, info: &libc::tcp_info) -> bool {
    let resent = info.tcpi_total_retrans;
    let lossy = resent >= LOSSY.0 && resent > info.tcpi_data_segs_out / LOSSY.1;
    let suits = lossy || info.tcpi_min_rtt > SHORT_ROUND_TRIP;
    suits && socket.set_tcp_congestion(b"bbr").is_ok()
}
