//! Which patterns make up each call.
//!
//! Every choice follows from the [`Spec`] and the [`Layout`], so all ranks make the same. And in
//! every collective a rank hears, directly or not, from all others before it is done. That is how
//! ranks that disagree on a call always find out.

use std::ops::Range;

use super::builder::Builder;
use super::patterns::{Branch, Circle, Route};
use super::{Buffer, Counts, EAGER_BYTES, Layout, Plan, Span, Spec, end_to_end};
use crate::schedule::{Algorithm, Collective, part};

/// The pieces of an all-to-all are multiples of this many bytes, since a message has a cost of its
/// own.
const LEAST_PIECE: usize = 2 * EAGER_BYTES;

impl Plan {
    /// The part of `rank` in a collective.
    ///
    /// # Panics
    ///
    /// If `rank` or a root is not in the group, or the call is between two ranks only.
    pub fn new(spec: &Spec, layout: &Layout, rank: usize) -> Self {
        let mut planner = Planner { spec, layout, steps: Builder::new(spec, layout, rank) };
        let algorithm = planner.collective();
        planner.steps.build(algorithm)
    }

    /// The part of `rank` in a send to `other`, or in a receive from it.
    pub(crate) fn between(spec: &Spec, layout: &Layout, rank: usize, other: usize) -> Self {
        let mut steps = Builder::new(spec, layout, rank);
        for piece in pieces(&steps, 0..spec.call.len) {
            match spec.call.collective {
                Collective::Send { .. } => steps.send_span(other, span(Buffer::Input, piece)),
                _ => steps.receive_span(other, span(Buffer::Output, piece), None),
            }
        }
        steps.build(Algorithm::Pairwise)
    }
}

struct Planner<'a> {
    spec: &'a Spec,
    layout: &'a Layout,
    steps: Builder,
}

impl Planner<'_> {
    fn collective(&mut self) -> Algorithm {
        let (call, rank) = (self.spec.call, self.steps.rank);
        let (line, shares) = (self.layout.line_from(0), self.spec.shares(self.layout.ranks));
        let everyone = Circle::new(&line, rank);
        let data_reaches_all = match call.collective {
            Collective::AllReduce => call.len > 0,
            Collective::ReduceScatter | Collective::AllGather => {
                !shares.iter().any(Range::is_empty)
            }
            collective => collective == Collective::AllToAll,
        };
        if !data_reaches_all {
            self.steps.barrier(everyone);
        }
        match call.collective {
            Collective::Barrier => Algorithm::Doubling,
            Collective::AllReduce => self.all_reduce(everyone),
            Collective::ReduceScatter | Collective::AllGather => {
                let parts: Vec<_> = line.iter().map(|&rank| shares[rank].clone()).collect();
                self.by_shares(everyone, &parts)
            }
            Collective::Broadcast { root } => {
                let (algorithm, branch) = self.branch(root);
                self.steps.descend(&branch, 0..call.len);
                algorithm
            }
            Collective::Reduce { root } => {
                let (algorithm, branch) = self.branch(root);
                self.steps.climb(&branch, 0..call.len);
                self.steps.finish(0..if rank == root { call.len } else { 0 });
                algorithm
            }
            Collective::Gather { root } => self.star(root, &shares, Builder::store, Builder::send),
            Collective::Scatter { root } => self.star(root, &shares, Builder::send, Builder::store),
            Collective::AllToAll => self.all_to_all(everyone, &shares),
            Collective::Send { .. } | Collective::Receive { .. } => {
                panic!("{call} is no collective")
            }
        }
    }

    fn bytes(&self, len: usize) -> usize {
        len * self.spec.call.data_type.size()
    }

    /// Chooses between a ring and halving. A ring talks to neighbours only, but idles between hops
    /// unless sending each part takes at least a round trip.
    fn route(&self, len: usize, ranks: usize) -> Route {
        let fills_ring = self.bytes(len) / ranks >= self.layout.network.flight();
        if ranks <= 2 || fills_ring { Route::Ring } else { Route::Halving }
    }

    /// Whether the call is small enough for doubling, which has half as many hops as halving but
    /// sends all the data in each.
    fn is_small(&self) -> bool {
        let Layout { ranks, tuning, network, .. } = *self.layout;
        let most = tuning.small_bytes.saturating_mul(ranks.div_ceil(16));
        self.bytes(self.spec.call.len) <= most.min(network.flight() / 2)
    }

    /// Reduces within each host, then across the hosts, and spreads the result within each again.
    /// That pays only if some ranks share a host's link and there are several hosts; otherwise all
    /// ranks count as one host.
    fn all_reduce(&mut self, everyone: Circle) -> Algorithm {
        let (layout, len, rank) = (self.layout, self.spec.call.len, self.steps.rank);
        if self.is_small() && !layout.shares_links() {
            self.steps.doubling(everyone, 0..len);
            return Algorithm::Doubling;
        }
        let all = [layout.line_from(0)];
        let hosts = if layout.shares_links() { &layout.hosts[..] } else { &all };
        let home = hosts.iter().find(|host| host.contains(&rank)).expect("a rank has a host");
        let home = Circle::new(home, rank);
        if self.is_small() {
            self.steps.climb(&home.tree(), 0..len);
            if home.place() == 0 {
                let leaders: Vec<_> = hosts.iter().map(|host| host[0]).collect();
                self.steps.doubling(Circle::new(&leaders, rank), 0..len);
            }
            self.steps.descend(&home.tree(), 0..len);
            return Algorithm::Doubling;
        }
        let (within, across) = (self.route(len, home.len()), self.route(len, hosts.len()));
        // The data is cut into slabs. Each makes the whole trip ahead of the next, so that it is
        // still in the cache when it comes back. Slabs of equal size keep a ring busy, but two
        // ranks gain more from full messages, which are whole trains.
        let full = self.steps.chunk * layout.ranks;
        let step = if layout.ranks > 2 { len.div_ceil(len.div_ceil(full)) } else { full };
        for slab in (0..len).step_by(step).map(|start| start..len.min(start + step)) {
            let parts = split(&slab, home.len());
            self.steps.reduce_scatter(within, home, &parts);
            for (segment, owners) in segments(hosts, &slab, parts[home.place()].clone()) {
                let (owners, parts) = (Circle::new(&owners, rank), split(&segment, hosts.len()));
                self.steps.reduce_scatter(across, owners, &parts);
                self.steps.finish(parts[owners.place()].clone());
                self.steps.all_gather(across, owners, &parts);
            }
            self.steps.all_gather(within, home, &parts);
        }
        name(if hosts.len() > 1 { across } else { within })
    }

    /// Reduce-scatter or all-gather. `shares` are in the order of the circle.
    fn by_shares(&mut self, everyone: Circle, shares: &[Range<usize>]) -> Algorithm {
        let call = self.spec.call;
        // Where ranks share a host's link, a ring sends each byte over it once, and halving more
        // often.
        let spares_links = self.layout.shares_links() && !self.is_small();
        let route = if spares_links { Route::Ring } else { self.route(call.len, everyone.len()) };
        let rounds = shares.iter().map(Range::len).max().unwrap_or(0).div_ceil(self.steps.chunk);
        for round in 0..rounds {
            let parts: Vec<_> = shares.iter().map(|share| part(share, rounds, round)).collect();
            match call.collective {
                Collective::ReduceScatter => self.steps.reduce_scatter(route, everyone, &parts),
                _ => self.steps.all_gather(route, everyone, &parts),
            }
            self.steps.finish(parts[everyone.place()].clone());
        }
        name(route)
    }

    /// Chooses between a tree and a chain, by an estimate of the time in bytes. The root of a tree
    /// sends everything once for each level, and a chain has a hop for each rank.
    fn branch(&self, root: usize) -> (Algorithm, Branch) {
        let (ranks, len) = (self.layout.ranks, self.spec.call.len);
        let hop = self.layout.network.flight() / 2;
        let levels = ranks.next_power_of_two().ilog2() as usize;
        let tree = levels * (hop + self.bytes(len));
        let chain = (ranks - 1) * (hop + self.bytes(len.min(self.steps.chunk)))
            + self.bytes(len.saturating_sub(self.steps.chunk));
        let line = self.layout.line_from(root);
        let circle = Circle::new(&line, self.steps.rank);
        match self.is_small() || tree < chain && !self.layout.shares_links() {
            true => (Algorithm::Tree, circle.tree()),
            false => (Algorithm::Chain, circle.chain()),
        }
    }

    /// Gather or scatter. Each share passes straight between the root, which does `as_root` with
    /// it, and its owner, which does `as_owner`.
    fn star(
        &mut self,
        root: usize,
        shares: &[Range<usize>],
        as_root: fn(&mut Builder, usize, Range<usize>),
        as_owner: fn(&mut Builder, usize, Range<usize>),
    ) -> Algorithm {
        let rank = self.steps.rank;
        if rank == root {
            for other in (1..shares.len()).map(|distance| (root + distance) % shares.len()) {
                as_root(&mut self.steps, other, shares[other].clone());
            }
            self.steps.finish(shares[root].clone());
        } else {
            as_owner(&mut self.steps, root, shares[rank].clone());
        }
        Algorithm::Pairwise
    }

    /// A rank sends a piece to each of the others in turn, starting with the one after it, and the
    /// window has room for a piece to each. So all receive evenly, even once ranks are out of step.
    fn all_to_all(&mut self, everyone: Circle, sent: &[Range<usize>]) -> Algorithm {
        let received = match &self.spec.counts {
            Counts::Pairs(_, counts) => &end_to_end(counts),
            _ => sent,
        };
        let source = if self.spec.in_place { Buffer::Output } else { Buffer::Input };
        let piece = (self.layout.window() / everyone.len()).next_multiple_of(LEAST_PIECE);
        self.steps.chunk = self.steps.chunk.min(piece / self.bytes(1)).max(1);
        let in_turn = |blocks: &[Range<usize>], rank_at: &dyn Fn(usize) -> usize| {
            let blocks = (1..everyone.len()).map(rank_at).map(|rank| (rank, blocks[rank].clone()));
            let cut = |(rank, block)| {
                pieces(&self.steps, block).enumerate().map(move |piece| (rank, piece))
            };
            let mut all: Vec<_> = blocks.flat_map(cut).collect();
            all.sort_by_key(|(_, (turn, _))| *turn);
            all
        };
        let (sends, receives) =
            (in_turn(sent, &|by| everyone.ahead(by)), in_turn(received, &|by| everyone.behind(by)));
        // All sends come first, since in place they must read what the receives overwrite.
        for (to, (_, piece)) in sends {
            self.steps.send_span(to, span(source, piece));
        }
        for (from, (_, piece)) in receives {
            self.steps.receive_span(from, span(Buffer::Output, piece), None);
        }
        let own = [sent, received].map(|blocks| self.steps.cut(blocks[self.steps.rank].clone()));
        let [from, to] = own;
        for (from, to) in from.zip(to).filter(|_| !self.spec.in_place) {
            self.steps.copy_span(span(source, from), span(Buffer::Output, to));
        }
        Algorithm::Pairwise
    }
}

fn name(route: Route) -> Algorithm {
    if route == Route::Ring { Algorithm::Ring } else { Algorithm::Halving }
}

fn span(buffer: Buffer, range: Range<usize>) -> Span {
    Span { buffer, at: range.start, len: range.len() }
}

/// The messages of `range`. An empty one takes one too, so that the two ranks compare their counts.
fn pieces(steps: &Builder, range: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    steps.cut(range.clone()).chain(range.is_empty().then_some(range))
}

fn split(range: &Range<usize>, parts: usize) -> Vec<Range<usize>> {
    (0..parts).map(|index| part(range, parts, index)).collect()
}

/// Each host splits `slab` among its ranks. This cuts our part `own` wherever any host cuts the
/// slab, and gives each segment with the rank that owns it on each host.
fn segments(
    hosts: &[Vec<usize>],
    slab: &Range<usize>,
    mut own: Range<usize>,
) -> Vec<(Range<usize>, Vec<usize>)> {
    let mut segments = Vec::new();
    while !own.is_empty() {
        let owner = |host: &Vec<usize>| {
            let ends = (0..host.len()).map(|place| part(slab, host.len(), place).end);
            ends.zip(host.iter().copied()).find(|&(end, _)| end > own.start)
        };
        let (ends, owners): (Vec<_>, _) = hosts.iter().filter_map(owner).unzip();
        let end = ends.into_iter().fold(own.end, usize::min);
        segments.push((own.start..end, owners));
        own.start = end;
    }
    segments
}
