//! The device's end: a thread that sleeps in `accept`, and a short-lived one for each client.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{env, process, thread};

use metaroce::device::Device;
use socket2::SockRef;

use super::watched::Watched;
use super::{
    DRAIN, OK, Quiet, SNAPSHOT, TIMEOUT, Target, UNDRAIN, may_use, our_uid, peer_of, snapshot,
};

/// How many clients are served at once. One more pushes out the oldest.
pub(super) const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: u64 = 64;
/// The pause after a failure to accept, which is likely to be a lack of descriptors.
const BACKOFF: Duration = Duration::from_millis(100);

/// Keeps a device reachable. Drop it before the device, so that none of its threads ever holds the
/// last reference to the device.
#[derive(Debug)]
pub(crate) struct Monitor {
    listener: Arc<UnixListener>,
    watched: Arc<Watched>,
    pid: u32,
}

impl Monitor {
    /// Starts listening, unless that is turned off. A failure is only logged, since a device works
    /// without a monitor.
    pub(crate) fn start(device: &Arc<Device>) -> Option<Arc<Self>> {
        if env::var_os("METAROCE_MONITOR").is_some_and(|value| value == "off" || value == "0") {
            return None;
        }
        let failed = |error: &io::Error| tracing::warn!("the device cannot be monitored: {error}");
        Self::listen(device).inspect_err(failed).ok().map(Arc::new)
    }

    fn listen(device: &Arc<Device>) -> io::Result<Self> {
        let target =
            Target::ours(SocketAddr::new(device.config().planes[0].addr, device.udp_port()))?;
        let listener = Arc::new(target.bind()?);
        let watched = Arc::new(Watched::new(device));
        spawn({
            let (listener, watched) = (Arc::clone(&listener), Arc::clone(&watched));
            move || accept(&listener, &watched)
        })?;
        Ok(Self { listener, watched, pid: target.pid })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // A forked child has the parent's socket, and none of its threads.
        if self.pid == process::id() {
            self.watched.close();
            // This ends `accept`, and cannot fail on a Unix socket.
            let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("metaroce-stat".into()).spawn(work).map(drop)
}

fn accept(listener: &UnixListener, watched: &Arc<Watched>) {
    let mut clients = VecDeque::<Weak<UnixStream>>::new();
    while watched.with(|_| ()).is_ok() {
        let Ok((stream, _)) = listener.accept() else {
            if watched.with(|_| ()).is_ok() {
                thread::sleep(BACKOFF);
            }
            continue;
        };
        if !peer_of(&stream).is_ok_and(|peer| may_use(peer.uid(), our_uid())) {
            continue;
        }
        clients.retain(|client| client.strong_count() > 0);
        if clients.len() == MAX_CLIENTS
            && let Some(oldest) = clients.pop_front().and_then(|client| client.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        let (stream, watched) = (Arc::new(stream), Arc::clone(watched));
        clients.push_back(Arc::downgrade(&stream));
        let report = |error| tracing::debug!("a monitor's client went unanswered: {error}");
        spawn(move || answer(&stream, &watched).unwrap_or_else(report)).unwrap_or_else(report);
    }
}

fn answer(stream: &UnixStream, watched: &Watched) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_REQUEST)).read_line(&mut line)?;
    let line = line.strip_suffix('\n').ok_or(ErrorKind::InvalidData)?;
    let mut out = BufWriter::new(Quiet(stream));
    match line.split_once(' ').map(|(verb, plane)| (verb, plane.parse())) {
        None if line == SNAPSHOT => {
            out.write_all(OK.as_bytes())?;
            snapshot::write(watched, &mut out)?;
        }
        Some((verb @ (DRAIN | UNDRAIN), Ok(plane))) => {
            let change =
                |device: &Device| device.with(|engine, _| engine.set_drained(plane, verb == DRAIN));
            match watched.with(change)? {
                Ok(()) => out.write_all(OK.as_bytes())?,
                Err(_) => write!(out, "the device has no plane {plane}")?,
            }
        }
        _ => write!(out, "the device does not know this request")?,
    }
    out.flush()
}
