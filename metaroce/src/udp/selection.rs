//! Reading a list of planes, whose items may stand for several.

use ipnet::IpNet;

use super::plane::{check_count, check_planes, interface_index, local_planes};
use super::{OpenError, Plane};

/// Reads a comma-separated list that comes to 1 to 16 distinct planes.
///
/// | Item | Gives |
/// |---|---|
/// | `10.0.0.1`, `fe80::1%eth0` | That address |
/// | `eth0`, or an alternative name | Its IPv4 address, else its global IPv6 address, else its link-local one |
/// | `eth*` | Likewise each interface whose name starts so, `eth2` before `eth10` |
/// | `10.2.0.0/16` | One address in that subnet for each interface that has any, lowest first |
/// | `^docker0` | Nothing, and takes what it matches out. A name that no interface has is a prefix |
///
/// A list that starts with `^` is all exclusions, as in NCCL. They are taken from every interface
/// but loopback. Only an item that names one interface gives a link-local address.
pub fn parse_planes(list: &str) -> Result<Vec<Plane>, OpenError> {
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    let only_excludes = list.trim_start().starts_with('^');
    let (excluded, named): (Vec<_>, Vec<_>) =
        items.partition(|item| only_excludes || item.starts_with('^'));
    let mut planes = Vec::new();
    if only_excludes {
        planes = one_for_each_interface(|plane| !plane.addr.is_loopback())?;
    } else if !named.iter().any(|item| is_pattern(item)) {
        check_count(named.len())?;
    }
    for item in named {
        if !is_pattern(item) {
            planes.push(Plane::parse(item)?);
            continue;
        }
        let mut found = one_for_each_interface(matcher(item))?;
        if found.is_empty() {
            return Err(OpenError::NoMatch(item.to_owned()));
        }
        if item.parse::<IpNet>().is_ok() {
            found.sort_by_key(|plane| plane.addr);
        }
        found.retain(|plane| !planes.contains(plane));
        planes.extend(found);
    }
    for item in &excluded {
        let matches = matcher(item.trim_start_matches('^'));
        planes.retain(|plane| !matches(plane));
    }
    if planes.is_empty() && !excluded.is_empty() {
        return Err(OpenError::NoMatch(list.to_owned()));
    }
    check_planes(&planes)?;
    Ok(planes)
}

fn is_pattern(item: &str) -> bool {
    item.ends_with('*') || item.parse::<IpNet>().is_ok()
}

/// Tells which planes a pattern or an exclusion means.
fn matcher(item: &str) -> impl Fn(&Plane) -> bool {
    let subnet =
        item.parse::<IpNet>().ok().or(item.parse::<std::net::IpAddr>().ok().map(IpNet::from));
    let (index, prefix) = (interface_index(item), item.strip_suffix('*').unwrap_or(item));
    move |plane| match (subnet, index) {
        (Some(subnet), _) => subnet.contains(&plane.addr),
        (_, Some(index)) => plane.index == index,
        _ => plane.interface.as_ref().is_some_and(|name| name.starts_with(prefix)),
    }
}

/// The best address that `matches` on each interface, in an order that all hosts agree on.
fn one_for_each_interface(matches: impl Fn(&Plane) -> bool) -> Result<Vec<Plane>, OpenError> {
    let mut planes = local_planes()?;
    planes.retain(|plane| !plane.is_link_local() && matches(plane));
    planes.sort_by_cached_key(|plane| {
        let name = plane.interface.clone().unwrap_or_default();
        let stem = name.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned();
        (stem, name.len(), name, plane.addr.is_ipv6())
    });
    planes.dedup_by_key(|plane| plane.index);
    Ok(planes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_and_exclusions_pick_among_the_interfaces() {
        let addresses = |list| {
            let planes = parse_planes(list).map_err(|error| error.to_string())?;
            Ok::<_, String>(Vec::from_iter(planes.iter().map(Plane::to_string)).join(","))
        };
        for list in
            ["lo*", "127.0.0.0/8", "lo,127.0.0.0/24", "127.0.0.9,lo*,^127.0.0.8/29,^nothing"]
        {
            assert!(addresses(list).is_ok_and(|found| found.starts_with("127.0.0.1")), "{list}");
        }
        for list in ["nothing*", "198.51.100.0/24", "lo,^l", "^*"] {
            assert!(addresses(list).is_err_and(|why| why.contains("matches no")), "{list}");
        }
    }
}
