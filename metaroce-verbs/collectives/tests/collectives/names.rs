//! Masters that are named, on a network and with a hosts file of the test's own.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use metaroce_collectives::{Communicator, Launch, Options, Result};

use crate::in_parallel;

const NAMESPACE: &str = r#"
    ip link set lo up
    for address in 10.9.0.1 10.9.0.2 fd09::1; do ip address add $address dev lo; done
    mount -t tmpfs none /etc
    echo 'hosts: files' >/etc/nsswitch.conf
    echo 'multi on' >/etc/host.conf
    echo '127.0.0.1 localhost' >/etc/hosts
    IN_NAMESPACE=1 exec "$0" --ignored --exact "$1"
"#;

/// Runs `test` in new namespaces, by running the test that calls this once more.
fn in_namespace(test: impl FnOnce()) {
    if env::var_os("IN_NAMESPACE").is_some() {
        return test();
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount", "sh", "-ec", NAMESPACE]);
    let output = command
        .arg(env::current_exe().unwrap())
        .arg(thread::current().name().unwrap())
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

/// How a barrier goes on ranks that have these names for the master.
fn meet(masters: &[&str], seconds: u64) -> Vec<Result<()>> {
    let mut options = Options::default();
    options.setup_timeout = Duration::from_secs(seconds);
    in_parallel(masters.iter().enumerate(), |(rank, &master)| {
        Communicator::join(&Launch::new(rank, masters.len(), master, 29500), &options)?.barrier()
    })
}

#[test]
#[ignore = "needs namespaces and iproute2"]
fn a_name_that_resolves_late_is_awaited() {
    in_namespace(|| {
        let job = thread::spawn(|| meet(&["master"; 3], 60));
        thread::sleep(Duration::from_secs(1));
        fs::write("/etc/hosts", "10.9.0.1 master\n").unwrap();
        job.join().unwrap().into_iter().for_each(Result::unwrap);
    });
}

#[test]
#[ignore = "needs namespaces and iproute2"]
fn a_name_may_give_each_rank_another_address_of_either_family() {
    in_namespace(|| {
        let hosts = "10.9.0.1 one\n10.9.0.2 two\n127.0.1.1 own\nfd09::1 both six\n10.9.0.1 both\n";
        fs::write("/etc/hosts", hosts).unwrap();
        for masters in [
            ["one", "two", "two"],
            ["own", "own", "two"],
            ["both"; 3],
            ["six", "one", "both"],
            ["both", "both", "six"],
        ] {
            meet(&masters, 60)
                .into_iter()
                .for_each(|it| it.unwrap_or_else(|error| panic!("{masters:?}: {error}")));
        }
    });
}

#[test]
#[ignore = "needs namespaces and iproute2"]
fn a_rank_0_that_listens_on_localhost_only_is_named_as_the_cause() {
    in_namespace(|| {
        for outcome in meet(&["localhost", "10.9.0.1"], 1) {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("MASTER_ADDR") && error.contains("localhost"), "{error}");
        }
    });
}
