#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| rustnet::codec::hostile(data));
