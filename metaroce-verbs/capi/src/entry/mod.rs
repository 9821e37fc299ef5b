//! The functions of libibverbs: those that it exports, and those that the inline code of its header
//! finds in tables. They follow the program's pointers, and leave the rest to the objects.

mod ah;
mod builder;
pub(crate) mod cq;
mod cq_ex;
pub(crate) mod device;
mod events;
mod memory;
mod names;
mod post;
pub(crate) mod qp;
mod query;
mod sysfs;
mod unsupported;
