//! Holds Meta-RoCE packets to the validity rules of section 9.2 of the specification.
//!
//! Show a [`Checker`] each packet, then read its [`Report`]. A rule that the packets cannot decide
//! is reported as unchecked, never as violated. [`capture::check`] feeds it from a file.
//!
//! ```
//! use metaroce_check::{Checker, Observed, Options, Rule};
//!
//! let (src, dst) = ("10.0.0.1:50000".parse()?, "10.0.0.2:2766".parse()?);
//! let mut checker = Checker::new(Options::default());
//! checker.observe(Observed::new(src, dst, &[0xc0; 36]));
//! assert_eq!(checker.report().details[0].rule, Rule::Mcrc);
//! # Ok::<(), std::net::AddrParseError>(())
//! ```
#![forbid(unsafe_code)]

pub mod capture;
mod checker;
mod echo;
mod history;
mod input;
mod message;
mod packet;
mod report;
mod rule;
mod table;

pub use checker::Checker;
pub use input::{Checksum, Observed, Options};
pub use report::{Reason, Report, Unchecked, Violation};
pub use rule::Rule;
