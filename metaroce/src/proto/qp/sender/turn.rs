//! What a queue pair sends on one flow at once: a train, or several that one ack answers.

use crate::proto::io::TrainShape;
use crate::proto::message::{Description, Frame};
use crate::proto::qp::context::Context;
use crate::proto::{Outlet, PacketRun, Payload, Route, WcStatus};
use crate::wire::{Body, Data, FlowId, Fsn, Header, Meth, Mtu};

/// Packets that follow each other in their flow and their message, and are otherwise the same.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planned {
    /// The frame and the headers of the first.
    pub frame: Frame,
    pub data: Data,
    /// The payload of each.
    pub len: usize,
    pub count: u16,
    pub starts_train: bool,
}

impl Planned {
    /// The packet for `frame`, without the fields that its flow decides.
    #[inline]
    pub(super) fn new(frame: Frame, what: Description, mtu: Mtu) -> Self {
        let meth = Meth {
            tag: frame.tag,
            ack_request: what.len < mtu.bytes(),
            pad: Meth::pad_for(what.len),
            posn: frame.posn,
            csn: what.csn,
            msn: what.msn,
            ..Meth::default()
        };
        Self {
            frame,
            data: Data { meth, op: what.op },
            len: what.len,
            count: 1,
            starts_train: false,
        }
    }

    pub(super) fn packet_len(&self) -> usize {
        self.data.packet_len(self.len)
    }
}

/// What all the packets of a turn have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub flow: FlowId,
    pub route: Route,
    pub una: Fsn,
    /// The flow's newest FSN, which asks for an ack.
    pub last: Fsn,
    pub desired_gbps: u32,
}

/// The packets planned for one turn. The device has a single `Turn`, which it lends to each queue
/// pair so that planning allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Turn {
    pub(super) runs: Vec<Planned>,
    /// The shape of the last train.
    pub(super) shape: TrainShape,
}

impl Turn {
    pub(crate) fn packets(&self) -> u16 {
        self.runs.iter().map(|run| run.count).sum()
    }

    /// The shape of the train, if the turn is a single packet that an ack could follow.
    pub(in crate::proto::qp) fn lone_shape(&self) -> Option<&TrainShape> {
        matches!(self.runs[..], [Planned { count: 1, .. }]).then_some(&self.shape)
    }

    /// Gives `out` the trains, with the `piggyback` ack at the end, and returns their payload
    /// bytes.
    pub(super) fn emit(
        &self,
        cx: &mut Context<'_>,
        envelope: Envelope,
        piggyback: Option<Header>,
        out: &mut impl Outlet,
    ) -> usize {
        let Envelope { flow, route, una, last, desired_gbps } = envelope;
        let (mut packets, mut bytes, mut unbacked) = (0, 0, None);
        let (tags, mtu, ends) = (cx.queues.tags(), cx.queues.terms().mtu, cx.ends);
        let (regions, timestamp) = (&cx.host.stores.regions, cx.host.now.stamp());
        for train in self.runs.chunk_by(|_, next| !next.starts_train) {
            let before = packets;
            out.send_runs(&route, |push| {
                for &Planned { frame, data: Data { meth, op }, len, count, .. } in train {
                    let (queues, run_len) = (tags.get(frame.tag), usize::from(count) * len);
                    let Some(payloads) =
                        queues.and_then(|it| it.payload(frame, run_len, mtu, regions))
                    else {
                        unbacked = Some(frame);
                        break;
                    };
                    let last_asks = meth.fsn + (count - 1) == last;
                    let ack_request = meth.ack_request || meth.fsn == last;
                    let meth = Meth { ack_request, una, desired_gbps, timestamp, ..meth };
                    let first = ends.header(flow, Body::Data(Data { meth, op }));
                    push(&PacketRun { first, count, len, payloads, last_asks });
                    packets += u64::from(count);
                    bytes += run_len;
                }
                piggyback.iter().for_each(|&ack| push(&PacketRun::single(ack, Payload::EMPTY)));
            });
            cx.counters.trains_sent += u64::from(packets > before);
            if unbacked.is_some() {
                break;
            }
        }
        cx.counters.packets_sent += packets;
        cx.counters.bytes_sent += bytes as u64;
        // A message's region has gone or failed. The rest of the turn was not sent, and is
        // recovered like any loss.
        if let Some(frame) = unbacked {
            cx.queues.reject(frame, WcStatus::LocProtErr, cx.host.now, &mut cx.host.stores);
        }
        bytes
    }
}
