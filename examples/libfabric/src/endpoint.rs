//! A reliable, unconnected endpoint, which all peers share.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustnet::transport::Peer;
use rustnet::transport::messages::{Completion, Endpoint, Message, OPERATIONS};
use rustnet::{Error, Result};

use crate::domain::{Domain, Region};
use crate::fi::*;

/// FI_ADDR_UNSPEC.
const ANYONE: fi_addr_t = u64::MAX;
/// Room that a provider may use while it has an operation: an `fi_context2`.
type Context = MaybeUninit<[u64; 8]>;

pub struct Rdm {
    // Closed in this order.
    endpoint: Owned<fid_ep>,
    queue: Owned<fid_cq>,
    peers: Owned<fid_av>,
    contexts: Vec<Context>,
    _private: Option<Domain>,
    domain: Arc<Domain>,
    address: Vec<u8>,
    inject_size: usize,
}

impl Rdm {
    pub fn open(shared: &Arc<Domain>) -> Result<Self> {
        let private = shared.for_one_endpoint()?;
        let opened = private.as_ref().unwrap_or(shared);
        let (domain, info, none) = (opened.domain.0, opened.info.0, null_mut());
        let mut queue = fi_cq_attr {
            size: 2 * OPERATIONS,
            format: FI_CQ_FORMAT_MSG,
            ..Default::default()
        };
        let mut peers = fi_av_attr {
            type_: FI_AV_TABLE,
            ..Default::default()
        };
        // SAFETY: the domain is open, and each object outlives the endpoint that it is bound to.
        unsafe {
            let queue = Owned::new("fi_cq_open", |out| {
                call!(domain.ops.cq_open(&mut queue, out, none))
            })?;
            let peers = Owned::new("fi_av_open", |out| {
                call!(domain.ops.av_open(&mut peers, out, none))
            })?;
            let endpoint = Owned::new("fi_endpoint", |out| {
                call!(domain.ops.endpoint(info, out, none))
            })?;
            let (ep, both) = (endpoint.0, (FI_SEND | FI_RECV).into());
            check("fi_ep_bind", call!(ep.fid.ops.bind(queue.0.cast(), both)))?;
            check("fi_ep_bind", call!(ep.fid.ops.bind(peers.0.cast(), 0)))?;
            check(
                "fi_enable",
                call!(ep.fid.ops.control(FI_ENABLE as i32, none)),
            )?;
            let (mut address, mut len) = (vec![0; 256], 256);
            check(
                "fi_getname",
                call!(ep.cm.getname(address.as_mut_ptr().cast(), &mut len)),
            )?;
            address.truncate(len);
            Ok(Self {
                endpoint,
                queue,
                peers,
                contexts: vec![Context::uninit(); OPERATIONS],
                _private: private,
                domain: Arc::clone(shared),
                address,
                inject_size: (*(*info).tx_attr).inject_size,
            })
        }
    }

    fn context(&mut self, id: usize) -> *mut c_void {
        self.contexts.as_mut_ptr().wrapping_add(id).cast()
    }

    fn id(&self, context: *mut c_void) -> Option<usize> {
        let offset = context.addr().wrapping_sub(self.contexts.as_ptr().addr());
        Some(offset / size_of::<Context>()).filter(|&id| id < OPERATIONS)
    }

    /// An error that names no operation is an injected message's, which rustnet will miss.
    fn read_error(&mut self) -> Result<Option<Completion>> {
        let (queue, mut entry) = (self.queue.0, fi_cq_err_entry::default());
        // SAFETY: the queue is open, and the entry's data lasts until the queue is read again.
        unsafe {
            if !posted("fi_cq_readerr", call!(queue.ops.readerr(&mut entry, 0)))? {
                return Ok(None);
            }
            let detail = call!(
                queue
                    .ops
                    .strerror(entry.prov_errno, entry.err_data, null_mut(), 0)
            );
            let (cause, detail) = (text(fi_strerror(entry.err.abs())), text(detail as *const _));
            self.domain
                .errors
                .fetch_add((entry.err != FI_ECANCELED as i32).into(), Relaxed);
            let error = Error::remote(format_args!("{}: {cause} ({detail})", self.domain.provider));
            Ok(self.id(entry.op_context).map(|id| (id, Err(error))))
        }
    }
}

impl Endpoint for Rdm {
    type Region = Region;

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn add_peer(&mut self, address: &[u8], peer: Option<&Peer>) -> Result<u64> {
        // Its addresses are process ids, which would name somebody else here.
        if self.domain.provider == "shm" && peer.is_some_and(|peer| !peer.is_on_this_host()) {
            return Err(Error::remote("the shm provider does not reach other hosts"));
        }
        let (peers, mut number) = (self.peers.0, ANYONE);
        // SAFETY: the provider reads a string, or as many bytes as its own address has.
        let inserted = unsafe {
            let is_whole = match (*self.domain.info.0).addr_format {
                FI_ADDR_STR => address.last() == Some(&0) && address.len() <= 256,
                _ => address.len() == self.address.len(),
            };
            let address = address.as_ptr().cast();
            is_whole
                && check(
                    "fi_av_insert",
                    call!(peers.ops.insert(address, 1, &mut number, 0, null_mut())),
                )? == 1
        };
        let refusal = "the provider refuses the peer's address; is FI_PROVIDER the same there?";
        inserted
            .then_some(number)
            .ok_or_else(|| Error::remote(refusal))
    }

    fn inject(&mut self, to: u64, bytes: &[u8]) -> Result<bool> {
        let (ep, start, len) = (self.endpoint.0, bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the endpoint is open, and the bytes are copied during the call.
        Ok(len <= self.inject_size
            && posted("fi_inject", unsafe { call!(ep.msg.inject(start, len, to)) })?)
    }

    unsafe fn send(&mut self, to: u64, message: &Message<'_, Region>) -> Result<bool> {
        let (ep, context) = (self.endpoint.0, self.context(message.id));
        let (start, len, memory) = (
            message.address as _,
            message.len,
            message.region.descriptor(),
        );
        // SAFETY: the caller's promise.
        posted("fi_send", unsafe {
            match message.tag {
                None => call!(ep.msg.send(start, len, memory, to, context)),
                Some(tag) => call!(ep.tagged.send(start, len, memory, to, tag, context)),
            }
        })
    }

    unsafe fn receive(&mut self, message: &Message<'_, Region>) -> Result<bool> {
        let (ep, context) = (self.endpoint.0, self.context(message.id));
        let (start, len, memory) = (
            message.address as _,
            message.len,
            message.region.descriptor(),
        );
        // SAFETY: the caller's promise.
        posted("fi_recv", unsafe {
            match message.tag {
                None => call!(ep.msg.recv(start, len, memory, ANYONE, context)),
                Some(tag) => call!(ep.tagged.recv(start, len, memory, ANYONE, tag, 0, context)),
            }
        })
    }

    fn cancel(&mut self, id: usize) {
        let (ep, context) = (self.endpoint.0, self.context(id));
        // SAFETY: the endpoint is open. If this fails, rustnet closes it.
        let _ = unsafe { call!(ep.ops.cancel(context)) };
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let (queue, mut entries) = (self.queue.0, [MaybeUninit::<fi_cq_msg_entry>::uninit(); 32]);
        // SAFETY: the queue is open, and fills as many entries as it says.
        unsafe {
            let count = call!(queue.ops.read(entries.as_mut_ptr().cast(), entries.len()));
            if count == -(FI_EAVAIL as isize) {
                completions.extend(self.read_error()?);
            } else if posted("fi_cq_read", count)? {
                let entries = entries[..count as usize]
                    .iter()
                    .map(|entry| entry.assume_init_ref());
                completions
                    .extend(entries.filter_map(|it| Some((self.id(it.op_context)?, Ok(it.len)))));
            }
        }
        Ok(())
    }
}
