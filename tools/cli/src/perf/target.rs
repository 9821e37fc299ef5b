//! The server's side of one run: keeps receives posted, answers pings, and checks what arrives.
//!
//! For plain writes, reads and atomics it only waits for the client's last message, and the wait
//! drives the device.

use std::time::Duration;

use metaroce_verbs::{Access, BytesMut, Lease, Mr, RecvWr, SendWr, Sge, Wc};

use super::Fault;
use super::pattern::Pattern;
use super::session::{Counts, Message, Session, counts_since};
use super::workload::{ATOMIC_SIZE, Op, Workload};

/// Only a client that writes out of turn keeps a slot busy.
const LEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves the run with `memory` as its region, and returns how many messages it had.
pub(super) fn serve(session: &mut Session, memory: BytesMut) -> Result<u64, Fault> {
    let Message::Start { qps } = session.receive()? else { return Err(Fault::Protocol) };
    session.connect(&qps)?;
    let mut target = Target::new(session, memory)?;
    let start = counts_since(target.session.control.context(), &Counts::new());
    let region = target.region.remote().to_bytes();
    target.session.send(&Message::Ready { qps: target.session.ends(), region })?;
    let messages = target.run()?;
    let counters = counts_since(session.control.context(), &start);
    session.close(&Message::Passed { counters });
    Ok(messages)
}

struct Target<'a> {
    session: &'a mut Session,
    workload: Workload,
    region: Mr,
    /// How many receives each queue pair has had posted.
    posted: Vec<u64>,
    received: u64,
    /// Receives that wait to be posted together, all on `batch_qp`.
    batch: Vec<RecvWr>,
    batch_qp: usize,
}

impl<'a> Target<'a> {
    fn new(session: &'a mut Session, mut memory: BytesMut) -> Result<Self, Fault> {
        let workload = session.workload;
        if workload.op == Op::Read && !workload.verify {
            Pattern { qp: 0, number: 0 }.fill(&mut memory);
        }
        let region = session.control.pd.reg_mr(memory, Access::all())?;
        let posted = vec![0; workload.qps];
        let mut target =
            Self { session, workload, region, posted, received: 0, batch: Vec::new(), batch_qp: 0 };
        for qp in 0..workload.qps {
            (0..workload.receives()).try_for_each(|_| target.replenish(qp))?;
        }
        target.flush()?;
        Ok(target)
    }

    fn run(&mut self) -> Result<u64, Fault> {
        let (mut wcs, mut total) = (Vec::new(), None);
        let messages = loop {
            self.session.reap(&mut wcs)?;
            wcs.drain(..).try_for_each(|wc| self.complete(&wc))?;
            self.flush()?;
            match self.session.take_message() {
                Some(Message::Done { messages }) if total.is_none() => total = Some(messages),
                Some(_) => return Err(Fault::Protocol),
                None => {}
            }
            // A read completes here only when its response is acknowledged, perhaps after `Done`.
            if let Some(messages) = total
                && (self.received >= messages || self.workload.receives() == 0)
            {
                break messages;
            }
        };
        let seen = match self.workload.op {
            Op::FetchAdd => {
                let mut counter = [0; ATOMIC_SIZE];
                self.region.read(0, &mut counter)?;
                u64::from_ne_bytes(counter)
            }
            _ if self.workload.receives() == 0 => messages,
            _ => self.received,
        };
        if seen != messages {
            return Err(Fault::Mismatch(format!("{messages} messages were counted as {seen}")));
        }
        Ok(messages)
    }

    /// A `wr_id` numbers the messages of all queue pairs in turn.
    fn wr_id(&self, message: Pattern) -> u64 {
        message.number * self.workload.qps as u64 + message.qp as u64
    }

    fn complete(&mut self, wc: &Wc) -> Result<(), Fault> {
        let qps = self.workload.qps as u64;
        let message = Pattern { qp: (wc.wr_id % qps) as usize, number: wc.wr_id / qps };
        if wc.opcode.is_recv() {
            self.received += 1;
            if self.workload.verify && self.workload.op != Op::Read {
                let slot = self.lease(message)?;
                message.check(&slot[..wc.byte_len.min(slot.len())], self.workload.size)?;
            }
            if self.workload.is_ping_pong() {
                // The answer is the message itself, so its slot is free when the answer completes.
                let answer = SendWr::send(wc.wr_id, self.sge(message));
                return Ok(self.session.qps[message.qp].post_send(answer)?);
            }
        }
        self.replenish(message.qp)
    }

    /// Makes a slot ready for the next message of `qp`, and adds its receive to the batch.
    fn replenish(&mut self, qp: usize) -> Result<(), Fault> {
        if qp != self.batch_qp {
            self.flush()?;
            self.batch_qp = qp;
        }
        let message = Pattern { qp, number: self.posted[qp] };
        self.posted[qp] += 1;
        if self.workload.op == Op::Read {
            message.fill(&mut self.lease(message)?);
        }
        self.batch.push(match self.workload.op {
            Op::Send => RecvWr::new(self.wr_id(message), self.sge(message)),
            _ => RecvWr::empty(self.wr_id(message)),
        });
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Fault> {
        if !self.batch.is_empty() {
            self.session.qps[self.batch_qp].post_recv_batch(&mut self.batch)?;
        }
        Ok(())
    }

    fn sge(&self, message: Pattern) -> Sge {
        self.region.sge(self.workload.slot(message))
    }

    fn lease(&self, message: Pattern) -> Result<Lease<'_>, Fault> {
        Ok(self.region.lease(self.workload.slot(message), LEASE_TIMEOUT)?)
    }
}
