//! The loader's library: ranks, and NCCL's built-in transport.

use std::time::Duration;

use plugin_loader::ranks::{self, Failure, FailureKind, Launch, PARENT};
use plugin_loader::{Buffer, Plugin, Source};

#[test]
fn a_ring_of_ranks_moves_data_over_the_built_in_socket() {
    ranks::enter(|rank| {
        let context = Plugin::load(&rank.input()?, None)?.init()?;
        let (send, recv) = rank.ring(&context, 0)?;
        let buffer = Buffer::new(2000)?;
        buffer.fill(..700, rank.index() as u64);
        send.send(send.register(&buffer)?.span(..700), 0)?;
        let len = recv.recv(recv.register(&buffer)?.span(1000..), 0)?;
        buffer.verify(1000..1000 + len, (rank.index() as u64 + 2) % 3)?;
        Ok((
            context.plugin().name(),
            rank.all_gather(len + rank.index())?,
        ))
    });
    let Some(library) = crate::libnccl() else {
        return;
    };
    let launch = Launch::this_test(3).input(Source::Socket(library));
    let results: Vec<(String, Vec<usize>)> = launch.run().unwrap();
    assert_eq!(results, vec![("Socket".into(), vec![700, 701, 702]); 3]);
}

#[test]
fn errors_crashes_and_hangs_are_told_apart() {
    ranks::enter(|rank| {
        rank.doing("misbehaving");
        rank.send(PARENT, ())?;
        match (rank.index(), std::env::var("FAULT").as_deref()) {
            (1, Ok("error")) => anyhow::bail!("on purpose"),
            (1, Ok("exit")) => std::process::exit(0),
            _ => rank.recv::<()>(PARENT),
        }
    });
    for (fault, seconds, kind, reason) in [
        ("error", 60, FailureKind::Error, "rank 1 failed: on purpose"),
        ("exit", 60, FailureKind::Crash, "code 0 while misbehaving"),
        ("hang", 1, FailureKind::Hang, "rank 0 was stuck after 1s"),
    ] {
        let launch = Launch::this_test(2).deadline(Duration::from_secs(seconds));
        let launch = launch.prefix(1, ["env", &format!("FAULT={fault}")]);
        let failure: Failure = launch.run::<()>().unwrap_err().downcast().unwrap();
        assert_eq!(failure.kind, kind, "{failure}");
        assert!(failure.reason.contains(reason), "{failure}");
    }
}
