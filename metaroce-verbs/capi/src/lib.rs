//! Stands in for `libibverbs.so.1` and `librdmacm.so.1`; see `docs/compatibility.md`.
//!
//! Each layer uses only those listed after it, and no two files use each other.
//!
//! | Layer | Holds |
//! |---|---|
//! | `preload` | What takes the place of libc's functions: the device's files, and `_exit` |
//! | `cm` | librdmacm, which drives queue pairs through the verbs calls as a program would |
//! | `entry` | libibverbs' functions, which follow the program's pointers and call the objects |
//! | `objects` | Rust values that start with the C structure that the program sees |
//! | `abi` and the single files | C's structures and conventions; forks, exit and cancellation |
//!
//! The work itself is done by `metaroce-verbs`.
//!
//! # Safety
//!
//! All `unsafe` here rests on *the verbs contract*, which is what the man pages ask of a program:
//! a pointer is null or points to what its type says, an object came from this library and is not
//! used during or after its destruction, and registered memory stays mapped.
#![allow(unsafe_code)]

mod abi;
mod batch;
mod cancel;
mod cm;
mod entry;
mod error;
mod export;
#[cfg(test)]
mod layers;
mod log;
mod mailbox;
mod objects;
mod pointer;
mod preload;
mod process;
