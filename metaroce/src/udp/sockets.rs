//! All of one device's sockets.

use std::io::IoSlice;
use std::ops::RangeInclusive;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use socket2::Socket;

use super::gso::{self, Segmenter};
use super::link::{self, LinkMonitor};
use super::readiness::Readiness;
use super::sender::Sender;
use super::source::Pool;
use super::{Batch, OpenError, Plane, Sleeper, SocketCounters, Train, listener, plane, siblings};
use crate::wire::{Mtu, PortSet};

/// How to open a device's sockets.
#[derive(Clone, Debug)]
pub(crate) struct SocketOptions {
    /// The listening port is the first of these that is free on every plane.
    pub udp_ports: RangeInclusive<u16>,
    /// The receive buffer to ask for on each listening socket.
    pub receive_buffer: usize,
    /// Whether to send a train as one buffer where the kernel can.
    pub gso: bool,
    /// Whether to receive runs of datagrams as one buffer where the kernel can.
    pub gro: bool,
}

/// Listening sockets and a pool of source sockets for each plane. No method blocks.
#[derive(Debug)]
pub(crate) struct Sockets {
    udp_port: u16,
    /// The same number for each plane. An index modulo the number of planes is the socket's plane.
    listeners: Vec<Arc<Socket>>,
    readiness: Readiness,
    gro: PortSet,
    /// The listener that the next receive serves first.
    next_listener: usize,
    pub(super) sender: Sender,
    links: LinkMonitor,
    sleeper: Arc<Sleeper>,
    pub(super) counters: SocketCounters,
}

impl Sockets {
    /// Listens on 1 to 16 distinct planes. A plane's place in `planes` is its port number.
    pub(crate) fn open(planes: &[Plane], options: &SocketOptions) -> Result<Self, OpenError> {
        plane::check_planes(planes)?;
        let (udp_port, mut listeners) = listener::bind_all(planes, options)?;
        siblings::add(&mut listeners, planes, udp_port, options);
        let listeners: Vec<_> = listeners.into_iter().map(Arc::new).collect();
        let mut gro = PortSet::default();
        let mut senders = Vec::new();
        for (port, (plane, socket)) in (0..).zip(planes.iter().zip(&listeners)) {
            let mut ours = listeners.iter().skip(port.into()).step_by(planes.len());
            gro.set(port, options.gro && ours.all(|socket| listener::enable_gro(socket)));
            let pool = Pool::new(plane.clone(), socket.clone(), entropy_values(planes.len()));
            senders.push((pool, Segmenter::new(options.gso && gso::probe(socket))));
        }
        let no_epoll = |error| OpenError::system("create an epoll set", error);
        let readiness = Readiness::new(&listeners).map_err(no_epoll)?;
        let blocked = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(no_epoll)?);
        let links = LinkMonitor::open();
        let sleeper = Sleeper::new(listeners.clone(), blocked.clone(), links.netlink.clone())
            .map_err(|error| OpenError::system("create an eventfd", error))?;
        Ok(Self {
            udp_port,
            listeners,
            readiness,
            gro,
            next_listener: 0,
            sender: Sender::new(senders, blocked),
            links,
            sleeper: Arc::new(sleeper),
            counters: SocketCounters::default(),
        })
    }

    /// The port that every plane listens on.
    pub(crate) fn udp_port(&self) -> u16 {
        self.udp_port
    }

    /// How many source ports each plane can use.
    pub(crate) fn entropy_values(&self) -> u16 {
        entropy_values(self.planes())
    }

    fn planes(&self) -> usize {
        self.sender.planes.len()
    }

    /// The payload bytes that any plane's receive buffers hold, in datagrams of 1 KiB or more from
    /// many source ports.
    pub(crate) fn receive_capacity(&self) -> usize {
        let each = self.listeners.iter().map(|socket| listener::capacity(socket)).min();
        each.unwrap_or(0) * (self.listeners.len() / self.planes())
    }

    /// Whether the plane sends with GSO. It stops for good when the kernel refuses.
    pub(crate) fn gso(&self, port: u8) -> bool {
        self.sender.planes.get(usize::from(port)).is_some_and(|(_, segmenter)| segmenter.gso)
    }

    /// Whether the plane receives with GRO.
    pub(crate) fn gro(&self, port: u8) -> bool {
        self.gro.contains(port)
    }

    /// Sends `train`, backlogs it, or counts it as lost, as it does one beyond a train's limits.
    pub(crate) fn send(&mut self, train: &Train<'_>) {
        self.sender.send(train, &mut self.counters);
    }

    /// Sends `train` with the bytes of `parts` in place of its own, if that works at once.
    /// Otherwise it returns false and counts no loss, and the caller should pass the whole train to
    /// [`send`](Self::send).
    pub(crate) fn try_send_parts(&mut self, train: &Train<'_>, parts: &[IoSlice<'_>]) -> bool {
        self.sender.try_send_parts(train, parts, &mut self.counters)
    }

    /// Whether any train waits for room in a send buffer.
    pub(crate) fn has_backlog(&self) -> bool {
        self.sender.has_backlog()
    }

    /// Sends the waiting trains for which there is room now. Free when none waits.
    pub(crate) fn flush_backlog(&mut self) {
        if self.has_backlog() {
            self.sender.flush(&mut self.counters);
        }
    }

    /// Replaces the contents of `batch` with what has arrived, and returns how many buffers that is.
    pub(crate) fn receive(&mut self, batch: &mut Batch) -> usize {
        batch.clear();
        let mut ready = self.readiness.sockets();
        while !batch.is_full()
            && let Some(place) =
                ready.first_from(self.next_listener).or_else(|| ready.first_from(0))
        {
            batch.fill(&self.listeners[place], (place % self.planes()) as u8, &mut self.counters);
            ready.set(place, false);
            self.next_listener = place + 1;
        }
        batch.filled()
    }

    /// The planes whose links are up: on the first call, and whenever that may have changed.
    pub(crate) fn link_states(&mut self) -> Option<PortSet> {
        self.links.take_change().then(|| {
            let mut up = PortSet::default();
            for (port, (pool, _)) in (0..).zip(&self.sender.planes) {
                up.set(port, link::is_up(&self.listeners[0], &pool.plane));
            }
            up
        })
    }

    /// For each port whose interface says, the largest MTU that it carries now, if each packet
    /// grows by `overhead` bytes.
    pub(crate) fn link_mtus(&self, overhead: usize) -> impl Iterator<Item = (u8, Option<Mtu>)> {
        (0..).zip(&self.sender.planes).filter_map(move |(port, (Pool { plane, .. }, _))| {
            Some((port, plane.mtu_within(plane.query_interface().ok()?.link_mtu, overhead)))
        })
    }

    /// The means to wait for these sockets without holding them.
    pub(crate) fn sleeper(&self) -> Arc<Sleeper> {
        self.sleeper.clone()
    }

    /// The totals so far, at the cost of a system call for each listening socket.
    pub(crate) fn counters(&self) -> SocketCounters {
        let receive_buffer_drops =
            self.listeners.iter().map(|socket| listener::drops(socket)).sum();
        SocketCounters { receive_buffer_drops, ..self.counters.clone() }
    }
}

/// Keeps a device to 256 source sockets, well within the usual limit of 1024 open files.
fn entropy_values(planes: usize) -> u16 {
    (256 / planes).clamp(16, 64) as u16
}
