//! What UDP can do at most: the bytes of Meta-RoCE, with no protocol behind them.

use std::io::{self, IoSlice, PipeReader, PipeWriter};
use std::mem;
use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};
use metaroce_verbs::BytesMut;
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice, vmsplice};
use nix::sys::socket::{setsockopt, sockopt};
use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::{Partner, meter, region};
use crate::sample::Sample;
use crate::work::{MIB, SMALL};

const HEADER: usize = 48;
const CRC: usize = 4;
/// The payloads of a train: as many whole packets as one send can carry, at either size.
const TRAIN: usize = 15 * LARGE;
const LARGE: usize = 4096;
/// The payload on a link that is too narrow for a large one.
const NARROW: usize = 1024;
const LINK_FOR_LARGE: u16 = 4200;
const HUGE_PAGE: usize = 2 * MIB;
/// The slots of the ring that trains are spliced from, which all fit a core's cache.
const SLOTS: usize = 8;
const SLOT: usize = 1 << 16;

/// How a train gets to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Handover {
    /// Put together in one buffer first.
    Staged,
    /// From where its parts are.
    Gathered,
    /// Put together in a ring in a huge page, which the kernel then refers to and does not copy.
    Spliced,
}

/// Trains that stay in use after they are sent, until the receiver has read them.
struct Ring {
    memory: MmapMut,
    pipe: (PipeReader, PipeWriter),
    sent: usize,
}

impl Ring {
    fn new() -> io::Result<Self> {
        let (memory, pipe) = (MmapMut::map_anon(2 * HUGE_PAGE)?, io::pipe()?);
        memory.advise(Advice::HugePage)?;
        fcntl(&pipe.1, FcntlArg::F_SETPIPE_SZ(2 * SLOT as i32))?;
        Ok(Self { memory, pipe, sent: 0 })
    }

    fn send(
        &mut self,
        socket: &UdpSocket,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<usize> {
        let start = self.memory.as_ptr().align_offset(HUGE_PAGE) + self.sent % SLOTS * SLOT;
        let train = &mut self.memory[start..][..len];
        fill(train);
        self.sent += 1;
        #[allow(unsafe_code)]
        // SAFETY: the kernel only reads the bytes. If they change first, a CRC is wrong.
        let len = unsafe { vmsplice(&self.pipe.1, &[IoSlice::new(train)], SpliceFFlags::empty()) }?;
        Ok(splice(&self.pipe.0, None, socket, None, len, SpliceFFlags::empty())?)
    }
}

fn connect(partner: &mut Partner) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((partner.addr, 0))?;
    socket.set_nonblocking(true)?;
    SockRef::from(&socket).set_recv_buffer_size(4 * MIB)?;
    SockRef::from(&socket).set_send_buffer_size(4 * MIB)?;
    socket.connect(partner.swap(socket.local_addr()?)?)?;
    partner.barrier()?;
    Ok(socket)
}

/// One end of a stream of GSO trains. Each packet has a CRC, which the receiver checks before it
/// copies the payload into place.
pub(super) struct Trains {
    socket: UdpSocket,
    handover: Handover,
    ring: Ring,
    region: BytesMut,
    /// The payload of each packet, and where in the region the next one starts.
    payload: usize,
    offset: usize,
    stage: Vec<u8>,
    buffer: Vec<u8>,
}

impl Trains {
    pub(super) fn connect(
        partner: &mut Partner,
        region: usize,
        link_mtu: Option<u16>,
        handover: Handover,
    ) -> Result<Self> {
        let payload = if link_mtu.is_some_and(|mtu| mtu < LINK_FOR_LARGE) { NARROW } else { LARGE };
        let packet = HEADER + payload + CRC;
        let (region, socket) = (region::new(region, !partner.we_lead), connect(partner)?);
        setsockopt(&socket, sockopt::UdpGsoSegment, &(packet as i32))?;
        setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
        partner.barrier()?;
        let (stage, buffer) = (vec![0; TRAIN / payload * packet], vec![0; 1 << 16]);
        Ok(Self { socket, handover, ring: Ring::new()?, region, payload, offset: 0, stage, buffer })
    }

    /// One way. Nothing holds the sender back, and only what arrives counts.
    pub(super) fn stream(mut self, partner: &mut Partner, size: usize) -> Result<Sample> {
        if !partner.we_lead {
            while !partner.is_done() {
                self.send()?;
            }
            return Ok(Sample::default());
        }
        self.measure(partner, size, Self::receive)
    }

    /// Both ways at once, a train for a train. Between two ranks, an all-reduce moves as much.
    pub(super) fn exchange(mut self, partner: &mut Partner) -> Result<Sample> {
        /// Few enough for the usual receive buffer, since a lost train is never replaced.
        const AHEAD: usize = 4;
        (0..AHEAD).try_for_each(|_| self.send())?;
        let turn = |this: &mut Self, partner: &mut Partner| {
            let bytes = this.receive(partner)?;
            this.send().map(|()| bytes)
        };
        if !partner.we_lead {
            while turn(&mut self, partner)?.is_some() {}
            return Ok(Sample::default());
        }
        let size = self.region.len();
        self.measure(partner, size, turn)
    }

    fn measure(
        mut self,
        partner: &mut Partner,
        size: usize,
        turn: impl Fn(&mut Self, &mut Partner) -> Result<Option<usize>>,
    ) -> Result<Sample> {
        let sample = meter::arrivals(partner, (size, self.region.len()), |partner| {
            turn(&mut self, partner)?.context("the other side has gone")
        })?;
        let sample = sample.merge(meter::footprint()?);
        partner.part().map(|()| sample)
    }

    fn send(&mut self) -> Result<()> {
        let Self { socket, region, offset, payload, stage: staged, .. } = self;
        let payloads = (0..TRAIN / *payload).map(|_| {
            let at = mem::replace(offset, (*offset + *payload) % region.len());
            (header(at), &region[at..][..*payload])
        });
        let sent = match self.handover {
            Handover::Gathered => send_gathered(socket, payloads),
            Handover::Spliced => self.ring.send(socket, staged.len(), |to| stage(payloads, to)),
            Handover::Staged => {
                stage(payloads, staged);
                socket.send(staged)
            }
        };
        // A full buffer is loss like any other.
        match sent {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// The payload bytes of the next train. Nothing if the partner is done first.
    fn receive(&mut self, partner: &mut Partner) -> Result<Option<usize>> {
        let Some(len) = partner.spin(|| self.socket.recv(&mut self.buffer))? else {
            return Ok(None);
        };
        let packets = self.buffer[..len].chunks_exact(HEADER + self.payload + CRC);
        let placed = packets.clone().filter(|packet| place(packet, &mut self.region)).count();
        // A slot that is filled again while it is read makes a bad packet, which is loss.
        ensure!(placed == packets.len() || self.handover == Handover::Spliced, "a CRC is wrong");
        Ok(Some(placed * self.payload))
    }
}

fn header(offset: usize) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    header[..size_of::<usize>()].copy_from_slice(&offset.to_ne_bytes());
    header
}

/// A packet's header and payload.
type Parts<'a> = ([u8; HEADER], &'a [u8]);

fn stage<'a>(packets: impl Iterator<Item = Parts<'a>>, mut train: &mut [u8]) {
    for (header, payload) in packets {
        let (covered, rest) = train.split_at_mut(HEADER + payload.len());
        covered[..HEADER].copy_from_slice(&header);
        covered[HEADER..].copy_from_slice(payload);
        rest[..CRC].copy_from_slice(&crc32fast::hash(covered).to_le_bytes());
        train = &mut rest[CRC..];
    }
}

fn send_gathered<'a>(
    socket: &UdpSocket,
    packets: impl Iterator<Item = Parts<'a>>,
) -> io::Result<usize> {
    let parts = Vec::from_iter(packets.map(|(header, payload)| {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&header);
        crc.update(payload);
        (header, payload, crc.finalize().to_le_bytes())
    }));
    let slices = Vec::from_iter(parts.iter().map(|(header, payload, crc)| {
        [IoSlice::new(header), IoSlice::new(payload), IoSlice::new(crc)]
    }));
    SockRef::from(socket).send_vectored(slices.as_flattened())
}

/// Says whether the CRC was right.
fn place(packet: &[u8], region: &mut [u8]) -> bool {
    let (covered, crc) = packet.split_at(packet.len() - CRC);
    let offset = covered.first_chunk().filter(|_| crc32fast::hash(covered).to_le_bytes() == crc);
    let payload = &covered[HEADER..];
    let room = offset.map(|&offset| &mut region[usize::from_ne_bytes(offset)..][..payload.len()]);
    room.map(|room| room.copy_from_slice(payload)).is_some()
}

/// Bare datagrams between connected sockets, with both sides spinning.
pub(super) fn ping_pong(partner: &mut Partner) -> Result<Sample> {
    let (socket, mut message) = (connect(partner)?, [0; SMALL]);
    if !partner.we_lead {
        while partner.spin(|| socket.recv(&mut message))?.is_some() {
            socket.send(&message)?;
        }
        return Ok(Sample::default());
    }
    let sample = meter::latencies(partner, |partner| {
        socket.send(&message)?;
        partner.spin(|| socket.recv(&mut message))?.map(drop).context("the other side has gone")
    })?;
    Ok(sample.merge(meter::footprint()?))
}
