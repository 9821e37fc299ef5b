//! What starts each message: the number of the call and its arguments.

use crate::schedule::{Collective, STAMP_BYTES};
use crate::{Call, DataType, Op};

pub(super) type Stamp = [u8; STAMP_BYTES];

/// Two calls have the same stamp only if they are the same. The kinds of call that version 1 lacks
/// have none.
pub(super) fn stamp(call: &Call, number: u64) -> Option<Stamp> {
    let (kind, root) = match call.collective {
        Collective::AllReduce => (0, 0),
        Collective::ReduceScatter => (1, 0),
        Collective::AllGather => (2, 0),
        Collective::Broadcast { root } => (3, root as u32),
        Collective::AllToAll => (4, 0),
        Collective::Barrier => (5, 0),
        _ => return None,
    };
    if call.data_type as u8 > DataType::I64 as u8
        || call.op.is_some_and(|op| op as u8 > Op::Max as u8)
    {
        return None;
    }
    let mut stamp = Stamp::default();
    stamp[..8].copy_from_slice(&number.to_le_bytes());
    stamp[8..16].copy_from_slice(&(call.len as u64).to_le_bytes());
    stamp[16..20].copy_from_slice(&root.to_le_bytes());
    let op = call.op.map_or(u8::MAX, |op| op as u8);
    stamp[20..23].copy_from_slice(&[kind, call.data_type as u8, op]);
    Some(stamp)
}
