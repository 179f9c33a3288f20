//! The logger that plugins are given. It keeps their lines, and prints warnings to standard
//! error; with `NCCL_DEBUG` at `INFO` or `TRACE` it prints everything.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// The type of NCCL's logger: level, subsystem flags, file, line, `printf` format.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// The logger to pass to a plugin's `init`.
pub const LOGGER: Logger = plugin_loader_log;
/// NCCL's level for warnings.
pub const WARN: i32 = 2;
/// NCCL's level for information.
pub const INFO: i32 = 3;

const KEPT: usize = 10_000;
static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static VERBOSE: LazyLock<bool> = LazyLock::new(|| {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    ["INFO", "TRACE"].contains(&level.trim().to_uppercase().as_str())
});

/// One call of the logger.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Line {
    /// Such as [`WARN`] or [`INFO`].
    pub level: i32,
    /// NCCL's subsystem mask.
    pub flags: u64,
    /// The formatted message.
    pub text: String,
}

/// The last 10,000 lines that plugins have logged in this process.
pub fn lines() -> Vec<Line> {
    kept().iter().cloned().collect()
}

/// Like [`lines`], and forgets them.
pub fn take() -> Vec<Line> {
    kept().drain(..).collect()
}

/// What `ncclGetLastError` would return.
pub fn last_warning() -> Option<String> {
    let lines = kept();
    let line = lines.iter().rfind(|line| line.level == WARN)?;
    Some(line.text.clone())
}

fn kept() -> MutexGuard<'static, VecDeque<Line>> {
    LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" {
    fn plugin_loader_log(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char, ...);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugin_loader_record(level: c_int, flags: u64, text: *const c_char) {
    // SAFETY: logger.c passes its own terminated buffer.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().into();
    if level == WARN || *VERBOSE {
        let label = if level == WARN { "WARN" } else { "INFO" };
        let _ = std::io::stderr().write_all(format!("{label} {text}\n").as_bytes());
    }
    let mut lines = kept();
    if lines.len() == KEPT {
        lines.pop_front();
    }
    lines.push_back(Line { level, flags, text });
}
