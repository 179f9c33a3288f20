//! What messages cost the calling thread, and the class that they carry.

use std::time::Duration;

use plugin_loader::net::Config;
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Plugin, Source, wait_for};

use crate::cost::{SystemCalls, allocations};
use crate::transfer::transfer;

#[test]
fn sending_receiving_and_testing_allocate_nothing() {
    ranks::enter(|_| {
        let context = crate::plugin()?.init()?;
        let pair = context.pair(0, 0)?;
        let (from, to) = (Buffer::new(1 << 20)?, Buffer::new(1 << 20)?);
        let before = allocations();
        let source = pair.0.register(&from)?;
        assert!(allocations() > before, "the plugin's are not counted");
        let target = pair.1.register(&to)?;
        let round = || {
            let lens = [0, 8, 4096, 65536, 200_000, 1 << 20].repeat(20);
            let before = allocations();
            for len in lens {
                transfer(&pair, source.span(..len), target.span(..), || Ok(()))?;
            }
            anyhow::Ok(allocations() - before)
        };
        // The first round makes the buffers. A few may still double later, as timing has it.
        (0..10).map(|_| round()).collect::<Result<Vec<_>, _>>()
    });
    for cores in ["1", "4"] {
        let launch = Launch::this_test(1).env("RUSTNET_CORES", cores);
        let launch = launch.env("RUSTNET_TRANSPORT", "tcp");
        let rounds: Vec<usize> = launch.run().unwrap().remove(0);
        let later: usize = rounds[1..].iter().sum();
        assert!(later < 10, "{cores} cores: {rounds:?}");
    }
}

#[test]
fn a_small_message_takes_one_system_call_each_way() {
    ranks::enter(|_| {
        let pair = crate::plugin()?.init()?.pair(0, 0)?;
        let (from, to) = (Buffer::new(4096)?, Buffer::new(4096)?);
        let (source, target) = (pair.0.register(&from)?, pair.1.register(&to)?);
        let calls = SystemCalls::watch()?;
        for len in [8, 4096] {
            calls.expect(&[libc::SYS_sendto, libc::SYS_recvfrom], || {
                transfer(&pair, source.span(..len), target.span(..), || Ok(()))
            })?;
        }
        Ok(())
    });
    let launch = Launch::this_test(1).env("RUSTNET_TRANSPORT", "tcp");
    launch.run::<()>().unwrap();
}

#[test]
fn every_connection_carries_the_communicators_traffic_class() {
    ranks::enter(|rank| {
        let plugin = Plugin::load(&Source::own()?, Some(10 + rank.index() as u8))?;
        let context = plugin.init_with(Config {
            traffic_class: 104,
            ..Config::default()
        })?;
        let pair = context.pair(0, 0)?;
        crate::carry(&pair, 4 << 20)?;
        let class = |number| {
            // SAFETY: the number is only asked questions, which fail if it is no socket.
            let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
            let socket = socket2::SockRef::from(&descriptor);
            socket.peer_addr().ok()?.as_socket()?;
            socket.tos_v4().ok()
        };
        let classes = || (3..200).filter_map(class).collect::<Vec<_>>();
        // An accepted connection has none until its handshake ends.
        let settled = || Ok(Some(classes()).filter(|classes| !classes.contains(&0)));
        Ok(wait_for(Duration::from_secs(10), settled)?.unwrap_or_else(classes))
    });
    let launch = Launch::this_test(3).env("RUSTNET_TRANSPORT", "tcp");
    for classes in launch.run::<Vec<u32>>().unwrap() {
        let all = classes.len() >= 2 && classes.iter().all(|class| *class == 104);
        assert!(all, "{classes:?}");
    }
}
