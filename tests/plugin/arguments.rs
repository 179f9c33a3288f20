//! Null and impossible arguments give errors, on every table.

use std::ptr::{null_mut, without_provenance_mut};

use plugin_loader::net::{Config, HOST, Opaque, VERSIONS};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Code, Plugin, Source, logger};

const STALE: Opaque = without_provenance_mut(0x5700);

#[test]
fn a_null_logger_and_null_device_handles_do_no_harm() {
    ranks::enter(|rank| {
        let plugin = Plugin::load(&Source::own()?, Some(6 + rank.index() as u8))?;
        let context = plugin.init_with(Config {
            logger: None,
            ..Config::default()
        })?;
        assert!(plugin.properties(99).is_err());
        let (listener, mut handle) = context.listen(0)?;
        let send = plugin_loader::wait(|| context.connect_with(0, &mut handle, None))?;
        let recv = plugin_loader::wait(|| listener.accept_with(None))?;
        crate::carry(&(send, recv), 100)
    });
    Launch::this_test(VERSIONS.count()).run::<()>().unwrap();
}

#[test]
fn impossible_arguments_are_refused_by_name_and_spare_the_comm() {
    ranks::enter(|rank| {
        let plugin = Plugin::load(&Source::own()?, Some(6 + rank.index() as u8))?;
        assert!(plugin.devices().is_err(), "`init` comes first");
        let context = plugin.init()?;
        let pair = context.pair(0, 0)?;
        let (table, ctx, send, recv) = (plugin.table(), context.raw(), pair.0.raw(), pair.1.raw());
        let buffer = Buffer::new(128)?;
        let (data, none) = (buffer.as_ptr(), null_mut());

        // Each call must also clear its output, which NCCL does not.
        let refused = |reason: &str, call: &dyn Fn(*mut Opaque) -> Code| {
            let mut out = STALE;
            assert_eq!(call(&mut out), Code::INVALID_ARGUMENT, "{reason}");
            let warning = logger::last_warning().unwrap();
            assert!(warning.contains(reason), "{warning}");
            assert!(out.is_null(), "{reason}");
        };
        // SAFETY: every pointer is null, which the plugin checks, or valid.
        unsafe {
            let irecv = |comm, n, out| {
                let (starts, lens, tags) = (&mut [data; 9], &mut [1; 8], &mut [0; 9]);
                let (starts, tags) = (starts.as_mut_ptr(), tags.as_mut_ptr());
                table.irecv(comm, n, starts, lens, tags, null_mut(), null_mut(), out)
            };
            let connect = |handle, out| table.connect(ctx, 0, null_mut(), handle, out, null_mut());
            refused("no device 7", &|out| table.listen(ctx, 7, data, out));
            refused("`dev` is negative", &|out| table.listen(ctx, -1, data, out));
            refused("`handle`", &|out| table.listen(ctx, 0, null_mut(), out));
            refused("`handle`", &|out| connect(null_mut(), out));
            refused("listener", &|out| table.accept(none, out, null_mut()));
            refused("`comm`", &|out| table.reg_mr(none, data, 1, HOST, out));
            refused("kind of memory", &|out| table.reg_mr(send, data, 1, 9, out));
            refused("`comm`", &|out| table.isend(none, data, 1, 0, none, out));
            refused("`data`", &|out| {
                table.isend(send, null_mut(), 1, 0, none, out)
            });
            refused("only receives", &|out| {
                table.isend(recv, data, 1, 0, none, out)
            });
            refused("only sends", &|out| irecv(send, 1, out));
            refused("0 buffers", &|out| irecv(recv, 0, out));
            refused("9 buffers", &|out| irecv(recv, 9, out));
            for code in [
                table.devices(null_mut()),
                table.get_properties(0, none),
                table.listen(ctx, 0, data, null_mut()),
                table.isend(send, data, 1, 0, none, null_mut()),
                irecv(recv, 1, null_mut()),
                table.test(none, &mut 0, null_mut()),
            ] {
                assert_eq!(code, Code::INVALID_ARGUMENT);
            }

            // NCCL makes these calls after a failed set-up.
            table.dereg_mr(send, none).check("deregMr")?;
            table.dereg_mr(none, none).check("deregMr")?;
            table.close_send(none).check("closeSend")?;
            table.close_recv(none).check("closeRecv")?;
            table.close_listen(none).check("closeListen")?;
            if plugin.version() >= 11 {
                table.finalize(none).check("finalize")?;
            }
        }
        crate::carry(&pair, 100)
    });
    Launch::this_test(VERSIONS.count()).run::<()>().unwrap();
}

/// NCCL 2.28 passes whatever a failed `init` left to `finalize`, or to `free`.
#[test]
fn a_failed_init_leaves_no_context_and_a_later_one_works() {
    ranks::enter(|_| {
        let plugin = crate::plugin()?;
        let mut ctx = STALE;
        // SAFETY: the outputs are valid, and the callbacks may be null.
        let code = unsafe { (plugin.table()).init(&mut ctx, 1, &mut 256, None, null_mut()) };
        assert_eq!((code, ctx), (Code::INVALID_ARGUMENT, null_mut()));
        crate::exercise(&plugin.init()?, 0)
    });
    Launch::this_test(1).run::<()>().unwrap();
}
