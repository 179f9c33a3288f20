//! The NCCL whose built-in transports tests compare with.

use std::env;
use std::path::{Path, PathBuf};

/// NCCL's own library, or a note that the test is skipped.
pub fn libnccl() -> Option<PathBuf> {
    let fallback = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.venv/libnccl.so.2");
    let path = env::var_os("LIBNCCL").map_or(fallback, PathBuf::from);
    if !path.exists() {
        let reason = "NCCL's library is missing: run `make test`, or set LIBNCCL";
        assert!(env::var_os("CI").is_none(), "{reason}");
        eprintln!("skipped: {reason}");
    }
    path.exists().then_some(path)
}
