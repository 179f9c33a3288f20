//! What a benchmark sends: noise, made-up tensors of one kind, or a file of real ones.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::{fmt, iter};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use plugin_loader::Buffer;
use plugin_loader::units::printable;
use serde::{Deserialize, Serialize};

/// Messages start at multiples of this, so that elements stay whole.
const ALIGN: usize = 16;
/// Made-up data repeats after so many of those. It is prime, so that a misplaced piece shows.
const PERIOD: usize = 65_521;
/// How much of a file is used.
const MOST: u64 = 16 << 20;

pub const HELP: &str = "What to send: noise, bf16, bf16-in-fp32, fp32, fp16, fp8, integers, \
                        sparse, zeros, or a file of raw tensors";

/// The floats are normally distributed, as weights and gradients roughly are.
#[derive(ValueEnum, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Noise,
    Bf16,
    /// What autocast leaves in fp32 gradients.
    Bf16InFp32,
    Fp32,
    Fp16,
    /// E4M3.
    Fp8,
    /// 32 bits wide and below 50,000, as token ids are.
    Integers,
    /// fp32, of which nine in ten are zero.
    Sparse,
    Zeros,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Data {
    Made(Kind),
    File(PathBuf),
}

impl Data {
    pub fn parse(text: &str) -> Result<Self> {
        if let Ok(kind) = Kind::from_str(&text.trim().replace('_', "-"), true) {
            return Ok(Self::Made(kind));
        }
        let file = Self::File(text.into());
        let kinds = Kind::value_variants()
            .iter()
            .map(|&k| Self::Made(k).to_string());
        let kinds = kinds.collect::<Vec<_>>().join(", ");
        match file.load() {
            Ok(_) => Ok(file),
            Err(error) => bail!("it is none of {kinds}, and {error:#}"),
        }
    }

    pub fn load(&self) -> Result<Corpus> {
        let mut bytes = Vec::new();
        match self {
            Self::Made(kind) => {
                let mut random = Rng::with_seed(1);
                while bytes.len() < PERIOD * ALIGN {
                    kind.push(&mut random, &mut bytes);
                }
            }
            Self::File(path) => {
                // Every process reads it anew, which a pipe would not bear.
                ensure!(path.is_file(), "there is no file {}", path.display());
                let read = File::open(path).and_then(|f| f.take(MOST).read_to_end(&mut bytes));
                read.with_context(|| format!("cannot read {}", path.display()))?;
                bytes.truncate(bytes.len() / ALIGN * ALIGN);
                ensure!(
                    !bytes.is_empty(),
                    "{} has under {ALIGN} bytes",
                    path.display()
                );
            }
        }
        Ok(Corpus(bytes))
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Made(kind) => f.write_str(kind.to_possible_value().ok_or(fmt::Error)?.get_name()),
            Self::File(path) => f.write_str(&printable(&path.to_string_lossy())),
        }
    }
}

impl Kind {
    /// Adds an element.
    fn push(self, random: &mut Rng, bytes: &mut Vec<u8>) {
        let normal = |random: &mut Rng| {
            let radius = (-2.0 * (1.0 - random.f32()).ln()).sqrt();
            radius * (std::f32::consts::TAU * random.f32()).cos()
        };
        let weight = |random: &mut Rng| 0.02 * normal(random);
        match self {
            Self::Noise => bytes.extend(random.u128(..).to_ne_bytes()),
            Self::Bf16 => bytes.extend(narrow(weight(random), 8, 7).to_ne_bytes()),
            Self::Bf16InFp32 => {
                bytes.extend((u32::from(narrow(weight(random), 8, 7)) << 16).to_ne_bytes())
            }
            Self::Fp32 => bytes.extend(weight(random).to_ne_bytes()),
            Self::Fp16 => bytes.extend(narrow(weight(random), 5, 10).to_ne_bytes()),
            Self::Fp8 => bytes.push(narrow(64.0 * normal(random), 4, 3) as u8),
            Self::Integers => bytes.extend(random.u32(..50_000).to_ne_bytes()),
            Self::Sparse if random.u8(..10) == 0 => bytes.extend(weight(random).to_ne_bytes()),
            Self::Sparse | Self::Zeros => bytes.extend([0; 4]),
        }
    }
}

/// The bits of `value` as a float with so many bits of `exponent` and `fraction`, which it fits.
fn narrow(value: f32, exponent: u32, fraction: u32) -> u16 {
    let rebiased = value.abs() * 2f32.powi((1 << (exponent - 1)) - 128);
    let magnitude = (rebiased.to_bits() + (1 << (22 - fraction))) >> (23 - fraction);
    u16::from(value < 0.0) << (exponent + fraction) | magnitude as u16
}

/// Bytes in a circle. A message is a stretch of them, which starts where its seed says.
pub struct Corpus(Vec<u8>);

impl Corpus {
    /// After how many bytes a message repeats.
    pub fn period(&self) -> usize {
        self.0.len()
    }

    /// The message of `seed`, as pieces with their offsets in it.
    pub fn pieces(&self, seed: u64, len: usize) -> impl Iterator<Item = (usize, &[u8])> {
        let first = Rng::with_seed(seed).usize(..self.period() / ALIGN) * ALIGN;
        let mut done = 0;
        iter::from_fn(move || {
            let rest = &self.0[(first + done) % self.period()..];
            let (at, piece) = (done, &rest[..rest.len().min(len - done)]);
            done += piece.len();
            (!piece.is_empty()).then_some((at, piece))
        })
    }

    pub fn fill(&self, buffer: &Buffer, range: std::ops::Range<usize>, seed: u64) {
        for (at, piece) in self.pieces(seed, range.len()) {
            buffer.write(range.start + at, piece);
        }
    }

    /// Fails, naming the first wrong byte, unless `range` holds the message of `seed`.
    pub fn verify(&self, buffer: &Buffer, range: std::ops::Range<usize>, seed: u64) -> Result<()> {
        for (at, wanted) in self.pieces(seed, range.len()) {
            let seen = buffer.read(range.start + at..range.start + at + wanted.len());
            if seen != wanted {
                let nth = iter::zip(&seen, wanted).take_while(|(a, b)| a == b).count();
                let (at, len, seen, wanted) = (at + nth, range.len(), seen[nth], wanted[nth]);
                bail!("byte {at} of {len} is {seen:#04x}, not {wanted:#04x}");
            }
        }
        Ok(())
    }
}

/// By how much an ideal code for each byte of an element of `width` would shrink `bytes`.
#[cfg(test)]
pub fn ratio_of_planes(bytes: &[u8], width: usize) -> f64 {
    let mut counts = vec![[0.0f64; 256]; width];
    for (at, &byte) in bytes.iter().enumerate() {
        counts[at % width][usize::from(byte)] += 1.0;
    }
    let elements = (bytes.len() / width) as f64;
    let seen = counts.iter().flatten().filter(|&&count| count > 0.0);
    let bits: f64 = seen.map(|count| count * (elements / count).log2()).sum();
    8.0 * bytes.len() as f64 / bits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_and_the_checked_pattern_shrink_at_no_width() {
        let mut pattern = vec![0; 256 << 10];
        plugin_loader::pattern::fill(&mut pattern, 3);
        let noise = Data::Made(Kind::Noise).load().unwrap().0;
        for width in [1, 2, 4, 8, 16] {
            for bytes in [&pattern, &noise[..64 << 10]] {
                assert!(ratio_of_planes(bytes, width) < 1.01);
            }
        }
    }

    #[test]
    fn each_kind_has_about_the_entropy_of_real_tensors() {
        for (name, width, least, most) in [
            ("bf16", 2, 1.43, 1.55),
            (" BF16_in_fp32", 4, 2.8, 3.1),
            ("fp32", 4, 1.18, 1.22),
            ("fp16", 2, 1.14, 1.2),
            ("fp8", 1, 1.15, 1.3),
            ("integers", 4, 2.0, 2.1),
            ("sparse", 4, 6.0, 8.0),
        ] {
            let bytes = Data::parse(name).unwrap().load().unwrap().0;
            let ratio = ratio_of_planes(&bytes[..128 << 10], width);
            assert!((least..most).contains(&ratio), "{name}: {ratio}");
        }
    }

    #[test]
    fn narrow_floats_have_their_standard_bits() {
        assert_eq!(narrow(-1.5, 8, 7), 0xbfc0);
        assert_eq!(narrow(65504.0, 5, 10), 0x7bff);
        assert_eq!(narrow(448.0, 4, 3), 0x7e);
        assert_eq!(narrow(1.0 / 512.0, 4, 3), 0x01);
    }

    #[test]
    fn wrong_misplaced_and_foreign_bytes_show() {
        let corpus = Corpus((0..=255).collect());
        let buffer = Buffer::new(1000).unwrap();
        corpus.fill(&buffer, 7..1000, 1);
        corpus.verify(&buffer, 7..1000, 1).unwrap();
        assert!(corpus.verify(&buffer, 7..1000, 2).is_err());
        assert!(corpus.verify(&buffer, 8..1000, 1).is_err());
        buffer.write(900, &[!buffer.read(900..901)[0]]);
        let error = corpus.verify(&buffer, 7..1000, 1).unwrap_err().to_string();
        assert!(error.starts_with("byte 893 of 993"), "{error}");
    }
}
