//! A program's own memory, as the bytes behind a region.

use std::ffi::c_void;
use std::io;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use metaroce_verbs::Memory;

use crate::error::{Refusal, Result};

const WORD: usize = size_of::<u64>();
/// From this length on, the order of the stores within a packet is left to the processor.
#[cfg(any(target_arch = "x86_64", test))]
const BULK: usize = 4096;

/// The program may touch these bytes at any time, as it may under a NIC. So no reference to them
/// is ever made: they are only copied, and a race changes nothing but what was copied.
///
/// Programs poll memory for flags and sequence numbers. So, as with a NIC, each aligned word of 2,
/// 4 or 8 bytes is read or stored whole, and a short packet is stored from its first byte up.
#[derive(Debug)]
pub(crate) struct ProgramMemory {
    start: *mut u8,
    len: usize,
}

// SAFETY: the memory belongs to the whole process, not to a thread.
unsafe impl Send for ProgramMemory {}

impl ProgramMemory {
    /// Refuses a range that is not mapped, or not with the rights that are needed.
    ///
    /// # Safety
    ///
    /// The range stays mapped as it is while the result lives, which is written only if `writable`.
    pub(crate) unsafe fn new(start: *mut c_void, len: usize, writable: bool) -> Result<Self> {
        if len > 0 && !is_mapped(start, len, writable) {
            let right = if writable { "writing" } else { "reading" };
            let why = format_args!("the {len} bytes at `addr` are not all mapped for {right}");
            return Err(Refusal::new(libc::EFAULT, why));
        }
        Ok(Self { start: start.cast(), len })
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "the engine checks every range");
        self.start.wrapping_add(offset)
    }
}

/// Faults the pages in, as pinning would. Before Linux 5.14 it cannot see their rights.
fn is_mapped(start: *mut c_void, len: usize, writable: bool) -> bool {
    // SAFETY: it only reads a setting.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let lead = start.addr() % page_size;
    let (page, len) = (start.wrapping_byte_sub(lead), len.saturating_add(lead));
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: these calls change no contents, and the kernel checks the range.
    len <= isize::MAX as usize
        && unsafe {
            match libc::madvise(page, 0, advice) {
                0 => libc::madvise(page, len, advice) == 0,
                _ => libc::msync(page, len, libc::MS_ASYNC) == 0,
            }
        }
}

impl Memory for ProgramMemory {
    fn size(&self) -> usize {
        self.len
    }

    fn read(&self, offset: usize, out: &mut [u8]) {
        let source = self.at(offset, out.len());
        // SAFETY: the range is within what `new` was promised, and `out` is the engine's own.
        unsafe { copy::<false>(source, out.as_mut_ptr(), out.len()) }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let target = self.at(offset, bytes.len());
        // SAFETY: the range is within what `new` was promised, and `bytes` is the engine's own.
        unsafe { copy::<true>(target, bytes.as_ptr().cast_mut(), bytes.len()) }
    }

    fn location(&self) -> Option<usize> {
        Some(self.start.addr())
    }

    /// The engine checks only the peer's address. The word can still be unaligned here, through a
    /// window or an `iova` that is aligned differently from the memory.
    fn try_update(&mut self, offset: usize, change: &dyn Fn(u64) -> u64) -> io::Result<u64> {
        let word = self.at(offset, WORD).cast::<AtomicU64>();
        if !word.is_aligned() {
            return Err(io::Error::other("the target of an atomic is not aligned"));
        }
        // SAFETY: it is aligned, and within what `new` was promised.
        Ok(unsafe { &*word }.update(Ordering::SeqCst, Ordering::SeqCst, change))
    }
}

/// Copies `len` bytes between the program's memory and ours, into the program's if `STORE`. It
/// goes upwards, in the widest units to which `theirs` is aligned.
///
/// # Safety
///
/// The source is readable and the target writable, and nothing else uses `ours` meanwhile.
#[inline]
unsafe fn copy<const STORE: bool>(theirs: *mut u8, ours: *mut u8, len: usize) {
    let mut done = 0;
    macro_rules! unit {
        ($atomic:ty) => {{
            // SAFETY: the caller's promise; and each use below has checked room and alignment.
            unsafe {
                let (theirs, ours) = (<$atomic>::from_ptr(theirs.add(done).cast()), ours.add(done));
                if STORE {
                    theirs.store(std::ptr::read_unaligned(ours.cast()), Ordering::Release);
                } else {
                    std::ptr::write_unaligned(ours.cast(), theirs.load(Ordering::Relaxed));
                }
            }
            done += size_of::<$atomic>();
        }};
    }
    while done < len {
        let fits = |width| (theirs.addr() + done).is_multiple_of(width) && len - done >= width;
        if fits(WORD) {
            let words = (len - done) / WORD;
            #[cfg(target_arch = "x86_64")]
            if words > 1 && len >= BULK {
                // All but the last word, which some programs poll.
                let (from, to) = if STORE { (ours, theirs) } else { (theirs, ours) };
                // SAFETY: the caller's promise covers these words.
                unsafe { copy_words(from.add(done), to.add(done), words - 1) };
                done += (words - 1) * WORD;
                continue;
            }
            for _ in 0..words {
                unit!(AtomicU64);
            }
        } else if fits(4) {
            unit!(AtomicU32);
        } else if fits(2) {
            unit!(AtomicU16);
        } else {
            unit!(AtomicU8);
        }
    }
}

/// As quick as `memcpy`, which however may move single bytes. This moves each aligned word whole.
///
/// # Safety
///
/// `from` is readable and `to` writable for `words` words, and they do not overlap.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_words(from: *const u8, to: *mut u8, words: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!(
            "rep movsq",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") words => _,
            options(nostack, preserves_flags),
        );
    }
}

#[test]
fn a_copy_of_any_length_and_alignment_moves_just_its_bytes() {
    let pattern: Vec<u8> = (0..2 * BULK).map(|index| 1 + (index % 251) as u8).collect();
    for offset in 0..2 * WORD {
        for len in (0..40).chain(BULK - WORD..BULK + 3 * WORD) {
            let (mut bytes, mut back) = (vec![0; pattern.len()], vec![0; len]);
            let mut memory = ProgramMemory { start: bytes.as_mut_ptr(), len: bytes.len() };
            memory.write(offset, &pattern[..len]);
            memory.read(offset, &mut back);
            assert_eq!([&back, &bytes[offset..][..len]], [&pattern[..len]; 2]);
            assert_eq!(bytes.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
