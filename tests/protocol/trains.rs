//! An engine takes the middle of a train as one run. Whatever the train holds, that must have the
//! effect of taking each packet by itself.

use std::sync::Arc;

use bytes::BytesMut;
use fastrand::Rng;
use metaroce::proto::{
    Access, Arrival, CqId, Engine, EngineConfig, Memory, Outlet, OwnedMemory, Payload, RecvWr,
    RemoteAddr, Route, RtrAttr, RtsAttr, SendWr, SgList, Sge, TagAttr, Time, Transition, Wiring,
};
use metaroce::wire::{self, Body, Data, DataOp, Header, Key, Mtu, QpNum, Tag};
use metaroce_tests::{Net, Setup, us};

const REGION: usize = 1 << 16;
const MTU: Mtu = Mtu::Mtu256;

/// Memory of an application's, which the engine reaches only through the trait.
#[derive(Debug)]
struct Foreign(Vec<u8>);

impl Memory for Foreign {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.0[offset..][..out.len()]);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

type Train = Vec<Vec<u8>>;

#[derive(Default)]
struct Trains {
    sent: Vec<Train>,
    open: Train,
}

impl Outlet for Trains {
    fn push(&mut self, header: &Header, payload: Payload<'_>) {
        let mut bytes = vec![0; header.packet_len(payload.len())];
        wire::encode_into(&mut bytes, header, payload.len(), |room| payload.copy_to(room));
        self.open.push(bytes);
    }

    fn send(&mut self, _route: &Route) {
        self.sent.push(std::mem::take(&mut self.open));
    }

    fn coalesces(&self, _port: u8) -> bool {
        true
    }
}

struct End {
    engine: Engine,
    qp: QpNum,
    cq: CqId,
    key: Key,
}

impl End {
    fn new(rng: &mut Rng) -> Self {
        let mut engine = Engine::new(EngineConfig::new(1, rng.u128(..))).unwrap();
        let (pd, cq) = (engine.alloc_pd(), engine.create_cq(256).unwrap());
        let mut bytes = vec![0; REGION];
        rng.fill(&mut bytes);
        let memory: Box<dyn Memory> = match rng.bool() {
            true => Box::new(OwnedMemory::new(BytesMut::from(&*bytes))),
            false => Box::new(Foreign(bytes)),
        };
        let key = engine.reg_mr(pd, 0, memory, Access::all()).unwrap();
        let qp = engine.create_qp(pd, TagAttr::new(cq, cq)).unwrap();
        Self { engine, qp, cq, key }
    }

    fn connect(&mut self, peer: QpNum, host: usize, rng: &mut Rng) {
        let pairs = Wiring::planes().pairs(1, &[Net::addr(host, 0)]);
        let mut rtr = RtrAttr::new(peer, pairs, MTU, Arc::default());
        (rtr.peer_sends_last, rtr.ordered_writes, rtr.last_bytes_last) =
            (rng.bool(), rng.bool(), rng.bool());
        let rts = Transition::Rts(RtsAttr::default());
        for transition in [Transition::Init(Access::all()), Transition::Rtr(rtr), rts] {
            self.engine.modify_qp(Time::ZERO, self.qp, transition).unwrap();
        }
    }

    /// `len` bytes of the region, in two entries.
    fn list(&self, len: usize, rng: &mut Rng) -> SgList {
        let first = rng.usize(..=len);
        let entry = |length| Sge::Region {
            lkey: self.key,
            addr: rng.u64(..=(REGION - length) as u64),
            length,
        };
        [first, len - first].map(entry).into_iter().collect()
    }

    /// All that a program or a peer could see of it.
    fn outcome(&mut self) -> (Vec<u8>, String) {
        let mut memory = vec![0; REGION];
        self.engine.read_mr(self.key, 0, &mut memory).unwrap();
        let completions =
            Vec::from_iter(std::iter::from_fn(|| self.engine.poll_completion(self.cq)));
        (memory, format!("{completions:?} {:?}", self.engine.stats().counters))
    }
}

fn post(from: &mut End, to: &mut End, now: Time, rng: &mut Rng) {
    let len = if rng.bool() { MTU.bytes() * rng.usize(..80) } else { rng.usize(..20_000) };
    let remote = RemoteAddr { addr: rng.u64(..=(REGION - len) as u64), rkey: to.key };
    let (local, verb) = (from.list(len, rng), rng.u8(..4));
    let wr = match verb {
        0 => SendWr::send(0, local),
        1 => SendWr::write_with_imm(0, local, remote, 7),
        2 => SendWr::write(0, local, remote),
        _ => SendWr::read(0, local, remote),
    };
    if verb < 2 {
        let room = match rng.u8(..40) {
            0 => len / 2,
            1..20 => len,
            _ => len + rng.usize(..1000),
        };
        let room = if rng.bool() { to.list(room, rng) } else { BytesMut::zeroed(room).into() };
        to.engine.post_recv(to.qp, Tag(0), RecvWr::new(0, room)).unwrap();
    }
    from.engine.post_send(now, from.qp, Tag(0), wr).unwrap();
}

/// Changes one thing in the headers of `packets`, and keeps their mCRCs right.
fn falsify(packets: &mut [Vec<u8>], rng: &mut Rng) {
    let (field, step) = (rng.u8(..8), rng.u16(1..40));
    for bytes in packets {
        let Ok(packet) = wire::decode(bytes) else { continue };
        let mut header = packet.header;
        let Body::Data(Data { meth, op }) = &mut header.body else { continue };
        match (field, op) {
            (0, _) => meth.posn.0 = meth.posn.0.wrapping_add(step),
            (1, _) => meth.posn.0 = meth.posn.0.wrapping_sub(step),
            (2, _) => meth.msn += 1,
            (3, _) => meth.fsn += step,
            (4, _) => meth.retransmission = true,
            (5, DataOp::Write(reth) | DataOp::WriteImm(reth)) => reth.len /= 2,
            _ => meth.ack_request ^= true,
        }
        *bytes = wire::encode(&header, packet.payload);
    }
}

/// What a network, or a faulty peer, may make of `trains`.
fn disturb(trains: &mut Vec<Train>, rng: &mut Rng) {
    for index in 0..trains.len() {
        let (train, other) = (&mut trains[index].clone(), rng.usize(..trains.len()));
        let (at, byte) = (rng.usize(..train.len()), rng.usize(..32));
        match rng.u8(..60) {
            0 => train[at][byte] ^= 1,
            1 => train[at].last_mut().into_iter().for_each(|it| *it ^= 1),
            2 => falsify(&mut train[at..=at], rng),
            3 => falsify(&mut train[at..], rng),
            4 | 5 => trains.push(train.clone()),
            6..9 if at > 0 => trains.push(train.split_off(at)),
            9 | 10 if at > 0 => drop(train.remove(at)),
            11 | 12 => std::mem::swap(train, &mut trains[other]),
            _ => {}
        }
        trains[index] = std::mem::take(train);
    }
}

/// Every packet that two engines send, and how they end up.
fn history(seed: u64, whole: bool) -> (Vec<Train>, [(Vec<u8>, String); 2]) {
    let rng = &mut Rng::with_seed(seed);
    let mut ends = [End::new(rng), End::new(rng)];
    let qps = ends.each_ref().map(|end| end.qp);
    (0..2).for_each(|host| ends[host].connect(qps[1 - host], 1 - host, rng));
    let (mut log, mut now) = (Vec::new(), Time::ZERO);
    for step in 0..60 {
        let [from, to] = ends.get_disjoint_mut([step % 2, 1 - step % 2]).unwrap();
        if step < 30 {
            post(from, to, now, rng);
        }
        let mut out = Trains::default();
        from.engine.handle_timeout(now);
        while from.engine.poll_transmit(now, &mut out) {}
        log.extend_from_slice(&out.sent);
        disturb(&mut out.sent, rng);
        now = now + us(100);
        for train in out.sent {
            let arrival = Arrival::new(0, Net::addr(step % 2, 0), rng.u8(..20) == 0);
            if whole {
                to.engine.handle_train(now, &arrival, train[0].len(), &train.concat());
            } else {
                train.iter().for_each(|packet| to.engine.handle_datagram(now, &arrival, packet));
            }
        }
    }
    (log, ends.each_mut().map(End::outcome))
}

#[test]
fn a_train_taken_whole_leaves_the_same_memory_acks_and_counters_as_its_packets_singly() {
    let first = Setup::default().seed << 32;
    println!("METAROCE_SEED={}", first >> 32);
    let mut long_trains = 0;
    for seed in first..first + 400 {
        let ((sent, ends), (sent_singly, ends_singly)) =
            (history(seed, true), history(seed, false));
        for ((memory, reports), (memory_singly, reports_singly)) in ends.iter().zip(&ends_singly) {
            assert_eq!(reports, reports_singly, "case {seed}");
            assert!(memory == memory_singly, "the memory differs in case {seed}");
        }
        assert!(sent == sent_singly, "the packets differ in case {seed}");
        long_trains += sent.iter().filter(|train| train.len() >= 8).count();
    }
    assert!(long_trains > 4000, "only {long_trains} trains had a middle");
}
