//! Python's memory, as slices that keep their owners alive.
//!
//! Two things cannot be enforced, and the manual asks for them, as any backend's must:
//!
//! - That nothing else touches the elements during a call. The library keeps no reference beyond
//!   a packet and trusts no element's value, so a program that does gets wrong numbers.
//! - That a tensor's storage is not resized or moved during a call. That frees the memory although
//!   its owner lives, and the call goes on using it. Torch can lock a storage only for good, which
//!   would break FSDP. Any other buffer is safe, because Python locks it while we have a view.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use metaroce_collectives::{Element, Parts};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyMemoryView, PyTuple};

use crate::element::Item;
use crate::error::usage;
use crate::owner::Owner;

/// Items that lie one after another. Python makes one for a tensor, which exports no buffer.
#[pyclass(frozen, module = "metaroce._native")]
#[derive(Clone)]
pub(crate) struct Memory {
    bytes: Range<usize>,
    item: Item,
    is_writable: bool,
    /// Dropping it needs no interpreter, which a `PyBuffer` would: PyO3 puts that off.
    _owner: Arc<dyn Send + Sync>,
}

#[pymethods]
impl Memory {
    /// The caller promises that `owner` has `count` writable items at `address`, and that they
    /// stay there until every call that is given them has ended.
    #[new]
    fn at(
        address: usize,
        count: usize,
        dtype: &str,
        itemsize: usize,
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        Self::new(address..address + count * itemsize, Item::named(dtype, itemsize), true, owner)
    }
}

impl Memory {
    fn new(bytes: Range<usize>, item: Item, is_writable: bool, owner: Py<PyAny>) -> PyResult<Self> {
        if !bytes.is_empty()
            && (bytes.start == 0 || !bytes.start.is_multiple_of(item.element_bytes))
        {
            return Err(usage(format!("a buffer of {} is not aligned", item.name)));
        }
        if item.bytes == 0 {
            return Err(usage("the items of a buffer have no bytes"));
        }
        Ok(Self { bytes, item, is_writable, _owner: Arc::new(Owner::new(owner)) })
    }

    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(memory) = object.cast::<Self>() {
            return Ok(memory.get().clone());
        }
        // While the view lasts, its object can be neither freed nor resized.
        let view = PyMemoryView::from(object)?;
        if !view.getattr("c_contiguous")?.is_truthy()? {
            return Err(usage("a buffer must be C-contiguous"));
        }
        let format: String = view.getattr("format")?.extract()?;
        let item = Item::of_format(&format, view.getattr("itemsize")?.extract()?)?;
        let bytes = match view.getattr("nbytes")?.extract::<usize>()? {
            0 => 0..0,
            len => {
                // As plain bytes it has a shape, which a scalar lacks and PyO3 demands.
                let plain = PyUntypedBuffer::get(&view.call_method1("cast", ("B",))?)?;
                let start = plain.buf_ptr().expose_provenance();
                start..start + len
            }
        };
        Self::new(bytes, item, !view.getattr("readonly")?.is_truthy()?, view.into_any().unbind())
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }

    /// A copy that nothing else can reach.
    fn private_copy(&self) -> Self {
        // Words are aligned for every element.
        let mut words = vec![0_u64; self.bytes.len().div_ceil(8)];
        let (own, copy) = (self.pointer::<u8>(), words.as_mut_ptr().cast::<u8>());
        // SAFETY: the source stays in place (see the module), and `words` is new and large enough.
        unsafe { copy.copy_from_nonoverlapping(own.cast().as_ptr(), own.len()) };
        let start = copy.expose_provenance();
        Self { bytes: start..start + self.bytes.len(), _owner: Arc::new(words), ..*self }
    }

    fn pointer<T>(&self) -> NonNull<[T]> {
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(self.bytes.start));
        let start = start.filter(|_| !self.bytes.is_empty()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.bytes.len() / size_of::<T>())
    }
}

/// Memory that a call may read, as elements of its own type.
pub(crate) struct Source(Memory);

/// Memory that a call may write, and that overlaps no other of that call.
pub(crate) struct Target(Memory);

impl<T: Element> AsRef<[T]> for Source {
    fn as_ref(&self) -> &[T] {
        assert_eq!(self.0.item.element, T::TYPE);
        // SAFETY: these aligned elements stay in place (see the module), and no `Target` of the
        // call has them.
        unsafe { self.0.pointer().as_ref() }
    }
}

impl<T: Element> AsMut<[T]> for Target {
    fn as_mut(&mut self) -> &mut [T] {
        assert_eq!(self.0.item.element, T::TYPE);
        // SAFETY: these aligned, writable elements stay in place (see the module), and nothing else
        // of the call has them.
        unsafe { self.0.pointer().as_mut() }
    }
}

/// One argument of a call: a buffer, or a list of them that count as one.
#[derive(Default)]
pub(crate) struct Operand(Vec<Memory>);

impl FromPyObject<'_, '_> for Operand {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            object.try_iter()?.map(|part| Memory::of(&part?)).collect::<PyResult<_>>().map(Self)
        } else {
            Ok(Self(vec![Memory::of(&object)?]))
        }
    }
}

impl Operand {
    /// The one type of all the buffers of a call.
    pub(crate) fn common_item(operands: &[&Self]) -> PyResult<Item> {
        let mut items = operands.iter().flat_map(|operand| &operand.0).map(|memory| memory.item);
        let first = items.next().unwrap_or(Item::named("uint8", 1));
        match items.find(|item| *item != first) {
            None => Ok(first),
            Some(other) => Err(usage(format!(
                "the buffers of a call must have one type, not {} and {}",
                first.name, other.name
            ))),
        }
    }

    /// The number of items.
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|memory| memory.bytes.len() / memory.item.bytes).sum()
    }

    /// Whether it is exactly these `items` of `whole`.
    pub(crate) fn is_range_of(&self, whole: &Self, items: Range<usize>) -> bool {
        let ([part], [whole]) = (&self.0[..], &whole.0[..]) else { return false };
        let address =
            |item: usize| item.saturating_mul(whole.item.bytes).saturating_add(whole.bytes.start);
        part.bytes == (address(items.start)..address(items.end))
    }

    /// What lies in `output` is copied first, so that the call reads it as it is now.
    pub(crate) fn into_source(self, output: &Self) -> Parts<Source> {
        let apart = |part: Memory| match output.0.iter().any(|other| part.overlaps(other)) {
            true => Source(part.private_copy()),
            false => Source(part),
        };
        Parts::new(Vec::from_iter(self.0.into_iter().map(apart)))
    }

    /// A buffer that is named more than once, as in `[buffer] * n`, gets what is due to its last place.
    pub(crate) fn into_target(mut self) -> PyResult<Parts<Target>> {
        if self.0.iter().any(|part| !part.is_writable) {
            return Err(usage("an output is read-only"));
        }
        let mut order =
            Vec::from_iter((0..self.0.len()).filter(|&at| !self.0[at].bytes.is_empty()));
        order.sort_by_key(|&at| self.0[at].bytes.start);
        for pair in order.windows(2) {
            let (part, next) = (&self.0[pair[0]], &self.0[pair[1]]);
            if part.bytes == next.bytes {
                self.0[pair[0]] = part.private_copy();
            } else if part.overlaps(next) {
                return Err(usage("the outputs of a call overlap each other"));
            }
        }
        Ok(Parts::new(Vec::from_iter(self.0.into_iter().map(Target))))
    }
}
