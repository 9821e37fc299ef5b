//! A queue pair: where tags, flows, windows and port pairs meet.
//!
//! Each file is one task: `state` changes state and `failure` ends tags. `receive` takes data and
//! `acknowledge` answers it. `choose` picks a flow, `steering` its path, `turn_size` and `plan` its
//! packets, and `transmit` sends them; `feedback` takes the answers and `congestion` learns from
//! them. `timers` acts on silence, `patience` says how soon, `control` handles RNR-Cancel and echo,
//! and `siblings` deals with the other queue pairs that have the same peer.

mod acknowledge;
mod attr;
mod choose;
mod congestion;
mod control;
mod failure;
mod feedback;
mod lives;
mod patience;
mod plan;
mod receive;
mod sender;
mod siblings;
mod state;
mod steering;
mod timers;
mod transmit;
mod turn_size;
mod watchdog;

use std::sync::Arc;

pub use attr::{Psn, QpState, RtrAttr, RtsAttr, TagAttr, Transition};
pub(crate) use control::answer_echo;
pub(crate) use plan::Turn;
pub(crate) use receive::nak;

use self::acknowledge::Receiver;
use self::lives::PastLives;
use self::sender::Sender;
use self::siblings::Membership;
use self::watchdog::Watchdog;
use super::host::Host;
use super::message::{Tags, Terms};
use super::trickle::Trickle;
use super::{Controller, Counters, Error, PdId, PostError, QpStats, RecvWr, SendWr, Time};
use crate::profile::Profile;
use crate::wire::{Body, FlowId, Header, QpNum, Tag};

#[derive(Debug)]
pub(crate) struct Qp {
    num: QpNum,
    pd: PdId,
    state: QpState,
    /// The peer's queue pair, from RTR until the next reset.
    peer: Option<QpNum>,
    profile: Arc<Profile>,
    terms: Terms,
    tags: Tags,
    sender: Sender,
    receiver: Receiver,
    watchdog: Watchdog,
    membership: Option<Membership>,
    past: PastLives,
    /// When it was connected, and how many echoes it had sent by then.
    born: (Time, u64),
    /// Paces the answers to its peer's echoes, which may be asked for from any address.
    echoes: Trickle,
    /// The application's controller, which outlives a reset.
    pub controller: Option<Box<dyn Controller>>,
    pub counters: Counters,
    /// Whether a peer was told to wait until this queue pair is ready.
    pub owes_cancel: bool,
    /// Once it is destroyed: the latest time until which it answers retransmissions.
    gone_by: Option<Time>,
    /// Its entry in the host's timers.
    timer: Option<Time>,
    /// Whether it is in the host's line of senders.
    sending: bool,
}

impl Qp {
    pub(crate) fn new(num: QpNum, pd: PdId, profile: Arc<Profile>) -> Self {
        Self {
            num,
            pd,
            state: QpState::Reset,
            peer: None,
            terms: Terms::default(),
            tags: Tags::default(),
            sender: Sender::unconnected(&profile),
            receiver: Receiver::default(),
            watchdog: Watchdog::default(),
            membership: None,
            past: PastLives::default(),
            born: (Time::ZERO, 0),
            echoes: Trickle::default(),
            controller: None,
            counters: Counters::default(),
            owes_cancel: false,
            gone_by: None,
            timer: None,
            sending: false,
            profile,
        }
    }

    pub(crate) fn state(&self) -> QpState {
        self.state
    }

    pub(crate) fn peer(&self) -> Option<QpNum> {
        self.peer
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Whether it is destroyed and only lingers.
    pub(crate) fn is_destroyed(&self) -> bool {
        self.gone_by.is_some()
    }

    /// The state as the handle of `tag` sees it.
    pub(crate) fn tag_state(&self, tag: Tag) -> Option<QpState> {
        Some(if self.tags.get(tag)?.failed { QpState::Error } else { self.state })
    }

    #[inline]
    pub(crate) fn post_send(
        &mut self,
        host: &mut Host,
        tag: Tag,
        wr: SendWr,
    ) -> Result<(), PostError<SendWr>> {
        let Some(queues) = self.tags.get_mut(tag).filter(|queues| !queues.destroyed) else {
            return Err(PostError::new(Error::NotFound("tag"), wr));
        };
        if !matches!(self.state, QpState::Rts | QpState::Error) {
            return Err(PostError::new(
                Error::State { action: "post a send", state: self.state },
                wr,
            ));
        }
        queues.post_send(wr, self.terms.mtu, &mut host.stores)?;
        self.review(host, tag);
        self.watch(host);
        Ok(())
    }

    pub(crate) fn post_recv(
        &mut self,
        host: &mut Host,
        tag: Tag,
        wr: RecvWr,
    ) -> Result<(), PostError<RecvWr>> {
        let Some(queues) = self.tags.get_mut(tag).filter(|queues| !queues.destroyed) else {
            return Err(PostError::new(Error::NotFound("tag"), wr));
        };
        if self.state == QpState::Reset {
            return Err(PostError::new(
                Error::State { action: "post a receive", state: self.state },
                wr,
            ));
        }
        if queues.post_recv(wr, &mut host.stores)? {
            self.send_cancel(host, tag);
        }
        Ok(())
    }

    /// A header from us to the peer.
    fn header(&self, flow: FlowId, body: Body) -> Header {
        Header { flow, dst_qp: self.peer.unwrap_or_default(), src_qp: self.num, body }
    }

    /// Joins the line of senders if there may be anything to send.
    fn schedule(&mut self, host: &mut Host) {
        if self.tags.any_in_line() || !self.sender.repairing.is_empty() {
            self.get_in_line(host);
        }
        self.report_load(host);
    }

    fn get_in_line(&mut self, host: &mut Host) {
        if !std::mem::replace(&mut self.sending, true) {
            host.sending.push_back(self.num);
        }
    }

    pub(crate) fn stats(&self, host: &Host) -> QpStats {
        let sender = &self.sender;
        QpStats {
            state: self.state,
            dest_qp_num: self.peer,
            mtu: self.terms.mtu,
            failed_tags: self
                .tags
                .iter()
                .filter(|queues| queues.failed)
                .map(|queues| queues.tag())
                .collect(),
            counters: self.counters.clone(),
            fast_start: sender.fast_start.is_some(),
            qwnd: sender.windows.qwnd(),
            qwnd_max: sender.windows.cap(),
            target_gbps: sender.target_gbps,
            srtt: sender.rtt.map(|rtt| rtt.smoothed()),
            min_rtt: sender.rtt.map(|rtt| rtt.least()),
            flows: sender.flow_stats(),
            pairs: sender.pairs.stats(host.ports.ready()),
        }
    }
}
