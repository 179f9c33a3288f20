//! Callers' buffers for the simulation and the fuzzers, and the checks on what may touch them and when.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use crate::Result;
use crate::budget::Budget;
use crate::memory::{Buffer, Region};
use crate::protocol::LINE;
use crate::protocol::hostile::Pipe;
use crate::transport::{Device, Link, LinkOptions, Memory, Registration, Transport};

pub const LARGEST: usize = 5 << 20;
pub const DEVICES: usize = 3;
/// No message holds either of these bytes.
const BLANK: u8 = 0;
const REUSED: u8 = 0xff;

static BLANKS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![BLANK; LARGEST + 4 * LINE]);
static REUSES: LazyLock<Vec<u8>> = LazyLock::new(|| vec![REUSED; LARGEST + 4 * LINE]);
pub static FABRIC: LazyLock<Arc<dyn Transport>> = LazyLock::new(|| {
    let device = |index| Device::new(format!("sim{index}"), 0, 0);
    Arc::new(Fabric((0..DEVICES).map(device).collect()))
});

/// Hands out keys that are right for one device and one buffer only.
struct Fabric(Vec<Device>);
struct Key(u64);

pub fn key(device: usize, address: usize) -> u64 {
    (address * DEVICES + device) as u64
}

impl Transport for Fabric {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn devices(&self) -> &[Device] {
        &self.0
    }

    fn link(&self, _: usize, _: &LinkOptions) -> Result<Box<dyn Link>> {
        let echo = Pipe::default();
        echo.feed(&BLANKS[..16 << 10]);
        Ok(Box::new(echo))
    }

    /// The last device cannot take half of all buffers.
    fn register(
        &self,
        device: usize,
        memory: &Memory<'_>,
    ) -> Result<Option<Arc<dyn Registration>>> {
        let taken = device + 1 < DEVICES || memory.len.is_multiple_of(2);
        Ok(taken.then(|| Arc::new(Key(key(device, memory.address))) as _))
    }
}

impl Registration for Key {
    fn remote_key(&self) -> u64 {
        self.0
    }
}

/// The buffers that the protocol has been given and has not given back: where each ends.
#[derive(Default)]
pub struct Ledger {
    ends: BTreeMap<usize, usize>,
    /// The blocks that these have handed out may be touched too.
    pub(crate) budgets: Vec<Budget>,
}

impl Ledger {
    /// A piece or a write is about to land here. Returns the start of its buffer.
    pub fn check_landing(&self, address: usize, len: usize) -> usize {
        let buffer = self.holder(address..address + len);
        assert_eq!((address - buffer) % LINE, 0, "a piece began inside a line");
        buffer
    }

    /// The start of the lent buffer that holds `range`.
    #[track_caller]
    pub fn holder(&self, range: Range<usize>) -> usize {
        let nearest = self.ends.range(..=range.start).next_back();
        let holder = nearest.filter(|&(_, &end)| range.end <= end);
        let block = || self.budgets.iter().find_map(|it| it.holder(range.clone()));
        (holder.map(|(&start, _)| start).or_else(block))
            .expect("memory was touched that no open request holds")
    }
}

/// One buffer, between guard bytes.
pub struct Block {
    bytes: Vec<u8>,
    start: usize,
    len: usize,
    pub region: Arc<Region>,
    /// Whether requests name the region.
    registered: bool,
}

impl Block {
    pub fn new(len: usize, content: &[u8], registered: bool) -> Self {
        let mut bytes = vec![BLANK; len + 3 * LINE];
        let start = LINE + bytes.as_ptr().align_offset(LINE);
        bytes[start..][..content.len()].copy_from_slice(content);
        let memory = Memory {
            address: bytes.as_mut_ptr() as usize + start,
            len,
            on_gpu: false,
            dmabuf: None,
            strict_order: false,
        };
        let region = Region::new(
            &memory,
            Some(&FABRIC),
            &[],
            (&Default::default(), &crate::events::Log::silent()),
        )
        .unwrap();
        Self {
            bytes,
            start,
            len,
            region,
            registered,
        }
    }

    fn address(&self) -> usize {
        self.bytes.as_ptr() as usize + self.start
    }

    pub fn buffer(&self) -> Buffer<'_> {
        Buffer {
            address: self.address(),
            len: self.len,
            region: self.registered.then_some(&self.region),
        }
    }

    pub fn lend(&self, ledger: &mut Ledger) {
        ledger
            .ends
            .insert(self.address(), self.address() + self.len);
    }

    /// Its owner has it back, and overwrites it at once.
    pub fn reuse(&mut self, ledger: &mut Ledger) {
        ledger.ends.remove(&self.address());
        let len = self.bytes.len();
        self.bytes.copy_from_slice(&REUSES[..len]);
    }

    pub fn check_untouched_since_reuse(&self) {
        assert!(
            self.bytes == REUSES[..self.bytes.len()],
            "a buffer was written after it was given back"
        );
        assert_eq!(
            Arc::strong_count(&self.region),
            1,
            "a region was never let go"
        );
    }

    /// What has landed so far, once nothing is known to lie outside `size` bytes.
    fn landed(&self, size: usize) -> &[u8] {
        let (before, rest) = self.bytes.split_at(self.start);
        let (landed, after) = rest.split_at(size.min(self.len));
        let blank = |bytes: &[u8]| *bytes == BLANKS[..bytes.len()];
        assert!(
            blank(before) && blank(after),
            "bytes were written outside the message"
        );
        landed
    }

    pub fn check_guards(&self) {
        self.landed(self.len);
    }

    pub fn check_holds(&self, message: &[u8]) {
        assert!(
            self.landed(message.len()) == message,
            "a message arrived damaged, twice or out of order"
        );
    }

    /// Looks as a GPU kernel would: each line holds a beginning of its bytes and nothing else.
    pub fn check_lines(&self, message: &[u8]) {
        let landed = self.landed(message.len());
        for (run, due) in landed.chunks(16 * LINE).zip(message.chunks(16 * LINE)) {
            if run == due || *run == BLANKS[..run.len()] {
                continue;
            }
            for (line, due) in run.chunks(LINE).zip(due.chunks(LINE)) {
                let filled = line.partition_point(|&byte| byte != BLANK);
                let (front, back) = line.split_at(filled);
                assert!(
                    *front == due[..filled] && *back == BLANKS[..back.len()],
                    "a line was filled out of order, or with wrong bytes"
                );
            }
        }
    }
}
