//! Sizes, order and the life of a request.

use std::thread;

use anyhow::{Context, Result, ensure};
use plugin_loader::{Buffer, Code, logger, wait, wait_for};

use super::flow::{BLANK, Plan};
use super::{End, exchange};
use crate::commands::check::case::{Case, Level::Extra, Topic};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Messages and requests",
    cases: &[
        Case {
            name: "transfer/sizes",
            rule: "Messages of every size and alignment arrive whole, and nothing around them is written.",
            consequence: "Collectives give wrong results, with no error.",
            seconds: 60,
            run: sizes,
            ..Case::PAIR
        },
        Case {
            name: "transfer/largest",
            rule: "One message can be 1 GiB, or `maxP2pBytes` if that is less.",
            consequence: "Transfers from registered user buffers, which NCCL does not split below that, fail.",
            seconds: 120,
            run: largest,
            ..Case::PAIR
        },
        Case {
            name: "transfer/zero-bytes",
            rule: "A send of zero bytes consumes a receive, which completes with size 0.",
            consequence: "Every later message lands in the wrong buffer, or the job hangs.",
            run: zero_bytes,
            ..Case::PAIR
        },
        Case {
            name: "transfer/short",
            rule: "A send may be smaller than its receive. `test` gives the true size as one `int`, and the rest of the buffer is left alone.",
            consequence: "NCCL posts whole slots, so nearly every receive hangs or takes in the next message.",
            run: short,
            ..Case::PAIR
        },
        Case {
            name: "transfer/depth",
            rule: "A comm holds 32 requests at once, and matches them in the order of posting.",
            consequence: "Connections that share a comm stall each other, or get each other's data.",
            run: depth,
            ..Case::PAIR
        },
        Case {
            name: "transfer/both-ways",
            rule: "One thread can send and receive large and small messages at once. No data call waits for the peer.",
            consequence: "Every ring deadlocks once the network's buffers are full.",
            seconds: 60,
            run: both_ways,
            ..Case::PAIR
        },
        Case {
            name: "transfer/declined",
            rule: "`isend` always writes `*request`, and `test` always writes `*done`. A call that gives a null request has consumed nothing.",
            consequence: "NCCL tests a stale request, or a message is sent twice.",
            run: declined,
            ..Case::PAIR
        },
        Case {
            name: "transfer/send-done",
            rule: "A send is done only when its buffer is no longer needed, for zero-copy or for sending again.",
            consequence: "The GPU refills the slot at once, and the peer gets parts of the next message.",
            run: send_done,
            ..Case::PAIR
        },
        Case {
            name: "transfer/recv-done",
            rule: "A receive is done only when all its bytes are in place, and nothing is written to it afterwards.",
            consequence: "The GPU reads stale data, or a late duplicate overwrites the next message in the slot.",
            run: recv_done,
            ..Case::PAIR
        },
        Case {
            name: "transfer/bootstrap-ring",
            rule: "16 ranks can all-gather as NCCL's bootstrap does: unaligned memory registered each time, a new tag each step, and null `sizes` and `phandles`.",
            consequence: "With `NCCL_OOB_NET_ENABLE=1`, creating a communicator crashes or hangs.",
            ranks: 16,
            seconds: 60,
            run: bootstrap_ring,
            ..Case::PAIR
        },
        Case {
            name: "transfer/oversize",
            rule: "A send that is larger than its receive writes nothing outside the receive's buffer.",
            consequence: "Ranks whose calls or settings differ corrupt each other's memory.",
            run: |trial| oversize(trial).map(drop),
            ..Case::PAIR
        },
        Case {
            name: "transfer/oversize-error",
            level: Extra,
            rule: "A send that is larger than its receive is an error at one end or both.",
            consequence: "Ranks whose calls or settings differ get wrong results or hang, with no message.",
            run: oversize_error,
            ..Case::PAIR
        },
    ],
};

fn sizes(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    end.carry(&Plan::new(1..=trial.rounds(300)))?;
    let largest = trial.size(16 << 20);
    let around = (7..=largest.ilog2()).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    end.carry(&Plan {
        depth: 3,
        ..Plan::new(around.map(|size| largest.min(size)))
    })
}

fn largest(trial: &Trial) -> Result<()> {
    let (context, size) = (trial.init()?, trial.size(1 << 30));
    trial.note(plugin_loader::units::format_size(size));
    End::open(trial, &context)?.carry(&Plan::new([size]))
}

fn zero_bytes(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    for slack in [4096, 0] {
        let plan = Plan {
            slack,
            ..Plan::new([0, 100, 0, 0, trial.size(300_000), 0, 1, 0, 0, 0])
        };
        trial.promptly("moving empty messages", || end.carry(&plan))?;
    }
    Ok(())
}

fn short(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let size = trial.size(1 << 20) / 2;
    for slack in [1, size] {
        let plan = Plan {
            slack,
            ..Plan::new([1, 127, 4096, size, 5, size / 3, 129])
        };
        trial.promptly("moving short messages", || end.carry(&plan))?;
    }
    Ok(())
}

fn depth(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let plan = Plan {
        depth: 32,
        ..Plan::mixed(32 + trial.rounds(600), trial.size(256 << 10))
    };
    let mut flow = end.flow(&plan)?;
    // The receives come first, since a sender may decline until it knows of them.
    if trial.first() {
        trial.await_signal()?;
    }
    trial.promptly("posting 32 requests", || {
        wait(|| flow.post().map(|_| (flow.in_flight() == 32).then_some(())))
    })?;
    if !trial.first() {
        trial.signal()?;
    }
    flow.finish()
}

fn both_ways(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let pair = trial.rank.ring(&context, trial.device())?;
    let burst = Plan::new([trial.size(4 << 20); 8]);
    trial.rank.barrier()?;
    let limit = trial.seconds(10.0);
    trial.rank.within(limit, "sending both ways at once", || {
        exchange(&pair, &burst)
    })?;
    exchange(&pair, &Plan::mixed(trial.rounds(2000), trial.size(2 << 20)))
}

fn declined(trial: &Trial) -> Result<()> {
    const COUNT: usize = 32;
    let (context, size) = (trial.init()?, trial.size(64 << 10));
    let buffer = Buffer::new(COUNT * size)?;
    let slot = |index: usize| index * size..(index + 1) * size;
    match End::open(trial, &context)? {
        End::Send(comm) => {
            let region = comm.register(&buffer)?;
            let offer = |index: usize| {
                buffer.fill(slot(index), index as u64);
                let request = comm.isend(region.span(slot(index)), 0)?;
                if request.is_none() {
                    buffer.set(slot(index), BLANK);
                }
                anyhow::Ok(request)
            };
            let mut requests = std::collections::VecDeque::new();
            while requests.len() < COUNT
                && let Some(request) = offer(requests.len())?
            {
                requests.push_back(request);
            }
            trial.signal()?;
            let mut next = requests.len();
            wait(|| {
                if next < COUNT
                    && let Some(request) = offer(next)?
                {
                    requests.push_back(request);
                    next += 1;
                }
                if let Some(oldest) = requests.front_mut()
                    && comm.test(oldest)?.is_some()
                {
                    requests.pop_front();
                }
                Ok((next == COUNT && requests.is_empty()).then_some(()))
            })
        }
        End::Recv(comm) => {
            let region = comm.register(&buffer)?;
            trial.await_signal()?;
            (0..COUNT).try_for_each(|index| {
                comm.recv(region.span(slot(index)), 0)?;
                buffer
                    .verify(slot(index), index as u64)
                    .with_context(|| format!("message {index}"))
            })
        }
    }
}

fn send_done(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    for size in [100, 32 << 10, 512 << 10, 4 << 20] {
        let mut flow = end.flow(&Plan::new([trial.size(size); 4]).seeded(size))?;
        if !trial.first() {
            // The sender blanks whatever it is told is done, while this side is not yet reading.
            flow.post()?;
            thread::sleep(trial.pause(100));
        }
        flow.finish()?;
    }
    Ok(())
}

fn recv_done(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let mut earlier = end.flow(&Plan::new([64, 60_000, trial.size(4 << 20), 1000]))?;
    earlier.run()?;
    // More calls and some time, in which a duplicate could land.
    end.carry(&Plan::brief())?;
    thread::sleep(trial.pause(200));
    earlier.still_blank()
}

fn bootstrap_ring(trial: &Trial) -> Result<()> {
    let (context, rank) = (trial.init()?, trial.rank);
    let (me, count) = (rank.index(), rank.count());
    let (listener, handle) = context.listen(trial.device())?;
    let mut next = rank.all_gather(handle)?.swap_remove((me + 1) % count);
    let (send, recv) = context.join(trial.device(), &mut next, &listener)?;
    for size in [4, 28, 1001, 40_000] {
        let buffer = Buffer::new(3 + count * size)?;
        let slice = |owner: usize| owner % count * size..(owner % count + 1) * size;
        let shifted = |owner| 3 + slice(owner).start..3 + slice(owner).end;
        buffer.fill(shifted(me), me as u64);
        let (from, into) = (
            send.register_part(&buffer, 3..)?,
            recv.register_part(&buffer, 3..)?,
        );
        for step in 0..count - 1 {
            let (out, back) = (slice(me + count - step), slice(me + count - step - 1));
            let (mut sending, mut receiving, mut sent, mut received) = (None, None, false, false);
            wait(|| {
                if receiving.is_none() {
                    receiving = recv.irecv_unprofiled(into.span(back.clone()), step as i32)?;
                }
                if let Some(request) = receiving.as_mut().filter(|_| !received) {
                    received = recv.test_without_sizes(request)?;
                }
                if sending.is_none() {
                    sending = send.isend(from.span(out.clone()), step as i32)?;
                }
                if let Some(request) = sending.as_mut().filter(|_| !sent) {
                    sent = send.test_without_sizes(request)?;
                }
                Ok((sent && received).then_some(()))
            })?;
        }
        from.deregister()?;
        into.deregister()?;
        for owner in 0..count {
            buffer
                .verify(shifted(owner), owner as u64)
                .with_context(|| format!("rank {owner}'s part"))?;
        }
    }
    send.close()?;
    recv.close()?;
    listener.close()
}

/// Sends a small and a large message, each to a smaller receive. True if both gave an error.
fn oversize(trial: &Trial) -> Result<bool> {
    let (context, mut refused) = (trial.init()?, true);
    for (size, room) in [(200, 100), (trial.size(1 << 20), trial.size(1 << 20) / 16)] {
        let (end, buffer) = (End::open(trial, &context)?, Buffer::new(size + 4096)?);
        buffer.set(.., if trial.first() { !BLANK } else { BLANK });
        let region = end.comm().register(&buffer)?;
        trial.rank.barrier()?;
        let mut request = None;
        let step = || match (&end, &mut request) {
            (_, Some(request)) => end.comm().test(request),
            (End::Send(comm), slot) => comm.isend(region.span(..size), 0).map(|new| {
                *slot = new;
                None
            }),
            (End::Recv(comm), slot) => comm.irecv(&[(region.span(..room), 0)]).map(|new| {
                *slot = new;
                None
            }),
        };
        let failed = failed_with_code(trial, step)?;
        let failures = trial.rank.all_gather(failed)?;
        refused &= failures.contains(&true);
        let stray = buffer.find_other(room.., BLANK).filter(|_| !trial.first());
        ensure!(stray.is_none(), "{size} bytes overran a receive of {room}");
    }
    Ok(refused)
}

/// Polls until `step` ends here, or has ended at the peer and had some more time here.
fn failed_with_code<T>(trial: &Trial, mut step: impl FnMut() -> Result<Option<T>>) -> Result<bool> {
    let mut heard = false;
    let mut result = wait_for(trial.seconds(5.0), || {
        heard = trial.signalled()?;
        Ok(step()?.map(|_| true).or(heard.then_some(false)))
    });
    if matches!(result, Ok(Some(false))) {
        result = wait_for(trial.seconds(0.3), || Ok(step()?.map(|_| true)));
    }
    trial.signal()?;
    if !heard {
        trial.await_signal()?;
    }
    match result {
        Err(error) if Code::of(&error).is_none() => Err(error),
        result => Ok(result.is_err()),
    }
}

fn oversize_error(trial: &Trial) -> Result<()> {
    ensure!(oversize(trial)?, "neither end got an error");
    if let Some(warning) = logger::last_warning().filter(|_| !trial.first()) {
        trial.note(warning);
    }
    Ok(())
}
