//! Writes, sends or reads, as fast as they go.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use metaroce_verbs::{Access, Mr, Qp, RecvWr, RemoteAddr, SendWr, Sge};

use super::{Device, footprint, idle};
use crate::sample::{Metric, Sample};
use crate::side::meter::{self, Stopwatch};
use crate::side::{Partner, region};
use crate::work::{MIB, Op, SMALL, Stream};

/// The bytes of large messages that are posted ahead, over all queue pairs; each has at least one.
const AHEAD: usize = 8 * MIB;
/// Small messages are posted this many at a time, and only the last is signalled.
const BATCH: usize = 128;
const BATCHES_AHEAD: usize = 8;

struct Run<'a> {
    stream: Stream,
    device: &'a Device,
    qps: &'a [Qp],
    mr: &'a Mr,
    remote: RemoteAddr,
    /// The bytes of a small message, which are posted inline.
    inline: &'a [u8],
    /// How many messages or receives have been posted.
    posted: usize,
    batch: Vec<SendWr>,
}

pub(in crate::side) fn stream(partner: &mut Partner, stream: Stream) -> Result<Sample> {
    let device = &Device::open(partner)?;
    let (_idle_qps, idle) = idle::connect(device, partner, stream)?;
    let is_source = partner.we_lead != (stream.op == Op::Read);
    let mr = &device.pd.reg_mr(region::new(stream.region, is_source), Access::all())?;
    let remote = RemoteAddr::from_bytes(&partner.swap(mr.remote().to_bytes())?);
    let qps = &device.connect(partner, stream.qps, stream.keepalive)?;
    let (remote, inline) = (remote.context("no remote address")?, &region::new(SMALL, true));
    let mut run = Run { stream, device, qps, mr, remote, inline, posted: 0, batch: Vec::new() };

    let sample = if partner.we_lead { run.lead(partner) } else { run.follow(partner) }?;
    let sample = sample.merge(idle).merge(footprint(&qps[0].stats())?);
    if partner.we_lead {
        partner.part()?;
    }
    let mut bytes = vec![0; stream.region];
    mr.read(0, &mut bytes)?;
    region::verify(&bytes)?;
    Ok(sample)
}

impl Run<'_> {
    fn lead(&mut self, partner: &mut Partner) -> Result<Sample> {
        let Stream { size, region, .. } = self.stream;
        self.pump(partner, partner.warm_up(), region / size)?;
        let (allocations, stopwatch) = (self.allocations(), Stopwatch::start(partner)?);
        let messages = self.pump(partner, partner.duration, 0)?;
        let sample = stopwatch.rate(partner, messages as f64, size)?;
        Ok(sample.with(Metric::AllocationsPerPacket, allocations()))
    }

    /// It does not know when the warm-up ends, so its count of allocations includes that.
    fn follow(&mut self, partner: &mut Partner) -> Result<Sample> {
        let receives = if self.stream.op == Op::Send { 2 * self.depth() } else { 0 };
        (0..self.qps.len() * receives).try_for_each(|i| self.post_receive(i % self.qps.len()))?;
        let allocations = self.allocations();
        while let Some(wc) = self.device.wait(partner)? {
            self.post_receive(wc.wr_id as usize)?;
        }
        Ok(Sample::default().with(Metric::AllocationsPerPacket, allocations()))
    }

    /// Keeps every queue pair busy for `time` and `least` messages, and then waits for the rest.
    /// Returns how many messages that was.
    fn pump(&mut self, partner: &Partner, time: Duration, least: usize) -> Result<usize> {
        let (start, first) = (Instant::now(), self.posted);
        let mut outstanding = self.qps.len() * self.depth();
        (0..outstanding).try_for_each(|index| self.post(index % self.qps.len()))?;
        while outstanding > 0 {
            let wc = self.device.wait(partner)?.context("the other side has gone")?;
            if self.posted - first < least || start.elapsed() < time {
                self.post(wc.wr_id as usize)?;
            } else {
                outstanding -= 1;
            }
        }
        Ok(self.posted - first)
    }

    /// How many signalled requests each queue pair has outstanding.
    fn depth(&self) -> usize {
        match self.stream.size {
            SMALL => BATCHES_AHEAD,
            size => (AHEAD / size).div_ceil(self.qps.len()),
        }
    }

    /// Where in the regions the next message goes.
    fn next_offset(&mut self) -> usize {
        self.posted += 1;
        (self.posted - 1) * self.stream.size % self.stream.region
    }

    fn request(&mut self, qp: usize) -> SendWr {
        let (id, offset) = (qp as u64, self.next_offset());
        let local = match self.stream.size {
            SMALL => Sge::inline(self.inline),
            size => self.mr.sge(offset..offset + size),
        };
        match self.stream.op {
            Op::Write => SendWr::write(id, local, self.remote.offset(offset)),
            Op::Send => SendWr::send(id, local),
            Op::Read => SendWr::read(id, local, self.remote.offset(offset)),
        }
    }

    /// Posts one signalled request, and before a small one the rest of its batch.
    fn post(&mut self, qp: usize) -> Result<()> {
        for left in (0..if self.stream.size == SMALL { BATCH } else { 1 }).rev() {
            let request = self.request(qp);
            self.batch.push(if left == 0 { request } else { request.unsignaled() });
        }
        Ok(self.qps[qp].post_send_batch(&mut self.batch)?)
    }

    fn post_receive(&mut self, qp: usize) -> Result<()> {
        let offset = self.next_offset();
        let room = self.mr.sge(offset..offset + self.stream.size);
        Ok(self.qps[qp].post_recv(RecvWr::new(qp as u64, room))?)
    }

    /// A function that gives this process's allocations for each data packet, from now on.
    fn allocations(&self) -> impl FnOnce() -> f64 + use<> {
        let context = self.device.context.clone();
        let packets = move || {
            let counters = context.stats().counters;
            counters.packets_sent + counters.packets_received
        };
        let before = (packets(), meter::allocations());
        move || (meter::allocations() - before.1) as f64 / (packets() - before.0) as f64
    }
}
