//! Large messages that have their buffers: which way each goes, and in what order.

mod cut;

use std::collections::VecDeque;
use std::ops::Range;

pub use cut::Cut;

use super::frame::{Piece, Target};
use super::{CommId, MAX_EAGER};
use crate::memory::Span;
use crate::transport::Link;

/// Past this, the copies of an eager message cost more than a one-sided write and its notice.
const MAX_EAGER_ON_FABRIC: usize = 4 << 10;

/// How large messages travel when they cannot be written directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    /// They wait.
    #[default]
    Held,
    /// On lanes, unless GPU memory is involved.
    Lanes,
    /// Copied into the control stream, which is slow but always there.
    Logged,
}

/// A piece, and where its bytes are.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub piece: Piece,
    pub address: usize,
    /// Its sender has nothing else to do, so what counts is how soon it arrives.
    pub alone: bool,
    /// Its bytes are to be copied there first, and sent from there.
    pub keep: Option<Keep>,
    /// It is to be compressed, if it shrinks.
    pub compress: bool,
}

/// The place of a piece in its message's copy. [`super::Mux::kept`] must hear that it is filled.
#[derive(Clone, Copy, Debug)]
pub struct Keep {
    pub address: usize,
    pub(super) message: Queued,
}

/// One link of a fabric. The first of a session also carries the control stream.
pub struct FabricLink {
    pub link: Box<dyn Link>,
    /// The local device.
    pub device: usize,
    /// For each of the link's queues, the open writes and how many have completed before them.
    pub(super) writes: Vec<(Queue, u64)>,
    pub(super) open: usize,
}

impl FabricLink {
    pub fn new(link: Box<dyn Link>, device: usize) -> Self {
        Self {
            link,
            device,
            writes: Vec::new(),
            open: 0,
        }
    }
}

/// A comm, and the number of one of its transfers.
pub(super) type Queued = (CommId, u16);
pub(super) type Queue = VecDeque<Queued>;

#[derive(Default)]
pub(super) struct Bulk {
    /// The peer has said what it lacks in this epoch.
    pub resumed: bool,
    /// Grows when a large message has reached the peer, or is resumed further on.
    pub delivered: u64,
    /// Messages that have their buffers and are not done.
    pub moving: usize,
    /// The bytes of those whose sends are reported done, since there is a copy.
    pub kept: usize,
    /// The pieces that lanes have taken since none was moving, counted from the first ever.
    pub turns: Range<u64>,
    pub way: Way,
    /// The local device of each fabric link, if they are one-sided.
    pub devices: Vec<usize>,
    pub next_link: usize,
    pub direct: Queue,
    pub lanes: Queue,
    pub logged: Queue,
}

impl Bulk {
    pub fn restart(&mut self, devices: &[usize], way: Way) {
        self.remove(|_| true);
        (self.resumed, self.way, self.next_link) = (false, way, 0);
        devices.clone_into(&mut self.devices);
    }

    pub fn stop_moving(&mut self) {
        self.moving -= 1;
        if self.moving == 0 {
            self.turns.start = self.turns.end;
        }
    }

    /// Cutting a message up shortens its journey, but only while lanes would otherwise be idle.
    pub fn share_out(&self, cut: Cut) -> Cut {
        let messages = if cut.paced {
            self.lanes.len()
        } else {
            self.moving
        };
        let shares = cut.shares.div_ceil(messages.max(1));
        Cut { shares, ..cut }
    }

    /// Whether messages can be written directly.
    pub fn is_one_sided(&self) -> bool {
        !self.devices.is_empty()
    }

    /// The largest message that is worth copying rather than placing.
    pub fn max_eager(&self) -> usize {
        if self.is_one_sided() {
            MAX_EAGER_ON_FABRIC
        } else {
            MAX_EAGER
        }
    }

    pub fn target(&self, buffer: u32, span: &Span, polled: bool) -> Target {
        let mut target = Target {
            buffer,
            capacity: span.len as u32,
            on_gpu: span.on_gpu(),
            ..Target::default()
        };
        for (key, &device) in target.keys.iter_mut().zip(&self.devices) {
            let Some(registration) = span.landing(device, polled) else {
                return target;
            };
            *key = registration.remote_key();
        }
        if !self.devices.is_empty() {
            (target.address, target.key_count) = (span.address as u64, self.devices.len() as u8);
        }
        target
    }

    pub fn enqueue(&mut self, message: Queued, source: &Span, target: &Target) {
        let direct = target.key_count > 0
            && usize::from(target.key_count) == self.devices.len()
            && self
                .devices
                .iter()
                .all(|&device| source.registration(device).is_some());
        let queue = match self.way {
            _ if !self.resumed => return,
            _ if direct => &mut self.direct,
            Way::Held => return,
            Way::Lanes if !source.on_gpu() && !target.on_gpu => &mut self.lanes,
            _ => &mut self.logged,
        };
        queue.push_back(message);
    }

    pub fn remove(&mut self, unwanted: impl Fn(Queued) -> bool) {
        for queue in [&mut self.direct, &mut self.lanes, &mut self.logged] {
            queue.retain(|&message| !unwanted(message));
        }
    }
}
