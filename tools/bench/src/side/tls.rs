//! TLS 1.3 over kernel TCP, from rustls, with the cipher and the library that seal our packets.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring as backend};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, ServerConfig,
    ServerConnection, SignatureScheme,
};

use super::Partner;
use super::tcp::Tcp;

/// How much is written or read with one system call. Left alone, rustls reads one record.
const BATCH: usize = 256 << 10;

pub(super) struct Tls {
    connection: Connection,
    socket: BufReader<TcpStream>,
}

/// The side that leads is the server.
#[allow(deprecated, reason = "for its key exchange, which is not measured")]
pub(super) fn connect(partner: &mut Partner, spin: bool, congestion: &str) -> Result<Tcp<Tls>> {
    let cipher_suites = vec![backend::cipher_suite::TLS13_AES_128_GCM_SHA256];
    let provider = Arc::new(CryptoProvider { cipher_suites, ..backend::default_provider() });
    let mut connection = if partner.we_lead { server(provider)? } else { client(provider)? };
    connection.set_buffer_limit(Some(BATCH));
    let Tcp(mut socket) = Tcp::connect(partner, false, congestion)?;
    connection.complete_io(&mut socket).context("the TLS handshake failed")?;
    socket.set_nonblocking(spin)?;
    Ok(Tcp(Tls { connection, socket: BufReader::with_capacity(BATCH, socket) }))
}

fn server(provider: Arc<CryptoProvider>) -> Result<Connection> {
    let key =
        Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| anyhow!("no key"))?;
    let key = backend::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(key.as_ref()))?;
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![vec![0].into()], key));
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.with_no_client_auth().with_cert_resolver(Arc::new(identity));
    Ok(ServerConnection::new(config.into())?.into())
}

fn client(provider: Arc<CryptoProvider>) -> Result<Connection> {
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer));
    Ok(ClientConnection::new(config.with_no_client_auth().into(), "localhost".try_into()?)?.into())
}

impl Tls {
    fn send_records(&mut self) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}

impl Write for Tls {
    /// What a full socket leaves over goes with the next call, of either kind.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_records()?;
        let taken = self.connection.writer().write(bytes)?;
        let _ = self.send_records();
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send_records()
    }
}

impl Read for Tls {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.send_records()?;
        while self.connection.wants_read() && self.connection.read_tls(&mut self.socket)? > 0 {
            self.connection.process_new_packets().map_err(io::Error::other)?;
        }
        self.connection.reader().read(room)
    }
}

/// The server is this same program on loopback, and the handshake is not measured.
#[derive(Debug)]
struct AnyServer;

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Err(rustls::Error::General("only TLS 1.3 is measured".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
