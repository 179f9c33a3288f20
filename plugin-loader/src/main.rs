//! The `rustnet` command.

fn main() {}
