//! Which device here to join with which at the peer.

use super::note::FabricOffer;
use crate::protocol::MAX_FABRIC_LINKS;

/// A device of ours and one of theirs.
pub type Pair = (usize, usize);

/// The pairs that NCCL meant to be used, each `links` times, with every member in one.
pub fn preferred(ours: &FabricOffer, theirs: &FabricOffer) -> Vec<Pair> {
    let (links, ours, theirs) = (ours.links.max(theirs.links), &ours.members, &theirs.members);
    let pairs =
        (0..ours.len().max(theirs.len())).map(|i| (ours[i % ours.len()], theirs[i % theirs.len()]));
    let count = pairs.len() * links.clamp(1, MAX_FABRIC_LINKS);
    pairs.cycle().take(count.min(MAX_FABRIC_LINKS)).collect()
}

/// The pairs that share a subnet, if NCCL's do not. Where each cable is a subnet, only these work.
pub fn cabled(ours: &FabricOffer, theirs: &FabricOffer) -> Vec<Pair> {
    let addressed = |offer: &FabricOffer, devices: &[usize]| {
        let has_subnet = |device: &&usize| offer.subnets.iter().any(|it| it.0 == **device);
        devices.iter().filter(has_subnet).count()
    };
    if addressed(ours, &ours.members) == 0 || addressed(theirs, &theirs.members) == 0 {
        return Vec::new();
    }
    let mut pairs: Vec<Pair> = Vec::new();
    for &(a, own, prefix_len) in &ours.subnets {
        let near = |ip| ipnet::IpNet::new(own, prefix_len).is_ok_and(|net| net.contains(&ip));
        for &(b, ..) in theirs.subnets.iter().filter(|it| near(it.1)) {
            if ours.members.contains(&a) && theirs.members.contains(&b) {
                return Vec::new();
            } else if theirs.allowed.contains(&b) && pairs.iter().all(|it| it.0 != a && it.1 != b) {
                pairs.push((a, b));
            }
        }
    }
    // If every device here has a partner, these are rails, and NCCL has crossed them.
    pairs.truncate(if pairs.len() < addressed(ours, &ours.allowed) {
        MAX_FABRIC_LINKS / 2
    } else {
        0
    });
    pairs
}

/// The other pairs, likeliest first. A fault is mostly at one end, so keeping the other end's
/// device keeps that NIC near its GPU; but where rails are isolated, only equal places connect.
pub fn spare(ours: &FabricOffer, theirs: &FabricOffer) -> Vec<Pair> {
    let preferred = preferred(ours, theirs);
    let mut ranked = Vec::new();
    for (i, &a) in ours.allowed.iter().enumerate() {
        for (j, &b) in theirs.allowed.iter().enumerate() {
            let kept = ours.members.contains(&a) || theirs.members.contains(&b);
            // Neighbours in the list are neighbours on the bus, and spread the load of a failure.
            let home = ours.members[0].abs_diff(a) + theirs.members[0].abs_diff(b);
            let distance = if i == j { home / 2 } else { home };
            if !preferred.contains(&(a, b)) {
                ranked.push((!kept && i != j, distance, !kept, (a, b)));
            }
        }
    }
    ranked.sort_unstable();
    ranked.into_iter().map(|(.., pair)| pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(members: &[usize], devices: usize, links: usize) -> FabricOffer {
        FabricOffer {
            name: String::new(),
            members: members.into(),
            allowed: (0..devices).collect(),
            subnets: Vec::new(),
            links,
            required: false,
        }
    }

    #[test]
    fn a_fused_device_meets_a_plain_one_with_all_its_members() {
        let pairs = preferred(&offer(&[2, 3], 4, 1), &offer(&[1], 2, 2));
        assert_eq!(pairs, [(2, 1), (3, 1), (2, 1), (3, 1)]);
        assert_eq!(
            preferred(&offer(&[0], 1, 128), &offer(&[0], 1, usize::MAX)).len(),
            MAX_FABRIC_LINKS
        );
    }

    #[test]
    fn a_ring_has_cabled_pairs_and_rails_have_none() {
        let host = |named: usize, subnets: [u8; 2]| FabricOffer {
            subnets: Vec::from_iter((0..2).map(|at| (at, [10, 0, subnets[at], 1].into(), 24))),
            ..offer(&[named], 2, 1)
        };
        assert_eq!(cabled(&host(0, [13, 12]), &host(0, [12, 23])), [(1, 0)]);
        assert_eq!(cabled(&host(1, [13, 12]), &host(0, [12, 23])), []);
        assert_eq!(cabled(&host(0, [1, 2]), &host(1, [1, 2])), []);
    }

    #[test]
    fn the_first_spares_cover_a_fault_at_either_end_and_isolated_rails() {
        let pairs = spare(&offer(&[5], 8, 1), &offer(&[5], 8, 1));
        assert_eq!(pairs[..6], [(4, 5), (5, 4), (5, 6), (6, 5), (4, 4), (6, 6)]);
        assert_eq!(pairs.len(), 63);
    }
}
