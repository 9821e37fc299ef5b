//! `metaroce run` itself. The programs that it is for are run by `tests/compat`.

use std::fs;
use std::process::Output;

use crate::command;
use crate::processes::{assert_fails, run, with_args};

const INSTALLED: &str = "lib/metaroce/libmetaroce_capi.so";

/// The C library, which stands in for ours here because `cargo test` does not build that.
fn c_library() -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap().to_owned()
}

fn run_with_library(args: &[&str]) -> Output {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = with_args("run --library");
    command.arg(c_library()).args(args).env("TMPDIR", scratch.path()).output().unwrap()
}

#[test]
fn the_program_gets_the_links_and_the_planes_and_gives_the_status() {
    let script = r#"ls "${LD_LIBRARY_PATH%%:*}"; echo "$METAROCE_PLANES"; exit 7"#;
    let output = run_with_library(&["--planes", "127.0.0.9", "--", "sh", "-c", script]);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "libibverbs.so\nlibibverbs.so.1\nlibrdmacm.so\nlibrdmacm.so.1\n127.0.0.9\n"
    );
    assert_eq!(output.status.code(), Some(7));
}

#[test]
fn every_user_may_read_the_links_and_only_their_owner_change_them() {
    let script = r#"cd "${LD_LIBRARY_PATH%%:*}" && stat -c %a . .. && echo "$METAROCE_UDP_PORT""#;
    let output = run_with_library(&["--udp-port", "4791", "--", "sh", "-c", script]);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "755\n755\n4791\n");
}

#[test]
fn what_cannot_run_gets_one_sentence() {
    assert_fails(&run_with_library(&["--", "/no/such/program"]), 127, "/no/such/program");
    assert_fails(&run("run --library /no/such/library true"), 2, "/no/such/library");
    assert_fails(&run("run --planes no-such-plane true"), 2, "no-such-plane");
}

#[test]
fn an_installed_command_finds_its_library_or_says_how_to_get_it() {
    let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (program, library) = (prefix.path().join("bin/metaroce"), prefix.path().join(INSTALLED));
    fs::create_dir(program.parent().unwrap()).unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_metaroce"), &program).unwrap();
    let run = || command(&program).args(["run", "true"]).env("TMPDIR", prefix.path()).output();

    let missing = run().unwrap();
    assert_fails(&missing, 1, "cargo build --release --locked -p metaroce-capi && install -D");
    assert_fails(&missing, 1, INSTALLED);

    fs::create_dir_all(library.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(c_library(), library).unwrap();
    assert!(run().unwrap().status.success());
}
