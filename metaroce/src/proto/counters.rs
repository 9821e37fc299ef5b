//! What happened, counted by cause (9.1).

use std::ops::AddAssign;
use std::time::Duration;

use crate::wire::{Ack, AckStatus, DecodeError, NakCode};

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Counts for one queue pair, or for a device and all the queue pairs it ever had.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
            /// Measured round-trip times.
            pub rtt: RttHistogram,
        }

        impl Counters {
            /// Each count with the name of its field.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }

        impl AddAssign<&Self> for Counters {
            fn add_assign(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
                for (sum, count) in self.rtt.0.iter_mut().zip(other.rtt.0) {
                    *sum += count;
                }
            }
        }
    };
}

counters! {
    /// Data packets sent, retransmissions included.
    packets_sent,
    /// Their payload bytes.
    bytes_sent,
    /// The trains that carried them.
    trains_sent,
    /// Data packets delivered, each once.
    packets_received,
    /// Their payload bytes.
    bytes_received,
    /// Data packets that arrived marked Congestion Experienced.
    ce_received,
    /// Congestion marks on our packets that the peer reported.
    cnp_received,

    /// Retransmissions of any kind.
    retransmits,
    /// Retransmissions because a selective ack showed a gap.
    retransmits_by_sack,
    /// Retransmissions because of a timeout.
    retransmits_by_timeout,
    /// Eager retransmissions of a flow's last packet.
    retransmits_eager,
    /// Retransmissions received that were needed.
    necessary_retransmits_received,
    /// Retransmissions received of packets that had already arrived.
    spurious_retransmits_received,
    /// Retransmissions received that a timeout caused, and that were needed.
    necessary_timeouts_received,
    /// Retransmissions received that a timeout caused, of packets that had already arrived.
    spurious_timeouts_received,
    /// Expiries of a flow's retransmission timer.
    timeouts,
    /// Changes of a flow's source port.
    entropy_changes,
    /// Moves of a flow to another port pair.
    port_changes,

    /// Acknowledgments sent, of any status.
    acks_sent,
    /// Acknowledgments sent that reported a congestion mark.
    acks_sent_with_cnp,
    /// Acknowledgments sent that reported a gap.
    sacks_sent,
    /// Acknowledgments received and applied, of any status.
    acks_received,

    /// BRNRs sent.
    brnr_sent,
    /// Packets of ours that a BRNR refused.
    brnr_bits_received,
    /// Retries when a BRNR's backoff ran out.
    brnr_probes_sent,
    /// HRNRs sent.
    hrnr_sent,
    /// HRNRs received.
    hrnr_received,
    /// RNR-Cancels sent.
    rnr_cancels_sent,
    /// RNR-Cancels received that ended a backoff.
    rnr_cancels_applied,
    /// RNR-Cancels received when there was no backoff to end.
    rnr_cancels_dropped,

    /// Flow ID Unsupported NAKs sent.
    flow_naks_sent,
    /// Invalid Request NAKs sent.
    invalid_request_naks_sent,
    /// Address Invalid NAKs sent.
    address_naks_sent,
    /// Operational Error NAKs sent.
    operational_naks_sent,
    /// Flow ID Unsupported NAKs received.
    flow_naks_received,
    /// Invalid Request NAKs received.
    invalid_request_naks_received,
    /// Address Invalid NAKs received.
    address_naks_received,
    /// Operational Error NAKs received.
    operational_naks_received,
    /// NAKs received with a status that is not defined.
    unrecognized_naks_received,
    /// Echo requests sent.
    echoes_sent,
    /// Echo requests answered.
    echoes_answered,
    /// Probes that proved a path at set-up, or that keep one open through NAT.
    probes_sent,

    /// Messages that unreliable datagram queue pairs sent. They do not count as data packets.
    datagrams_sent,
    /// Their payload bytes.
    datagram_bytes_sent,
    /// Messages that unreliable datagram queue pairs received.
    datagrams_received,
    /// Their payload bytes.
    datagram_bytes_received,

    /// Times that QWND_min prevented a decrease.
    qwnd_min_hits,
    /// Times that QWND_max prevented an increase.
    qwnd_max_hits,
    /// Packets by which rate hints reduced the window.
    rate_reductions,
    /// Flows that rate hints reduced to nothing.
    rate_deactivations,

    /// Datagrams too short for their opcode.
    dropped_too_short,
    /// Datagrams with a wrong mCRC.
    dropped_bad_crc,
    /// Datagrams of another transport.
    dropped_foreign_transport,
    /// Packets of another version.
    dropped_bad_version,
    /// Packets for a queue pair that does not exist.
    dropped_unknown_qp,
    /// Packets for a queue pair that is not connected.
    dropped_qp_not_ready,
    /// Packets from a queue pair that is not the peer.
    dropped_source_qp_mismatch,
    /// Packets for a flow that is not supported or not in use.
    dropped_unknown_flow,
    /// Packets with a reserved or unsupported opcode.
    dropped_bad_opcode,
    /// Control packets of an unknown type, and echo responses that nobody waits for.
    dropped_control,
    /// Data packets that had already arrived.
    dropped_duplicate,
    /// Data packets beyond the receive window.
    dropped_out_of_window,
    /// Data packets sent before their flow's FSNs last wrapped, or before the queue pair was reset.
    dropped_stale,
    /// Writes of no bytes, which the wire forbids.
    dropped_zero_length,
    /// Responses that match no request.
    dropped_unmatched_response,
    /// Acks that held nothing new.
    dropped_ack_stale,
    /// Acks whose Cumulative FSN was never sent.
    dropped_ack_cumulative_unsent,
    /// Acks whose Max FSN was never sent.
    dropped_ack_max_unsent,
    /// Acks whose Max FSN is before their Cumulative FSN.
    dropped_ack_inverted,
    /// NAKs whose FSN, tag and MSN are not those of one packet.
    dropped_nak_unmatched,
    /// Acks older than MaxAckAge, or than all the packets that they could answer.
    dropped_ack_too_old,
    /// Unreliable datagrams with another Q_Key than their queue pair's.
    dropped_datagram_bad_qkey,
    /// Unreliable datagrams that found no receive.
    dropped_datagram_no_receive,
    /// Unreliable datagrams that were longer than their receive.
    dropped_datagram_too_long,
    /// Answers that were not sent because too many were queued, or because of the rate limit on
    /// answers.
    replies_suppressed,
    /// Asynchronous events that were lost because nobody read the earlier ones.
    events_lost,
}

impl Counters {
    pub(crate) fn count_undecodable(&mut self, error: DecodeError) {
        *match error {
            DecodeError::TooShort => &mut self.dropped_too_short,
            DecodeError::BadCrc => &mut self.dropped_bad_crc,
            DecodeError::ForeignTransport(_) => &mut self.dropped_foreign_transport,
            DecodeError::Version(_) => &mut self.dropped_bad_version,
        } += 1;
    }

    pub(crate) fn count_ack_sent(&mut self, ack: &Ack) {
        self.acks_sent += 1;
        self.acks_sent_with_cnp += u64::from(ack.cnp > 0);
        *match ack.status {
            AckStatus::InOrder => return,
            AckStatus::OutOfOrder => &mut self.sacks_sent,
            AckStatus::Brnr(_) => &mut self.brnr_sent,
            AckStatus::Hrnr(_) => &mut self.hrnr_sent,
            AckStatus::Nak(NakCode::FlowUnsupported) => &mut self.flow_naks_sent,
            AckStatus::Nak(NakCode::InvalidRequest) => &mut self.invalid_request_naks_sent,
            AckStatus::Nak(NakCode::AddressInvalid) => &mut self.address_naks_sent,
            AckStatus::Nak(_) => &mut self.operational_naks_sent,
        } += 1;
    }

    pub(crate) fn count_ack_received(&mut self, ack: &Ack) {
        self.acks_received += 1;
        self.cnp_received += u64::from(ack.cnp);
        *match ack.status {
            AckStatus::InOrder | AckStatus::OutOfOrder | AckStatus::Brnr(_) => return,
            AckStatus::Hrnr(_) => &mut self.hrnr_received,
            AckStatus::Nak(NakCode::FlowUnsupported) => &mut self.flow_naks_received,
            AckStatus::Nak(NakCode::InvalidRequest) => &mut self.invalid_request_naks_received,
            AckStatus::Nak(NakCode::AddressInvalid) => &mut self.address_naks_received,
            AckStatus::Nak(NakCode::OperationalError) => &mut self.operational_naks_received,
            AckStatus::Nak(NakCode::Unrecognized(_)) => &mut self.unrecognized_naks_received,
        } += 1;
    }
}

/// Round-trip times in buckets whose bounds double, from 1 µs up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RttHistogram([u64; Self::BUCKETS]);

impl RttHistogram {
    const BUCKETS: usize = 24;

    pub(crate) fn record(&mut self, rtt: Duration) {
        let bucket = (u128::BITS - rtt.as_micros().leading_zeros()) as usize;
        self.0[bucket.min(Self::BUCKETS - 1)] += 1;
    }

    /// Each bucket's exclusive upper bound, and how many samples lie between it and the one before.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> + use<> {
        (0..).map(|bucket| Duration::from_micros(1 << bucket)).zip(self.0).take(Self::BUCKETS)
    }
}
