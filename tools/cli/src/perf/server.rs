//! `metaroce perf serve`: admits clients, and gives each a thread.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use metaroce_verbs::{BytesMut, ConnectOptions, Mtu, Plane, Request, listen};

use super::quota::{Limits, Quota, Share};
use super::session::Session;
use super::workload::Workload;
use super::{Fault, PATHS_ONLY, parse_address, target};
use crate::device;
use crate::outcome::{Failure, Outcome, print, warn};
use crate::units::{self, parse_mtu};

/// The pause after a failure to accept, which is likely to be a lack of descriptors.
const BACKOFF: Duration = Duration::from_millis(500);
/// The memory that a client's thread and control messages take.
const OVERHEAD: usize = 16 << 20;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The TCP address for set-up. Port 0 picks a free one.
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    listen: String,
    /// Exit after one client, with the status of its run.
    #[arg(long)]
    once: bool,
    /// The largest MTU to agree to.
    #[arg(long, value_name = "BYTES", default_value = "8192", value_parser = parse_mtu)]
    mtu: Mtu,
    #[command(flatten)]
    device: device::Args,
    #[command(flatten)]
    limits: Limits,
}

pub(super) fn run(args: &Args) -> Outcome {
    let mut config = args.device.config()?;
    let addr = resolve(&args.listen)?;
    // With its planes known, the device opens now and answers pings before any client comes.
    if config.planes.is_empty() && !addr.ip().is_unspecified() {
        config.planes.push(Plane::from_socket_addr(addr).map_err(Failure::run)?);
    }
    let mut options = ConnectOptions::new().max_mtu(args.mtu);
    let context = match config.planes.is_empty() {
        true => None,
        false => Some(metaroce_verbs::Context::open(config.clone())?),
    };
    options = match &context {
        Some(context) => options.context(context),
        None => options.device(config),
    };
    let listener = listen(addr, &options)?;
    print(format_args!("listening on {}", listener.local_addr()))?;
    if let Some(context) = context {
        let planes = context.config().planes.iter();
        let planes =
            planes.map(|plane| SocketAddr::new(plane.addr, context.udp_port()).to_string());
        print(format_args!("device on {}", Vec::from_iter(planes).join(",")))?;
    }

    let quota = Quota::new(args.limits);
    if args.once {
        let mut request = listener.request()?;
        while request.private_data() == PATHS_ONLY {
            request.accept(&[]).map_or_else(warn, drop);
            request = listener.request()?;
        }
        drop(listener);
        return admit(request, &quota).and_then(Client::serve).map_err(Failure::Run);
    }
    loop {
        let request = listener.request().inspect_err(|error| warn(error));
        let Ok(request) = request else {
            thread::sleep(BACKOFF);
            continue;
        };
        let started = admit(request, &quota).and_then(|client| {
            let thread = thread::Builder::new().name("perf".into());
            let spawned = thread.spawn(|| client.serve().unwrap_or_else(warn));
            spawned.map_err(|error| format!("cannot start a thread for a client: {error}"))
        });
        started.map_or_else(warn, drop);
    }
}

fn resolve(name: &str) -> Result<SocketAddr, Failure> {
    let addrs = metaroce::device::with_numeric_scope(name).to_socket_addrs();
    let addrs = addrs.map_err(|error| Failure::Run(format!("cannot resolve {name}: {error}")))?;
    addrs
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| Failure::Run(format!("{name} has no address")))
}

struct Client {
    request: Request,
    workload: Workload,
    share: Share,
    region: BytesMut,
}

fn admit(request: Request, quota: &Arc<Quota>) -> Result<Client, String> {
    let workload = match request.private_data() {
        PATHS_ONLY => Some(Workload::NONE),
        json => serde_json::from_slice(json).ok(),
    };
    let workload = workload.filter(Workload::is_sane).ok_or_else(|| {
        "this is a perf server, and the request is not one of this release's `perf run`".to_owned()
    });
    match workload
        .and_then(|workload| Ok((workload, quota.reserve(workload)?, allocate(workload)?)))
    {
        Ok((workload, share, region)) => Ok(Client { request, workload, share, region }),
        Err(why) => {
            let peer = request.peer_addr();
            request.reject(&why);
            Err(format!("refused {peer}: {why}"))
        }
    }
}

/// The region for `workload`. An allocation that fails would abort the server, as under `ulimit -v`,
/// so the system is first asked for all that the run needs in a way that may fail.
fn allocate(workload: Workload) -> Result<BytesMut, String> {
    let (mut trial, needed) = (Vec::<u8>::new(), workload.memory() + OVERHEAD);
    trial.try_reserve_exact(needed).map_err(|_| {
        let needed = units::size(needed as u64);
        format!("the run needs {needed} of memory, which the server's system refuses; lower --size, --depth or --qps")
    })?;
    drop(std::hint::black_box(trial));
    Ok(BytesMut::zeroed(workload.region_len()))
}

impl Client {
    fn serve(self) -> Result<(), String> {
        let Self { request, workload, share, region } = self;
        let peer = request.peer_addr();
        if request.private_data() == PATHS_ONLY {
            return request.accept(&[]).map(drop).map_err(|why| format!("{peer}: {why}"));
        }
        let run = || -> Result<u64, Fault> {
            let mut session = Session::new(request.accept(&[])?, workload)?;
            target::serve(&mut session, region).inspect_err(|fault| session.abort(fault))
        };
        let outcome = run();
        drop(share);
        let messages = outcome.map_err(|fault| format!("the run of {peer} failed: {fault}"))?;
        let verified = if workload.verify { ", verified" } else { "" };
        // A log that cannot be written is no reason to fail a run that succeeded.
        let _ = print(format_args!("{peer}: {workload}: {messages} messages{verified}"));
        Ok(())
    }
}
