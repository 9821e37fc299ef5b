//! The sockets of a device, as the kernel lists them.

use std::fs;
use std::net::IpAddr;

use metaroce_verbs::Context;
use metaroce_verbs::echo::EchoRequest;

use crate::support::*;

/// The ports of the UDP sockets that are bound to one of `addresses`.
fn bound_ports(addresses: &[IpAddr]) -> Vec<u16> {
    let port = |line: &str| {
        let (addr, port) = line.split_whitespace().nth(1)?.split_once(':')?;
        let addr = IpAddr::from(u32::from_str_radix(addr, 16).ok()?.to_ne_bytes());
        u16::from_str_radix(port, 16).ok().filter(|_| addresses.contains(&addr))
    };
    fs::read_to_string("/proc/net/udp").unwrap().lines().filter_map(port).collect()
}

#[test]
fn a_device_has_at_most_32_sockets_to_listen_on_and_256_to_send_from() {
    // With so small a buffer each plane would like eight listeners, and has 64 sources if it may.
    let mut config = config(8);
    config.receive_buffer = 64 << 10;
    let addresses = Vec::from_iter(config.planes.iter().map(|plane| plane.addr));
    let context = Context::open(config).unwrap();
    let udp_port = context.udp_port();
    // Each echo leaves from the next source. The kernel's list may skip a socket as others close.
    eventually("it had just so many sockets", || {
        for (plane, &addr) in (0..).zip(&addresses) {
            let echo = EchoRequest::new(plane, (addr, udp_port).into(), 0);
            (0..128).for_each(|_| context.post_echo(echo.clone()).unwrap());
        }
        let ports = bound_ports(&addresses);
        let listeners = ports.iter().filter(|&&port| port == udp_port).count();
        (listeners, ports.len() - listeners) == (32, 256)
    });
}
