//! Kernel TCP. Its buffers are left to autotuning, which grows them beyond what can be asked for.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use super::{Partner, meter, region};
use crate::sample::Sample;
use crate::work::{SMALL, Stream};

pub(super) struct Tcp<S = TcpStream>(pub(super) S);

impl Tcp {
    pub(super) fn connect(partner: &mut Partner, spin: bool, congestion: &str) -> Result<Self> {
        // Chosen before the handshake, since BBR's pacing would outlast a later change.
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_tcp_congestion(congestion.as_bytes())?;
        socket.bind(&SocketAddr::from((partner.addr, 0)).into())?;
        if partner.we_lead {
            socket.listen(1)?;
        }
        let theirs = partner.swap(socket.local_addr()?.as_socket().context("no address")?)?;
        let stream = match partner.we_lead {
            true => TcpListener::from(socket).accept()?.0,
            false => socket.connect(&theirs.into()).map(|()| socket.into())?,
        };
        stream.set_nodelay(true)?;
        stream.set_nonblocking(spin)?;
        Ok(Self(stream))
    }
}

impl<S: Read + Write> Tcp<S> {
    /// The side that leads receives, so that only delivered bytes count.
    pub(super) fn stream(mut self, partner: &mut Partner, stream: Stream) -> Result<Sample> {
        let mut region = region::new(stream.region, !partner.we_lead);
        partner.barrier()?;
        if !partner.we_lead {
            // It ends when the receiver closes, which resets the connection.
            for message in region.chunks(stream.size).cycle() {
                if self.send(partner, message).is_err() {
                    break;
                }
            }
            return Ok(Sample::default());
        }
        let mut offsets = (0..stream.region).step_by(stream.size).cycle();
        let sample = meter::arrivals(partner, (stream.size, stream.region), |partner| {
            let message = &mut region[offsets.next().unwrap_or_default()..][..stream.size];
            self.receive(partner, message).map(|()| stream.size)
        })?;
        region::verify(&region)?;
        Ok(sample.merge(meter::footprint()?))
    }

    pub(super) fn ping_pong(mut self, partner: &mut Partner) -> Result<Sample> {
        let mut message = [0; SMALL];
        if !partner.we_lead {
            while self.receive(partner, &mut message).is_ok() {
                self.send(partner, &message)?;
            }
            return Ok(Sample::default());
        }
        let sample = meter::latencies(partner, |partner| {
            self.send(partner, &message)?;
            self.receive(partner, &mut message)
        })?;
        Ok(sample.merge(meter::footprint()?))
    }

    fn send(&mut self, partner: &mut Partner, mut message: &[u8]) -> Result<()> {
        while !message.is_empty() {
            message = &message[progress(partner.spin(|| self.0.write(message))?)?..];
        }
        Ok(())
    }

    fn receive(&mut self, partner: &mut Partner, mut room: &mut [u8]) -> Result<()> {
        while !room.is_empty() {
            let filled = progress(partner.spin(|| self.0.read(room))?)?;
            room = &mut room[filled..];
        }
        Ok(())
    }
}

fn progress(bytes: Option<usize>) -> Result<usize> {
    bytes.filter(|&bytes| bytes > 0).context("the other side has gone")
}
