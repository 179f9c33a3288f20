//! Which interfaces are offered, their properties, and fusion: in namespaces made for it.

use plugin_loader::ranks::{self, Launch};
use plugin_loader::{Code, Plugin, Properties, Source, logger};

use crate::namespace;

/// What clutters a real host.
const STRAYS: &str = "nic veth9 fe80::9/64; nic docker0 192.0.2.129/28; nic virbr0 192.0.2.145/28";

fn launch(script: &str, variables: &str) -> Launch {
    let launch = Launch::this_test(1).env_remove("NCCL_SOCKET_IFNAME");
    let launch = launch
        .env("NCCL_IB_DISABLE", "1")
        .prefix(0, namespace(script));
    let variables = variables
        .split_whitespace()
        .filter_map(|v| v.split_once('='));
    variables.fold(launch, |launch, (name, value)| launch.env(name, value))
}

/// The devices as the start-up line lists them, once each has carried a message; or the error.
fn offered(script: &str, variables: &str) -> String {
    ranks::enter(|_| {
        let plugin = crate::plugin()?;
        let Ok(context) = plugin.init() else {
            return Ok(logger::last_warning().unwrap());
        };
        (0..plugin.devices()?).try_for_each(|device| crate::exercise(&context, device))?;
        let lines = logger::lines();
        let mut lists = lines.iter().filter_map(|l| l.text.split_once(", devices "));
        Ok(lists.next().unwrap().1.to_owned())
    });
    let result = launch(script, variables).run::<String>();
    let mut result = result.unwrap_or_else(|error| panic!("{script}, {variables}: {error:#}"));
    result.remove(0)
}

#[test]
fn strays_are_not_offered_while_a_routable_interface_exists() {
    let host = format!("{STRAYS}; nic eth0 192.0.2.1/28");
    assert_eq!(offered(&host, ""), "[0]eth0:192.0.2.1");
    let excluding = "NCCL_SOCKET_IFNAME=^docker,virbr";
    assert_eq!(offered(&host, excluding), "[0]eth0:192.0.2.1");
    // Asked for by name, a link-local address works.
    assert_eq!(
        offered(&host, "NCCL_SOCKET_IFNAME=veth9"),
        "[0]veth9:fe80::9"
    );
}

#[test]
fn the_default_order_is_nccls() {
    let two = "nic eth0 192.0.2.1/28; nic eth1 192.0.2.17/28";
    let root = "NCCL_COMM_ID=192.0.2.20:1234";
    let with_ib = format!("{two}; nic ib0 192.0.2.33/28");
    assert_eq!(offered(&with_ib, root), "[0]ib0:192.0.2.33");
    assert_eq!(offered(two, root), "[0]eth1:192.0.2.17");
    let secondary = "nic eth0 192.0.2.1/28; nic eth1 192.0.2.33/28 192.0.2.17/28";
    assert_eq!(offered(secondary, root), "[0]eth1:192.0.2.17");
    let compose = "nic br-0123456789ab 192.0.2.1/28; nic br-ex 192.0.2.17/28";
    assert_eq!(offered(compose, ""), "[0]br-ex:192.0.2.17");
    assert_eq!(offered(two, ""), "[0]eth0:192.0.2.1 [1]eth1:192.0.2.17");
    let bridges = "nic virbr0 192.0.2.1/28; nic docker0 192.0.2.17/28";
    assert_eq!(offered(bridges, ""), "[0]docker0:192.0.2.17");
    assert_eq!(offered("nic virbr0 192.0.2.1/28", ""), "[0]lo:127.0.0.1");
}

#[test]
fn filters_act_as_in_nccl() {
    let host = "nic bond0 192.0.2.1/28; nic bond0.1 192.0.2.17/28; nic eth0 192.0.2.33/28";
    for (filter, expected) in [
        ("bond0", "[0]bond0:192.0.2.1 [1]bond0.1:192.0.2.17"),
        ("=eth0,bond0", "[0]bond0:192.0.2.1 [1]eth0:192.0.2.33"),
        ("^bond,lo", "[0]eth0:192.0.2.33"),
        ("^=bond0,lo", "[0]bond0.1:192.0.2.17 [1]eth0:192.0.2.33"),
    ] {
        let variable = format!("NCCL_SOCKET_IFNAME={filter}");
        assert_eq!(offered(host, &variable), expected);
    }
}

#[test]
fn families_are_honoured_and_a_routable_address_is_preferred() {
    let host = "nic eth0 192.0.2.1/28 2001:db8::1/64 fe80::1/64
        nic eth1 169.254.0.1/16 fe80::2/64 2001:db8:1::1/64";
    assert_eq!(offered(host, ""), "[0]eth0:192.0.2.1 [1]eth1:2001:db8:1::1");
    assert_eq!(
        offered(host, "NCCL_SOCKET_FAMILY=af_inet6"),
        "[0]eth0:2001:db8::1 [1]eth1:2001:db8:1::1"
    );
    let ipv4 = offered(host, "NCCL_SOCKET_FAMILY=AF_INET");
    assert_eq!(ipv4, "[0]eth0:192.0.2.1");
}

#[test]
fn with_no_interface_up_init_fails_and_says_why() {
    let error = offered("ip link set lo down; nic eth0", "");
    let complete = [
        "no usable network interface",
        "lo: down",
        "eth0: no address",
    ];
    assert!(complete.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn twenty_interfaces_have_true_properties_on_every_table() {
    ranks::enter(|_| {
        let context = crate::plugin()?.init()?;
        crate::exercise(&context, 19)?;
        let mut all = Vec::new();
        for version in plugin_loader::net::VERSIONS {
            let plugin = Plugin::load(&Source::own()?, Some(version))?;
            plugin.init()?;
            assert_eq!(plugin.devices()?, 20);
            all.extend([plugin.properties(0)?, plugin.properties(19)?]);
        }
        Ok(all)
    });
    // A sysfs in which eth1 is a 100G port on the second socket.
    let script = r#"for n in $(seq 20); do nic eth$n 192.0.2.$n/32; done
        index=$(cat /sys/class/net/eth1/ifindex)
        mount -t tmpfs none /sys
        card=/sys/devices/pci0000:80/0000:81:00.1
        mkdir -p /sys/class/net/eth1 /sys/bus/pci $card
        ln -s ../../../bus/pci $card/subsystem; ln -s $card /sys/class/net/eth1/device
        echo $index > /sys/class/net/eth1/ifindex; echo 100000 > /sys/class/net/eth1/speed"#;
    let all: Vec<Properties> = launch(script, "").run().unwrap().remove(0);
    for pair in all.chunks(2) {
        let (card, other) = (&pair[0], &pair[1]);
        assert_eq!((card.name.as_str(), card.speed), ("eth1", 100_000));
        let path = "/sys/devices/pci0000:80/0000:81:00.1";
        assert_eq!(card.pci_path.as_deref(), Some(path));
        assert_eq!((other.name.as_str(), &other.pci_path), ("eth20", &None));
        assert_eq!(
            (&card.members[..], &other.members[..]),
            (&[0][..], &[19][..])
        );
        assert!(card.guid != other.guid && card.unset.is_empty());
        assert_eq!((card.max_recvs, card.pointer_support), (8, 1));
        assert_eq!((card.rail, card.plane), (-1, -1));
    }
}

const RAILS: &str = "nic eth0 192.0.2.1/28; nic eth1 192.0.2.17/28";

#[test]
fn unrelated_interfaces_are_not_fused_unasked() {
    ranks::enter(|_| {
        let plugin = crate::plugin()?;
        let context = plugin.init()?;
        let refusal = |members| Code::of(&plugin.make_vdevice(members).unwrap_err());
        assert_eq!(refusal(&[0, 1]), Some(Code::INVALID_USAGE));
        assert_eq!(logger::last_warning(), None);
        for members in [&[][..], &[0, 0], &[0, 2]] {
            assert_eq!(refusal(members), Some(Code::INVALID_ARGUMENT));
        }
        // NCCL 2.26 uses only such groups of one.
        assert_eq!(plugin.make_vdevice(&[1])?, 2);
        assert_eq!(plugin.properties(2)?.name, "eth1");
        crate::exercise(&context, 2)
    });
    launch(RAILS, "").run::<()>().unwrap();
    launch(RAILS, "RUSTNET_GIN=off").run::<()>().unwrap();
}

#[test]
fn fused_devices_suit_an_nccl_that_remembers_them_and_one_that_starts_afresh() {
    ranks::enter(|_| {
        let plugin = crate::plugin()?;
        let context = plugin.init()?;
        assert_eq!((plugin.make_vdevice(&[0, 1])?, plugin.devices()?), (2, 3));
        let (plain, fused) = (plugin.properties(0)?, plugin.properties(2)?);
        assert_eq!((&*fused.name, &*fused.members), ("eth0+eth1", &[0, 1][..]));
        assert_eq!(fused.speed, 2 * plain.speed);
        crate::exercise(&context, 2)?;
        context.finalize()?;

        let remembering = plugin.init()?;
        assert_eq!((plugin.properties(2)?, plugin.devices()?), (fused, 3));
        remembering.finalize()?;

        let afresh = plugin.init()?;
        assert_eq!(plugin.devices()?, 2);
        assert_eq!((plugin.make_vdevice(&[1, 0])?, plugin.devices()?), (2, 3));
        crate::exercise(&afresh, 2)
    });
    let forced = "NCCL_NET_FORCE_MERGE=eth0,eth1";
    launch(RAILS, forced).run::<()>().unwrap();
}
