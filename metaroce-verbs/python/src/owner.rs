//! The Python objects that own buffers, and when it is safe to let go of them.

use std::cell::RefCell;

use pyo3::prelude::*;

thread_local! {
    /// The objects that this thread has let go of within `postponing_finalizers`.
    static POSTPONED: RefCell<Option<Vec<Py<PyAny>>>> = const { RefCell::new(None) };
}

/// A reference to an object. If the thread that drops it has the interpreter, that can run any
/// Python code, such as a `__del__`. If not, PyO3 leaves the work to the next thread that has.
pub(crate) struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub(crate) fn new(object: Py<PyAny>) -> Self {
        Self(Some(object))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = POSTPONED.try_with(|postponed| {
            if let Some(objects) = &mut *postponed.borrow_mut() {
                objects.extend(self.0.take());
            }
        });
    }
}

/// Runs `work`, which may take locks, and only then frees the objects that it has let go of. Their
/// finalizers may want the same locks, or pass the interpreter to a thread that does.
pub(crate) fn postponing_finalizers<R>(work: impl FnOnce() -> R) -> R {
    struct Scope;

    impl Drop for Scope {
        fn drop(&mut self) {
            drop(POSTPONED.take());
        }
    }

    POSTPONED.set(Some(Vec::new()));
    let _scope = Scope;
    work()
}
