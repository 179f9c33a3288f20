//! How a new connection joins a session.
//!
//! The two ends swap greetings with fresh nonces and, if they have a key file, run Noise. The
//! dialler then sends a [`Request`] and gets a [`Reply`], each signed over both greetings with
//! the session's key, which comes from a handle's secret. Neither key nor secret is ever sent.

use std::io::{IoSlice, IoSliceMut};

use ring::hmac;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::MAGIC;
use super::frame::Proof;
use super::handle::{Endpoint, Secret, check_version};
use super::sealed::Sealed;
use crate::transport::Link;
use crate::{Error, ErrorKind, Result};

pub(super) const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// An ephemeral key and a tag.
const NOISE_LEN: usize = 48;
const SIGNATURE: usize = 32;
/// Several times what a shaper lets through in a burst. The simulation's packets are small.
const PADDING: usize = if cfg!(test) { 4 << 10 } else { 1 << 20 };

pub type SessionId = [u8; 16];

/// Known only to holders of the handle that the session was made for.
#[derive(Clone)]
pub struct SessionKey(hmac::Key);

impl SessionKey {
    pub fn new(secret: &Secret, session: &SessionId) -> Self {
        Self(hmac::Key::new(
            hmac::HMAC_SHA256,
            sign(secret, &[b"session", session]).as_ref(),
        ))
    }
}

fn sign(secret: &Secret, parts: &[&[u8]]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), &parts.concat())
}

/// What opens a comm on `session`, and what answers it.
pub fn comm_proofs(secret: &Secret, session: &SessionId, label: u64) -> (Proof, Proof) {
    let tag = sign(secret, &[b"comm", session, &label.to_le_bytes()]);
    let (halves, _) = tag.as_ref().as_chunks();
    (halves[0], halves[1])
}

/// Compares in constant time.
pub fn same_proof(a: &Proof, b: &Proof) -> bool {
    u128::from_ne_bytes(*a) ^ u128::from_ne_bytes(*b) == 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Purpose {
    /// The control link of a session that the other end may not know yet.
    Initiate = 1,
    /// A new control link, which ends the old epoch.
    Resume = 2,
    /// A lane from the dialler, for the current epoch.
    Lane = 3,
    /// Only to be answered, which shows that the path works. It changes nothing.
    Probe = 4,
    /// The same, with padding behind it that shows how fast the path is.
    Measure = 5,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    pub purpose: Purpose,
    pub session: SessionId,
    /// Whether the dialler made the session.
    pub initiator: bool,
    pub from: Endpoint,
    pub to: Endpoint,
    /// The listener whose secret made the session's key.
    pub listen: U64,
    /// Above 255 for none.
    pub traffic_class: U16,
    /// Whether the dialler tied its socket to a device.
    pub bound: bool,
    /// The last epoch that the dialler was in.
    pub epoch: U32,
    /// How much of the control stream it has read.
    pub received: U64,
    /// The round of fabric links to move to, and a bit for each of them to use; or zeros.
    pub round: U32,
    pub fabric_links: U32,
    /// A lane's number.
    pub lane: u8,
    /// The percentage of packets lost on the path that the dialler is leaving, if that is why.
    pub loss: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Verdict {
    Welcome = 1,
    /// The request crossed another or is out of date, or it was only a probe.
    Busy = 2,
    /// There is no descriptor or memory for another lane.
    Full = 3,
    /// No such session or listener, or the wrong key. It cannot be signed.
    Unknown = 4,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    pub verdict: Verdict,
    pub epoch: U32,
    pub received: U64,
    /// Whether the fabric links were taken.
    pub on_fabric: bool,
}

impl Reply {
    pub fn new(verdict: Verdict) -> Self {
        Self {
            verdict,
            epoch: U32::ZERO,
            received: U64::ZERO,
            on_fabric: false,
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 6],
    version: U16,
    encrypted: u8,
    process: U64,
    nonce: [u8; 16],
}

/// What a handshake is waiting for its owner to do.
#[derive(Debug)]
pub enum Progress {
    /// Nothing: it waits for the link.
    Waiting,
    /// Dialler: the process with this number answered. Call [`Handshake::request`].
    Greeted { process: u64 },
    /// Listener: see whether it is [`Handshake::signed_with`] the right key, and reply.
    Requested(Request),
    /// Dialler: likewise check its signature, then take the link.
    Replied(Reply),
    /// Listener: the reply is with the link.
    Finished,
}

enum Stage {
    Greeting,
    Noise(Box<snow::HandshakeState>),
    Asking,
    Asked,
    Answered,
}

pub struct Handshake {
    /// `None` only while it is being wrapped.
    link: Option<Box<dyn Link>>,
    dialler: bool,
    key: Option<[u8; 32]>,
    stage: Stage,
    ours: Greeting,
    /// Both greetings, the dialler's first.
    transcript: Vec<u8>,
    input: Vec<u8>,
    output: Vec<u8>,
    /// How much is still to be sent, or to be skipped if the request turns out to have any.
    padding: usize,
}

impl Handshake {
    /// `nonce` must be random. `key` is that of the key file.
    pub fn new(
        link: Box<dyn Link>,
        dialler: bool,
        process: u64,
        nonce: [u8; 16],
        key: Option<[u8; 32]>,
    ) -> Self {
        let (version, encrypted) = (super::VERSION.into(), key.is_some().into());
        let ours = Greeting {
            magic: MAGIC,
            version,
            encrypted,
            process: process.into(),
            nonce,
        };
        let output = if dialler {
            ours.as_bytes().to_vec()
        } else {
            Vec::new()
        };
        let (transcript, input) = Default::default();
        Self {
            link: Some(link),
            dialler,
            key,
            stage: Stage::Greeting,
            ours,
            transcript,
            input,
            output,
            padding: if dialler { 0 } else { PADDING },
        }
    }

    pub fn link(&mut self) -> &mut dyn Link {
        self.link
            .as_deref_mut()
            .expect("the link is only taken to be put back")
    }

    pub fn into_link(self) -> Box<dyn Link> {
        self.link.expect("the link is only taken to be put back")
    }

    /// Whether the other end's kernel has taken the connection.
    pub fn is_connected(&self) -> bool {
        self.output.is_empty() || self.is_greeted()
    }

    /// Whether the other end has shown that it is rustnet.
    pub fn is_greeted(&self) -> bool {
        !self.transcript.is_empty()
    }

    /// An error of kind `InvalidUsage` means that the two ends can never agree.
    pub fn advance(&mut self) -> Result<Progress> {
        loop {
            let flushed = self.write()?;
            let awaited = match self.stage {
                Stage::Greeting => size_of::<Greeting>(),
                Stage::Noise(_) => NOISE_LEN,
                Stage::Asking if !self.dialler => size_of::<Request>() + SIGNATURE,
                Stage::Asked => size_of::<Reply>() + SIGNATURE,
                Stage::Asking | Stage::Answered => 0,
            };
            if !self.read(awaited)? {
                return Ok(Progress::Waiting);
            }
            match self.stage {
                Stage::Greeting => self.greeted()?,
                Stage::Noise(_) => self.seal()?,
                Stage::Asking if self.dialler => {
                    let theirs = Greeting::read_from_suffix(&self.transcript)
                        .map_err(|_| stranger())?
                        .1;
                    return Ok(Progress::Greeted {
                        process: theirs.process.get(),
                    });
                }
                Stage::Asking => {
                    let (request, _) =
                        Request::try_read_from_prefix(&self.input).map_err(|_| stranger())?;
                    if request.purpose == Purpose::Measure && !self.pad()? {
                        return Ok(Progress::Waiting);
                    }
                    return Ok(Progress::Requested(request));
                }
                Stage::Asked => {
                    return Ok(Progress::Replied(
                        Reply::try_read_from_prefix(&self.input)
                            .map_err(|_| stranger())?
                            .0,
                    ));
                }
                Stage::Answered if flushed => return Ok(Progress::Finished),
                Stage::Answered => return Ok(Progress::Waiting),
            }
            self.input.clear();
        }
    }

    pub fn request(&mut self, request: &Request, key: &SessionKey) {
        self.put_signed(request.as_bytes(), Some(key));
        self.stage = Stage::Asked;
        if request.purpose == Purpose::Measure {
            self.padding = PADDING;
        }
    }

    pub fn reply(&mut self, reply: &Reply, key: Option<&SessionKey>) {
        self.put_signed(reply.as_bytes(), key);
        self.stage = Stage::Answered;
    }

    /// Whether the request or reply just returned was made with `key`, for this connection.
    pub fn signed_with(&self, key: &SessionKey) -> bool {
        self.input
            .split_last_chunk::<SIGNATURE>()
            .is_some_and(|(body, signature)| {
                hmac::verify(&key.0, &self.signed_bytes(!self.dialler, body), signature).is_ok()
            })
    }

    fn signed_bytes(&self, by_dialler: bool, body: &[u8]) -> Vec<u8> {
        [&[by_dialler.into()], &self.transcript[..], body].concat()
    }

    fn put_signed(&mut self, body: &[u8], key: Option<&SessionKey>) {
        let tag = key.map(|key| hmac::sign(&key.0, &self.signed_bytes(self.dialler, body)));
        self.output.extend_from_slice(body);
        self.output
            .extend_from_slice(tag.as_ref().map_or(&[0; SIGNATURE], AsRef::as_ref));
    }

    fn write(&mut self) -> Result<bool> {
        let link = self.link.as_mut().ok_or_else(stranger)?;
        while !self.output.is_empty() {
            match link.send(&[IoSlice::new(&self.output)])? {
                0 => return Ok(false),
                count => drop(self.output.drain(..count)),
            }
        }
        Ok((!self.dialler || self.pad()?) && self.link().flush()?)
    }

    /// Sends the padding or skips it. Returns whether none is left.
    fn pad(&mut self) -> Result<bool> {
        let mut bytes = vec![0; self.padding.min(64 << 10)];
        while self.padding > 0 {
            bytes.truncate(self.padding);
            let moved = match self.dialler {
                true => self.link().send(&[IoSlice::new(&bytes)])?,
                false => self.link().recv(&mut [IoSliceMut::new(&mut bytes)])?,
            };
            if moved == 0 {
                break;
            }
            self.padding -= moved;
        }
        Ok(self.padding == 0)
    }

    /// Never reads past `len` bytes: what follows belongs to the link's next owner.
    fn read(&mut self, len: usize) -> Result<bool> {
        let mut bytes = [0; 256];
        while self.input.len() < len {
            let missing = len - self.input.len();
            match self
                .link()
                .recv(&mut [IoSliceMut::new(&mut bytes[..missing])])?
            {
                0 => break,
                count => self.input.extend_from_slice(&bytes[..count]),
            }
            if !self.is_greeted() && self.input.iter().zip(MAGIC).any(|(&a, b)| a != b) {
                return Err(stranger());
            }
        }
        Ok(self.input.len() >= len)
    }

    fn greeted(&mut self) -> Result<()> {
        let theirs = Greeting::read_from_bytes(&self.input).map_err(|_| stranger())?;
        let both = if self.dialler {
            [self.ours, theirs]
        } else {
            [theirs, self.ours]
        };
        self.transcript = both.as_bytes().to_vec();
        if !self.dialler {
            // Sent even if they cannot agree, so that both ends can say why.
            self.output.extend_from_slice(self.ours.as_bytes());
            self.write()?;
        }
        check_version(theirs.version.get())?;
        let key = match (&self.key, theirs.encrypted) {
            (None, 0) => {
                self.stage = Stage::Asking;
                return Ok(());
            }
            (Some(key), 1) => key,
            (Some(_), _) => return Err(key_mismatch("is set here but not at the peer")),
            (None, _) => return Err(key_mismatch("is set at the peer but not here")),
        };
        let builder = snow::Builder::new(NOISE.parse().map_err(crypto)?);
        let builder = builder
            .prologue(&self.transcript)
            .and_then(|builder| builder.psk(0, key))
            .map_err(crypto)?;
        let mut noise = if self.dialler {
            builder.build_initiator()
        } else {
            builder.build_responder()
        }
        .map_err(crypto)?;
        if self.dialler {
            self.put_noise(&mut noise)?;
        }
        self.stage = Stage::Noise(Box::new(noise));
        Ok(())
    }

    fn put_noise(&mut self, noise: &mut snow::HandshakeState) -> Result<()> {
        let mut message = [0; 2 * NOISE_LEN];
        let len = noise.write_message(&[], &mut message).map_err(crypto)?;
        self.output.extend_from_slice(&message[..len]);
        Ok(())
    }

    fn seal(&mut self) -> Result<()> {
        let Stage::Noise(mut noise) = std::mem::replace(&mut self.stage, Stage::Asking) else {
            return Ok(());
        };
        if noise
            .read_message(&self.input, &mut [0; NOISE_LEN])
            .is_err()
        {
            if !self.dialler {
                self.output.extend_from_slice(&[0; NOISE_LEN]);
                self.write()?;
            }
            return Err(key_mismatch("names a different key at the peer"));
        }
        if !self.dialler {
            self.put_noise(&mut noise)?;
        }
        // A new connection has room for these few bytes, which must not be encrypted twice.
        if !self.write()? {
            return Err(Error::remote("the connection stalled during its handshake"));
        }
        if let Some(link) = self.link.take() {
            self.link = Some(Box::new(Sealed::new(link, *noise)));
        }
        Ok(())
    }
}

fn stranger() -> Error {
    Error::remote("the other end is not rustnet")
}

fn key_mismatch(how: &str) -> Error {
    Error::usage(format_args!(
        "RUSTNET_KEY_FILE {how}; give every host the same key file, or none"
    ))
}

fn crypto(cause: snow::Error) -> Error {
    Error::new(
        ErrorKind::Internal,
        format_args!("the Noise handshake failed: {cause}"),
    )
}
