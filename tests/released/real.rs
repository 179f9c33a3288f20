//! A rank of the release itself meets one of ours. `make test-released` builds it, and runs this.

use std::time::Duration;

use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Code, Plugin, Source};

/// Each sends to the other, as in a ring.
#[test]
fn both_ranks_work_or_say_at_once_why_not() {
    ranks::enter(|rank| {
        let sources: [Source; 2] = rank.input()?;
        let context = Plugin::load(&sources[rank.index()], None)?.init()?;
        let exchange = || {
            let (sender, receiver) = rank.ring(&context, 0)?;
            let buffer = Buffer::new(1 << 20)?;
            for from in 0..2 {
                if rank.index() == from {
                    buffer.fill(.., from as u64);
                    sender.send(sender.register(&buffer)?.span(..), 0)?;
                } else {
                    receiver.recv(receiver.register(&buffer)?.span(..), 0)?;
                    buffer.verify(.., from as u64)?;
                }
            }
            anyhow::Ok(())
        };
        let outcome = exchange();
        rank.all_gather(())?;
        match outcome {
            Err(error) if Code::of(&error) == Some(Code::INVALID_USAGE) => {
                Ok(Some(error.to_string()))
            }
            outcome => outcome.map(|()| None),
        }
    });
    let released = std::env::var_os("RELEASED").expect("RELEASED names the release's library");
    let sources = [Source::File(released.into()), Source::own().unwrap()];
    let launch = Launch::this_test(2).input(sources);
    let launch = launch.deadline(Duration::from_secs(20));
    let errors: Vec<Option<String>> = launch.run().unwrap();
    println!("{errors:#?}");
    for error in errors.into_iter().flatten() {
        let clear = error.contains("version") && error.contains("same release");
        assert!(clear, "{error}");
    }
}
