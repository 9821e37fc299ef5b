use super::*;

#[test]
fn an_empty_datagram_is_delivered_and_a_truncated_one_counted() {
    for family in FAMILIES {
        let mut net = Loop::new(family);
        net.batch = Batch::with_buffer_len(100);
        net.send(0, 101, &pattern(101));
        net.send(0, 0, &[]);
        assert!(net.take(1)[0].bytes.is_empty());
        assert_eq!(net.sockets.counters().truncated, 1);
        assert_eq!(net.sockets.receive(&mut net.batch), 0);
        assert_eq!(net.batch.iter().count(), 0);
    }
}

#[test]
fn a_busy_plane_does_not_starve_the_others() {
    for planes in ["127.0.0.1,::1", "127.0.0.1,::1,127.0.0.2,127.0.0.3"] {
        let mut net = Loop::new(planes);
        let others = 1..net.planes.len() as u8;
        (0..100).for_each(|_| net.send(0, 1, &[0]));
        others.clone().for_each(|port| net.send(port, 1, &[port]));
        let all = net.take(100 + others.len());
        assert!(all.iter().all(|datagram| datagram.bytes == [datagram.port]));
        assert!(all[50..].iter().all(|datagram| datagram.port == 0));
    }
}

#[test]
fn a_batch_is_deeper_while_buffers_are_short() {
    let mut net = Loop::new("127.0.0.1");
    for (len, depth) in [(64, 32), (62_220, 4), (4148, 32)] {
        net.send(0, len, &pattern(len));
        net.take(1);
        (0..40).for_each(|_| net.send(0, 1, b"x"));
        assert_eq!(net.sockets.receive(&mut net.batch), depth);
        assert!(net.batch.is_full());
        net.take(40 - depth);
    }
}

#[test]
fn the_receive_buffer_holds_its_capacity_and_overflow_is_counted() {
    for (family, len) in FAMILIES.into_iter().flat_map(|it| [1076, 2100, 4148].map(|len| (it, len)))
    {
        let (mut net, bytes) = (Loop::new(family), pattern(len));
        let count = net.sockets.receive_capacity() / len;
        assert!(count * len > 1_000_000, "more than one socket of 208 KiB holds");
        let send = |net: &mut Loop, count| {
            for entropy in (0..16).cycle().take(count) {
                net.sockets.send(&Train { entropy, ..net.train(0, len, &bytes) });
            }
        };
        send(&mut net, count);
        net.take(count);
        assert_eq!(net.sockets.counters().receive_buffer_drops, 0);
        send(&mut net, 4 * count);
        assert!(net.sockets.counters().receive_buffer_drops > 0);
    }
}

#[test]
fn devices_with_several_listening_sockets_do_not_share_a_port() {
    let options = options();
    let [first, second] = [(); 2].map(|()| Loop::with("127.0.0.1", &options));
    assert_ne!(first.sockets.udp_port(), second.sockets.udp_port());
}

#[test]
fn a_zero_checksum_is_accepted() {
    let v4 = ("127.0.0.1", libc::SOL_SOCKET, libc::SO_NO_CHECK);
    for (family, level, no_checksum) in [v4, ("::1", libc::SOL_UDP, libc::UDP_NO_CHECK6_TX)] {
        let mut net = Loop::new(family);
        let sender = net.planes[0].socket().unwrap();
        sys::set_option(&sender, level, no_checksum, 1).unwrap();
        sender.send_to(b"unsummed", &net.planes[0].local(net.sockets.udp_port())).unwrap();
        assert_eq!(net.take(1)[0].bytes, b"unsummed");
    }
}
