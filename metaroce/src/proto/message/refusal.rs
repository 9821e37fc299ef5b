//! Refusing one request without ending its tag: an extension, for tags whose two ends have agreed
//! on [`TagAttr::refuse_alone`](crate::proto::TagAttr::refuse_alone).
//!
//! A NAK ends the tag (5.3), and can be lost. So such a tag takes a request with a bad key, range
//! or right like any other, touches no memory, and answers with a response of the other kind, which
//! is repeated until it is acknowledged. That is, a read gets an atomic's response, and an atomic
//! gets a read's. A read whose region goes away half-way is refused in the same way. A write has no
//! response, so its sender follows it with a read of no bytes, and that is refused in its place.

use super::responses::Answer;
use crate::proto::WrOpcode;
use crate::wire::DataOp;

pub(super) const OF_READ: Answer = Answer::Atomic(0);
pub(super) const OF_ATOMIC: Answer = Answer::Read(None);

pub(super) fn is_refusal(request: WrOpcode, response: DataOp) -> bool {
    request.is_atomic() == (response == DataOp::ReadResponse)
}
