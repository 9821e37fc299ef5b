//! Any bytes decode as a handshake without a panic, and what decodes survives being encoded again.
#![no_main]

// The format is private to its crate, so its source is compiled here too.
#[path = "../../metaroce-verbs/src/connect/message.rs"]
mod message;

use message::{HEADER_LEN, Header, MAGIC, Message};
use metaroce_verbs::{Bytes, Endpoint, Mtu, Tag, Wiring, limits};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(endpoint) = Endpoint::from_bytes(bytes) {
        assert_eq!(endpoint.to_bytes(), bytes);
    }
    round_trip(bytes);
    // The fields lie behind a header whose length must be right.
    if let Some((&kind, body)) = bytes.split_first() {
        round_trip(&[&MAGIC[..], &[1, kind], &(body.len() as u16).to_be_bytes(), body].concat());
    }
    // A whole offer is hard to guess, so change a good one too.
    let mut offer = good_offer();
    for &[place, value] in bytes.as_chunks().0 {
        let place = usize::from(place) % offer.len();
        offer[place] = value;
    }
    round_trip(&offer);
});

fn good_offer() -> Vec<u8> {
    let endpoint = Endpoint::new(
        metaroce_verbs::QpNum(16),
        metaroce_verbs::Psn(7),
        2880,
        vec![[127, 0, 0, 1].into()],
    );
    let offer = message::Offer {
        endpoint,
        wiring: Wiring::planes(),
        tags: vec![Tag(0), Tag(3)],
        private_data: Bytes::from_static(b"hello"),
        device: Some(u64::MAX),
        planes_are_apart: true,
    };
    Message::Reply(offer, message::Terms { mtu: Mtu::Mtu4096, sends_last: true }).encode()
}

fn decode(bytes: &[u8]) -> Option<Message> {
    let (&header, rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
    let header = Header::decode(header).ok()?;
    Message::decode(header, rest.get(..header.body_len)?).ok()
}

fn round_trip(bytes: &[u8]) {
    if let Some(message) = decode(bytes) {
        assert_eq!(decode(&message.encode()), Some(message));
    }
}
