//! How fast this processor compresses. That differs tenfold with its vector instructions.

use std::sync::LazyLock;
use std::time::Instant;

use rustnet_codec::{SLACK, decode, encode};

const SAMPLE: usize = 32 << 10;

/// Bytes a second, as the mean of encoding and decoding.
pub static CODEC_SPEED: LazyLock<f64> = LazyLock::new(|| {
    // Like bf16 values: a noisy byte, and an exponent whose far values are rare.
    let element = |index: u32| {
        let noise = index.wrapping_mul(0x9e37_79b9);
        [
            (noise >> 24) as u8,
            (noise >> 8 | 1 << 11).trailing_zeros() as u8,
        ]
    };
    let raw = Vec::from_iter((0..SAMPLE as u32 / 2).flat_map(element));
    let (mut encoded, mut decoded) = (vec![0; SAMPLE + SLACK], vec![0; SAMPLE]);
    let mut run = || {
        let start = Instant::now();
        let len = encode(&raw, &mut encoded)?;
        decode(&encoded[..len], &mut decoded).ok()?;
        Some(2.0 * SAMPLE as f64 / start.elapsed().as_secs_f64())
    };
    (0..6).filter_map(|_| run()).fold(0.0, f64::max)
});

#[test]
fn the_sample_compresses() {
    assert!(*CODEC_SPEED > 0.0);
}
