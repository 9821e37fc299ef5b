//! A UDP relay between two queue pairs, which can lose and mark their packets.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use metaroce_verbs::{Access, Endpoint, Mtu, Profile, Qp, Wiring};
use socket2::SockRef;

use crate::support::{any_port, device, new_qp, own_address};

/// What becomes of a datagram.
pub(crate) enum Fate {
    Pass,
    /// Passes, marked Congestion Experienced.
    Mark,
    Lose,
}

pub(crate) struct Relay {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// Two queue pairs with keepalive, each on a device of its own, and the relay between them.
pub(crate) fn relayed(
    profile: Profile,
    judge: impl FnMut(&[u8]) -> Fate + Send + 'static,
) -> (Qp, Qp, Relay) {
    let socket = UdpSocket::bind(any_port(own_address())).unwrap();
    let via = socket.local_addr().unwrap();
    let (a, b) = (new_qp(&device().alloc_pd()), new_qp(&device().alloc_pd()));
    for (qp, peer) in [(&a, &b), (&b, &a)] {
        let remote = Endpoint::new(peer.qp_num(), peer.endpoint().psn, via.port(), vec![via.ip()]);
        let mut attr = qp.rtr_attr(&remote, &Wiring::planes(), Mtu::Mtu1024).unwrap();
        (attr.profile, attr.keepalive, attr.peer_sends_last) = (profile.clone().into(), true, true);
        qp.modify_to_init(Access::all()).unwrap();
        qp.modify_to_rtr(attr).unwrap();
        qp.modify_to_rts(qp.rts_attr()).unwrap();
    }

    let ends = [&a, &b].map(Qp::endpoint).map(|end| SocketAddr::new(end.planes[0], end.udp_port));
    (a, b, Relay::start(socket, ends, judge))
}

impl Relay {
    /// Passes what `socket` gets from either of the devices at `ends` on to the other.
    pub(crate) fn start(
        socket: UdpSocket,
        ends: [SocketAddr; 2],
        mut judge: impl FnMut(&[u8]) -> Fate + Send + 'static,
    ) -> Self {
        socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = thread::spawn(move || {
            let mut buffer = [0; 8192];
            while !stopped.load(Ordering::Relaxed) {
                let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
                let tos = match judge(&buffer[..len]) {
                    Fate::Pass => 0b10,
                    Fate::Mark => 0b11,
                    Fate::Lose => continue,
                };
                SockRef::from(&socket).set_tos_v4(tos).unwrap();
                socket
                    .send_to(&buffer[..len], ends[usize::from(from.ip() == ends[0].ip())])
                    .unwrap();
            }
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join).transpose().unwrap();
    }
}
