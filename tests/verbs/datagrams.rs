//! Unreliable datagram queue pairs.

use metaroce_verbs::{Context, Cq, Grh, Mtu, QKey, QpInitAttr, SendWr, UdQp, UdTarget};

use crate::support::{device, eventually, pattern, room, says, success};

pub(crate) const QKEY: QKey = QKey(0x1234);

pub(crate) fn ud_qp(context: &Context) -> (UdQp, Cq) {
    let cq = context.create_cq(16).unwrap();
    let qp = context.alloc_pd().create_ud_qp(&QpInitAttr::new(&cq, &cq), Mtu::Mtu4096).unwrap();
    qp.start(QKEY).unwrap();
    (qp, cq)
}

#[test]
fn a_server_answers_strangers_from_their_grh_alone() {
    let hub = device();
    let (server, requests) = ud_qp(&hub);
    let address = hub.config().planes[0].addr;
    // The second client shares the server's address, so it listens on another port.
    for (seed, context) in (0..).zip([device(), Context::open(hub.config().clone()).unwrap()]) {
        let (client, replies) = ud_qp(&context);
        server.post_recv(room(0, Grh::LEN + 4096)).unwrap();
        client.post_recv(room(0, Grh::LEN + 4096)).unwrap();
        let ah = context.create_ah(address).unwrap();
        let to = UdTarget { ah, qp_num: server.qp_num(), qkey: QKEY };
        client.post_send(SendWr::send(1, pattern(4096, seed)).unsignaled(), to).unwrap();

        let request = success(&requests);
        let (grh, message) = request.data().unwrap().split_at(Grh::LEN);
        let ah = hub.create_ah_from_grh(Grh::from_bytes(grh).unwrap()).unwrap();
        let back = UdTarget { ah, qp_num: request.src_qp.unwrap(), qkey: QKEY };
        server.post_send(SendWr::send_with_imm(1, message, 9).unsignaled(), back).unwrap();

        let reply = success(&replies);
        assert_eq!(reply.data().unwrap()[Grh::LEN..], pattern(4096, seed));
        assert_eq!((reply.imm_data, reply.src_qp), (Some(9), Some(server.qp_num())));
    }
}

#[test]
fn a_wrong_qkey_delivers_nothing() {
    let context = device();
    let (qp, cq) = ud_qp(&context);
    qp.post_recv(room(0, 64)).unwrap();
    let ah = context.create_ah(context.config().planes[0].addr).unwrap();
    let to = UdTarget { ah, qp_num: qp.qp_num(), qkey: QKey(1) };
    qp.post_send(SendWr::send(1, b"data").unsignaled(), to).unwrap();
    eventually("the drop is counted", || context.stats().counters.dropped_datagram_bad_qkey == 1);
    qp.set_qkey(QKey(1)).unwrap();
    qp.post_send(SendWr::send(2, b"more").unsignaled(), to).unwrap();
    assert_eq!(&success(&cq).data().unwrap()[Grh::LEN..], b"more");
}

#[test]
fn an_address_handle_needs_a_unicast_address_of_a_family_that_we_have() {
    let context = device();
    says(context.create_ah([224, 0, 0, 1].into()).unwrap_err(), "unicast");
    says(context.create_ah(std::net::Ipv6Addr::LOCALHOST.into()).unwrap_err(), "::1");
}
