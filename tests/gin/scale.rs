//! Groups so large that idle peers take turns. `gin/64-ranks` wants a release build and more cores.

use anyhow::Result;
use plugin_loader::gin::AllToAll;
use plugin_loader::ranks::{self, Launch};

#[test]
fn twelve_ranks_make_an_all_to_all() -> Result<()> {
    ranks::enter(|rank| {
        let group = crate::gpu::join(rank)?;
        let mut exchange = AllToAll::new(&group, 40 << 10)?;
        for len in [8, 40 << 10] {
            exchange.round(&group, len)?;
        }
        group.meet(rank)?;
        group.close(exchange.windows())
    });
    Launch::this_test(12).run::<()>().map(drop)
}
