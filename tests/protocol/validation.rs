//! Framing, and the checks that every packet passes first (4.1, 8.1.5).

use metaroce::proto::{Addressing, RecvWr, SendWr};
use metaroce::wire::{
    self, Ack, AtomicEth, Body, Control, ControlKind, Data, DataOp, Echo, Header, Meth, Mtu, QpNum,
    Reth, RnrCancel, Timestamp,
};
use metaroce_tests::{Net, Sent, Setup, pattern};

use crate::scripted::{MTU, Script};

/// `datagram` with `change` made under a good mCRC.
fn resealed(datagram: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = datagram[..datagram.len() - 4].to_vec();
    change(&mut bytes);
    bytes.extend(wire::mcrc(&bytes));
    bytes
}

#[test]
fn bad_datagrams_are_counted_by_cause_and_change_nothing() {
    let mut s = Script::receiving(|_| {});
    s.post(4);
    let header = s.packet(0, |data| data.op = DataOp::SendLast);
    let good = wire::encode(&header, b"good");
    let ack = s.header(0, Body::Ack(s.sack(0, 3, &[])));
    let mut damaged = good.clone();
    damaged[33] ^= 1;
    let other = QpNum(0x78);
    for (counter, datagram) in [
        ("dropped_too_short", Vec::new()),
        ("dropped_too_short", good[..15].to_vec()),
        ("dropped_too_short", resealed(&good, |bytes| bytes.truncate(31))),
        ("dropped_too_short", resealed(&wire::encode(&ack, &[]), |bytes| bytes.truncate(28))),
        ("dropped_bad_crc", damaged),
        ("dropped_foreign_transport", resealed(&good, |bytes| bytes[0] = 0x04)),
        ("dropped_bad_version", resealed(&good, |bytes| bytes[2] = 0x10)),
        ("dropped_unknown_qp", wire::encode(&Header { dst_qp: QpNum(1), ..header }, b"good")),
        ("dropped_source_qp_mismatch", wire::encode(&Header { src_qp: other, ..header }, b"good")),
        ("dropped_source_qp_mismatch", wire::encode(&Header { src_qp: other, ..ack }, &[])),
        ("dropped_unknown_flow", wire::encode(&s.header(9, ack.body), &[])),
    ] {
        s.expect_drop(counter, |s| s.net.inject_bytes(1, 0, &datagram));
    }
    s.net.inject_bytes(1, 0, &good);
    assert_eq!(s.net.poll(s.end).unwrap().data(), Some(&b"good"[..]));
}

#[test]
fn every_opcode_is_dropped_if_a_byte_of_its_headers_is_missing() {
    let (reth, atomic) = (Reth::default(), AtomicEth::default());
    let ops = [
        DataOp::Send,
        DataOp::SendLast,
        DataOp::SendImmPresent(0),
        DataOp::SendInvalidate(reth.rkey),
        DataOp::Write(reth),
        DataOp::WriteImm(reth),
        DataOp::WriteImmPresent(reth, 0),
        DataOp::Read(reth),
        DataOp::ReadImmPresent(reth, 0),
        DataOp::ReadResponse,
        DataOp::FetchAdd(atomic),
        DataOp::CmpSwap(atomic),
        DataOp::AtomicAck(0),
    ];
    let kind = ControlKind::EchoRequest(Echo::default());
    let others = [
        Body::Ack(Ack::default()),
        Body::RnrCancel(RnrCancel::default()),
        Body::Control(Control { id: 0, timestamp: Timestamp(0), kind }),
    ];
    let mut s = Script::receiving(|_| {});
    for body in
        ops.map(|op| Body::Data(Data { meth: Meth::default(), op })).into_iter().chain(others)
    {
        let cut = resealed(&wire::encode(&s.header(0, body), &[]), |bytes| _ = bytes.pop());
        s.expect_drop("dropped_too_short", |s| s.net.inject_bytes(1, 0, &cut));
    }
}

#[test]
fn the_source_address_is_not_checked() {
    let mut s = Script::receiving(|_| {});
    let header = s.packet(0, |data| data.op = DataOp::SendLast);
    s.net.inject(7, 0, &header, b"good");
    assert_eq!(s.net.poll(s.end).unwrap().data(), Some(&b"good"[..]));
    assert_eq!(s.sent()[0].route.to, Net::addr(7, 0));

    s.post(1);
    s.net.inject(8, 0, &s.header(0, Body::Ack(s.sack(0, 0, &[]))), &[]);
    assert!(s.net.poll(s.end).unwrap().ok().is_ok());
}

#[test]
fn the_destination_port_is_a_setting() {
    let mut net = Net::new(Setup {
        configure: |_, config| (config.addressing.base_port, config.udp_port) = (4000, 4000),
        ..Setup::default()
    });
    net.checker = None;
    assert_eq!(Addressing::default().base_port, 2766);
    let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
    net.bring_up(a, b, |rtr, _| rtr.pairs[0].addr.set_port(4000));
    net.record();
    // The first answer comes from a queue pair that has not been told where its peer listens.
    net.post_send(a, SendWr::send(0, b"hi"));
    net.run_for(metaroce_tests::us(100));
    assert!(net.log.iter().any(|sent| sent.host == 1));
    assert!(net.log.iter().all(|sent| sent.route.to.port() == 4000), "{:?}", net.log);
}

#[test]
fn every_mtu_carries_padded_messages() {
    for (mtu, tail) in Mtu::ALL.into_iter().zip([1, 2, 3, 4, 5, 6]) {
        let mut net = Net::new(Setup { mtu, ..Setup::default() });
        let (a, b) = net.connect(0, 1);
        let message = pattern(1, 2 * mtu.bytes() + tail);
        net.record();
        net.post_recv(b, RecvWr::new(0, vec![0; 3 * mtu.bytes()]));
        net.post_send(a, SendWr::send(0, message.clone()));
        assert_eq!(net.wait(b).data(), Some(&message[..]));
        let shape = |sent: &Sent| Some((sent.payload_len, usize::from(sent.data()?.meth.pad)));
        let shapes: Vec<_> = net.log.iter().filter_map(shape).collect();
        let last = (tail, tail.next_multiple_of(4) - tail);
        assert_eq!(shapes, [(mtu.bytes(), 0), (mtu.bytes(), 0), last]);
    }
}

#[test]
fn padding_is_removed_whether_declared_or_not() {
    for (declared, payload) in [(3, &b"hello"[..]), (0, b"hello\0\0\0"), (0, b"hello")] {
        let mut s = Script::new(|_| {});
        let target = s.net.region(s.end, &[b'.'; MTU]);
        let op = DataOp::Write(Reth { addr: target.addr, rkey: target.rkey, len: 5 });
        let meth = Meth { pad: declared, ..Meth::default() };
        s.arrive(&s.header(0, Body::Data(Data { meth, op })), payload, false);
        assert_eq!(s.net.read(s.end, target, 8), b"hello...");
    }
}

#[test]
fn declared_padding_of_any_length_is_no_part_of_a_send() {
    for pad in 0..=15 {
        // The receive has room to spare, so only the Pad field tells where the message ends.
        let mut s = Script::receiving(|_| {});
        let header = s.packet(0, |data| (data.op, data.meth.pad) = (DataOp::SendLast, pad));
        s.arrive(&header, b"hello", false);
        assert_eq!(s.net.poll(s.end).unwrap().data(), Some(&b"hello"[..]));
    }
}
