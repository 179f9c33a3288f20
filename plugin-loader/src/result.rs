//! NCCL's result codes.

use std::ffi::c_int;
use std::fmt;

/// What every function of a plugin returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(pub c_int);

impl Code {
    /// `ncclSuccess`.
    pub const SUCCESS: Self = Self(0);
    /// `ncclSystemError`.
    pub const SYSTEM: Self = Self(2);
    /// `ncclInternalError`.
    pub const INTERNAL: Self = Self(3);
    /// `ncclInvalidArgument`.
    pub const INVALID_ARGUMENT: Self = Self(4);
    /// `ncclInvalidUsage`.
    pub const INVALID_USAGE: Self = Self(5);
    /// `ncclRemoteError`.
    pub const REMOTE: Self = Self(6);

    /// Turns anything but success into a [`CallError`] about the function named `call`.
    #[inline]
    pub fn check(self, call: &'static str) -> anyhow::Result<()> {
        if self == Self::SUCCESS {
            return Ok(());
        }
        Err(anyhow::Error::new(CallError {
            call,
            code: self,
            warning: crate::logger::last_warning(),
        }))
    }

    /// The code in `error`, if it came from a plugin's function.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        error.downcast_ref::<CallError>().map(|error| error.code)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            0 => "ncclSuccess",
            1 => "ncclUnhandledCudaError",
            2 => "ncclSystemError",
            3 => "ncclInternalError",
            4 => "ncclInvalidArgument",
            5 => "ncclInvalidUsage",
            6 => "ncclRemoteError",
            7 => "ncclInProgress",
            8 => "ncclTimeout",
            other => return write!(f, "the unknown code {other}"),
        })
    }
}

/// A plugin's function returned an error.
#[derive(Clone, Debug)]
pub struct CallError {
    /// The function.
    pub call: &'static str,
    /// What it returned.
    pub code: Code,
    /// The last warning logged in this process before that.
    pub warning: Option<String>,
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} returned {}", self.call, self.code)?;
        match &self.warning {
            Some(warning) => write!(f, " (last warning: {warning})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for CallError {}
