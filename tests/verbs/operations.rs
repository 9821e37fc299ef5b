//! Every operation, size and kind of operand.

use metaroce_verbs::{BytesMut, Mtu, RecvWr, SendWr, SgList, Sge, WcOpcode, WcStatus};

use crate::support::*;

const MTU: usize = Mtu::Mtu4096.bytes();
const SIZES: [usize; 11] =
    [0, 1, 3, MTU - 1, MTU, MTU + 1, 2 * MTU, 3 * MTU - 1, 16 * MTU, 16 * MTU + 1, (4 << 20) + 5];

#[test]
fn sends_of_every_size_arrive_whole() {
    let (a, b) = pair();
    for len in SIZES {
        transfer(&a.qp, &b.qp, len);

        let data = pattern(len, 1);
        b.qp.post_recv(room(7, len + 100)).unwrap();
        assert_eq!(
            perform(&a.qp, SendWr::send_with_imm(8, data.clone(), 99)).opcode,
            WcOpcode::Send
        );
        let wc = success(&b.cq);
        assert_eq!(
            (wc.wr_id, wc.opcode, wc.byte_len, wc.imm_data),
            (7, WcOpcode::Recv, len, Some(99))
        );
        assert_eq!((wc.qp_num, wc.sg_list.byte_len()), (b.qp.qp_num(), len + 100));
        assert!(wc.data() == Some(&data));
    }
}

#[test]
fn writes_of_every_size_touch_only_their_range() {
    let (a, b) = pair();
    for len in SIZES {
        let mr = region(&b.pd, len + 2);
        let (first, second, at) = (pattern(len, 1), pattern(len, 2), mr.remote().offset(1));
        assert_eq!(perform(&a.qp, SendWr::write(1, first.clone(), at)).opcode, WcOpcode::RdmaWrite);
        assert!(contents(&mr) == [&[0][..], &first, &[0]].concat(), "{len} bytes");

        b.qp.post_recv(RecvWr::empty(2)).unwrap();
        perform(&a.qp, SendWr::write_with_imm(3, second.clone(), at, 5));
        let wc = success(&b.cq);
        assert_eq!(
            (wc.opcode, wc.byte_len, wc.imm_data),
            (WcOpcode::RecvRdmaWithImm, len, Some(5))
        );
        assert!(contents(&mr) == [&[0][..], &second, &[0]].concat(), "{len} bytes");
    }
    assert!(b.cq.poll().is_none());
}

#[test]
fn reads_of_every_size_fetch_their_range() {
    let (a, b) = pair();
    for len in SIZES {
        let (mr, data) = (region(&b.pd, len + 2), pattern(len, 1));
        mr.write(1, &data).unwrap();
        let at = mr.remote().offset(1);
        let wc = perform(&a.qp, SendWr::read(1, BytesMut::zeroed(len), at));
        assert!(wc.opcode == WcOpcode::RdmaRead && wc.data() == Some(&data), "{len} bytes");

        b.qp.post_recv(RecvWr::empty(2)).unwrap();
        let wc = perform(&a.qp, SendWr::read_with_imm(3, BytesMut::zeroed(len), at, 6));
        assert!(wc.data() == Some(&data), "{len} bytes");
        let wc = success(&b.cq);
        assert_eq!((wc.opcode, wc.imm_data), (WcOpcode::RecvReadWithImm, Some(6)));
    }
}

#[test]
fn every_mtu_carries_the_sizes_around_it() {
    for mtu in Mtu::ALL {
        let (a, b) = pair_with(&options().max_mtu(mtu));
        assert_eq!(a.qp.stats().mtu, mtu);
        for len in [mtu.bytes() - 1, mtu.bytes(), mtu.bytes() + 1, 70 * mtu.bytes()] {
            transfer(&a.qp, &b.qp, len);
        }
    }
}

#[test]
fn atomics_return_the_value_before() {
    let (a, b) = pair();
    let mr = region(&b.pd, 16);
    let at = mr.remote().offset(8);
    let before = |wr| perform(&a.qp, wr).atomic_value.unwrap();
    assert_eq!(before(SendWr::fetch_add(1, at, 5)), 0);
    assert_eq!(before(SendWr::compare_swap(2, at, 4, 100)), 5);
    assert_eq!(before(SendWr::compare_swap(3, at, 5, u64::MAX)), 5);
    assert_eq!(before(SendWr::fetch_add(4, at, 3)), u64::MAX);
    assert_eq!(contents(&mr), [[0; 8], 2u64.to_ne_bytes()].concat());
}

#[test]
fn a_send_with_invalidate_ends_remote_access() {
    let (a, b) = pair();
    let mr = region(&b.pd, 8);
    b.qp.post_recv(room(1, 4)).unwrap();
    perform(&a.qp, SendWr::send_with_inv(2, b"done", mr.rkey()));
    assert_eq!(success(&b.cq).invalidated_rkey, Some(mr.rkey()));
    a.qp.post_send(SendWr::write(3, b"too late", mr.remote())).unwrap();
    assert_eq!(next(&a.cq).status, WcStatus::RemAccessErr);
    assert_eq!(contents(&mr), [0; 8]);
}

#[test]
fn entries_of_every_kind_are_gathered_and_scattered() {
    let (a, b) = pair();
    let data = pattern(3 * MTU, 1);
    let (source, target) = (region(&a.pd, 2 * MTU), region(&b.pd, MTU));
    source.write(9, &data[5000..9000]).unwrap();
    let gather = [
        Sge::inline(&data[..7]),
        data.slice(7..5000).into(),
        BytesMut::new().into(),
        source.sge(9..4009),
        data[9000..].to_vec().into(),
    ];
    let scatter =
        [BytesMut::zeroed(1).into(), target.sge(..), BytesMut::zeroed(2 * MTU - 1).into()];
    b.qp.post_recv(RecvWr::new(1, scatter)).unwrap();
    assert_eq!(perform(&a.qp, SendWr::send(2, gather)).sg_list.len(), 5);
    let parts = success(&b.cq).sg_list;
    assert!(
        [parts[0].as_slice().unwrap(), &contents(&target), parts[2].as_slice().unwrap()].concat()
            == data
    );

    let scatter = [source.sge(..100), BytesMut::zeroed(MTU - 100).into()];
    let parts = perform(&a.qp, SendWr::read(3, scatter, target.remote())).sg_list;
    assert!(
        [&contents(&source)[..100], parts[1].as_slice().unwrap()].concat() == contents(&target)
    );
}

#[test]
fn inline_data_is_copied_when_posted() {
    let (a, b) = pair();
    for len in [1, 64, 65] {
        let mut data = vec![1; len];
        a.qp.post_send(SendWr::send(1, Sge::inline(&data)).unsignaled()).unwrap();
        data.fill(2);
        b.qp.post_recv(room(2, len)).unwrap();
        assert_eq!(success(&b.cq).data(), Some(&vec![1; len][..]));
    }
}

#[test]
fn batches_keep_their_order_and_only_signalled_requests_complete() {
    let (a, b) = pair();
    let message = |id: u64| pattern(id as usize * 31, id);
    let mut receives = (0..500).map(|id| room(id, 16_000)).collect();
    b.qp.post_recv_batch(&mut receives).unwrap();
    let send = |id| SendWr::send(id, message(id));
    let mut sends =
        (0..500).map(|id| if id % 100 == 99 { send(id) } else { send(id).unsignaled() }).collect();
    a.qp.post_send_batch(&mut sends).unwrap();
    assert!(sends.is_empty() && receives.is_empty());

    let mut wcs = Vec::new();
    eventually("all arrived", || {
        assert!(b.cq.poll_cq(64, &mut wcs) <= 64);
        wcs.len() == 500
    });
    for (id, wc) in (0..).zip(&wcs) {
        assert!(wc.wr_id == id && wc.data() == Some(&message(id)), "message {id}");
    }
    assert_eq!([(); 5].map(|()| success(&a.cq).wr_id), [99, 199, 299, 399, 499]);
    assert!(a.cq.poll().is_none());
}

#[test]
fn a_fenced_write_waits_for_the_read_before_it() {
    let (a, b) = pair();
    let (mr, old) = (region(&b.pd, 1 << 20), pattern(1 << 20, 1));
    mr.write(0, &old).unwrap();
    a.qp.post_send(SendWr::read(1, BytesMut::zeroed(1 << 20), mr.remote())).unwrap();
    a.qp.post_send(SendWr::write(2, pattern(1 << 20, 2), mr.remote()).fenced()).unwrap();
    assert!(success(&a.cq).data() == Some(&old));
    assert_eq!(success(&a.cq).wr_id, 2);
    assert!(contents(&mr) == pattern(1 << 20, 2));
}

#[test]
fn a_request_completes_before_its_reply_on_a_shared_queue() {
    // A repeated packet would change the order, so give a busy machine no cause for one.
    let mut profile = metaroce_verbs::Profile::local();
    profile.recovery.eager = false;
    (profile.recovery.min_rto, profile.recovery.max_rto) = (PATIENCE, PATIENCE);
    let (a, b) = pair_with(&options().profile(profile));
    (0..300).for_each(|id| b.qp.post_recv(room(id, 8)).unwrap());
    let echo = move || {
        for _ in 0..300 {
            let request: SgList = success(&b.cq).sg_list;
            b.qp.post_send(SendWr::send(0, request).unsignaled()).unwrap();
        }
        b
    };
    both(echo, || {
        for round in 0..300 {
            a.qp.post_recv(room(round, 8)).unwrap();
            a.qp.post_send(SendWr::send(round, &round.to_be_bytes())).unwrap();
            let order = [(); 2].map(|()| success(&a.cq).opcode);
            assert_eq!(order, [WcOpcode::Send, WcOpcode::Recv], "round {round}");
        }
    });
}

#[test]
fn a_receive_that_only_an_immediate_consumed_has_no_data() {
    let (a, b) = pair();
    let mr = region(&b.pd, 8);
    for wr in [
        SendWr::write_with_imm(1, b"written", mr.remote(), 7),
        SendWr::read_with_imm(2, vec![0; 7], mr.remote(), 7),
    ] {
        b.qp.post_recv(metaroce_verbs::RecvWr::new(3, b"old bytes".to_vec())).unwrap();
        perform(&a.qp, wr);
        let wc = success(&b.cq);
        assert_eq!((wc.imm_data, wc.byte_len, wc.data()), (Some(7), 7, None));
    }
}

#[test]
fn requests_and_completions_print_lengths_and_no_payload() {
    let (a, b) = pair();
    b.qp.post_recv(room(1, 1 << 20)).unwrap();
    let wr = SendWr::send(2, [pattern(100_000, 1).into(), metaroce_verbs::Sge::inline(b"secret")]);
    let request = format!("{wr:?}");
    assert!(request.contains("[Shared(100000 bytes), Inline(6 bytes)]"), "{request}");
    perform(&a.qp, wr);
    let completion = format!("{:?}", success(&b.cq));
    assert!(completion.contains("Owned(1048576 bytes)") && completion.len() < 500);
}
