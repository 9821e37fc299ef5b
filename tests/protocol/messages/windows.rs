//! Memory windows: what they grant, to whom, and until when.

use metaroce::proto::{MwBind, MwType, OwnedMemory, SgList, WrOpcode};

use super::support::*;

const RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);
const START: usize = 64;
const LEN: usize = 8 * MTU;

/// `b` has a region that gives peers no right, and a window to bind to a part of it.
struct Server {
    net: Net,
    a: End,
    b: End,
    region: RemoteAddr,
    grant: MwBind,
}

impl Server {
    fn new(kind: MwType) -> Self {
        let (mut net, a, b) = pair();
        let memory = Box::new(OwnedMemory::new(bytes::BytesMut::zeroed(2 * LEN)));
        let lkey = net.engine(b.host).reg_mr(b.pd, 0, memory, Access::LOCAL_WRITE).unwrap();
        let rkey = net.engine(b.host).alloc_mw(b.pd, kind).unwrap();
        let grant = MwBind::new(rkey, lkey, START as u64, LEN, RIGHTS);
        Self { net, a, b, region: RemoteAddr { addr: 0, rkey: lkey }, grant }
    }

    fn bound(kind: MwType) -> Self {
        let mut server = Self::new(kind);
        assert_eq!(server.bind(), Success);
        server
    }

    fn bind_request(&self) -> SendWr {
        SendWr::new(0, WrOpcode::BindMw(self.grant), SgList::new())
    }

    fn bind(&mut self) -> WcStatus {
        self.carry_out(self.b, self.bind_request())
    }

    fn carry_out(&mut self, end: End, wr: SendWr) -> WcStatus {
        self.net.post_send(end, wr);
        self.net.wait(end).status
    }

    fn window(&self) -> RemoteAddr {
        RemoteAddr { addr: self.grant.addr, rkey: self.grant.rkey }
    }

    fn write(&mut self, at: RemoteAddr, len: usize) -> WcStatus {
        self.carry_out(self.a, SendWr::write(0, pattern(1, len), at))
    }

    /// Another connection in the same domains.
    fn reconnect(&mut self) {
        let [a, b] = [self.a, self.b].map(|end| self.net.create_qp_in(end.host, end.pd, |_| {}));
        self.net.join(a, b, |_, _| {});
        (self.a, self.b) = (a, b);
    }
}

#[test]
fn a_window_of_either_type_serves_writes_reads_and_atomics_within_its_range() {
    for (kind, zero_based) in [(MwType::One, false), (MwType::Two, false), (MwType::Two, true)] {
        let mut s = Server::new(kind);
        s.grant.zero_based = zero_based;
        let at = RemoteAddr { addr: if zero_based { 0 } else { START as u64 }, ..s.window() };
        assert_eq!([s.bind(), s.write(at, LEN)], [Success; 2]);
        assert_eq!(s.net.read(s.b, s.region.offset(START), LEN), pattern(1, LEN));
        s.net.post_send(s.a, SendWr::read(1, vec![0; LEN], at));
        assert_eq!(s.net.success(s.a, 1).data(), Some(&pattern(1, LEN)[..]));
        s.net.post_send(s.a, SendWr::fetch_add(2, at, 1));
        assert_eq!(s.net.success(s.a, 2).atomic_value.unwrap().to_ne_bytes(), pattern(1, 8)[..]);
        assert_eq!(s.net.engine(1).stats().pinned_ranges, 0);
        assert_eq!(s.write(at.offset(1), LEN), RemAccessErr);
    }
}

#[test]
fn a_window_grants_nothing_unbound_or_under_another_key_right_address_or_region() {
    let spoilers: [fn(&mut Server) -> RemoteAddr; 6] = [
        |s| s.window(),
        |s| (s.bind(), RemoteAddr { rkey: Key(s.grant.rkey.0 ^ 1), ..s.window() }).1,
        |s| (s.bind(), RemoteAddr { addr: START as u64 - 1, ..s.window() }).1,
        |s| {
            s.grant.access = Access::REMOTE_READ;
            (s.bind(), s.window()).1
        },
        |s| (s.bind(), s.net.engine(1).dereg_mr(s.grant.lkey), s.window()).2,
        |s| {
            s.bind();
            s.net.engine(1).dealloc_mw(s.grant.rkey);
            s.window()
        },
    ];
    for spoil in spoilers {
        let mut s = Server::new(MwType::One);
        let at = spoil(&mut s);
        assert_eq!(s.write(at, 1), RemAccessErr);
    }
}

#[test]
fn a_bind_that_its_region_or_its_window_does_not_allow_fails() {
    let spoilers: [fn(&mut Server); 5] = [
        |s| s.grant.len = 2 * LEN,
        |s| s.grant.len = 0,
        |s| s.grant.rkey.0 ^= 1 << 8,
        |s| assert_eq!(s.bind(), Success),
        |s| {
            let memory = Box::new(OwnedMemory::new(bytes::BytesMut::zeroed(2 * LEN)));
            s.grant.lkey = s.net.engine(1).reg_mr(s.b.pd, 0, memory, Access::empty()).unwrap();
        },
    ];
    for spoil in spoilers {
        let mut s = Server::new(MwType::Two);
        spoil(&mut s);
        assert_eq!((s.bind(), s.net.state(s.b)), (MwBindErr, QpState::Error));
    }
}

#[test]
fn only_a_window_of_type_one_serves_other_queue_pairs() {
    for (kind, outcome) in [(MwType::One, Success), (MwType::Two, RemAccessErr)] {
        let mut s = Server::bound(kind);
        s.reconnect();
        assert_eq!(s.write(s.window(), 1), outcome);
    }
}

#[test]
fn either_end_can_invalidate_a_window_of_type_two_which_can_then_be_bound_again() {
    let mut s = Server::bound(MwType::Two);
    let key = s.grant.rkey;
    s.net.receives(s.b, 0..1, 0);
    assert_eq!(s.carry_out(s.a, SendWr::send_with_inv(0, b"", key)), Success);
    assert_eq!(s.net.success(s.b, 0).invalidated_rkey, Some(key));
    assert_eq!([s.bind(), s.write(s.window(), 1)], [Success; 2]);
    assert_eq!(s.carry_out(s.b, SendWr::local_inv(0, key)), Success);
    assert_eq!(s.write(s.window(), 1), RemAccessErr);

    let mut s = Server::bound(MwType::One);
    assert_eq!(s.carry_out(s.b, SendWr::local_inv(0, s.grant.rkey)), MwBindErr);
}

#[test]
fn a_bind_waits_for_earlier_requests_only_behind_a_fence() {
    for fenced in [false, true] {
        let mut s = Server::new(MwType::Two);
        let elsewhere = s.net.region(s.a, b".");
        s.net.lose(|sent| sent.host == 1 && sent.data().is_some());
        s.net.post_send(s.b, SendWr::write(1, b"x", elsewhere));
        let second = SendWr::write(2, b"y", elsewhere);
        s.net.post_send(s.b, if fenced { second.fenced() } else { second });
        s.net.post_send(s.b, s.bind_request());
        assert_eq!(s.net.soon(s.b), []);
        assert_eq!(s.net.engine(1).has_windows(s.grant.lkey), !fenced);
        s.net.heal();
        assert_eq!(s.net.outcomes(s.b, 3), [(1, Success), (2, Success), (0, Success)]);
        assert_eq!(s.write(s.window(), 1), Success);
    }
}

#[test]
fn a_read_gets_no_bytes_from_after_its_window_was_invalidated() {
    let mut s = Server::bound(MwType::Two);
    s.net.lose(|sent| sent.host == 1 && sent.data().is_some());
    s.net.post_send(s.a, SendWr::read(1, vec![0; LEN], s.window()));
    assert_eq!(s.net.soon(s.a), []);
    assert_eq!([s.carry_out(s.b, SendWr::local_inv(0, s.grant.rkey)), s.bind()], [Success; 2]);
    s.net.heal();
    assert_eq!(s.net.outcomes(s.a, 1), [(1, RemAccessErr)]);
}

#[test]
fn a_lease_holds_a_write_through_a_window_until_it_ends() {
    let mut s = Server::bound(MwType::Two);
    let loan = s.net.engine(1).lease(s.grant.lkey, START, 1).unwrap();
    s.net.post_send(s.a, SendWr::write(1, b"x", s.window()));
    assert_eq!(s.net.soon(s.a), []);
    s.net.engine(1).end_lease(loan);
    assert_eq!(s.net.soon(s.a), [(1, Success)]);
}
