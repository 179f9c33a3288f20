//! The one error type: a kind, which NCCL gets as a code, and a text for the user.

use std::sync::Arc;
use std::{fmt, io};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A call to the kernel, a driver or a library failed on this host.
    System,
    /// A bug in the plugin.
    Internal,
    /// The caller passed a value that can never be right.
    InvalidArgument,
    /// Settings or calls do not fit together.
    InvalidUsage,
    /// The peer, or the path to it, failed.
    Remote,
}

/// What went wrong and, where there is one, the remedy. Cloning does not allocate.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    errno: Option<i32>,
    text: Arc<str>,
}

impl Error {
    /// An error that reads as `text`.
    pub fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self {
            kind,
            errno: None,
            text: text.to_string().into(),
        }
    }

    /// A failure of the peer or of the path to it.
    pub fn remote(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Remote, text)
    }

    /// Settings or calls that do not fit together.
    pub fn usage(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidUsage, text)
    }

    /// A lack of memory. `text` has the limit and the remedy.
    pub(crate) fn out_of_memory(text: impl fmt::Display) -> Self {
        Self {
            errno: Some(libc::ENOMEM),
            ..Self::new(ErrorKind::System, text)
        }
    }

    /// A failed system call. If a limit was hit, the text gives the limit and the remedy.
    pub fn os(doing: impl fmt::Display, cause: io::Error) -> Self {
        let errno = cause.raw_os_error();
        let remedy = errno
            .and_then(remedy)
            .map(|text| format!("; {text}"))
            .unwrap_or_default();
        Self {
            errno,
            ..Self::new(ErrorKind::System, format_args!("{doing}: {cause}{remedy}"))
        }
    }

    /// The same error, with `prefix` and a colon in front.
    #[must_use]
    pub fn context(&self, prefix: impl fmt::Display) -> Self {
        Self {
            text: format!("{prefix}: {}", self.text).into(),
            ..*self
        }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The operating system's code, if a system call failed.
    pub fn errno(&self) -> Option<i32> {
        self.errno
    }
}

fn remedy(errno: i32) -> Option<String> {
    let sysctl = |name: &str| {
        let value = std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
        let value = value
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join("-");
        format!("{name} ({value})")
    };
    Some(match errno {
        libc::EMFILE => format!(
            "the limit is {} descriptors: raise it with `ulimit -n`",
            crate::sys::soft_limit(libc::RLIMIT_NOFILE as _)
        ),
        libc::ENFILE => "the host is out of descriptors: raise fs.file-max".into(),
        libc::EADDRNOTAVAIL | libc::EADDRINUSE => format!(
            "if the address is still configured, the host is out of ports: widen {}",
            sysctl("net.ipv4.ip_local_port_range")
        ),
        libc::ENOMEM | libc::ENOBUFS => format!(
            "free some memory, or raise the job's memory limit or {}",
            sysctl("net.ipv4.tcp_mem")
        ),
        _ => return None,
    })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::os("a system call failed", cause)
    }
}
