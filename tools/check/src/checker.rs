//! Passes each packet to the rules that apply to it.

use metaroce::wire::{Body, QpNum};

use crate::echo::Echoes;
use crate::history::History;
use crate::report::{Case, Ledger};
use crate::{Observed, Options, Report, packet};

/// The top three bits of the opcodes of RoCEv2's unreliable datagrams (table 8.1).
const DATAGRAM_TRANSPORT: u8 = 0b011;

/// Holds a stream of packets to the rules, in bounded memory and constant time a packet.
#[derive(Debug)]
pub struct Checker {
    options: Options,
    history: History,
    echoes: Echoes,
    ledger: Ledger,
}

impl Checker {
    /// A checker that has seen nothing.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            history: History::default(),
            echoes: Echoes::default(),
            ledger: Ledger::default(),
        }
    }

    /// Checks the next packet.
    pub fn observe(&mut self, seen: Observed<'_>) {
        let Report { packets, datagrams, .. } = self.ledger.report;
        self.observe_numbered(seen, packets + datagrams + 1);
    }

    pub(crate) fn observe_numbered(&mut self, seen: Observed<'_>, number: u64) {
        if seen.payload.first().is_some_and(|opcode| opcode >> 5 == DATAGRAM_TRANSPORT) {
            self.ledger.report.datagrams += 1;
            return;
        }
        self.ledger.report.packets += 1;
        let case = &mut Case { seen, number, ledger: &mut self.ledger };
        let Some(packet) = packet::check(case, &self.options) else {
            return;
        };
        match &packet.header.body {
            Body::Control(control) => self.echoes.check(case, &self.options, &packet, control),
            _ => self.history.check(case, &self.options, &packet),
        }
    }

    /// Says that the queue pairs numbered `one` and `other` were reset and may meet again.
    ///
    /// The checker infers a restart from the new connection's first data. This call is for when
    /// packets of the old connection may be answered before that.
    pub fn reset(&mut self, one: QpNum, other: QpNum) {
        self.history.reset(one, other, self.ledger.report.packets);
    }

    /// How many violations there have been; cheaper than a report.
    pub fn violations(&self) -> u64 {
        self.ledger.report.violations
    }

    /// The findings so far.
    pub fn report(&self) -> Report {
        self.ledger.report()
    }
}
