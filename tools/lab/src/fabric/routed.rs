//! Two hosts as a new user has them: plain interfaces with ARP, and a router on each plane.

use anyhow::Result;

use super::{Node, create};

/// Host `h` has 10.`p`.`h + 1`.1/24 on its interface `p<p>`, and a route to 10.`p`.0.0/16 through
/// router `p`, whose interface to it is `h<h>`. Every link has an MTU of 9000.
#[derive(Debug)]
pub(crate) struct Routed {
    pub hosts: [Node; 2],
    pub routers: Vec<Node>,
}

impl Routed {
    /// Its namespaces start with `name`, so that several can exist side by side.
    pub(crate) fn build(name: &str, planes: usize) -> Result<Self> {
        let node = |role: String| {
            let node = Node(format!("{name}-{role}"));
            create(&node).map(|()| node)
        };
        let hosts = [node("h0".into())?, node("h1".into())?];
        let routers =
            (0..planes).map(|plane| node(format!("r{plane}"))).collect::<Result<Vec<_>>>()?;
        for (plane, router) in routers.iter().enumerate() {
            router.sysctl(&[("ipv4/ip_forward", "1")])?;
            for (index, host) in hosts.iter().enumerate() {
                let subnet = format!("10.{plane}.{}", index + 1);
                router.ip(&format!(
                    "link add h{index} mtu 9000 up type veth peer name p{plane} mtu 9000 netns {}
                    addr add {subnet}.254/24 dev h{index}",
                    host.0
                ))?;
                host.ip(&format!(
                    "link set p{plane} up
                    addr add {subnet}.1/24 dev p{plane}
                    route add 10.{plane}.0.0/16 via {subnet}.254"
                ))?;
            }
        }
        Ok(Self { hosts, routers })
    }

    /// Applies `rule` at this nftables `hook` of a router.
    pub(crate) fn filter(&self, plane: usize, hook: &str, rule: &str) -> Result<()> {
        let (kind, priority) = if hook == "postrouting" { ("nat", 100) } else { ("filter", 0) };
        let chain = format!("type {kind} hook {hook} priority {priority}; {rule};");
        self.routers[plane]
            .nft(&format!("table ip lab {{ chain {hook} {{ {chain} }}; }}"))
            .map(drop)
    }
}
