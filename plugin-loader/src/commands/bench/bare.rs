//! A turn over plain TCP, with a thread for each stream: what the kernel can do with no plugin.

use std::io::{self, ErrorKind, PipeReader, PipeWriter};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use plugin_loader::usage::cpu_time;
use socket2::SockRef;

use super::exchange::{DEPTH, Exchange, PATIENCE, Pattern, Sample, Slots, Turn, Wire, spin};
use crate::commands::data::Corpus;

/// The byte before each message says whether it is full. Static, as a splice borrows the page.
static MARKS: [u8; 2] = [0, 1];

pub struct Stream {
    socket: TcpStream,
    /// The way into the socket for pages that are lent instead of copied.
    pipe: Option<(PipeReader, PipeWriter)>,
}

impl Stream {
    pub fn accept(listener: &TcpListener, splice: bool) -> Result<Self> {
        SockRef::from(listener).set_read_timeout(Some(PATIENCE))?;
        Self::new(listener.accept().context("nobody connected")?.0, splice)
    }

    pub fn connect(address: SocketAddr, splice: bool) -> Result<Self> {
        let socket = TcpStream::connect_timeout(&address, PATIENCE);
        let socket = socket.with_context(|| format!("cannot connect to {address}"))?;
        Self::new(socket, splice)
    }

    fn new(socket: TcpStream, splice: bool) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let pipe = splice.then(io::pipe).transpose()?;
        if let Some((_, inlet)) = &pipe {
            // SAFETY: the first call only enlarges the pipe; the second is given no memory.
            let tried = unsafe {
                libc::fcntl(inlet.as_raw_fd(), libc::F_SETPIPE_SZ, 1 << 20);
                libc::vmsplice(inlet.as_raw_fd(), null_mut(), 0, 0)
            };
            moved(tried).context("vmsplice is refused")?;
        }
        Ok(Self { socket, pipe })
    }

    fn write(&self, parts: &[libc::iovec]) -> io::Result<usize> {
        let socket = self.socket.as_raw_fd();
        let Some((outlet, inlet)) = &self.pipe else {
            // SAFETY: the parts lie in `MARKS` and in the slots.
            return moved(unsafe { libc::writev(socket, parts.as_ptr(), parts.len() as i32) });
        };
        // SAFETY: as above, and those bytes never change.
        let lent = unsafe { libc::vmsplice(inlet.as_raw_fd(), parts.as_ptr(), parts.len(), 0) };
        let (lent, mut passed) = (moved(lent)?, 0);
        while passed < lent {
            let (from, left) = (outlet.as_raw_fd(), lent - passed);
            // SAFETY: both descriptors are open, and no memory is named.
            passed +=
                moved(unsafe { libc::splice(from, null_mut(), socket, null_mut(), left, 0) })?;
        }
        Ok(lent)
    }

    /// Reads into `parts`. With `poll`, `None` means that nothing has arrived.
    fn read(&self, parts: &mut [libc::iovec], poll: bool) -> Result<Option<usize>> {
        let flags = if poll { libc::MSG_DONTWAIT } else { 0 };
        // SAFETY: all zeros is an empty `msghdr`, and the caller's parts are writable.
        let read = moved(unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len());
            libc::recvmsg(self.socket.as_raw_fd(), &mut message, flags)
        });
        match read {
            Err(error) if poll && error.kind() == ErrorKind::WouldBlock => Ok(None),
            read => Ok(Some(read?)),
        }
    }
}

pub fn run(streams: &[Stream], turn: Turn, side: usize, corpus: &Arc<Corpus>) -> Result<Sample> {
    // Together the streams touch as much memory as a plugin does.
    let slots = streams
        .iter()
        .map(|_| Slots::new(turn, side, DEPTH / streams.len(), corpus));
    let slots = slots.collect::<Result<Vec<_>>>()?;
    let exchanges = streams.iter().zip(&slots).map(|(stream, slots)| Exchange {
        wire: Framed {
            stream,
            slots,
            poll: turn.pattern == Pattern::PingPong,
            sent: 0,
            received: 0,
        },
        slots,
        turn,
        side,
    });
    let mut exchanges: Vec<_> = exchanges.collect();
    in_parallel(&mut exchanges, |exchange| exchange.warm_up(|| ()))?;
    let (start, cpu) = (Instant::now(), cpu_time());
    let counts = in_parallel(&mut exchanges, Exchange::run)?;
    let (wall, cpu) = (start.elapsed(), cpu_time() - cpu);
    for (exchange, &count) in exchanges.iter().zip(&counts) {
        exchange.verify(count)?;
    }
    let count = counts.iter().sum();
    Ok(Sample {
        count,
        wall,
        cpu,
        load: 0,
    })
}

fn in_parallel<T: Send, U: Send>(all: &mut [T], work: fn(&mut T) -> Result<U>) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let threads = all.iter_mut().map(|one| scope.spawn(move || work(one)));
        let threads: Vec<_> = threads.collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes
            .map(|outcome| outcome.map_err(|_| anyhow!("a thread panicked"))?)
            .collect()
    })
}

struct Framed<'a> {
    stream: &'a Stream,
    slots: &'a Slots,
    poll: bool,
    sent: usize,
    received: usize,
}

impl Wire for Framed<'_> {
    fn send(&mut self, full: bool) -> Result<()> {
        let mark = (&raw const MARKS[usize::from(full)]).cast_mut();
        let offset = self.slots.range(self.sent).start;
        let payload = self.slots.outgoing.as_ptr().wrapping_add(offset);
        let (len, mut done) = (if full { self.slots.size } else { 0 }, 0);
        while done <= len {
            done += self.stream.write(&rest(mark, payload, len, done))?;
        }
        self.sent += 1;
        Ok(())
    }

    /// No side sends after an empty message until it has heard again, so this reads no further.
    fn receive(&mut self) -> Result<bool> {
        let offset = self.slots.range(self.received).start;
        let payload = self.slots.incoming.as_ptr().wrapping_add(offset);
        let (mut mark, len, mut done) = (1, self.slots.size, 0);
        while done <= len && mark != 0 {
            let mut parts = rest(&raw mut mark, payload, len, done);
            let read = spin(|| self.stream.read(&mut parts, self.poll))?;
            ensure!(read > 0, "the other side has closed the stream");
            done += read;
        }
        self.received += 1;
        Ok(mark != 0)
    }

    fn received(&self) -> usize {
        self.received
    }
}

/// What is left of a mark and its payload after `done` bytes.
fn rest(mark: *mut u8, payload: *mut u8, len: usize, done: usize) -> [libc::iovec; 2] {
    let skip = done.saturating_sub(1);
    let parts = [
        (mark, usize::from(done == 0)),
        (payload.wrapping_add(skip), len - skip),
    ];
    parts.map(|(start, iov_len)| libc::iovec {
        iov_base: start.cast(),
        iov_len,
    })
}

fn moved(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
