//! The pointers that a program passes as arguments.

use std::any::type_name;

use crate::error::{Refusal, Result};

/// The refusal of a null pointer to a `T`.
pub(crate) fn null<T>() -> Refusal {
    let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
    Refusal::invalid(format_args!("the pointer to `{name}` is null"))
}

/// An argument that the program passes by pointer.
///
/// # Safety
///
/// `pointer` is null, or valid for reading while the result is used.
pub(crate) unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(null::<T>)
}

/// An array that the program passes, which may be null if it is empty.
///
/// # Safety
///
/// `pointer` is null, or valid for reading `len` items while the result is used.
pub(crate) unsafe fn inputs<'a, T>(pointer: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null::<T>()),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, len) }),
    }
}

/// Stores a result where the program asked for it.
///
/// # Safety
///
/// `pointer` is null or valid for writing.
pub(crate) unsafe fn output<T>(pointer: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { output_sized(pointer, size_of::<T>(), &value) }
}

/// Like [`output`], for a program whose header gives `T` `size` bytes: more or fewer than ours.
///
/// # Safety
///
/// `pointer` is null, or valid for writing `size` bytes.
pub(crate) unsafe fn output_sized<T>(pointer: *mut T, size: usize, value: &T) -> Result<()> {
    if pointer.is_null() {
        return Err(null::<T>());
    }
    let (bytes, known) = (pointer.cast::<u8>(), size.min(size_of::<T>()));
    // SAFETY: the caller's promise covers both parts, and `value` has `known` bytes.
    unsafe {
        bytes.copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), known);
        bytes.add(known).write_bytes(0, size - known);
    }
    Ok(())
}
