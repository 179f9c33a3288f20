//! TCP over the host's network interfaces.

pub mod interfaces;
