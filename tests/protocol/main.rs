//! The protocol in virtual time.
#![forbid(unsafe_code)]

mod acks;
mod conformance;
mod congestion;
mod controller;
mod drop_tail;
mod echo;
mod endurance;
mod fast_start;
mod guards;
mod incast;
mod limits;
mod load;
mod messages;
mod multipath;
mod peer;
mod ports;
mod rate;
mod recovery;
mod scripted;
mod siblings;
mod survey;
mod timeouts;
mod trains;
mod validation;
