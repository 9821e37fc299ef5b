//! Each limit of `docs/limits.md` can be reached. One more is refused with a sentence, waits, or
//! is counted.

use std::fmt::Debug;
use std::sync::Arc;

use metaroce::proto::limits::*;
use metaroce::proto::{
    Access, Addressing, EchoRequest, Engine, EngineConfig, Error, Event, LengthOnly, MwType,
    RecvWr, RemoteAddr, SendWr, SgList, TagAttr, Transition, WcStatus,
};
use metaroce::wire::{
    Body, Control, ControlKind, Echo, FlowId, Header, Mtu, QpNum, Tag, Timestamp,
};
use metaroce_tests::{Action, End, Net, Setup, ms, us};

use crate::scripted::{PEER, Script};

/// Holds `attempt` to `limit`.
#[track_caller]
fn holds<T: Debug>(limit: usize, mut attempt: impl FnMut(usize) -> Result<T, Error>) {
    attempt(limit).unwrap();
    refused(limit, attempt(limit + 1));
}

#[track_caller]
fn refused<T: Debug>(limit: usize, outcome: Result<T, Error>) {
    let text = outcome.unwrap_err().to_string();
    let (start, end) = (format!("{} ", limit + 1), format!(" is above the limit of {limit}"));
    assert!(text.starts_with(&start) && text.ends_with(&end), "{text}");
}

#[test]
fn sizes_are_taken_up_to_their_limits() {
    holds(MAX_PORTS, |ports| Engine::new(EngineConfig::new(ports, 1)).map(drop));
    let mut net = Net::new(Setup::default());
    let ((a, b), now) = (net.connect(0, 1), net.now());
    let (spare, rtr) = (net.create_qp(0, |_| {}), net.rtr_attr(b));
    let engine = net.engine(0);
    holds(MAX_CQ_DEPTH, |depth| engine.create_cq(depth));
    holds(MAX_CQ_DEPTH, |depth| engine.resize_cq(a.cq, depth));
    holds(MAX_QUEUE_DEPTH, |depth| engine.create_srq(a.pd, depth));
    for sending in [true, false] {
        holds(MAX_QUEUE_DEPTH, |depth| {
            let mut attr = TagAttr::new(a.cq, a.cq);
            *if sending { &mut attr.max_send_wr } else { &mut attr.max_recv_wr } = depth;
            engine.create_qp(a.pd, attr)
        });
    }
    let entries = |count| (0..count).map(|_| vec![0]).collect::<SgList>();
    holds(MAX_SGE, |count| {
        engine.post_send(now, a.qp, a.tag, SendWr::send(0, entries(count))).map_err(|it| it.error)
    });
    holds(MAX_SGE, |count| {
        engine.post_recv(a.qp, a.tag, RecvWr::new(0, entries(count))).map_err(|it| it.error)
    });
    holds(MAX_ECHO_PAYLOAD, |len| {
        let mut request = EchoRequest::new(0, Net::addr(1, 0), 0);
        request.payload = vec![0; len].into();
        engine.post_echo(now, request)
    });
    holds(MAX_PORT_PAIRS, |count| {
        let mut rtr = rtr.clone();
        rtr.pairs = vec![rtr.pairs[0]; count];
        [Transition::Reset, Transition::Init(Access::all()), Transition::Rtr(rtr)]
            .into_iter()
            .try_for_each(|step| engine.modify_qp(now, spare.qp, step))
    });
}

#[test]
fn a_queue_pair_has_every_tag_and_no_more_than_the_most_flows() {
    let mut net = Net::new(Setup::default());
    let a = net.create_qp(0, |_| {});
    let (attr, mut rtr, now) = (TagAttr::new(a.cq, a.cq), net.rtr_attr(a), net.now());
    (1..=u8::MAX).for_each(|tag| net.engine(0).create_tag(a.qp, Tag(tag), attr).unwrap());
    net.modify(a, Transition::Init(Access::all()));
    let mut with_flows = |count: usize| {
        let flows = &mut Arc::make_mut(&mut rtr.profile).flows;
        (flows.transmit, flows.receive) = (count as u16, count as u16);
        net.engine(0).modify_qp(now, a.qp, Transition::Rtr(rtr.clone()))
    };
    let text = with_flows(MAX_FLOWS + 1).unwrap_err().to_string();
    assert!(text.contains("flows.") && text.contains("256"), "{text}");
    with_flows(MAX_FLOWS).unwrap();
}

#[test]
fn a_device_takes_the_most_queue_pairs_and_regions_and_has_room_again_once_one_goes() {
    // The second device on an address has the fewest numbers to give.
    let mut net =
        Net::new(Setup { configure: |_, config| config.udp_port += 1, ..Setup::default() });
    let (a, now) = (net.create_qp(0, |_| {}), net.now());
    let (engine, attr) = (net.engine(0), TagAttr::new(a.cq, a.cq));
    (1..MAX_QPS).for_each(|_| _ = engine.create_qp(a.pd, attr).unwrap());
    refused(MAX_QPS, engine.create_qp(a.pd, attr));
    refused(MAX_QPS, engine.create_ud_qp(a.pd, attr, Mtu::Mtu1024));
    engine.destroy_qp(now, a.qp, a.tag);
    engine.create_qp(a.pd, attr).unwrap();

    let register =
        |engine: &mut Engine| engine.reg_mr(a.pd, 0, Box::new(LengthOnly(1)), Access::all());
    let last = (0..MAX_REGIONS).map(|_| register(engine).unwrap()).last().unwrap();
    refused(MAX_REGIONS, register(engine));
    engine.dereg_mr(last).unwrap();
    register(engine).unwrap();
}

#[test]
fn a_device_takes_the_most_windows_and_has_room_again_once_one_goes() {
    let mut net = Net::new(Setup::default());
    let pd = net.create_qp(0, |_| {}).pd;
    let engine = net.engine(0);
    let last = (0..MAX_WINDOWS).map(|_| engine.alloc_mw(pd, MwType::Two).unwrap()).last().unwrap();
    refused(MAX_WINDOWS, engine.alloc_mw(pd, MwType::One));
    engine.dealloc_mw(last);
    engine.alloc_mw(pd, MwType::One).unwrap();
}

#[test]
fn a_device_beyond_the_first_128_of_its_address_takes_63_queue_pairs() {
    let mut net =
        Net::new(Setup { configure: |_, config| config.udp_port += 128, ..Setup::default() });
    let a = net.create_qp(0, |_| {});
    let (engine, attr) = (net.engine(0), TagAttr::new(a.cq, a.cq));
    (1..63).for_each(|_| _ = engine.create_qp(a.pd, attr).unwrap());
    refused(63, engine.create_qp(a.pd, attr));
}

#[test]
fn forty_thousand_connections_each_carry_a_message_and_stay_alive() {
    let mut net = Net::new(Setup::default());
    net.checker = None;
    let connect = |_| {
        let (a, b) = (net.create_qp(0, |_| {}), net.create_qp(1, |_| {}));
        net.join(a, b, |rtr, _| rtr.keepalive = true);
        net.post_recv(b, RecvWr::new(0, vec![0; 4]));
        net.post_send(a, SendWr::send(0, &b.qp.0.to_be_bytes()));
        (a, b)
    };
    let ends: Vec<_> = (0..40_000).map(connect).collect();
    // Long enough for a peer whose echoes were crowded out to count as gone.
    net.run_for(ms(8000));
    for (a, b) in ends {
        assert_eq!(net.poll(a).unwrap().status, WcStatus::Success);
        assert_eq!(net.poll(b).unwrap().data(), Some(&b.qp.0.to_be_bytes()[..]));
    }
    assert_eq!([net.events(0).len(), net.events(1).len()], [0, 0]);
}

#[test]
fn an_address_has_1152_devices_which_their_queue_pair_numbers_tell_apart() {
    let addressing = Addressing::default();
    assert_eq!(addressing.ports().len(), 1152);
    for (place, port) in addressing.ports().enumerate() {
        let numbers = addressing.qp_numbers(port);
        assert!(
            numbers.len() >= if place < 128 { MAX_QPS } else { 64 } && numbers.end < 1 << 24,
            "{numbers:?}"
        );
        let ends = [numbers.start, numbers.end - 1];
        assert_eq!(ends.map(|number| addressing.port_of(QpNum(number))), [port; 2]);
    }
}

#[test]
fn messages_and_reads_beyond_their_limits_wait_and_then_go() {
    type Request = fn(u64, RemoteAddr) -> SendWr;
    let read: Request = |id, at| SendWr::read(id, vec![0; 4], at);
    let write: Request = |id, at| SendWr::write(id, b"data", at);
    for (request, limit) in [(write, MESSAGE_WINDOW.into()), (read, 128)] {
        let mut net = Net::new(Setup::default());
        let (a, b) = net.connect(0, 1);
        let at = net.region(b, b"data");
        // No response arrives, so the read that comes first stays under way.
        net.filter(|sent| match sent.data() {
            Some(_) if sent.host == 1 => Action::Drop,
            _ => Action::Pass,
        });
        net.post_send(a, read(0, at));
        (1..limit + 10).for_each(|id| net.post_send(a, request(id, at)));
        net.run_for(ms(100));
        assert_eq!(net.stats(b).counters.packets_received, limit);
        net.filter(|_| Action::Pass);
        (0..limit + 10).for_each(|id| assert_eq!(net.wait(a).ok().unwrap().wr_id, id));
    }
}

#[test]
fn events_beyond_the_limit_are_counted_and_the_oldest_are_kept() {
    let mut net = Net::new(Setup { planes: 2, ..Setup::default() });
    (0..MAX_EVENTS).for_each(|count| net.engine(0).set_link(0, count % 2 == 1));
    assert_eq!(net.engine(0).stats().counters.events_lost, 0);
    net.engine(0).set_link(1, false);
    assert_eq!(net.engine(0).stats().counters.events_lost, 1);
    assert!(net.events(0) == [Event::PortErr(0), Event::PortActive(0)].repeat(MAX_EVENTS / 2));
    net.engine(0).set_link(1, true);
    assert_eq!(net.events(0), [Event::PortActive(1)]);
}

#[test]
fn answers_beyond_the_limit_are_counted_and_another_queue_pair_still_has_four() {
    const ASKED: usize = 5000;
    let mut s = Script::new(|_| {});
    let other = s.net.create_qp(0, |_| {});
    s.net.bring_up(other, End { host: 1, qp: PEER, ..other }, |_, _| {});
    // A packet on a flow that is not supported draws a NAK.
    let stray = Header { flow: FlowId(300), ..s.packet(0, |data| data.meth.ack_request = true) };
    // The second time shows that sending them made room.
    for round in 1..=2 {
        let qps = [s.end.qp, other.qp];
        for dst_qp in qps {
            (0..ASKED).for_each(|_| s.arrive(&Header { dst_qp, ..stray }, &[], false));
        }
        let sent = s.sent();
        let naks = qps.map(|qp| sent.iter().filter(|sent| sent.header.src_qp == qp).count());
        assert_eq!(naks, [4096, 4]);
        assert_eq!(s.counters().replies_suppressed as usize, round * (2 * ASKED - sent.len()));
    }
}

#[test]
fn strangers_their_probes_and_a_peers_echoes_each_get_2000_answers_a_second() {
    let mut s = Script::new(|_| {});
    let kind = ControlKind::EchoRequest(Echo::default());
    let echo = s.header(0, Body::Control(Control { id: 1, timestamp: Timestamp(2), kind }));
    let stray = Header { dst_qp: QpNum(1), ..echo };
    // A probe's label starts with these letters and the port that its sender listens on.
    let probe = [&b"MRCS"[..], &2766u16.to_be_bytes(), &[0; 58]].concat();
    // All three ask at once, each 10,000 times a second. Their answers differ in length.
    let askers = [(stray, &[0; 4][..]), (stray, &probe), (echo, &[0; 8])];
    let mut answers_in_half_a_second = || {
        let mut lens = Vec::new();
        for _ in 0..5000 {
            askers.iter().for_each(|(header, payload)| s.arrive(header, payload, false));
            lens.extend(s.wait(us(100)).iter().map(|sent| sent.payload_len));
        }
        askers.map(|(_, payload)| lens.iter().filter(|&&len| len == payload.len()).count())
    };
    assert_eq!(answers_in_half_a_second(), [256 + 1000; 3], "a burst comes first");
    assert_eq!(answers_in_half_a_second(), [1000; 3]);
    assert_eq!(s.counters().replies_suppressed, 3 * (10_000 - 2256));
}

#[test]
fn the_manual_states_each_limit() {
    let page = include_str!("../../docs/limits.md").replace(',', "");
    macro_rules! named {
        ($($name:ident)*) => { [$((stringify!($name), metaroce_verbs::limits::$name as usize)),*] };
    }
    for (name, value) in named!(
        MAX_PORTS MAX_PORT_PAIRS MAX_FLOWS MAX_QPS MAX_REGIONS MAX_QUEUE_DEPTH MAX_CQ_DEPTH MAX_SGE
        MAX_WINDOWS MESSAGE_WINDOW MAX_EVENTS MAX_ECHO_PAYLOAD MAX_PENDING MAX_PRIVATE_DATA
    ) {
        assert!(page.contains(&format!("| {value} | `{name}` |")), "{name} is {value}");
    }
}
