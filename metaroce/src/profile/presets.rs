//! The built-in profiles, as changes to `local`, whose values stand beside the settings.

use super::Profile;
use super::time::{ZERO, ms, secs, us};

/// The built-in profiles by name, the default first.
pub(super) fn presets() -> [(&'static str, Profile); 4] {
    [
        ("local", Profile::local()),
        ("long-distance", Profile::long_distance()),
        ("hardware", Profile::hardware()),
        ("hardware-long-distance", Profile::hardware_long_distance()),
    ]
}

impl Profile {
    /// For software endpoints some milliseconds apart: a larger first window and longer timers.
    pub fn long_distance() -> Self {
        let mut profile = Self::local();
        profile.flows.average_window = 60;
        profile.recovery.min_rto = ms(20);
        profile.recovery.max_rto = secs(1);
        profile.recovery.default_rtt = ms(50);
        profile.congestion.target_delay = ms(5);
        profile.congestion.epsilon = 32.0;
        profile.congestion.lambda = 0.5;
        profile.congestion.initial_window = 480;
        profile.failover.probe_interval = ms(100);
        profile.limits.qp_timeout = secs(15);
        profile.limits.linger = ms(500);
        profile
    }

    /// For a NIC within one site, or a simulated one. Its timers are too short for a process.
    pub fn hardware() -> Self {
        let mut profile = Self::local();
        profile.flows.average_window = 4;
        profile.flows.train = 4;
        profile.flows.turns = 16;
        profile.flows.gather = false;
        profile.recovery.min_rto = us(50);
        profile.recovery.max_rto = ms(10);
        profile.recovery.rto_offset = us(5);
        profile.recovery.default_rtt = us(20);
        profile.recovery.ack_age_floor = ZERO;
        profile.recovery.min_eager_delay = us(10);
        profile.recovery.stall_grace = ZERO;
        profile.recovery.ack_delay = ZERO;
        profile.congestion.adaptive = false;
        profile.congestion.target_delay = us(10);
        profile.congestion.epsilon = 8.0;
        profile.congestion.qwnd_min = 1;
        profile.congestion.rtt_tolerance = 0.02;
        profile.congestion.initial_window = 128;
        profile.congestion.catch_up = true;
        profile.congestion.fast_start_burst = 4;
        profile.rate.omega = us(6);
        profile.rate.per_peer = false;
        profile.rate.probe_rtt = true;
        profile.rate.brief = 48;
        profile.rate.fwnd_floor = 0;
        profile.rnr.brnr_backoff = us(640);
        profile.rnr.hrnr_backoff = us(640);
        profile.failover.debounce = us(500);
        profile.failover.probe_interval = us(200);
        profile.packets.data_dscp = 24;
        profile.packets.ack_dscp = 46;
        profile.limits.min_qp_timeout = ms(1);
        profile
    }

    /// For NICs at sites a millisecond or more apart: more window, gentler cuts, longer timers.
    pub fn hardware_long_distance() -> Self {
        let mut profile = Self::hardware();
        profile.flows.transmit = 256;
        profile.flows.receive = 256;
        profile.flows.average_window = 64;
        // Queue pairs share a port by turns, so single packets would lose out to others' trains.
        profile.flows.gather = true;
        profile.recovery.min_rto = ms(1);
        profile.recovery.max_rto = secs(1);
        profile.recovery.rto_offset = us(500);
        profile.recovery.default_rtt = ms(10);
        profile.recovery.min_eager_delay = us(500);
        profile.congestion.target_delay = us(100);
        profile.congestion.epsilon = 48.0;
        profile.congestion.beta = 0.125;
        // Fast start runs at the port's rate until the first ack (6.1.3), since ε would take a hundred
        // round trips to fill the path. A narrower link drops much of that, which must not cost the
        // whole window or lead to long timeouts.
        profile.congestion.initial_window = 32768;
        profile.congestion.lambda = 0.125;
        profile.recovery.linear_timeouts = 16;
        profile.congestion.fast_start_burst = 16;
        profile.rate.omega = us(100);
        profile.failover.debounce = ms(5);
        profile.failover.probe_interval = ms(10);
        profile.limits.min_qp_timeout = ms(100);
        profile
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::local()
    }
}
