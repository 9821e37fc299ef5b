//! Runs schedules in memory, on elements that record where they came from.

use std::collections::{BTreeSet, HashMap, VecDeque};

use proptest::prelude::*;

use super::*;

/// The inputs that were reduced into an element, as (rank, index), sorted.
type Origins = Vec<(usize, usize)>;

struct Message {
    elements: Vec<Origins>,
    heard: BTreeSet<usize>,
}

struct Rank {
    steps: VecDeque<Step>,
    /// None if the input is the output.
    input: Option<Vec<Origins>>,
    output: Vec<Origins>,
    /// What a step has made but found no room to send.
    unsent: Option<(usize, Message)>,
    heard: BTreeSet<usize>,
}

type Links = HashMap<(usize, usize), VecDeque<Message>>;

impl Rank {
    fn new(shape: Shape, rank: usize, ranks: usize, tuning: Tuning) -> Self {
        let own = |len| (0..len).map(|index| vec![(rank, index)]).collect::<Vec<_>>();
        let (blank, part) = (|len| vec![Origins::new(); len], share(shape.len, ranks, rank).len());
        let (input, output) = match shape.collective {
            Collective::ReduceScatter => (Some(own(shape.len)), blank(part)),
            Collective::AllGather => (Some(own(part)), blank(shape.len)),
            Collective::AllToAll => (Some(own(shape.len)), blank(shape.len)),
            _ => (None, own(shape.len)),
        };
        let steps = Schedule::new(shape, rank, ranks, tuning).steps.into();
        Self { steps, input, output, unsent: None, heard: [rank].into() }
    }

    /// Sends what is unsent or else takes a step, unless it has to wait.
    fn advance(&mut self, rank: usize, links: &mut Links, room: usize) -> Option<()> {
        if let Some((to, _)) = self.unsent {
            let link =
                Some(links.entry((rank, to)).or_default()).filter(|link| link.len() < room)?;
            link.push_back(self.unsent.take()?.1);
            return Some(());
        }
        let step = *self.steps.front()?;
        let mut elements = vec![Origins::new(); step.len];
        if let Some(from) = step.from {
            let message = links.get_mut(&(from, rank))?.pop_front()?;
            assert_eq!(message.elements.len(), step.len);
            elements = message.elements;
            self.heard.extend(message.heard);
        }
        if let Some(at) = step.read {
            let input = &self.input.as_ref().unwrap_or(&self.output)[at..][..step.len];
            for (element, local) in elements.iter_mut().zip(input) {
                element.extend(local);
                element.sort_unstable();
            }
        }
        if let Some(at) = step.write {
            self.output[at..][..step.len].clone_from_slice(&elements);
        }
        self.unsent = step.to.map(|to| (to, Message { elements, heard: self.heard.clone() }));
        self.steps.pop_front().map(drop)
    }
}

fn expected(shape: Shape, rank: usize, ranks: usize) -> Vec<Origins> {
    let from_all = |index| (0..ranks).map(|rank| (rank, index)).collect();
    let (len, block) = (shape.len, shape.len / ranks);
    let gathered = |owner| (0..share(len, ranks, owner).len()).map(move |at| vec![(owner, at)]);
    match shape.collective {
        Collective::AllReduce | Collective::Barrier => (0..len).map(from_all).collect(),
        Collective::ReduceScatter => share(len, ranks, rank).map(from_all).collect(),
        Collective::AllGather => (0..ranks).flat_map(gathered).collect(),
        Collective::Broadcast { root } => (0..len).map(|at| vec![(root, at)]).collect(),
        Collective::AllToAll => {
            (0..len).map(|at| vec![(at / block, rank * block + at % block)]).collect()
        }
        later => unreachable!("version 1 has no {later}"),
    }
}

/// Links are queues with one reader and one writer, so the order in which ranks run changes
/// neither the result nor whether they get stuck, and one order tests them all.
fn check(shape: Shape, ranks: usize, tuning: Tuning) {
    let mut all: Vec<_> = (0..ranks).map(|rank| Rank::new(shape, rank, ranks, tuning)).collect();
    for step in all.iter().flat_map(|rank| &rank.steps).filter(|step| step.to.is_some()) {
        assert!(step.len * shape.element_size <= tuning.chunk_bytes.max(shape.element_size));
    }
    let mut links = Links::new();
    while (0..ranks).filter_map(|at| all[at].advance(at, &mut links, tuning.depth)).count() > 0 {}
    for (at, rank) in all.iter().enumerate() {
        assert!(rank.steps.is_empty() && rank.unsent.is_none(), "rank {at} is stuck in {shape:?}");
        assert_eq!(rank.output, expected(shape, at, ranks), "rank {at} of {ranks}, {shape:?}");
        assert_eq!(rank.heard.len(), ranks, "rank {at} did not hear from all in {shape:?}");
    }
    assert!(links.values().all(VecDeque::is_empty), "a message was left over");
}

fn check_each_collective(ranks: usize, len: usize, root: usize, tuning: Tuning) {
    for (collective, len) in [
        (Collective::AllReduce, len),
        (Collective::ReduceScatter, len),
        (Collective::AllGather, len),
        (Collective::Broadcast { root }, len),
        (Collective::AllToAll, len.next_multiple_of(ranks)),
        (Collective::Barrier, 0),
    ] {
        check(Shape { collective, len, element_size: 4 }, ranks, tuning);
    }
}

#[test]
fn every_small_case_is_right() {
    for ranks in 1..=9 {
        for len in 0..=2 * ranks + 1 {
            check_each_collective(ranks, len, len % ranks, Tuning::default());
            let tightest = Tuning { chunk_bytes: 0, depth: 1, small_bytes: 0 };
            check_each_collective(ranks, len, len % ranks, tightest);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn any_case_is_right(
        ranks in 1..24usize,
        len in prop_oneof![0..24usize, 0..300usize],
        root in any::<usize>(),
        (chunk_bytes, depth, small_bytes) in (0..64usize, 1..5usize, 0..64usize),
    ) {
        check_each_collective(ranks, len, root % ranks, Tuning { chunk_bytes, depth, small_bytes });
    }
}

#[test]
fn a_small_all_reduce_takes_logarithmically_many_messages() {
    let shape = Shape { collective: Collective::AllReduce, len: 2, element_size: 4 };
    let steps = (0..300).map(|rank| Schedule::new(shape, rank, 300, Tuning::default()).steps);
    let sends = steps.map(|steps| steps.iter().filter(|step| step.to.is_some()).count());
    assert_eq!(sends.max(), Some(9));
}
