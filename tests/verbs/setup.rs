//! Connection set-up that succeeds.

use std::net::{IpAddr, TcpStream};

use metaroce_verbs::limits::MAX_PRIVATE_DATA;
use metaroce_verbs::{
    Access, Context, DeviceConfig, Endpoint, Mtu, Profile, Psn, QpInitAttr, QpNum, QpState, SendWr,
    Tag, connect, listen,
};

use crate::setup_faults::unheard_port;
use crate::support::*;

#[test]
fn both_sides_learn_the_same_things() {
    let (question, answer) = (pattern(MAX_PRIVATE_DATA, 1), pattern(3, 2));
    for mtus in [[Mtu::Mtu1024, Mtu::Mtu8192], [Mtu::Mtu4096, Mtu::Mtu1024]] {
        let listener = listener(&options().private_data(&answer).max_mtu(mtus[1]));
        let addr = listener.local_addr();
        let (a, b) = join(&options().private_data(&question).max_mtu(mtus[0]), listener);
        assert_eq!((a.peer.addr, &a.peer.private_data), (addr, &answer));
        assert!(b.peer.private_data == question);
        for (end, other) in [(&a, &b), (&b, &a)] {
            assert_eq!(end.peer.endpoint, other.qp.endpoint());
            assert_eq!(
                (end.qp.state(), end.peer.mtu, end.qp.stats().mtu),
                (QpState::Rts, Mtu::Mtu1024, Mtu::Mtu1024)
            );
        }
    }
}

#[test]
fn the_peer_can_receive_as_soon_as_connect_returns() {
    let pd = device().alloc_pd();
    let (mr, listener) = (region(&pd, 8), listener(&options().pd(&pd)));
    let addr = listener.local_addr();
    both(
        move || listener.accept().unwrap(),
        || {
            let a = connect(addr, &options()).unwrap();
            perform(&a.qp, SendWr::write(1, b"at once.", mr.remote()));
        },
    );
    assert_eq!(pd.context().stats().counters.dropped_qp_not_ready, 0);
}

#[test]
fn with_no_planes_a_listener_keeps_one_device_for_its_address() {
    let (addr, options) = (own_address(), options_on(DeviceConfig::new(Vec::new())));
    let listener = listen(any_port(addr), &options).unwrap();
    let at = listener.local_addr();
    let accept = move || [(); 2].map(|()| listener.accept().unwrap());
    let (servers, clients) = both(accept, || [(); 2].map(|()| connect(at, &options).unwrap()));
    assert_eq!(servers[0].context().stats().qps.len(), 2);
    for (client, server) in clients.iter().zip(&servers) {
        assert_eq!(client.peer.endpoint.planes, [addr]);
        assert_eq!(server.peer.endpoint.planes, [server.peer.addr.ip()]);
        transfer(&client.qp, &server.qp, 100);
    }
}

#[test]
fn sides_with_different_profiles_understand_each_other() {
    let mut plain = Profile::local();
    plain.packets.send_last = false;
    let (a, b) =
        join(&options().profile(plain), listener(&options().profile_name("long-distance")));
    // Without Send Last, only the receive's length tells where whole packets end.
    for len in [100, 4096, 8192] {
        transfer(&a.qp, &b.qp, len);
        transfer(&b.qp, &a.qp, len);
    }
}

#[test]
fn a_handshake_does_not_take_the_peer_to_send_as_we_do() {
    let (mut plain, mut config) = (Profile::local(), config(1));
    plain.packets.send_last = false;
    config.profiles = config.profiles.with_profile("plain", plain).with_default("plain").unwrap();
    let [a, b] = [Context::open(config).unwrap(), device()].map(|it| new_qp(&it.alloc_pd()));
    wire(&a, &b);
    // Only the receive's length tells where this one ends.
    transfer(&a, &b, 8192);
}

#[test]
fn further_connections_to_a_device_are_not_proven_each() {
    const COUNT: u64 = 100;
    let (client, listener) = (device(), listener(&options()));
    let (addr, options) = (listener.local_addr(), options().context(&client));
    let accept = move || Vec::from_iter((0..COUNT).map(|_| listener.accept().unwrap()));
    let (servers, clients) =
        both(accept, || Vec::from_iter((0..COUNT).map(|_| connect(addr, &options).unwrap())));
    // A proof takes three.
    assert!((1..COUNT).contains(&client.stats().counters.probes_sent));

    let ends = [&clients[0], &servers[0]];
    let qps = ends.map(|end| new_qp(&end.pd));
    for ((qp, end), theirs) in qps.iter().zip(ends).zip([qps[1].endpoint(), qps[0].endpoint()]) {
        qp.modify_to_init(Access::all()).unwrap();
        qp.modify_to_rtr(end.peer.rtr_attr(theirs.qp_num, theirs.psn)).unwrap();
        qp.modify_to_rts(qp.rts_attr()).unwrap();
    }
    transfer(&qps[0], &qps[1], 100_000);
}

#[test]
fn connect_waits_for_a_late_listener_if_asked_to() {
    let (_held, addr) = unheard_port();
    let listen_late = move || {
        std::thread::sleep(std::time::Duration::from_millis(100));
        listen(addr, &options()).unwrap().accept().unwrap()
    };
    let (b, a) = both(listen_late, || connect(addr, &options().retry(true)).unwrap());
    transfer(&a.qp, &b.qp, 100);
}

#[test]
fn the_port_is_free_once_the_listener_is_dropped() {
    let first = listen(any_port(own_address()), &options()).unwrap();
    let addr = first.local_addr();
    let (a, b) = join(&options(), first);
    // A child of another test may hold a copy of the socket between its fork and its exec.
    eventually("the port was closed", || TcpStream::connect(addr).is_err());
    listen(addr, &options()).unwrap();
    transfer(&a.qp, &b.qp, 100);
}

#[test]
fn own_queue_pairs_connect_with_their_tags_and_early_receives() {
    let listener = listener(&options());
    let addr = listener.local_addr();
    let serve = move || {
        let request = listener.request().unwrap();
        assert_eq!((request.private_data(), request.tags()), (&b"who?"[..], &[Tag(0), Tag(7)][..]));
        assert_eq!(request.local_addr(), addr);
        let qp = new_qp(&request.alloc_pd().unwrap());
        let tag = qp.create_tag(Tag(7), &QpInitAttr::new(qp.send_cq(), qp.recv_cq())).unwrap();
        let (from, endpoint) = (request.peer_addr(), request.endpoint().clone());
        let peer = request.accept_into(&qp, b"me").unwrap();
        assert_eq!((peer.addr, peer.endpoint), (from, endpoint));
        perform(&tag, SendWr::send(1, b"welcome"));
    };
    let qp = new_qp(&device().alloc_pd());
    let attr = QpInitAttr::new(qp.send_cq(), qp.recv_cq());
    let tag = qp.create_tag(Tag(7), &attr).unwrap();
    drop(qp.create_tag(Tag(8), &attr).unwrap());
    qp.modify_to_init(Access::all()).unwrap();
    tag.post_recv(room(2, 7)).unwrap();
    let ((), peer) = both(serve, || qp.connect(addr, &options().private_data("who?")).unwrap());
    assert_eq!(peer.private_data, "me");
    assert_eq!(success(qp.recv_cq()).data(), Some(&b"welcome"[..]));
}

#[test]
fn an_endpoint_survives_as_bytes_and_nothing_else_passes_for_one() {
    let planes: Vec<IpAddr> = vec!["10.1.2.3".parse().unwrap(), "fd00::7".parse().unwrap()];
    let endpoint = Endpoint::new(QpNum(77), Psn(5), 2766, planes);
    let bytes = endpoint.to_bytes();
    assert_eq!((bytes.len(), &Endpoint::from_bytes(&bytes).unwrap()), (44, &endpoint));
    assert!((0..bytes.len()).all(|len| Endpoint::from_bytes(&bytes[..len]).is_err()));
    for planes in [vec![], vec![[0, 0, 0, 0].into()], vec![endpoint.planes[0]; 17]] {
        let bytes = Endpoint::new(QpNum(77), Psn(5), 2766, planes).to_bytes();
        says(Endpoint::from_bytes(&bytes).unwrap_err(), "not a metaroce endpoint");
    }
}
