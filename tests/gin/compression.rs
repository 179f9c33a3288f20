//! Large puts by message are compressed like any other message.

use anyhow::{Context, Result, ensure};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Plugin, Source, wait};
use rustnet::metrics;

#[test]
fn a_large_put_crosses_the_wire_compressed() -> Result<()> {
    const LEN: usize = 2 << 20;
    ranks::enter(|rank| {
        // NCCL starts the net plugin first, and that serves the counters.
        let _net = Plugin::load(&Source::own()?, None)?.init()?;
        let group = crate::gpu::join(rank)?;
        let (source, target) = (group.window(LEN, 0)?, group.window(LEN, 0)?);
        let bytes = Vec::from_iter((0..LEN).map(|at| (1 + at * at % 3) as u8));
        source.buffer.write(0, &bytes);
        let peer = (0, 1 - group.rank());
        group.finish([group.put(peer, (&source, 0), (&target, 0), LEN, None)?])?;
        wait(|| {
            group.progress()?;
            Ok((target.buffer.read(..) == bytes).then_some(()))
        })?;

        let counters = metrics::own().context("this process has no counters")?;
        let (payload, wire) = (counters.peers.iter()).fold((0, 0), |(payload, wire), peer| {
            (
                payload + peer.bytes_received,
                wire + peer.wire_bytes_received,
            )
        });
        ensure!(
            payload >= LEN as u64 && (1..payload / 2).contains(&wire),
            "{wire} for {payload}"
        );
        group.meet(rank)?;
        group.close([source, target])
    });
    let launch = Launch::this_test(2).env("RUSTNET_COMPRESS", "on");
    launch.run::<()>().map(drop)
}
