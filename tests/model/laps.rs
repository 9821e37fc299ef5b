//! Random schedules that are long enough for every number to come round, on a network that keeps
//! some packets until theirs have, or until their queue pairs have been connected anew.

use std::time::Duration;

use fastrand::Rng;
use metaroce::proto::{QpState, RecvWr, RemoteAddr, SendWr, Transition, WcOpcode};
use metaroce::wire::{Body, Fsn, Mtu};
use metaroce_tests::{Action, End, Held, Net, Setup, ms, pattern, us};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const CASES: u32 = 8;
/// The packets of one schedule: enough for each flow to go round once and a bit.
const PACKETS_A_FLOW: u64 = 80_000;
const MTU: usize = 256;
/// The most messages in one round.
const ROUND: usize = 48;

#[derive(Clone, Debug)]
struct Schedule {
    seed: u64,
    flows: u16,
    /// The most packets in a message. With one, MSN and CSN come round together with the FSN.
    longest: usize,
    /// Whether there are writes and reads beside the sends.
    mixed: bool,
    /// In percent.
    loss: u8,
    /// The most that passes between two rounds, in µs: it decides how old a lap is.
    pause: u64,
    /// The rounds in a life of the connection, if it is ever reset.
    life: Option<u64>,
}

prop_compose! {
    fn schedule()(
        seed in any::<u64>().no_shrink(),
        flows in 1..=2u16,
        longest in prop_oneof![Just(1), 1..=8usize],
        mixed in any::<bool>(),
        loss in prop_oneof![Just(0), 1..=5u8],
        pause in prop_oneof![Just(0), 0..=6000u64],
        life in proptest::option::weighted(0.25, 1..=40u64),
    ) -> Schedule {
        Schedule { seed, flows, longest, mixed, loss, pause, life }
    }
}

struct Run {
    schedule: Schedule,
    rng: Rng,
    net: Net,
    ends: (End, End),
    region: RemoteAddr,
    messages: u64,
    /// The packets that have been held since an earlier round.
    old: Vec<Held>,
    /// How many of them were released while their FSN was in use again.
    aliased: u64,
}

impl Run {
    fn new(schedule: Schedule) -> Self {
        let mut setup = Setup { seed: schedule.seed, mtu: Mtu::Mtu256, ..Setup::default() };
        setup.profile.flows.transmit = schedule.flows;
        let mut net = Net::quiet(setup);
        net.checker = None;
        net.planes[0].loss = f64::from(schedule.loss) / 100.0;
        let (mut rng, ends) = (Rng::with_seed(schedule.seed), net.connect(0, 1));
        let region = net.region(ends.1, &vec![0; ROUND * schedule.longest * MTU]);
        let mut fates = rng.fork();
        net.filter(move |_| match fates.u16(..1000) {
            0..4 => Action::Copy,
            4 => Action::Hold,
            _ => Action::Pass,
        });
        Self { schedule, rng, net, ends, region, messages: 0, old: Vec::new(), aliased: 0 }
    }

    /// Posts some messages, lets old packets in among theirs, and checks all that comes of them.
    fn round(&mut self) {
        let ((a, b), room) = (self.ends, self.schedule.longest * MTU);
        let first = self.messages;
        self.messages += self.rng.u64(1..=ROUND as u64);
        let mut posted = Vec::new();
        for id in first..self.messages {
            let at = RemoteAddr { addr: (id - first) * room as u64, ..self.region };
            let mut bytes = pattern(id, self.rng.usize(4..=room));
            let wr = match self.rng.u8(..if self.schedule.mixed { 3 } else { 1 }) {
                0 => {
                    self.net.post_recv(b, RecvWr::new(id, vec![0; room]));
                    SendWr::send(id, bytes.clone())
                }
                1 => SendWr::write(id, bytes.clone(), at),
                _ => {
                    bytes = self.net.read(b, at, bytes.len());
                    SendWr::read(id, vec![0; bytes.len()], at)
                }
            };
            self.net.post_send(a, wr);
            posted.push((id, at, bytes));
        }
        self.net.record();
        self.net.transmit();
        self.release_aliases();
        for (id, at, bytes) in posted {
            let done = self.net.wait(a).ok().unwrap();
            let result = match done.opcode {
                WcOpcode::Send => self.net.wait(b).ok().unwrap().data().unwrap().to_vec(),
                WcOpcode::RdmaRead => done.data().unwrap().to_vec(),
                _ => self.net.read(b, at, bytes.len()),
            };
            assert_eq!((done.wr_id, result), (id, bytes));
        }
    }

    /// Releases the old packets whose FSNs are about those that were just sent, and some others.
    fn release_aliases(&mut self) {
        let Some(sent) = self.net.log.iter().find(|sent| sent.data().is_some()) else { return };
        let (flow, now) = (sent.header.flow, sent.data().unwrap().meth.fsn);
        let reach = [ROUND as u16, 1000][usize::from(self.rng.u8(..16) == 0)];
        let is_alias = |held: &Held| {
            let fsn: Fsn = match held.sent.header.body {
                Body::Data(data) => data.meth.fsn,
                Body::Ack(ack) => ack.max,
                _ => now,
            };
            held.sent.header.flow == flow && fsn.since(now) < reach
        };
        let due = |held: &mut Held| is_alias(held) || self.rng.u16(..20_000) == 0;
        for held in self.old.extract_if(.., due) {
            self.aliased += u64::from(is_alias(&held));
            self.net.release(&held);
        }
    }

    fn reconnect(&mut self) {
        let (a, b) = self.ends;
        [a, b].into_iter().for_each(|end| self.net.modify(end, Transition::Reset));
        self.net.run_for(ms(self.rng.u64(..20)));
        self.net.join(a, b, |_, _| {});
    }

    /// Returns how many packets came back as aliases.
    fn finish(mut self) -> u64 {
        let enough = PACKETS_A_FLOW * u64::from(self.schedule.flows);
        for rounds in 1.. {
            self.round();
            self.old.append(&mut self.net.held);
            self.net.run_for(us(self.rng.u64(..=self.schedule.pause)));
            if self.schedule.life.is_some_and(|life| rounds % life == 0) {
                self.reconnect();
            }
            if self.net.stats(self.ends.0).counters.packets_sent > enough {
                break;
            }
        }
        self.net.run_for(Duration::from_secs(20));
        for end in <[End; 2]>::from(self.ends) {
            assert_eq!(self.net.stats(end).state, QpState::Rts);
            assert!(self.net.poll(end).is_none());
        }
        self.aliased
    }
}

#[test]
fn packets_that_are_held_across_a_wrap_or_a_reset_change_nothing() {
    let seed = Setup::default().seed;
    println!("METAROCE_SEED={seed}");
    let cases = std::env::var("METAROCE_LAPS").map_or(CASES, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 16,
        ..Config::default()
    };
    let aliased = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&schedule(), |schedule| {
        aliased.set(aliased.get() + Run::new(schedule).finish());
        Ok(())
    });
    outcome.unwrap();
    assert!(aliased.get() >= 20 * u64::from(cases), "only {} packets came round", aliased.get());
}
