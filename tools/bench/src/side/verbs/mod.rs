//! metaroce, through its safe API and with its default settings.

mod idle;
mod stream;

use std::time::Duration;

use anyhow::{Context as _, Result};
use metaroce_verbs::stats::QpStats;
use metaroce_verbs::{
    Access, BytesMut, Context, Cq, DeviceConfig, Endpoint, Pd, Plane, Qp, QpInitAttr, RecvWr,
    SendWr, Wc, Wiring, limits,
};

pub(super) use self::stream::stream;
use super::{Partner, meter, stock};
use crate::sample::{Metric, Sample};
use crate::work::SMALL;

/// How long a side sleeps before it looks whether the other is still there.
const NAP: Duration = Duration::from_millis(20);

struct Device {
    context: Context,
    pd: Pd,
    cq: Cq,
}

impl Device {
    fn open(partner: &Partner) -> Result<Self> {
        let mut config = DeviceConfig::new(vec![Plane::from_addr(partner.addr.into())?]);
        if !partner.addr.is_loopback() {
            config.receive_buffer = stock::SOCKET_BUFFER;
        }
        let context = Context::open(config)?;
        let (pd, cq) = (context.alloc_pd(), context.create_cq(limits::MAX_CQ_DEPTH)?);
        Ok(Self { context, pd, cq })
    }

    /// `count` queue pairs, connected to as many of the partner's as `connect` would.
    fn connect(&self, partner: &mut Partner, count: usize, keepalive: bool) -> Result<Vec<Qp>> {
        // Few at a time, so that the endpoints add nothing to the memory that is measured.
        const GROUP: usize = 256;
        let mut qps = Vec::with_capacity(count);
        while qps.len() < count {
            let first = qps.len();
            for _ in first..count.min(first + GROUP) {
                qps.push(self.pd.create_qp(&QpInitAttr::new(&self.cq, &self.cq))?);
            }
            let ours = qps[first..].iter().map(|qp| qp.endpoint().to_bytes());
            for (qp, theirs) in qps[first..].iter().zip(partner.swap(Vec::from_iter(ours))?) {
                let theirs = Endpoint::from_bytes(&theirs)?;
                let mtu =
                    self.context.path_mtu(&self.context.port_pairs(&theirs, &Wiring::planes())?)?;
                let mut attr = qp.rtr_attr(&theirs, &Wiring::planes(), mtu)?;
                (attr.keepalive, attr.peer_sends_last) = (keepalive, true);
                qp.modify_to_init(Access::all())?;
                qp.modify_to_rtr(attr)?;
                qp.modify_to_rts(qp.rts_attr())?;
            }
        }
        partner.barrier()?;
        Ok(qps)
    }

    /// The next completion. Nothing if the partner is done first.
    fn wait(&self, partner: &Partner) -> Result<Option<Wc>> {
        loop {
            match self.cq.wait_timeout(NAP) {
                Some(wc) => return Ok(Some(wc.ok()?)),
                None if partner.is_done_now() => return Ok(None),
                None => {}
            }
        }
    }

    /// Like [`wait`](Self::wait), by polling.
    fn spin(&self, partner: &mut Partner) -> Result<Option<Wc>> {
        loop {
            match self.cq.poll() {
                Some(wc) => return Ok(Some(wc.ok()?)),
                None if partner.is_done() => return Ok(None),
                None => {}
            }
        }
    }
}

/// The sockets and threads of this process, and the flows that carried a real part of a queue
/// pair's data: at least a quarter of an even share.
pub(super) fn footprint(stats: &QpStats) -> Result<Sample> {
    let sent = || stats.flows.iter().map(|flow| flow.tally.delivered);
    let share = sent().sum::<u64>() / stats.flows.len().max(1) as u64;
    let flows = sent().filter(|&packets| packets > share / 4).count();
    Ok(meter::footprint()?.with(Metric::Flows, flows as f64))
}

pub(super) fn ping_pong(partner: &mut Partner) -> Result<Sample> {
    let device = Device::open(partner)?;
    let qp = device.connect(partner, 1, true)?.remove(0);
    // A receive is posted again after the reply has left, so another must be waiting.
    for _ in 0..16 {
        qp.post_recv(RecvWr::new(0, BytesMut::zeroed(SMALL)))?;
    }
    partner.barrier()?;
    let send = |last: Option<Wc>| {
        qp.post_send(SendWr::send(0, &[1; SMALL]).unsignaled())?;
        anyhow::Ok(last.map_or(Ok(()), |last| qp.post_recv(RecvWr::new(0, last.sg_list)))?)
    };
    if !partner.we_lead {
        while let Some(ping) = device.spin(partner)? {
            send(Some(ping))?;
        }
        return footprint(&qp.stats());
    }
    let mut pong = None;
    let sample = meter::latencies(partner, |partner| {
        send(pong.take())?;
        pong = Some(device.spin(partner)?.context("the other side has gone")?);
        Ok(())
    })?;
    let sample = sample.merge(footprint(&qp.stats())?);
    partner.part()?;
    Ok(sample)
}
