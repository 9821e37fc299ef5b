//! Version 1 of the protocol, which a job speaks if any of its ranks knows no other.
//!
//! It has a queue pair between every two ranks and copies each message. Calls block, and follow a
//! [`Schedule`]. What it sends is frozen.

mod execute;
mod links;
mod mesh;
mod roster;
mod stamp;

use std::time::Duration;

use metaroce_verbs::stats::QpStats;

use self::execute::{Execution, Operands};
use self::links::Links;
pub(crate) use self::mesh::connect;
use self::roster::Notice;
use self::stamp::stamp;
use crate::memory::Lent;
use crate::node::Task;
use crate::plan::{Counts, Spec};
use crate::schedule::{Algorithm, Collective, Schedule, Shape, Tuning};
use crate::{Call, Cause, Error, Fault, Result};

/// How long a rank stays to see its last message delivered.
const LINGER: Duration = Duration::from_secs(2);

/// The error for something that version 1 lacks.
pub(crate) fn lacks(what: impl std::fmt::Display) -> Error {
    Error::Usage(format!("a rank of this job runs an older release, which has no {what}"))
}

pub(crate) fn check(Spec { call, in_place, counts }: &Spec) -> Result<()> {
    let has_one_buffer =
        matches!(call.collective, Collective::AllReduce | Collective::Broadcast { .. });
    match (stamp(call, 0), counts) {
        (None, _) => Err(lacks(call)),
        _ if *in_place != has_one_buffer => Err(lacks(format!("{} in place", call.collective))),
        (_, Counts::Even) => Ok(()),
        _ => Err(lacks(format!("uneven {}", call.collective))),
    }
}

/// One communicator.
#[derive(Debug)]
pub(crate) struct Rank {
    rank: usize,
    links: Links,
    tuning: Tuning,
    /// How many calls have succeeded, which is the number of the next.
    calls: u64,
    /// The schedule of the last call, since the next is often like it.
    plan: (Shape, Schedule),
    fault: Option<Fault>,
}

impl Rank {
    fn new(rank: usize, mut links: Links, tuning: Tuning) -> Self {
        let shape = Shape { collective: Collective::Barrier, len: 0, element_size: 1 };
        let schedule = Schedule::new(shape, rank, links.ranks(), tuning);
        links.prepare(&schedule);
        Self { rank, links, tuning, calls: 0, plan: (shape, schedule), fault: None }
    }

    pub(crate) fn stats(&self, peer: usize) -> Option<QpStats> {
        self.links.qp(peer).map(|qp| qp.stats())
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        self.plan.1.algorithm
    }

    pub(crate) fn run(&mut self, Task { spec, timeout, .. }: Task, mut lent: Lent) -> Result<()> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone().into());
        }
        let Call { collective, len, data_type, .. } = spec.call;
        let shape = Shape { collective, len, element_size: data_type.size() };
        if self.plan.0 != shape {
            self.plan = (shape, Schedule::new(shape, self.rank, self.links.ranks(), self.tuning));
            self.links.prepare(&self.plan.1);
        }
        let (input, output) = lent.slices().expect("buffers in parts were refused");
        let operands = Operands { data_type, input: (!spec.in_place).then_some(input), output };
        Execution::new(&mut self.links, self.rank, self.calls, spec.call, timeout)
            .run(&self.plan.1.steps, operands)
            .inspect_err(|fault| self.stop(fault.clone()))?;
        self.calls += 1;
        Ok(())
    }

    /// Tells the others why no more calls will succeed, so that they do not blame us for going.
    pub(crate) fn stop(&mut self, fault: Fault) {
        if self.fault.is_some() {
            return;
        }
        self.links.drain();
        if fault.cause == Cause::Lost {
            self.links.sever(fault.rank);
        }
        self.links.tell_all(&Notice::Stop(self.calls, fault.clone()));
        self.links.flush_notices(LINGER);
        self.fault = Some(fault);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.stop(Fault::new(self.rank, Cause::Left));
        // The others may yet finish the calls that we have finished.
        self.links.flush_data(LINGER);
    }
}
