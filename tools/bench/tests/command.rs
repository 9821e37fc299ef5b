//! The command runs, and its report adds up. How fast anything is does not matter here.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// No peer is installed but those in `path`.
fn bench(path: &Path, args: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_metaroce-bench"));
    command.current_dir(path).env("PATH", path).args(args.split(' ')).output().unwrap()
}

fn report(output: &Output) -> &str {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    str::from_utf8(&output.stdout).unwrap()
}

#[test]
fn every_kind_of_work_is_measured_and_judged() {
    let scratch = tempfile::tempdir().unwrap();
    let rows = "write send read ping-pong small-writes sealed-write sealed-ping-pong all-reduce-1m async-write async-send async-read store store-clients-p99";
    let output =
        bench(scratch.path(), &format!("{rows} --rounds 1 --duration 20ms --json --out ."));
    let json: Value = serde_json::from_str(report(&output)).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let names: Vec<_> = list(&json["rows"]).iter().map(|row| row["name"].clone()).collect();
    assert_eq!(names, rows.split(' ').collect::<Vec<_>>());

    for row in list(&json["rows"]) {
        let median = |transport: &Value, metric: &Value| {
            let result = list(&row["results"]).into_iter().find(|r| r["transport"] == *transport);
            result.unwrap()["summary"][metric.as_str().unwrap()]["median"].as_f64()
        };
        for result in list(&row["results"]) {
            let is_foreign =
                ["ucx", "libfabric", "mpi", "gloo"].iter().any(|&t| result["transport"] == t);
            let figure = median(&result["transport"], &result["metric"]);
            assert_eq!(figure.is_some_and(|figure| figure > 0.0), !is_foreign, "{result}");
        }
        for target in list(&row["targets"]) {
            let ours = median(&"metaroce".into(), &target["metric"]).unwrap();
            let expected = match &target["over"] {
                Value::Null => Some(ours),
                peer => median(peer, &target["metric"]).map(|theirs| ours / theirs),
            };
            let measured = target["measured"].as_f64();
            assert_eq!(measured.map(|v| v as f32), expected.map(|v| v as f32), "{target}");
            let least = target["at_least"].as_f64().unwrap_or(0.0);
            let most = target["at_most"].as_f64().unwrap_or(f64::INFINITY);
            assert_eq!(target["holds"].as_bool(), measured.map(|v| (least..=most).contains(&v)));
        }
    }
    let markdown = fs::read_to_string(scratch.path().join("report.md")).unwrap();
    assert!(markdown.contains("| UCX | not installed |"), "{markdown}");
    assert!(markdown.contains("| rate over UCX's | ≥ 3 | | not measured |"), "{markdown}");
}

#[test]
fn a_peer_that_fails_is_reported_in_its_own_words() {
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("fi_pingpong");
    fs::write(&program, "#!/bin/sh\necho 'no <such> | provider' >&2\nexit 3\n").unwrap();
    fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    let output = bench(scratch.path(), "ping-pong --peers libfabric --rounds 2 --duration 10ms");
    let line =
        r"| libfabric | failed: fi_pingpong ended with exit status: 3: no \<such\> \| provider |";
    assert!(report(&output).contains(line), "{}", report(&output));
}

#[test]
fn bad_usage_is_status_2() {
    let scratch = tempfile::tempdir().unwrap();
    for args in ["wrote", "--rounds 0", "--duration 0s", "--cores 0,99999", "--prefix ."] {
        assert_eq!(bench(scratch.path(), args).status.code(), Some(2), "{args}");
    }
}
