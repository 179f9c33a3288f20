//! `RUSTNET_KEY_FILE`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Result, ensure};
use fastrand::Rng;
use plugin_loader::pattern;
use plugin_loader::ranks::Launch;

use crate::job::{Job, POOLS, mentions};
use crate::resets::reset_some;
use crate::site::{Layout, Site, run};
use crate::stream::Sizes;
use crate::tap::{Segment, Tap, carries};

const KEY_FILE: &str = "RUSTNET_KEY_FILE";
const KEY: &str = "only the tests use this key";

fn key_file(key: &str) -> Result<String> {
    let path = format!("/run/{}.key", key.len());
    std::fs::write(&path, key)?;
    Ok(path)
}

pub fn keyed(site: &Site) -> Result<Launch> {
    Ok(site.ranks(2).env(KEY_FILE, key_file(KEY)?))
}

/// The start of a connection, and of its first messages.
fn record(ranks: &Launch, sizes: Sizes) -> Result<Vec<Segment>> {
    let mut job = Job::start(ranks, 2)?;
    let tap = Tap::new("a0")?;
    job.join((0, 0), (1, 0), sizes)?;
    job.flows()?;
    let mut segments = tap.finish();
    let mut bytes = 0;
    segments.retain(|segment| {
        bytes += segment.payload.len();
        bytes < 150_000
    });
    Ok(segments)
}

#[test]
fn nothing_crosses_in_plain_text_and_no_two_connections_look_alike() -> Result<()> {
    run(Layout::Rails, |site| {
        let shows_data = |segments: &[Segment]| {
            (0..4).any(|number| {
                let mut start = [0; 16];
                pattern::fill(&mut start, number);
                carries(segments, &start)
            })
        };
        for sizes in [Sizes::Eager, Sizes::Medium] {
            let plain = record(&site.ranks(2), sizes)?;
            ensure!(
                shows_data(&plain) && carries(&plain, b"host-a"),
                "the tap saw nothing"
            );
            let (sealed, again) = (record(&keyed(site)?, sizes)?, record(&keyed(site)?, sizes)?);
            ensure!(
                !shows_data(&sealed)
                    && !carries(&sealed, b"host-a")
                    && !carries(&sealed, KEY.as_bytes())
            );
            let mut long = sealed
                .iter()
                .filter(|segment| segment.payload.len() > 1000)
                .take(3)
                .peekable();
            ensure!(long.peek().is_some(), "the tap saw no data");
            ensure!(
                long.all(|segment| !carries(&again, &segment.payload[900..916])),
                "a key was used twice"
            );
        }
        Ok(())
    })
}

#[test]
fn a_wrong_or_missing_key_is_an_error_that_says_so() -> Result<()> {
    run(Layout::Rails, |site| {
        let (right, wrong) = (key_file(KEY)?, key_file("a key that is not the same one")?);
        let one = site.ranks(2).rank_env(0, KEY_FILE, right);
        let different = one.clone().rank_env(1, KEY_FILE, wrong);
        for (ranks, causes) in [
            (
                one,
                ["here but not at the peer", "at the peer but not here"],
            ),
            (different, ["a different key"; 2]),
        ] {
            let mut job = Job::start(&ranks, 2)?;
            for from in 0..2 {
                let (sender, receiver) = job.join((from, 0), (1 - from, 0), Sizes::Tiny)?;
                mentions(
                    &job.failure(sender)?,
                    &["ncclInvalidUsage", "host-", KEY_FILE, causes[from]],
                )?;
                job.until("a warning", |job| {
                    Ok(!job.lines(1 - from, "turned away").is_empty())
                })?;
                mentions(
                    job.lines(1 - from, "turned away")[0],
                    &[KEY_FILE, causes[1 - from]],
                )?;
                ensure!(!job.comm(receiver).open, "it was accepted");
            }
        }
        Ok(())
    })
}

#[test]
fn encrypted_traffic_survives_resets_and_a_lost_path() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::flowing(&keyed(site)?, Sizes::Mixed)?;
        job.amid(|| reset_some(site), |job| job.recovers(50))?;
        site.filter(&["a0", "b0"], "drop")?;
        job.settles_on(site, 1)?;
        job.drain()
    })
}

/// Passes one connection on to rank 1, and flips a bit in one of every `odds` large reads.
fn relay(mut near: &TcpStream, mut far: &TcpStream, odds: &AtomicUsize, mut rng: Rng) {
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = io::copy(&mut far, &mut near);
            near.shutdown(Shutdown::Both)
        });
        let mut bytes = vec![0; 64 << 10];
        while let Ok(len @ 1..) = near.read(&mut bytes) {
            if len > 1000 && rng.usize(..odds.load(Relaxed)) == 0 {
                bytes[rng.usize(..len)] ^= 1;
            }
            if far.write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        let _ = far.shutdown(Shutdown::Both);
    });
}

#[test]
fn damaged_bytes_never_reach_a_buffer_and_are_sent_again() -> Result<()> {
    run(Layout::Rails, |site| {
        static ODDS: AtomicUsize = AtomicUsize::new(usize::MAX);
        let chain = "chain detour { type nat hook prerouting priority 0; tcp dport 7000 redirect to :7001; };";
        site.sh("b", &format!("nft 'table ip faults {{ {chain} }}'"))?;
        let mut rng = Rng::with_seed(fastrand::u64(..));
        site.on("b", || {
            let listener = TcpListener::bind("10.0.0.2:7001")?;
            let pass_on = |near: TcpStream, rng| -> io::Result<()> {
                let far = TcpStream::connect("10.0.0.2:7000")?;
                near.set_nodelay(true).and(far.set_nodelay(true))?;
                relay(&near, &far, &ODDS, rng);
                Ok(())
            };
            thread::spawn(move || {
                for near in listener.incoming().flatten() {
                    let rng = rng.fork();
                    thread::spawn(move || pass_on(near, rng));
                }
            });
            Ok(())
        })?;
        let start = |ranks: Launch, sizes| {
            ODDS.store(usize::MAX, Relaxed);
            let ranks =
                ranks
                    .env("NCCL_SOCKET_IFNAME", "eth0")
                    .rank_env(1, "RUSTNET_PORT_RANGE", "7000");
            let mut job = Job::start(&ranks, 2)?;
            job.join((0, 0), (1, 0), sizes)?;
            job.flows().map(|()| job)
        };

        let mut unprotected = start(site.ranks(2), Sizes::Large)?;
        ODDS.store(1, Relaxed);
        let damage = unprotected
            .until("damage", |_| Ok(false))
            .err()
            .map(|error| error.to_string());
        mentions(&damage.unwrap_or_default(), &["rank 1 failed", "message"])?;
        drop(unprotected);

        for cores in POOLS {
            let mut job = start(keyed(site)?.env("RUSTNET_CORES", cores), Sizes::Mixed)?;
            for (odds, recoveries) in [(20, 20), (1, 40)] {
                ODDS.store(odds, Relaxed);
                job.recovers(recoveries)?;
            }
            ODDS.store(usize::MAX, Relaxed);
            job.flows()?;
            job.drain()?;
            mentions(&job.warnings(1).concat(), &["host-a", "damaged or forged"])?;
        }
        Ok(())
    })
}
