//! Devices with a key: what works as before, what is refused, and what the wire shows.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use metaroce::psp::packet::{Header, TrafficKey, framed};
use metaroce::wire;
use metaroce_verbs::echo::EchoRequest;
use metaroce_verbs::stats::PspCounters;
use metaroce_verbs::{
    Access, ConnectError, Context, DeviceConfig, Endpoint, Error, Grh, Keys, Mismatch, Mtu,
    Profile, Qp, SendWr, UdTarget, Wiring, connect,
};
use tempfile::NamedTempFile;

use crate::relay::{Fate, Relay};
use crate::support::*;

const SECRET: &[u8] = b"sixteen in plain";

/// One key for each of the hexadecimal `digits`.
fn keys(digits: &str) -> Option<Keys> {
    let lines = digits.chars().map(|digit| format!("{}\n", digit.to_string().repeat(64)));
    Keys::parse(lines.collect::<String>().as_bytes()).ok()
}

fn keyed(planes: usize, keys: Option<Keys>) -> DeviceConfig {
    let mut config = config(planes);
    config.keys = keys;
    config
}

fn address(device: &Context) -> SocketAddr {
    SocketAddr::new(device.config().planes[0].addr, device.udp_port())
}

fn refused(counters: &PspCounters) -> u64 {
    counters.iter().filter(|(name, _)| name.contains("refused")).map(|(_, count)| count).sum()
}

fn shows_secret(bytes: &[u8]) -> bool {
    bytes.windows(SECRET.len()).any(|window| window == SECRET)
}

/// Two queue pairs whose packets pass a relay, which records them and can be shut.
struct Tapped {
    a: Qp,
    b: Qp,
    capture: Arc<Mutex<Vec<Vec<u8>>>>,
    shut: Arc<AtomicBool>,
    _relay: Relay,
}

impl Tapped {
    fn new(keys: Option<Keys>) -> Self {
        let socket = UdpSocket::bind(any_port(own_address())).unwrap();
        let via = socket.local_addr().unwrap();
        let devices = [(); 2].map(|()| Context::open(keyed(1, keys.clone())).unwrap());
        let (capture, shut) = <(Arc<Mutex<Vec<_>>>, Arc<AtomicBool>)>::default();
        let (record, is_shut) = (Arc::clone(&capture), Arc::clone(&shut));
        let _relay = Relay::start(socket, devices.each_ref().map(address), move |datagram| {
            record.lock().unwrap().push(datagram.to_vec());
            if is_shut.load(Ordering::Relaxed) { Fate::Lose } else { Fate::Pass }
        });
        let [a, b] = devices.map(|device| new_qp(&device.alloc_pd()));
        let mut profile = Profile::local();
        profile.limits.qp_timeout = PATIENCE;
        for (qp, peer) in [(&a, b.endpoint()), (&b, a.endpoint())] {
            let remote = Endpoint::new(peer.qp_num, peer.psn, via.port(), vec![via.ip()]);
            let mut attr = qp.rtr_attr(&remote, &Wiring::planes(), Mtu::Mtu1024).unwrap();
            (attr.profile, attr.peer_sends_last) = (profile.clone().into(), true);
            qp.modify_to_init(Access::all()).unwrap();
            qp.modify_to_rtr(attr).unwrap();
            qp.modify_to_rts(qp.rts_attr()).unwrap();
        }
        Self { a, b, capture, shut, _relay }
    }

    fn capture(&self) -> Vec<Vec<u8>> {
        self.capture.lock().unwrap().clone()
    }
}

/// Sends datagrams to a device from a socket of no standing.
struct Stranger(UdpSocket);

impl Stranger {
    fn new() -> Self {
        Self(UdpSocket::bind(any_port(own_address())).unwrap())
    }

    /// Sends `datagram`, and waits until `device` has counted it as `count` does.
    fn send(&self, device: &Context, datagram: &[u8], count: impl Fn(&PspCounters) -> u64) {
        let before = count(&device.psp_counters());
        self.0.send_to(datagram, address(device)).unwrap();
        eventually("the datagram was refused", || count(&device.psp_counters()) > before);
    }

    fn was_answered(&self) -> bool {
        self.0.set_nonblocking(true).unwrap();
        self.0.recv(&mut [0]).is_ok()
    }
}

fn logged(log: &NamedTempFile) -> Vec<TrafficKey> {
    let lines = fs::read_to_string(log).unwrap();
    lines.lines().map(|line| TrafficKey::from_log(line).unwrap()).collect()
}

fn open(keys: &[TrafficKey], datagram: &[u8]) -> Option<Vec<u8>> {
    let spi = Header::of(datagram)?.spi();
    keys.iter().find(|key| key.spi() == spi)?.open(&mut datagram.to_vec()).map(<[u8]>::to_vec)
}

#[test]
fn transfers_go_on_over_every_plane_while_keys_change() {
    for mtu in [Mtu::Mtu1024, Mtu::Mtu4096] {
        let keys = keys("a").map(|keys| keys.changing_after(200));
        let options = || options_on(keyed(2, keys.clone())).max_mtu(mtu);
        let (client, server) = join(&options(), listener(&options()));
        for len in [0, 1, 5000, 3 << 20] {
            transfer(&client.qp, &server.qp, len);
            transfer(&server.qp, &client.qp, len);
        }
        let (device, pairs) = (client.qp.pd().context(), client.qp.stats().pairs);
        assert!(pairs.len() == 2 && pairs.iter().all(|pair| pair.bytes_sent > 0), "{pairs:?}");
        let counters = device.psp_counters();
        assert!(counters.psp_sealed > (3 << 20) / mtu.bytes() as u64, "{counters:?}");
        assert!(counters.psp_handshakes > 2 && counters.psp_refused_forged == 0, "{counters:?}");
        assert_eq!(device.socket_counters().send_other_errors, 0);
    }
}

#[test]
fn a_capture_shows_the_data_only_without_a_key_or_with_the_log() {
    let log = NamedTempFile::new().unwrap();
    for keys in [None, Some(keys("a").unwrap().logging_to(&log).unwrap())] {
        let (sealed, tapped) = (keys.is_some(), Tapped::new(keys));
        let mr = region(tapped.b.pd(), 64_000);
        perform(&tapped.a, SendWr::write(1, SECRET.repeat(4000), mr.remote()));
        assert!(contents(&mr) == SECRET.repeat(4000));
        let capture = tapped.capture();
        assert_eq!(capture.iter().any(|datagram| shows_secret(datagram)), !sealed);
        assert_eq!(capture.iter().any(|datagram| wire::decode(datagram).is_ok()), !sealed);
        if sealed {
            let packets = capture.iter().filter(|datagram| !datagram.starts_with(b"MRKX"));
            let keys = logged(&log);
            let opened: Vec<_> = packets.map(|packet| open(&keys, packet).unwrap()).collect();
            assert!(opened.iter().filter(|packet| shows_secret(packet)).count() >= 62);
        }
    }
}

#[test]
fn altered_reflected_misdirected_and_unsealed_packets_only_count() {
    let (log, others_log) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    let tapped = Tapped::new(keys("a").unwrap().logging_to(&log).ok());
    let (sender, target) = (tapped.a.pd().context(), tapped.b.pd().context());
    transfer(&tapped.a, &tapped.b, 1);
    let other = Context::open(keyed(1, keys("a").unwrap().logging_to(&others_log).ok())).unwrap();
    eventually("a third device has keys with the target", || {
        other.post_echo(EchoRequest::new(0, address(target), 0)).unwrap();
        other.wait_echo(PATIENCE / 100).is_some()
    });

    // A good write, which the target never gets from its sender.
    tapped.shut.store(true, Ordering::Relaxed);
    let mr = region(tapped.b.pd(), SECRET.len());
    tapped.a.post_send(SendWr::write(7, SECRET.to_vec(), mr.remote())).unwrap();
    let mut write = None;
    eventually("the write was seen", || {
        let (capture, keys) = (tapped.capture(), logged(&log));
        let mut opened = capture.into_iter().filter_map(|it| Some((open(&keys, &it)?, it)));
        write = opened.find(|(contents, _)| shows_secret(contents));
        write.is_some()
    });
    let ((contents_of_write, write), stranger) = (write.unwrap(), Stranger::new());

    for bit in 0..8 * write.len() {
        let mut altered = write.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        stranger.send(target, &altered, refused);
    }
    (1..write.len()).for_each(|len| stranger.send(target, &write[..len], refused));
    stranger.send(sender, &write, |counters| counters.psp_refused_unknown_spi);
    let unsealed = [&contents_of_write[..], &wire::mcrc(&contents_of_write)].concat();
    stranger.send(target, &unsealed, |counters| counters.psp_key_mismatches);
    // Each pair of lines in a log has the sending key first.
    let mut misdirected = framed(&contents_of_write);
    logged(&others_log).into_iter().nth_back(1).unwrap().seal(1 << 20, &mut misdirected);
    stranger.send(target, &misdirected, |counters| counters.psp_refused_misdirected);

    assert!(contents(&mr) == [0; SECRET.len()] && !stranger.was_answered());
    assert_eq!(target.key_mismatch().map(|(_, why)| why), Some(Mismatch::TheyHaveNone));
    tapped.shut.store(false, Ordering::Relaxed);
    assert_eq!((success(tapped.a.send_cq()).wr_id, &contents(&mr)[..]), (7, SECRET));
}

#[test]
fn a_recording_is_refused_after_a_change_of_keys_and_after_a_restart() {
    let tapped = Tapped::new(keys("a").map(|keys| keys.changing_after(64)));
    let (target, mr) = (tapped.b.pd().context().clone(), region(tapped.b.pd(), 1000));
    let mut writes = 0;
    while target.psp_counters().psp_handshakes < 4 || writes < 100 {
        perform(&tapped.a, SendWr::write(1, vec![1; 1000], mr.remote()));
        writes += 1;
    }
    perform(&tapped.a, SendWr::write(1, vec![2; 1000], mr.remote()));
    tapped.shut.store(true, Ordering::Relaxed);
    let (recording, stranger) = (tapped.capture(), Stranger::new());
    let data = || recording.iter().filter(|datagram| datagram.len() > 1000);
    // A late retransmission may have been recorded and not passed on, and so be no replay.
    let taken = |counters: &PspCounters| refused(counters) + counters.psp_opened;
    data().for_each(|datagram| stranger.send(&target, datagram, taken));
    let counters = target.psp_counters();
    assert!(counters.psp_refused_replayed + counters.psp_refused_unknown_spi > writes);
    assert!(counters.psp_refused_replayed > 0 && contents(&mr) == [2; 1000]);

    let config = target.config().clone();
    drop((tapped, target, mr));
    let restarted = Context::open(config).unwrap();
    for hello in recording.iter().filter(|datagram| datagram.starts_with(b"MRKX")) {
        stranger.0.send_to(hello, address(&restarted)).unwrap();
    }
    data().for_each(|it| stranger.send(&restarted, it, |it| it.psp_refused_unknown_spi));
    let counters = restarted.psp_counters();
    assert_eq!((counters.psp_opened, counters.psp_handshakes), (0, 0));
}

#[test]
fn a_server_takes_one_client_after_another_from_the_same_port() {
    let (server, client) = (Context::open(keyed(1, keys("ab"))).unwrap(), keyed(1, keys("b")));
    for _ in 0..3 {
        let listener = listener(&options().context(&server));
        let (client, server) = join(&options_on(client.clone()), listener);
        transfer(&server.qp, &client.qp, 10_000);
    }
}

#[test]
fn set_up_hides_its_private_data() {
    let options = || options_on(keyed(1, keys("a"))).private_data(SECRET);
    let (listener, proxy) = (listener(&options()), TcpListener::bind("127.0.0.1:0").unwrap());
    let (to, via) = (listener.local_addr(), proxy.local_addr().unwrap());
    let record = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut all, mut bytes) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            all.extend(&bytes[..len]);
            to.write_all(&bytes[..len]).unwrap();
        }
        all
    };
    let recorder = thread::spawn(move || {
        let (client, server) = (proxy.accept().unwrap().0, TcpStream::connect(to).unwrap());
        thread::scope(|scope| {
            let up = scope.spawn(|| record(&client, &server));
            [record(&server, &client), up.join().unwrap()]
        })
    });
    let (server, client) = both(move || listener.accept().unwrap(), || connect(via, &options()));
    assert!(server.peer.private_data == SECRET && client.unwrap().peer.private_data == SECRET);
    for bytes in recorder.join().unwrap() {
        assert!(bytes.len() > 200 && !shows_secret(&bytes) && !bytes.starts_with(b"MRCE"));
    }
}

#[test]
fn set_up_names_a_mismatch_and_the_listener_goes_on() {
    for (ours, theirs, words) in
        [("a", "b", "has another key"), ("a", "", "has no key"), ("", "b", "it has a key")]
    {
        let listener = listener(&options_on(keyed(1, keys(theirs))));
        let attempt = |digits| connect(listener.local_addr(), &options_on(keyed(1, keys(digits))));
        thread::scope(|scope| {
            let accepted = scope.spawn(|| listener.accept());
            let (wrong, right) = (attempt(ours).unwrap_err(), attempt(theirs));
            assert!(right.is_ok() && accepted.join().unwrap().is_ok());
            assert_eq!(matches!(wrong, Error::Connect(ConnectError::Key { .. })), !ours.is_empty());
            says(wrong, words);
        });
    }
}

#[test]
fn devices_that_are_connected_by_hand_both_learn_of_a_mismatch() {
    use Mismatch::{OtherKey, TheyHaveNone, WeHaveNone};
    for (theirs, verdicts) in [("b", [OtherKey; 2]), ("", [TheyHaveNone, WeHaveNone])] {
        let devices = ["a", theirs].map(|digits| Context::open(keyed(1, keys(digits))).unwrap());
        let [a, b] = devices.each_ref().map(|device| new_qp(&device.alloc_pd()));
        wire(&a, &b);
        let learnt = || devices.each_ref().map(|it| it.key_mismatch().map(|(_, why)| why));
        eventually("both knew why", || learnt() == verdicts.map(Some));
        assert!(devices.iter().all(|device| device.psp_counters().psp_handshakes == 0));
    }
}

#[test]
fn a_first_datagram_arrives_although_its_device_closes_at_once() {
    let [sender, receiver] = [(); 2].map(|()| {
        let device = Context::open(keyed(1, keys("a"))).unwrap();
        let (qp, cq) = crate::datagrams::ud_qp(&device);
        (device, qp, cq)
    });
    receiver.1.post_recv(room(0, Grh::LEN + SECRET.len())).unwrap();
    let ah = sender.0.create_ah(address(&receiver.0).ip()).unwrap();
    let to = UdTarget { ah, qp_num: receiver.1.qp_num(), qkey: crate::datagrams::QKEY };
    sender.1.post_send(SendWr::send(1, SECRET.to_vec()), to).unwrap();
    drop(sender);
    assert_eq!(&success(&receiver.2).data().unwrap()[Grh::LEN..], SECRET);
}
