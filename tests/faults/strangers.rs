//! Connections from outside the job, and handles that should not work.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use plugin_loader::Handle;
use plugin_loader::ranks::Launch;

use crate::agent::Order;
use crate::job::{Job, PATIENCE, mentions};
use crate::site::{Layout, Site, run};
use crate::stream::Sizes;
use crate::tap::{Segment, Tap, carries};

const PORT: u16 = 7000;

fn ranks(site: &Site, count: usize) -> Launch {
    site.ranks(count)
        .rank_env(1, "RUSTNET_PORT_RANGE", PORT.to_string())
}

/// Connects from `a` to rank 1 once for each of `words`, and says them.
fn visit(site: &Site, words: impl Iterator<Item = Vec<u8>> + Send) -> Result<Vec<TcpStream>> {
    plugin_loader::usage::raise_descriptor_limit();
    let say = |bytes: Vec<u8>| {
        let mut stream = TcpStream::connect_timeout(&([10, 0, 0, 2], PORT).into(), PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // The plugin is free to have hung up already.
        let _ = stream.write_all(&bytes);
        Ok(stream)
    };
    site.on("a", || words.map(say).collect())
}

/// What each connection to rank 1 said, segment by segment, in the order in which they began.
fn dialogues(segments: &[Segment]) -> Vec<Vec<&[u8]>> {
    let mut all: Vec<(u16, Vec<&[u8]>)> = Vec::new();
    for segment in segments.iter().filter(|segment| segment.to == PORT) {
        match all.iter_mut().find(|(port, _)| *port == segment.from) {
            Some((_, said)) => said.push(&segment.payload),
            None => all.push((segment.from, vec![&segment.payload])),
        }
    }
    all.into_iter().map(|(_, said)| said).collect()
}

/// Where the secret lies: only there do two handles of one device differ much.
fn secret(one: &Handle, other: &Handle) -> Result<std::ops::Range<usize>> {
    let differing = |at: &usize| {
        (*at..*at + 12)
            .filter(|&at| one.bytes()[at] != other.bytes()[at])
            .count()
    };
    let start = (0..116)
        .max_by_key(differing)
        .filter(|at| differing(at) >= 9);
    start
        .map(|start| start..start + 12)
        .context("handles hold no secret")
}

#[test]
fn a_crowd_of_strangers_holds_little_and_stops_nobody() -> Result<()> {
    run(Layout::Rails, |site| {
        // Or more lanes would count as the strangers' descriptors.
        let mut job = Job::start(&ranks(site, 2).env("RUSTNET_FLOWS", "2"), 2)?;
        job.order(1, Order::LimitDescriptors(1024))?;
        let tap = Tap::new("a0")?;
        job.both_ways(0, Sizes::Mixed)?;
        let segments = tap.finish();
        let greeting = dialogues(&segments)[0][0].to_vec();
        let before = job.usage(1)?;
        job.pause();

        let mut noise = [0; 1000];
        fastrand::fill(&mut noise);
        let junk = |len: usize| noise[len..2 * len].to_vec();
        let words = |n: usize| match n % 6 {
            0 => greeting[..n / 6 % greeting.len()].to_vec(),
            1 => b"GET /metrics HTTP/1.1\r\nHost: b\r\n\r\n".to_vec(),
            2 if n < 600 => greeting.clone(),
            3 => [greeting.clone(), junk(n % 500)].concat(),
            4 => [&greeting[..6], &junk(100)].concat(),
            _ => Vec::new(),
        };
        (0..6).try_for_each(|_| visit(site, (0..100).map(words)).map(drop))?;
        let held = visit(site, (0..1800).map(words))?;
        let during = job.usage(1)?;
        let start = Instant::now();
        job.order(0, Order::Init { traffic_class: -1 })?;
        job.join((0, 0), (1, 0), Sizes::Tiny)?;
        job.flows()?;
        println!(
            "measured: behind 2,400 strangers a peer gets in after {:.2?}; the longest pause was {:.0?}",
            start.elapsed(),
            job.pause()
        );
        site.reset("a", &format!("dport :{PORT} and sport gt :60000"))?;
        job.flows()?;

        let bounded = during.descriptors <= before.descriptors + 256 + 16
            && during.memory < before.memory + (16 << 20);
        ensure!(bounded, "{before:?} became {during:?}");
        let lines = job.lines(1, "10.0.0.1").len() - job.lines(1, "host-a").len();
        ensure!((1..=10).contains(&lines), "{:#?}", job.lines(1, ""));
        drop(held);
        job.drain()
    })
}

#[test]
fn a_silent_stranger_is_dropped_in_the_end() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&ranks(site, 2), 2)?;
        job.listen((1, 0), Sizes::Tiny)?;
        let mut silent = visit(site, [Vec::new()].into_iter())?;
        ensure!(silent[0].read(&mut [0])? == 0, "it was told something");
        Ok(())
    })
}

/// Each communicator is a peer of its own, with its own connection and handshake.
#[test]
fn five_hundred_and_twelve_peers_get_in_at_once() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&ranks(site, 2), 2)?;
        job.order(1, Order::LimitDescriptors(1024))?;
        job.order_all(|| Order::Post {
            sends: false,
            receives: false,
        })?;
        let sizes = Sizes::Tiny;
        let handles = job.order(
            1,
            Order::Listen {
                device: 0,
                sizes,
                count: 512,
            },
        )?;
        job.signal(1, libc::SIGSTOP);
        let _silent = visit(site, (0..300).map(|_| Vec::new()))?;
        for (comm, handle) in handles.into_iter().enumerate() {
            job.group.send(0, Order::Meet { sizes, handle })?;
            job.expect((0, comm), (1, comm));
        }
        job.order(0, Order::Report)?;
        let queued = || Ok(site.sh("b", "ss -Htn src 10.0.0.2")?.lines().count());
        plugin_loader::wait_for(PATIENCE, || {
            queued().map(|count| (count >= 812).then_some(()))
        })?
        .context("they did not all dial")?;
        job.signal(1, libc::SIGCONT);
        let open = |job: &Job| (0..1024).filter(|n| job.comm((n % 2, n / 2)).open).count();
        let start = Instant::now();
        for goal in [256, 512, 768, 1024] {
            job.until("more peers", |job| {
                job.healthy().map(|()| open(job) >= goal)
            })?;
        }
        let took = start.elapsed();
        println!("measured: 512 peers behind 300 strangers get in within {took:.2?}");
        job.resume()?;
        job.drain()
    })
}

#[test]
fn a_replayed_handshake_is_refused_and_the_secret_is_never_sent() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&ranks(site, 2), 2)?;
        let tap = Tap::new("a0")?;
        job.order_all(|| Order::Post {
            sends: false,
            receives: true,
        })?;
        let (receiver, handle) = job.listen((1, 0), Sizes::Tiny)?;
        let (unused, other) = job.listen((1, 0), Sizes::Tiny)?;
        let sender = job.connect((0, 0), handle.clone(), Sizes::Tiny)?;
        job.expect(sender, receiver);
        job.until("the comm", |job| Ok(job.comm(sender).open))?;
        site.reset("a", "")?;
        job.resume()?;
        let segments = tap.finish();
        ensure!(carries(&segments, b"host-a"), "the tap saw nothing");
        for part in handle.bytes()[secret(&handle, &other)?].windows(8) {
            ensure!(!carries(&segments, part), "the secret was sent");
        }

        let lost = job.lines(1, "reconnecting").len();
        for said in dialogues(&segments) {
            let mut stream =
                visit(site, [said[..said.len().min(4)].concat()].into_iter())?.remove(0);
            stream.shutdown(std::net::Shutdown::Write).ok();
            let mut heard = Vec::new();
            let _ = stream.read_to_end(&mut heard);
            ensure!(heard.len() < 128, "a replay was told {} bytes", heard.len());
        }
        job.flows()?;
        ensure!(
            job.lines(1, "reconnecting").len() == lost && !job.comm(unused).open,
            "a replay had an effect"
        );
        mentions(&job.lines(1, "stray").concat(), &["10.0.0.1"])?;
        job.drain()
    })
}

#[test]
fn stale_and_forged_handles_are_refused() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&ranks(site, 2), 2)?;
        let refused = |job: &mut Job, handle: &Handle, why| {
            let sender = job.connect((0, 0), handle.clone(), Sizes::Tiny)?;
            mentions(&job.failure(sender)?, &["connect", "host-b", why])
        };
        // First by the handshake, then within the session that the first round leaves behind.
        let mut spent = Vec::new();
        for _ in 0..2 {
            let (closed, stale) = job.listen((1, 0), Sizes::Tiny)?;
            job.order(1, Order::Close(closed.1))?;
            refused(&mut job, &stale, "stale")?;
            let (receiver, handle) = job.listen((1, 0), Sizes::Tiny)?;
            let mut forged = handle.clone();
            forged.bytes_mut()[secret(&handle, &stale)?.start + 6] ^= 1;
            refused(&mut job, &forged, "stale")?;
            ensure!(!job.comm(receiver).open, "a forged handle was accepted");
            let sender = job.connect((0, 0), handle.clone(), Sizes::Tiny)?;
            job.expect(sender, receiver);
            job.flows()?;
            refused(&mut job, &handle, "stale")?;
            spent.push(handle);
        }
        job.drain()?;
        // The port is the same, and its owner another.
        job.restart(-1)?;
        job.listen((1, 0), Sizes::Tiny)?;
        refused(&mut job, &spent[0], "another process has its port")
    })
}
