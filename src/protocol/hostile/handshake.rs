//! Handshakes with a stranger, and with the right peer through someone who alters bytes.

use std::io::{IoSlice, IoSliceMut};

use zerocopy::TryFromBytes;

use super::{Choices, Pipe};
use crate::protocol::handshake::{Handshake, Progress, Reply, Request, SessionKey, Verdict};
use crate::protocol::{MAGIC, VERSION};

/// More than either end of a handshake says or reads, beside what encryption reads ahead.
const LONGEST: usize = 512;

struct Party {
    pipe: Pipe,
    handshake: Handshake,
    /// Once it is over: whether the other end proved that it has the key.
    trusts: Option<bool>,
}

impl Party {
    fn new(dialler: bool, key_file: Option<[u8; 32]>) -> Self {
        let (pipe, nonce) = (Pipe::default(), [dialler.into(); 16]);
        let handshake = Handshake::new(Box::new(pipe.clone()), dialler, 1, nonce, key_file);
        Self {
            pipe,
            handshake,
            trusts: None,
        }
    }

    fn advance(&mut self) {
        let key = SessionKey::new(&[1; 16], &[2; 16]);
        while self.trusts.is_none() {
            match self.handshake.advance() {
                Ok(Progress::Waiting) => return,
                Ok(Progress::Greeted { .. }) => {
                    let request = Request::try_read_from_bytes(&[1; size_of::<Request>()]).unwrap();
                    self.handshake.request(&request, &key);
                }
                Ok(Progress::Requested(_)) if self.handshake.signed_with(&key) => {
                    self.handshake
                        .reply(&Reply::new(Verdict::Welcome), Some(&key));
                }
                Ok(Progress::Replied(_)) => self.trusts = Some(self.handshake.signed_with(&key)),
                Ok(Progress::Finished) => self.trusts = Some(true),
                Ok(Progress::Requested(_)) | Err(_) => self.trusts = Some(false),
            }
        }
    }
}

/// Nobody gets in without the key, and nothing that was altered is believed.
pub fn handshake(data: &[u8]) {
    let mut choices = Choices(data);
    // A key exchange costs as much as a hundred other runs.
    let key_file = (choices.below(16) == 1).then_some([3; 32]);
    if choices.flag() {
        stranger(choices, key_file)
    } else {
        meddler(choices, key_file)
    }
}

fn stranger(mut choices: Choices<'_>, key_file: Option<[u8; 32]>) {
    let mut party = Party::new(choices.flag(), key_file);
    let greeting = [
        &MAGIC[..],
        &VERSION.to_le_bytes(),
        &[key_file.is_some().into()],
    ]
    .concat();
    let mut fed = choices.below(2 * greeting.len()).min(greeting.len());
    party.pipe.feed(&greeting[..fed]);
    while !choices.0.is_empty() {
        let bytes = choices.bytes();
        fed += bytes.len();
        party.pipe.feed(bytes);
        party.advance();
    }
    assert_ne!(party.trusts, Some(true), "a stranger was let in");
    assert!(fed - party.pipe.unread() < LONGEST && party.pipe.said().len() < LONGEST);
}

/// Changes one byte of a stream.
struct Meddler {
    at: usize,
    change: u8,
    struck: bool,
}

impl Meddler {
    fn pass(&mut self, from: &Pipe, to: &Pipe) {
        let mut bytes = from.said();
        if let Some(byte) = bytes.get_mut(self.at) {
            *byte ^= self.change;
            self.struck = self.change != 0;
        }
        self.at = self.at.checked_sub(bytes.len()).unwrap_or(usize::MAX);
        to.feed(&bytes);
    }
}

fn meddler(mut choices: Choices<'_>, key_file: Option<[u8; 32]>) {
    let [mut dialler, mut listener] = [true, false].map(|dialler| Party::new(dialler, key_file));
    let [mut there, mut back] = [(); 2].map(|()| Meddler {
        at: 3 * choices.below(256) + choices.below(3),
        change: choices.below(256) as u8,
        struck: false,
    });
    for _ in 0..4 {
        dialler.advance();
        there.pass(&dialler.pipe, &listener.pipe);
        listener.advance();
        back.pass(&listener.pipe, &dialler.pipe);
    }
    assert_eq!(dialler.trusts == Some(true), !there.struck && !back.struck);
    assert!(!there.struck || listener.trusts != Some(true));
    if dialler.trusts != Some(true) || key_file.is_none() {
        return;
    }

    let (mut from, mut to) = (
        dialler.handshake.into_link(),
        listener.handshake.into_link(),
    );
    let mut sent = Vec::new();
    while !choices.0.is_empty() && sent.len() < 1 << 16 {
        let bytes = choices.bytes();
        assert_eq!(from.send(&[IoSlice::new(bytes)]).unwrap(), bytes.len());
        sent.extend_from_slice(bytes);
    }
    there.pass(&dialler.pipe, &listener.pipe);
    let mut received = vec![0; sent.len() + 1];
    let count = to.recv(&mut [IoSliceMut::new(&mut received)]).unwrap_or(0);
    assert_eq!(count < sent.len(), there.struck);
    assert_eq!(received[..count], sent[..count]);
    assert!(
        received[count..].iter().all(|&byte| byte == 0),
        "unverified bytes were delivered"
    );
}
