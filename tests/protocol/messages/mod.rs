//! Operations, ordering, tags, RNR, memory and errors: chapters 2, 3, 5 and 10, and 4.10.

mod cancel;
mod changes;
mod closing;
mod datagrams;
mod failure;
mod infiniband;
mod invalid;
mod last_bytes;
mod leases;
mod numbers;
mod operations;
mod ordering;
mod reads;
mod refusals;
mod regions;
mod rnr;
mod send_end;
mod shared_queue;
mod stale;
mod support;
mod tags;
mod windows;
