//! Rust values that a C program holds by a pointer to their first field.

use std::any::TypeId;
use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::error::{Refusal, Result, require};
use crate::pointer::null;
use crate::process::Global;

/// The objects that the program holds. A second destruction is a common slip on the way out of a
/// program, and is refused rather than left to corrupt the heap.
static PUBLISHED: Global<BTreeSet<(usize, TypeId)>> = Global::new(BTreeSet::new());

/// The part of an object that the program reads, and in places writes.
#[repr(transparent)]
pub(crate) struct Visible<T>(UnsafeCell<T>);

// SAFETY: it is plain data, reached only through raw pointers, whose users answer for races.
unsafe impl<T> Send for Visible<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Visible<T> {}

impl<T> Visible<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    pub(crate) const fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// A verbs object. It lives in an `Arc`, to which the program has one reference and each object
/// that depends on it has another.
///
/// # Safety
///
/// `Self` is `repr(C)`, and has a [`Visible`] `C` at `OFFSET`.
pub(crate) unsafe trait Object: Sized + 'static {
    type C;
    const OFFSET: usize = 0;
    /// Whether it may be destroyed before the objects that were made from it.
    const MAY_GO_FIRST: bool = false;

    /// Whether its device was started before a fork, so that its threads are not in this process.
    fn is_inherited(&self) -> bool;

    /// Lets go of whatever still points to it, just before it is destroyed.
    fn retire(&self) {}

    /// The pointer that the program knows it by.
    fn as_c(&self) -> *mut Self::C {
        std::ptr::from_ref(self).cast_mut().wrapping_byte_add(Self::OFFSET).cast()
    }

    /// Gives one reference to the program.
    fn publish(self: Arc<Self>) -> *mut Self::C {
        let pointer = Arc::into_raw(self).cast_mut().wrapping_byte_add(Self::OFFSET);
        PUBLISHED.with(|all| all.insert((pointer.addr(), TypeId::of::<Self>())));
        pointer.cast()
    }

    /// Borrows the program's reference to the object, even in a forked child.
    ///
    /// # Safety
    ///
    /// `pointer` is null, or came from [`publish`](Self::publish) and has not been released.
    unsafe fn inherited(pointer: *mut Self::C) -> Result<ManuallyDrop<Arc<Self>>> {
        if pointer.is_null() {
            return Err(null::<Self::C>());
        }
        // SAFETY: this undoes `publish`, and the count is not dropped.
        Ok(ManuallyDrop::new(unsafe { Arc::from_raw(pointer.byte_sub(Self::OFFSET).cast()) }))
    }

    /// Borrows the program's reference to the object, if this process can use it.
    ///
    /// # Safety
    ///
    /// As for [`inherited`](Self::inherited).
    #[inline]
    unsafe fn from_c(pointer: *mut Self::C) -> Result<ManuallyDrop<Arc<Self>>> {
        // SAFETY: the caller's promise.
        let object = unsafe { Self::inherited(pointer) }?;
        if object.is_inherited() {
            return Err(Refusal::new(libc::EIO, "the object belongs to the parent process"));
        }
        Ok(object)
    }

    /// A new reference, for an object that will depend on this one.
    ///
    /// # Safety
    ///
    /// As for [`inherited`](Self::inherited).
    unsafe fn share(pointer: *mut Self::C) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        unsafe { Self::from_c(pointer) }.map(|object| Arc::clone(&object))
    }

    /// Like [`share`](Self::share), where null means none.
    ///
    /// # Safety
    ///
    /// As for [`inherited`](Self::inherited).
    unsafe fn share_optional(pointer: *mut Self::C) -> Result<Option<Arc<Self>>> {
        // SAFETY: the caller's promise.
        (!pointer.is_null()).then(|| unsafe { Self::share(pointer) }).transpose()
    }

    /// Refuses if anything but the program holds it.
    fn require_unused(self: &Arc<Self>) -> Result<()> {
        match Arc::strong_count(self) {
            1 => Ok(()),
            _ => Err(Refusal::new(libc::EBUSY, "other objects still use it")),
        }
    }

    /// Destroys it, unless another object depends on it. A forked child only forgets it, since
    /// the sockets are still its parent's.
    ///
    /// # Safety
    ///
    /// No other call uses the object meanwhile.
    unsafe fn release(pointer: *mut Self::C) -> Result<()> {
        let name = (pointer.addr(), TypeId::of::<Self>());
        require!(PUBLISHED.with(|all| all.contains(&name)), "it is null, or destroyed already");
        // SAFETY: it came from `publish`, and has not been released.
        let object = unsafe { Self::inherited(pointer) }?;
        if object.is_inherited() {
            return Ok(());
        }
        if !Self::MAY_GO_FIRST {
            object.require_unused()?;
        }
        PUBLISHED.with(|all| all.remove(&name));
        object.retire();
        drop(ManuallyDrop::into_inner(object));
        Ok(())
    }
}
