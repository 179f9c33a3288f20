//! Makes what a NIC has written to GPU memory visible to the GPU.
//!
//! The notice of a message lands in host memory and can overtake the message on the way. A read
//! of the buffer by the same NIC cannot, so each device reads a byte over a link to itself.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::{Buffer, MAX_RECEIVES};
use crate::memory::Region;
use crate::protocol::MAX_FABRIC_LINKS;
use crate::sys::Page;
use crate::sys::lock;
use crate::transport::{
    Action, Health, Link, LinkOptions, Memory, Operation, Registration, Transport,
};
use crate::{Error, ErrorKind, Result};

/// Open flushes on one comm. Their slots follow those of the receives.
const MAX_FLUSHES: usize = 2 * MAX_RECEIVES;
/// A link to oneself that is silent for this long has an address that is no longer valid.
const SILENCE: Duration = Duration::from_secs(1);
const POLLS_PER_LOOK: u32 = 1024;
/// Between two links for a read that keeps failing, since making one is slow.
const RETRY: Duration = Duration::from_millis(20);

/// The byte to read.
type Place<'a> = (&'a Region, usize);

/// A link from a device to itself.
struct Loop {
    // Dropped in this order.
    link: Box<dyn Link>,
    registration: Arc<dyn Registration>,
    scratch: Box<MaybeUninit<Page>>,
    polls: u32,
}

impl Loop {
    /// `None` if the fabric cannot read, and so must itself make its writes visible.
    fn new(fabric: &dyn Transport, device: usize) -> Result<Option<Self>> {
        let mut link = fabric.link(device, &LinkOptions::default())?;
        link.connect(&link.address())?;
        if !link.one_sided().is_some_and(|link| link.reads()) {
            return Ok(None);
        }
        let scratch = Box::new_uninit();
        let memory = Memory {
            address: scratch.as_ptr() as usize,
            len: 1,
            on_gpu: false,
            dmabuf: None,
            strict_order: true,
        };
        let registration = fabric.register(device, &memory)?;
        Ok(registration.map(|registration| Self {
            link,
            registration,
            scratch,
            polls: 0,
        }))
    }

    fn post(&mut self, address: usize, target: &dyn Registration) -> Result<bool> {
        let operation = Operation {
            action: Action::Read,
            local: &*self.registration,
            local_address: self.scratch.as_mut_ptr() as usize,
            remote_address: address as u64,
            remote_key: target.remote_key(),
            len: 1,
        };
        // SAFETY: the scratch byte is registered, and outlives the link.
        self.link
            .one_sided()
            .map_or(Ok(false), |link| unsafe { link.post(&operation) })
    }

    fn completed(&mut self) -> Result<u64> {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_LOOK)
            && let status = self.link.status()
            && status.silent_for >= SILENCE.max(status.timeout)
        {
            return Err(Error::new(
                ErrorKind::System,
                "the NIC does not answer itself",
            ));
        }
        self.link.one_sided().map_or(Ok(0), |link| link.completed())
    }
}

/// One device's part. Reads are numbered across all the links that it has had.
#[derive(Default)]
struct Reader {
    link: Option<Loop>,
    cannot_read: bool,
    /// The number of the link's first read, and of its next.
    first: u64,
    next: u64,
}

impl Reader {
    fn open(&mut self, fabric: &dyn Transport, device: usize) -> Result<()> {
        if self.link.is_none() && !self.cannot_read {
            self.link = Loop::new(fabric, device)?;
            self.cannot_read = self.link.is_none();
        }
        Ok(())
    }

    fn close(&mut self) {
        (self.link, self.first) = (None, self.next);
    }

    /// Moves `read` on, and returns whether it is over.
    fn advance(
        &mut self,
        fabric: &dyn Transport,
        read: &mut Read,
        (region, address): Place<'_>,
    ) -> Result<bool> {
        self.open(fabric, read.device)?;
        let (Some(link), Some(target)) = (&mut self.link, region.registration(read.device)) else {
            return Ok(true);
        };
        read.number = read.number.filter(|&number| number >= self.first);
        if read.number.is_none() && link.post(address, target)? {
            read.number = Some(self.next);
            self.next += 1;
        }
        let completed = self.first + link.completed()?;
        Ok(read.number.is_some_and(|number| number < completed))
    }
}

/// The links that the comms of one context share.
pub struct Flusher {
    fabric: Arc<dyn Transport>,
    readers: Box<[Mutex<Reader>]>,
    /// How long a read may fail on a device that is up. The session may be about to leave it.
    patience: Duration,
}

impl Flusher {
    pub fn new(fabric: &Arc<dyn Transport>, patience: Duration) -> Self {
        Self {
            readers: fabric.devices().iter().map(|_| Mutex::default()).collect(),
            fabric: Arc::clone(fabric),
            patience,
        }
    }

    /// Makes the links ahead of the first flush, which would otherwise wait for the driver.
    pub fn prepare(&self, devices: &[usize]) {
        for &device in devices {
            // If this lasts, a flush reports it.
            let _ = lock(&self.readers[device]).open(&*self.fabric, device);
        }
    }

    fn advance(&self, read: &mut Read, (region, address): Place<'_>, in_use: bool) -> Result<bool> {
        let mut reader = lock(&self.readers[read.device]);
        if !in_use {
            // Its links were destroyed, and new ones agreed with the peer, since the write.
            reader.close();
            return Ok(true);
        }
        if read.failing.is_some_and(|(_, last)| last.elapsed() < RETRY) {
            return Ok(false);
        }
        reader
            .advance(&*self.fabric, read, (region, address))
            .or_else(|error| {
                reader.close();
                let (now, is_up) = (
                    Instant::now(),
                    matches!(self.fabric.health(read.device), Health::Up),
                );
                let since = read
                    .failing
                    .filter(|_| is_up)
                    .map_or(now, |(since, _)| since);
                read.failing = Some((since, now));
                match now - since < self.patience {
                    true => Ok(false),
                    false => Err(error.context("cannot flush GPU memory")),
                }
            })
    }
}

#[derive(Clone, Copy)]
struct Read {
    device: usize,
    number: Option<u64>,
    /// When it began to fail, and when it last did.
    failing: Option<(Instant, Instant)>,
}

struct Flush {
    /// Weak, so that deregistering ends the registration at once.
    region: Weak<Region>,
    address: usize,
    reads: [Option<Read>; MAX_FABRIC_LINKS],
}

/// The open flushes of one comm.
#[derive(Default)]
pub struct Flushes(Vec<Option<Flush>>);

impl Flushes {
    /// Starts to flush what `devices` wrote to `buffer`, and to all of its GPU before. Returns the
    /// request's slot.
    pub fn begin(
        &mut self,
        flusher: &Flusher,
        buffer: &Buffer<'_>,
        devices: &[usize],
    ) -> Result<u8> {
        let index = self
            .0
            .iter()
            .position(Option::is_none)
            .unwrap_or(self.0.len());
        if index == MAX_FLUSHES {
            return Err(Error::usage(format_args!(
                "more than {MAX_FLUSHES} flushes are open on one comm"
            )));
        }
        let mut flush = Flush {
            region: buffer.region.map(Region::downgrade).unwrap_or_default(),
            address: buffer.address,
            reads: [None; MAX_FABRIC_LINKS],
        };
        for (at, &device) in devices.iter().enumerate().take(MAX_FABRIC_LINKS) {
            let first = !devices[..at].contains(&device);
            flush.reads[at] = first.then_some(Read {
                device,
                number: None,
                failing: None,
            });
        }
        flush.advance(flusher, devices)?;
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(flush);
        Ok((MAX_RECEIVES + index) as u8)
    }

    /// Whether the flush in `slot` is done, which frees the slot. `devices` are those now in use.
    pub fn test(&mut self, flusher: &Flusher, slot: u8, devices: &[usize]) -> Result<bool> {
        let Some(entry @ Some(_)) = self.0.get_mut(usize::from(slot).wrapping_sub(MAX_RECEIVES))
        else {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "this request is not open",
            ));
        };
        if let Some(flush) = entry
            && flush.advance(flusher, devices)?
        {
            *entry = None;
        }
        Ok(entry.is_none())
    }
}

impl Flush {
    fn advance(&mut self, flusher: &Flusher, devices: &[usize]) -> Result<bool> {
        let Some(region) = self.region.upgrade() else {
            return Ok(true);
        };
        for entry in &mut self.reads {
            if let Some(read) = entry
                && flusher.advance(
                    read,
                    (&region, self.address),
                    devices.contains(&read.device),
                )?
            {
                *entry = None;
            }
        }
        Ok(self.reads.iter().all(Option::is_none))
    }
}
