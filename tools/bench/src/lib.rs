//! Two engines back to back, with no sockets and in virtual time: what the engine's benchmarks and
//! the test of allocations run. It allocates nothing itself, and panics if anything fails.
#![forbid(unsafe_code)]

pub mod store;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use metaroce::proto::{
    Access, Arrival, CqId, Engine, EngineConfig, Outlet, OwnedMemory, Payload, PdId, RecvWr,
    RemoteAddr, Route, RtrAttr, RtsAttr, SendWr, Sge, TagAttr, Time, Transition, Wiring, limits,
};
use metaroce::wire::{self, DEFAULT_UDP_PORT, Header, Key, Mtu, QpNum, Tag};
use metaroce_verbs::BytesMut;

/// The longest message.
pub const REGION: usize = 1 << 20;
/// The most requests that a queue pair takes in one [`Pipe::run`].
pub const DEPTH: usize = 256;
/// How long each exchange of trains takes.
const STEP: Duration = Duration::from_micros(5);

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named after its verb")]
pub enum Verb {
    Write,
    Send,
    Read,
    FetchAdd,
}

impl Verb {
    /// A request between `local` and `remote`.
    pub fn request(self, local: Sge, remote: RemoteAddr) -> SendWr {
        match self {
            Self::Write => SendWr::write(0, local, remote),
            Self::Send => SendWr::send(0, local),
            Self::Read => SendWr::read(0, local, remote),
            Self::FetchAdd => SendWr::fetch_add(0, remote, 1),
        }
    }
}

/// A requester and a responder, with default settings.
#[derive(Debug)]
pub struct Pipe {
    ends: [End; 2],
    qps: Vec<[QpNum; 2]>,
    link: Link,
    now: Time,
}

#[derive(Debug)]
struct End {
    engine: Engine,
    addr: SocketAddr,
    pd: PdId,
    cq: CqId,
    key: Key,
}

impl End {
    fn new(index: u8) -> Self {
        let mut engine = Engine::new(EngineConfig::new(1, index.into())).unwrap();
        let (pd, cq) = (engine.alloc_pd(), engine.create_cq(limits::MAX_CQ_DEPTH).unwrap());
        let memory = Box::new(OwnedMemory::new(BytesMut::from(&*vec![index; REGION])));
        let key = engine.reg_mr(pd, 0, memory, Access::all()).unwrap();
        let addr = (Ipv4Addr::new(127, 0, 0, index), DEFAULT_UDP_PORT).into();
        Self { engine, addr, pd, cq, key }
    }

    fn create_qp(&mut self) -> QpNum {
        let mut attr = TagAttr::new(self.cq, self.cq);
        (attr.max_send_wr, attr.max_recv_wr) = (DEPTH, DEPTH);
        self.engine.create_qp(self.pd, attr).unwrap()
    }

    fn connect(&mut self, qp: QpNum, peer: QpNum, addr: SocketAddr) {
        let pairs = Wiring::planes().pairs(1, &[addr]);
        let mut rtr = RtrAttr::new(peer, pairs, Mtu::Mtu4096, Arc::default());
        rtr.peer_sends_last = true;
        let rts = Transition::Rts(RtsAttr::default());
        for transition in [Transition::Init(Access::all()), Transition::Rtr(rtr), rts] {
            self.engine.modify_qp(Time::ZERO, qp, transition).unwrap();
        }
    }

    fn sge(&self, length: usize) -> Sge {
        Sge::Region { lkey: self.key, addr: 0, length }
    }
}

impl Pipe {
    /// `qps` connections over a link that loses one packet in every `lose_one_in`, if any.
    pub fn new(qps: usize, lose_one_in: Option<u64>) -> Self {
        let [mut a, mut b] = [1, 2].map(End::new);
        let connect = |_| {
            let (ours, theirs) = (a.create_qp(), b.create_qp());
            a.connect(ours, theirs, b.addr);
            b.connect(theirs, ours, a.addr);
            [ours, theirs]
        };
        let qps = (0..qps).map(connect).collect();
        // The trains of one turn, and acks ahead of them.
        let bytes = vec![0; 6 * limits::MAX_TRAIN_BYTES];
        let link = Link { bytes, ends: Vec::with_capacity(256), packets: 0, lose_one_in };
        Self { ends: [a, b], qps, link, now: Time::ZERO }
    }

    /// Posts `count` requests of `size` bytes on each connection, and runs until all are complete.
    pub fn run(&mut self, verb: Verb, size: usize, count: usize) {
        let [requester, responder] = &mut self.ends;
        let mut pending = 0;
        for &[ours, theirs] in self.qps.iter().flat_map(|qps| std::iter::repeat_n(qps, count)) {
            if verb == Verb::Send {
                let receive = RecvWr::new(0, responder.sge(size));
                responder.engine.post_recv(theirs, Tag(0), receive).unwrap();
                pending += 1;
            }
            let wr = verb.request(requester.sge(size), RemoteAddr { addr: 0, rkey: responder.key });
            requester.engine.post_send(self.now, ours, Tag(0), wr).unwrap();
            pending += 1;
        }
        while pending > 0 {
            self.step();
            for End { engine, cq, .. } in &mut self.ends {
                while let Some(wc) = engine.poll_completion(*cq) {
                    wc.ok().unwrap();
                    pending -= 1;
                }
                while engine.poll_notification().is_some() {}
            }
        }
    }

    /// The packets of any kind that have been sent.
    pub fn packets(&self) -> u64 {
        self.link.packets
    }

    /// Each end sends all that it can, a train at a time.
    fn step(&mut self) {
        let (before, Self { ends, link, now, .. }) = (self.packets(), &mut *self);
        for direction in [[0, 1], [1, 0]] {
            let [from, to] = ends.get_disjoint_mut(direction).unwrap();
            from.engine.handle_timeout(*now);
            while from.engine.poll_transmit(*now, link) {
                let mut start = 0;
                for end in link.ends.drain(..) {
                    let arrival = Arrival::new(0, from.addr, false);
                    to.engine.handle_datagram(*now, &arrival, &link.bytes[start..end]);
                    start = end;
                }
            }
        }
        let deadline = ends.iter().filter_map(|end| end.engine.next_deadline()).min();
        *now = (*now + STEP).max(deadline.filter(|_| link.packets == before).unwrap_or(*now));
    }
}

#[derive(Debug)]
struct Link {
    bytes: Vec<u8>,
    /// Where each packet in `bytes` ends.
    ends: Vec<usize>,
    packets: u64,
    lose_one_in: Option<u64>,
}

impl Outlet for Link {
    fn push(&mut self, header: &Header, payload: Payload<'_>) {
        self.packets += 1;
        if !self.lose_one_in.is_some_and(|period| self.packets.is_multiple_of(period)) {
            let start = self.ends.last().copied().unwrap_or(0);
            let fill = |room: &mut [u8]| payload.copy_to(room);
            self.ends.push(
                start + wire::encode_into(&mut self.bytes[start..], header, payload.len(), fill),
            );
        }
    }

    fn send(&mut self, _route: &Route) {}

    fn coalesces(&self, _port: u8) -> bool {
        true
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/performance.md")]
struct Manual;
