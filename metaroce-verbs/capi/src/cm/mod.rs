//! The stand-in for librdmacm. It drives queue pairs through the verbs calls, as a program would.
//!
//! From the bottom up: `protocol` is what peers say, and `sockets` and `links` carry it. `manager`
//! holds the `id`s and `channel`s, and `service` its lock and thread. `exports` lists the C
//! functions, whose bodies are in the files named for their jobs.
//!
//! Every `unsafe fn` here asks for the verbs contract, and that two threads do not change one id
//! at once.

mod abi;
mod address;
mod addrinfo;
mod channel;
mod connection;
mod device;
mod endpoint;
mod errno;
mod event;
mod exports;
mod id;
mod key;
mod lent;
mod lifecycle;
mod links;
mod manager;
mod path;
mod protocol;
mod queues;
mod route;
mod sealing;
mod service;
mod sockaddr;
mod sockets;
mod transition;
