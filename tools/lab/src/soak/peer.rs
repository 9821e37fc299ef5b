//! The process on each host. It connects to the others again and again, and serves them.

use std::net::SocketAddr;
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context as _, Result, anyhow};
use fastrand::Rng;
use metaroce_verbs::echo::EchoRequest;
use metaroce_verbs::{ConnectOptions, Context, Request, config_from_env, listen};

use super::board::{self, ORDERS, Orders, Status, Tally};
use super::gauges::Gauges;
use super::plan::{Plan, Side};
use super::session::{Ending, Session};
use super::{HOSTS, VICTIM};
use crate::fabric::Fabric;
use crate::process::PATIENCE;

const SETUP_PORT: u16 = 7471;
const TICK: Duration = Duration::from_millis(50);
/// Longer than a destroyed queue pair lingers.
const SETTLING: Duration = Duration::from_millis(500);
/// The first host changes its keys this often, so that changes meet faults. The others wait until
/// theirs are old, as any program does at this pace.
const PACKETS_PER_KEY: u64 = 2000;

#[derive(Debug, clap::Args)]
pub(crate) struct PeerArgs {
    host: usize,
    seed: u64,
}

struct Peer {
    host: usize,
    fabric: Fabric,
    context: Context,
    resting: AtomicBool,
    /// The connections that exist or are being made.
    active: AtomicUsize,
    tally: Mutex<Tally>,
}

/// Runs until it is killed, or ends at the first fault with its description.
pub(crate) fn run(PeerArgs { host, seed }: PeerArgs) -> Result<ExitCode> {
    panic::set_hook(Box::new(|panic| fail(&anyhow!("{panic}"))));
    let (fabric, context) = (Fabric::surrounding()?, open_device(host)?);
    let (resting, active, tally) = (AtomicBool::new(true), AtomicUsize::new(0), Mutex::default());
    let peer = &Peer { host, fabric, context, resting, active, tally };
    peer.open_source_sockets()?;
    let listener = listen(peer.address(host), &options().context(&peer.context))?;
    thread::scope(|scope| {
        let spawn = |work: Box<dyn FnOnce() -> Result<()> + Send>| {
            scope.spawn(|| work().unwrap_or_else(|error| fail(&error)));
        };
        let mut rng = Rng::with_seed(seed);
        for other in (0..HOSTS).filter(|&other| other != host) {
            let rng = rng.fork();
            spawn(Box::new(move || peer.dial(other, rng, false)));
        }
        if host == 0 {
            spawn(Box::new(move || peer.dial(1, rng, true)));
        }
        spawn(Box::new(|| peer.report()));
        loop {
            let request = listener.request().unwrap_or_else(|error| fail(&error.into()));
            spawn(Box::new(|| peer.counted(|| peer.serve(request))));
        }
    })
}

fn fail(error: &anyhow::Error) -> ! {
    eprintln!("{error:#}");
    process::exit(1)
}

fn open_device(host: usize) -> Result<Context> {
    let mut config = config_from_env()?;
    // The soak is meant to run beside other work.
    config.spin = Duration::ZERO;
    if host == 0 {
        config.keys = config.keys.map(|keys| keys.changing_after(PACKETS_PER_KEY));
    }
    Ok(Context::open(config)?)
}

/// Set-up runs over TCP on plane 0, and so has to sit its outages out.
fn options() -> ConnectOptions {
    ConnectOptions::new().timeout(PATIENCE)
}

impl Peer {
    fn address(&self, host: usize) -> SocketAddr {
        SocketAddr::new(self.fabric.address(host, 0), SETUP_PORT)
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("a panic ends the process")
    }

    /// A device opens its bounded pool of source sockets as it needs them, which would look like
    /// a leak in a short run. Echoes to itself use them all.
    fn open_source_sockets(&self) -> Result<()> {
        for plane in 0..self.fabric.planes {
            let itself = (self.fabric.address(self.host, plane), self.context.udp_port());
            let echo = EchoRequest::new(plane as u8, itself.into(), 0);
            (0..256).try_for_each(|_| self.context.post_echo(echo.clone()))?;
        }
        Ok(())
    }

    fn counted(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.active.fetch_add(1, SeqCst);
        work()?;
        self.active.fetch_sub(1, SeqCst);
        Ok(())
    }

    /// Keeps the lasting connection open and idle, so that what it has gathered is measured too.
    fn rest(&self) -> Result<()> {
        self.active.fetch_sub(1, SeqCst);
        // The other end may have heard of the rest before we have.
        thread::sleep(SETTLING);
        while self.resting.load(SeqCst) {
            thread::sleep(TICK);
        }
        self.active.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Connects to `host` again and again. A `lasting` connection is made once.
    fn dial(&self, host: usize, mut rng: Rng, lasting: bool) -> Result<()> {
        loop {
            thread::sleep(TICK);
            if !self.resting.load(SeqCst) {
                let plan = Plan::new(rng.u64(..) << 1 | u64::from(lasting));
                self.counted(|| self.call(host, plan))?;
            }
        }
    }

    fn call(&self, host: usize, plan: Plan) -> Result<()> {
        let (before, address) = (board::read(ORDERS)?, self.address(host));
        let context = if plan.own_device { open_device(self.host)? } else { self.context.clone() };
        let session =
            Session::new(&context.alloc_pd(), plan, Side::Client, address.ip(), &self.tally)?;
        let options = options().max_mtu(plan.mtu).private_data(plan.seed.to_be_bytes());
        let is_last = |round| self.resting.load(SeqCst) || !plan.lasting && round == plan.rounds;
        let outcome = match session.qp().connect(address, &options) {
            Ok(_) => {
                self.tally().connections += 1;
                session
                    .run(is_last, || self.rest())
                    .and_then(|ending| self.judge(host, before, ending))
            }
            Err(error) => self.excuse(host, before, error.into()),
        };
        outcome.with_context(|| format!("as the client of h{host}, with {plan:?}"))
    }

    fn serve(&self, request: Request) -> Result<()> {
        let (before, from) = (board::read(ORDERS)?, request.peer_addr().ip());
        let host =
            (0..HOSTS).find(|&host| self.address(host).ip() == from).context("a stranger")?;
        let plan = Plan::new(u64::from_be_bytes(request.private_data().try_into()?));
        let session = Session::new(&request.alloc_pd()?, plan, Side::Server, from, &self.tally)?;
        let outcome = match request.accept_into(session.qp(), &[]) {
            Ok(_) => session
                .run(|_| false, || self.rest())
                .and_then(|ending| self.judge(host, before, ending)),
            // The client judges set-up. Its request may be from long before we saw it.
            Err(_) => Ok(()),
        };
        outcome.with_context(|| format!("as the server of h{host}, with {plan:?}"))
    }

    fn judge(&self, host: usize, before: Orders, ending: Ending) -> Result<()> {
        match ending {
            Ending::AsPlanned => Ok(()),
            Ending::Lost(status) => self.excuse(host, before, status.into()),
        }
    }

    /// Only the victim's absence may end a connection; no fault of the network may.
    fn excuse(&self, host: usize, before: Orders, error: anyhow::Error) -> Result<()> {
        let now: Orders = board::read(ORDERS)?;
        if !([self.host, host].contains(&VICTIM) && now.excuse_since(before)) {
            return Err(error.context("a connection failed though both ends were there"));
        }
        self.tally().lost += 1;
        Ok(())
    }

    fn report(&self) -> Result<()> {
        let mut busy_at = Instant::now();
        loop {
            let orders: Orders = board::read(ORDERS)?;
            self.resting.store(orders.rest, SeqCst);
            if !orders.rest || self.active.load(SeqCst) > 0 {
                busy_at = Instant::now();
            }
            while self.context.get_async_event(Duration::ZERO).is_some() {}
            let (counters, psp) = (self.context.stats().counters, self.context.psp_counters());
            let tally = Tally {
                retransmits: counters.retransmits,
                port_changes: counters.port_changes,
                not_ready: counters.brnr_sent,
                sealed: psp.psp_sealed,
                key_exchanges: psp.psp_handshakes,
                ..*self.tally()
            };
            let settled = busy_at.elapsed() > SETTLING;
            let at_rest = settled.then(|| Gauges::read(&self.context)).transpose()?;
            let status = Status { process: process::id(), tally, at_rest };
            board::post(&board::status_of(self.host), &status)?;
            thread::sleep(TICK);
        }
    }
}
