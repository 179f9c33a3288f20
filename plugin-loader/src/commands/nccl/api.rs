//! NCCL's public interface, as of release 2.18.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow, bail};

use super::cuda::Stream;
use super::library::functions;

type Handle = *mut c_void;

const SUM: c_int = 0;
const MAX: c_int = 2;
const NO_COLOUR: c_int = -1;

#[repr(C)]
struct UniqueId([u8; 128]);

functions!(Functions {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
    ncclCommSplit(Handle, c_int, c_int, *mut Handle, Handle) -> c_int;
    ncclCommCount(Handle, *mut c_int) -> c_int;
    ncclCommUserRank(Handle, *mut c_int) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(u64, u64, usize, Element, c_int, Handle, Handle) -> c_int;
    ncclBroadcast(u64, u64, usize, Element, c_int, Handle, Handle) -> c_int;
    ncclReduce(u64, u64, usize, Element, c_int, c_int, Handle, Handle) -> c_int;
    ncclAllGather(u64, u64, usize, Element, Handle, Handle) -> c_int;
    ncclReduceScatter(u64, u64, usize, Element, c_int, Handle, Handle) -> c_int;
    ncclSend(u64, usize, Element, c_int, Handle, Handle) -> c_int;
    ncclRecv(u64, usize, Element, c_int, Handle, Handle) -> c_int;
});

/// Calls NCCL, and names the function if it fails.
macro_rules! call {
    ($nccl:expr, $name:ident($($argument:expr),*)) => {
        $nccl.check(stringify!($name), ($nccl.0.$name)($($argument),*))
    };
}

/// The types that are sent, by their numbers in `ncclDataType_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Element {
    Uint32 = 3,
    Float = 7,
    Double = 8,
}

impl Element {
    /// In bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Uint32 | Self::Float => 4,
            Self::Double => 8,
        }
    }
}

/// What ranks do together. Reductions are sums, and the root is the last rank.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    /// Each rank sends to the next.
    SendReceive,
    AllToAll,
}

/// One loaded copy of NCCL.
#[derive(Clone, Copy)]
pub struct Nccl(&'static Functions);

impl Nccl {
    /// Loads the library, for good.
    pub fn load(path: &Path) -> Result<Self> {
        let functions = Functions::load(path).map_err(|error| {
            let path = path.display();
            anyhow!("{path} is not NCCL 2.18 or later ({error}); give another with --nccl")
        });
        functions.map(Self)
    }

    /// Such as `2.28.9`.
    pub fn version(self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, ncclGetVersion(&mut code)) }?;
        let (major, minor, patch) = (code / 10000, code / 100 % 100, code % 100);
        Ok(format!("{major}.{minor}.{patch}"))
    }

    /// The 128 bytes that name a new communicator.
    pub fn unique_id(self) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a live id.
        unsafe { call!(self, ncclGetUniqueId(&mut id)) }?;
        Ok(id.0.into())
    }

    /// Joins the communicator named `id`, and returns when all its ranks have.
    pub fn join(self, id: &[u8], rank: usize, size: usize) -> Result<Comm> {
        let id = UniqueId(id.try_into().context("a unique id has 128 bytes")?);
        let (mut handle, rank, size) = (null_mut(), rank as c_int, size as c_int);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(self, ncclCommInitRank(&mut handle, size, id, rank)) }?;
        Comm::new(self, handle)
    }

    /// Makes the calls in `body` start together.
    pub fn group(self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: takes no arguments.
        unsafe { call!(self, ncclGroupStart()) }?;
        let outcome = body();
        // SAFETY: ends the group that was started above.
        outcome.and(unsafe { call!(self, ncclGroupEnd()) })
    }

    fn check(self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any code.
        let text = unsafe { CStr::from_ptr((self.0.ncclGetErrorString)(code)) };
        bail!("{function}: {}", text.to_string_lossy())
    }
}

/// A communicator. Dropping it leaks it, since destroying one that has failed may never return.
pub struct Comm {
    nccl: Nccl,
    handle: Handle,
    /// This rank's number in it.
    pub rank: usize,
    /// How many ranks it has.
    pub size: usize,
}

impl Comm {
    fn new(nccl: Nccl, handle: Handle) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: NCCL has just returned `handle`.
        unsafe {
            call!(nccl, ncclCommUserRank(handle, &mut rank))?;
            call!(nccl, ncclCommCount(handle, &mut size))?;
        }
        Ok(Self {
            nccl,
            handle,
            rank: rank as usize,
            size: size as usize,
        })
    }

    /// A communicator of the ranks that `take_part`, in reverse order.
    pub fn split(&self, take_part: bool) -> Result<Option<Self>> {
        let colour = if take_part { 0 } else { NO_COLOUR };
        let (nccl, key, mut new) = (self.nccl, (self.size - self.rank) as c_int, null_mut());
        // SAFETY: the communicator is live, and the configuration may be null.
        unsafe {
            call!(
                nccl,
                ncclCommSplit(self.handle, colour, key, &mut new, null_mut())
            )
        }?;
        take_part.then(|| Self::new(nccl, new)).transpose()
    }

    /// Queues `operation` from and to GPU addresses. `count` is the elements in one rank's share.
    /// With `largest`, an all-reduce takes the maximum instead of the sum.
    pub fn launch(
        &self,
        operation: Operation,
        (from, to): (u64, u64),
        count: usize,
        (kind, largest): (Element, bool),
        stream: Stream,
    ) -> Result<()> {
        let (nccl, comm, stream) = (self.nccl, self.handle, stream.handle);
        let (rank, size) = (self.rank as c_int, self.size as c_int);
        let root = size - 1;
        let exchange = |offset: u64, target, source| {
            // SAFETY: the communicator and stream are live, and no host memory is involved.
            unsafe {
                call!(
                    nccl,
                    ncclSend(from + offset, count, kind, target, comm, stream)
                )?;
                call!(
                    nccl,
                    ncclRecv(to + offset, count, kind, source, comm, stream)
                )
            }
        };
        let share = (count * kind.size()) as u64;
        // SAFETY: as above.
        unsafe {
            match operation {
                Operation::AllReduce => {
                    let how = if largest { MAX } else { SUM };
                    call!(
                        nccl,
                        ncclAllReduce(from, to, count, kind, how, comm, stream)
                    )
                }
                Operation::Broadcast => {
                    call!(
                        nccl,
                        ncclBroadcast(from, to, count, kind, root, comm, stream)
                    )
                }
                Operation::Reduce => {
                    call!(
                        nccl,
                        ncclReduce(from, to, count, kind, SUM, root, comm, stream)
                    )
                }
                Operation::AllGather => {
                    call!(nccl, ncclAllGather(from, to, count, kind, comm, stream))
                }
                Operation::ReduceScatter => {
                    call!(
                        nccl,
                        ncclReduceScatter(from, to, count, kind, SUM, comm, stream)
                    )
                }
                Operation::SendReceive => {
                    nccl.group(|| exchange(0, (rank + 1) % size, (rank + size - 1) % size))
                }
                Operation::AllToAll => nccl.group(|| {
                    (0..size).try_for_each(|peer| exchange(peer as u64 * share, peer, peer))
                }),
            }
        }
    }

    /// Fails if the network has.
    pub fn check(&self) -> Result<()> {
        let mut code = 0;
        // SAFETY: the communicator is live.
        unsafe { call!(self.nccl, ncclCommGetAsyncError(self.handle, &mut code)) }?;
        self.nccl.check("the communicator failed", code)
    }

    /// Ends it in good order.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: `self` is consumed, so the handle is not used again.
        unsafe { call!(self.nccl, ncclCommDestroy(self.handle)) }
    }

    /// Ends it, and whatever it is doing.
    pub fn abort(self) -> Result<()> {
        // SAFETY: `self` is consumed, so the handle is not used again.
        unsafe { call!(self.nccl, ncclCommAbort(self.handle)) }
    }
}
