//! What every entry point does: stop panics, check pointers, log the error and map it to a code.

use std::any::Any;
use std::ffi::{CStr, CString, c_int, c_ulong};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex};

use super::sys::{self, ncclDebugLogger_t, ncclResult_t};
use crate::events::{Event, Labels, Level, Log};
use crate::settings::Environment;
pub use crate::sys::lock;
use crate::{Error, ErrorKind, Result};

/// The name and the logger of the latest `init`.
static LATEST: Mutex<(&CStr, ncclDebugLogger_t)> = Mutex::new((c"", None));

/// Runs the entry point `name`, for calls that belong to no communicator.
pub fn call(name: &str, body: impl FnOnce() -> Result<()>) -> ncclResult_t {
    call_with(None, name, body)
}

/// Runs the entry point `name`. An error or a panic is logged to `log`, or else the latest.
#[inline]
pub fn call_with(log: Option<&Log>, name: &str, body: impl FnOnce() -> Result<()>) -> ncclResult_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => sys::ncclSuccess,
        Ok(Err(error)) => fail(log, name, &error),
        Err(panic) => fail(log, name, &panicked(&*panic)),
    }
}

#[cold]
fn fail(log: Option<&Log>, call: &str, error: &Error) -> ncclResult_t {
    // A warning is also what `ncclGetLastError` returns.
    let emit = || (log.unwrap_or_else(|| latest_log())).emit(Event::CallFailed { call, error });
    let _ = catch_unwind(AssertUnwindSafe(emit));
    match error.kind() {
        ErrorKind::System => sys::ncclSystemError,
        ErrorKind::Internal => sys::ncclInternalError,
        ErrorKind::InvalidArgument => sys::ncclInvalidArgument,
        ErrorKind::InvalidUsage => sys::ncclInvalidUsage,
        ErrorKind::Remote => sys::ncclRemoteError,
    }
}

#[cold]
fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = (panic.downcast_ref::<&str>().copied())
        .or_else(|| panic.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("a panic");
    let text = format!("a bug in the plugin, please report it: {text}");
    Error::new(ErrorKind::Internal, text)
}

/// The error for an argument that can never be right.
#[cold]
pub fn invalid(text: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, text)
}

/// Stores `value` in the output argument called `name`.
///
/// # Safety
/// `place` is null or writable.
#[inline]
pub unsafe fn store<T>(place: *mut T, name: &str, value: T) -> Result<()> {
    if place.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's promise.
    unsafe { place.write_unaligned(value) };
    Ok(())
}

/// The error for a null pointer in the argument called `name`.
#[cold]
pub fn null(name: &str) -> Error {
    invalid(format_args!("`{name}` is NULL"))
}

/// A count or an index, which C may have made negative.
#[inline]
pub fn unsigned(value: impl TryInto<usize>, name: &str) -> Result<usize> {
    (value.try_into()).map_err(|_| invalid(format_args!("`{name}` is negative")))
}

/// The log of a communicator whose `init` gave `logger`, which also becomes the latest.
pub fn new_log(name: &'static CStr, logger: ncclDebugLogger_t) -> Log {
    *lock(&LATEST) = (name, logger);
    Log::new(&labels(), move |level, text| {
        write(name, logger, level, text)
    })
}

/// A log that follows the latest `init`, since an earlier caller may have been unloaded.
pub fn latest_log() -> &'static Log {
    static LOG: LazyLock<Log> = LazyLock::new(|| {
        Log::new(&labels(), |level, text| {
            let (name, logger) = *lock(&LATEST);
            write(name, logger, level, text);
        })
    });
    &LOG
}

fn labels() -> Labels {
    Labels::new(&Environment::capture(&[]))
}

fn write(name: &CStr, logger: ncclDebugLogger_t, level: Level, text: &str) {
    let (Some(logger), Ok(text)) = (logger, CString::new(text)) else {
        return;
    };
    let (level, subsystems) = match level {
        // NCCL's default mask filters warnings too, and lacks NET.
        Level::Warn => (sys::NCCL_LOG_WARN, c_ulong::MAX),
        Level::Start => (sys::NCCL_LOG_INFO, (sys::NCCL_INIT | sys::NCCL_NET).into()),
        Level::Info => (sys::NCCL_LOG_INFO, sys::NCCL_NET.into()),
        Level::Trace => (sys::NCCL_LOG_TRACE, sys::NCCL_NET.into()),
    };
    let (name, format) = (name.as_ptr(), c"NET/%s : %s".as_ptr());
    // SAFETY: the format is ours and takes the two strings given. Any thread may log.
    unsafe {
        logger(
            level as c_int,
            subsystems,
            name,
            0,
            format,
            name,
            text.as_ptr(),
        )
    };
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_panic_becomes_a_logged_internal_error() {
        let (sender, lines) = mpsc::channel();
        let log = Log::new(&Labels::default(), move |_, line| {
            sender.send(line.to_owned()).unwrap();
        });
        let code = call_with(Some(&log), "isend", || panic!("slot {}", 7));
        assert_eq!(code, sys::ncclInternalError);
        let line = lines.try_recv().unwrap();
        assert!(line.starts_with("isend: a bug") && line.ends_with("slot 7"));
    }
}
