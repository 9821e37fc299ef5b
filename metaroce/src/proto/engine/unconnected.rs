//! The calls and the packets that belong to no connection.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::Engine;
use crate::proto::qp::{echo_response, nak};
use crate::proto::{
    Arrival, CqId, EchoReply, EchoRequest, Error, Findings, QpState, SurveyId, SurveyPlan, Time,
    limits,
};
use crate::wire::{
    AckStatus, Backoff, Body, Control, ControlKind, Echo, EchoState, Header, NakCode, Packet,
};

impl Engine {
    /// Sends an echo request once. The answer, if any, comes from [`poll_echo`](Self::poll_echo).
    pub fn post_echo(&mut self, now: Time, request: EchoRequest) -> Result<(), Error> {
        self.advance(now);
        request.send(&mut self.endpoint, &mut self.host)
    }

    /// The oldest answer to [`post_echo`](Self::post_echo).
    pub fn poll_echo(&mut self) -> Option<EchoReply> {
        self.echoes.pop()
    }

    /// Answers or drops a packet of no connection that is not a control packet (5.2.3, 5.2.4, 5.2.6).
    pub(super) fn handle_stranger(&mut self, arrival: &Arrival, header: &Header) {
        let backoff = Backoff::at_least(self.endpoint.profile().rnr.hrnr_backoff);
        let mut status = AckStatus::Hrnr(backoff);
        match self.qps.get_mut(header.dst_qp).map(|qp| qp.on_stranger(header)) {
            None => self.endpoint.counters.dropped_unknown_qp += 1,
            Some(None) => return,
            Some(Some(QpState::Error)) => status = AckStatus::Nak(NakCode::OperationalError),
            Some(Some(_)) => {}
        }
        if let Body::Data(data) = &header.body
            && data.meth.ack_request
        {
            let answer = header.reply(Body::Ack(nak(&data.meth, status)));
            self.endpoint.answer(&mut self.host, arrival, answer, &[]);
        }
    }

    pub(super) fn handle_loose_control(
        &mut self,
        arrival: &Arrival,
        packet: &Packet<'_>,
        control: &Control,
    ) {
        let Self { endpoint: ours, host, .. } = self;
        let (header, fits) = (&packet.header, packet.payload.len() <= limits::MAX_ECHO_PAYLOAD);
        if fits && self.prober.on_packet(ours, host, arrival, packet, control) {
            return;
        }
        let taken = match control.kind {
            ControlKind::EchoRequest(Echo { tag, .. }) if fits => {
                let qp = self.qps.get(header.dst_qp);
                let flows = qp.map_or(&**ours.profile(), |qp| qp.profile()).flows.receive;
                let state = qp
                    .map_or(EchoState::UNKNOWN_QP, |qp| qp.echo_state(host, arrival, header, tag));
                let response = header.reply(echo_response(host, control, tag, state, flows));
                let answered = ours.answer(host, arrival, response, packet.payload);
                ours.counters.echoes_answered += u64::from(answered);
                true
            }
            ControlKind::EchoResponse(_) if fits => {
                self.echoes.on_packet(ours, host.now, arrival, packet, control)
            }
            _ => self.directory.on_packet(ours, host, arrival, packet, control),
        };
        ours.counters.dropped_control += u64::from(!taken);
    }
}

#[doc(hidden)] // For the C library.
impl Engine {
    /// From now on, answers [`ask_planes`](Self::ask_planes) with the addresses of its ports.
    pub fn announce_planes(&mut self) {
        self.directory.announce();
    }

    /// Asks the device at `to` once for the addresses of its ports. `nonce` should be random; a new
    /// one forgets the query before. An answer raises
    /// [`Notification::Echo`](super::Notification::Echo).
    pub fn ask_planes(&mut self, port: u8, to: SocketAddr, nonce: u64) -> Result<(), Error> {
        let route = self.endpoint.route(&mut self.host, port, to)?;
        self.directory.ask(&mut self.endpoint, &mut self.host, route, nonce);
        Ok(())
    }

    /// The answer to the latest [`ask_planes`](Self::ask_planes), once.
    pub fn poll_planes(&mut self) -> Option<Vec<IpAddr>> {
        self.directory.take_answer()
    }
}

#[doc(hidden)] // For the verbs.
impl Engine {
    /// A random name for this device. Whoever knows it can speak for the device from any address.
    pub fn device_name(&self) -> u64 {
        self.host.surveys.name()
    }

    /// Sets whether peers are told that every plain send from here ends with Send Last.
    pub fn promise_send_last(&mut self, promised: bool) {
        self.prober.promise_send_last(promised);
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
        self.prober.start(&mut self.endpoint, &mut self.host, plan, limit)
    }

    /// What a survey has found, once it has settled.
    pub fn survey_findings(&self, id: SurveyId) -> Option<Findings> {
        self.host.surveys.get(id)?.findings()
    }

    /// Asks for a completion on `cq`, with `wr_id` and queue pair zero, once a survey has settled.
    pub fn announce_survey(&mut self, id: SurveyId, cq: CqId, wr_id: u64) {
        self.prober.announce(&mut self.endpoint, &mut self.host, id, (cq, wr_id));
    }

    /// Undoes one [`start_survey`](Self::start_survey). Queue pairs that use it keep it going.
    pub fn end_survey(&mut self, id: SurveyId) {
        self.host.release_survey(id);
    }
}
