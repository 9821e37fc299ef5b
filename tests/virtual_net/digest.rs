//! A fingerprint of all that a network carried, to show that a change left behaviour alone.

use std::fs::OpenOptions;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use crate::Sent;

/// When dropped, it adds a line with its test's name to the file that `METAROCE_DIGEST` names.
#[derive(Debug, Default)]
pub(crate) struct Digest(DefaultHasher);

impl Digest {
    pub(crate) fn add(&mut self, sent: &Sent, bytes: &[u8]) {
        let mcrc = bytes.last_chunk::<4>();
        (sent.at, sent.train, sent.from, sent.route.to, mcrc).hash(&mut self.0);
    }
}

impl Drop for Digest {
    fn drop(&mut self) {
        let Some(path) = std::env::var_os("METAROCE_DIGEST") else { return };
        let test = std::thread::current();
        let line = format!("{} {:016x}\n", test.name().unwrap_or_default(), self.0.finish());
        let mut file = OpenOptions::new().create(true).append(true).open(path).unwrap();
        file.write_all(line.as_bytes()).unwrap();
    }
}
