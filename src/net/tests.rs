//! Tests that need two comms in this process, and a way past the public calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Buffer, ConnectOptions, Context, Host, MAX_GROUP, RecvComm, SendComm};
use crate::devices::Devices;
use crate::events::Log;
use crate::settings::{Settings, Source};
use crate::{ErrorKind, Plugin};

const PATIENCE: Duration = Duration::from_secs(120);

pub fn wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::yield_now();
    }
}

struct OverTcp;

impl Plugin for OverTcp {
    const NAME: &'static std::ffi::CStr = c"test";
}

/// A context, and both ends of a comm over loopback.
pub fn connected(mut settings: Settings) -> (Context, SendComm, RecvComm) {
    settings.env.set("NCCL_SOCKET_IFNAME", "lo", Source::Plugin);
    let devices = Devices::discover::<OverTcp>(&settings, &Log::silent()).unwrap();
    let host = Host::new(Arc::new(settings), Arc::new(devices));
    let context = Context::new(&host, Log::silent(), None);
    let (listener, handle) = context.listen(0).unwrap();
    let options = ConnectOptions::default();
    let sender = wait_for(|| context.connect(0, &handle, options).unwrap());
    let receiver = wait_for(|| listener.accept().unwrap());
    (context, sender, receiver)
}

pub fn session_of(sender: &SendComm) -> &Arc<crate::session::Session> {
    &sender.session
}

#[test]
fn a_panic_in_a_callers_thread_fails_both_ends() {
    let (_context, sender, receiver) = connected(Settings::default());
    // SAFETY: the buffer is empty.
    let slot = unsafe { receiver.irecv(&[(Buffer::default(), 0)], false) };
    let slot = slot.unwrap().unwrap();

    let bug = || {
        sender
            .session
            .poll::<()>(|_| panic!("a bug under the lock"))
    };
    assert!(crate::sys::contain(bug).is_err());

    assert_eq!(sender.progress().unwrap_err().kind(), ErrorKind::Internal);
    let error = wait_for(|| receiver.test(slot, &mut [0; MAX_GROUP]).err());
    assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
}
