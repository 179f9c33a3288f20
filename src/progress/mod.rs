//! The service thread: the shell around every session's machine, which makes its system calls.

mod acceptor;
mod driver;
mod fallback;
mod network;
mod service;

pub use service::Service;
#[cfg(test)]
pub use {acceptor::Acceptor, driver::Tools, network::Connecting, network::Network, service::Work};
