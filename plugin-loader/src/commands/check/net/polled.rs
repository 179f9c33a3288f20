//! The LL and LL128 protocols, in which the GPU reads a receive buffer while it is being filled.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use plugin_loader::net::Request;
use plugin_loader::{Buffer, pattern, wait};

use super::End;
use crate::commands::check::case::{Case, Topic};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Buffers that the GPU polls",
    cases: &[
        Case {
            name: "polled/ll",
            rule: "A receive buffer never holds anything but its old bytes and final payload, and in each 8 bytes the last 4 do not appear first. A receive marked as optional gets a real request, and its data lands even if it is reported done early.",
            consequence: "LL kernels take each word as soon as its flag appears, ignoring `test`: small collectives give wrong sums, or hang.",
            seconds: 60,
            run: |trial| run(trial, &LL),
            ..Case::PAIR
        },
        Case {
            name: "polled/ll128",
            rule: "In each 128 bytes of a message, the last 8 do not appear before the rest. So stripes and resends are cut at multiples of 128, and filled in ascending order.",
            consequence: "LL128 kernels take a line as soon as its flag appears: medium collectives give wrong sums, rarely and silently.",
            seconds: 60,
            run: |trial| run(trial, &LL128),
            ..Case::PAIR
        },
    ],
};

struct Protocol {
    /// Bytes that one flag vouches for, itself included.
    line: usize,
    /// The flag's bytes, at the end of the line.
    flag: usize,
    /// NCCL's slot.
    largest: usize,
}

const LL: Protocol = Protocol {
    line: 8,
    flag: 4,
    largest: 64 << 10,
};
const LL128: Protocol = Protocol {
    line: 128,
    flag: 8,
    largest: 614_400,
};
const SLOTS: usize = 4;

/// One round's messages, as they must end up in a zeroed buffer.
struct Round<'a> {
    protocol: &'a Protocol,
    places: Vec<Range<usize>>,
    expected: Vec<u8>,
}

impl<'a> Round<'a> {
    fn new(protocol: &'a Protocol, slot: usize, number: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(number as u64);
        // Odd counts of lines put the cuts of an even split inside a line.
        let mut lines = |index| (random.usize(..slot / 128) >> (2 * index)) | 1;
        let places = (0..SLOTS).map(|index| index * slot..index * slot + lines(index) * 128);
        let places: Vec<_> = places.collect();
        let mut expected = vec![0; SLOTS * slot];
        let flag = [number as u8 | 0x80; 8];
        for (index, place) in places.iter().enumerate() {
            let message = &mut expected[place.clone()];
            pattern::fill(message, (number * SLOTS + index) as u64);
            for line in message.chunks_mut(protocol.line) {
                line[protocol.line - protocol.flag..].copy_from_slice(&flag[..protocol.flag]);
            }
        }
        Self {
            protocol,
            places,
            expected,
        }
    }

    /// Reads `buffer` as a kernel would, until every line has landed or `stop` is set.
    fn watch(&self, buffer: &Buffer, stop: &AtomicBool) -> Result<()> {
        let lines = self
            .places
            .iter()
            .flat_map(|place| place.clone().step_by(self.protocol.line));
        let mut pending: Vec<_> = lines.collect();
        wait(|| {
            let mut kept = 0;
            for index in 0..pending.len() {
                let start = pending[index];
                if !self
                    .landed(buffer, start)
                    .with_context(|| format!("the line at offset {start}"))?
                {
                    pending[kept] = start;
                    kept += 1;
                }
            }
            pending.truncate(kept);
            Ok((kept == 0 || stop.load(Ordering::Relaxed)).then_some(()))
        })
    }

    fn landed(&self, buffer: &Buffer, start: usize) -> Result<bool> {
        let words = |at: usize| {
            // SAFETY: the word is aligned and inside the mapping.
            let seen = unsafe { AtomicU64::from_ptr(buffer.as_ptr().add(at).cast()) };
            let wanted = self.expected[at..]
                .first_chunk()
                .copied()
                .unwrap_or_default();
            (seen.load(Ordering::Acquire).to_ne_bytes(), wanted)
        };
        let last = start + self.protocol.line - 8;
        let (seen, wanted) = words(last);
        if seen == [0; 8] {
            return Ok(false);
        }
        if seen != wanted {
            let flag = 8 - self.protocol.flag;
            ensure!(
                seen[flag..] != wanted[flag..],
                "its flag appeared before its data"
            );
            if seen
                .iter()
                .zip(wanted)
                .any(|(&seen, wanted)| seen != 0 && seen != wanted)
            {
                bail!("it held {seen:02x?}, which is neither its old bytes nor its payload");
            }
            return Ok(false);
        }
        for at in (start..last).step_by(8) {
            let (seen, wanted) = words(at);
            ensure!(seen == wanted, "its flag appeared before its data");
        }
        Ok(true)
    }
}

fn run(trial: &Trial, protocol: &Protocol) -> Result<()> {
    let slot = trial.size(protocol.largest) / 128 * 128;
    let (context, buffer) = (trial.init()?, Buffer::new(SLOTS * slot)?);
    let end = End::open(trial, &context)?;
    let comm = end.comm();
    let region = comm.register(&buffer)?;
    let transfer = |round: &Round| {
        let (mut flying, mut posted) = (VecDeque::<Request>::new(), 0);
        wait(|| {
            if let Some(place) = round.places.get(posted) {
                let request = match &end {
                    End::Send(comm) => comm.isend(region.span(place.clone()), 0)?,
                    End::Recv(comm) => {
                        comm.irecv_polled(region.span(place.start..place.start + slot), 0)?
                    }
                };
                posted += usize::from(request.is_some());
                flying.extend(request);
            }
            if let Some(oldest) = flying.front_mut()
                && comm.test(oldest)?.is_some()
            {
                flying.pop_front();
            }
            Ok((posted == SLOTS && flying.is_empty()).then_some(()))
        })
    };
    for number in 0..trial.rounds(60) {
        let round = Round::new(protocol, slot, number);
        if trial.first() {
            buffer.write(0, &round.expected);
            trial.await_signal()?;
            transfer(&round)?;
            continue;
        }
        buffer.set(.., 0);
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            let kernel = scope.spawn(|| round.watch(&buffer, &stop));
            let result = trial.signal().and_then(|()| transfer(&round));
            stop.store(result.is_err(), Ordering::Relaxed);
            let join = || kernel.join().expect("a case does not panic");
            trial
                .promptly("waiting for data that was reported done", join)
                .and(result)
        })?;
        ensure!(
            buffer.read(..) == round.expected,
            "bytes outside the messages were written"
        );
    }
    Ok(())
}
