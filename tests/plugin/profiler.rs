//! NCCL's profiler callback.

use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use plugin_loader::net::{Opaque, Slot};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Code, Source, wait};

static CALLS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// What profilers take for version 1 of a socket event.
#[repr(C)]
struct Description(u8, [u8; 7], i32, i32, usize);

/// Takes the events of every parent but 99, and names each after its parent.
unsafe extern "C" fn record(
    event: *mut Opaque,
    action: i32,
    parent: Opaque,
    id: i64,
    description: *const Description,
) -> Code {
    // SAFETY: `event` is always valid, and so is a start's description.
    let call = unsafe {
        if action == 0 {
            if parent.addr() != 99 {
                *event = parent;
            }
            let (kind, op, len) = ((*description).0, (*description).3, (*description).4);
            format!("start {} {id:#x} {kind} op {op} len {len}", parent.addr())
        } else {
            format!("stop {} {action}", (*event).addr())
        }
    };
    CALLS.lock().unwrap().push(call);
    Code::SUCCESS
}

#[test]
fn each_transfer_starts_an_event_and_stops_it_when_done() {
    type Isend = extern "C" fn(Opaque, *mut u8, usize, i32, Opaque, usize, *mut Opaque) -> Code;
    ranks::enter(|_| {
        let plugin = plugin_loader::Plugin::load(&Source::own()?, Some(12))?;
        let (table, none) = (plugin.table(), null_mut());
        let buffer = Buffer::new(4096)?;
        let at = |offset| buffer.as_ptr().wrapping_add(offset);
        let made = |name, call: &mut dyn FnMut(*mut Opaque) -> Code| {
            let mut out = none;
            wait(|| {
                call(&mut out)
                    .check(name)
                    .map(|()| (out != none).then_some(out))
            })
        };
        // The loader's wrappers pass no profiler handles, so this calls the table itself.
        // SAFETY: the calls are NCCL's, in its order, on a buffer that outlives them.
        unsafe {
            let slots = plugin.library().symbol("ncclNetPlugin_v12").unwrap();
            let isend = *slots.cast::<Isend>().add(Slot::Isend as usize);
            let ctx = made("init", &mut |out| {
                table.init(out, 1, &mut -1, None, record as _)
            })?;
            let listener = made("listen", &mut |out| table.listen(ctx, 0, at(0), out))?;
            let connect = &mut |out| table.connect(ctx, 0, &mut -1, at(0), out, null_mut());
            let send = made("connect", connect)?;
            let recv = made("accept", &mut |out| table.accept(listener, out, null_mut()))?;

            let mut requests = vec![made("irecv", &mut |out| {
                let (data, tags) = (&mut [at(1024), at(2048), at(3072)], &mut [0, 1, 2]);
                let parents = &mut [1, 0, 2].map(without_provenance_mut);
                let (data, tags, lens) = (data.as_mut_ptr(), tags.as_mut_ptr(), &mut [500; 8]);
                table.irecv(
                    recv,
                    3,
                    data,
                    lens,
                    tags,
                    null_mut(),
                    parents.as_mut_ptr(),
                    out,
                )
            })?];
            for (tag, parent) in [(0, 3), (1, 99), (2, 0)] {
                let call = &mut |out| isend(send, at(0), 40, tag, none, parent, out);
                requests.push(made("isend", call)?);
            }
            for request in requests.into_iter().rev() {
                let mut done = 0;
                wait(|| {
                    table.test(request, &mut done, null_mut()).check("test")?;
                    Ok((done != 0).then_some(()))
                })?;
            }
        }
        Ok(CALLS.lock().unwrap().clone())
    });
    let calls: Vec<String> = Launch::this_test(1).run().unwrap().remove(0);
    let expected = [
        "start 1 0x20001 1 op 1 len 500",
        "start 2 0x20001 1 op 1 len 500",
        "start 3 0x20001 1 op 0 len 40",
        "start 99 0x20001 1 op 0 len 40",
        "stop 3 1",
        "stop 1 1",
        "stop 2 1",
    ];
    assert_eq!(calls, expected);
}
