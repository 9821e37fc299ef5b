//! The calls and the packets of [surveys](crate::proto::survey).

use std::net::SocketAddr;
use std::time::Duration;

use super::Engine;
use crate::proto::host::Host;
use crate::proto::qp::{check_pairs, echo_response};
use crate::proto::survey::{KNOCK, KNOCK_ANSWER, Label, Probe, Style, Survey};
use crate::proto::{Arrival, CqId, Error, Findings, Route, SurveyId, SurveyPlan, Time, limits};
use crate::wire::{
    Body, Control, ControlKind, Echo, EchoState, FlowId, Header, MAX_DATA_OVERHEAD, Mtu, Packet,
    QpNum,
};

#[doc(hidden)] // For the verbs.
impl Engine {
    /// A random name for this device. Whoever knows it can speak for the device from any address.
    pub fn device_name(&self) -> u64 {
        self.host.surveys.name()
    }

    /// Sets whether peers are told that every plain send from here ends with Send Last.
    pub fn promise_send_last(&mut self, promised: bool) {
        self.promises_send_last = promised;
    }

    /// Starts to probe the paths of `plan`, or joins a survey that already does. It gives up after
    /// `limit` without an answer. Its end raises [`Notification::Echo`](super::Notification::Echo).
    pub fn start_survey(
        &mut self,
        now: Time,
        plan: SurveyPlan,
        limit: Duration,
    ) -> Result<SurveyId, Error> {
        self.advance(now);
        let (ports, now) = (self.host.ports.count(), self.host.now);
        check_pairs(&plan.pairs, ports)?;
        limits::check("spare port pairs", plan.spares.len(), limits::MAX_PORT_PAIRS)?;
        if plan.spares.iter().any(|pair| pair.local >= ports) {
            return Err(Error::NotFound("port"));
        }
        let id = self.host.surveys.start(plan, limit, now);
        self.step_survey(id, |survey| survey.on_timer(now));
        Ok(id)
    }

    /// What a survey has found, once it has settled.
    pub fn survey_findings(&self, id: SurveyId) -> Option<Findings> {
        self.host.surveys.get(id)?.findings()
    }

    /// Asks for a completion on `cq`, with `wr_id` and queue pair zero, once a survey has settled.
    pub fn announce_survey(&mut self, id: SurveyId, cq: CqId, wr_id: u64) {
        self.step_survey(id, |survey| {
            survey.announce_to.push((cq, wr_id));
            Vec::new()
        });
    }

    /// Undoes one [`start_survey`](Self::start_survey). Queue pairs that use it keep it going.
    pub fn end_survey(&mut self, id: SurveyId) {
        self.host.release_survey(id);
    }
}

impl Engine {
    #[cold]
    pub(super) fn run_surveys(&mut self, now: Time) {
        for id in self.host.surveys.due(now) {
            self.step_survey(id, |survey| survey.on_timer(now));
        }
    }

    /// Gives a survey an event, sends its probes, and passes on what it has decided.
    fn step_survey(&mut self, id: SurveyId, event: impl FnOnce(&mut Survey) -> Vec<Probe>) {
        let Host { pins, peers, stores, surveys, .. } = &mut self.host;
        let step = |survey: &mut Survey| {
            let (was_searching, before) = (survey.is_searching(), survey.in_use().to_vec());
            let probes = event(survey);
            self.fresh_echo |= was_searching && !survey.is_searching();
            if !survey.is_searching() {
                survey.announce_to.drain(..).for_each(|(cq, wr_id)| stores.announce(cq, wr_id));
            }
            pins.replace(&before, survey.in_use());
            peers.follow(id, survey.in_use());
            (probes, survey.plan().names)
        };
        let Some((probes, names)) = surveys.change(id, step) else { return };
        let names = self.host.surveys.probe_names(names);
        probes.iter().for_each(|probe| self.send_probe(id, probe, names));
    }

    fn send_probe(&mut self, id: SurveyId, probe: &Probe, names: [u64; 2]) {
        let host = &mut self.host;
        let (kind, entropy) = match probe.style {
            Style::Knock => (ControlKind::Other(KNOCK), Route::LISTENING),
            Style::Echo => {
                let (flows, active_ports) = (self.profile.flows.transmit, host.ports.advertised());
                let echo = Echo { flows, active_ports, ..Echo::default() };
                (ControlKind::EchoRequest(echo), host.ports.mirror_entropy(probe.round))
            }
        };
        let body = Body::Control(Control { id: probe.way, timestamp: host.now.stamp(), kind });
        let header =
            Header { flow: FlowId(0), dst_qp: QpNum(0), src_qp: self.qp_numbers.reserved(), body };
        let label = Label::new(probe, self.udp_port, [id.0, host.surveys.nonce(id, probe)], names);
        let len = probe.size.map_or(0, |mtu| packet_len(mtu) - header.packet_len(0));
        let tos = self.profile.packets.data_dscp << 2;
        let route = Route { port: probe.port, entropy, to: probe.to, tos };
        self.counters.probes_sent += 1;
        host.notify(route, header, label.over(vec![0; len]).into(), &mut self.counters);
    }

    /// Says whether a control packet was a survey's.
    pub(super) fn handle_probe(
        &mut self,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) -> bool {
        let Some(label) = Label::read(packet.payload) else { return false };
        match control.kind {
            ControlKind::EchoRequest(_) | ControlKind::Other(KNOCK) => {
                self.answer_probe(arrival, packet, control, label)
            }
            ControlKind::EchoResponse(_) => self.take_answer(packet, control, Style::Echo, label),
            ControlKind::Other(KNOCK_ANSWER) => {
                self.take_answer(packet, control, Style::Knock, label)
            }
            ControlKind::Other(_) => false,
        }
    }

    /// The answer is as long as the probe. So it proves that this size also fits the way back, and
    /// cannot be used to amplify a flood.
    fn answer_probe(
        &mut self,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
        label: Label,
    ) -> bool {
        let (host, names, from) = (&mut self.host, label.names.map(u64::from), arrival.source());
        if host.surveys.is_for_another(names[1]) {
            self.counters.dropped_control += 1;
            return true;
        }
        // Only peers know our name. They are not limited, since every rank of a job may probe at
        // once.
        if names[1] != host.surveys.name() && !self.probers.allows(host.now, 0) {
            self.counters.replies_suppressed += 1;
            return true;
        }
        let (body, label, entropy, to) = match control.kind {
            ControlKind::EchoRequest(Echo { tag, .. }) => (
                echo_response(
                    host,
                    control,
                    tag,
                    EchoState::UNKNOWN_QP,
                    self.profile.flows.receive,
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
        let payload = label.over(packet.payload.to_vec()).into();
        host.notify(route, packet.header.reply(body), payload, &mut self.counters);
        if entropy == Route::LISTENING {
            for id in self.host.surveys.expecting(names) {
                self.step_survey(id, |survey| survey.on_knock(arrival.port, label.port, from));
            }
        }
        true
    }

    fn take_answer(
        &mut self,
        packet: &Packet<'_>,
        control: &Control,
        style: Style,
        label: Label,
    ) -> bool {
        let (id, now, surveys) = (SurveyId(label.survey.get()), self.host.now, &self.host.surveys);
        // Late answers are no fault, and are not counted as one.
        let Some(survey) = surveys.get(id) else { return true };
        let len = packet.header.packet_len(packet.payload.len());
        let size = Mtu::ALL.into_iter().find(|&mtu| packet_len(mtu) == len);
        let is_ours = |probe: &Probe| surveys.nonce(id, probe) == label.nonce.get();
        let Some(probe) = survey.awaited(label.way.get(), (style, size)).find(is_ours) else {
            return false;
        };
        let ours = self.addresses.get(usize::from(probe.port));
        let is_moved = |&ip| label.seen() != SocketAddr::new(ip, self.udp_port);
        let news = match style {
            Style::Echo => (false, None),
            Style::Knock => (ours.is_some_and(is_moved), Some(label.sends_last())),
        };
        let rtt = now - now.when(control.timestamp).unwrap_or(now);
        self.step_survey(id, |survey| survey.on_answer(probe, rtt, news, now));
        true
    }
}

/// The length of the longest data packet.
fn packet_len(mtu: Mtu) -> usize {
    mtu.bytes() + MAX_DATA_OVERHEAD
}
