//! Tuning values that are still being measured.

use std::sync::LazyLock;

pub struct Knobs {
    pub lanes: Option<usize>,
    pub eager: usize,
    pub own_first: bool,
    pub piece_min: usize,
    pub piece_max: usize,
    pub spin_us: u64,
    pub splice_min: usize,
    pub lowat: usize,
    pub sndbuf: usize,
    pub congestion: Option<String>,
    pub workers: Option<usize>,
}

pub static KNOBS: LazyLock<Knobs> = LazyLock::new(|| {
    let text = |name: &str| std::env::var(format!("RNX_{name}")).ok();
    let number = |name: &str| text(name).and_then(|text| text.parse::<usize>().ok());
    Knobs {
        lanes: number("LANES"),
        eager: number("EAGER").unwrap_or(32) << 10,
        own_first: number("OWN").unwrap_or(0) != 0,
        piece_min: number("PMIN").unwrap_or(256) << 10,
        piece_max: number("PMAX").unwrap_or(512) << 10,
        spin_us: number("SPIN").unwrap_or(300) as u64,
        splice_min: number("SPLICE").unwrap_or(32) << 10,
        lowat: number("LOWAT").unwrap_or(0) << 10,
        sndbuf: number("SNDBUF").unwrap_or(0) << 10,
        congestion: text("CC"),
        workers: number("WORKERS"),
    }
});
