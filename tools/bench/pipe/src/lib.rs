//! Two engines back to back, with no sockets and in virtual time: what the engine's benchmarks,
//! the counts of [`instructions`] and the test of allocations run.
//!
//! It allocates nothing itself, and panics if anything fails.
#![forbid(unsafe_code)]

pub mod instructions;
mod link;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use metaroce::proto::{
    Access, Arrival, CqId, Engine, EngineConfig, OwnedMemory, PdId, RecvWr, RemoteAddr, RtrAttr,
    RtsAttr, SendWr, SgList, Sge, TagAttr, Time, Transition, WcStatus, Wiring, limits,
};
use metaroce::wire::{DEFAULT_UDP_PORT, Key, Mtu, QpNum, Tag};

use self::link::Link;

/// The longest message.
pub const REGION: usize = 1 << 20;
/// The most requests that a queue pair takes in one [`Pipe::run`].
pub const DEPTH: usize = 256;
/// How long each exchange of trains takes.
const STEP: Duration = Duration::from_micros(20);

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
    responds: bool,
}

impl End {
    fn new(index: u8) -> Self {
        let mut engine = Engine::new(EngineConfig::new(1, index.into())).unwrap();
        let (pd, cq) = (engine.alloc_pd(), engine.create_cq(limits::MAX_CQ_DEPTH).unwrap());
        let memory = Box::new(OwnedMemory::new(BytesMut::from(&*vec![index; REGION])));
        let key = engine.reg_mr(pd, 0, memory, Access::all()).unwrap();
        let addr = (Ipv4Addr::new(127, 0, 0, index), DEFAULT_UDP_PORT).into();
        Self { engine, addr, pd, cq, key, responds: index == 2 }
    }

    fn create_qp(&mut self) -> QpNum {
        let mut attr = TagAttr::new(self.cq, self.cq);
        (attr.max_send_wr, attr.max_recv_wr) = (DEPTH, DEPTH);
        self.engine.create_qp(self.pd, attr).unwrap()
    }

    fn connect(&mut self, qp: QpNum, peer: QpNum, addr: SocketAddr, mtu: Mtu) {
        let pairs = Wiring::planes().pairs(1, &[addr]);
        let mut rtr = RtrAttr::new(peer, pairs, mtu, Arc::default());
        rtr.peer_sends_last = true;
        let rts = Transition::Rts(RtsAttr::default());
        for transition in [Transition::Init(Access::all()), Transition::Rtr(rtr), rts] {
            self.engine.modify_qp(Time::ZERO, qp, transition).unwrap();
        }
    }

    /// Takes all completions, and returns how many there were.
    fn complete(&mut self) -> usize {
        while self.engine.poll_notification().is_some() {}
        let completions = std::iter::from_fn(|| self.engine.poll_completion(self.cq));
        completions.inspect(|wc| assert_eq!(wc.status, WcStatus::Success)).count()
    }

    /// Sends all that it can to `other`, a turn at a time.
    fn send_to(&mut self, other: &mut Self, link: &mut Link, now: Time) {
        let arrival = Arrival::new(0, self.addr, false);
        self.act(|engine| engine.handle_timeout(now));
        while self.engine.wants_transmit() && self.act(|engine| engine.poll_transmit(now, link)) {
            other.act(|engine| link.deliver(engine, &arrival, now));
        }
    }

    fn act<T>(&mut self, call: impl FnOnce(&mut Engine) -> T) -> T {
        if self.responds { responding(|| call(&mut self.engine)) } else { call(&mut self.engine) }
    }

    fn sge(&self, length: usize) -> Sge {
        Sge::Region { lkey: self.key, addr: 0, length }
    }
}

impl Pipe {
    /// `qps` connections over a link that loses one packet in every `lose_one_in`, if any.
    pub fn new(qps: usize, mtu: Mtu, lose_one_in: Option<u64>) -> Self {
        let [mut a, mut b] = [1, 2].map(End::new);
        let connect = |_| {
            let (ours, theirs) = (a.create_qp(), b.create_qp());
            a.connect(ours, theirs, b.addr, mtu);
            b.connect(theirs, ours, a.addr, mtu);
            [ours, theirs]
        };
        let qps = (0..qps).map(connect).collect();
        Self { ends: [a, b], qps, link: Link::new(lose_one_in), now: Time::ZERO }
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
            pending -= self.ends.iter_mut().map(End::complete).sum::<usize>();
        }
    }

    /// Sends 64 bytes inline to the responder, and as many back when they have arrived. They land in
    /// `room`, which is returned.
    pub fn ping_pong(&mut self, mut room: SgList) -> SgList {
        for [from, to] in [[0, 1], [1, 0]] {
            let (qps, ends) = (self.qps[0], self.ends.get_disjoint_mut([from, to]).unwrap());
            let [sender, receiver] = ends;
            receiver.engine.post_recv(qps[to], Tag(0), RecvWr::new(0, room)).unwrap();
            let wr = SendWr::send(0, &[1; 64]).unsignaled();
            sender.engine.post_send(self.now, qps[from], Tag(0), wr).unwrap();
            sender.send_to(receiver, &mut self.link, self.now);
            room = receiver.engine.poll_completion(receiver.cq).unwrap().ok().unwrap().sg_list;
            // Less than an ack waits for its reply.
            self.now = self.now + Duration::from_micros(1);
        }
        room
    }

    /// The packets of any kind that have been sent.
    pub fn packets(&self) -> u64 {
        self.link.packets()
    }

    /// Each end sends all that it can.
    fn step(&mut self) {
        let (before, Self { ends, link, now, .. }) = (self.packets(), &mut *self);
        let [requester, responder] = ends;
        requester.send_to(responder, link, *now);
        *now = *now + STEP;
        responder.send_to(requester, link, *now);
        let deadline = ends.iter().filter_map(|end| end.engine.next_deadline()).min();
        *now = (*now + STEP).max(deadline.filter(|_| link.packets() == before).unwrap_or(*now));
    }
}

/// Marks the responder's work, which [`instructions`] counts apart.
#[inline(never)]
fn responding<T>(call: impl FnOnce() -> T) -> T {
    call()
}
