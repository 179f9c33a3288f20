//! Generates the bindings, and says how to link the library.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    nccl_bindings(&out);
    verbs_bindings(&out);
    println!("cargo::rustc-check-cfg=cfg(own_allocator)");
    println!("cargo::rerun-if-env-changed=BUILDING_LIBRUSTNET");
    if env::var_os("CARGO_FEATURE_EXPORT").is_some() {
        // NCCL 2.28 and 2.29 forget a plugin's name when they unload it, and next look for
        // libnccl-net.so. A library of that SONAME that stayed loaded is found again. Unlike
        // `rustc-cdylib-link-arg`, these do not spread to crates that depend on this one.
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
        println!("cargo::rustc-link-arg=-Wl,-soname,libnccl-net.so");
        // A crate that depends on this one may have an allocator of its own. Only builds of the
        // library itself choose one: from this directory, or by naming its manifest.
        let is_primary = option_env!("CARGO_PRIMARY_PACKAGE").is_some();
        if is_primary || env::var_os("BUILDING_LIBRUSTNET").is_some() {
            println!("cargo::rustc-cfg=own_allocator");
        }
    }
}

fn nccl_bindings(out: &Path) {
    println!("cargo::rerun-if-changed=include");
    bindgen::builder()
        .header("include/nccl_plugin.h")
        .allowlist_item("(nccl|NCCL_).*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate()
        .expect("bindgen needs libclang: install libclang-dev")
        .write_to_file(out.join("nccl.rs"))
        .expect("OUT_DIR is writable");
}

/// Types and constants only: libibverbs is opened at run time, so nothing may link to it.
fn verbs_bindings(out: &Path) {
    bindgen::builder()
        .header_contents("verbs.h", "#include <infiniband/verbs.h>")
        .allowlist_type("ibv_(device|port|qp|qp_init)_attr|ibv_(gid_entry|async_event|fork_status)")
        .allowlist_type("ibv_(access|send)_flags|ibv_(qp_attr_mask|gid_type|mr)")
        .allowlist_type("ib_uverbs_query_port_flags")
        .allowlist_var("IBV_LINK_LAYER_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .generate()
        .expect("infiniband/verbs.h is needed: install libibverbs-dev or rdma-core-devel")
        .write_to_file(out.join("verbs.rs"))
        .expect("OUT_DIR is writable");
}
