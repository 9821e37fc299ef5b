//! The store of `examples/store.rs`, and the same on tokio's TCP, with a load that times its gets.
//! The benchmark runs it on loopback, and the lab on its planes.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use hdrhistogram::Histogram;
use metaroce_verbs::net::{self, Connection, Endpoint};
use metaroce_verbs::{Bytes, ConnectOptions, Context, Mr, RemoteAddr};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// Each has one request under way. They are tasks of one thread.
pub const CLIENTS: usize = 32;
const KEYS: u8 = 64;
/// The bytes in a value.
pub const VALUE: usize = 4096;
/// One request in this many is a put. Each makes every other client's next get of that key stale.
const PUT_EVERY: u32 = 1000;

/// One thread, for a server or for a load.
pub fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// What a load found.
#[derive(Clone, Copy, Debug)]
pub struct Gets {
    /// Of all clients together.
    pub per_second: f64,
    /// The median time of one.
    pub p50: Duration,
    /// The 99th percentile.
    pub p99: Duration,
}

/// A server that listens, and is yet to be [run](Self::run).
#[derive(Debug)]
pub enum Server {
    /// Puts are messages, and gets are one-sided reads.
    Metaroce(Endpoint),
    /// Both are requests, each with an answer.
    Tcp(TcpListener),
}

impl Server {
    /// Listens at `addr`: with the device `context`, or else on TCP.
    pub async fn listen(addr: SocketAddr, context: Option<&Context>) -> Result<Self> {
        Ok(match context {
            Some(it) => Self::Metaroce(Endpoint::server(addr, it, &ConnectOptions::new()).await?),
            None => Self::Tcp(TcpListener::bind(addr).await?),
        })
    }

    /// Where it listens.
    pub fn addr(&self) -> Result<SocketAddr> {
        match self {
            Self::Metaroce(endpoint) => endpoint.local_addr().context("it does not listen"),
            Self::Tcp(listener) => Ok(listener.local_addr()?),
        }
    }

    /// Serves one load, until its connections have ended. Over TCP it has one for each client.
    pub async fn run(self, connections: usize) -> Result<()> {
        let mut clients = JoinSet::new();
        match self {
            Self::Metaroce(endpoint) => {
                let values = Arc::default();
                for _ in 0..connections {
                    clients.spawn(answer(endpoint.accept().await?, Arc::clone(&values)));
                }
            }
            Self::Tcp(listener) => {
                let values = Arc::default();
                for _ in 0..CLIENTS {
                    clients.spawn(answer_tcp(listener.accept().await?.0, Arc::clone(&values)));
                }
            }
        }
        clients.join_all().await.into_iter().collect()
    }
}

async fn answer(client: Connection, values: Arc<Mutex<HashMap<u8, Mr>>>) -> Result<()> {
    while let Some(request) = client.recv().await? {
        let (key, value) = (*request.first().context("no key")?, request.slice(1..));
        if !value.is_empty() {
            let former = values.lock().unwrap().insert(key, client.pd().reg_bytes(value)?);
            former.map(|former| tokio::spawn(former.retire()));
        }
        let place = values.lock().unwrap().get(&key).context("no value")?.remote();
        client.send(place.to_bytes().to_vec()).await?;
    }
    // The process ends next, and no kernel would answer the client's close for it.
    Ok(client.close().await?)
}

/// A request is the key and the length of a value, which is zero in a get.
async fn answer_tcp(stream: TcpStream, values: Arc<Mutex<HashMap<u8, Bytes>>>) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    while let Ok(key) = stream.read_u8().await {
        let mut value = vec![0; stream.read_u32().await? as usize];
        stream.read_exact(&mut value).await?;
        let answer = match value.is_empty() {
            true => values.lock().unwrap().get(&key).context("no value")?.clone(),
            false => {
                values.lock().unwrap().insert(key, value.into());
                Bytes::from_static(b"!")
            }
        };
        stream.write_all(&answer).await?;
    }
    Ok(())
}

/// One connection serves any number of tasks, which so share what they know of the places.
#[derive(Debug)]
struct Shared {
    server: Connection,
    places: Mutex<HashMap<u8, RemoteAddr>>,
    /// Held from a question until its answer.
    asking: tokio::sync::Mutex<()>,
}

impl Shared {
    async fn ask(&self, key: u8, value: &[u8]) -> Result<()> {
        let _turn = self.asking.lock().await;
        self.server.send([&[key], value].concat()).await?;
        let answer = self.server.recv().await?.context("the server has closed")?;
        let place = RemoteAddr::from_bytes(&answer).context("no place")?;
        self.places.lock().unwrap().insert(key, place);
        Ok(())
    }
}

#[derive(Debug)]
enum Client {
    Metaroce(Arc<Shared>),
    Tcp(TcpStream),
}

impl Client {
    async fn put(&mut self, key: u8, value: &[u8]) -> Result<()> {
        match self {
            Self::Metaroce(shared) => shared.ask(key, value).await,
            Self::Tcp(stream) => Self::request(stream, key, value, 1).await.map(drop),
        }
    }

    async fn get(&mut self, key: u8) -> Result<Bytes> {
        match self {
            Self::Metaroce(shared) => loop {
                let place = shared.places.lock().unwrap().get(&key).copied();
                if let Some(place) = place {
                    match shared.server.read(place, VALUE).await {
                        Err(net::Error::Refused) => {}
                        value => return Ok(value?),
                    }
                }
                shared.ask(key, &[]).await?;
            },
            Self::Tcp(stream) => Self::request(stream, key, &[], VALUE).await,
        }
    }

    async fn request(stream: &mut TcpStream, key: u8, value: &[u8], len: usize) -> Result<Bytes> {
        stream
            .write_all(&[&[key], &(value.len() as u32).to_be_bytes()[..], value].concat())
            .await?;
        let mut answer = Vec::with_capacity(len);
        while answer.len() < len {
            ensure!(stream.read_buf(&mut answer).await? > 0, "the server has closed");
        }
        Ok(answer.into())
    }

    /// Makes requests for `time`, and gives the times of its gets in nanoseconds.
    async fn exercise(mut self, time: Duration) -> Result<(Self, Histogram<u64>)> {
        let (start, mut nanos) = (Instant::now(), Histogram::new(3)?);
        while nanos.is_empty() || start.elapsed() < time {
            let (key, asked) = (fastrand::u8(..KEYS), Instant::now());
            if fastrand::u32(..PUT_EVERY) == 0 {
                self.put(key, &value(key, fastrand::u8(..))).await?;
                continue;
            }
            let got = self.get(key).await?;
            nanos.record(asked.elapsed().as_nanos() as u64)?;
            let is_whole = got[0] == key && got[2..] == got[1..VALUE - 1];
            ensure!(is_whole, "a get gave a value that was never put");
        }
        Ok((self, nanos))
    }
}

/// The key, and then the version over and over.
fn value(key: u8, version: u8) -> Vec<u8> {
    let mut value = vec![version; VALUE];
    value[0] = key;
    value
}

/// The clients of a store.
#[derive(Debug)]
pub struct Load {
    clients: Vec<Client>,
}

impl Load {
    /// Connects, and puts a value for each key. With the device `context` the clients share so many
    /// `connections`. Without, each has its own over TCP.
    pub async fn connect(
        addr: SocketAddr,
        context: Option<&Context>,
        connections: usize,
    ) -> Result<Self> {
        let mut clients = Vec::new();
        if let Some(context) = context {
            let endpoint = Endpoint::client(context, &ConnectOptions::new());
            for count in 1..=connections {
                let (server, places) = (endpoint.connect(addr).await?, Mutex::default());
                let shared = Arc::new(Shared { server, places, asking: <_>::default() });
                let client = || Client::Metaroce(Arc::clone(&shared));
                clients.resize_with(CLIENTS * count / connections, client);
            }
        }
        while clients.len() < CLIENTS {
            let stream = TcpStream::connect(addr).await?;
            stream.set_nodelay(true)?;
            clients.push(Client::Tcp(stream));
        }
        for key in 0..KEYS {
            clients[0].put(key, &value(key, 0)).await?;
        }
        Ok(Self { clients })
    }

    /// Lets all clients get and put for `time`. Every value is checked.
    pub async fn run(&mut self, time: Duration) -> Result<Gets> {
        let (start, mut nanos) = (Instant::now(), Histogram::<u64>::new(3)?);
        let tasks = self.clients.drain(..).map(|client| client.exercise(time));
        for outcome in JoinSet::from_iter(tasks).join_all().await {
            let (client, own) = outcome?;
            self.clients.push(client);
            nanos.add(own)?;
        }
        let [p50, p99] = [0.5, 0.99].map(|at| Duration::from_nanos(nanos.value_at_quantile(at)));
        Ok(Gets { per_second: nanos.len() as f64 / start.elapsed().as_secs_f64(), p50, p99 })
    }

    /// Ends the connections, and so the server's [`run`](Server::run).
    pub async fn close(self) -> Result<()> {
        for client in self.clients {
            if let Client::Metaroce(shared) = client {
                shared.server.close().await?;
            }
        }
        Ok(())
    }
}
