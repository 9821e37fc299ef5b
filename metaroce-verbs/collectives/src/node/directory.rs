//! Where every rank of the job is, and datagrams to them, which need no connection.

use std::net::IpAddr;

use metaroce_verbs::negotiation::{Findings, Names, Remote, SET_UP_LIMIT, Survey};
use metaroce_verbs::{
    Ah, BytesMut, Context, Cq, Endpoint, Grh, Mtu, Pd, PortPair, Psn, QKey, QpInitAttr, RecvWr,
    SendWr, UdQp, UdTarget, Wc, Wiring,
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
    device: u64,
    /// Random, so that a stray datagram of another job is dropped.
    qkey: u32,
    rkey: u32,
    /// The rate of all its planes.
    pub gbps: u32,
    pub is_big_endian: bool,
}

/// Our datagram queue pair and our card, before the other ranks are known.
#[derive(Debug)]
pub(super) struct DatagramEnd {
    qp: UdQp,
    pub card: Card,
}

impl DatagramEnd {
    pub(super) fn open(
        pd: &Pd,
        cq: &Cq,
        rkey: metaroce_verbs::Key,
    ) -> metaroce_verbs::Result<Self> {
        let qp = pd.create_ud_qp(&QpInitAttr::new(cq, cq), Mtu::Mtu1024)?;
        let qkey = getrandom::u32().unwrap_or_default() >> 1;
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
                device: context.device_name(),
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
    device: u64,
    survey: Option<Survey>,
    qkey: QKey,
    rkey: metaroce_verbs::Key,
    /// How many datagrams it was sent. Each takes the next plane, in case one is dead.
    sent: usize,
}

#[derive(Debug)]
pub(super) struct Directory {
    rank: usize,
    context: Context,
    wiring: Wiring,
    qp: UdQp,
    entries: Vec<Entry>,
}

impl Directory {
    pub(super) fn new(
        (rank, cards): (usize, &[Card]),
        datagram_end: DatagramEnd,
        context: Context,
        wiring: Wiring,
    ) -> metaroce_verbs::Result<Self> {
        let entry = |card: &Card| {
            let (qkey, rkey) = (QKey(card.qkey), metaroce_verbs::Key(card.rkey));
            let (endpoint, device) = (Endpoint::from_bytes(&card.endpoint)?, card.device);
            Ok(Entry { endpoint, device, survey: None, qkey, rkey, sent: 0 })
        };
        let entries = cards.iter().map(entry).collect::<metaroce_verbs::Result<_>>()?;
        Ok(Self { rank, context, wiring, qp: datagram_end.qp, entries })
    }

    /// Ranks whose first planes have one address share a link, and so count as one host.
    pub(super) fn hosts(&self) -> Vec<IpAddr> {
        self.entries.iter().map(|entry| entry.endpoint.planes[0]).collect()
    }

    pub(super) fn rkey(&self, peer: usize) -> metaroce_verbs::Key {
        self.entries[peer].rkey
    }

    fn remote(&self, peer: usize) -> Remote {
        let Entry { endpoint, device, .. } = &self.entries[peer];
        let mut remote = Remote::from(endpoint);
        (remote.wiring, remote.names) = (self.wiring, Names::Device(*device));
        remote
    }

    /// The survey of the paths to `peer`, which this starts if need be.
    pub(super) fn survey(&mut self, peer: usize) -> metaroce_verbs::Result<&Survey> {
        let survey = match self.entries[peer].survey.take() {
            Some(survey) => survey,
            None => self.context.survey(&self.remote(peer), Mtu::Mtu8192, SET_UP_LIMIT)?,
        };
        Ok(self.entries[peer].survey.insert(survey))
    }

    /// Probes every other rank. If we are behind NAT, that opens a way in for each, without which
    /// it could not begin a link to us.
    pub(super) fn survey_all(&mut self) {
        let rank = self.rank;
        (0..self.entries.len()).filter(|&peer| peer != rank).for_each(|peer| _ = self.survey(peer));
    }

    /// The paths that are proven, or else those that should work.
    fn pairs(&self, peer: usize) -> Vec<PortPair> {
        let findings = self.entries[peer].survey.as_ref().and_then(Survey::findings);
        match findings.filter(|findings| findings.mtu.is_some()) {
            Some(Findings { paths, .. }) => {
                paths.iter().filter(|path| path.mtu.is_some()).map(|path| path.pair).collect()
            }
            None => self.context.expected_pairs(&self.remote(peer)).unwrap_or_default(),
        }
    }

    /// Sends `message` as a datagram, which may be lost.
    pub(super) fn send(&mut self, peer: usize, message: &Message) {
        let (pairs, entry) = (self.pairs(peer), &mut self.entries[peer]);
        let Some(pair) = entry.sent.checked_rem(pairs.len()).map(|turn| pairs[turn]) else {
            return;
        };
        entry.sent += 1;
        let mut ah = Ah::new(pair.local, pair.addr.ip());
        ah.udp_port = Some(pair.addr.port());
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
        let decoded = bytes.and_then(|bytes| postcard::from_bytes(bytes).ok());
        if wc.opcode.is_recv() {
            let _ = self.qp.post_recv(RecvWr::new(0, wc.sg_list));
        }
        decoded.filter(|&(peer, _)| peer < self.entries.len() && peer != self.rank)
    }
}
