//! What a message over RDMA costs the thread that posts it. Soft-RoCE cannot show this, since its
//! own verbs are system calls.

use anyhow::Result;
use plugin_loader::{Buffer, ranks};

use crate::cost::SystemCalls;
use crate::host::{host, start};
use crate::transfer::transfer;

/// Handing work to another thread would take a system call too.
#[test]
fn messages_need_no_allocation_and_no_system_call() -> Result<()> {
    ranks::enter(|_| {
        let pair = start()?.pair(1, 2)?;
        let (from, to) = (Buffer::new(1 << 20)?, Buffer::new(1 << 20)?);
        let (source, target) = (pair.0.register(&from)?, pair.1.register(&to)?);
        let calls = SystemCalls::watch()?;
        for len in [0, 8, 4096, 65536, 200_000, 1 << 20] {
            calls.expect(&[], || {
                transfer(&pair, source.span(..len), target.span(..), || Ok(()))
            })?;
        }
        Ok(())
    });
    host("").run::<()>().map(drop)
}
