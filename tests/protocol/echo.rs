//! Echo (8.7.1), and answers to senders that we have no connection with.

use metaroce::proto::EchoRequest;
use metaroce::wire::{
    Body, Control, ControlKind, Echo, EchoState, FlowId, Header, PortSet, QpNum, Tag, Timestamp,
};
use metaroce_tests::{Net, Setup, ms, us};

use crate::load::fabric;
use crate::scripted::{MTU, Script};

fn control(kind: ControlKind) -> Body {
    Body::Control(Control { id: 1, timestamp: Timestamp(2), kind })
}

#[test]
fn a_response_repeats_the_request() {
    let mut net = fabric(2, 3, |profile| (profile.flows.transmit, profile.flows.receive) = (5, 9));
    net.engine(1).set_drained(0, true).unwrap();
    let mut request = EchoRequest::new(2, Net::addr(1, 2), 77);
    request.payload = b"are you here"[..].into();
    net.record();
    let now = net.now();
    net.engine(0).post_echo(now, request).unwrap();
    net.run_for(ms(1));
    let reply = net.engine(0).poll_echo().unwrap();
    assert_eq!((reply.id, reply.port, &reply.payload[..]), (77, 2, &b"are you here"[..]));
    assert_eq!((reply.echo.flows, reply.echo.active_ports), (9, PortSet(0b110)));
    assert!((us(20)..us(21)).contains(&reply.rtt));
    assert_eq!(Vec::from_iter(net.log.iter().map(|sent| sent.header.flow)), [FlowId(0); 2]);
}

#[test]
fn a_response_names_what_is_wrong() {
    let mut net = Net::new(Setup { hosts: 3, planes: 2, ..Setup::default() });
    let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
    net.join(a, b, |rtr, _| rtr.pairs.truncate(1));
    let too_high = net.setup.profile.flows.receive;
    for (host, port, qp, tag, flow, state) in [
        (0, 0, b.qp, 0, too_high - 1, EchoState::OK),
        (0, 0, QpNum(1), 0, 0, EchoState::UNKNOWN_QP),
        (0, 0, b.qp, 1, 0, EchoState::UNKNOWN_TAG),
        (2, 0, b.qp, 0, 0, EchoState::FOREIGN_SOURCE),
        (0, 1, b.qp, 0, 0, EchoState::FOREIGN_DESTINATION),
        (0, 0, b.qp, 0, too_high, EchoState::FLOW_UNSUPPORTED),
    ] {
        let mut request = EchoRequest::new(0, Net::addr(1, port), 0);
        (request.qp, request.tag, request.flow) = (qp, Tag(tag), FlowId(flow));
        net.record();
        let now = net.now();
        net.engine(host).post_echo(now, request).unwrap();
        net.run_for(ms(1));
        let echo = net.engine(host).poll_echo().unwrap().echo;
        assert_eq!((echo.state, echo.tag), (state, Tag(tag)));
        assert_eq!(Vec::from_iter(net.log.iter().map(|sent| sent.header.flow)), [FlowId(flow); 2]);
    }
}

#[test]
fn control_packets_that_ask_nothing_are_dropped() {
    let mut s = Script::new(|_| {});
    let unknown = s.header(0, control(ControlKind::Other(9)));
    let unasked = s.header(0, control(ControlKind::EchoResponse(Echo::default())));
    for header in [unknown, Header { dst_qp: QpNum(1), ..unasked }] {
        s.expect_drop("dropped_control", |s| s.arrive(&header, &[], false));
    }
}

#[test]
fn answers_to_strangers_and_to_echoes_are_rate_limited() {
    const ASKED: usize = 10_000;
    let mut s = Script::new(|_| {});
    let echo = s.header(0, control(ControlKind::EchoRequest(Echo::default())));
    let data = s.packet(0, |data| data.meth.ack_request = true);
    // Each is asked for a tenth of a second, after a second of rest.
    let mut answers = |header: Header| {
        s.wait(ms(1000));
        let ask = |_| {
            s.arrive(&header, &[0; MTU], false);
            s.wait(us(10)).len()
        };
        (0..ASKED).map(ask).sum::<usize>()
    };
    let stray = |header| Header { dst_qp: QpNum(1), ..header };
    let counts = [stray(echo), stray(data), echo].map(&mut answers);
    assert!(counts.iter().all(|count| (1..ASKED / 10).contains(count)), "{counts:?}");
    let suppressed = 3 * ASKED - counts.iter().sum::<usize>();
    assert_eq!(s.counters().replies_suppressed, suppressed as u64);
}

#[test]
fn a_device_tells_its_planes_only_once_it_announces_them() {
    let mut net = fabric(2, 3, |_| {});
    let planes = Vec::from_iter((0..3).map(|port| Net::addr(1, port).ip()));
    let ask = |net: &mut Net, nonce| {
        net.engine(0).ask_planes(1, Net::addr(1, 1), nonce).unwrap();
        net.run_for(ms(1));
        net.engine(0).poll_planes()
    };
    assert_eq!(ask(&mut net, 7), None);
    net.engine(1).announce_planes();
    assert_eq!(ask(&mut net, 8), Some(planes));

    // The answer to a question that has been replaced is dropped.
    net.engine(0).ask_planes(1, Net::addr(1, 1), 9).unwrap();
    net.engine(0).ask_planes(1, Net::addr(0, 1), 10).unwrap();
    net.run_for(ms(1));
    assert_eq!(net.engine(0).poll_planes(), None);
}

#[test]
fn a_list_of_planes_ends_at_an_address_that_is_no_host() {
    let mut setup = Setup { planes: 3, ..Setup::default() };
    setup.configure = |_, config| config.addresses[1] = std::net::Ipv4Addr::BROADCAST.into();
    let mut net = Net::new(setup);
    net.engine(1).announce_planes();
    net.engine(0).ask_planes(0, Net::addr(1, 0), 7).unwrap();
    net.run_for(ms(1));
    assert_eq!(net.engine(0).poll_planes(), Some(vec![Net::addr(1, 0).ip()]));
}
