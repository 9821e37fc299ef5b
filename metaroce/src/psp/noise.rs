//! Noise from the crate `snow`, with every primitive from `ring`.

use std::sync::Mutex;

use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::rand::SystemRandom;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, RingResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error};

/// The pre-shared key enters in the second message, so the responder can choose among two.
const PROTOCOL: &str = "Noise_NNpsk2_25519_AESGCM_SHA256";
/// The number after `psk`.
pub(super) const PSK_PLACE: usize = 2;
pub(super) const PUBLIC_KEY_LEN: usize = 32;

pub(super) fn builder(prologue: &[u8]) -> Result<Builder<'_>, Error> {
    Builder::with_resolver(PROTOCOL.parse()?, Box::new(Ring)).prologue(prologue)
}

/// snow's own resolver lacks X25519, because ring has no static keys. This pattern needs none.
struct Ring;

impl CryptoResolver for Ring {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        RingResolver.resolve_rng()
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        (*choice == DHChoice::Curve25519).then(|| Box::<Ephemeral>::default() as _)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

/// An X25519 key that serves one agreement. It can be neither set nor read.
#[derive(Default)]
struct Ephemeral {
    private: Mutex<Option<EphemeralPrivateKey>>,
    public: [u8; PUBLIC_KEY_LEN],
}

impl Dh for Ephemeral {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        PUBLIC_KEY_LEN
    }

    fn priv_len(&self) -> usize {
        PUBLIC_KEY_LEN
    }

    fn set(&mut self, _private: &[u8]) {
        *self = Self::default();
    }

    fn generate(&mut self, _rng: &mut dyn Random) -> Result<(), Error> {
        let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new());
        let private = private.map_err(|_| Error::Rng)?;
        self.public.copy_from_slice(private.compute_public_key().map_err(|_| Error::Dh)?.as_ref());
        self.private = Mutex::new(Some(private));
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, theirs: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let private = self.private.lock().ok().and_then(|mut it| it.take()).ok_or(Error::Dh)?;
        let theirs = UnparsedPublicKey::new(&X25519, &theirs[..PUBLIC_KEY_LEN]);
        agree_ephemeral(private, &theirs, |shared| out[..shared.len()].copy_from_slice(shared))
            .map_err(|_| Error::Dh)
    }
}
