//! Says how to link the library.

fn main() {
    // NCCL 2.28 and 2.29 forget a plugin's name when they unload it, and next look for
    // libnccl-net.so. A library of that SONAME that stayed loaded is found again, also where it
    // is used straight from the build.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete,-soname,libnccl-net.so");
    println!("cargo::rerun-if-changed=build.rs");
}
