use std::time::Duration;

use metaroce::proto::Time;
use metaroce_toolkit::figures::fairness;

use super::{Roce, Setup, Striped};
use crate::cluster::{Cluster, Event};
use crate::graph::{Cable, Graph};
use crate::net::{Fault, LinkState, Part, Switching};
use crate::traffic::Streams;
use crate::world::World;

const CABLE: Cable = Cable { gbps: 400, delay: Duration::from_micros(1) };
/// The payload that fits the link, in full packets.
const LINE_GBPS: f64 = 400.0 * 4096.0 / (4096.0 + 82.0);
const MILLISECOND: Duration = Duration::from_millis(1);

fn star(hosts: u32, planes: u8, switching: Switching, seed: u64) -> World<Roce> {
    let graph = Graph::star(hosts, planes, CABLE);
    World::new(&graph, switching, Roce::new(&graph, seed), seed).unwrap()
}

fn events(cluster: &mut impl Cluster) -> Vec<Event> {
    std::iter::from_fn(|| cluster.next(Time::ZERO + 1000 * MILLISECOND)).collect()
}

#[test]
fn an_idle_fabric_gives_line_rate_both_ways() {
    for pfc in [false, true] {
        let mut streams =
            Streams::new(star(2, 1, Switching { pfc, ..Switching::default() }, 1), 1 << 20);
        let conn = streams.start(0, 1);
        streams.start_on(conn.reverse());
        streams.run_for(MILLISECOND / 10).unwrap();
        let rates = streams.measure(MILLISECOND).unwrap();
        assert!(rates.iter().all(|rate| (0.997..1.001).contains(&(rate / LINE_GBPS))), "{rates:?}");
    }
}

#[test]
fn it_takes_a_queue_pair_on_each_plane_to_fill_them() {
    for (qps, planes_used) in [(1, 1.0), (4, 4.0), (8, 4.0)] {
        let cluster = Striped::new(Box::new(star(2, 4, Switching::default(), 1)), qps);
        let mut streams = Streams::new(cluster, 1 << 20);
        streams.start(0, 1);
        let rate = streams.measure_all(MILLISECOND).unwrap();
        assert!((rate / LINE_GBPS / planes_used - 1.0).abs() < 0.01, "{qps}: {rate}");
    }
}

#[test]
fn in_turns_the_first_of_two_messages_ends_in_half_the_time() {
    let first_done = |turn| {
        let graph = Graph::star(3, 1, Cable { delay: Duration::ZERO, ..CABLE });
        let mut world = Setup { qps: 1, turn }.world(&graph, Switching::default(), 1).unwrap();
        for to in [1, 2] {
            let conn = world.connect(0, to);
            world.send(conn, 64 * 4096);
        }
        assert!(matches!(world.next(Time::ZERO + MILLISECOND), Some(Event::Received(_))));
        world.now() - Time::ZERO
    };
    assert!((0.49..0.53).contains(&first_done(64).div_duration_f64(first_done(1))));
}

#[test]
fn short_messages_use_the_queue_pairs_in_turn() {
    let mut cluster = Striped::new(Box::new(star(2, 4, Switching::default(), 1)), 4);
    let conn = cluster.connect(0, 1);
    (0..1000).for_each(|_| cluster.send(conn, 4096));
    let arrived = std::iter::from_fn(|| cluster.next(Time::ZERO + MILLISECOND / 40));
    assert_eq!(arrived.filter(|&event| event == Event::Received(conn)).count(), 1000);
    events(&mut cluster);
    assert_eq!(cluster.net_stats().packets, 2000, "one packet and one ack for each");
}

#[test]
fn dcqcn_shares_a_link_and_keeps_it_busy() {
    for senders in [2, 3, 8] {
        let switching = Switching { pfc: true, ..Switching::default() };
        let mut streams = Streams::new(star(senders + 1, 1, switching, 1), 1 << 20);
        (0..senders).for_each(|from| _ = streams.start(from, senders));
        streams.run_for(2 * MILLISECOND).unwrap();
        let pauses = streams.cluster.net_stats().pauses;
        let rates = streams.measure(8 * MILLISECOND).unwrap();
        let (used, stats) = (rates.iter().sum::<f64>() / LINE_GBPS, streams.cluster.net_stats());
        assert!(used > 0.95 && fairness(&rates) > 0.9, "{rates:?}");
        // Once the rates have settled, it is not PFC that holds the senders back.
        assert!(stats.marked > 0 && stats.dropped == 0 && stats.pauses == pauses, "{stats:?}");
    }
}

#[test]
fn incast_drops_packets_only_without_pfc() {
    for pfc in [false, true] {
        let mut world = star(33, 1, Switching { pfc, ..Switching::default() }, 1);
        for from in 0..32 {
            let conn = world.connect(from, 32);
            world.send(conn, 4 << 20);
        }
        let sent = events(&mut world).iter().filter(|e| matches!(e, Event::Sent(_))).count();
        let stats = world.net_stats();
        assert_eq!((sent, stats.dropped > 0, stats.pauses > 0), (32, !pfc, pfc), "{stats:?}");
    }
}

#[test]
fn loss_is_repaired_by_going_back_and_each_message_completes_once() {
    let sizes = [0, 1, 4096, 4097, 100_000, 1 << 20].repeat(5);
    for (seed, qps) in (0..20).zip([1, 3].into_iter().cycle()) {
        let world = star(2, 1, Switching { loss: 0.02, ..Switching::default() }, seed);
        let mut cluster = Striped::new(Box::new(world), qps);
        cluster.connect(0, 1);
        let conn = cluster.connect(0, 1).reverse();
        sizes.iter().for_each(|&bytes| cluster.send(conn, bytes));
        let events = events(&mut cluster);
        let count = |wanted| events.iter().filter(|&&event| event == wanted).count();
        let counts = [count(Event::Sent(conn)), count(Event::Received(conn)), events.len()];
        assert_eq!(counts, [30, 30, 60], "seed {seed}");
        let stats = cluster.stats(conn);
        assert_eq!(stats.delivered, sizes.iter().map(|&bytes| u64::from(bytes)).sum::<u64>());
        assert!(stats.retransmits > 5 * cluster.net_stats().lost, "seed {seed}: {stats:?}");
    }
}

#[test]
fn a_queue_pair_dies_with_its_path() {
    let mut world = star(2, 2, Switching::default(), 1);
    world.schedule(Time::ZERO, Fault { part: Part::Plane(0), state: LinkState::Lossy(1.0) });
    let conn = world.connect(0, 1);
    world.send(conn, 1 << 20);
    assert_eq!(events(&mut world), [Event::Failed(conn)]);
    assert_eq!(world.stats(conn).timeouts, 8);
}
