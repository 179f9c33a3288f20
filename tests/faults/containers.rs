//! Addresses that mislead, proxies and sandboxes.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::agent::Order;
use crate::job::{Job, mentions, seconds};
use crate::site::{HOSTS, Layout, Site, run};
use crate::stream::Sizes;

/// Runs `script` on both hosts, with `$own` and `$other` as 1 and 2.
fn on_both(site: &Site, script: &str) -> Result<()> {
    (1..).zip(HOSTS).try_for_each(|(own, host)| {
        site.sh(host, &format!("own={own} other={}; {script}", 3 - own))
            .map(drop)
    })
}

fn works(launch: &plugin_loader::ranks::Launch, device: usize) -> Result<()> {
    let mut job = Job::start(launch, 2)?;
    job.both_ways(device, Sizes::Mixed)?;
    job.drain()?;
    job.undisturbed()
}

const TWINS: &str = "ip link add name twin0 up type veth peer name stub0; ip link set stub0 up
    ip address add 10.88.0.1/16 dev twin0
    until ip link show twin0 | grep -q 'state UP'; do sleep 0.05; done";

#[test]
fn an_address_that_both_hosts_have_is_passed_over_or_named() -> Result<()> {
    run(Layout::Rails, |site| {
        on_both(site, TWINS)?;
        works(&site.ranks(2).env("NCCL_SOCKET_IFNAME", "eth0,twin"), 1)?;
        let mut job = Job::start(&site.ranks(2).env("NCCL_SOCKET_IFNAME", "twin"), 2)?;
        let (sender, _) = job.join((0, 0), (1, 0), Sizes::Tiny)?;
        let error = job.failure(sender)?;
        ensure!(!error.contains("firewall"), error);
        mentions(&error, &["host-b (10.88.0.1:", "this host's own too"])
    })
}

#[test]
fn a_routed_address_on_loopback_works() -> Result<()> {
    run(Layout::Rails, |site| {
        let script =
            "ip address add 10.9.0.$own/32 dev lo; ip route add 10.9.0.$other via 10.0.0.$other";
        on_both(site, script)?;
        works(&site.ranks(2).env("NCCL_SOCKET_IFNAME", "lo"), 0)
    })
}

#[test]
fn an_interfaces_second_address_counts_and_so_do_new_ones() -> Result<()> {
    run(Layout::Rails, |site| {
        let script = "ip address flush dev eth0; ip address add 10.$own.0.1/24 dev eth0
            ip address add 10.0.0.$own/24 dev eth0 label eth0:1";
        on_both(site, script)?;
        let ranks = site.ranks(2).env("NCCL_SOCKET_IFNAME", "eth0");
        let mut job = Job::flowing(&ranks, Sizes::Mixed)?;
        job.drain()?;
        // As when a job is restored on other hosts.
        job.restart(-1)?;
        on_both(
            site,
            "ip address flush dev eth0; ip address add 10.7.0.$own/24 dev eth0",
        )?;
        job.resume()?;
        job.both_ways(0, Sizes::Mixed)?;
        mentions(
            &job.lines(0, " takes ").concat(),
            &["to 10.0.0.2:", "to 10.7.0.2:"],
        )?;
        job.unwarned()
    })
}

#[test]
fn a_host_that_dials_and_cannot_be_dialled_is_named() -> Result<()> {
    run(Layout::Rails, |site| {
        site.firewall("b", "tcp flags == syn drop")?;
        let mut job = Job::start(&site.ranks(2).env("RUSTNET_PEER_TIMEOUT", "1"), 2)?;
        job.join((1, 0), (0, 0), Sizes::Tiny)?;
        job.flows()?;
        let (sender, _) = job.join((0, 1), (1, 1), Sizes::Tiny)?;
        mentions(&job.failure(sender)?, &["host-b", "cannot be dialled"])
    })
}

/// Passes each connection on to `address`, as a service mesh's sidecar does.
fn relay(listener: TcpListener, address: &str) {
    for near in listener.incoming().flatten() {
        // A real one takes a moment to give up.
        let Ok(far) = TcpStream::connect(address) else {
            thread::sleep(seconds(0.05));
            continue;
        };
        for (from, to) in [(&near, &far), (&far, &near)] {
            let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || {
                let _ = (to.set_nodelay(true), io::copy(&mut from, &mut to));
                to.shutdown(Shutdown::Both)
            });
        }
    }
}

#[test]
fn a_proxy_does_not_hide_a_death() -> Result<()> {
    run(Layout::Rails, |site| {
        site.on("b", || {
            let listener = TcpListener::bind("10.0.0.2:7100")?;
            thread::spawn(move || relay(listener, "10.0.0.2:7000"));
            Ok(())
        })?;
        let chain =
            "type nat hook prerouting priority 0; iifname eth0 tcp dport 7000 redirect to 7100;";
        site.sh(
            "b",
            &format!("nft 'table ip mesh {{ chain in {{ {chain} }}; }}'"),
        )?;
        let ranks = site.ranks(2).env("NCCL_SOCKET_IFNAME", "eth0");
        let mut job = Job::flowing(&ranks.env("RUSTNET_PORT_RANGE", "7000"), Sizes::Mixed)?;
        let start = Instant::now();
        job.signal(1, libc::SIGKILL);
        let error = job.failure((0, 0))?;
        println!(
            "measured: behind a proxy, a death is known after {:.2?}",
            start.elapsed()
        );
        mentions(&error, &["host-b", "exited or was killed", "proxy"])
    })
}

#[test]
fn calls_that_only_make_it_faster_may_be_refused() -> Result<()> {
    run(Layout::Rails, |site| {
        for (call, argument) in [
            (libc::SYS_vmsplice, None),
            (libc::SYS_splice, None),
            (libc::SYS_pipe2, None),
            (libc::SYS_fcntl, Some(libc::F_SETPIPE_SZ)),
            (libc::SYS_setsockopt, None),
            (libc::SYS_getsockopt, Some(libc::IPPROTO_TCP)),
            (libc::SYS_ioctl, None),
            (libc::SYS_sched_setaffinity, None),
            (libc::SYS_sched_getaffinity, None),
        ] {
            let attempt = || {
                let mut job = Job::start(&site.ranks(2).env("RUSTNET_METRICS", "off"), 2)?;
                job.order_all(|| Order::Finalize)?;
                job.order_all(|| Order::Refuse(call, argument.map(|it| it as u32)))?;
                job.restart(-1)?;
                job.both_ways(0, Sizes::Mixed)?;
                job.drain()?;
                job.undisturbed()
            };
            attempt().with_context(|| format!("without system call {call} ({argument:?})"))?;
        }
        Ok(())
    })
}
