//! Calls that go on while their callers do something else.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use metaroce_collectives::{Cause, Communicator, Error, Op, Options, Request};

use crate::relay::relayed_job;
use crate::{assert_blames, job};

const LONG: usize = 1 << 20;

/// Only a waker ends its sleep.
fn block_on<R>(future: impl Future<Output = R>) -> R {
    struct Signal(mpsc::Sender<()>);

    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }

    let ((signal, woken), mut future) = (mpsc::channel(), pin!(future));
    let waker = Waker::from(Arc::new(Signal(signal)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}

#[test]
fn calls_progress_while_their_caller_makes_no_call() {
    let all_done = Barrier::new(3);
    job(3, &Options::default(), |communicator| {
        let start = |value| communicator.start(Request::all_reduce(vec![value; LONG], Op::Sum));
        let handles = [1, 2, 3].map(start);
        let is_away = communicator.rank() == 0;
        is_away.then(|| all_done.wait());
        for (handle, sum) in handles.into_iter().zip([3, 6, 9]).rev() {
            assert!(handle.wait().unwrap() == vec![sum; LONG]);
        }
        (!is_away).then(|| all_done.wait());
    });
}

#[test]
fn a_handle_can_be_awaited() {
    job(2, &Options::default(), |communicator| {
        for len in [1, LONG] {
            let handle = communicator.start(Request::all_reduce(vec![1.5_f32; len], Op::Sum));
            assert!(block_on(handle).unwrap() == vec![3.0; len]);
        }
    });
}

#[test]
fn a_wait_that_times_out_leaves_the_call_running() {
    let has_waited = Barrier::new(2);
    job(2, &Options::default(), |communicator| {
        let is_late = communicator.rank() == 1;
        is_late.then(|| has_waited.wait());
        let handle = communicator.start(Request::all_reduce([1], Op::Sum));
        if !is_late {
            assert!(!handle.wait_timeout(Duration::from_millis(30)) && !handle.is_finished());
            has_waited.wait();
        }
        assert!(handle.wait_timeout(Duration::MAX) && handle.is_finished());
        assert_eq!(handle.wait().unwrap(), [2]);
    });
}

#[test]
fn a_call_has_a_timeout_of_its_own() {
    let gave_up = Barrier::new(2);
    job(2, &Options::default(), |communicator| {
        if communicator.rank() == 0 {
            let outcome =
                communicator.run(Request::barrier().with_timeout(Duration::from_millis(50)));
            assert_blames(outcome, 1, |cause| matches!(cause, Cause::Late(_)));
        }
        gave_up.wait();
    });
}

#[test]
fn an_abort_fails_its_group_on_all_ranks_and_no_other_group() {
    job(3, &Options::default(), |mut world| {
        let mut group = world.subgroup(&[0, 1, 2]).unwrap();
        group.barrier().unwrap();
        // Without rank 2 the call cannot end, but the others send all that they can.
        if world.rank() < 2 {
            let handle = group.start(Request::all_to_all_in_place(vec![7_i64; 3 * LONG]));
            (world.rank() == 1).then(|| handle.abort());
            assert_blames(handle.wait().map(drop), 1, |cause| *cause == Cause::Aborted);
        }
        world.barrier().unwrap();
        assert_blames(group.barrier(), 1, |cause| *cause == Cause::Aborted);
        let mut data = vec![1; LONG];
        world.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data == vec![3; LONG]);
    });
}

#[test]
fn an_aborted_send_never_arrives_as_other_data() {
    job(2, &Options::default(), |world| {
        for round in 0..20 {
            let group = world.subgroup(&[0, 1]).unwrap();
            if world.rank() == 0 {
                let handle = group.start(Request::send(vec![7_u8; LONG], 1, 0));
                thread::sleep(Duration::from_micros(50) * round);
                handle.abort();
            } else if let Ok(received) = group.run(Request::receive(vec![0_u8; LONG], Some(0), 0)) {
                assert!(received.buffer == vec![7; LONG]);
            }
            world.run(Request::barrier()).unwrap();
        }
    });
}

#[test]
fn a_dropped_handle_still_does_its_part() {
    job(2, &Options::default(), |mut communicator| {
        let handle = communicator.start(Request::all_reduce(vec![1; LONG], Op::Sum));
        match communicator.rank() {
            0 => drop(handle),
            _ => assert!(handle.wait().unwrap() == vec![2; LONG]),
        }
        communicator.barrier().unwrap();
    });
}

#[test]
fn dropping_a_communicator_ends_its_calls_and_waits_for_no_timeout() {
    let mut options = Options::default();
    options.timeout = Duration::MAX;
    let mut ranks = Communicator::loopback(2, &options).unwrap();
    let handle = ranks[0].start(Request::all_reduce(vec![1; LONG], Op::Sum));
    drop(ranks.remove(0));
    assert_blames(handle.wait().map(drop), 0, |cause| *cause == Cause::Aborted);
    assert_eq!(ranks[0].all_reduce(&mut vec![1; LONG], Op::Sum).unwrap_err().rank(), Some(0));
}

#[test]
fn threads_share_a_communicator() {
    job(2, &Options::default(), |communicator| {
        crate::in_parallel(0..4, |tag| {
            for round in 0..50 {
                let other = 1 - communicator.rank();
                communicator.send(&[tag as i32, round], other, tag).unwrap();
                let mut room = [0; 2];
                assert_eq!(
                    communicator.receive(&mut room, Some(other), tag).unwrap().buffer,
                    [tag as i32, round]
                );
            }
        });
    });
}

#[test]
fn checking_a_bad_request_leaves_the_communicator_usable() {
    job(2, &Options::default(), |mut communicator| {
        let gather = || Request::all_gather([1], [0; 2]);
        let errors = [
            communicator.check(&mut Request::all_reduce([1.0_f32], Op::Xor)),
            communicator.check(&mut Request::all_reduce([true], Op::Average)),
            communicator.check(&mut Request::reduce([1], Op::Sum, 2)),
            communicator.check(&mut Request::barrier().with_counts([0, 0])),
            communicator.check(&mut gather().with_counts([2])),
            communicator.check(&mut gather().with_counts([2, 0])),
            communicator.check(&mut gather().with_counts([usize::MAX; 2])),
            communicator.check(&mut gather().with_splits([1, 1], [1, 1])),
            communicator
                .check(&mut Request::all_to_all([1; 2], [0; 2]).with_splits([1, 1], [2, 0])),
            communicator.check(&mut Request::gather([1], [0; 3], communicator.rank())),
            communicator.send(&[1], communicator.rank(), 0),
            communicator.send(&[1], 2, 0),
            communicator.subgroup(&[0, 1, 1]).map(drop),
            communicator.subgroup(&[0, 1, 2]).map(drop),
            communicator.subgroup(&[]).map(drop),
        ];
        for (nth, outcome) in errors.into_iter().enumerate() {
            assert!(matches!(outcome, Err(Error::Usage(_))), "{nth}: {outcome:?}");
        }
        communicator.check(&mut gather()).unwrap();
        communicator.barrier().unwrap();
    });
}

#[test]
fn run_for_returns_a_call_that_has_ended_or_else_one_that_goes_on() {
    let has_returned = Barrier::new(2);
    job(2, &Options::default(), |communicator| {
        let run_for = |limit| communicator.run_for(Request::all_reduce([1], Op::Sum), limit);
        assert!(run_for(Duration::MAX).is_finished());
        let early = (communicator.rank() == 0).then(|| run_for(Duration::from_millis(5)));
        assert!(!early.as_ref().is_some_and(|handle| handle.is_finished()));
        has_returned.wait();
        assert_eq!(early.unwrap_or_else(|| run_for(Duration::MAX)).wait().unwrap(), [2]);
    });
}

#[test]
fn a_handle_that_is_kept_does_not_put_off_the_last_message_of_its_rank() {
    let (is_cut, has_left) = (AtomicBool::new(false), AtomicBool::new(false));
    // After the link is made, the first large packet is lost, and all once rank 0 has gone.
    let passes = |[from, _]: [u8; 2], len| {
        from != 0 || !(has_left.load(SeqCst) || len > 800 && is_cut.swap(false, SeqCst))
    };
    relayed_job(&[0, 1], &Options::default(), passes, |communicator| {
        if communicator.rank() == 1 {
            assert_eq!(communicator.receive(&mut [0_u8; 900], Some(0), 1).unwrap().len, 900);
            return;
        }
        let _kept = communicator.start(Request::receive([0_u8], None, 2));
        is_cut.store(true, SeqCst);
        communicator.send(&[7_u8; 900], 1, 1).unwrap();
        drop(communicator);
        has_left.store(true, SeqCst);
    });
}
