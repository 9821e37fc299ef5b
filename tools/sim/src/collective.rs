//! Runs the collectives of `metaroce-collectives` on a simulated cluster.
//!
//! The plans and their executor are the library's own. This file stands in for its links: it
//! carries messages that have a length and no elements, and reductions take no time.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use metaroce_collectives::plan::{Exchange, Execution, Layout, Message, Network, Plan, Spec};
use metaroce_collectives::schedule::{Collective, Tuning};

use crate::Error;
use crate::cluster::{Cluster, Conn, Event};
use crate::graph::{Graph, HostId};

/// The elements are `f32`.
const ELEMENT_BYTES: usize = 4;
/// About what a communicator puts before the elements of a copy, and all of an invitation.
const HEADER_BYTES: usize = 32;
/// A job in which no message arrives for this long is stuck.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// One rank's part in a call.
struct Call {
    /// The same on all its ranks.
    id: usize,
    group: Rc<[HostId]>,
    rank: usize,
    plan: Arc<Plan>,
}

/// A message of a call, from a rank of its group.
#[derive(Clone, Copy)]
struct Letter {
    call: usize,
    from: usize,
    /// Its number, unless it is an invitation.
    index: Option<usize>,
}

#[derive(Default)]
struct Rank {
    /// The first is under way if there is an execution.
    calls: VecDeque<Call>,
    execution: Option<Execution>,
    /// What has come for later calls.
    early: Vec<Letter>,
}

/// One direction between two ranks.
struct Channel {
    from: HostId,
    to: HostId,
    unread: VecDeque<Letter>,
    /// For each message, the step that waits for its ack, if one does.
    unacknowledged: VecDeque<Option<usize>>,
}

/// Connections are made as they are needed, and stay.
struct Links<'a> {
    cluster: &'a mut dyn Cluster,
    conns: BTreeMap<(HostId, HostId), Conn>,
    channels: Vec<Channel>,
}

impl Links<'_> {
    fn conn(&mut self, from: HostId, to: HostId) -> Conn {
        let ends = (from.min(to), from.max(to));
        let conn = *self.conns.entry(ends).or_insert_with(|| {
            let channel = |(from, to)| Channel {
                from,
                to,
                unread: VecDeque::new(),
                unacknowledged: VecDeque::new(),
            };
            self.channels.extend([ends, (ends.1, ends.0)].map(channel));
            self.cluster.connect(ends.0, ends.1)
        });
        if from < to { conn } else { conn.reverse() }
    }
}

struct Wire<'a, 'b>(&'a Call, &'a mut Links<'b>);

impl Wire<'_, '_> {
    fn post(&mut self, peer: usize, index: Option<usize>, step: Option<usize>, bytes: usize) {
        let Self(Call { id, group, rank, plan }, links) = self;
        let conn = links.conn(group[*rank], group[plan.peers()[peer].rank]);
        let channel = &mut links.channels[conn.index()];
        channel.unread.push_back(Letter { call: *id, from: *rank, index });
        channel.unacknowledged.push_back(step);
        links.cluster.send(conn, bytes as u32);
    }
}

impl Exchange for Wire<'_, '_> {
    fn invite(&mut self, peer: usize) {
        self.post(peer, None, None, HEADER_BYTES);
    }

    fn ask(&mut self, _peer: usize) {
        unreachable!("only a rank whose copy was refused has to ask");
    }

    fn send_copy(&mut self, message: Message) -> bool {
        self.post(message.peer, Some(message.index), None, HEADER_BYTES + message.bytes);
        true
    }

    fn write(&mut self, message: Message) {
        self.post(message.peer, Some(message.index), Some(message.step), message.bytes);
    }

    fn open(&mut self, _step: usize) {}

    fn apply(&mut self, _step: usize) {}
}

impl Rank {
    fn read(&mut self, letter: Letter) {
        let current = self.calls.front().filter(|call| call.id == letter.call);
        let Some((Call { plan, .. }, execution)) = current.zip(self.execution.as_mut()) else {
            return self.early.push(letter);
        };
        let peer = plan.peer_of(letter.from).expect("the plans of a call agree");
        match letter.index {
            Some(index) => execution.on_arrived(plan.peers()[peer].receives[index]),
            None => execution.on_invited(peer),
        }
    }

    /// Takes the steps that it can, one call after another, and says whether it has just ended its last.
    fn advance(&mut self, links: &mut Links<'_>) -> bool {
        let was_busy = !self.calls.is_empty();
        while let Some(call) = self.calls.front() {
            let wire = &mut Wire(call, links);
            let Some(execution) = &mut self.execution else {
                self.execution = Some(Execution::start(Arc::clone(&call.plan), wire));
                std::mem::take(&mut self.early).into_iter().for_each(|letter| self.read(letter));
                continue;
            };
            execution.advance(wire);
            if !execution.is_done() {
                return false;
            }
            self.execution = None;
            self.calls.pop_front();
        }
        was_busy
    }
}

/// The ranks of a job, one on each host that takes part. Calls are queued, and then run together.
pub(crate) struct Job<'a> {
    links: Links<'a>,
    network: Network,
    ranks: BTreeMap<HostId, Rank>,
    calls: usize,
    /// The messages with elements that have yet to arrive.
    messages: usize,
}

impl<'a> Job<'a> {
    /// `cluster` is cabled as `graph`, and has no connections yet.
    pub(crate) fn new(cluster: &'a mut dyn Cluster, graph: &Graph) -> Self {
        let links = Links { cluster, conns: BTreeMap::new(), channels: Vec::new() };
        let network =
            Network { rtt: graph.rtt(), gbps: graph.port_gbps() * u32::from(graph.planes) };
        Self { links, network, ranks: BTreeMap::new(), calls: 0, messages: 0 }
    }

    /// Queues a call by the distinct hosts of `group`, in rank order. `bytes` is the longer of
    /// input and output, and is rounded up to whole elements or blocks.
    pub(crate) fn call(&mut self, group: &[HostId], collective: Collective, bytes: usize) {
        let block = if collective == Collective::AllToAll { group.len().max(1) } else { 1 };
        let spec =
            Spec::of_floats(collective, bytes.div_ceil(ELEMENT_BYTES).next_multiple_of(block));
        let (layout, group) =
            (Layout::new(group, self.network, Tuning::default()), Rc::<[_]>::from(group));
        self.calls += 1;
        for (rank, &host) in group.iter().enumerate() {
            let plan = Arc::new(Plan::new(&spec, &layout, rank));
            self.messages += plan.peers().iter().map(|peer| peer.receives.len()).sum::<usize>();
            let call = Call { id: self.calls, group: Rc::clone(&group), rank, plan };
            self.ranks.entry(host).or_default().calls.push_back(call);
        }
    }

    /// Runs what is queued, and returns the time until the last rank is done. `progress` hears
    /// what share of the messages has arrived.
    pub(crate) fn run(&mut self, progress: &dyn Fn(f64)) -> Result<Duration, Error> {
        let Self { links, ranks, messages, .. } = self;
        let (start, all) = (links.cluster.now(), *messages as f64);
        ranks.values_mut().for_each(|rank| _ = rank.advance(links));
        let mut busy = ranks.values().filter(|rank| !rank.calls.is_empty()).count();
        while busy > 0 {
            let rank = match links.cluster.next(links.cluster.now() + STALL_LIMIT) {
                Some(Event::Sent(conn)) => {
                    let channel = &mut links.channels[conn.index()];
                    let (step, rank) = (
                        channel.unacknowledged.pop_front(),
                        ranks.entry(channel.from).or_default(),
                    );
                    if let Some((execution, step)) = rank.execution.as_mut().zip(step.flatten()) {
                        execution.on_delivered(step);
                    }
                    rank
                }
                Some(Event::Received(conn)) => {
                    let channel = &mut links.channels[conn.index()];
                    let letter = channel.unread.pop_front().expect("what arrives was sent");
                    *messages -= usize::from(letter.index.is_some());
                    progress(1.0 - *messages as f64 / all);
                    let rank = ranks.entry(channel.to).or_default();
                    rank.read(letter);
                    rank
                }
                Some(Event::Alarm(_)) => continue,
                Some(Event::Failed(conn)) => {
                    let Channel { from, to, .. } = links.channels[conn.index()];
                    return Err(Error::Failed(format!("host {from} gave up on host {to}")));
                }
                None => {
                    let why = format!("the collective made no progress for {STALL_LIMIT:?}");
                    return Err(Error::Failed(why));
                }
            };
            busy -= usize::from(rank.advance(links));
        }
        Ok(links.cluster.now() - start)
    }
}

#[cfg(test)]
mod tests {
    use metaroce_toolkit::figures::gbps;

    use super::*;
    use crate::graph::Cable;
    use crate::net::Switching;
    use crate::roce::Roce;
    use crate::world::World;

    fn graph() -> Graph {
        Graph::star(6, 1, Cable { gbps: 100, delay: Duration::from_micros(1) })
    }

    fn star(loss: f64) -> World<Roce> {
        let switching = Switching { loss, ..Switching::default() };
        World::new(&graph(), switching, Roce::new(&graph(), 1), 1).unwrap()
    }

    #[test]
    fn large_collectives_have_the_bus_bandwidth_of_the_link() {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
        let mut world = star(0.0);
        let mut job = Job::new(&mut world, &graph());
        let (group, bytes) = ([4, 0, 5, 2, 1], 16 << 20);
        for collective in [AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast { root: 3 }] {
            job.call(&group, collective, bytes);
            let time = job.run(&|_| {}).unwrap();
            let rate = gbps(bytes as u64, time) * collective.bus_factor(group.len());
            assert!((90.0..98.1).contains(&rate), "{collective}: {rate}");
        }
    }

    #[test]
    fn a_barrier_takes_a_hop_for_each_doubling() {
        let mut world = star(0.0);
        let mut job = Job::new(&mut world, &graph());
        job.call(&[0, 1, 2, 3], Collective::Barrier, 0);
        job.call(&[4], Collective::AllReduce, 1 << 20);
        assert_eq!(job.run(&|_| {}).unwrap().as_micros(), 2 * 2);
    }

    #[test]
    fn a_dead_network_is_an_error() {
        let mut world = star(1.0);
        let mut job = Job::new(&mut world, &graph());
        job.call(&[0, 1], Collective::Barrier, 0);
        assert!(job.run(&|_| {}).unwrap_err().to_string().contains("gave up on host"));
    }
}
