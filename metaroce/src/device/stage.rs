//! Where the engine's packets become the bytes of a train.

use std::io::IoSlice;

use smallvec::SmallVec;

use crate::proto::limits::MAX_TRAIN_BYTES;
use crate::proto::{Outlet, Payload, Route};
use crate::udp::{Sockets, Train};
use crate::wire::{self, Header};

/// What a system call costs, in bytes of a transmit budget.
const SEND_COST: usize = 4096;
/// A shorter payload is cheaper to copy than to hand to the kernel as a part of its own.
const WORTH_LENDING: usize = 2048;
/// The most payloads of that length in a train.
const MAX_LENT: usize = MAX_TRAIN_BYTES / WORTH_LENDING;

pub(super) struct Stage {
    pub sockets: Sockets,
    /// The train, less the payloads that are lent.
    bytes: Box<[u8]>,
    len: usize,
    /// The length of the train's first packet.
    segment: usize,
    /// What has been spent of the current transmit budget.
    pub spent: usize,
}

/// A payload that the kernel takes from where it is, and the place in the stage that it stands for.
#[derive(Clone, Copy)]
struct Lent<'a> {
    at: usize,
    bytes: &'a [u8],
}

impl Stage {
    pub(super) fn new(sockets: Sockets) -> Self {
        Self { sockets, bytes: vec![0; MAX_TRAIN_BYTES].into(), len: 0, segment: 0, spent: 0 }
    }

    /// Stages a whole packet but for its payload.
    fn push_around<'a>(&mut self, header: &Header, payload: &'a [u8]) -> Lent<'a> {
        let (at, len) = wire::encode_around(&mut self.bytes[self.len..], header, payload);
        let lent = Lent { at: self.len + at, bytes: payload };
        if self.len == 0 {
            self.segment = len + payload.len();
        }
        self.len += len;
        lent
    }

    /// Sends a train whose first packets have `lent` their payloads. The others start at `rest`.
    fn send_lent(&mut self, route: &Route, lent: &[Lent<'_>], rest: usize) {
        let staged = std::mem::take(&mut self.len);
        self.bytes[rest..staged].chunks_mut(self.segment).for_each(wire::seal);
        let len = staged + lent.iter().map(|lent| lent.bytes.len()).sum::<usize>();
        self.spent += len.max(SEND_COST);

        let (mut parts, mut from) = ([IoSlice::new(&[]); 2 * MAX_LENT + 1], 0);
        for (pair, lent) in parts.as_chunks_mut().0.iter_mut().zip(lent) {
            *pair = [&self.bytes[from..lent.at], lent.bytes].map(IoSlice::new);
            from = lent.at;
        }
        parts[2 * lent.len()] = IoSlice::new(&self.bytes[from..staged]);
        if self.sockets.try_send_parts(&train(route, self.segment, &[]), &parts[..=2 * lent.len()])
        {
            return;
        }
        // Only a train in one piece can wait in a backlog, or go without GSO.
        join(&mut self.bytes[..len], staged, lent);
        self.sockets.send(&train(route, self.segment, &self.bytes[..len]));
    }
}

/// Fills `train`, whose first bytes are `staged`, by putting the payloads in their places.
fn join(train: &mut [u8], mut staged: usize, lent: &[Lent<'_>]) {
    let mut end = train.len();
    for &Lent { at, bytes } in lent.iter().rev() {
        end -= staged - at;
        train.copy_within(at..staged, end);
        train[end - bytes.len()..end].copy_from_slice(bytes);
        (end, staged) = (end - bytes.len(), at);
    }
}

fn train<'a>(route: &Route, segment: usize, bytes: &'a [u8]) -> Train<'a> {
    let &Route { port, entropy, to, tos } = route;
    Train { port, entropy, to, tos, segment, bytes }
}

impl Outlet for Stage {
    #[inline]
    fn push(&mut self, header: &Header, payload: Payload<'_>) {
        let mut copied = false;
        let len = wire::lay_out(&mut self.bytes[self.len..], header, payload.len(), |room| {
            copied = payload.try_copy_to(room);
        });
        if !copied {
            return;
        }
        if self.len == 0 {
            self.segment = len;
        }
        self.len += len;
    }

    fn send(&mut self, route: &Route) {
        if self.len == 0 {
            return;
        }
        let bytes = &mut self.bytes[..std::mem::take(&mut self.len)];
        // Only now: copies that follow each other without a pause read memory a tenth faster.
        bytes.chunks_mut(self.segment).for_each(wire::seal);
        self.spent += bytes.len().max(SEND_COST);
        self.sockets.send(&train(route, self.segment, bytes));
    }

    fn send_train<'a>(
        &mut self,
        route: &Route,
        packets: impl FnOnce(&mut dyn FnMut(&Header, Payload<'a>)),
    ) {
        let (mut lent, mut rest) = (SmallVec::<[Lent<'a>; MAX_LENT]>::new(), 0);
        let whole = self.coalesces(route.port);
        packets(&mut |header, payload| match payload.as_slice() {
            Some(bytes) if bytes.len() >= WORTH_LENDING && whole && rest == self.len => {
                lent.push(self.push_around(header, bytes));
                rest = self.len;
            }
            _ => self.push(header, payload),
        });
        if !lent.is_empty() {
            self.send_lent(route, &lent, rest);
        } else {
            self.send(route);
        }
    }

    fn coalesces(&self, port: u8) -> bool {
        self.sockets.gso(port)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::Duration;

    use super::*;
    use crate::udp::{Batch, Plane, SocketOptions};
    use crate::wire::{Body, Data, DataOp, FlowId, Meth, QpNum};

    #[test]
    fn lent_and_copied_payloads_make_the_same_packets() {
        let plane = Plane::from_addr(Ipv4Addr::LOCALHOST.into()).unwrap();
        let options = SocketOptions {
            udp_ports: 19_000..=19_127,
            receive_buffer: 1 << 20,
            gso: true,
            gro: true,
        };
        let mut stage = Stage::new(Sockets::open(&[plane], &options).unwrap());
        let to = (Ipv4Addr::LOCALHOST, stage.sockets.udp_port()).into();
        let (route, mut batch) = (Route { port: 0, entropy: 0, to, tos: 0 }, Batch::new());
        let bytes: Vec<u8> = (0..5000).map(|i| (i % 251) as u8).collect();
        let header = |len| {
            let meth = Meth { pad: Meth::pad_for(len), ..Meth::default() };
            let body = Body::Data(Data { meth, op: DataOp::Send });
            Header { flow: FlowId(1), dst_qp: QpNum(2), src_qp: QpNum(3), body }
        };
        for lens in [&[4096][..], &[4096, 4096, 2049], &[4096, 5], &[2048; 31], &[1024; 3]] {
            let packets =
                || lens.iter().enumerate().map(|(i, &len)| (header(len), &bytes[i..][..len]));
            stage.send_train(&route, |push| {
                packets().for_each(|(header, payload)| push(&header, Payload::slice(payload)));
            });
            while stage.sockets.receive(&mut batch) == 0 {
                let wake = stage.sockets.sleeper().watch(Some(Duration::from_secs(30)));
                assert_ne!(wake, Default::default(), "nothing arrived");
                stage.sockets.link_states();
            }
            let expected = packets().map(|(header, payload)| wire::encode(&header, payload));
            assert!(
                batch.iter().flat_map(|received| received.datagrams()).eq(expected),
                "{lens:?}"
            );
        }
    }

    #[test]
    fn joining_puts_each_payload_in_its_place() {
        let mut train = *b"<><>[c].......";
        join(&mut train, 7, &[Lent { at: 1, bytes: b"aaaa" }, Lent { at: 3, bytes: b"bbb" }]);
        assert_eq!(&train, b"<aaaa><bbb>[c]");
    }
}
