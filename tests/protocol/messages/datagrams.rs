//! Unreliable datagram queue pairs (`docs/verbs.md`).

use metaroce::proto::{Ah, Grh, UdTarget};
use metaroce::wire::QKey;

use super::support::*;

const QKEY: QKey = QKey(0x1111);

/// A datagram queue pair in RTS.
fn ud(net: &mut Net, host: usize, adjust: impl FnOnce(&mut TagAttr)) -> End {
    let engine = net.engine(host);
    let (pd, cq) = (engine.alloc_pd(), engine.create_cq(256).unwrap());
    let mut attr = TagAttr::new(cq, cq);
    adjust(&mut attr);
    let qp = engine.create_ud_qp(pd, attr, Mtu::Mtu256).unwrap();
    engine.set_qkey(qp, QKEY).unwrap();
    for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
        engine.modify_ud_qp(qp, state).unwrap();
    }
    End { host, pd, qp, tag: Tag(0), cq }
}

fn two() -> (Net, End, End) {
    let mut net = Net::new(Setup { planes: 2, ..setup() });
    net.record();
    let (a, b) = (ud(&mut net, 0, |_| {}), ud(&mut net, 1, |_| {}));
    (net, a, b)
}

fn at(end: End, port: u8) -> UdTarget {
    let ah = Ah::new(port, Net::addr(end.host, port.into()).ip());
    UdTarget { ah, qp_num: end.qp, qkey: QKEY }
}

fn post(net: &mut Net, from: End, wr: SendWr, to: UdTarget) -> Result<(), Error> {
    net.engine(from.host).post_ud_send(from.qp, wr, to).map_err(|refused| refused.error)
}

fn send(net: &mut Net, from: End, to: UdTarget) {
    post(net, from, SendWr::send(0, b"hello").unsignaled(), to).unwrap();
    net.run_for(MOMENT);
}

fn room(net: &mut Net, end: End, id: u64, len: usize) {
    net.engine(end.host).post_ud_recv(end.qp, RecvWr::new(id, vec![0; Grh::LEN + len])).unwrap();
}

#[test]
fn a_datagram_of_each_size_arrives_behind_its_grh_and_is_not_answered() {
    let (mut net, a, b) = two();
    for len in [0, 1, 2, 3, 4, MTU - 1, MTU] {
        let (id, port) = (len as u64, len % 2);
        let imm = (len % 3 == 0).then_some(0xfeed_0000 + len as u32);
        let wr = match imm {
            Some(imm) => SendWr::send_with_imm(id, pattern(id, len), imm),
            None => SendWr::send(id, pattern(id, len)),
        };
        room(&mut net, b, id, len);
        post(&mut net, a, wr, at(b, port as u8)).unwrap();
        assert_eq!(net.success(a, id).byte_len, len);
        let wc = net.success(b, id);
        assert_eq!((wc.imm_data, wc.src_qp), (imm, Some(a.qp)));
        let (grh, message) = wc.data().unwrap().split_at(Grh::LEN);
        let [source, destination] = [0, 1].map(|host| Net::addr(host, port).ip());
        assert_eq!(Grh::from_bytes(grh), Some(Grh { source, destination }));
        assert_eq!(message, &pattern(id, len)[..]);
    }
    assert!(net.is_idle() && net.log.iter().all(|sent| sent.host == 0));
    assert_eq!((net.counts(0).datagrams_sent, net.counts(1).datagrams_received), (7, 7));
}

#[test]
fn datagrams_share_a_train_only_if_they_go_the_same_way() {
    let (mut net, a, b) = two();
    for (id, port) in (0..).zip([0, 0, 0, 1, 1, 0]) {
        post(&mut net, a, SendWr::send(id, b"data"), at(b, port)).unwrap();
    }
    assert_eq!(net.soon(a), successes(0..6));
    let trains: Vec<_> = net.log.chunk_by(|a, b| a.train == b.train).map(<[_]>::len).collect();
    assert_eq!(trains, [3, 2, 1]);
}

#[test]
fn each_drop_is_counted_by_its_cause_and_spends_no_receive() {
    let (mut net, a, b) = two();
    send(&mut net, a, at(b, 0));
    room(&mut net, b, 0, 8);
    send(&mut net, a, UdTarget { qkey: QKey(0x2222), ..at(b, 0) });
    let (gone, unready) = (ud(&mut net, 1, |_| {}), ud(&mut net, 1, |_| {}));
    net.engine(1).destroy_ud_qp(gone.qp);
    net.engine(1).modify_ud_qp(unready.qp, QpState::Reset).unwrap();
    let (_, connected) = net.connect(0, 1);
    for end in [gone, unready, connected] {
        send(&mut net, a, at(end, 0));
    }
    let counted: Vec<_> = net.counts(1).iter().filter(|(_, count)| *count > 0).collect();
    let causes = [
        "dropped_foreign_transport",
        "dropped_unknown_qp",
        "dropped_qp_not_ready",
        "dropped_datagram_bad_qkey",
        "dropped_datagram_no_receive",
    ];
    assert_eq!(counted, causes.map(|cause| (cause, 1)));
    assert_eq!((net.soon(b), net.state(connected)), (vec![], QpState::Rts));
    assert!(net.log.iter().all(|sent| sent.host == 0));

    // The top bit stands for the sender's own Q_Key.
    send(&mut net, a, UdTarget { qkey: QKey(1 << 31), ..at(b, 0) });
    assert_eq!(net.soon(b), successes(0..1));
}

#[test]
fn a_datagram_longer_than_its_receive_fails_only_that_receive() {
    let (mut net, a, b) = two();
    room(&mut net, b, 0, 4);
    room(&mut net, b, 1, 5);
    (0..2).for_each(|_| send(&mut net, a, at(b, 0)));
    assert_eq!(net.soon(b), [(0, LocLenErr), (1, Success)]);
    assert_eq!(net.counts(1).dropped_datagram_too_long, 1);
}

#[test]
fn a_shared_queue_serves_both_kinds_of_queue_pair() {
    let (mut net, a, b) = two();
    let srq = net.engine(1).create_srq(b.pd, 2).unwrap();
    let sharing = ud(&mut net, 1, |attr| attr.srq = Some(srq));
    let [(from, to)] =
        connect(&mut net, |(host, _), attr| attr.srq = (host == 1).then_some(srq), |_, _| {});
    for id in 0..2 {
        net.engine(1).post_srq_recv(srq, RecvWr::new(id, vec![0; 64])).unwrap();
    }
    assert!(net.engine(1).post_ud_recv(sharing.qp, RecvWr::empty(9)).is_err());
    send(&mut net, a, at(sharing, 0));
    assert_eq!(net.success(sharing, 0).qp_num, sharing.qp);
    net.sends(from, 1..2, 8);
    net.delivered(to, 1..2, 8);
}

#[test]
fn what_a_datagram_cannot_be_is_refused_and_queues_are_bounded() {
    let (mut net, _, b) = two();
    let a = ud(&mut net, 0, |attr| (attr.max_send_wr, attr.max_recv_wr) = (1, 0));
    let remote = net.region(b, b"data");
    let mut try_post = |wr, port| post(&mut net, a, wr, at(b, port));
    assert!(matches!(try_post(SendWr::write(0, b"data", remote), 0), Err(Error::Invalid(_))));
    assert!(matches!(try_post(SendWr::send(0, vec![0; MTU + 1]), 0), Err(Error::Limit { .. })));
    assert_eq!(try_post(SendWr::send(0, b"data"), 2), Err(Error::NotFound("port")));
    assert_eq!(try_post(SendWr::send(0, b"data"), 0), Ok(()));
    assert_eq!(try_post(SendWr::send(1, b"data"), 0), Err(Error::QueueFull));
    let engine = net.engine(0);
    assert_eq!(engine.post_ud_recv(a.qp, RecvWr::empty(0)).unwrap_err().error, Error::QueueFull);
    engine.modify_ud_qp(a.qp, QpState::Reset).unwrap();
    assert!(matches!(engine.modify_ud_qp(a.qp, QpState::Rts), Err(Error::State { .. })));
    assert!(matches!(post(&mut net, a, SendWr::send(2, b""), at(b, 0)), Err(Error::State { .. })));
    assert_eq!((net.soon(a), net.log.len()), (vec![], 0));
}

#[test]
fn a_bad_local_key_fails_in_its_turn_and_the_rest_is_flushed() {
    let (mut net, a, b) = two();
    let good = Sge::Region { lkey: net.region(a, b"data").rkey, addr: 0, length: 4 };
    let bad = || Sge::Region { lkey: Key(0), addr: 0, length: 64 };
    net.engine(1).post_ud_recv(b.qp, RecvWr::new(7, bad())).unwrap();
    room(&mut net, a, 3, 0);
    for (id, data) in (0..).zip([Sge::inline(b"data"), bad(), good]) {
        post(&mut net, a, SendWr::send(id, data), at(b, 0)).unwrap();
    }
    assert_eq!(net.soon(a), [(0, Success), (1, LocProtErr), (2, WrFlushErr), (3, WrFlushErr)]);
    assert_eq!(net.soon(b), [(7, LocProtErr)]);
    for end in [a, b] {
        assert_eq!(net.events(end.host), [Event::QpFatal { qp_num: end.qp, status: LocProtErr }]);
    }
    post(&mut net, a, SendWr::send(4, b"late"), at(b, 0)).unwrap();
    room(&mut net, a, 5, 0);
    assert_eq!(net.soon(a), [(4, WrFlushErr), (5, WrFlushErr)]);
    assert_eq!(net.engine(0).stats().pinned_ranges, 0);
}

#[test]
fn a_lost_completion_puts_the_queue_pair_in_error() {
    let (mut net, _, b) = two();
    let cq = net.engine(0).create_cq(1).unwrap();
    let a = ud(&mut net, 0, |attr| (attr.send_cq, attr.sq_sig_all) = (cq, true));
    (0..2).for_each(|_| send(&mut net, a, at(b, 0)));
    let fatal = Event::QpFatal { qp_num: a.qp, status: CqOverflow };
    assert_eq!(net.events(0), [Event::CqErr(cq), fatal]);
    assert_eq!(net.engine(0).ud_qp_state(a.qp), Some(QpState::Error));
}
