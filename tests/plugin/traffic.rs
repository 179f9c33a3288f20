//! What messages cost the calling thread, and the class that they carry.

use std::cell::Cell;
use std::ffi::c_void;

use plugin_loader::net::Config;
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Plugin, Source};

use crate::transfer::transfer;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Takes the place of one of glibc's allocators, for every library of this process.
macro_rules! count {
    ($($name:ident = $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> *mut c_void;
            }
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
            // SAFETY: it is the function that the caller meant.
            unsafe { $real($($argument),*) }
        }
    )*};
}

count! {
    malloc = __libc_malloc(size: usize);
    calloc = __libc_calloc(count: usize, size: usize);
    realloc = __libc_realloc(block: *mut c_void, size: usize);
}

#[test]
fn sending_receiving_and_testing_allocate_nothing() {
    ranks::enter(|_| {
        let context = crate::plugin()?.init()?;
        let pair = context.pair(0, 0)?;
        let (from, to) = (Buffer::new(1 << 20)?, Buffer::new(1 << 20)?);
        let before = ALLOCATIONS.get();
        let source = pair.0.register(&from)?;
        assert!(ALLOCATIONS.get() > before, "the plugin's are not counted");
        let target = pair.1.register(&to)?;
        let round = || {
            let lens = [0, 8, 4096, 65536, 200_000, 1 << 20].repeat(20);
            let before = ALLOCATIONS.get();
            for len in lens {
                transfer(&pair, source.span(..len), target.span(..), || Ok(()))?;
            }
            anyhow::Ok(ALLOCATIONS.get() - before)
        };
        // Buffers and streams are made on first use, which depends on timing.
        (0..10).map(|_| round()).collect::<Result<Vec<_>, _>>()
    });
    for cores in ["1", "4"] {
        let launch = Launch::this_test(1).env("RUSTNET_CORES", cores);
        let launch = launch.env("RUSTNET_TRANSPORT", "tcp");
        let rounds: Vec<usize> = launch.run().unwrap().remove(0);
        assert!(rounds.contains(&0), "{cores} cores: {rounds:?}");
    }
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
        let classes = (3..200).filter_map(|number| {
            // SAFETY: the number is only asked questions, which fail if it is no socket.
            let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
            let socket = socket2::SockRef::from(&descriptor);
            socket.peer_addr().ok()?.as_socket()?;
            socket.tos_v4().ok()
        });
        Ok(classes.collect::<Vec<_>>())
    });
    let launch = Launch::this_test(3).env("RUSTNET_TRANSPORT", "tcp");
    for classes in launch.run::<Vec<u32>>().unwrap() {
        let all = classes.len() >= 2 && classes.iter().all(|class| *class == 104);
        assert!(all, "{classes:?}");
    }
}
