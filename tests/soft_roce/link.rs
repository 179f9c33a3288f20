//! The verbs transport alone, through the public trait.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use plugin_loader::{Buffer, pattern, wait_for};
use rustnet::transport::verbs::Verbs;
use rustnet::transport::{
    Action, Health, Link, LinkOptions, Memory, Operation, Peer, Registration, Transport,
};

use crate::guest::{Guest, PATIENCE, packets};

fn open(variables: &[(&str, &str)]) -> Result<Verbs> {
    Verbs::open(&variables.iter().copied().collect())?.context("no devices")
}

fn pair(verbs: &Verbs) -> Result<(Box<dyn Link>, Box<dyn Link>)> {
    let mut options = LinkOptions::default();
    options.peer = Some(Peer::new(1, 1, "guest"));
    let (mut a, mut b) = (verbs.link(0, &options)?, verbs.link(1, &options)?);
    a.connect(&b.address())?;
    b.connect(&a.address())?;
    Ok((a, b))
}

fn register(verbs: &Verbs, device: usize, buffer: &Buffer) -> Result<Arc<dyn Registration>> {
    let memory = Memory {
        address: buffer.as_ptr() as usize,
        len: buffer.len(),
        on_gpu: false,
        dmabuf: None,
        strict_order: false,
    };
    verbs.register(device, &memory)?.context("not registered")
}

fn until(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(PATIENCE, || Ok(done()?.then_some(())))?.context("timed out")
}

#[test]
fn a_stream_that_goes_one_way_is_whole() -> Result<()> {
    let _guest = Guest::enter()?;
    let (mut a, mut b) = pair(&open(&[])?)?;
    let (mut stream, mut received) = (vec![0; 1 << 20], vec![0; 1 << 20]);
    pattern::fill(&mut stream, 1);
    let before = packets(1)?;
    let (mut sent, mut got, mut random) = (0, 0, fastrand::Rng::with_seed(1));
    until(|| {
        for _ in 0..8 {
            let end = stream.len().min(sent + (1 << random.usize(..16)));
            sent += a.send(&[IoSlice::new(&stream[sent..end])])?;
        }
        got += b.recv(&mut [IoSliceMut::new(&mut received[got..])])?;
        Ok(got == stream.len())
    })?;
    assert!(packets(1)? - before >= 256);
    pattern::verify(&received, 1)
}

#[test]
fn a_notice_follows_its_write_and_a_late_reader_is_not_silent() -> Result<()> {
    let _guest = Guest::enter()?;
    let verbs = open(&[])?;
    let (mut a, mut b) = pair(&verbs)?;
    let len = (4 << 20) + 128;
    let (source, target) = (Buffer::new(len)?, Buffer::new(len)?);
    let keys = (register(&verbs, 0, &source)?, register(&verbs, 1, &target)?);
    let post = |link: &mut dyn Link, action, len| {
        let operation = Operation {
            action,
            local: &*keys.0,
            local_address: source.as_ptr() as usize,
            remote_address: target.as_ptr() as u64,
            remote_key: keys.1.remote_key(),
            len,
        };
        // SAFETY: `source` is registered, and outlives every operation.
        unsafe { link.one_sided().unwrap().post(&operation) }
    };
    let completes =
        |link: &mut dyn Link, count| until(|| Ok(link.one_sided().unwrap().completed()? == count));
    source.fill(.., 2);
    assert!(post(&mut *a, Action::Write, len)?);
    assert_eq!(a.send(&[IoSlice::new(b"!")])?, 1);
    until(|| Ok(b.recv(&mut [IoSliceMut::new(&mut [0])])? == 1))?;
    target.verify(.., 2)?;

    // Far more notices than the reader, which takes none, has receive requests.
    let (mut operations, mut notices) = (1, 0);
    for _ in 0..200 {
        assert!(post(&mut *a, Action::Write, 8)?);
        notices += a.send(&[IoSlice::new(b"!")])?;
        operations += 1;
        completes(&mut *a, operations)?;
    }
    until(|| Ok(a.status().backlog == 0))?;
    assert_eq!(a.status().silent_for, Duration::ZERO);
    until(|| {
        notices -= b.recv(&mut [IoSliceMut::new(&mut [0])])?;
        Ok(notices == 0)
    })?;

    // More labelled writes than that too: the last ones wait for the reader.
    let lens = (8..148).chain([len]);
    let (sent, mut heard) = (Vec::from_iter((0..).zip(lens)), Vec::new());
    let mut queue = 0;
    for &(label, len) in &sent {
        until(|| {
            queue = a.one_sided().unwrap().steer(7);
            Ok(post(&mut *a, Action::Write, len)?)
        })?;
        assert!(a.one_sided().unwrap().label(label));
    }
    until(|| {
        b.recv(&mut [])?;
        heard.extend(b.one_sided().unwrap().arrival());
        let link = a.one_sided().unwrap();
        link.completed()?;
        Ok(heard.len() == sent.len() && link.completed_aside(queue) == sent.len() as u64)
    })?;
    assert_eq!(heard, sent);

    target.write(0, &40u64.to_ne_bytes());
    assert!(post(&mut *a, Action::Add(2), 8)? && post(&mut *a, Action::Read, 8)?);
    completes(&mut *a, operations + 2)?;
    assert_eq!(source.read(..8), 42u64.to_ne_bytes());
    Ok(())
}

#[test]
fn a_blocked_path_is_silent_and_then_an_error_that_names_it() -> Result<()> {
    let mut guest = Guest::enter()?;
    let patient = pair(&open(&[])?)?;
    let hasty = pair(&open(&[
        ("NCCL_IB_TIMEOUT", "14"),
        ("NCCL_IB_RETRY_CNT", "2"),
    ])?)?;
    guest.drop_rdma(&[1])?;
    let (mut patient, mut hasty) = (patient.0, hasty.0);
    patient.send(&[IoSlice::new(b"?")])?;
    hasty.send(&[IoSlice::new(b"?")])?;
    until(|| Ok(patient.status().silent_for > Duration::from_millis(300)))?;
    let error = wait_for(PATIENCE, || Ok(hasty.recv(&mut []).err()))?;
    let error = error.context("no error")?.to_string();
    for part in ["rxe0", "10.77.0.1", "10.77.0.2", "status 12", "4791"] {
        assert!(error.contains(part), "{error}");
    }
    Ok(())
}

#[test]
fn health_follows_the_port() -> Result<()> {
    let mut guest = Guest::enter()?;
    let verbs = open(&[])?;
    let all_up = || Ok((0..4).all(|device| matches!(verbs.health(device), Health::Up)));
    assert!(all_up()?);
    guest.port_down(3)?;
    until(|| Ok(matches!(verbs.health(2), Health::Down(why) if why.contains("rxe2"))))?;
    assert!(matches!(verbs.health(0), Health::Up));
    guest.heal()?;
    until(all_up)
}
