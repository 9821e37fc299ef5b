//! What all ranks must agree on in one call.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::schedule::Collective;
use crate::{DataType, Op};

/// The arguments of a collective that must be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Call {
    /// The collective, with its root if it has one.
    pub collective: Collective,
    /// The type of the elements.
    pub data_type: DataType,
    /// The reduction, if it has one.
    pub op: Option<Op>,
    /// The elements in the longer of input and output.
    pub len: usize,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, data_type, op, len } = self;
        write!(f, "{collective}")?;
        op.iter().try_for_each(|op| write!(f, " ({op})"))?;
        if *collective != Collective::Barrier {
            write!(f, " of {len} {data_type}")?;
        }
        match collective {
            Collective::Broadcast { root } | Collective::Scatter { root } => {
                write!(f, " from root {root}")
            }
            Collective::Reduce { root } | Collective::Gather { root } => {
                write!(f, " to root {root}")
            }
            Collective::Send { tag } | Collective::Receive { tag } => write!(f, " with tag {tag}"),
            _ => Ok(()),
        }
    }
}
