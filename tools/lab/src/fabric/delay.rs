//! Delay without `netem`: a TAP device that gets each frame back some time after sending it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// The most frames that one line holds. Beyond that the TAP device drops.
const MAX_FRAMES: usize = 65_536;

/// A delay that can be changed while frames pass. Its clones are the same delay.
#[derive(Clone, Debug, Default)]
pub(super) struct Delay {
    nanos: Arc<AtomicU64>,
}

impl Delay {
    /// Frames that are already held keep their time, so later ones may overtake them.
    pub(super) fn set(&self, delay: Duration) {
        self.nanos.store(delay.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    fn get(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Ordering::Relaxed))
    }
}

/// Reflects each frame after `delay` and a random part of `jitter`, on two threads that end when
/// the interface is deleted.
pub(super) fn reflect(mut tap: File, delay: Delay, jitter: Duration) -> Result<()> {
    let mut back = tap.try_clone()?;
    let (line, frames) = sync_channel::<(Instant, Vec<u8>)>(MAX_FRAMES / 2);
    thread::spawn(move || {
        let mut frame = vec![0; 1 << 16];
        let due = || Instant::now() + delay.get() + jitter.mul_f64(fastrand::f64());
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

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_frame_is_held_for_the_delay_that_was_set_last() {
        let ((ours, tap), delay) = (UnixDatagram::pair().unwrap(), Delay::default());
        reflect(OwnedFd::from(tap).into(), delay.clone(), Duration::ZERO).unwrap();
        let (start, long) = (Instant::now(), Duration::from_millis(50));
        delay.set(long);
        ours.send(b"frame").unwrap();
        assert_eq!(ours.recv(&mut [0; 8]).unwrap(), 5);
        assert!(start.elapsed() >= long);
    }
}
