//! Memory registration.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use plugin_loader::Buffer;

use super::flow::{Flow, Plan};
use super::{End, exchange};
use crate::commands::check::case::{Case, Topic};
use crate::commands::check::trial::Trial;

pub const TOPIC: Topic = Topic {
    title: "Memory",
    cases: &[
        Case {
            name: "memory/registered-twice",
            rule: "The same and overlapping ranges can be registered many times, on one comm or several. `deregMr` ends only its own registration.",
            consequence: "NCCL registers one pool again for every peer, so closing one connection breaks the others.",
            run: registered_twice,
            ..Case::PAIR
        },
        Case {
            name: "memory/shared",
            rule: "Buffers may be shared memory. If their pages cannot be pinned for zero-copy, they are copied.",
            consequence: "Sending through another process's NIC (PXN) fails.",
            run: shared,
            ..Case::PAIR
        },
        Case {
            name: "memory/during-traffic",
            rule: "One thread may register memory on a comm, and open and close others, while another thread makes data calls on it.",
            consequence: "NCCL's service and progress threads take no lock, so connecting a new peer corrupts a running collective.",
            seconds: 60,
            run: during_traffic,
            ..Case::PAIR
        },
    ],
};

fn registered_twice(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let (kept, closed) = (End::open(trial, &context)?, End::open(trial, &context)?);
    let plan = Plan::mixed(40, trial.size(512 << 10));
    let pool = Buffer::new(plan.memory())?;
    let others = [
        closed.comm().register(&pool)?,
        kept.comm().register(&pool)?,
        kept.comm().register_part(&pool, 100..pool.len() / 2)?,
    ];
    Flow::in_buffer(&closed, &plan, pool.clone())?.finish()?;
    let flow = Flow::in_buffer(&kept, &plan, pool.clone())?;
    others
        .into_iter()
        .try_for_each(|region| region.deregister())?;
    closed.close()?;
    flow.finish()
}

fn shared(trial: &Trial) -> Result<()> {
    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    let plan = Plan::mixed(60, trial.size(2 << 20));
    Flow::in_buffer(&end, &plan, Buffer::shared(plan.memory())?)?.finish()
}

fn during_traffic(trial: &Trial) -> Result<()> {
    let (context, device) = (trial.init()?, trial.device());
    let end = End::open(trial, &context)?;
    let flow = end.flow(&Plan::mixed(trial.rounds(3000), trial.size(512 << 10)))?;
    let over = AtomicBool::new(false);
    let serve = || {
        let buffer = Buffer::new(64 << 10)?;
        while !over.load(Ordering::Relaxed) {
            for _ in 0..20 {
                end.comm().register(&buffer)?.deregister()?;
                thread::sleep(Duration::from_micros(100));
            }
            exchange(&context.pair(device, device)?, &Plan::new([100]))?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let service = scope.spawn(serve);
        let result = flow.finish();
        over.store(true, Ordering::Relaxed);
        result.and(service.join().expect("a case does not panic"))
    })
}
