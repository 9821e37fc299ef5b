//! Runs plans in memory and in random order, on elements that record where they came from.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::schedule::Tuning;

/// The inputs that were reduced into an element, as (rank, index), sorted.
type Origins = Vec<(usize, usize)>;

/// What is under way from one rank.
enum Packet {
    Ask,
    Invite,
    Copy(usize, Vec<Origins>),
    /// Its elements are read only when it arrives, as late as a device might.
    Write(Message),
    Ack(usize),
}

struct Rank {
    plan: Arc<Plan>,
    buffers: [Vec<Origins>; 4],
    open: BTreeSet<usize>,
    staged: HashMap<usize, Vec<Origins>>,
    heard: BTreeSet<usize>,
    /// With the receiver, and the ranks that we had heard from.
    outbox: Vec<(usize, Packet, BTreeSet<usize>)>,
    rng: fastrand::Rng,
}

impl Rank {
    fn elements(&mut self, span: Span) -> &mut [Origins] {
        &mut self.buffers[span.buffer as usize][span.at..][..span.len]
    }

    fn source(&mut self, step: usize) -> Vec<Origins> {
        let Action::Send { from, .. } = self.plan.steps[step].action else { panic!("no send") };
        self.elements(from).to_vec()
    }

    fn receive(&mut self, step: usize, mut elements: Vec<Origins>) {
        let Action::Receive { to, base, .. } = self.plan.steps[step].action else {
            panic!("no receive")
        };
        for (element, ours) in
            elements.iter_mut().zip(base.map_or(&mut [][..], |it| self.elements(it)))
        {
            element.extend(&*ours);
            element.sort_unstable();
        }
        self.elements(to).clone_from_slice(&elements);
    }

    fn post(&mut self, peer: usize, packet: Packet) {
        self.outbox.push((self.plan.peers[peer].rank, packet, self.heard.clone()));
    }
}

impl Exchange for Rank {
    fn invite(&mut self, peer: usize) {
        self.post(peer, Packet::Invite);
    }

    fn ask(&mut self, peer: usize) {
        self.post(peer, Packet::Ask);
    }

    fn send_copy(&mut self, message: Message) -> bool {
        let (has_room, elements) = (self.rng.bool(), self.source(message.step));
        has_room.then(|| self.post(message.peer, Packet::Copy(message.index, elements))).is_some()
    }

    fn write(&mut self, message: Message) {
        self.post(message.peer, Packet::Write(message));
    }

    fn open(&mut self, step: usize) {
        self.open.insert(step);
    }

    fn apply(&mut self, step: usize) {
        match (self.plan.steps[step].action, self.staged.remove(&step)) {
            (_, Some(elements)) => self.receive(step, elements),
            (Action::Copy { from, to }, _) => {
                let elements = self.elements(from).to_vec();
                self.elements(to).clone_from_slice(&elements);
            }
            _ => {}
        }
    }
}

fn layout(hosts: &[usize], rtt_ns: u64, tuning: Tuning) -> Layout {
    Layout::new(hosts, Network { rtt: Duration::from_nanos(rtt_ns), gbps: 8 }, tuning)
}

/// The input of `rank`, its output before the call, and the part of that which is due after it.
fn buffers(
    spec: &Spec,
    rank: usize,
    ranks: usize,
) -> (Vec<Origins>, Vec<Origins>, (usize, Vec<Origins>)) {
    let (len, shares) = (spec.call.len, spec.shares(ranks));
    let of = |rank, range: Range<usize>| Vec::from_iter(range.map(|at| vec![(rank, at)]));
    let of_all =
        |range: Range<usize>| range.map(|at| (0..ranks).map(|rank| (rank, at)).collect()).collect();
    let gathered = || (0..ranks).flat_map(|rank| of(rank, shares[rank].clone())).collect();
    let (own, whole) = (shares[rank].clone(), of(rank, 0..len));
    let (input, due): (_, Vec<Origins>) = match spec.call.collective {
        Collective::Reduce { root } if root != rank => (whole.clone(), whole.clone()),
        Collective::Gather { root } if root != rank => (of(rank, own.clone()), Vec::new()),
        Collective::Broadcast { root } => (whole.clone(), of(root, 0..len)),
        Collective::ReduceScatter => (whole.clone(), of_all(own.clone())),
        Collective::AllGather | Collective::Gather { .. } => (of(rank, own.clone()), gathered()),
        Collective::Scatter { root } => (whole.clone(), of(root, own.clone())),
        Collective::AllToAll => {
            (whole.clone(), (0..ranks).flat_map(|from| of(from, own.clone())).collect())
        }
        _ => (whole.clone(), of_all(0..len)),
    };
    match spec.in_place {
        true if spec.call.collective == Collective::ReduceScatter => {
            (Vec::new(), whole, (own.start, due))
        }
        true => (Vec::new(), whole, (0, due)),
        false => (input, vec![Origins::new(); due.len()], (0, due)),
    }
}

fn check(spec: &Spec, layout: &Layout, seed: u64) {
    let (ranks, mut rng) = (layout.ranks, fastrand::Rng::with_seed(seed));
    let start = |rank| {
        let (plan, (input, output, _)) =
            (Arc::new(Plan::new(spec, layout, rank)), buffers(spec, rank, ranks));
        let buffers = [input, output, vec![Origins::new(); plan.scratch_len], vec![Origins::new()]];
        let (open, staged, outbox) = Default::default();
        let mut rank =
            Rank { plan, buffers, open, staged, heard: [rank].into(), outbox, rng: rng.fork() };
        let mut execution = Execution::start(Arc::clone(&rank.plan), &mut rank);
        execution.advance(&mut rank);
        (rank, execution)
    };
    let mut all: Vec<_> = (0..ranks).map(start).collect();
    while let Some(from) =
        rng.choice(Vec::from_iter((0..ranks).filter(|&at| !all[at].0.outbox.is_empty())))
    {
        let sender = &mut all[from].0;
        let (to, packet, heard) = sender.outbox.swap_remove(rng.usize(..sender.outbox.len()));
        let written = if let Packet::Write(message) = packet {
            sender.source(message.step)
        } else {
            Vec::new()
        };
        let (rank, execution) = &mut all[to];
        let (plan, peer) = (Arc::clone(&rank.plan), rank.plan.peer_of(from).unwrap());
        let mut arrive = |rank: &mut Rank, index: usize, elements, is_write: bool| {
            let step = plan.peers[peer].receives[index];
            let is_stored = matches!(plan.steps[step].action, Action::Receive { base: None, .. });
            match rank.open.contains(&step) || is_write && is_stored && plan.stores_results() {
                true => rank.receive(step, elements),
                false => _ = rank.staged.insert(step, elements),
            }
            rank.heard.extend(&heard);
            execution.on_arrived(step);
        };
        match packet {
            Packet::Copy(index, elements) => arrive(rank, index, elements, false),
            Packet::Write(message) => {
                arrive(rank, message.index, written, true);
                rank.post(peer, Packet::Ack(message.step));
            }
            Packet::Ask => execution.on_asked(peer, rank),
            Packet::Invite => execution.on_invited(peer),
            Packet::Ack(step) => execution.on_delivered(step),
        }
        execution.advance(rank);
        assert!(
            !execution.is_done() || rank.heard.len() == ranks,
            "rank {to} did not hear from all in {spec:?}"
        );
    }
    for (at, (rank, execution)) in all.iter().enumerate() {
        assert!(execution.is_done(), "rank {at} is stuck in {spec:?}");
        let (.., (start, due)) = buffers(spec, at, ranks);
        assert_eq!(
            rank.buffers[Buffer::Output as usize][start..][..due.len()],
            due,
            "rank {at}, {spec:?}"
        );
    }
}

/// Every collective, in place or not, on shares with these `counts`.
fn check_each_collective(layout: &Layout, counts: Vec<usize>, data_type: DataType, seed: u64) {
    use Collective::*;
    let (len, root) = (counts.iter().sum::<usize>(), seed as usize % layout.ranks);
    let in_place =
        [AllReduce, Broadcast { root }, Reduce { root }, ReduceScatter, AllGather, AllToAll];
    let apart = [ReduceScatter, AllGather, AllToAll, Gather { root }, Scatter { root }, Barrier];
    for (collective, in_place) in
        in_place.map(|it| (it, true)).into_iter().chain(apart.map(|it| (it, false)))
    {
        let (len, counts) = match collective {
            AllToAll => (len.next_multiple_of(layout.ranks), Counts::Even),
            Barrier => (0, Counts::Even),
            _ => (len, Counts::Shares(counts.clone())),
        };
        let call = Call { data_type, ..Spec::of_floats(collective, len).call };
        check(&Spec { call, in_place, counts }, layout, seed);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn any_plan_is_right_in_any_order(
        ranks in prop::collection::vec((0..5usize, 0..12usize), 1..14),
        (host_count, least) in (prop_oneof![1..6usize, Just(usize::MAX)], 0..3usize),
        (chunk_bytes, depth, small_bytes) in (0..128usize, 1..5usize, prop_oneof![0..64usize, 0..1000usize]),
        rtt_ns in prop_oneof![0..16u64, 0..2000u64],
        data_type in prop_oneof![Just(DataType::F32), Just(DataType::Bf16)],
        seed: u64,
    ) {
        let host = |(rank, &(host, _))| if host_count > 5 { rank } else { host % host_count };
        let hosts = Vec::from_iter(ranks.iter().enumerate().map(host));
        let counts = ranks.iter().map(|rank| [rank.1 / 10, rank.1, rank.1 + 1][least]).collect();
        let layout = layout(&hosts, rtt_ns, Tuning { chunk_bytes, depth, small_bytes });
        check_each_collective(&layout, counts, data_type, seed);
    }
}

fn plan(collective: Collective, bytes: usize, hosts: &[usize], rank: usize) -> Plan {
    Plan::new(
        &Spec::of_floats(collective, bytes / 4),
        &layout(hosts, 300_000, Tuning::default()),
        rank,
    )
}

#[test]
fn a_rank_of_4096_needs_few_peers() {
    let hosts = Vec::from_iter(0..4096);
    let chosen = [8, 64 << 20, 4 << 30].map(|bytes| plan(Collective::AllReduce, bytes, &hosts, 77));
    let chosen = chosen.map(|plan| (plan.algorithm, plan.peers.len()));
    assert_eq!(chosen, [(Algorithm::Doubling, 12), (Algorithm::Halving, 23), (Algorithm::Ring, 2)]);
}

#[test]
fn halving_sends_no_more_than_a_ring_for_any_number_of_ranks() {
    for ranks in 3..70_usize {
        let (hosts, share) = (Vec::from_iter(0..ranks), 20_000);
        for (collective, passes) in
            [(Collective::AllReduce, 2), (Collective::ReduceScatter, 1), (Collective::AllGather, 1)]
        {
            let plan = plan(collective, 4 * share * ranks, &hosts, ranks / 3);
            let sent: usize = plan.peers.iter().map(|peer| peer.volume[0]).sum();
            assert_eq!((plan.algorithm, sent), (Algorithm::Halving, passes * share * (ranks - 1)));
            assert!(plan.peers.len() <= 2 * ranks.next_power_of_two().ilog2() as usize);
        }
    }
}

#[test]
fn a_longer_round_trip_leaves_the_ring_to_larger_calls() {
    let spec = Spec::of_floats(Collective::AllReduce, 4 << 20);
    let chosen =
        |rtt| Plan::new(&spec, &layout(&[0, 1, 2, 3, 4, 5], rtt, Tuning::default()), 0).algorithm;
    assert_eq!([100_000, 8_000_000].map(chosen), [Algorithm::Ring, Algorithm::Halving]);
}

#[test]
fn a_byte_crosses_the_link_of_a_host_once_each_way() {
    let (hosts, len) = ([0, 1, 2, 0, 1, 0, 2, 0, 1], 9 << 18);
    let leaving_host_0 = |collective| -> usize {
        let ranks = (0..hosts.len()).filter(|&rank| hosts[rank] == 0);
        let peers = ranks.flat_map(|rank| plan(collective, 4 * len, &hosts, rank).peers);
        peers.filter(|peer| hosts[peer.rank] != 0).map(|peer| peer.volume[0]).sum()
    };
    // As much as if each of the three hosts had one rank.
    assert!(leaving_host_0(Collective::AllReduce).abs_diff(2 * len * 2 / 3) < 64);
    for collective in
        [Collective::ReduceScatter, Collective::AllGather, Collective::Broadcast { root: 3 }]
    {
        assert!(leaving_host_0(collective) < len + 64, "{collective}");
    }
}
