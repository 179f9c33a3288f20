//! Three hosts without a switch, where each cable is a subnet.

use anyhow::Result;
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Plugin, Source, logger};

use crate::guest::{Guest, PATIENCE};

/// Each names its first device, which leads to only one of its neighbours.
#[test]
fn each_neighbour_is_reached_over_its_own_cable() -> Result<()> {
    ranks::enter(|rank| {
        let context = Plugin::load(&Source::own()?, None)?.init()?;
        let (sender, receiver) = rank.ring(&context, 0)?;
        let buffer = Buffer::new(100_000)?;
        for from in 0..3 {
            if rank.index() == from {
                buffer.fill(.., from as u64);
                sender.send(sender.register(&buffer)?.span(..), 0)?;
            } else if rank.index() == (from + 1) % 3 {
                receiver.recv(receiver.register(&buffer)?.span(..), 0)?;
                buffer.verify(.., from as u64)?;
            }
        }
        rank.all_gather(())?;
        Ok(logger::lines())
    });
    let mut guest = Guest::enter()?;
    guest.change(
        "ip link add veth4 type veth peer name veth5
         for n in 4 5; do
             ip address add 10.77.2.$n/24 dev veth$n; ip link set veth$n up
             rdma link add rxe$n type rxe netdev veth$n
         done",
        "rdma link delete rxe4; rdma link delete rxe5; ip link delete veth4",
    )?;
    let hosts = [["rxe0", "rxe5"], ["rxe1", "rxe2"], ["rxe3", "rxe4"]];
    let launch = Launch::this_test(3).deadline(2 * PATIENCE);
    let launch = (0..3).fold(launch, |launch, rank| {
        launch.rank_env(rank, "NCCL_IB_HCA", hosts[rank].join(","))
    });
    for (lines, devices) in launch.run::<Vec<logger::Line>>()?.iter().zip(hosts) {
        assert!(
            lines.iter().all(|it| it.level != logger::WARN),
            "{lines:#?}"
        );
        for taken in devices.map(|device| format!("takes {device} ")) {
            assert!(
                lines.iter().any(|it| it.text.contains(&taken)),
                "{lines:#?}"
            );
        }
    }
    Ok(())
}
