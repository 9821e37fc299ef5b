//! The other side of a run, reached through the socket that is our standard input.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{MsgFlags, recv};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How many calls of [`Partner::is_done`] share one system call.
const LOOK_EVERY: u32 = 256;

#[derive(Debug)]
pub(super) struct Partner {
    /// Whether we keep the time.
    pub(super) we_lead: bool,
    /// How long to measure for.
    pub(super) duration: Duration,
    /// Our own address.
    pub(super) addr: Ipv4Addr,
    channel: BufReader<UnixStream>,
    cpu_clock: ClockId,
    looks: u32,
}

impl Partner {
    pub(super) fn meet(we_lead: bool, duration: Duration) -> Result<Self> {
        let channel = BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        let cpu_clock = ClockId::CLOCK_PROCESS_CPUTIME_ID;
        let mut partner =
            Self { we_lead, duration, addr: Ipv4Addr::LOCALHOST, channel, cpu_clock, looks: 0 };
        let pid = partner.swap(std::process::id().cast_signed())?;
        partner.cpu_clock = clock_getcpuclockid(Pid::from_raw(pid))?;
        Ok(partner)
    }

    pub(super) fn warm_up(&self) -> Duration {
        self.duration / 4
    }

    /// Its CPU time so far.
    pub(super) fn cpu(&self) -> Result<Duration> {
        Ok(self.cpu_clock.now()?.into())
    }

    /// Trades `ours` for its value. One side talks first, since a value may not fit the socket.
    pub(super) fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: T) -> Result<T> {
        let (ours, mut theirs) = (serde_json::to_string(&ours)? + "\n", String::new());
        for talk in [self.we_lead, !self.we_lead] {
            match talk {
                true => self.channel.get_mut().write_all(ours.as_bytes())?,
                false => drop(self.channel.read_line(&mut theirs)?),
            }
        }
        serde_json::from_str(&theirs).context("the other side has failed")
    }

    /// Waits until it calls this too.
    pub(super) fn barrier(&mut self) -> Result<()> {
        self.swap(())
    }

    /// Tells it that the measurement is over, and waits until it has ended.
    pub(super) fn part(&mut self) -> Result<()> {
        self.channel.get_ref().shutdown(Shutdown::Write)?;
        Ok(io::copy(&mut self.channel, &mut io::sink()).map(drop)?)
    }

    /// Whether it has told us to stop, or died. Cheap enough for a polling loop, and a little late.
    pub(super) fn is_done(&mut self) -> bool {
        self.looks += 1;
        self.looks.is_multiple_of(LOOK_EVERY) && self.is_done_now()
    }

    pub(super) fn is_done_now(&self) -> bool {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        recv(self.channel.get_ref().as_raw_fd(), &mut [0], flags) != Err(nix::Error::EAGAIN)
    }

    /// Repeats `call` while it would block. Nothing if the partner is done first.
    pub(super) fn spin<T>(&mut self, mut call: impl FnMut() -> io::Result<T>) -> Result<Option<T>> {
        loop {
            match call() {
                Ok(value) => return Ok(Some(value)),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if self.is_done() => return Ok(None),
                Err(_) => {}
            }
        }
    }
}
