//! Joining a job. That happens on a thread of its own, so that Ctrl-C can leave it behind.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use metaroce_collectives::{self as collectives, Options, Store};
use metaroce_verbs::{Keys, Profiles, parse_planes};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Seconds, raise, usage};
use crate::process::interruptibly;

/// The fields of `metaroce.Options`.
#[derive(Default)]
pub(crate) struct Settings {
    planes: Option<Planes>,
    profiles: Option<PathBuf>,
    key_file: Option<PathBuf>,
    timeout: Option<Seconds>,
    setup_timeout: Option<Seconds>,
}

#[derive(FromPyObject)]
enum Planes {
    Text(String),
    List(Vec<String>),
}

impl FromPyObject<'_, '_> for Settings {
    type Error = PyErr;

    fn extract(options: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds = "a number of seconds from 0 up";
        Ok(Self {
            planes: field(&options, "planes", "a string or a list of strings")?,
            profiles: field(&options, "profiles", "a path")?,
            key_file: field(&options, "key_file", "a path")?,
            timeout: field(&options, "timeout", seconds)?,
            setup_timeout: field(&options, "setup_timeout", seconds)?,
        })
    }
}

/// The field `name`, or an error that says what is `due`. PyO3's own would name Rust's types.
fn field<'py, T: FromPyObjectOwned<'py>>(
    options: &Bound<'py, PyAny>,
    name: &str,
    due: &str,
) -> PyResult<T> {
    let Some(value) = options.getattr_opt(name)? else {
        let kind = options.get_type().qualname()?;
        return Err(PyTypeError::new_err(format!("options must be metaroce.Options, not {kind}")));
    };
    let unfit = |_| PyTypeError::new_err(format!("the option {name} must be {due}, not {value:?}"));
    value.extract().map_err(unfit)
}

impl Settings {
    /// What is not set comes from the environment.
    fn options(self) -> PyResult<Options> {
        let mut options = Options::from_env().map_err(raise)?;
        let device = &mut options.device;
        match self.planes {
            Some(Planes::Text(list)) => device.planes = parse_planes(&list).map_err(usage)?,
            Some(Planes::List(all)) => {
                device.planes = parse_planes(&all.join(",")).map_err(usage)?
            }
            None => {}
        }
        if let Some(path) = self.profiles {
            device.profiles = Profiles::load(path).map_err(usage)?;
        }
        if let Some(path) = self.key_file {
            device.keys = Some(Keys::load(path).map_err(usage)?);
        }
        options.timeout = self.timeout.map_or(options.timeout, |it| it.0);
        options.setup_timeout = self.setup_timeout.map_or(options.setup_timeout, |it| it.0);
        Ok(options)
    }
}

/// What the joining thread wants of the caller's.
enum Wish<R> {
    Set(String, Vec<u8>),
    Get(String, Sender<Option<Vec<u8>>>),
    Return(collectives::Result<R>),
}

/// The caller's store, as the joining thread has it. It fails once the caller has gone.
struct Remote<R> {
    wishes: Sender<Wish<R>>,
    host: Option<String>,
}

impl<R> Store for Remote<R> {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let wish = Wish::Set(key.to_owned(), value.to_owned());
        self.wishes.send(wish).map_err(|_| io::ErrorKind::Interrupted.into())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let (reply, value) = mpsc::channel();
        let _ = self.wishes.send(Wish::Get(key.to_owned(), reply));
        value.recv().map_err(|_| io::ErrorKind::Interrupted.into())
    }

    fn host(&self) -> Option<String> {
        self.host.clone()
    }
}

/// Runs `meet`, and meanwhile does what it asks of `store`, which is on `host`.
pub(crate) fn join<R: Send + 'static>(
    settings: Option<Settings>,
    (store, host): (&Bound<'_, PyAny>, Option<String>),
    meet: impl FnOnce(&dyn Store, &Options) -> collectives::Result<R> + Send + 'static,
) -> PyResult<R> {
    let (py, (wishes, mut pending)) = (store.py(), mpsc::channel());
    let (options, remote) = (settings.unwrap_or_default().options()?, Remote { wishes, host });
    let work = move || _ = remote.wishes.send(Wish::Return(meet(&remote, &options)));
    thread::Builder::new().name("metaroce-join".into()).spawn(work)?;
    loop {
        let pending = &mut pending;
        let next = move |limit| match pending.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => None,
            wish => Some(wish.ok()),
        };
        match interruptibly(py, None, next)?.flatten() {
            Some(Wish::Set(key, value)) => {
                _ = store.call_method1("set", (key, PyBytes::new(py, &value)))?
            }
            Some(Wish::Get(key, reply)) => {
                _ = reply.send(store.call_method1("get", (key,))?.extract()?)
            }
            Some(Wish::Return(outcome)) => return outcome.map_err(raise),
            None => return Err(PyRuntimeError::new_err("the set-up has panicked")),
        }
        py.check_signals()?;
    }
}
