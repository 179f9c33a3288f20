//! Seeded data of each kind that jobs send, for the tests and the benchmark.

use fastrand::Rng;

/// Appends an element or a few, at the scale of their row.
type Append = fn(&mut Rng, f32, &mut Vec<u8>);

pub const KINDS: [(&str, Append); 13] = [
    ("bf16", |rng, scale, out| {
        out.extend(&bf16(rng, scale).to_le_bytes()[2..])
    }),
    ("bf16-in-fp32", |rng, scale, out| {
        out.extend(bf16(rng, scale).to_le_bytes())
    }),
    ("sums-of-two", |rng, scale, out| {
        out.extend((bf16(rng, scale) + bf16(rng, scale)).to_le_bytes())
    }),
    ("fp32", |rng, scale, out| {
        out.extend((normal(rng) * scale).to_le_bytes())
    }),
    ("fp16", |rng, scale, out| {
        out.extend(narrow(normal(rng) * scale, 5, 10).to_le_bytes())
    }),
    ("fp8", |rng, scale, out| {
        out.push(narrow(normal(rng) * scale * 2048.0, 4, 3) as u8)
    }),
    ("int8", |rng, _, out| {
        out.push((normal(rng) * 12.0) as i8 as u8)
    }),
    ("int64-tokens", |rng, _, out| {
        out.extend(rng.u64(..50_000).to_le_bytes())
    }),
    ("ll-bf16", |rng, scale, out| {
        (0..2).for_each(|_| out.extend(&bf16(rng, scale).to_le_bytes()[2..]));
        out.extend(1234u32.to_le_bytes());
    }),
    ("sparse-fp32", |rng, scale, out| {
        let value = (rng.u8(..10) == 0).then(|| normal(rng) * scale);
        out.extend(value.unwrap_or(0.0).to_le_bytes());
    }),
    ("zero-rows-fp32", |rng, scale, out| {
        let scale = (rng.u8(..10) == 0).then_some(scale);
        (0..768).for_each(|_| out.extend(scale.map_or(0.0, |by| normal(rng) * by).to_le_bytes()));
    }),
    ("zeros", |_, _, out| out.push(0)),
    ("noise", |rng, _, out| out.extend(rng.u64(..).to_le_bytes())),
];

/// `len` bytes, in rows whose scales differ by up to four times.
pub fn generate(append: Append, len: usize, rng: &mut Rng) -> Vec<u8> {
    let mut out = Vec::new();
    while out.len() < len {
        let (scale, end) = (0.005 + 0.015 * rng.f32(), out.len() + 2048);
        while out.len() < end {
            append(rng, scale, &mut out);
        }
    }
    out.truncate(len);
    out
}

/// Close to a normal distribution. It uses no library function, so it is the same everywhere.
fn normal(rng: &mut Rng) -> f32 {
    ((0..6).map(|_| rng.f64() - 0.5).sum::<f64>() * std::f64::consts::SQRT_2) as f32
}

fn bf16(rng: &mut Rng, scale: f32) -> f32 {
    f32::from_bits(((normal(rng) * scale).to_bits() + 0x8000) & !0xffff)
}

/// `value`, cut to a float with that many bits of exponent and mantissa.
fn narrow(value: f32, exponent: u32, mantissa: u32) -> u16 {
    let rebiased = value.abs() * f32::from_bits(((1 << (exponent - 1)) - 1) << 23);
    let sign = u32::from(value < 0.0) << (exponent + mantissa);
    (sign | rebiased.to_bits() >> (23 - mantissa)) as u16
}
