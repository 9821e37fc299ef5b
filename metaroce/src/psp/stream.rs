//! One session over a byte stream, for set-up over TCP. The caller does the reading and writing.
//!
//! After the hello and the response, each record is a length of four bytes and a sealed packet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::handshake::{Initiator, Introduction, Message, Prefix, Refusal, Responder};
use super::packet::{FRAMING, Header, Spi, framed};
use super::session::Session;
use super::{Keys, Mismatch, Purpose};

/// A stream names no addresses, so that it passes NAT and proxies.
const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// Why there is no [`Stream`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The keys do not match.
    Mismatch(Mismatch),
    /// The peer's message was not the one that was due, or was altered.
    Unproven,
}

/// The client's side of a stream, until the server has answered.
#[derive(Debug)]
pub struct StreamHello(Initiator);

impl StreamHello {
    /// Begins a handshake, and gives the bytes to send. `None` if the system has no random numbers.
    pub fn new(keys: &Keys, purpose: Purpose) -> Option<(Self, Vec<u8>)> {
        let initiator =
            Initiator::new(keys, purpose, Introduction::new(Spi::random()?, NOWHERE, NOWHERE))?;
        let hello = initiator.hello(None);
        Some((Self(initiator), hello))
    }

    /// Takes the server's whole `answer`.
    pub fn finish(mut self, answer: &[u8]) -> Result<Stream, Failure> {
        match Message::parse(answer) {
            Some(Message::Response(response)) => self.0.finish(&response).map(Stream::new),
            Some(Message::Refusal(refusal)) => return Err(Failure::Mismatch(refusal.reason())),
            _ => None,
        }
        .ok_or(Failure::Unproven)
    }
}

/// Seals and opens the records of one connection, which must come in order.
#[derive(Debug)]
pub struct Stream {
    session: Box<Session>,
    opened: u64,
}

impl Stream {
    /// How much of a handshake message tells its length.
    pub const PREFIX_LEN: usize = size_of::<Prefix>();
    /// How much of a record tells its length.
    pub const LENGTH_LEN: usize = size_of::<u32>();
    /// How much longer a record is than its contents, not counting its length.
    pub const FRAMING: usize = FRAMING;

    fn new(session: Session) -> Self {
        Self { session: Box::new(session), opened: 0 }
    }

    /// The whole length of the handshake message that `start` begins, if it begins one.
    pub fn message_len(start: &[u8]) -> Option<usize> {
        Message::len(start)
    }

    /// The server's side: the outcome of a whole `hello`, and the bytes to send in either case. The
    /// hello may be a replay, so the client is authenticated only by its first record.
    pub fn accept(
        keys: Option<&Keys>,
        purpose: Purpose,
        hello: &[u8],
    ) -> (Result<Self, Failure>, Vec<u8>) {
        let unproven = || (Err(Failure::Unproven), Vec::new());
        let Some(Message::Hello(hello)) = Message::parse(hello) else { return unproven() };
        let Some((keys, secret)) = keys.and_then(|it| Some((it, hello.common(it, purpose)?)))
        else {
            let why = if keys.is_some() { Mismatch::OtherKey } else { Mismatch::WeHaveNone };
            return (Err(Failure::Mismatch(why)), Refusal::encode(hello.id(), why));
        };
        let respond =
            || Responder::new(keys, purpose, &hello, secret)?.respond(Spi::random()?, false);
        respond().map_or_else(unproven, |(session, response)| (Ok(Self::new(session)), response))
    }

    /// The record that carries `contents`, with its length. `None` in a forked child, or once the
    /// key has sealed all that it may.
    pub fn seal(&mut self, contents: &[u8]) -> Option<Vec<u8>> {
        let mut packet = framed(contents);
        let length = u32::try_from(packet.len()).ok()?.to_be_bytes();
        self.session
            .sending
            .seal(packet.len(), &mut packet)
            .then(|| [&length, &packet[..]].concat())
    }

    /// How many bytes follow `length`, unless their contents would be longer than `limit`.
    pub fn record_len(length: [u8; Self::LENGTH_LEN], limit: usize) -> Option<usize> {
        Some(u32::from_be_bytes(length) as usize).filter(|&len| len <= limit + FRAMING)
    }

    /// The contents of `record`, given without its length, if it is the peer's next.
    pub fn open<'a>(&mut self, record: &'a mut [u8]) -> Option<&'a [u8]> {
        let header = Header::of(record).filter(|header| header.iv() == self.opened)?;
        let contents = self.session.receiving.open(&header, record).ok()?;
        self.opened += 1;
        Some(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::psp::tests::keys;

    fn meet(client: &Keys, server: Option<&Keys>) -> [Result<Stream, Failure>; 2] {
        let (waiting, hello) = StreamHello::new(client, Purpose::SetUp).unwrap();
        let (accepted, answer) = Stream::accept(server, Purpose::SetUp, &hello);
        assert_eq!(Stream::message_len(&answer[..Stream::PREFIX_LEN]), Some(answer.len()));
        assert!(answer.len() <= hello.len());
        [waiting.finish(&answer), accepted]
    }

    #[test]
    fn records_open_once_in_order_and_only_at_the_other_end() {
        let [mut client, mut server] = meet(&keys("a"), Some(&keys("a"))).map(Result::unwrap);
        let records = [b"first", b"later"].map(|contents| client.seal(contents).unwrap());
        let open = |end: &mut Stream, n: usize| {
            end.open(&mut records[n].clone()[Stream::LENGTH_LEN..]).map(<[u8]>::to_vec)
        };
        assert_eq!(open(&mut client, 0), None);
        assert_eq!(open(&mut server, 1), None);
        assert_eq!(open(&mut server, 0).unwrap(), b"first");
        assert_eq!(open(&mut server, 0), None);
        assert_eq!(open(&mut server, 1).unwrap(), b"later");
    }

    #[test]
    fn any_key_in_common_will_do_and_both_sides_learn_what_is_wrong() {
        for (client, server) in [("ab", "a"), ("ab", "b"), ("b", "ab"), ("ab", "ba"), ("ab", "cb")]
        {
            assert!(meet(&keys(client), Some(&keys(server))).iter().all(Result::is_ok));
        }
        let why = |server: Option<Keys>| meet(&keys("ab"), server.as_ref()).map(Result::unwrap_err);
        assert_eq!(why(Some(keys("cd"))), [Mismatch::OtherKey; 2].map(Failure::Mismatch));
        assert_eq!(
            why(None),
            [Mismatch::TheyHaveNone, Mismatch::WeHaveNone].map(Failure::Mismatch)
        );
    }

    #[test]
    fn a_hello_for_one_purpose_is_no_use_for_another() {
        let (_, hello) = StreamHello::new(&keys("a"), Purpose::Meeting).unwrap();
        assert!(Stream::accept(Some(&keys("a")), Purpose::SetUp, &hello).0.is_err());
    }
}
