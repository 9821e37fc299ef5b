//! Carries packets between the engine and the sockets of a device that has a key.

use std::net::SocketAddr;

use smallvec::SmallVec;

use super::stage::SEND_COST;
use crate::proto::limits::MAX_TRAIN_BYTES;
use crate::proto::{Arrival, Engine, Outlet, Payload, Route, Time};
use crate::psp::packet::{HEADER_LEN, OVERHEAD};
use crate::psp::{Expects, Guard, Mismatch, Opened, Path, Source, Transmit, Way};
use crate::udp::{Batch, Sockets, Train};
use crate::wire::{self, Body, ControlKind, Header};

/// The packets of a usual batch. A larger one allocates.
const BATCH_PACKETS: usize = 256;

#[derive(Debug)]
pub(super) struct Sealed {
    pub guard: Guard,
    /// Room for the longest train of the engine's, once it is sealed.
    bytes: Box<[u8]>,
    /// Whether a datagram may be among what waits for a key. Its send has completed already.
    owes_datagram: bool,
}

impl Sealed {
    pub(super) fn new(guard: Guard) -> Self {
        Self {
            guard,
            bytes: vec![0; MAX_TRAIN_BYTES + Train::MAX_SEGMENTS * OVERHEAD].into(),
            owes_datagram: false,
        }
    }

    /// Whether closing now could lose a datagram.
    pub(super) fn is_lingering(&self) -> bool {
        self.owes_datagram && self.guard.is_holding()
    }

    /// Opens the packets of `batch`, and gives the engine those that are authentic.
    pub(super) fn receive(&mut self, engine: &mut Engine, batch: &mut Batch, now: Time) {
        self.guard.handle_timeout(now);
        let mut inlet = Inlet { engine, guard: &mut self.guard, now, admitted: None };
        // Acks first: one that trails a reply must complete the request before the reply completes.
        let mut others = SmallVec::<[_; BATCH_PACKETS]>::new();
        for (seen, datagrams) in batch.iter_mut() {
            for datagram in datagrams {
                match inlet.guard.open(now, seen.port, seen.from, datagram) {
                    Opened::Packet(path, packet) if wire::is_ack(packet) => {
                        inlet.deliver(path, &seen, packet);
                    }
                    Opened::Packet(path, packet) => others.push((path, seen, packet)),
                    Opened::Unsealed(datagram) if wire::decode(datagram).is_ok() => {
                        inlet.guard.mismatches_mut().note(seen.from, Mismatch::TheyHaveNone);
                    }
                    Opened::Unsealed(_) | Opened::Nothing => {}
                }
            }
        }
        others.iter().for_each(|(path, seen, packet)| inlet.deliver(*path, seen, packet));
    }

    /// Seals and sends the engine's packets, about `budget` bytes at most, and the guard's own.
    /// Says whether there were any of the engine's.
    pub(super) fn transmit(
        &mut self,
        engine: &mut Engine,
        sockets: &mut Sockets,
        clock: impl Fn() -> Time,
        budget: usize,
    ) -> bool {
        self.flush(sockets);
        let mut spent = 0;
        while spent < budget && engine.wants_transmit() {
            let (Self { guard, bytes, owes_datagram }, now) = (&mut *self, clock());
            let train = Draft::default();
            let mut outlet = SealedOutlet {
                guard,
                sockets,
                bytes,
                now,
                train,
                owes_datagram,
                spent: &mut spent,
            };
            if !engine.poll_transmit(now, &mut outlet) {
                break;
            }
        }
        self.flush(sockets);
        spent > 0
    }

    /// Sends the guard's handshake messages, and the trains that have waited for them.
    #[inline]
    pub(super) fn flush(&mut self, sockets: &mut Sockets) {
        while let Some(transmit) = self.guard.poll_transmit() {
            send_transmit(sockets, &transmit);
        }
        self.owes_datagram &= self.guard.is_holding();
    }
}

pub(super) fn send_transmit(sockets: &mut Sockets, transmit: &Transmit) {
    send(sockets, transmit.way, transmit.segment, &transmit.bytes);
}

/// Sends a train, in two if sealing has made it too long for one system call.
fn send(sockets: &mut Sockets, Way { path, source, tos }: Way, segment: usize, bytes: &[u8]) {
    let entropy = match source {
        Source::Listener => Route::LISTENING,
        Source::Entropy(entropy) => entropy,
    };
    let most = if bytes.len() <= Train::MAX_BYTES {
        bytes.len()
    } else {
        Train::MAX_BYTES / segment * segment
    };
    for bytes in bytes.chunks(most) {
        sockets.send(&Train { port: path.plane(), entropy, to: path.peer(), tos, segment, bytes });
    }
}

/// Where opened packets enter the engine.
struct Inlet<'a> {
    engine: &'a mut Engine,
    guard: &'a mut Guard,
    now: Time,
    /// The latest peer and queue pairs that were found to belong together.
    admitted: Option<(Path, [wire::QpNum; 2])>,
}

impl Inlet<'_> {
    #[inline]
    fn deliver(&mut self, path: Path, seen: &Arrival, packet: &[u8]) {
        let packet = match wire::decode_covered(packet) {
            Ok(packet) => packet,
            Err(error) => return self.engine.count_undecodable(error),
        };
        let claim = Some((path, [packet.header.dst_qp, packet.header.src_qp]));
        if self.admitted != claim && !self.engine.admits(&packet.header, path.plane(), path.peer())
        {
            return self.guard.note_misdirected();
        }
        self.admitted = claim;
        // The ICV does not cover addresses, so the key says where the packet is from. The source
        // port is not authenticated, but it only picks the source port of our answers.
        let from = SocketAddr::new(path.peer().ip(), seen.from.port());
        self.engine.handle_packet(
            self.now,
            &Arrival { port: path.plane(), from, ..*seen },
            &packet,
        );
    }
}

/// The train that is being put together.
#[derive(Default)]
struct Draft {
    len: usize,
    /// The length of its first packet.
    segment: usize,
    expects: Option<Expects>,
    has_datagram: bool,
}

struct SealedOutlet<'a> {
    guard: &'a mut Guard,
    sockets: &'a mut Sockets,
    bytes: &'a mut [u8],
    now: Time,
    train: Draft,
    owes_datagram: &'a mut bool,
    spent: &'a mut usize,
}

impl Outlet for SealedOutlet<'_> {
    #[inline]
    fn push(&mut self, header: &Header, payload: Payload<'_>) {
        let (train, mut copied) = (&mut self.train, false);
        let contents = &mut self.bytes[train.len + HEADER_LEN..];
        let len = OVERHEAD
            + wire::lay_out(contents, header, payload.len(), |to| copied = payload.try_copy_to(to));
        if copied {
            train.segment = if train.len == 0 { len } else { train.segment };
            train.len += len;
            train.expects = train.expects.max(Some(expectation(header)));
            train.has_datagram |= matches!(header.body, Body::Datagram(_));
        }
    }

    fn send(&mut self, route: &Route) {
        let Draft { len, segment, expects: Some(expects), has_datagram } =
            std::mem::take(&mut self.train)
        else {
            return;
        };
        *self.spent += len.max(SEND_COST);
        let path = Path::new(route.port, route.to);
        let way = Way { path, source: Source::Entropy(route.entropy), tos: route.tos };
        if self.guard.seal(self.now, way, expects, segment, &mut self.bytes[..len]) {
            send(self.sockets, way, segment, &self.bytes[..len]);
        } else {
            *self.owes_datagram |= has_datagram;
        }
    }

    fn coalesces(&self, port: u8) -> bool {
        self.sockets.gso(port)
    }
}

fn expectation(header: &Header) -> Expects {
    match &header.body {
        Body::Data(_) => Expects::Answer,
        Body::Control(control) => match control.kind {
            ControlKind::EchoRequest(_) => Expects::Answer,
            ControlKind::EchoResponse(_) => Expects::Nothing,
            _ => Expects::Perhaps,
        },
        Body::Datagram(_) => Expects::Perhaps,
        Body::Ack(_) | Body::RnrCancel(_) | Body::Undefined(_) => Expects::Nothing,
    }
}
