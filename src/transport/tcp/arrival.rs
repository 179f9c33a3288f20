//! Which device an accepted connection came in by.

use std::os::fd::AsRawFd;

use socket2::Socket;

use super::link::set_option;
use crate::sys::check;

/// The one control message that the kernel is asked for.
#[repr(C)]
struct Message {
    header: libc::cmsghdr,
    /// An `in_pktinfo` or an `in6_pktinfo`, padded.
    words: [u32; 6],
}

/// The index of the device that the first packet of `socket` arrived on.
pub fn device(socket: &Socket, ipv4: bool) -> Option<u32> {
    let (level, switch, query, kind, word) = match ipv4 {
        true => (
            libc::IPPROTO_IP,
            libc::IP_PKTINFO,
            libc::IP_PKTOPTIONS,
            libc::IP_PKTINFO,
            0,
        ),
        false => (
            libc::IPPROTO_IPV6,
            libc::IPV6_RECVPKTINFO,
            libc::IPV6_2292PKTOPTIONS,
            libc::IPV6_PKTINFO,
            4,
        ),
    };
    set_option(socket, level, switch, 1).ok()?;
    // SAFETY: all zeros is a valid message, and the kernel writes no more than `len` bytes.
    let message = unsafe {
        let (mut message, mut len) = (std::mem::zeroed::<Message>(), size_of::<Message>() as _);
        check(libc::getsockopt(
            socket.as_raw_fd(),
            level,
            query,
            (&raw mut message).cast(),
            &mut len,
        ))
        .map(|_| message)
    };
    // IPv6 would otherwise keep a copy of each packet's headers.
    let _ = set_option(socket, level, switch, 0);
    let message = message.ok()?;
    (message.header.cmsg_type == kind).then_some(message.words[word])
}
