use std::thread;

use super::*;

const BRIEF: Duration = Duration::from_micros(200);

#[test]
fn rings_before_a_sleep_end_it_and_no_later_one() {
    let sleeper = Loop::new("127.0.0.1").sockets.sleeper();
    sleeper.ring();
    sleeper.ring();
    assert!(sleeper.nap(Duration::MAX));
    assert!(!sleeper.watch(Some(BRIEF)).rung);
    sleeper.ring();
    assert!(sleeper.watch(None).rung);
    assert!(!sleeper.nap(BRIEF));
}

#[test]
fn another_thread_wakes_a_watch() {
    type Cause = (fn(&mut Loop), fn(Wake) -> bool);
    let causes: [Cause; 3] = [
        (|net| net.sockets.sleeper().ring(), |wake| wake.rung),
        (|net| net.send(1, 1, b"x"), |wake| wake.readable),
        (|net| net.hold(&net.train(1, 1, b"x")), |wake| wake.writable),
    ];
    for (cause, seen) in causes {
        let mut net = Loop::new("127.0.0.1,::1");
        let sleeper = net.sockets.sleeper();
        assert!(!seen(sleeper.watch(Some(BRIEF))));
        let waker = thread::spawn(move || {
            thread::sleep(BRIEF);
            cause(&mut net);
            net
        });
        let wake = sleeper.watch(Some(HANG));
        let _net = waker.join().unwrap();
        // One of the host's links may have changed first.
        assert!(seen(wake) || wake.link_changed && seen(sleeper.watch(Some(HANG))));
    }
}

#[test]
fn a_nap_ignores_the_sockets() {
    let mut net = Loop::new("127.0.0.1");
    net.send(0, 1, b"x");
    let start = std::time::Instant::now();
    assert!(!net.sockets.sleeper().nap(BRIEF));
    assert!(start.elapsed() >= BRIEF);
}

#[test]
fn another_thread_moves_the_end_of_a_nap() {
    let sleeper = Loop::new("127.0.0.1").sockets.sleeper();
    thread::scope(|scope| {
        let napper = scope.spawn(|| sleeper.nap(Duration::MAX));
        while !napper.is_finished() {
            assert!(sleeper.set_alarm(Duration::ZERO));
            thread::sleep(BRIEF);
        }
        assert!(!napper.join().unwrap());
    });
}
