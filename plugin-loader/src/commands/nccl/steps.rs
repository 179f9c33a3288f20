//! What NCCL's users do with it, as each rank runs it.

use std::ops::RangeInclusive;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::api::Element::{Double, Float, Uint32};
use super::api::Operation::{AllGather, AllReduce, AllToAll, Broadcast, SendReceive};
use super::api::{Comm, Element, Operation};
use super::collective::Collective;
use super::cuda::Stream;
use super::rank::Rank;
use super::resets;

/// In bytes: from one element to several of NCCL's largest messages, and none of them round.
const SIZES: [usize; 4] = [4, 4_108, 262_156, LARGE];
const MEDIUM: usize = 100_012;
const LARGE: usize = 6_000_028;
const POLL: Duration = Duration::from_micros(50);

type Shape = (Operation, Element, usize);

/// One thing to prove.
#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    /// One operation, at several sizes.
    Single(Operation),
    /// An all-reduce of one element, as frameworks make a barrier.
    Barrier,
    /// Different operations in one group.
    Grouped,
    /// All-reduce of real and complex values in both precisions.
    Floats,
    /// A double and a float all-reduce in one group.
    MixedPrecision,
    /// Splitting off all ranks, or all but the first.
    Split { subset: bool },
    /// Three communicators at work together.
    Concurrent,
    /// Aborting in mid-collective, then starting again.
    Abort,
    /// Destroying the only communicator, which unloads the plugin, then starting again.
    Recreate,
    /// All-reduces until sockets with an end in `ports` have been reset so many `times`.
    Resets {
        times: u64,
        ports: RangeInclusive<u16>,
    },
}

impl Step {
    /// Takes the communicator of all ranks. Returns it or its successor, and the resets made.
    pub fn run(&self, rank: &mut Rank, mut world: Comm) -> Result<(Comm, u64)> {
        let mut resets = 0;
        match self {
            Self::Single(operation) => {
                each(rank, &world, &SIZES.map(|size| (*operation, Uint32, size)))?;
            }
            Self::Barrier => each(rank, &world, &[(AllReduce, Uint32, 4)])?,
            Self::Grouped => {
                let operations = [AllReduce, Broadcast, AllGather, SendReceive, AllToAll];
                together(rank, &world, &operations.map(|op| (op, Uint32, MEDIUM)))?;
            }
            Self::Floats => {
                // NCCL has no complex types: its users sum twice as many reals.
                let reals = [(Float, 1), (Double, 1), (Float, 2), (Double, 2)];
                let shape = |(kind, parts): (Element, usize)| {
                    (AllReduce, kind, 25_003 * parts * kind.size())
                };
                each(rank, &world, &reals.map(shape))?;
            }
            Self::MixedPrecision => {
                let shapes = [(AllReduce, Double, MEDIUM), (AllReduce, Float, LARGE)];
                together(rank, &world, &shapes)?;
            }
            Self::Split { subset } => {
                if let Some(part) = world.split(!subset || world.rank > 0)? {
                    exercise(rank, &part)?;
                    part.destroy()?;
                }
            }
            Self::Concurrent => concurrent(rank, &world)?,
            Self::Abort => {
                abort(rank, world)?;
                world = rank.communicator()?;
                exercise(rank, &world)?;
            }
            Self::Recreate => {
                world.destroy()?;
                world = rank.communicator()?;
                exercise(rank, &world)?;
            }
            Self::Resets { times, ports } => resets = under_resets(rank, &world, *times, ports)?,
        }
        Ok((world, resets))
    }
}

/// Uses both kinds of connection: those of collectives, and those of send and receive.
fn exercise(rank: &mut Rank, comm: &Comm) -> Result<()> {
    let shapes = [(AllReduce, Uint32, MEDIUM), (AllToAll, Uint32, MEDIUM)];
    each(rank, comm, &shapes)
}

fn each(rank: &mut Rank, comm: &Comm, shapes: &[Shape]) -> Result<()> {
    shapes.iter().try_for_each(|&shape| {
        let collective = rank.prepare(comm, rank.stream, shape)?;
        collective.launch(comm)?;
        finish(collective, comm, rank.stream)
    })
}

fn together(rank: &mut Rank, comm: &Comm, shapes: &[Shape]) -> Result<()> {
    let (nccl, stream) = (rank.nccl, rank.stream);
    let all = shapes
        .iter()
        .map(|&shape| rank.prepare(comm, stream, shape));
    let all = all.collect::<Result<Vec<_>>>()?;
    nccl.group(|| all.iter().try_for_each(|one| one.launch(comm)))?;
    all.into_iter()
        .try_for_each(|one| finish(one, comm, stream))
}

fn finish(collective: Collective, comm: &Comm, stream: Stream) -> Result<()> {
    wait(comm, stream, || Ok(()))?;
    collective.verify()?;
    collective.free()
}

/// Polls, because a kernel whose network has failed never ends.
fn wait(comm: &Comm, stream: Stream, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
    loop {
        meanwhile()?;
        let idle = stream.is_idle()?;
        comm.check()?;
        if idle {
            return Ok(());
        }
        sleep(POLL);
    }
}

fn concurrent(rank: &mut Rank, world: &Comm) -> Result<()> {
    let others = [rank.communicator()?, rank.communicator()?];
    let mut work = Vec::new();
    let operations = [AllReduce, AllToAll, AllGather];
    for (comm, operation) in [world, &others[0], &others[1]].into_iter().zip(operations) {
        let (stream, shape) = (rank.gpu.stream()?, (operation, Uint32, LARGE));
        // NCCL connects at the first launch, which would keep the three apart.
        each(rank, comm, &[shape])?;
        work.push((rank.prepare(comm, stream, shape)?, comm, stream));
    }
    for (collective, comm, _) in &work {
        collective.launch(comm)?;
    }
    for (_, comm, stream) in &work {
        wait(comm, *stream, || Ok(()))?;
    }
    for (collective, comm, stream) in work {
        finish(collective, comm, stream)?;
    }
    others.into_iter().try_for_each(Comm::destroy)
}

fn abort(rank: &mut Rank, world: Comm) -> Result<()> {
    let shape = (AllReduce, Uint32, LARGE);
    // Connects, for which a launch would wait on the rank that stays away.
    each(rank, &world, &[shape])?;
    let collective = rank.prepare(&world, rank.stream, shape)?;
    rank.meet(())?;
    collective.launch(&world)?;
    if world.rank != 0 {
        // Rank 0 stays out of this one, so it is unfinished however fast the network is.
        collective.launch(&world)?;
    }
    sleep(Duration::from_millis(20));
    rank.meet(())?;
    world.abort()?;
    collective.free()
}

fn under_resets(
    rank: &mut Rank,
    world: &Comm,
    times: u64,
    ports: &RangeInclusive<u16>,
) -> Result<u64> {
    const FRUITLESS_ROUNDS: usize = 10;
    let (mut mine, mut total, mut fruitless) = (0, 0, 0);
    for size in [LARGE, MEDIUM, 1_000_012, 4_108].into_iter().cycle() {
        let collective = rank.prepare(world, rank.stream, (AllReduce, Uint32, size))?;
        collective.launch(world)?;
        // The pauses grow, so that the operation ends however long a recovery takes.
        let (mut next, mut pause) = (Instant::now(), Duration::from_millis(1));
        wait(world, rank.stream, || {
            if Instant::now() >= next {
                mine += u64::from(resets::reset_some(ports)?);
                pause *= 2;
                next = Instant::now() + pause.mul_f32(fastrand::f32());
            }
            Ok(())
        })?;
        finish(collective, world, rank.stream)?;
        let before = std::mem::replace(&mut total, rank.meet(mine)?.into_iter().sum());
        fruitless = if total == before { fruitless + 1 } else { 0 };
        if total >= times {
            break;
        } else if fruitless == FRUITLESS_ROUNDS {
            let (low, high) = (ports.start(), ports.end());
            bail!("found no connection to reset: the plugin has none on ports {low}-{high}");
        }
    }
    Ok(mine)
}
