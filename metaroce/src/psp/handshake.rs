//! The two messages that make a [`Session`], and the refusal. `docs/security.md` lays them out.
//!
//! Each wraps a message of Noise in an HMAC under the shared key, as WireGuard does. That tells
//! which of two keys is meant, and turns a stranger away before any costly arithmetic.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ring::hmac;
use snow::HandshakeState;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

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
/// An ephemeral key, and an [`Introduction`] with its tag.
type NoiseMessage = [u8; PUBLIC_KEY_LEN + size_of::<Introduction>() + ICV_LEN];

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
    /// None is the start of another, since a MAC covers a label and then a message.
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
    /// In a hello, the port to answer to, or zero for its source. In a refusal, the reason.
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
    noise: NoiseMessage,
    /// One under each key of the sender. With one key, the second is zero.
    macs: [Mac; MAX_KEYS],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Response {
    prefix: Prefix,
    /// The SPI in the hello that it answers.
    to: U32,
    noise: NoiseMessage,
    mac: Mac,
}

/// Nothing proves a refusal, so it is reported and changes nothing.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Refusal {
    prefix: Prefix,
    pub hello: HelloId,
}

// Nobody can draw more bytes than they brought.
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

/// What each side says of itself.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Introduction {
    /// The name of the key that it will receive under.
    spi: U32,
    /// The address that it listens on, which is not the one that others see if NAT is between.
    ip: [u8; 16],
    port: U16,
}

impl Introduction {
    pub(super) fn new(spi: Spi, addr: SocketAddr) -> Self {
        let ip = match addr.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { spi: spi.0.into(), ip: ip.octets(), port: addr.port().into() }
    }

    pub(super) fn spi(&self) -> Spi {
        Spi(self.spi.get())
    }

    pub(super) fn addr(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port.get())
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

    /// What its MAC covers. That includes the hello, so it answers no other.
    fn signed(&self, purpose: Purpose, hello: &NoiseMessage) -> Vec<u8> {
        purpose.signed(&[self.prefix.as_bytes(), self.to.as_bytes(), &self.noise, hello])
    }
}

impl Refusal {
    /// The answer to `hello` of one who finds `mismatch`.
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
        match self.prefix.detail.get() {
            HAS_NO_KEY => Mismatch::TheyHaveNone,
            HAS_A_KEY => Mismatch::WeHaveNone,
            _ => Mismatch::OtherKey,
        }
    }
}

/// The side that says hello.
#[derive(Debug)]
pub(super) struct Initiator {
    half: Half,
    spi: Spi,
    hello: NoiseMessage,
}

impl Initiator {
    /// It fails only if the system has no random numbers.
    pub(super) fn new(keys: &Keys, purpose: Purpose, ours: Introduction) -> Option<Self> {
        let noise = noise::builder(purpose.label()).ok()?.build_initiator().ok()?;
        let mut half = Half::new(noise, keys, purpose);
        Some(Self { hello: half.write(ours)?, spi: ours.spi(), half })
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

    /// The session that `response` completes, and the address that the responder claims. One from
    /// anybody who lacks the key changes nothing.
    pub(super) fn finish(&mut self, response: &Response) -> Option<(Session, SocketAddr)> {
        let (signed, half) = (response.signed(self.half.purpose, &self.hello), &mut self.half);
        let secret = half.keys.secrets().iter().find(|it| verify(it, &signed, &response.mac))?;
        half.noise.set_psk(PSK_PLACE, &secret.psk).ok()?;
        let theirs = half.read(&response.noise)?;
        Some((half.split(self.spi, theirs.spi())?, theirs.addr()))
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
        let mut half = Half::new(noise, keys, purpose);
        Some(Self { theirs: half.read(&hello.noise)?, half, hello, secret })
    }

    /// The session and the response. The hello may be a recording, so the session proves nothing
    /// until a packet opens under it.
    pub(super) fn respond(mut self, ours: Introduction) -> Option<(Session, Vec<u8>)> {
        let (prefix, noise) = (Prefix::new(RESPONSE, 0), self.half.write(ours)?);
        let mut response = Response { prefix, to: self.theirs.spi, noise, mac: Mac::default() };
        response.mac = sign(self.secret, &response.signed(self.half.purpose, &self.hello.noise));
        Some((self.half.split(ours.spi(), self.theirs.spi())?, response.as_bytes().into()))
    }
}

/// What both sides keep while a handshake lasts.
#[derive(Debug)]
struct Half {
    noise: HandshakeState,
    keys: Keys,
    purpose: Purpose,
    /// The process that began it. A forked child could finish it with the same keys.
    process: u32,
}

impl Half {
    fn new(noise: HandshakeState, keys: &Keys, purpose: Purpose) -> Self {
        Self { noise, keys: keys.clone(), purpose, process: std::process::id() }
    }

    fn write(&mut self, ours: Introduction) -> Option<NoiseMessage> {
        let mut message = NoiseMessage::new_zeroed();
        self.noise.write_message(ours.as_bytes(), &mut message).ok()?;
        Some(message)
    }

    fn read(&mut self, message: &NoiseMessage) -> Option<Introduction> {
        let mut theirs = Introduction::new_zeroed();
        self.noise.read_message(message, theirs.as_mut_bytes()).ok()?;
        Some(theirs)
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

fn id_of(message: &NoiseMessage) -> HelloId {
    std::array::from_fn(|at| message[at])
}

fn sign(secret: &Secret, signed: &[u8]) -> Mac {
    hmac::sign(&secret.mac, signed).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn verify(secret: &Secret, signed: &[u8], mac: &Mac) -> bool {
    hmac::verify(&secret.mac, signed, mac).is_ok()
}
