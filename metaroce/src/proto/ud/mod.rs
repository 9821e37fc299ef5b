//! Unreliable datagram queue pairs: an extension, which `docs/verbs.md` describes.

mod grh;
mod receive;
mod send;

use std::collections::VecDeque;

pub use grh::Grh;
pub use send::{Ah, UdTarget};

use self::send::Outgoing;
use super::agenda::Ticket;
use super::host::Host;
use super::message::{Owner, Receive, Stores};
use super::{Error, Event, PdId, QpState, SrqId, TagAttr, WcStatus};
use crate::wire::{Mtu, QKey, QpNum, Tag};

#[derive(Debug)]
pub(crate) struct UdQp {
    pub state: QpState,
    pub qkey: QKey,
    mtu: Mtu,
    sq_sig_all: bool,
    sq: Owner,
    rq: Owner,
    srq: Option<SrqId>,
    sends: VecDeque<Outgoing>,
    receives: VecDeque<Receive>,
    /// One source port, and so one path, for all that it sends: order is likely, if not promised.
    entropy: u16,
    /// Whether the agenda has it in line to send.
    ticket: Ticket,
}

impl UdQp {
    pub(crate) fn new(host: &mut Host, qp: QpNum, pd: PdId, attr: TagAttr, mtu: Mtu) -> Self {
        let owner = |cq, depth| Owner {
            qp,
            tag: Tag(0),
            pd,
            cq: Some(cq),
            depth,
            ordered: true,
            refuses_alone: false,
        };
        Self {
            state: QpState::Reset,
            qkey: QKey::default(),
            mtu,
            sq_sig_all: attr.sq_sig_all,
            sq: owner(attr.send_cq, attr.max_send_wr),
            rq: owner(attr.recv_cq, attr.max_recv_wr),
            srq: attr.srq,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            entropy: host.ports.draw_entropy(|_| false),
            ticket: Ticket::default(),
        }
    }

    pub(crate) fn modify(&mut self, stores: &mut Stores, to: QpState) -> Result<(), Error> {
        use QpState::{Error as Failed, Init, Reset, Rtr, Rts};
        match (self.state, to) {
            (Reset | Init, Init) | (Init, Rtr) | (Rtr | Rts, Rts) => {}
            (_, Failed) => self.flush(stores),
            (_, Reset) => {
                // With no completion queues, the work is dropped unreported.
                let cqs = (self.sq.cq.take(), self.rq.cq.take());
                self.flush(stores);
                (self.sq.cq, self.rq.cq) = cqs;
            }
            (state, Init) => return Err(Error::State { action: "move to INIT", state }),
            (state, Rtr) => return Err(Error::State { action: "move to RTR", state }),
            (state, Rts) => return Err(Error::State { action: "move to RTS", state }),
        }
        self.state = to;
        Ok(())
    }

    /// Goes into error because of a fault on our own side. No packet alone can cause this.
    pub(crate) fn fail(&mut self, stores: &mut Stores, status: WcStatus) {
        if std::mem::replace(&mut self.state, QpState::Error) != QpState::Error {
            tracing::warn!(qp = %self.sq.qp, "datagram queue pair is in error: {status}");
            stores.events.push(Event::QpFatal { qp_num: self.sq.qp, status });
            self.flush(stores);
        }
    }

    fn flush(&mut self, stores: &mut Stores) {
        while let Some(send) = self.sends.pop_front() {
            send.complete(WcStatus::WrFlushErr, &self.sq, stores);
        }
        while let Some(receive) = self.receives.pop_front() {
            receive.complete(WcStatus::WrFlushErr, &self.rq, stores, |_| {});
        }
    }
}
