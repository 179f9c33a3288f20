//! The loops over whole planes, written once for every instruction set.
//!
//! Codes are stored a bit at a time: one little-endian word holds the same bit of a group's 64
//! codes, which is what a vector comparison gives. All that takes a `simd` must be inlined into
//! `dispatch!`, or it is compiled without the vector instructions.

use fearless_simd::{Simd, mask8x64, prelude::*, u8x16, u8x64};

use crate::format::{Header, Stage, Writer};
use crate::{GROUP, Malformed, UNIT, Unit};

type Word = [u8; GROUP / 8];

/// Evaluates `$body` with the constant `$name` equal to `$value`, so that its loops unroll.
macro_rules! unrolled {
    ($name:ident = $value:expr, [$($case:literal),*], $body:expr) => {
        match $value {
            $($case => {
                const $name: usize = $case;
                $body
            })*
            _ => unreachable!("the header was checked"),
        }
    };
}

/// Where the encoder looks a byte up. The symbols of a stage must differ in it, as neighbouring
/// exponents do, and bytes that end in four zeros.
pub fn slot(byte: u8) -> usize {
    usize::from(byte.wrapping_add(byte >> 4) & 15)
}

#[inline(always)]
fn load<S: Simd>(simd: S, bytes: &[u8], at: usize) -> u8x64<S> {
    u8x64::from_slice(simd, &bytes[at..at + GROUP])
}

#[inline(always)]
fn table<S: Simd>(simd: S, entries: [u8; 16]) -> u8x64<S> {
    u8x64::block_splat(u8x16::load_array(simd, entries))
}

#[inline(always)]
fn gather_bit<S: Simd>(bytes: u8x64<S>, bit: u8) -> Word {
    (bytes & bit).simd_eq(bit).to_bitmask().to_le_bytes()
}

#[inline(always)]
fn scatter_bit<S: Simd>(simd: S, word: Word, bit: u8) -> u8x64<S> {
    let set = mask8x64::from_bitmask(simd, u64::from_le_bytes(word));
    set.to_vector().to_bytes() & bit
}

#[inline(always)]
fn exchange<S: Simd, const W: usize>(header: &Header, vectors: &mut [u8x64<S>; W]) {
    for pair in 0..W / 2 {
        let (low, high) = (vectors[2 * pair], vectors[2 * pair + 1]);
        let change = (low ^ high) & header.exchanged_bits(2 * pair);
        (vectors[2 * pair], vectors[2 * pair + 1]) = (low ^ change, high ^ change);
    }
}

/// Deals the bytes of `units` into `planes`, one plane after another.
#[inline(always)]
pub fn split<S: Simd>(simd: S, header: &Header, units: &[&Unit], planes: &mut [u8]) {
    unrolled!(W = header.width, [1, 2, 4, 8], {
        let (len, mut at) = (planes.len() / W, 0);
        for unit in units {
            for elements in unit.as_chunks::<{ W * GROUP }>().0 {
                let mut vectors = [u8x64::splat(simd, 0); W];
                for (index, vector) in vectors.iter_mut().enumerate() {
                    *vector = load(simd, elements, index * GROUP);
                }
                for _ in 0..W.ilog2() {
                    let before = vectors;
                    for (index, [even, odd]) in before.as_chunks().0.iter().enumerate() {
                        (vectors[index], vectors[index + W / 2]) = even.deinterleave(*odd);
                    }
                }
                exchange(header, &mut vectors);
                for (index, vector) in vectors.iter().enumerate() {
                    vector.store_slice(&mut planes[index * len + at..][..GROUP]);
                }
                at += GROUP;
            }
        }
    })
}

/// Undoes [`split`] for the units in `map`, and zeroes the others.
#[inline(always)]
pub fn join<S: Simd>(simd: S, header: &Header, planes: &[u8], map: u32, units: &mut [Unit]) {
    unrolled!(W = header.width, [1, 2, 4, 8], {
        let (len, mut at) = (map.count_ones() as usize * UNIT / W, 0);
        for (index, unit) in units.iter_mut().enumerate() {
            if map >> index & 1 == 0 {
                *unit = [0; UNIT];
                continue;
            }
            for elements in unit.as_chunks_mut::<{ W * GROUP }>().0 {
                let mut vectors = [u8x64::splat(simd, 0); W];
                for (index, vector) in vectors.iter_mut().enumerate() {
                    *vector = load(simd, planes, index * len + at);
                }
                exchange(header, &mut vectors);
                for _ in 0..W.ilog2() {
                    let before = vectors;
                    for (index, [even, odd]) in vectors.as_chunks_mut().0.iter_mut().enumerate() {
                        (*even, *odd) = before[index].interleave(before[index + W / 2]);
                    }
                }
                for (vector, out) in vectors.iter().zip(elements.as_chunks_mut().0) {
                    vector.store_array(out);
                }
                at += GROUP;
            }
        }
    })
}

/// Each bit of `mask` alone, lowest first.
fn each_bit(mask: u8) -> impl Iterator<Item = u8> {
    (0..8).map(|at| 1 << at).filter(move |bit| mask & bit != 0)
}

/// Moves the bits in `mask` out of `bytes`, into one run of `words` for each bit.
#[inline(always)]
pub fn remove_bits<S: Simd>(simd: S, mask: u8, bytes: &mut [u8], words: &mut [u8]) {
    for (bit, words) in each_bit(mask).zip(words.chunks_exact_mut(bytes.len() / 8)) {
        for (group, word) in bytes.as_chunks().0.iter().zip(words.as_chunks_mut().0) {
            *word = gather_bit(u8x64::load_array_ref(simd, group), bit);
        }
    }
    for byte in bytes {
        *byte &= !mask;
    }
}

/// Undoes [`remove_bits`].
#[inline(always)]
pub fn restore_bits<S: Simd>(simd: S, mask: u8, words: &[u8], bytes: &mut [u8]) {
    let run = words.len() / mask.count_ones() as usize;
    for (bit, words) in each_bit(mask).zip(words.chunks_exact(run)) {
        for (group, word) in bytes.as_chunks_mut().0.iter_mut().zip(words.as_chunks().0) {
            (u8x64::load_array_ref(simd, group) | scatter_bit(simd, *word, bit)).store_array(group);
        }
    }
}

/// Writes the codes of `bytes` to `words`, moves the escapes to the start, and counts them.
#[inline(always)]
pub fn pack<S: Simd>(simd: S, stage: &Stage, bytes: &mut [u8], words: &mut [u8]) -> usize {
    let mut codes = [0; 16];
    for code in (1..1 << stage.bits).rev() {
        codes[slot(stage.symbols[code])] = code as u8;
    }
    let symbols = table(simd, codes.map(|code| stage.symbols[usize::from(code)]));
    let codes = table(simd, codes);
    let mut escapes = 0;
    unrolled!(BITS = stage.bits, [1, 2, 3, 4], {
        let groups = words.as_chunks_mut().0.as_chunks_mut::<BITS>().0;
        for (index, words) in groups.iter_mut().enumerate() {
            let group = load(simd, bytes, index * GROUP);
            let slots = (group + (group >> 4)) & 15;
            let known = symbols.swizzle_dyn_within_blocks(slots).simd_eq(group);
            let codes = codes.swizzle_dyn_within_blocks(slots) & known.to_vector().to_bytes();
            for (bit, word) in words.iter_mut().enumerate() {
                *word = gather_bit(codes, 1 << bit);
            }
            let (out, mut count) = (&mut bytes[escapes..escapes + GROUP], 0);
            // Only AVX-512 compresses more than 16 bytes with one instruction.
            if S::u8s::LEN == GROUP {
                count = compress(group, codes, out);
            } else {
                let (group, codes) = (group.to_array(), codes.to_array());
                for (part, codes) in group.as_chunks().0.iter().zip(codes.as_chunks().0) {
                    let part = u8x16::load_array_ref(simd, part);
                    count += compress(part, u8x16::load_array_ref(simd, codes), &mut out[count..]);
                }
            }
            escapes += count;
        }
    });
    escapes
}

#[inline(always)]
fn compress<S: Simd, V: SimdInt<S, Element = u8>>(bytes: V, codes: V, out: &mut [u8]) -> usize {
    let escaped = codes.simd_eq(0);
    bytes.compress(escaped).store_slice(&mut out[..V::LEN]);
    escaped.to_bitmask().count_ones() as usize
}

#[inline(always)]
pub fn count_escapes(bits: usize, words: &[u8]) -> usize {
    let mut escapes = 0;
    unrolled!(BITS = bits, [1, 2, 3, 4], {
        for words in words.as_chunks().0.as_chunks::<BITS>().0 {
            let coded = words
                .iter()
                .fold(0, |all, word| all | u64::from_le_bytes(*word));
            escapes += coded.count_zeros() as usize;
        }
    });
    escapes
}

/// Undoes [`pack`], with the escapes in `bytes` from `next` on.
#[inline(always)]
pub fn unpack<S: Simd>(simd: S, stage: &Stage, words: &[u8], bytes: &mut [u8], mut next: usize) {
    let symbols = table(simd, stage.symbols);
    unrolled!(BITS = stage.bits, [1, 2, 3, 4], {
        for (index, words) in words.as_chunks().0.as_chunks::<BITS>().0.iter().enumerate() {
            let mut codes = u8x64::splat(simd, 0);
            for (bit, word) in words.iter().enumerate() {
                codes |= scatter_bit(simd, *word, 1 << bit);
            }
            // The symbol of the escape's code is zero, so the two kinds of byte can be or-ed.
            let known = symbols.swizzle_dyn_within_blocks(codes);
            let (waiting, mut escapes, mut count) = (&bytes[next..next + GROUP], [0; GROUP], 0);
            if S::u8s::LEN == GROUP {
                count = expand(simd, waiting, codes, &mut escapes);
            } else {
                let codes = codes.to_array();
                for (out, codes) in escapes.chunks_exact_mut(16).zip(codes.as_chunks().0) {
                    let codes = u8x16::load_array_ref(simd, codes);
                    count += expand(simd, &waiting[count..], codes, out);
                }
            }
            next += count;
            let group = known | u8x64::load_array(simd, escapes);
            group.store_slice(&mut bytes[index * GROUP..][..GROUP]);
        }
    })
}

#[inline(always)]
fn expand<S: Simd, V: SimdInt<S, Element = u8>>(
    simd: S,
    escapes: &[u8],
    codes: V,
    out: &mut [u8],
) -> usize {
    let escaped = codes.simd_eq(0);
    let escapes = V::from_slice(simd, &escapes[..V::LEN]);
    escapes.expand(escaped).store_slice(out);
    escaped.to_bitmask().count_ones() as usize
}

/// Lists where `bytes` differ from `symbol`, moves those to the start, and counts them.
#[inline(always)]
pub fn list<S: Simd>(simd: S, symbol: u8, bytes: &mut [u8], out: &mut Writer<'_>) -> Option<usize> {
    let (count, mut escapes) = (out.take(2)?, 0);
    for start in (0..bytes.len()).step_by(GROUP) {
        let mut others = !load(simd, bytes, start).simd_eq(symbol).to_bitmask();
        while others != 0 {
            let at = start + others.trailing_zeros() as usize;
            out.put(&(at as u16).to_le_bytes())?;
            bytes[escapes] = bytes[at];
            escapes += 1;
            others &= others - 1;
        }
    }
    count.copy_from_slice(&(escapes as u16).to_le_bytes());
    Some(escapes)
}

/// Undoes [`list`], with the escapes in `bytes` from `next` on.
pub fn unlist(symbol: u8, list: &[u8], bytes: &mut [u8], next: usize) -> Result<(), Malformed> {
    let mut done = 0;
    for (at, next) in list.as_chunks().0.iter().zip(next..) {
        let at = usize::from(u16::from_le_bytes(*at));
        // Past `next`, the positions that remain could not all be in range and rising.
        if !(done..=next).contains(&at) {
            return Err(Malformed);
        }
        bytes[at] = bytes[next];
        bytes[done..at].fill(symbol);
        done = at + 1;
    }
    bytes[done..].fill(symbol);
    Ok(())
}
