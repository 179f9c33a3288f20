//! Which side queue each comm's writes take.

use super::ring::MAX_SIDES;

/// So many comms to one peer have queue pairs to themselves, as all do with NCCL's built-in IB.
const COMMS: usize = 8;

pub struct Steering {
    /// How many each comm takes in turn.
    width: usize,
    next_home: u8,
    /// By the low bits of a comm's number: its first side queue, and its turn.
    comms: [Option<(u8, u8)>; 256],
}

impl Steering {
    pub fn new(width: usize) -> Self {
        Self {
            width: width.min(MAX_SIDES),
            next_home: 0,
            comms: [None; 256],
        }
    }

    pub fn sides_wanted(&self) -> usize {
        (COMMS * self.width).min(MAX_SIDES)
    }

    /// One of `sides`. Comms get theirs as they first need them, so the busy ones are spread evenly.
    pub fn choose(&mut self, comm: u32, sides: usize) -> usize {
        let (home, turn) = self.comms[comm as usize % 256].get_or_insert_with(|| {
            let home = self.next_home;
            self.next_home = ((usize::from(home) + self.width) % sides) as u8;
            (home, 0)
        });
        let side = usize::from(*home + *turn);
        *turn = if usize::from(*turn) + 1 < self.width {
            *turn + 1
        } else {
            0
        };
        if side < sides { side } else { side % sides }
    }
}
