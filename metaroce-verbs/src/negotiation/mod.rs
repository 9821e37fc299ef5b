//! How two devices come to agree on their paths, whatever carried their addresses across.
//!
//! `connect`, `Qp::handshake`, collectives and the C library all go through these steps:
//!
//! 1. `pairing` works out from the two lists of planes which pairs should work.
//! 2. The engine's survey proves them, or finds others, and measures their MTU.
//! 3. `verdict` says what is wrong, if anything is.
//! 4. [`Survey::rtr_attr`] gives a queue pair the result.
//!
//! The first three have no I/O. What they need to know of this host is looked up here.

mod pairing;
mod verdict;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub use metaroce::proto::{Findings, Names};
use metaroce::proto::{Notification, SurveyId, SurveyPlan};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

pub use self::verdict::NoPath;
use crate::{
    Context, Cq, Endpoint, Error, Mtu, Plane, PortPair, Profile, Psn, QpNum, Result, RtrAttr,
    Wiring,
};

/// How long set-up waits for the first answer. With the exchange after it, that is under 3 s.
pub const SET_UP_LIMIT: Duration = Duration::from_millis(2500);
/// How many warnings and peers a device remembers, so as not to repeat itself.
const REMEMBERED: usize = 8192;

/// What is known of a peer device before any packet has been exchanged with it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Remote {
    /// Its address on each plane.
    pub planes: Vec<IpAddr>,
    /// The port that it listens on.
    pub udp_port: u16,
    /// The pairs that are allowed. With [`Wiring::planes`], each of our planes gets one partner,
    /// which need not have the same number.
    pub wiring: Wiring,
    /// The names by which its probes and ours are recognised.
    pub names: Names,
    /// Whether it is on this host. With `None`, it is taken to be if all its addresses are local.
    pub is_on_this_host: Option<bool>,
    /// Another address at which it was reached, and which may forward its ports.
    pub alias: Option<IpAddr>,
}

impl Remote {
    /// A device of which only the addresses are known.
    pub fn new(planes: Vec<IpAddr>, udp_port: u16) -> Self {
        let (wiring, names) = (Wiring::planes(), Names::Unknown);
        Self { planes, udp_port, wiring, names, is_on_this_host: None, alias: None }
    }
}

impl From<&Endpoint> for Remote {
    fn from(endpoint: &Endpoint) -> Self {
        Self::new(endpoint.planes.clone(), endpoint.udp_port)
    }
}

/// The warnings that a device has given, and the peers whose routes it has checked, so that neither
/// is repeated.
#[derive(Debug, Default)]
pub(crate) struct Warned(Mutex<FxHashSet<String>>);

impl Warned {
    fn is_new(&self, what: &str) -> bool {
        let mut known = self.0.lock();
        if known.len() == REMEMBERED {
            known.clear();
        }
        known.insert(what.to_owned())
    }
}

#[doc(hidden)] // For the collectives and the C library.
impl Context {
    /// This device's name, which a peer puts in [`Names::Device`] to survey it.
    pub fn device_name(&self) -> u64 {
        self.device.with(|engine, _| engine.device_name())
    }

    /// The port pairs that should lead to `remote`, before any is tried.
    pub fn expected_pairs(&self, remote: &Remote) -> Result<Vec<PortPair>> {
        Ok(self.pairing(remote)?.pairs)
    }

    fn pairing(&self, remote: &Remote) -> Result<pairing::Pairing> {
        let ours = &self.config().planes;
        let is_ours = |&addr: &IpAddr| {
            addr.is_loopback()
                || ours.iter().any(|plane| plane.addr == addr)
                || Plane::from_addr(addr).is_ok()
        };
        let is_here =
            || remote.is_on_this_host.unwrap_or_else(|| remote.planes.iter().all(is_ours));
        let is_detour = |plane: &Plane, to| plane.detour_to(to).is_some();
        pairing::pair(ours, remote, is_here, is_detour).ok_or_else(|| Error::Unreachable {
            local: self.addresses(),
            remote: remote.planes.clone(),
        })
    }

    /// Starts to prove the paths to `remote`, at `max_mtu` at most. It gives up after `limit`
    /// without an answer.
    pub fn survey(&self, remote: &Remote, max_mtu: Mtu, limit: Duration) -> Result<Survey> {
        let pairing::Pairing { pairs, spares, shared } = self.pairing(remote)?;
        let mut plan = SurveyPlan::new(pairs, max_mtu);
        (plan.spares, plan.names) = (spares, remote.names);
        let mut survey = self.survey_by(plan, limit)?;
        survey.shared = shared;
        Ok(survey)
    }

    /// Like [`survey`](Self::survey), for just these `pairs`.
    pub fn survey_pairs(
        &self,
        (pairs, names): (Vec<PortPair>, Names),
        max_mtu: Mtu,
        limit: Duration,
    ) -> Result<Survey> {
        let mut plan = SurveyPlan::new(pairs, max_mtu);
        plan.names = names;
        self.survey_by(plan, limit)
    }

    fn survey_by(&self, mut plan: SurveyPlan, limit: Duration) -> Result<Survey> {
        // A peer behind NAT may be reached although the address that it gave has no route.
        let routed = match self.path_mtu(&plan.pairs) {
            Err(Error::Unreachable { .. }) => None,
            mtu => Some(mtu?),
        };
        plan.mtu = plan.mtu.min(routed.unwrap_or(Mtu::Mtu4096));
        let id = self.device.with(|engine, now| engine.start_survey(now, plan.clone(), limit))?;
        Ok(Survey {
            context: self.clone(),
            id,
            plan,
            limit,
            has_route: routed.is_some(),
            shared: Vec::new(),
        })
    }
}

/// The proof of the paths to one peer device, under way or done.
#[derive(Debug)]
pub struct Survey {
    context: Context,
    id: SurveyId,
    plan: SurveyPlan,
    limit: Duration,
    has_route: bool,
    /// The addresses that both hosts have, and that were left out for that.
    shared: Vec<IpAddr>,
}

impl Survey {
    /// The MTU that it tries first: the largest that our routes carry.
    pub fn largest_mtu(&self) -> Mtu {
        self.plan.mtu
    }

    /// Searches again, unless it has just proven a path.
    pub(crate) fn repeat(&self) -> Result<()> {
        Ok(self.context.device.with(|engine, now| {
            engine.start_survey(now, self.plan.clone(), self.limit).map(|id| engine.end_survey(id))
        })?)
    }

    /// What it has found, if it has settled.
    pub fn findings(&self) -> Option<Findings> {
        self.context.device.with(|engine, _| engine.survey_findings(self.id))
    }

    /// Blocks until it has settled.
    pub fn wait(&self) -> Findings {
        let device = &self.context.device;
        let findings = device.wait(Notification::Echo, None, |it| it.survey_findings(self.id));
        findings.expect("the wait has no deadline")
    }

    pub(crate) async fn settled(&self) -> Findings {
        self.context.device.wait_async(Notification::Echo, |it| it.survey_findings(self.id)).await
    }

    /// Has `cq` get a completion with `wr_id` and queue pair zero once it has settled.
    pub fn announce_on(&self, cq: &Cq, wr_id: u64) {
        self.context.device.with(|engine, _| engine.announce_survey(self.id, cq.id(), wr_id));
    }

    /// The MTU that `findings` prove, or why they prove none.
    pub fn verdict(&self, findings: &Findings) -> Result<Mtu, Box<NoPath>> {
        findings.mtu.ok_or_else(|| {
            let local =
                |pair: PortPair| SocketAddr::new(self.plane(pair).addr, self.context.udp_port());
            let ports = self.context.config().addressing.ports();
            let mut why = NoPath::new(&findings.paths, local, ports, self.has_route);
            why.is_sealed = self.context.config().keys.is_some();
            let is_peer =
                |addr: &SocketAddr| self.plan.pairs.iter().any(|it| it.addr.ip() == addr.ip());
            why.key =
                self.context.key_mismatch().filter(|(addr, _)| is_peer(addr)).map(|(_, it)| it);
            Box::new(why)
        })
    }

    /// Logs what an operator should know of `findings`, unless the device has said it before.
    /// Returns the same sentences.
    pub fn warn(&self, findings: &Findings) -> Vec<String> {
        let (context, warned) = (&self.context, &self.context.warned);
        let mut warnings = verdict::warnings(findings, &self.shared, |pair| self.plane(pair));
        warnings.extend(self.verdict(findings).err().map(|why| why.to_string()));
        let proven = findings.paths.iter().filter(|path| path.mtu.is_some());
        if context.config().planes.len() > 1 && warned.is_new(&self.plan.pairs[0].addr.to_string())
        {
            warnings.extend(proven.filter_map(|path| {
                let plane = self.plane(path.pair);
                verdict::detour(plane, &plane.detour_to(path.pair.addr.ip())?)
            }));
        }
        warnings.retain(|warning| warned.is_new(warning));
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        warnings
    }

    fn plane(&self, pair: PortPair) -> &Plane {
        &self.context.config().planes[usize::from(pair.local)]
    }

    /// The device's profile for the peer's address.
    pub fn profile(&self) -> &Arc<Profile> {
        self.context.config().profiles.for_destination(self.plan.pairs[0].addr.ip())
    }

    /// The attributes for a connection over its paths.
    pub fn rtr_attr(&self, (qp_num, psn): (QpNum, Psn), mtu: Mtu) -> RtrAttr {
        let mut attr = RtrAttr::new(qp_num, self.plan.pairs.clone(), mtu, self.profile().clone());
        (attr.rq_psn, attr.survey) = (psn, Some(self.id));
        attr
    }

    /// The attributes for a peer with which nothing could be negotiated. If it surveys too, it
    /// comes to the same MTU, since a probe and its answer are of one size. If no probe was
    /// answered, the connection goes by the addresses alone, and follows the survey if an answer
    /// comes later.
    ///
    /// A peer that runs another implementation, or this one's first release, keeps the MTU that it
    /// was given, so we do too: with a lesser one, it would place the packets of our sends at the
    /// wrong offsets.
    ///
    /// A peer is not taken to end its sends with Send Last unless it says so. If it did not, a
    /// receive that it fills exactly would wait for ever.
    pub fn one_sided_attr(&self, findings: &Findings, peer: (QpNum, Psn)) -> RtrAttr {
        let agreed = findings.mtu.filter(|_| findings.sends_last.is_some());
        let mut attr = self.rtr_attr(peer, agreed.unwrap_or(self.plan.mtu));
        attr.peer_sends_last = findings.sends_last == Some(true);
        attr.peer_declares_padding = findings.sends_last.is_some();
        attr
    }
}

impl Drop for Survey {
    fn drop(&mut self) {
        self.context.device.with(|engine, _| engine.end_survey(self.id));
    }
}
