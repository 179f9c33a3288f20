//! Traffic leaves by the device that NCCL chose, and carries the communicator's traffic class.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::job::{Job, mentions, seconds};
use crate::site::{HOSTS, Layout, Site, run};
use crate::stream::Sizes;
use crate::tap::Tap;

const CLASS: u8 = 0x68;

/// Small messages cross the connection that one end accepted, and large ones their sender's own.
fn keeps_to_its_device(site: &Site) -> Result<()> {
    let mut job = Job::start(&site.ranks(2), 2)?;
    for (device, sizes) in [(1, Sizes::Eager), (1, Sizes::Medium), (0, Sizes::Mixed)] {
        job.restart(CLASS.into())?;
        job.both_ways(device, sizes)?;
        for host in HOSTS {
            let tap = Tap::new(&format!("{host}{device}"))?;
            job.settles_on(site, device)?;
            let mut segments = tap.finish();
            // A connection's class is not known before its handshake.
            segments.retain(|segment| segment.payload.len() > 200);
            let classes = segments.iter().map(|segment| segment.traffic_class & !3);
            let classes: BTreeSet<_> = classes.collect();
            ensure!(classes == [CLASS].into(), "the classes are {classes:x?}");
            site.reset(host, "")?;
            job.flows()?;
        }
    }
    Ok(())
}

#[test]
fn on_rails() -> Result<()> {
    run(Layout::Rails, keeps_to_its_device)
}

#[test]
fn through_a_router() -> Result<()> {
    run(Layout::Routed, keeps_to_its_device)
}

#[test]
fn over_ipv6() -> Result<()> {
    run(Layout::Ipv6, keeps_to_its_device)
}

#[test]
fn over_link_local_addresses() -> Result<()> {
    run(Layout::LinkLocal, keeps_to_its_device)
}

/// The kernel's routes would send everything by `eth0`.
#[test]
fn with_two_nics_on_one_subnet() -> Result<()> {
    run(Layout::OneSubnet, |site| {
        let settings = "cd /proc/sys/net/ipv4/conf/all; echo 2 >rp_filter; echo 1 >arp_ignore; echo 2 >arp_announce";
        HOSTS
            .iter()
            .try_for_each(|host| site.sh(host, settings).map(drop))?;
        keeps_to_its_device(site)
    })
}

#[test]
fn with_two_nics_on_one_subnet_and_a_routing_table_each() -> Result<()> {
    run(Layout::OneSubnet, |site| {
        for (host, address) in HOSTS.iter().zip(["10.0.0.11", "10.0.0.12"]) {
            site.sh(
                host,
                &format!(
                    "ip route add 10.0.0.0/24 dev eth1 table 1; ip rule add from {address} table 1"
                ),
            )?;
        }
        keeps_to_its_device(site)
    })
}

/// Both NICs answer ARP for either address, and every route takes the first.
#[test]
fn with_two_nics_on_one_subnet_and_the_kernels_defaults() -> Result<()> {
    run(Layout::OneSubnet, |site| {
        let defaults = "for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$file; done";
        (HOSTS.iter()).try_for_each(|host| site.sh(host, defaults).map(drop))?;
        let mut job = Job::start(&site.ranks(2), 2)?;
        job.both_ways(1, Sizes::Mixed)?;
        job.settles_on(site, 1)?;
        job.undisturbed()
    })
}

/// Strict `rp_filter` lets nothing in by `eth1`.
#[test]
fn two_nics_on_one_subnet_work_unconfigured() -> Result<()> {
    run(Layout::OneSubnet, |site| {
        let mut job = Job::flowing(&site.ranks(2), Sizes::Mixed)?;
        job.both_ways(1, Sizes::Mixed)?;
        mentions(&job.warnings(0).concat(), &["over eth1", "now takes eth0"])?;
        site.reset("b", "")?;
        job.endure(seconds(1.5))?;
        job.flows()?;
        job.drain()
    })
}

#[test]
fn hosts_with_different_devices_meet_in_every_pairing() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = Job::start(&site.ranks(2).rank_env(1, "NCCL_SOCKET_IFNAME", "eth1"), 2)?;
        for dialler in 0..2 {
            job.restart(-1)?;
            job.resume()?;
            for device in 0..2 {
                let ends = [(0, device), (1, 0)];
                job.join(ends[dialler], ends[1 - dialler], Sizes::Mixed)?;
                job.flows()?;
                job.join(ends[1 - dialler], ends[dialler], Sizes::Mixed)?;
            }
            job.flows()?;
            job.drain()?;
        }
        Ok(())
    })
}
