//! GIN's direct link from a rank to itself.

use anyhow::{Result, ensure};
use plugin_loader::gin::{Group, Plugin, STRICT_ORDER, Signal};
use plugin_loader::{Library, Source, ranks};

use crate::host::{assert_holds, control, host, trace};

#[test]
fn an_add_that_was_answered_is_not_in_doubt_when_a_later_write_fails() -> Result<()> {
    ranks::enter(|rank| {
        const LEN: usize = 1 << 20;
        let library = Box::leak(Box::new(Library::open(Source::own()?.path())?));
        let group = Group::join(Plugin::all(library)[0], rank, 0)?;
        let (from, to) = (group.window(LEN, 0)?, group.window(LEN, 0)?);
        let signals = group.window(8, STRICT_ORDER)?;
        from.buffer.fill(.., 1);
        // SAFETY: that is its type.
        unsafe { control::<extern "C" fn()>("stand_in_break_large_writes")?() };
        // So that the plugin's own thread stands by, and all go out in one round.
        group.progress()?;
        let signal = group.signal((0, 0), Signal::Increment(&signals, 0))?;
        let put = |len| group.put((0, 0), (&from, 0), (&to, 0), len, None);
        // The completion of the first covers the add, and is polled together with the failure.
        group.finish([signal, put(64 << 10)?, put(LEN)?])?;
        ensure!(signals.word(0) == 1);
        to.buffer.verify(.., 1)
    });
    assert_holds(
        &trace(&host("NCCL_IB_PCI_RELAXED_ORDERING=0"))?,
        &["status 4"],
    );
    Ok(())
}
