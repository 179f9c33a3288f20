//! What `ss` shows of the connections that carry large messages.

use anyhow::{Result, ensure};

use crate::job::Job;
use crate::site::{Layout, Site, run};
use crate::stream::Sizes;

/// The congestion control of each lane on `a` that has sent a good deal.
fn busy_lanes(site: &Site) -> Result<Vec<String>> {
    let count = |line: &str, name| {
        let count = line.split(' ').find_map(|word| word.strip_prefix(name));
        count.and_then(|count| count.parse().ok()).unwrap_or(0u64)
    };
    let is_busy = |line: &&str| count(line, "bytes_acked:") > 4 << 20;
    let name = |line: &str| Some(line.split_whitespace().nth(4)?.to_owned());
    // The control connection stands in for lanes that are late, but only it receives too.
    let is_one_way = |line: &&str| count(line, "bytes_received:") < 1000;
    let sockets = site.sh("a", "ss -HtinO state established")?;
    let lanes = sockets.lines().filter(is_one_way).filter(is_busy);
    Ok(lanes.filter_map(name).collect())
}

/// Starts a job in which `a` sends on several lanes, and waits until all are busy.
fn all_lanes_busy(site: &Site, congestion: &str) -> Result<Job> {
    let launch =
        (site.ranks(2).env("NCCL_SOCKET_IFNAME", "eth0")).env("RUSTNET_CONGESTION", congestion);
    let mut job = Job::flowing(&launch.env("RUSTNET_FLOWS", "4"), Sizes::Large)?;
    job.until("four busy lanes", |_| Ok(busy_lanes(site)?.len() == 4))?;
    Ok(job)
}

fn default_congestion(site: &Site) -> Result<String> {
    let name = site.sh("a", "cat /proc/sys/net/ipv4/tcp_congestion_control")?;
    Ok(name.trim().to_owned())
}

#[test]
fn lanes_leave_bbr_and_nothing_else_until_packets_are_lost() -> Result<()> {
    run(Layout::Rails, |site| {
        let default = default_congestion(site)?;
        let mut job = all_lanes_busy(site, "auto")?;
        let names = busy_lanes(site)?;
        // A busy machine can make a lane resend.
        let changed = names.iter().any(|name| *name != default);
        ensure!(changed == (default == "bbr"), "{names:?} for {default}");

        site.filter(&["a0"], "numgen inc mod 20 == 0 drop")?;
        job.until("the host's choice", |_| {
            Ok(busy_lanes(site)?.iter().all(|name| *name == default))
        })?;
        site.heal()?;
        job.drain()
    })
}

#[test]
fn the_hosts_congestion_control_can_be_kept() -> Result<()> {
    run(Layout::Rails, |site| {
        let mut job = all_lanes_busy(site, " Host")?;
        ensure!(busy_lanes(site)? == vec![default_congestion(site)?; 4]);
        job.drain()
    })
}
