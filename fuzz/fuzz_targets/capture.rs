//! No file, and no sequence of packets, makes the capture reader or the checker panic.
#![no_main]

use std::net::SocketAddr;
use std::time::Duration;

use metaroce::wire::mcrc;
use metaroce_check::{Checker, Observed, Options, capture};

/// A little-endian pcap header, less its link type.
const PCAP: [u32; 5] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 0xffff];
/// A little-endian pcapng section with one Ethernet interface.
const PCAPNG: [u32; 12] = [0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28, 1, 20, 1, 0, 20];
const LINK_TYPES: [u32; 4] = [1, 101, 113, 276];

// The first byte picks how much valid framing surrounds the rest, so that every layer is reached.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&mode, rest)) = input.split_first() else {
        return;
    };
    let mut checker = Checker::new(Options {
        complete: mode & 0x80 != 0,
        final_marks: true,
        ..Options::default()
    });
    let len = rest.len() as u32;
    let link = LINK_TYPES[usize::from(mode >> 2 & 3)];
    match mode & 3 {
        0 => read(&mut checker, &[], rest),
        1 => read(&mut checker, &PCAPNG, rest),
        2 => read(&mut checker, &[&PCAP[..], &[link, 0, 0, len, len]].concat(), rest),
        _ => converse(&mut checker, rest),
    }
    let report = checker.report();
    assert_eq!(report.violations, report.by_rule.values().sum());
});

fn read(checker: &mut Checker, framing: &[u32], rest: &[u8]) {
    let mut file: Vec<u8> = framing.iter().flat_map(|word| word.to_le_bytes()).collect();
    file.extend(rest);
    let _ = capture::Unsealer::from_log(rest);
    let log = format!("00000000 {}", "00".repeat(16));
    let mut unsealer = capture::Unsealer::from_log(log.as_bytes()).unwrap();
    let _ = capture::check_sealed(&file[..], 0..=u16::MAX, &mut unsealer, checker);
}

/// Each packet follows a byte that holds its direction and its length, and gets a good mCRC.
fn converse(checker: &mut Checker, mut rest: &[u8]) {
    let ends = [1, 2].map(|host| SocketAddr::from(([0xfd00, 0, 0, 0, 0, 0, 0, host], 2766)));
    while let Some((&lead, tail)) = rest.split_first()
        && let Some((packet, tail)) = tail.split_at_checked(usize::from(lead >> 1))
    {
        let from = usize::from(lead & 1);
        let sealed = [packet, &mcrc(packet)].concat();
        let seen = Observed::new(ends[from], ends[1 - from], &sealed);
        checker.observe(Observed {
            hop_limit: packet.last().copied(),
            ..seen.at(Duration::from_micros(lead.into()))
        });
        rest = tail;
    }
}
