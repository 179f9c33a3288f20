//! What programs written for other plugins expect, though NCCL does not.

use anyhow::{Context, ensure};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Buffer, Code, Plugin, Source, wait};

#[test]
fn a_listener_accepts_comms_until_it_is_closed() {
    ranks::enter(|_| {
        let context = Plugin::load(&Source::own()?, None)?.init()?;
        let (listener, handle) = context.listen(0)?;
        let buffers = [Buffer::new(100)?, Buffer::new(100)?];
        let mut pairs = Vec::new();
        for _ in 0..3 {
            let mut handle = handle.clone();
            let send = wait(|| context.connect(0, &mut handle))?;
            pairs.push((send, wait(|| listener.accept())?));
        }
        listener.close()?;
        for (seed, (send, recv)) in (0..).zip(&pairs) {
            buffers[0].fill(.., seed);
            send.send(send.register(&buffers[0])?.span(..), 0)?;
            recv.recv(recv.register(&buffers[1])?.span(..), 0)?;
            buffers[1].verify(.., seed)?;
        }
        let mut handle = handle;
        let late = wait(|| context.connect(0, &mut handle)).err();
        ensure!(
            late.as_ref().and_then(Code::of) == Some(Code::INVALID_USAGE),
            "{late:?}"
        );
        Ok(())
    });
    Launch::this_test(1).run::<()>().unwrap();
}

#[test]
fn a_send_to_a_receiver_that_has_deregistered_fails_in_test() {
    ranks::enter(|_| {
        let context = Plugin::load(&Source::own()?, None)?.init()?;
        let ((send, recv), later) = (context.pair(0, 0)?, context.pair(0, 0)?);
        let buffer = Buffer::new(1 << 20)?;
        let into = recv.register(&buffer)?;
        wait(|| recv.irecv(&[(into.span(..), 0)]))?;
        into.deregister()?;
        // Once a message has gone there and back, the sender has heard of it.
        let back = context.pair(0, 0)?;
        for (send, recv) in [&later, &back] {
            send.send(send.register(&buffer)?.span(..8), 0)?;
            recv.recv(recv.register(&buffer)?.span(..8), 0)?;
        }
        let from = send.register(&buffer)?;
        let mut requests = Vec::new();
        for _ in 0..8 {
            requests.push(send.isend(from.span(..), 0)?.context("declined")?);
        }
        let error = send.wait(requests.remove(0)).err().context("it was sent")?;
        ensure!(Code::of(&error) == Some(Code::REMOTE), "{error}");
        ensure!(
            send.isend(from.span(..), 0).is_err(),
            "a known failure was hidden"
        );
        Ok(())
    });
    Launch::this_test(1).run::<()>().unwrap();
}
