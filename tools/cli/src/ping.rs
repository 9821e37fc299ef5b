//! `metaroce ping`: the echo of 8.7.1, on each plane.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use metaroce::device::with_numeric_scope;
use metaroce::wire::{DEFAULT_UDP_PORT, is_unicast};
use metaroce_verbs::echo::{EchoReply, EchoRequest};
use metaroce_verbs::limits::{MAX_ECHO_PAYLOAD, MAX_PORTS};
use metaroce_verbs::negotiation::{Names, SET_UP_LIMIT};
use metaroce_verbs::{Bytes, Context, DeviceConfig, Mtu, Plane, PortPair, PortSet, QpNum};
use serde_json::{Value, json};

use crate::device;
use crate::outcome::{Failure, Outcome, print};
use crate::table::Table;
use crate::units::{micros, parse_duration, parse_size};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The peer's address on each plane, with its UDP port unless that is 2766.
    #[arg(required = true, value_name = "ADDR[:PORT],...", value_delimiter = ',')]
    #[arg(value_parser = parse_target)]
    targets: Vec<SocketAddr>,
    /// How many echoes to send on each plane.
    #[arg(long, short, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The time between echoes.
    #[arg(long, short, value_name = "T", default_value = "200ms", value_parser = parse_duration)]
    interval: Duration,
    /// The payload of an echo, which is padded to a multiple of four bytes.
    #[arg(long, short, value_name = "N", default_value = "0", value_parser = parse_payload)]
    size: usize,
    /// How long an answer may take.
    #[arg(long, value_name = "T", default_value = "1s", value_parser = parse_duration)]
    timeout: Duration,
    /// Ask about this queue pair of the peer's.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..1 << 24))]
    qp: Option<u32>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: device::Args,
}

fn parse_target(text: &str) -> Result<SocketAddr, &'static str> {
    let found = with_numeric_scope(text).to_socket_addrs();
    let found = found.or_else(|_| (text, DEFAULT_UDP_PORT).to_socket_addrs());
    let addr = found.ok().and_then(|mut addrs| addrs.next());
    let mut addr = addr.ok_or("expected an address or a known host, perhaps with a UDP port")?;
    addr.set_ip(addr.ip().to_canonical());
    if addr.port() == 0 || !is_unicast(addr.ip()) {
        return Err("expected the address of one host, and a port above zero");
    }
    Ok(addr)
}

fn parse_payload(text: &str) -> Result<usize, String> {
    let size = Some(parse_size(text)?).filter(|&size| size <= MAX_ECHO_PAYLOAD);
    size.ok_or_else(|| format!("an echo carries {MAX_ECHO_PAYLOAD} bytes at most"))
}

/// One plane under test, and what came back on it.
struct Path {
    port: u8,
    from: IpAddr,
    to: SocketAddr,
    received: u32,
    /// The least, the sum and the greatest of the round-trip times.
    rtt: (Duration, Duration, Duration),
    latest: Option<EchoReply>,
    /// The largest MTU whose packets pass both ways, and the largest that the route promises.
    mtu: Option<(Mtu, Mtu)>,
}

impl Path {
    fn record(&mut self, reply: EchoReply) {
        let (min, sum, max) = self.rtt;
        self.rtt = (min.min(reply.rtt), sum + reply.rtt, max.max(reply.rtt));
        self.received += 1;
        self.latest = Some(reply);
    }

    /// The least, mean and greatest round-trip time in microseconds.
    fn rtt_us(&self) -> Option<[f64; 3]> {
        let (min, sum, max) = self.rtt;
        Some([min, sum.checked_div(self.received)?, max].map(micros))
    }

    fn loss(&self, sent: u32) -> f64 {
        f64::from(sent - self.received) / f64::from(sent)
    }
}

pub(crate) fn run(args: &Args) -> Outcome {
    let mut config = args.device.config()?;
    let mut paths = choose_paths(&args.targets, &mut config.planes)?;
    let context = open(config, &args.targets)?;
    exchange(&context, args, &mut paths)?;
    measure_mtus(&context, args.timeout, &mut paths)?;
    if args.json {
        let planes = paths.iter().enumerate().map(|(plane, path)| to_json(plane, path, args));
        print(json!({"planes": planes.collect::<Value>()}))?;
    } else {
        print(to_table(&paths, args))?;
    }
    let list = |is_it: fn(&Path) -> bool| {
        let found = paths.iter().enumerate().filter(|(_, path)| is_it(path));
        Vec::from_iter(found.map(|(plane, path)| format!("{} on plane {plane}", path.to)))
            .join(", ")
    };
    let (silent, narrow) = (list(|path| path.received == 0), list(|path| path.mtu.is_none()));
    if narrow.is_empty() {
        return Ok(());
    } else if silent.is_empty() {
        return Err(Failure::Run(format!("no packet of data's size comes back from {narrow}")));
    }
    let why = match context.key_mismatch() {
        Some((peer, mismatch)) => format!(": {} {mismatch}", peer.ip()),
        None if context.config().keys.is_none() => {
            "; a metaroce program must be running there, and one with a key answers only its holders".into()
        }
        None => "; a metaroce program must be running there".into(),
    };
    Err(Failure::Run(format!("no answer from {silent}{why}")))
}

/// Pairs each target with a plane. If there are no `planes`, the routes to the targets give them.
fn choose_paths(targets: &[SocketAddr], planes: &mut Vec<Plane>) -> Result<Vec<Path>, Failure> {
    if targets.len() > MAX_PORTS {
        return Err(Failure::Usage(format!("a device has {MAX_PORTS} planes at most")));
    }
    let mut ends = Vec::new();
    if planes.is_empty() {
        for &to in targets {
            let plane = plane_towards(to)?;
            let port = planes.iter().position(|known| *known == plane).unwrap_or(planes.len());
            if port == planes.len() {
                planes.push(plane);
            }
            ends.push((port, to));
        }
    } else if targets.len() == 1 || targets.len() == planes.len() {
        ends.extend((0..planes.len()).zip(targets.iter().copied().cycle()));
    } else {
        return Err(Failure::usage("give one address, or as many as there are planes"));
    }
    let path = |(port, to): (usize, SocketAddr)| {
        let from = planes[port].addr;
        if from.is_ipv4() != to.is_ipv4() {
            return Err(Failure::Usage(format!("{from} and {to} are of different IP versions")));
        }
        let rtt = (Duration::MAX, Duration::ZERO, Duration::ZERO);
        Ok(Path { port: port as u8, from, to, received: 0, rtt, latest: None, mtu: None })
    };
    ends.into_iter().map(path).collect()
}

/// The plane that the kernel would reach `to` from. Connecting a UDP socket sends nothing.
fn plane_towards(to: SocketAddr) -> Result<Plane, Failure> {
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let local = UdpSocket::bind((any, 0))
        .and_then(|socket| socket.connect(to).and_then(|()| socket.local_addr()))
        .map_err(|error| Failure::Run(format!("cannot reach {}: {error}", to.ip())))?;
    Plane::from_socket_addr(local).map_err(Failure::run)
}

/// Opens a device that can hear the answers, and that is not itself one of `targets`.
fn open(mut config: DeviceConfig, targets: &[SocketAddr]) -> Result<Context, Failure> {
    // A peer answers relative to its own base port, which must then be ours too.
    if !config.addressing.ports().contains(&targets[0].port()) {
        config.addressing.base_port = targets[0].port();
    }
    // Each device that took a target's port holds it until the next has chosen another.
    let mut impostors = Vec::new();
    loop {
        let context = Context::open(config.clone())?;
        let is_ours = |to: &SocketAddr| {
            to.port() == context.udp_port() && config.planes.iter().any(|ours| ours.addr == to.ip())
        };
        if !targets.iter().any(is_ours) {
            return Ok(context);
        }
        impostors.push(context);
    }
}

/// Sends each round of echoes when it is due, whether or not the earlier ones were answered.
fn exchange(context: &Context, args: &Args, paths: &mut [Path]) -> Outcome {
    let payload = Bytes::from_iter((0..args.size.next_multiple_of(4)).map(|offset| offset as u8));
    let mut unanswered = HashMap::new();
    let mut id = 0_u16;
    for round in 1..=args.count {
        for (plane, path) in paths.iter().enumerate() {
            id = id.wrapping_add(1);
            let mut request = EchoRequest::new(path.port, path.to, id);
            (request.qp, request.payload) = (QpNum(args.qp.unwrap_or(0)), payload.clone());
            context.post_echo(request)?;
            unanswered.insert(id, (plane, round));
        }
        let is_last = round == args.count;
        let until = Instant::now() + if is_last { args.timeout } else { args.interval };
        while !(is_last && unanswered.is_empty())
            && let Some(reply) = context.wait_echo(until.saturating_duration_since(Instant::now()))
        {
            if reply.payload == payload
                && let Some((plane, round)) = unanswered.remove(&reply.id)
                && reply.rtt <= args.timeout
            {
                if !args.json {
                    let (from, rtt) = (reply.from, micros(reply.rtt));
                    print(format_args!("plane {plane}: echo {round} from {from} in {rtt:.1} us"))?;
                }
                paths[plane].record(reply);
            }
        }
    }
    Ok(())
}

/// Tries packets as long as those of data, on the paths that have answered.
fn measure_mtus(context: &Context, timeout: Duration, paths: &mut [Path]) -> Outcome {
    let start = |path: &Path| {
        let pair = PortPair { local: path.port, remote: 0, addr: path.to };
        context.survey_pairs((vec![pair], Names::Unknown), Mtu::Mtu4096, timeout.min(SET_UP_LIMIT))
    };
    let answering = paths.iter_mut().filter(|path| path.received > 0);
    let surveys = answering.map(|path| Ok((start(path)?, path)));
    for (survey, path) in surveys.collect::<metaroce_verbs::Result<Vec<_>>>()? {
        path.mtu = survey.wait().mtu.map(|mtu| (mtu, survey.largest_mtu()));
    }
    Ok(())
}

/// A device with one port advertises none (8.5.7).
fn members(ports: PortSet) -> Vec<u8> {
    (0..MAX_PORTS as u8).filter(|&port| ports.contains(port)).collect()
}

fn to_json(plane: usize, path: &Path, args: &Args) -> Value {
    let (rtt, echo) = (path.rtt_us(), path.latest.as_ref().map(|reply| reply.echo));
    json!({
        "plane": plane,
        "from": path.from,
        "to": path.to,
        "sent": args.count,
        "received": path.received,
        "loss": path.loss(args.count),
        "mtu": path.mtu.map(|(mtu, _)| mtu.bytes()),
        "min_us": rtt.map(|rtt| rtt[0]),
        "mean_us": rtt.map(|rtt| rtt[1]),
        "max_us": rtt.map(|rtt| rtt[2]),
        "active_ports": echo.map(|echo| members(echo.active_ports)),
        "flows": echo.map(|echo| echo.flows),
        "qp_state": args.qp.and(echo).map(|echo| echo.state.to_string()),
    })
}

fn to_table(paths: &[Path], args: &Args) -> Table {
    let mut titles =
        vec!["PLANE", "FROM", "TO", "LOSS", "MIN/MEAN/MAX us", "MTU", "PEER'S PORTS", "FLOWS"];
    titles.extend(args.qp.map(|_| "QP"));
    let mut table = Table::titled(&titles);
    for (plane, path) in paths.iter().enumerate() {
        let loss = format!("{:.1}%", 100.0 * path.loss(args.count));
        let (Some([min, mean, max]), Some(EchoReply { echo, .. })) = (path.rtt_us(), &path.latest)
        else {
            table.row(&[&plane, &path.from, &path.to, &loss]);
            continue;
        };
        let rtt = format!("{min:.1}/{mean:.1}/{max:.1}");
        let ports = Vec::from_iter(members(echo.active_ports).iter().map(u8::to_string));
        let ports = if ports.is_empty() { "-".into() } else { ports.join(",") };
        let state = args.qp.map(|_| echo.state.to_string()).unwrap_or_default();
        let mtu = match path.mtu {
            Some((mtu, routed)) if mtu < routed => format!("{mtu} ({routed} is lost)"),
            Some((mtu, _)) => mtu.to_string(),
            None => "none passes".into(),
        };
        table.row(&[&plane, &path.from, &path.to, &loss, &rtt, &mtu, &ports, &echo.flows, &state]);
    }
    table
}
