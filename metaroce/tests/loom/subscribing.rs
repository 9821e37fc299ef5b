//! The hand-offs beneath the async layer: a subscriber that only the standby thread calls, a wait
//! whose registration the caller keeps, and work done in steps.

use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};

use crate::rig::{Rig, model};
use crate::sync::Monitor;

/// Takes completions as a connection does: with a lock of its own held around the device's.
struct Subscriber {
    rig: Weak<Rig>,
    taken: Monitor<Vec<u64>>,
}

impl Subscriber {
    fn start(rig: &Arc<Rig>) -> Arc<Self> {
        let subscriber = Arc::new(Self { rig: Arc::downgrade(rig), taken: Monitor::default() });
        let waker = Waker::from(Arc::clone(&subscriber));
        rig.driver.with_waiters(|waiters| {
            waiters.subscribe(rig.signal(), Some(waker));
            waiters.call_subscriber(rig.signal());
        });
        subscriber
    }

    fn expect(&self, ids: &[u64]) {
        self.taken.wait_until(|taken| taken == ids);
    }
}

impl Wake for Subscriber {
    fn wake(self: Arc<Self>) {
        let rig = self.rig.upgrade().unwrap();
        self.taken.change(|taken| {
            rig.driver.with(|engine, _| {
                taken.extend(std::iter::from_fn(|| rig.take()(engine)));
                engine.arm_cq(rig.cq);
            });
        });
    }
}

#[test]
fn a_subscriber_gets_what_arrives_before_and_after_it_starts() {
    model(|rig| {
        rig.deliver(0);
        let subscriber = Subscriber::start(rig);
        rig.deliver(1);
        subscriber.expect(&[0, 1]);
    });
}

#[test]
fn a_subscriber_is_called_while_another_caller_drives() {
    model(|rig| {
        let subscriber = Subscriber::start(rig);
        rig.deliver(0);
        rig.drive();
        subscriber.expect(&[0]);
    });
}

#[test]
fn a_caller_may_complete_work_while_it_holds_the_lock_of_the_subscriber() {
    model(|rig| {
        let subscriber = Subscriber::start(rig);
        subscriber.taken.quietly(|_| rig.flush());
        subscriber.expect(&[0, 1]);
    });
}

struct Flag(Monitor<bool>);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.change(|raised| *raised = true);
    }
}

#[test]
fn a_suspended_wait_is_woken() {
    model(|rig| {
        let flag = Arc::new(Flag(Monitor::default()));
        let (waker, mut ticket) = (Waker::from(Arc::clone(&flag)), None);
        rig.deliver(0);
        loop {
            let mut waiter = rig.driver.resume(rig.signal(), ticket);
            if let Poll::Ready(id) = waiter.poll(&waker, rig.take()) {
                return assert_eq!(id, 0);
            }
            ticket = waiter.suspend();
            flag.0.wait_until(std::mem::take);
        }
    });
}

#[test]
fn a_completion_between_two_steps_wakes_its_waiter() {
    model(|rig| {
        let waiting = rig.spawn(Rig::wait);
        rig.deliver(0);
        let mut steps = 0..1;
        rig.driver.in_steps(|_| steps.next().is_none().then_some(()));
        assert_eq!(waiting.join().unwrap(), 0);
    });
}
