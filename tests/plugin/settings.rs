//! Settings, and what NCCL's logger is told.

use plugin_loader::Code;
use plugin_loader::logger::{self, INFO, Line, WARN};
use plugin_loader::ranks::{self, Launch};

/// Starts two communicators in a process with `variables`. Gives `init`'s code and the log.
fn start(variables: &[(&str, &str)]) -> (Code, Vec<Line>) {
    ranks::enter(|_| {
        let plugin = crate::plugin()?;
        let code = match plugin.init().and_then(|first| Ok((first, plugin.init()?))) {
            Ok(_) => Code::SUCCESS,
            Err(error) => Code::of(&error).ok_or(error)?,
        };
        Ok((code.0, logger::lines()))
    });
    let launch = Launch::this_test(1).env("NCCL_IB_DISABLE", "1");
    let launch = (variables.iter()).fold(launch, |launch, (name, value)| launch.env(name, value));
    let (code, lines) = launch.run().unwrap().remove(0);
    (Code(code), lines)
}

fn warnings(lines: &[Line]) -> Vec<&str> {
    let warnings = lines.iter().filter(|line| line.level == WARN);
    warnings.map(|line| line.text.as_str()).collect()
}

#[test]
fn one_line_gives_the_version_transport_and_devices() {
    let (code, lines) = start(&[
        ("RUSTNET_TRANSPORT", " \"Auto\"\r"),
        ("RUSTNET_THREADS", "'2' "),
        ("RUSTNET_PORT_RANGE", ""),
        ("NCCL_SOCKET_IFNAME", "\"=lo\"\r\n"),
        ("NCCL_SOCKET_NTHREADS", "16"),
        ("NCCL_NSOCKS_PERTHREAD", "nonsense"),
    ]);
    assert_eq!((code, warnings(&lines)), (Code::SUCCESS, vec![]));
    let version = env!("CARGO_PKG_VERSION");
    let text = format!("NET/rustnet : rustnet {version}, transport tcp, devices [0]lo:127.0.0.1");
    let started: Vec<_> = lines.iter().filter(|line| line.text == text).collect();
    assert_eq!(started.len(), 1, "{lines:?}");
    // INIT is in NCCL's default mask, and NET is not.
    assert_eq!((started[0].level, started[0].flags), (INFO, 0x11));
}

#[test]
fn a_bad_value_fails_init_with_its_name_and_what_is_allowed() {
    for (name, value, allowed) in [
        ("RUSTNET_THREADS", "many", "0 to 256"),
        ("RUSTNET_PEER_TIMEOUT", "0", "seconds from 0.1"),
        ("RUSTNET_PORT_RANGE", "9000-80", "LOW-HIGH"),
        ("RUSTNET_KEY_FILE", "/no/such/key", "No such file"),
        ("RUSTNET_TRANSPORT", "udp", "auto, tcp or rdma"),
        ("RUSTNET_TRANSPORT", "rdma", "forbids TCP"),
        ("NCCL_SOCKET_IFNAME", "absent0", "lo: left out"),
    ] {
        let (code, lines) = start(&[(name, value)]);
        assert_eq!(code, Code::INVALID_USAGE, "{name}={value}");
        let [warning] = warnings(&lines)[..] else {
            panic!("{lines:?}");
        };
        let complete = [name, value, allowed].iter().all(|w| warning.contains(w));
        assert!(complete, "{warning}");
    }
}

#[test]
fn a_value_that_nccl_lets_pass_draws_one_warning() {
    for (name, value, outcome) in [
        ("NCCL_SOCKET_FAMILY", "IPv4", "ignored"),
        ("NCCL_SOCKET_FAMILY", "4", "ignored"),
        ("NCCL_SOCKET_IFNAME", "lo,^eth", "as it stands"),
        ("NCCL_IB_DISABLE", "1;", "read as 1"),
    ] {
        let (code, lines) = start(&[(name, value)]);
        assert_eq!(code, Code::SUCCESS, "{name}={value}");
        let [warning] = warnings(&lines)[..] else {
            panic!("{lines:?}");
        };
        let complete = [name, value, outcome].iter().all(|w| warning.contains(w));
        assert!(complete, "{warning}");
    }
}

#[test]
fn an_unknown_name_draws_one_labelled_warning_that_stays_text() {
    let (code, lines) = start(&[
        ("RUSTNET_THREAD%n%s", "1"),
        ("SLURM_JOB_ID", "41"),
        ("RANK", "3"),
        ("POD_NAME", "a\nb\x1b[0m"),
    ]);
    assert_eq!(code, Code::SUCCESS);
    let expected = "NET/rustnet : \"RUSTNET_THREAD%n%s\" is not a setting and is ignored; the nearest \
                    is RUSTNET_THREADS [job 41, rank 3, pod a\\nb\\u{1b}[0m]";
    assert_eq!(warnings(&lines), [expected]);
    let mut warnings = lines.iter().filter(|line| line.level == WARN);
    assert!(warnings.all(|line| line.flags == u64::MAX));
}

#[test]
fn the_settings_page_shows_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once("-->\n").unwrap();
    let after = &rest[rest.find("\n## ").unwrap()..];
    let rows = rustnet::settings::SETTINGS.iter().map(|s| {
        let (name, allowed) = (s.name, s.allowed);
        format!("| `{name}` | {allowed} | {} | {} |\n", s.default, s.meaning)
    });
    let head = "| Variable | Takes | Default | Meaning |\n|---|---|---|---|";
    let expected = format!("{before}-->\n\n{head}\n{}{after}", String::from_iter(rows));
    if page != expected && std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(
        page == expected,
        "docs/settings.md is stale: run this with UPDATE_DOCS=1"
    );
}
