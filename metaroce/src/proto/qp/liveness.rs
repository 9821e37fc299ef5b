//! Whether the peer is still there: a queue pair's own watchdog, and its turns at the keepalive
//! that it shares with the peer's other queue pairs.

use std::time::Duration;

use super::context::Sign;
use super::watchdog::{Ruling, Watchdog};
use crate::proto::Time;
use crate::proto::agenda::Call;
use crate::proto::host::Host;
use crate::proto::peer::{Duty, PeerId};
use crate::wire::QpNum;

/// What a queue pair is doing at a tick.
#[derive(Clone, Copy, Debug)]
pub(super) struct Activity {
    /// Whether it has work that the peer should be acknowledging.
    pub working: bool,
    /// Whether it has part of a message, or is owed a response.
    pub awaits_peer: bool,
    pub failed: bool,
}

#[derive(Debug)]
pub(super) struct Liveness {
    qp: QpNum,
    peer: PeerId,
    watchdog: Watchdog,
    duty: Duty,
}

impl Liveness {
    /// With `keepalive`, the peer is expected to be there even when nothing is under way.
    pub(super) fn new(
        host: &mut Host,
        qp: QpNum,
        peer: PeerId,
        timeout: Duration,
        keepalive: bool,
    ) -> Self {
        let mut liveness = Self { qp, peer, watchdog: Watchdog::new(timeout), duty: Duty::Exempt };
        if keepalive {
            liveness.take_duty(host, Duty::Awake);
            liveness.watch(host);
        }
        liveness
    }

    pub(super) fn set_timeout(&mut self, timeout: Duration) {
        self.watchdog.set_timeout(timeout);
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.watchdog.deadline()
    }

    /// Whether the peer has been asked for an echo and has not been heard since.
    pub(super) fn is_asking(&self) -> bool {
        self.watchdog.is_asking()
    }

    pub(super) fn has_left(&self) -> bool {
        self.watchdog.has_left()
    }

    pub(super) fn note(&mut self, sign: Sign) {
        self.watchdog.note(sign >= Sign::Alive, sign == Sign::Progress);
    }

    /// Counts this tick as progress, during a wait that has a limit of its own.
    pub(super) fn excuse(&mut self) {
        self.watchdog.note(false, true);
    }

    /// Starts the watchdog, for work of the queue pair's own.
    #[inline]
    pub(super) fn watch(&mut self, host: &mut Host) {
        if self.watchdog.deadline().is_none() {
            if self.duty == Duty::Resting {
                self.take_duty(host, Duty::Awake);
            }
            self.watchdog.start(host.now);
        }
    }

    /// Forgets how long the peer has been silent, and watches it again.
    pub(super) fn start_afresh(&mut self, host: &mut Host) {
        self.watchdog = Watchdog::new(self.watchdog.timeout());
        self.watch(host);
    }

    /// Withdraws from the shared keepalive for good.
    pub(super) fn stop(&mut self, host: &mut Host) {
        self.take_duty(host, Duty::Exempt);
    }

    fn take_duty(&mut self, host: &mut Host, duty: Duty) {
        if self.duty != duty {
            let keepalive = &mut host.peers[self.peer].keepalive;
            keepalive.assign(self.qp, &mut self.duty, duty);
            host.agenda.call(keepalive.next_to_ask(), Call::Ask);
        }
    }

    /// Whether it is still resting. If not, it can ignore a call from another queue pair: when its
    /// duty changed, the next in turn was called.
    pub(super) fn is_resting(&self) -> bool {
        self.duty == Duty::Resting
    }

    /// Wakes it to send a keepalive echo, now that its turn has come.
    pub(super) fn take_turn(&mut self, host: &mut Host) {
        if self.is_resting() && host.peers[self.peer].keepalive.needs_askers() {
            self.take_duty(host, Duty::Asking);
            self.watchdog.start_asking(host.now);
        }
    }

    pub(super) fn tick(&mut self, host: &mut Host, activity: Activity) -> Ruling {
        let (keepalive, heard) = (&mut host.peers[self.peer].keepalive, self.watchdog.has_heard());
        if heard {
            keepalive.on_heard(host.now);
        }
        let idle = !activity.working && !activity.awaits_peer;
        let duty = match self.duty {
            _ if self.duty == Duty::Exempt || activity.failed => Duty::Exempt,
            Duty::Asking if !heard => Duty::Asking,
            _ if idle && !self.is_asking() && keepalive.is_crowded() => Duty::Resting,
            _ => Duty::Awake,
        };
        self.take_duty(host, duty);
        let listening = activity.awaits_peer || matches!(duty, Duty::Awake | Duty::Asking);
        let ruling = self.watchdog.tick(host.now, activity.working, listening);
        let keepalive = &host.peers[self.peer].keepalive;
        // The resting queue pairs fail with this one, if no other has heard from the peer either.
        if (ruling, duty) == (Ruling::GiveUp, Duty::Asking)
            && keepalive.silence(host.now) >= self.watchdog.timeout()
        {
            host.agenda.call(keepalive.resting(), Call::GiveUp);
        }
        ruling
    }
}
