//! The Wireshark dissector, run by tshark and compared with the codec.

mod samples;

use std::fs;
use std::process::Command;

use metaroce::wire::*;

use self::samples::{Fields, Noise, every_kind, fields, packet, seal};
use crate::captures::{RAW, ip, pcap, send};

const DISSECTOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../wireshark/metaroce.lua");

fn capture_on(port: u16, datagrams: &[Vec<u8>], snap: usize) -> Vec<u8> {
    let frames: Vec<_> = datagrams.iter().map(|datagram| ip(false, port, datagram)).collect();
    pcap(RAW, &frames, snap)
}

fn capture(datagrams: &[Vec<u8>]) -> Vec<u8> {
    capture_on(DEFAULT_UDP_PORT, datagrams, 1 << 16)
}

/// What tshark prints, with no name look-ups and none of the user's plugins or preferences.
fn tshark(capture: &[u8], args: &[&str]) -> String {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("capture.pcap");
    fs::write(&path, capture).unwrap();
    let output = Command::new("tshark")
        .envs(["HOME", "WIRESHARK_CONFIG_DIR"].map(|name| (name, home.path())))
        .args(["-n", "-X", &format!("lua_script:{DISSECTOR}"), "-r"])
        .arg(path)
        .args(args)
        .output()
        .expect("tshark must be installed");
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success() && !errors.contains("Lua"), "{errors}");
    assert_eq!(out.lines().find(|line| line.contains("Lua Error")), None);
    out
}

/// For each frame, the fields of each packet in it.
fn dissect(capture: &[u8], args: &[&str]) -> Vec<Vec<Fields>> {
    let attribute = |line: &str, name| Some(line.split_once(name)?.1.split_once('"')?.0.to_owned());
    let mut frames: Vec<Vec<Fields>> = Vec::new();
    for line in tshark(capture, &[&["-T", "pdml"], args].concat()).lines() {
        if line == "<packet>" {
            frames.push(Vec::new());
        } else if line.contains("<proto name=\"metaroce\"") {
            frames.last_mut().unwrap().push(Fields::new());
        } else if let Some(name) = attribute(line, "<field name=\"metaroce.") {
            let shown = attribute(line, " show=\"").unwrap_or_default();
            let value = match (shown.as_str(), shown.strip_prefix("0x")) {
                (_, Some(hex)) => u64::from_str_radix(hex, 16).unwrap().to_string(),
                ("True" | "False", _) => u8::from(shown == "True").to_string(),
                _ => shown,
            };
            let packet = frames.last_mut().and_then(|frame| frame.last_mut()).unwrap();
            packet.entry(name).or_default().push(value);
        }
    }
    frames
}

#[test]
#[ignore = "needs tshark"]
fn every_field_of_every_opcode_matches_the_codec() {
    let mut datagrams = every_kind();
    let rewritten = datagrams.iter().map(|datagram| decode(datagram).unwrap());
    let rewritten: Vec<_> = rewritten.map(|it| encode(&it.header, it.payload)).collect();
    datagrams.extend(rewritten);
    let frames = dissect(&capture(&datagrams), &[]);
    assert_eq!(frames.len(), datagrams.len());
    for (frame, datagram) in frames.iter().zip(&datagrams) {
        assert_eq!(frame, &[fields(datagram)], "{datagram:02x?}");
    }
}

#[test]
#[ignore = "needs tshark"]
fn trains_are_split() {
    let mut packets: Vec<_> = (0..63).map(send).collect();
    packets.push(packet(Body::Ack(Ack::default()), &[]));
    let mut expected: Vec<_> = packets.iter().map(|packet| fields(packet)).collect();
    expected[0].insert("train".into(), vec!["64".into()]);
    let damage = |index: usize| {
        let mut train = packets.concat();
        train[index * packets[0].len() + 100] ^= 1;
        train
    };
    let nested = seal(&[&send(0)[..], b"more"].concat());
    let frames = dissect(&capture(&[packets.concat(), damage(0), damage(5), nested.clone()]), &[]);
    assert_eq!(frames[0], expected);
    for (frame, damaged) in [(&frames[1], 0), (&frames[2], 5)] {
        let good: Vec<_> = frame.iter().map(|packet| packet["mcrc.good"] == ["1"]).collect();
        assert_eq!(good, (0..64).map(|index| index != damaged).collect::<Vec<_>>());
    }
    assert_eq!(frames[3], [fields(&nested)]);

    let snapped = dissect(&capture_on(DEFAULT_UDP_PORT, &[packets.concat()], 700), &[]);
    assert_eq!(snapped[0][..2], expected[..2]);
    assert!(snapped[0][2].contains_key("expert.snapped"));
}

#[test]
#[ignore = "needs tshark"]
fn what_the_codec_refuses_is_flagged() {
    let mut datagrams = Vec::new();
    for whole in every_kind().iter().take(102) {
        for len in 1..whole.len() - 4 {
            datagrams.extend([whole[..len].to_vec(), seal(&whole[..len])]);
        }
    }
    for (at, byte) in (0..=255).flat_map(|byte| [(0, byte), (2, byte)]) {
        let mut covered = send(0)[..80].to_vec();
        covered[at] = byte;
        datagrams.push(seal(&covered));
    }
    let frames = dissect(&capture(&datagrams), &[]);
    assert_eq!(frames.len(), datagrams.len());
    for (frame, datagram) in frames.iter().zip(&datagrams) {
        let flagged = |name: &str| frame[0].contains_key(&format!("expert.{name}"));
        let agrees = match decode(datagram) {
            // The codec leaves a reliable control header unread.
            Ok(packet) if datagram[0] == 0xde && packet.payload.len() < 8 => flagged("too_short"),
            Ok(_) => *frame == [fields(datagram)],
            Err(DecodeError::TooShort) => flagged("too_short"),
            Err(DecodeError::BadCrc) => flagged("bad_mcrc"),
            Err(DecodeError::ForeignTransport(_)) => flagged("foreign"),
            Err(DecodeError::Version(_)) => flagged("version"),
        };
        assert!(agrees, "{datagram:02x?} is {:?}, not {frame:?}", decode(datagram));
    }
}

#[test]
#[ignore = "needs tshark"]
fn junk_is_never_taken_for_a_packet() {
    let mut noise = Noise::default();
    let mut datagrams: Vec<_> =
        (1..600).map(|len| noise.packet(0xc0 + len as u8 % 32, len)).collect();
    datagrams.extend([vec![0; 65_000], vec![0xd1; 65_000], noise.packet(0xc0, 65_000)]);
    let frames = dissect(&capture(&datagrams), &[]);
    assert_eq!(frames.len(), datagrams.len());
    for frame in frames {
        let [packet] = &frame[..] else { panic!("{frame:?}") };
        assert!(packet.contains_key("expert.bad_mcrc") || packet.contains_key("expert.too_short"));
    }
    assert_eq!(dissect(&capture(&[Vec::new()]), &[]), [[]]);
}

#[test]
#[ignore = "needs tshark"]
fn a_short_snap_length_is_not_blamed_on_the_packet() {
    const IP_AND_UDP: usize = 28;
    const FILE_HEADER: usize = 24;
    let datagrams: Vec<_> = every_kind().into_iter().filter(|it| it.len() > 80).take(240).collect();
    let mut file = capture(&[]);
    for kept in (1..=80).step_by(3) {
        file.extend(&capture_on(DEFAULT_UDP_PORT, &datagrams, IP_AND_UDP + kept)[FILE_HEADER..]);
    }
    let frames = dissect(&file, &[]);
    assert_eq!(frames.len(), 27 * datagrams.len());
    for frame in frames {
        let has = |name| frame[0].contains_key(name);
        assert!(
            has("expert.snapped") && !has("expert.too_short") && !has("mcrc.good"),
            "{frame:?}"
        );
    }
}

#[test]
#[ignore = "needs tshark"]
fn the_info_column_sums_up_and_filters_select() {
    let meth = Meth { fsn: Fsn(7), retransmission: true, pad: 1, ..Meth::default() };
    let op = DataOp::Write(Reth { addr: 0x1000, rkey: Key(5), len: 3 });
    let sack = Ack {
        status: AckStatus::OutOfOrder,
        cumulative: Fsn(9),
        max: Fsn(15),
        delivered: Bits256::from_iter([1, 2, 3, 5]),
        ..Ack::default()
    };
    let file = capture(&[
        packet(Body::Data(Data { meth, op }), b"abc"),
        packet(Body::Ack(sack), &[]),
        [send(1), send(2)].concat(),
    ]);
    let route = "QP=0x123456>0xfedcba98 Flow=2748";
    let sent = |n| format!("Send QP=0x000001>0x000002 Flow=0 FSN={n} Tag=0 MSN=0 POSN={n} Len=256");
    assert_eq!(
        tshark(&file, &["-T", "fields", "-e", "_ws.col.Info"]).lines().collect::<Vec<_>>(),
        [
            format!("Write {route} FSN=7 Tag=0 MSN=0 POSN=0 [R] VA=0x1000 Total=3 Len=3"),
            format!("SACK {route} Cum=9 Max=15 Tag=0 CDMSN=0 Delivered=11-13,15"),
            format!("[2 packets] {} | {}", sent(1), sent(2)),
        ]
    );
    let filter = "metaroce.ack.delivered == 12 || metaroce.fsn == 2";
    assert_eq!(tshark(&file, &["-Y", filter, "-T", "fields", "-e", "frame.number"]), "2\n3\n");
}

#[test]
#[ignore = "needs tshark"]
fn sealed_packets_show_their_psp_headers() {
    let train: Vec<_> = (0..3).flat_map(|n| crate::keys::sealed(7 + n, &send(0))).collect();
    let hello = [&b"MRKX\x01\x01\0\0"[..], &[0; 134]].concat();
    let frames = dissect(&capture(&[train.clone(), hello]), &[]);
    let shown = |name: &str| Vec::from_iter(frames[0].iter().map(|packet| &packet[name][0][..]));
    assert_eq!([shown("psp.spi"), shown("psp.iv")], [["2748"; 3], ["7", "8", "9"]]);
    assert_eq!([shown("psp.version"), shown("psp.next_header")], [["0"; 3], ["253"; 3]]);
    assert_eq!(frames[1][0]["handshake"], ["1"]);
    assert!(frames.iter().flatten().flat_map(Fields::keys).all(|name| !name.contains("expert")));
    let snapped = dissect(&capture_on(DEFAULT_UDP_PORT, &[train], 60), &[]);
    assert_eq!(snapped[0][0]["psp.iv"], ["7"]);
}

#[test]
#[ignore = "needs tshark"]
fn preferences_choose_the_ports_and_the_checking() {
    let frames = [2765, 2766, 2893, 2894, 9000].map(|port| ip(true, port, &send(0)));
    let file = pcap(RAW, &frames, 1 << 16);
    let found = |args| dissect(&file, args).iter().map(Vec::len).collect::<Vec<_>>();
    assert_eq!(found(&[]), [0, 1, 1, 0, 0]);
    assert_eq!(found(&["-o", "metaroce.ports:9000,2893"]), [0, 0, 1, 0, 1]);
    assert_eq!(found(&["-d", "udp.port==9000,metaroce"]), [0, 1, 1, 0, 1]);
    let mut unchecked = fields(&send(0));
    unchecked.remove("mcrc.good");
    assert_eq!(dissect(&file, &["-o", "metaroce.check_mcrc:FALSE"])[1], [unchecked]);
}
