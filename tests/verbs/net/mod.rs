//! The async layer, used as a program would.

mod cancelling;
mod closing;
mod messages;
mod one_sided;
mod relayed;
mod streams;

use metaroce_verbs::ConnectOptions;
use metaroce_verbs::net::{Connection, Endpoint};

use crate::support::*;

/// Runs a test on one thread, so that a call that blocked would hang it.
fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(4 * PATIENCE, test).await.expect("it hangs") })
}

async fn server(options: &ConnectOptions) -> Endpoint {
    Endpoint::server("127.0.0.1:0", &device(), options).await.unwrap()
}

/// The client's end and the server's.
async fn join_up(client: &Endpoint, server: &Endpoint) -> (Connection, Connection) {
    tokio::try_join!(client.connect(server.local_addr().unwrap()), server.accept()).unwrap()
}

async fn connected_with(options: &ConnectOptions) -> (Connection, Connection) {
    join_up(&Endpoint::client(&device(), options), &server(options).await).await
}

async fn connected() -> (Connection, Connection) {
    connected_with(&options()).await
}
