//! Every setting, declared once. Validation, profile files and the manual's table follow from it.

use std::time::Duration;

use super::setting::Range::{Flag, Number, OneOf, Time, TimeOrOff, Whole};
use super::setting::{choice, settings};
use super::time::{ZERO, ms, secs, us};

/// The longest that any timer may be set to, which keeps sums of times far from overflow.
const HOUR: Duration = secs(3600);
/// The last step of table 8.4.
const LONGEST_BACKOFF: Duration = us(163_840);

// Each line reads: name: type = value in the `local` preset, allowed range, section of the spec.
settings! {
    /// How traffic is spread over flows (7.3, 7.4).
    flows: Flows {
        /// The most flows to send on, raised to one for each port pair. While `adaptive`, those
        /// after the sixteenth are used only where the path is too long for the others' windows.
        transmit: u16 = 64, Whole(1..=256), "7.3";
        /// The most flows to accept.
        receive: u16 = 64, Whole(1..=256), "7.3";
        /// Another flow is started when each could have this window, in packets.
        average_window: u16 = 15, Whole(1..=256), "7.4.2";
        /// The most packets sent on one flow in one turn.
        train: u16 = 64, Whole(1..=64);
        /// The most turns that a queue pair takes in a row while others wait. With several, messages
        /// to different peers end one after another, and not all at the last moment.
        turns: u16 = 1, Whole(1..=256);
        /// Whether a flow waits for enough window to make a train. If not, packets go singly while
        /// the windows are the limit, and in trains, which save acks, while the port is.
        gather: bool = true, Flag;
    }

    /// How loss is detected and repaired (4.5 to 4.7).
    recovery: Recovery {
        /// The lower bound of the retransmission timeout.
        min_rto: Duration = ms(5), Time(us(1)..=HOUR), "4.5.2";
        /// The upper bound of the retransmission timeout, unless the round trip itself is longer.
        max_rto: Duration = ms(100), Time(us(1)..=HOUR), "4.5.2";
        /// ρ, added to the timeout.
        rto_offset: Duration = ms(5), Time(ZERO..=HOUR), "4.5.2";
        /// How many packets a timeout retransmits at once; 256 means all.
        rto_burst: u16 = 8, Whole(1..=256), "4.5.3";
        /// How many timeouts in a row keep their spacing before it starts to double.
        linear_timeouts: u8 = 3, Whole(0..=255), "4.5.2";
        /// The round-trip time assumed until one is measured.
        default_rtt: Duration = ms(2), Time(us(1)..=HOUR), "6.1.3";
        /// α_qp, the weight of a sample in the queue pair's smoothed RTT.
        alpha_qp: f64 = 0.125, Number(0.0001..=1.0), "4.5.1";
        /// α_f, the weight of a sample in a flow's smoothed RTT.
        alpha_flow: f64 = 0.125, Number(0.0001..=1.0), "4.5.1";
        /// An ack older than this many round trips is discarded.
        max_ack_age: u16 = 64, Whole(1..=32767), "4.2.3";
        /// An ack younger than this is never too old, whatever the round-trip time.
        ack_age_floor: Duration = secs(2), Time(ZERO..=secs(4));
        /// Whether a gap in a selective ack counts as loss.
        sack: SackMode = SackMode::Immediate, OneOf(SackMode::WORDS), "4.6.1";
        /// If `sack` is delayed, the share of the flow window by which packets may be reordered.
        reorder_tolerance: f64 = 0.5, Number(0.0..=1.0), "4.6.1";
        /// Whether to retransmit overdue packets before the timeout.
        eager: bool = true, Flag, "4.7";
        /// The least silence after which an eager retransmission is sent.
        min_eager_delay: Duration = us(500), Time(us(1)..=HOUR), "4.7";
        /// How long the ack of a small message waits for a reply to travel with.
        ack_delay: Duration = us(2), Time(ZERO..=secs(1)), "4.2.2";
        /// How much longer the timers wait when all flows fall silent at once, as they do when the
        /// peer's process is held up.
        stall_grace: Duration = ms(100), Time(ZERO..=HOUR), "4.5.2";
        /// Every packet asks for an ack while its flow's window is below this.
        small_window: u16 = 4, Whole(0..=256), "4.2.1";
    }

    /// How the windows grow and shrink (6.1). Windows are in packets.
    congestion: Congestion {
        /// The algorithm that steers ε, β and λ.
        algorithm: Algorithm = Algorithm::Baseline, OneOf(Algorithm::WORDS), "6.2";
        /// Whether, under the baseline, each port pair also has a window that all queue pairs with
        /// that peer share, and that follows loss as TCP's does. It needs `rate.per_peer`.
        adaptive: bool = true, Flag;
        /// The queueing delay that the delay algorithm aims for.
        target_delay: Duration = ms(1), Time(us(1)..=HOUR);
        /// ε, the increase in each round trip.
        epsilon: f64 = 2.0, Number(1.0..=100.0), "6.1.2";
        /// β, the decrease for each marked packet.
        beta: f64 = 0.5, Number(0.125..=1.0), "6.1.2";
        /// λ, the decrease for each lost packet.
        lambda: f64 = 0.25, Number(0.125..=1.0), "6.1.2";
        /// QWND_min, the smallest window of a queue pair.
        qwnd_min: u32 = 2, Whole(1..=65536), "6.1.2";
        /// FWND_max, the largest window of a flow.
        fwnd_max: u16 = 128, Whole(1..=256), "6.1.1";
        /// Whether a flow slower than the queue pair's average leaves increases to the others.
        skip_slow_flows: bool = true, Flag, "6.1.2";
        /// If so, the share by which its RTT may exceed another flow's before window moves there.
        rtt_tolerance: f64 = 0.25, Number(0.0..=10.0);
        /// The most that is sent before the first ack: QWND_max in fast start.
        initial_window: u32 = 120, Whole(1..=65536), "6.1.3";
        /// Whether a window that left fast start below that doubles each round trip until it gets
        /// there, unless it has ever been cut. Otherwise small first messages slow the later ones.
        catch_up: bool = false, Flag;
        /// The window that a flow gets before the next is started.
        fast_start_burst: u16 = 15, Whole(1..=100), "6.1.3";
        /// How long a queue pair must be idle to enter fast start again, if it ever does.
        fast_start_idle: Option<Duration> = None, TimeOrOff(us(1)..=HOUR), "6.1.3";
    }

    /// How a rate hint becomes a cap on the window: γ × rate × (RTT + ω) (6.3.2).
    rate: Rate {
        /// Whether hints cap the window at all.
        obey_hints: bool = true, Flag, "6.3";
        /// A peer that is done after at most this many packets gives up its share of our hints at
        /// once. Any other keeps it until it has been quiet for a while.
        brief: u16 = 0, Whole(0..=4096), "6.3.1";
        /// γ, headroom in proportion to the round-trip time.
        gamma: f64 = 1.0, Number(1.0..=1000.0), "6.3.2";
        /// ω, fixed headroom.
        omega: Duration = us(250), Time(ZERO..=HOUR), "6.3.2";
        /// Whether RTT is the least seen, which a queue cannot inflate, or else the smoothed one.
        use_min_rtt: bool = true, Flag, "6.3.2";
        /// Whether the queue pairs that have one peer device pool their caps, and spend them in turn.
        per_peer: bool = true, Flag;
        /// Whether an echo with the first packet also counts towards the least RTT. Where acks have
        /// priority, it keeps a sender that joins a busy link from taking the queue for the path.
        probe_rtt: bool = false, Flag;
        /// The window below which a hint does not shrink a low-numbered flow.
        fwnd_floor: u16 = 2, Whole(0..=256), "6.3.3";
    }

    /// What happens when a receiver is not ready (4.10).
    rnr: Rnr {
        /// The wait we ask for when no receive is posted, rounded up to a step of table 8.4.
        brnr_backoff: Duration = us(5120), Time(us(1)..=LONGEST_BACKOFF), "8.5.6";
        /// The wait we ask for when the queue pair is not ready, rounded likewise.
        hrnr_backoff: Duration = us(5120), Time(us(1)..=LONGEST_BACKOFF), "8.5.6";
        /// Whether we double the wait each time that the same message is refused again.
        exponential: bool = true, Flag, "4.10";
        /// How long the peer's queue pair may stay not ready before ours fails.
        hrnr_limit: Duration = secs(10), Time(ZERO..=HOUR), "5.4";
    }

    /// When a flow changes its source port and its plane (4.8, 7.5).
    failover: Failover {
        /// How many timeouts are retried on the same source port.
        retries_before_entropy_change: u8 = 0, Whole(0..=255), "4.8";
        /// How many source ports are tried in vain before another port pair is.
        port_migration_limit: u8 = 1, Whole(0..=255), "5.4";
        /// How long a peer's port stays unused after it was reported down.
        debounce: Duration = ms(5), Time(ZERO..=HOUR), "7.5.7";
        /// How often a silent port pair is sent an echo while there is traffic.
        probe_interval: Duration = ms(20), Time(us(1)..=HOUR), "7.5";
        /// When a silent port pair is tried with data anyway, for peers that answer no echo.
        retry_interval: Duration = secs(5), Time(us(1)..=HOUR), "7.5";
    }

    /// How packets are marked and messages framed.
    packets: Packets {
        /// The DSCP of data.
        data_dscp: u8 = 0, Whole(0..=63), "4.2.2";
        /// The DSCP of acks. If it equals that of data, an ack can share a reply's system call.
        ack_dscp: u8 = 0, Whole(0..=63), "4.2.2";
        /// Whether a plain send ends with the Send Last opcode.
        send_last: bool = true, Flag, "8.8.3";
    }

    /// When work is given up.
    limits: Limits {
        /// How long a queue pair tries without progress, unless its own `timeout` is set.
        qp_timeout: Duration = secs(5), Time(us(1)..=HOUR), "10.4";
        /// The least that a queue pair's own `timeout` and `retry_cnt` are raised to.
        min_qp_timeout: Duration = secs(2), Time(ZERO..=HOUR), "10.4";
        /// How long one work request may take from its first packet, if that is limited.
        wqe_timeout: Option<Duration> = None, TimeOrOff(us(1)..=HOUR), "5.4";
        /// How many read and atomic responses may be under way before requests get an HRNR.
        responses: u16 = 1024, Whole(1..=65535), "5.5";
        /// How long after its last packet a destroyed queue pair still answers retransmissions.
        linger: Duration = ms(50), Time(ZERO..=HOUR);
        /// Whether a completion that overflows its queue puts its tag in error.
        fail_on_cq_overflow: bool = true, Flag, "5.3.5";
    }
}

choice! {
    /// Whether a gap in a selective ack counts as loss (4.6.1).
    SackMode {
        /// At once: for fabrics that keep each flow in order.
        Immediate = "immediate",
        /// Once it is further behind than [`Recovery::reorder_tolerance`].
        Delayed = "delayed",
        /// Never: only timers detect loss.
        Off = "off",
    }
}

choice! {
    /// The built-in congestion control algorithms.
    Algorithm {
        /// React to ECN marks and loss (6.1).
        Baseline = "baseline",
        /// Also react to queueing delay, for networks that do not mark.
        Delay = "delay",
    }
}
