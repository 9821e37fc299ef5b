//! Connection set-up that meets mistakes, strangers and stalls.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use metaroce_verbs::limits::{MAX_PENDING, MAX_PRIVATE_DATA};
use metaroce_verbs::{
    Access, ConnectError, ConnectOptions, Endpoint, Error, Psn, Qp, QpNum, QpState, Tag, WcStatus,
    Wiring, connect, listen,
};
use socket2::{Domain, Socket, Type};

use crate::support::*;

/// A TCP port of ours on which nothing listens.
pub(crate) fn unheard_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&any_port(own_address()).into()).unwrap();
    let addr = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, addr)
}

/// A message as `docs/wire.md` lays it out.
fn message(version: u8, kind: u8, fields: &[(u8, &[u8])]) -> Vec<u8> {
    let sized =
        |head: &[u8], value: &[u8]| [head, &(value.len() as u16).to_be_bytes(), value].concat();
    let body: Vec<u8> = fields.iter().flat_map(|&(id, value)| sized(&[id], value)).collect();
    sized(&[b'M', b'R', b'C', b'E', version, kind], &body)
}

/// A request or a reply for `qp`, with a field from the future.
fn offer(kind: u8, qp: &Qp) -> Vec<u8> {
    let endpoint = qp.endpoint().to_bytes();
    message(1, kind, &[(99, b"new"), (1, &endpoint), (2, &[0xff; 32]), (3, &[0]), (6, &[4, 0])])
}

fn visitor(addr: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(addr).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// How `qp` fails to connect to a server that answers with `bytes` and hangs up.
fn failure_against(qp: &Qp, bytes: Vec<u8>) -> Error {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = server.local_addr().unwrap();
    let answer = move || {
        let mut stream = server.accept().unwrap().0;
        stream.write_all(&bytes).unwrap();
        // The client may have hung up first.
        let _ = stream.shutdown(std::net::Shutdown::Write);
        stream
    };
    both(answer, || qp.connect(addr, &ConnectOptions::new()).unwrap_err()).1
}

#[test]
fn local_mistakes_each_get_a_sentence() {
    let (options, (_held, unheard)) = (options(), unheard_port());
    let busy = listener(&options);
    says(listen(busy.local_addr(), &options).unwrap_err(), "is in use");
    says(listen("198.51.100.1:0", &options).unwrap_err(), "not an address of this host");
    // Neither is a name that a resolver would ask a server about.
    says(connect("127.0.0.1", &options).unwrap_err(), "cannot resolve");
    says(connect("no..such..host:1", &options).unwrap_err(), "cannot resolve");
    says(connect(unheard, &options).unwrap_err(), "nothing listens on");
    let briefly = options.clone().timeout(Duration::from_millis(200));
    // Its queue takes the connection, but nobody accepts.
    says(connect(busy.local_addr(), &briefly).unwrap_err(), "did not answer within 200ms");
    says(connect(unheard, &briefly.retry(true)).unwrap_err(), &unheard.to_string());
    says(
        connect(unheard, &options.clone().profile_name("fast")).unwrap_err(),
        "no profile \"fast\"",
    );
    says(
        listen("127.0.0.1:0", &options.private_data([0; MAX_PRIVATE_DATA + 1])).unwrap_err(),
        "above the limit",
    );
}

#[test]
fn a_server_that_is_not_one_of_ours_gets_a_sentence() {
    let qp = new_qp(&device().alloc_pd());
    for (answer, words) in [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), "is not a metaroce program"),
        (b"+OK\r\n".to_vec(), "is not a metaroce program"),
        (Vec::new(), "hung up"),
        (message(9, 2, &[]), "version 9"),
        (message(9, 4, &[(7, b"too\x1b\nold")]), "rejected the connection: too  old"),
        (message(1, 2, &[]), "malformed"),
        (offer(1, &qp), "out of turn"),
        (b"MRCE\x01\x02\xff\xff".to_vec(), "too long"),
    ] {
        says(failure_against(&qp, answer), words);
        assert_eq!(qp.state(), QpState::Reset);
    }
}

#[test]
fn a_message_may_have_32768_bytes_after_its_header() {
    let qp = new_qp(&device().alloc_pd());
    // A rejection, filled up with an unknown field. Each field's head has three bytes.
    let rejection = |len: usize| message(1, 4, &[(7, b"no"), (99, &vec![0; len - 8])]);
    says(failure_against(&qp, rejection(32_768)), "rejected the connection: no");
    says(failure_against(&qp, rejection(32_769)[..8].to_vec()), "too long");
}

#[test]
fn a_failure_in_the_last_step_hands_receives_back() {
    let pd = device().alloc_pd();
    let (qp, peer) = (new_qp(&pd), new_qp(&pd));
    qp.modify_to_init(Access::all()).unwrap();
    qp.post_recv(room(1, 8)).unwrap();
    says(failure_against(&qp, offer(2, &peer)), "hung up");
    assert_eq!(next(qp.recv_cq()).status, WcStatus::WrFlushErr);
    says(failure_against(&qp, Vec::new()), "cannot connect while the queue pair is in state ERROR");
}

#[test]
fn a_client_that_does_not_match_is_told_why_and_the_listener_goes_on() {
    let listener = listener(&options());
    let addr = listener.local_addr();
    let (b, a) = both(
        move || listener.accept().unwrap(),
        || {
            says(
                connect(addr, &options().tags([Tag(3)])).unwrap_err(),
                "tags [0] and the other [0, 3]",
            );
            let unwired = options().wiring(Wiring::from_fn(|_, _| false));
            says(connect(addr, &unwired).unwrap_err(), "reaches the peer's planes");
            let mut answer = String::new();
            visitor(addr, &message(2, 1, &[])).read_to_string(&mut answer).unwrap();
            assert!(answer.contains("speaks version 2"), "{answer:?}");
            connect(addr, &options()).unwrap()
        },
    );
    transfer(&a.qp, &b.qp, 100);
}

#[test]
fn a_rejection_carries_its_reason_and_leaves_the_queue_pair_usable() {
    let listener = listener(&options());
    let addr = listener.local_addr();
    let serve = move || {
        listener.request().unwrap().reject("the job is full");
        drop(listener.request().unwrap());
        listener.request().unwrap().accept(b"now").unwrap()
    };
    let (qp, options) = (new_qp(&device().alloc_pd()), options());
    let (b, peer) = both(serve, || {
        let error = qp.connect(addr, &options).unwrap_err();
        assert!(
            matches!(error, Error::Connect(ConnectError::Rejected { reason, .. }) if reason == "the job is full")
        );
        says(qp.connect(addr, &options).unwrap_err(), "hung up");
        qp.connect(addr, &options).unwrap()
    });
    assert_eq!(peer.private_data, "now");
    transfer(&qp, &b.qp, 100);
}

#[test]
fn clients_that_stall_or_send_junk_hold_nobody_up() {
    // They would outlast the good client, if it had to wait for them.
    let listener = listener(&options().timeout(10 * PATIENCE));
    let request = offer(1, &new_qp(&device().alloc_pd()));
    let greetings: [&[u8]; 6] = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        &pattern(5000, 1),
        &request[..20],
        &request,
        b"MRCE\x01\x01\xff\xff",
    ];
    let visitors = greetings.map(|bytes| visitor(listener.local_addr(), bytes));
    drop(visitor(listener.local_addr(), &request));
    let (a, b) = join(&options(), listener);
    transfer(&a.qp, &b.qp, 100);

    let mut header = [0; 6];
    (&visitors[4]).read_exact(&mut header).unwrap();
    assert_eq!(&header, b"MRCE\x01\x02", "a request with an unknown field gets its reply");
}

#[test]
fn an_address_that_a_client_names_and_that_does_not_answer_gets_only_short_probes() {
    let bystander = UdpSocket::bind(any_port(own_address())).unwrap();
    let at = bystander.local_addr().unwrap();
    let endpoint = Endpoint::new(QpNum(77), Psn(0), at.port(), vec![at.ip()]).to_bytes();
    let request = message(1, 1, &[(1, &endpoint), (2, &[0xff; 32]), (3, &[0])]);
    let listener = listener(&options());
    let mut client = visitor(listener.local_addr(), &request);
    client.write_all(&message(1, 3, &[(6, &[4, 0])])).unwrap();
    says(listener.request().unwrap().accept(&[]).unwrap_err(), "no UDP");

    bystander.set_nonblocking(true).unwrap();
    let lens = Vec::from_iter(std::iter::from_fn(|| bystander.recv(&mut [0; 9000]).ok()));
    assert!(!lens.is_empty() && lens.iter().all(|&len| len <= 100), "{lens:?}");
}

#[test]
fn a_crowd_of_silent_clients_is_bounded() {
    let listener = listener(&options().timeout(10 * PATIENCE));
    let addr = listener.local_addr();
    let (b, a) = both(
        move || listener.accept().unwrap(),
        || {
            let mut crowd: Vec<_> = (0..=MAX_PENDING).map(|_| visitor(addr, b"")).collect();
            assert_eq!(crowd[0].read(&mut [0]).unwrap(), 0, "the oldest is pushed out");
            connect(addr, &options()).unwrap()
        },
    );
    transfer(&a.qp, &b.qp, 100);
}

#[test]
fn a_full_queue_of_silent_clients_does_not_outlast_a_good_ones_timeout() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most, most).unwrap();
    let listener = listener(&options().timeout(10 * PATIENCE));
    let _crowd: Vec<_> = (0..1000).map(|_| visitor(listener.local_addr(), b"")).collect();
    // At a second for each 128 of them, it would wait for seven.
    let (a, b) = join(&options().timeout(Duration::from_millis(6900)), listener);
    transfer(&a.qp, &b.qp, 100);
}
