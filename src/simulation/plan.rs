//! What the callers of one schedule set out to do.

use std::sync::LazyLock;

use fastrand::Rng;

use super::world::Story;
use crate::protocol::blocks::LARGEST;
use crate::protocol::{MAX_EAGER, MAX_GROUP, MAX_RECEIVES, MAX_SENDS, WINDOW};

/// Messages are slices of this. Its first half compresses.
static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(0);
    let byte = |at| rng.u8(1..if at < 50_000 && at % 2 == 0 { 4 } else { 0xff });
    let period: Vec<_> = (0..100_003).map(byte).collect();
    period.repeat(LARGEST / period.len() + 2)
});

#[derive(Clone, Copy)]
pub struct Message {
    pub tag: usize,
    pub bytes: &'static [u8],
    pub capacity: usize,
}

/// How a comm ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Each end closes as soon as it is done, and neither may see an error.
    Finished,
    Refused,
    /// One message is larger than its buffer.
    Oversize,
    /// One end closes so many ticks after it began, or first withdraws a buffer's memory.
    Aborted {
        sender: bool,
        after: u64,
        withdraw: bool,
    },
}

impl Fate {
    /// The same, unless it is an abort.
    fn finished(self) -> Self {
        match self {
            Self::Aborted { .. } => Self::Finished,
            other => other,
        }
    }
}

pub struct Plan {
    /// The rank that sends, and the one that receives.
    pub from: usize,
    pub to: usize,
    /// The least time between two sends, in microseconds.
    pub pace: u64,
    /// It stays open until its traffic is on the best path.
    pub lingers: bool,
    /// The receives in order. The sender keeps only the order within each tag.
    pub groups: Vec<Vec<Message>>,
    pub fate: Fate,
    /// How many requests are open at most: for each tag of the sender, and at the receiver.
    pub depths: (usize, usize),
    /// The receiver's device can take GPU memory, and whether it has registered some. With that,
    /// messages of any size wait for their buffers.
    pub gpu: (bool, bool),
    pub polled: bool,
    /// It connects only once the comm before it is closed, and so may get its number.
    pub follows: bool,
    /// The receiver waits for so many ticks, and perhaps for the comm before it to be closed.
    pub late: (u64, bool),
}

fn message(rng: &mut Rng, tag: usize, size: usize) -> Message {
    let spare = [0, rng.usize(..300), MAX_EAGER + 1][rng.usize(..3)];
    Message {
        tag,
        bytes: &TEXT[rng.usize(..100_000)..][..size],
        capacity: LARGEST.min(size + spare),
    }
}

/// Makes receives of `messages`, which keep their order.
fn group(rng: &mut Rng, mut messages: &[Message]) -> Vec<Vec<Message>> {
    let (widest, mut groups) = ([1, 3, MAX_GROUP][rng.usize(..3)], Vec::new());
    while let Some(group) = messages
        .split_off(..rng.usize(1..=widest).min(messages.len()))
        .filter(|group| !group.is_empty())
    {
        groups.push(group.to_vec());
    }
    groups
}

fn plain(rng: &mut Rng, messages: &[Message]) -> Plan {
    Plan {
        from: 0,
        to: 1,
        pace: 0,
        lingers: false,
        groups: group(rng, messages),
        fate: Fate::Finished,
        depths: (
            [1, 3, 8][rng.usize(..3)],
            [1, 3, MAX_RECEIVES][rng.usize(..3)],
        ),
        gpu: (rng.u8(..4) == 0, false),
        polled: rng.bool(),
        follows: false,
        late: (0, false),
    }
}

/// A few messages of every kind. Most are short, which is what makes many schedules affordable.
fn mixed(rng: &mut Rng) -> Plan {
    let (tags, gpu) = (rng.usize(1..=3), rng.bool());
    let messages: Vec<_> = (0..rng.usize(1..=10))
        .map(|_| {
            let size = match rng.u8(..32) {
                0..4 => 0,
                4 => MAX_EAGER + rng.usize(..2),
                5..14 if !gpu => MAX_EAGER + rng.usize(1..2000),
                5 if rng.u8(..4) == 0 => rng.usize(128 << 10..200 << 10),
                14..20 => 128 * rng.usize(1..20),
                _ => rng.usize(1..2500),
            };
            let tag = rng.usize(..tags);
            message(rng, tag, size)
        })
        .collect();
    let mut plan = plain(rng, &messages);
    if gpu {
        plan.gpu = (true, true);
    }
    plan.follows = rng.u8(..6) == 0;
    plan.late = ([0, rng.u64(..25)][rng.usize(..2)], rng.u8(..8) == 0);
    plan.fate = match rng.u8(..32) {
        0 => Fate::Refused,
        1 => {
            let group = rng.choice(&mut plan.groups).unwrap();
            group[0].bytes = &TEXT[..group[0].capacity + 1];
            Fate::Oversize
        }
        2..8 => Fate::Aborted {
            sender: rng.bool(),
            after: rng.u64(..25),
            withdraw: rng.bool(),
        },
        _ => Fate::Finished,
    };
    plan
}

/// One tag takes up much of the window, or all of it, while the receiver wants only another.
fn crowded(rng: &mut Rng) -> Plan {
    let (wanted, unwanted) = (rng.usize(60..90), [12, rng.usize(10..20)][rng.usize(..2)]);
    let messages: Vec<_> = (0..wanted + unwanted)
        .map(|index| {
            let size = MAX_EAGER - rng.usize(..if index < wanted { MAX_EAGER / 2 } else { 2000 });
            message(rng, usize::from(index >= wanted), size)
        })
        .collect();
    Plan {
        depths: (rng.usize(1..5), rng.usize(1..9)),
        gpu: (false, false),
        ..plain(rng, &messages)
    }
}

/// More requests than there are slots, at both ends.
fn numerous(rng: &mut Rng) -> Plan {
    let messages: Vec<_> = (0..MAX_SENDS + 40)
        .map(|size| Message {
            capacity: size,
            ..message(rng, 0, size)
        })
        .collect();
    let gpu = rng.bool();
    Plan {
        depths: (2 * MAX_SENDS, 2 * MAX_RECEIVES),
        gpu: (gpu, gpu),
        late: (rng.u64(..60), false),
        ..plain(rng, &messages)
    }
}

/// Fills a window with full-sized eager messages, and goes on.
fn flood(rng: &mut Rng) -> Plan {
    let messages: Vec<_> = (0..WINDOW as usize / MAX_EAGER + 2)
        .map(|_| message(rng, 0, MAX_EAGER))
        .collect();
    Plan {
        depths: (MAX_SENDS, 8),
        gpu: (false, false),
        late: (20, false),
        ..plain(rng, &messages)
    }
}

/// Keeps packets flowing to rank 0 for some seconds, so that loss shows.
fn steady(rng: &mut Rng, from: usize) -> Plan {
    let messages: Vec<_> = (0..50).map(|_| message(rng, 0, 4000)).collect();
    Plan {
        from,
        to: 0,
        pace: 100_000,
        lingers: true,
        depths: (8, 8),
        gpu: (false, false),
        ..plain(rng, &messages)
    }
}

/// The comms of one schedule, and whether they move enough bytes to need roomy links.
pub fn draw(rng: &mut Rng, ranks: usize, story: Story) -> (Vec<Plan>, bool) {
    let heavy = match rng.u16(..1000) {
        0..6 => vec![crowded(rng)],
        6..11 => vec![numerous(rng)],
        11..16 => vec![flood(rng)],
        // Together, more than the replay buffer takes.
        16..18 => (0..10).map(|_| flood(rng)).collect(),
        // Long enough to give way to other comms in mid-message.
        18..20 => {
            let longest = message(rng, 0, LARGEST);
            vec![plain(rng, &[longest])]
        }
        _ => Vec::new(),
    };
    let roomy = !heavy.is_empty();
    let mut plans = heavy;
    let first = plans.len();
    for index in 0..[1, 1, 2, 3][rng.usize(..4)] + ranks - 2 {
        let mut plan = mixed(rng);
        plan.from = if index == 0 {
            rng.usize(..2)
        } else {
            rng.usize(..ranks)
        };
        plan.to = match index {
            0 => 1 - plan.from,
            _ => (plan.from + rng.usize(1..ranks)) % ranks,
        };
        if story != Story::Chaos && rng.u8(..4) > 0 {
            plan.fate = plan.fate.finished();
        }
        plans.push(plan);
    }
    match story {
        Story::Crowded | Story::BadPort => plans.insert(0, steady(rng, 1)),
        Story::Chaos if rng.u8(..4) > 0 => {}
        _ => plans[first].lingers = plans[first].fate == Fate::Finished,
    }
    (plans, roomy)
}
