//! `RtrAttr::last_bytes_last`, for programs that poll the end of a write.

use super::support::*;

fn polled(net: &mut Net, on: bool) -> (End, End) {
    let [ends] = connect(net, |_, _| {}, |rtr, _| rtr.last_bytes_last = on);
    ends
}

/// How many times a poller saw the last byte of a write ahead of a byte before it.
fn early_sightings(on: bool) -> usize {
    const LENGTHS: [usize; 8] = [40 * MTU, 1, 8, 7, MTU + 1, MTU, 9 * MTU + 6, 3];
    let mut net = rough(setup());
    let (a, b) = polled(&mut net, on);
    let total = LENGTHS.iter().sum();
    let mut early = 0;
    for round in 1..=20 {
        let (at, mut ends) = (net.region(b, &vec![0; total]), vec![0]);
        for (id, len) in (0..).zip(LENGTHS) {
            let start = ends[ends.len() - 1];
            net.post_send(a, SendWr::write(id, vec![round; len], at.offset(start)));
            ends.push(start + len);
        }
        assert!(net.run_until(QP_TIMEOUT, |net| {
            let seen = net.read(b, at, total);
            let landed = seen.iter().take_while(|&&byte| byte == round).count();
            early += ends.iter().filter(|&&end| end > landed && seen[end - 1] == round).count();
            landed == total
        }));
        assert_eq!(net.outcomes(a, LENGTHS.len()), successes(0..LENGTHS.len() as u64));
    }
    assert_eq!(net.engine(1).stats().pinned_ranges, 0);
    early
}

#[test]
fn the_last_byte_of_a_write_lands_after_all_before_it_despite_loss_and_reordering() {
    assert_eq!(early_sightings(true), 0);
    assert!(early_sightings(false) > 0, "the network is too kind to show anything");
}

/// A write with immediate whose end waits for an earlier write, which is being lost.
fn waiting() -> (Net, End, End, RemoteAddr) {
    let mut net = Net::new(setup());
    let (a, b) = polled(&mut net, true);
    let (first, second) = (net.region(b, b"."), net.region(b, b".........."));
    net.withhold(|meth| meth.msn == Msn(0));
    net.receives(b, 0..1, 0);
    net.post_send(a, SendWr::write(0, b"x", first));
    net.post_send(a, SendWr::write_with_imm(1, b"0123456789", second, 7));
    assert_eq!((net.soon(a), net.soon(b)), (vec![], vec![]));
    assert_eq!(net.read(b, second, 10), b"..........");
    (net, a, b, second)
}

#[test]
fn a_write_whose_end_waits_keeps_leases_off_and_completes_whole() {
    let (mut net, _, b, at) = waiting();
    assert_eq!(net.engine(1).lease(at.rkey, 9, 1).err(), Some(Error::Busy));
    net.heal();
    assert_eq!(net.success(b, 0).imm_data, Some(7));
    assert_eq!(net.read(b, at, 10), b"0123456789");
}

#[test]
fn a_write_whose_region_goes_while_its_end_waits_fails_its_responder() {
    let (mut net, a, b, at) = waiting();
    net.engine(1).dereg_mr(at.rkey).unwrap();
    net.heal();
    assert_eq!(net.outcomes(b, 1), [(0, LocAccessErr)]);
    // Both writes were acknowledged, so the requester learns of it with its next message.
    net.sends(a, 2..3, 0);
    assert_eq!(net.outcomes(a, 3), [(0, Success), (1, Success), (2, RemOpErr)]);
}

#[test]
fn a_write_whose_end_waits_is_not_flushed_as_delivered() {
    let (mut net, _, b, _) = waiting();
    net.modify(b, Transition::Error);
    assert_eq!(net.soon(b), [(0, WrFlushErr)]);
}
