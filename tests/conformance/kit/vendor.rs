//! Builds an example crate as an outsider would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{machine, printed, repository};

/// Cargo, with the workspace's profile and compiled dependencies.
pub fn cargo(command: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts that watch what cargo tells this test about its package would run again.
    for (name, _) in std::env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        if (prefixes.iter()).any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo.args([command, "--config"]);
    cargo.arg(repository().join(".cargo/config.toml"));
    cargo.env("CARGO_TARGET_DIR", target());
    cargo
}

pub fn target() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

/// Copies an example to `to`, with each file's text as `edit` returns it.
pub fn copy(example: &str, to: &Path, edit: impl Fn(&Path, String) -> String) {
    let from = repository().join("examples").join(example);
    fs::create_dir_all(to.join("src")).unwrap();
    let sources = fs::read_dir(from.join("src")).unwrap();
    let sources = sources.map(|entry| Path::new("src").join(entry.unwrap().file_name()));
    for file in sources.chain(["Cargo.toml".into(), "build.rs".into()]) {
        let text = edit(&file, fs::read_to_string(from.join(&file)).unwrap());
        // Rewriting would relink a library that another test has loaded.
        if fs::read_to_string(to.join(&file)).ok().as_ref() != Some(&text) {
            fs::write(to.join(file), text).unwrap();
        }
    }
    fs::copy(repository().join("Cargo.lock"), to.join("Cargo.lock")).unwrap();
}

/// Builds an example in a directory of its own, and returns its library.
pub fn build(example: &str, library: &str) -> PathBuf {
    let _machine = machine();
    let to = target().join("tmp/kit").join(example);
    copy(example, &to, |_, text| {
        text.replace("\"../..", &format!("\"{}", repository().display()))
    });
    printed(cargo("build").current_dir(to).output().unwrap());
    target().join("debug").join(library)
}

/// The lines of Rust in an example, its build script included.
pub fn lines(example: &str) -> usize {
    let root = repository().join("examples").join(example);
    let sources = fs::read_dir(root.join("src"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let count = |path| fs::read_to_string(path).unwrap().lines().count();
    sources.chain([root.join("build.rs")]).map(count).sum()
}
