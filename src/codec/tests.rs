use fastrand::Rng;

use super::samples::{KINDS, generate};
use super::*;

/// Checks that every instruction set gives the same block, and gets `raw` back from it.
fn round_trip(raw: &[u8], offset: usize) -> Option<Vec<u8>> {
    let mut blocks = InstructionSet::all().map(|set| {
        let mut out = vec![0xa5; offset + raw.len() + SLACK];
        let len = set.encode(raw, &mut out[offset..])?;
        assert!(len < raw.len());
        let (block, mut back) = (&out[offset..][..len], vec![0x5a; offset + raw.len()]);
        assert_eq!(set.decode(block, &mut back[offset..]), Ok(()));
        assert!(back[offset..] == *raw, "{}: {}", set.name(), raw.len());
        Some(block.to_vec())
    });
    let first = blocks.next().unwrap();
    assert!(blocks.all(|block| block == first), "{} bytes", raw.len());
    first
}

fn each_kind(len: usize) -> [Vec<u8>; KINDS.len()] {
    KINDS.map(|(_, append)| generate(append, len, &mut Rng::with_seed(1)))
}

#[test]
fn each_kind_of_data_shrinks_as_far_as_it_should() {
    let least = [
        1.45, 2.9, 2.2, 1.18, 1.14, 1.15, 1.2, 3.9, 2.85, 4.0, 7.0, 2000.0, 1.0,
    ];
    for ((raw, (name, _)), least) in each_kind(8 * MAX_BLOCK).iter().zip(KINDS).zip(least) {
        let sent = |raw: &[u8]| round_trip(raw, 0).map_or(raw.len(), |block| block.len());
        let ratio = raw.len() as f64 / raw.chunks(MAX_BLOCK).map(sent).sum::<usize>() as f64;
        assert!(ratio >= least, "{name}: {ratio}");
    }
}

/// One process cannot compare NEON with AVX2, so every machine must arrive at this figure.
#[test]
fn every_machine_gives_the_same_blocks() {
    let blocks = each_kind(MAX_BLOCK).map(|raw| round_trip(&raw, 0).unwrap_or_default());
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    assert_eq!(
        blocks.iter().flatten().fold(0, mix),
        356_037_498_614_702_197
    );
}

#[test]
fn noise_is_refused_before_anything_is_written() {
    let (mut rng, mut raw) = (Rng::with_seed(2), vec![0; MAX_BLOCK]);
    for _ in 0..200 {
        rng.fill(&mut raw);
        let mut out = vec![0; MAX_BLOCK + SLACK];
        assert_eq!(encode(&raw, &mut out), None);
        assert!(out == [0; MAX_BLOCK + SLACK]);
    }
}

#[test]
fn every_length_comes_back() {
    let (kinds, mut shrunk) = (each_kind(MAX_BLOCK + 64), 0);
    let (mut out, mut back) = (vec![0; MAX_BLOCK + SLACK], vec![0; MAX_BLOCK]);
    for len in 0..=MAX_BLOCK {
        let raw = &kinds[len % kinds.len()][len % 61..][..len];
        if let Some(encoded) = encode(raw, &mut out[..len + SLACK]) {
            assert_eq!(decode(&out[..encoded], &mut back[..len]), Ok(()));
            assert!(back[..len] == *raw, "{len} bytes");
            shrunk += 1;
        }
    }
    assert!(shrunk > MAX_BLOCK * 3 / 4, "{shrunk}");
    assert_eq!(encode(&[0; MAX_BLOCK + 1], &mut out), None);
}

#[test]
fn every_alignment_gives_the_same_bytes_on_every_instruction_set() {
    let mut rng = Rng::with_seed(3);
    for raw in each_kind(20_064) {
        for offset in 0..64 {
            round_trip(&raw[offset..][..rng.usize(1..20_000)], rng.usize(..64));
        }
    }
}

#[test]
fn nan_payloads_infinities_and_subnormals_keep_their_bits() {
    let mut rng = Rng::with_seed(4);
    // Each float's width and bits of mantissa, by its place in KINDS.
    for (kind, width, mantissa) in [(0, 2, 7), (1, 4, 23), (3, 4, 23), (4, 2, 10), (5, 1, 3)] {
        for one_in in [1, 3, 50, 2000] {
            let mut raw = generate(KINDS[kind].1, MAX_BLOCK, &mut rng);
            let (sign, payload) = (1u32 << (8 * width - 1), (1u32 << mantissa) - 1);
            for element in raw.chunks_mut(width) {
                let exponent = [0, (sign - 1) & !payload][rng.usize(..2)];
                let rest = rng.u32(..) & [sign, sign | payload][rng.usize(..2)];
                if rng.u32(..one_in) == 0 {
                    element.copy_from_slice(&(exponent | rest).to_le_bytes()[..width]);
                }
            }
            assert!(round_trip(&raw, 0).is_some() || one_in < 50);
        }
    }
}

/// Planes with any alphabet and skew, then stretches of zeros and of noise that a sample may miss.
fn arbitrary(rng: &mut Rng, most: usize) -> Vec<u8> {
    let (mut raw, width) = (vec![0; rng.usize(1..=most)], 1 << rng.u8(..4));
    for plane in 0..width {
        let (first, step, stay) = (rng.u8(..), rng.u8(..), rng.u8(..240) >> rng.u8(..8));
        let blur = [0, 0, 0, 0x83, 0x0f, 0xff][rng.usize(..6)];
        for byte in raw.iter_mut().skip(plane).step_by(width) {
            *byte = first;
            while rng.u8(..) < stay {
                *byte = byte.wrapping_add(step);
            }
            *byte ^= rng.u8(..) & blur;
        }
    }
    for _ in 0..rng.u8(..4) {
        let start = rng.usize(..raw.len());
        let end = rng.usize(start..=raw.len().min(start + most / 4));
        if rng.bool() {
            raw[start..end].fill(0);
        } else {
            rng.fill(&mut raw[start..end]);
        }
    }
    raw
}

#[test]
fn arbitrary_distributions_come_back_through_every_kind_of_stage() {
    let (mut rng, mut seen) = (Rng::with_seed(5), [[false; 5]; MAX_STAGES]);
    for _ in 0..400 {
        let Some(block) = round_trip(&arbitrary(&mut rng, MAX_BLOCK), 0) else {
            continue;
        };
        for plane in Header::read(&mut Reader(&block)).unwrap().planes() {
            for (depth, stage) in plane.stages().iter().enumerate() {
                seen[depth][stage.bits] = true;
            }
        }
    }
    assert!(
        seen[0] == [true; 5] && seen.iter().all(|bits| bits[2]),
        "{seen:?}"
    );
}

#[test]
fn a_block_that_is_cut_or_padded_or_of_another_length_is_malformed() {
    let raw = &each_kind(5000)[2];
    let (mut block, mut out) = (round_trip(raw, 0).unwrap(), vec![0; 6000]);
    for len in 0..block.len() {
        assert_eq!(decode(&block[..len], &mut out[..5000]), Err(Malformed));
    }
    for len in (0..6000).filter(|&len| len != 5000 && len < 5512) {
        assert_eq!(decode(&block, &mut out[..len]), Err(Malformed), "{len}");
    }
    block.push(0);
    assert_eq!(decode(&block, &mut out[..5000]), Err(Malformed));
}

/// Holds the format still: peers of one protocol version must agree on it.
#[test]
fn a_block_written_from_the_description_decodes() {
    let mut block = vec![1, 2, 1]; // Two planes that have exchanged their top bits.
    block.extend([0x01, 1, 0, 0x80]); // Bit 0 verbatim, then a list around 0x80.
    block.extend([0, 1, 2, 0x11, 0x22, 0x33]); // Codes of two bits.
    block.extend(0b10u32.to_le_bytes()); // The first unit is zero.
    block.extend([0b0010].iter().chain(&[0; 31])); // Bit 0 is set in element 1.
    block.extend([1, 0, 2, 0, 0x44]); // Element 2 escapes.
    block.extend((!0b1010u64).to_le_bytes()); // Codes 1, 2, 3 and 0, and then all 1.
    block.extend(0b0110u64.to_le_bytes());
    block.extend([[0xff; 8], [0; 8]].repeat(3).concat());
    block.extend([0xd5, 7]); // Element 3's escape, and the tail.

    let mut raw = vec![0; UNIT];
    raw.extend([0x00, 0x91, 0x01, 0xa2, 0x44, 0x33, 0x80, 0xd5]);
    raw.extend([0x00, 0x91].repeat(252));
    raw.push(7);
    for set in InstructionSet::all() {
        let mut out = vec![1; raw.len()];
        assert_eq!(set.decode(&block, &mut out), Ok(()));
        assert_eq!(out, raw);
    }
}

/// Each stage lets all but a few bytes escape, which takes decoding furthest past its planes.
#[test]
fn the_deepest_cascade_stays_inside_the_scratch() {
    let mut block = [&[1, 1, 0, 0, 4][..], &[1, 9].repeat(4), &[0xff; 4]].concat();
    for _ in 0..MAX_STAGES {
        block.extend([0; CHUNK * UNIT / 8 - 8]);
        block.extend((u64::MAX << 1).to_le_bytes());
    }
    block.extend([5; CHUNK * UNIT - 63]);
    for set in InstructionSet::all() {
        let mut out = [0; CHUNK * UNIT];
        assert_eq!(set.decode(&block, &mut out), Ok(()));
        assert!(out.ends_with(&[&[5; 2][..], &[9; 63]].concat()));
    }
}

#[test]
fn the_fuzz_target_survives_damaged_blocks() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..300 {
        let raw = arbitrary(&mut rng, 4096);
        let block = round_trip(&raw, 0).unwrap_or_else(|| raw.clone());
        for _ in 0..30 {
            let mut data = [&(raw.len() as u16 - 1).to_le_bytes()[..], &block].concat();
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..data.len()) >> rng.u8(..6);
                data[at] ^= 1 << rng.u8(..8);
            }
            hostile(&data);
        }
    }
}
