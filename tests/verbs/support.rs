//! What the tests share.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{self, Waker};
use std::thread;
use std::time::{Duration, Instant};

use metaroce_verbs::{
    Access, Bytes, BytesMut, ConnectOptions, Connection, Context, Cq, DeviceConfig, Listener, Mr,
    Pd, Plane, Profile, Qp, QpInitAttr, RecvWr, SendWr, Wc, WcStatus, connect, listen,
};

/// Only a hang takes this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// A loopback address that no other test uses, so that a closed port stays closed.
pub(crate) fn own_address() -> IpAddr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let host = NEXT.fetch_add(1, Ordering::Relaxed);
    assert!(host < 1023, "the tests have used up their addresses");
    Ipv4Addr::from_bits(0x7f80_0000 | (std::process::id() % 8192) << 10 | host).into()
}

pub(crate) fn any_port(addr: IpAddr) -> SocketAddr {
    SocketAddr::new(addr, 0)
}

/// A device with `planes` addresses of its own.
pub(crate) fn config(planes: usize) -> DeviceConfig {
    DeviceConfig::new((0..planes).map(|_| Plane::from_addr(own_address()).unwrap()).collect())
}

pub(crate) fn device() -> Context {
    Context::open(config(1)).unwrap()
}

/// Options that owe nothing to the environment.
pub(crate) fn options() -> ConnectOptions {
    options_on(config(1))
}

pub(crate) fn options_on(config: DeviceConfig) -> ConnectOptions {
    ConnectOptions::new().device(config).timeout(PATIENCE)
}

/// A profile that gives up on a silent peer soon.
pub(crate) fn impatient() -> Profile {
    let mut profile = Profile::local();
    profile.limits.qp_timeout = Duration::from_millis(600);
    profile
}

pub(crate) fn listener(options: &ConnectOptions) -> Listener {
    listen("127.0.0.1:0", options).unwrap()
}

/// Runs both at once. The first may be left blocked if the second panics.
pub(crate) fn both<A: Send + 'static, B>(
    first: impl FnOnce() -> A + Send + 'static,
    second: impl FnOnce() -> B,
) -> (A, B) {
    let first = thread::spawn(first);
    let second = second();
    (first.join().unwrap(), second)
}

/// The client's end and the listener's.
pub(crate) fn join(client: &ConnectOptions, listener: Listener) -> (Connection, Connection) {
    let addr = listener.local_addr();
    let (server, client) =
        both(move || listener.accept().unwrap(), || connect(addr, client).unwrap());
    (client, server)
}

pub(crate) fn pair_with(options: &ConnectOptions) -> (Connection, Connection) {
    join(options, listener(options))
}

/// Two connected devices.
pub(crate) fn pair() -> (Connection, Connection) {
    pair_with(&options())
}

/// A queue pair in RESET with a completion queue of its own.
pub(crate) fn new_qp(pd: &Pd) -> Qp {
    let cq = pd.context().create_cq(4096).unwrap();
    pd.create_qp(&QpInitAttr::new(&cq, &cq)).unwrap()
}

/// Connects two queue pairs without TCP.
pub(crate) fn wire(a: &Qp, b: &Qp) {
    a.handshake(&b.endpoint(), Default::default()).unwrap();
    b.handshake(&a.endpoint(), Default::default()).unwrap();
}

/// Random bytes, the same for the same `len` and `seed`.
pub(crate) fn pattern(len: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed ^ (len as u64) << 32).fill(&mut bytes);
    bytes.into()
}

pub(crate) fn room(wr_id: u64, len: usize) -> RecvWr {
    RecvWr::new(wr_id, BytesMut::zeroed(len))
}

pub(crate) fn region(pd: &Pd, len: usize) -> Mr {
    pd.reg_mr(BytesMut::zeroed(len), Access::all()).unwrap()
}

pub(crate) fn contents(mr: &Mr) -> Vec<u8> {
    let mut bytes = vec![0; mr.len()];
    mr.read(0, &mut bytes).unwrap();
    bytes
}

/// The next completion, whatever its status.
#[track_caller]
pub(crate) fn next(cq: &Cq) -> Wc {
    cq.wait_timeout(PATIENCE).expect("no completion came")
}

#[track_caller]
pub(crate) fn success(cq: &Cq) -> Wc {
    let wc = next(cq);
    assert_eq!(wc.status, WcStatus::Success, "{:?} {}", wc.opcode, wc.wr_id);
    wc
}

/// Posts `wr` and waits for it to succeed.
#[track_caller]
pub(crate) fn perform(qp: &Qp, wr: SendWr) -> Wc {
    let wr_id = wr.wr_id;
    qp.post_send(wr).unwrap();
    let wc = success(qp.send_cq());
    assert_eq!(wc.wr_id, wr_id);
    wc
}

/// Sends `len` bytes and checks what arrives.
#[track_caller]
pub(crate) fn transfer(from: &Qp, to: &Qp, len: usize) {
    let data = pattern(len, fastrand::u64(..));
    to.post_recv(room(1, len)).unwrap();
    perform(from, SendWr::send(2, data.clone()));
    assert!(success(to.recv_cq()).data() == Some(&data), "{len} bytes arrived changed");
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The CPU time of `/proc/<task>`, which is a process's number or `thread-self`.
pub(crate) fn cpu_time(task: impl std::fmt::Display) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{task}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    let ticks: u64 = fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum();
    Duration::from_millis(10 * ticks)
}

/// Checks that `error` is one plain line that has `words`.
#[track_caller]
pub(crate) fn says(error: impl std::fmt::Display, words: &str) {
    let text = error.to_string();
    assert!(text.contains(words), "{text:?} lacks {words:?}");
    assert!(!text.contains(['\n', '{']), "{text:?} is not one sentence");
}

/// Polls `future` once, and says whether it has yet to end.
pub(crate) fn is_pending(future: Pin<&mut impl Future>) -> bool {
    future.poll(&mut task::Context::from_waker(Waker::noop())).is_pending()
}
