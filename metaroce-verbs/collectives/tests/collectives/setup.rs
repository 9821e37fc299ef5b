//! Jobs that have trouble meeting.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use metaroce_collectives::{Communicator, Error, Launch, Op, Options, Store};

use crate::relay::InMemory;
use crate::{in_parallel, launch};

/// The error of each process, given its rank and its idea of the size.
fn errors(host: u8, processes: &[(usize, usize)], timeout: Duration) -> Vec<Error> {
    let (place, mut options) = (launch(host, 0), Options::default());
    options.setup_timeout = timeout;
    in_parallel(processes, |&(rank, size)| {
        Communicator::join(&Launch::new(rank, size, &place.host, place.port), &options).unwrap_err()
    })
}

#[test]
fn ranks_that_never_arrive_are_named() {
    for error in errors(2, &[(0, 5), (1, 5), (3, 5)], Duration::from_secs(3)) {
        assert!(error.to_string().starts_with("rank 2 and rank 4 did not arrive"), "{error}");
    }
}

#[test]
fn a_missing_rank_0_is_named() {
    assert_eq!(errors(3, &[(1, 2)], Duration::from_millis(200))[0].rank(), Some(0));
}

#[test]
fn a_wrong_size_and_a_double_rank_are_named() {
    for error in errors(4, &[(0, 3), (1, 3), (2, 4)], Duration::from_secs(60)) {
        assert_eq!(error.rank(), Some(2), "{error}");
    }
    for error in errors(5, &[(0, 3), (1, 3), (1, 3)], Duration::from_secs(60)) {
        let expected = "rank 1 failed the set-up: two processes claim to be that rank";
        assert_eq!(error.to_string(), expected);
    }
}

#[test]
fn a_device_that_cannot_open_fails_all_ranks() {
    let place = launch(6, 3);
    in_parallel(0..3, |rank| {
        let mut options = Options::default();
        if rank == 2 {
            options.device.port_gbps = 0;
        }
        let error =
            Communicator::join(&Launch::new(rank, place.size, &place.host, place.port), &options)
                .unwrap_err();
        assert_eq!(error.rank(), Some(2), "{error}");
    });
}

#[test]
fn a_busy_port_is_explained() {
    let place = launch(7, 2);
    let _other = TcpListener::bind((&*place.host, place.port)).unwrap();
    let error = Communicator::join(&place, &Options::default()).unwrap_err();
    assert!(error.to_string().contains("METAROCE_MASTER_PORT"), "{error}");
}

#[test]
fn strangers_do_not_disturb_the_meeting() {
    let place = launch(8, 2);
    in_parallel(0..2, |rank| {
        let stranger = |words: &[u8]| loop {
            if let Ok(mut stream) = TcpStream::connect((&*place.host, place.port)) {
                stream.write_all(words).unwrap();
                return stream;
            }
            thread::sleep(Duration::from_millis(10));
        };
        let words: [&[u8]; 4] = [b"", b"GET / HTTP/1.0\r\n\r\n", b"\x02\0\0\0hi", b"\x09\0\0\0"];
        let _strangers = (rank == 1).then(|| words.map(stranger));
        let launch = Launch::new(rank, place.size, &place.host, place.port);
        Communicator::join(&launch, &Options::default()).unwrap().barrier().unwrap();
    });
}

#[test]
fn a_rank_of_another_job_is_refused_and_the_right_one_is_still_awaited() {
    let place = launch(9, 2);
    let join = |rank, job: &str| {
        let mut launch = Launch::new(rank, 2, &place.host, place.port);
        launch.job = Some(job.to_owned());
        Communicator::join(&launch, &Options::default())?.barrier()
    };
    thread::scope(|scope| {
        let first = scope.spawn(|| join(0, "apples"));
        let error = join(1, "pears").unwrap_err().to_string();
        assert!(error.contains(r#"job "pears", but reached rank 0 of job "apples""#), "{error}");
        join(1, "apples").and(first.join().unwrap()).unwrap();
    });
}

#[test]
fn a_store_serves_one_job_after_another() {
    let (store, mut hurried) = (InMemory::default(), Options::default());
    hurried.setup_timeout = Duration::from_millis(100);
    let error = Communicator::join_through(&store, 0, 3, &hurried).unwrap_err();
    assert!(error.to_string().starts_with("rank 1 and rank 2 did not arrive"), "{error}");
    // Each rank in turn comes last, and so lets the others find what the job before has left.
    for last in 0..3 {
        in_parallel(0..3, |rank| {
            thread::sleep(Duration::from_millis(50) * u32::from(rank == last));
            let mut communicator =
                Communicator::join_through(&store, rank, 3, &Options::default()).unwrap();
            let mut data = [last as i32];
            communicator.all_reduce(&mut data, Op::Sum).unwrap();
            assert_eq!(data, [3 * last as i32]);
        });
    }
    let join = |(rank, size)| Communicator::join_through(&store, rank, size, &Options::default());
    for outcome in in_parallel([(0, 2), (1, 3)], join) {
        assert_eq!(outcome.unwrap_err().rank(), Some(1));
    }
}

#[test]
fn a_rank_with_no_planes_takes_the_address_that_leads_to_the_host_of_its_store() {
    struct OnIpv6(InMemory);

    impl Store for OnIpv6 {
        fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> {
            self.0.set(key, value)
        }
        fn get(&self, key: &str) -> std::io::Result<Option<Vec<u8>>> {
            self.0.get(key)
        }
        fn host(&self) -> Option<String> {
            Some("::1".to_owned())
        }
    }

    let alone = Communicator::join_through(&OnIpv6(InMemory::default()), 0, 1, &Options::default());
    assert_eq!(alone.unwrap().context().config().planes[0].addr.to_string(), "::1");
}
