//! Whether each plane's packets leave and arrive by its own interface. Linux picks the way out by
//! the destination alone, and answers ARP for any of its addresses on any interface.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use metaroce_verbs::Plane;

use super::finding::Finding;
use crate::shell::quote;

/// Addresses for documentation, which only a default route leads to. Nothing is sent to them.
const FAR_IPV4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const FAR_IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

/// The commands that give `plane` a routing table of its own, with its subnet and `more` routes.
fn source_routing(plane: &Plane, more: Option<&str>) -> Option<String> {
    let (device, table) = (quote(plane.interface.as_ref()?), 100 + plane.index);
    let ip = if plane.addr.is_ipv4() { "sudo ip" } else { "sudo ip -6" };
    let subnet = plane.subnet?.to_string();
    let routes = [&subnet[..]].into_iter().chain(more);
    let routes = routes.map(|to| format!("{ip} route replace {to} dev {device} table {table} && "));
    Some(format!("{}{ip} rule add from {} table {table}", String::from_iter(routes), plane.addr))
}

/// `plane` does not reach `to` by its own interface.
pub(super) fn detour(plane: &Plane, to: IpAddr) -> Option<Finding> {
    let found =
        format!("{plane} reaches {to} by {}, not by its own interface", plane.detour_to(to)?);
    let is_routed = !plane.subnet?.contains(&to);
    let fix = source_routing(plane, is_routed.then_some("default via GATEWAY"))?;
    Some(Finding::warning("route", found, fix))
}

/// The default route takes `plane` through one of the `others`, on another subnet.
pub(super) fn default_route(plane: &Plane, others: &[Plane]) -> Option<Finding> {
    let far = if plane.addr.is_ipv4() { FAR_IPV4.into() } else { FAR_IPV6.into() };
    let (by, subnet) = (plane.detour_to(far)?, plane.subnet?);
    others.iter().find(|it| it.interface.as_ref() == Some(&by) && it.subnet != Some(subnet))?;
    Some(Finding::warning(
        "route",
        format!(
            "the default route takes it through {by}, so peers beyond {subnet} need source routing"
        ),
        source_routing(plane, Some("default via GATEWAY"))?,
    ))
}

/// `plane` shares its subnet with one of the `earlier` planes.
pub(super) fn shared_subnet(plane: &Plane, earlier: &[Plane]) -> Option<Finding> {
    let subnet = plane.subnet.filter(|_| !plane.is_link_local())?;
    let other = earlier.iter().find(|it| it.index != plane.index && subnet.contains(&it.addr))?;
    let (both, name) = ([other, plane], other.interface.as_ref()?);
    let neighbour = subnet.hosts().skip(1).take(64).find(|&it| Plane::from_addr(it).is_err())?;
    let is_up = |plane: &Plane| plane.query_interface().is_ok_and(|interface| interface.up);
    let leaves_apart = both.iter().all(|it| is_up(it) && it.detour_to(neighbour).is_none());
    let harm = match (leaves_apart, both.into_iter().all(answers_only_for_itself)) {
        (true, true) => {
            return Some(Finding::ok(
                "subnet",
                format!("{name} is on {subnet} too, and kept apart"),
            ));
        }
        (false, _) => "without source routing both send by one link",
        (true, false) => "each answers ARP for the other, so both may receive by one link",
    };
    let routes = both.iter().filter(|_| !leaves_apart).filter_map(|it| source_routing(it, None));
    let arp = both.iter().filter(|it| !answers_only_for_itself(it)).filter_map(|it| {
        let setting = format!("net/ipv4/conf/{}/arp_ignore=1", it.interface.as_ref()?);
        Some(format!("sudo sysctl -w {}", quote(setting)))
    });
    let fix = Vec::from_iter(routes.chain(arp)).join(" && ");
    Some(Finding::warning("subnet", format!("{name} is on {subnet} too; {harm}"), fix))
}

/// Whether the plane's interface answers ARP only for its own addresses, as IPv6 always does.
/// `arp_filter` counts too: it follows the routes, so it works once those are right.
fn answers_only_for_itself(plane: &Plane) -> bool {
    let is_set = |interface: &str, setting| {
        let text =
            std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{interface}/{setting}"));
        text.is_ok_and(|text| matches!(text.trim(), "1" | "2"))
    };
    let mut scopes = ["all"].into_iter().chain(plane.interface.as_deref());
    plane.addr.is_ipv6() || scopes.any(|it| is_set(it, "arp_ignore") || is_set(it, "arp_filter"))
}
