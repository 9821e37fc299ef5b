//! Taking datagrams. One that cannot be taken is counted, and never answered.

use super::{Grh, UdQp};
use crate::proto::message::{Receive, Stores};
use crate::proto::{Counters, Error, PostError, QpState, RecvWr, WcStatus};
use crate::wire::{Datagram, Packet};

impl UdQp {
    pub(crate) fn post_recv(
        &mut self,
        stores: &mut Stores,
        wr: RecvWr,
    ) -> Result<(), PostError<RecvWr>> {
        if self.srq.is_some() {
            return Err(PostError::new(Error::SHARED_RECEIVES, wr));
        }
        if self.state == QpState::Reset {
            let error = Error::State { action: "post a receive", state: self.state };
            return Err(PostError::new(error, wr));
        }
        let (pd, depth) = (self.rq.pd, self.rq.depth);
        let receive = Receive::new(wr, pd, self.receives.len(), depth, &mut stores.regions)?;
        self.receives.push_back(receive);
        if self.state == QpState::Error {
            self.flush(stores);
        }
        Ok(())
    }

    pub(crate) fn on_datagram(
        &mut self,
        stores: &mut Stores,
        counters: &mut Counters,
        (grh, dscp): (Grh, u8),
        Packet { header, payload }: &Packet<'_>,
        datagram: &Datagram,
    ) {
        if !matches!(self.state, QpState::Rtr | QpState::Rts) {
            return counters.dropped_qp_not_ready += 1;
        }
        if datagram.qkey != self.qkey {
            return counters.dropped_datagram_bad_qkey += 1;
        }
        let receives = match self.srq.and_then(|srq| stores.srqs.get_mut(srq)) {
            Some(shared) => &mut shared.receives,
            None => &mut self.receives,
        };
        let Some(mut receive) = receives.pop_front() else {
            return counters.dropped_datagram_no_receive += 1;
        };
        let len = Grh::LEN + payload.len();
        if len > receive.capacity {
            // The queue pair goes on, or one careless sender would cut off all the others.
            counters.dropped_datagram_too_long += 1;
            return receive.complete(WcStatus::LocLenErr, &self.rq, stores, |_| {});
        }
        let over_ipv6 = grh.source.is_ipv6();
        let (grh, regions) =
            (grh.to_bytes(header.packet_len(payload.len()), dscp), &mut stores.regions);
        if !(receive.scatter(regions, 0, &grh[..]) && receive.scatter(regions, Grh::LEN, *payload))
        {
            receive.complete(WcStatus::LocProtErr, &self.rq, stores, |_| {});
            return self.fail(stores, WcStatus::LocProtErr);
        }
        counters.datagrams_received += 1;
        counters.datagram_bytes_received += payload.len() as u64;
        receive.complete(WcStatus::Success, &self.rq, stores, |wc| {
            (wc.byte_len, wc.imm_data, wc.src_qp) = (len, datagram.imm, Some(header.src_qp));
            wc.over_ipv6 = over_ipv6;
        });
    }
}
