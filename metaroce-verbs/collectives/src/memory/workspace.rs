//! The buffers of one call, and the only code that follows pointers into them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Extents;
use crate::plan::{Buffer, Plan, Span};
use crate::{DataType, kernels};

/// A call's input, made from shared slices, and its output, made from mutable ones.
#[derive(Debug)]
pub(crate) struct Operands {
    input: Extents,
    output: Extents,
}

impl Operands {
    pub(crate) fn new(input: Extents, output: Extents) -> Self {
        Self { input, output }
    }

    /// The bytes in the input and in the output.
    pub(crate) fn sizes(&self) -> [usize; 2] {
        [self.input.len(), self.output.len()]
    }

    /// Whether each is one slice.
    pub(crate) fn are_whole(&self) -> bool {
        self.input.whole().is_some() && self.output.whole().is_some()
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

// SAFETY: it stands for `&[T]` and `&mut [T]`, and every `Element` is `Send` and `Sync`.
unsafe impl Send for Lent {}

impl Lent {
    /// None unless the operands [are whole](Operands::are_whole).
    pub(crate) fn slices(&mut self) -> Option<(&[u8], &mut [u8])> {
        let (input, mut output) = self.0.input.whole().zip(self.0.output.whole())?;
        // SAFETY: `lend` promised both borrows, and elements have no padding.
        Some(unsafe { (input.as_ref(), output.as_mut()) })
    }
}

/// All the buffers that a plan names.
#[derive(Debug)]
pub(super) struct Workspace {
    pub plan: Arc<Plan>,
    lent: Lent,
    scratch: Vec<u8>,
    /// Points into `scratch`, which is reached only through this while steps run.
    scratch_bytes: Extents,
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
        Self { plan, lent, scratch_bytes: Extents::new([scratch.as_mut_slice().into()]), scratch }
    }

    pub(super) fn into_scratch(self) -> Vec<u8> {
        self.scratch
    }

    /// The first run of these `bytes` of `span`. It is never a reference to a whole buffer, since
    /// the kernel may be reading another part of that.
    fn locate(&self, span: Span, bytes: Range<usize>) -> NonNull<[u8]> {
        let extents = match span.buffer {
            Buffer::Input => &self.lent.0.input,
            Buffer::Output => &self.lent.0.output,
            Buffer::Scratch => &self.scratch_bytes,
            Buffer::Token => return NonNull::from(&mut [][..]),
        };
        let start = span.at * self.plan.type_of(span.buffer).size();
        extents.run(start + bytes.start..start + bytes.end)
    }

    /// These `bytes` of `span`, in runs. None if it has no such bytes.
    pub(super) fn read(
        &self,
        span: Span,
        mut bytes: Range<usize>,
    ) -> Option<impl Iterator<Item = &[u8]>> {
        (bytes.end <= self.plan.bytes(span)).then_some(std::iter::from_fn(move || {
            let run = (!bytes.is_empty()).then(|| self.locate(span, bytes.clone()))?;
            bytes.start += run.len();
            // SAFETY: the buffers are lent to us, and writing to them takes `&mut self`.
            Some(unsafe { run.as_ref() })
        }))
    }

    /// All of `span`, in runs.
    pub(super) fn read_all(&self, span: Span) -> impl Iterator<Item = &[u8]> {
        self.read(span, 0..self.plan.bytes(span)).into_iter().flatten()
    }

    /// Gives `change` each run of `span`, with the elements of `span` that it holds.
    fn write(&mut self, span: Span, mut change: impl FnMut((DataType, &mut [u8]), Range<usize>)) {
        assert!(span.buffer != Buffer::Input, "the input is only read");
        let (data_type, total) = (self.plan.type_of(span.buffer), self.plan.bytes(span));
        let (size, mut done) = (data_type.size(), 0);
        while done < total {
            let mut run = self.locate(span, done..total);
            let elements = done / size..(done + run.len()) / size;
            done += run.len();
            // SAFETY: the buffer is lent to us for writing, and no part that is being sent is written.
            change((data_type, unsafe { run.as_mut() }), elements);
        }
    }

    pub(super) fn copy(&mut self, from: Span, to: Span) {
        assert!(from.buffer != to.buffer, "a copy is between two buffers");
        let (data_type, total) = (self.plan.type_of(from.buffer), self.plan.bytes(from));
        let (size, mut done) = (data_type.size(), 0);
        while done < total {
            // SAFETY: as for `read`. The write below is to another buffer.
            let run = unsafe { self.locate(from, done..total).as_ref() };
            let to = Span { at: to.at + done / size, len: run.len() / size, ..to };
            self.receive(to, None, (data_type, run));
            done += run.len();
        }
    }

    /// Stores `message`, or its reduction with `base`.
    pub(super) fn receive(&mut self, to: Span, base: Option<Span>, message: (DataType, &[u8])) {
        let (data_type, size) = (message.0, message.0.size());
        let part = |it: Range<usize>| (data_type, &message.1[it.start * size..it.end * size]);
        match base.zip(self.plan.call.op) {
            Some((base, op)) => {
                if base != to {
                    self.copy(base, to);
                }
                self.write(to, |run, elements| kernels::reduce(op, run, part(elements)));
            }
            None => self.write(to, |run, elements| kernels::copy(run, part(elements))),
        }
    }

    pub(super) fn divide(&mut self, sums: Span) {
        let ranks = self.plan.ranks;
        self.write(sums, |run, _| kernels::divide(run, ranks));
    }
}
