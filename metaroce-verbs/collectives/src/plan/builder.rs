//! Turns a pattern, written as if each step blocked, into steps that wait only where they must.
//!
//! A pattern speaks of ranges of the call's whole vector. The builder knows which buffer holds this
//! rank's latest value of each element, cuts ranges into messages, and makes a step wait for the
//! earlier ones that touch the same memory. The *n*-th send to a rank meets its *n*-th receive.

use std::collections::BTreeMap;
use std::ops::Range;

use super::intervals::Intervals;
use super::{Action, Buffer, Layout, Peer, Plan, Span, Spec, Step};
use crate::schedule::{Algorithm, Collective, part};
use crate::{DataType, Op};

/// The steps that last touched some elements.
#[derive(Clone, Default)]
struct Users {
    writer: Option<u32>,
    readers: Vec<u32>,
}

pub(super) struct Builder {
    pub rank: usize,
    /// The most elements in a message.
    pub chunk: usize,
    plan: Plan,
    peers: BTreeMap<usize, Peer>,
    /// The buffer that the call starts from, and the element of the whole vector that is its first.
    input: (Buffer, usize),
    /// The part of the whole vector that the output holds.
    output: Range<usize>,
    /// Whether the output must stay as it is.
    read_only: bool,
    latest: Intervals<Buffer>,
    users: [Intervals<Users>; 4],
}

impl Builder {
    pub(super) fn new(spec: &Spec, layout: &Layout, rank: usize) -> Self {
        let (call, ranks, tuning) = (spec.call, layout.ranks, layout.tuning);
        // Halves are reduced as `f32` where they would be rounded more than once. Two ranks round a
        // sum only once, but for an average it could overflow before it is halved.
        let rounds = match call.op {
            Some(Op::Sum | Op::Product) => ranks > 2,
            op => op == Some(Op::Average) && ranks > 1,
        };
        let widens = rounds && matches!(call.data_type, DataType::F16 | DataType::Bf16);
        let scratch_type = if widens { DataType::F32 } else { call.data_type };
        let own = || spec.shares(ranks).swap_remove(rank);
        let (input, output) = match call.collective {
            _ if spec.in_place => ((Buffer::Output, 0), 0..call.len),
            Collective::AllGather | Collective::Gather { .. } => {
                ((Buffer::Input, own().start), 0..call.len)
            }
            Collective::ReduceScatter | Collective::Scatter { .. } => ((Buffer::Input, 0), own()),
            _ => ((Buffer::Input, 0), 0..call.len),
        };
        let plan = Plan {
            call,
            ranks,
            algorithm: Algorithm::Pairwise,
            steps: Vec::new(),
            peers: Vec::new(),
            scratch_type,
            scratch_len: 0,
            window: layout.window(),
        };
        Self {
            rank,
            chunk: (tuning.chunk_bytes / scratch_type.size()).max(1),
            plan,
            peers: BTreeMap::new(),
            input,
            output,
            read_only: matches!(call.collective, Collective::Reduce { root } if root != rank),
            latest: Intervals::new(input.0),
            users: std::array::from_fn(|_| Intervals::new(Users::default())),
        }
    }

    pub(super) fn build(mut self, algorithm: Algorithm) -> Plan {
        let mut arrivals = 0;
        let peers = self.peers.into_iter().map(|(rank, peer)| {
            arrivals += peer.receives.len();
            Peer { rank, first_arrival: arrivals - peer.receives.len(), ..peer }
        });
        (self.plan.peers, self.plan.algorithm) = (peers.collect(), algorithm);
        // Until now the steps named their peers by rank.
        for step in &mut self.plan.steps {
            if let Action::Send { peer, .. } | Action::Receive { peer, .. } = &mut step.action {
                *peer = self.plan.peers.partition_point(|other| other.rank < *peer);
            }
        }
        self.plan
    }

    /// `range` in even pieces that each fit a message. An empty one has none.
    pub(super) fn cut(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let pieces = range.len().div_ceil(self.chunk);
        (0..pieces).map(move |piece| part(&range, pieces, piece))
    }

    /// Sends our latest value of `range`.
    pub(super) fn send(&mut self, to: usize, range: Range<usize>) {
        for piece in self.cut(range) {
            let from = self.locate(piece);
            self.send_span(to, from);
        }
    }

    /// Reduces another rank's value of `range` into ours.
    pub(super) fn fold(&mut self, from: usize, range: Range<usize>) {
        for piece in self.cut(range) {
            let base = self.locate(piece.clone());
            let to = self.assign(self.workplace(&piece), piece);
            self.receive_span(from, to, Some(base));
        }
    }

    /// Puts another rank's value of `range` into the output.
    pub(super) fn store(&mut self, from: usize, range: Range<usize>) {
        for piece in self.cut(range) {
            let to = self.assign(Buffer::Output, piece);
            self.receive_span(from, to, None);
        }
    }

    /// Makes our value of `range`, which is complete, the result in the output.
    pub(super) fn finish(&mut self, range: Range<usize>) {
        for piece in self.cut(range) {
            let from = self.locate(piece.clone());
            if self.plan.call.op == Some(Op::Average) && self.plan.ranks > 1 {
                self.push(Action::Divide(from), None, Some(from));
            }
            if from.buffer != Buffer::Output {
                let to = self.assign(Buffer::Output, piece);
                self.copy_span(from, to);
            }
        }
    }

    pub(super) fn send_span(&mut self, to: usize, from: Span) {
        let peer = self.peers.entry(to).or_default();
        let index = peer.sends;
        peer.sends += 1;
        peer.volume[0] += from.len;
        self.push(Action::Send { peer: to, index, from }, Some(from), None);
    }

    pub(super) fn receive_span(&mut self, from: usize, to: Span, base: Option<Span>) {
        let peer = self.peers.entry(from).or_default();
        peer.receives.push(self.plan.steps.len());
        peer.volume[1] += to.len;
        self.push(Action::Receive { peer: from, to, base }, base, Some(to));
    }

    pub(super) fn copy_span(&mut self, from: Span, to: Span) {
        self.push(Action::Copy { from, to }, Some(from), Some(to));
    }

    /// Where partial results of `range` are kept.
    fn workplace(&self, range: &Range<usize>) -> Buffer {
        let fits = self.output.start <= range.start && range.end <= self.output.end;
        let is_narrow = self.plan.scratch_type == self.plan.call.data_type;
        if fits && is_narrow && !self.read_only { Buffer::Output } else { Buffer::Scratch }
    }

    /// Where our latest value of `range` is. If it lies in several buffers, it is brought together.
    fn locate(&mut self, range: Range<usize>) -> Span {
        let runs: Vec<_> = self.latest.runs(range.clone()).map(|(&at, &mut to)| (at, to)).collect();
        if runs.iter().all(|run| run.1 == runs[0].1) {
            return self.span(runs[0].1, range);
        }
        let target = self.workplace(&range);
        let ends = runs.iter().skip(1).map(|run| run.0).chain([range.end]);
        for (&(start, buffer), end) in runs.iter().zip(ends).filter(|(run, _)| run.1 != target) {
            self.copy_span(self.span(buffer, start..end), self.span(target, start..end));
        }
        self.assign(target, range)
    }

    fn assign(&mut self, buffer: Buffer, range: Range<usize>) -> Span {
        self.latest.set(range.clone(), buffer);
        if buffer == Buffer::Scratch {
            self.plan.scratch_len = self.plan.scratch_len.max(range.end);
        }
        self.span(buffer, range)
    }

    fn span(&self, buffer: Buffer, range: Range<usize>) -> Span {
        let origin = match buffer {
            Buffer::Input => self.input.1,
            Buffer::Output => self.output.start,
            Buffer::Scratch | Buffer::Token => 0,
        };
        Span { buffer, at: range.start - origin, len: range.len() }
    }

    fn push(&mut self, action: Action, reads: Option<Span>, writes: Option<Span>) {
        let (step, mut earlier) = (self.plan.steps.len() as u32, Vec::new());
        if let Some(Span { buffer, at, len }) = reads.filter(|_| reads != writes) {
            for (_, users) in self.users[buffer as usize].runs(at..at + len) {
                earlier.extend(users.writer);
                users.readers.push(step);
            }
        }
        if let Some(Span { buffer, at, len }) = writes {
            let all = &mut self.users[buffer as usize];
            for (_, users) in all.runs(at..at + len) {
                earlier.extend(users.writer.iter().chain(&users.readers));
            }
            all.set(at..at + len, Users { writer: Some(step), readers: Vec::new() });
        }
        earlier.sort_unstable();
        earlier.dedup();
        earlier.iter().for_each(|&other| self.plan.steps[other as usize].followers.push(step));
        self.plan.steps.push(Step { action, waits: earlier.len() as u32, followers: Vec::new() });
    }
}
