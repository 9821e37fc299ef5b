//! `metaroce doctor`, on loopback and on faulty interfaces in a namespace of its own.

use std::process::Output;

use serde_json::Value;

use crate::command;
use crate::processes::{Server, address, assert_fails, json, run, stdout};

fn report(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
fn finding<'a>(report: &'a Value, check: &str, plane: Option<&str>) -> &'a Value {
    let mut findings = report["findings"].as_array().unwrap().iter();
    let found = findings.find(|found| found["check"] == check && found["plane"].as_str() == plane);
    found.unwrap_or_else(|| panic!("no {check} of {plane:?} in {report:#}"))
}

#[track_caller]
fn assert_fix(finding: &Value, status: &str, fix: &str) {
    assert_eq!(finding["status"], status, "{finding}");
    assert!(finding["fix"].as_str().unwrap().contains(fix), "{finding}");
}

#[test]
fn loopback_is_usable() {
    let plane = address();
    let report = json(&format!("doctor --planes {plane}"));
    assert_eq!((&report["errors"], &report["planes"][0]["usable"]), (&0.into(), &true.into()));
    for check in ["link", "mtu", "transfer"] {
        assert_eq!(finding(&report, check, Some(&plane))["status"], "ok");
    }
    assert!(stdout(&format!("doctor --planes {plane}")).ends_with("Usable planes: 1 of 1.\n"));
}

#[test]
fn each_plane_to_a_peer_gets_a_row_and_the_server_still_has_its_one_run() {
    let server = Server::start(&format!("--once --planes {},{}", address(), address()));
    let report =
        json(&format!("doctor --peer {} --planes {},{}", server.addr, address(), address()));
    for (index, to) in server.device.split(',').enumerate() {
        let found =
            ["to", "outbound", "inbound", "mtu", "nat"].map(|key| &report["paths"][index][key]);
        assert_eq!(serde_json::json!(found), serde_json::json!([to, true, true, 4096, false]));
    }
    stdout(&server.brief(""));
}

#[test]
fn without_a_list_it_surveys_the_interfaces_and_opens_none() {
    let report = json("doctor");
    assert_eq!(finding(&report, "link", Some("lo"))["status"], "ok");
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().all(|found| found["check"] != "transfer" || found["plane"].is_null()));
}

#[test]
fn small_limits_are_warnings_with_the_command_that_raises_them() {
    let limit = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap();
    let limit: u64 = limit.trim().parse().unwrap();
    let script =
        format!("ulimit -n 100; exec \"$0\" doctor --json --socket-buffer {}", limit + 4096);
    let output =
        command("sh").args(["-c", &script, env!("CARGO_BIN_EXE_metaroce")]).output().unwrap();
    let report = report(&output);
    assert!(output.status.success());
    assert_eq!(report["host"]["receive_buffer"], limit);
    let fix = format!("net.core.rmem_max={}", limit + 4096);
    assert_fix(finding(&report, "receive-buffer", None), "warning", &fix);
    assert_fix(finding(&report, "open-files", None), "warning", "ulimit -n");
}

#[test]
fn bad_settings_are_errors_and_the_rest_is_still_checked() {
    let plane = address();
    let output = run(&format!("doctor --json --planes no-such,{plane} --profiles /no/such.toml"));
    assert_fails(&output, 1, "2 checks failed");
    let report = report(&output);
    assert_fix(finding(&report, "address", Some("no-such")), "error", "ip address");
    assert_fix(finding(&report, "profiles", None), "error", "correct the file");
    assert_eq!([0, 1].map(|at| report["planes"][at]["usable"] == true), [false, true]);

    for list in [format!("{plane},{plane}"), ",".into()] {
        assert_fails(&run(&format!("doctor --planes {list}")), 1, "1 check failed");
    }
}

#[test]
#[ignore = "needs iproute2, ethtool and user namespaces"]
fn the_fixes_for_faulty_interfaces_work() {
    const SETUP: &str = r#"
        set -e
        PATH=$PATH:/usr/sbin:/sbin
        sudo() { "$@"; }
        ip link set lo up
        ip link add 'a;b' type veth peer name c
        ip address add 10.9.0.1/24 dev 'a;b'
        ip address add 10.9.0.2/24 dev c
        ip link set c up
        ethtool -K 'a;b' tx off gro off >/dev/null
    "#;
    let doctor = |fixes: &str| {
        // A carrier takes a moment to show.
        let script = format!(
            "{SETUP}\n{{ :\n{fixes}\n}} >/dev/null\nsleep 1.2\n\"$0\" doctor --json --planes 'c,a;b'"
        );
        let args = ["-Urn", "sh", "-c", &script, env!("CARGO_BIN_EXE_metaroce")];
        report(&command("unshare").args(args).output().unwrap())
    };
    let before = doctor("");
    let faults = ["link", "mtu", "tx-checksum", "gro", "subnet"];
    let fixes = faults.map(|check| finding(&before, check, Some("a;b"))["fix"].as_str().unwrap());
    assert_eq!(before["planes"][1]["usable"], false);
    assert_eq!(before["planes"][1]["mtu"], 1024);

    let after = doctor(&fixes.join("\n"));
    for check in ["link", "mtu", "tx-checksum", "gro", "subnet", "transfer"] {
        assert_eq!(finding(&after, check, Some("a;b"))["status"], "ok", "{check}");
    }
    assert_eq!(after["errors"], 0);
}
