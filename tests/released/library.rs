//! The library's symbols and settings.

use std::fs;

use object::{Object, ObjectSymbol};
use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Plugin, logger};
use rustnet::settings::{Environment, Settings};

use crate::{hold, library};

#[test]
fn symbols_and_their_sizes() {
    let bytes = fs::read(library().path()).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let exported = file.dynamic_symbols().filter(ObjectSymbol::is_definition);
    let facts = exported.map(|symbol| format!("{} {}", symbol.name().unwrap(), symbol.size()));
    hold("symbols", &facts.collect());
}

/// Each setting, and every form of value that it took. The first can start on any host.
const SETTINGS: [(&str, &str); 16] = [
    ("RUSTNET_TRANSPORT", "tcp auto rdma fabric"),
    ("RUSTNET_THREADS", "0 auto 256"),
    ("RUSTNET_CORES", "1 auto 4096"),
    ("RUSTNET_CONGESTION", "host auto"),
    ("RUSTNET_PEER_TIMEOUT", "30 0.1 604800 500ms 30s 5m 1h"),
    ("RUSTNET_PORT_RANGE", "7000-7007 7000 1-65535"),
    ("RUSTNET_KEY_FILE", "Cargo.toml"),
    ("RUSTNET_GIN", "off on 0 1"),
    ("RUSTNET_GIN_SIGNALS", "target auto"),
    ("RUSTNET_GIN_TIMEOUT", "10m 0.1 604800 500ms"),
    ("RUSTNET_GIN_CONTEXT", "private auto shared"),
    ("RUSTNET_TUNER", "off on 0 1"),
    ("RUSTNET_TUNER_LL", "64K 0 65536 1M"),
    ("RUSTNET_TUNER_CHANNEL", "16K 0 16384 1M"),
    ("RUSTNET_METRICS", "on off 0 1"),
    ("RUSTNET_METRICS_LISTEN", "9480 9480-9487 0.0.0.0:9480"),
];

#[test]
fn settings_and_their_values() {
    ranks::enter(|_| {
        Plugin::load(&library(), None)?.init()?;
        let warnings = logger::lines().into_iter();
        let warnings = warnings.filter(|line| line.level == logger::WARN);
        Ok(warnings.map(|line| line.text).collect::<Vec<_>>())
    });
    let mut launch = Launch::this_test(1).prefix(0, crate::namespace::namespace(""));
    for (name, values) in SETTINGS {
        for value in values.split(' ') {
            let env = Environment::from_iter([(name, value)]);
            assert_eq!(env.unknown().next(), None);
            Settings::parse(env).unwrap();
        }
        launch = launch.env(name, values.split(' ').next().unwrap());
    }
    assert_eq!(launch.run::<Vec<String>>().unwrap(), [[""; 0]]);
}
