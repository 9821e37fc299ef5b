//! What set-up returns.

use std::net::SocketAddr;

use super::ConnectOptions;
use crate::limits::MAX_CQ_DEPTH;
use crate::{
    Bytes, Context, Cq, Endpoint, Mtu, PathReport, Pd, Psn, Qp, QpInitAttr, QpNum, Result, RtrAttr,
    Tag,
};

/// The other side of a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// Its end of the TCP connection that set-up used, which is closed by now.
    pub addr: SocketAddr,
    /// Its queue pair and planes.
    pub endpoint: Endpoint,
    /// What its application sent along.
    pub private_data: Bytes,
    /// The MTU that both sides use.
    pub mtu: Mtu,
    /// What set-up found out about each path to it.
    pub paths: Vec<PathReport>,
    pub(super) attr: RtrAttr,
}

impl Peer {
    /// The attributes for a further queue pair between the same two devices, whose counterpart has
    /// `qp_num` and starts at `psn`. It needs no set-up of its own, and has the MTU, the settings
    /// and the proven paths of this connection, which must still be open when it enters RTR.
    pub fn rtr_attr(&self, qp_num: QpNum, psn: Psn) -> RtrAttr {
        let mut attr = self.attr.clone();
        (attr.dest_qp_num, attr.rq_psn) = (qp_num, psn);
        attr
    }
}

/// A queue pair in RTS whose peer is in RTS too, with all that it was made from.
#[derive(Debug)]
#[non_exhaustive]
pub struct Connection {
    /// The queue pair, which is tag zero.
    pub qp: Qp,
    /// The further tags of [`ConnectOptions::tags`], lowest first.
    pub tags: Vec<Qp>,
    /// Where the sends and receives of every tag complete.
    pub cq: Cq,
    /// Where to register the regions that the peer may reach.
    pub pd: Pd,
    /// The other side.
    pub peer: Peer,
}

impl Connection {
    /// The device that it runs on.
    pub fn context(&self) -> &Context {
        self.pd.context()
    }

    /// The queues of `tag`, if the connection has it.
    pub fn tag(&self, tag: Tag) -> Option<&Qp> {
        std::iter::once(&self.qp).chain(&self.tags).find(|qp| qp.tag() == tag)
    }
}

/// A connection that has no peer yet.
pub(super) struct Unconnected {
    pub(super) qp: Qp,
    tags: Vec<Qp>,
}

impl Unconnected {
    pub(super) fn new(pd: &Pd, options: &ConnectOptions) -> Result<Self> {
        let cq = pd.context().create_cq(options.cq_depth.unwrap_or(MAX_CQ_DEPTH))?;
        cq.report_idle_failure();
        let mut attr = QpInitAttr::new(&cq, &cq);
        attr.cap = options.cap;
        let qp = pd.create_qp(&attr)?;
        [attr.unordered_send, attr.unordered_recv, attr.refuse_alone] =
            [options.independent_requests; 3];
        let tags = options.tags.iter().map(|&tag| qp.create_tag(tag, &attr));
        Ok(Self { tags: tags.collect::<Result<_>>()?, qp })
    }

    pub(super) fn connected_to(self, peer: Peer) -> Connection {
        let Self { qp, tags } = self;
        Connection { cq: qp.send_cq().clone(), pd: qp.pd().clone(), qp, tags, peer }
    }
}
