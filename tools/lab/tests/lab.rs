//! The command as a user meets it. The ignored tests need iproute2, nftables and namespaces.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

fn lab(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_metaroce-lab"));
    command.args(args);
    command
}

/// The exit status, standard output and standard error.
fn outcome(args: &[&str]) -> (Option<i32>, String, String) {
    let output = lab(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

#[test]
fn the_manual_names_every_scenario() {
    let (status, names, _) = outcome(&["--list"]);
    assert_eq!(status, Some(0));
    assert!(names.lines().any(|name| name == "clean"));
    for name in names.lines() {
        assert!(include_str!("../../../docs/lab.md").contains(&format!("`{name}`")), "{name}");
    }
}

#[test]
fn bad_usage_is_explained() {
    for (args, complaint) in [
        (&["claen"][..], "there is no scenario `claen`"),
        (&["clean", "--plot", "a.svg"], "--plot needs the scenario plane-failure"),
        (&["clean", "--duration", "0s"], "from 500ms to 10min"),
        (&["soak", "--duration", "1s"], "from 3s to 30days"),
        (&["run", "--loss", "101"], "from 0 to 100"),
        (&["run", "--planes", "17"], "1..=16"),
        (&["fault", "p0", "melt"], "silent, down, loss=PERCENT or heal"),
    ] {
        let (status, _, stderr) = outcome(args);
        assert_eq!(status, Some(2), "{args:?}");
        assert!(stderr.contains(complaint), "{stderr}");
    }
}

#[test]
#[ignore = "needs iproute2, nftables and namespaces"]
fn commands_run_on_the_hosts() {
    let script = "metaroce-lab on h2 sh -c 'uname -n; echo $METAROCE_PLANES'
        metaroce-lab fault p1 down --host h0 && cat /sys/class/net/p[01]/carrier
        metaroce-lab on h3 true";
    let (status, stdout, stderr) =
        outcome(&["run", "--hosts", "3", "--planes", "2", "--", "sh", "-c", script]);
    assert_eq!(stdout, "h2\n10.0.0.3,10.1.0.3\n1\n0\n", "{stderr}");
    assert_eq!(status, Some(2));
    assert!(stderr.contains("there is no `h3`; this fabric has h0 to h2"), "{stderr}");
}

#[test]
#[ignore = "needs iproute2, nftables and namespaces"]
fn killing_the_lab_ends_everything_in_it() {
    let script = "setsid sh -c 'echo ready; sleep 60; echo survived' & sleep 60";
    let mut child = lab(&["run", "--", "sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    let mut text = String::new();
    stdout.read_line(&mut text).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    // The pipe ends only when every process that holds it has.
    stdout.read_to_string(&mut text).unwrap();
    assert_eq!(text, "ready\n");
}

#[test]
#[ignore = "needs iproute2, nftables and namespaces"]
fn a_short_soak_meets_every_fault_and_finds_nothing_wrong() {
    let (status, stdout, stderr) = outcome(&["soak", "--duration", "5s", "--seed", "1"]);
    assert_eq!(status, Some(0), "{stdout}{stderr}");
    for row in ["Peers killed", "Long delays", "competing TCP", "Packets sealed", "h1: Threads"] {
        assert!(stdout.contains(row), "{stdout}");
    }
}
