//! How a queue pair is created and moved through its states.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::profile::Profile;
use crate::proto::{Access, CqId, Error, PortPair, SrqId, SurveyId, limits};
use crate::wire::{Csn, Fsn, Msn, Mtu, QpNum};

/// The state of a queue pair, as in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpState {
    /// New or reset. Tags are added in this state.
    Reset,
    /// Receives may be posted.
    Init,
    /// Ready to receive: it knows its peer and serves its requests.
    Rtr,
    /// Ready to send.
    Rts,
    /// All work is flushed. The only way out is [`Transition::Reset`].
    Error,
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reset => "RESET",
            Self::Init => "INIT",
            Self::Rtr => "RTR",
            Self::Rts => "RTS",
            Self::Error => "ERROR",
        })
    }
}

/// The first sequence numbers of one direction: the CSN in the high 16 bits, and the MSN in the low
/// (10.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(pub u32);

impl Psn {
    pub(crate) const fn msn(self) -> Msn {
        Msn(self.0 as u16)
    }

    pub(crate) const fn csn(self) -> Csn {
        Csn((self.0 >> 16) as u16)
    }
}

/// The queues of one tag (table 10.1).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TagAttr {
    /// Where send requests complete.
    pub send_cq: CqId,
    /// Where receives complete.
    pub recv_cq: CqId,
    /// The shared queue to take receives from, instead of a queue of its own.
    pub srq: Option<SrqId>,
    /// How many send requests may be outstanding.
    pub max_send_wr: usize,
    /// How many receives may be outstanding.
    pub max_recv_wr: usize,
    /// Whether every send request is signalled, whatever its flags.
    pub sq_sig_all: bool,
    /// Whether send requests may complete out of order (3.3.2).
    pub unordered_send: bool,
    /// Whether inbound messages may execute and complete out of order (3.3.2).
    pub unordered_recv: bool,
    /// Whether a read, write or atomic with a bad key, range or right fails alone, and the tag
    /// goes on. It is an extension, which both ends must set.
    #[doc(hidden)] // For the async layer.
    pub refuse_alone: bool,
}

impl TagAttr {
    /// Ordered queues of 256 requests each.
    pub const fn new(send_cq: CqId, recv_cq: CqId) -> Self {
        Self {
            send_cq,
            recv_cq,
            srq: None,
            max_send_wr: 256,
            max_recv_wr: 256,
            sq_sig_all: false,
            unordered_send: false,
            unordered_recv: false,
            refuse_alone: false,
        }
    }
}

/// What a queue pair must know about its peer to be ready to receive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RtrAttr {
    /// The peer's queue pair.
    pub dest_qp_num: QpNum,
    /// The ways to the peer; see [`Wiring::pairs`](crate::proto::Wiring::pairs).
    pub pairs: Vec<PortPair>,
    /// The MTU, which must be the peer's too.
    pub path_mtu: Mtu,
    /// The peer's `sq_psn`.
    pub rq_psn: Psn,
    /// The settings.
    pub profile: Arc<Profile>,
    /// The wait to ask for when no receive is posted, instead of the profile's.
    pub min_rnr_timer: Option<Duration>,
    /// Whether the peer is known to end plain sends with Send Last. Until that is known or seen,
    /// a send that exactly fills its receive is taken to end there (8.8.3).
    pub peer_sends_last: bool,
    /// Whether the peer is known to declare its padding, as this library does. Otherwise a send
    /// that is up to three bytes too long for its receive may pass for a padded one (5.2.5).
    pub peer_declares_padding: bool,
    /// Whether the later write's bytes win where inbound writes of a tag overlap, as in InfiniBand.
    /// Otherwise those of the packet that arrives last do (3.2).
    pub ordered_writes: bool,
    /// Whether to fail as an InfiniBand NIC does. A `timeout` of zero then means never. A peer that
    /// is not ready or is destroyed counts as one that does not answer. And a read or an atomic
    /// with a bad local key fails only as its response lands.
    #[doc(hidden)] // For the C library.
    pub infiniband_errors: bool,
    /// Whether to send echoes to a silent peer and fail if it is gone, even with nothing to send.
    pub keepalive: bool,
    /// Whether the last bytes of an inbound write are stored after the rest of it and, on an
    /// ordered queue, after all earlier messages of its tag. The protocol promises no such order,
    /// but some programs poll those bytes. They are the last eight, and the rest of any
    /// aligned word that those are part of.
    ///
    /// Those bytes are acknowledged on arrival, before they are stored. So they may be missing from
    /// a write that the peer reports as `CompleteFlushed`, or completes on an unordered send queue.
    /// And if the key is withdrawn while they wait, only this end fails.
    pub last_bytes_last: bool,
    /// The survey of these `pairs`, which then decides which are used and where they lead.
    #[doc(hidden)] // For the verbs.
    pub survey: Option<SurveyId>,
    /// For tests of wrap: where every flow starts, in both directions. The protocol has only zero.
    #[doc(hidden)]
    pub first_fsn: Fsn,
}

impl RtrAttr {
    /// A connection with PSN zero and no keepalive.
    pub fn new(
        dest_qp_num: QpNum,
        pairs: Vec<PortPair>,
        path_mtu: Mtu,
        profile: Arc<Profile>,
    ) -> Self {
        Self {
            dest_qp_num,
            pairs,
            path_mtu,
            rq_psn: Psn(0),
            profile,
            min_rnr_timer: None,
            peer_sends_last: false,
            peer_declares_padding: false,
            ordered_writes: false,
            infiniband_errors: false,
            keepalive: false,
            last_bytes_last: false,
            survey: None,
            first_fsn: Fsn(0),
        }
    }

    /// Checks it for a device with so many `ports`.
    pub(super) fn validate(&self, ports: u8) -> Result<(), Error> {
        self.profile.validate()?;
        check_pairs(&self.pairs, ports)
    }
}

/// Checks that `pairs` can lead from a device with so many `ports` to a peer.
pub(crate) fn check_pairs(pairs: &[PortPair], ports: u8) -> Result<(), Error> {
    limits::check("port pairs", pairs.len(), limits::MAX_PORT_PAIRS)?;
    let exists =
        |pair: &PortPair| pair.local < ports && usize::from(pair.remote) < limits::MAX_PORTS;
    if pairs.is_empty() {
        return Err(Error::Invalid("no plane of this device is wired to a plane of the peer"));
    }
    pairs.iter().all(exists).then_some(()).ok_or(Error::NotFound("port"))
}

/// What a queue pair needs to be ready to send.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RtsAttr {
    /// The first sequence numbers: the peer's `rq_psn`.
    pub sq_psn: Psn,
    /// With `retry_cnt`, how long to try without progress: 4.096 µs × 2^`timeout` ×
    /// (`retry_cnt` + 1), at least the profile's minimum. Zero leaves it to the profile (10.4).
    pub timeout: u8,
    /// See `timeout`. At most 7.
    pub retry_cnt: u8,
    /// How often a message that finds no receive is retried; 7 means for ever.
    pub rnr_retry: u8,
    /// How many reads and atomics may be outstanding. Later ones wait their turn.
    pub max_rd_atomic: u16,
}

impl RtsAttr {
    pub(super) fn attempts(&self) -> u32 {
        u32::from(self.retry_cnt) + 1
    }

    /// How long all attempts take, unless `timeout` is zero.
    pub(super) fn all_attempts(&self) -> Option<Duration> {
        let attempt = || Duration::from_nanos(4096 << self.timeout);
        (1..=31).contains(&self.timeout).then(|| attempt() * self.attempts())
    }

    /// How long to try without progress, unless that is left to the profile (10.4).
    pub(super) fn total_timeout(&self, profile: &Profile) -> Option<Duration> {
        Some(self.all_attempts()?.max(profile.limits.min_qp_timeout))
    }
}

impl Default for RtsAttr {
    fn default() -> Self {
        Self { sq_psn: Psn(0), timeout: 0, retry_cnt: 7, rnr_retry: 7, max_rd_atomic: 128 }
    }
}

/// A change of state, with what the new state needs. It moves all tags (10.6.3).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Transition {
    /// From RESET, with the remote operations to allow.
    Init(Access),
    /// From INIT.
    Rtr(RtrAttr),
    /// From RTR.
    Rts(RtsAttr),
    /// From any state. All work completes as flushed, which hands its buffers back.
    Error,
    /// From any state. Work that is still outstanding is dropped without completions.
    Reset,
}
