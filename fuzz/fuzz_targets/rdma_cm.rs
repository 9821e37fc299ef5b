//! Any bytes decode as an rdma_cm message without a panic, and a session survives any of them.
#![no_main]

// The protocol is private to its crate, so its source is compiled here too.
#[path = "../../metaroce-verbs/capi/src/cm/protocol/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the library uses the rest")]
mod protocol;

use std::time::{Duration, Instant};

use metaroce_verbs::{Endpoint, Mtu, Psn, QpNum};
use protocol::{Body, Key, MAX_MESSAGE, Message, Notice, Offer, Params, Reason, Session, Side};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    round_trip(bytes);
    round_trip(&[b"MRCM\x01\0tokentok", bytes].concat());
    // A whole offer is hard to guess, so change a good one too.
    let from = Key { token: 1, side: Side::Active };
    let mut request = Message { from, body: Body::Request(offer(false)) }.encode();
    for &[place, value] in bytes.as_chunks().0 {
        let place = usize::from(place) % request.len();
        request[place] = value;
    }
    round_trip(&request);
    [Side::Active, Side::Passive].into_iter().for_each(|side| converse(side, bytes));
});

fn offer(datagram: bool) -> Offer {
    let endpoint = Endpoint::new(QpNum(16), Psn(7), 2880, vec![[127, 0, 0, 1].into()]);
    let (mtu, params, private_data) = (Mtu::Mtu1024, Params::default(), b"hello".to_vec());
    Offer { endpoint, port: 7471, datagram, mtu, params, private_data }
}

fn round_trip(bytes: &[u8]) {
    if let Some(message) = Message::decode(bytes) {
        let again = message.encode();
        assert!(again.len() <= MAX_MESSAGE);
        assert_eq!(Message::decode(&again), Some(message));
    }
}

/// Each byte is a message from the peer, a call from the application, or time.
#[allow(clippy::disallowed_methods, reason = "an `Instant` has no other origin")]
fn converse(side: Side, steps: &[u8]) {
    let (mut now, is_active) = (Instant::now(), side == Side::Active);
    let mut session =
        if is_active { Session::active(now, offer(false)) } else { Session::passive(now) };
    let mut notices = Vec::new();
    for &step in steps {
        let (kind, flag) = (step % 16, step >= 0x80);
        let reason = if flag { Reason::NO_LISTENER } else { Reason::CONSUMER };
        let offered = if is_active { Body::Reply } else { Body::Request };
        let bodies = [Body::Wait, Body::Ready, Body::Close, Body::Gone];
        match kind {
            0..4 => notices.extend(session.receive(now, bodies[usize::from(kind)].clone())),
            4 | 5 => notices.extend(session.receive(now, offered(offer(flag)))),
            6 => notices.extend(session.receive(now, Body::Reject(reason, Vec::new()))),
            7 if flag => notices.extend(session.seems_refused(now)),
            7 => notices.extend(session.refused(now)),
            8 | 9 => session.accept(now, (!is_active).then(|| offer(flag))),
            10 => session.close(now, &[]),
            _ => {
                now += Duration::from_millis(1 << (step >> 4));
                notices.extend(session.expire(now));
            }
        }
        session.transmit(now);
        assert_eq!(session.transmit(now), None, "one cause draws one message");
    }
    // With the peer silent from now on, it must end, in a bounded number of steps.
    let ends = (0..64).any(|_| {
        now = now.max(session.deadline());
        session.is_forgotten(now) || {
            notices.extend(session.expire(now));
            session.transmit(now);
            false
        }
    });
    assert!(ends, "{session:?} never ends");
    // The application hears of each stage at most once, and in order.
    let stage = |notice: &Notice| !matches!(notice, Notice::Replied(_) | Notice::Established);
    assert!(notices.iter().map(stage).is_sorted_by(|a, b| a < b), "{notices:?}");
}
