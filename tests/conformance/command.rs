//! The command's options, output and exit status.

use std::fs;
use std::process::{Command, Stdio};

use crate::broken::LIBRARY;
use crate::{Report, check, repository};

/// The exit status, and all that it printed.
fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

fn with_fault(fault: &str, words: &str) -> (i32, String) {
    run(check(words).arg(&*LIBRARY).env("FAULT", fault))
}

#[test]
fn the_page_of_rules_is_current() {
    let page = fs::read_to_string(repository().join("docs/plugin-rules.md")).unwrap();
    assert!(
        run(&mut check("--list --format markdown")) == (0, page),
        "run: rustnet check --list --format markdown > docs/plugin-rules.md"
    );
}

#[test]
fn cases_are_listed_and_filtered() {
    let (_, list) = run(&mut check(
        "--list --only POLLED,close/ --skip close/a,ll128 --required",
    ));
    let names: Vec<_> = list
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(names[..2], ["polled/ll", "close/sender-first"]);
    assert!(
        !list.contains("close/abort") && !list.contains("close/on-exec"),
        "{list}"
    );
}

#[test]
fn a_failure_gives_the_rule_and_its_consequence() {
    let (status, text) = with_fault("close-needs-comm", "--only close/null,init/table");
    assert_eq!(status, 1);
    for part in [
        "pass  init/table",
        "CRASH close/null",
        "Segmentation fault",
        "Rule:       `closeSend`, `closeRecv` and `deregMr` accept a null",
        "Under NCCL: NCCL makes these calls after a failed set-up",
        "Required: 1 passed, 1 failed, 0 skipped",
    ] {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn an_extra_fails_the_run_only_when_strict() {
    assert_eq!(with_fault("rail-zero", "--only devices/topology").0, 0);
    assert_eq!(
        with_fault("rail-zero", "--only devices/topology --strict").0,
        1
    );
}

#[test]
fn junit_counts_results_and_keeps_outside_text_as_text() {
    let (_, xml) = with_fault("odd-name", "--format junit --only init/table,group/tags");
    assert!(
        xml.contains(r#"<testsuites name="&#60;b&#62;&#34;&#38; &#91;31m">"#),
        "{xml}"
    );
    assert!(
        xml.contains(r#"name="required" tests="2" failures="0" skipped="1""#),
        "{xml}"
    );
    let (_, xml) = with_fault("no-iflush", "--format junit --only init/table");
    assert!(
        xml.contains(r#"<failure type="fail" message="rank 0 failed: Iflush is null">"#),
        "{xml}"
    );
    assert!(
        !with_fault("odd-name", "--only init/table")
            .1
            .contains('\x1b')
    );
}

#[test]
fn a_plugin_is_found_as_nccl_finds_it_and_each_side_has_its_device() {
    let mut command = check("broken --device unix1,0 --abi v12 --only transfer/short");
    let report = Report::of(command.env("LD_LIBRARY_PATH", LIBRARY.parent().unwrap()));
    report.assert_passed(&[]);
    assert_eq!(report.devices, ["unix1", "unix0"]);
}

#[test]
fn bad_input_is_named() {
    let broken = |words| with_fault("", words);
    for ((status, text), expected) in [
        (run(&mut check("/no/such.so")), "cannot load /no/such.so"),
        (
            run(&mut check("libc.so.6")),
            "exports none of ncclNetPlugin_v6",
        ),
        (run(&mut check("socket:libc.so.6")), "it is not NCCL"),
        (broken("--abi 9"), "does not export ncclNetPlugin_v9"),
        (broken("--abi 13"), "the versions are 6 to 12"),
        (
            broken("--device eth9"),
            r#"no device "eth9", only ["unix0", "unix1"]"#,
        ),
        (broken("--device 0,1,0"), "one for each of the two sides"),
        (broken("--only nonsense"), r#"no case has "nonsense""#),
        (broken("--only faults/ --required"), "no case to run"),
        (broken("--max-size 2G"), "from 64K to 1G"),
        (broken("--time-scale nan"), "from 0.1 to 1000"),
        (
            with_fault("struct-overrun", ""),
            "wrote past the 128 bytes of the v12 struct",
        ),
    ] {
        assert!(
            status != 0 && text.contains(expected),
            "{expected:?} is not in: {text}"
        );
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = check("--list")
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}
