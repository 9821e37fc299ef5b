//! Where the engine's packets become the bytes of a train.

use std::io::IoSlice;

use smallvec::SmallVec;

use crate::proto::limits::MAX_TRAIN_BYTES;
use crate::proto::{Outlet, PacketRun, Payload, Route};
use crate::udp::{Sockets, Train};
use crate::wire::{self, Header};

/// What a system call costs, in bytes of a transmit budget.
pub(super) const SEND_COST: usize = 4096;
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

/// A payload that the kernel takes from where it is, and the offset in the stage where it belongs.
#[derive(Clone, Copy)]
struct Lent<'a> {
    at: usize,
    bytes: &'a [u8],
}

type Loans<'a> = SmallVec<[Lent<'a>; MAX_LENT]>;

impl Stage {
    pub(super) fn new(sockets: Sockets) -> Self {
        Self { sockets, bytes: vec![0; MAX_TRAIN_BYTES].into(), len: 0, segment: 0, spent: 0 }
    }

    /// Stages whole packets.
    #[inline]
    fn stage(&mut self, run: &PacketRun<'_>) {
        self.note_segment(run);
        self.len += run.encode_into(&mut self.bytes[self.len..]);
    }

    /// Stages the packets of `run` but for their `payloads`, which are added to those `lent`.
    fn stage_around<'a>(&mut self, run: &PacketRun<'_>, payloads: &'a [u8], lent: &mut Loans<'a>) {
        self.note_segment(run);
        let (len, padding) = (run.first.packet_len(0), run.first.pad());
        let (mut template, mcrc) = (run.template(), wire::Mcrc::new());
        for payload in payloads.chunks(run.len) {
            let room = &mut self.bytes[self.len..];
            match &mut template {
                Some(template) => _ = template.write_next(room),
                None => _ = wire::lay_out(room, &run.first, 0, |_| {}),
            }
            let (covered, crc) = room[..len].split_at_mut(len - wire::MCRC_LEN);
            let (headers, padding) = covered.split_at(covered.len() - padding);
            crc.copy_from_slice(&mcrc.of([headers, payload, padding]));
            lent.push(Lent { at: self.len + headers.len(), bytes: payload });
            self.len += len;
        }
    }

    fn note_segment(&mut self, run: &PacketRun<'_>) {
        if self.len == 0 {
            self.segment = run.first.packet_len(run.len);
        }
    }

    /// Sends a train of which some packets have `lent` their payloads.
    fn send_lent(&mut self, route: &Route, lent: &[Lent<'_>]) {
        let staged = std::mem::take(&mut self.len);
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
        self.stage(&PacketRun::single(*header, payload));
    }

    fn send(&mut self, route: &Route) {
        let bytes = &self.bytes[..std::mem::take(&mut self.len)];
        if !bytes.is_empty() {
            self.spent += bytes.len().max(SEND_COST);
            self.sockets.send(&train(route, self.segment, bytes));
        }
    }

    fn send_runs<'a>(&mut self, route: &Route, runs: impl FnOnce(&mut dyn FnMut(&PacketRun<'a>))) {
        let (mut lent, whole) = (Loans::new(), self.coalesces(route.port));
        runs(&mut |run| match run.payloads.as_slice() {
            Some(payloads) if run.len >= WORTH_LENDING && whole => {
                self.stage_around(run, payloads, &mut lent);
            }
            _ => self.stage(run),
        });
        if lent.is_empty() { self.send(route) } else { self.send_lent(route, &lent) }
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
    use crate::wire::{Body, Data, DataOp, FlowId, Fsn, Meth, QpNum, Reth};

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
        let bytes: Vec<u8> = (0..MAX_TRAIN_BYTES).map(|i| (i % 251) as u8).collect();
        let run = |op, (count, len): (u16, usize)| {
            let meth = Meth { fsn: Fsn(u16::MAX), pad: Meth::pad_for(len), ..Meth::default() };
            let body = Body::Data(Data { meth, op });
            let first = Header { flow: FlowId(1), dst_qp: QpNum(2), src_qp: QpNum(3), body };
            let payloads = Payload::slice(&bytes[..usize::from(count) * len]);
            PacketRun { first, count, len, payloads, last_asks: true }
        };
        let (send, write) = (DataOp::Send, DataOp::Write(Reth { len: 7, ..Reth::default() }));
        let trains = [
            &[(1, 4096)][..],
            &[(2, 4096), (1, 2049)],
            &[(1, 4096), (1, 5)],
            &[(29, 2048), (1, 2048)],
            &[(3, 1024), (2, 1024)],
        ];
        for (op, lens) in [send, write].into_iter().flat_map(|op| trains.map(|it| (op, it))) {
            let runs = Vec::from_iter(lens.iter().map(|&shape| run(op, shape)));
            stage.send_runs(&route, |push| runs.iter().for_each(push));
            while stage.sockets.receive(&mut batch) == 0 {
                let wake = stage.sockets.sleeper().watch(Some(Duration::from_secs(30)));
                assert_ne!(wake, Default::default(), "nothing arrived");
                stage.sockets.link_states();
            }
            let expected = (runs.iter().flat_map(PacketRun::packets))
                .map(|(header, payload)| wire::encode(&header, payload.as_slice().unwrap()));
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
