//! The application's code and its large copies stay out from under the device's lock.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use metaroce_verbs::congestion::{Controller, Controls, Signals};
use metaroce_verbs::{
    Access, Bytes, BytesMut, Context, Error, Memory, QpInitAttr, SendWr, VerbError, WcStatus,
};

use crate::support::*;

/// Says, as it is dropped, whether another thread could use the device meanwhile.
#[derive(Debug)]
struct Probe(Context, Sender<bool>);

impl Probe {
    fn new(context: &Context) -> (Self, Verdict) {
        let (sender, verdict) = channel();
        (Self(context.clone(), sender), Verdict(verdict))
    }

    fn buffer(context: &Context) -> (Bytes, Verdict) {
        let (probe, verdict) = Self::new(context);
        (Bytes::from_owner(probe), verdict)
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let (context, (done, is_done)) = (self.0.clone(), channel());
        thread::spawn(move || done.send(context.stats().regions));
        let _ = self.1.send(is_done.recv_timeout(PATIENCE / 3).is_ok());
    }
}

impl AsRef<[u8]> for Probe {
    fn as_ref(&self) -> &[u8] {
        b"probe"
    }
}

impl Memory for Probe {
    fn size(&self) -> usize {
        8
    }

    fn read(&self, _offset: usize, _out: &mut [u8]) {}

    fn write(&mut self, _offset: usize, _bytes: &[u8]) {}
}

impl Controller for Probe {
    fn evaluate(&mut self, _signals: &Signals<'_>, _controls: &mut Controls<'_>) {}
}

struct Verdict(Receiver<bool>);

impl Verdict {
    #[track_caller]
    fn expect_unlocked(self) {
        assert_eq!(self.0.recv_timeout(PATIENCE), Ok(true), "it was dropped under the lock");
    }
}

#[test]
fn the_buffer_of_an_unsignaled_request_is_dropped_outside_the_lock() {
    let (a, b) = pair();
    let (buffer, verdict) = Probe::buffer(a.context());
    b.qp.post_recv(room(1, 8)).unwrap();
    a.qp.post_send(SendWr::send(2, buffer).unsignaled()).unwrap();
    verdict.expect_unlocked();
}

#[test]
fn the_work_of_a_reset_or_dropped_queue_pair_is_dropped_outside_the_lock() {
    for reset in [true, false] {
        let (a, _b) = pair();
        let (buffer, verdict) = Probe::buffer(a.context());
        a.qp.post_send(SendWr::send(1, buffer)).unwrap();
        if reset {
            a.qp.modify_to_reset().unwrap()
        } else {
            drop(a.qp)
        }
        verdict.expect_unlocked();
    }
}

#[test]
fn completions_that_overflow_or_go_with_their_queue_are_dropped_outside_the_lock() {
    let context = device();
    let cq = context.create_cq(1).unwrap();
    let qp = context.alloc_pd().create_qp(&QpInitAttr::new(&cq, &cq)).unwrap();
    qp.modify_to_err().unwrap();
    let flush = || {
        let (buffer, verdict) = Probe::buffer(&context);
        qp.post_send(SendWr::send(1, buffer)).unwrap();
        verdict
    };
    let (purged, overflowed) = (flush(), flush());
    overflowed.expect_unlocked();
    cq.purge(qp.qp_num(), qp.tag());
    purged.expect_unlocked();
    let queued = flush();
    drop((qp, cq));
    queued.expect_unlocked();
}

#[test]
fn refused_and_replaced_memory_is_dropped_outside_the_lock() {
    let pd = device().alloc_pd();
    let [(refused, first), (replaced, second)] = [(); 2].map(|()| Probe::new(pd.context()));
    pd.reg_memory(u64::MAX, Box::new(refused), Access::all()).unwrap_err();
    first.expect_unlocked();
    let mut mr = pd.reg_memory(0, Box::new(replaced), Access::all()).unwrap();
    mr.replace(region(&pd, 8)).unwrap();
    second.expect_unlocked();
}

#[test]
fn controllers_are_dropped_outside_the_lock() {
    let (a, _b) = pair();
    let [(replaced, first), (last, second)] = [(); 2].map(|()| Probe::new(a.context()));
    a.qp.set_controller(replaced).unwrap();
    a.qp.set_controller(last).unwrap();
    first.expect_unlocked();
    drop(a.qp);
    second.expect_unlocked();
}

/// Tells a closure the offset and length of each access, which that may fail.
struct Spy<F>(usize, F);

impl<F> std::fmt::Debug for Spy<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Spy")
    }
}

impl<F: Fn(usize, usize) -> io::Result<()> + Send + 'static> Memory for Spy<F> {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self, offset: usize, out: &mut [u8]) {
        self.try_read(offset, out).unwrap();
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.try_write(offset, bytes).unwrap();
    }

    fn try_read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.1(offset, out.len()).map(|()| out.fill(7))
    }

    fn try_write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.1(offset, bytes.len())
    }
}

#[test]
fn no_call_into_memory_copies_more_than_a_packet() {
    const LEN: usize = 100_000;
    let ((a, b), calls) = (pair(), Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&calls);
    let spy = Spy(LEN + 5, move |_, len| {
        log.lock().unwrap().push(len);
        Ok(())
    });
    let mr = b.pd.reg_memory(0, Box::new(spy), Access::all()).unwrap();
    let mut bytes = vec![0; LEN];
    mr.read(5, &mut bytes).unwrap();
    mr.write(5, &bytes).unwrap();
    assert_eq!((bytes, calls.lock().unwrap().iter().sum()), (vec![7; LEN], 2 * LEN));
    perform(&a.qp, SendWr::write(1, vec![0; LEN], mr.remote()));
    perform(&a.qp, SendWr::read(2, vec![0; LEN], mr.remote()));
    assert_eq!(calls.lock().unwrap().iter().max(), Some(&4096));
}

#[test]
fn others_use_the_device_during_a_long_copy_and_get_no_lease_on_its_range() {
    let (context, data) = (device(), pattern(32 << 20, 1));
    let mr = region(&context.alloc_pd(), data.len());
    // Only a thread that has the lock between two steps can find the range in use.
    let is_mid_copy = || matches!(mr.try_lease(..1), Err(Error::Verb(VerbError::Busy)));
    thread::scope(|scope| {
        let looking = scope.spawn(|| eventually("the copy let another thread in", is_mid_copy));
        while !looking.is_finished() {
            assert!(matches!(mr.write(0, &data), Ok(()) | Err(Error::Verb(VerbError::Leased))));
        }
    });
    assert!(contents(&mr) == data);
    assert_eq!(context.stats().pinned_ranges, 0);
}

/// Two pages, of which the second fails by an error or by a panic.
pub(crate) fn half_broken(panics: bool) -> Box<dyn Memory> {
    Box::new(Spy(8192, move |offset, len| match offset + len > 4096 {
        true if panics => panic!("this memory is meant to panic"),
        true => Err(io::ErrorKind::StaleNetworkFileHandle.into()),
        false => Ok(()),
    }))
}

#[test]
fn memory_that_fails_or_panics_fails_only_the_request_that_needed_it() {
    use WcStatus::{LocProtErr, RemAccessErr, RemOpErr};
    for panics in [false, true] {
        let pds = [device().alloc_pd(), device().alloc_pd()];
        let [ours, theirs] =
            pds.each_ref().map(|pd| pd.reg_memory(0, half_broken(panics), Access::all()).unwrap());
        let (broken, sound) = (theirs.remote(), region(&pds[1], 8192));
        let outcome = |wr| {
            let [a, b] = pds.each_ref().map(new_qp);
            wire(&a, &b);
            a.post_send(wr).unwrap();
            next(a.send_cq())
        };
        for (wr, status) in [
            (SendWr::read(0, BytesMut::zeroed(8192), broken), RemAccessErr),
            (SendWr::write(1, vec![0; 8192], broken), RemOpErr),
            (SendWr::fetch_add(2, broken.offset(4096), 1), RemOpErr),
            (SendWr::write(3, ours.sge(..), sound.remote()), LocProtErr),
            (SendWr::read(4, ours.sge(..), sound.remote()), LocProtErr),
        ] {
            let wc = outcome(wr);
            assert_eq!(wc.status, status, "request {}", wc.wr_id);
        }
        let good_half = outcome(SendWr::read(5, BytesMut::zeroed(4096), broken));
        assert_eq!(good_half.data(), Some(&[7; 4096][..]));
        let cause = if panics { "other error" } else { "stale network file handle" };
        says(ours.read(0, &mut [0; 8192]).unwrap_err(), cause);
    }
}
