fn main() {
    rustnet_build::plugin("libfabric");
    println!("cargo::rustc-link-lib=fabric");
    let headers = ["fi_cm", "fi_errno", "fi_tagged"].map(|h| format!("#include <rdma/{h}.h>\n"));
    bindgen::builder()
        .header_contents("libfabric.h", &headers.concat())
        .allowlist_file(".*/rdma/.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .expect("rdma/fabric.h is needed: install libfabric-dev")
        .write_to_file(std::env::var("OUT_DIR").unwrap() + "/libfabric.rs")
        .expect("OUT_DIR is writable");
}
