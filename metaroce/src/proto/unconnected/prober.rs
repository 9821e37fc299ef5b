//! Sends the probes of [surveys](crate::proto::survey), and answers those of peers.

use std::net::SocketAddr;
use std::time::Duration;

use super::Endpoint;
use crate::proto::host::Host;
use crate::proto::qp::{check_pairs, echo_response};
use crate::proto::survey::{KNOCK, KNOCK_ANSWER, Label, Probe, Style, Survey};
use crate::proto::{Arrival, CqId, Error, RateLimit, Route, SurveyId, SurveyPlan, limits};
use crate::wire::{Body, Control, ControlKind, Echo, EchoState, MAX_DATA_OVERHEAD, Mtu, Packet};

#[derive(Debug)]
pub(crate) struct Prober {
    /// The UDP port that this device listens on.
    udp_port: u16,
    promises_send_last: bool,
    /// Answers to probes have a limit of their own, so that a flood of other packets cannot make a
    /// connection's set-up fail.
    answers: RateLimit,
}

impl Prober {
    pub(crate) fn new(udp_port: u16) -> Self {
        Self { udp_port, promises_send_last: false, answers: RateLimit::default() }
    }

    pub(crate) fn promise_send_last(&mut self, promised: bool) {
        self.promises_send_last = promised;
    }

    pub(crate) fn start(
        &self,
        ours: &mut Endpoint,
        host: &mut Host,
        plan: SurveyPlan,
        limit: Duration,
    ) -> Result<SurveyId, Error> {
        let (ports, now) = (host.ports.count(), host.now);
        check_pairs(&plan.pairs, ports)?;
        limits::check("spare port pairs", plan.spares.len(), limits::MAX_PORT_PAIRS)?;
        if plan.spares.iter().any(|pair| pair.local >= ports) {
            return Err(Error::NotFound("port"));
        }
        let id = host.surveys.start(plan, limit, now);
        self.step(ours, host, id, |survey| survey.on_timer(now));
        Ok(id)
    }

    /// Has the end of a survey announced `to` a completion queue, with a request's identifier.
    pub(crate) fn announce(
        &self,
        ours: &mut Endpoint,
        host: &mut Host,
        id: SurveyId,
        to: (CqId, u64),
    ) {
        self.step(ours, host, id, |survey| {
            survey.announce_to.push(to);
            Vec::new()
        });
    }

    #[cold]
    pub(crate) fn on_timer(&self, ours: &mut Endpoint, host: &mut Host) {
        let now = host.now;
        for id in host.surveys.due(now) {
            self.step(ours, host, id, |survey| survey.on_timer(now));
        }
    }

    /// Gives a survey an event, sends its probes, and passes on what it has decided.
    fn step(
        &self,
        ours: &mut Endpoint,
        host: &mut Host,
        id: SurveyId,
        event: impl FnOnce(&mut Survey) -> Vec<Probe>,
    ) {
        let Host { pins, peers, stores, surveys, .. } = host;
        let step = |survey: &mut Survey| {
            let (was_searching, before) = (survey.is_searching(), survey.in_use().to_vec());
            let probes = event(survey);
            if !survey.is_searching() {
                if was_searching {
                    ours.note_answer();
                }
                survey.announce_to.drain(..).for_each(|(cq, wr_id)| stores.announce(cq, wr_id));
            }
            pins.replace(&before, survey.in_use());
            peers.follow(id, survey.in_use());
            (probes, survey.plan().names)
        };
        let Some((probes, names)) = surveys.change(id, step) else { return };
        let names = host.surveys.probe_names(names);
        probes.iter().for_each(|probe| self.send(ours, host, id, probe, names));
    }

    fn send(
        &self,
        ours: &mut Endpoint,
        host: &mut Host,
        id: SurveyId,
        probe: &Probe,
        names: [u64; 2],
    ) {
        let (kind, entropy) = match probe.style {
            Style::Knock => (ControlKind::Other(KNOCK), Route::LISTENING),
            Style::Echo => {
                let (flows, active_ports) =
                    (ours.profile().flows.transmit, host.ports.advertised());
                let echo = Echo { flows, active_ports, ..Echo::default() };
                (ControlKind::EchoRequest(echo), host.ports.mirror_entropy(probe.round))
            }
        };
        let header = ours.request(host, probe.way, kind);
        let label = Label::new(probe, self.udp_port, [id.0, host.surveys.nonce(id, probe)], names);
        let len = probe.size.map_or(0, |mtu| packet_len(mtu) - header.packet_len(0));
        let tos = ours.profile().packets.data_dscp << 2;
        let route = Route { port: probe.port, entropy, to: probe.to, tos };
        ours.counters.probes_sent += 1;
        ours.send(host, route, header, label.over(vec![0; len]));
    }

    /// Says whether a control packet was a survey's.
    pub(crate) fn on_packet(
        &mut self,
        ours: &mut Endpoint,
        host: &mut Host,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) -> bool {
        let Some(label) = Label::read(packet.payload) else { return false };
        let style = match control.kind {
            ControlKind::EchoRequest(_) | ControlKind::Other(KNOCK) => {
                self.answer(ours, host, arrival, (packet, control), label);
                return true;
            }
            ControlKind::EchoResponse(_) => Style::Echo,
            ControlKind::Other(KNOCK_ANSWER) => Style::Knock,
            ControlKind::Other(_) => return false,
        };
        self.take_answer(ours, host, style, (packet, control), label)
    }

    /// The answer is as long as the probe. So it proves that this size also fits the way back, and
    /// cannot be used to amplify a flood.
    fn answer(
        &mut self,
        ours: &mut Endpoint,
        host: &mut Host,
        arrival: &Arrival,
        (packet, control): (&Packet<'_>, &Control),
        label: Label,
    ) {
        let (names, from) = (label.names.map(u64::from), arrival.source());
        if host.surveys.is_for_another(names[1]) {
            ours.counters.dropped_control += 1;
            return;
        }
        // Only peers know our name. They are not limited, since every rank of a job may probe at
        // once.
        if names[1] != host.surveys.name() && !self.answers.allows(host.now, 0) {
            ours.counters.replies_suppressed += 1;
            return;
        }
        let (body, label, entropy, to) = match control.kind {
            ControlKind::EchoRequest(Echo { tag, .. }) => (
                echo_response(
                    host,
                    control,
                    tag,
                    EchoState::UNKNOWN_QP,
                    ours.profile().flows.receive,
                ),
                label,
                host.ports.mirror_entropy(from.port()),
                SocketAddr::new(from.ip(), label.udp_port.get()),
            ),
            _ => (
                Body::Control(Control { kind: ControlKind::Other(KNOCK_ANSWER), ..*control }),
                label.answered(from, self.promises_send_last),
                Route::LISTENING,
                from,
            ),
        };
        let route = Route { port: arrival.port, entropy, to, tos: arrival.dscp << 2 };
        ours.send(host, route, packet.header.reply(body), label.over(packet.payload.to_vec()));
        if entropy == Route::LISTENING {
            for id in host.surveys.expecting(names) {
                self.step(ours, host, id, |survey| survey.on_knock(arrival.port, label.port, from));
            }
        }
    }

    fn take_answer(
        &self,
        ours: &mut Endpoint,
        host: &mut Host,
        style: Style,
        (packet, control): (&Packet<'_>, &Control),
        label: Label,
    ) -> bool {
        let (id, now, surveys) = (SurveyId(label.survey.get()), host.now, &host.surveys);
        // Late answers are no fault, and are not counted as one.
        let Some(survey) = surveys.get(id) else { return true };
        let len = packet.header.packet_len(packet.payload.len());
        let size = Mtu::ALL.into_iter().find(|&mtu| packet_len(mtu) == len);
        let is_ours = |probe: &Probe| surveys.nonce(id, probe) == label.nonce.get();
        let Some(probe) = survey.awaited(label.way.get(), (style, size)).find(is_ours) else {
            return false;
        };
        let address = host.addresses.get(usize::from(probe.port));
        let is_moved = |&ip| label.seen() != SocketAddr::new(ip, self.udp_port);
        let news = match style {
            Style::Echo => (false, None),
            Style::Knock => (address.is_some_and(is_moved), Some(label.sends_last())),
        };
        let rtt = now - now.when(control.timestamp).unwrap_or(now);
        self.step(ours, host, id, |survey| survey.on_answer(probe, rtt, news, now));
        true
    }
}

/// The length of the longest data packet.
fn packet_len(mtu: Mtu) -> usize {
    mtu.bytes() + MAX_DATA_OVERHEAD
}
