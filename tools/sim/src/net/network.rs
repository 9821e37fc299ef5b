//! Carries packets from port to port.

use fastrand::Rng;
use metaroce::proto::Time;

use super::agenda::Agenda;
use super::fault::{Fault, LinkState, Part};
use super::port::{PacketId, Port, PortId};
use super::routes::{Routes, scramble};
use super::{Class, MTU, NetStats, Packet, Switching, UDP_OVERHEAD};
use crate::Error;
use crate::graph::{Graph, HostId, Node};

/// The most entries that the routing tables may come to: a gibibyte.
const MAX_ROUTES: u64 = 1 << 28;
/// How far below the level that pauses it an input must drain to be resumed.
const RESUME_GAP: u64 = 2 * MTU as u64;

/// What the network hands to its owner.
#[derive(Debug)]
pub(crate) enum Happening<H> {
    Delivered(Packet<H>),
    /// A port of this host has nothing more to send.
    Ready(HostId),
    Reminder(Reminder),
}

/// What the owner asked to be told when its time has come.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reminder {
    Deadline(HostId),
    Alarm(u32),
    Fault(u32),
}

#[derive(Clone, Copy, Debug)]
enum Step {
    /// A packet reaches the far end of the port that it last left by.
    Arrive(PacketId),
    /// A port has finished a packet.
    Free(PortId),
    Pause(PortId, bool),
    Remind(Reminder),
}

/// A packet under way. Its header is kept apart, since no switch reads it.
#[derive(Clone, Copy, Debug)]
struct Envelope {
    packet: Packet<()>,
    left_by: PortId,
}

#[derive(Debug)]
pub(crate) struct Network<H> {
    ports: Vec<Port>,
    planes: usize,
    /// The port of each host on each plane.
    uplinks: Vec<PortId>,
    routes: Routes,
    switching: Switching,
    agenda: Agenda<Step>,
    envelopes: Vec<Envelope>,
    headers: Vec<H>,
    vacant: Vec<PacketId>,
    rng: Rng,
    /// Gives each seed another ECMP hash.
    salt: u64,
    stats: NetStats,
}

impl<H: Copy> Network<H> {
    pub(crate) fn new(graph: &Graph, switching: Switching, seed: u64) -> Result<Self, Error> {
        let planes = usize::from(graph.planes);
        let mut ports = Vec::with_capacity(2 * graph.links.len());
        let mut uplinks = vec![None; graph.hosts as usize * planes];
        let mut trunks = vec![Vec::new(); graph.switches as usize];
        let mut is_leaf = vec![false; graph.switches as usize];
        for link in &graph.links {
            for [owner, peer] in [link.ends, [link.ends[1], link.ends[0]]] {
                let id = ports.len() as PortId;
                match (owner, peer) {
                    (Node::Port(host, plane), _) => {
                        uplinks[host as usize * planes + usize::from(plane)] = Some(id);
                    }
                    (Node::Switch(from), Node::Switch(to)) => trunks[from as usize].push((id, to)),
                    (Node::Switch(leaf), Node::Port(..)) => is_leaf[leaf as usize] = true,
                }
                ports.push(Port::new(owner, peer, link.cable));
            }
        }
        let leaves = is_leaf.iter().filter(|&&leaf| leaf).count() as u64;
        if leaves * u64::from(graph.switches) > MAX_ROUTES {
            return Err(Error::Invalid(format!(
                "{} switches with {leaves} leaves are too many to route; use a larger radix",
                graph.switches
            )));
        }
        let uplinks = uplinks.into_iter().collect::<Option<_>>();
        let mut rng = Rng::with_seed(scramble(seed));
        Ok(Self {
            ports,
            planes,
            uplinks: uplinks.ok_or_else(|| Error::Invalid("a host's port has no link".into()))?,
            routes: Routes::new(trunks),
            switching,
            agenda: Agenda::new(),
            envelopes: Vec::new(),
            headers: Vec::new(),
            vacant: Vec::new(),
            salt: rng.u64(..),
            rng,
            stats: NetStats::default(),
        })
    }

    pub(crate) fn now(&self) -> Time {
        Time::from_nanos(self.agenda.now())
    }

    pub(crate) fn stats(&self) -> NetStats {
        self.stats
    }

    pub(crate) fn remind(&mut self, at: Time, reminder: Reminder) {
        self.agenda.add(at.as_nanos(), Step::Remind(reminder));
    }

    /// Runs until something concerns the owner, or until `until`.
    pub(crate) fn next(&mut self, until: Time) -> Option<Happening<H>> {
        loop {
            let happening = match self.agenda.next(until.as_nanos())? {
                Step::Arrive(packet) => self.arrive(packet).map(Happening::Delivered),
                Step::Free(port) => {
                    self.ports[port as usize].awaited = false;
                    self.resume(port)
                }
                Step::Pause(port, paused) => {
                    self.ports[port as usize].paused = paused;
                    self.resume(port)
                }
                Step::Remind(reminder) => Some(Happening::Reminder(reminder)),
            };
            if happening.is_some() {
                return happening;
            }
        }
    }

    /// Applies `fault`, and returns the host ports that saw their link go up or down.
    pub(crate) fn apply(&mut self, fault: Fault) -> Vec<(HostId, u8, bool)> {
        let mut changes = Vec::new();
        for port in &mut self.ports {
            let belongs = |node| match (fault.part, node) {
                (Part::Plane(plane), Node::Port(_, on)) => on == plane,
                (Part::Port(host, plane), _) => node == Node::Port(host, plane),
                (Part::Switch(switch), _) => node == Node::Switch(switch),
                (Part::Plane(_), Node::Switch(_)) => false,
            };
            if !belongs(port.owner) && !belongs(port.peer) {
                continue;
            }
            // A packet crosses two links of a plane or a switch. Only the one that it leaves by is
            // made lossy, or the loss would count twice.
            let spared = matches!(fault.state, LinkState::Lossy(_))
                && !matches!(fault.part, Part::Port(..))
                && !belongs(port.owner);
            let was_up = port.state != LinkState::Down;
            port.state = if spared { LinkState::Up } else { fault.state };
            if let Node::Port(host, plane) = port.owner
                && was_up == (port.state == LinkState::Down)
            {
                changes.push((host, plane, !was_up));
            }
        }
        changes
    }

    fn uplink(&self, host: HostId, plane: u8) -> PortId {
        self.uplinks[host as usize * self.planes + usize::from(plane)]
    }

    pub(super) fn host_port(&self, host: HostId, plane: u8) -> &Port {
        &self.ports[self.uplink(host, plane) as usize]
    }

    pub(super) fn is_idle(&self, port: &Port) -> bool {
        port.free_from() <= self.agenda.now() && !port.has_sendable()
    }

    pub(super) fn launch(&mut self, packet: Packet<H>) {
        self.stats.packets += 1;
        let port = self.uplink(packet.from, packet.plane);
        let envelope = Envelope { packet: packet.with(()), left_by: port };
        let id = if let Some(id) = self.vacant.pop() {
            (self.envelopes[id as usize], self.headers[id as usize]) = (envelope, packet.header);
            id
        } else {
            self.envelopes.push(envelope);
            self.headers.push(packet.header);
            self.headers.len() as PacketId - 1
        };
        self.offer(port, id);
    }

    fn route(&mut self, switch: u32, to: HostId, plane: u8, hash: u64) -> Option<PortId> {
        let uplink = self.uplink(to, plane);
        match self.ports[uplink as usize].peer {
            Node::Switch(leaf) if leaf == switch => Some(uplink ^ 1),
            Node::Switch(leaf) => self.routes.next_hop(switch, leaf, hash),
            Node::Port(..) => None,
        }
    }

    /// Returns the packet if it has reached its host, and otherwise passes it on.
    fn arrive(&mut self, id: PacketId) -> Option<Packet<H>> {
        let Envelope { packet, left_by } = self.envelopes[id as usize];
        let Node::Switch(switch) = self.ports[left_by as usize].peer else {
            self.vacant.push(id);
            return Some(packet.with(self.headers[id as usize]));
        };
        let tuple = u64::from(packet.from) << 40 | u64::from(packet.to) << 16;
        let own_salt = scramble(self.salt.wrapping_add(switch.into()));
        let hash = scramble((tuple | u64::from(packet.source_port)) ^ own_salt);
        let Some(out) = self.route(switch, packet.to, packet.plane, hash) else {
            self.stats.lost += 1;
            self.vacant.push(id);
            return None;
        };
        let (port, bytes) = (&self.ports[out as usize], u64::from(packet.len + UDP_OVERHEAD));
        let queued = port.queued(packet.class);
        if self.switching.pfc && packet.class == Class::Data {
            self.ports[left_by as usize].stored_ahead += bytes;
            self.control_flow(left_by);
        } else if queued > 0 && queued + bytes > port.scaled(self.switching.buffer) {
            self.stats.dropped += 1;
            self.vacant.push(id);
            return None;
        }
        self.stats.peak_queue = self.stats.peak_queue.max(queued.try_into().unwrap_or(u32::MAX));
        self.offer(out, id);
        None
    }

    /// Pauses or resumes `input`, by how much of its data the switch holds.
    fn control_flow(&mut self, input: PortId) {
        let port = &mut self.ports[input as usize];
        let level = port.scaled(self.switching.buffer / 2);
        let level = if port.pause_asked { level.saturating_sub(RESUME_GAP) } else { level };
        if port.pause_asked != (port.stored_ahead > level) {
            port.pause_asked = !port.pause_asked;
            self.stats.pauses += u64::from(port.pause_asked);
            let at = self.agenda.now() + port.delay_ns;
            self.agenda.add(at, Step::Pause(input, port.pause_asked));
        }
    }

    /// Sends a packet from port `out`, or queues it there.
    fn offer(&mut self, out: PortId, id: PacketId) {
        let Packet { class, len, .. } = self.envelopes[id as usize].packet;
        let port = &self.ports[out as usize];
        if self.is_idle(port) && !(port.paused && class == Class::Data) {
            self.transmit(out, id);
        } else {
            self.ports[out as usize].push(id, class, len + UDP_OVERHEAD);
        }
        self.await_end(out);
    }

    /// Sends the next packet of a port if it can, and tells a host when there is none.
    fn resume(&mut self, out: PortId) -> Option<Happening<H>> {
        let port = &mut self.ports[out as usize];
        if port.free_from() <= self.agenda.now() {
            match (port.pop(), port.owner) {
                (Some(id), _) => self.transmit(out, id),
                (None, Node::Port(host, _)) => return Some(Happening::Ready(host)),
                (None, Node::Switch(_)) => return None,
            }
        }
        self.await_end(out);
        None
    }

    /// Asks to be called when a port is free, unless it is a switch's and nothing waits for it.
    fn await_end(&mut self, out: PortId) {
        let port = &mut self.ports[out as usize];
        if !port.awaited && (port.has_sendable() || matches!(port.owner, Node::Port(..))) {
            port.awaited = true;
            self.agenda.add(port.free_from(), Step::Free(out));
        }
    }

    fn transmit(&mut self, out: PortId, id: PacketId) {
        let Envelope { packet, left_by } = &mut self.envelopes[id as usize];
        let (port, bytes) = (&mut self.ports[out as usize], packet.len + UDP_OVERHEAD);
        let (input, arrival) =
            (std::mem::replace(left_by, out), port.send(self.agenda.now(), bytes));
        let at_host = matches!(port.owner, Node::Port(..));
        let switched_data = !at_host && packet.class == Class::Data;
        // Marking a packet as it leaves brings the news sooner than marking it as it comes.
        let mut by_chance = |chance: f64| chance > 0.0 && self.rng.f64() < chance;
        if switched_data && !packet.marked && by_chance(self.switching.mark_chance(port)) {
            packet.marked = true;
            self.stats.marked += 1;
        }
        let lost = match port.state {
            LinkState::Up => false,
            LinkState::Down => true,
            LinkState::Lossy(share) => by_chance(share),
        };
        if lost || (at_host && by_chance(self.switching.loss)) {
            self.stats.lost += 1;
            self.vacant.push(id);
        } else {
            self.agenda.add(arrival, Step::Arrive(id));
        }
        if switched_data && self.switching.pfc {
            self.ports[input as usize].stored_ahead -= u64::from(bytes);
            self.control_flow(input);
        }
    }
}
