//! The built library as NCCL and an operator meet it: symbols, arguments, settings, devices,
//! logs, counters and diagnosis.

mod arguments;
#[path = "../support/cost.rs"]
mod cost;
mod counters;
mod devices;
mod doctor;
mod layers;
mod library;
#[path = "../support/namespace.rs"]
mod namespace;
mod profiler;
mod settings;
mod traffic;
#[path = "../support/transfer.rs"]
mod transfer;
mod tuner;

use std::io::Read;
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use plugin_loader::{Buffer, Context, Plugin, RecvComm, SendComm, Source};

use self::namespace::namespace;

/// The newest table.
fn plugin() -> Result<Plugin> {
    Plugin::load(&Source::own()?, None)
}

/// A [`namespace`] that several processes can enter. It ends when dropped.
struct Network(Child);

impl Network {
    fn new(script: &str) -> Self {
        let words = namespace(script);
        let mut holder = Command::new(&words[0]);
        holder
            .args(&words[1..])
            .args(["sh", "-c", "echo; exec cat"]);
        let holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut network = Self(holder.spawn().unwrap());
        let ready = network.0.stdout.as_mut().unwrap().read_exact(&mut [0]);
        ready.expect("the network's script failed");
        network
    }

    /// A command prefix that enters it, and then runs the words of `then`.
    fn enter(&self, then: &str) -> Vec<String> {
        let words = format!(
            "nsenter -t {} -U -n -m --preserve-credentials {then}",
            self.0.id()
        );
        words.split_whitespace().map(String::from).collect()
    }

    /// The `rustnet` command inside it, under the words of `then`, with nothing of the caller's
    /// environment but its search path.
    fn rustnet(&self, then: &str, arguments: &str) -> Command {
        let words = self.enter(then);
        let mut command = Command::new(&words[0]);
        let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        command
            .env_clear()
            .env("PATH", path)
            .env("HOME", "/nonexistent");
        command.args(&words[1..]).arg(env!("CARGO_BIN_EXE_rustnet"));
        command.args(arguments.split_whitespace());
        command
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // This closes the holder's input first.
        let _ = self.0.wait();
    }
}

/// Moves one checked message of `len` bytes between two comms of this process.
fn carry(pair: &(SendComm, RecvComm), len: usize) -> Result<()> {
    let (from, to) = (Buffer::new(len)?, Buffer::new(len)?);
    from.fill(.., 5);
    let (source, target) = (pair.0.register(&from)?, pair.1.register(&to)?);
    transfer::transfer(pair, source.span(..), target.span(..), || to.verify(.., 5))
}

/// Connects `device` to itself and moves a message.
fn exercise(context: &Context, device: usize) -> Result<()> {
    carry(&context.pair(device, device)?, 300_000)
}
