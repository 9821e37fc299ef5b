//! Whether an acknowledgment counts (4.2.3).

use super::flows::Flows;
use super::loss::LossTimers;
use crate::proto::Time;
use crate::proto::flow::DropReason;
use crate::proto::message::Frame;
use crate::proto::qp::context::Context;
use crate::wire::{Ack, AckStatus, NakCode};

/// When the packet that `ack` answers was sent, if the ack is to be applied to `flow`.
pub(super) fn screen(
    cx: &mut Context<'_>,
    flows: &Flows,
    timers: &LossTimers,
    flow: usize,
    ack: &Ack,
) -> Option<Time> {
    if flow >= flows.len() {
        cx.counters.dropped_unknown_flow += 1;
        return None;
    }
    let (window, now) = (flows.window(flow), cx.host.now);
    let echoed = now.when(ack.echo);
    let outcome = window.screen(ack, echoed.unwrap_or(now)).and_then(|()| {
        echoed.filter(|&echoed| timers.allows_age(flow, now - echoed)).ok_or(DropReason::TooOld)
    });
    let is_error = matches!(ack.status, AckStatus::Nak(code) if code != NakCode::FlowUnsupported);
    *match outcome {
        Ok(_) if is_error && window.frame(ack.cumulative).is_some_and(|it| !names(cx, ack, it)) => {
            &mut cx.counters.dropped_nak_unmatched
        }
        Ok(echoed) => return Some(echoed),
        Err(DropReason::Stale) if on_late_nak(cx, ack) => {
            cx.counters.count_ack_received(ack);
            return None;
        }
        Err(DropReason::Stale) => &mut cx.counters.dropped_ack_stale,
        Err(DropReason::CumulativeUnsent) => &mut cx.counters.dropped_ack_cumulative_unsent,
        Err(DropReason::MaxUnsent) => &mut cx.counters.dropped_ack_max_unsent,
        Err(DropReason::Inverted) => &mut cx.counters.dropped_ack_inverted,
        Err(DropReason::TooOld) => &mut cx.counters.dropped_ack_too_old,
    } += 1;
    tracing::trace!(qp = %cx.ends.ours, flow, max = ack.max.0, ?outcome, "dropping an ack");
    None
}

/// Whether the tag and the MSN of `nak` are those of the `frame` that has its FSN (table 8.5).
fn names(cx: &Context<'_>, nak: &Ack, frame: Frame) -> bool {
    let what = cx.queues.tags().describe(frame, cx.queues.terms());
    frame.tag == nak.tag && what.is_none_or(|what| what.msn == nak.cdmsn)
}

/// A read or an atomic can fail after its request was acknowledged. Says whether `ack` failed one.
pub(super) fn on_late_nak(cx: &mut Context<'_>, ack: &Ack) -> bool {
    let failed = if let AckStatus::Nak(code) = ack.status
        && code != NakCode::FlowUnsupported
        && let Some(echoed) = cx.host.now.when(ack.echo)
        && let Some(queues) = cx.queues.tags_mut().0.get_mut(ack.tag)
    {
        queues.sq.on_late_nak(ack.cdmsn, echoed, code.into())
    } else {
        false
    };
    if failed {
        cx.queues.review(ack.tag, cx.host.now, &mut cx.host.stores);
    }
    failed
}
