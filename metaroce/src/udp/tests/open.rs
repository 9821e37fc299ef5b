use std::net::IpAddr;

use super::*;
use crate::wire::PortSet;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn loopbacks(count: u8) -> String {
    (1..=count).map(|i| format!("127.0.0.{i},")).collect()
}

#[test]
fn a_list_names_addresses_and_interfaces() {
    let planes = parse_planes(" lo, ::ffff:127.9.8.7 ,::1%lo").unwrap();
    let shown: Vec<_> = planes.iter().map(Plane::to_string).collect();
    assert_eq!(shown, ["127.0.0.1", "127.9.8.7", "::1"]);
    assert!(planes.iter().all(|plane| plane.interface.as_deref() == Some("lo") && plane.index > 0));
}

#[test]
fn a_bad_list_gets_one_sentence() {
    for (list, start) in [
        ("0.0.0.0", "0.0.0.0 does not name one interface; give"),
        ("::", ":: does not name one interface"),
        ("ff02::1", "ff02::1 does not name one interface"),
        ("203.0.113.77", "203.0.113.77 is not a usable address of this host; give"),
        ("fe80::77%lo", "fe80::77 is not a usable address"),
        ("no-such-link", "\"no-such-link\" is neither an IP address nor an interface"),
        ("lo,127.0.0.1", "127.0.0.1 is given twice"),
        (" ", "0 planes were given; list 1 to 16"),
        (&loopbacks(17), "17 planes were given"),
    ] {
        let message = parse_planes(list).unwrap_err().to_string();
        assert!(message.starts_with(start), "{list}: {message}");
    }
}

#[test]
fn link_local_addresses_take_the_planes_scope() {
    let plane =
        Plane { addr: ip("fe80::1"), interface: Some("eth7".into()), index: 7, subnet: None };
    assert_eq!(plane.to_string(), "fe80::1%eth7");
    for (given, scoped) in [
        ("[fe80::2]:5", "[fe80::2%7]:5"),
        ("[fd00::2]:5", "[fd00::2]:5"),
        ("[::ffff:127.0.0.1]:5", "127.0.0.1:5"),
    ] {
        assert_eq!(plane.scoped(given.parse().unwrap()).to_string(), scoped);
    }
}

#[test]
fn a_second_device_takes_a_later_port_that_is_free_on_all_planes() {
    let options = options();
    let first = Loop::with("::1", &options).sockets;
    let udp_ports = first.udp_port()..=*options.udp_ports.end();
    let second = Loop::with("127.0.0.1,::1", &SocketOptions { udp_ports, ..options }).sockets;
    // It is the very next one unless another process has that.
    assert!(second.udp_port() > first.udp_port());
}

#[test]
fn a_busy_port_is_named() {
    for family in FAMILIES {
        let first = Loop::new(family);
        let port = first.sockets.udp_port();
        let options = SocketOptions { udp_ports: port..=port, ..options() };
        let message = Sockets::open(&first.planes, &options).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("UDP port {port} is in use on {family}; stop")),
            "{message}"
        );
    }
}

#[test]
fn port_zero_and_no_planes_are_refused() {
    let zero = SocketOptions { udp_ports: 0..=0, ..options() };
    let planes = parse_planes("lo").unwrap();
    assert!(matches!(Sockets::open(&planes, &zero), Err(OpenError::PortRange { .. })));
    assert!(matches!(Sockets::open(&[], &options()), Err(OpenError::PlaneCount(0))));
}

#[test]
fn more_planes_have_smaller_pools() {
    let values = [1, 4, 8, 16].map(|count| Loop::new(&loopbacks(count)).sockets.entropy_values());
    assert_eq!(values, [64, 64, 32, 16]);
}

#[test]
fn a_route_carries_its_payload_and_no_more() {
    for family in FAMILIES {
        let plane = Plane::from_addr(ip(family)).unwrap();
        let payload = route_payload(&plane, plane.addr).unwrap();
        let socket = plane.socket().unwrap();
        socket.bind(&plane.local(0)).unwrap();
        mtu::forbid_fragments(&socket, &plane).unwrap();
        let send = |len| socket.send_to(&vec![0; len], &socket.local_addr().unwrap());
        assert_eq!(send(payload).unwrap(), payload);
        assert_eq!(send(payload + 1).unwrap_err().raw_os_error(), Some(libc::EMSGSIZE));
    }
}

#[test]
fn the_first_look_gives_link_states_and_a_missing_interface_is_down() {
    let mut planes = parse_planes("127.0.0.1,127.0.0.2,::1").unwrap();
    planes[1].interface = Some("no-such-link".into());
    let mut sockets = Sockets::open(&planes, &options()).unwrap();
    assert_eq!(sockets.link_states(), Some(PortSet(0b101)));
    // The host's other links may change meanwhile, but not all the time.
    assert!((0..1000).any(|_| sockets.link_states().is_none()));
}
