//! Sending datagrams. A send is complete once its packet has left.

use std::net::{IpAddr, SocketAddr};

use super::UdQp;
use crate::proto::agenda::Needs;
use crate::proto::host::Host;
use crate::proto::io::TrainShape;
use crate::proto::memory::Denied;
use crate::proto::message::{Owner, Stores};
use crate::proto::{
    Access, Counters, Error, Outlet, Payload, PostError, QpState, Route, SendFlags, SendWr,
    WcOpcode, WcStatus, WrOpcode, limits,
};
use crate::wire::{Body, Datagram, FlowId, Header, Meth, QKey, QpNum};

/// The most packets in a train.
const TRAIN: u16 = 64;
/// As in verbs, a Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;

/// An address handle: the way to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ah {
    /// The local port, that is plane, to send from.
    pub port: u8,
    /// The device's address on that plane.
    pub addr: IpAddr,
    /// The DSCP of the packets. They are not ECN-capable, since nothing would act on a mark.
    pub dscp: u8,
    /// The device's UDP port, if NAT has changed it from the one that its queue pair's number
    /// implies.
    #[doc(hidden)] // For the collectives.
    pub udp_port: Option<u16>,
}

impl Ah {
    /// The way to `addr` from the local `port`, with DSCP zero.
    pub const fn new(port: u8, addr: IpAddr) -> Self {
        Self { port, addr, dscp: 0, udp_port: None }
    }
}

/// Whom a datagram is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdTarget {
    /// The device.
    pub ah: Ah,
    /// The queue pair there.
    pub qp_num: QpNum,
    /// Its Q_Key. One with the top bit set stands for the sender's own.
    pub qkey: QKey,
}

#[derive(Debug)]
pub(super) struct Outgoing {
    wr: SendWr,
    len: usize,
    header: Header,
    route: Route,
    /// Whether its regions were found valid, and so are pinned. If not, it fails in its turn.
    pinned: bool,
}

impl Outgoing {
    pub(super) fn complete(self, status: WcStatus, owner: &Owner, stores: &mut Stores) {
        let Self { wr, len, pinned, .. } = self;
        if pinned {
            stores.regions.unpin_list(&wr.sg_list);
        }
        let succeeded = status == WcStatus::Success;
        if !succeeded || wr.send_flags.contains(SendFlags::SIGNALED) {
            let mut wc = owner.completion(wr.wr_id, status, WcOpcode::Send, wr.sg_list);
            wc.byte_len = if succeeded { len } else { 0 };
            stores.complete(owner, wc);
        } else {
            stores.discards.buffers(wr.sg_list);
        }
    }
}

impl UdQp {
    pub(crate) fn post_send(
        &mut self,
        host: &mut Host,
        mut wr: SendWr,
        to: UdTarget,
    ) -> Result<(), PostError<SendWr>> {
        let (imm, pinned) = match self.admit(host, &wr, to.ah) {
            Ok(admitted) => admitted,
            Err(error) => return Err(PostError::new(error, wr)),
        };
        if self.sq_sig_all {
            wr.send_flags |= SendFlags::SIGNALED;
        }
        let len = wr.sg_list.byte_len();
        let qkey = if to.qkey.0 & OWN_QKEY == 0 { to.qkey } else { self.qkey };
        let body = Body::Datagram(Datagram { qkey, pad: Meth::pad_for(len), imm });
        let header = Header { flow: FlowId(0), dst_qp: to.qp_num, src_qp: self.sq.qp, body };
        let udp_port = to.ah.udp_port.unwrap_or(host.addressing.port_of(to.qp_num));
        let route = host.pins.apply(Route {
            port: to.ah.port,
            entropy: self.entropy,
            to: SocketAddr::new(to.ah.addr, udp_port),
            tos: to.ah.dscp << 2,
        });
        self.sends.push_back(Outgoing { wr, len, header, route, pinned });
        if self.state == QpState::Error {
            self.flush(&mut host.stores);
        }
        self.schedule(host);
        Ok(())
    }

    /// Checks a request and pins its regions. Returns its immediate, and whether they were valid.
    fn admit(&self, host: &mut Host, wr: &SendWr, ah: Ah) -> Result<(Option<u32>, bool), Error> {
        if !matches!(self.state, QpState::Rts | QpState::Error) {
            return Err(Error::State { action: "post a send", state: self.state });
        }
        let imm = match wr.opcode {
            WrOpcode::Send => None,
            WrOpcode::SendWithImm(imm) => Some(imm),
            _ => return Err(Error::Invalid("a datagram is a send, with or without an immediate")),
        };
        limits::check("scatter/gather entries", wr.sg_list.len(), limits::MAX_SGE)?;
        limits::check("bytes in a datagram", wr.sg_list.byte_len(), self.mtu.bytes())?;
        if ah.port >= host.ports.count() {
            return Err(Error::NotFound("port"));
        }
        if self.sends.len() >= self.sq.depth {
            return Err(Error::QueueFull);
        }
        match host.stores.regions.pin_list(self.sq.pd, &wr.sg_list, Access::empty()) {
            Err(Denied::Leased) => Err(Error::Leased),
            pinned => Ok((imm, pinned.is_ok())),
        }
    }

    fn schedule(&mut self, host: &mut Host) {
        let needs = Needs { data: !self.sends.is_empty(), ..Needs::default() };
        host.agenda.update(self.sq.qp, &mut self.ticket, needs);
    }

    /// Takes its turn: one train of datagrams that go the same way. Says whether it had any.
    pub(crate) fn transmit(
        &mut self,
        host: &mut Host,
        counters: &mut Counters,
        out: &mut impl Outlet,
    ) -> bool {
        self.ticket.data_served();
        let Some(route) = self.sends.front().map(|send| send.route) else { return false };
        let (stores, mut shape, mut packets) = (&mut host.stores, TrainShape::new(TRAIN), 0);
        while let Some(send) = self.sends.pop_front_if(|send| {
            send.route == route && shape.admit(send.header.packet_len(send.len), 1) > 0
        }) {
            let (list, regions) = (&send.wr.sg_list, &stores.regions);
            let is_readable = || send.pinned && list.is_readable(regions, 0, send.len);
            if is_readable() {
                out.push(&send.header, Payload::list(list, regions, 0, send.len));
            }
            // Asked again, since the copy may have failed and a datagram is never sent twice.
            if !is_readable() {
                send.complete(WcStatus::LocProtErr, &self.sq, stores);
                self.fail(stores, WcStatus::LocProtErr);
                break;
            }
            packets += 1;
            counters.datagram_bytes_sent += send.len as u64;
            send.complete(WcStatus::Success, &self.sq, stores);
        }
        if packets > 0 {
            counters.datagrams_sent += packets;
            out.send(&route);
        }
        self.schedule(host);
        true
    }
}
