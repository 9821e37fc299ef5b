//! The native part of the Python package `metaroce`: the collectives, on Python's buffers.
//!
//! No thread of the library's ever needs the interpreter, and no call waits while it holds that.
//! `package/metaroce/_native.pyi` describes what Python sees.
#![cfg(feature = "extension")]

mod communicator;
mod completions;
mod element;
mod error;
mod handle;
mod join;
mod memory;
mod owner;
mod process;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<completions::Completions>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<memory::Memory>()?;
    module.add("CommunicationError", module.py().get_type::<error::CommunicationError>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(communicator::close_all, module)?)
}
