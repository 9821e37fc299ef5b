//! The caller's memory, lent to the device for the length of a call.
//!
//! Packets are sent from it, and are stored or reduced into it as they arrive. What makes that sound:
//!
//! - A call's memory is reached only through its [`Loans`] entry, and a call ends only by
//!   [`Loans::end`], after which the device holds no reference to it.
//! - Every access takes the lock of those entries, with one exception: the slice that the kernel
//!   sends from. The device cannot write while it holds one, since that takes `&mut`, and our own
//!   steps write to a range only after its sends have completed.
#![allow(unsafe_code)]

mod extents;
mod loans;
mod workspace;

pub(crate) use self::extents::Extents;
pub(crate) use self::loans::{Loans, Ticket};
pub(crate) use self::workspace::{Lent, Operands};
