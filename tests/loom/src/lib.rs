//! Runs the plugin's own synchronisation in every order that the memory model allows.
//!
//! The plugin's files are compiled here as they are, with a `sys::sync` made of loom's models.
//! A lost wake-up shows as a deadlock.

#![cfg(test)]
#![allow(dead_code)]

mod gin;
mod sys;

use gin::stand_in::{Error, ErrorKind, events};
