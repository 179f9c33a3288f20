//! `librustnet.so`. Its tables come from the `rustnet` crate's `export` feature.

#[global_allocator]
static ALLOCATOR: rustnet::Allocator = rustnet::Allocator;
