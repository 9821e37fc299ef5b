//! Data packets against the earlier packets of their flow and message.

use std::fmt;
use std::time::Duration;

use metaroce::wire::{Data, DataOp, Fsn, Meth};

use super::{
    Context, Flow, HORIZON_PACKETS, History, Requests, Restart, Sent, Unwrapped, undecided,
};
use crate::message::{Breach, Message};
use crate::report::{Case, require};
use crate::{Options, Reason, Rule};

const CONGESTION_EXPERIENCED: u8 = 0b11;
/// In a capture, packets that were sent at one instant may be seen this far apart.
const JITTER: Duration = Duration::from_millis(1);
/// Paths differ by fewer hops than this, so a greater rise in the hop limit is the mark.
const LONGEST_PATH: u8 = 64;

impl History {
    /// Reports nothing if it returns [`Restart`], so that the packet can be judged again.
    pub(super) fn data(
        &mut self,
        case: &mut Case<'_>,
        options: &Options,
        at: &Context,
        data: &Data,
        len: usize,
    ) -> Result<(), Restart> {
        let meth = &data.meth;
        let flow = self.flows.get(&(at.stream, at.flow));
        let fsn =
            flow.map_or(Unwrapped(meth.fsn.0.into()), |flow| flow.highest.nearest(meth.fsn.0));
        let fresh = flow.is_none_or(|flow| fsn > flow.highest);
        let key = (at.stream, at.flow, fsn);
        let record = self.sent.get(&key);
        let earlier = record.filter(|sent| at.trusts(sent.seen));
        let sent = Sent {
            binding: (meth.tag, meth.msn, meth.posn),
            timestamp: meth.timestamp,
            retransmission: meth.retransmission,
            seen: at.now,
        };
        if starts_flow_over(at, meth, flow, fsn, record, sent) {
            return Err(Restart);
        }
        // A connection's first packet on a flow may be the first sign of the connection.
        let opening = meth.una == Fsn(0) && fresh && (meth.fsn == Fsn(0) || flow.is_none());
        // A late duplicate's MSN may have wrapped since, which would misplace it.
        let prompt = earlier.is_some_and(|earlier| {
            earlier.binding == sent.binding
                && at.now.packets - earlier.seen.packets < HORIZON_PACKETS
        });
        if fresh || prompt || !at.whole {
            self.message(case, options, at, (data, len), opening)?;
        }

        check_repeat(case, at, meth, fresh, earlier, sent);
        let mut flow = flow.unwrap_or(Flow {
            highest: fsn,
            una_moved: false,
            cumulative: None,
            src: case.seen.src,
            hop_limit: None,
        });
        check_hop_limit(case, at, meth, &mut flow);
        flow.highest = flow.highest.max(fsn);
        flow.una_moved |= meth.una != Fsn(0);
        self.flows.set((at.stream, at.flow), flow);
        // The first transmission stays on record, so that a late duplicate of it is known.
        if earlier.is_none_or(|earlier| earlier.retransmission && !sent.retransmission) {
            self.sent.set(key, sent);
        }
        if at.whole {
            self.timestamps.set((at.stream, at.flow, meth.timestamp), ());
            let mut stream = self.streams.get(&at.stream).unwrap_or_default();
            stream.marks +=
                u64::from(case.seen.ecn.is_none_or(|ecn| ecn == CONGESTION_EXPERIENCED));
            self.streams.set(at.stream, stream);
        }
        Ok(())
    }

    fn message(
        &mut self,
        case: &mut Case<'_>,
        options: &Options,
        at: &Context,
        (data, len): (&Data, usize),
        opening: bool,
    ) -> Result<(), Restart> {
        let Data { meth, op } = data;
        let stream = if op.is_response() { at.reverse() } else { at.stream };
        let requests = self.tags.get(&(stream, meth.tag));
        let msn =
            requests.map_or(Unwrapped(meth.msn.0.into()), |tag| tag.highest.nearest(meth.msn.0));
        let key = (stream, meth.tag, msn);
        let known = self.messages.get(&key).filter(|&(_, seen)| at.trusts(seen));
        let failed = requests.is_some_and(|tag| tag.failed);

        if !op.is_response() {
            let mut tag = requests.unwrap_or(Requests { highest: msn, cdmsn: None, failed: false });
            let in_turn = msn.0 <= tag.highest.0 + 1 && Some(msn) > tag.cdmsn;
            if at.whole && !in_turn && (opening || failed && known.is_none()) {
                return Err(Restart);
            }
            tag.highest = tag.highest.max(msn);
            self.tags.set((stream, meth.tag), tag);
        } else if known.is_none() {
            match op {
                _ if at.whole && self.messages.is_intact() => {
                    require!(case, ResponseMsn, false, "no request had MSN {}", meth.msn.0)
                }
                DataOp::ReadResponse => {
                    undecided(case, &[Rule::ResponseMsn, Rule::WithinLength, Rule::EndsAtLength])
                }
                _ => undecided(case, &[Rule::ResponseMsn]),
            }
            return Ok(());
        }

        let alone = || Message::new(op, options.mtu).with(data, len);
        let may_be_new = failed || opening && !op.is_response() && (meth.posn.0 == 0 || !at.whole);
        match known.map_or_else(alone, |(message, _)| message.with(data, len)) {
            Ok(message) => self.messages.set(key, (message, at.now)),
            Err(_) if may_be_new && known.is_some() && alone().is_ok() => return Err(Restart),
            Err(breach) => report(case, meth, len, breach),
        }
        Ok(())
    }
}

fn report(case: &mut Case<'_>, meth: &Meth, len: usize, (rule, how): Breach) {
    case.breach(rule, format_args!("MSN {}, POSN {}, {len} bytes: {how}", meth.msn.0, meth.posn.0));
}

/// Whether the flow has gone back to FSN 0, as it does only when its queue pair is reset.
fn starts_flow_over(
    at: &Context,
    meth: &Meth,
    flow: Option<Flow>,
    fsn: Unwrapped,
    earlier: Option<Sent>,
    sent: Sent,
) -> bool {
    let Some(flow) = flow.filter(|_| meth.una == Fsn(0)) else {
        return false;
    };
    let first = meth.fsn == Fsn(0) && !meth.retransmission;
    match earlier {
        Some(earlier) if earlier.binding != sent.binding => first || !at.whole,
        Some(earlier) => (first || !at.whole) && is_unmarked_repeat(earlier, sent),
        None => first && flow.una_moved && fsn.0 != flow.highest.0 + 1,
    }
}

/// Whether both are first transmissions, and not one packet that the network duplicated.
fn is_unmarked_repeat(earlier: Sent, sent: Sent) -> bool {
    !earlier.retransmission && !sent.retransmission && earlier.timestamp != sent.timestamp
}

/// Reports a fault in the R or T bit. After an HRNR those bits mean nothing, and a partial history
/// may have missed an HRNR.
fn misflagged(case: &mut Case<'_>, at: &Context, rule: Rule, detail: fmt::Arguments<'_>) {
    if at.whole && !at.pairing.flags_undefined {
        case.breach(rule, detail);
    } else {
        undecided(case, &[rule]);
    }
}

fn check_repeat(
    case: &mut Case<'_>,
    at: &Context,
    meth: &Meth,
    fresh: bool,
    earlier: Option<Sent>,
    sent: Sent,
) {
    let fsn = meth.fsn.0;
    if meth.timeout && !meth.retransmission {
        misflagged(case, at, Rule::Retransmission, format_args!("FSN {fsn} has T without R"));
    }
    if fresh && meth.retransmission && at.whole {
        misflagged(case, at, Rule::Retransmission, format_args!("FSN {fsn} has R but is new"));
    }
    let Some(earlier) = earlier else {
        if meth.retransmission {
            undecided(case, &[Rule::Retransmission, Rule::FreshTimestamp]);
        }
        return;
    };
    require!(
        case,
        Retransmission,
        earlier.binding == sent.binding,
        "FSN {fsn} was {:?} and is now {:?}",
        earlier.binding,
        sent.binding
    );
    // After a BRNR too, data may go out again unmarked under its old FSN (5.1).
    if earlier.binding == sent.binding && is_unmarked_repeat(earlier, sent) && !at.pairing.saw_brnr
    {
        misflagged(case, at, Rule::Retransmission, format_args!("FSN {fsn} is repeated without R"));
    }
    if sent.retransmission && !earlier.retransmission && sent.timestamp == earlier.timestamp {
        let leeway = if at.whole { Duration::ZERO } else { JITTER };
        match at.now.since(earlier.seen) {
            Some(gap) if gap > leeway => {
                require!(case, FreshTimestamp, false, "FSN {fsn} keeps its timestamp after {gap:?}")
            }
            Some(_) if at.whole => {}
            _ => undecided(case, &[Rule::FreshTimestamp]),
        }
    }
}

fn check_hop_limit(case: &mut Case<'_>, at: &Context, meth: &Meth, flow: &mut Flow) {
    let src = case.seen.src;
    let last_src = std::mem::replace(&mut flow.src, src);
    if src.ip().to_canonical().is_ipv4() {
        return;
    }
    let Some(limit) = case.seen.hop_limit else {
        return case.undecided(Reason::OuterHeader, &[Rule::HopLimitMark]);
    };
    if src.ip() != last_src.ip() {
        flow.hop_limit = None;
    }
    let marked = limit >= 0x80
        && flow.hop_limit.is_some_and(|usual| limit.saturating_sub(usual) > LONGEST_PATH);
    match (marked, meth.retransmission) {
        (false, false) => flow.hop_limit = Some(limit),
        (false, true) => {}
        (true, false) => misflagged(
            case,
            at,
            Rule::HopLimitMark,
            format_args!("a first transmission has hop limit {limit}"),
        ),
        (true, true) if at.whole => {
            require!(case, HopLimitMark, src == last_src, "the flow was last sent from {last_src}")
        }
        (true, true) => undecided(case, &[Rule::HopLimitMark]),
    }
}
