//! The public API of `metaroce-verbs` over real loopback sockets, used as a program would.
#![forbid(unsafe_code)]

mod asynchronous;
mod cores;
mod datagrams;
mod failures;
mod keys;
mod lock;
mod memory;
mod net;
mod network;
mod operations;
mod processes;
mod progress;
mod queues;
mod relay;
mod setup;
mod setup_faults;
mod sockets;
mod support;
