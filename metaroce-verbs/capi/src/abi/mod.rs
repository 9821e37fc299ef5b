//! The structures and numbers of `<infiniband/verbs.h>`.
//!
//! Much of that header is inline code that reaches into these structures, so their layout is the
//! interface. Enumerations are plain integers, since a program may put anything in them.

#[cfg(test)]
pub(crate) mod check;
pub(crate) mod declare;
mod device;
mod numbers;
mod queues;

pub(crate) use self::declare::Op;
pub(crate) use self::device::*;
pub(crate) use self::numbers::*;
pub(crate) use self::queues::*;

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn the_installed_header_agrees() {
    check::against("infiniband/verbs.h", &[device::LAYOUT, queues::LAYOUT, numbers::CONSTANTS]);
}
