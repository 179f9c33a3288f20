//! The released Rust API, as a vendor's crate may use it. This file must go on compiling as it is.
//!
//! Traits are implemented twice, with only what was required and with everything. Types that were
//! exhaustive are built or matched in full, so a new field or variant fails here too.

#![allow(dead_code, unused_imports, clippy::type_complexity)]

use std::ffi::CStr;
use std::fmt::{Debug, Display};
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use plugin_loader::{
    Backoff, Buffer, CallError, Code, Context, Handle, Library, Listener, Properties, RecvComm,
    Region, SendComm, gin, hosts, logger, net, pattern, plot, ranks, units, usage, wait, wait_for,
};
use rustnet::settings::{
    Environment, GinSignals, NameEntry, NameList, Settings, Source, TransportChoice,
};
use rustnet::transport::verbs::Verbs;
use rustnet::transport::{
    Action, Device, Health, Link, LinkOptions, LinkStatus, Memory, OneSided, Operation,
    Registration, Transport,
};
use rustnet::{Error, ErrorKind, Plugin, Result, Rustnet, export_plugin};

#[global_allocator]
static ALLOCATOR: rustnet::Allocator = rustnet::Allocator;

/// Asserts that types implement traits.
macro_rules! implements {
    ($($type:ty: [$($bounds:tt)+];)*) => {$(
        const _: fn() = || {
            fn check<T: ?Sized + $($bounds)+>() {}
            check::<$type>();
        };
    )*};
}

implements! {
    Error: [Clone + std::error::Error + From<io::Error> + Send + Sync];
    ErrorKind: [Copy + Debug + Eq];
    Rustnet: [Plugin];
    Verbs: [Transport];
    dyn Transport: [Send + Sync];
    dyn Link: [Send];
    dyn Registration: [Send + Sync];
    Operation<'_>: [Copy];
    Action: [Copy + Debug + Eq];
    Memory<'_>: [Copy + Debug + Send + Sync];
    Device: [Clone + Debug + PartialEq + Send + Sync];
    Health: [Clone + Debug + Send + Sync];
    LinkOptions: [Copy + Debug + Default + Send + Sync];
    LinkStatus: [Clone + Debug + Default + Send + Sync];
    Settings: [Clone + Default + Send + Sync];
    TransportChoice: [Copy + Debug + Eq];
    GinSignals: [Copy + Debug + Eq];
    Environment: [Clone + Default + FromIterator<(&'static str, &'static str)> + Send + Sync];
    Source: [Clone + Debug + Eq + Display];
    NameList: [Clone + Debug + Eq];
    NameEntry: [Clone + Debug + Eq];
}

/// Asserts the types of functions and constants.
macro_rules! signatures {
    ($($value:expr => $type:ty;)*) => {$(const _: $type = $value;)*};
}

signatures! {
    Error::new => fn(ErrorKind, String) -> Error;
    Error::remote => fn(String) -> Error;
    Error::usage => fn(String) -> Error;
    Error::os => fn(String, io::Error) -> Error;
    Error::context => fn(&Error, String) -> Error;
    Error::kind => fn(&Error) -> ErrorKind;
    Error::errno => fn(&Error) -> Option<i32>;
    [ErrorKind::System, ErrorKind::Internal, ErrorKind::Remote] => [ErrorKind; 3];
    [ErrorKind::InvalidArgument, ErrorKind::InvalidUsage] => [ErrorKind; 2];
    Ok(()) => Result<(), u8>;
    Rustnet => Rustnet;
    Verbs::open => fn(&Environment) -> Result<Option<Verbs>>;
    Device::new => fn(String, u64, u32) -> Device;
    Settings::from_env => fn() -> Result<Settings>;
    Settings::parse => fn(Environment) -> Result<Settings>;
    Settings::encrypted => fn(&Settings) -> bool;
    Environment::capture => fn(&[(&str, &str)]) -> Environment;
    Environment::set => fn(&mut Environment, &str, &str, Source);
    Environment::text => for<'a> fn(&'a Environment, &str) -> Option<&'a str>;
    Environment::source => for<'a> fn(&'a Environment, &str) -> &'a Source;
    Environment::parsed
        => fn(&Environment, &str, &str, fn(&str) -> Option<u8>) -> Result<Option<u8>>;
    Environment::integer => fn(&Environment, &str, RangeInclusive<i64>) -> Result<Option<i64>>;
    Environment::switch => fn(&Environment, &str) -> Result<Option<bool>>;
    Environment::names => fn(&Environment, &str) -> Result<Option<NameList>>;
    |env| env.variables().next() => fn(&Environment) -> Option<&str>;
    |env| env.unknown().next() => fn(&Environment) -> Option<(&str, &'static str)>;
    [Source::Default, Source::Plugin, Source::Environment] => [Source; 3];
    Source::File => fn(PathBuf) -> Source;
    NameList::parse => fn(&str) -> Option<NameList>;
    NameList::allows => fn(&NameList, &str, Option<i32>) -> bool;
    NameList::find => for<'a> fn(&'a NameList, &str, Option<i32>) -> Option<&'a NameEntry>;
    NameList::excludes => fn(&NameList) -> bool;
}

/// Asserts the types of fields. Without `[..]`, there must be no others.
macro_rules! fields {
    ($($name:ident { $($field:ident: $type:ty,)* } [$($rest:tt)?])*) => {$(
        const _: fn($name) = |$name { $($field,)* $($rest)? }| {
            $(let _: $type = $field;)*
        };
    )*};
}

fields! {
    Operation {
        action: Action, local: &dyn Registration, local_address: usize, remote_address: u64,
        remote_key: u64, len: usize,
    } []
    Memory {
        address: usize, len: usize, on_gpu: bool, dmabuf: Option<(BorrowedFd<'_>, u64)>,
        strict_order: bool,
    } []
    Device {
        name: String, pci_path: Option<PathBuf>, guid: u64, port: i32, speed: u32, latency: f32,
        rail: Option<i16>, plane: Option<i16>, link_layer: &'static str, numa_node: Option<u32>,
        gpu_memory: bool, dmabuf: bool,
    } [..]
    LinkOptions { traffic_class: Option<u8>, } [..]
    LinkStatus {
        route: String, backlog: usize, silent_for: Duration, round_trip: Option<Duration>,
        retransmissions: u64,
    } [..]
    NameEntry { name: String, port: Option<i32>, rail: Option<i16>, plane: Option<i16>, } [..]
    Settings {
        threads: Option<usize>, cores: Option<usize>, peer_timeout: Duration,
        port_range: Option<RangeInclusive<u16>>, transport: TransportChoice, gin: bool,
        gin_signals: GinSignals, tuner: bool, gin_timeout: Duration, metrics: bool,
        metrics_listen: Option<(SocketAddr, RangeInclusive<u16>)>, env: Environment,
    } [..]
}

fn variants(action: Action, health: Health, transport: TransportChoice, signals: GinSignals) {
    let (Action::Write | Action::Read | Action::Add(0u64..)) = action;
    let (Health::Up | Health::Down(String { .. }) | Health::Fatal(Error { .. })) = health;
    let (TransportChoice::Auto | TransportChoice::Tcp | TransportChoice::Rdma) = transport;
    let (GinSignals::Auto | GinSignals::Target) = signals;
}

struct Least;
struct Most;

/// Implements a trait for [`Least`] with the required items, and for [`Most`] with all.
macro_rules! implement {
    ($trait:ident { $($required:item)* } { $($provided:item)* }) => {
        impl $trait for Least { $($required)* }
        impl $trait for Most { $($required)* $($provided)* }
    };
}

implement! {
    Plugin {
        const NAME: &'static CStr = c"vendor";
    } {
        const DEFAULTS: &'static [(&'static str, &'static str)] = &[];
        fn fabric(_: &Settings) -> Result<Option<Arc<dyn Transport>>> { Ok(Some(Arc::new(Most))) }
        fn select_device(_: &str, _: &mut Device) -> bool { true }
        fn traffic_class(requested: Option<u8>) -> Option<u8> { requested }
    }
}

implement! {
    Transport {
        fn name(&self) -> &'static str { "fabric" }
        fn devices(&self) -> &[Device] { &[] }
        fn link(&self, _: usize, _: &LinkOptions) -> Result<Box<dyn Link>> { Ok(Box::new(Self)) }
    } {
        fn register(&self, _: usize, _: &Memory<'_>) -> Result<Option<Arc<dyn Registration>>> {
            Ok(Some(Arc::new(Self)))
        }
        fn health(&self, _: usize) -> Health { Health::Up }
        fn links_per_device(&self) -> usize { 1 }
    }
}

implement! {
    Link {
        fn address(&self) -> Vec<u8> { Vec::new() }
        fn connect(&mut self, _: &[u8]) -> Result<()> { Ok(()) }
        fn send(&mut self, _: &[IoSlice<'_>]) -> Result<usize> { Ok(0) }
        fn recv(&mut self, _: &mut [IoSliceMut<'_>]) -> Result<usize> { Ok(0) }
    } {
        fn send_stable(&mut self, _: &[u8], _: &[u8]) -> Result<usize> { Ok(0) }
        fn flush(&mut self) -> Result<bool> { Ok(true) }
        fn confirm(&mut self) -> Result<()> { Ok(()) }
        fn descriptor(&self) -> Option<BorrowedFd<'_>> { None }
        fn one_sided(&mut self) -> Option<&mut dyn OneSided> { Some(self) }
        fn status(&mut self) -> LinkStatus { LinkStatus::default() }
    }
}

implement! {
    OneSided {
        unsafe fn post(&mut self, _: &Operation<'_>) -> Result<bool> { Ok(false) }
        fn completed(&mut self) -> Result<u64> { Ok(0) }
    } {
        fn settle(&mut self) {}
        fn label(&mut self, _: u32) -> bool { false }
        fn arrival(&mut self) -> Option<(u32, usize)> { None }
        fn reads_and_adds(&self) -> bool { false }
        fn reads(&self) -> bool { false }
    }
}

implement! {
    Registration {
        fn remote_key(&self) -> u64 { 0 }
    } {
        fn local_key(&self) -> u64 { 0 }
        fn on_gpu(&self) -> bool { false }
    }
}
