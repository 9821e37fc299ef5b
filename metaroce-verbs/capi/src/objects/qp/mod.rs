//! Queue pairs. Each `ibv_qp` is one tag of a pair; most pairs have only tag zero (10.6).

mod pair;
mod paths;
mod request;
mod rules;
mod tag;
mod transport;

pub(crate) use self::request::Request;
pub(crate) use self::tag::{Plan, Qp};
