//! `metaroce keygen`, and what the other subcommands do with a key or a key log.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Output;

use metaroce::psp::packet::{Spi, TrafficKey, framed};
use serde_json::Value;
use tempfile::TempDir;

use crate::captures::{RAW, ip, pcap, send};
use crate::metaroce;
use crate::processes::assert_fails;

fn keygen(folder: &TempDir) -> PathBuf {
    let path = folder.path().join("job.key");
    let output = metaroce().arg("keygen").arg(&path).output().unwrap();
    let key = fs::read_to_string(&path).unwrap();
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stdout).contains(key.trim())
    );
    path
}

fn with_key(key: &Path, args: &[&str]) -> Output {
    metaroce().env("METAROCE_KEY_FILE", key).args(args).output().unwrap()
}

/// `packet` as a device with a key sends it.
pub(crate) fn sealed(iv: u64, packet: &[u8]) -> Vec<u8> {
    let mut sealed = framed(&packet[..packet.len() - 4]);
    TrafficKey::new(Spi(0xabc), &[0x11; 16]).seal(iv, &mut sealed);
    sealed
}

#[test]
fn a_new_key_protects_a_device_and_is_never_replaced() {
    let folder = TempDir::new().unwrap();
    let key = keygen(&folder);
    assert_fails(&metaroce().arg("keygen").arg(&key).output().unwrap(), 1, "exists");

    let log = folder.path().join("log");
    let mut doctor = metaroce();
    doctor.args(["doctor", "--planes", "127.0.0.1", "--json"]).env("METAROCE_KEY_FILE", &key);
    let output = doctor.env("METAROCE_KEYLOG", &log).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let status = |check: &str| {
        let mut findings = report["findings"].as_array().unwrap().iter();
        findings.find(|finding| finding["check"] == check).unwrap()["status"].clone()
    };
    assert_eq!(["key", "protection", "transfer"].map(status), ["warning", "ok", "ok"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning: METAROCE_KEYLOG"));
    let lines = fs::read_to_string(&log).unwrap();
    assert!(
        lines.lines().count() >= 4 && lines.lines().all(|it| TrafficKey::from_log(it).is_some())
    );
    assert_eq!(fs::metadata(&log).unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn nothing_starts_with_a_key_file_that_others_can_read() {
    let folder = TempDir::new().unwrap();
    let key = keygen(&folder);
    fs::set_permissions(&key, fs::Permissions::from_mode(0o644)).unwrap();
    for args in [&["ping", "127.0.0.1"][..], &["run", "true"], &["perf", "run", "127.0.0.1:1"]] {
        assert_fails(&with_key(&key, args), 2, "chmod 600");
    }
}

#[test]
fn check_opens_a_capture_with_the_key_log() {
    let folder = TempDir::new().unwrap();
    let (file, log) = (folder.path().join("pcap"), folder.path().join("log"));
    let train: Vec<_> = (0..3).flat_map(|n| sealed(n.into(), &send(n))).collect();
    let (mut reserved_bits, mut altered) = (send(3), sealed(4, &send(4)));
    (reserved_bits[1], altered[40]) = (0xff, !altered[40]);
    let datagrams = [b"MRKX hello".to_vec(), train, sealed(3, &reserved_bits), altered];
    fs::write(&file, pcap(RAW, &datagrams.map(|it| ip(false, 2766, &it)), 1 << 16)).unwrap();
    let check = |keys: &str| {
        fs::write(&log, keys).unwrap();
        let mut command = metaroce();
        command.env("METAROCE_KEYLOG", &log).args(["check", "--json"]).arg(&file).output().unwrap()
    };
    let counts = |output: &Output| {
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let keys = ["packets", "violations", "opened", "without_key", "bad_icv", "handshakes"];
        keys.map(|key| report[key].as_u64().unwrap())
    };
    assert_eq!(counts(&check(&format!("00000abc {}\n", "11".repeat(16)))), [4, 1, 4, 0, 1, 1]);
    assert_eq!(counts(&check("")), [0, 0, 0, 5, 0, 1]);
    assert_fails(&check(""), 1, "the key log has none of their keys");
    assert_fails(&metaroce().arg("check").arg(&file).output().unwrap(), 1, "name the log");
    assert_fails(&check("\nnonsense"), 1, "line 2");
}
