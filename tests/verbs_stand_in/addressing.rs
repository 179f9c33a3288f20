//! Devices, addresses and the `NCCL_IB_*` variables.

use anyhow::Result;
use plugin_loader::net::{CUDA, Config, DMABUF, HOST};
use plugin_loader::ranks;
use plugin_loader::{Plugin, Source, logger};

use crate::host::{exercise, host, start, trace};

#[test]
fn devices_come_in_pci_order_with_their_true_properties() -> Result<()> {
    ranks::enter(|_| {
        let context = start()?;
        let plugin = context.plugin();
        let describe = |device| {
            let p = plugin.properties(device)?;
            let function = p
                .pci_path
                .as_deref()
                .and_then(|path| path.rsplit('/').next());
            let (function, pointers) = (function.unwrap_or_default(), p.pointer_support);
            let place = format!("{function} {:x}/{} rail {}", p.guid, p.port, p.rail);
            Ok(format!("{} {place} {} {pointers}", p.name, p.speed))
        };
        let devices: Result<Vec<_>> = (0..plugin.devices()?).map(describe).collect();
        assert!(
            plugin.make_vdevice(&[1, 3]).is_err(),
            "InfiniBand with RoCE"
        );
        Ok((devices?, plugin.make_vdevice(&[1, 2]).is_ok()))
    });
    let run =
        |variables| Ok::<(Vec<String>, bool), anyhow::Error>(host(variables).run()?.remove(0));
    let (all, by_address) = (HOST | CUDA | DMABUF, HOST | CUDA);
    let expected = vec![
        format!("mlx5_2 0000:1a:00.0 b/1 rail -1 800000 {all}"),
        format!("mlx5_0 0000:c1:00.0 a/1 rail -1 200000 {all}"),
        format!("mlx5_1 0000:c1:00.0 a/2 rail -1 200000 {all}"),
        format!("mlx5_3 0000:e1:00.0 c/1 rail -1 200000 {by_address}"),
    ];
    assert_eq!(run("")?, (expected.clone(), true));
    assert_eq!(run("NCCL_IB_MERGE_NICS=0")?, (expected.clone(), false));
    assert_eq!(run("NCCL_IB_HCA=^mlx5_3")?.0, expected[..3]);
    let railed = expected[1].replace("rail -1", "rail 5");
    assert_eq!(run("NCCL_IB_HCA==mlx5_0:1:5,mlx5_1:2,mlx5")?.0, [railed]);
    let disabled = run("NCCL_IB_DISABLE=1 RUSTNET_TRANSPORT=auto")?.0;
    assert!(disabled[0].starts_with("lo "), "{disabled:?}");
    Ok(())
}

#[test]
fn queue_pairs_get_the_addresses_and_the_settings() -> Result<()> {
    ranks::enter(|rank| {
        let (from, to, traffic_class) = rank.input()?;
        let config = Config {
            traffic_class,
            ..Config::default()
        };
        let context = Plugin::load(&Source::own()?, None)?.init_with(config)?;
        exercise(&context.pair(from, to)?)
    });
    let count = |variables, input: (usize, usize, i32), line: &str| {
        let trace = trace(&host(variables).input(input))?;
        let count = trace.matches(&format!("connect {line}")).count();
        assert!(count > 0, "{variables}: no {line:?} in\n{trace}");
        anyhow::Ok(count)
    };
    // Within a subnet: by LID alone, and with the smaller MTU.
    let plain = "mlx5_0 lid=8 sl=0 mtu=2048 pkey=0 timeout=20 retries=7;";
    let one = count("", (1, 2, -1), plain)?;
    assert!(count("NCCL_IB_QPS_PER_CONNECTION=4", (1, 2, -1), plain)? >= one + 3);
    count("", (1, 2, 3), "mlx5_0 lid=8 sl=3 ")?;
    count(
        "NCCL_IB_SL=5 NCCL_IB_PKEY=0x2 NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=13",
        (1, 2, 3),
        "mlx5_0 lid=8 sl=5 mtu=2048 pkey=2 timeout=22 retries=7;",
    )?;
    // Across subnets: by the routable LID, with a global header.
    let rest = "sl=0 mtu=4096 pkey=0 timeout=20 retries=7 from=0 to=fec0:0:99:2::9 tc=0;";
    count("", (1, 0, -1), &format!("mlx5_0 lid=153 {rest}"))?;
    for (variables, address) in [
        ("NCCL_IB_TC=106", "from=5 to=::ffff:127.0.0.3 tc=106;"),
        (
            "NCCL_IB_ROCE_VERSION_NUM=1",
            "from=4 to=::ffff:127.0.0.3 tc=16;",
        ),
        ("NCCL_IB_ADDR_FAMILY=af_inet6", "from=7 to=::1 "),
        ("NCCL_IB_ADDR_RANGE=fe80::/64", "from=1 to=fe80::3 "),
        ("NCCL_IB_GID_INDEX=0", "from=0 to=fe80::3 "),
    ] {
        let line = format!("mlx5_3 lid=0 sl=0 mtu=1024 pkey=0 timeout=20 retries=7 {address}");
        count(variables, (3, 3, 16), &line)?;
    }
    Ok(())
}

#[test]
fn a_wrong_setting_is_named() -> Result<()> {
    ranks::enter(|_| {
        // What NCCL lets pass is only warned of.
        let _ = start();
        Ok(logger::last_warning())
    });
    for (setting, part) in [
        ("NCCL_IB_SL=16", "NCCL_IB_SL=\"16\""),
        (
            "NCCL_IB_TC=high RUSTNET_TRANSPORT=auto",
            "NCCL_IB_TC=\"high\"",
        ),
        ("NCCL_IB_ADDR_RANGE=10.0.0.0", "such as 10.0.0.0/8"),
        ("NCCL_IB_PKEY=9", "NCCL_IB_PKEY=9"),
        ("NCCL_IB_HCA=mlx4", "left out by NCCL_IB_HCA"),
        ("NCCL_IB_HCA=mlx5_4", "mlx5_4: the port is down"),
        ("NCCL_IB_HCA=mlx5_3 NCCL_IB_GID_INDEX=3", "127.0.0.3 (GID 5"),
    ] {
        let warning = host(setting).run::<Option<String>>()?.remove(0);
        assert!(
            warning.as_ref().is_some_and(|text| text.contains(part)),
            "{warning:?}"
        );
    }
    Ok(())
}
