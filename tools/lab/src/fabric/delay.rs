//! Delay without `netem`: a TAP device that gets each frame back some time after sending it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// The most frames that one line holds. Beyond that the TAP device drops.
const MAX_FRAMES: usize = 65_536;

/// Reflects each frame after `delay` and a random part of `jitter`, on two threads that end when
/// the interface is deleted.
pub(super) fn reflect(mut tap: File, delay: Duration, jitter: Duration) -> Result<()> {
    let mut back = tap.try_clone()?;
    let (line, frames) = sync_channel::<(Instant, Vec<u8>)>(MAX_FRAMES / 2);
    thread::spawn(move || {
        let mut frame = vec![0; 1 << 16];
        let due = || Instant::now() + delay + jitter.mul_f64(fastrand::f64());
        while let Ok(len) = tap.read(&mut frame)
            && line.send((due(), frame[..len].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let mut waiting = BinaryHeap::<Reverse<(Instant, Vec<u8>)>>::new();
        loop {
            let next = waiting.peek().map(|Reverse((due, _))| due.duration_since(Instant::now()));
            if next == Some(Duration::ZERO) || waiting.len() == MAX_FRAMES / 2 {
                thread::sleep(next.unwrap_or_default());
                // A frame that the kernel refuses is lost, as on any link.
                let _ = waiting.pop().map(|Reverse((_, frame))| back.write(&frame));
                continue;
            }
            match frames.recv_timeout(next.unwrap_or(Duration::MAX)) {
                Ok(frame) => waiting.push(Reverse(frame)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    });
    Ok(())
}
