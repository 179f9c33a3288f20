//! Connected comms, their memory and their requests. The data calls do not allocate.

use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};

use super::{Context, HOST, MAX_RECVS, Opaque, Table, take};
use crate::buffer::resolve;
use crate::{Buffer, wait};

/// What `*request` holds on entry, where NCCL leaves an old pointer.
const STALE: Opaque = 0x57a1_e000 as Opaque;
/// What `*request` holds on entry to a receive whose buffer the GPU polls.
const OPTIONAL_COMPLETION: Opaque = std::ptr::without_provenance_mut(1);
const UNWRITTEN: i32 = -0x5a5a_5a5b;

/// What send and recv comms share. It closes once it and all its regions are dropped.
#[derive(Debug)]
pub struct Comm(Arc<Open>);

#[derive(Debug)]
struct Open {
    context: Context,
    raw: Opaque,
    sends: bool,
}

// SAFETY: a comm is not tied to a thread.
unsafe impl Send for Open {}
// SAFETY: NCCL registers memory during data calls. Like NCCL, callers make the data calls of one
// comm from one thread at a time.
unsafe impl Sync for Open {}

impl Open {
    fn close(&mut self) -> Result<()> {
        let table = self.context.table();
        match take(&mut self.raw) {
            // SAFETY: it was an open send comm until now.
            Some(raw) if self.sends => unsafe { table.close_send(raw) }.check("closeSend"),
            // SAFETY: it was an open recv comm until now.
            Some(raw) => unsafe { table.close_recv(raw) }.check("closeRecv"),
            None => Ok(()),
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl Comm {
    pub(super) fn new(context: &Context, raw: Opaque, sends: bool) -> Self {
        Self(Arc::new(Open {
            context: context.clone(),
            raw,
            sends,
        }))
    }

    /// The plugin's own pointer.
    #[inline]
    pub fn raw(&self) -> Opaque {
        self.0.raw
    }

    /// The plugin's raw functions.
    #[inline]
    pub fn table(&self) -> &Table {
        self.0.context.table()
    }

    /// Registers all of `buffer`.
    pub fn register(&self, buffer: &Buffer) -> Result<Region> {
        self.register_part(buffer, ..)
    }

    /// Registers `range` of `buffer`. The region's offsets count from the start of the range.
    pub fn register_part(&self, buffer: &Buffer, range: impl RangeBounds<usize>) -> Result<Region> {
        let range = resolve(range, buffer.len());
        let start = buffer.as_ptr().wrapping_add(range.start);
        // SAFETY: the region keeps the buffer mapped.
        let mut region = unsafe { self.register_raw(start, range.len(), HOST) }?;
        region.buffer = Some(buffer.clone());
        Ok(region)
    }

    /// Registers memory of any `kind`, such as [`CUDA`](super::CUDA).
    ///
    /// # Safety
    /// The memory must outlive the region.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize, kind: i32) -> Result<Region> {
        let mut raw = null_mut();
        // SAFETY: the comm is open, and the caller vouches for the memory.
        unsafe { self.table().reg_mr(self.raw(), start, len, kind, &mut raw) }.check("regMr")?;
        Ok(self.region(start, len, raw))
    }

    /// Registers GPU memory that lies `offset` bytes into the dma-buf `file`.
    ///
    /// # Safety
    /// The memory must outlive the region.
    pub unsafe fn register_dmabuf(
        &self,
        start: *mut u8,
        len: usize,
        offset: u64,
        file: i32,
    ) -> Result<Region> {
        let (table, mut raw) = (self.table(), null_mut());
        // SAFETY: the comm is open, and the caller vouches for the memory.
        unsafe {
            table.reg_mr_dma_buf(self.raw(), start, len, super::CUDA, offset, file, &mut raw)
        }
        .check("regMrDmaBuf")?;
        Ok(self.region(start, len, raw))
    }

    fn region(&self, start: *mut u8, len: usize, raw: Opaque) -> Region {
        Region {
            comm: Some(self.0.clone()),
            buffer: None,
            whole: Span {
                start,
                len,
                handle: raw,
                region: PhantomData,
            },
        }
    }

    /// One call of `test` on a request of this comm.
    #[inline]
    pub fn test(&self, request: &mut Request) -> Result<Option<Done>> {
        let mut sizes = [UNWRITTEN; 2 * MAX_RECVS];
        let wanted = match request.count {
            0 => null_mut(),
            _ => sizes.as_mut_ptr(),
        };
        if !self.test_into(request, wanted)? {
            return Ok(None);
        }
        let mut done = Done {
            sizes: [0; MAX_RECVS],
            count: request.count,
        };
        for (size, &given) in done.sizes.iter_mut().zip(&sizes[..request.count]) {
            ensure!(given >= 0, "test reported done without giving every size");
            *size = given as usize;
        }
        ensure!(
            sizes[request.count] == UNWRITTEN,
            "test wrote more than the {} ints of sizes",
            request.count
        );
        Ok(Some(done))
    }

    /// Like [`test`](Self::test) with null `sizes`, as in NCCL's bootstrap. True when done.
    pub fn test_without_sizes(&self, request: &mut Request) -> Result<bool> {
        self.test_into(request, null_mut())
    }

    #[inline]
    fn test_into(&self, request: &mut Request, sizes: *mut i32) -> Result<bool> {
        ensure!(
            request.comm == self.raw(),
            "the request is already done, or is another comm's"
        );
        let mut done = UNWRITTEN;
        // SAFETY: the request is outstanding on this open comm; `sizes` is null or has room.
        unsafe { self.table().test(request.raw, &mut done, sizes) }.check("test")?;
        ensure!(done != UNWRITTEN, "test did not write *done");
        if done != 0 {
            request.comm = null_mut();
        }
        Ok(done != 0)
    }

    /// Tests `request` until it is done.
    pub fn wait(&self, mut request: Request) -> Result<Done> {
        wait(|| self.test(&mut request))
    }

    #[inline]
    fn request(&self, call: &str, raw: Opaque, count: usize) -> Result<Option<Request>> {
        if raw == STALE || raw == OPTIONAL_COMPLETION {
            bail!("{call} succeeded without writing *request");
        }
        let comm = self.raw();
        Ok((!raw.is_null()).then_some(Request { comm, raw, count }))
    }

    fn close(self) -> Result<()> {
        let mut last = Arc::into_inner(self.0).context("the comm still has registered memory")?;
        last.close()
    }
}

/// The sending end of a connection.
#[derive(Debug)]
pub struct SendComm(pub(super) Comm);

impl SendComm {
    /// One call of `isend`. `None` means "ask again".
    #[inline]
    pub fn isend(&self, span: Span<'_>, tag: i32) -> Result<Option<Request>> {
        let (table, mut raw) = (self.table(), STALE);
        // SAFETY: the comm is open, and the memory stays mapped until it is deregistered.
        unsafe { table.isend(self.raw(), span.start, span.len, tag, span.handle, &mut raw) }
            .check("isend")?;
        self.request("isend", raw, 1)
    }

    /// Sends one message and waits until that is done.
    pub fn send(&self, span: Span<'_>, tag: i32) -> Result<()> {
        self.wait(wait(|| self.isend(span, tag))?).map(drop)
    }

    /// Calls `closeSend`. Its regions must be gone.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

/// The receiving end of a connection.
#[derive(Debug)]
pub struct RecvComm(pub(super) Comm);

impl RecvComm {
    /// One call of `irecv` with 1 to 8 buffers and their tags. `None` means "ask again".
    #[inline]
    pub fn irecv(&self, parts: &[(Span<'_>, i32)]) -> Result<Option<Request>> {
        self.post(parts, STALE, [null_mut(); MAX_RECVS].as_mut_ptr())
    }

    /// `irecv` as for LL and LL128: from v9, with the optional-completion marker.
    pub fn irecv_polled(&self, span: Span<'_>, tag: i32) -> Result<Option<Request>> {
        let marker = match self.table().version() {
            9.. => OPTIONAL_COMPLETION,
            _ => STALE,
        };
        self.post(&[(span, tag)], marker, &mut null_mut())
    }

    /// `irecv` as in NCCL's bootstrap: the array of profiler handles is null.
    pub fn irecv_unprofiled(&self, span: Span<'_>, tag: i32) -> Result<Option<Request>> {
        self.post(&[(span, tag)], STALE, null_mut())
    }

    #[inline]
    fn post(
        &self,
        parts: &[(Span<'_>, i32)],
        mut raw: Opaque,
        profiled: *mut Opaque,
    ) -> Result<Option<Request>> {
        let mut columns = Columns::new(parts.iter().copied())?;
        // SAFETY: the comm is open, and the memory stays mapped until it is deregistered.
        unsafe {
            self.table().irecv(
                self.raw(),
                parts.len() as i32,
                columns.starts.as_mut_ptr(),
                &mut columns.lens,
                columns.tags.as_mut_ptr(),
                columns.handles.as_mut_ptr(),
                profiled,
                &mut raw,
            )
        }
        .check("irecv")?;
        self.request("irecv", raw, parts.len())
    }

    /// One call of `iflush`. `None` means "already flushed".
    pub fn iflush(&self, spans: &[Span<'_>]) -> Result<Option<Request>> {
        let mut columns = Columns::new(spans.iter().map(|&span| (span, 0)))?;
        // Unlike the other requests, NCCL's slot for this one is null on entry.
        let mut raw = null_mut();
        // SAFETY: the comm is open, and the memory is registered.
        unsafe {
            self.table().iflush(
                self.raw(),
                spans.len() as i32,
                columns.starts.as_mut_ptr(),
                &columns.lens,
                columns.handles.as_mut_ptr(),
                &mut raw,
            )
        }
        .check("iflush")?;
        self.request("iflush", raw, 0)
    }

    /// Receives one message and returns its size.
    pub fn recv(&self, span: Span<'_>, tag: i32) -> Result<usize> {
        Ok(self.wait(wait(|| self.irecv(&[(span, tag)]))?)?.size())
    }

    /// Calls `closeRecv`. Its regions must be gone.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

impl Deref for SendComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

impl Deref for RecvComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

/// A receive's buffers as the parallel arrays of the C call.
#[derive(Default)]
struct Columns {
    starts: [*mut u8; MAX_RECVS],
    lens: [usize; MAX_RECVS],
    tags: [i32; MAX_RECVS],
    handles: [Opaque; MAX_RECVS],
}

impl Columns {
    #[inline]
    fn new<'a>(parts: impl ExactSizeIterator<Item = (Span<'a>, i32)>) -> Result<Self> {
        ensure!(parts.len() <= MAX_RECVS, "NCCL groups at most 8 buffers");
        let mut columns = Self::default();
        for (index, (span, tag)) in parts.enumerate() {
            columns.starts[index] = span.start;
            columns.lens[index] = span.len;
            columns.tags[index] = tag;
            columns.handles[index] = span.handle;
        }
        Ok(columns)
    }
}

/// Registered memory. Dropping it calls `deregMr`.
#[derive(Debug)]
pub struct Region {
    comm: Option<Arc<Open>>,
    buffer: Option<Buffer>,
    whole: Span<'static>,
}

impl Region {
    /// A part of it, to send from or receive into.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Span<'_> {
        let range = resolve(range, self.whole.len);
        Span {
            start: self.whole.start.wrapping_add(range.start),
            len: range.len(),
            ..self.whole
        }
    }

    /// The plugin's `mhandle`.
    pub fn raw(&self) -> Opaque {
        self.whole.handle
    }

    /// Calls `deregMr`.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some(comm) = self.comm.take() else {
            return Ok(());
        };
        // SAFETY: the comm is open, and this is the only deregistration.
        let code = unsafe { comm.context.table().dereg_mr(comm.raw, self.raw()) };
        // NCCL frees its buffers before it closes the comm.
        self.buffer = None;
        code.check("deregMr")
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// A range of a [`Region`].
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    handle: Opaque,
    region: PhantomData<&'a Region>,
}

// SAFETY: its pointers are only passed to the plugin, which takes them on any thread.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

/// An outstanding send, receive or flush. Dropping it tells the plugin nothing, like an abort.
#[derive(Debug)]
pub struct Request {
    comm: Opaque,
    raw: Opaque,
    count: usize,
}

// SAFETY: a request is not tied to a thread.
unsafe impl Send for Request {}

/// What `test` reported for a finished request.
#[derive(Clone, Copy, Debug)]
pub struct Done {
    sizes: [usize; MAX_RECVS],
    count: usize,
}

impl Done {
    /// The bytes moved, for each buffer.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes[..self.count]
    }

    /// The bytes moved for the first buffer.
    pub fn size(&self) -> usize {
        self.sizes[0]
    }
}
