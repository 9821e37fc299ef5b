//! Random programs whose futures are dropped at random points, on a network that loses packets.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use metaroce_verbs::net::Error;
use metaroce_verbs::{Bytes, Mr};
use proptest::collection::vec;
use proptest::prelude::*;

use super::relayed::relayed;
use super::*;
use crate::relay::Fate;

/// When a future is dropped, unless it has ended.
#[derive(Clone, Copy, Debug)]
enum Cancel {
    Never,
    AfterPolls(u8),
    AfterMillis(u64),
}

impl Cancel {
    async fn apply<T>(self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        match self {
            Self::Never => Some(future.await),
            Self::AfterMillis(time) => {
                tokio::time::timeout(Duration::from_millis(time), future).await.ok()
            }
            Self::AfterPolls(polls) => {
                for _ in 0..polls {
                    let poll = poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await;
                    if let Poll::Ready(output) = poll {
                        return Some(output);
                    }
                    tokio::task::yield_now().await;
                }
                None
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Request {
    Read(usize),
    StaleRead(usize),
    Write(usize),
    StaleWrite(usize),
    Add,
}

/// What one end does, in three tasks and more at once.
#[derive(Clone, Debug)]
struct Program {
    sends: Vec<(usize, Cancel)>,
    receives: Vec<Cancel>,
    requests: Vec<(Request, Cancel)>,
}

const LONGEST: usize = 4_300_000;

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![20 => 8..17_000_usize, 6 => 16_000..200_000_usize, 1 => 1_000_000..LONGEST]
}

fn cancel() -> impl Strategy<Value = Cancel> {
    let (polls, millis) = ((1..4_u8).prop_map(Cancel::AfterPolls), 0..8_u64);
    prop_oneof![Just(Cancel::Never), polls, millis.prop_map(Cancel::AfterMillis)]
}

fn program() -> impl Strategy<Value = Program> {
    use Request::*;
    let request = (0..5_usize, size()).prop_map(|(kind, len)| {
        [Read(len), StaleRead(len), Write(len), StaleWrite(len), Add][kind]
    });
    (vec((size(), cancel()), 0..40), vec(cancel(), 1..10), vec((request, cancel()), 0..20))
        .prop_map(|(sends, receives, requests)| Program { sends, receives, requests })
}

/// Returns the messages that were accepted, and those that were received.
async fn exchange(end: &Connection, program: &Program, seed: u64) -> (Vec<Bytes>, Vec<Bytes>) {
    let (mut accepted, mut received) = (Vec::new(), Vec::new());
    let sending = async {
        for (number, &(len, cancel)) in (seed..).zip(&program.sends) {
            let message = pattern(len, number);
            let sent = cancel.apply(end.send(message.clone())).await;
            accepted.extend(sent.map(|sent| sent.map(|()| message).unwrap()));
        }
        end.finish();
    };
    let receiving = async {
        for cancel in program.receives.iter().cycle() {
            match cancel.apply(end.recv()).await.map(Result::unwrap) {
                Some(Some(message)) => received.push(message),
                Some(None) => break,
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    };
    tokio::join!(sending, receiving);
    (accepted, received)
}

/// Makes a request on a region of its own at `peer`. Returns what must hold once all has ended.
async fn request(
    (end, peer): (Connection, Connection),
    (request, cancel): (Request, Cancel),
) -> Box<dyn FnOnce() + Send> {
    let stale = region(peer.pd(), 8).remote();
    let is_whole_or_untouched = |mr: Mr, after: Bytes, ended: bool| {
        let now = contents(&mr);
        assert!(now == after || !ended && now.iter().all(|&byte| byte == 0));
    };
    match request {
        Request::Read(len) => {
            let mr = peer.pd().reg_bytes(pattern(len, 7)).unwrap();
            let got = cancel.apply(end.read(mr.remote(), len)).await;
            assert!(got.is_none_or(|got| got.unwrap() == pattern(len, 7)));
        }
        Request::StaleRead(len) => {
            let got = cancel.apply(end.read(stale, len)).await;
            assert!(got.is_none_or(|got| got == Err(Error::Refused)));
        }
        Request::StaleWrite(len) => {
            let got = cancel.apply(end.write(stale, vec![1; len])).await;
            assert!(got.is_none_or(|got| got == Err(Error::Refused)));
        }
        Request::Write(len) => {
            let (mr, data) = (region(peer.pd(), len), pattern(len, 8));
            let ended =
                cancel.apply(end.write(mr.remote(), data.clone())).await.map(Result::unwrap);
            return Box::new(move || is_whole_or_untouched(mr, data, ended.is_some()));
        }
        Request::Add => {
            let (mr, once) = (region(peer.pd(), 8), Bytes::from(5_u64.to_ne_bytes().to_vec()));
            let found = cancel.apply(end.fetch_add(mr.remote(), 5)).await.map(Result::unwrap);
            assert_eq!(found.unwrap_or(0), 0);
            return Box::new(move || is_whole_or_untouched(mr, once, found.is_some()));
        }
    }
    Box::new(|| ())
}

async fn play(programs: [Program; 2], loss: f64, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let judge = move |_: &[u8]| if random.f64() < loss { Fate::Lose } else { Fate::Pass };
    let (a, b, _relay) = relayed(judge).await;
    let tasks = [(&a, &b, &programs[0]), (&b, &a, &programs[1])].map(|(end, peer, program)| {
        let start = |&step| request((end.clone(), peer.clone()), step);
        tokio::task::JoinSet::from_iter(program.requests.iter().map(start))
    });
    let ((a_sent, a_got), (b_sent, b_got)) =
        tokio::join!(exchange(&a, &programs[0], 0), exchange(&b, &programs[1], 1000));
    assert!(a_sent == b_got && b_sent == a_got, "a message was lost, doubled or changed");
    let [ours, theirs] = tasks;
    let (checks, _) = tokio::join!(ours.join_all(), theirs.join_all());
    // The end that closes sees its cancelled requests through. The other's may be cut short.
    assert_eq!((a.close().await, b.close().await), (Ok(()), Ok(())));
    checks.into_iter().for_each(|check| check());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn cancelled_futures_under_loss_lose_double_and_change_nothing(
        programs in [program(), program()],
        loss in 0.01..0.1,
        seed: u64,
    ) {
        run(play(programs, loss, seed));
    }
}
