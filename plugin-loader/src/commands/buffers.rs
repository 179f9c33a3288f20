//! The sizes of NCCL's own buffers that suit a round trip.
//!
//! A ring waits a round trip for each pass over its buffers, whatever the transport does. The sizes
//! follow from the round trip alone, because ranks with different ones hang or corrupt data.

use std::time::Duration;

use anyhow::{Context, Result};

/// A buffer holds what 10 Gbit/s carries in a round trip.
const BYTES_PER_SECOND: f64 = 1.25e9;
const NCCLS_DEFAULT: usize = 4 << 20;
/// Every channel of every connection has one, also between the GPUs of a host.
const LARGEST: usize = 64 << 20;
/// NCCL keeps the size of 16 chunks for each of up to 64 channels in an `int`, and doubles the
/// chunks on some hosts. Twice this would overflow.
const CHUNK: usize = 512 << 10;

/// Reads `20ms`, `0.2 ms`, `500us` or `0.1s`.
pub fn parse_round_trip(text: &str) -> Result<Duration> {
    let lower = text.trim().trim_matches(['"', '\'']).to_lowercase();
    let number = lower.trim_end_matches(char::is_alphabetic);
    let unit = match &lower[number.len()..] {
        "us" | "µs" | "μs" | "usec" => Some(1e-6),
        "ms" | "msec" => Some(1e-3),
        "s" | "sec" => Some(1.0),
        _ => None,
    };
    let seconds = unit
        .zip(number.trim().parse::<f64>().ok())
        .map(|(unit, n)| unit * n);
    let seconds = seconds.filter(|seconds| (0.0..=10.0).contains(seconds));
    let seconds =
        seconds.context("give a time of up to 10 s with its unit, such as 20ms or 500us")?;
    Ok(Duration::from_secs_f64(seconds))
}

/// NCCL's variables and their values. There are none if its defaults do.
pub fn variables(round_trip: Duration) -> Vec<(&'static str, usize)> {
    let in_flight = (round_trip.as_secs_f64() * BYTES_PER_SECOND) as usize;
    match in_flight.next_power_of_two().min(LARGEST) {
        ..=NCCLS_DEFAULT => Vec::new(),
        size => vec![("NCCL_BUFFSIZE", size), ("NCCL_P2P_NET_CHUNKSIZE", CHUNK)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_are_read_as_people_type_them() {
        for text in ["20ms", " 20 MS\r", "0.02s", "20000us", "20000 µs", "'20ms'"] {
            assert_eq!(
                parse_round_trip(text).unwrap().as_micros(),
                20_000,
                "{text}"
            );
        }
        for text in ["", "20", "ms", "-1ms", "nan ms", "inf s", "11s", "20 min"] {
            assert!(parse_round_trip(text).is_err(), "{text}");
        }
    }

    #[test]
    fn buffers_grow_with_the_round_trip_up_to_a_limit() {
        let mebibytes = |ms| Some(variables(Duration::from_millis(ms)).first()?.1 >> 20);
        let sizes = [0, 3, 4, 20, 50, 10_000].map(mebibytes);
        assert_eq!(sizes, [None, None, Some(8), Some(32), Some(64), Some(64)]);
    }
}
