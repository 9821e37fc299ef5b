//! One rank of a job, in version 2 of the protocol. All its communicators share it.
//!
//! | Part | Owns |
//! |---|---|
//! | `driver` | the lock, the clock and the background thread |
//! | `task`, `underway` | a call, as its caller makes it and as it holds it |
//! | `dispatch` | which call an event is for |
//! | `running`, `roll_call` | one call, and whom it blames |
//! | `mailbox` | messages that came early, and receives that wait for a send |
//! | `groups` | members, the numbers of calls, and why a group has stopped |
//! | `links`, `directory` | queue pairs and their credit; addresses and datagrams |

mod directory;
mod dispatch;
mod driver;
mod groups;
mod links;
mod mailbox;
mod message;
mod outcomes;
mod roll_call;
mod running;
mod task;
mod underway;

use std::net::IpAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use metaroce_verbs::stats::QpStats;
use metaroce_verbs::{Context, Cq, Pd, limits};

pub(crate) use self::directory::Card;
use self::directory::{DatagramEnd, Directory};
use self::dispatch::Dispatch;
use self::driver::Driver;
pub(crate) use self::groups::Group;
use self::links::Links;
pub(crate) use self::message::digest;
use self::running::Io;
pub use self::task::MAX_CALLS;
pub(crate) use self::task::{Envelope, Task};
pub(crate) use self::underway::Underway;
use crate::memory::{Lent, Loans};
use crate::plan::{Layout, Network};
use crate::schedule::{Algorithm, Tuning};
use crate::{Fault, Options, Result};

/// How long a rank that closes waits for its last elements to be acknowledged, and then for its
/// last notices. An ack or the peer's own `Closed` ends the wait, so only a dead peer uses it up.
const LINGER: [Duration; 2] = [Duration::from_secs(2), Duration::from_millis(200)];

/// A rank that has its device, and has yet to learn where the others are.
#[derive(Debug)]
pub(crate) struct UnjoinedNode {
    pd: Pd,
    cq: Cq,
    loans: Loans,
    datagram_end: DatagramEnd,
}

impl UnjoinedNode {
    pub(crate) fn new(context: &Context) -> metaroce_verbs::Result<Self> {
        let (pd, cq) = (context.alloc_pd(), context.create_cq(limits::MAX_CQ_DEPTH)?);
        let loans = Loans::new(&pd)?;
        let datagram_end = DatagramEnd::open(&pd, &cq, loans.key())?;
        Ok(Self { pd, cq, loans, datagram_end })
    }

    pub(crate) fn card(&self) -> Card {
        self.datagram_end.card.clone()
    }

    /// Becomes rank `rank` of the job, given the `cards` of all ranks.
    pub(crate) fn join(self, rank: usize, cards: &[Card], options: &Options) -> Result<Node> {
        let Self { pd, cq, loans, datagram_end } = self;
        let context = pd.context().clone();
        let directory =
            Directory::new((rank, cards), datagram_end, context.clone(), options.wiring)?;
        let hosts = directory.hosts();
        let links = Links::new(pd, cq.clone(), directory, cards.len())?;
        let driver = Arc::new(Driver::new(cq, Dispatch::new(rank, Io::new(links, loans))));
        let background = thread::Builder::new().name("metaroce-coll".into()).spawn({
            let driver = Arc::clone(&driver);
            move || driver.stand_by()
        });
        let background = background.map_err(|error| Fault::setup(rank, error))?;
        Ok(Node { driver, background: Some(background), context, hosts, tuning: options.tuning })
    }
}

#[derive(Debug)]
pub(crate) struct Node {
    driver: Arc<Driver>,
    background: Option<JoinHandle<()>>,
    pub context: Context,
    /// The host of each rank.
    pub hosts: Vec<IpAddr>,
    tuning: Tuning,
}

impl Node {
    /// A group in which we are `rank`. All `members` make the same groups of a parent in one order.
    pub(crate) fn group(
        &self,
        parent: Option<&Group>,
        rank: usize,
        members: Vec<usize>,
        network: Network,
    ) -> Arc<Group> {
        let layout =
            Layout::new(members.iter().map(|&member| self.hosts[member]), network, self.tuning);
        self.driver.with(|dispatch| {
            let id = dispatch.groups.id_within(parent.map_or(0, |parent| parent.id), &members);
            dispatch.groups.add(id, (rank, members), layout)
        })
    }

    pub(crate) fn leave(&self, group: &Group) {
        self.driver.with(|dispatch| dispatch.leave(group));
    }

    /// Fails the group's next collective on all its ranks.
    pub(crate) fn broadcast_fault(&self, group: &Group, fault: Fault) {
        self.driver.with(|dispatch| dispatch.broadcast_fault(group, None, fault));
    }

    /// Starts a call. `lent` is dropped before the call has an outcome. The caller must then wait
    /// on the call, if only with a limit of zero, which hands it to the background thread.
    pub(crate) fn start(&self, group: &Arc<Group>, task: Task, lent: Lent) -> Result<Underway> {
        let id = self.driver.with(|dispatch| dispatch.start(group, task, lent))?;
        Ok(Underway { driver: Arc::clone(&self.driver), id })
    }

    pub(crate) fn algorithm(&self, group: &Group) -> Algorithm {
        self.driver
            .with(|dispatch| dispatch.groups.get(group.id).expect("we are in it").algorithm())
    }

    pub(crate) fn stats(&self, member: usize) -> Option<QpStats> {
        self.driver.with(|dispatch| dispatch.io.links.stats(member))
    }

    /// The round-trip time to the farthest rank that we have a link to.
    pub(crate) fn rtt(&self) -> Duration {
        self.driver.with(|dispatch| dispatch.io.links.rtt())
    }

    /// How long new links wait at least for the other end.
    pub(crate) fn set_grace(&self, grace: Duration) {
        self.driver.with(|dispatch| dispatch.io.links.grace = grace);
    }

    /// From now on, a rank that does not answer is taken for lost and not for firewalled.
    pub(crate) fn end_set_up(&self) {
        self.driver.with(|dispatch| dispatch.io.links.is_setting_up = false);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.driver.with(|dispatch| dispatch.io.links.close());
        let trips = 4 * self.rtt();
        for (limit, data_only) in LINGER.into_iter().zip([true, false]) {
            let is_flushed =
                |dispatch: &mut Dispatch| dispatch.io.links.is_flushed(data_only).then_some(());
            self.driver.wait(Some(limit + trips), is_flushed);
        }
        self.driver.close();
        // A task that the background thread wakes may own the last communicator.
        let others = |thread: &JoinHandle<()>| thread.thread().id() != thread::current().id();
        let _ = self.background.take().filter(others).map(JoinHandle::join);
    }
}
