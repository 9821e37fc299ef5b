//! The patterns that schedules are made of. Each works for any number of ranks.

use std::ops::Range;

use super::builder::Builder;
use super::{Buffer, Span};

/// Some ranks in a circle, seen from one of them.
#[derive(Clone, Copy)]
pub(super) struct Circle<'a> {
    ranks: &'a [usize],
    place: usize,
}

impl<'a> Circle<'a> {
    pub(super) fn new(ranks: &'a [usize], own: usize) -> Self {
        let place = ranks.iter().position(|&rank| rank == own).expect("a rank is in its circle");
        Self { ranks, place }
    }

    pub(super) fn len(self) -> usize {
        self.ranks.len()
    }

    pub(super) fn place(self) -> usize {
        self.place
    }

    fn place_ahead(self, distance: usize) -> usize {
        (self.place + distance) % self.len()
    }

    pub(super) fn ahead(self, distance: usize) -> usize {
        self.ranks[self.place_ahead(distance)]
    }

    pub(super) fn behind(self, distance: usize) -> usize {
        self.ahead(self.len() - distance)
    }

    /// The `parts` of the ranks at these distances ahead, with those that touch joined.
    fn parts(self, parts: &[Range<usize>], distances: Range<usize>) -> Vec<Range<usize>> {
        let mut joined = Vec::<Range<usize>>::new();
        for part in distances.map(|distance| &parts[self.place_ahead(distance)]) {
            match joined.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => joined.push(part.clone()),
            }
        }
        joined
    }

    /// The rounds of halving, as how many parts a rank keeps and how many it had before.
    fn halvings(self) -> Vec<(usize, usize)> {
        let halve = |had: usize| (had > 1).then(|| (had.div_ceil(2), had));
        std::iter::successors(halve(self.len()), |&(kept, _)| halve(kept)).collect()
    }

    /// The rank before us and those after us in a binomial tree from the first, nearest first.
    pub(super) fn tree(self) -> Branch {
        let parent = (self.place > 0).then(|| self.ranks[self.place & (self.place - 1)]);
        let bits = (0..self.place.trailing_zeros().min(usize::BITS - 1)).map(|bit| 1 << bit);
        let children = bits.map_while(|distance| self.ranks.get(self.place + distance).copied());
        Branch { parent, children: children.collect() }
    }

    /// The rank before us and the one after us in a line from the first.
    pub(super) fn chain(self) -> Branch {
        let parent = (self.place > 0).then(|| self.behind(1));
        Branch { parent, children: Vec::from_iter(self.ranks.get(self.place + 1).copied()) }
    }
}

/// A rank's neighbours in a tree.
pub(super) struct Branch {
    parent: Option<usize>,
    children: Vec<usize>,
}

/// How each rank of a circle gets the reduction of its part, or all get every part. Either way a
/// rank sends every part but one, once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// Each rank sends only to the next, which takes one hop fewer than there are ranks.
    Ring,
    /// In ⌈log₂(ranks)⌉ hops: a rank hands the far half of its parts to the first of their owners.
    Halving,
}

impl Builder {
    pub(super) fn reduce_scatter(&mut self, route: Route, circle: Circle, parts: &[Range<usize>]) {
        let ranks = circle.len();
        match route {
            Route::Ring => {
                for hop in 1..ranks {
                    self.send(circle.ahead(1), parts[circle.place_ahead(ranks - hop)].clone());
                    self.fold(circle.behind(1), parts[circle.place_ahead(ranks - hop - 1)].clone());
                }
            }
            Route::Halving => {
                for (kept, had) in circle.halvings() {
                    for range in circle.parts(parts, kept..had) {
                        self.send(circle.ahead(kept), range);
                    }
                    for range in circle.parts(parts, 0..had - kept) {
                        self.fold(circle.behind(kept), range);
                    }
                }
            }
        }
    }

    pub(super) fn all_gather(&mut self, route: Route, circle: Circle, parts: &[Range<usize>]) {
        let ranks = circle.len();
        match route {
            Route::Ring => {
                for hop in 1..ranks {
                    self.send(circle.ahead(1), parts[circle.place_ahead(ranks - hop + 1)].clone());
                    self.store(circle.behind(1), parts[circle.place_ahead(ranks - hop)].clone());
                }
            }
            Route::Halving => {
                for (has, gets) in circle.halvings().into_iter().rev() {
                    for range in circle.parts(parts, 0..gets - has) {
                        self.send(circle.behind(has), range);
                    }
                    for range in circle.parts(parts, has..gets) {
                        self.store(circle.ahead(has), range);
                    }
                }
            }
        }
    }

    /// All-reduce by recursive doubling among the largest power of two of ranks. Each rank beyond
    /// those hands its input to one of them, and gets the result back.
    ///
    /// Partners reduce the same two values in opposite order. They get the same bits because the
    /// reductions commute exactly.
    pub(super) fn doubling(&mut self, Circle { ranks, place }: Circle, range: Range<usize>) {
        let core = 1 << ranks.len().ilog2();
        if place >= core {
            self.send(ranks[place - core], range.clone());
            return self.store(ranks[place - core], range);
        }
        let extra = ranks.get(place + core).copied();
        extra.into_iter().for_each(|extra| self.fold(extra, range.clone()));
        for partner in (0..ranks.len().ilog2()).map(|bit| ranks[place ^ (1 << bit)]) {
            self.send(partner, range.clone());
            self.fold(partner, range.clone());
        }
        self.finish(range.clone());
        extra.into_iter().for_each(|extra| self.send(extra, range.clone()));
    }

    /// Reduces towards the root of a tree.
    pub(super) fn climb(&mut self, branch: &Branch, range: Range<usize>) {
        for piece in self.cut(range) {
            branch.children.iter().for_each(|&child| self.fold(child, piece.clone()));
            branch.parent.into_iter().for_each(|parent| self.send(parent, piece.clone()));
        }
    }

    /// Copies from the root of a tree, first to the child that has the most below it.
    pub(super) fn descend(&mut self, branch: &Branch, range: Range<usize>) {
        for piece in self.cut(range) {
            branch.parent.into_iter().for_each(|parent| self.store(parent, piece.clone()));
            branch.children.iter().rev().for_each(|&child| self.send(child, piece.clone()));
        }
    }

    /// Passes empty messages on to the ranks 1, 2, 4, ... ahead, after which each rank has heard,
    /// directly or not, from all. No step with data waits for these.
    pub(super) fn barrier(&mut self, circle: Circle) {
        let token = Span { buffer: Buffer::Token, at: 0, len: 1 };
        for distance in (0..).map(|bit| 1 << bit).take_while(|&distance| distance < circle.len()) {
            self.send_span(circle.ahead(distance), token);
            self.receive_span(circle.behind(distance), token, None);
        }
    }
}
