//! A link whose bytes are encrypted and authenticated, as Noise transport messages.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use snow::TransportState;

use crate::memory::copy_in_order;
use crate::transport::{Link, LinkStatus};
use crate::{Error, Result};

const TAG: usize = 16;
/// Noise's limit, less what keeps a record and its length within one 64 KiB packet.
const MAX_PLAIN: usize = 63 << 10;
const MAX_RECORD: usize = 2 + u16::MAX as usize;

pub struct Sealed {
    link: Box<dyn Link>,
    noise: TransportState,
    gathered: Vec<u8>,
    outgoing: Window,
    incoming: Window,
    /// Only ever holds bytes that have been verified.
    plain: Window,
}

/// A buffer and the part of it that is in use.
#[derive(Default)]
struct Window {
    bytes: Vec<u8>,
    used: Range<usize>,
}

impl Window {
    fn held(&self) -> &[u8] {
        &self.bytes[self.used.clone()]
    }

    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.bytes.len() < len {
            self.bytes.resize(len, 0);
        }
        &mut self.bytes
    }
}

impl Sealed {
    pub fn new(link: Box<dyn Link>, noise: TransportState) -> Self {
        let [outgoing, incoming, plain] = Default::default();
        Self {
            link,
            noise,
            gathered: Vec::new(),
            outgoing,
            incoming,
            plain,
        }
    }

    /// Verifies the next record into `plain`. Returns false if it has not arrived whole.
    fn open_record(&mut self) -> Result<bool> {
        loop {
            if let Some((len, rest)) = self.incoming.held().split_first_chunk()
                && let Some(record) = rest.get(..u16::from_le_bytes(*len).into())
            {
                let opened = self
                    .noise
                    .read_message(record, self.plain.room(record.len()));
                let len = opened.map_err(|_| {
                    Error::os(
                        "a record was damaged or forged on its way here",
                        std::io::Error::from_raw_os_error(libc::EBADMSG),
                    )
                })?;
                self.plain.used = 0..len;
                self.incoming.used.start += 2 + record.len();
                return Ok(true);
            }
            let window = &mut self.incoming;
            if window.used.end == window.bytes.len() {
                window.room((4 * window.used.end).clamp(4096, 4 * MAX_RECORD));
            }
            if window.used.is_empty() || window.bytes.len() - window.used.start < MAX_RECORD {
                window.bytes.copy_within(window.used.clone(), 0);
                window.used = 0..window.used.len();
            }
            match self
                .link
                .recv(&mut [IoSliceMut::new(&mut window.bytes[window.used.end..])])?
            {
                0 => return Ok(false),
                count => window.used.end += count,
            }
        }
    }
}

impl Link for Sealed {
    fn address(&self) -> Vec<u8> {
        self.link.address()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        self.link.connect(peer)
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let plain = match parts.iter().find(|part| !part.is_empty()) {
            None => return Ok(0),
            Some(part) if part.len() >= MAX_PLAIN / 4 => &part[..part.len().min(MAX_PLAIN)],
            Some(_) => {
                self.gathered.clear();
                for part in parts {
                    self.gathered.extend_from_slice(
                        &part[..part.len().min(MAX_PLAIN - self.gathered.len())],
                    );
                }
                &self.gathered
            }
        };
        let (taken, record) = (plain.len(), self.outgoing.room(2 + plain.len() + TAG));
        let sealed = self.noise.write_message(plain, &mut record[2..]);
        let len = sealed.map_err(|cause| Error::remote(format_args!("cannot encrypt: {cause}")))?;
        record[..2].copy_from_slice(&(len as u16).to_le_bytes());
        self.outgoing.used = 0..2 + len;
        self.flush()?;
        Ok(taken)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let mut total = 0;
        for part in parts {
            let mut filled = 0;
            while filled < part.len() {
                if self.plain.used.is_empty() {
                    match self.open_record() {
                        Ok(true) => {}
                        // The next call meets the failure again.
                        Err(error) if total == 0 => return Err(error),
                        _ => return Ok(total),
                    }
                }
                let count = self.plain.used.len().min(part.len() - filled);
                // SAFETY: `part` has room for `count` more bytes.
                unsafe { copy_in_order(&self.plain.held()[..count], part[filled..].as_mut_ptr()) };
                self.plain.used.start += count;
                filled += count;
                total += count;
            }
        }
        Ok(total)
    }

    fn flush(&mut self) -> Result<bool> {
        if !self.outgoing.used.is_empty() {
            self.outgoing.used.start += self.link.send(&[IoSlice::new(self.outgoing.held())])?;
        }
        Ok(self.outgoing.used.is_empty() && self.link.flush()?)
    }

    fn pace(&mut self) -> usize {
        self.link.pace()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.link.descriptor()
    }

    fn status(&mut self) -> LinkStatus {
        self.link.status()
    }
}
