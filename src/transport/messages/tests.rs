//! The adapter over a fabric in memory that shuffles, refuses and delays all that it may.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Mutex;

use super::*;
use crate::Error;
use crate::sys::lock;
use crate::transport::{Action, Operation};

#[derive(Clone, Copy)]
struct Posted {
    endpoint: u64,
    id: usize,
    tag: Option<u64>,
    address: usize,
    len: usize,
}

struct Air {
    random: fastrand::Rng,
    /// Each with its destination. As in shared memory, one outlives its sender's endpoint.
    sends: Vec<(u64, Posted, Vec<u8>)>,
    receives: Vec<Posted>,
    completions: Vec<(u64, Completion)>,
    opened: u64,
    can_cancel: bool,
    holds_tagged: bool,
}

#[derive(Clone)]
struct Shuffler(Arc<Mutex<Air>>, [Device; 1]);

struct End(Arc<Mutex<Air>>, u64);

impl Fabric for Shuffler {
    type Endpoint = End;
    type Region = ();

    fn name(&self) -> &'static str {
        "shuffler"
    }

    fn devices(&self) -> &[Device] {
        &self.1
    }

    fn open(&self, _: usize) -> Result<End> {
        let mut air = lock(&self.0);
        air.opened += 1;
        Ok(End(Arc::clone(&self.0), air.opened))
    }

    fn register(&self, _: usize, _: &Memory<'_>) -> Result<()> {
        Ok(())
    }
}

impl End {
    fn posted(&self, it: &Message<'_, ()>) -> Option<Posted> {
        let (
            endpoint,
            &Message {
                id,
                tag,
                address,
                len,
                ..
            },
        ) = (self.1, it);
        (lock(&self.0).random.u8(..8) > 0).then_some(Posted {
            endpoint,
            id,
            tag,
            address,
            len,
        })
    }
}

impl Endpoint for End {
    type Region = ();

    fn address(&self) -> Vec<u8> {
        vec![self.1 as u8]
    }

    fn add_peer(&mut self, address: &[u8], _: Option<&Peer>) -> Result<u64> {
        Ok(address[0].into())
    }

    unsafe fn send(&mut self, to: u64, message: &Message<'_, ()>) -> Result<bool> {
        let Some(send) = self.posted(message) else {
            return Ok(false);
        };
        let mut air = lock(&self.0);
        let expected = air
            .receives
            .iter()
            .any(|it| (it.endpoint, it.tag) == (to, send.tag));
        assert!(
            send.tag.is_none() || expected,
            "a large message came unasked"
        );
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(send.address as *const u8, send.len) };
        air.sends.push((to, send, bytes.into()));
        Ok(true)
    }

    unsafe fn receive(&mut self, message: &Message<'_, ()>) -> Result<bool> {
        let receive = self.posted(message);
        lock(&self.0).receives.extend(receive);
        Ok(receive.is_some())
    }

    fn cancel(&mut self, id: usize) {
        let mut air = lock(&self.0);
        if air.can_cancel {
            air.receives
                .retain(|it| (it.endpoint, it.id) != (self.1, id));
            air.completions
                .push((self.1, (id, Err(Error::remote("cancelled")))));
        }
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let air = &mut *lock(&self.0);
        air.random.shuffle(&mut air.sends);
        air.sends.retain(|(to, send, bytes)| {
            let fits = |it: &Posted| (it.endpoint, it.tag) == (*to, send.tag);
            let held = air.random.bool() || (air.holds_tagged && send.tag.is_some());
            let Some(at) = air
                .receives
                .iter()
                .position(fits)
                .filter(|_| *to == self.1 && !held)
            else {
                return true;
            };
            let receive = air.receives.swap_remove(at);
            assert!(send.len <= receive.len);
            // SAFETY: the promise of whoever posted the receive.
            unsafe { (receive.address as *mut u8).copy_from(bytes.as_ptr(), send.len) };
            let ends = [receive, *send].map(|it| (it.endpoint, (it.id, Ok(send.len))));
            air.completions.extend(ends);
            false
        });
        air.random.shuffle(&mut air.completions);
        let ours = air.completions.extract_if(.., |it| it.0 == self.1);
        completions.extend(ours.map(|it| it.1));
        Ok(())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.0).receives.retain(|it| it.endpoint != self.1);
    }
}

/// Two hosts.
struct Site {
    air: Arc<Mutex<Air>>,
    hosts: [Arc<dyn Transport>; 2],
}

type Ends = [Box<dyn Link>; 2];

struct Block(Vec<u8>, Arc<dyn Registration>);

impl Site {
    fn new(seed: u64) -> Self {
        let air = Arc::new(Mutex::new(Air {
            random: fastrand::Rng::with_seed(seed),
            sends: Vec::new(),
            receives: Vec::new(),
            completions: Vec::new(),
            opened: 0,
            can_cancel: true,
            holds_tagged: false,
        }));
        let fabric = Shuffler(Arc::clone(&air), [Device::new("air0", 0, 1)]);
        Self {
            air,
            hosts: [transport(fabric.clone()), transport(fabric)],
        }
    }

    fn link(&self) -> Ends {
        let mut ends = self
            .hosts
            .each_ref()
            .map(|host| host.link(0, &LinkOptions::default()).unwrap());
        let [first, second] = ends.each_ref().map(|end| end.address());
        ends[0].connect(&second).unwrap();
        ends[1].connect(&first).unwrap();
        ends
    }

    fn block(&self, host: usize, mut bytes: Vec<u8>) -> Block {
        let (address, len) = (bytes.as_mut_ptr() as usize, bytes.len());
        let memory = Memory {
            address,
            len,
            on_gpu: false,
            dmabuf: None,
            strict_order: false,
        };
        Block(
            bytes,
            self.hosts[host].register(0, &memory).unwrap().unwrap(),
        )
    }

    fn counter(&self, name: &str) -> u64 {
        let counters = self.hosts[1].counters();
        counters.iter().find(|it| it.name == name).unwrap().value
    }
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn write(link: &mut dyn Link, from: &Block, to: &Block) {
    let operation = Operation {
        action: Action::Write,
        local: &*from.1,
        local_address: from.0.as_ptr() as usize,
        remote_address: to.0.as_ptr() as u64,
        remote_key: to.1.remote_key(),
        len: from.0.len(),
    };
    // SAFETY: each test keeps its blocks registered for as long as they exist.
    assert!(unsafe { link.one_sided().unwrap().post(&operation) }.unwrap());
}

/// Sends `bytes` from the first end, and returns what reaches the second in so many `rounds`.
fn carry([from, to]: &mut Ends, bytes: &[u8], rounds: usize) -> Result<Vec<u8>> {
    let (mut sent, mut received, mut room) = (0, Vec::new(), [0; 30_001]);
    for _ in 0..rounds {
        sent += from.send(&[IoSlice::new(&bytes[sent..])])?;
        from.flush()?;
        from.progress()?;
        let len = to.recv(&mut [IoSliceMut::new(&mut room)])?;
        received.extend_from_slice(&room[..len]);
        if received.len() == bytes.len() {
            break;
        }
    }
    Ok(received)
}

#[test]
fn bytes_come_in_order_and_only_after_the_writes_before_them() {
    for seed in 0..20 {
        let site = Site::new(seed);
        let mut links = [site.link(), site.link()];
        let lens = [
            1,
            64 << 10,
            (64 << 10) + 1,
            300_000,
            if seed == 0 { 2 * MAX_TAGGED + 5 } else { 9 },
        ];
        let pair = |len| {
            [
                site.block(0, noise(len as u64, len)),
                site.block(1, vec![0; len]),
            ]
        };
        let blocks = [lens.map(pair), lens.map(pair)];
        for (ends, blocks) in links.iter_mut().zip(&blocks) {
            blocks
                .iter()
                .for_each(|[from, to]| write(&mut *ends[0], from, to));
            ends[0].flush().unwrap();
        }
        for (ends, blocks) in links.iter_mut().zip(&blocks) {
            assert_eq!(carry(ends, b"!", 1000).unwrap(), b"!");
            assert!(blocks.iter().all(|[from, to]| from.0 == to.0), "{seed}");
            let bytes = noise(seed, 700_000);
            assert!(carry(ends, &bytes, 1000).unwrap() == bytes, "{seed}");
            assert_eq!(ends[0].one_sided().unwrap().completed().unwrap(), 5);
        }
        assert_eq!(site.counter("endpoints_opened"), 1);
        assert!(site.counter("packets_out_of_order") > 0);
    }
}

/// A link with a large write that the fabric has at both ends, and holds back.
fn stuck(site: &Site) -> (Ends, [Block; 2]) {
    let mut ends = site.link();
    let blocks = [
        site.block(0, vec![1; 100_000]),
        site.block(1, vec![0; 100_000]),
    ];
    lock(&site.air).holds_tagged = true;
    write(&mut *ends[0], &blocks[0], &blocks[1]);
    assert_eq!(carry(&mut ends, b"!", 100).unwrap(), b"");
    assert!(lock(&site.air).sends.iter().any(|it| it.1.tag.is_some()));
    (ends, blocks)
}

#[test]
fn nothing_is_written_for_a_dropped_link_and_others_go_on_if_it_could_be_cancelled() {
    for can_cancel in [true, false] {
        let site = Site::new(1);
        lock(&site.air).can_cancel = can_cancel;
        let (mut other, (ends, blocks)) = (site.link(), stuck(&site));
        drop(ends);
        lock(&site.air).holds_tagged = false;
        assert_eq!(
            carry(&mut other, b"more", 100).is_ok_and(|it| it == b"more"),
            can_cancel
        );
        assert_eq!(carry(&mut site.link(), b"new", 100).unwrap(), b"new");
        assert!(blocks[1].0.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_write_whose_source_was_given_up_never_counts_as_arrived() {
    let site = Site::new(2);
    let (mut other, ([from, mut to], [source, target])) = (site.link(), stuck(&site));
    drop((from, source));
    assert!(other[0].flush().is_err(), "the fabric could still read it");
    lock(&site.air).holds_tagged = false;
    for _ in 0..100 {
        assert_eq!(to.recv(&mut [IoSliceMut::new(&mut [0])]).unwrap(), 0);
    }
    assert_eq!(target.0[0], 1);
}

#[test]
fn a_write_beyond_its_registration_fails_the_link() {
    for len in [100, 100_000] {
        let site = Site::new(3);
        let mut ends = site.link();
        let (from, to) = (site.block(0, vec![1; len]), site.block(1, vec![0; len - 1]));
        write(&mut *ends[0], &from, &to);
        let error = carry(&mut ends, b"!", 100).unwrap_err();
        assert!(error.to_string().contains("not registered"), "{error}");
        assert!(to.0.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn damaged_packets_cause_errors_and_no_panic() {
    let mut failures = 0;
    for seed in 0..300 {
        let (site, mut random) = (Site::new(seed), fastrand::Rng::with_seed(seed));
        let mut ends = site.link();
        let blocks = [50, 70_000].map(|len| [0, 1].map(|host| site.block(host, vec![0; len])));
        blocks
            .iter()
            .for_each(|[from, to]| write(&mut *ends[0], from, to));
        while lock(&site.air).sends.is_empty() {
            ends[0].flush().unwrap();
        }
        let mut air = lock(&site.air);
        let packet = &mut air.sends[0].2;
        // The last record is spared: another length there only makes this fabric assert.
        let at = random.usize(8..packet.len() - 24);
        packet[at] ^= 1 << random.u8(..8);
        drop(air);
        failures += usize::from(carry(&mut ends, b"!", 20).is_err());
    }
    assert!(failures > 30, "{failures}");
}
