//! Loom models of the device's hand-overs between threads.
//!
//! The driver's own source files are compiled here a second time, against a `sync` module made of
//! loom's types, and run the real engine on a mock network. Time stands still unless a model lets
//! it pass, so no timer hides a lost wake-up: loom reports it as a deadlock.

#[path = "../../src/device/blocking.rs"]
mod blocking;
#[path = "../../src/device/deferred.rs"]
mod deferred;
#[path = "../../src/device/driver.rs"]
mod driver;
#[path = "../../src/device/pace.rs"]
mod pace;
#[path = "../../src/device/waiters.rs"]
#[expect(unreachable_pub, reason = "the library exports its ticket")]
mod waiters;

mod closing;
mod hand_over;
mod rig;
mod sleeping;
mod subscribing;
mod sync;
mod waiting;
mod world;

use metaroce::proto;
