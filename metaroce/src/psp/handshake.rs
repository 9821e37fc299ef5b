//! The two messages that make a [`Session`], and the refusal. `docs/wire.md` lays them out.
//!
//! Each wraps a message of Noise in an HMAC under the shared key, as WireGuard does. That tells
//! which of two keys is meant, and rejects a sender without the key before any costly arithmetic.

use std::net::{IpAddr, SocketAddr};

use ring::hmac;
use snow::HandshakeState;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::fork::Generation;
use super::keys::{MAX_KEYS, Secret};
use super::noise::{self, PSK_PLACE, PUBLIC_KEY_LEN};
use super::packet::{ICV_LEN, Spi, TrafficKey};
use super::session::{Receiving, Sending, Session};
use super::{Keys, Mismatch};

/// How every handshake message starts. No Meta-RoCE or PSP packet does.
pub const MAGIC: [u8; 4] = *b"MRKX";
const VERSION: u8 = 1;

const HELLO: u8 = 1;
const RESPONSE: u8 = 2;
const REFUSAL: u8 = 3;

const HAS_ANOTHER_KEY: u16 = 1;
const HAS_NO_KEY: u16 = 2;
const HAS_A_KEY: u16 = 3;

type Mac = [u8; 32];
/// Noise's messages: an ephemeral key, and a payload with its tag. The second's is an SPI.
type FirstMessage = [u8; PUBLIC_KEY_LEN + size_of::<Introduction>() + ICV_LEN];
type SecondMessage = [u8; PUBLIC_KEY_LEN + size_of::<U32>() + ICV_LEN];

/// What a session is for. A handshake for one purpose is worth nothing for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The packets of a device.
    Packets,
    /// The messages of rdma_cm.
    ConnectionManager,
    /// `connect` and `listen`.
    SetUp,
    /// The meeting of a job's ranks.
    Meeting,
}

impl Purpose {
    /// No label is a prefix of another. A MAC covers a label and then a message, so otherwise one
    /// could pass for another.
    fn label(self) -> &'static [u8] {
        match self {
            Self::Packets => b"metaroce 1 packets",
            Self::ConnectionManager => b"metaroce 1 rdma_cm",
            Self::SetUp => b"metaroce 1 set-up",
            Self::Meeting => b"metaroce 1 meeting",
        }
    }

    fn signed(self, parts: &[&[u8]]) -> Vec<u8> {
        [self.label(), &parts.concat()].concat()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Prefix {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    /// In a hello, the port to answer to, or zero for its source. In a response, whether the
    /// handshake is direct. In a refusal, the reason.
    detail: U16,
}

impl Prefix {
    fn new(kind: u8, detail: u16) -> Self {
        Self { magic: MAGIC, version: VERSION, kind, detail: detail.into() }
    }

    fn of(bytes: &[u8]) -> Option<Self> {
        let (prefix, _) = Self::read_from_prefix(bytes).ok()?;
        (prefix.magic == MAGIC && prefix.version == VERSION).then_some(prefix)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    prefix: Prefix,
    noise: FirstMessage,
    /// One under each key of the sender. With one key, the second is zero.
    macs: [Mac; MAX_KEYS],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Response {
    prefix: Prefix,
    /// The SPI in the hello that it answers.
    to: U32,
    noise: SecondMessage,
    mac: Mac,
}

/// The answer to a hello whose keys do not match. It is not authenticated, so it is reported to the
/// user and changes nothing.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Refusal {
    prefix: Prefix,
    pub hello: HelloId,
}

// No answer is longer than a hello, so a forged source address amplifies nothing.
const _: () = assert!(size_of::<Response>() <= size_of::<Hello>());
const _: () = assert!(size_of::<Refusal>() <= size_of::<Hello>());

/// A hello's ephemeral key, which its repetitions share.
pub(super) type HelloId = [u8; PUBLIC_KEY_LEN];

#[derive(Debug)]
pub(super) enum Message {
    Hello(Hello),
    Response(Response),
    Refusal(Refusal),
}

impl Message {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        match Prefix::of(bytes)?.kind {
            HELLO => Hello::read_from_bytes(bytes).ok().map(Self::Hello),
            RESPONSE => Response::read_from_bytes(bytes).ok().map(Self::Response),
            REFUSAL => Refusal::read_from_bytes(bytes).ok().map(Self::Refusal),
            _ => None,
        }
    }

    /// The length of the message that starts with `prefix`.
    pub(super) fn len(prefix: &[u8]) -> Option<usize> {
        match Prefix::of(prefix)?.kind {
            HELLO => Some(size_of::<Hello>()),
            RESPONSE => Some(size_of::<Response>()),
            REFUSAL => Some(size_of::<Refusal>()),
            _ => None,
        }
    }
}

/// The payload of a hello.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Introduction {
    /// The name of the key that it will receive under.
    spi: U32,
    /// The address that it listens on, and the one that it sent the hello to.
    ends: [Address; 2],
}

/// An IPv6 or IPv4-mapped address, and a port.
type Address = [u8; 18];

fn address(addr: SocketAddr) -> Address {
    let ip = match addr.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut bytes = Address::default();
    bytes[..16].copy_from_slice(&ip.octets());
    bytes[16..].copy_from_slice(&addr.port().to_be_bytes());
    bytes
}

impl Introduction {
    pub(super) fn new(spi: Spi, from: SocketAddr, to: SocketAddr) -> Self {
        Self { spi: spi.0.into(), ends: [from, to].map(address) }
    }

    pub(super) fn spi(&self) -> Spi {
        Spi(self.spi.get())
    }

    /// Whether the handshake is *direct*: the responder, at `to`, sees both addresses as the
    /// initiator does. NAT prevents that, and so does anybody who leads a hello to another device
    /// or passes it off as another's.
    pub(super) fn is_direct(&self, from: SocketAddr, to: SocketAddr) -> bool {
        self.ends == [from, to].map(address)
    }
}

impl Hello {
    pub(super) fn id(&self) -> HelloId {
        id_of(&self.noise)
    }

    /// The port to answer to, if that is not the one that the hello came from.
    pub(super) fn reply_port(&self) -> Option<u16> {
        Some(self.prefix.detail.get()).filter(|&port| port != 0)
    }

    /// The first of `keys` that the sender has too.
    pub(super) fn common<'a>(&self, keys: &'a Keys, purpose: Purpose) -> Option<&'a Secret> {
        let signed = purpose.signed(&[self.prefix.as_bytes(), &self.noise]);
        keys.secrets()
            .iter()
            .find(|secret| self.macs.iter().any(|mac| verify(secret, &signed, mac)))
    }
}

impl Response {
    pub(super) fn to(&self) -> Spi {
        Spi(self.to.get())
    }

    /// The responder's verdict of [`Introduction::is_direct`].
    pub(super) fn is_direct(&self) -> bool {
        self.prefix.detail.get() != 0
    }

    /// What its MAC covers. That includes the hello, so it answers no other.
    fn signed(&self, purpose: Purpose, hello: &FirstMessage) -> Vec<u8> {
        purpose.signed(&[self.prefix.as_bytes(), self.to.as_bytes(), &self.noise, hello])
    }
}

impl Refusal {
    /// Encodes the refusal of `hello` for `mismatch`.
    pub(super) fn encode(hello: HelloId, mismatch: Mismatch) -> Vec<u8> {
        let reason = match mismatch {
            Mismatch::OtherKey => HAS_ANOTHER_KEY,
            Mismatch::TheyHaveNone => HAS_A_KEY,
            Mismatch::WeHaveNone => HAS_NO_KEY,
        };
        Self { prefix: Prefix::new(REFUSAL, reason), hello }.as_bytes().into()
    }

    /// The mismatch, as the one who is refused sees it.
    pub(super) fn reason(&self) -> Mismatch {
        let found = match self.prefix.detail.get() {
            HAS_A_KEY => Mismatch::TheyHaveNone,
            HAS_NO_KEY => Mismatch::WeHaveNone,
            _ => Mismatch::OtherKey,
        };
        found.as_seen_by_peer()
    }
}

/// The side that says hello.
#[derive(Debug)]
pub(super) struct Initiator {
    half: Half,
    spi: Spi,
    hello: FirstMessage,
}

impl Initiator {
    /// It fails only if the system has no random numbers.
    pub(super) fn new(keys: &Keys, purpose: Purpose, ours: Introduction) -> Option<Self> {
        let noise = noise::builder(purpose.label()).ok()?.build_initiator().ok()?;
        let mut half = Half::new(noise, keys, purpose)?;
        Some(Self { hello: half.write(ours.as_bytes())?, spi: ours.spi(), half })
    }

    pub(super) fn spi(&self) -> Spi {
        self.spi
    }

    pub(super) fn id(&self) -> HelloId {
        id_of(&self.hello)
    }

    /// The hello, to be answered to `reply_port` or else to where it comes from.
    pub(super) fn hello(&self, reply_port: Option<u16>) -> Vec<u8> {
        let prefix = Prefix::new(HELLO, reply_port.unwrap_or(0));
        let mut hello = Hello { prefix, noise: self.hello, macs: Default::default() };
        let signed = self.half.purpose.signed(&[prefix.as_bytes(), &self.hello]);
        for (mac, secret) in hello.macs.iter_mut().zip(self.half.keys.secrets()) {
            *mac = sign(secret, &signed);
        }
        hello.as_bytes().into()
    }

    /// The session that `response` completes. One from anybody who lacks the key changes nothing.
    pub(super) fn finish(&mut self, response: &Response) -> Option<Session> {
        let (signed, half) = (response.signed(self.half.purpose, &self.hello), &mut self.half);
        let secret = half.keys.secrets().iter().find(|it| verify(it, &signed, &response.mac))?;
        half.noise.set_psk(PSK_PLACE, &secret.psk).ok()?;
        let theirs: U32 = half.read(&response.noise)?;
        half.split(self.spi, Spi(theirs.get()))
    }
}

/// The side that has read a hello, at little cost, and may answer it.
pub(super) struct Responder<'a> {
    half: Half,
    hello: &'a Hello,
    secret: &'a Secret,
    pub theirs: Introduction,
}

impl<'a> Responder<'a> {
    /// Reads `hello`, whose [common](Hello::common) key is `secret`.
    pub(super) fn new(
        keys: &Keys,
        purpose: Purpose,
        hello: &'a Hello,
        secret: &'a Secret,
    ) -> Option<Self> {
        let mut noise = noise::builder(purpose.label()).ok()?.build_responder().ok()?;
        noise.set_psk(PSK_PLACE, &secret.psk).ok()?;
        let mut half = Half::new(noise, keys, purpose)?;
        Some(Self { theirs: half.read(&hello.noise)?, half, hello, secret })
    }

    /// The session and the response. The hello may be a recording, so the session proves nothing
    /// until a packet opens under it.
    pub(super) fn respond(mut self, ours: Spi, direct: bool) -> Option<(Session, Vec<u8>)> {
        let (prefix, noise) =
            (Prefix::new(RESPONSE, direct.into()), self.half.write(&ours.0.to_be_bytes())?);
        let mut response = Response { prefix, to: self.theirs.spi, noise, mac: Mac::default() };
        response.mac = sign(self.secret, &response.signed(self.half.purpose, &self.hello.noise));
        Some((self.half.split(ours, self.theirs.spi())?, response.as_bytes().into()))
    }
}

/// What both sides keep while a handshake lasts.
#[derive(Debug)]
struct Half {
    noise: HandshakeState,
    keys: Keys,
    purpose: Purpose,
    /// The process that began it. A forked child could finish it with the same keys.
    process: Generation,
}

impl Half {
    fn new(noise: HandshakeState, keys: &Keys, purpose: Purpose) -> Option<Self> {
        Some(Self { noise, keys: keys.clone(), purpose, process: Generation::current()? })
    }

    fn write<const LEN: usize>(&mut self, payload: &[u8]) -> Option<[u8; LEN]> {
        let mut message = [0; LEN];
        self.noise.write_message(payload, &mut message).ok()?;
        Some(message)
    }

    fn read<T: FromBytes + IntoBytes>(&mut self, message: &[u8]) -> Option<T> {
        let mut payload = T::new_zeroed();
        self.noise.read_message(message, payload.as_mut_bytes()).ok()?;
        Some(payload)
    }

    /// Takes Noise's two transport keys for PSP, cut to the length of AES-128.
    fn split(&mut self, ours: Spi, theirs: Spi) -> Option<Session> {
        let (first, second) = self.noise.dangerously_get_raw_split();
        let (out, back) = if self.noise.is_initiator() { (first, second) } else { (second, first) };
        let key = |spi, bytes: [u8; 32]| {
            let bytes = bytes.first_chunk()?;
            if self.purpose == Purpose::Packets {
                self.keys.log(spi, bytes);
            }
            Some(TrafficKey::new(spi, bytes))
        };
        Some(Session {
            sending: Sending::new(key(theirs, out)?, self.keys.packets_per_key(), self.process),
            receiving: Receiving::new(key(ours, back)?),
        })
    }
}

fn id_of(message: &FirstMessage) -> HelloId {
    std::array::from_fn(|at| message[at])
}

fn sign(secret: &Secret, signed: &[u8]) -> Mac {
    hmac::sign(&secret.mac, signed).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn verify(secret: &Secret, signed: &[u8], mac: &Mac) -> bool {
    hmac::verify(&secret.mac, signed, mac).is_ok()
}
