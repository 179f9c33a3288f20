//! Between hosts: every pair of devices, and what stands out among them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use plugin_loader::hosts::World;
use plugin_loader::units::printable;
use serde::Serialize;

use super::local::{Device, Host, Kind};
use super::probe::{self, Part, Seen};
use super::{Findings, dial};
use crate::commands::buffers;
use crate::commands::table::{rate, table, time};

/// With more hosts than this, only the matrices that show something are printed.
const FEW_HOSTS: usize = 4;

const UNREACHABLE: &str = "if the two should reach each other, check the routes, and open the \
    firewall for RUSTNET_PORT_RANGE both ways; otherwise leave one out with NCCL_SOCKET_IFNAME";

/// One direction between two devices.
#[derive(Serialize)]
pub struct Link {
    /// Indices into the list of hosts.
    from_host: usize,
    to_host: usize,
    from_device: String,
    to_device: String,
    kind: Kind,
    latency_seconds: Option<f64>,
    least_round_trip_seconds: Option<f64>,
    bytes_per_second: Option<f64>,
    slow: bool,
    /// The figures are those of whichever device the kernel chose.
    routed: bool,
    error: Option<String>,
}

pub struct Survey {
    pub hosts: Vec<Host>,
    /// This process's host.
    pub own: usize,
    pub links: Vec<Link>,
    pub findings: Findings,
}

/// Two hosts, and the devices that they are limited to.
type Trial<'a> = ([usize; 2], Option<[&'a Device; 2]>);

/// Tries all pairs, with the first rank of each host. Every rank returns the same findings.
pub fn survey(
    world: &mut World,
    mut host: Host,
    own: Findings,
    timeout: Duration,
) -> Result<Survey> {
    world.set_timeout(2 * probe::deadline(timeout));
    let ip = world.local_address()?.to_canonical();
    let met = host.devices.iter().find(|device| device.ip() == Some(ip));
    host.met_over = (met.filter(|device| device.unused.is_some() && !ip.is_loopback()))
        .map(|device| device.name.clone());
    let all = world.all_gather(&(world.local_rank() == 0).then_some((host, own)))?;
    let (mut ranks, mut hosts, mut findings) = (Vec::new(), Vec::new(), Findings::default());
    for (rank, entry) in all.into_iter().enumerate() {
        let Some((mut host, found)) = entry else {
            continue;
        };
        if hosts.iter().any(|other: &Host| other.name == host.name) {
            host.name = format!("{}#{rank}", host.name);
        }
        for finding in found.0 {
            let what = format!("{}: {}", host.name, finding.what);
            findings.add(finding.severity, what, finding.fix);
        }
        ranks.push(rank);
        hosts.push(host);
    }
    if hosts.len() < 2 {
        let what = "all ranks are on one host, so no path between hosts was tried";
        findings.warning(what, "start a rank on each host");
    }
    compare(&hosts, &mut findings);

    let mut links = Vec::new();
    let progress = match world.rank() {
        0 => ProgressBar::new(rounds(hosts.len()).count() as u64),
        _ => ProgressBar::hidden(),
    };
    for pairs in progress.wrap_iter(rounds(hosts.len())) {
        progress.tick();
        dial::both_ways(world, (&hosts, &ranks), &pairs, timeout, &mut findings)?;
        let plans: Vec<_> = pairs.iter().map(|pair| plan(&hosts, *pair)).collect();
        for step in 0..plans.iter().map(Vec::len).max().unwrap_or(0) {
            let trials: Vec<_> = plans.iter().filter_map(|p| p.get(step).copied()).collect();
            for (trial, seen) in trials.iter().zip(run(world, &ranks, &trials, timeout)?) {
                record(&hosts, trial, seen, &mut links, &mut findings);
            }
        }
    }
    progress.finish_and_clear();
    mark_slow(&hosts, &mut links, &mut findings);
    advise_buffers(&hosts, &links, &mut findings);
    let own = ranks.iter().position(|rank| *rank == world.rank());
    Ok(Survey {
        hosts,
        own: own.unwrap_or(0),
        links,
        findings,
    })
}

/// Every two of `count` hosts once, in rounds in which no host has two partners.
fn rounds(count: usize) -> impl Iterator<Item = Vec<[usize; 2]>> {
    let rounds = (0..count).map(move |sum| {
        let pairs = (0..count).map(|a| [a, (sum + count - a) % count]);
        pairs.filter(|[a, b]| a < b).collect::<Vec<_>>()
    });
    rounds.filter(|pairs| !pairs.is_empty())
}

fn plan(hosts: &[Host], pair: [usize; 2]) -> Vec<Trial<'_>> {
    let used = |host: usize| hosts[host].devices.iter().filter(|d| d.unused.is_none());
    let devices = used(pair[0]).flat_map(|a| used(pair[1]).map(move |b| [a, b]));
    let trials = devices.filter(|[a, b]| a.kind == b.kind).map(Some);
    trials.chain([None]).map(|ends| (pair, ends)).collect()
}

/// Runs `trials` side by side, and gives what the two ends of each saw.
fn run(
    world: &mut World,
    ranks: &[usize],
    trials: &[Trial<'_>],
    timeout: Duration,
) -> Result<Vec<[Seen; 2]>> {
    let part = trials.iter().find_map(|(pair, devices)| {
        let end = pair.iter().position(|host| ranks[*host] == world.rank())?;
        Some(Part {
            device: devices.map(|devices| devices[end]),
            peer: ranks[pair[1 - end]],
        })
    });
    let seen = probe::trial(world, part, timeout)?;
    let all = world.all_gather(&seen)?;
    let ends = |(pair, _): &Trial<'_>| pair.map(|host| all[ranks[host]].clone());
    Ok(trials.iter().map(ends).collect())
}

fn record(
    hosts: &[Host],
    (pair, devices): &Trial<'_>,
    seen: [Seen; 2],
    links: &mut Vec<Link>,
    findings: &mut Findings,
) {
    let names = pair.map(|host| &hosts[host].name);
    let errors = (0..2).filter_map(|end| Some((names[end], seen[end].error.as_ref()?)));
    let errors: Vec<_> = errors.map(|(name, e)| format!("{name}: {e}")).collect();
    let error = (!errors.is_empty()).then(|| errors.join("; "));
    let fix = match (seen[0].latency.or(seen[1].latency), devices) {
        (Some(_), _) => {
            "small messages pass and large ones do not: give both ends and every switch between \
             them the same MTU"
        }
        (None, Some([device, _])) if device.kind == Kind::Rdma => {
            "if the two should reach each other, check the cabling, the GIDs' subnets, and that UDP \
             port 4791 passes; otherwise leave one out with NCCL_IB_HCA"
        }
        (None, Some([device, _])) if device.kind == Kind::Fabric => {
            "if the two should reach each other, check the fabric with its vendor's tools; \
             otherwise leave one out with the plugin's settings"
        }
        (None, _) => UNREACHABLE,
    };
    let Some(devices) = devices else {
        if let Some(error) = error {
            let [a, b] = names;
            let lines = pair.iter().filter_map(|&host| {
                let (name, interface) = (&hosts[host].name, hosts[host].met_over.as_ref()?);
                Some(format!("NCCL_SOCKET_IFNAME=={interface} on {name}"))
            });
            let fix = match &*lines.collect::<Vec<_>>().join(" and ") {
                "" => fix.into(),
                lines => format!("to take the path over which this command met, set {lines}"),
            };
            findings.problem(format!("{a} and {b} cannot exchange data ({error})"), fix);
        }
        return;
    };
    let [a, b] = [0, 1].map(|end| format!("{} {}", names[end], devices[end].name));
    if let Some(error) = &error {
        findings.warning(format!("{a} and {b} fail ({error})"), fix);
    }
    let routed = seen.iter().any(|end| end.routed);
    // Different rails often have no path between them, but namesakes should.
    if routed && devices[0].name == devices[1].name {
        findings.warning(
            format!("{a} and {b} do not reach each other directly"),
            UNREACHABLE,
        );
    }
    if let [Some(first), Some(second)] = devices.map(|device| device.mtu)
        && first != second
        && seen[0].latency.is_some()
        && !routed
    {
        let what = format!("{a} has MTU {first}, and {b} has {second}");
        findings.warning(what, "give both the same, with `ip link set DEVICE mtu N`");
    }
    links.extend([[0, 1], [1, 0]].map(|[from, to]| Link {
        from_host: pair[from],
        to_host: pair[to],
        from_device: devices[from].name.clone(),
        to_device: devices[to].name.clone(),
        kind: devices[0].kind,
        latency_seconds: seen[0].latency,
        least_round_trip_seconds: seen[0].least_round_trip,
        bytes_per_second: seen[to].bandwidth,
        slow: false,
        routed,
        error: error.clone().filter(|_| seen[to].bandwidth.is_none()),
    }));
}

fn compare(hosts: &[Host], findings: &mut Findings) {
    type Trait = fn(&Host) -> Option<String>;
    let traits: [(&str, Trait, &str); 5] = [
        (
            "plugin",
            |h| h.plugin.clone(),
            "install the same on all hosts",
        ),
        (
            "rustnet",
            |h| Some(h.version.clone()),
            "install the same on all hosts",
        ),
        (
            "NCCL",
            |h| Some(h.nccl.as_ref()?.version.clone()),
            "install the same on all hosts",
        ),
        (
            "transport",
            |h| Some(h.transport.name().into()),
            "repair RDMA, or they will use TCP",
        ),
        (
            "encryption",
            |h| Some(h.encrypted.to_string()),
            "set RUSTNET_KEY_FILE on all or none",
        ),
    ];
    for (name, value, fix) in traits {
        let mut values = hosts.iter().filter_map(|h| Some((&h.name, value(h)?)));
        if let Some((a, first)) = values.next()
            && let Some((b, other)) = values.find(|(_, other)| *other != first)
        {
            findings.warning(format!("{name} is {first} on {a} and {other} on {b}"), fix);
        }
    }
}

/// Marks the links that have under half the median bandwidth of their kind.
fn mark_slow(hosts: &[Host], links: &mut [Link], findings: &mut Findings) {
    for kind in [Kind::Tcp, Kind::Rdma, Kind::Fabric] {
        let counts = |link: &Link| link.kind == kind && !link.routed;
        let alike = links.iter().filter(|link| counts(link));
        let mut rates: Vec<_> = alike.filter_map(|link| link.bytes_per_second).collect();
        rates.sort_by(f64::total_cmp);
        let Some(&median) = rates.get(rates.len() / 2) else {
            continue;
        };
        for link in links.iter_mut().filter(|link| counts(link)) {
            if let Some(own) = link.bytes_per_second.filter(|own| *own < median / 2.0) {
                link.slow = true;
                let (from, to) = (&hosts[link.from_host].name, &hosts[link.to_host].name);
                let (own, median) = (rate(own), rate(median));
                let (a, b) = (&link.from_device, &link.to_device);
                findings.warning(
                    format!("{from} {a} to {to} {b} carries {own}, and most links {median}"),
                    "check its speed and errors (ethtool, ip -s link), its cable, and other load",
                );
            }
        }
    }
}

/// Names the option for the two hosts whose least round trip is the longest, if they need it.
fn advise_buffers(hosts: &[Host], links: &[Link], findings: &mut Findings) {
    let mut least = BTreeMap::new();
    for link in links.iter().filter(|link| link.from_host < link.to_host) {
        if let Some(seconds) = link.least_round_trip_seconds {
            let known = least
                .entry([link.from_host, link.to_host])
                .or_insert(seconds);
            *known = seconds.min(*known);
        }
    }
    let Some((pair, seconds)) = least.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return;
    };
    let milliseconds = (1e3 * seconds).round() as u64;
    let set = |host: &Host| host.settings.iter().any(|row| row.name == "NCCL_BUFFSIZE");
    if buffers::variables(Duration::from_millis(milliseconds)).is_empty() || hosts.iter().all(set) {
        return;
    }
    let [a, b] = pair.map(|host| &hosts[host].name);
    findings.warning(
        format!(
            "a round trip between {a} and {b} takes {milliseconds} ms, so NCCL's own buffers will \
             limit large collectives"
        ),
        format!("start every rank with: rustnet run --round-trip {milliseconds}ms -- COMMAND"),
    );
}

/// One matrix for each direction between two hosts.
pub fn print(hosts: &[Host], links: &[Link]) {
    let mut links: Vec<_> = links.iter().collect();
    let key = |link: &Link| (link.from_host, link.to_host, link.kind.name());
    links.sort_by_key(|link| (key(link), &link.from_device, &link.to_device));
    let mut left_out = 0;
    for matrix in links.chunk_by(|a, b| key(a) == key(b)) {
        if hosts.len() > FEW_HOSTS && matrix.iter().all(|l| !l.slow && l.error.is_none()) {
            left_out += 1;
            continue;
        }
        let mut rows = Vec::new();
        for row in matrix.chunk_by(|a, b| a.from_device == b.from_device) {
            if rows.is_empty() {
                let columns = row.iter().map(|link| link.to_device.clone());
                rows.push([String::new()].into_iter().chain(columns).collect());
            }
            let (name, cells) = (
                row[0].from_device.clone(),
                row.iter().map(|link| cell(link)),
            );
            rows.push([name].into_iter().chain(cells).collect::<Vec<_>>());
        }
        let (from, to, kind) = key(matrix[0]);
        let [from, to] = [from, to].map(|host| printable(&hosts[host].name));
        print!(
            "\nFrom {from} (rows) to {to} (columns), {kind}\n{}",
            table("  ", rows)
        );
    }
    if left_out > 0 {
        println!("\n{left_out} matrices show nothing unusual; --json has them.");
    }
}

fn cell(link: &Link) -> String {
    let Some(latency) = link.latency_seconds else {
        return "UNREACHABLE".into();
    };
    if link.routed {
        return "routed another way".into();
    }
    let mark = if link.slow { " SLOW" } else { "" };
    let bandwidth = link.bytes_per_second.map_or("STALLED".into(), rate);
    format!("{}, {bandwidth}{mark}", time(latency))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rounds_meet_every_two_hosts_once_and_none_twice_at_a_time() {
        for count in 2..12 {
            let mut all = Vec::new();
            for round in super::rounds(count) {
                let busy: std::collections::BTreeSet<_> = round.iter().flatten().collect();
                assert_eq!(busy.len(), 2 * round.len());
                all.extend(round);
            }
            all.sort();
            let expected = (0..count).flat_map(|a| (a + 1..count).map(move |b| [a, b]));
            assert_eq!(all, expected.collect::<Vec<_>>());
        }
    }
}
