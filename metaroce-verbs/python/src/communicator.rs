//! The collectives, with Python's arguments.

use std::sync::{Arc, Weak};
use std::time::Duration;

use metaroce_collectives::schedule::share;
use metaroce_collectives::{self as collectives, Launch, Request};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::element::{Item, with_element};
use crate::error::{Natural, Seconds, raise, usage};
use crate::handle::{Buffers, Handle};
use crate::join::{Settings, join};
use crate::memory::Operand;
use crate::process::{ProcessBound, SIGNAL_PERIOD};

/// None once it is closed. A call shares the communicator only while it is being made.
type Slot = ProcessBound<Mutex<Option<Arc<collectives::Communicator>>>>;

/// It is locked only with the interpreter held, and so never during a fork.
static OPEN: Mutex<Vec<Weak<Slot>>> = Mutex::new(Vec::new());

/// Closes every communicator, as a process must before it exits: that repairs its last messages.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) {
    let slots = std::mem::take(&mut *OPEN.lock());
    slots.iter().rev().filter_map(Weak::upgrade).for_each(|slot| close(py, &slot));
}

fn close(py: Python<'_>, slot: &Slot) {
    if let Some(communicator) = slot.get().ok().and_then(|slot| slot.lock().take()) {
        py.detach(|| drop(communicator));
    }
}

/// One rank's handle on a group of ranks. All make the same collective calls in the same order.
///
/// An `op` is "sum", "average", "product", "min", "max", "and", "or" or "xor". Each call returns a
/// `Handle`, and with `block=False` does so at once. `timeout` is in seconds.
#[pyclass(frozen, module = "metaroce")]
pub(crate) struct Communicator {
    slot: Arc<Slot>,
    /// This rank, from zero.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
}

/// How a call is to be made.
#[derive(Clone, Copy)]
struct Manner<'py> {
    py: Python<'py>,
    block: bool,
    timeout: Option<Seconds>,
}

impl Communicator {
    fn new(communicator: collectives::Communicator) -> Self {
        let (rank, size) = (communicator.rank(), communicator.size());
        let slot = Arc::new(ProcessBound::new(Mutex::new(Some(Arc::new(communicator)))));
        let mut open = OPEN.lock();
        open.retain(|slot| slot.strong_count() > 0);
        open.push(Arc::downgrade(&slot));
        Self { slot, rank, size }
    }

    fn inner(&self) -> PyResult<Arc<collectives::Communicator>> {
        let inner = self.slot.get()?.lock().clone();
        inner.ok_or_else(|| PyRuntimeError::new_err("the communicator is closed"))
    }

    /// Checks first, so that a bad argument does not fail the other ranks.
    fn call<B: Buffers>(
        &self,
        manner: Manner<'_>,
        item: Item,
        mut request: Request<B>,
    ) -> PyResult<Handle> {
        let (Manner { py, block, timeout }, inner) = (manner, self.inner()?);
        inner.check(&mut request).map_err(raise)?;
        if let Some(Seconds(timeout)) = timeout {
            request = request.with_timeout(timeout);
        }
        let limit = if block { SIGNAL_PERIOD } else { Duration::ZERO };
        let handle = Handle::new(py.detach(move || inner.run_for(request, limit)), item.elements());
        if block {
            handle.finish(py)?;
        } else {
            handle.require_begun()?;
        }
        Ok(handle)
    }

    /// The items of each rank: those given, or else even shares of `len`.
    fn shares(&self, counts: Option<Vec<Natural>>, len: usize) -> Vec<usize> {
        match counts {
            Some(counts) => counts.into_iter().map(|count| count.0).collect(),
            None => (0..self.size).map(|rank| share(len, self.size, rank).len()).collect(),
        }
    }
}

fn in_elements(counts: Vec<usize>, item: Item) -> Vec<usize> {
    counts.into_iter().map(|count| count.saturating_mul(item.elements())).collect()
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "most are Python's keywords")]
impl Communicator {
    /// Meets the other ranks that torchrun, mpirun or Slurm has started.
    #[staticmethod]
    #[pyo3(signature = (options=None))]
    fn join(py: Python<'_>, options: Option<Settings>) -> PyResult<Self> {
        let launch = Launch::from_env().map_err(raise)?;
        let launch = launch.ok_or_else(|| {
            usage("start this with torchrun, mpirun or srun, or set RANK and WORLD_SIZE")
        })?;
        let meet = move |_: &dyn collectives::Store, options: &_| {
            collectives::Communicator::join(&launch, options)
        };
        join(options, (py.None().bind(py), None), meet).map(Self::new)
    }

    /// Meets the other ranks through a key-value store, which is on `host`.
    #[staticmethod]
    #[pyo3(signature = (store, rank, size, options=None, *, host=None))]
    fn join_through(
        store: &Bound<'_, PyAny>,
        rank: Natural,
        size: Natural,
        options: Option<Settings>,
        host: Option<String>,
    ) -> PyResult<Self> {
        let meet = move |store: &dyn collectives::Store, options: &_| {
            collectives::Communicator::join_through(store, rank.0, size.0, options)
        };
        join(options, (store, host), meet).map(Self::new)
    }

    /// A whole job within this process: the communicator of each rank.
    #[staticmethod]
    #[pyo3(signature = (ranks, options=None))]
    fn loopback(py: Python<'_>, ranks: Natural, options: Option<Settings>) -> PyResult<Vec<Self>> {
        let meet = move |_: &dyn collectives::Store, options: &_| {
            collectives::Communicator::loopback(ranks.0, options)
        };
        Ok(join(options, (py.None().bind(py), None), meet)?.into_iter().map(Self::new).collect())
    }

    /// A communicator of these ranks, numbered in that order. Only they call this.
    fn subgroup(&self, ranks: Vec<Natural>) -> PyResult<Self> {
        let ranks = Vec::from_iter(ranks.iter().map(|rank| rank.0));
        self.inner()?.subgroup(&ranks).map(Self::new).map_err(raise)
    }

    /// The address of each of this rank's planes.
    #[getter]
    fn planes(&self) -> PyResult<Vec<String>> {
        Ok(self.inner()?.context().config().planes.iter().map(|it| it.addr.to_string()).collect())
    }

    /// Aborts its calls, delivers what the others still need, and tells them that it has left.
    fn close(&self, py: Python<'_>) {
        close(py, &self.slot);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.close(py);
    }

    /// Raises unless the type of `data` has this reduction. Nothing is sent.
    fn _require_reduction(&self, data: Operand, op: &str) -> PyResult<()> {
        let item = Operand::common_item(&[&data])?;
        let (op, nothing) = (item.op(op)?, Operand::default().into_target()?);
        let mut request = with_element!(item, |T| Request::all_reduce::<T>(nothing, op));
        self.inner()?.check(&mut request).map_err(raise)
    }

    /// Replaces `data` with the reduction of all ranks' `data`. All get the same bits.
    #[pyo3(signature = (data, op="sum", *, block=true, timeout=None))]
    fn all_reduce(
        &self,
        py: Python<'_>,
        data: Operand,
        op: &str,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let item = Operand::common_item(&[&data])?;
        let (op, data) = (item.op(op)?, data.into_target()?);
        let request = with_element!(item, |T| Request::all_reduce::<T>(data, op));
        self.call(Manner { py, block, timeout }, item, request)
    }

    /// Replaces `data` of rank `root` with the reduction of all ranks' `data`.
    #[pyo3(signature = (data, root, op="sum", *, block=true, timeout=None))]
    fn reduce(
        &self,
        py: Python<'_>,
        data: Operand,
        root: Natural,
        op: &str,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let item = Operand::common_item(&[&data])?;
        let (op, data) = (item.op(op)?, data.into_target()?);
        let request = with_element!(item, |T| Request::reduce::<T>(data, op, root.0));
        self.call(Manner { py, block, timeout }, item, request)
    }

    /// Replaces `data` with that of rank `root`.
    #[pyo3(signature = (data, root, *, block=true, timeout=None))]
    fn broadcast(
        &self,
        py: Python<'_>,
        data: Operand,
        root: Natural,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let (item, data) = (Operand::common_item(&[&data])?, data.into_target()?);
        let request = with_element!(item, |T| Request::broadcast::<T>(data, root.0));
        self.call(Manner { py, block, timeout }, item, request)
    }

    /// Fills `output` with this rank's share of the reduction of all inputs.
    #[pyo3(signature = (input, output, op="sum", *, counts=None, block=true, timeout=None))]
    fn reduce_scatter(
        &self,
        py: Python<'_>,
        input: Operand,
        output: Operand,
        op: &str,
        counts: Option<Vec<Natural>>,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let item = Operand::common_item(&[&input, &output])?;
        let (op, counts) = (item.op(op)?, in_elements(self.shares(counts, input.len()), item));
        let (input, output) = (input.into_source(&output), output.into_target()?);
        let request = with_element!(item, |T| Request::reduce_scatter::<T>(input, output, op));
        self.call(Manner { py, block, timeout }, item, request.with_counts(counts))
    }

    /// Fills `output` with all inputs in rank order.
    #[pyo3(signature = (input, output, *, counts=None, block=true, timeout=None))]
    fn all_gather(
        &self,
        py: Python<'_>,
        input: Operand,
        output: Operand,
        counts: Option<Vec<Natural>>,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let (item, manner) =
            (Operand::common_item(&[&input, &output])?, Manner { py, block, timeout });
        let counts = self.shares(counts, output.len());
        let before =
            |rank| counts.iter().take(rank).fold(0, |sum: usize, &it| sum.saturating_add(it));
        let is_in_place = input.is_range_of(&output, before(self.rank)..before(self.rank + 1));
        let counts = in_elements(counts, item);
        if is_in_place {
            let output = output.into_target()?;
            let request = with_element!(item, |T| Request::all_gather_in_place::<T>(output));
            return self.call(manner, item, request.with_counts(counts));
        }
        let (input, output) = (input.into_source(&output), output.into_target()?);
        let request = with_element!(item, |T| Request::all_gather::<T>(input, output));
        self.call(manner, item, request.with_counts(counts))
    }

    /// Fills `output` of rank `root` with all inputs in rank order. The others may give None.
    #[pyo3(signature = (input, output, root, *, counts=None, block=true, timeout=None))]
    fn gather(
        &self,
        py: Python<'_>,
        input: Operand,
        output: Option<Operand>,
        root: Natural,
        counts: Option<Vec<Natural>>,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let output = output.filter(|_| root.0 == self.rank).unwrap_or_default();
        let item = Operand::common_item(&[&input, &output])?;
        let counts = in_elements(self.shares(counts, input.len() * self.size), item);
        let (input, output) = (input.into_source(&output), output.into_target()?);
        let request = with_element!(item, |T| Request::gather::<T>(input, output, root.0));
        self.call(Manner { py, block, timeout }, item, request.with_counts(counts))
    }

    /// Fills `output` with this rank's share of the `input` of rank `root`. The others may give None.
    #[pyo3(signature = (input, output, root, *, counts=None, block=true, timeout=None))]
    fn scatter(
        &self,
        py: Python<'_>,
        input: Option<Operand>,
        output: Operand,
        root: Natural,
        counts: Option<Vec<Natural>>,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let input = input.filter(|_| root.0 == self.rank).unwrap_or_default();
        let item = Operand::common_item(&[&input, &output])?;
        let counts = in_elements(self.shares(counts, output.len() * self.size), item);
        let (input, output) = (input.into_source(&output), output.into_target()?);
        let request = with_element!(item, |T| Request::scatter::<T>(input, output, root.0));
        self.call(Manner { py, block, timeout }, item, request.with_counts(counts))
    }

    /// Sends block `j` of `input` to rank `j`, and fills block `j` of `output` from rank `j`.
    /// `sent` and `received` are the items in each block, unless those are equal.
    #[pyo3(signature = (input, output, *, sent=None, received=None, block=true, timeout=None))]
    fn all_to_all(
        &self,
        py: Python<'_>,
        input: Operand,
        output: Operand,
        sent: Option<Vec<Natural>>,
        received: Option<Vec<Natural>>,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let item = Operand::common_item(&[&input, &output])?;
        let blocks = |counts: Option<_>, len: usize| match counts {
            None if !len.is_multiple_of(self.size) => Err(usage(format!(
                "{} ranks do not divide {len} items into equal blocks",
                self.size
            ))),
            counts => Ok(in_elements(self.shares(counts, len), item)),
        };
        let (sent, received) = (blocks(sent, input.len())?, blocks(received, output.len())?);
        let (input, output) = (input.into_source(&output), output.into_target()?);
        let request = with_element!(item, |T| Request::all_to_all::<T>(input, output));
        self.call(Manner { py, block, timeout }, item, request.with_splits(sent, received))
    }

    /// Ends once all ranks have called it.
    #[pyo3(signature = (*, block=true, timeout=None))]
    fn barrier(&self, py: Python<'_>, block: bool, timeout: Option<Seconds>) -> PyResult<Handle> {
        self.call(Manner { py, block, timeout }, Operand::common_item(&[])?, Request::barrier())
    }

    /// Sends `data` to rank `to`, for a receive with this `tag`.
    #[pyo3(signature = (data, to, tag=Natural(0), *, block=true, timeout=None))]
    #[pyo3(text_signature = "($self, data, to, tag=0, *, block=True, timeout=None)")]
    fn send(
        &self,
        py: Python<'_>,
        data: Operand,
        to: Natural,
        tag: Natural,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let (item, data) = (Operand::common_item(&[&data])?, data.into_source(&Operand::default()));
        let request = with_element!(item, |T| Request::send::<T>(data, to.0, tag.0 as u64));
        self.call(Manner { py, block, timeout }, item, request)
    }

    /// Takes the oldest message with this `tag` from rank `source`, or with None from any rank. It
    /// must have the buffer's type, and may be shorter.
    #[pyo3(signature = (buffer, source=None, tag=Natural(0), *, block=true, timeout=None))]
    #[pyo3(text_signature = "($self, buffer, source=None, tag=0, *, block=True, timeout=None)")]
    fn receive(
        &self,
        py: Python<'_>,
        buffer: Operand,
        source: Option<Natural>,
        tag: Natural,
        block: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Handle> {
        let (item, buffer) = (Operand::common_item(&[&buffer])?, buffer.into_target()?);
        let source = source.map(|rank| rank.0);
        let request = with_element!(item, |T| Request::receive::<T>(buffer, source, tag.0 as u64));
        self.call(Manner { py, block, timeout }, item, request)
    }
}
