//! The calls and packets of unreliable datagram queue pairs.

use std::net::Ipv6Addr;

use super::Engine;
use crate::proto::host::Host;
use crate::proto::ud::UdQp;
use crate::proto::{
    Arrival, Error, Grh, PdId, PostError, QpState, RecvWr, SendWr, TagAttr, UdTarget,
};
use crate::wire::{Datagram, Mtu, Packet, QKey, QpNum};

impl Engine {
    fn ud_qp(&mut self, qp: QpNum) -> Result<(&mut UdQp, &mut Host), Error> {
        let qp = self.qps.ud_mut(qp).ok_or(Error::NotFound("datagram queue pair"))?;
        Ok((qp, &mut self.host))
    }

    /// A datagram queue pair in state RESET with Q_Key zero, which sends up to `mtu` bytes at a time.
    pub fn create_ud_qp(&mut self, pd: PdId, attr: TagAttr, mtu: Mtu) -> Result<QpNum, Error> {
        self.host.stores.check_queues(&attr)?;
        let num = self.qps.draw_number()?;
        self.qps.insert_ud(num, UdQp::new(&mut self.host, num, pd, attr, mtu));
        Ok(num)
    }

    /// Moves a datagram queue pair along RESET, INIT, RTR and RTS, or from any state to ERROR or
    /// RESET. Its work then ends as that of a connected one does.
    pub fn modify_ud_qp(&mut self, qp: QpNum, state: QpState) -> Result<(), Error> {
        let (qp, host) = self.ud_qp(qp)?;
        qp.modify(&mut host.stores, state)?;
        self.settle();
        Ok(())
    }

    /// Sets the Q_Key that a datagram must have to be taken.
    pub fn set_qkey(&mut self, qp: QpNum, qkey: QKey) -> Result<(), Error> {
        self.ud_qp(qp).map(|(qp, _)| qp.qkey = qkey)
    }

    /// The state of a datagram queue pair.
    pub fn ud_qp_state(&self, qp: QpNum) -> Option<QpState> {
        self.qps.ud(qp).map(|qp| qp.state)
    }

    /// Destroys a datagram queue pair, dropping its work without completions.
    pub fn destroy_ud_qp(&mut self, qp: QpNum) {
        if self.modify_ud_qp(qp, QpState::Reset).is_ok() {
            self.qps.remove_ud(qp);
        }
    }

    /// Posts a send, with or without an immediate. Success means only that the packet has left.
    pub fn post_ud_send(
        &mut self,
        qp: QpNum,
        wr: SendWr,
        to: UdTarget,
    ) -> Result<(), PostError<SendWr>> {
        self.post_ud(qp, wr, |qp, host, wr| qp.post_send(host, wr, to))
    }

    /// Posts a receive, which needs room for a [`Grh`] before the message.
    pub fn post_ud_recv(&mut self, qp: QpNum, wr: RecvWr) -> Result<(), PostError<RecvWr>> {
        self.post_ud(qp, wr, |qp, host, wr| qp.post_recv(&mut host.stores, wr))
    }

    fn post_ud<W>(
        &mut self,
        qp: QpNum,
        wr: W,
        post: impl FnOnce(&mut UdQp, &mut Host, W) -> Result<(), PostError<W>>,
    ) -> Result<(), PostError<W>> {
        match self.ud_qp(qp) {
            Ok((qp, host)) => post(qp, host, wr)?,
            Err(error) => return Err(PostError::new(error, wr)),
        }
        self.settle();
        Ok(())
    }

    pub(super) fn handle_ud(
        &mut self,
        arrival: &Arrival,
        packet: &Packet<'_>,
        datagram: &Datagram,
    ) {
        let num = packet.header.dst_qp;
        if let Some(qp) = self.qps.ud_mut(num) {
            let local = self.host.addresses.get(usize::from(arrival.port)).copied();
            let grh = Grh {
                source: arrival.from.ip(),
                destination: local.unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
            };
            qp.on_datagram(
                &mut self.host.stores,
                &mut self.endpoint.counters,
                (grh, arrival.dscp),
                packet,
                datagram,
            );
            self.settle();
        } else if self.qps.get(num).is_some() {
            // A connected queue pair knows of no extension (8.1.5).
            self.endpoint.counters.dropped_foreign_transport += 1;
        } else {
            self.endpoint.counters.dropped_unknown_qp += 1;
        }
    }
}
