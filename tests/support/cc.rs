//! Builds the C that tests need.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

/// Makes the shared library `output`. Paths among `arguments` start from tests/.
pub fn shared_library(arguments: &[&str], output: &Path) -> Result<()> {
    let mut cc = Command::new("cc");
    cc.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests"));
    cc.args(["-shared", "-fPIC", "-Wall", "-o"]).arg(output);
    ensure!(cc.args(arguments).status()?.success(), "cc failed");
    Ok(())
}
