//! Where packets come from and go to.

use std::cmp::Ordering;
use std::fmt;
use std::net::SocketAddr;

use super::limits::MAX_TRAIN_BYTES;
use super::memory::{Guarded, Regions, SgList};
use crate::wire::{self, Body, Data, Header, Template};

/// What the headers below Meta-RoCE said about a packet that arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arrival {
    /// The local port, that is plane, that it arrived on.
    pub port: u8,
    /// Its source address and UDP port.
    pub from: SocketAddr,
    /// Whether it was marked Congestion Experienced.
    pub ce: bool,
    /// The DSCP that it arrived with.
    pub dscp: u8,
}

impl Arrival {
    /// A packet from `from` on the local `port`, marked Congestion Experienced if `ce`.
    pub const fn new(port: u8, from: SocketAddr, ce: bool) -> Self {
        Self { port, from, ce, dscp: 0 }
    }

    /// Its source without an IPv6 scope, as peers' addresses are kept.
    pub(crate) fn source(&self) -> SocketAddr {
        SocketAddr::new(self.from.ip(), self.from.port())
    }
}

/// How a train is to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The local port, that is plane, to send from.
    pub port: u8,
    /// Selects the UDP source port; below [`EngineConfig::entropy_values`](super::EngineConfig),
    /// or else [`LISTENING`](Self::LISTENING).
    pub entropy: u16,
    /// The peer's address and listening port.
    pub to: SocketAddr,
    /// The traffic class byte: the DSCP, and ECT(0) on data.
    pub tos: u8,
}

impl Route {
    /// The `entropy` of a train that must leave from the listening port, to pass NAT.
    pub const LISTENING: u16 = u16::MAX;

    /// Whether `other` leads to the same socket over the same plane and in the same class, so that
    /// an ack may take either.
    #[inline]
    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        (self.port, self.to, self.tos >> 2) == (other.port, other.to, other.tos >> 2)
    }
}

/// Takes the packets that an engine sends, a train at a time.
///
/// A train is up to 64 packets of one length, of which the last may be shorter, and at most
/// [`MAX_TRAIN_BYTES`] in all.
pub trait Outlet {
    /// Adds a packet to the train.
    fn push(&mut self, header: &Header, payload: Payload<'_>);

    /// Sends the train, which is never empty.
    fn send(&mut self, route: &Route);

    /// Calls `packets` with a function that adds a packet, and sends what was added, if anything,
    /// as one train. Their payloads stay where they are until this returns, so an outlet need not
    /// copy them.
    fn send_train<'a>(
        &mut self,
        route: &Route,
        packets: impl FnOnce(&mut dyn FnMut(&Header, Payload<'a>)),
    ) {
        let mut any = false;
        packets(&mut |header, payload| {
            any = true;
            self.push(header, payload);
        });
        if any {
            self.send(route);
        }
    }

    /// Like [`send_train`](Self::send_train), for an outlet that gains from knowing which packets
    /// are alike. The engine sends all its data this way.
    fn send_runs<'a>(&mut self, route: &Route, runs: impl FnOnce(&mut dyn FnMut(&PacketRun<'a>))) {
        self.send_train(route, |push| {
            runs(&mut |run| run.packets().for_each(|(header, payload)| push(&header, payload)));
        });
    }

    /// Whether a train leaves `port` as one unit, so that acks gain from joining one.
    fn coalesces(&self, port: u8) -> bool;
}

/// Packets that follow each other in their flow and in their message, or else one of any kind.
#[derive(Clone, Copy, Debug)]
pub struct PacketRun<'a> {
    pub(crate) first: Header,
    pub(crate) count: u16,
    /// The length of each payload.
    pub(crate) len: usize,
    /// All the payloads, end to end.
    pub(crate) payloads: Payload<'a>,
    /// Whether the last of several packets asks for an ack, even if the others do not.
    pub(crate) last_asks: bool,
}

impl<'a> PacketRun<'a> {
    pub(crate) fn single(first: Header, payload: Payload<'a>) -> Self {
        Self { first, count: 1, len: payload.len, payloads: payload, last_asks: false }
    }

    /// The header and the payload of each packet.
    #[inline]
    pub fn packets(&self) -> impl ExactSizeIterator<Item = (Header, Payload<'a>)> {
        (0..self.count).map(|later| {
            let mut header = self.first;
            if let Body::Data(Data { meth, .. }) = &mut header.body {
                (meth.fsn, meth.posn.0) = (meth.fsn + later, meth.posn.0 + later);
                meth.ack_request |= self.last_asks && later > 0 && later + 1 == self.count;
            }
            (header, self.payload(later))
        })
    }

    /// Writes the packets end to end at the start of `out`, and returns their length. One whose
    /// memory fails is left out, as by [`Payload::try_copy_to`].
    ///
    /// # Panics
    ///
    /// If `out` is too short for them.
    #[inline]
    pub fn encode_into(&self, out: &mut [u8]) -> usize {
        let packet_len = self.first.packet_len(self.len);
        let end = match self.template() {
            Some(template) => self.lay_out_by(template, out, packet_len),
            None => {
                let mut copied = false;
                wire::lay_out(out, &self.first, self.len, |room| {
                    copied = self.payloads.try_copy_to(room)
                });
                if copied { packet_len } else { 0 }
            }
        };
        // The mCRCs are computed after all the copies, because copies that follow each other
        // without a pause read memory a tenth faster.
        wire::seal_all(&mut out[..end], packet_len);
        end
    }

    /// Writes all but the mCRCs, and returns the length.
    fn lay_out_by(&self, mut template: Template, out: &mut [u8], packet_len: usize) -> usize {
        let all = usize::from(self.count) * packet_len;
        if let Some(payloads) = self.payloads.as_slice() {
            // In one loop, each copy's call would push the template out of the registers.
            out[..all].chunks_exact_mut(packet_len).for_each(|it| _ = template.write_next(it));
            let start = packet_len - self.len - wire::MCRC_LEN;
            for (packet, payload) in
                out[..all].chunks_exact_mut(packet_len).zip(payloads.chunks_exact(self.len))
            {
                packet[start..][..self.len].copy_from_slice(payload);
            }
            return all;
        }
        (0..self.count).fold(0, |end, later| {
            let room = &mut template.write_next(&mut out[end..])[..self.len];
            if self.payload(later).try_copy_to(room) { end + packet_len } else { end }
        })
    }

    /// A template for the headers, unless there is only `first`.
    #[inline]
    pub(crate) fn template(&self) -> Option<Template> {
        (self.count > 1)
            .then(|| Template::new(&self.first, self.last_asks.then_some(self.count - 1)))
    }

    #[inline]
    fn payload(&self, later: u16) -> Payload<'a> {
        self.payloads.part(usize::from(later) * self.len, self.len)
    }
}

/// A packet's payload, still where the application put it. An outlet may use its length alone.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    len: usize,
    source: Source<'a>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Slice(&'a [u8]),
    List(&'a SgList, &'a Regions, usize),
    Memory(&'a Guarded, usize),
}

impl<'a> Payload<'a> {
    pub(crate) const EMPTY: Self = Self::slice(&[]);

    pub(crate) const fn slice(bytes: &'a [u8]) -> Self {
        Self { len: bytes.len(), source: Source::Slice(bytes) }
    }

    pub(crate) fn list(list: &'a SgList, regions: &'a Regions, offset: usize, len: usize) -> Self {
        let listed = Self { len, source: Source::List(list, regions, offset) };
        list.slice(regions, offset, len).map_or(listed, Self::slice)
    }

    pub(crate) fn memory(memory: &'a Guarded, offset: usize, len: usize) -> Self {
        let copied = Self { len, source: Source::Memory(memory, offset) };
        memory.slice(offset, len).map_or(copied, Self::slice)
    }

    /// The `len` bytes that start `skip` bytes in.
    #[inline]
    fn part(self, skip: usize, len: usize) -> Self {
        let source = match self.source {
            Source::Slice(bytes) => Source::Slice(&bytes[skip..][..len]),
            Source::List(list, regions, offset) => Source::List(list, regions, offset + skip),
            Source::Memory(memory, offset) => Source::Memory(memory, offset + skip),
        };
        Self { len, source }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no payload.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes, if they are in one piece that cannot change.
    pub fn as_slice(&self) -> Option<&'a [u8]> {
        match self.source {
            Source::Slice(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Copies the payload.
    ///
    /// # Panics
    ///
    /// If `out` is not exactly [`len`](Self::len) bytes long, or the payload's memory fails.
    #[inline]
    pub fn copy_to(&self, out: &mut [u8]) {
        assert!(self.try_copy_to(out), "the memory of a region has failed");
    }

    /// Like [`copy_to`](Self::copy_to), but says whether the memory gave the bytes. If not, the
    /// outlet leaves the packet out, and the engine deals with it as with any that is lost.
    #[inline]
    #[must_use]
    pub fn try_copy_to(&self, out: &mut [u8]) -> bool {
        assert_eq!(out.len(), self.len, "the buffer must match the payload");
        match self.source {
            Source::Slice(bytes) => {
                out.copy_from_slice(bytes);
                true
            }
            Source::List(list, regions, offset) => list.gather(regions, offset, out),
            Source::Memory(memory, offset) => memory.read(offset, out).is_ok(),
        }
    }
}

impl fmt::Debug for Payload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len)
    }
}

/// Decides which packets can follow each other in one train.
#[derive(Debug, Default)]
pub(crate) struct TrainShape {
    /// The length of the first packet, or zero before it.
    segment: usize,
    bytes: usize,
    /// How many more packets may join.
    room: u16,
}

impl TrainShape {
    pub(crate) fn new(max_packets: u16) -> Self {
        Self { segment: 0, bytes: 0, room: max_packets }
    }

    /// How many packets of `len` bytes fill a train.
    pub(crate) fn capacity(len: usize) -> u16 {
        (MAX_TRAIN_BYTES as u32 / len as u32) as u16
    }

    /// Adds up to `wanted` packets of `len` bytes, and returns how many fitted.
    pub(crate) fn admit(&mut self, len: usize, wanted: u16) -> u16 {
        if self.segment == 0 {
            self.segment = len;
        }
        let mut count = match len.cmp(&self.segment) {
            Ordering::Less => self.room.min(1),
            Ordering::Equal => self.room.min(wanted),
            Ordering::Greater => 0,
        };
        if self.bytes + usize::from(count) * len > MAX_TRAIN_BYTES {
            count = ((MAX_TRAIN_BYTES - self.bytes) / len) as u16;
        }
        self.bytes += usize::from(count) * len;
        self.room = if len < self.segment { 0 } else { self.room - count };
        count
    }

    /// Whether a last packet of `len` bytes could end the train, beyond its quota of packets.
    pub(crate) fn has_tail_room(&self, len: usize) -> bool {
        len <= self.segment && self.bytes.is_multiple_of(self.segment)
    }
}
