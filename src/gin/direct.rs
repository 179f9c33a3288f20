//! A link of GIN's own to one peer, on which the NIC writes, reads and adds with no call there.
//!
//! If it fails, both ranks drop their ends, so that nothing late can land, and the unfinished
//! operations are repeated over the comms. That is safe for all but an add.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::outbox::{Operation, Work};
use super::requests::Requests;
use super::window::Span;
use super::wire::{Advert, Place};
use crate::sys::Page;
use crate::transport::{self, Action, Link, LinkOptions, Memory, Registration, Transport};
use crate::{Error, Result};

/// Longer transfers are cut up, so that a slow link does not look like a silent one.
pub const LONGEST: usize = 4 << 20;

/// The device that a group's direct links are on.
pub struct Nic {
    pub transport: Arc<dyn Transport>,
    pub device: usize,
    /// The traffic class of new links; above 255 for none.
    pub traffic_class: AtomicU16,
    /// For how long a link may owe a completion.
    patience: Duration,
    scratch_registration: Arc<dyn Registration>,
    /// Takes the results of adds and flushes, which nobody reads.
    scratch: Box<MaybeUninit<Page>>,
}

impl Nic {
    /// `None` if the fabric cannot register memory.
    pub fn new(
        transport: &Arc<dyn Transport>,
        device: usize,
        traffic_class: Option<u8>,
        patience: Duration,
    ) -> Result<Option<Self>> {
        let scratch = Box::new_uninit();
        let address = scratch.as_ptr() as usize;
        let memory = Memory {
            address,
            len: 8,
            on_gpu: false,
            dmabuf: None,
            strict_order: false,
        };
        Ok(transport
            .register(device, &memory)?
            .map(|scratch_registration| Self {
                transport: Arc::clone(transport),
                device,
                traffic_class: traffic_class.map_or(u16::MAX, u16::from).into(),
                patience,
                scratch_registration,
                scratch,
            }))
    }
}

enum Stage {
    /// Waiting for the peer's address, and then for word that its end can receive.
    Joining,
    Proving {
        sent: bool,
        received: bool,
    },
    Up,
}

pub struct Direct {
    link: Box<dyn Link>,
    /// The other end, if the peer is this rank.
    far_end: Option<Box<dyn Link>>,
    nic: Arc<Nic>,
    traffic_class: u16,
    stage: Stage,
    posted: u64,
    flight: VecDeque<Operation>,
    /// When the link last showed life, or first had reason to.
    heard: Instant,
    /// The last write. Its completion may come while its bytes are still inside the peer's NIC, so
    /// a signal that takes another way must wait for a read.
    pub unflushed: Option<Place>,
}

impl Direct {
    /// `None` if the fabric has no operations that work without the peer.
    pub fn open(nic: &Arc<Nic>, to_self: bool) -> Result<Option<Self>> {
        let traffic_class = nic.traffic_class.load(Relaxed);
        let options = LinkOptions {
            traffic_class: traffic_class.try_into().ok(),
            ..LinkOptions::default()
        };
        let end = || nic.transport.link(nic.device, &options);
        let mut link = end()?;
        if link.one_sided().is_none_or(|link| link.needs_peer()) {
            return Ok(None);
        }
        Ok(Some(Self {
            link,
            far_end: to_self.then(end).transpose()?,
            nic: Arc::clone(nic),
            traffic_class,
            stage: Stage::Joining,
            posted: 0,
            flight: VecDeque::new(),
            heard: Instant::now(),
            unflushed: None,
        }))
    }

    /// What the peer passes to [`Self::join`].
    pub fn description(&self) -> Vec<u8> {
        let end = self.far_end.as_ref().unwrap_or(&self.link);
        [self.nic.transport.name().as_bytes(), b"\0", &end.address()].concat()
    }

    pub fn join(&mut self, description: &[u8]) -> Result<()> {
        let name = self.nic.transport.name();
        let address = description
            .strip_prefix(name.as_bytes())
            .and_then(|rest| rest.strip_prefix(b"\0"));
        let address =
            address.ok_or_else(|| Error::remote(format_args!("it offers no {name} link")))?;
        if let Some(far_end) = &mut self.far_end {
            far_end.connect(&self.link.address())?;
        }
        self.link.connect(address)
    }

    /// Starts to exchange a byte, now that both ends are joined.
    pub fn prove(&mut self) {
        if matches!(self.stage, Stage::Joining) {
            self.stage = Stage::Proving {
                sent: false,
                received: false,
            };
            self.heard = Instant::now();
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up)
    }

    /// Whether another traffic class is wanted by now.
    pub fn is_outdated(&self) -> bool {
        self.traffic_class != self.nic.traffic_class.load(Relaxed)
    }

    pub fn is_idle(&self) -> bool {
        self.flight.is_empty()
    }

    pub fn is_adding(&self) -> bool {
        self.flight
            .iter()
            .any(|operation| matches!(operation.work, Work::Signal { .. }))
    }

    pub fn reads(&mut self) -> bool {
        self.link.one_sided().is_some_and(|link| link.reads())
    }

    pub fn adds(&mut self) -> bool {
        self.link
            .one_sided()
            .is_some_and(|link| link.reads_and_adds())
    }

    /// Drops the link, and returns what may or may not have taken effect.
    pub fn fence(mut self, requests: &mut Requests) -> VecDeque<Operation> {
        // Whatever is wrong with it, it may still know of completions.
        let _ = self.reap(requests);
        self.flight
    }

    /// An error means that the link must be fenced.
    pub fn advance(&mut self, requests: &mut Requests) -> Result<()> {
        match &mut self.stage {
            Stage::Joining => return Ok(()),
            Stage::Up if self.flight.is_empty() => return Ok(()),
            Stage::Up => self.reap(requests)?,
            Stage::Proving { sent, received } => {
                *sent = *sent || self.link.send(&[IoSlice::new(b"?")])? > 0;
                let end = self.far_end.as_mut().unwrap_or(&mut self.link);
                *received = *received || end.recv(&mut [IoSliceMut::new(&mut [0])])? > 0;
                if self.link.flush()? && *sent && *received {
                    self.stage = Stage::Up;
                    return Ok(());
                }
            }
        }
        let silence = self.heard.elapsed();
        if silence > self.nic.patience && !(self.is_up() && silence < self.link.status().timeout) {
            return Err(Error::remote(format_args!(
                "it was silent for {silence:.1?}"
            )));
        }
        Ok(())
    }

    fn reap(&mut self, requests: &mut Requests) -> Result<()> {
        let Some(link) = self.link.one_sided() else {
            return Ok(());
        };
        let unfinished = self.posted.saturating_sub(link.completed()?) as usize;
        let finished = self.flight.len().saturating_sub(unfinished);
        if finished > 0 {
            self.flight
                .drain(..finished)
                .for_each(|operation| requests.finish(operation.request));
            self.heard = Instant::now();
        }
        Ok(())
    }

    /// Moves the front of `queue` to the link, unless that is full. Both windows must be known to
    /// their NICs. After an error the operation counts as under way.
    pub fn post(&mut self, queue: &mut VecDeque<Operation>, remote: &Advert) -> Result<bool> {
        let scratch = |len| {
            (
                Some(&*self.nic.scratch_registration),
                self.nic.scratch.as_ptr() as usize,
                len,
            )
        };
        let (action, there, (local, local_address, len)) = match &queue[0].work {
            Work::Put { from, to } => (Action::Write, *to, local_side(from)),
            Work::Get { from, to } => (Action::Read, *from, local_side(to)),
            Work::Signal { at, value, .. } => (Action::Add(*value), *at, scratch(8)),
            Work::Flush { at } => (Action::Read, *at, scratch(1)),
            Work::Tell(..) => return Ok(false),
        };
        let (Some(local), Some(remote_key), Some(link)) =
            (local, remote.key, self.link.one_sided())
        else {
            return Err(Error::remote("it cannot reach the window"));
        };
        let remote_address = remote.address + there.offset;
        let operation = transport::Operation {
            action,
            local,
            local_address,
            remote_address,
            remote_key,
            len,
        };
        // SAFETY: `flight` keeps the window registered, and the NIC its scratch word, until the
        // operation completes or the link is dropped.
        let posted = unsafe { link.post(&operation) };
        if self.flight.is_empty() {
            self.heard = Instant::now();
        }
        if !matches!(posted, Ok(false)) {
            self.posted += 1;
            self.flight.extend(queue.pop_front());
            match action {
                Action::Write if link.reads() => self.unflushed = Some(there),
                Action::Write => link.settle(),
                Action::Read | Action::Add(_) => {}
            }
        }
        posted
    }
}

fn local_side(span: &Span) -> (Option<&dyn Registration>, usize, usize) {
    (
        span.window().registration.as_deref(),
        span.address(),
        span.len(),
    )
}
