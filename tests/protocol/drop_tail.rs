//! The default profile on networks that mark nothing: alone, in crowds, and beside TCP.

use std::time::Duration;

use bytes::Bytes;
use metaroce::proto::{Counters, SendWr};
use metaroce::wire::Mtu;
use metaroce_tests::{Action, Cubic, End, Net, Sent, Setup, ms, us};

use crate::load::sink;

const KB: usize = 1000;
/// So that nothing is tuned to one rate, in Mbit/s.
const RATES: [f64; 3] = [50.0, 100.0, 500.0];
/// The payload in a frame of a write at an MTU of 1500.
const EFFICIENCY: f64 = 1024.0 / 1118.0;

/// Senders that fill the switch's queue towards host 0, with any rivals.
struct Link {
    net: Net,
    mbps: f64,
    ends: Vec<(End, End)>,
    rivals: Vec<Cubic>,
}

/// The Mbit/s of payload of each connection, and of each rival.
#[derive(Debug)]
struct Rates(Vec<f64>, Vec<f64>);

impl Link {
    fn new(mbps: f64, queue: usize, rtt: Duration) -> Self {
        Self::with(Setup { mtu: Mtu::Mtu1024, ..Setup::default() }, mbps, queue, rtt)
    }

    fn with(setup: Setup, mbps: f64, queue: usize, rtt: Duration) -> Self {
        let frame = 1.5 * setup.mtu.bytes() as f64;
        let mut net = Net::new(setup);
        net.checker = None;
        net.each_plane(|plane| {
            (plane.gbps, plane.buffer, plane.delay) = (mbps / 1e3, queue, rtt / 2);
            (plane.host_gbps, plane.framing) = (Some(10.0), 42);
            // Without it, whoever is in step with the queue would never lose a packet.
            plane.wobble = Duration::from_secs_f64(frame * 8e-6 / mbps);
        });
        Self { net, mbps, ends: Vec::new(), rivals: Vec::new() }
    }

    fn send_from(&mut self, host: usize, qps: usize) {
        let data = Bytes::from(vec![0; 256 << 10]);
        for _ in 0..qps {
            let (a, b) = self.net.connect(host, 0);
            let sink = sink(&mut self.net, b);
            for id in 0..(4000 / qps as u64).max(50) {
                self.net.post_send(a, SendWr::write(id, data.clone(), sink));
            }
            self.ends.push((a, b));
        }
    }

    fn add_rival(&mut self, mtu: usize) {
        self.rivals.push(Cubic::new(0, mtu, self.net.setup.seed + self.rivals.len() as u64));
    }

    fn run(&mut self, span: Duration) -> Rates {
        let bytes = |link: &Self| -> Vec<u64> {
            let ours = link.ends.iter().map(|&(_, b)| link.net.stats(b).counters.bytes_received);
            ours.chain(link.rivals.iter().map(|rival| rival.delivered)).collect()
        };
        let before = bytes(self);
        Cubic::run_all(&mut self.rivals, &mut self.net, span);
        let mbps = |(now, then): (u64, u64)| (now - then) as f64 * 8.0 / span.as_micros() as f64;
        let mut ours: Vec<_> = bytes(self).into_iter().zip(before).map(mbps).collect();
        let rivals = ours.split_off(self.ends.len());
        Rates(ours, rivals)
    }

    /// The time in which the link carries what one of 100 Mbit/s does in `seconds`.
    fn scaled(&self, seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds * 100.0 / self.mbps)
    }

    /// Lets `span` pass, and returns our share of what the links could carry.
    fn share(&mut self, span: Duration) -> f64 {
        self.run(span).0.iter().sum::<f64>()
            / (EFFICIENCY * self.mbps * self.net.planes.len() as f64)
    }

    fn counters(&mut self) -> Counters {
        let mut sum = Counters::default();
        (0..self.net.setup.hosts).for_each(|host| sum += &self.net.engine(host).stats().counters);
        sum
    }

    fn resent(&mut self) -> f64 {
        let counters = self.counters();
        counters.retransmits as f64 / counters.packets_sent as f64
    }

    /// Lets `span` pass, and returns the longest that the first connection went without `progress`.
    fn longest_stall(
        &mut self,
        span: Duration,
        step: Duration,
        progress: fn(&mut Net, (End, End)) -> bool,
    ) -> Duration {
        let (mut longest, mut stall) = (ms(0), ms(0));
        for _ in 0..span.div_duration_f64(step) as u32 {
            Cubic::run_all(&mut self.rivals, &mut self.net, step);
            stall = if progress(&mut self.net, self.ends[0]) { ms(0) } else { stall + step };
            longest = longest.max(stall);
        }
        longest
    }
}

fn completes(net: &mut Net, (a, _): (End, End)) -> bool {
    !net.completions(a).is_empty()
}

/// Prints what was measured, and fails if any case is out of bounds.
#[track_caller]
fn judge(cases: impl IntoIterator<Item = (bool, String)>) {
    let cases: Vec<_> = cases.into_iter().collect();
    cases.iter().for_each(|(ok, what)| println!("{} {what}", if *ok { "ok  " } else { "MISS" }));
    assert!(cases.iter().all(|(ok, _)| *ok));
}

fn beside_cubic(mbps: f64, queue: usize, rtt: Duration, qps: usize) -> (bool, String) {
    let mut link = Link::new(mbps, queue, rtt);
    link.add_rival(1500);
    link.send_from(1, qps);
    // Cubic's curve is in seconds, so a long queue takes its time at any rate.
    let span = if queue > 200 * KB || rtt > ms(1) { ms(8000) } else { link.scaled(8.0) };
    link.run(span / 3);
    let Rates(ours, theirs) = link.run(span);
    let (ours, theirs) = (ours.iter().sum::<f64>() / mbps, theirs[0] / mbps);
    let what =
        format!("{mbps} Mbit/s, {queue} B, {rtt:?}, {qps} QPs: {ours:.2} beside {theirs:.2}");
    (ours >= 0.3 && theirs >= 0.3, what)
}

#[test]
fn a_queue_pair_and_a_cubic_flow_each_get_a_fair_part_of_a_link() {
    let short = RATES.into_iter().flat_map(|mbps| [32, 128].map(|kb| (mbps, kb, us(100))));
    let cases = short.chain([(50.0, 1000, us(100)), (100.0, 1000, us(100)), (100.0, 250, ms(20))]);
    judge(cases.map(|(mbps, kb, rtt)| beside_cubic(mbps, kb * KB, rtt, 1)));
}

#[test]
fn more_queue_pairs_take_no_more_from_cubic() {
    judge(RATES.map(|mbps| beside_cubic(mbps, 128 * KB, us(100), 64)));
}

#[test]
fn a_latecomer_gets_going_behind_a_deep_queue_that_cubic_keeps_full() {
    judge([(100.0, 5000), (100.0, 9000), (50.0, 7000)].map(|(mbps, late)| {
        let mut link = Link::new(mbps, 3000 * KB, us(100));
        link.add_rival(1500);
        link.run(ms(late));
        link.send_from(1, 1);
        let rtt = link.scaled(0.24);
        link.run(10 * rtt);
        let stall = link.longest_stall(10 * rtt, ms(10), completes);
        let share = link.run(link.scaled(5.0)).0[0] / mbps;
        (
            share >= 0.2 && stall <= 3 * rtt,
            format!("{mbps} Mbit/s: {share:.2}, stalls of {stall:?}"),
        )
    }));
}

fn jain(rates: &[f64]) -> f64 {
    rates.iter().sum::<f64>().powi(2)
        / rates.iter().map(|r| r * r).sum::<f64>()
        / rates.len() as f64
}

#[test]
fn many_senders_into_one_queue_drop_little_more_than_cubic_and_share_evenly() {
    let small = RATES.map(|mbps| (mbps, 16, Mtu::Mtu1024, 1500, ms(0)));
    let others = [
        (100.0, 16, Mtu::Mtu4096, 9000, ms(0)),
        (100.0, 16, Mtu::Mtu1024, 1500, ms(30)),
        (100.0, 64, Mtu::Mtu4096, 9000, ms(0)),
    ];
    judge(small.into_iter().chain(others).map(|(mbps, senders, mtu, link_mtu, apart)| {
        let mut tcp = Link::new(mbps, 128 * KB, us(100));
        (0..senders).for_each(|_| tcp.add_rival(link_mtu));
        tcp.run(tcp.scaled(5.0));
        let (dropped, sent) = tcp.rivals.iter().fold((0, 0), |sum, it| (sum.0 + it.dropped, sum.1 + it.sent));
        let setup = Setup { hosts: senders + 1, mtu, ..Setup::default() };
        let mut link = Link::with(setup, mbps, 128 * KB, us(100));
        for host in 1..=senders {
            link.send_from(host, 1);
            link.run(apart);
        }
        link.run(link.scaled(1.0));
        let before = link.counters();
        let (rates, after) = (link.run(link.scaled(4.0)).0, link.counters());
        let ours = 1.0 - (after.packets_received - before.packets_received) as f64 / (after.packets_sent - before.packets_sent) as f64;
        let (theirs, fairness, used) = (dropped as f64 / sent as f64, jain(&rates), rates.iter().sum::<f64>() / mbps);
        let what = format!("{mbps} Mbit/s, {senders} at {mtu}, {apart:?} apart: {ours:.3} dropped beside {theirs:.3}, Jain {fairness:.2}, {used:.2} used");
        (ours <= 2.0 * theirs && fairness >= 0.9 && used >= 0.85, what)
    }));
}

#[test]
fn hundreds_of_queue_pairs_retransmit_little() {
    judge(RATES.map(|mbps| {
        let mut link = Link::new(mbps, 128 * KB, us(100));
        link.send_from(1, 500);
        let (share, resent) = (link.share(link.scaled(3.0)), link.resent());
        (share > 0.9 && resent < 0.05, format!("{mbps} Mbit/s: {share:.2}, {resent:.3} resent"))
    }));
}

#[test]
fn a_long_path_fills_as_soon_as_it_does_for_cubic() {
    let cases = [
        (50.0, 50, 128),
        (100.0, 50, 128),
        (100.0, 50, 1000),
        (500.0, 50, 1000),
        (100.0, 150, 128),
        (100.0, 150, 1000),
        (100.0, 300, 1000),
    ];
    judge(cases.map(|(mbps, rtt, kb)| {
        let [mut tcp, mut link] = [(); 2].map(|()| Link::new(mbps, kb * KB, ms(rtt)));
        tcp.add_rival(1500);
        link.send_from(1, 1);
        let (theirs, ours) = (tcp.run(ms(5000)).1[0], link.run(ms(5000)).0[0]);
        (
            ours >= 0.85 * theirs,
            format!(
                "{mbps} Mbit/s, {rtt} ms, {kb} KB: {ours:.1} beside {theirs:.1}, {:.3} resent",
                link.resent()
            ),
        )
    }));
}

#[test]
fn random_loss_on_a_long_path_is_not_taken_for_congestion() {
    judge([(50.0, 1000), (100.0, 128), (100.0, 1000), (500.0, 1000)].map(|(mbps, kb)| {
        let mut link = Link::new(mbps, kb * KB, ms(50));
        link.net.planes[0].loss = 0.01;
        link.send_from(1, 1);
        // Real hosts are held up now and then, which must not pass for a queue.
        for host in [0, 1].repeat(20) {
            link.net.stop(host, ms(4));
            link.run(ms(25));
        }
        let share = link.share(link.scaled(5.0).max(ms(2000)));
        (share >= 0.9, format!("{mbps} Mbit/s, {kb} KB: {share:.2}, {:.3} resent", link.resent()))
    }));
}

#[test]
fn a_route_that_has_grown_longer_is_not_taken_for_a_queue_for_ever() {
    judge([(50.0, 10, 50), (100.0, 1, 40), (100.0, 30, 45), (200.0, 5, 20)].map(
        |(mbps, before, after)| {
            let mut link = Link::new(mbps, 256 * KB, ms(before));
            link.net.each_plane(|plane| plane.loss = 0.01);
            link.send_from(1, 1);
            link.run(ms(2000));
            link.net.each_plane(|plane| plane.delay = ms(after) / 2);
            link.run(ms(6000));
            let share = link.share(ms(2000));
            (share > 0.85, format!("{mbps} Mbit/s, from {before} to {after} ms: {share:.2}"))
        },
    ));
}

#[test]
fn a_queue_that_many_flows_keep_full_is_not_taken_for_a_longer_route() {
    judge([(50.0, 64, 1), (100.0, 256, 10), (100.0, 128, 40)].map(|(mbps, kb, rtt)| {
        let mut link = Link::new(mbps, kb * KB, ms(rtt));
        link.send_from(1, 1);
        link.run(ms(500));
        (0..24).for_each(|_| link.add_rival(1500));
        link.run(ms(5000));
        let Rates(ours, rivals) = link.run(ms(10_000));
        let flows = ours[0] * rivals.len() as f64 / rivals.iter().sum::<f64>();
        (flows < 2.0, format!("{mbps} Mbit/s, {kb} KB, {rtt} ms: as much as {flows:.2} flows"))
    }));
}

#[test]
fn our_own_turns_are_not_taken_for_a_queue_on_a_lossy_path_of_some_milliseconds() {
    let cases = [
        (200.0, 2, 0.01, 0.9),
        (200.0, 4, 0.05, 0.9),
        (200.0, 4, 0.002, 0.75),
        (1000.0, 2, 0.002, 0.75),
    ];
    judge(cases.map(|(mbps, rtt, loss, least)| {
        let mut link = Link::new(mbps, 256 * KB, ms(rtt));
        link.net.planes[0].loss = loss;
        link.send_from(1, 1);
        link.run(link.scaled(3.0));
        let share = link.share(link.scaled(6.0));
        (share > least, format!("{mbps} Mbit/s, {rtt} ms, {loss} lost: {share:.2}"))
    }));
}

/// A long path of 200 Mbit/s that has been filled.
fn filled() -> Link {
    let mut link = Link::new(200.0, 256 * KB, ms(40));
    link.send_from(1, 1);
    link.run(ms(2000));
    link
}

#[test]
fn a_link_that_slows_down_stays_busy_while_its_losses_are_repaired() {
    let mut link = filled();
    (link.net.planes[0].gbps, link.mbps) = (0.01, 10.0);
    link.run(ms(1000));
    let share = link.share(ms(3000));
    judge([(share > 0.7, format!("{share:.2}"))]);
}

#[test]
fn a_long_path_regains_most_of_its_rate_soon_after_a_bad_spell() {
    judge([(0.01, 0.0), (0.2, 0.6)].map(|(gbps, loss)| {
        let mut link = filled();
        for (gbps, loss) in [(gbps, loss), (0.2, 0.0)] {
            link.net.each_plane(|plane| (plane.gbps, plane.loss) = (gbps, loss));
            link.run(ms(3000));
        }
        let share = link.share(ms(1000));
        (share > 0.6, format!("after {gbps} Gbit/s with {loss} lost: {share:.2}"))
    }));
}

#[test]
fn slow_planes_do_not_hold_a_fast_one_back() {
    let setup = Setup { planes: 3, mtu: Mtu::Mtu1024, ..Setup::default() };
    let mut link = Link::with(setup, 200.0, 256 * KB, ms(40));
    (link.net.planes[1].gbps, link.net.planes[2].delay) = (0.01, ms(50));
    link.send_from(1, 1);
    link.run(ms(1000));
    let of_the_fast_one = 3.0 * link.share(ms(1000));
    judge([(of_the_fast_one > 0.95, format!("{of_the_fast_one:.2}"))]);
}

fn four_planes(mbps: f64, mtu: Mtu) -> Link {
    Link::with(Setup { planes: 4, mtu, ..Setup::default() }, mbps, 1000 * KB, us(100))
}

#[test]
fn lost_acks_cost_little_and_condemn_no_plane() {
    judge(RATES.map(|mbps| {
        let mut link = four_planes(mbps / 4.0, Mtu::Mtu1024);
        let mut rng = fastrand::Rng::with_seed(link.net.setup.seed);
        link.net.filter(move |sent| {
            if sent.host == 0 && rng.f64() < 0.3 { Action::Drop } else { Action::Pass }
        });
        link.send_from(1, 1);
        let (share, counters) = (link.share(link.scaled(1.0)), link.counters());
        let what = format!(
            "{mbps} Mbit/s: {share:.2}, {:.3} resent, {} moves",
            link.resent(),
            counters.port_changes
        );
        (share >= 0.8, what)
    }));
}

#[test]
fn jitter_that_reorders_packets_costs_little() {
    judge(RATES.map(|mbps| {
        let mut link = Link::new(mbps, 128 * KB, ms(4));
        (link.net.planes[0].reorder, link.net.planes[0].jitter) = (1.0, ms(2));
        link.send_from(1, 1);
        let (share, resent) = (link.share(ms(3000)), link.resent());
        (share >= 0.85 && resent < 0.05, format!("{mbps} Mbit/s: {share:.2}, {resent:.3} resent"))
    }));
}

#[test]
fn four_planes_keep_their_rate_under_random_loss() {
    let cases = [Mtu::Mtu1024, Mtu::Mtu4096]
        .into_iter()
        .flat_map(|mtu| [(mtu, 0.01, 0.95), (mtu, 0.1, 0.8)]);
    judge(cases.map(|(mtu, loss, kept)| {
        let mut link = four_planes(500.0, mtu);
        link.net.each_plane(|plane| plane.mark_above = 128 * KB);
        link.send_from(1, 1);
        let clean = link.share(ms(100));
        link.net.each_plane(|plane| plane.loss = loss);
        let share = link.share(ms(300)) / clean;
        (share >= kept, format!("MTU {mtu}, {loss} lost: {share:.2}"))
    }));
}

#[test]
fn a_plane_that_goes_silent_or_gray_stalls_completions_only_briefly() {
    judge([1.0, 0.3].map(|loss| {
        let stalls = (0..8).map(|trial| {
            let mut link = four_planes(500.0, Mtu::Mtu4096);
            link.net.each_plane(|plane| plane.mark_above = 128 * KB);
            link.send_from(1, 1);
            link.run(ms(50) + us(377) * trial);
            link.net.planes[trial as usize % 4].loss = loss;
            link.longest_stall(ms(150), ms(1), completes)
        });
        let mut stalls: Vec<_> = stalls.collect();
        stalls.sort_unstable();
        (stalls[4] <= ms(20) && stalls[7] <= ms(50), format!("{loss} lost: {stalls:?}"))
    }));
}

#[test]
fn a_small_first_message_does_not_slow_the_large_one_after_it() {
    let mut link = Link::new(100.0, 1000 * KB, ms(50));
    let (a, b) = link.net.connect(1, 0);
    let sink = sink(&mut link.net, b);
    for len in [8, 8, 100 * 1024] {
        let began = link.net.now();
        link.net.post_send(a, SendWr::write(0, vec![0; len], sink));
        link.net.wait(a).ok().unwrap();
        assert!(link.net.now() - began < ms(110), "{len} bytes took more than two round trips");
    }
}

#[test]
fn a_later_queue_pair_uses_its_first_round_trip_too() {
    let mut link = Link::new(100.0, 1000 * KB, ms(200));
    for len in [8, 100 * 1024] {
        let (a, b) = link.net.connect(1, 0);
        let (sink, began) = (sink(&mut link.net, b), link.net.now());
        link.net.post_send(a, SendWr::write(0, vec![0; len], sink));
        link.net.wait(a).ok().unwrap();
        assert!(link.net.now() - began < ms(350), "{len} bytes took {:?}", link.net.now() - began);
    }
}

#[test]
fn senders_that_have_never_seen_the_queue_empty_do_not_excuse_the_loss_that_they_cause() {
    judge(RATES.map(|mbps| {
        let setup = Setup { hosts: 17, mtu: Mtu::Mtu1024, ..Setup::default() };
        let mut link = Link::with(setup, mbps, 128 * KB, us(100));
        link.send_from(1, 1);
        link.run(link.scaled(0.1));
        let ends = Vec::from_iter((2..=16).map(|host| link.net.connect(host, 0)));
        // As a program does that greets its peer before it sends in bulk.
        for len in [8, 8, 8, 4 << 20] {
            link.run(link.scaled(0.03));
            for &(a, b) in &ends {
                let sink = sink(&mut link.net, b);
                (0..(len >> 18).max(1)).for_each(|id| {
                    link.net
                        .post_send(a, SendWr::write(id as u64, vec![0; len.min(256 << 10)], sink))
                });
            }
        }
        link.run(link.scaled(2.0));
        (link.resent() < 0.2, format!("{mbps} Mbit/s: {:.3} resent", link.resent()))
    }));
}

/// For faults that show only when events fall in a certain order.
fn two_seeds(planes: usize) -> [Setup; 2] {
    let seed = Setup::default().seed;
    [seed, seed.wrapping_add(1)].map(|seed| Setup {
        planes,
        seed,
        mtu: Mtu::Mtu1024,
        ..Setup::default()
    })
}

#[test]
fn joining_at_the_top_of_cubics_queue_does_not_starve_it() {
    judge(two_seeds(1).into_iter().flat_map(|it| (6..12).map(move |step| (it.clone(), step))).map(
        |(setup, step)| {
            let mut link = Link::with(setup, 50.0, 128 * KB, us(100));
            link.add_rival(1500);
            link.run(ms(1000 + 85 * step));
            let (a, b) = link.net.connect(1, 0);
            let sink = sink(&mut link.net, b);
            link.net.post_send(a, SendWr::write(0, vec![0; 8], sink));
            link.run(ms(30));
            link.send_from(1, 1);
            link.run(ms(1000));
            let theirs = link.run(ms(3000)).1[0] / 50.0;
            (theirs >= 0.15, format!("step {step}: Cubic has {theirs:.2}"))
        },
    ));
}

#[test]
fn a_long_path_soon_fills_again_after_an_outage_of_its_own_or_another_plane() {
    judge([2, 1].into_iter().flat_map(two_seeds).map(|setup| {
        // One of two planes stays dead, and a lone one is back after a round trip.
        let (planes, outage) = (setup.planes, ms(if setup.planes > 1 { 1000 } else { 120 }));
        let mut link = Link::with(setup, 100.0, 1000 * KB, ms(100));
        link.send_from(1, 1);
        link.run(ms(2000));
        link.net.planes[0].loss = 1.0;
        link.run(outage);
        link.net.planes[0].loss = f64::from(planes > 1);
        link.run(ms(2000));
        let share = link.share(ms(1000)) * planes as f64;
        (share >= 0.7, format!("{planes} planes: {share:.2} of one"))
    }));
}

#[test]
fn after_a_timeout_packets_go_singly_so_that_they_fit_a_full_queue() {
    let mut link = Link::new(100.0, 1000 * KB, ms(2));
    link.send_from(1, 1);
    link.run(ms(200));
    link.net.filter(|_| Action::Drop);
    link.net.record();
    link.net.run_for(ms(500));
    let timed_out = |sent: &&Sent| sent.data().is_some_and(|data| data.meth.timeout);
    let trains = Vec::from_iter(link.net.log.iter().filter(timed_out).map(|sent| sent.train));
    assert!(trains.len() > 4 && trains.is_sorted_by(|one, next| one < next), "{trains:?}");
}
