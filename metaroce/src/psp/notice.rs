//! What the user must see, even if the program does not listen to `tracing`.

use std::io;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Writes a line to standard error, unless that would wait: a device may be locked.
pub(super) fn tell_user(what: &str) {
    let stderr = io::stderr();
    if poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1) {
        let _ = nix::unistd::write(&stderr, format!("metaroce: {what}\n").as_bytes());
    }
}
