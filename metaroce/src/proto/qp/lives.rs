//! What a queue pair remembers across resets, so that it can tell the packets of an earlier
//! connection from those of a new one.

use crate::proto::Time;
use crate::proto::flow::Freshness;
use crate::wire::QpNum;

/// How many former peers are remembered.
const REMEMBERED: usize = 8;

#[derive(Debug)]
struct Life {
    peer: QpNum,
    /// What its latest packet showed of the peer's clock.
    clock: Freshness,
    /// Until when packets that were on their way at the reset may arrive.
    quiet_until: Time,
}

/// The connections that ended in a reset, oldest first, one for each peer.
#[derive(Debug, Default)]
pub(super) struct PastLives(Vec<Life>);

impl PastLives {
    pub(super) fn remember(&mut self, peer: QpNum, clock: Freshness, quiet_until: Time) {
        self.0.retain(|life| life.peer != peer);
        if self.0.len() == REMEMBERED {
            self.0.remove(0);
        }
        self.0.push(Life { peer, clock, quiet_until });
    }

    pub(super) fn include(&self, peer: QpNum) -> bool {
        self.0.iter().any(|life| life.peer == peer)
    }

    /// What the flows of a connection to `peer` that begins `now` must check their packets with.
    pub(super) fn freshness(&self, peer: QpNum, now: Time) -> Freshness {
        let earlier = self.0.iter().find(|life| life.peer == peer);
        earlier.map(|life| life.clock.next_life(life.quiet_until.max(now))).unwrap_or_default()
    }
}
