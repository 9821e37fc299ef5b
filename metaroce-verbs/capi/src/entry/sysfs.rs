//! Reading the device's files.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::{Refusal, require};
use crate::export::{MinusOne, export};

export! {
    "IBVERBS_1.0" fn ibv_get_sysfs_path() -> *const c_char { Ok(c"/sys".as_ptr()) }

    /// Gives the file's line as a C string, and its length.
    "IBVERBS_1.0" fn ibv_read_sysfs_file(
        dir: *const c_char, file: *const c_char, buf: *mut u8, size: usize,
    ) -> MinusOne {
        require!(!(dir.is_null() || file.is_null() || buf.is_null()), "an argument is null");
        // SAFETY: by the verbs contract both are C strings.
        let [dir, file] = [dir, file].map(|name| unsafe { CStr::from_ptr(name) }.to_bytes());
        let text = std::fs::read(Path::new(OsStr::from_bytes(&[dir, file].join(&b'/'))))?;
        let line = text.strip_suffix(b"\n").unwrap_or(&text);
        if line.len() >= size {
            return Err(Refusal::quiet(libc::EOVERFLOW));
        }
        // SAFETY: by the verbs contract `buf` has `size` bytes.
        unsafe {
            buf.copy_from_nonoverlapping(line.as_ptr(), line.len());
            buf.add(line.len()).write(0);
        }
        Ok(line.len() as _)
    }
}
