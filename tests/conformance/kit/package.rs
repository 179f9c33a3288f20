//! A crate outside the checkout, which has rustnet from its packages or from a git URL.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::vendor::{self, cargo};
use crate::{machine, printed, repository};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What vendors copied before there was `rustnet-build`.
const OLD_BUILD_SCRIPT: &str = r#"fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libnccl-net.so");
}"#;

/// Builds examples/own-defaults in `work`, with `source` in place of each path to the checkout.
fn build(work: &Path, source: &str, more: &str, script: Option<&str>) {
    vendor::copy("own-defaults", work, |file, text| {
        match (file.to_str(), script) {
            (Some("build.rs"), Some(script)) => script.into(),
            (Some("Cargo.toml"), _) => {
                let text = text.replace(r#"path = "../..""#, source);
                text.replace(r#"path = "../../packaging/rustnet-build""#, source) + more
            }
            _ => text,
        }
    });
    let mut build = cargo("build");
    build.args(["--config", "profile.dev.package.rustnet-codec.opt-level=0"]);
    printed(build.current_dir(work).output().unwrap());
}

/// examples/own-defaults, built from what `cargo package` makes.
pub fn own_defaults() -> PathBuf {
    let _machine = machine();
    let mut package = cargo("package");
    package.args(["--allow-dirty", "--no-verify"]);
    printed(package.current_dir(repository()).output().unwrap());

    let work = tempfile::tempdir().unwrap();
    let mut patch = String::from("[patch.crates-io]\n");
    for name in ["rustnet", "rustnet-build", "rustnet-codec"] {
        let archive = vendor::target().join(format!("package/{name}-{VERSION}.crate"));
        let mut tar = Command::new("tar");
        printed(
            tar.arg("xf")
                .arg(archive)
                .current_dir(&work)
                .output()
                .unwrap(),
        );
        patch += &format!("{name}.path = \"../{name}-{VERSION}\"\n");
    }
    let source = format!("version = \"{VERSION}\"");
    build(&work.path().join("acme"), &source, &patch, None);
    // The other build gives a file of the same name.
    let library = vendor::target().join("tmp/libacme-packaged.so");
    fs::copy(vendor::target().join("debug/libnccl_net_acme.so"), &library).unwrap();
    library
}

/// This takes the last commit.
#[test]
fn a_crate_with_the_old_build_script_builds_from_a_git_url() {
    let (_machine, work) = (machine(), tempfile::tempdir().unwrap());
    let source = format!("git = \"file://{}\"", repository().display());
    build(work.path(), &source, "", Some(OLD_BUILD_SCRIPT));
    let tables = super::tables(&vendor::target().join("debug/libnccl_net_acme.so"));
    let named = ("ncclNetPlugin_v11".into(), "acme".into());
    assert!(tables.contains(&named), "{tables:?}");
}
