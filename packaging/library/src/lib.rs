//! `librustnet.so`. Its tables come from the `rustnet` crate's `export` feature.

extern crate rustnet;
