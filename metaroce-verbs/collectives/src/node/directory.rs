//! Where every rank of the job is, and datagrams to them, which need no connection.

use std::net::IpAddr;

use metaroce_verbs::{
    Ah, BytesMut, Context, Cq, Endpoint, Grh, Mtu, Pd, PortPair, Psn, QKey, QpInitAttr, QpNum,
    RecvWr, SendWr, UdQp, UdTarget, Wc, Wiring,
};
use serde::{Deserialize, Serialize};

use super::message::Message;

const DATAGRAM_BYTES: usize = 1024;
/// The datagrams that can wait while nobody looks. Those that matter are repeated.
const BACKLOG: usize = 256;

/// All that the other ranks need to reach one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Card {
    /// Its planes and its port, with the queue pair for datagrams.
    endpoint: Vec<u8>,
    /// Random, so that a stray datagram of another job is dropped.
    qkey: u32,
    rkey: u32,
    /// The rate of all its planes.
    pub gbps: u32,
    pub is_big_endian: bool,
}

/// Our own end, before the others are known.
#[derive(Debug)]
pub(super) struct Postbox {
    qp: UdQp,
    pub card: Card,
}

impl Postbox {
    pub(super) fn open(
        pd: &Pd,
        cq: &Cq,
        rkey: metaroce_verbs::Key,
    ) -> metaroce_verbs::Result<Self> {
        let qp = pd.create_ud_qp(&QpInitAttr::new(cq, cq), Mtu::Mtu1024)?;
        let qkey = crate::setup::random() as u32 >> 1;
        qp.start(QKey(qkey))?;
        for _ in 0..BACKLOG {
            qp.post_recv(RecvWr::new(0, BytesMut::zeroed(Grh::LEN + DATAGRAM_BYTES)))?;
        }
        let (context, config) = (pd.context(), pd.context().config());
        let planes = config.planes.iter().map(|plane| plane.addr).collect();
        let endpoint = Endpoint::new(qp.qp_num(), Psn(0), context.udp_port(), planes).to_bytes();
        let gbps = config.port_gbps.saturating_mul(config.planes.len() as u32);
        Ok(Self {
            qp,
            card: Card {
                endpoint,
                qkey,
                rkey: rkey.0,
                gbps,
                is_big_endian: cfg!(target_endian = "big"),
            },
        })
    }
}

#[derive(Debug)]
struct Entry {
    endpoint: Endpoint,
    qkey: QKey,
    rkey: metaroce_verbs::Key,
    /// How many datagrams it was sent. Each takes the next plane, in case one is dead.
    sent: usize,
}

#[derive(Debug)]
pub(super) struct Directory {
    rank: usize,
    context: Context,
    pub wiring: Wiring,
    qp: UdQp,
    entries: Vec<Entry>,
}

impl Directory {
    pub(super) fn new(
        (rank, cards): (usize, &[Card]),
        postbox: Postbox,
        context: Context,
        wiring: Wiring,
    ) -> metaroce_verbs::Result<Self> {
        let entry = |card: &Card| {
            let (qkey, rkey) = (QKey(card.qkey), metaroce_verbs::Key(card.rkey));
            Ok(Entry { endpoint: Endpoint::from_bytes(&card.endpoint)?, qkey, rkey, sent: 0 })
        };
        let entries = cards.iter().map(entry).collect::<metaroce_verbs::Result<_>>()?;
        Ok(Self { rank, context, wiring, qp: postbox.qp, entries })
    }

    /// Ranks whose first planes have one address share a link, and so count as one host.
    pub(super) fn hosts(&self) -> Vec<IpAddr> {
        self.entries.iter().map(|entry| entry.endpoint.planes[0]).collect()
    }

    pub(super) fn rkey(&self, peer: usize) -> metaroce_verbs::Key {
        self.entries[peer].rkey
    }

    /// One of the queue pairs of `peer`.
    pub(super) fn endpoint(&self, peer: usize, qp_num: u32, psn: u32) -> Endpoint {
        let Endpoint { udp_port, ref planes, .. } = self.entries[peer].endpoint;
        Endpoint::new(QpNum(qp_num), Psn(psn), udp_port, planes.clone())
    }

    pub(super) fn pairs(&self, peer: usize) -> metaroce_verbs::Result<Vec<PortPair>> {
        self.context.port_pairs(&self.entries[peer].endpoint, &self.wiring)
    }

    /// It may be lost.
    pub(super) fn send(&mut self, peer: usize, message: &Message) {
        let Ok(pairs) = self.pairs(peer) else { return };
        let entry = &mut self.entries[peer];
        let pair = pairs[entry.sent % pairs.len()];
        entry.sent += 1;
        let mut ah = Ah::new(pair.local, pair.addr.ip());
        ah.dscp = self.context.config().profiles.for_destination(ah.addr).packets.data_dscp;
        let to = UdTarget { ah, qp_num: entry.endpoint.qp_num, qkey: entry.qkey };
        let bytes = postcard::to_stdvec(&(self.rank, message)).expect("plain data can be encoded");
        let _ = self.qp.post_send(SendWr::send(0, bytes).unsignaled(), to);
    }

    pub(super) fn owns(&self, wc: &Wc) -> bool {
        wc.qp_num == self.qp.qp_num()
    }

    /// The sender and the message of a datagram.
    pub(super) fn receive(&self, wc: Wc) -> Option<(usize, Message)> {
        let bytes = wc.data().and_then(|bytes| bytes.get(Grh::LEN..));
        let letter = bytes.and_then(|bytes| postcard::from_bytes(bytes).ok());
        if wc.opcode.is_recv() {
            let _ = self.qp.post_recv(RecvWr::new(0, wc.sg_list));
        }
        letter.filter(|&(peer, _)| peer < self.entries.len() && peer != self.rank)
    }
}
