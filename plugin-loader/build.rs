//! Compiles the logger: NCCL's is variadic, which stable Rust cannot define.

fn main() {
    println!("cargo::rerun-if-changed=src/logger.c");
    cc::Build::new().file("src/logger.c").compile("logger");
}
