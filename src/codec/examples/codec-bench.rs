//! The codec's ratio and speed on one core, for each instruction set of this processor:
//!
//!     cargo run --release -p rustnet-codec --example codec-bench [-- FILE...]
//!
//! A file is a tensor's raw bytes. With none, it generates 4 MiB of each kind of data.

#[path = "../samples.rs"]
mod samples;

use std::error::Error;
use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustnet_codec::{InstructionSet, MAX_BLOCK, SLACK};

/// What a block's length takes on the wire.
const FRAMING: usize = 4;
const PASSES: usize = 25;

fn main() -> Result<(), Box<dyn Error>> {
    let mut inputs = Vec::new();
    for path in std::env::args_os().skip(1).map(PathBuf::from) {
        let name = path.file_stem().unwrap_or_default().display().to_string();
        match std::fs::read(&path) {
            Ok(raw) if raw.is_empty() => Err(format!("{} is empty", path.display()))?,
            Ok(raw) => inputs.push((name, raw)),
            Err(cause) => Err(format!("cannot read {}: {cause}", path.display()))?,
        }
    }
    if inputs.is_empty() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (name, append) in samples::KINDS {
            inputs.push((name.into(), samples::generate(append, 4 << 20, &mut rng)));
        }
    }
    print!("{:32} ratio", "GB/s to encode / decode");
    InstructionSet::all().for_each(|set| print!("{:>16}", set.name()));
    println!();
    for (name, raw) in inputs {
        for (index, set) in InstructionSet::all().enumerate() {
            let (ratio, speeds) = measure(set, &raw);
            if index == 0 {
                print!("{name:30}{ratio:8.3}");
            }
            print!("{speeds:>16}");
        }
        println!();
    }
    Ok(())
}

fn measure(set: InstructionSet, raw: &[u8]) -> (f64, String) {
    let room = |block| {
        (
            block,
            vec![0; MAX_BLOCK + SLACK],
            None,
            vec![0xa5; <[u8]>::len(block)],
        )
    };
    let mut blocks: Vec<_> = raw.chunks(MAX_BLOCK).map(room).collect();
    let encode = seconds(&mut blocks, |(block, encoded, len, _)| {
        *len = set.encode(black_box(block), encoded);
    });
    let decode = seconds(&mut blocks, |(block, encoded, len, back)| match *len {
        Some(len) => set.decode(&encoded[..len], back).expect("its own block"),
        None => back.copy_from_slice(block),
    });
    let mut sent = 0;
    for (block, encoded, len, back) in blocks {
        assert!(back == block, "{} changed the data", set.name());
        let mut best = vec![0; encoded.len()];
        let same = rustnet_codec::encode(block, &mut best).map(|len| &best[..len]);
        assert!(
            same == len.map(|len| &encoded[..len]),
            "{} differs",
            set.name()
        );
        sent += FRAMING + len.unwrap_or(block.len());
    }
    let [encode, decode] = [encode, decode].map(|seconds| raw.len() as f64 / seconds / 1e9);
    let ratio = raw.len() as f64 / sent as f64;
    (ratio, format!("{encode:.1} / {decode:.1}"))
}

/// The time of a pass over `blocks`, from each block's fastest, which leaves out other processes.
fn seconds<T>(blocks: &mut [T], mut work: impl FnMut(&mut T)) -> f64 {
    let mut times = vec![Duration::MAX; blocks.len()];
    for _ in 0..PASSES {
        for (block, least) in blocks.iter_mut().zip(&mut times) {
            let start = Instant::now();
            work(block);
            *least = start.elapsed().min(*least);
        }
    }
    times.iter().sum::<Duration>().as_secs_f64()
}
