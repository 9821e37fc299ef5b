//! The key file that all hosts share, and the log of traffic keys.

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::{env, fmt};

use ring::aead::{AES_256_GCM, LessSafeKey};
use ring::{hkdf, hmac};

use super::notice::tell_user;
use super::packet::{Spi, TrafficKey};

/// How many keys a file may hold: the old and the new.
pub(super) const MAX_KEYS: usize = 2;
const KEY_LEN: usize = 32;
const MAX_FILE_LEN: usize = 4096;
const OWNER_ONLY: u32 = 0o600;
/// After so many packets a traffic key is replaced, and it never seals more than twice as many. By
/// the method of RFC 9001, B.1, that keeps an attacker's advantage below 2⁻⁵⁷ for our longest
/// packets.
const PACKETS_PER_KEY: u64 = 1 << 24;

/// Why a key file or the key log cannot be used. No message shows any of a key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The fields.
pub enum KeyError {
    /// The file is missing, or is not ours to read.
    #[error("cannot read the key file {path:?}: {error}")]
    Read { path: PathBuf, error: io::Error },
    /// Other users may read or change the file.
    #[error("the key file {path:?} is open to other users (mode {mode:03o}); `chmod 600` it")]
    Exposed { path: PathBuf, mode: u32 },
    /// The file does not hold one or two keys.
    #[error("the key file {path:?} {fault}; `metaroce keygen` writes a good one")]
    Malformed { path: PathBuf, fault: String },
    /// A new key file or the key log cannot be written.
    #[error("cannot write {path:?}: {error}")]
    Write { path: PathBuf, error: io::Error },
}

/// What is derived from one key of the file, so that no key serves two algorithms.
pub(super) struct Secret {
    /// Noise's pre-shared key.
    pub psk: [u8; 32],
    /// Signs handshake messages.
    pub mac: hmac::Key,
    /// Seals [notes](super::note).
    pub notes: LessSafeKey,
}

impl Secret {
    fn derive(key: &[u8; KEY_LEN]) -> Self {
        const FITS: &str = "HKDF gives one hash's length";
        let (root, mut psk) = (hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(key), [0; 32]);
        let for_noise = root.expand(&[b"metaroce 1 psk"], hkdf::HKDF_SHA256);
        for_noise.and_then(|bytes| bytes.fill(&mut psk)).expect(FITS);
        let mac = root.expand(&[b"metaroce 1 mac"], hmac::HMAC_SHA256).expect(FITS);
        let notes = root.expand(&[b"metaroce 1 notes"], &AES_256_GCM).expect(FITS);
        Self { psk, mac: mac.into(), notes: LessSafeKey::new(notes.into()) }
    }
}

/// The secret that a device shares with its peers: one key, or two while a fleet changes over.
/// Two devices can talk if they have a key in common.
///
/// ```
/// use metaroce::device::{Device, DeviceConfig, Keys, parse_planes};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("job.key");
/// Keys::create(&path)?;
/// let mut config = DeviceConfig::new(parse_planes("127.0.0.1")?);
/// config.keys = Some(Keys::load(&path)?);
/// let device = Device::open(config)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Keys {
    secrets: Arc<[Secret]>,
    log: Option<Arc<File>>,
    packets_per_key: u64,
}

impl Keys {
    /// Writes a new key to a new file that only its owner can read. It never replaces a file.
    pub fn create(path: impl AsRef<Path>) -> Result<(), KeyError> {
        let (path, mut key) = (path.as_ref(), [0; KEY_LEN]);
        let mut write = || {
            getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?;
            let mut file =
                File::options().write(true).create_new(true).mode(OWNER_ONLY).open(path)?;
            file.write_all(format!("{}\n", hex(&key)).as_bytes())?;
            file.sync_all()
        };
        write().map_err(|error| KeyError::Write { path: path.into(), error })
    }

    /// Reads a key file: one or two lines of 64 hexadecimal digits, and any that start with `#`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let unreadable = |error| KeyError::Read { path: path.into(), error };
        let malformed = |fault| KeyError::Malformed { path: path.into(), fault };
        // Opening a pipe would otherwise wait for its writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(malformed("is not a regular file".into()));
        }
        let mut text = Vec::new();
        file.take(MAX_FILE_LEN as u64 + 1).read_to_end(&mut text).map_err(unreadable)?;
        let keys = Self::parse(&text).map_err(malformed)?;
        match metadata.permissions().mode() & 0o777 {
            mode if mode & 0o077 != 0 => Err(KeyError::Exposed { path: path.into(), mode }),
            _ => Ok(keys),
        }
    }

    /// The keys in the text of a key file, or what is wrong with it.
    #[doc(hidden)] // For tests and the fuzzer.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        if text.len() > MAX_FILE_LEN {
            return Err(format!("is longer than {MAX_FILE_LEN} bytes"));
        }
        let lines = (1..).zip(text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii));
        let keys = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(b"#"));
        let secrets = keys.map(|(number, line)| match from_hex(line) {
            Some(key) => Ok(Secret::derive(&key)),
            None if line.len() < 2 * KEY_LEN && line.iter().all(u8::is_ascii_hexdigit) => {
                Err(format!("is too short: line {number} has {} of a key's 64 digits", line.len()))
            }
            None => Err(format!("has something other than 64 hexadecimal digits on line {number}")),
        });
        let secrets: Arc<[_]> = secrets.collect::<Result<_, _>>()?;
        match secrets.len() {
            0 if text.trim_ascii().is_empty() => Err("is empty".into()),
            0 => Err("is empty but for comments, which end at a line feed".into()),
            1..=MAX_KEYS => Ok(Self { secrets, log: None, packets_per_key: PACKETS_PER_KEY }),
            count => Err(format!("has {count} keys, but may have {MAX_KEYS}")),
        }
    }

    /// The keys to use: those `given`, or else those of `METAROCE_KEY_FILE`, if it is set. They
    /// log to `METAROCE_KEYLOG`, if that is.
    #[doc(hidden)] // For set-up, which may need them before there is a device.
    pub fn or_from_env(given: Option<&Self>) -> Result<Option<Self>, KeyError> {
        static WARNING: Once = Once::new();
        if given.is_none() && env::var_os("METAROCE_KEY_FILE").is_some_and(|it| it.is_empty()) {
            WARNING.call_once(|| {
                tell_user("warning: METAROCE_KEY_FILE is empty, so nothing is protected")
            });
        }
        let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
        let keys = match given {
            Some(keys) => Some(keys.clone()),
            None => setting("METAROCE_KEY_FILE").map(Self::load).transpose()?,
        };
        match (keys, setting("METAROCE_KEYLOG")) {
            (Some(keys), Some(path)) if keys.log.is_none() => keys.logging_to(path).map(Some),
            (keys, _) => Ok(keys),
        }
    }

    /// Appends each traffic key to the file at `path`, and warns of that on standard error.
    #[doc(hidden)] // For tests. Programs have the variable.
    pub fn logging_to(self, path: impl AsRef<Path>) -> Result<Self, KeyError> {
        static WARNING: Once = Once::new();
        let (path, mut options) = (path.as_ref(), OpenOptions::new());
        options.append(true).create(true).mode(OWNER_ONLY);
        let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path);
        let private = |file: File| {
            // The mode above applies only to a new file, and this one may have existed.
            if file.metadata()?.is_file() {
                file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
            }
            Ok(file)
        };
        let file =
            file.and_then(private).map_err(|error| KeyError::Write { path: path.into(), error })?;
        WARNING.call_once(|| {
            let danger = "whoever reads it can read and forge this program's packets";
            tell_user(&format!("warning: METAROCE_KEYLOG writes keys to {path:?}; {danger}"));
        });
        Ok(Self { log: Some(Arc::new(file)), ..self })
    }

    /// Replaces a traffic key sooner: after so many `packets`.
    #[doc(hidden)] // For tests.
    #[must_use]
    pub fn changing_after(self, packets: u64) -> Self {
        Self { packets_per_key: packets.min(PACKETS_PER_KEY), ..self }
    }

    /// How many keys there are: one or two.
    pub fn count(&self) -> usize {
        self.secrets.len()
    }

    pub(super) fn secrets(&self) -> &[Secret] {
        &self.secrets
    }

    pub(super) fn packets_per_key(&self) -> u64 {
        self.packets_per_key
    }

    pub(super) fn log(&self, spi: Spi, key: &[u8; TrafficKey::LEN]) {
        if let Some(mut file) = self.log.as_deref() {
            // In one write, so that the lines of several processes do not mix.
            let _ = file.write_all(format!("{:08x} {}\n", spi.0, hex(key)).as_bytes());
        }
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("count", &self.count()).finish_non_exhaustive()
    }
}

impl TrafficKey {
    /// The key on one `line` of a key log.
    pub fn from_log(line: &str) -> Option<Self> {
        let (spi, key) = line.trim().split_once(' ')?;
        let spi = Spi(u32::from_be_bytes(from_hex(spi.as_bytes())?));
        Some(Self::new(spi, &from_hex(key.as_bytes())?))
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex<const N: usize>(digits: &[u8]) -> Option<[u8; N]> {
    let (pairs, []) = digits.as_chunks() else { return None };
    let value = |digit| char::from(digit).to_digit(16).map(|value| value as u8);
    let bytes = pairs.iter().map(|&[high, low]| Some(value(high)? << 4 | value(low)?));
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_new_key_file_is_private_and_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["a", "b"].map(|name| folder.path().join(name));
        paths.iter().for_each(|path| Keys::create(path).unwrap());
        assert!(matches!(Keys::create(&paths[0]), Err(KeyError::Write { .. })));
        assert_ne!(fs::read(&paths[0]).unwrap(), fs::read(&paths[1]).unwrap());
        assert_eq!(format!("{:?}", Keys::load(&paths[0]).unwrap()), "Keys { count: 1, .. }");
    }

    #[test]
    fn a_bad_key_file_gets_its_reason_and_shows_no_key() {
        let folder = tempfile::tempdir().unwrap();
        let (path, key) = (folder.path().join("key"), "c0ffee42".repeat(8));
        let load = |text: &str, mode| {
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            Keys::load(&path).map(|keys| keys.count()).map_err(|error| error.to_string())
        };
        assert_eq!(load(&format!("# new\n{key}\r\n\n {}", key.to_uppercase()), 0o600), Ok(2));
        for (text, mode, reason) in [
            (key.clone(), 0o640, "open to other users (mode 640)"),
            (key.clone(), 0o602, "open to other users"),
            (String::new(), 0o600, "is empty"),
            (key[..63].into(), 0o600, "too short: line 1 has 63"),
            (format!("{key}\n{key}00"), 0o600, "digits on line 2"),
            (key.replace('4', "+"), 0o600, "digits on line 1"),
            (format!("{key}\n").repeat(3), 0o600, "has 3 keys"),
            ("\n".repeat(5000), 0o600, "longer than"),
        ] {
            let error = load(&text, mode).unwrap_err();
            assert!(error.contains(reason) && !error.contains("c0ffee"), "{error}");
        }
        let error = |path: &Path| Keys::load(path).unwrap_err().to_string();
        assert!(error(folder.path()).contains("not a regular file"));
        assert!(error(&folder.path().join("none")).contains("cannot read"));
    }
}
