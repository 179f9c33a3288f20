//! A communicator's context, and connection set-up.

use std::ptr::null_mut;
use std::sync::{Arc, PoisonError};

use anyhow::{Context as _, Result, ensure};

use super::{Comm, Config, Opaque, Plugin, RecvComm, SendComm, Slot, Table, take};
use crate::{Code, wait};

/// The bytes in a handle.
pub const HANDLE_SIZE: usize = 128;
const GUARD: [u8; 128] = [0xc3; 128];

/// What `listen` gives and `connect` takes. It stays at one, unaligned address when moved, since
/// a plugin may know a `connect` in progress by that.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Handle(Vec<u8>);

impl Handle {
    /// A handle of these bytes.
    pub fn new(bytes: &[u8; HANDLE_SIZE]) -> Self {
        Self([&GUARD[..1], bytes, &GUARD].concat())
    }

    /// Its bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.0[1..=HANDLE_SIZE]
    }

    /// Its bytes, to change.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0[1..=HANDLE_SIZE]
    }

    pub(crate) fn as_ptr(&mut self) -> *mut u8 {
        self.0[1..].as_mut_ptr()
    }

    pub(crate) fn check(&self, call: &str) -> Result<()> {
        ensure!(
            self.0[0] == GUARD[0] && self.0[1 + HANDLE_SIZE..] == GUARD,
            "{call} wrote outside the {HANDLE_SIZE} bytes of the handle"
        );
        Ok(())
    }
}

/// What one communicator gets from `init`. Clones share it, and the last one calls `finalize`.
#[derive(Clone, Debug)]
pub struct Context(Arc<Initialised>);

#[derive(Debug)]
struct Initialised {
    plugin: Plugin,
    raw: Opaque,
    traffic_class: i32,
    needs_finalize: bool,
}

// SAFETY: NCCL uses a context from several threads at once.
unsafe impl Send for Initialised {}
// SAFETY: as above.
unsafe impl Sync for Initialised {}

/// Stands in for NCCL's profiler callback, which does nothing when no profiler is loaded.
extern "C" fn profile(_: *mut Opaque, _: i32, _: Opaque, _: i64, _: Opaque) -> Code {
    Code::SUCCESS
}

impl Context {
    pub(super) fn new(plugin: &Plugin, config: Config) -> Result<Self> {
        let per_communicator = plugin.version() >= 11;
        let lock = plugin.0.initialised.lock();
        let mut initialised = lock.unwrap_or_else(PoisonError::into_inner);
        let mut raw = null_mut();
        if per_communicator || !*initialised {
            let (table, mut class) = (plugin.table(), config.traffic_class);
            // SAFETY: the config struct is one `int`, and the callbacks have NCCL's signatures.
            unsafe { table.init(&mut raw, config.id, &mut class, config.logger, profile as _) }
                .check("init")?;
            *initialised = true;
        }
        Ok(Self(Arc::new(Initialised {
            plugin: plugin.clone(),
            raw,
            traffic_class: config.traffic_class,
            needs_finalize: per_communicator,
        })))
    }

    /// The plugin that it belongs to.
    pub fn plugin(&self) -> &Plugin {
        &self.0.plugin
    }

    #[inline]
    pub(super) fn table(&self) -> &Table {
        self.0.plugin.table()
    }

    /// The plugin's own pointer.
    pub fn raw(&self) -> Opaque {
        self.0.raw
    }

    /// Listens on `device`.
    pub fn listen(&self, device: usize) -> Result<(Listener, Handle)> {
        self.listen_into(device, Handle::new(&[0; HANDLE_SIZE]))
    }

    /// Like [`listen`](Self::listen), with `handle` as what the plugin finds in the handle.
    pub fn listen_into(&self, device: usize, mut handle: Handle) -> Result<(Listener, Handle)> {
        let (table, mut raw) = (self.table(), null_mut());
        // SAFETY: the context is live, and the handle has its 128 bytes.
        unsafe { table.listen(self.raw(), device as i32, handle.as_ptr(), &mut raw) }
            .check("listen")?;
        handle.check("listen")?;
        ensure!(!raw.is_null(), "listen succeeded without giving a comm");
        let context = self.clone();
        Ok((Listener { context, raw }, handle))
    }

    /// One call of `connect`. Repeat it with the same handle until it gives a comm.
    pub fn connect(&self, device: usize, handle: &mut Handle) -> Result<Option<SendComm>> {
        self.connect_with(device, handle, Some(&mut null_mut()))
    }

    /// Like [`connect`](Self::connect), with the device-handle argument given, or null.
    pub fn connect_with(
        &self,
        device: usize,
        handle: &mut Handle,
        offload: Option<&mut Opaque>,
    ) -> Result<Option<SendComm>> {
        let (table, mut class, mut raw) = (self.table(), self.0.traffic_class, null_mut());
        let (device, bytes) = (device as i32, handle.as_ptr());
        let offload = offload.map_or(null_mut(), std::ptr::from_mut);
        // SAFETY: the context is live, and the handle has its 128 bytes.
        let code =
            unsafe { table.connect(self.raw(), device, &mut class, bytes, &mut raw, offload) };
        ensure!(
            code == Code::SUCCESS || raw.is_null(),
            "connect returned {code} and a comm, which NCCL would close twice"
        );
        code.check("connect")?;
        handle.check("connect")?;
        Ok((!raw.is_null()).then(|| SendComm(Comm::new(self, raw, true))))
    }

    /// Connects this process to itself, from device `from` to device `to`.
    pub fn pair(&self, from: usize, to: usize) -> Result<(SendComm, RecvComm)> {
        let (listener, mut handle) = self.listen(to)?;
        self.join(from, &mut handle, &listener)
    }

    /// Alternates `connect` with `accept` until both have given a comm.
    pub fn join(
        &self,
        device: usize,
        handle: &mut Handle,
        listener: &Listener,
    ) -> Result<(SendComm, RecvComm)> {
        let (mut send, mut recv) = (None, None);
        wait(|| {
            if send.is_none() {
                send = self.connect(device, handle)?;
            }
            if recv.is_none() {
                recv = listener.accept()?;
            }
            let both = send.is_some() && recv.is_some();
            Ok(both.then(|| send.take().zip(recv.take())).flatten())
        })
    }

    /// Gives `setNetAttr` its eleven words, if the plugin has it.
    pub fn set_attributes(&self, mut attributes: [i32; 11]) -> Result<()> {
        if !self.table().has(Slot::SetNetAttr) {
            return Ok(());
        }
        // SAFETY: the context is live, and the struct is whole.
        unsafe { self.table().set_net_attr(self.raw(), &mut attributes) }.check("setNetAttr")
    }

    /// Calls `finalize`, from v11. Its comms and listeners must be gone.
    pub fn finalize(self) -> Result<()> {
        let mut last = Arc::into_inner(self.0).context("the context is still in use")?;
        last.finalize()
    }
}

impl Initialised {
    fn finalize(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.needs_finalize) {
            return Ok(());
        }
        let _lock = self.plugin.0.initialised.lock();
        // SAFETY: nothing refers to the context any more.
        unsafe { self.plugin.table().finalize(self.raw) }.check("finalize")
    }
}

impl Drop for Initialised {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}

/// A listen comm. Dropping it calls `closeListen`.
#[derive(Debug)]
pub struct Listener {
    context: Context,
    raw: Opaque,
}

// SAFETY: a comm is not tied to a thread.
unsafe impl Send for Listener {}

impl Listener {
    /// One call of `accept`.
    pub fn accept(&self) -> Result<Option<RecvComm>> {
        self.accept_with(Some(&mut null_mut()))
    }

    /// Like [`accept`](Self::accept), with the device-handle argument given, or null.
    pub fn accept_with(&self, offload: Option<&mut Opaque>) -> Result<Option<RecvComm>> {
        let offload = offload.map_or(null_mut(), std::ptr::from_mut);
        let mut raw = null_mut();
        // SAFETY: the listener is open.
        unsafe { self.context.table().accept(self.raw, &mut raw, offload) }.check("accept")?;
        Ok((!raw.is_null()).then(|| RecvComm(Comm::new(&self.context, raw, false))))
    }

    /// Calls `closeListen`.
    pub fn close(mut self) -> Result<()> {
        self.release()
    }

    /// Forgets it with no call, as NCCL does after an abort during set-up.
    pub fn abandon(mut self) {
        take(&mut self.raw);
    }

    fn release(&mut self) -> Result<()> {
        take(&mut self.raw).map_or(Ok(()), |raw| {
            // SAFETY: the listener was open until now.
            unsafe { self.context.table().close_listen(raw) }.check("closeListen")
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
