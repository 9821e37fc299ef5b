//! The two kinds of queue pair, and what they do alike.

use std::sync::Arc;

use metaroce_verbs::{
    self as verbs, PostError, QpNum, QpState, RecvWr, SendWr, Tag, UdQp, UdTarget,
};

use crate::abi::*;

const STATES: [(u32, QpState); 4] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::Rtr),
    (IBV_QPS_RTS, QpState::Rts),
];

/// The state that verbs numbers `code`.
pub(super) fn state_of(code: u32) -> QpState {
    STATES.iter().find(|(known, _)| *known == code).map_or(QpState::Error, |(_, state)| *state)
}

pub(super) enum Transport {
    Connected(Arc<verbs::Qp>),
    Datagram(UdQp),
}

impl Transport {
    pub(super) fn name(&self) -> (QpNum, Tag) {
        match self {
            Self::Connected(qp) => (qp.qp_num(), qp.tag()),
            Self::Datagram(qp) => (qp.qp_num(), Tag(0)),
        }
    }

    pub(super) fn is_ud(&self) -> bool {
        matches!(self, Self::Datagram(_))
    }

    /// The state, as verbs numbers it.
    pub(super) fn state(&self) -> u32 {
        let state = match self {
            Self::Connected(qp) => qp.state(),
            Self::Datagram(qp) => qp.state(),
        };
        STATES.iter().find(|(_, known)| *known == state).map_or(IBV_QPS_ERR, |(code, _)| *code)
    }

    /// Posts `batch`, whose datagrams go to `targets`. A refusal leaves the later requests there.
    pub(super) fn post_sends(
        &self,
        batch: &mut Vec<SendWr>,
        targets: &[UdTarget],
    ) -> Result<(), PostError<SendWr>> {
        match self {
            Self::Connected(qp) => qp.post_send_batch(batch),
            Self::Datagram(qp) => qp.post_send_batch(batch, |place| targets[place]),
        }
    }

    pub(super) fn post_recv(&self, wr: RecvWr) -> Result<(), PostError<RecvWr>> {
        match self {
            Self::Connected(qp) => qp.post_recv(wr),
            Self::Datagram(qp) => qp.post_recv(wr),
        }
    }
}
