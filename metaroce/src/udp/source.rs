//! Source sockets. The network picks a path by the UDP source port, and a source port is a socket.

use std::io::{self, ErrorKind, IoSlice};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use socket2::{MsgHdr, SockAddr, Socket};

use super::association::Association;
use super::backlog::Backlog;
use super::control::Outgoing;
use super::listener::optional;
use super::{Plane, SocketCounters, Train, control, mtu, sys};

/// Source ports come from the dynamic range, 49152-65535: those with the two top bits set.
const DYNAMIC_PORTS: u16 = 0xC000;
/// How many ports one open tries. It happens during a send, so it must not take long.
const BIND_ATTEMPTS: usize = 256;
/// After this many busy ports in a row, the search leaves the run that another pool has taken.
const BUSY_RUN: usize = 8;
/// The default holds only three full trains. The kernel caps this at `wmem_max`.
const SEND_BUFFER: usize = 1024 * 1024;

/// A socket that sends, and the trains that wait for it.
#[derive(Debug)]
pub(super) struct Source {
    pub outlet: SendSocket,
    pub backlog: Backlog,
}

#[derive(Debug)]
pub(super) struct SendSocket {
    pub socket: Arc<Socket>,
    /// The class of its first train. Trains of that class need no control message.
    pub tos: u8,
    pub association: Association,
}

impl SendSocket {
    /// The control messages for sending `train`, as one buffer to be `segmented` or not.
    pub(super) fn control(&self, train: &Train<'_>, segmented: bool) -> Outgoing {
        let tos = (train.tos != self.tos).then_some(train.tos);
        Outgoing::new(train.to.is_ipv4(), tos, segmented.then_some(train.segment as u16))
    }

    /// Sends `parts` to `train`'s address and in its class, with one system call.
    pub(super) fn send(
        &self,
        train: &Train<'_>,
        parts: &[IoSlice<'_>],
        segmented: bool,
    ) -> io::Result<()> {
        let address = (!self.association.leads_to(train.to)).then(|| SockAddr::from(train.to));
        let control = self.control(train, segmented);
        let message = MsgHdr::new().with_buffers(parts).with_control(control.bytes());
        let message = address.iter().fold(message, MsgHdr::with_addr);
        let sent = self.association.past_old_errors(|| match (&address, parts, control.bytes()) {
            (None, [bytes], []) => self.socket.send(bytes),
            (Some(address), [bytes], []) => self.socket.send_to(bytes, address),
            _ => self.socket.sendmsg(&message, 0),
        });
        sent.map(drop)
    }
}

impl Source {
    fn new(socket: Arc<Socket>, plane: &Plane, tos: u8) -> Self {
        optional("forbidding fragments", mtu::forbid_fragments(&socket, plane));
        optional("SO_SNDBUF", socket.set_send_buffer_size(SEND_BUFFER));
        let (level, name) = control::tos_option(plane.addr.is_ipv4());
        let set = optional("a traffic class", sys::set_option(&socket, level, name, tos.into()));
        let (tos, association) = (if set { tos } else { 0 }, Association::default());
        Self { outlet: SendSocket { socket, tos, association }, backlog: Backlog::default() }
    }
}

/// One plane's source sockets, each opened on first use.
#[derive(Debug)]
pub(super) struct Pool {
    pub plane: Plane,
    /// The listening socket, as a last resort, and then the others in the order of their opening.
    sources: Vec<Source>,
    /// For each entropy value, its place in `sources`.
    places: Box<[Option<u8>]>,
    /// The low bits of the next port to try.
    next_port: u16,
}

impl Pool {
    /// The place of the listening socket.
    const LISTENER: u8 = 0;

    pub(super) fn new(plane: Plane, listener: Arc<Socket>, entropy_values: u16) -> Self {
        Self {
            sources: vec![Source::new(listener, &plane, 0)],
            plane,
            places: vec![None; entropy_values.into()].into(),
            next_port: random_port(),
        }
    }

    /// The place of the source that is to send `train`.
    pub(super) fn choose(&mut self, train: &Train<'_>, counters: &mut SocketCounters) -> u8 {
        let place = self.place(train.entropy, train.tos, counters);
        // Connected, the listening socket would hear nobody else.
        if place != Self::LISTENER {
            let SendSocket { socket, association, .. } = &mut self[place].outlet;
            association.note(socket, train.to);
        }
        place
    }

    /// The place of the source for `entropy`, which is opened for class `tos` if it is new.
    pub(super) fn place(&mut self, entropy: u16, tos: u8, counters: &mut SocketCounters) -> u8 {
        if entropy == Train::LISTENING {
            return Self::LISTENER;
        }
        let value = usize::from(entropy) % self.places.len();
        if let Some(place) = self.places[value] {
            return place;
        }
        let opened = self.sources.len() - 1;
        let place = match self.open() {
            Ok(socket) => {
                self.sources.push(Source::new(socket.into(), &self.plane, tos));
                opened + 1
            }
            Err(error) => {
                tracing::debug!(plane = %self.plane, %error, "cannot open a source socket; sharing one");
                counters.shared_sources += 1;
                value.checked_rem(opened).map_or(0, |other| other + 1)
            }
        };
        *self.places[value].insert(place as u8)
    }

    fn open(&mut self) -> io::Result<Socket> {
        let socket = self.plane.socket()?;
        // Nothing reads this socket, so strays must not pile up in it.
        optional("SO_RCVBUF", socket.set_recv_buffer_size(0));
        for attempt in 1..=BIND_ATTEMPTS {
            let local = self.plane.local(self.next_port | DYNAMIC_PORTS);
            self.next_port = self.next_port.wrapping_add(1);
            match socket.bind(&local) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                result => return result.map(|()| socket),
            }
            if attempt % BUSY_RUN == 0 {
                self.next_port = self.next_port.wrapping_add(random_port());
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }
}

impl Index<u8> for Pool {
    type Output = Source;

    fn index(&self, place: u8) -> &Source {
        &self.sources[usize::from(place)]
    }
}

impl IndexMut<u8> for Pool {
    fn index_mut(&mut self, place: u8) -> &mut Source {
        &mut self.sources[usize::from(place)]
    }
}

fn random_port() -> u16 {
    getrandom::u32().unwrap_or_else(|_| std::process::id()) as u16
}
