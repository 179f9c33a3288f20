//! An endpoint, its buffers for packets, and the links that share it.

use std::collections::{BTreeMap, HashMap};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use zerocopy::FromBytes;

use super::stream::{Header, Place, Stream};
use super::{Completion, Endpoint, Fabric, MAX_PACKET, Message, OPERATIONS, TAG_BITS};
use crate::sys::Page;
use crate::transport::{Memory, Peer};
use crate::{Error, ErrorKind, Result, sys};

/// The ids of each kind of operation. Sends and receives do not share theirs, or two ends could
/// fill them all with receives. The first two are also the numbers of packet buffers.
const PACKETS_IN: Range<usize> = 0..64;
const PACKETS_OUT: Range<usize> = 64..256;
const RECEIVES: Range<usize> = 256..640;
const SENDS: Range<usize> = 640..OPERATIONS;
/// One link's share of `PACKETS_OUT`, so that a peer that has stopped leaves some for the rest.
const PACKETS_PER_LINK: usize = 32;
/// For how long cancelled receives are waited for.
const CANCEL_TIME: Duration = Duration::from_millis(2);

pub struct Region<R> {
    pub range: Range<usize>,
    pub own: R,
}

/// By key.
pub type Regions<R> = BTreeMap<u64, Region<R>>;

/// The region that holds `place`, which a peer may have named.
pub fn region_of<R>(regions: &Regions<R>, place: Place) -> Result<&Region<R>> {
    let holds = |region: &&Region<R>| {
        region.range.contains(&place.address) && place.len <= region.range.end - place.address
    };
    let region = regions.get(&place.key).filter(holds);
    region.ok_or_else(|| Error::remote("a write names memory that is not registered"))
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub endpoints_opened: u64,
    packets_received: u64,
    packets_out_of_order: u64,
    tagged_bytes_received: u64,
}

impl Totals {
    pub fn named(self) -> [(&'static str, u64); 4] {
        [
            ("endpoints_opened", self.endpoints_opened),
            ("packets_received", self.packets_received),
            ("packets_out_of_order", self.packets_out_of_order),
            ("tagged_bytes_received", self.tagged_bytes_received),
        ]
    }
}

/// A link's state.
#[derive(Default)]
pub struct Member {
    pub stream: Stream,
    /// The fabric's number for the peer, and the token of the other end.
    pub peer: Option<(u64, u64)>,
    /// Packets whose sends have not completed.
    pub packets: usize,
    failure: Option<Error>,
}

/// An operation that the fabric has, other than a receive of a packet.
#[derive(Clone, Copy)]
struct Pending {
    token: u64,
    /// A transfer's number and memory.
    transfer: Option<(u64, Place)>,
}

struct Open<E: Endpoint> {
    // Dropped in this order.
    endpoint: E,
    region: E::Region,
    _memory: Box<[MaybeUninit<Page>]>,
    buffers: usize,
}

impl<E: Endpoint> Open<E> {
    fn buffer(&self, id: usize) -> usize {
        self.buffers + id * MAX_PACKET
    }

    fn packet(&mut self, id: usize, len: usize) -> (&mut E, Message<'_, E::Region>) {
        let message = Message {
            id,
            tag: None,
            address: self.buffer(id),
            len,
            region: &self.region,
        };
        (&mut self.endpoint, message)
    }
}

pub struct Port<E: Endpoint> {
    /// Or why it was closed.
    open: Result<Open<E>>,
    /// It takes no new links: it may be dead, or be stuck behind a message that nobody wants.
    retired: bool,
    pub address: Vec<u8>,
    peers: HashMap<Vec<u8>, u64>,
    members: BTreeMap<u64, Member>,
    pending: Box<[Option<Pending>]>,
    /// Ids that the fabric does not have.
    packets_in: Vec<usize>,
    packets_out: Vec<usize>,
    receives: Vec<usize>,
    sends: Vec<usize>,
    completions: Vec<Completion>,
}

/// A token's low half is unique in its process, so no two open transfers have the same tag.
fn tag(receiver: u64, transfer: u64) -> u64 {
    const SHIFT: u32 = TAG_BITS - u32::BITS;
    u64::from(receiver as u32) << SHIFT | transfer & ((1 << SHIFT) - 1)
}

impl<E: Endpoint> Port<E> {
    pub fn open<F: Fabric<Endpoint = E, Region = E::Region>>(
        fabric: &F,
        device: usize,
    ) -> Result<Self> {
        let len = PACKETS_OUT.end * MAX_PACKET;
        let mut memory = Box::new_uninit_slice(len.div_ceil(size_of::<Page>()));
        memory.fill_with(MaybeUninit::zeroed);
        let buffers = memory.as_mut_ptr() as usize;
        let range = Memory {
            address: buffers,
            len,
            on_gpu: false,
            dmabuf: None,
            strict_order: false,
        };
        let region = fabric.register(device, &range)?;
        let endpoint = fabric.open(device)?;
        Ok(Self {
            address: endpoint.address(),
            open: Ok(Open {
                endpoint,
                region,
                _memory: memory,
                buffers,
            }),
            retired: false,
            peers: HashMap::new(),
            members: BTreeMap::new(),
            pending: vec![None; OPERATIONS].into(),
            packets_in: PACKETS_IN.collect(),
            packets_out: PACKETS_OUT.collect(),
            receives: RECEIVES.collect(),
            sends: SENDS.collect(),
            completions: Vec::with_capacity(OPERATIONS),
        })
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    pub fn is_unused(&self) -> bool {
        self.members.is_empty()
    }

    fn close(&mut self, why: Error) {
        if self.open.is_ok() {
            (self.open, self.retired) = (Err(why), true);
            self.pending.fill(None);
        }
    }

    /// Adds a link, and returns its token.
    pub fn join(&mut self) -> Result<u64> {
        static LINKS: AtomicU32 = AtomicU32::new(0);
        let random = u64::from_ne_bytes(sys::random()?);
        let token = random << u32::BITS | u64::from(LINKS.fetch_add(1, Relaxed));
        self.members.insert(token, Member::default());
        Ok(token)
    }

    pub fn member(&mut self, token: u64) -> &mut Member {
        self.members
            .get_mut(&token)
            .expect("a link is a member until it is dropped")
    }

    pub fn add_peer(&mut self, address: &[u8], peer: Option<&Peer>) -> Result<u64> {
        if let Some(&known) = self.peers.get(address) {
            return Ok(known);
        }
        let open = self.open.as_mut().map_err(|why| why.clone())?;
        let number = open.endpoint.add_peer(address, peer)?;
        self.peers.insert(address.into(), number);
        Ok(number)
    }

    /// Lets the fabric work, and hands what has ended to the links that it belongs to.
    pub fn poll(&mut self, totals: &mut Totals) {
        if let Err(error) = self.try_poll(totals) {
            self.close(error);
        }
    }

    fn try_poll(&mut self, totals: &mut Totals) -> Result<()> {
        let Ok(open) = &mut self.open else {
            return Ok(());
        };
        // Here and not as they are emptied, so that a message does not wait for it.
        while let Some(&id) = self.packets_in.last() {
            let (endpoint, message) = open.packet(id, MAX_PACKET);
            // SAFETY: the buffer is free, and outlives the endpoint.
            if !unsafe { endpoint.receive(&message) }? {
                break;
            }
            self.packets_in.pop();
        }
        open.endpoint.poll(&mut self.completions)?;
        for (id, outcome) in self.completions.drain(..) {
            if PACKETS_IN.contains(&id) {
                self.packets_in.push(id);
                // An error does not say whose packet is lost. That link will go silent.
                let len = outcome.unwrap_or(0).min(MAX_PACKET);
                // SAFETY: the fabric has finished with this buffer.
                let packet = unsafe { slice::from_raw_parts(open.buffer(id) as *const u8, len) };
                if let Ok((header, bytes)) = Header::read_from_prefix(packet)
                    && let Some(member) = self.members.get_mut(&header.token.get())
                    && member.failure.is_none()
                {
                    totals.packets_received += 1;
                    match member.stream.arrive(&header, bytes) {
                        Ok(early) => totals.packets_out_of_order += u64::from(early),
                        Err(error) => member.failure = Some(error),
                    }
                }
                continue;
            }
            let Some(Pending { token, transfer }) = self.pending.get_mut(id).and_then(Option::take)
            else {
                let text = format_args!("the fabric completed operation {id}, which is not open");
                return Err(Error::new(ErrorKind::Internal, text));
            };
            let sending = SENDS.contains(&id);
            match transfer {
                None => self.packets_out.push(id),
                Some(_) if sending => self.sends.push(id),
                Some(_) => self.receives.push(id),
            }
            let Some(member) = self.members.get_mut(&token) else {
                continue;
            };
            match (outcome, transfer) {
                (Err(error), _) => drop(member.failure.get_or_insert(error)),
                (Ok(_), None) => member.packets -= 1,
                (Ok(len), Some((_, place))) if !sending && len != place.len => {
                    let text = format_args!("a message of {} bytes came with {len}", place.len);
                    member.failure = Some(Error::remote(text));
                }
                (Ok(len), Some((number, _))) => {
                    totals.tagged_bytes_received += if sending { 0 } else { len as u64 };
                    member.stream.transfer_finished(sending, number);
                }
            }
        }
        Ok(())
    }

    /// Gives the fabric all that a link has for it, as far as there is room. Fails if the link has.
    pub fn push(&mut self, token: u64, regions: &Regions<E::Region>) -> Result<()> {
        self.try_push(token, regions).inspect_err(|error| {
            self.member(token)
                .failure
                .get_or_insert_with(|| error.clone());
        })
    }

    fn try_push(&mut self, token: u64, regions: &Regions<E::Region>) -> Result<()> {
        let open = self.open.as_mut().map_err(|why| why.clone())?;
        let member = self
            .members
            .get_mut(&token)
            .expect("a link is a member until it is dropped");
        member.failure.clone().map_or(Ok(()), Err)?;
        let (stream, Some((to, theirs))) = (&mut member.stream, member.peer) else {
            return Ok(());
        };
        for (sending, free) in [(false, &mut self.receives), (true, &mut self.sends)] {
            while let (Some((number, place)), Some(&id)) =
                (stream.next_transfer(sending), free.last())
            {
                let message = Message {
                    id,
                    tag: Some(tag(if sending { theirs } else { token }, number)),
                    address: place.address,
                    len: place.len,
                    region: &region_of(regions, place)?.own,
                };
                // SAFETY: it is registered, and `release` ends the operation before that changes.
                let posted = unsafe {
                    match sending {
                        true => open.endpoint.send(to, &message),
                        false => open.endpoint.receive(&message),
                    }
                };
                if !posted? {
                    break;
                }
                free.pop();
                self.pending[id] = Some(Pending {
                    token,
                    transfer: Some((number, place)),
                });
                stream.transfer_posted(sending);
            }
            // Packets go between the two, or they would wait behind the large messages.
            while !sending
                && stream.has_packet()
                && member.packets < PACKETS_PER_LINK
                && let Some(&id) = self.packets_out.last()
            {
                // SAFETY: the buffer is free, and has been initialized.
                let room =
                    unsafe { slice::from_raw_parts_mut(open.buffer(id) as *mut u8, MAX_PACKET) };
                let len = stream.packet(theirs, room);
                if !open.endpoint.inject(to, &room[..len])? {
                    let (endpoint, message) = open.packet(id, len);
                    // SAFETY: the buffer is not used again before this has completed.
                    if !unsafe { endpoint.send(to, &message) }? {
                        break;
                    }
                    self.packets_out.pop();
                    self.pending[id] = Some(Pending {
                        token,
                        transfer: None,
                    });
                    member.packets += 1;
                }
                stream.packet_sent(len);
            }
        }
        Ok(())
    }

    /// Removes a link, after which nothing is written for it. `suspect` retires the endpoint.
    ///
    /// Its sends cannot be recalled. They are left to run, and nobody vouches for them. To close
    /// the endpoint for their sake would fail all its other links, whose peers would do the same.
    pub fn leave(&mut self, token: u64, suspect: bool, totals: &mut Totals) {
        let failed = self
            .members
            .remove(&token)
            .is_some_and(|member| member.failure.is_some());
        let owns = |pending: &Option<Pending>| pending.is_some_and(|it| it.token == token);
        self.retired |= suspect || failed || self.pending.iter().any(owns);
        let (Ok(open), false) = (&mut self.open, self.members.is_empty()) else {
            return;
        };
        RECEIVES
            .filter(|&id| owns(&self.pending[id]))
            .for_each(|id| open.endpoint.cancel(id));
        let deadline = Instant::now() + CANCEL_TIME;
        while self.pending[RECEIVES].iter().any(owns) {
            let late = Instant::now() >= deadline;
            self.poll(totals);
            if late && self.pending[RECEIVES].iter().any(owns) {
                self.close(Error::remote(
                    "the endpoint was closed to stop another peer's message",
                ));
            }
        }
    }

    /// Ends all access to the region `key`.
    pub fn release(&mut self, key: u64) {
        let mut transfers = self.pending.iter().flatten().filter_map(|it| it.transfer);
        if transfers.any(|(_, place)| place.key == key) {
            self.close(Error::remote(
                "the endpoint was closed to release memory in mid-transfer",
            ));
        }
    }
}
