//! Tells loss that comes from congestion from loss that a path has anyway.
//!
//! A queue drops only when it is full, so loss that comes with no queue is the path's own. Its rate
//! is measured while there is no queue. Later, about that much loss is *excused*: it does not cut
//! the window. Any more is congestion.

use std::time::Duration;

use super::plateau::Plateau;
use crate::proto::Time;

/// A round trip shows no queue if it is within this, or within this share, of the least.
const NOISE: Duration = Duration::from_micros(150);
const NOISE_DIVISOR: u32 = 32;
/// The queue that a path with loss of its own may keep, to stay busy while it repairs: this long,
/// or this share of the least round trip.
const RESERVE: Duration = Duration::from_millis(2);
const RESERVE_DIVISOR: u32 = 4;
/// A standing queue shows in every sample of a period, which has at least so many and lasts at least
/// this share of the least round trip. Anything shorter may be a host that was held up.
const PERIOD_SAMPLES: u32 = 2;
const PERIOD_DIVISOR: u32 = 4;
/// A first round trip that is longer than the least by this share of it included a queue.
const JOINED_DIVISOR: u32 = 8;
/// The least and the most loss that is excused, when any is.
const EXCUSED: std::ops::RangeInclusive<f64> = 0.02..=0.3;
/// From this rate on, a path counts as having loss of its own.
const LOSSY: f64 = 0.003;
/// The packets over which the rate is measured, and how many clean ones it starts from.
const MEASURED_OVER: f64 = 4096.0;
const PRIOR: f64 = 32.0;
/// The most of its window that a cut leaves on a path with loss of its own.
const MAX_KEPT: f64 = 0.9;
/// After this many round trips without a queue, a path is taken to have spare capacity.
const CALM_ROUNDS: u32 = 8;
/// For this long after a loss, turns are kept too short to look like a queue.
const LOSS_REMEMBERED: Duration = Duration::from_secs(1);
/// The losses that may come together by chance.
const CLUSTER: f64 = 5.0;
/// While a queue keeps the rate from being measured, it halves in this time, or in so many round
/// trips if that is longer. Less loss is then excused, so cuts empty the queue, and the rate is
/// measured again.
const HALF_LIFE: Duration = Duration::from_millis(250);
const HALF_LIFE_ROUNDS: u32 = 64;

#[derive(Clone, Debug)]
pub(super) struct LossJudge {
    /// The first round trip, and the least.
    first: Option<Duration>,
    least: Duration,
    /// Delay up to this counts as no queue. It is derived from `least`.
    noise: Duration,
    /// Acks that come this soon after a packet left tell of the queue that earlier packets met. It
    /// is derived from `least` too.
    lag: Duration,
    /// The least sample of this period and of the one before; when this began, and its samples.
    recent: [Duration; 2],
    period: (Time, u32),
    /// By how much the lesser of those exceeds `least`.
    queue: Duration,
    /// When a queue last showed. A loss is found late, so what counts is whether one has shown
    /// since its packet was in the network. Until the first ack, anything could have.
    queue_at: Option<Time>,
    /// The packets that were lost, and all packets, while there was no queue.
    lost: f64,
    all: f64,
    halved_at: Time,
    /// The least round trip when that count began.
    floor: Duration,
    /// How many more losses are excused.
    credit: f64,
    /// When the latest packet that was lost had been sent.
    lost_at: Option<Time>,
    /// While there is a queue, for how long it has stayed the same.
    plateau: Option<Plateau>,
}

impl Default for LossJudge {
    fn default() -> Self {
        let (least, recent) = (Duration::MAX, [Duration::MAX; 2]);
        Self {
            first: None,
            least,
            noise: least / NOISE_DIVISOR,
            lag: Duration::ZERO,
            recent,
            period: (Time::ZERO, 0),
            queue: Duration::ZERO,
            queue_at: None,
            lost: 0.0,
            all: 0.0,
            halved_at: Time::ZERO,
            floor: least,
            credit: CLUSTER,
            lost_at: None,
            plateau: None,
        }
    }
}

impl LossJudge {
    /// The delay of the standing queue.
    pub(super) fn queue(&self) -> Duration {
        self.queue
    }

    fn reserve(&self) -> Duration {
        RESERVE.max(self.least / RESERVE_DIVISOR)
    }

    pub(super) fn met_no_queue(&self, sent_at: Time) -> bool {
        self.queue <= self.noise && self.queue_at.is_some_and(|at| at <= sent_at + self.lag)
    }

    pub(super) fn has_lost_lately(&self, now: Time) -> bool {
        self.lost_at.is_some_and(|at| now - at < LOSS_REMEMBERED)
    }

    /// Shortens a `burst` of sending so that the queue which it makes passes for noise. That is not
    /// worth the system calls if there is a longer queue anyway, or on a path shorter than the
    /// burst, whose window recovers from any cut in a moment.
    pub(super) fn unnoticed(&self, burst: Duration) -> Duration {
        if self.least > burst && self.queue <= burst + self.noise {
            burst.min(self.noise / 2)
        } else {
            burst
        }
    }

    /// The round trip that counts as having no queue. It falls if a much shorter one is seen.
    pub(super) fn floor(&self) -> Duration {
        self.floor
    }

    /// Whether the path had spare capacity when a packet was `sent_at`, so that only loss keeps the
    /// window small. That needs a measured loss rate. Or else it needs a long time without any
    /// queue, and either two losses in it or a path that has `carried_more`.
    pub(super) fn has_spare_capacity(&self, sent_at: Time, carried_more: bool) -> bool {
        let calm = self.queue_at.is_some_and(|at| sent_at - at >= CALM_ROUNDS * self.least);
        self.met_no_queue(sent_at)
            && (self.has_own_loss() || calm && (carried_more || self.lost >= 2.0))
    }

    fn has_own_loss(&self) -> bool {
        self.own_loss() >= LOSSY
    }

    /// Whether the round trip is mostly queue, so that the path is full with half the window too.
    pub(super) fn is_mostly_queue(&self) -> bool {
        self.queue > self.least
    }

    /// Whether a queue was there before us, as a round trip well below the first one shows. It may
    /// never empty, and so be far longer than it seems.
    pub(super) fn joined_a_queue(&self) -> bool {
        self.first
            .is_some_and(|first| first.saturating_sub(self.least) > self.least / JOINED_DIVISOR)
    }

    fn own_loss(&self) -> f64 {
        // A few losses are left out, since they may have come from a queue too brief to be seen.
        (self.lost - CLUSTER).max(0.0) / (self.all + PRIOR)
    }

    /// The loss rate that is excused, given the queue that a packet `sent_at` met.
    pub(super) fn excused(&self, sent_at: Time) -> f64 {
        if self.met_no_queue(sent_at) || self.has_own_loss() && self.queue <= self.reserve() {
            (2.0 * self.own_loss()).clamp(*EXCUSED.start(), *EXCUSED.end())
        } else {
            0.0
        }
    }

    /// An ack has come for `acked` packets of a `window`, of which the last was `sent_at`.
    pub(super) fn on_ack(&mut self, sent_at: Time, acked: f64, window: f64, now: Time) {
        let ((began, samples), sample) = (self.period, now - sent_at);
        if samples >= PERIOD_SAMPLES && now - began >= self.least / PERIOD_DIVISOR {
            self.end_period(sample, now);
        }
        self.first.get_or_insert(sample);
        self.period.1 = self.period.1.saturating_add(1);
        self.recent[0] = self.recent[0].min(sample);
        if sample < self.least {
            (self.least, self.noise) = (sample, noise_at(sample));
            self.lag = sample - sample / PERIOD_DIVISOR;
        }
        self.queue = self.recent[0].min(self.recent[1]) - self.least;
        if self.floor - self.least > self.noise {
            // The old floor included a queue, so the losses counted so far may have been
            // congestion.
            (self.lost, self.all, self.floor) = (0.0, 0.0, self.least);
        }
        if self.queue_at.is_none() {
            self.queue_at = Some(now + self.lag);
        } else if self.queue > self.noise {
            self.queue_at = self.queue_at.max(Some(now));
        }
        if self.met_no_queue(sent_at) {
            self.all += acked;
            if self.all > MEASURED_OVER {
                (self.lost, self.all, self.halved_at) = (self.lost / 2.0, self.all / 2.0, now);
            }
        } else if now - self.halved_at > HALF_LIFE.max(HALF_LIFE_ROUNDS * self.least) {
            (self.lost, self.halved_at) = (self.lost.min(self.lost.midpoint(CLUSTER)), now);
        }
        let excused = self.excused(sent_at);
        if excused > 0.0 {
            self.credit = (self.credit + excused * acked).min(CLUSTER + excused * window);
        }
    }

    /// Begins the next period with `sample`. If the route has grown longer, it forgets all that was
    /// measured on the old one.
    fn end_period(&mut self, sample: Duration, now: Time) {
        let rtt = self.recent[0].min(self.recent[1]);
        let (plateau, noise) = (&mut self.plateau, noise_at(rtt));
        if self.queue <= self.noise {
            *plateau = None;
        } else if plateau.get_or_insert(Plateau::new(rtt, now)).on_period(rtt, noise, now) {
            tracing::trace!(from = ?self.least, to = ?rtt, "a path has grown longer");
            *self = Self { first: Some(rtt.min(sample)), ..Self::default() };
        }
        (self.recent, self.period) = ([sample, self.recent[0]], (now, 0));
    }

    /// Counts the loss of a packet that was `sent_at`, and says whether it shows congestion.
    pub(super) fn on_loss(&mut self, sent_at: Time) -> bool {
        self.lost_at = self.lost_at.max(Some(sent_at));
        let excused = self.excused(sent_at) > 0.0 && self.credit >= 1.0;
        if excused {
            self.credit -= 1.0;
        } else if let Some(plateau) = &mut self.plateau {
            plateau.on_loss(sent_at);
        }
        if self.met_no_queue(sent_at) {
            (self.lost, self.all) = (self.lost + 1.0, self.all + 1.0);
        }
        !excused
    }

    /// Says whether so many `losses` in one `window` are more than any path has of its own. If so,
    /// what seemed to be no queue was a full one, and the rate that was measured is void.
    pub(super) fn note_flood(&mut self, losses: f64, window: f64) -> bool {
        let is_flood = losses > CLUSTER.max(EXCUSED.end() * window);
        if is_flood {
            (self.lost, self.all) = (0.0, 0.0);
        }
        is_flood
    }

    /// A packet that was counted as lost was only late.
    pub(super) fn on_false_loss(&mut self) {
        self.lost = (self.lost - 1.0).max(0.0);
    }

    /// On a path with loss of its own, the share of the window to keep so that the queue halves. A
    /// deeper cut would leave the link idle, since TCP flows are too slow on such a path to use
    /// what we give up.
    pub(super) fn share_to_keep(&self) -> Option<f64> {
        let wanted = || self.least + self.queue.min(self.reserve()) / 2;
        self.has_own_loss()
            .then(|| wanted().div_duration_f64(self.least + self.queue).min(MAX_KEPT))
    }
}

/// By how much round trips of about `rtt` may differ without a queue.
fn noise_at(rtt: Duration) -> Duration {
    NOISE.max(rtt / NOISE_DIVISOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: Duration = Duration::from_millis(10);

    /// A judge and its clock, after a clean start.
    struct Trial(LossJudge, Time);

    impl Trial {
        fn new() -> Self {
            let mut trial = Self(LossJudge::default(), Time::ZERO);
            trial.acks(100, 0);
            trial
        }

        /// One ack a millisecond, each behind a queue of so many microseconds.
        fn acks(&mut self, count: usize, queue_us: u64) {
            for _ in 0..count {
                self.1 = self.1 + Duration::from_millis(1);
                self.0.on_ack(self.1, 1.0, 50.0, self.1 + BASE + Duration::from_micros(queue_us));
            }
        }

        /// How many of 100 losses, one in each `spacing` packets, are taken for congestion.
        fn congestion_losses(&mut self, queue_us: u64, spacing: usize) -> usize {
            let mut lose_one = || {
                self.acks(spacing, queue_us);
                self.0.on_loss(self.1)
            };
            (0..100).filter(|_| lose_one()).count()
        }
    }

    #[test]
    fn any_loss_behind_a_queue_is_congestion_on_a_path_that_has_none_of_its_own() {
        let mut trial = Trial::new();
        for queue_us in [1000, 2000].repeat(50) {
            trial.acks(1000, queue_us);
            assert!(trial.0.on_loss(trial.1));
        }
    }

    #[test]
    fn a_delay_that_stays_the_same_through_several_losses_is_no_queue() {
        assert_eq!(Trial::new().congestion_losses(1000, 1000), 3);
    }

    #[test]
    fn loss_without_a_queue_excuses_as_much_behind_a_short_one_for_a_while() {
        let mut trial = Trial::new();
        assert!(trial.congestion_losses(0, 20) <= 5);
        assert!(Trial(trial.0.clone(), trial.1).congestion_losses(5000, 20) == 100);
        trial.acks(20, 1000);
        assert!(!trial.0.on_loss(trial.1));
        trial.acks(10_000, 1000);
        assert!(trial.0.on_loss(trial.1));
    }

    #[test]
    fn a_host_that_is_held_up_for_a_moment_is_no_queue() {
        let mut trial = Trial::new();
        let sent_at = trial.1;
        for _ in 0..20 {
            trial.0.on_ack(sent_at, 1.0, 50.0, sent_at + BASE + Duration::from_millis(2));
        }
        assert!(!trial.0.on_loss(sent_at));
    }

    #[test]
    fn a_burst_of_loss_is_congestion_even_where_no_queue_shows() {
        let mut trial = Trial::new();
        assert!((0..10).any(|_| trial.0.on_loss(trial.1)));
    }
}
