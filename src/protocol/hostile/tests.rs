//! Each fuzz target on seeded bytes, and the floods that random bytes would never make.

use super::mux::{FILLER, PROOF};
use super::{Pipe, encoded};
use crate::protocol::bulk::Way;
use crate::protocol::frame::{Frame, MAX_TAIL};
use crate::protocol::{CommId, Fault, MAX_SENDS, Mux, Notice, Opening, WINDOW};

fn run(body: fn(&[u8]), rounds: u64, longest: usize) {
    for seed in 0..rounds {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut data = vec![0; rng.usize(..=longest)];
        rng.fill(&mut data);
        assert!(
            std::panic::catch_unwind(|| body(&data)).is_ok(),
            "with seed {seed}"
        );
    }
}

#[test]
fn handles() {
    run(super::handle, 2000, 140);
}

#[test]
fn frames() {
    run(super::frames, 20_000, 80);
}

#[test]
fn handshakes() {
    run(super::handshake, 1000, 400);
}

#[test]
fn a_whole_mux_and_a_lane() {
    run(super::mux, if cfg!(miri) { 8 } else { 2000 }, 600);
}

fn linked() -> (Mux, Pipe, CommId) {
    let mut mux = Mux::default();
    mux.resume(1, 0, &[], Way::Lanes).unwrap();
    let opening = Opening {
        from: 0,
        listen: 0,
        label: 0,
        proof: PROOF,
    };
    let comm = mux.admit(&opening, PROOF, false);
    (mux, Pipe::default(), comm)
}

#[test]
fn a_comm_holds_only_so_much_for_a_late_receiver() {
    let (comm, tag, payload) = (0, 0, &FILLER[..1000]);
    let offer = Frame::ReadyToSend {
        comm,
        tag,
        size: 1,
        slot: 0,
    };
    for (frame, most) in [
        (Frame::Eager { comm, tag, payload }, WINDOW as usize / 1000),
        (offer, MAX_SENDS),
    ] {
        let (mut mux, mut pipe, comm) = linked();
        pipe.feed(&encoded(frame).repeat(most + 1));
        while mux.read(&mut pipe).unwrap() {}
        assert!(
            mux.check(comm)
                .unwrap_err()
                .to_string()
                .contains("broke the protocol")
        );
    }
}

#[test]
fn replies_that_are_never_acknowledged_end_the_session() {
    let (mut mux, mut pipe, _) = linked();
    let open = encoded(Frame::Open {
        from: 0,
        listen: 0,
        label: 0,
        proof: PROOF,
    });
    let reason = " ".repeat(MAX_TAIL);
    let fault = (0..2000).find_map(|_| {
        pipe.feed(&open);
        let fault = mux.read(&mut pipe).err();
        while let Some(Notice::Open(opening)) = mux.next_notice() {
            mux.refuse(&opening, &reason);
        }
        fault
    });
    assert!(matches!(fault, Some(Fault::Peer(_))));
}

#[test]
fn acknowledgements_alone_do_not_pile_up_at_the_peer() {
    let (mut mux, mut pipe, _) = linked();
    pipe.feed(&encoded(Frame::Ack { offset: 0 }).repeat(30_000));
    while mux.read(&mut pipe).unwrap() {}
    mux.flush(&mut pipe).unwrap();
    let said = pipe.said();
    let last = Frame::decode(&said[said.len() - 12..]).unwrap();
    assert!(matches!(last, Some((Frame::Ack { offset: 1.. }, _))));
}
