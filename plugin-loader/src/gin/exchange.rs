//! A checked all-to-all by puts and signals, as a kernel would make it.

use anyhow::{Context, Result};

use super::{Group, STRICT_ORDER, Signal, Window};

/// Needs all 64 bits, and wraps in the end.
const STEP: u64 = 0x0010_0001_0000_0003;

/// Rounds use the two halves of `recv`, and two signals, in turn: a rank can be one round ahead.
#[derive(Debug)]
pub struct AllToAll {
    /// A share for each peer.
    pub send: Window,
    /// Two shares from each peer.
    pub recv: Window,
    /// Two words.
    pub signals: Window,
    /// Whether to zero each signal once it has arrived, as `resetSignal` does.
    pub reset: bool,
    share: usize,
    round: usize,
    reached: [u64; 2],
}

impl AllToAll {
    /// With host windows for up to `share` bytes per peer. All ranks must call it.
    pub fn new(group: &Group, share: usize) -> Result<Self> {
        Self::with(group, share, |len, flags| group.window(len, flags))
    }

    /// With the windows that `make` gives for a length and flags: `send`, `recv`, then `signals`.
    pub fn with(
        group: &Group,
        share: usize,
        mut make: impl FnMut(usize, u64) -> Result<Window>,
    ) -> Result<Self> {
        Ok(Self {
            send: make(group.ranks() * share, 0)?,
            recv: make(2 * group.ranks() * share, 0)?,
            signals: make(16, STRICT_ORDER)?,
            reset: false,
            share,
            round: 0,
            reached: [0; 2],
        })
    }

    /// Sends `len` bytes to every rank, this one included, as a put followed by a short one with
    /// a signal. Checks what has come the moment that the signals have.
    pub fn round(&mut self, group: &Group, len: usize) -> Result<()> {
        self.round += 1;
        let (half, me, ranks) = (self.round % 2, group.rank(), group.ranks());
        let seed = |from: usize, to: usize| (self.round << 32 | from << 16 | to) as u64;
        let place = |from: usize| (half * ranks + from) * self.share;
        let (signal, step) = match half {
            0 => (Signal::Increment(&self.signals, 0), 1),
            _ => (Signal::Add(&self.signals, 8, STEP), STEP),
        };
        let mut open = Vec::new();
        for peer in (1..=ranks).map(|distance| (me + distance) % ranks) {
            let (from, to, way) = (peer * self.share, place(me), (self.round / 2, peer));
            self.send.buffer.fill(from..from + len, seed(me, peer));
            let tail = [0, len.min(5)][self.round / 2 % 2];
            let head = len - tail;
            open.push(group.put(way, (&self.send, from), (&self.recv, to), head, None)?);
            open.push(match tail {
                0 => group.signal(way, signal)?,
                _ => group.put(
                    way,
                    (&self.send, from + head),
                    (&self.recv, to + head),
                    tail,
                    Some(signal),
                )?,
            });
        }
        let goal = self.reached[half].wrapping_add(step.wrapping_mul(ranks as u64));
        group.await_word(&self.signals, 8 * half, goal, &mut open)?;
        for peer in 0..ranks {
            let arrived = self
                .recv
                .buffer
                .verify(place(peer)..place(peer) + len, seed(peer, me));
            arrived.with_context(|| {
                format!(
                    "in round {}, rank {peer}'s signal came before its {len} bytes",
                    self.round
                )
            })?;
        }
        self.reached[half] = if self.reset { 0 } else { goal };
        if self.reset {
            self.signals.buffer.set(8 * half..8 * half + 8, 0);
        }
        group.finish(open)
    }

    /// Its windows, to close.
    pub fn windows(self) -> [Window; 3] {
        [self.send, self.recv, self.signals]
    }
}
