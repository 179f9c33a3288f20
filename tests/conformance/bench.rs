//! `rustnet bench`. Nothing here depends on how fast anything is.

use std::io::{BufRead, BufReader, Read};
use std::process::{Output, Stdio};

use serde_json::{Value, json};

use crate::{assert_refused, printed, rustnet};

fn report(output: Output) -> Value {
    serde_json::from_str(&printed(output)).unwrap()
}

fn column(list: &Value, field: &str) -> Value {
    let entries = list.as_array().unwrap().iter();
    entries.map(|entry| entry[field].clone()).collect()
}

#[test]
fn every_contender_is_measured_and_ratios_are_of_medians() {
    let _machine = crate::machine();
    let Some(nccl) = crate::libnccl() else { return };
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("sweep.svg");
    let mut bench = rustnet(
        "bench --sizes 8,100K --rounds 3 --time 1 --json --socket-threads 1 \
         --only plugin,socket,tuned,bare --with RUSTNET_THREADS=0",
    );
    bench.arg("--against").arg(nccl).arg("--plot").arg(&plot);
    let report = report(bench.output().unwrap());

    let names = [
        "rustnet",
        "RUSTNET_THREADS=0",
        "Socket",
        "Socket, tuned",
        "bare sockets",
    ];
    assert_eq!(column(&report["contenders"], "name"), json!(names));
    let rows = report["results"].as_array().unwrap();
    assert_eq!(rows.len(), 4 * 2);
    for row in rows {
        let medians = column(&row["figures"], "median");
        let medians: Vec<f64> = serde_json::from_value(medians).unwrap();
        assert_eq!(medians.len(), names.len());
        for (figure, median) in row["figures"].as_array().unwrap().iter().zip(&medians) {
            let mut samples: Vec<f64> = serde_json::from_value(figure["samples"].clone()).unwrap();
            samples.sort_by(f64::total_cmp);
            assert!(samples.len() == 3 && samples[1] == *median, "{row}");
            let ratio = match row["measure"].as_str().unwrap() {
                "latency" | "cpu" => median / medians[0],
                _ => medians[0] / median,
            };
            assert!((figure["ratio"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9);
        }
    }
    let plot = std::fs::read_to_string(plot).unwrap();
    assert!(names.iter().all(|name| plot.contains(name)));
}

#[test]
fn wrong_data_ends_the_run() {
    let mut bench = rustnet("bench --only plugin --measure rate --sizes 8 --rounds 1 --time 1");
    bench.arg(&*crate::broken::LIBRARY);
    printed(bench.output().unwrap());
    let output = bench.env("FAULT", "late-duplicate").output();
    assert_refused(output.unwrap(), "wrong data arrived: byte 0 of 8");
}

#[test]
fn a_round_trip_beside_a_full_comm_comes_with_that_comms_bandwidth() {
    let _machine = crate::machine();
    let output = rustnet("bench --measure loaded --rounds 2 --time 20 --json").output();
    let report = report(output.unwrap());
    assert_eq!(column(&report["contenders"], "name"), json!(["rustnet"]));
    assert_eq!(
        column(&report["results"], "measure"),
        json!(["loaded", "load"])
    );
    assert_eq!(column(&report["results"], "bytes"), json!([8192, 8192]));
}

#[test]
fn the_kind_of_data_is_named_and_checked() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bench = |data: &str| {
        let mut bench = rustnet("bench --only plugin --measure rate --sizes 8 --rounds 1 --time 1");
        bench.arg(&*crate::broken::LIBRARY).args(["--data", data]);
        bench
    };
    let path = file.path().to_str().unwrap();
    assert_refused(bench(path).output().unwrap(), "has under 16 bytes");
    std::fs::write(path, (0..=250).collect::<Vec<u8>>()).unwrap();
    for data in ["bf16", path] {
        let text = printed(bench(data).output().unwrap());
        assert!(
            text.contains(&format!("sent {data}, and checked it")),
            "{text}"
        );
        let output = bench(data).env("FAULT", "late-duplicate").output();
        assert_refused(output.unwrap(), "wrong data arrived");
    }
}

/// Runs one side with `--listen` and the other with `--connect`.
fn both_sides(first: &str, second: &str) -> [Output; 2] {
    let mut listening = rustnet(&format!("bench --listen 127.0.0.1:0 {first}"));
    let listening = listening.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut listening = listening.spawn().unwrap();
    let mut errors = BufReader::new(listening.stderr.take().unwrap());
    let mut line = String::new();
    errors.read_line(&mut line).unwrap();
    let address = line.split(' ').nth(2).unwrap().trim_end_matches(':');
    let second = rustnet(&format!("bench --connect {address} {second}")).output();
    let mut first = listening.wait_with_output().unwrap();
    errors.read_to_end(&mut first.stderr).unwrap();
    [first, second.unwrap()]
}

#[test]
fn two_hosts_print_the_same_table() {
    let options = "--measure Bandwidth --sizes 1K..4K --rounds 1 --time 1 --only plugin,bare";
    let [first, second] = both_sides(options, options).map(printed);
    assert_eq!(first, second);
    assert!(first.starts_with("rustnet, lo to lo, between "), "{first}");
    assert_eq!(first.matches(" KiB").count(), 3, "{first}");
    assert!(!first.contains("Latency"), "{first}");
}

#[test]
fn what_one_host_gets_wrong_is_an_error_on_both() {
    for output in both_sides("--sizes 8", "--sizes 16") {
        assert_refused(output, "different options");
    }
    for output in both_sides("", "--device 0,mlx5_9") {
        assert_refused(output, "second host, rank 0 failed: there is no device");
    }
}

#[test]
fn bad_input_is_refused_with_its_reason() {
    for (words, reason) in [
        ("--sizes 0", "from 1 B to 256 MiB"),
        ("--sizes 8..1G", "from 1 B to 256 MiB"),
        ("--sizes 1M..8", "smaller size"),
        ("--sizes big", "not a size"),
        ("--data bf17", "none of noise, bf16,"),
        ("--measure loaded --only bare", "bare sockets run neither"),
        ("--rounds 0", "--rounds"),
        ("--socket-threads 17", "1 to 16 threads"),
        ("--only tuned", "--against"),
        ("--device a,b,c", "one device, or two"),
        ("--device 9", "the plugin has [\"lo\"]"),
        ("--plot /no/folder/x.svg", "no folder /no/folder"),
        ("--rendezvous 127.0.0.1", "--listen"),
        ("/no/plugin.so", "cannot load /no/plugin.so"),
        ("--with RUSTNET_THREADS=many", "RUSTNET_THREADS=\"many\""),
    ] {
        assert_refused(rustnet(&format!("bench {words}")).output().unwrap(), reason);
    }
}
