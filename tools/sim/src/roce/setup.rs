//! The choices that a RoCEv2 deployment has. A comparison tries several, and takes the best.

use std::fmt;

use super::{Roce, Striped};
use crate::graph::Graph;
use crate::net::Switching;
use crate::run::NEAR;
use crate::traffic::Spread;
use crate::world::World;
use crate::{Error, Run};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setup {
    /// The queue pairs over which each connection is split.
    pub qps: u32,
    /// The most packets that a queue pair sends in a row while others wait.
    pub turn: u32,
}

impl Setup {
    /// What a comparison tries: each count of queue pairs, served packet by packet and in turns as
    /// long as those of Meta-RoCE. The first two are one and four queue pairs, packet by packet.
    pub(crate) fn candidates(run: &Run<'_>) -> Result<Vec<Self>, Error> {
        let flows = &run.profile(NEAR)?.flows;
        let turns = [1, u32::from(flows.turns) * u32::from(flows.train)];
        let all = turns.into_iter().flat_map(|turn| [1, 4, 16, 64].map(|qps| Self { qps, turn }));
        Ok(all.take(if run.small { 3 } else { usize::MAX }).collect())
    }

    /// The setup with the highest mean rate, and the first of them in a tie.
    pub(crate) fn best(rates: impl IntoIterator<Item = (Self, Spread)>) -> (Self, Spread) {
        let best = rates.into_iter().min_by(|(_, a), (_, b)| b.mean.total_cmp(&a.mean));
        best.expect("there are candidates")
    }

    /// The hosts of `graph`, whose connections are single queue pairs.
    pub(crate) fn world(
        self,
        graph: &Graph,
        switching: Switching,
        seed: u64,
    ) -> Result<World<Roce>, Error> {
        World::new(graph, switching, Roce::new(graph, seed).with_turn(self.turn), seed)
    }

    /// The same with each connection split over its queue pairs.
    pub(crate) fn cluster(
        self,
        graph: &Graph,
        switching: Switching,
        seed: u64,
    ) -> Result<Striped<'static>, Error> {
        Ok(Striped::new(Box::new(self.world(graph, switching, seed)?), self.qps))
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.qps, if self.turn > 1 { ", in turns" } else { "" })
    }
}
