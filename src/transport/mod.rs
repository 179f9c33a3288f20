//! What a fabric must provide: devices, and links that carry bytes in order.
//!
//! Everything else (handshakes, matching, recovery, fall-back to TCP, GIN) is built on these
//! traits. A link may fail at any moment and lose whatever it holds: the layers above open
//! another and send again. No method may wait for the peer.
//!
//! Three methods of [`Transport`] and four of [`Link`] make a working fabric. This one is Unix
//! datagrams:
//!
//! ```
//! use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
//! use std::os::linux::net::SocketAddrExt;
//! use std::os::unix::net::{SocketAddr, UnixDatagram};
//! use std::sync::atomic::{AtomicU64, Ordering};
//!
//! use rustnet::Result;
//! use rustnet::transport::{Device, Link, LinkOptions, Transport};
//!
//! const PACKET: usize = 32 << 10;
//!
//! struct Unix([Device; 1]);
//!
//! impl Transport for Unix {
//!     fn name(&self) -> &'static str {
//!         "unix"
//!     }
//!
//!     fn devices(&self) -> &[Device] {
//!         &self.0
//!     }
//!
//!     fn link(&self, _device: usize, _options: &LinkOptions) -> Result<Box<dyn Link>> {
//!         static COUNT: AtomicU64 = AtomicU64::new(0);
//!         let number = COUNT.fetch_add(1, Ordering::Relaxed);
//!         let name = format!("unix-fabric-{}-{number}", std::process::id());
//!         let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
//!         socket.set_nonblocking(true)?;
//!         Ok(Box::new(End { socket, name, packet: vec![0; PACKET], unread: 0..0 }))
//!     }
//! }
//!
//! struct End {
//!     socket: UnixDatagram,
//!     name: String,
//!     packet: Vec<u8>,
//!     unread: std::ops::Range<usize>,
//! }
//!
//! impl Link for End {
//!     fn address(&self) -> Vec<u8> {
//!         self.name.clone().into()
//!     }
//!
//!     fn connect(&mut self, peer: &[u8]) -> Result<()> {
//!         if !peer.starts_with(b"unix-fabric-") {
//!             return Err(rustnet::Error::remote("that is no address of this fabric"));
//!         }
//!         Ok(self.socket.connect_addr(&SocketAddr::from_abstract_name(peer)?)?)
//!     }
//!
//!     fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
//!         let Some(part) = parts.iter().find(|part| !part.is_empty()) else { return Ok(0) };
//!         or_nothing(self.socket.send(&part[..part.len().min(PACKET)]))
//!     }
//!
//!     fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
//!         if self.unread.is_empty() {
//!             self.unread = 0..or_nothing(self.socket.recv(&mut self.packet))?;
//!         }
//!         let count = (&self.packet[self.unread.clone()]).read_vectored(parts)?;
//!         self.unread.start += count;
//!         Ok(count)
//!     }
//! }
//!
//! fn or_nothing(result: io::Result<usize>) -> Result<usize> {
//!     match result {
//!         Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
//!         other => Ok(other?),
//!     }
//! }
//!
//! // What rustnet does with it, with the two ends in different processes:
//! let fabric = Unix([Device::new("unix0", 0, 10_000)]);
//! let options = LinkOptions::default();
//! let (mut ours, mut theirs) = (fabric.link(0, &options)?, fabric.link(0, &options)?);
//! ours.connect(&theirs.address())?;
//! theirs.connect(&ours.address())?;
//! assert_eq!(ours.send(&[IoSlice::new(b"ping")])?, 4);
//! let mut bytes = [0; 4];
//! assert_eq!(theirs.recv(&mut [IoSliceMut::new(&mut bytes)])?, 4);
//! assert_eq!(&bytes, b"ping");
//! # Ok::<(), rustnet::Error>(())
//! ```

mod flow;
pub mod messages;
#[doc(hidden)]
pub mod tcp;
pub mod verbs;

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[doc(hidden)]
pub use flow::{Flow, Meter};

use crate::Result;

/// A kind of network.
pub trait Transport: Send + Sync + 'static {
    /// A short lower-case name. Two hosts use a transport only if both have one of this name.
    fn name(&self) -> &'static str;

    /// The usable devices, in the same order on every host. Other methods take an index into it.
    fn devices(&self) -> &[Device];

    /// One end of a new link on `device`, not yet connected.
    fn link(&self, device: usize, options: &LinkOptions) -> Result<Box<dyn Link>>;

    /// Makes `memory` usable by [`OneSided`] operations on `device` until the result is dropped.
    /// `None` means that its bytes go through [`Link::send`] instead.
    fn register(
        &self,
        _device: usize,
        _memory: &Memory<'_>,
    ) -> Result<Option<Arc<dyn Registration>>> {
        Ok(None)
    }

    /// Whether `device` can carry traffic now. Called about ten times a second.
    fn health(&self, _device: usize) -> Health {
        Health::Up
    }

    /// How many links to spread one peer's one-sided writes over, on each device.
    fn links_per_device(&self) -> usize {
        1
    }

    /// The IP addresses of `device`, if the fabric runs over IP. They show which device is cabled
    /// to which peer where there is no switch.
    fn addresses(&self, _device: usize) -> Vec<std::net::IpAddr> {
        Vec::new()
    }

    /// The fabric's own counters, for `rustnet top` and Prometheus. Called when somebody asks.
    fn counters(&self) -> Vec<Counter> {
        Vec::new()
    }
}

/// One end of a reliable, ordered, two-way stream of bytes.
///
/// Both ends are made with [`Transport::link`], and each is given the other's
/// [`address`](Self::address). Once a link is dropped, nothing may reach memory through it.
pub trait Link: Send {
    /// What the other end needs in order to reach this one: at most 512 bytes.
    fn address(&self) -> Vec<u8>;

    /// Joins this end to the one that gave `peer`. The bytes come from the network: check them.
    fn connect(&mut self, peer: &[u8]) -> Result<()>;

    /// Takes bytes from the front of `parts` and returns how many; 0 if there is no room now.
    /// After an error any of them may have been sent.
    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize>;

    /// Fills `parts` from the front and returns how many bytes; 0 if none has arrived.
    /// The end of the stream is an error.
    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize>;

    /// Like [`send`](Self::send), but `payload` stays unchanged until the peer has received it,
    /// so its pages may be lent to the kernel instead of copied.
    fn send_stable(&mut self, header: &[u8], payload: &[u8]) -> Result<usize> {
        self.send(&[IoSlice::new(header), IoSlice::new(payload)])
    }

    /// Pushes on bytes that were taken but are still held here. True once none is left.
    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Does the work of a fabric that moves nothing unless it is polled. It is called in place of
    /// [`recv`](Self::recv) on a link that carries only the peer's one-sided writes.
    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fails if the peer has dropped its end, after which what it lent through
    /// [`send_stable`](Self::send_stable) may have changed. Only links that lend need this.
    fn confirm(&mut self) -> Result<()> {
        Ok(())
    }

    /// Says that the link shares large messages with others, and returns about how many bytes it
    /// can carry in a millisecond. From then on it should hold no more than that unsent.
    #[doc(hidden)]
    fn pace(&mut self) -> usize {
        usize::MAX
    }

    /// Holds the link to so many bytes a second.
    #[doc(hidden)]
    fn throttle(&mut self, _rate: Option<u64>) {}

    #[doc(hidden)]
    fn meter(&self) -> Option<Meter> {
        None
    }

    /// A descriptor that `epoll` reports when `recv` or `send` can go on. Without one the link is
    /// polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Direct access to the peer's registered memory, if the fabric has it.
    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        None
    }

    /// What the fabric knows about this link. Not called per message.
    fn status(&mut self) -> LinkStatus {
        LinkStatus::default()
    }
}

/// Operations on the peer's registered memory.
pub trait OneSided {
    /// Queues `operation`, or returns false if there is no room now. It starts no later than the
    /// next [`Link::send`], [`Link::flush`] or [`completed`](Self::completed). Bytes sent, and
    /// additions posted, after a write take effect only once that write is in the peer's memory.
    /// See also [`Registration::fills_in_order`].
    ///
    /// # Safety
    /// The local range must lie in `operation.local` and stay valid until the operation has
    /// completed or the link is dropped.
    unsafe fn post(&mut self, operation: &Operation<'_>) -> Result<bool>;

    /// Called right before posting a write for the comm `flow`, which may then take one of the
    /// link's side queues, so that comms neither wait for each other nor share one path. Returns
    /// that queue's number, or 0 if the write keeps its order with everything else on the link.
    ///
    /// A write on a side queue is in order only with the others there. Its
    /// [`arrival`](Self::arrival) comes before all bytes that were sent after it had completed.
    fn steer(&mut self, _flow: u32) -> usize {
        0
    }

    /// How many writes on a side queue [`completed`](Self::completed) has found to be complete.
    fn completed_aside(&self, _queue: usize) -> u64 {
        0
    }

    /// Called right after posting a write whose notice will take another link or queue. It must
    /// then not complete while its bytes are still inside the peer's NIC.
    fn settle(&mut self) {}

    /// Called right after posting a write that is a whole message. True if the peer's
    /// [`arrival`](Self::arrival) will report it with this 31-bit `label`, which spares a notice.
    fn label(&mut self, _label: u32) -> bool {
        false
    }

    /// The label and the length of a labelled write that is in memory. Called when [`Link::recv`]
    /// has given nothing. It takes its place in the stream: after the bytes sent before it, and
    /// before those sent after it.
    fn arrival(&mut self) -> Option<(u32, usize)> {
        None
    }

    /// How many operations have taken effect since the link was made, apart from those on side
    /// queues. They complete in order.
    fn completed(&mut self) -> Result<u64>;

    /// Whether operations take effect only while the peer polls its end. GIN then has no links of
    /// its own, and uses those of the comms.
    fn needs_peer(&self) -> bool {
        false
    }

    /// Whether [`Action::Read`] and [`Action::Add`] work too. [`Action::Write`] always does.
    fn reads_and_adds(&self) -> bool {
        false
    }

    /// Whether [`Action::Read`] works, which is all that flushing GPU memory needs.
    fn reads(&self) -> bool {
        self.reads_and_adds()
    }
}

/// One access to the peer's memory.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    /// What to do.
    pub action: Action,
    /// The registration, on this link's device, that holds the local range.
    pub local: &'a dyn Registration,
    /// The start of the local range.
    pub local_address: usize,
    /// The start of the peer's range, in its address space.
    pub remote_address: u64,
    /// The peer's [`Registration::remote_key`].
    pub remote_key: u64,
    /// Bytes, from 1 to 1 GiB; 8 for an addition.
    pub len: usize,
}

/// What an [`Operation`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Copies the local range to the peer.
    Write,
    /// Copies the peer's range here.
    Read,
    /// Atomically adds to the peer's 64-bit word, and stores the old value in the local range.
    Add(u64),
}

/// Memory that one device may access. Dropping the last reference ends that.
pub trait Registration: Send + Sync {
    /// What a peer must present to reach this memory.
    fn remote_key(&self) -> u64;

    /// What this device needs to reach it.
    fn local_key(&self) -> u64 {
        0
    }

    /// Whether the CPU must not touch it.
    fn on_gpu(&self) -> bool {
        false
    }

    /// Whether each aligned 128 bytes of a write to it become visible in ascending order. If not,
    /// buffers that a kernel reads while they fill are not written directly.
    fn fills_in_order(&self) -> bool {
        true
    }
}

/// A range to register.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    /// Its first byte.
    pub address: usize,
    /// Its length.
    pub len: usize,
    /// Whether it is GPU memory, which the CPU must not touch.
    pub on_gpu: bool,
    /// A dma-buf that backs it, and the range's offset in that.
    pub dmabuf: Option<(BorrowedFd<'a>, u64)>,
    /// Whether writes to it must not be reordered on the way from the NIC.
    pub strict_order: bool,
}

/// A network device, as NCCL's topology search sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Device {
    /// Unique on this host.
    pub name: String,
    /// The resolved sysfs path of its PCI function.
    pub pci_path: Option<PathBuf>,
    /// Devices with the same `guid` and `port` share one bandwidth budget.
    pub guid: u64,
    /// The port on the card.
    pub port: i32,
    /// In Mbit/s.
    pub speed: u32,
    /// In microseconds. It must be the same on all hosts, or ranks choose different algorithms.
    pub latency: f32,
    /// The rail that it is cabled to.
    pub rail: Option<i16>,
    /// The plane that it is cabled to.
    pub plane: Option<i16>,
    /// The kind of network that it leads to, where one transport has several. Devices that differ
    /// in this are never fused.
    pub link_layer: &'static str,
    /// The NUMA node nearest to it.
    pub numa_node: Option<u32>,
    /// Whether GPU memory can be registered by address.
    pub gpu_memory: bool,
    /// Whether GPU memory can be registered through a dma-buf.
    pub dmabuf: bool,
    /// Whether NCCL must flush what it writes to GPU memory, whatever the topology suggests.
    pub force_flush: bool,
}

impl Device {
    /// A device for host memory, with no place in the PCI tree and `speed` in Mbit/s.
    pub fn new(name: impl Into<String>, guid: u64, speed: u32) -> Self {
        Self {
            name: name.into(),
            pci_path: None,
            guid,
            port: 0,
            speed,
            latency: 0.0,
            rail: None,
            plane: None,
            link_layer: "",
            numa_node: None,
            gpu_memory: false,
            dmabuf: false,
            force_flush: false,
        }
    }
}

/// The state of a device.
#[derive(Clone, Debug)]
pub enum Health {
    /// It works.
    Up,
    /// It does not work now, for this reason, and may come back.
    Down(String),
    /// It is lost for good. Comms that use it fail with this error.
    Fatal(crate::Error),
}

/// How a link will be used.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LinkOptions {
    /// The communicator's traffic class.
    pub traffic_class: Option<u8>,
    /// Who is at the other end. `None` for GIN's own links, and for a link to itself.
    pub peer: Option<Peer>,
}

/// The process at the other end of a link, as it has introduced itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Peer {
    /// A random number, the same for all links to that process.
    pub process: u64,
    /// Its id on its own host.
    pub pid: u32,
    /// As long as Linux allows, and padded with zeros.
    host: [u8; 64],
}

impl Peer {
    /// A longer `host` than Linux allows is cut short.
    pub fn new(process: u64, pid: u32, host: &str) -> Self {
        let mut padded = [0; 64];
        padded
            .iter_mut()
            .zip(host.bytes())
            .for_each(|(to, byte)| *to = byte);
        Self {
            process,
            pid,
            host: padded,
        }
    }

    /// The name of its host.
    pub fn host(&self) -> &str {
        let chunk = self.host.utf8_chunks().next();
        chunk.map_or("", |chunk| chunk.valid().trim_end_matches('\0'))
    }

    /// Whether its host has the same name as this one.
    pub fn is_on_this_host(&self) -> bool {
        self.host() == crate::sys::host_name()
    }
}

/// A number that a fabric keeps about one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counter {
    /// The device's name.
    pub device: String,
    /// What it counts, such as `crc_errors`.
    pub name: String,
    /// The count since the process began. It never falls.
    pub value: u64,
}

impl Counter {
    /// The counter `name` of `device`.
    pub fn new(device: &Device, name: &str, value: u64) -> Self {
        Self {
            device: device.name.clone(),
            name: name.into(),
            value,
        }
    }
}

/// What a fabric knows about a link. Leave at its default whatever it does not know.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LinkStatus {
    /// The two ends as an operator would name them, such as two addresses.
    pub route: String,
    /// Bytes taken that the peer's host has not acknowledged.
    pub backlog: usize,
    /// For how long the peer's host has owed an acknowledgement and sent none. A peer that only
    /// has no room is not silent.
    pub silent_for: Duration,
    /// For how long the user has told the fabric to keep trying. No shorter silence counts as a fault.
    pub timeout: Duration,
    /// The smoothed round-trip time.
    pub round_trip: Option<Duration>,
    /// Packets sent again.
    pub retransmissions: u64,
}
