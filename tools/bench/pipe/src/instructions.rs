//! How many instructions the engine takes, without the mCRC and the copy. Unlike times, these are
//! the same in every run, however busy the machine.
//!
//! The program runs itself under callgrind, so its `main` must start with [`serve`].

use std::process::Command;
use std::{env, io};

use bytes::BytesMut;
use metaroce::wire::Mtu;

use crate::{Pipe, REGION, Verb};

/// The environment variable that makes the program do one count's work.
const ORDER: &str = "METAROCE_COUNT";
/// The functions that are not counted, by parts of their names.
const LEFT_OUT: [&str; 4] = ["crc32fast", "memcpy", "memmove", "memset"];
/// That of a 1500-byte link.
const MTU: Mtu = Mtu::Mtu1024;
const MESSAGES: usize = 16;
const ROUND_TRIPS: usize = 2000;

/// What is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// A packet of a 1 MiB write, at its sender, with its share of the work on acks.
    Sent,
    /// The same at its receiver.
    Received,
    /// One hop of a 64-byte ping-pong: the posts, the packet and its ack, and the completion.
    Hop,
}

impl Count {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Sent, Self::Received, Self::Hop];

    /// Takes a few seconds, and needs valgrind.
    pub fn measure(self) -> io::Result<f64> {
        let packets = (MESSAGES * REGION / MTU.bytes()) as f64;
        let within = |function| instructions(self, function);
        Ok(match self {
            Self::Sent => (within("*::measured")? - within("*::responding")?) / packets,
            Self::Received => within("*::responding")? / packets,
            Self::Hop => within("*::measured")? / (2 * ROUND_TRIPS) as f64,
        })
    }

    fn work(self, pipe: &mut Pipe) {
        match self {
            Self::Sent | Self::Received => pipe.run(Verb::Write, REGION, MESSAGES),
            Self::Hop => {
                (0..ROUND_TRIPS).fold(BytesMut::zeroed(64).into(), |room, _| pipe.ping_pong(room));
            }
        }
    }
}

/// If this process was started for a count, does its work and says so.
pub fn serve() -> bool {
    let order = env::var(ORDER).ok();
    let count = Count::ALL.into_iter().find(|count| Some(format!("{count:?}")) == order);
    count
        .inspect(|count| {
            let mut pipe = Pipe::new(1, MTU, None);
            count.work(&mut pipe);
            measured(|| count.work(&mut pipe));
        })
        .is_some()
}

/// Marks the end of the warm-up.
#[inline(never)]
fn measured(call: impl FnOnce()) {
    call();
}

/// What the work of `count` takes within `function`, after the warm-up.
fn instructions(count: Count, function: &str) -> io::Result<f64> {
    let output = Command::new("valgrind")
        .args([
            "-q",
            "--tool=callgrind",
            "--callgrind-out-file=/dev/stdout",
            "--compress-strings=no",
        ])
        .arg("--zero-before=metaroce_pipe::instructions::measured")
        .arg(format!("--toggle-collect={function}"))
        .arg(env::current_exe()?)
        .env(ORDER, format!("{count:?}"))
        .output()
        .map_err(|error| io::Error::other(format!("cannot start valgrind: {error}")))?;
    match own_costs(&String::from_utf8_lossy(&output.stdout)) {
        total if total > 0 && output.status.success() => Ok(total as f64),
        _ => Err(io::Error::other(format!(
            "nothing was counted: {}",
            String::from_utf8_lossy(&output.stderr)
        ))),
    }
}

/// The sum of a callgrind profile's costs, but for those of the functions that are left out.
fn own_costs(profile: &str) -> u64 {
    let (mut lines, mut counts, mut total) = (profile.lines(), false, 0);
    while let Some(line) = lines.next() {
        if let Some(function) = line.strip_prefix("fn=") {
            counts = !LEFT_OUT.iter().any(|part| function.contains(part));
        } else if line.starts_with("calls=") {
            // The next line has the cost of the call, which counts where it is spent.
            lines.next();
        } else if counts && line.starts_with(|c: char| c.is_ascii_digit() || "+-*".contains(c)) {
            total += line.split(' ').nth(1).and_then(|cost| cost.parse().ok()).unwrap_or(0);
        }
    }
    total
}
