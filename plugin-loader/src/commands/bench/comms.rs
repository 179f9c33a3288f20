//! A turn through a plugin, called as NCCL calls it: receives are posted ahead, and only the
//! oldest request of each comm is tested.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Result, ensure};
use plugin_loader::net::Request;
use plugin_loader::usage::cpu_time;
use plugin_loader::{RecvComm, Region, SendComm};

use super::exchange::{DEPTH, Exchange, Sample, Slots, Turn, Wire, spin};

pub fn run(comms: &(SendComm, RecvComm), turn: Turn, side: usize) -> Result<Sample> {
    let slots = &Slots::new(turn, side, DEPTH)?;
    let wire = Comms {
        sender: &comms.0,
        receiver: &comms.1,
        sends: Window::new(comms.0.register(&slots.outgoing)?),
        receives: Window::new(comms.1.register(&slots.incoming)?),
        slots,
    };
    let mut exchange = Exchange {
        wire,
        slots,
        turn,
        side,
    };
    exchange.warm_up()?;
    let (start, cpu) = (Instant::now(), cpu_time());
    let count = exchange.run()?;
    let (wall, cpu) = (start.elapsed(), cpu_time() - cpu);
    exchange.verify(count)?;
    exchange.wire.drain()?;
    Ok(Sample { count, wall, cpu })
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
}

impl Comms<'_> {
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
        spin(|| {
            self.post_receives(to_receive)?;
            while self.sends.posted < to_send && self.try_send(false)? {}
            while self.test_send()? {}
            while self.test_receive()?.is_some() {}
            let sent = self.sends.posted == to_send && self.sends.requests.is_empty();
            Ok((sent && self.received() == to_receive).then_some(()))
        })
    }
}

impl Wire for Comms<'_> {
    fn send(&mut self, full: bool) -> Result<()> {
        spin(|| Ok(self.try_send(full)?.then_some(())))?;
        // A built-in moves a message only while it is tested, and after this one nobody may call.
        while !full && !self.sends.requests.is_empty() {
            spin(|| Ok(self.test_send()?.then_some(())))?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<bool> {
        spin(|| {
            while self.test_send()? {}
            self.post_receives(self.received() + DEPTH)?;
            self.test_receive()
        })
    }

    fn received(&self) -> usize {
        self.receives.posted - self.receives.requests.len()
    }
}
