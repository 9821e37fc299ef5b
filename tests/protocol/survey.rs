//! Proving the paths to a peer at set-up.

use std::net::SocketAddr;
use std::time::Duration;

use metaroce::proto::{Findings, Names, PairState, SendWr, SurveyId, SurveyPlan, Wiring};
use metaroce::wire::{Body, Control, ControlKind, MAX_DATA_OVERHEAD, Mtu};
use metaroce_tests::{Action, End, Nat, Net, Sent, Setup, ms, pattern, us};

use crate::load::{assert_spread, fabric, flood, plane_shares};

const LIMIT: Duration = ms(2500);

/// Plane to plane from `host` to the other, with the crossed pairs as spares.
fn plan(net: &mut Net, host: usize) -> SurveyPlan {
    let addrs = Vec::from_iter((0..net.planes.len()).map(|plane| Net::addr(1 - host, plane)));
    let mut plan = SurveyPlan::new(Wiring::planes().pairs(addrs.len(), &addrs), Mtu::Mtu4096);
    plan.spares = Wiring::from_fn(|local, remote| local != remote).pairs(addrs.len(), &addrs);
    plan.names = Names::Device(net.engine(1 - host).device_name());
    plan
}

fn start(net: &mut Net, host: usize, plan: SurveyPlan) -> SurveyId {
    let now = net.now();
    net.engine(host).start_survey(now, plan, LIMIT).unwrap()
}

fn findings(net: &mut Net, host: usize, id: SurveyId) -> Findings {
    assert!(net.run_until(4 * LIMIT, |net| net.engine(host).survey_findings(id).is_some()));
    net.engine(host).survey_findings(id).unwrap()
}

fn survey(net: &mut Net) -> Findings {
    let plan = plan(net, 0);
    let id = start(net, 0, plan);
    findings(net, 0, id)
}

/// Connects as set-up does: both survey, and take the lesser MTU.
fn connect(net: &mut Net) -> ((End, End), [Findings; 2]) {
    let plans = [0, 1].map(|host| plan(net, host));
    let ids = [0, 1].map(|host| start(net, host, plans[host].clone()));
    let found = [0, 1].map(|host| findings(net, host, ids[host]));
    let ends = [0, 1].map(|host| net.create_qp(host, |_| {}));
    for host in [0, 1] {
        net.bring_up(ends[host], ends[1 - host], |rtr, _| {
            (rtr.survey, rtr.path_mtu) = (Some(ids[host]), found[0].mtu.min(found[1].mtu).unwrap());
        });
        net.engine(host).end_survey(ids[host]);
    }
    (ends.into(), found)
}

fn write_both_ways(net: &mut Net, (a, b): (End, End)) {
    for (from, to) in [(a, b), (b, a)] {
        let (data, at) = (pattern(1, 100_000), net.region(to, &[0; 100_000]));
        net.post_send(from, SendWr::write(0, data.clone(), at));
        net.wait(from).ok().unwrap();
        assert!(net.read(to, at, data.len()) == data);
    }
}

fn len(sent: &Sent) -> usize {
    sent.header.packet_len(sent.payload_len)
}

fn pass_if(passes: bool) -> Action {
    if passes { Action::Pass } else { Action::Drop }
}

/// The checker knows nothing of translated addresses.
fn behind(outside: [u8; 4]) -> Net {
    with_plane_0_behind(outside, fabric(2, 1, |_| {}))
}

fn with_plane_0_behind(outside: [u8; 4], mut net: Net) -> Net {
    (net.nat, net.checker) = (Some(Nat::new(Net::addr(0, 0).ip(), outside.into(), ms(3000))), None);
    net
}

#[test]
fn clean_planes_are_proven_side_by_side_in_two_round_trips() {
    let mut net = fabric(2, 4, |_| {});
    net.each_plane(|plane| plane.delay = ms(1));
    net.record();
    let (began, found) = (net.now(), survey(&mut net));
    assert!(net.now() - began < ms(4) + us(100));
    assert!(found.paths.iter().all(|path| path.mtu == Some(Mtu::Mtu4096) && !path.pinned));
    assert_eq!(net.log.iter().map(len).max(), Some(4096 + MAX_DATA_OVERHEAD));
    assert_eq!(net.log.len(), 4 * 6);
    assert!(net.is_idle(), "a survey with nothing left to prove has no timer");
}

#[test]
fn a_narrow_hop_in_either_direction_gives_the_mtu_that_passes() {
    for (narrow, longest, mtu) in [(0, 1472, 1024), (1, 1472, 1024), (0, 4100, 2048), (1, 548, 256)]
    {
        let mut net = fabric(2, 2, |_| {});
        net.filter(move |sent| {
            pass_if((sent.host, sent.route.port) != (narrow, 1) || len(sent) <= longest)
        });
        let (ends, found) = connect(&mut net);
        assert_eq!(found.map(|it| it.mtu), [Mtu::from_bytes(mtu); 2]);
        write_both_ways(&mut net, ends);
        assert!(net.stats(ends.0).pairs.iter().all(|pair| pair.bytes_sent > 0));
    }
}

#[test]
fn heavy_loss_is_taken_neither_for_a_small_mtu_nor_for_a_firewall() {
    let first = Setup::default().seed;
    for (seed, loss) in (first..first + 300).zip([0.1, 0.3, 0.5].into_iter().cycle()) {
        let mut net = Net::quiet(Setup { seed, planes: 2, ..Setup::default() });
        net.each_plane(|plane| plane.loss = loss);
        let found = survey(&mut net);
        assert_eq!(found.mtu, Some(Mtu::Mtu4096), "METAROCE_SEED={seed}");
        assert!(found.paths.iter().all(|path| !path.pinned), "METAROCE_SEED={seed}");
    }
}

#[test]
fn a_long_a_slow_and_a_stalled_path_are_proven_at_the_full_size() {
    for (delay, gbps, stall) in [(ms(900), 1.0, 0), (us(10), 0.000_25, 0), (us(10), 1.0, 2000)] {
        let mut net = fabric(2, 1, |_| {});
        net.each_plane(|plane| (plane.delay, plane.gbps) = (delay, gbps));
        net.stop(1, ms(stall));
        assert_eq!(survey(&mut net).mtu, Some(Mtu::Mtu4096));
    }
}

#[test]
fn a_stall_of_our_own_is_not_the_networks_silence() {
    let mut net = fabric(2, 1, |_| {});
    let plan = plan(&mut net, 0);
    let id = start(&mut net, 0, plan);
    net.filter(|sent| pass_if(sent.at.as_nanos() > 5_010_000_000));
    net.run_for(ms(1));
    net.stop(0, ms(5000));
    assert_eq!(findings(&mut net, 0, id).mtu, Some(Mtu::Mtu4096));
}

#[test]
fn planes_that_are_listed_in_another_order_find_their_partners() {
    let mut net = fabric(2, 3, |_| {});
    // Only our plane 0 and their plane 1 are joined, and so on round.
    net.filter(|sent| {
        let to = (0..3).find(|&plane| Net::addr(1 - sent.host, plane).ip() == sent.route.to.ip());
        pass_if(to == Some((usize::from(sent.route.port) + 1 + sent.host) % 3))
    });
    let (ends, [ours, _]) = connect(&mut net);
    let mut ports = Vec::from_iter(ours.paths.iter().map(|it| (it.pair.local, it.pair.remote)));
    ports.sort_unstable();
    assert_eq!(ports, [(0, 1), (1, 2), (2, 0)]);
    flood(&mut net, ends);
    assert_spread(&plane_shares(&mut net, ms(20)));
    assert_eq!(net.stats(ends.0).counters.retransmits, 0);
}

#[test]
fn an_address_that_has_not_answered_gets_only_short_probes_and_joins_when_it_does() {
    let mut net = fabric(2, 2, |_| {});
    net.each_plane(|plane| (plane.gbps, plane.buffer) = (0.05, 1 << 18));
    net.each_plane(|plane| plane.host_gbps = Some(1.0));
    net.planes[1].loss = 1.0;
    net.record();
    let (began, (ends, _)) = (net.now(), connect(&mut net));
    assert!(net.now() - began < ms(150));
    flood(&mut net, ends);
    net.run_for(ms(6000));
    let unanswered = net.log.iter().filter(|sent| sent.route.to == Net::addr(1, 1));
    let lens = Vec::from_iter(unanswered.map(len));
    assert!(lens.len() < 40 && lens.iter().all(|&len| len <= 100), "{lens:?}");
    assert_eq!(net.stats(ends.0).pairs[1].state, PairState::Unproven);
    net.planes[1].loss = 0.0;
    net.run_for(ms(1500));
    assert_spread(&plane_shares(&mut net, ms(500)));
}

/// A connection whose second plane was down at set-up, and has come back with a smaller MTU.
fn with_a_late_narrow_plane() -> (Net, (End, End)) {
    let mut net = fabric(2, 2, |_| {});
    net.planes[1].loss = 1.0;
    let (ends, _) = connect(&mut net);
    net.planes[1].loss = 0.0;
    net.filter(|sent| pass_if(sent.route.port == 0 || len(sent) <= 1472));
    net.run_for(ms(5000));
    (net, ends)
}

#[test]
fn a_plane_that_joins_late_with_too_small_an_mtu_stays_out() {
    let (mut net, ends) = with_a_late_narrow_plane();
    write_both_ways(&mut net, ends);
    assert_eq!(net.stats(ends.0).pairs[1].bytes_sent, 0);
}

#[test]
fn a_filter_ends_the_search_at_its_limit_and_shows_its_direction() {
    for blocked in [[true, false], [false, true], [true, true]] {
        let mut net = fabric(2, 2, |_| {});
        net.filter(move |sent| pass_if(!blocked[sent.host]));
        let (began, plans) = (net.now(), [0, 1].map(|host| plan(&mut net, host)));
        let ids = [0, 1].map(|host| start(&mut net, host, plans[host].clone()));
        for host in [0, 1] {
            let found = findings(&mut net, host, ids[host]);
            assert_eq!((found.mtu, found.paths[1].inbound), (None, !blocked[1 - host]));
            net.engine(host).end_survey(ids[host]);
        }
        assert!((LIMIT..LIMIT + ms(50)).contains(&(net.now() - began)));
        net.run_for(ms(1));
        assert!(net.is_idle());
    }
}

#[test]
fn a_connection_through_nat_outlasts_idling_and_the_loss_of_its_mapping() {
    let mut net = behind([10, 0, 0, 200]);
    let (ends, found) = connect(&mut net);
    assert!(found.iter().all(|it| it.paths[0].nat && it.paths[0].pinned));
    write_both_ways(&mut net, ends);
    net.run_for(ms(60_000));
    write_both_ways(&mut net, (ends.1, ends.0));
    assert_eq!(net.stats(ends.1).counters.retransmits, 0);
    net.nat.as_mut().unwrap().flush();
    write_both_ways(&mut net, (ends.1, ends.0));
}

#[test]
fn a_firewall_that_lets_only_replies_in_is_passed_on_one_source_port() {
    let mut net = behind([10, 0, 0, 1]);
    let (ends, found) = connect(&mut net);
    assert!(found.iter().all(|it| !it.paths[0].nat && it.paths[0].pinned));
    net.run_for(ms(10_000));
    write_both_ways(&mut net, ends);
}

#[test]
fn a_queue_pair_that_connected_unanswered_follows_its_peer_behind_nat() {
    let mut net = behind([10, 0, 0, 200]);
    let ends = [0, 1].map(|host| net.create_qp(host, |_| {}));
    for host in [1, 0] {
        let mut plan = plan(&mut net, host);
        plan.names = Names::QueuePairs(ends[host].qp, ends[1 - host].qp);
        let id = start(&mut net, host, plan);
        assert_eq!(findings(&mut net, host, id).mtu.is_some(), host == 0);
        net.bring_up(ends[host], ends[1 - host], |rtr, _| rtr.survey = Some(id));
    }
    write_both_ways(&mut net, ends.into());
}

#[test]
fn a_knock_with_the_wrong_name_moves_nothing_and_another_device_proves_nothing() {
    let mut net = behind([10, 0, 0, 200]);
    let (inside, mut outside) = (plan(&mut net, 0), plan(&mut net, 1));
    outside.names = Names::Device(u64::MAX);
    start(&mut net, 0, inside);
    let id = start(&mut net, 1, outside.clone());
    assert_eq!(findings(&mut net, 1, id).mtu, None);

    let mut net = fabric(2, 1, |_| {});
    let id = start(&mut net, 1, outside);
    assert_eq!(findings(&mut net, 1, id).mtu, None);
}

#[test]
fn further_connections_to_a_device_share_its_proof_while_that_is_fresh() {
    let mut net = fabric(2, 2, |_| {});
    let probes_for = |net: &mut Net, connections| {
        let before = net.engine(0).stats().counters.probes_sent;
        (0..connections).for_each(|_| drop(connect(net)));
        net.engine(0).stats().counters.probes_sent - before
    };
    assert_eq!([1, 500].map(|count| probes_for(&mut net, count)), [6, 0]);
    net.run_for(ms(1500));
    assert_eq!(probes_for(&mut net, 500), 6);
}

#[test]
fn a_plane_that_is_proven_for_a_later_smaller_mtu_stays_out_of_earlier_connections() {
    let (mut net, wide) = with_a_late_narrow_plane();
    let (narrow, found) = connect(&mut net);
    assert_eq!(found[0].mtu, Some(Mtu::Mtu1024));
    [wide, narrow].into_iter().for_each(|ends| write_both_ways(&mut net, ends));
    assert_eq!([wide, narrow].map(|ends| net.stats(ends.0).pairs[1].bytes_sent > 0), [false, true]);
}

#[test]
fn a_peer_of_our_own_make_is_known_behind_a_narrow_hop_despite_loss() {
    let first = Setup::default().seed;
    for seed in first..first + 50 {
        let mut net = Net::quiet(Setup { seed, planes: 1, ..Setup::default() });
        net.each_plane(|plane| plane.loss = 0.3);
        net.filter(|sent| pass_if(len(sent) <= 1472));
        assert!(survey(&mut net).sends_last.is_some(), "METAROCE_SEED={seed}");
    }
}

fn is_knock(sent: &Sent) -> bool {
    matches!(sent.header.body, Body::Control(Control { kind: ControlKind::Other(0x4d52), .. }))
}

/// Hands host 1 the last knock that was held of host 0, as if it came from `source`.
fn knock_again(net: &mut Net, source: SocketAddr) {
    let mut knock = net.held.iter().rfind(|held| held.sent.host == 0).unwrap().clone();
    knock.sent.from = source;
    net.release(&knock);
}

#[test]
fn a_stale_knock_does_not_move_a_path_that_works() {
    let mut net = with_plane_0_behind([10, 0, 0, 200], fabric(2, 2, |_| {}));
    net.filter(
        |sent| if is_knock(sent) && sent.route.port == 0 { Action::Copy } else { Action::Pass },
    );
    let (ends, _) = connect(&mut net);
    knock_again(&mut net, ([10, 0, 0, 200], 999).into());
    assert_eq!(net.stats(ends.1).pairs[0].state, PairState::Up);
    write_both_ways(&mut net, (ends.1, ends.0));
    assert_eq!([ends.0, ends.1].map(|end| net.stats(end).counters.retransmits), [0, 0]);
}

#[test]
fn a_stranger_with_the_same_queue_pair_numbers_does_not_draw_a_direct_connection() {
    let mut net = fabric(3, 1, |_| {});
    let ends = [0, 1].map(|host| net.create_qp(host, |_| {}));
    let named = |net: &mut Net, host: usize| {
        let mut plan = plan(net, host);
        plan.names = Names::QueuePairs(ends[host].qp, ends[1 - host].qp);
        plan
    };
    for host in [0, 1] {
        let plan = named(&mut net, host);
        let id = start(&mut net, host, plan);
        findings(&mut net, host, id);
        net.bring_up(ends[host], ends[1 - host], |rtr, _| rtr.survey = Some(id));
    }
    let as_host_0 = named(&mut net, 0);
    start(&mut net, 2, as_host_0);
    net.run_for(ms(2000));
    write_both_ways(&mut net, ends.into());
}
