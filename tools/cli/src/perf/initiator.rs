//! The client's loop: keeps requests posted, times them, and checks what they bring back.

use std::time::Duration;

use metaroce_verbs::{Access, Bytes, BytesMut, Mr, RecvWr, RemoteAddr, SendWr, Wc};

use super::Fault;
use super::meter::Meter;
use super::pattern::{Pattern, Tickets};
use super::session::Session;
use super::workload::{MAX_QPS, Mode, Op, Workload};

/// A `wr_id` holds the queue pair in these bits and the time of the post above them, which
/// wraps after three days.
const QP_BITS: u32 = 15;
const _: () = assert!(MAX_QPS < 1 << QP_BITS, "no `wr_id` may be that of control messages");

/// The requests of one queue pair, counted.
#[derive(Clone, Copy, Default)]
struct Lane {
    posted: u64,
    completed: u64,
}

pub(super) struct Initiator<'a> {
    session: &'a mut Session,
    workload: Workload,
    remote: RemoteAddr,
    /// What every message carries, and where every answer lands, if they have no patterns.
    payload: Bytes,
    sink: Mr,
    /// The buffers of messages with patterns, between uses.
    spare: Vec<BytesMut>,
    tickets: Tickets,
    lanes: Vec<Lane>,
    posted: u64,
    /// The completions that are still to come.
    outstanding: usize,
    /// Requests that wait to be posted together, all on `batch_qp`.
    batch: Vec<SendWr>,
    batch_qp: usize,
}

impl<'a> Initiator<'a> {
    pub(super) fn new(session: &'a mut Session, remote: RemoteAddr) -> Result<Self, Fault> {
        let workload = session.workload;
        let room = |needed: bool| {
            BytesMut::zeroed(if needed && !workload.verify { workload.size } else { 0 })
        };
        let mut payload = room(matches!(workload.op, Op::Send | Op::Write));
        // Untouched pages would all be the kernel's one page of zeros, which flatters the cache.
        Pattern { qp: 0, number: 0 }.fill(&mut payload);
        let sink = room(workload.op == Op::Read || workload.is_ping_pong());
        Ok(Self {
            sink: session.control.pd.reg_mr(sink, Access::LOCAL_WRITE)?,
            session,
            workload,
            remote,
            payload: payload.freeze(),
            spare: Vec::new(),
            tickets: Tickets::default(),
            lanes: vec![Lane::default(); workload.qps],
            posted: 0,
            outstanding: 0,
            batch: Vec::new(),
            batch_qp: 0,
        })
    }

    /// Posts for `duration`, then waits for what is outstanding.
    pub(super) fn run(&mut self, duration: Duration, meter: &mut Meter) -> Result<(), Fault> {
        let Workload { mode, qps, depth, .. } = self.workload;
        let (end, mut wcs) = (duration.as_nanos() as u64, Vec::new());
        for qp in 0..if mode == Mode::Bw { qps } else { 1 } {
            let now = meter.now();
            (0..depth).try_for_each(|_| self.prepare(qp, now))?;
        }
        while self.outstanding > 0 {
            self.flush()?;
            self.session.reap(&mut wcs)?;
            // One reading of the clock serves the whole batch.
            let (now, mut messages) = (meter.now(), 0);
            for wc in wcs.drain(..) {
                let qp = (wc.wr_id % (1 << QP_BITS)) as usize;
                let took = Self::wr_id(qp, now).wrapping_sub(wc.wr_id) >> QP_BITS;
                if self.complete(qp, wc)? {
                    meter.latency.saturating_record(took);
                    messages += 1;
                }
                if mode == Mode::Bw && now < end {
                    self.prepare(qp, now)?;
                }
            }
            meter.advance(now, messages);
            if self.outstanding == 0 && now < end {
                self.prepare(self.posted as usize % qps, meter.now())?;
            }
        }
        Ok(())
    }

    fn wr_id(qp: usize, now: u64) -> u64 {
        now << QP_BITS | qp as u64
    }

    /// Adds the next request of `qp` to the batch.
    fn prepare(&mut self, qp: usize, now: u64) -> Result<(), Fault> {
        if qp != self.batch_qp {
            self.flush()?;
            self.batch_qp = qp;
        }
        let id = Self::wr_id(qp, now);
        if self.workload.is_ping_pong() {
            let receive = match self.workload.verify {
                true => RecvWr::new(id, self.buffer()),
                false => RecvWr::new(id, self.sink.sge(..)),
            };
            self.session.qps[qp].post_recv(receive)?;
            self.outstanding += 1;
        }
        let request = match self.workload.op {
            Op::FetchAdd => SendWr::fetch_add(id, self.remote, 1),
            _ if self.workload.verify || self.workload.is_empty_write() => self.patterned(id, qp),
            Op::Send => SendWr::send(id, self.payload.clone()),
            Op::Write => SendWr::write(id, self.payload.clone(), self.remote),
            Op::Read => SendWr::read(id, self.sink.sge(..), self.remote),
        };
        self.batch.push(request);
        self.lanes[qp].posted += 1;
        self.posted += 1;
        self.outstanding += 1;
        Ok(())
    }

    /// A request whose immediate tells the server to check its slot, or to fill it anew.
    fn patterned(&mut self, id: u64, qp: usize) -> SendWr {
        let (mut buffer, number) = (self.buffer(), self.lanes[qp].posted);
        let slot = self.remote.offset(self.workload.slot(Pattern { qp, number }).start);
        if self.workload.op == Op::Read {
            return SendWr::read_with_imm(id, buffer, slot, number as u32);
        }
        Pattern { qp, number }.fill(&mut buffer);
        match self.workload.op {
            Op::Write => SendWr::write_with_imm(id, buffer, slot, number as u32),
            _ => SendWr::send(id, buffer),
        }
    }

    fn buffer(&mut self) -> BytesMut {
        self.spare.pop().unwrap_or_else(|| BytesMut::zeroed(self.workload.size))
    }

    fn flush(&mut self) -> Result<(), Fault> {
        if !self.batch.is_empty() {
            self.session.qps[self.batch_qp].post_send_batch(&mut self.batch)?;
        }
        Ok(())
    }

    /// Takes one completion, and says whether it ends a message. In a ping-pong only the answer
    /// does, and the completion of our own send does not.
    fn complete(&mut self, qp: usize, wc: Wc) -> Result<bool, Fault> {
        self.outstanding -= 1;
        let is_pong = wc.opcode.is_recv();
        let ends_message = is_pong || !self.workload.is_ping_pong();
        if self.workload.verify {
            if self.workload.op == Op::FetchAdd {
                self.tickets.take(wc.atomic_value.ok_or(Fault::Protocol)?, self.posted)?;
            } else if is_pong || self.workload.op == Op::Read {
                let pattern = Pattern { qp, number: self.lanes[qp].completed };
                pattern.check(wc.data().unwrap_or_default(), self.workload.size)?;
            }
            self.lanes[qp].completed += u64::from(ends_message);
            self.spare.extend(wc.sg_list.into_buffer());
        }
        Ok(ends_message)
    }
}
