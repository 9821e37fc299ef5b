use metaroce_toolkit::figures::gbps;

use super::*;
use crate::net::Switching;
use crate::roce::Roce;
use crate::world::World;

const LINK: Cable = Cable { gbps: 100, delay: Duration::from_micros(1) };
const DOMAIN: Cable = Cable { gbps: 800, delay: Duration::from_micros(1) };
const BYTES: u32 = 8 << 20;

/// Two nodes of four GPUs.
fn cluster(design: Design) -> Domains<'static> {
    let fabric = Fabric::new(design, 2, 4, 4);
    let graph = fabric.graph(LINK, LINK).unwrap();
    let world = World::new(&graph, Switching::default(), Roce::new(&graph, 1), 1).unwrap();
    Domains::new(Box::new(world), &fabric, DOMAIN)
}

/// The total rate of two messages between each pair, and whether they used the network.
fn send(design: Design, pairs: &[(HostId, HostId)]) -> (f64, bool) {
    let mut cluster = cluster(design);
    let mut expected = Vec::new();
    for (index, &(from, to)) in pairs.iter().enumerate() {
        let conn = match index % 2 {
            0 => cluster.connect(to, from).reverse(),
            _ => cluster.connect(from, to),
        };
        for bytes in [BYTES, 0] {
            cluster.send(conn, bytes);
            expected.extend([Event::Received(conn), Event::Sent(conn)]);
        }
    }
    while !expected.is_empty() {
        let event = cluster.next(Time::ZERO + Duration::from_secs(1)).unwrap();
        expected.remove(expected.iter().position(|&wanted| wanted == event).unwrap());
        if let Event::Received(conn) = event {
            assert_eq!(cluster.stats(conn).delivered, u64::from(BYTES));
        }
    }
    let rate = gbps(u64::from(BYTES) * pairs.len() as u64, cluster.now() - Time::ZERO);
    (rate, cluster.net_stats().packets > 0)
}

#[test]
fn a_domain_is_limited_by_the_links_of_its_gpus() {
    for (pairs, links) in [
        (&[(0, 1)][..], 1.0),
        (&[(0, 1), (0, 2), (0, 3)], 1.0),
        (&[(5, 4), (6, 4), (7, 4)], 1.0),
        (&[(0, 1), (1, 0), (2, 3)], 3.0),
    ] {
        let (rate, used_network) = send(Design::RailOptimized, pairs);
        assert!((780.0..800.0).contains(&(rate / links)) && !used_network, "{pairs:?}: {rate}");
    }
}

#[test]
fn rail_only_leaves_a_node_by_the_rail_of_the_receiver() {
    let (fan_out, same_rail) = ([(0, 4), (0, 5), (0, 6)], [(0, 4), (4, 0)]);
    for (design, pairs, ports) in [
        (Design::RailOnly, &fan_out[..], 3.0),
        (Design::RailOptimized, &fan_out, 1.0),
        (Design::RailOnly, &same_rail, 2.0),
    ] {
        let (rate, used_network) = send(design, pairs);
        assert!((95.0..98.1).contains(&(rate / ports)) && used_network, "{design}: {rate}");
    }
}
