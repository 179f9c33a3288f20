//! Resetting the plugin's TCP connections from inside its process, as a firewall might.
//!
//! They are told from NCCL's own by their ports: one end of each is a listener of the plugin.

use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, FromRawFd};

use anyhow::{Context, Result, ensure};
use socket2::Socket;

/// Where the plugin listens during resets, unless `RUSTNET_PORT_RANGE` says otherwise.
const DEFAULT_PORTS: RangeInclusive<u16> = 21000..=21999;

/// The ports for the plugin's listeners, which none of NCCL's sockets can have.
pub fn plugin_ports() -> Result<RangeInclusive<u16>> {
    let settings = rustnet::settings::Settings::from_env()?;
    let ports = settings.port_range.unwrap_or(DEFAULT_PORTS);
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let ephemeral: Vec<u16> = text.split_whitespace().flat_map(str::parse).collect();
    let &[low, high] = ephemeral.first_chunk().context("no ephemeral ports")?;
    ensure!(
        *ports.end() < low || high < *ports.start(),
        "--resets tells the plugin's sockets from NCCL's by their ports: \
         set RUSTNET_PORT_RANGE to a range outside {low}-{high}"
    );
    Ok(ports)
}

/// Resets one or all of this process's connections with an end in `ports`. Says if there was one.
pub fn reset_some(ports: &RangeInclusive<u16>) -> Result<bool> {
    let mut sockets = connections(ports)?;
    fastrand::shuffle(&mut sockets);
    if fastrand::bool() {
        sockets.truncate(1);
    }
    Ok(sockets.iter().filter(|socket| reset(socket)).count() > 0)
}

/// Duplicates, so that none can be closed and its number reused before it is reset.
fn connections(ports: &RangeInclusive<u16>) -> Result<Vec<Socket>> {
    let duplicate = |entry: std::fs::DirEntry| {
        let target = entry.path().read_link().ok()?;
        target.to_str()?.strip_prefix("socket:")?;
        let number = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: duplicating any number is harmless, and the new descriptor is ours alone.
        let socket = unsafe {
            let copy = libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0);
            (copy >= 0).then(|| Socket::from_raw_fd(copy))?
        };
        let ends = [socket.local_addr().ok()?, socket.peer_addr().ok()?];
        let mut ends = ends.iter().filter_map(|end| end.as_socket());
        ends.any(|end| ports.contains(&end.port()))
            .then_some(socket)
    };
    // Listed first, or the duplicates would be listed too.
    let entries: Vec<_> = std::fs::read_dir("/proc/self/fd")?.flatten().collect();
    Ok(entries.into_iter().filter_map(duplicate).collect())
}

/// Connecting to no address makes Linux send a reset, and fail the socket's next call.
fn reset(socket: &Socket) -> bool {
    let nowhere = libc::sockaddr {
        sa_family: libc::AF_UNSPEC as _,
        sa_data: [0; 14],
    };
    // SAFETY: the address is live, and of the size given.
    unsafe { libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) == 0 }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_connections_in_the_range_are_reset() {
        let [mut ours, mut other] = [(); 2].map(|()| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let far = listener.accept().unwrap().0;
            (listener, near, far)
        });
        let address = ours.0.local_addr().unwrap();
        let ports = address.port()..=address.port();
        assert!(reset_some(&ports).unwrap());
        for end in [&mut ours.1, &mut ours.2] {
            let error = end.read(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        assert!(!reset_some(&ports).unwrap());
        TcpStream::connect(address).expect("the listener is spared");
        other.1.write_all(b"x").unwrap();
        other.2.read_exact(&mut [0]).unwrap();
    }
}
