//! Checked data: bytes that follow from a seed and their position, so that a piece that is
//! misplaced, stale or from another message shows.

use std::sync::LazyLock;

use anyhow::{Result, bail};

/// The pattern is made of blocks, each a window into `NOISE`. Copying and comparing whole blocks
/// keeps unoptimised builds and emulated machines fast.
const BLOCK: usize = 16 << 10;
const WINDOWS: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; WINDOWS + BLOCK];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

fn block(seed: u64, index: usize, len: usize) -> &'static [u8] {
    let first = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let start = (first as usize + index * 7919) % WINDOWS;
    &NOISE[start..start + len]
}

/// Writes the pattern of `seed`.
pub fn fill(bytes: &mut [u8], seed: u64) {
    for (index, chunk) in bytes.chunks_mut(BLOCK).enumerate() {
        chunk.copy_from_slice(block(seed, index, chunk.len()));
    }
}

/// Fails, naming the first wrong byte, unless `bytes` is what [`fill`] writes for `seed`.
pub fn verify(bytes: &[u8], seed: u64) -> Result<()> {
    for (index, chunk) in bytes.chunks(BLOCK).enumerate() {
        let expected = block(seed, index, chunk.len());
        if chunk != expected {
            let at = chunk.iter().zip(expected).position(|(a, b)| a != b);
            let at = at.unwrap_or_default();
            bail!(
                "byte {} of {} is {:#04x}, not {:#04x}",
                index * BLOCK + at,
                bytes.len(),
                chunk[at],
                expected[at]
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_misplaced_and_foreign_bytes_show() {
        let mut bytes = vec![0; 3 * BLOCK + 5];
        fill(&mut bytes, 1);
        verify(&bytes, 1).unwrap();
        verify(&bytes[..100], 1).unwrap();
        assert!(verify(&bytes, 2).is_err());
        assert!(verify(&bytes[BLOCK..], 1).is_err());
        bytes[3 * BLOCK + 4] ^= 1;
        let error = verify(&bytes, 1).unwrap_err().to_string();
        assert!(error.starts_with("byte 49156 of 49157"), "{error}");
    }
}
