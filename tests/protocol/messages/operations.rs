//! Each operation, at each awkward size (8.1.1, 8.2.3, 8.3, 8.4).

use bytes::Bytes;
use metaroce::proto::{LengthOnly, limits};

use super::support::*;

const SIZES: [usize; 10] = [0, 1, 3, 4, MTU - 1, MTU, MTU + 1, 2 * MTU, 7 * MTU + 2, 64 * MTU];

/// Runs `test` for each size over one rough connection.
fn at_each_size(test: impl Fn(&mut Net, End, End, &[u8])) {
    let mut net = rough(setup());
    let (a, b) = net.connect(0, 1);
    for len in SIZES {
        println!("{len} bytes");
        test(&mut net, a, b, &pattern(len as u64, len));
    }
    assert_eq!((net.soon(a), net.soon(b)), (vec![], vec![]));
    assert_eq!(net.engine(1).stats().pinned_ranges, 0);
}

#[test]
fn sends_of_each_size_report_their_length() {
    at_each_size(|net, a, b, data| {
        for (imm, spare) in [(None, 0), (None, 1), (None, 3 * MTU), (Some(7), 0), (Some(0), MTU)] {
            net.post_recv(b, RecvWr::new(1, vec![0xee; data.len() + spare]));
            let wr = imm.map_or(SendWr::send(2, data), |imm| SendWr::send_with_imm(2, data, imm));
            net.post_send(a, wr);
            let wc = net.success(b, 1);
            assert_eq!((wc.opcode, wc.imm_data, wc.data()), (WcOpcode::Recv, imm, Some(data)));
            assert_eq!(wc.sg_list.into_buffer().unwrap()[data.len()..], vec![0xee; spare]);
            assert_eq!(net.success(a, 2).opcode, WcOpcode::Send);
        }
    });
}

#[test]
fn writes_of_each_size_touch_only_their_range() {
    at_each_size(|net, a, b, data| {
        let expected = [&[0xee; 3], data, &[0xee; 5]].concat();
        let [plain, noted] = [(); 2].map(|()| net.region(b, &vec![0xee; expected.len()]));
        net.post_recv(b, RecvWr::empty(3));
        net.post_send(a, SendWr::write(1, data, plain.offset(3)));
        net.post_send(a, SendWr::write_with_imm(2, data, noted.offset(3), 9));
        let wc = net.success(b, 3);
        assert_eq!(wc.opcode, WcOpcode::RecvRdmaWithImm);
        assert_eq!((wc.imm_data, wc.byte_len), (Some(9), data.len()));
        assert_eq!(net.read(b, plain, expected.len()), expected);
        assert_eq!(net.read(b, noted, expected.len()), expected);
        assert_eq!(net.outcomes(a, 2), successes(1..3));
    });
}

#[test]
fn reads_of_each_size_fetch_their_range() {
    at_each_size(|net, a, b, data| {
        let source = net.region(b, &[&[0xee; 3], data, &[0xee; 5]].concat()).offset(3);
        net.post_recv(b, RecvWr::empty(3));
        net.post_send(a, SendWr::read(1, vec![0; data.len()], source));
        net.post_send(a, SendWr::read_with_imm(2, vec![0; data.len()], source, 9));
        for id in [1, 2] {
            let wc = net.success(a, id);
            assert_eq!((wc.opcode, wc.imm_data, wc.data()), (WcOpcode::RdmaRead, None, Some(data)));
        }
        let wc = net.success(b, 3);
        assert_eq!(wc.opcode, WcOpcode::RecvReadWithImm);
        assert_eq!((wc.imm_data, wc.byte_len), (Some(9), data.len()));
    });
}

#[test]
fn an_empty_write_takes_a_receive_only_with_an_immediate() {
    let (mut net, a, b) = pair();
    let nowhere = RemoteAddr { addr: 0, rkey: Key(0) };
    net.receives(b, 0..2, 0);
    net.post_send(a, SendWr::write(0, b"", nowhere));
    net.post_send(a, SendWr::write_with_imm(1, b"", nowhere, 5));
    net.post_send(a, SendWr::write(2, b"", nowhere));
    assert_eq!((net.soon(a), net.soon(b)), (successes(0..3), successes(0..1)));
    let [only] = net.data_of(0)[..] else { panic!("{:?}", net.log) };
    assert_eq!((only.op, only.meth.msn), (DataOp::WriteImmPresent(reth(nowhere, 0), 5), Msn(0)));
}

#[test]
fn a_write_is_full_packets_with_one_reth_and_the_immediate_last() {
    let (mut net, a, b) = pair();
    let len = 2 * MTU + 5;
    let target = net.region(b, &[0; 4 * MTU]).offset(1);
    net.receives(b, 0..1, 0);
    net.post_send(a, SendWr::write(0, pattern(0, len), target));
    net.post_send(a, SendWr::write_with_imm(1, pattern(0, len), target, 0x0102_0304));
    assert_eq!(net.soon(a), successes(0..2));
    let packets = net.log.iter().filter_map(|sent| Some((sent.data()?, sent.payload_len)));
    let packets: Vec<_> = packets.map(|(data, len)| (data.op, data.meth.posn.0, len)).collect();
    let reth = reth(target, len);
    let (plain, early) = (DataOp::Write(reth), DataOp::WriteImm(reth));
    let last = DataOp::WriteImmPresent(reth, 0x0102_0304);
    assert_eq!(packets[..3], [(plain, 0, MTU), (plain, 1, MTU), (plain, 2, 5)]);
    assert_eq!(packets[3..], [(early, 0, MTU), (early, 1, MTU), (last, 2, 5)]);
}

#[test]
fn only_the_last_packet_is_short_and_padded_however_a_message_is_gathered() {
    const LEN: usize = 2 * MTU + 5;
    let pieces = || [vec![0; 7], vec![0; MTU], vec![0; MTU - 2]];
    let (mut net, a, b) = pair();
    let at = net.region(b, &[0; LEN + 1]).offset(1);
    net.receives(b, 0..1, LEN);
    for (sender, wr) in [
        (0, SendWr::send(0, pieces())),
        (0, SendWr::write(0, pieces(), at)),
        (1, SendWr::read(0, pieces(), at)),
    ] {
        net.record();
        net.post_send(a, wr);
        assert_eq!(net.soon(a), successes(0..1));
        let own = net.log.iter().filter(|sent| sent.host == sender);
        let shapes = own.filter_map(|sent| Some((sent.payload_len, sent.data()?.meth.pad)));
        assert_eq!(Vec::from_iter(shapes), [(MTU, 0), (MTU, 0), (5, 3)]);
    }
}

#[test]
fn a_message_is_gathered_and_scattered_across_entries_of_any_kind() {
    let mut net = rough(setup());
    let (a, b) = net.connect(0, 1);
    let data = pattern(1, 1000);
    let (from, to) = (net.region(a, &data), net.region(b, &[0; 600]));
    let gather = [
        Sge::inline(&data[..7]),
        Sge::from(Vec::new()),
        Sge::Region { lkey: from.rkey, addr: 7, length: 500 },
        Bytes::copy_from_slice(&data[507..]).into(),
    ];
    let middle = Sge::Region { lkey: to.rkey, addr: 0, length: 600 };
    net.post_recv(b, RecvWr::new(1, [vec![0; 255].into(), middle, vec![0; 145].into()]));
    net.post_send(a, SendWr::send(2, gather));
    let list = net.success(b, 1).sg_list;
    let parts = [list[0].as_slice().unwrap(), &net.read(b, to, 600), list[2].as_slice().unwrap()];
    assert_eq!(parts.concat(), data);
}

#[test]
fn the_longest_message_has_65536_packets_and_one_byte_more_is_refused() {
    let mut net = Net::new(setup());
    let (a, b) = net.connect(0, 1);
    let data = Bytes::from(pattern(1, MTU << 16));
    net.receives(b, 0..1, data.len());
    net.post_send(a, SendWr::send(0, data.clone()));
    assert!(net.success(b, 0).data() == Some(&data[..]));
    net.success(a, 0);
    assert_eq!(net.counts(1).packets_received, 1 << 16);

    let source = net.region(b, &data);
    net.post_send(a, SendWr::read(1, vec![0; data.len()], source));
    assert!(net.success(a, 1).data() == Some(&data[..]));

    let (now, length) = (net.now(), data.len() + 1);
    let lkey = net.engine(0).reg_mr(a.pd, 0, Box::new(LengthOnly(length)), Access::all()).unwrap();
    let all = || Sge::Region { lkey, addr: 0, length };
    for wr in
        [SendWr::send(2, all()), SendWr::write(2, all(), source), SendWr::read(2, all(), source)]
    {
        let refused = net.engine(0).post_send(now, a.qp, a.tag, wr).unwrap_err();
        assert!(matches!(refused.error, Error::Limit { asked, .. } if asked == length));
    }
    assert_eq!((net.soon(a), net.state(a)), (vec![], QpState::Rts));
}

#[test]
fn a_refused_post_hands_its_buffers_back_and_changes_nothing() {
    let mut net = Net::new(setup());
    let [(a, b)] =
        connect(&mut net, |_, attr| (attr.max_send_wr, attr.max_recv_wr) = (1, 1), |_, _| {});
    let (now, remote) = (net.now(), net.region(b, &[0; 8]));
    let refuse = |net: &mut Net, wr: SendWr| {
        let len = wr.sg_list.byte_len();
        let refused = net.engine(0).post_send(now, a.qp, a.tag, wr).unwrap_err();
        assert_eq!(refused.wr.sg_list.byte_len(), len);
        refused.error
    };
    let many = SendWr::send(9, [b"x"; limits::MAX_SGE + 1]);
    assert!(matches!(refuse(&mut net, many), Error::Limit { .. }));
    let read_only = SendWr::read(9, Bytes::from_static(b"shared"), remote);
    assert!(matches!(refuse(&mut net, read_only), Error::Invalid(_)));
    let narrow = SendWr::new(9, SendWr::fetch_add(9, remote, 1).opcode, vec![0; 4]);
    assert!(matches!(refuse(&mut net, narrow), Error::Invalid(_)));
    net.sends(a, 0..1, 8);
    assert_eq!(refuse(&mut net, SendWr::send(9, vec![0; 8])), Error::QueueFull);
    net.receives(b, 0..1, 8);
    let refused = net.engine(1).post_recv(b.qp, b.tag, RecvWr::new(9, vec![0; 8])).unwrap_err();
    assert_eq!((refused.error, refused.wr.sg_list.byte_len()), (Error::QueueFull, 8));
    net.delivered(b, 0..1, 8);
    assert_eq!(net.soon(a), successes(0..1));
}

#[test]
fn an_unsignalled_request_completes_only_if_it_fails() {
    let (mut net, a, b) = pair();
    net.receives(b, 0..2, 4);
    net.post_send(a, SendWr::send(0, b"fits").unsignaled());
    net.post_send(a, SendWr::send(1, b"does not fit").unsignaled());
    assert_eq!(net.soon(a), [(1, RemInvReqErr)]);
}

#[test]
fn a_send_with_invalidate_ends_remote_access_as_it_completes() {
    let (mut net, [(a, b), (a1, _)]) = tagged(setup());
    let region = net.region(b, b"before");
    net.receives(b, 0..1, 2 * MTU);
    net.withhold(|meth| meth.tag == Tag(0) && meth.posn == Posn(0));
    net.post_send(a, SendWr::send_with_inv(0, pattern(0, 2 * MTU), region.rkey));
    net.run_for(MOMENT);
    net.post_send(a1, SendWr::write(1, b"during", region));
    net.success(a1, 1);
    net.heal();
    assert_eq!(net.success(b, 0).invalidated_rkey, Some(region.rkey));
    net.post_send(a1, SendWr::write(2, b"after!", region));
    assert_eq!(net.outcomes(a1, 1), [(2, RemAccessErr)]);
    assert_eq!(net.read(b, region, 6), b"during");

    net.receives(b, 3..4, 8);
    net.post_send(a, SendWr::send_with_inv(3, b"again", region.rkey));
    assert_eq!(net.outcomes(a, 2), [(0, Success), (3, RemAccessErr)]);
    assert_eq!(net.soon(b), [(3, LocAccessErr)]);
}

#[test]
fn a_send_cannot_invalidate_a_key_that_is_unknown_foreign_or_without_the_right() {
    for (exists, own_domain, right) in
        [(false, true, true), (true, false, true), (true, true, false)]
    {
        let (mut net, a, b) = pair();
        let engine = net.engine(1);
        let pd = if own_domain { b.pd } else { engine.alloc_pd() };
        let mut access = Access::all();
        access.set(Access::REMOTE_INVALIDATE, right);
        let key = engine.reg_mr(pd, 0, Box::new(LengthOnly(8)), access).unwrap();
        net.receives(b, 0..1, 8);
        net.post_send(a, SendWr::send_with_inv(0, b"data", if exists { key } else { Key(!key.0) }));
        assert_eq!((net.soon(a), net.soon(b)), (vec![(0, RemAccessErr)], vec![(0, LocAccessErr)]));
        assert_eq!(net.acks_of(1)[0].status, AckStatus::Nak(NakCode::AddressInvalid));
    }
}
