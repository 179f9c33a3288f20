//! The body of the fuzz target for notes. It never dials: routes are worked out and left unused.

use std::ffi::CStr;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use super::Driver;
use crate::devices::Devices;
use crate::events::Log;
use crate::protocol::MAX_RAILS;
use crate::protocol::blocks::FABRIC;
use crate::protocol::handshake::SessionKey;
use crate::protocol::hostile::Choices;
use crate::session::note::{About, FabricOffer, MAX_LISTED, Note, Proposal};
use crate::session::{Directory, End, Pair, Scope};
use crate::settings::{Settings, Source};
use crate::transport::Transport;
use crate::{Plugin, Result};

struct OnPipes;

impl Plugin for OnPipes {
    const NAME: &'static CStr = c"pipes";

    fn fabric(_: &Settings) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Some(Arc::clone(&FABRIC)))
    }
}

static HOST: LazyLock<(Arc<Settings>, Arc<Devices>)> = LazyLock::new(|| {
    let mut settings = Settings::default();
    settings.env.set("NCCL_SOCKET_IFNAME", "lo", Source::Plugin);
    let devices = Devices::discover::<OnPipes>(&settings, &Log::silent()).unwrap();
    (Arc::new(settings), Arc::new(devices))
});

fn driver(founder: bool) -> Driver {
    let (settings, devices) = HOST.clone();
    let own = vec![devices.interfaces()[0].address];
    let directory = Arc::new(Directory::new(settings, devices, own.clone()).unwrap());
    let scope = Arc::new(Scope {
        id: 0,
        traffic_class: None,
        log: Log::silent(),
        closed: false.into(),
    });
    let local = directory.endpoint(&scope, 0);
    let (end, pair) = (
        End {
            id: [0; 16],
            founder,
        },
        Pair {
            local,
            remote: local,
            traffic_class: None,
        },
    );
    let session = directory.create(
        &scope,
        end,
        pair,
        0,
        SessionKey::new(&[0; 16], &end.id),
        "",
        &own,
    );
    Driver::new(session.unwrap(), Instant::now())
}

fn list<T>(choices: &mut Choices<'_>, item: impl Fn(&mut Choices<'_>) -> T) -> Vec<T> {
    let len = choices.number().min(2 * MAX_LISTED as u32);
    (0..len).map(|_| item(choices)).collect()
}

fn index(choices: &mut Choices<'_>) -> usize {
    choices.number() as i32 as usize
}

fn text(choices: &mut Choices<'_>) -> String {
    ["", "é\n", "\0"][choices.below(3)].repeat(choices.number().min(5000) as usize)
}

fn address(choices: &mut Choices<'_>) -> SocketAddr {
    let (number, port) = (choices.number(), choices.number() as u16);
    match choices.below(3) {
        0 => ([127, 0, 0, number as u8], port).into(),
        1 => (number.to_be_bytes(), port).into(),
        _ => (Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, number as u16), port).into(),
    }
}

fn note(choices: &mut Choices<'_>, first: bool) -> Note {
    let round = choices.near(1);
    match choices.below(if first { 1 } else { 8 }) {
        0 => Note::About(About {
            host: text(choices),
            pid: choices.number(),
            labels: text(choices),
            tuning: text(choices),
            addresses: list(choices, address),
            members: index(choices),
            fabric: (choices.below(8) < 7).then(|| FabricOffer {
                name: FABRIC.name().into(),
                members: list(choices, index),
                allowed: list(choices, index),
                links: index(choices),
                required: choices.flag(),
            }),
        }),
        1 | 2 => {
            let links = list(choices, |choices| Proposal {
                device: index(choices),
                address: vec![0; choices.below(3)],
            });
            Note::Propose { round, links }
        }
        3 => {
            let half = |choices: &mut Choices<'_>| {
                if choices.flag() {
                    Err(text(choices))
                } else {
                    Ok(Vec::new())
                }
            };
            Note::Answer {
                round,
                links: list(choices, half),
            }
        }
        4 => Note::Check { round },
        5 => Note::Checked { round },
        6 => Note::Fallback {
            reason: text(choices),
        },
        _ => Note::Failed {
            reason: text(choices),
            misuse: choices.flag(),
        },
    }
}

/// Whatever the peer says of itself, what is kept of it is small and no index from it is trusted.
pub fn notes(data: &[u8]) {
    let mut choices = Choices(data);
    let mut driver = driver(choices.flag());
    let (session, now) = (Arc::clone(&driver.session), Instant::now());
    let mut first = true;
    while !choices.0.is_empty() {
        let mut json = serde_json::to_vec(&note(&mut choices, std::mem::take(&mut first))).unwrap();
        if choices.below(8) == 7 {
            let at = choices.number() as usize % json.len();
            json.splice(at..at + 1, choices.bytes().iter().copied());
        }
        let Ok(note) = serde_json::from_slice(&json) else {
            continue;
        };
        if let Err(error) = driver.handle(note, now) {
            return assert!(error.to_string().len() < 3000);
        }
        assert!(driver.lane_routes().len().max(driver.trusted.len()) <= 2 * MAX_LISTED);
        assert!(session.lock().peer().len() < 2000);
        if let Some(fabric) = &mut driver.fabric {
            let _ = fabric.advance(&session);
            if choices.below(4) == 3 {
                let wanted = (choices.near(1), choices.number());
                assert!(fabric.begin_epoch(&session, Some(wanted), now).len() <= MAX_RAILS);
            }
        }
    }
}
