//! The buffers of one call, and the only code that follows pointers into them.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::plan::{Buffer, Plan, Span};
use crate::{DataType, Element, kernels};

/// A call's input and output as bytes. It is a borrow with no lifetime, and so grants no access.
#[derive(Debug)]
pub(crate) struct Operands {
    input: NonNull<[u8]>,
    output: NonNull<[u8]>,
}

impl Operands {
    pub(crate) fn new<T: Element>(input: &[T], output: &mut [T]) -> Self {
        let bytes = |elements: NonNull<[T]>| {
            NonNull::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>())
        };
        Self { input: bytes(input.into()), output: bytes(output.into()) }
    }

    /// The bytes in the input and in the output.
    pub(crate) fn sizes(&self) -> [usize; 2] {
        [self.input.len(), self.output.len()]
    }

    /// # Safety
    ///
    /// The slices that it was made from must stay borrowed, and unused, while the result exists.
    pub(crate) unsafe fn lend(self) -> Lent {
        Lent(self)
    }
}

/// [`Operands`] that are ours to use. Only the kernels may write to them, which keeps a `bool` valid.
#[derive(Debug)]
pub(crate) struct Lent(Operands);

// SAFETY: it stands for a `&[T]` and a `&mut [T]`, and every `Element` is `Send` and `Sync`.
unsafe impl Send for Lent {}

impl Lent {
    pub(crate) fn slices(&mut self) -> (&[u8], &mut [u8]) {
        // SAFETY: `lend` promised both borrows, and elements have no padding.
        unsafe { (self.0.input.as_ref(), self.0.output.as_mut()) }
    }
}

/// All the buffers that a plan names.
#[derive(Debug)]
pub(super) struct Workspace {
    pub plan: Arc<Plan>,
    lent: Lent,
    scratch: Vec<u8>,
    /// Of `scratch`, which is reached only through this while steps run.
    scratch_bytes: NonNull<[u8]>,
}

// SAFETY: the pointer is to its own `scratch`.
unsafe impl Send for Workspace {}

impl Workspace {
    /// Takes `spare` for its scratch buffer if it needs one and that is large enough.
    pub(super) fn new(plan: Arc<Plan>, lent: Lent, spare: &mut Vec<u8>) -> Self {
        let mut scratch = match plan.scratch_len * plan.scratch_type.size() {
            0 => Vec::new(),
            bytes if bytes <= spare.len() => std::mem::take(spare),
            bytes => vec![0; bytes],
        };
        Self { plan, lent, scratch_bytes: scratch.as_mut_slice().into(), scratch }
    }

    pub(super) fn into_scratch(self) -> Vec<u8> {
        self.scratch
    }

    /// Never a reference to a whole buffer, since the kernel may be reading another part of it.
    fn locate(&self, span: Span) -> NonNull<[u8]> {
        let whole = match span.buffer {
            Buffer::Input => self.lent.0.input,
            Buffer::Output => self.lent.0.output,
            Buffer::Scratch => self.scratch_bytes,
            Buffer::Token => return NonNull::from(&mut [][..]),
        };
        let (start, len) = (span.at * self.plan.type_of(span.buffer).size(), self.plan.bytes(span));
        assert!(start + len <= whole.len(), "a plan stays within its buffers");
        // SAFETY: `start` is within the buffer.
        NonNull::slice_from_raw_parts(unsafe { whole.cast::<u8>().add(start) }, len)
    }

    pub(super) fn read(&self, span: Span) -> (DataType, &[u8]) {
        // SAFETY: the buffers are lent to us, and writing to them takes `&mut self`.
        (self.plan.type_of(span.buffer), unsafe { self.locate(span).as_ref() })
    }

    fn write(&mut self, span: Span) -> (DataType, &mut [u8]) {
        assert!(span.buffer != Buffer::Input, "the input is only read");
        // SAFETY: the buffer is lent to us for writing, and no part that is being sent is written.
        (self.plan.type_of(span.buffer), unsafe { self.locate(span).as_mut() })
    }

    pub(super) fn copy(&mut self, from: Span, to: Span) {
        assert!(from.buffer != to.buffer, "a copy is between two buffers");
        // SAFETY: as for `read`. The write below is to another buffer.
        let source = (self.plan.type_of(from.buffer), unsafe { self.locate(from).as_ref() });
        kernels::copy(self.write(to), source);
    }

    /// Stores `message`, or its reduction with `base`.
    pub(super) fn receive(&mut self, to: Span, base: Option<Span>, message: (DataType, &[u8])) {
        match base.zip(self.plan.call.op) {
            Some((base, op)) => {
                if base != to {
                    self.copy(base, to);
                }
                kernels::reduce(op, self.write(to), message);
            }
            None => kernels::copy(self.write(to), message),
        }
    }

    pub(super) fn divide(&mut self, sums: Span) {
        let ranks = self.plan.ranks;
        kernels::divide(self.write(sums), ranks);
    }
}
