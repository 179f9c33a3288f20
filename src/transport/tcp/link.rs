//! One TCP connection as a [`Link`].

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::congestion;
use super::distance::{Distance, Distances};
use super::splice::{Pipes, Splicer};
use crate::sys::{Fd, check};
use crate::transport::{Flow, Link, LinkStatus, Meter};
use crate::{Error, Result};

/// Linux waits at least this long before its first retransmission.
const FIRST_RETRY: Duration = Duration::from_millis(200);
/// Linux 6.15 and later take a limit on the pause between retransmissions, of at least this.
const TCP_RTO_MAX_MS: libc::c_int = 44;
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// Probes of a closed window back off to minutes, so after this long they prove nothing.
const CLOSED_WINDOW: Duration = Duration::from_secs(4);
/// How long a measure of a lane's pace is used, and the least that it is taken to be.
const PACE_PERIOD: Duration = Duration::from_millis(20);
const SLOWEST_PACE: u64 = 64 << 10;

/// Below this a copy is cheaper than the calls that lend pages.
const SMALLEST_LOAN: usize = 32 << 10;
/// Nothing leaves until all pages of a loan are pinned.
const LARGEST_LOAN: usize = 256 << 10;

pub struct TcpLink {
    socket: Fd<Socket>,
    splicer: Splicer,
    distances: Distances,
    distance: Distance,
    carries_pieces: bool,
    lends: bool,
    /// The host's choice is BBR, and this link has not been put back on it.
    owes_bbr: bool,
    /// When the kernel was first seen retrying.
    retrying_since: Option<Instant>,
    /// The last measure of its pace, and when that was taken.
    pace: Option<(usize, Instant)>,
}

impl TcpLink {
    pub fn new(socket: Fd<Socket>, pipes: Pipes, distances: Distances, owes_bbr: bool) -> Self {
        let peer = socket.peer_addr().ok().and_then(|peer| peer.as_socket());
        Self {
            distance: peer.map_or_else(Distance::default, |it| distances.of(&socket, it.ip())),
            distances,
            owes_bbr,
            socket,
            splicer: Splicer::new(pipes),
            carries_pieces: false,
            lends: false,
            retrying_since: None,
            pace: None,
        }
    }

    fn suit_congestion_control(&mut self, info: &libc::tcp_info) {
        let distance = self.distance.update(info);
        self.owes_bbr = self.owes_bbr && !congestion::restore_bbr(&self.socket, info, distance);
    }

    /// A flow that a crowded queue keeps dropping would back off until its message, and so the whole
    /// collective, waits for tens of seconds. Other flows keep the kernel's own patience.
    fn limit_backoff(&self, info: &libc::tcp_info) {
        let limit = LONGEST_RETRY.max(8 * Duration::from_micros(info.tcpi_rtt.into()));
        if info.tcpi_retransmits > 0 && Duration::from_micros(info.tcpi_rto.into()) > limit / 2 {
            let limit = limit.as_millis() as _;
            let _ = set_option(&self.socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, limit);
        }
    }
}

pub(super) fn info(socket: BorrowedFd<'_>) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as _;
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INFO);
    // SAFETY: all zeros is a valid value, and the kernel writes no more than `len` bytes.
    unsafe {
        let mut info = std::mem::zeroed::<libc::tcp_info>();
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}

/// Bytes that were taken and are not acknowledged.
fn backlog(socket: BorrowedFd<'_>) -> usize {
    let mut backlog: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut backlog) };
    backlog.max(0) as usize
}

fn flow(socket: BorrowedFd<'_>, distance: &Distance) -> Flow {
    let info = info(socket);
    Flow {
        acknowledged: info.tcpi_bytes_acked,
        packets: info.tcpi_data_segs_out.into(),
        resent: info.tcpi_total_retrans.into(),
        // A receiver that has no room is not the network's doing.
        backlog: if info.tcpi_unacked > 0 {
            backlog(socket)
        } else {
            0
        },
        distance: distance.update(&info),
    }
}

pub(super) fn set_option(
    socket: &Socket,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) -> io::Result<()> {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: `value` outlives the call.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            len,
        )
    })
    .map(drop)
}

/// How many bytes a call moved: none if it would have had to wait.
pub(super) fn moved(doing: &str, outcome: io::Result<usize>) -> Result<usize> {
    outcome.or_else(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(0),
        _ => Err(Error::os(doing, cause)),
    })
}

impl Link for TcpLink {
    fn address(&self) -> Vec<u8> {
        let address = self
            .socket
            .local_addr()
            .ok()
            .and_then(|address| address.as_socket());
        address
            .map(|address| address.to_string().into_bytes())
            .unwrap_or_default()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        let address = String::from_utf8_lossy(peer)
            .parse::<SocketAddr>()
            .map_err(Error::remote)?;
        match self.socket.connect(&address.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err(Error::os("connect", cause))
            }
            _ => {
                self.distance = self.distances.of(&self.socket, address.ip());
                Ok(())
            }
        }
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let sent = match parts {
            [only] => self.socket.send_with_flags(only, libc::MSG_NOSIGNAL),
            _ => self
                .socket
                .send_vectored_with_flags(parts, libc::MSG_NOSIGNAL),
        };
        moved("send", sent)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let received = match parts {
            [only] => (&*self.socket).read(only),
            _ => (&*self.socket).read_vectored(parts),
        };
        match received {
            Ok(0) => Err(Error::remote("the peer closed the connection")),
            _ => moved("receive", received),
        }
    }

    fn send_stable(&mut self, header: &[u8], payload: &[u8]) -> Result<usize> {
        if !std::mem::replace(&mut self.carries_pieces, true) {
            // Dropping the link must take lent pages back from the kernel, not go on sending them.
            self.lends = self.socket.set_linger(Some(Duration::ZERO)).is_ok();
        }
        if payload.len() < SMALLEST_LOAN || !self.lends || !self.splicer.is_usable() {
            return self.send(&[IoSlice::new(header), IoSlice::new(payload)]);
        }
        if !self.flush()? {
            return Ok(0);
        }
        if !header.is_empty() {
            let sent = moved(
                "send",
                self.socket
                    .send_with_flags(header, libc::MSG_NOSIGNAL | libc::MSG_MORE),
            )?;
            if sent < header.len() {
                return Ok(sent);
            }
        }
        let loan = &payload[..payload.len().div_ceil(payload.len().div_ceil(LARGEST_LOAN))];
        let taken = match self.splicer.lend(self.socket.as_fd(), loan)? {
            Some(taken) => taken,
            None => self.send(&[IoSlice::new(payload)])?,
        };
        Ok(header.len() + taken)
    }

    fn flush(&mut self) -> Result<bool> {
        self.splicer.flush(self.socket.as_fd())
    }

    fn confirm(&mut self) -> Result<()> {
        self.socket
            .take_error()?
            .map_or(Ok(()), |cause| Err(Error::os("receive", cause)))
    }

    /// A socket's buffer takes megabytes at any speed, which would let one lane hoard the pieces
    /// that others could be sending. On a fast path the limit is beyond the buffer's size.
    fn pace(&mut self) -> usize {
        let now = Instant::now();
        if let Some((pace, _)) = self.pace.filter(|(_, taken)| now - *taken < PACE_PERIOD) {
            return pace;
        }
        let info = info(self.socket.as_fd());
        self.suit_congestion_control(&info);
        let window = u64::from(info.tcpi_snd_cwnd) * u64::from(info.tcpi_snd_mss);
        // A kernel that reports no round trip gives no reason to hold back.
        let pace = (window * 1000).checked_div(info.tcpi_rtt.into());
        let pace = pace.unwrap_or(u64::MAX).clamp(SLOWEST_PACE, 1 << 30);
        let pace = pace.next_power_of_two() as usize;
        if self
            .pace
            .replace((pace, now))
            .is_none_or(|(old, _)| old != pace)
        {
            let (level, name) = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
            // Without it the lanes are only less even.
            let _ = set_option(&self.socket, level, name, pace as _);
        }
        pace
    }

    fn throttle(&mut self, rate: Option<u64>) {
        let rate = rate.and_then(|rate| rate.try_into().ok()).unwrap_or(-1);
        // Without it small messages only wait longer.
        let _ = set_option(
            &self.socket,
            libc::SOL_SOCKET,
            libc::SO_MAX_PACING_RATE,
            rate,
        );
    }

    fn meter(&self) -> Option<Meter> {
        let (socket, distance) = (self.socket.as_raw_fd(), self.distance.clone());
        Some(Box::new(move || {
            // SAFETY: a meter is dropped before its link.
            flow(unsafe { BorrowedFd::borrow_raw(socket) }, &distance)
        }))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn status(&mut self) -> LinkStatus {
        let (info, now) = (info(self.socket.as_fd()), Instant::now());
        self.suit_congestion_control(&info);
        self.limit_backoff(&info);
        let backlog = backlog(self.socket.as_fd());
        let unheard = Duration::from_millis(info.tcpi_last_ack_recv.into());
        let retrying = info.tcpi_retransmits > 0 || info.tcpi_probes > 0;
        self.retrying_since = retrying.then(|| self.retrying_since.unwrap_or(now));
        let silent_for = match self.retrying_since {
            Some(since) => unheard.min(now - since + FIRST_RETRY),
            None if backlog > 0 && info.tcpi_backoff > 0 => unheard.saturating_sub(CLOSED_WINDOW),
            None => Duration::ZERO,
        };
        LinkStatus {
            route: String::new(),
            timeout: Duration::ZERO,
            backlog,
            silent_for,
            round_trip: Some(Duration::from_micros(info.tcpi_rtt.into())),
            retransmissions: info.tcpi_total_retrans.into(),
        }
    }
}
