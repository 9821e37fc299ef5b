//! The state of a process's connection manager: its ids, their channels and their sessions.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::channel::{Channel, News};
use super::device::Device;
use super::errno::{Result, errno};
use super::id::{Id, Phase};
use super::key::{ChannelKey, IdKey};
use super::lent::Lent;
use super::links::Links;
use super::path::Path;
use super::protocol::{Body, Key, Offer, Reason, Session};
use super::sockets::{Arrival, Sockets};

/// The `epoll` token of the links' sockets, the orphans and the timer. That of an id's sockets is
/// the id's key.
const OWN: u64 = 0;
/// Timers that fall this close together share one pass over the sessions.
const TICK: Duration = Duration::from_millis(10);

/// How often old keys are looked for.
const SWEEP: Duration = Duration::from_secs(10);

pub(super) struct Manager {
    pub(super) device: Device,
    pub(super) links: Links,
    pub(super) ids: HashMap<IdKey, Id>,
    pub(super) channels: HashMap<ChannelKey, Box<Channel>>,
    /// The channel that was destroyed last.
    pub(super) retired: Option<ChannelKey>,
    /// The events that the application has yet to acknowledge, by address.
    pub(super) lent: HashMap<usize, Lent>,
    /// Says which source needs [`serve_source`](Self::serve_source).
    pub(super) epoll: Arc<Epoll>,
    /// The sockets of destroyed listeners, for as long as peers behind NAT talk to them.
    orphans: Vec<Sockets>,
    timer: TimerFd,
    armed: Option<Instant>,
    /// If the device has a key: when to look for expired traffic keys next.
    sweep_at: Option<Instant>,
}

impl Manager {
    pub(super) fn new() -> Result<Self> {
        let device = Device::open()?;
        let manager = Self {
            sweep_at: device.running.config().keys.as_ref().map(|_| Instant::now() + SWEEP),
            links: Links::open(&device.running).map_err(errno)?,
            device,
            ids: HashMap::new(),
            channels: HashMap::new(),
            retired: None,
            lent: HashMap::new(),
            epoll: Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            orphans: Vec::new(),
            armed: None,
        };
        // Edge-triggered, so that it need not be read.
        let ring = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, OWN);
        manager.epoll.add(&manager.timer, ring)?;
        manager.watch(&manager.links.sockets, None)?;
        Ok(manager)
    }

    /// Makes a call, and then passes on its news and sets the timer.
    pub(super) fn run<R>(&mut self, call: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let outcome = call(self);
        for (id, notice) in std::mem::take(&mut self.links.notices) {
            self.post(id, News::Notice(notice));
        }
        let due = self.links.due.into_iter().chain(self.sweep_at).min();
        if let Some(due) = due.filter(|&due| Some(due) != self.armed) {
            let wait = due.saturating_duration_since(Instant::now()).max(TICK);
            self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
            self.armed = Some(due);
        }
        outcome
    }

    pub(super) fn id(&mut self, id: IdKey) -> Result<&mut Id> {
        self.ids.get_mut(&id).ok_or(Errno::EINVAL)
    }

    pub(super) fn create_id(&mut self, channel: ChannelKey, datagram: bool) -> &mut Id {
        let id = Id::new(channel, datagram, self.device.mtu);
        self.ids.entry(id.key).or_insert(id)
    }

    /// Shows the application what is known of an id's addresses.
    pub(super) fn publish(&mut self, id: IdKey) -> Result {
        self.ids.get_mut(&id).ok_or(Errno::EINVAL)?.publish(&self.device);
        Ok(())
    }

    pub(super) fn create_channel(&mut self) -> Result<ChannelKey> {
        let channel = Channel::new()?;
        Ok(self.channels.entry(channel.key()).or_insert(channel).key())
    }

    /// Queues news for `id`, unless it or its channel has been destroyed.
    pub(super) fn post(&self, id: IdKey, news: News) {
        if let Some(channel) = self.channel_of(id) {
            channel.mailbox.push((id, news));
        }
    }

    pub(super) fn channel_of(&self, id: IdKey) -> Option<&Channel> {
        self.channels.get(&self.ids.get(&id)?.channel).map(Box::as_ref)
    }

    /// Calls the session of an id, unless that is over and forgotten.
    pub(super) fn tell(
        &mut self,
        key: IdKey,
        phase: Phase,
        call: impl FnOnce(&mut Session, Instant),
    ) -> Result {
        let id = self.id(key)?;
        let session = id.session.ok_or(Errno::EINVAL)?;
        id.phase = phase;
        // As for the queue pair, a timeout of zero means never.
        if id.options.ack_timeout == Some(0) {
            self.links.tell(session, |session, _| session.wait_for_ever());
        }
        self.links.tell(session, call);
        Ok(())
    }

    /// Confirms the peer's reply.
    pub(super) fn establish(&mut self, key: IdKey) -> Result {
        self.id(key)?.require(Phase::Responded)?;
        self.tell(key, Phase::Connected, |session, now| session.accept(now, None))
    }

    pub(super) fn reject(&mut self, key: IdKey, private_data: &[u8]) -> Result {
        if !matches!(self.id(key)?.phase, Phase::Requested | Phase::Responded) {
            return Err(Errno::EINVAL);
        }
        self.tell(key, Phase::Finished, |session, now| session.close(now, private_data))
    }

    /// Takes an event back from the application.
    pub(super) fn acknowledge(&mut self, event: usize) -> Result {
        self.lent.remove(&event).map(drop).ok_or(Errno::EINVAL)
    }

    /// Acknowledges the event that a synchronous id holds from its last call.
    pub(super) fn release(&mut self, id: IdKey) -> Result {
        let event = std::mem::take(&mut self.id(id)?.public().id.event);
        if event.is_null() { Ok(()) } else { self.acknowledge(event.addr()) }
    }

    pub(super) fn watch(&self, sockets: &Sockets, owner: Option<IdKey>) -> Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, owner.map_or(OWN, |id| id.0));
        sockets.iter().try_for_each(|socket| self.epoll.add(socket, event))
    }

    /// Closes the sockets of a destroyed id, once no link speaks through them.
    pub(super) fn disown(&mut self, sockets: Sockets) {
        if !sockets.is_shared() {
            return self.unwatch(&sockets);
        }
        for socket in sockets.iter() {
            let _ = self.epoll.modify(socket, &mut EpollEvent::new(EpollFlags::EPOLLIN, OWN));
        }
        self.orphans.push(sockets);
    }

    /// Takes `sockets` out of `epoll`. Closing them would not, if a forked child holds them open.
    fn unwatch(&self, sockets: &Sockets) {
        for socket in sockets.iter() {
            let _ = self.epoll.delete(socket);
        }
    }

    pub(super) fn serve_source(&mut self, source: u64) {
        if source == OWN {
            for (path, arrival) in self.links.sockets.receive() {
                self.links.note(path, &arrival, None);
                self.arrived(None, path, arrival);
            }
            let orphans = std::mem::take(&mut self.orphans);
            orphans.iter().for_each(|sockets| self.drain(None, sockets));
            self.links.tick();
            let unused: Vec<_>;
            (self.orphans, unused) = orphans.into_iter().partition(Sockets::is_shared);
            unused.iter().for_each(|sockets| self.unwatch(sockets));
            if self.sweep_at.is_some_and(|at| at <= Instant::now()) {
                self.sweep_at = Some(Instant::now() + SWEEP);
                self.ids.values().filter_map(|id| id.sockets.as_ref()).for_each(Sockets::flush);
            }
        } else if let Some(sockets) = self.ids.get(&IdKey(source)).and_then(|id| id.sockets.clone())
        {
            self.drain(Some(IdKey(source)), &sockets);
        }
    }

    /// Reads the sockets of the id `owner`, or with `None` those of a destroyed listener.
    fn drain(&mut self, owner: Option<IdKey>, sockets: &Sockets) {
        for (path, arrival) in sockets.receive() {
            self.links.note(path, &arrival, Some(sockets));
            self.arrived(owner, path, arrival);
        }
    }

    /// Handles what has come to the port of the id `to`, or to one that no id has.
    fn arrived(&mut self, to: Option<IdKey>, path: Path, arrival: Arrival) {
        let Some((session, offer)) = self.links.deliver(path, arrival) else { return };
        match to.and_then(|key| Some((key, self.ids.get(&key)?))) {
            Some((listener, &Id { phase: Phase::Listening { backlog }, datagram, local, .. }))
                if datagram == offer.datagram && self.may_reach(local, path) =>
            {
                // Beyond the backlog a request is dropped, and its sender repeats it.
                let queue = self.channel_of(listener);
                if queue.is_some_and(|queue| queue.requests_to(listener).len() < backlog) {
                    self.admit(listener, session, path, offer);
                }
            }
            _ => {
                let body = Body::Reject(Reason::NO_LISTENER, Vec::new());
                self.links.turn_away(path, session, body);
            }
        }
    }

    /// A port on a loopback address is for this host only, even where a plane stands for that.
    fn may_reach(&self, bound: Option<SocketAddr>, path: Path) -> bool {
        let is_local = |addr: std::net::IpAddr| addr.to_canonical().is_loopback();
        !bound.is_some_and(|bound| is_local(bound.ip()))
            || is_local(path.peer.ip())
            || self.device.addresses().contains(&path.peer.ip())
    }

    fn admit(&mut self, listener: IdKey, session: Key, path: Path, offer: Offer) {
        let Id { channel, options, local, .. } = self.ids[&listener];
        let port = local.map_or(0, |bound| bound.port());
        let local = SocketAddr::new(self.device.planes()[path.plane].addr, port);
        let mtu = self.device.mtu_for(&offer.endpoint).min(offer.mtu);
        let id = self.create_id(channel, offer.datagram);
        let key = id.key;
        (id.phase, id.options, id.session) = (Phase::Requested, options, Some(session));
        (id.local, id.remote) = (Some(local), Some(SocketAddr::new(path.peer.ip(), offer.port)));
        (id.plane, id.mtu, id.peer) = (Some(path.plane), mtu, Some(offer.clone()));
        // These hold until `rdma_accept`, for a program that moves its own queue pair first.
        id.params = offer.params.mirrored();
        let request = (&offer, self.ids[&listener].sockets.as_ref());
        self.links.start(session, key, Session::passive(Instant::now()), path, Some(request));
        self.post(key, News::Request { listener });
    }
}
