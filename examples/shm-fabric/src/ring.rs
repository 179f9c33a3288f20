//! The hardware: a ring of bytes in memory that one reader and one writer have mapped.

use std::ffi::CString;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{process, ptr};

const PREFIX: &str = "shm-fabric-";

/// A word with a cache line to itself.
#[repr(align(128))]
struct Word(AtomicU64);

/// The start of the mapping. The counts are of bytes since the beginning.
#[repr(C)]
struct Header {
    written: Word,
    read: Word,
    closed: Word,
}

pub struct Ring {
    file: File,
    name: String,
    base: *mut Header,
    capacity: usize,
    /// This side's count. The copy in the header is only for the other side to read.
    position: u64,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// A new ring to read from. It has no path, so nothing is left if the process is killed.
    pub fn create(capacity: usize) -> io::Result<Self> {
        let name = format!("{PREFIX}{:016x}", RandomState::new().hash_one(()));
        let text = CString::new(name.as_str())?;
        // SAFETY: `text` is a C string, and a new descriptor has no other owner.
        let file = unsafe {
            match libc::memfd_create(text.as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        file.set_len((size_of::<Header>() + capacity) as u64)?;
        Self::map(file, name)
    }

    /// What [`open`](Self::open) needs: a process, its descriptor and the ring's random name.
    pub fn address(&self) -> String {
        format!("{} {} {}", process::id(), self.file.as_raw_fd(), self.name)
    }

    /// Another's ring, to write to. `address` came from the network, and may name nothing else.
    pub fn open(address: &str) -> io::Result<Self> {
        let number = |text: &str| text.parse::<u32>().map_err(|_| ErrorKind::InvalidInput);
        let [process, descriptor, name] = address.split(' ').collect::<Vec<_>>()[..] else {
            return Err(ErrorKind::InvalidInput.into());
        };
        let path = format!("/proc/{}/fd/{}", number(process)?, number(descriptor)?);
        let check = |path: &str| match fs::read_link(path)?.to_str() {
            Some(target)
                if name.starts_with(PREFIX) && target == format!("/memfd:{name} (deleted)") =>
            {
                Ok(())
            }
            _ => Err(io::Error::from(ErrorKind::NotFound)),
        };
        check(&path)?;
        let file = File::options().read(true).write(true).open(&path)?;
        // The owner may have closed it in between, and opened something else.
        check(&format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Self::map(file, name.into())
    }

    fn map(file: File, name: String) -> io::Result<Self> {
        let len = file.metadata()?.len() as usize;
        if len <= size_of::<Header>() {
            return Err(ErrorKind::InvalidData.into());
        }
        let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: a new mapping affects no other memory.
        let base = unsafe {
            libc::mmap(
                ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                descriptor,
                0,
            )
        };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            file,
            name,
            base: base.cast(),
            capacity: len - size_of::<Header>(),
            position: 0,
        })
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, which holds only atomics.
        unsafe { &*self.base }
    }

    /// Copies as much of `parts` as there is room for.
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> Result<usize, &'static str> {
        if self.header().closed.0.load(Acquire) != 0 {
            return Err("the peer closed its ring");
        }
        let (start, read) = (self.position, self.header().read.0.load(Acquire));
        let end = start + (self.capacity - self.distance(read, start)?) as u64;
        for part in parts {
            self.advance(part.len(), end, |ring, offset, len| {
                // SAFETY: both ranges are in bounds, and the reader is done with this one.
                unsafe { ring.copy_from_nonoverlapping(part[offset..].as_ptr(), len) }
            });
        }
        self.header().written.0.store(self.position, Release);
        Ok((self.position - start) as usize)
    }

    /// Fills `parts` with what has arrived.
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize, &'static str> {
        // In this order, so that what was written before a close is still read.
        let closed = self.header().closed.0.load(Acquire) != 0;
        let (start, end) = (self.position, self.header().written.0.load(Acquire));
        if self.distance(start, end)? == 0 {
            return if closed {
                Err("the peer closed its ring")
            } else {
                Ok(0)
            };
        }
        for part in parts {
            self.advance(part.len(), end, |ring, offset, len| {
                // SAFETY: both ranges are in bounds, and the writer is done with this one.
                unsafe { ring.copy_to_nonoverlapping(part[offset..].as_mut_ptr(), len) }
            });
        }
        self.header().read.0.store(self.position, Release);
        Ok((self.position - start) as usize)
    }

    /// The bytes in the ring. One of the two counts is the peer's, so it is checked.
    fn distance(&self, read: u64, written: u64) -> Result<usize, &'static str> {
        let distance = written.wrapping_sub(read) as usize;
        (distance <= self.capacity)
            .then_some(distance)
            .ok_or("the ring is corrupt")
    }

    /// Moves on by `wanted` bytes, but not past `end`. `copy` gets each unbroken stretch: its
    /// place in the ring, its offset in the `wanted` bytes, and its length.
    fn advance(&mut self, wanted: usize, end: u64, mut copy: impl FnMut(*mut u8, usize, usize)) {
        let (total, mut done) = (wanted.min((end - self.position) as usize), 0);
        while done < total {
            let index = self.position as usize % self.capacity;
            let len = (total - done).min(self.capacity - index);
            copy(
                self.base.wrapping_add(1).cast::<u8>().wrapping_add(index),
                done,
                len,
            );
            self.position += len as u64;
            done += len;
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.header().closed.0.store(1, Release);
        // SAFETY: this is the mapping that `map` made, and nothing refers to it any more.
        unsafe { libc::munmap(self.base.cast(), size_of::<Header>() + self.capacity) };
    }
}
