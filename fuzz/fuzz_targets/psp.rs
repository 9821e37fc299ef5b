//! Nothing from somebody without the key makes a panic, opens, or draws more bytes than it brought.
#![no_main]

use std::net::SocketAddr;
use std::time::Duration;

use metaroce::proto::Time;
use metaroce::psp::packet::{TrafficKey, framed};
use metaroce::psp::{
    Expects, Guard, Keys, Mismatches, Opened, Path, Purpose, Source, Stream, StreamHello, Way, note,
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let keys = Keys::parse(&[b'a'; 64]).unwrap().changing_after(4);
    match input.split_first() {
        Some((0, rest)) => parse(&keys, rest),
        Some((1, rest)) => stream(&keys, rest),
        Some((_, rest)) => converse(&keys, rest),
        None => {}
    }
});

fn addr(end: usize) -> SocketAddr {
    ([10, 0, 0, end as u8], 2766).into()
}

fn parse(keys: &Keys, bytes: &[u8]) {
    let _ = Keys::parse(bytes);
    let _ = TrafficKey::from_log(&String::from_utf8_lossy(bytes));
    let _ = Stream::message_len(bytes);
    assert!(note::open(Some(keys), "name", bytes).is_err());
    let (accepted, answer) = Stream::accept(Some(keys), Purpose::SetUp, bytes);
    assert!(accepted.is_err() && answer.len() <= bytes.len());
    let refusal = Mismatches::default().turn_away(Time::ZERO, 0, addr(0), bytes);
    assert!(refusal.is_none_or(|refusal| refusal.bytes.len() <= bytes.len()));
    let mut guard = Guard::new(keys.clone(), Purpose::Packets, vec![addr(0)]);
    assert!(!matches!(guard.open(Time::ZERO, 0, addr(1), &mut bytes.to_vec()), Opened::Packet(..)));
    assert!(guard.poll_transmit().is_none_or(|answer| answer.bytes.len() <= bytes.len()));
}

/// `mask` is laid over a response, and then over a record.
fn stream(keys: &Keys, mask: &[u8]) {
    let masked = |bytes: &[u8]| -> Vec<u8> {
        bytes.iter().zip(mask.iter().chain([0].iter().cycle())).map(|(a, b)| a ^ b).collect()
    };
    for alter_response in [true, false] {
        let (waiting, hello) = StreamHello::new(keys, Purpose::SetUp).unwrap();
        let (server, response) = Stream::accept(Some(keys), Purpose::SetUp, &hello);
        let came = if alter_response { masked(&response) } else { response.clone() };
        let client = waiting.finish(&came);
        assert_eq!(client.is_ok(), came == response);
        if let Ok(mut client) = client {
            let record = client.seal(b"contents").unwrap().split_off(Stream::LENGTH_LEN);
            let opened = server.unwrap().open(&mut masked(&record)).is_some();
            assert_eq!(opened, masked(&record) == record);
        }
    }
}

/// Two guards, between which the input passes, repeats, alters and misdirects whatever it likes.
fn converse(keys: &Keys, steps: &[u8]) {
    let guard = |end| Guard::new(keys.clone(), Purpose::Packets, vec![addr(end)]);
    let (mut guards, mut now) = ([guard(0), guard(1)], Time::ZERO);
    // All that was ever sent, and for each numbered packet who may yet be given it.
    let (mut capture, mut due) = (Vec::<Vec<u8>>::new(), Vec::new());
    for &[step, which, place] in steps.as_chunks().0.iter().take(64) {
        let end = usize::from(step & 1);
        match step >> 1 & 7 {
            0 | 1 => {
                let path = Path::new(0, addr(1 - end));
                let way = Way { path, source: Source::Listener, tos: 0 };
                let mut packet = framed(&[due.len() as u8]);
                due.push(Some(1 - end));
                if guards[end].seal(now, way, Expects::Answer, packet.len(), &mut packet) {
                    capture.push(packet);
                }
            }
            2 => {
                now = now + Duration::from_millis(1 << (which % 18));
                guards[end].handle_timeout(now);
            }
            3 if which == 0 => guards[end] = guard(end),
            kind => {
                let Some(mut datagram) = capture.iter().nth_back(usize::from(which % 16)).cloned()
                else {
                    continue;
                };
                let at = usize::from(place) % datagram.len();
                match kind {
                    3 => datagram.truncate(at),
                    4 => datagram[at] ^= 1 << (step >> 5),
                    _ => {}
                }
                let from = addr(if step & 0x10 == 0 { 1 - end } else { usize::from(place % 3) });
                if let Opened::Packet(_, contents) = guards[end].open(now, 0, from, &mut datagram) {
                    assert!(kind > 4, "an altered packet opened");
                    let receiver = due[usize::from(contents[0])].take();
                    assert_eq!(receiver, Some(end), "a packet came twice, or back to its sender");
                }
            }
        }
        capture.extend(std::iter::from_fn(|| guards[end].poll_transmit()).map(|it| it.bytes));
    }
    // Left alone, each forgets everything in a bounded number of steps.
    for guard in &mut guards {
        let ends =
            (0..200).any(|_| guard.next_deadline().map(|at| guard.handle_timeout(at)).is_none());
        assert!(ends, "{guard:?} never falls idle");
    }
}
