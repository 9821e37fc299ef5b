//! The messages that connect two queue pairs: request and reply, the findings of each side's
//! survey, and ready from each side.
//!
//! Each side needs the other's planes to prove its paths, and both MTUs to leave INIT. So the
//! client gets to RTS after the findings, and the listener after the client's ready. A peer of
//! release 0.1.0 sends no findings, and keeps the MTU of its routes.

use super::link::Link;
use super::message::{Message, Offer, Proof, Terms};
use super::options::check_private_data;
use super::{ConnectError, ConnectOptions, Peer};
use crate::negotiation::{Findings, Names, Remote, SET_UP_LIMIT, Survey};
use crate::{Bytes, Error, Mtu, PortSet, Qp, QpState, Result, RtrAttr, VerbError, Wiring};

/// The side that connects.
pub(super) async fn initiate(link: &mut Link, qp: &Qp, options: &ConnectOptions) -> Result<Peer> {
    let ours = offer(link, qp, options, &options.private_data)?;
    link.send(&Message::Request(ours.clone())).await?;
    let reply = |message| match message {
        Message::Reply(offer, terms) => Some((offer, terms)),
        _ => None,
    };
    let (theirs, their_terms) = link.receive(reply).await?;
    let sides = Sides::new(link, qp, options, ours, theirs)?;
    let survey = sides.survey(options.max_mtu.min(their_terms.mtu))?;
    let (attr, findings) = sides.prove(link, &survey).await?;
    let started = Started::new(qp, options, attr, their_terms)?;
    link.send(&Message::Ready(started.terms())).await?;
    link.receive(ready).await?;
    Ok(started.finish(link, sides.theirs, findings))
}

/// The side that listens, once it has the request `theirs`.
pub(super) async fn respond(
    link: &mut Link,
    qp: &Qp,
    options: &ConnectOptions,
    theirs: Offer,
    private_data: &[u8],
) -> Result<Peer> {
    let sides = Sides::new(link, qp, options, offer(link, qp, options, private_data)?, theirs)?;
    let survey = sides.survey(options.max_mtu)?;
    let offered = terms(&sides.attr(&survey, survey.largest_mtu())?);
    link.send(&Message::Reply(sides.ours.clone(), offered)).await?;
    let (mut attr, findings) = sides.prove(link, &survey).await?;
    let their_terms = link.receive(ready).await?;
    if sides.theirs.device.is_none() {
        attr.path_mtu = offered.mtu;
    }
    if their_terms.mtu > attr.path_mtu {
        let what = "the MTU is above the one offered";
        return Err(ConnectError::Malformed { peer: link.peer, what }.into());
    }
    let started = Started::new(qp, options, attr, their_terms)?;
    link.send(&Message::Ready(started.terms())).await?;
    Ok(started.finish(link, sides.theirs, findings))
}

fn ready(message: Message) -> Option<Terms> {
    if let Message::Ready(terms) = message { Some(terms) } else { None }
}

fn proof(message: Message) -> Option<Proof> {
    if let Message::Findings(proof) = message { Some(proof) } else { None }
}

fn offer(link: &Link, qp: &Qp, options: &ConnectOptions, private_data: &[u8]) -> Result<Offer> {
    check_private_data(private_data)?;
    let endpoint = qp.endpoint();
    match qp.state() {
        QpState::Reset | QpState::Init => Ok(Offer {
            planes_are_apart: !endpoint.planes.contains(&link.local.ip()),
            endpoint,
            wiring: options.wiring,
            tags: qp.tags(),
            private_data: Bytes::copy_from_slice(private_data),
            device: Some(qp.pd().context().device_name()),
        }),
        state => Err(VerbError::State { action: "connect", state }.into()),
    }
}

fn terms(attr: &RtrAttr) -> Terms {
    Terms { mtu: attr.path_mtu, sends_last: attr.profile.packets.send_last }
}

/// Two offers that fit each other.
struct Sides<'a> {
    qp: &'a Qp,
    options: &'a ConnectOptions,
    ours: Offer,
    theirs: Offer,
    remote: Remote,
}

impl<'a> Sides<'a> {
    fn new(
        link: &Link,
        qp: &'a Qp,
        options: &'a ConnectOptions,
        ours: Offer,
        theirs: Offer,
    ) -> Result<Self> {
        if ours.tags != theirs.tags {
            return Err(ConnectError::Tags { local: ours.tags, remote: theirs.tags }.into());
        }
        let mut remote = Remote::from(&theirs.endpoint);
        remote.wiring = Wiring::from_fn(|local, remote| {
            ours.wiring.reaches(local, remote) && theirs.wiring.reaches(remote, local)
        });
        remote.is_on_this_host = Some(link.is_within_host());
        if let Some(name) = theirs.device {
            remote.names = Names::Device(name);
            remote.alias = Some(link.peer.ip()).filter(|_| !theirs.planes_are_apart);
        }
        Ok(Self { qp, options, ours, theirs, remote })
    }

    fn survey(&self, max_mtu: Mtu) -> Result<Survey> {
        let limit = SET_UP_LIMIT.min(self.options.timeout / 2);
        self.qp.pd().context().survey(&self.remote, max_mtu, limit)
    }

    fn attr(&self, survey: &Survey, mtu: Mtu) -> Result<RtrAttr> {
        let (theirs, context) = (&self.theirs.endpoint, self.qp.pd().context());
        let mut attr = survey.rtr_attr((theirs.qp_num, theirs.psn), mtu);
        (attr.keepalive, attr.peer_declares_padding) = (self.options.keepalive, true);
        if let Some(profile) = self.options.chosen_profile(&context.config().profiles)? {
            attr.profile = profile;
        }
        Ok(attr)
    }

    /// Awaits our findings and the peer's. Returns our attributes for RTR, as far as they go
    /// without the peer's terms.
    async fn prove(&self, link: &mut Link, survey: &Survey) -> Result<(RtrAttr, Findings)> {
        let (mut findings, mut theirs) = self.compare(link, survey).await?;
        // An answered probe proves a path in both directions. So if only one side has found a path,
        // the other was merely held up, and a second survey should find it.
        if theirs.is_some_and(|theirs| theirs.mtu.is_some() != findings.mtu.is_some()) {
            survey.repeat()?;
            (findings, theirs) = self.compare(link, survey).await?;
        }
        let mtu = survey.verdict(&findings).map_err(|mut why| {
            (why.is_peer_heard, why.without_planes) = (theirs.is_some(), self.without_planes());
            Error::NoPath(why)
        })?;
        survey.warn(&findings);
        let mtu = theirs.and_then(|theirs| theirs.mtu).map_or(mtu, |theirs| theirs.min(mtu));
        Ok((self.attr(survey, mtu)?, findings))
    }

    async fn compare(&self, link: &mut Link, survey: &Survey) -> Result<(Findings, Option<Proof>)> {
        let mut findings =
            link.deadline.limit(link.peer, async { Ok(survey.settled().await) }).await?;
        if self.theirs.device.is_none() {
            return Ok((findings, None));
        }
        link.send(&Message::Findings(Proof { mtu: findings.mtu, heard: findings.heard.0 })).await?;
        let theirs = link.receive(proof).await?;
        for path in &mut findings.paths {
            path.outbound |= PortSet(theirs.heard).contains(path.pair.local);
        }
        Ok((findings, Some(theirs)))
    }

    /// The address of a side that seems to have named no planes: its only plane is the address of
    /// its TCP connection, while the other side's planes are elsewhere. The error suggests that
    /// cause.
    fn without_planes(&self) -> Option<std::net::IpAddr> {
        let sides = [(&self.ours, &self.theirs), (&self.theirs, &self.ours)];
        sides.into_iter().find_map(|(one, other)| match one.endpoint.planes[..] {
            [only] if !one.planes_are_apart && other.planes_are_apart => Some(only),
            _ => None,
        })
    }
}

/// A queue pair in RTS whose peer may yet fail. If it does, or the future is dropped, the queue
/// pair goes to ERROR, which hands back the receives that were posted.
struct Started<'a> {
    qp: Option<&'a Qp>,
    attr: RtrAttr,
}

impl<'a> Started<'a> {
    fn new(qp: &'a Qp, options: &ConnectOptions, mut attr: RtrAttr, theirs: Terms) -> Result<Self> {
        attr.path_mtu = attr.path_mtu.min(theirs.mtu);
        attr.peer_sends_last = theirs.sends_last;
        qp.start(options.access, attr.clone())?;
        Ok(Self { qp: Some(qp), attr })
    }

    fn terms(&self) -> Terms {
        terms(&self.attr)
    }

    fn finish(mut self, link: &Link, theirs: Offer, findings: Findings) -> Peer {
        self.qp = None;
        let (Offer { endpoint, private_data, .. }, attr) = (theirs, self.attr.clone());
        tracing::debug!(peer = %link.peer, qp = %endpoint.qp_num, mtu = %attr.path_mtu, "connected");
        Peer {
            addr: link.peer,
            endpoint,
            private_data,
            mtu: attr.path_mtu,
            paths: findings.paths,
            attr,
        }
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        if let Some(qp) = self.qp {
            // Any state may go to ERROR.
            let _ = qp.modify_to_err();
        }
    }
}
