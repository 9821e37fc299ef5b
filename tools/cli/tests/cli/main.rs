//! The `metaroce` binary, run as a user would. Each subcommand has a module.

mod captures;
mod check;
mod collective;
mod doctor;
mod formats;
mod generate;
mod keys;
mod perf;
mod perf_peers;
mod ping;
mod processes;
mod run;
mod sim;
mod stat;
mod topo;
mod wireshark;

use std::process::Command;

fn metaroce() -> Command {
    command(env!("CARGO_BIN_EXE_metaroce"))
}

/// `program`, without the settings of whoever runs the tests.
fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for setting in ["PLANES", "PROFILES", "LOG", "MONITOR", "LIBRARY", "KEY_FILE", "KEYLOG"] {
        command.env_remove(format!("METAROCE_{setting}"));
    }
    command
}

#[test]
fn bad_usage_is_status_2() {
    for args in [
        &[][..],
        &["nonsense"],
        &["check"],
        &["check", "."],
        &["check", "x", "--port", "9-1"],
        &["check", "x", "--mtu", "1500"],
    ] {
        let output = metaroce().args(args).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{args:?}");
        assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "{args:?}");
    }
}
