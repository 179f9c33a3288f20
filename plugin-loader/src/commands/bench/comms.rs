//! A turn through a plugin, called as NCCL calls it: receives are posted ahead, and only the
//! oldest request of each comm is tested.

use std::collections::VecDeque;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Instant;
use std::{mem, thread};

use anyhow::{Result, ensure};
use plugin_loader::net::Request;
use plugin_loader::usage::cpu_time;
use plugin_loader::{RecvComm, Region, SendComm};

use super::exchange::{DEPTH, Exchange, Pattern, Sample, Slots, Turn, Wire, spin};
use crate::commands::data::Corpus;

/// The messages of the stream beside a ping-pong: those of a large all-reduce.
const LOAD_SIZE: usize = 512 << 10;

/// A comm each way.
pub type Duplex = (SendComm, RecvComm);

/// A turn with one peer. A load goes through the second of `duplexes`.
pub fn run(
    duplexes: &[Duplex],
    turn: Turn,
    side: usize,
    corpus: &Arc<Corpus>,
    ready: impl FnOnce(),
) -> Result<Sample> {
    let stream = Turn {
        pattern: Pattern::Stream,
        size: LOAD_SIZE,
        ..turn
    };
    let slots = &Slots::new(turn, side, DEPTH, corpus)?;
    let loaded = turn.pattern == Pattern::Loaded;
    let load_slots = loaded
        .then(|| Slots::new(stream, side, DEPTH, corpus))
        .transpose()?;
    let mut exchange = Comms::exchange(&duplexes[0], slots, turn, side)?;
    if let Some(slots) = &load_slots {
        let load = Comms::exchange(&duplexes[1], slots, stream, side)?;
        exchange.wire.load = Some(Box::new(load));
    }
    exchange.warm_up(ready)?;
    let (start, cpu, load) = (Instant::now(), cpu_time(), exchange.wire.loaded());
    let count = exchange.run()?;
    let sample = Sample {
        count,
        wall: start.elapsed(),
        cpu: cpu_time() - cpu,
        load: exchange.wire.loaded() - load,
    };
    exchange.verify(count)?;
    exchange.wire.drain()?;
    if let Some(mut load) = exchange.wire.load.take() {
        load.end()?;
        load.verify(load.wire.received() as u64)?;
        load.wire.drain()?;
    }
    Ok(sample)
}

/// Side 1 of a turn with several senders, whose timed parts start together. `fail` gets the first
/// error, and must not return: the other threads may be waiting for the one that had it.
pub fn gather(
    duplexes: &[Duplex],
    turn: Turn,
    corpus: &Arc<Corpus>,
    fail: impl Fn(anyhow::Error) -> Sample,
) -> Sample {
    let (barrier, (outcomes, collected)) = (&Barrier::new(duplexes.len()), mpsc::channel());
    thread::scope(|scope| {
        for duplex in duplexes.chunks(1) {
            let outcomes = outcomes.clone();
            scope.spawn(move || outcomes.send(run(duplex, turn, 1, corpus, || _ = barrier.wait())));
        }
        drop(outcomes);
        let samples = collected
            .iter()
            .map(|outcome| outcome.unwrap_or_else(&fail));
        samples.fold(Sample::default(), |all, one| Sample {
            count: all.count + one.count,
            wall: all.wall.max(one.wall),
            cpu: all.cpu.max(one.cpu),
            load: 0,
        })
    })
}

struct Window {
    region: Region,
    requests: VecDeque<Request>,
    posted: usize,
}

impl Window {
    fn new(region: Region) -> Self {
        Self {
            region,
            requests: VecDeque::with_capacity(DEPTH),
            posted: 0,
        }
    }

    fn push(&mut self, request: Option<Request>) -> bool {
        let taken = request.is_some();
        self.requests.extend(request);
        self.posted += usize::from(taken);
        taken
    }
}

struct Comms<'a> {
    sender: &'a SendComm,
    receiver: &'a RecvComm,
    sends: Window,
    receives: Window,
    slots: &'a Slots,
    /// A stream that this thread keeps going whenever it waits, as NCCL's proxy thread would.
    load: Option<Box<Exchange<'a, Self>>>,
    /// Whether the empty message that ends a load has come, and is yet to be handed on.
    ended: bool,
}

impl<'a> Comms<'a> {
    fn exchange(
        (sender, receiver): &'a Duplex,
        slots: &'a Slots,
        turn: Turn,
        side: usize,
    ) -> Result<Exchange<'a, Self>> {
        let wire = Self {
            sender,
            receiver,
            sends: Window::new(sender.register(&slots.outgoing)?),
            receives: Window::new(receiver.register(&slots.incoming)?),
            slots,
            load: None,
            ended: false,
        };
        Ok(Exchange {
            wire,
            slots,
            turn,
            side,
        })
    }

    fn wait<T>(&mut self, mut poll: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        spin(|| {
            match self.load.as_deref_mut() {
                Some(Exchange { wire, side: 0, .. }) => _ = wire.try_send(true)?,
                Some(Exchange { wire, .. }) if !wire.ended => {
                    wire.post_receives(wire.received() + DEPTH)?;
                    wire.ended = wire.test_receive()? == Some(false);
                }
                _ => {}
            }
            poll(self)
        })
    }

    /// How many bytes of the load have arrived.
    fn loaded(&self) -> usize {
        let load = self.load.as_ref();
        load.map_or(0, |load| load.wire.received() * LOAD_SIZE)
    }

    fn try_send(&mut self, full: bool) -> Result<bool> {
        if self.sends.requests.len() == DEPTH && !self.test_send()? {
            return Ok(false);
        }
        let slot = self.slots.range(self.sends.posted);
        let range = slot.start..if full { slot.end } else { slot.start };
        let request = self.sender.isend(self.sends.region.span(range), 0)?;
        let taken = self.sends.push(request);
        if !taken {
            self.test_send()?;
        }
        Ok(taken)
    }

    fn test_send(&mut self) -> Result<bool> {
        let done = match self.sends.requests.front_mut() {
            Some(oldest) => self.sender.test(oldest)?.is_some(),
            None => false,
        };
        if done {
            self.sends.requests.pop_front();
        }
        Ok(done)
    }

    /// Posts receives until `total` have been posted, or the plugin declines.
    fn post_receives(&mut self, total: usize) -> Result<()> {
        while self.receives.posted < total {
            let range = self.slots.range(self.receives.posted);
            let span = self.receives.region.span(range);
            let request = self.receiver.irecv(&[(span, 0)])?;
            if !self.receives.push(request) {
                break;
            }
        }
        Ok(())
    }

    fn test_receive(&mut self) -> Result<Option<bool>> {
        let Some(oldest) = self.receives.requests.front_mut() else {
            return Ok(None);
        };
        let Some(done) = self.receiver.test(oldest)? else {
            return Ok(None);
        };
        self.receives.requests.pop_front();
        let (got, size) = (done.size(), self.slots.size);
        ensure!(got == 0 || got == size, "{got} of {size} bytes arrived");
        Ok(Some(got != 0))
    }

    /// Uses up the receives that both sides have posted ahead, so that the memory can go.
    fn drain(&mut self) -> Result<()> {
        let (to_send, to_receive) = (self.sends.posted + DEPTH, self.received() + DEPTH);
        self.wait(|wire| {
            wire.post_receives(to_receive)?;
            while wire.sends.posted < to_send && wire.try_send(false)? {}
            while wire.test_send()? {}
            while wire.test_receive()?.is_some() {}
            let sent = wire.sends.posted == to_send && wire.sends.requests.is_empty();
            Ok((sent && wire.received() == to_receive).then_some(()))
        })
    }
}

impl Wire for Comms<'_> {
    fn send(&mut self, full: bool) -> Result<()> {
        self.wait(|wire| Ok(wire.try_send(full)?.then_some(())))?;
        // A built-in moves a message only while it is tested, and after this one nobody may call.
        while !full && !self.sends.requests.is_empty() {
            self.wait(|wire| Ok(wire.test_send()?.then_some(())))?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<bool> {
        if mem::take(&mut self.ended) {
            return Ok(false);
        }
        self.wait(|wire| {
            while wire.test_send()? {}
            wire.post_receives(wire.received() + DEPTH)?;
            wire.test_receive()
        })
    }

    fn received(&self) -> usize {
        self.receives.posted - self.receives.requests.len()
    }
}
