//! Once its queues have grown, the transport allocates nothing: not for a packet, a train, an
//! ack, a retransmission or a message.
//!
//! The count is the whole process's, standby threads included. So this file has only one test.

use std::alloc::System;
use std::time::{Duration, Instant};

use metaroce_pipe::{Pipe, REGION, Verb};
use metaroce_verbs::{Access, BytesMut, Context, Mtu, QpInitAttr, RecvWr};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// How many packets in a row must pass without one allocation.
const STRETCH: u64 = 5000;
/// How many stretches the queues get to reach their depth. Whatever allocates for each packet,
/// train or message does so in all of them.
const ATTEMPTS: usize = 100;

/// The verb, its bytes, and how many are posted at a time.
const WORKS: [(Verb, usize, usize); 7] = [
    (Verb::Write, REGION, 2),
    (Verb::Send, REGION, 2),
    (Verb::Read, REGION, 2),
    (Verb::Write, 64, 100),
    (Verb::Send, 64, 1),
    (Verb::Read, 64, 10),
    (Verb::FetchAdd, 8, 10),
];

/// The fewest allocations in a stretch. `work` says how many packets it sent.
fn fewest_allocations(mut work: impl FnMut() -> u64) -> usize {
    let mut fewest = usize::MAX;
    for _ in 0..ATTEMPTS {
        let (region, mut packets) = (Region::new(ALLOCATOR), 0);
        while packets < STRETCH {
            packets += work();
        }
        fewest = fewest.min(region.change().allocations + region.change().reallocations);
        if fewest == 0 {
            break;
        }
    }
    fewest
}

fn in_engines(
    qps: usize,
    lose_one_in: Option<u64>,
    (verb, size, count): (Verb, usize, usize),
) -> usize {
    let mut pipe = Pipe::new(qps, Mtu::Mtu4096, lose_one_in);
    fewest_allocations(|| {
        let before = pipe.packets();
        pipe.run(verb, size, count);
        pipe.packets() - before
    })
}

fn over_sockets((verb, size, count): (Verb, usize, usize)) -> usize {
    let [(ours, local), (theirs, remote)] = [(); 2].map(|()| {
        let context = Context::loopback().unwrap();
        let (pd, cq) = (context.alloc_pd(), context.create_cq(1024).unwrap());
        let mr = pd.reg_mr(BytesMut::zeroed(REGION), Access::all()).unwrap();
        (pd.create_qp(&QpInitAttr::new(&cq, &cq)).unwrap(), mr)
    });
    ours.handshake(&theirs.endpoint(), Mtu::Mtu4096).unwrap();
    theirs.handshake(&ours.endpoint(), Mtu::Mtu4096).unwrap();
    let mut batch = Vec::new();
    fewest_allocations(|| {
        let receives = if verb == Verb::Send { count } else { 0 };
        (0..receives).for_each(|_| theirs.post_recv(RecvWr::new(0, remote.sge(..size))).unwrap());
        batch.extend((0..count).map(|_| verb.request(local.sge(..size), remote.remote())));
        ours.post_send_batch(&mut batch).unwrap();
        let (start, mut pending) = (Instant::now(), count + receives);
        while pending > 0 {
            for wc in [&ours, &theirs].into_iter().filter_map(|qp| qp.send_cq().poll()) {
                wc.ok().unwrap();
                pending -= 1;
            }
            assert!(start.elapsed() < Duration::from_secs(30), "no completion came");
        }
        (count * size.div_ceil(4096)) as u64
    })
}

#[test]
fn the_steady_state_allocates_nothing() {
    let counted = fewest_allocations(|| std::hint::black_box(vec![STRETCH])[0]);
    assert_eq!(counted, 1, "the allocator must count");

    let mut found = Vec::new();
    for work in WORKS {
        found.push((work, "in the engines", in_engines(1, None, work)));
        found.push((work, "with loss", in_engines(1, Some(101), work)));
        found.push((work, "over sockets", over_sockets(work)));
    }
    let work = (Verb::Write, 8192, 1);
    found.push((work, "on many queue pairs", in_engines(200, None, work)));
    found.retain(|&(.., allocations)| allocations > 0);
    assert_eq!(found, [], "allocations in {STRETCH} packets");
}
