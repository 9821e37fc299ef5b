//! The congestion window of one port pair, which all queue pairs with that peer fill together. So
//! opening more of them takes no more of a link. Windows are in packets.

use std::time::Duration;

use super::cubic::{Cubic, KEPT};
use super::judge::LossJudge;
use super::{Gains, MARKS_REMEMBERED_ROUNDS};
use crate::proto::Time;
use crate::proto::flow::Rtt;

/// A window below one packet becomes a pause between packets. This minimum lets a thousand senders
/// share a queue of sixty packets.
const MIN_WINDOW: f64 = 1.0 / 16.0;
/// The longest such pause. It is well short of any timeout.
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// With spare capacity, the window grows by at least this share in each round trip.
const REFILL: f64 = 0.125;
/// A window below this share of its peak is still recovering from cuts.
const REGAINED: f64 = 0.7;
/// What each cut behind a queue leaves of the peak, so that a path that has become slower or busier
/// does not count as recovering for ever.
const PEAK_KEPT: f64 = 0.95;
/// The round trips that a [`Trial`] lasts, and those from one to the next.
const TRIAL_ROUNDS: u32 = 2;
const ROUNDS_BETWEEN_TRIALS: u32 = 48;
/// A loss deepens a cut only if its packet left within this many round trips, or this time. Older
/// losses are a backlog, and shrinking the window for them would make their repair take seconds.
const FLOOD_ROUNDS: u32 = 4;
const FLOOD_SPAN: Duration = Duration::from_secs(1);
/// A window that loss leaves with less than this share of itself starts afresh.
const FAR_BELOW: f64 = 0.25;
/// A smaller window has one packet in flight, so that a round trip is one loss or one ack.
const FEW: f64 = 1.5;
/// Packets are spread over this share of a round trip: while the window doubles, and later.
const PACE_DOUBLING: f64 = 0.5;
const PACE: f64 = 0.8;
/// A turn sends at most what is paced out in the first of these times. After a late timer, the
/// sender may catch up by at most the second.
const BURST: Duration = Duration::from_micros(500);
const CATCH_UP: Duration = Duration::from_millis(1);
/// A standing queue spaces packets out by itself, so behind one those times may be these shares of
/// its delay. Longer trains take fewer system calls and acks.
const BURST_DIVISOR: u32 = 4;
const CATCH_UP_DIVISOR: u32 = 2;
/// That lengthens a turn to this many packets at most, which is about what TCP sends at once. A
/// host's queue drops a train whole, so longer ones would take most of the loss.
const QUEUED_TURN: f64 = 4.0;
/// Doubling ends without a loss once a queue is this long and half of the round trip (RFC 9406). The
/// path is then full, and we have at least as much in flight as those who were there before us.
const QUEUE_ENDS_DOUBLING: Duration = Duration::from_millis(4);
/// For this long after a cut, a turn is a share of the window, since that may be all queue.
const CUT_REMEMBERED: Duration = Duration::from_secs(1);
const TURNS_AFTER_CUT: f64 = 4.0;
/// Even then it may send what is paced out in this time, or a fast path could not be kept busy.
const LEAST_BURST: Duration = Duration::from_micros(100);
/// The weight of a sample in the smoothed round trip.
const RTT_GAIN: f64 = 0.125;

/// When a path takes more packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Opening {
    Now,
    At(Time),
    /// Once packets leave the network.
    OnAck,
}

/// What one ack says about a path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delivery {
    /// When the packet that it answers was sent.
    pub sent_at: Time,
    pub acked: u32,
    pub marked: u32,
}

#[derive(Clone, Copy, Debug)]
struct Cut {
    at: Time,
    /// The window and its growth before the cut, to go back to if the losses prove false.
    undo: (f64, Option<Cubic>),
    /// The losses that it answers and that have not proved false.
    losses: u32,
}

/// A short cut that tests whether there really is no queue. A sender that has never seen the path
/// empty takes a full queue for part of it, and would excuse the very loss that it causes.
#[derive(Clone, Copy, Debug)]
struct Trial {
    until: Time,
    /// [`LossJudge::floor`] when the trial began. If it does not fall, there was no queue, and the
    /// window is restored.
    floor: Duration,
    kept: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct PathWindow {
    window: f64,
    initial: u32,
    /// The largest window that a cut has left: an estimate of what the path can carry.
    peak: f64,
    /// `None` in slow start, while the window doubles each round trip.
    growth: Option<Cubic>,
    judge: LossJudge,
    rtt: Option<Rtt>,
    in_flight: u32,
    /// When the first ack came. What was sent before then was not paced.
    first_ack_at: Option<Time>,
    /// When the window was last mostly in use. It grows only then, since an unused window says
    /// nothing about what the path carries.
    filled_at: Option<Time>,
    /// When the packets so far will have been paced out.
    paced_until: Time,
    cut: Option<Cut>,
    trial: Option<Trial>,
    next_trial: Time,
    marked_at: Option<Time>,
}

impl PathWindow {
    /// A window that starts at `initial`, though `first` packets may go before the first ack.
    pub(crate) fn new(initial: u32, first: u32) -> Self {
        Self {
            window: first.into(),
            initial,
            peak: 0.0,
            growth: None,
            judge: LossJudge::default(),
            rtt: None,
            in_flight: 0,
            first_ack_at: None,
            filled_at: None,
            paced_until: Time::ZERO,
            cut: None,
            trial: None,
            next_trial: Time::ZERO,
            marked_at: None,
        }
    }

    pub(crate) fn packets(&self) -> u32 {
        (self.window as u32).saturating_add(1)
    }

    pub(crate) fn rtt(&self) -> Option<Rtt> {
        self.rtt
    }

    pub(crate) fn opening(&self, now: Time) -> Opening {
        if f64::from(self.in_flight) + 0.5 >= self.window && self.in_flight > 0 {
            Opening::OnAck
        } else if self.paced_until > now {
            Opening::At(self.paced_until)
        } else {
            Opening::Now
        }
    }

    /// The most packets for one turn, while it is [open](Self::opening).
    ///
    /// That may be a little more than there is room for. Otherwise each gain of one packet would
    /// become a turn of its own, and stay one, since acks free window in the pieces that it was spent in.
    pub(crate) fn quota(&self, now: Time) -> u16 {
        let room = self.window - f64::from(self.in_flight);
        let Some(rtt) = self.rtt else { return room.max(1.0) as u16 };
        let sent_in = |span: Duration| self.window * span.div_duration_f64(rtt.smoothed());
        let was_cut = self.cut.is_some_and(|cut| now - cut.at < CUT_REMEMBERED);
        let most = if was_cut {
            sent_in(LEAST_BURST).max(self.window / TURNS_AFTER_CUT)
        } else {
            f64::MAX
        };
        // After a loss, or while recovering, much depends on whether there is a queue. So turns are
        // short, or our own bursts would look like one.
        let is_judged = self.is_regaining() || self.judge.has_lost_lately(now);
        let burst = if is_judged { self.judge.unnoticed(BURST) } else { BURST };
        let queued = sent_in(self.judge.queue() / BURST_DIVISOR).min(QUEUED_TURN);
        most.min(sent_in(burst).max(queued)).min(room + self.window / 4.0).max(1.0) as u16
    }

    /// Whether cuts have left it with much less than it once had.
    fn is_regaining(&self) -> bool {
        self.window < REGAINED * self.peak
    }

    /// A packet that was sent at `sent_at` is sent again because its ack is overdue. That is more
    /// often a stall than a loss, so it usually counts only once the next ack shows which. A window
    /// of about one packet counts it at once, since it may get no ack until it has shrunk.
    pub(crate) fn on_silence(&mut self, sent_at: Time, now: Time) {
        if self.window < FEW {
            self.on_loss(sent_at, now);
        }
    }

    /// Until when a window of about a packet holds even retransmissions back.
    pub(crate) fn pause(&self, now: Time) -> Option<Time> {
        Some(self.paced_until).filter(|&until| self.window < FEW && until > now)
    }

    /// The most packets to send again now. They may exceed the window by half, so that the cut that
    /// their loss caused does not hold them up.
    pub(crate) fn repair_quota(&self, in_flight: u32) -> u16 {
        (1.5 * self.window - f64::from(self.in_flight.max(in_flight))) as u16
    }

    /// Replaces a flow's part of the packets in flight.
    pub(crate) fn recount(&mut self, before: u16, now: u16) {
        self.in_flight = self.in_flight - u32::from(before) + u32::from(now);
    }

    /// `packets` are leaving, and are not yet [counted](Self::recount).
    pub(crate) fn on_send(&mut self, packets: u16, now: Time) {
        let (used, pace) = if self.growth.is_none() { (0.5, PACE_DOUBLING) } else { (0.75, PACE) };
        // It rounds as `opening` does, or a small window could be full without counting as used.
        if f64::from(self.in_flight + u32::from(packets)) + 0.5 >= used * self.window {
            self.filled_at = Some(now);
        }
        if let Some(rtt) = self.rtt {
            let lag = CATCH_UP.max(self.judge.queue() / CATCH_UP_DIVISOR);
            let (pace, lag) = if self.window < 1.0 { (1.0, Duration::ZERO) } else { (pace, lag) };
            let nanos =
                rtt.smoothed().as_nanos() as u64 as f64 * pace * f64::from(packets) / self.window;
            let from = self
                .paced_until
                .as_nanos()
                .max(now.as_nanos().saturating_sub(lag.as_nanos() as u64));
            // Retransmissions do not wait for the pace, and must not run up a long debt.
            let latest = now + MAX_PAUSE.min(Duration::from_nanos(nanos as u64) + rtt.smoothed());
            self.paced_until = Time::from_nanos(from.saturating_add(nanos as u64)).min(latest);
        }
    }

    pub(crate) fn on_ack(&mut self, delivery: Delivery, gains: &Gains, now: Time) {
        let (sample, acked) = (now - delivery.sent_at, f64::from(delivery.acked));
        Rtt::observe(&mut self.rtt, sample, RTT_GAIN);
        if self.first_ack_at.is_none() {
            self.first_ack_at = Some(now);
            self.window = self.window.min(self.initial.max(self.in_flight).into());
        }
        self.judge.on_ack(delivery.sent_at, acked, self.window, now);
        let rtt = self.rtt.map_or(sample, |rtt| rtt.smoothed());
        if let Some(trial) = self.trial.take_if(|trial| now >= trial.until) {
            if trial.floor == self.judge.floor() {
                self.window /= trial.kept;
            } else {
                self.grow_from_here(now);
            }
        }
        if self.growth.is_none()
            && self.judge.is_mostly_queue()
            && self.judge.queue() > QUEUE_ENDS_DOUBLING
        {
            self.grow_from_here(now);
        }
        if delivery.marked > 0 {
            self.marked_at = Some(now);
            self.window =
                (self.window - gains.beta * f64::from(delivery.marked)).max(self.window.min(1.0));
        }
        let clean = f64::from(delivery.acked.saturating_sub(delivery.marked));
        let grows = self.filled_at.is_some_and(|filled| filled + rtt >= delivery.sent_at)
            && self.trial.is_none()
            && (self.window < FEW || self.cut.is_none_or(|cut| delivery.sent_at >= cut.at));
        if self.marked_at.is_some_and(|marked| now - marked <= MARKS_REMEMBERED_ROUNDS * rtt) {
            // Where queues mark, the baseline's small steps keep them shorter (6.1.2).
            self.window += if grows { clean * (gains.epsilon / self.window).min(1.0) } else { 0.0 };
            self.grow_from_here(now);
        } else if grows {
            let refills = self.judge.has_spare_capacity(delivery.sent_at, self.is_regaining());
            if refills && self.is_regaining() && self.growth.is_some() {
                // Otherwise, once refilling stops, the window would not grow until the old curve
                // had reached it.
                self.grow_from_here(now);
            }
            let least = self.window + if refills { REFILL * clean } else { 0.0 };
            let deep = self.judge.is_mostly_queue() || self.judge.joined_a_queue();
            self.window = match &mut self.growth {
                Some(cubic) => cubic.grow(self.window, clean, (rtt, deep), now).max(least),
                None => self.window + clean,
            };
        }
    }

    /// Starts a new curve, which is flat at the present window.
    fn grow_from_here(&mut self, now: Time) {
        self.growth = Some(Cubic::after_cut(None, self.window, self.window, now));
    }

    /// A packet that was sent at `sent_at` is lost. At most once a round trip, that costs a cut.
    pub(crate) fn on_loss(&mut self, sent_at: Time, now: Time) {
        if !self.judge.on_loss(sent_at) {
            return self.start_trial_if_due(sent_at, now);
        }
        if let Some(cut) = self.cut.as_mut().filter(|cut| sent_at <= cut.at) {
            cut.losses += 1;
            let (from, losses) = (cut.undo.0, f64::from(cut.losses));
            // A window that is many times too large falls to what got through. Cut by cut, that
            // would take many round trips of heavy loss.
            let is_news = self
                .rtt
                .is_none_or(|rtt| now - sent_at < FLOOD_SPAN.max(FLOOD_ROUNDS * rtt.smoothed()));
            if self.judge.note_flood(losses, from) && is_news {
                self.window = self.window.min((from - losses).max(FEW));
                // That may have been an outage, so from far below it doubles again.
                if self.window < FAR_BELOW * from {
                    self.growth = None;
                } else if self.growth.is_some() {
                    self.grow_from_here(now);
                }
            }
            return;
        }
        self.trial = None;
        let (from, doubling) = (self.window, self.growth.is_none());
        self.cut = Some(Cut { at: now, undo: (from, self.growth), losses: 1 });
        // In slow start, the window has doubled once more by the time that the loss is noticed.
        let usual = if doubling || from < 1.0 { 0.5 } else { KEPT };
        self.window = (from * self.judge.share_to_keep().map_or(usual, |share| share.max(usual)))
            .max(MIN_WINDOW);
        let peak_kept = if self.judge.met_no_queue(sent_at) { 1.0 } else { PEAK_KEPT };
        self.peak = self.window.max(peak_kept * self.peak);
        // Packets before the first ack leave unpaced, so their loss says little about our fair
        // share, and does not end slow start.
        if self.first_ack_at.is_some_and(|first| sent_at >= first) {
            // After slow start the curve normally aims at the halved window. But a deep queue may
            // be another sender's, which will not halve, so there it aims at the whole.
            let plateau =
                if doubling && !self.judge.is_mostly_queue() { self.window } else { from };
            self.growth = Some(Cubic::after_cut(self.growth.as_ref(), plateau, self.window, now));
        }
        tracing::trace!(from, to = self.window, "loss cuts a path's window");
    }

    fn start_trial_if_due(&mut self, sent_at: Time, now: Time) {
        if let Some(rtt) = self.rtt.map(|rtt| rtt.smoothed())
            && self.growth.is_some()
            && self.trial.is_none()
            && now >= self.next_trial
            && self.judge.met_no_queue(sent_at)
        {
            // Lost packets hold part of the window, and the rest must be too little to fill a queue.
            let kept = KEPT * (1.0 - self.judge.excused(sent_at));
            self.trial =
                Some(Trial { until: now + TRIAL_ROUNDS * rtt, floor: self.judge.floor(), kept });
            self.next_trial = now + ROUNDS_BETWEEN_TRIALS * rtt;
            self.window *= kept;
        }
    }

    /// A packet that was sent at `sent_at`, and `counted_at` as lost, has arrived after all.
    pub(crate) fn on_false_loss(&mut self, sent_at: Time, counted_at: Time) {
        self.judge.on_false_loss();
        if let Some(cut) = self.cut.as_mut().filter(|cut| (sent_at..=counted_at).contains(&cut.at))
        {
            cut.losses -= 1;
        }
        if let Some(Cut { undo: (window, growth), .. }) = self.cut.take_if(|cut| cut.losses == 0) {
            tracing::trace!(from = self.window, to = window, "a cut is undone");
            (self.window, self.growth) = (self.window.max(window), growth);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Profile;

    const RTT: Duration = Duration::from_millis(10);

    /// Sends `packets` at `now`, has them acknowledged after `rtt`, and returns that time.
    fn round(path: &mut PathWindow, packets: u32, rtt: Duration, now: Time) -> Time {
        path.on_send(packets as u16, now);
        for _ in 0..packets {
            let delivery = Delivery { sent_at: now, acked: 1, marked: 0 };
            path.on_ack(delivery, &Gains::of(&Profile::local()), now + rtt);
        }
        now + rtt
    }

    /// A window of 80 packets that has built a queue.
    fn queued() -> (PathWindow, Time) {
        let mut path = PathWindow::new(20, 20);
        let now = round(&mut path, 20, RTT, Time::ZERO);
        let now = round(&mut path, 40, 2 * RTT, now);
        let now = round(&mut path, 2, 2 * RTT, now + RTT);
        (path, now)
    }

    #[test]
    fn a_window_doubles_only_while_it_is_used() {
        let (mut path, now) = queued();
        round(&mut path, 10, RTT, now + 10 * RTT);
        assert_eq!(path.window, 80.0);
    }

    #[test]
    fn the_losses_of_one_round_cost_one_cut_which_is_undone_if_all_prove_false() {
        let (mut path, sent) = queued();
        (0..3).for_each(|_| path.on_loss(sent, sent + RTT));
        for window in [40.0, 40.0, 80.0] {
            path.on_false_loss(sent, sent + RTT);
            assert_eq!(path.window, window);
        }
    }

    #[test]
    fn a_window_that_is_mostly_lost_falls_to_what_got_through() {
        let (mut path, sent) = queued();
        (0..70).for_each(|_| path.on_loss(sent, sent + RTT));
        assert_eq!(path.window, 10.0);
    }

    #[test]
    fn doubling_ends_once_the_round_trip_is_mostly_queue() {
        let (mut path, mut now) = queued();
        for _ in 0..3 {
            let packets = path.packets();
            now = round(&mut path, packets, 3 * RTT, now);
        }
        assert!(path.window < 200.0, "{}", path.window);
        assert!(path.quota(now) == QUEUED_TURN as u16, "behind a queue, turns are longer");
    }

    #[test]
    fn any_window_that_is_kept_full_grows() {
        for tenths in 10..80 {
            let (mut path, now) = queued();
            let (window, now) = (f64::from(tenths) / 10.0, now + 100 * RTT);
            path.window = window;
            path.grow_from_here(now);
            while path.opening(now) != Opening::OnAck {
                path.on_send(1, now);
                path.recount(0, 1);
            }
            let delivery = Delivery { sent_at: now, acked: 1, marked: 0 };
            path.on_ack(delivery, &Gains::of(&Profile::local()), now + 2 * RTT);
            assert!(path.window > window, "{window}");
        }
    }

    #[test]
    fn a_window_below_one_packet_is_a_pause() {
        let (mut path, mut now) = queued();
        for _ in 0..50 {
            now = now + RTT;
            path.on_loss(now, now);
        }
        path.on_send(1, now);
        assert!(path.opening(now) > Opening::At(now + 10 * RTT) && path.quota(now) == 1);
    }
}
