//! Connections in memory, which move bytes only when told to and fail in every way that a link may.

use std::collections::{BTreeMap, VecDeque};
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

use crate::protocol::blocks::{DEVICES, Ledger, key};
use crate::sys::lock;
use crate::transport::{Action, Link, OneSided, Operation};
use crate::{Error, Result};

/// How often each thing worth testing has happened.
pub type Tally = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    /// This end fails at once. The other learns when it is dropped.
    Reset(usize),
    /// Likewise, but in its next `send`, whose bytes go out all the same.
    FailSend(usize),
    /// Nothing moves for so many ticks.
    Stall(u64),
    /// Bytes move, but no write completes before the connection stalls for good.
    LoseCompletions,
}

enum Item {
    Copied(Vec<u8>),
    /// Read only when the other end takes it, as spliced pages are.
    Lent(usize),
    Write {
        from: usize,
        to: usize,
        key: u64,
        label: Option<u32>,
    },
    /// What is left of a labelled write once it has landed. It has no bytes.
    Arrival(u32, usize),
}

/// What one end has sent. Each item has the part of it that is left.
#[derive(Default)]
struct Flow {
    items: VecDeque<(Item, Range<usize>)>,
    /// Bytes at the front that can be read, and bytes behind them, those of writes included.
    arrived: usize,
    travelling: usize,
    /// The last so many are still in the link, until it is flushed.
    unflushed: usize,
    posted: u64,
    landed: u64,
    completed: u64,
    /// The other end has been told that no more will come.
    ended: bool,
}

impl Flow {
    fn is_at_arrival(&self) -> bool {
        matches!(self.items.front(), Some((Item::Arrival(..), _)))
    }
}

#[derive(Default)]
struct Wire {
    flows: [Flow; 2],
    dropped: [bool; 2],
    reset: [bool; 2],
    fails_send: [bool; 2],
    reset_at: Option<u64>,
    stall: Range<u64>,
    /// Strikes after so many more bytes.
    fuse: Option<(usize, Damage)>,
    loses_completions: bool,
    /// The device at each end, if it can write directly.
    devices: Option<[usize; 2]>,
    /// The first bytes from the dialler.
    tape: Vec<u8>,
}

pub struct Network {
    pub now: u64,
    pub ledger: Ledger,
    pub tally: Tally,
    rng: Rng,
    wires: Vec<Wire>,
    live: Vec<usize>,
    /// What a link holds at most, and so about what it moves in a tick.
    room: usize,
    /// Whether links keep bytes back until a later flush.
    buffering: bool,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Network>>);

impl Shared {
    pub fn new(mut rng: Rng, room: usize) -> Self {
        let (ledger, tally, wires, live) = Default::default();
        let buffering = rng.u8(..4) == 0;
        Self(Arc::new(Mutex::new(Network {
            now: 0,
            ledger,
            tally,
            rng,
            wires,
            live,
            room,
            buffering,
        })))
    }

    pub fn get(&self) -> MutexGuard<'_, Network> {
        lock(&self.0)
    }

    pub fn count(&self, what: &'static str) {
        self.get().count(what);
    }

    /// One end of a wire. The dialler's is 0.
    pub fn plug(&self, wire: usize, side: usize) -> Box<dyn Link> {
        Box::new(Plug {
            network: self.clone(),
            wire,
            side,
        })
    }
}

impl Network {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn lay(&mut self, one_sided: bool) -> usize {
        let devices = one_sided.then(|| [(); 2].map(|()| self.rng.usize(..DEVICES)));
        self.live.push(self.wires.len());
        self.wires.push(Wire {
            devices,
            ..Wire::default()
        });
        self.wires.len() - 1
    }

    pub fn device(&self, wire: usize, side: usize) -> usize {
        self.wires[wire].devices.map_or(0, |devices| devices[side])
    }

    pub fn silent_for(&self, wire: usize) -> u64 {
        let Wire {
            stall, reset_at, ..
        } = &self.wires[wire];
        if stall.contains(&self.now) {
            self.now - stall.start
        } else {
            reset_at.map_or(0, |then| self.now - then)
        }
    }

    /// What some dialler has said, for an eavesdropper to say again.
    pub fn recording(&mut self) -> Vec<u8> {
        self.rng
            .choice(&self.wires)
            .map_or(Vec::new(), |wire| wire.tape.clone())
    }

    /// Damages some connection, now or at a random byte to come. Returns whether there was one.
    pub fn harm(&mut self) -> bool {
        let Some(&id) = self.rng.choice(&self.live) else {
            return false;
        };
        let damage = match self.rng.u8(..6) {
            0 if self.wires[id].devices.is_some() => Damage::LoseCompletions,
            1 if self.rng.bool() => Damage::FailSend(self.rng.usize(..2)),
            0..3 => Damage::Reset(self.rng.usize(..2)),
            3 => Damage::Stall(u64::MAX),
            _ => Damage::Stall(self.rng.u64(2..30)),
        };
        let flows = &self.wires[id].flows;
        match flows[0].travelling + flows[1].travelling {
            0 => self.strike(id, damage),
            bytes => self.wires[id].fuse = Some((self.rng.usize(..bytes), damage)),
        }
        true
    }

    fn strike(&mut self, id: usize, damage: Damage) {
        let wire = &mut self.wires[id];
        let what = match damage {
            Damage::Reset(side) => {
                (wire.reset[side], wire.reset_at) = (true, Some(self.now));
                "resets"
            }
            Damage::FailSend(side) => return wire.fails_send[side] = true,
            Damage::Stall(ticks) => {
                wire.stall = self.now..self.now.saturating_add(ticks).max(wire.stall.end);
                "stalls"
            }
            Damage::LoseCompletions => {
                wire.loses_completions = true;
                wire.stall = self.now + self.rng.u64(1..6)..u64::MAX;
                "links that lost their completions"
            }
        };
        self.count(what);
    }

    /// Advances the clock, and with it some bytes of each connection.
    pub fn tick(&mut self) {
        self.now += 1;
        self.live.retain(|&id| self.wires[id].dropped != [true; 2]);
        for index in 0..self.live.len() {
            let id = self.live[index];
            for side in [0, 1] {
                let wire = &self.wires[id];
                let flow = &wire.flows[side];
                let idle = flow.travelling == 0
                    && flow.completed == flow.landed
                    && flow.ended == wire.dropped[side];
                if !idle && !wire.stall.contains(&self.now) && self.rng.u8(..8) > 0 {
                    self.carry(id, side);
                }
            }
        }
    }

    fn carry(&mut self, id: usize, side: usize) {
        let wire = &mut self.wires[id];
        let flow = &mut wire.flows[side];
        if !wire.loses_completions && self.rng.bool() {
            flow.completed = flow.landed;
        }
        // Nothing reaches memory through a link that has been dropped.
        if wire.reset != [false; 2]
            || wire.dropped[1 - side]
            || (wire.dropped[side] && wire.devices.is_some())
        {
            flow.ended = wire.dropped[side];
            return;
        }
        let mut budget = some(&mut self.rng, flow.travelling - flow.unflushed);
        if let Some((bytes, _)) = &mut wire.fuse {
            budget = budget.min(*bytes);
            *bytes -= budget;
        }
        flow.travelling -= budget;
        let (mut index, mut skip) = (0, flow.arrived);
        while budget > 0 {
            let (item, left) = &mut flow.items[index];
            if let Item::Write {
                from,
                to,
                key: given,
                label,
            } = *item
            {
                let (start, len) = (left.start, budget.min(left.len()));
                self.ledger.holder(from + start..from + start + len);
                let buffer = self.ledger.check_landing(to, left.end);
                assert_eq!(
                    given,
                    key(wire.devices.unwrap()[1 - side], buffer),
                    "a write had another device's key"
                );
                // SAFETY: the ledger has both ranges, in different buffers.
                unsafe {
                    std::ptr::copy_nonoverlapping(
                        (from + start) as *const u8,
                        (to + start) as *mut u8,
                        len,
                    )
                };
                (left.start, budget) = (start + len, budget - len);
                if left.start == left.end {
                    let size = left.end;
                    flow.items.remove(index);
                    if let Some(label) = label {
                        flow.items.insert(index, (Item::Arrival(label, size), 0..0));
                        index += 1;
                    }
                    flow.landed += 1;
                }
            } else {
                let known = skip.min(left.len());
                let len = budget.min(left.len() - known);
                (skip, budget, index) = (skip - known, budget - len, index + 1);
                flow.arrived += len;
            }
        }
        flow.ended = wire.dropped[side] && flow.travelling == flow.unflushed;
        if let Some((_, damage)) = wire.fuse.take_if(|fuse| fuse.0 == 0) {
            self.count("cuts in mid-stream");
            self.strike(id, damage);
        }
    }
}

/// All of `most` as a rule, but often enough any part of it.
fn some(rng: &mut Rng, most: usize) -> usize {
    if most > 0 && rng.u8(..4) == 0 {
        rng.usize(1..=most)
    } else {
        most
    }
}

struct Plug {
    network: Shared,
    wire: usize,
    side: usize,
}

impl Plug {
    fn open(&self) -> Result<MutexGuard<'_, Network>> {
        let network = self.network.get();
        if network.wires[self.wire].reset[self.side] {
            return Err(Error::remote("reset"));
        }
        Ok(network)
    }

    fn put(&mut self, copied: &[&[u8]], lent: &[u8]) -> Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let network = &mut *self.open()?;
        let wire = &mut network.wires[self.wire];
        if wire.flows[1 - self.side].ended {
            return Err(Error::remote("broken pipe"));
        }
        let flow = &mut wire.flows[self.side];
        let room = network.room.saturating_sub(flow.arrived + flow.travelling);
        let offered = lent.len() + copied.iter().map(|part| part.len()).sum::<usize>();
        // Like a socket, a new connection takes a handshake whole.
        let young = wire.tape.len() < 256 && offered < 256;
        let total = if young {
            offered.min(room)
        } else {
            some(&mut network.rng, offered.min(room))
        };
        let mut bytes = Vec::new();
        for part in copied {
            bytes.extend_from_slice(&part[..part.len().min(total - bytes.len())]);
        }
        if self.side == 0 && wire.tape.len() < 256 {
            wire.tape.extend_from_slice(&bytes[..bytes.len().min(256)]);
        }
        let (address, len) = (lent.as_ptr() as usize, bytes.len());
        if len > 0 {
            flow.items.push_back((Item::Copied(bytes), 0..len));
        }
        if total > len {
            network.ledger.holder(address..address + lent.len());
            flow.items.push_back((Item::Lent(address), 0..total - len));
        }
        flow.travelling += total;
        if network.buffering && !young {
            flow.unflushed = network.rng.usize(..=total);
        }
        if std::mem::take(&mut wire.fails_send[self.side]) {
            if !wire.stall.contains(&network.now) {
                network.carry(self.wire, self.side);
            }
            network.strike(self.wire, Damage::Reset(self.side));
            network.count("sends that failed after their bytes left");
            return Err(Error::remote("reset"));
        }
        Ok(total)
    }
}

impl Link for Plug {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        self.put(&[&parts[0], parts.get(1).map_or(&[], |part| part)], &[])
    }

    fn send_stable(&mut self, header: &[u8], payload: &[u8]) -> Result<usize> {
        self.put(&[header], payload)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let network = &mut *self.open()?;
        let flow = &mut network.wires[self.wire].flows[1 - self.side];
        if flow.is_at_arrival() {
            return Ok(0);
        }
        if flow.arrived == 0 {
            return if flow.ended {
                Err(Error::remote("closed"))
            } else {
                Ok(0)
            };
        }
        let before = flow.arrived;
        for part in parts {
            let mut filled = 0;
            while filled < part.len() && flow.arrived > 0 && !flow.is_at_arrival() {
                let (item, left) = &mut flow.items[0];
                let len = left.len().min(flow.arrived).min(part.len() - filled);
                part[filled..][..len].copy_from_slice(match item {
                    Item::Copied(bytes) => &bytes[left.start..][..len],
                    // SAFETY: no block is freed before the end of the schedule.
                    Item::Lent(address) => unsafe {
                        std::slice::from_raw_parts((*address + left.start) as *const u8, len)
                    },
                    _ => unreachable!("writes leave the queue as they arrive"),
                });
                (left.start, filled, flow.arrived) =
                    (left.start + len, filled + len, flow.arrived - len);
                if left.start == left.end {
                    flow.items.pop_front();
                }
            }
        }
        Ok(before - flow.arrived)
    }

    fn flush(&mut self) -> Result<bool> {
        let network = &mut *self.open()?;
        let flow = &mut network.wires[self.wire].flows[self.side];
        if flow.unflushed > 0 && network.rng.u8(..3) == 0 {
            flow.unflushed = 0;
        }
        Ok(flow.unflushed == 0)
    }

    fn confirm(&mut self) -> Result<()> {
        if self.open()?.wires[self.wire].dropped[1 - self.side] {
            return Err(Error::remote("what it lent may have changed"));
        }
        Ok(())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        let devices = self.network.get().wires[self.wire].devices;
        devices.map(|_| self as _)
    }
}

impl OneSided for Plug {
    unsafe fn post(&mut self, operation: &Operation<'_>) -> Result<bool> {
        let Operation {
            local_address: from,
            remote_key,
            len,
            ..
        } = *operation;
        let flushed = self.flush()?;
        let network = &mut *self.open()?;
        let source = network.ledger.holder(from..from + len);
        assert_eq!(operation.action, Action::Write);
        assert_eq!(
            operation.local.remote_key(),
            key(network.device(self.wire, self.side), source)
        );
        let flow = &mut network.wires[self.wire].flows[self.side];
        if !flushed || flow.posted - flow.completed == 4 {
            return Ok(false);
        }
        let to = operation.remote_address as usize;
        flow.items.push_back((
            Item::Write {
                from,
                to,
                key: remote_key,
                label: None,
            },
            0..len,
        ));
        (flow.posted, flow.travelling) = (flow.posted + 1, flow.travelling + len);
        network.count("direct writes");
        Ok(true)
    }

    fn label(&mut self, given: u32) -> bool {
        let network = &mut *self.network.get();
        let flow = &mut network.wires[self.wire].flows[self.side];
        let Some((Item::Write { label, .. }, _)) = flow.items.back_mut() else {
            panic!("no write came before its label");
        };
        *label = network.rng.bool().then_some(given);
        label.is_some()
    }

    fn arrival(&mut self) -> Option<(u32, usize)> {
        let network = &mut *self.open().ok()?;
        let flow = &mut network.wires[self.wire].flows[1 - self.side];
        let &(Item::Arrival(label, size), _) = flow.items.front()? else {
            return None;
        };
        flow.items.pop_front();
        network.count("labelled writes");
        Some((label, size))
    }

    fn completed(&mut self) -> Result<u64> {
        let network = self.open()?;
        let flows = &network.wires[self.wire].flows;
        if flows[1 - self.side].ended && flows[self.side].landed < flows[self.side].posted {
            return Err(Error::remote("retries ran out"));
        }
        Ok(flows[self.side].completed)
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.network.get().wires[self.wire].dropped[self.side] = true;
    }
}
