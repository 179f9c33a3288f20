//! Runs ranks as real processes, from a command or from a test.
//!
//! [`Launch`] starts this executable again, once per rank. Each child runs the same code up to
//! [`enter`], which takes it over. Ranks and their parent exchange values over a Unix socket, so
//! that works across network namespaces and whatever befalls the network under test.

mod bridge;
mod group;
mod launch;
mod rank;

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use socket2::SockRef;

pub use group::{Failure, FailureKind, Group};
pub use launch::Launch;
pub use rank::{Rank, enter};

/// The parent process, as an address for [`Rank::send`] and [`Rank::recv`].
pub const PARENT: usize = usize::MAX;

/// Marks a process as a rank. Its standard input is then the socket to the parent.
const MARKER: &str = "PLUGIN_LOADER_RANK";

/// One line on the socket between a rank and the parent.
#[derive(Debug, Serialize, Deserialize)]
enum Message {
    Start {
        index: usize,
        count: usize,
        input: Value,
    },
    /// `peer` is the receiver on the way to the parent, and the sender on the way from it.
    Data {
        peer: usize,
        value: Value,
    },
    /// What the rank is at, and how long that may take.
    Doing(Option<String>, Option<Duration>),
    Finished(Result<Value, String>),
}

impl Message {
    /// A reader that has gone is an error, never a SIGPIPE.
    fn write(&self, socket: &UnixStream) -> io::Result<()> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        let mut rest = line.as_slice();
        while !rest.is_empty() {
            match SockRef::from(socket).send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
