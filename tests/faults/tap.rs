//! Records the TCP segments that cross a port of the switch, in both directions.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

pub struct Segment {
    pub traffic_class: u8,
    pub from: u16,
    pub to: u16,
    pub payload: Vec<u8>,
}

/// It sees a segment once at each port that the segment crosses.
pub struct Tap {
    socket: Socket,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Segment>>,
}

impl Tap {
    pub fn new(port: &str) -> Result<Self> {
        let every = (libc::ETH_P_ALL as u16).to_be();
        let socket = Socket::new(Domain::PACKET, Type::DGRAM, Some(Protocol::from(0)))?;
        let name = std::ffi::CString::new(port)?;
        // SAFETY: the name is a C string, all zeros is a valid address, and its size is given.
        let bound = unsafe {
            let mut address: libc::sockaddr_ll = std::mem::zeroed();
            (address.sll_family, address.sll_protocol) = (libc::AF_PACKET as u16, every);
            address.sll_ifindex = libc::if_nametoindex(name.as_ptr()) as i32;
            let fd = std::os::fd::AsRawFd::as_raw_fd(&socket);
            libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as _)
        };
        anyhow::ensure!(bound == 0, std::io::Error::last_os_error());
        socket.set_recv_buffer_size(64 << 20)?;
        socket.set_read_timeout(Some(Duration::from_millis(20)))?;
        let stop = Arc::new(AtomicBool::new(false));
        let (mut reader, stopped) = (socket.try_clone()?, Arc::clone(&stop));
        let thread = thread::spawn(move || {
            let (mut segments, mut packet) = (Vec::new(), vec![0; 128 << 10]);
            loop {
                let last = stopped.load(SeqCst);
                match reader.read(&mut packet) {
                    Ok(len) => segments.extend(parse(&packet[..len])),
                    Err(_) if last => return segments,
                    Err(_) => {}
                }
            }
        });
        Ok(Self {
            socket,
            stop,
            thread,
        })
    }

    /// The segments that had a payload. Under load some may be missing, but not the first.
    pub fn finish(self) -> Vec<Segment> {
        // The thread may not have run yet. It empties the socket, which takes in nothing more.
        let nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        self.socket
            .attach_filter(&[nothing])
            .expect("a valid filter");
        self.stop.store(true, SeqCst);
        self.thread.join().expect("it panicked")
    }
}

fn parse(packet: &[u8]) -> Option<Segment> {
    let header = packet.get(..40)?;
    let (traffic_class, protocol, tcp) = match header[0] >> 4 {
        4 => (header[1], header[9], &packet[20..]),
        6 => (header[0] << 4 | header[1] >> 4, header[6], &packet[40..]),
        _ => return None,
    };
    let payload = tcp.get(usize::from(tcp.get(12)? >> 4) * 4..)?;
    (protocol == libc::IPPROTO_TCP as u8 && !payload.is_empty()).then(|| Segment {
        traffic_class,
        from: u16::from_be_bytes([tcp[0], tcp[1]]),
        to: u16::from_be_bytes([tcp[2], tcp[3]]),
        payload: payload.to_vec(),
    })
}

/// Whether any of `segments` has `bytes`.
pub fn carries(segments: &[Segment], bytes: &[u8]) -> bool {
    segments.iter().any(|segment| {
        segment
            .payload
            .windows(bytes.len())
            .any(|window| window == bytes)
    })
}
