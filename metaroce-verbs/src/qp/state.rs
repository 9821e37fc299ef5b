//! Connecting a queue pair, and its other changes of state.

use std::time::Duration;

use metaroce::proto::Transition;

use super::{Qp, fresh_psn};
use crate::negotiation::{Names, Remote};
use crate::{Access, Endpoint, Mtu, Psn, QpState, Result, RtrAttr, RtsAttr, Wiring};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(1);

impl Qp {
    /// What the peer needs to connect to it.
    pub fn endpoint(&self) -> Endpoint {
        let context = &self.pd.context;
        Endpoint {
            qp_num: self.num,
            psn: self.shared.lock().psn,
            udp_port: context.udp_port(),
            planes: context.addresses(),
        }
    }

    /// The attributes for connecting to `remote` over `wiring`, with the profile for its address.
    pub fn rtr_attr(&self, remote: &Endpoint, wiring: &Wiring, path_mtu: Mtu) -> Result<RtrAttr> {
        let context = &self.pd.context;
        let pairs = context.port_pairs(remote, wiring)?;
        let profile = context.config().profiles.for_destination(pairs[0].addr.ip()).clone();
        let mut attr = RtrAttr::new(remote.qp_num, pairs, path_mtu, profile);
        attr.rq_psn = remote.psn;
        Ok(attr)
    }

    /// The default attributes for RTS, with the PSN that [`endpoint`](Self::endpoint) gives.
    pub fn rts_attr(&self) -> RtsAttr {
        let mut attr = RtsAttr::default();
        attr.sq_psn = self.shared.lock().psn;
        attr
    }

    /// Goes from RESET or INIT to RTS with the default attributes, on every plane that reaches one
    /// of the peer's. The peer does the same with our [`endpoint`](Self::endpoint) and the same
    /// `path_mtu`, which both lower if the path does not carry it.
    ///
    /// It first proves the paths, for which the peer's device must be open. If that does not answer
    /// within a second, it logs a warning and goes by the addresses alone.
    pub fn handshake(&self, remote: &Endpoint, path_mtu: Mtu) -> Result<()> {
        let mut device = Remote::from(remote);
        device.names = Names::QueuePairs(self.num, remote.qp_num);
        let survey = self.pd.context.survey(&device, path_mtu, HANDSHAKE_LIMIT)?;
        let findings = survey.wait();
        survey.warn(&findings);
        self.start(Access::all(), survey.one_sided_attr(&findings, (remote.qp_num, remote.psn)))
    }

    /// Goes to RTS from INIT, or from RESET with `access`. The peer is known to use this library.
    pub(crate) fn start(&self, access: Access, mut attr: RtrAttr) -> Result<()> {
        attr.peer_declares_padding = true;
        if self.state() == QpState::Reset {
            self.modify_to_init(access)?;
        }
        self.modify_to_rtr(attr)?;
        self.modify_to_rts(self.rts_attr())
    }

    fn modify(&self, transition: Transition) -> Result<()> {
        Ok(self.with(|engine, now| engine.modify_qp(now, self.num, transition))?)
    }

    /// RESET to INIT. The peer may do what both `access` and the region allow.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify_to_init(&self, access: Access) -> Result<()> {
        self.modify(Transition::Init(access))
    }

    /// INIT to RTR; see [`rtr_attr`](Self::rtr_attr).
    pub fn modify_to_rtr(&self, attr: RtrAttr) -> Result<()> {
        let pairs = attr.pairs.clone();
        self.modify(Transition::Rtr(attr))?;
        self.pd().context().device.prepare_keys(&pairs);
        Ok(())
    }

    /// RTR to RTS; see [`rts_attr`](Self::rts_attr).
    pub fn modify_to_rts(&self, attr: RtsAttr) -> Result<()> {
        self.modify(Transition::Rts(attr))
    }

    /// Any state to ERROR. All work completes as flushed, which hands its buffers back.
    pub fn modify_to_err(&self) -> Result<()> {
        self.modify(Transition::Error)
    }

    /// Any state to RESET, from which it can connect again. Outstanding work is dropped, and
    /// the [`endpoint`](Self::endpoint) gets a new PSN.
    pub fn modify_to_reset(&self) -> Result<()> {
        self.shared.lock().psn = fresh_psn();
        self.modify(Transition::Reset)
    }

    /// Sets the first sequence numbers that this tag expects, before RTR.
    pub fn set_rq_psn(&self, psn: Psn) -> Result<()> {
        Ok(self.with(|engine, _| engine.set_tag_rq_psn(self.num, self.tag, psn))?)
    }

    /// Sets the first sequence numbers that this tag sends with, before RTS.
    pub fn set_sq_psn(&self, psn: Psn) -> Result<()> {
        Ok(self.with(|engine, _| engine.set_tag_sq_psn(self.num, self.tag, psn))?)
    }

    /// Changes what [`modify_to_init`](Self::modify_to_init) allowed the peer.
    pub fn set_access(&self, access: Access) -> Result<()> {
        Ok(self.with(|engine, _| engine.set_access(self.num, access))?)
    }
}
