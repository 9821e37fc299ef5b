//! A connection whose packets pass a relay, which can lose them.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use metaroce_verbs::{Mtu, Profile};

use super::*;
use crate::relay::{Fate, Relay};

/// The client's end, the server's, and the relay between them.
pub(super) async fn relayed(
    judge: impl FnMut(&[u8]) -> Fate + Send + 'static,
) -> (Connection, Connection, Relay) {
    let options = options().max_mtu(Mtu::Mtu4096).profile(Profile::local());
    let (client, server) = (Endpoint::client(&device(), &options), server(&options).await);
    let ends = [&client, &server].map(|end| end.pd().context());
    let ends = ends.map(|end| SocketAddr::new(end.config().planes[0].addr, end.udp_port()));
    let socket = UdpSocket::bind(any_port(own_address())).unwrap();
    let via = socket.local_addr().unwrap();
    let relay = Relay::start(socket, ends, judge);

    let front = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (addr, back) = (front.local_addr().unwrap(), server.local_addr().unwrap());
    thread::spawn(move || {
        let (client, server) = (front.accept()?.0, TcpStream::connect(back)?);
        thread::scope(|scope| {
            scope.spawn(|| redirect(&client, &server, via));
            redirect(&server, &client, via)
        })
    });
    let (a, b) = tokio::try_join!(client.connect(addr), server.accept()).unwrap();
    (a, b, relay)
}

/// Passes the messages of set-up on, with `via` as the sender's device (`docs/wire.md`).
fn redirect(mut from: &TcpStream, mut to: &TcpStream, via: SocketAddr) -> io::Result<()> {
    const ENDPOINT: u8 = 1;
    let mut header = [0; 8];
    loop {
        from.read_exact(&mut header)?;
        let mut body = vec![0; u16::from_be_bytes([header[6], header[7]]).into()];
        from.read_exact(&mut body)?;
        let mut rest = &mut body[..];
        while let Some((&mut [field, high, low], more)) = rest.split_first_chunk_mut() {
            let value;
            (value, rest) = more.split_at_mut(u16::from_be_bytes([high, low]).into());
            if field == ENDPOINT {
                let mut endpoint = metaroce_verbs::Endpoint::from_bytes(value).unwrap();
                (endpoint.udp_port, endpoint.planes) = (via.port(), vec![via.ip()]);
                value.copy_from_slice(&endpoint.to_bytes());
            }
        }
        to.write_all(&[&header[..], &body].concat())?;
    }
}
