//! Inputs whose results are exact in every type, for any number of ranks.

use std::ops::Range;

use metaroce_collectives::schedule::{Collective, share};
use metaroce_collectives::{Communicator, Element, Op};

use super::value::Value;
use crate::outcome::Failure;

/// Values repeat after a prime number of elements, so that a misplaced piece shows.
const PERIOD: usize = 1021;
/// Only so many ranks count towards any one reduced element, since bf16 is exact only up to 256.
const CONTRIBUTORS: usize = 4;

/// One size of one collective on one rank, with its buffers.
pub(super) struct Workload<T> {
    collective: Collective,
    op: Option<Op>,
    rank: usize,
    ranks: usize,
    len: usize,
    /// Empty if the collective works in place.
    input: Vec<T>,
    output: Vec<T>,
    /// Shifts the values, so that the result of an earlier call is wrong.
    round: usize,
}

impl<T: Value> Workload<T> {
    pub(super) fn new(
        communicator: &Communicator,
        collective: Collective,
        op: Option<Op>,
        len: usize,
    ) -> Result<Self, Failure> {
        let own = communicator.share(len).len();
        let at_root = |root| if root == communicator.rank() { len } else { 0 };
        let (input, output) = match collective {
            Collective::ReduceScatter => (len, own),
            Collective::AllGather => (own, len),
            Collective::AllToAll => (len, len),
            Collective::Gather { root } => (own, at_root(root)),
            Collective::Scatter { root } => (at_root(root), own),
            _ => (0, len),
        };
        let (rank, ranks) = (communicator.rank(), communicator.size());
        let (input, output) = (zeros(input)?, zeros(output)?);
        Ok(Self { collective, op, rank, ranks, len, input, output, round: 0 })
    }

    /// Makes new inputs.
    pub(super) fn fill(&mut self) {
        self.round += 1;
        let values = self.period(0..self.len, |index| T::of(self.value(self.rank, index)));
        for buffer in [&mut self.input, &mut self.output] {
            for part in buffer.chunks_mut(PERIOD) {
                part.copy_from_slice(&values[..part.len()]);
            }
        }
    }

    pub(super) fn call(&mut self, ranks: &mut Communicator) -> metaroce_collectives::Result<()> {
        let (input, output, op) = (&self.input, &mut self.output, self.op.unwrap_or(Op::Sum));
        match self.collective {
            Collective::AllReduce => ranks.all_reduce(output, op),
            Collective::ReduceScatter => ranks.reduce_scatter(input, output, op),
            Collective::AllGather => ranks.all_gather(input, output),
            Collective::Broadcast { root } => ranks.broadcast(output, root),
            Collective::AllToAll => ranks.all_to_all(input, output),
            Collective::Barrier => ranks.barrier(),
            Collective::Reduce { root } => ranks.reduce(output, op, root),
            Collective::Gather { root } => ranks.gather(input, output, root),
            Collective::Scatter { root } => ranks.scatter(input, output, root),
            other => unreachable!("no flag selects {other}"),
        }
    }

    /// How many elements are wrong after one call on the inputs of `fill`.
    pub(super) fn wrong(&self) -> usize {
        let (len, part) = (self.len, |rank| share(self.len, self.ranks, rank));
        let copied = |place: Range<usize>, rank, from: Range<usize>| {
            differences(&self.output[place], &self.period(from, |at| T::of(self.value(rank, at))))
        };
        let reduced = |from| differences(&self.output, &self.period(from, |at| self.reduced(at)));
        let ranks = 0..self.ranks;
        match self.collective {
            Collective::Reduce { root } if root != self.rank => copied(0..len, self.rank, 0..len),
            Collective::Gather { root } if root != self.rank => 0,
            Collective::AllReduce | Collective::Reduce { .. } | Collective::Barrier => {
                reduced(0..len)
            }
            Collective::ReduceScatter => reduced(part(self.rank)),
            Collective::Broadcast { root } => copied(0..len, root, 0..len),
            Collective::Scatter { root } => copied(0..self.output.len(), root, part(self.rank)),
            Collective::AllGather | Collective::Gather { .. } => {
                ranks.map(|r| copied(part(r), r, 0..part(r).len())).sum()
            }
            Collective::AllToAll => ranks.map(|r| copied(part(r), r, part(self.rank))).sum(),
            other => unreachable!("no flag selects {other}"),
        }
    }

    /// The values of this round over `span`, up to where they repeat.
    fn period(&self, span: Range<usize>, value: impl Fn(usize) -> T) -> Vec<T> {
        span.take(PERIOD).map(|at| value((at + self.round) % PERIOD)).collect()
    }

    fn contributors(&self, index: usize) -> impl Iterator<Item = usize> {
        (0..CONTRIBUTORS.min(self.ranks)).map(move |nth| (index * CONTRIBUTORS + nth) % self.ranks)
    }

    fn value(&self, rank: usize, index: usize) -> i8 {
        let mixed = ((rank * PERIOD + index + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let random = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56;
        match self.op {
            None => random as i8 & T::RANDOM_BITS,
            Some(_) if self.contributors(index).any(|contributor| contributor == rank) => {
                T::OPERANDS[random as usize % T::OPERANDS.len()]
            }
            // The other ranks give what leaves the result as it is.
            Some(Op::Sum | Op::Average | Op::Or | Op::Xor) => 0,
            Some(Op::And) => !0,
            Some(Op::Product) => 1,
            Some(Op::Min) => i8::MAX,
            Some(Op::Max) => T::OPERANDS[0],
            Some(other) => unreachable!("no flag selects {other}"),
        }
    }

    fn reduced(&self, index: usize) -> T {
        let values = self.contributors(index).map(|rank| self.value(rank, index));
        T::of(match self.op {
            Some(Op::Average) => return T::average(values.sum(), self.ranks),
            Some(Op::Sum) | None => values.sum(),
            Some(Op::Product) => values.product(),
            Some(Op::Min) => values.fold(i8::MAX, i8::min),
            Some(Op::Max) => values.fold(i8::MIN, i8::max),
            Some(Op::And) => values.fold(!0, |all, one| all & one),
            Some(Op::Or) => values.fold(0, |all, one| all | one),
            Some(Op::Xor) => values.fold(0, |all, one| all ^ one),
            Some(other) => unreachable!("no flag selects {other}"),
        })
    }
}

fn differences<T: Element>(output: &[T], period: &[T]) -> usize {
    let count = |part: &[T]| part.iter().zip(period).filter(|(found, due)| found != due).count();
    output.chunks(PERIOD).map(count).sum()
}

fn zeros<T: Element>(len: usize) -> Result<Vec<T>, Failure> {
    let mut buffer = Vec::new();
    let refused = |_| Failure::Run(format!("there is no memory for {len} elements"));
    buffer.try_reserve_exact(len).map_err(refused)?;
    buffer.resize(len, T::default());
    Ok(buffer)
}

#[cfg(test)]
mod tests {
    use metaroce_collectives::Options;

    use super::*;

    #[test]
    fn a_spoilt_or_stale_result_is_wrong() {
        let mut alone = Communicator::loopback(1, &Options::default()).unwrap().remove(0);
        let mut workload = Workload::<f32>::new(&alone, Collective::AllGather, None, 3000).unwrap();
        workload.fill();
        workload.call(&mut alone).unwrap();
        assert_eq!(workload.wrong(), 0);
        workload.output[2999] = f32::NAN;
        assert_eq!(workload.wrong(), 1);
        workload.round += 1;
        assert!(workload.wrong() > 2900);
    }
}
