//! What both sides of a run have: a control queue pair, the queue pairs under load, and one
//! completion queue for all of them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use metaroce_verbs::{
    Access, BytesMut, Connection, Context, Psn, Qp, QpCap, QpInitAttr, QpNum, RecvWr, SendWr, Wc,
    WcStatus,
};
use serde::{Deserialize, Serialize};

use super::Fault;
use super::meter::REFRESH;
use super::workload::Workload;

/// The `wr_id` of control messages.
const CONTROL: u64 = u64::MAX;
/// Room for the longest control message, which lists every queue pair.
const CONTROL_ROOM: usize = 512 << 10;
/// The most completions taken at once.
const BATCH: usize = 256;
/// How long a peer whose device answers may move no data.
const STALL_LIMIT: Duration = Duration::from_secs(30);
/// How long a last message may take to be acknowledged.
const FAREWELL: Duration = Duration::from_secs(2);
const MAX_REASON: usize = 500;

/// The number and the first PSN of each queue pair.
pub(super) type Ends = Vec<(u32, u32)>;
pub(super) type Counts = BTreeMap<String, u64>;

/// A control message, sent as JSON. They come in this order, but `Abort` comes at any time.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Message {
    Start { qps: Ends },
    Ready { qps: Ends, region: [u8; 12] },
    Done { messages: u64 },
    Passed { counters: Counts },
    Abort(String),
}

pub(super) struct Session {
    pub(super) control: Connection,
    pub(super) qps: Vec<Qp>,
    pub(super) workload: Workload,
    /// The control message that has come and not been taken.
    inbox: Option<Message>,
    unacknowledged: usize,
    /// When the queue pairs were last seen to have moved packets, and how many by then.
    moved: (Instant, u64),
}

impl Session {
    /// Makes the queue pairs, in INIT.
    pub(super) fn new(control: Connection, workload: Workload) -> Result<Self, Fault> {
        control.qp.post_recv(RecvWr::new(CONTROL, BytesMut::zeroed(CONTROL_ROOM)))?;
        let mut attr = QpInitAttr::new(&control.cq, &control.cq);
        attr.cap = QpCap { max_send_wr: 2 * workload.depth, max_recv_wr: 2 * workload.depth };
        let create = |_| {
            let qp = control.pd.create_qp(&attr)?;
            qp.modify_to_init(Access::all()).map(|()| qp)
        };
        let qps = (0..workload.qps).map(create).collect::<Result<_, _>>()?;
        let moved = (Instant::now(), 0);
        Ok(Self { control, qps, workload, inbox: None, unacknowledged: 0, moved })
    }

    pub(super) fn ends(&self) -> Ends {
        self.qps.iter().map(Qp::endpoint).map(|end| (end.qp_num.0, end.psn.0)).collect()
    }

    /// Connects the queue pairs to `remote`, over the port pairs that set-up chose for control.
    pub(super) fn connect(&self, remote: &Ends) -> Result<(), Fault> {
        if remote.len() != self.qps.len() {
            return Err(Fault::Protocol);
        }
        for (qp, &(num, psn)) in self.qps.iter().zip(remote) {
            let mut attr = self.control.peer.rtr_attr(QpNum(num), Psn(psn));
            attr.keepalive = false;
            qp.modify_to_rtr(attr)?;
            qp.modify_to_rts(qp.rts_attr())?;
        }
        Ok(())
    }

    /// Fills `wcs` with the successful completions of the load, which are none after a control
    /// message or after [`REFRESH`] without any.
    pub(super) fn reap(&mut self, wcs: &mut Vec<Wc>) -> Result<(), Fault> {
        let cq = &self.control.cq;
        if cq.poll_cq(BATCH, wcs) == 0 {
            let Some(wc) = cq.wait_timeout(REFRESH) else { return self.check_progress() };
            wcs.push(wc);
            // An empty poll costs a system call, which a lone message should not wait for.
            if self.workload.depth > 1 {
                cq.poll_cq(BATCH, wcs);
            }
        }
        for wc in wcs.extract_if(.., |wc| wc.wr_id == CONTROL || wc.status != WcStatus::Success) {
            self.on_control(&wc.ok()?)?;
        }
        Ok(())
    }

    fn on_control(&mut self, wc: &Wc) -> Result<(), Fault> {
        if !wc.opcode.is_recv() {
            self.unacknowledged -= 1;
            return Ok(());
        }
        match serde_json::from_slice(wc.data().unwrap_or_default()) {
            Ok(Message::Abort(why)) => {
                let printable = why.chars().filter(|c| !c.is_control());
                Err(Fault::Reported(printable.take(MAX_REASON).collect()))
            }
            Ok(message) if self.inbox.is_none() => {
                self.inbox = Some(message);
                Ok(self
                    .control
                    .qp
                    .post_recv(RecvWr::new(CONTROL, BytesMut::zeroed(CONTROL_ROOM)))?)
            }
            _ => Err(Fault::Protocol),
        }
    }

    /// The transport notices a dead peer. This notices one that is alive and does nothing.
    fn check_progress(&mut self) -> Result<(), Fault> {
        if self.moved.0.elapsed() < STALL_LIMIT {
            return Ok(());
        }
        let counters = self.qps.iter().map(|qp| qp.stats().counters);
        let packets = counters.map(|c| c.packets_received + c.packets_sent - c.retransmits).sum();
        let (_, before) = std::mem::replace(&mut self.moved, (Instant::now(), packets));
        if packets == before { Err(Fault::Stalled) } else { Ok(()) }
    }

    pub(super) fn take_message(&mut self) -> Option<Message> {
        self.inbox.take()
    }

    /// Waits for a control message, while there is no load.
    pub(super) fn receive(&mut self) -> Result<Message, Fault> {
        let mut wcs = Vec::new();
        loop {
            match self.inbox.take() {
                _ if !wcs.is_empty() => return Err(Fault::Protocol),
                Some(message) => return Ok(message),
                None => self.reap(&mut wcs)?,
            }
        }
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<(), Fault> {
        let json = serde_json::to_vec(message).expect("a message is plain data");
        self.control.qp.post_send(SendWr::send(CONTROL, json))?;
        self.unacknowledged += 1;
        Ok(())
    }

    /// Sends a last message, and gives it time to arrive. The run's result no longer depends on it.
    pub(super) fn close(&mut self, message: &Message) {
        let deadline = Instant::now() + FAREWELL;
        let posted = self.send(message).is_ok();
        while posted
            && self.unacknowledged > 0
            && let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Some(wc) = self.control.cq.wait_timeout(left)
        {
            self.unacknowledged -= usize::from(wc.wr_id == CONTROL && !wc.opcode.is_recv());
        }
    }

    /// Tells the peer why the run ends, unless the peer was the one to say so.
    pub(super) fn abort(&mut self, fault: &Fault) {
        if !matches!(fault, Fault::Reported(_)) {
            self.close(&Message::Abort(fault.to_string()));
        }
    }
}

/// A device's engine and socket counters, less what they were at `start`.
pub(super) fn counts_since(context: &Context, start: &Counts) -> Counts {
    let counts = context.stats().counters.iter().chain(context.socket_counters().iter());
    let counts = counts.chain(context.psp_counters().iter());
    let since = |name, count: u64| count.saturating_sub(start.get(name).copied().unwrap_or(0));
    counts.map(|(name, count)| (name.to_owned(), since(name, count))).collect()
}
