//! The baseline: RoCEv2 as it is deployed.
//!
//! A queue pair has one plane and one UDP source port, and so one path. Packets are accepted in
//! order only, a loss is repaired by going back to it, and DCQCN sets the rate. PFC is a matter
//! of the switches, and [`Striped`] gives each peer several queue pairs.

mod dcqcn;
mod qp;
mod setup;
mod striped;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::iter;
use std::time::Duration;

use metaroce::proto::Time;

use self::dcqcn::Limiter;
use self::qp::{Ack, Data, Receiver, Sender};
pub(crate) use self::setup::Setup;
pub(crate) use self::striped::Striped;
use crate::cluster::{Conn, ConnStats, Event};
use crate::graph::{Graph, HostId};
use crate::net::{Class, Packet, Ports, UDP_OVERHEAD};
use crate::transport::Transport;

/// The base transport header and the CRC, which every packet has.
const BASE_BYTES: u32 = 12 + 4;
/// What else the first and the last packet of a write carry, an ack, and a notification.
const ADDRESS_BYTES: u32 = 16;
const IMMEDIATE_BYTES: u32 = 4;
const ACK_BYTES: u32 = 4;
const NOTIFICATION_BYTES: u32 = 16;
/// The retransmission timeout, without the time that long links add. Deployments set far longer
/// ones, so this favours the baseline.
const TIMEOUT: Duration = Duration::from_millis(1);

/// What a packet says about the direction `Conn` of a queue pair.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Header {
    Data(Conn, Data),
    Ack(Conn, Ack),
    Congestion(Conn),
}

/// The RoCEv2 NICs of all hosts.
pub(crate) struct Roce {
    nics: Vec<Nic>,
    directions: Vec<Direction>,
    gbps: f64,
    timeout: Duration,
    /// The most packets that a queue pair sends in a row while others wait.
    turn: u32,
    random: fastrand::Rng,
}

struct Nic {
    /// For each plane, the connections that take turns to send, each with the packets of its turn so far.
    turns: Vec<VecDeque<(Conn, u32)>>,
    timers: BinaryHeap<Reverse<(Time, Timer, u32)>>,
    /// What `receive` leaves for `serve`.
    answers: Vec<Packet<Header>>,
    events: Vec<Event>,
    /// Counts up with each queue pair, to deal them to the planes.
    next_plane: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Pacing,
    /// It may be early, so that an ack need not move it.
    Retransmission,
}

#[derive(Default)]
struct Direction {
    from: HostId,
    to: HostId,
    plane: u8,
    source_port: u16,
    sender: Sender,
    receiver: Receiver,
    limiter: Option<Limiter>,
    /// When the limiter lets the next packet go.
    release: Time,
    /// Whether it waits for a turn or its pacing timer, and whether its other timer is set.
    scheduled: bool,
    watched: bool,
}

impl Direction {
    fn packet(&self, class: Class, len: u32, header: Header) -> Packet<Header> {
        let Self { from, to, plane, source_port, .. } = *self;
        Packet { from, to, plane, source_port, len: BASE_BYTES + len, class, marked: false, header }
    }
}

impl Roce {
    pub(crate) fn new(graph: &Graph, seed: u64) -> Self {
        let nic = |_| Nic {
            turns: vec![VecDeque::new(); graph.planes.into()],
            timers: BinaryHeap::new(),
            answers: Vec::new(),
            events: Vec::new(),
            next_plane: 0,
        };
        let longest = graph.links.iter().map(|link| link.cable.delay).max().unwrap_or_default();
        Self {
            nics: (0..graph.hosts).map(nic).collect(),
            directions: Vec::new(),
            gbps: graph.port_gbps().into(),
            // A round trip through three tiers crosses twelve links.
            timeout: TIMEOUT + 12 * longest,
            turn: 1,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Lets a queue pair send up to `turn` packets in a row, in place of one.
    pub(crate) fn with_turn(self, turn: u32) -> Self {
        Self { turn, ..self }
    }

    /// Makes sure that `conn` gets a turn if it has data, and is timed out if it awaits an ack.
    fn schedule(&mut self, now: Time, conn: Conn) {
        let direction = &mut self.directions[conn.index()];
        let nic = &mut self.nics[direction.from as usize];
        if !direction.scheduled && direction.sender.has_data() {
            direction.scheduled = true;
            if direction.release <= now {
                nic.turns[usize::from(direction.plane)].push_back((conn, 0));
            } else {
                nic.timers.push(Reverse((direction.release, Timer::Pacing, conn.0)));
            }
        }
        if let Some(since) = direction.sender.waiting_since.filter(|_| !direction.watched) {
            direction.watched = true;
            nic.timers.push(Reverse((since + self.timeout, Timer::Retransmission, conn.0)));
        }
    }

    fn fire(&mut self, now: Time, timer: Timer, conn: Conn, events: &mut VecDeque<Event>) {
        let Direction { sender, scheduled, watched, .. } = &mut self.directions[conn.index()];
        match timer {
            Timer::Pacing => *scheduled = false,
            Timer::Retransmission => {
                *watched = false;
                if sender.waiting_since.is_some_and(|since| since + self.timeout <= now) {
                    sender.time_out();
                    events.extend(sender.has_failed().then_some(Event::Failed(conn)));
                }
            }
        }
        self.schedule(now, conn);
    }

    /// Sends the next packet of `conn`, which has `sent` some in this turn already.
    fn take_turn(&mut self, now: Time, (conn, sent): (Conn, u32), ports: &mut Ports<'_, Header>) {
        let direction = &mut self.directions[conn.index()];
        direction.scheduled = false;
        let Some(data) = direction.sender.send(now) else { return };
        let extras = u32::from(data.first) * ADDRESS_BYTES + u32::from(data.last) * IMMEDIATE_BYTES;
        let len = data.bytes.next_multiple_of(4) + extras;
        let packet = direction.packet(Class::Data, len, Header::Data(conn, data));
        match direction.limiter.as_mut().and_then(|limiter| limiter.rate(now)) {
            Some(rate) => {
                let gap = f64::from(8 * (packet.len + UDP_OVERHEAD)) / (self.gbps * rate);
                // Up to one gap of lateness is made up for, as the port may have been busy.
                let gap = gap.round() as u64;
                let due = (direction.release.as_nanos() + gap).max(now.as_nanos());
                direction.release = Time::from_nanos(due);
            }
            None => direction.limiter = None,
        }
        ports.send(packet);
        self.schedule(now, conn);
        let line = &mut self.nics[packet.from as usize].turns[usize::from(packet.plane)];
        if line.pop_back_if(|(last, _)| *last == conn && sent + 1 < self.turn).is_some() {
            line.push_front((conn, sent + 1));
        }
    }
}

impl Transport for Roce {
    type Header = Header;

    fn connect(&mut self, _: Time, _: Conn, from: HostId, to: HostId) {
        let ends = [from, to].map(|host| host as usize);
        let count = self.nics[ends[0]].next_plane.max(self.nics[ends[1]].next_plane);
        ends.iter().for_each(|&end| self.nics[end].next_plane = count + 1);
        let plane = (count % self.nics[ends[0]].turns.len()) as u8;
        let source_port = self.random.u16(0xc000..);
        let direction =
            |(from, to)| Direction { from, to, plane, source_port, ..Direction::default() };
        self.directions.extend([(from, to), (to, from)].map(direction));
    }

    fn post(&mut self, now: Time, conn: Conn, bytes: u32) {
        self.directions[conn.index()].sender.post(bytes);
        self.schedule(now, conn);
    }

    fn receive(&mut self, now: Time, packet: &Packet<Header>) {
        let nic = &mut self.nics[packet.to as usize];
        match packet.header {
            Header::Data(conn, data) => {
                let receiver = &mut self.directions[conn.index()].receiver;
                let (accepted, ack) = receiver.receive(data);
                let ack = ack.map(|ack| (ACK_BYTES, Header::Ack(conn, ack)));
                let notify = packet.marked && receiver.mark(now);
                let notice = notify.then_some((NOTIFICATION_BYTES, Header::Congestion(conn)));
                for (len, header) in ack.into_iter().chain(notice) {
                    let back = &self.directions[conn.reverse().index()];
                    nic.answers.push(back.packet(Class::Control, len, header));
                }
                nic.events.extend((accepted && data.last).then_some(Event::Received(conn)));
            }
            Header::Ack(conn, ack) => {
                let done = self.directions[conn.index()].sender.acknowledge(now, ack);
                nic.events.extend(iter::repeat_n(Event::Sent(conn), done));
                self.schedule(now, conn);
            }
            Header::Congestion(conn) => match &mut self.directions[conn.index()].limiter {
                Some(limiter) => limiter.cut(now),
                none => *none = Some(Limiter::new(now)),
            },
        }
    }

    fn serve(
        &mut self,
        now: Time,
        host: HostId,
        ports: &mut Ports<'_, Header>,
        events: &mut VecDeque<Event>,
    ) -> Option<Time> {
        let host = host as usize;
        events.extend(self.nics[host].events.drain(..));
        self.nics[host].answers.drain(..).for_each(|answer| ports.send(answer));
        while let Some(&Reverse((at, timer, conn))) = self.nics[host].timers.peek()
            && at <= now
        {
            self.nics[host].timers.pop();
            self.fire(now, timer, Conn(conn), events);
        }
        for plane in 0..self.nics[host].turns.len() {
            while ports.is_ready(plane as u8)
                && let Some(turn) = self.nics[host].turns[plane].pop_front()
            {
                self.take_turn(now, turn, ports);
            }
        }
        self.nics[host].timers.peek().map(|&Reverse((at, ..))| at)
    }

    fn stats(&self, conn: Conn) -> ConnStats {
        let Direction { sender, receiver, .. } = &self.directions[conn.index()];
        let (retransmits, timeouts) = (sender.retransmits, sender.timeouts);
        ConnStats { delivered: receiver.delivered, retransmits, timeouts, ..ConnStats::default() }
    }
}
