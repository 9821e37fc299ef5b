//! Set-up on networks as they are found. Each case has hosts of its own, and they run side by side.

mod causes;
mod operators;
mod paths;
mod users;

use std::thread;

use anyhow::Result;

use self::users::Site;
use super::Lab;
use crate::report::Kind;

/// What must hold, on how many planes, and the test of that.
type Case = (&'static str, usize, fn(&Site) -> Result<()>);

const CASES: &[Case] = &[
    ("A narrow hop gives the MTU that passes", 1, |site| paths::narrow_hop(site, true)),
    ("So does one that sends no ICMP", 1, |site| paths::narrow_hop(site, false)),
    ("Planes in opposite order are both used", 2, |site| paths::opposite_order(site, false)),
    ("So they are where only probes show the order", 2, |site| paths::opposite_order(site, true)),
    ("A bridge that both hosts have is left out", 1, paths::common_bridge),
    ("A client behind NAT works, also after idling", 1, paths::behind_nat),
    ("So does one with a key", 1, paths::behind_nat_with_a_key),
    ("So does a server whose ports are published", 1, paths::published_ports),
    ("So does a client whose firewall lets only replies in", 1, paths::stateful_firewall),
    ("A kernel need not tell a route's MTU", 1, paths::without_route_mtus),
    ("A plane that is down at set-up joins later", 2, paths::late_plane),
    ("UDP that is filtered on the way out is named", 1, |site| {
        causes::filtered(site, [true, false])
    }),
    ("So is UDP that is filtered on the way back", 1, |site| causes::filtered(site, [false, true])),
    ("So is UDP that is filtered both ways", 1, |site| causes::filtered(site, [true, true])),
    ("A side that forgot its planes is named", 3, causes::forgotten_planes),
    ("A server that lacks descriptors or memory says so", 1, causes::starved_server),
    ("A lowered MTU is named", 1, causes::lowered_mtu),
    ("A close is told, and a restart is noticed", 1, causes::ends_of_a_peer),
    ("A plane that the default route diverts is named", 2, operators::default_route),
    ("The fix for two planes in one subnet is complete", 2, operators::one_subnet),
    ("Planes are found by pattern, other name and scope", 2, operators::names),
];

pub(super) fn as_found(lab: &mut Lab) -> Result<()> {
    let outcomes = thread::scope(|scope| {
        let start = |(index, &(_, planes, test)): (usize, &Case)| {
            scope.spawn(move || test(&Site::build(&format!("site{index}"), planes)?))
        };
        let running = Vec::from_iter(CASES.iter().enumerate().map(start));
        Vec::from_iter(running.into_iter().map(|case| case.join().expect("a case does not panic")))
    });
    for ((what, ..), outcome) in CASES.iter().zip(outcomes) {
        let found = outcome.as_ref().map_or_else(|why| format!("{why:#}"), |()| "yes".into());
        lab.report.judge(Kind::Correctness, what, found.replace('\n', " "), "yes", outcome.is_ok());
    }
    Ok(())
}
