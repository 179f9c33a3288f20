//! Asynchronous copies on one stream, counted as they complete.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use super::driver::{self, Handle, Rows, call};
use super::gpu::Gpu;
use super::lock;
use super::pool::Block;
use crate::memory::LINE;
use crate::{Error, ErrorKind, Result};

/// How long a caller that must wait for a copy does so.
const PATIENCE: Duration = Duration::from_secs(30);
/// Bytes after which an event is recorded at once, so that the next stage can start on them.
const MARK_EVERY: usize = 128 << 10;
/// An event costs as much as a small copy. So copies that nobody asks about share one, which
/// only frees their blocks, up to this many and for this long.
const UNASKED: (Ticket, Duration) = (32, Duration::from_micros(500));

/// The driver gives short uploads to the compute engine, where those of a private context wait
/// milliseconds for a time slice. It leaves longer ones, and any of two rows, to a copy engine.
const SHORT_UPLOAD: usize = 64 << 10;

/// The number of a copy in its [`Queue`], from 1.
pub type Ticket = u64;

/// Copies that complete in the order in which they were started.
pub struct Queue {
    gpu: &'static Gpu,
    stream: Handle,
    /// Its last upload left the stream on a copy engine.
    on_copy_engine: bool,
    started: Ticket,
    finished: Ticket,
    /// Bytes started since the last event. One event covers a run of small copies.
    unmarked: usize,
    /// The last copy before that event, and when the next one was started.
    marked: (Ticket, Instant),
    /// The latest copy that somebody has asked about.
    asked: Cell<Ticket>,
    marks: VecDeque<(Ticket, Handle)>,
    held: VecDeque<(Ticket, Block)>,
}

impl Queue {
    pub(super) fn new(gpu: &'static Gpu, stream: Handle) -> Self {
        Self {
            gpu,
            stream,
            on_copy_engine: false,
            started: 0,
            finished: 0,
            unmarked: 0,
            marked: (0, Instant::now()),
            asked: Cell::new(0),
            marks: VecDeque::new(),
            held: VecDeque::new(),
        }
    }

    /// Starts to copy from the GPU.
    ///
    /// # Safety
    /// Both ranges must stay valid, and the pinned one untouched, until the copy has finished.
    pub unsafe fn download(&mut self, gpu: usize, pinned: usize, len: usize) -> Result<Ticket> {
        let (driver, stream) = (self.gpu.driver, self.stream);
        // SAFETY: the caller vouches for the ranges.
        self.start(len, || unsafe {
            call!(
                driver,
                cuMemcpyDtoHAsync_v2(pinned as *mut _, gpu as u64, len, stream)
            )
        })
    }

    /// Starts to copy to the GPU. An aligned word arrives in one piece, behind all earlier copies.
    ///
    /// # Safety
    /// As for [`Self::download`]. The pinned bytes may be overwritten.
    pub unsafe fn upload(&mut self, pinned: usize, gpu: usize, len: usize) -> Result<Ticket> {
        let (driver, stream) = (self.gpu.driver, self.stream);
        let writes = (driver.cuStreamWriteValue32_v2).zip(driver.cuStreamWriteValue64_v2);
        let on_copy_engine = mem::replace(&mut self.on_copy_engine, len > 1);
        let is_word = matches!(len, 4 | 8) && gpu.is_multiple_of(len);
        if let Some((write32, write64)) = writes.filter(|_| is_word) {
            let mut word = [0; 8];
            // SAFETY: the caller vouches for the ranges.
            return unsafe {
                ptr::copy_nonoverlapping(pinned as *const u8, word.as_mut_ptr(), len);
                let word = u64::from_le_bytes(word);
                // Stream writes wait for time slices too, until the stream has used a copy engine.
                if !on_copy_engine {
                    self.download(gpu, pinned, len)?;
                }
                self.start(len, || {
                    let code = match len {
                        4 => write32(stream, gpu as u64, word as u32, 0),
                        _ => write64(stream, gpu as u64, word, 0),
                    };
                    driver.check("cuStreamWriteValue", code)
                })
            };
        }
        // SAFETY: the caller vouches for the ranges.
        self.start(len, || unsafe {
            let rows = |skip, width| {
                let rows = Rows::two(pinned + skip, gpu + skip, width);
                call!(driver, cuMemcpy2DAsync_v2(&rows, stream))
            };
            match (len, writes) {
                (2..SHORT_UPLOAD, Some(_)) if len.is_multiple_of(2) => rows(0, len / 2),
                (2..SHORT_UPLOAD, Some(_)) => rows(0, len / 2).and_then(|()| rows(len - 2, 1)),
                _ => call!(
                    driver,
                    cuMemcpyHtoDAsync_v2(gpu as u64, pinned as *const _, len, stream)
                ),
            }
        })
    }

    /// Like [`Self::upload`], for a kernel that takes each line once it sees the line's last word.
    /// A copy writes in any order, so those words have a copy of their own behind the rest.
    ///
    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn upload_lines(&mut self, pinned: usize, gpu: usize, len: usize) -> Result<Ticket> {
        let (driver, stream) = (self.gpu.driver, self.stream);
        let head = (gpu.next_multiple_of(LINE) - gpu).min(len);
        let lines = (len - head) / LINE;
        let tail = head + lines * LINE;
        // SAFETY: all copies lie within the caller's ranges.
        unsafe {
            for (at, width) in [(head, LINE - 8), (head + LINE - 8, 8)] {
                let column = Rows::column(pinned + at, gpu + at, (width, LINE), lines);
                match lines {
                    1 => self.upload(pinned + at, gpu + at, width),
                    _ => self.start(width * lines, || {
                        call!(driver, cuMemcpy2DAsync_v2(&column, stream))
                    }),
                }?;
            }
            // Only LL has parts of lines, and each of its words holds its own flag.
            self.upload(pinned, gpu, head)?;
            self.upload(pinned + tail, gpu + tail, len - tail)
        }
    }

    fn start(&mut self, len: usize, copy: impl FnOnce() -> Result<()>) -> Result<Ticket> {
        if len > 0 {
            self.gpu.driver.within(self.gpu.context, copy)?;
            if self.unmarked == 0 {
                self.marked = (self.started, Instant::now());
            }
            self.started += 1;
            self.unmarked += len;
        }
        if self.unmarked >= MARK_EVERY {
            self.mark()?;
        }
        Ok(self.started)
    }

    /// Keeps `block` from its pool until the copies started so far have finished.
    pub fn hold(&mut self, block: Block) {
        if !self.is_idle() {
            self.held.push_back((self.started, block));
        }
    }

    /// The latest copy started.
    pub fn started(&self) -> Ticket {
        self.started
    }

    /// The latest copy that [`Self::poll`] has seen finish.
    pub fn finished(&self) -> Ticket {
        self.finished
    }

    /// Whether [`Self::poll`] has seen that copy finish. Asking makes it look sooner.
    pub fn has_finished(&self, ticket: Ticket) -> bool {
        self.asked.set(self.asked.get().max(ticket));
        ticket <= self.finished
    }

    /// Whether the download `ticket` has filled `block`.
    pub fn has_filled(&self, block: &Block, ticket: Ticket) -> bool {
        match block.has_arrived() {
            Some(arrived) => arrived || ticket <= self.finished,
            None => self.has_finished(ticket),
        }
    }

    /// Whether it has seen all of them finish.
    pub fn is_idle(&self) -> bool {
        self.finished == self.started
    }

    fn mark(&mut self) -> Result<()> {
        let driver = self.gpu.driver;
        let spare = lock(&self.gpu.spare_events).pop();
        let mut event = spare.unwrap_or_default();
        // SAFETY: the handles belong to this context.
        driver.within(self.gpu.context, || unsafe {
            if spare.is_none() {
                call!(
                    driver,
                    cuEventCreate(&mut event, driver::EVENT_DISABLE_TIMING)
                )?;
            }
            call!(driver, cuEventRecord(event, self.stream))
        })?;
        self.marks.push_back((self.started, event));
        self.unmarked = 0;
        Ok(())
    }

    /// Records an event behind the copies that have none, if it is time to.
    pub fn mark_if_due(&mut self) -> Result<()> {
        let (marked, since) = self.marked;
        if self.unmarked > 0
            && (self.asked.get() > marked
                || self.started - marked >= UNASKED.0
                || since.elapsed() > UNASKED.1)
        {
            self.mark()?;
        }
        Ok(())
    }

    /// Finds out which copies have finished. It makes no call while the queue is idle.
    pub fn poll(&mut self) -> Result<()> {
        self.mark_if_due()?;
        let driver = self.gpu.driver;
        while let Some(&(ticket, event)) = self.marks.front() {
            // SAFETY: the event belongs to this context.
            let query = || Ok(unsafe { (driver.cuEventQuery)(event) });
            match driver.within(self.gpu.context, query)? {
                driver::NOT_READY => break,
                code => driver.check("a copy to or from the GPU", code)?,
            }
            self.finished = ticket;
            self.marks.pop_front();
            lock(&self.gpu.spare_events).push(event);
        }
        while self
            .held
            .front()
            .is_some_and(|held| held.0 <= self.finished)
        {
            self.held.pop_front();
        }
        Ok(())
    }

    /// Waits for every copy started so far.
    pub fn drain(&mut self) -> Result<()> {
        let start = Instant::now();
        self.asked.set(self.started);
        loop {
            self.poll()?;
            if self.is_idle() {
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                return Err(Error::new(ErrorKind::System, super::stuck(PATIENCE)));
            }
            thread::yield_now();
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The copy engine may still use them.
        self.held.drain(..).for_each(mem::forget);
    }
}
