//! `metaroce check`.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{self, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io};

use serde_json::{Value, json};

use crate::captures::*;
use crate::metaroce;

const WHOLE: usize = 1 << 16;
const PORT: u16 = 2766;

/// Runs the command on a file that holds `capture`.
fn run(
    capture: &[u8],
    configure: impl FnOnce(&mut process::Command) -> &mut process::Command,
) -> Output {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let name = format!("check-{}-{}.pcap", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, capture).unwrap();
    let output = configure(metaroce().arg("check").arg(&path)).output().unwrap();
    fs::remove_file(path).unwrap();
    output
}

/// Asserts the exit status and the given keys of the JSON, and returns all of it.
#[track_caller]
fn expect(capture: &[u8], args: &[&str], status: i32, keys: Value) -> Value {
    let output = run(capture, |command| command.arg("--json").args(args));
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(status), "{found:#}");
    assert_eq!(text(&output.stderr).lines().count(), status as usize);
    for (key, value) in keys.as_object().unwrap() {
        assert_eq!(&found[key], value, "{key} in {found:#}");
    }
    found
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

fn raw(payloads: &[Vec<u8>]) -> Vec<u8> {
    pcap(RAW, &Vec::from_iter(payloads.iter().map(|payload| ip(false, PORT, payload))), WHOLE)
}

fn damaged(mut packet: Vec<u8>) -> Vec<u8> {
    packet[40] ^= 1;
    packet
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(bytes, Default::default()).read_to_end(&mut packed).unwrap();
    packed
}

#[test]
fn reads_a_gzipped_capture_and_reports_one_that_is_cut_off() {
    let capture = gzipped(&raw(&Vec::from_iter((0..100).map(send))));
    expect(&capture, &[], 0, json!({"packets": 100}));
    let found = expect(&capture[..capture.len() - 20], &[], 1, json!({"violations": 0}));
    assert!(found["error"].as_str().unwrap().contains("cut off"), "{found}");
    let twice = run(&gzipped(&capture), |command| command);
    assert!(text(&twice.stderr).contains("not a pcap"), "{twice:?}");
}

#[test]
fn reads_standard_input() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(&raw(&[send(0), send(1)])).unwrap();
    drop(writer);
    let output = metaroce().args(["check", "-", "--json"]).stdin(reader).output().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["packets"], 2);
}

#[test]
fn reads_frames_that_end_in_their_fcs() {
    /// The flag, and a length of two 16-bit words.
    const WITH_FCS: u32 = 0x2400_0000;
    let frames = [[frame(ETHERNET, &[], &ip(false, PORT, &send(0))), vec![0xfc; 4]].concat()];
    for capture in [pcap(ETHERNET | WITH_FCS, &frames, WHOLE), pcapng(ETHERNET, &frames, WHOLE)] {
        expect(&capture, &[], 0, json!({"packets": 1, "unknown_link": 0}));
    }
}

#[test]
fn reads_every_format_link_and_ip_version() {
    let links = [
        (ETHERNET, &[][..]),
        (ETHERNET, &[0x8100]),
        (ETHERNET, &[0x88a8, 0x8100]),
        (COOKED, &[]),
        (COOKED_V2, &[]),
        (RAW, &[]),
    ];
    for (link, vlans) in links {
        let frames = [(false, PORT, 0), (true, 2893, 1), (false, 2894, 2)]
            .map(|(v6, port, number)| frame(link, vlans, &ip(v6, port, &send(number))));
        for format in [pcap, pcapng] {
            expect(
                &format(link, &frames, WHOLE),
                &[],
                0,
                json!({"packets": 2, "violations": 0, "other": 1}),
            );
        }
    }
}

#[test]
fn a_violation_is_located_and_fails_the_run() {
    let capture = raw(&[send(0), damaged(send(1))]);
    let found =
        expect(&capture, &[], 1, json!({"packets": 2, "violations": 1, "by_rule": {"Mcrc": 1}}));
    let detail = &found["details"][0];
    assert_eq!(json!([detail["frame"], detail["section"], detail["time"]]), json!([2, "4.1", 1.5]));
    let output = run(&capture, |command| command);
    assert!(text(&output.stdout).contains("#2 10.0.0.1:50000 > 10.0.0.2:2766: Mcrc (4.1)"));
    assert!(text(&output.stderr).ends_with("has 1 violation\n"));
}

#[test]
fn ports_can_be_chosen_and_finding_nothing_is_no_success() {
    let capture = pcap(RAW, &[ip(false, 9000, &send(0)), ip(false, 9001, &send(1))], WHOLE);
    expect(&capture, &[], 1, json!({"packets": 0, "violations": 0}));
    expect(&capture, &["--port", "9000"], 0, json!({"packets": 1}));
    expect(&capture, &["--port", "9000-9001"], 0, json!({"packets": 2}));
}

#[test]
fn merged_trains_are_split() {
    let trains = [[send(0), send(1), ack()].concat(), [send(2), send(3)].concat()];
    expect(&raw(&trains), &[], 0, json!({"packets": 5, "merged": 2}));
    for train in [[damaged(send(0)), send(1), send(2)], [send(0), damaged(send(1)), send(2)]] {
        expect(&raw(&[train.concat()]), &[], 1, json!({"packets": 3, "by_rule": {"Mcrc": 1}}));
    }
}

#[test]
fn partial_packets_are_counted_not_judged() {
    let mut first_fragment = ip(false, PORT, &ack());
    first_fragment[6] = 0x20;
    let frames = [
        ip(false, PORT, &ack()),
        ip(false, PORT, &send(0)),
        ip(true, PORT, &send(1)),
        first_fragment,
    ];
    for format in [pcap, pcapng] {
        expect(
            &format(RAW, &frames, 96),
            &[],
            0,
            json!({"packets": 1, "truncated": 2, "fragmented": 1}),
        );
        expect(&format(RAW, &frames, 22), &[], 1, json!({"truncated": 4, "violations": 0}));
        expect(&format(147, &frames, WHOLE), &[], 1, json!({"unknown_link": 4}));
    }
}

#[test]
fn an_offloaded_checksum_is_unchecked_and_a_wrong_one_is_not() {
    // The pseudo-header: both addresses, protocol 17 and the UDP length.
    let offloaded = 0x0a00 + 1 + 0x0a00 + 2 + 17 + 44;
    for (checksum, violations, unchecked) in [(0u16, 0, false), (offloaded, 0, true), (1, 1, false)]
    {
        let mut packet = ip(false, PORT, &ack());
        packet[26..28].copy_from_slice(&checksum.to_be_bytes());
        let found = expect(
            &pcap(RAW, &[packet], WHOLE),
            &[],
            violations,
            json!({"violations": violations}),
        );
        let rules = found["unchecked"].as_array().unwrap();
        assert_eq!(rules.iter().any(|entry| entry["rule"] == "UdpChecksum"), unchecked);
    }
}

#[test]
fn a_broken_file_is_reported_as_far_as_it_goes() {
    let frames = [0, 1].map(|number| ip(false, PORT, &send(number)));
    for format in [pcap, pcapng] {
        let (whole, second) = (format(RAW, &frames, WHOLE), format(RAW, &frames[..1], WHOLE).len());
        let mut garbled = whole.clone();
        garbled[second + 4..second + 12].fill(0x7f);
        for broken in [&whole[..whole.len() - 10], &garbled] {
            let found = expect(broken, &[], 1, json!({"packets": 1, "violations": 0}));
            assert!(found["error"].as_str().unwrap().contains("damaged"));
        }
    }
}

#[test]
fn what_cannot_be_read_gets_one_sentence() {
    let missing = metaroce().args(["check", "no-such-capture"]).output().unwrap();
    let of = |bytes| run(bytes, |command| command);
    for (output, why) in [
        (missing, "cannot read no-such-capture"),
        (of(b""), "not a pcap"),
        (of(b"plain text"), "not a pcap"),
        (of(&raw(&[])[..9]), "cut off"),
    ] {
        let stderr = text(&output.stderr);
        assert!(stderr.contains(why) && stderr.lines().count() == 1, "{stderr}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    }
}

#[test]
fn a_closed_output_changes_nothing() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = run(&raw(&[send(0)]), |command| command.stdout(writer));
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), ""));
}
