//! A whole mux and a lane, used properly by their callers, with a peer that says anything.

use std::collections::HashMap;

use rustnet_codec::{MAX_BLOCK, encode};
use zerocopy::IntoBytes;

use super::{Choices, Pipe, encoded};
use crate::budget::{Budget, Use};
use crate::protocol::blocks::{Block, Ledger};
use crate::protocol::bulk::{Cut, FabricLink, Way};
use crate::protocol::frame::{Frame, MAX_TAIL, Piece, Target};
use crate::protocol::lane::{BLOCKS, Header, Incoming, Landing, RAW, Sink, Step};
use crate::protocol::{CommId, LINE, MAX_FABRIC_LINKS, MAX_GROUP, Mux, Notice, Opening, PUSHED};
use crate::{Error, Result};

pub(super) const PROOF: [u8; 16] = [7; 16];
const LONGEST: u32 = 140 << 10;
pub(super) static FILLER: [u8; LONGEST as usize] = [0x55; LONGEST as usize];
const MOST_BLOCKS: usize = 600;

struct Request {
    comm: CommId,
    sending: bool,
    slot: u8,
    blocks: Vec<Block>,
}

#[derive(Default)]
struct Victim {
    mux: Mux,
    control: Pipe,
    fabric_links: Vec<(Pipe, usize)>,
    links: Vec<FabricLink>,
    lane: (Pipe, Incoming),
    /// Those that have not been released, and whether each sends.
    comms: Vec<(CommId, bool)>,
    requests: Vec<Request>,
    ledger: Ledger,
    spent: Vec<Block>,
    /// What the peer has been told: buffers with the comm's number here, and offered slots.
    targets: Vec<(CommId, Target)>,
    offers: Vec<(CommId, u32)>,
    /// The peer numbers its own buffers in turn.
    buffers: u32,
    /// The numbers of the messages that were pushed to the peer.
    pushed: Vec<u32>,
    /// How many messages the peer has sent on each comm, and how many it has been sent.
    counts: HashMap<CommId, u32>,
}

/// Nothing is written outside an open receive or read outside an open send, whatever arrives.
pub fn mux(data: &[u8]) {
    let mut choices = Choices(data);
    let budget = Budget::new(16 << 20);
    let mut victim = Victim {
        mux: Mux::new(&budget),
        ..Victim::default()
    };
    victim.ledger.budgets.push(budget.clone());
    victim
        .mux
        .send_ahead(LINE..LONGEST as usize >> choices.below(3), 0);
    victim.reconnect(&mut choices);
    victim.connect(&mut choices);
    let opening = Opening {
        from: 1,
        listen: 0,
        label: 0,
        proof: PROOF,
    };
    victim.admit(&opening, &mut choices);
    while !choices.0.is_empty() && victim.requests.len() + victim.spent.len() < MOST_BLOCKS {
        victim.act(&mut choices);
        if !victim.settle(&mut choices) {
            break;
        }
    }
    victim.mux.fail_all(&crate::Error::remote("it is over"));
    while let Some(&(comm, _)) = victim.comms.last() {
        victim.release(comm);
    }
    assert!(victim.mux.open_requests() == 0 && victim.mux.live_comms() == 0);
    assert!(!victim.mux.expects_pieces());
    victim
        .spent
        .iter()
        .for_each(Block::check_untouched_since_reuse);
    drop(victim);
    assert_eq!(
        [Use::Buffers, Use::Windows].map(|of| budget.used(of)),
        [0, 0]
    );
}

fn pick<T: Copy + Default>(from: &[T], choices: &mut Choices<'_>) -> T {
    from.iter()
        .rev()
        .nth(choices.below(from.len().clamp(1, 4)))
        .copied()
        .unwrap_or_default()
}

impl Victim {
    fn act(&mut self, choices: &mut Choices<'_>) {
        let (comm, sending) = pick(&self.comms, choices);
        match choices.below(64) {
            0 => self.control.feed(choices.bytes()),
            1 => self.lane.0.feed(choices.bytes()),
            2 => self.connect(choices),
            3 | 4 => self.reconnect(choices),
            5 => self
                .mux
                .set_way([Way::Held, Way::Lanes, Way::Logged][choices.below(3)]),
            6 if !self.comms.is_empty() => self.release(comm),
            7 | 8 => self.feed_blocks(choices),
            9..14 => {
                let (piece, coding) = (self.piece(choices), choices.near(RAW).into());
                self.lane.0.feed(Header { piece, coding }.as_bytes());
                // Often only half, so that other frames find a piece under way.
                let len =
                    choices.near(piece.len.get()).min(LONGEST) as usize >> (choices.below(3) / 2);
                self.lane.0.feed(&FILLER[..len]);
            }
            14..34 if !self.comms.is_empty() => self.post(comm, sending, choices),
            34 => {
                let piece = self.piece(choices);
                let label = choices.near(piece.label().unwrap_or(0));
                self.control.feed_arrival(label, piece.size.get() as usize);
            }
            _ => {
                let frame = self.frame(comm, sending, choices);
                self.control.feed(&encoded(frame));
            }
        }
    }

    fn feed_blocks(&mut self, choices: &mut Choices<'_>) {
        let (piece, coding) = (self.piece(choices), BLOCKS.into());
        self.lane.0.feed(Header { piece, coding }.as_bytes());
        for raw in FILLER[..piece.len.get().min(LONGEST) as usize].chunks(MAX_BLOCK) {
            let mut block = raw.to_vec();
            let len = encode(raw, &mut block).unwrap_or(raw.len());
            let at = choices.below(len);
            block[at] = choices.near(block[at].into()) as u8;
            self.lane.0.feed(&choices.near(len as u32).to_le_bytes());
            self.lane.0.feed(&block[..len]);
        }
    }

    /// The number of the next message on `comm`, which this counts.
    fn count(&mut self, comm: CommId) -> u32 {
        let count = self.counts.entry(comm).or_default();
        std::mem::replace(count, *count + 1) | PUSHED
    }

    /// The peer gives each comm the number that it has here.
    fn connect(&mut self, choices: &mut Choices<'_>) {
        let comm = self.mux.open(0, 0, PROOF, PROOF);
        self.comms.push((comm, true));
        let (credit, bytes, recalled) = (choices.number(), choices.near(1 << 20), 0);
        self.control.feed(&encoded(Frame::Room { bytes, recalled }));
        self.control.feed(&encoded(Frame::Opened {
            comm,
            from: comm,
            credit,
            proof: PROOF,
        }));
    }

    fn admit(&mut self, opening: &Opening, choices: &mut Choices<'_>) {
        let comm = self.mux.admit(opening, PROOF, choices.flag());
        if choices.flag() {
            self.mux.note_gpu_memory(comm);
        }
        self.comms.push((comm, false));
    }

    fn reconnect(&mut self, choices: &mut Choices<'_>) {
        let (epoch, out) = (self.mux.epoch() + 1, self.mux.outbox());
        let received = choices
            .near([out.acked(), out.furthest()][epoch as usize % 2] as u32)
            .into();
        let devices: Vec<_> = (0..choices.below(4)).collect();
        let way = [Way::Lanes, Way::Logged][choices.below(2)];
        if self.mux.resume(epoch, received, &devices, way).is_err() {
            self.mux
                .resume(epoch, self.mux.outbox().acked(), &devices, way)
                .unwrap();
        }
        (self.control, self.lane) = Default::default();
        self.fabric_links = devices
            .iter()
            .map(|&device| (Pipe::default(), device))
            .collect();
        self.links = self
            .fabric_links
            .iter()
            .map(|(pipe, device)| FabricLink::new(Box::new(pipe.clone()), *device))
            .collect();
        if choices.below(4) < 3 {
            self.control.feed(&encoded(Frame::Resumed { epoch }));
        }
    }

    fn piece(&self, choices: &mut Choices<'_>) -> Piece {
        let (comm, target) = pick(&self.targets, choices);
        let size = choices.near(target.capacity);
        let offset = [0, (LINE * choices.below(4)) as u32][choices.below(2)];
        let len = [size.wrapping_sub(offset), LINE as u32][choices.below(2)];
        let [comm, buffer, offset, len] =
            [comm, target.buffer, offset, len].map(|likely| choices.near(likely).into());
        Piece {
            comm,
            buffer,
            size: size.into(),
            offset,
            len,
        }
    }

    fn target(&mut self, fresh: bool, choices: &mut Choices<'_>) -> Target {
        self.buffers += u32::from(fresh);
        let (memory, back) = (choices.below(8), if fresh { 0 } else { choices.below(3) });
        Target {
            buffer: choices.near(self.buffers.wrapping_sub(back as u32)),
            capacity: choices.near(LONGEST),
            on_gpu: memory > 5,
            address: u64::from(choices.number()).wrapping_sub(1),
            key_count: (choices.near(self.fabric_links.len() as u32) as usize).min(MAX_FABRIC_LINKS)
                as u8,
            keys: [0; MAX_FABRIC_LINKS],
        }
    }

    fn frame(&mut self, comm: CommId, sending: bool, choices: &mut Choices<'_>) -> Frame<'static> {
        let (comm, tag) = (choices.near(comm), choices.below(2) as i32);
        let (number, epoch) = (choices.number(), choices.near(self.mux.epoch()));
        let filler = |len: u32| &FILLER[..MAX_TAIL.min(len as usize)];
        match (choices.near(sending.into()) == 1, choices.below(40)) {
            (_, 32) => Frame::Room {
                bytes: number,
                recalled: choices.number(),
            },
            (_, 33) => Frame::Want {
                size: number,
                returned: choices.near(0),
            },
            (_, 34) => Frame::Lanes { most: number },
            (true, 35..) => Frame::Done {
                comm,
                buffer: pick(&self.pushed, choices),
                seen: number,
            },
            (false, 35..) => {
                let likely = LINE << (3 * choices.below(4));
                let size = choices.near(likely as u32);
                let target = Target::pushed(self.count(comm), size as usize);
                self.targets.push((comm, target));
                Frame::Push { comm, tag, size }
            }
            (_, 0) => Frame::Ack {
                offset: choices.near(self.mux.outbox().furthest() as u32),
            },
            (_, 1) => Frame::Resumed { epoch },
            (_, 2) => Frame::Note {
                text: filler(number),
            },
            (_, 3) => Frame::Open {
                from: self.comms.len() as u32,
                listen: 0,
                label: 0,
                proof: PROOF,
            },
            (_, 4) => Frame::Close {
                comm,
                misuse: tag == 1,
                reason: filler(number),
            },
            (true, 5..14) => Frame::ReadyToReceive {
                comm,
                tag,
                seen: number,
                target: self.target(true, choices),
            },
            (true, 14..20) if !self.offers.is_empty() => {
                let (comm, slot) = self.offers.swap_remove(choices.below(self.offers.len()));
                Frame::ClearToSend {
                    comm,
                    slot: choices.near(slot),
                    target: self.target(true, choices),
                }
            }
            (true, 20..24) => Frame::Need {
                comm,
                from: number,
                target: self.target(false, choices),
            },
            (true, 24..29) => Frame::Done {
                comm,
                buffer: self.target(false, choices).buffer,
                seen: number,
            },
            (true, _) => Frame::Credit {
                comm,
                bytes: choices.number(),
                seen: number,
            },
            (false, 5..12) => {
                self.count(comm);
                let payload = filler(number);
                Frame::Eager { comm, tag, payload }
            }
            (false, 12..22) => {
                self.count(comm);
                let size = pick(&self.targets, choices).1.capacity;
                Frame::ReadyToSend {
                    comm,
                    tag,
                    size: choices.near(size),
                    slot: number,
                }
            }
            (false, 22..28) => {
                let piece = self.piece(choices);
                Frame::Piece {
                    epoch,
                    piece,
                    payload: filler(piece.len.get()),
                }
            }
            (false, _) => {
                let Piece {
                    comm, buffer, size, ..
                } = self.piece(choices);
                Frame::Placed {
                    comm: comm.get(),
                    buffer: buffer.get(),
                    size: size.get(),
                    epoch: epoch * tag as u32,
                }
            }
        }
    }

    fn post(&mut self, comm: CommId, sending: bool, choices: &mut Choices<'_>) {
        let count = if sending {
            1
        } else {
            1 + choices.below(MAX_GROUP) / 5
        };
        let block = |_| {
            Block::new(
                choices.number().min(LONGEST) as usize,
                &[],
                choices.below(4) < 3,
            )
        };
        let blocks: Vec<_> = (0..count).map(block).collect();
        let buffers: Vec<_> = blocks
            .iter()
            .map(|block| (block.buffer(), choices.below(2) as i32))
            .collect();
        // SAFETY: the blocks live to the end, and are reused only once they are given back.
        let posted = unsafe {
            match sending {
                true if !matches!(self.mux.is_open(comm), Ok(true)) => return,
                true => self.mux.send(comm, buffers[0].0, buffers[0].1),
                false => self.mux.receive(comm, &buffers, choices.flag()),
            }
        };
        blocks.iter().for_each(|block| block.lend(&mut self.ledger));
        match posted {
            Ok(Some(slot)) => self.requests.push(Request {
                comm,
                sending,
                slot,
                blocks,
            }),
            _ => self.take_back(blocks),
        }
    }

    fn take_back(&mut self, blocks: Vec<Block>) {
        for mut block in blocks {
            block.check_guards();
            block.reuse(&mut self.ledger);
            self.spent.push(block);
        }
    }

    fn release(&mut self, comm: CommId) {
        self.mux.release(comm);
        self.comms.retain(|&(other, _)| other != comm);
        self.counts.remove(&comm);
        let abandoned = self.requests.extract_if(.., |request| request.comm == comm);
        let blocks = abandoned.flat_map(|request| request.blocks).collect();
        self.take_back(blocks);
    }

    /// Does all that a session would. Returns whether the session goes on.
    fn settle(&mut self, choices: &mut Choices<'_>) -> bool {
        if self.mux.read(&mut self.control).is_err() {
            return false;
        }
        while let Some(notice) = self.mux.next_notice() {
            if let Notice::Open(opening) = notice {
                self.admit(&opening, choices);
            }
        }
        let (pipe, lane) = &mut self.lane;
        let mut broken = self.mux.fence_wanted();
        while !broken {
            // SAFETY: a comm that fails in mid-piece has the lane dropped before its next step.
            match unsafe { lane.step(pipe, &mut Checked(&mut self.mux, &self.ledger)) } {
                Ok(Step::Moved | Step::Landed) => {}
                Ok(_) => break,
                Err(_) => broken = true,
            }
        }
        if broken {
            self.reconnect(choices);
        }
        // A peer can also get its word in before any piece is taken.
        if choices.below(4) < 3 {
            self.transmit();
        }
        let mut sizes = [0; MAX_GROUP];
        let done = self.requests.extract_if(.., |request| {
            let (comm, slot) = (request.comm, request.slot);
            if request.sending {
                return matches!(self.mux.collect_send(comm, slot), Ok(Some(_)));
            }
            let Ok(Some(count)) = self.mux.collect_receive(comm, slot, &mut sizes) else {
                return false;
            };
            assert_eq!(count, request.blocks.len());
            assert!(
                request
                    .blocks
                    .iter()
                    .zip(sizes)
                    .all(|(block, size)| size <= block.buffer().len)
            );
            true
        });
        let blocks = done.flat_map(|request| request.blocks).collect();
        self.take_back(blocks);
        true
    }

    fn transmit(&mut self) {
        let cut = Cut {
            shares: 3,
            sizes: (LINE, MAX_TAIL),
            paced: false,
        };
        while let Some(part) = self.mux.take_piece(cut) {
            let len = part.piece.range().unwrap().len();
            for address in part.keep.iter().map(|it| it.address).chain([part.address]) {
                self.ledger.holder(address..address + len);
            }
            self.mux.kept(&part);
        }
        self.mux.log_pieces();
        self.mux.post_writes(&mut self.links).unwrap();
        for range in self
            .fabric_links
            .iter()
            .flat_map(|(pipe, _)| pipe.written())
        {
            self.ledger.holder(range);
        }
        self.mux.reap_writes(&mut self.links).unwrap();
        self.mux.flush(&mut self.control).unwrap();

        let said = self.control.said();
        let mut rest = &said[..];
        // After a hostile rewind the stream may start inside a frame.
        while let Ok(Some((frame, len))) = Frame::decode(rest) {
            match frame {
                Frame::ReadyToReceive { comm, target, .. }
                | Frame::ClearToSend { comm, target, .. } => self.targets.push((comm, target)),
                Frame::ReadyToSend { comm, slot, .. } => {
                    self.count(comm);
                    self.offers.push((comm, slot));
                }
                Frame::Eager { comm, .. } => _ = self.count(comm),
                Frame::Push { comm, .. } => {
                    let number = self.count(comm);
                    self.pushed.push(number);
                }
                _ => {}
            }
            rest = &rest[len..];
        }
    }
}

struct Checked<'a>(&'a mut Mux, &'a Ledger);

impl Sink for Checked<'_> {
    fn begin(&mut self, piece: &Piece) -> Result<Landing> {
        let landing = self.0.begin_piece(piece)?;
        self.1
            .check_landing(landing.address, piece.len.get() as usize);
        Ok(landing)
    }

    fn end(&mut self, piece: &Piece, _: usize) -> Result<()> {
        self.0.end_piece(piece)
    }

    fn refuse(&mut self, piece: &Piece, why: Error) -> Error {
        self.0.fail(piece.comm.get(), why.clone());
        why
    }
}
