//! Two sessions over a lossy wire, in virtual time.

use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use metaroce_verbs::{Endpoint, Mtu, Psn, QpNum};

use super::session::SILENCE_LIMIT;
use super::*;

const STEP: Duration = Duration::from_millis(10);
const ACTIVE: usize = 0;
const PASSIVE: usize = 1;

/// The largest offer there is.
fn offer() -> Offer {
    let planes = vec![Ipv6Addr::LOCALHOST.into(); 16];
    Offer {
        endpoint: Endpoint::new(QpNum(7), Psn(9), 4000, planes),
        port: 7471,
        datagram: false,
        mtu: Mtu::Mtu1024,
        params: Params { responder_resources: 1, initiator_depth: 2, ..Params::default() },
        private_data: vec![0xab; 255],
    }
}

struct Wire {
    now: Instant,
    ends: [Session; 2],
    notices: [Vec<Notice>; 2],
    loss: f64,
    rng: fastrand::Rng,
}

impl Wire {
    /// The request has arrived.
    fn new(seed: u64, loss: f64) -> Self {
        println!("seed {seed}");
        let now = Instant::now();
        let ends = [Session::active(now, offer()), Session::passive(now)];
        Self { now, ends, notices: Default::default(), loss, rng: fastrand::Rng::with_seed(seed) }
    }

    fn established(seed: u64, loss: f64) -> Self {
        let mut wire = Self::new(seed, loss);
        wire.ends[PASSIVE].accept(wire.now, Some(offer()));
        assert_eq!(wire.run(SILENCE_LIMIT), [vec![Notice::Replied(offer())], vec![]]);
        wire.ends[ACTIVE].accept(wire.now, None);
        assert_eq!(wire.run(SILENCE_LIMIT), [vec![], vec![Notice::Established]]);
        wire
    }

    fn run(&mut self, time: Duration) -> [Vec<Notice>; 2] {
        for _ in 0..time.as_millis() / STEP.as_millis() {
            self.now += STEP;
            for (from, to) in [(ACTIVE, PASSIVE), (PASSIVE, ACTIVE)] {
                self.notices[from].extend(self.ends[from].expire(self.now));
                let sent = self.ends[from].transmit(self.now);
                if let Some(body) = sent.filter(|_| self.rng.f64() >= self.loss) {
                    self.notices[to].extend(self.ends[to].receive(self.now, body));
                }
            }
        }
        std::mem::take(&mut self.notices)
    }
}

#[test]
fn a_connection_lives_and_closes_under_loss_with_each_event_once() {
    for seed in 0..50 {
        let mut wire = Wire::established(seed, 0.2);
        assert_eq!(wire.run(3 * SILENCE_LIMIT), [vec![], vec![]]);
        for closer in [&[ACTIVE][..], &[PASSIVE], &[ACTIVE, PASSIVE]][seed as usize % 3] {
            wire.ends[*closer].close(wire.now, &[]);
        }
        assert_eq!(wire.run(2 * SILENCE_LIMIT), [[Notice::Disconnected], [Notice::Disconnected]]);
        assert!(wire.ends.iter().all(|end| end.is_forgotten(wire.now)));
    }
}

#[test]
fn a_slow_rejection_arrives_with_its_data() {
    for seed in 0..50 {
        let mut wire = Wire::new(seed, 0.2);
        assert_eq!(wire.run(3 * SILENCE_LIMIT), [vec![], vec![]]);
        wire.ends[PASSIVE].close(wire.now, b"no");
        let rejected = Notice::Rejected(Reason::CONSUMER, b"no".to_vec());
        assert_eq!(wire.run(SILENCE_LIMIT), [vec![rejected], vec![]]);
    }
}

#[test]
fn silence_ends_a_connection_and_an_attempt_in_bounded_time() {
    let mut wire = Wire::established(0, 0.0);
    wire.loss = 1.0;
    assert_eq!(wire.run(SILENCE_LIMIT), [[Notice::Disconnected], [Notice::Disconnected]]);
    assert_eq!(
        Wire::new(0, 1.0).run(SILENCE_LIMIT),
        [[Notice::Unreachable], [Notice::Unreachable]]
    );
}

#[test]
fn a_request_waits_briefly_for_its_listener() {
    let now = Instant::now();
    let mut session = Session::active(now, offer());
    assert_eq!(session.refused(now), []);
    assert_eq!(
        session.refused(now + SILENCE_LIMIT / 2),
        [Notice::Rejected(Reason::NO_LISTENER, vec![])]
    );
}

#[test]
fn a_close_that_overtakes_ready_still_establishes() {
    let now = Instant::now();
    let mut session = Session::passive(now);
    session.accept(now, Some(offer()));
    assert_eq!(session.receive(now, Body::Close), [Notice::Established, Notice::Disconnected]);
    assert_eq!(session.receive(now, Body::Ready), []);
}

#[test]
fn messages_survive_encoding_and_damage_never_panics() {
    let active = Key { token: 0x0123_4567_89ab_cdef, side: Side::Active };
    let reject = Body::Reject(Reason::CONSUMER, vec![1; 255]);
    let bodies = [Body::Request(offer()), Body::Wait, Body::Ready, reject, Body::Close, Body::Gone];
    let reply = Message { from: active.other_end(), body: Body::Reply(offer()) };
    for message in bodies.map(|body| Message { from: active, body }).into_iter().chain([reply]) {
        let bytes = message.encode();
        assert!(bytes.len() <= MAX_MESSAGE);
        assert_eq!(Message::decode(&bytes).as_ref(), Some(&message));
        for place in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[place] ^= 0xff;
            assert_ne!(Message::decode(&bytes[..place]).as_ref(), Some(&message));
            assert_ne!(Message::decode(&damaged).as_ref(), Some(&message));
        }
    }
}

#[test]
fn an_unproven_refusal_ends_a_connection_only_if_silence_follows() {
    for peer_speaks in [true, false] {
        let Wire { mut now, ends: [mut end, _], .. } = Wire::established(1, 0.0);
        end.wait_for_ever();
        assert_eq!(end.seems_refused(now), []);
        if peer_speaks {
            end.receive(now, Body::Ready);
        }
        now += 2 * SILENCE_LIMIT;
        assert_eq!(end.expire(now) == [Notice::Disconnected], !peer_speaks);
    }
}
