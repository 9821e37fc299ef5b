//! A key-value store: puts by message, and gets by one-sided read, in which the server's program
//! takes no part. Clients replace values while others read them, and check every value.
//!
//! ```text
//! cargo run --release --example store                              # all of it, on loopback
//! cargo run --release --example store -- --listen 10.0.0.1:7471    # on one host
//! cargo run --release --example store -- --connect 10.0.0.1:7471   # on any number of others
//! ```
//!
//! A request is a key, with a value if it is a put. The answer says where the key's value lies.
//! A client remembers that and reads from there, until a refusal tells it of a newer value.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use clap::Parser;
use metaroce_verbs::net::{self, Connection, Endpoint};
use metaroce_verbs::{Bytes, ConnectOptions, Mr, RemoteAddr};
use tokio::task::JoinSet;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Key = [u8; 8];
type Values = Arc<Mutex<HashMap<Key, Mr>>>;

const KEYS: u64 = 64;

/// A key-value store. With neither --listen nor --connect, the server and the clients run here.
#[derive(Parser)]
struct Args {
    /// Serve here, until killed
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Run clients of the server there
    #[arg(long, value_name = "ADDR:PORT")]
    connect: Option<String>,
    /// How many clients, each with a connection of its own
    #[arg(long, default_value_t = 32)]
    clients: u16,
    /// How many requests each makes. One in ten is a put
    #[arg(long, default_value_t = 500)]
    requests: u32,
}

#[tokio::main]
pub(crate) async fn main() -> ExitCode {
    let Err(error) = run(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("store: {error}");
    ExitCode::FAILURE
}

async fn run(args: Args) -> Result {
    if let Some(addr) = &args.connect {
        return run_clients(addr, &args).await;
    }
    let endpoint = net::listen(args.listen.as_deref().unwrap_or("127.0.0.1:0")).await?;
    let addr = endpoint.local_addr().ok_or("it does not listen")?.to_string();
    println!("listening on {addr}");
    tokio::select! {
        failure = serve(endpoint) => failure,
        outcome = run_clients(&addr, &args), if args.listen.is_none() => outcome,
    }
}

async fn serve(endpoint: Endpoint) -> Result {
    let values = Values::default();
    loop {
        let (client, values) = (endpoint.accept().await?, Arc::clone(&values));
        tokio::spawn(async move {
            answer(&client, &values).await.unwrap_or_else(|why| eprintln!("{client:?}: {why}"));
        });
    }
}

async fn answer(client: &Connection, values: &Values) -> Result {
    while let Some(request) = client.recv().await? {
        let (key, value) = (*request.first_chunk().ok_or("no key")?, request.slice(8..));
        if !value.is_empty() {
            let former = values.lock().unwrap().insert(key, client.pd().reg_bytes(value)?);
            // The reads under way get the whole of the former value. Later ones are refused.
            former.map(|former| tokio::spawn(former.retire()));
        }
        let place =
            |mr: &Mr| [&(mr.len() as u64).to_be_bytes()[..], &mr.remote().to_bytes()].concat();
        let place = values.lock().unwrap().get(&key).map(place);
        client.send(place.unwrap_or_default()).await?;
    }
    Ok(())
}

struct Client {
    server: Connection,
    places: HashMap<Key, (RemoteAddr, usize)>,
    stale_reads: u64,
}

impl Client {
    /// Puts `value`, unless it is empty, and learns where the value of `key` lies now.
    async fn ask(&mut self, key: Key, value: &[u8]) -> Result {
        self.server.send([&key[..], value].concat()).await?;
        let answer = self.server.recv().await?.ok_or("the server has closed the connection")?;
        let (len, at) = answer.split_first_chunk().ok_or("the key has no value")?;
        let at = RemoteAddr::from_bytes(at).ok_or("the server is not a store")?;
        self.places.insert(key, (at, u64::from_be_bytes(*len).try_into()?));
        Ok(())
    }

    async fn get(&mut self, key: Key) -> Result<Bytes> {
        loop {
            if let Some(&(at, len)) = self.places.get(&key) {
                match self.server.read(at, len).await {
                    Err(net::Error::Refused) => self.stale_reads += 1,
                    value => return Ok(value?),
                }
            }
            self.ask(key, &[]).await?;
        }
    }

    /// Makes random requests. Returns how many reads found that their value had been replaced.
    async fn exercise(mut self, requests: u32) -> Result<u64> {
        for _ in 0..requests {
            let key = fastrand::u64(..KEYS).to_be_bytes();
            if fastrand::u8(..10) == 0 {
                self.ask(key, &value(key, fastrand::u64(..).to_be_bytes())).await?;
                continue;
            }
            let got = self.get(key).await?;
            if got != value(key, *got.first_chunk().ok_or("a value is too short")?) {
                return Err(format!("the value of key {key:?} is not one that was put").into());
            }
        }
        self.server.close().await?;
        Ok(self.stale_reads)
    }
}

/// Up to 64 KiB that follow from the key and the `version`, with which they start.
fn value(key: Key, version: [u8; 8]) -> Vec<u8> {
    let mut random =
        fastrand::Rng::with_seed(u64::from_be_bytes(key) ^ u64::from_be_bytes(version));
    let mut value = vec![0; 8 << random.u8(..14)];
    random.fill(&mut value);
    value[..8].copy_from_slice(&version);
    value
}

async fn run_clients(addr: &str, args: &Args) -> Result {
    let client = |server| Client { server, places: HashMap::new(), stale_reads: 0 };
    let mut first = client(net::connect(addr).await?);
    for key in (0..KEYS).map(u64::to_be_bytes) {
        first.ask(key, &value(key, [0; 8])).await?;
    }
    // All the others share the first one's device.
    let endpoint = Endpoint::client(first.server.pd().context(), &ConnectOptions::new());
    let (start, mut clients, mut stale) = (Instant::now(), JoinSet::new(), 0);
    for _ in 0..args.clients {
        clients.spawn(client(endpoint.connect(addr).await?).exercise(args.requests));
    }
    while let Some(outcome) = clients.join_next().await {
        stale += outcome??;
    }
    let (requests, time) = (u64::from(args.clients) * u64::from(args.requests), start.elapsed());
    println!("{requests} requests of {} clients in {time:.1?}, every value correct", args.clients);
    println!("{stale} reads found their value replaced, and asked again");
    Ok(first.server.close().await?)
}
