//! Chooses a block's header from a sample. A bad guess costs bytes on the wire, never correctness.
//!
//! All of it is integer arithmetic, so that every machine makes the same choice.

use crate::format::{Header, MAX_BITS, MAX_STAGES, MAX_WIDTH, Plane, symbols};
use crate::kernels::slot;
use crate::{CHUNK, GROUP, UNIT, Unit};

/// Runs of a group's length that show the width, and which planes are noise.
const RUNS: usize = 16;
/// Cache lines whose first [`EACH`] elements give a plane's histogram.
const LINES: usize = 128;
const EACH: usize = GROUP / MAX_WIDTH;
/// The bits that vary least in the top byte of any float: those just below the sign.
const EXPONENT: u8 = 0x78;
/// Signs and mantissas that share a byte with an exponent: of fp16 and E5M2, and of E4M3. Then the
/// low half of a small integer.
const VERBATIM: [u8; 3] = [0x83, 0x87, 0x0f];
/// Costs are in sixteenths of a bit.
const BIT: usize = 16;
/// What a byte's pass through a stage must save to be worth its time.
const PASS: usize = 1;

type Line = [u8; GROUP];
type Histogram = [u16; 256];

/// How to code `units`, or `None` if they would take more than `limit` bytes.
pub fn plan(units: &[&Unit], limit: usize) -> Option<Header> {
    let mut header = Header {
        width: 1,
        ..Header::default()
    };
    if units.is_empty() {
        return Some(header);
    }
    let runs = Runs::of(units);
    let varied = runs.changes(MAX_WIDTH, EXPONENT);
    if units.len() * UNIT > limit && varied.iter().all(|&lane| is_noise(lane, MAX_WIDTH)) {
        return None;
    }
    fetch(units);
    let width = runs.width();
    header.width = width;
    let of_plane = |lanes: &[usize], plane| lanes.iter().skip(plane).step_by(width).sum::<usize>();

    // An exchange helps only if a sign that varies makes way for a bit of the exponent.
    let tops = runs.changes(MAX_WIDTH, 0x80);
    for pair in 0..width / 2 {
        let (low, high) = (of_plane(&tops, 2 * pair), of_plane(&tops, 2 * pair + 1));
        header.exchanged |= u8::from(2 * low.min(high) > low.max(high)) << pair;
    }

    let mut lines = [[0; GROUP]; LINES];
    let lines = gather(units, &mut lines);
    let differing = exchange(lines, &header);
    let (samples, len, mut bits) = (lines.len() * EACH, units.len() * UNIT / width, 0);
    let sample = Sample {
        samples,
        len,
        chunks: units.len().div_ceil(CHUNK),
    };
    for index in 0..width {
        if is_noise(of_plane(&varied, index), width) {
            bits += 8 * len;
            continue;
        }
        let mut counts = [0; 256];
        match of_plane(&differing, index) {
            0 => counts[usize::from(lines[0][index])] = samples as u16,
            _ => counts = histogram(lines, width, index),
        }
        let (cost, plane) = sample.best_plane(&counts);
        header.planes[index] = plane;
        bits += cost * len / (samples * BIT);
    }
    (bits / 8 <= limit).then_some(header)
}

/// Reads `units` into the cache in order, which memory serves much faster than a scattered sample.
fn fetch(units: &[&Unit]) {
    let lines = units.iter().flat_map(|unit| unit.as_chunks::<GROUP>().0);
    std::hint::black_box(lines.fold(0, |all, line| all | line[0]));
}

/// Noise changes its [`EXPONENT`] bits 15 times in 16, and fp8 at most 14.
fn is_noise(changes: usize, width: usize) -> bool {
    changes * width * 8 > RUNS * GROUP * 7
}

struct Runs([[u8; GROUP + MAX_WIDTH]; RUNS]);

impl Runs {
    fn of(units: &[&Unit]) -> Self {
        let mut runs = [[0; _]; RUNS];
        for (index, run) in runs.iter_mut().enumerate() {
            let start = index * 3 * MAX_WIDTH;
            run.copy_from_slice(&units[index * units.len() / RUNS][start..][..GROUP + MAX_WIDTH]);
        }
        Self(runs)
    }

    /// How often the bits in `mask` differ from those `distance` bytes on, for each byte of a word.
    fn changes(&self, distance: usize, mask: u8) -> [usize; MAX_WIDTH] {
        let mut counts = [0u8; GROUP];
        for run in &self.0 {
            let (these, those) = (&run[..GROUP], &run[distance..][..GROUP]);
            for ((count, this), that) in counts.iter_mut().zip(these).zip(those) {
                *count = count.wrapping_add(((this ^ that) & mask).min(1));
            }
        }
        // No byte of the sum carries, as it counts at most RUNS * 8.
        let words = counts.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        words.sum::<u64>().to_le_bytes().map(usize::from)
    }

    /// The distance at which bytes are most alike. Its multiples are as good, so they pay a little.
    fn width(&self) -> usize {
        let score = |width: usize| {
            let changes = [EXPONENT, 0xff].map(|mask| self.changes(width, mask));
            changes.as_flattened().iter().sum::<usize>() * (32 + width.ilog2() as usize)
        };
        let scores = [1, 2, 4, 8].map(|width| (score(width), width));
        scores.into_iter().min().map_or(1, |(_, width)| width)
    }
}

/// Copies lines from all over `units`. The loop is short, so that its cache misses overlap.
fn gather<'a>(units: &[&Unit], lines: &'a mut [Line; LINES]) -> &'a mut [Line] {
    let count = LINES.min(units.len() * UNIT / GROUP);
    let step = (units.len() << 16).div_ceil(count);
    for (index, line) in lines[..count].iter_mut().enumerate() {
        // The place moves about, or the rows of a tensor would all show the same columns.
        let unit: &[Line] = units[(index * step) >> 16].as_chunks().0;
        *line = unit[(index * 3 + index / 8) % unit.len()];
    }
    &mut lines[..count]
}

/// Exchanges top bits as `header` says. Returns the bits that then differ from the first element's,
/// for each byte of a word.
fn exchange(lines: &mut [Line], header: &Header) -> [usize; MAX_WIDTH] {
    let plane = |at| at % header.width;
    let low = |at| header.exchanged_bits(plane(at)) * u8::from(at % 2 == 0);
    let low = u64::from_le_bytes(std::array::from_fn(low));
    let words = lines.as_flattened_mut().as_chunks_mut().0;
    let (mut any, mut all) = (0, u64::MAX);
    for bytes in words {
        let word = u64::from_le_bytes(*bytes);
        let change = (word ^ word >> 8) & low;
        let word = word ^ change ^ change << 8;
        (any, all, *bytes) = (any | word, all & word, word.to_le_bytes());
    }
    let first = u64::from_le_bytes(std::array::from_fn(|at| lines[0][plane(at)]));
    ((any ^ first) | (all ^ first))
        .to_le_bytes()
        .map(usize::from)
}

fn histogram(lines: &[Line], width: usize, plane: usize) -> Histogram {
    // Several, since an increment waits for the one before it in the same place.
    let mut counts = [[0u16; 256]; 4];
    for line in lines {
        for element in 0..EACH {
            let byte = line[(element * width + plane) % GROUP];
            counts[element % 4][usize::from(byte)] += 1;
        }
    }
    std::array::from_fn(|byte| counts.iter().map(|counts| counts[byte]).sum())
}

/// `samples` of a plane's `len` bytes. Costs are those of coding the samples.
struct Sample {
    samples: usize,
    len: usize,
    chunks: usize,
}

impl Sample {
    fn best_plane(&self, histogram: &Histogram) -> (usize, Plane) {
        let mut best = self.plane(histogram, 0);
        if best.0 > 5 * BIT * self.samples {
            for verbatim in VERBATIM {
                let mut merged = [0; 256];
                for (byte, count) in histogram.iter().enumerate() {
                    merged[byte & usize::from(!verbatim)] += count;
                }
                let other = self.plane(&merged, verbatim);
                if other.0 < best.0 {
                    best = other;
                }
            }
        }
        best
    }

    /// The cheapest cascade, and its cost.
    fn plane(&self, histogram: &Histogram, verbatim: u8) -> (usize, Plane) {
        let (mut seen, mut count) = ([0u32; 256], 0);
        for (byte, &times) in histogram.iter().enumerate() {
            seen[count] = u32::from(times) << 8 | byte as u32;
            count += usize::from(times != 0);
        }
        let mut seen = &mut seen[..count];
        seen.sort_unstable_by(|a, b| b.cmp(a));
        let mut left = [0; MAX_STAGES << MAX_BITS];
        let mut sum = self.samples;
        for (left, entry) in left.iter_mut().zip(&*seen) {
            *left = sum;
            sum -= (entry >> 8) as usize;
        }
        let overhead = std::array::from_fn(|bits| {
            let (table, padding) = (8 * (1 + symbols(bits)), (GROUP / 2 * bits).max(16));
            (table + padding * self.chunks) * BIT * self.samples / self.len
        });
        let (cost, lengths) = cheapest(&left, &overhead, MAX_STAGES);

        let mut plane = Plane {
            verbatim,
            ..Plane::default()
        };
        for (stage, bits) in plane.stages.iter_mut().zip(lengths.to_le_bytes()) {
            let (Some(bits), Some(&first)) = (bits.checked_sub(1), seen.first()) else {
                break;
            };
            stage.bits = bits.into();
            stage.symbols.fill(first as u8);
            // The commonest whose slots differ move to the front. The others wait for a later stage.
            let (mut taken, mut slots) = (0, 0u16);
            for index in 0..seen.len() {
                let symbol = seen[index] as u8;
                if slots >> slot(symbol) & 1 == 0 {
                    slots |= 1 << slot(symbol);
                    seen[taken..=index].rotate_right(1);
                    taken += 1;
                    stage.symbols[taken] = symbol;
                    if taken == symbols(stage.bits) {
                        break;
                    }
                }
            }
            seen = &mut seen[taken..];
            plane.depth += 1;
        }
        let kept = verbatim.count_ones() as usize * (BIT + PASS) * self.samples;
        (cost + kept, plane)
    }
}

/// The least cost of at most `stages` stages, where `left[n]` samples are not among the `n`
/// commonest symbols. With it, a byte for each stage, lowest first: its code's length plus one.
fn cheapest(left: &[usize], overhead: &[usize; MAX_BITS + 1], stages: usize) -> (usize, u32) {
    let mut best = (8 * BIT * left[0], 0);
    if stages == 0 {
        return best;
    }
    for (bits, fixed) in overhead.iter().enumerate() {
        // A position takes 16 bits, and the time of a mispredicted branch.
        let listed = if bits == 0 { 20 * BIT * left[1] } else { 0 };
        let own = fixed + listed + (bits * BIT + PASS) * left[0];
        if own < best.0 {
            let (cost, lengths) = cheapest(&left[symbols(bits)..], overhead, stages - 1);
            best = best.min((own + cost, lengths << 8 | (bits as u32 + 1)));
        }
    }
    best
}
