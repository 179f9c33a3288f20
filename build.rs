//! Generates the bindings.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    nccl_bindings(&out);
    verbs_bindings(&out);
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
