//! A lossless codec for tensors of unknown type. `docs/compression.md` has the format.
//!
//! A block is split into planes, one for each byte of an element. Most planes are noise and are
//! copied. The others, such as the exponents, pass through a cascade of stages. A stage gives the
//! commonest bytes a code of a few bits, and lets the rest escape to the next. That comes within a
//! few percent of a Huffman code, and every step works on whole vectors.

#![forbid(unsafe_code)]

mod format;
mod kernels;
mod plan;
#[cfg(test)]
mod samples;
#[cfg(test)]
mod tests;

use std::fmt;

use fearless_simd::{Fallback, Level, Simd};

use format::{Header, MAX_STAGES, Plane, Reader, Writer};

/// The most raw bytes in a block.
pub const MAX_BLOCK: usize = 64 << 10;
/// The room that [`encode`] may ask for beyond the raw length. Today's format needs none.
pub const SLACK: usize = 0;

/// Bytes of a plane that are coded at once.
const GROUP: usize = 64;
/// Raw bytes that are left out together if all are zero: a group of the widest elements.
const UNIT: usize = GROUP * format::MAX_WIDTH;
/// Units that are split into planes at once, few enough to stay in the first-level cache.
const CHUNK: usize = u32::BITS as usize;

type Unit = [u8; UNIT];

/// A chunk's planes. While decoding, each stage reaches up to a group past the one before.
#[repr(align(64))]
struct Scratch([u8; CHUNK * UNIT + (MAX_STAGES + 1) * GROUP]);

impl Scratch {
    const EMPTY: Self = Self([0; _]);
}

/// Compiles `$body` for each instruction set, and runs it for `$level`. The crate's own macro adds
/// two sets for processors older than AVX2, which doubles the time to compile.
macro_rules! dispatch {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Level::Neon($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            _ => {
                let $simd = Fallback::new();
                portable(|| $body)
            }
        }
    };
}

/// Keeps the long scalar loops, and their stack frames, out of the callers.
#[inline(never)]
fn portable<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// The bytes are not a block of the expected length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a malformed compressed block")
    }
}

impl std::error::Error for Malformed {}

/// Encodes up to [`MAX_BLOCK`] bytes into `out`, which has `raw.len() + SLACK`, and returns the
/// encoded length. `None` says that they would not shrink by 3 %, as a rule from a small sample.
pub fn encode(raw: &[u8], out: &mut [u8]) -> Option<usize> {
    InstructionSet::best().encode(raw, out)
}

/// Decodes a block into `out`, which has exactly its raw length. Each byte of `out` is written
/// once and never read. After an error, some of them may have been written.
pub fn decode(encoded: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
    InstructionSet::best().decode(encoded, out)
}

/// The body of the fuzz target. It takes any bytes, and panics only on a bug.
pub fn hostile(data: &[u8]) {
    let Some((len, block)) = data.split_first_chunk() else {
        return;
    };
    let len = usize::from(u16::from_le_bytes(*len)) + 1;
    let outcome = |set: InstructionSet| {
        let mut out = vec![0; len];
        set.decode(block, &mut out).map(|()| out)
    };
    let best = outcome(InstructionSet::best());
    assert!(InstructionSet::all().all(|set| outcome(set) == best));

    let raw = best.as_deref().unwrap_or(block);
    let (mut encoded, mut back) = (vec![0; raw.len() + SLACK], vec![0; raw.len()]);
    if let Some(len) = encode(raw, &mut encoded) {
        assert_eq!(decode(&encoded[..len], &mut back), Ok(()));
        assert!(back == raw);
    }
}

/// Vector instructions that this processor has. All give the same bytes.
#[derive(Clone, Copy)]
pub struct InstructionSet(Level);

impl InstructionSet {
    /// The fastest. AVX-512 counts from Ice Lake and Zen 4 on, which can compress bytes (VBMI2).
    pub fn best() -> Self {
        Self(Level::new())
    }

    /// Each of them, fastest first.
    pub fn all() -> impl Iterator<Item = Self> {
        let best = Level::new();
        let levels = [
            #[cfg(target_arch = "x86_64")]
            best.as_avx512().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            best.as_avx2().map(Level::Avx2),
            #[cfg(target_arch = "aarch64")]
            best.as_neon().map(Level::Neon),
            Some(Level::fallback()),
        ];
        levels.into_iter().flatten().map(Self)
    }

    /// Such as `AVX2`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "NEON",
            _ => "portable",
        }
    }

    /// [`encode`] with these instructions.
    pub fn encode(self, raw: &[u8], out: &mut [u8]) -> Option<usize> {
        if raw.len() > MAX_BLOCK {
            return None;
        }
        let (units, tail) = raw.as_chunks::<UNIT>();
        let mut maps = [0u32; MAX_BLOCK / UNIT / CHUNK];
        let (mut kept, mut count) = ([&[0; UNIT]; MAX_BLOCK / UNIT], 0);
        for (index, unit) in units.iter().enumerate() {
            if unit[..8] != [0; 8] || *unit != [0; UNIT] {
                maps[index / CHUNK] |= 1 << (index % CHUNK);
                kept[count] = unit;
                count += 1;
            }
        }
        let mut kept = &kept[..count];
        let limit = raw.len() - raw.len().div_ceil(32);
        let header = plan::plan(kept, limit.checked_sub(tail.len())?)?;

        let mut out = Writer(out.get_mut(..limit)?);
        header.write(&mut out)?;
        let mut scratch = Scratch::EMPTY;
        for map in &maps[..units.len().div_ceil(CHUNK)] {
            out.put(&map.to_le_bytes())?;
            let units = kept.split_off(..map.count_ones() as usize)?;
            if units.is_empty() {
                continue;
            }
            let planes = &mut scratch.0[..units.len() * UNIT];
            dispatch!(self.0, simd => kernels::split(simd, &header, units, planes));
            let planes = planes.chunks_exact_mut(units.len() * UNIT / header.width);
            for (plane, bytes) in header.planes.iter().zip(planes) {
                self.encode_plane(plane, bytes, &mut out)?;
            }
        }
        out.put(tail)?;
        Some(limit - out.0.len())
    }

    /// Works in place: each stage leaves its escapes at the start of `bytes`.
    fn encode_plane(self, plane: &Plane, bytes: &mut [u8], out: &mut Writer<'_>) -> Option<()> {
        let mut len = bytes.len();
        if plane.verbatim != 0 {
            let words = out.take(len / 8 * plane.verbatim.count_ones() as usize)?;
            dispatch!(self.0, simd => kernels::remove_bits(simd, plane.verbatim, bytes, words));
        }
        for stage in plane.stages() {
            let bytes = &mut bytes[..len.next_multiple_of(GROUP)];
            bytes[len..].fill(stage.symbols[1]);
            len = if stage.bits == 0 {
                dispatch!(self.0, simd => kernels::list(simd, stage.symbols[1], bytes, out))?
            } else {
                let words = out.take(bytes.len() / 8 * stage.bits)?;
                dispatch!(self.0, simd => kernels::pack(simd, stage, bytes, words))
            };
        }
        out.put(&bytes[..len])
    }

    /// [`decode`] with these instructions.
    pub fn decode(self, encoded: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
        let mut input = Reader(encoded);
        let header = Header::read(&mut input)?;
        let (units, tail) = out.as_chunks_mut::<UNIT>();
        let mut scratch = Scratch::EMPTY;
        for units in units.chunks_mut(CHUNK) {
            let map = u32::from_le_bytes(input.array()?);
            if u64::from(map) >> units.len() != 0 {
                return Err(Malformed);
            }
            let len = map.count_ones() as usize * UNIT / header.width;
            if len != 0 {
                for (index, plane) in header.planes().iter().enumerate() {
                    self.decode_plane(plane, len, &mut input, &mut scratch.0[index * len..])?;
                }
            }
            dispatch!(self.0, simd => kernels::join(simd, &header, &scratch.0, map, units));
        }
        if input.0.len() != tail.len() {
            return Err(Malformed);
        }
        tail.copy_from_slice(input.0);
        Ok(())
    }

    /// Fills the first `len` of `bytes`, and spoils a few groups after them. Works in place, last
    /// stage first: a stage finds its escapes at the end of the range that it is to fill.
    fn decode_plane(
        self,
        plane: &Plane,
        len: usize,
        input: &mut Reader<'_>,
        bytes: &mut [u8],
    ) -> Result<(), Malformed> {
        let verbatim = input.take(len / 8 * plane.verbatim.count_ones() as usize)?;
        let mut steps = [(0, 0, &[][..]); MAX_STAGES];
        let (mut start, mut escapes) = (0, len);
        for (stage, step) in plane.stages().iter().zip(&mut steps) {
            let len = escapes.next_multiple_of(GROUP);
            let codes;
            if stage.bits == 0 {
                escapes = u16::from_le_bytes(input.array()?).into();
                codes = input.take(2 * escapes)?;
            } else {
                codes = input.take(len / 8 * stage.bits)?;
                escapes = dispatch!(self.0, _simd => kernels::count_escapes(stage.bits, codes));
            }
            *step = (start, len, codes);
            start += len.checked_sub(escapes).ok_or(Malformed)?;
        }
        bytes[start..][..escapes].copy_from_slice(input.take(escapes)?);

        for (stage, (outer, len, codes)) in plane.stages().iter().zip(steps).rev() {
            let (bytes, next) = (&mut bytes[outer..], start - outer);
            if stage.bits == 0 {
                kernels::unlist(stage.symbols[1], codes, &mut bytes[..len], next)?;
            } else {
                dispatch!(self.0, simd => kernels::unpack(simd, stage, codes, bytes, next));
            }
            start = outer;
        }
        if plane.verbatim != 0 {
            dispatch!(self.0, simd => kernels::restore_bits(simd, plane.verbatim, verbatim, bytes));
        }
        Ok(())
    }
}
