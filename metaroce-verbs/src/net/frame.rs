//! What the two ends tell each other. A frame is one send on tag zero, with its kind as the
//! immediate.

use crate::{Bytes, RemoteAddr, Sge};

/// The size of a receive, and so the longest message that travels inside a frame.
pub(super) const MAX_FRAME: usize = 16 << 10;
/// How much a sender may have sent that the application at the other end has not received.
pub(super) const WINDOW: usize = 8 << 20;
/// The most that one message counts against the window, so that one of any size fits.
pub(super) const MAX_COST: usize = WINDOW / 2;

/// What a message counts against the window. An empty one takes memory too.
pub(super) fn cost(len: usize) -> usize {
    len.saturating_add(128).min(MAX_COST)
}

/// Messages and offers are numbered together from zero, in the order that they are sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A whole message.
    Message(Bytes),
    /// A message of this length for the receiver to read from there, once it has room.
    Offer(RemoteAddr, usize),
    /// The offer with this number is needed no longer.
    Taken(u64),
    /// This much of the window is free again.
    Credit(usize),
    /// No message follows.
    Finish,
    /// The receiver has this many messages, and takes no more.
    Stop(u64),
    /// The connection is to end.
    Close,
    /// The answer to `Close`, and the last frame.
    Closed,
}

impl Frame {
    pub(super) fn encode(self) -> (u32, Sge) {
        let number = |number: u64| Sge::inline(&number.to_be_bytes());
        match self {
            Self::Message(message) => (1, message.into()),
            Self::Offer(body, len) => {
                (2, Sge::inline(&[&(len as u64).to_be_bytes()[..], &body.to_bytes()].concat()))
            }
            Self::Taken(offer) => (3, number(offer)),
            Self::Credit(bytes) => (4, number(bytes as u64)),
            Self::Finish => (5, Sge::inline(&[])),
            Self::Stop(count) => (6, number(count)),
            Self::Close => (7, Sge::inline(&[])),
            Self::Closed => (8, Sge::inline(&[])),
        }
    }

    /// A message is copied, so that the receive can be posted again at once.
    pub(super) fn decode(kind: u32, bytes: &[u8]) -> Option<Self> {
        let number = || Some(u64::from_be_bytes(*bytes.first_chunk()?));
        let size = || Some(usize::try_from(number()?).unwrap_or(usize::MAX));
        Some(match (kind, bytes.len()) {
            (1, _) => Self::Message(Bytes::copy_from_slice(bytes)),
            (2, 20) => Self::Offer(RemoteAddr::from_bytes(&bytes[8..])?, size()?),
            (3, 8) => Self::Taken(number()?),
            (4, 8) => Self::Credit(size()?),
            (5, 0) => Self::Finish,
            (6, 8) => Self::Stop(number()?),
            (7, 0) => Self::Close,
            (8, 0) => Self::Closed,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn each_frame_has_its_documented_bytes_and_no_other_length() {
        let offer = Frame::Offer(RemoteAddr { addr: 2, rkey: Key(3) }, 1);
        let frames: [(Frame, &[u8]); 8] = [
            (Frame::Message("hi".into()), b"hi"),
            (offer, &[0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 3]),
            (Frame::Taken(4), &[0, 0, 0, 0, 0, 0, 0, 4]),
            (Frame::Credit(5), &[0, 0, 0, 0, 0, 0, 0, 5]),
            (Frame::Finish, &[]),
            (Frame::Stop(6), &[0, 0, 0, 0, 0, 0, 0, 6]),
            (Frame::Close, &[]),
            (Frame::Closed, &[]),
        ];
        for (kind, (frame, bytes)) in (1..).zip(frames) {
            let (imm, sge) = frame.clone().encode();
            assert_eq!((imm, sge.as_slice()), (kind, Some(bytes)));
            assert_eq!(Frame::decode(kind, bytes), Some(frame));
            assert_eq!(Frame::decode(kind, &[bytes, &[0]].concat()).is_some(), kind == 1);
        }
        assert_eq!(Frame::decode(9, &[]), None);
    }
}
