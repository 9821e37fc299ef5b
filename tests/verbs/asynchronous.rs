//! Awaiting and cancelling under tokio. One thread runs both sides, so a call that blocked would hang.

use std::future::poll_fn;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_core::Stream;
use metaroce_verbs::{
    Access, BytesMut, CqFd, Event, Profile, RecvWr, SendWr, WcStatus, connect, connect_async,
    listen_async,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::time::timeout;

use crate::relay::{Fate, relayed};
use crate::support::*;

#[tokio::test]
async fn tasks_connect_and_exchange_messages() {
    let listener = listen_async("127.0.0.1:0", &options()).await.unwrap();
    let addr = listener.local_addr();
    let server = tokio::spawn(async move {
        let b = listener.accept_async().await.unwrap();
        for id in 0..100 {
            b.qp.post_recv(room(id, 5000)).unwrap();
            let request = b.cq.next().await.ok().unwrap();
            b.qp.post_send(SendWr::send(id, request.sg_list).unsignaled()).unwrap();
        }
        b
    });
    let client = tokio::spawn(async move {
        let a = connect_async(addr, &options()).await.unwrap();
        for id in 0..100 {
            a.qp.post_recv(room(id, 5000)).unwrap();
            a.qp.post_send(SendWr::send(id, pattern(5000, id)).unsignaled()).unwrap();
            assert!(a.cq.next().await.data() == Some(&pattern(5000, id)));
        }
        a
    });
    timeout(PATIENCE, async { tokio::try_join!(server, client) }).await.unwrap().unwrap();
}

#[tokio::test]
async fn cancelled_waits_lose_no_completion() {
    let (a, b) = pair();
    assert!(timeout(Duration::from_millis(5), b.cq.next()).await.is_err());
    let exchange = async {
        for id in 0..200 {
            b.qp.post_recv(room(id, 1)).unwrap();
            a.qp.post_send(SendWr::send(id, b"x").unsignaled()).unwrap();
            let wc = loop {
                tokio::select! {
                    wc = b.cq.next() => break wc,
                    () = tokio::task::yield_now() => {}
                }
            };
            assert_eq!(wc.wr_id, id);
        }
    };
    timeout(PATIENCE, exchange).await.unwrap();
}

#[tokio::test]
async fn a_cancelled_accept_loses_no_client() {
    let (listener, options) = (listener(&options()), options());
    let restless = async {
        loop {
            tokio::select! {
                accepted = listener.accept_async() => break accepted.unwrap(),
                () = tokio::task::yield_now() => {}
            }
        }
    };
    let connecting = async { connect_async(listener.local_addr(), &options).await.unwrap() };
    let (b, a) = tokio::join!(restless, connecting);
    transfer(&a.qp, &b.qp, 100);
}

#[tokio::test]
async fn an_event_wakes_its_task() {
    let (a, b) = pair();
    let context = b.context().clone();
    let event = tokio::spawn(async move { context.next_async_event().await });
    tokio::task::yield_now().await;
    b.qp.post_recv(room(1, 4)).unwrap();
    a.qp.post_send(SendWr::send(2, vec![0; 100])).unwrap();
    let fatal = Event::QpFatal { qp_num: b.qp.qp_num(), status: WcStatus::LocLenErr };
    assert_eq!(timeout(PATIENCE, event).await.unwrap().unwrap(), fatal);
}

#[tokio::test]
async fn blocking_calls_work_inside_a_runtime() {
    let (listener, options) = (listener(&options()), options().context(&device()));
    let addr = listener.local_addr();
    // More reads and writes than tokio lets a task make without yielding.
    let accept_all = move || (0..50).map(|_| listener.accept().unwrap()).collect::<Vec<_>>();
    let (servers, clients) =
        both(accept_all, || [(); 50].map(|()| connect(addr, &options).unwrap()));
    transfer(&clients[49].qp, &servers[49].qp, 100);
}

#[tokio::test]
async fn awaiting_a_queue_that_is_never_empty_lets_other_tasks_run() {
    let qp = new_qp(&device().alloc_pd());
    qp.modify_to_err().unwrap();
    let other = tokio::spawn(async {});
    for id in 0..1000 {
        qp.post_recv(room(id, 0)).unwrap();
        assert_eq!(qp.recv_cq().next().await.wr_id, id);
    }
    assert!(other.is_finished());
}

#[tokio::test]
async fn a_queue_is_a_stream() {
    let (a, mut b) = pair();
    for id in 0..200 {
        b.qp.post_recv(room(id, 1)).unwrap();
        a.qp.post_send(SendWr::send(id, b"x").unsignaled()).unwrap();
        let next = poll_fn(|context| Pin::new(&mut b.cq).poll_next(context));
        assert_eq!(timeout(PATIENCE, next).await.unwrap().unwrap().wr_id, id);
    }
}

#[test]
fn the_descriptor_of_a_queue_is_readable_only_when_there_is_something_to_poll() {
    let (a, b) = pair();
    let mut fd = CqFd::new(&b.cq).unwrap();
    let is_readable = |fd: &CqFd, wait: Duration| {
        let wait = PollTimeout::try_from(wait).unwrap();
        poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], wait).unwrap() == 1
    };
    for id in 0..200 {
        assert!(fd.poll().is_none() && !is_readable(&fd, Duration::ZERO));
        b.qp.post_recv(room(id, 1)).unwrap();
        a.qp.post_send(SendWr::send(id, b"x").unsignaled()).unwrap();
        assert!(is_readable(&fd, PATIENCE));
        assert_eq!(fd.poll().unwrap().wr_id, id);
    }
}

#[test]
fn a_task_that_drops_a_device_leaves_the_lingering_to_another_thread() {
    let mut profile = Profile::local();
    profile.limits.linger = Duration::from_secs(3);
    let (a, b) = pair_with(&options().profile(profile));
    transfer(&a.qp, &b.qp, 8);
    let addr = (b.context().config().planes[0].addr, b.context().udp_port());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        drop((b, a));
        UdpSocket::bind(addr).expect_err("the drop waited for the device to close");
    });
    drop(runtime);
    UdpSocket::bind(addr).expect("the runtime did not wait for the device to close");
}

#[tokio::test]
async fn an_awaited_lease_follows_other_leases_and_posted_work() {
    let (a, b) = pair();
    let mr = region(&b.pd, 8);
    b.qp.post_recv(RecvWr::new(1, mr.sge(..4))).unwrap();
    let other = mr.try_lease(4..).unwrap();
    let mut lease = pin!(mr.lease_async(..));
    assert!(is_pending(lease.as_mut()));
    perform(&a.qp, SendWr::send(2, b"ping"));
    assert!(is_pending(lease.as_mut()));
    let (lease, ()) = tokio::join!(timeout(PATIENCE, lease), async { drop(other) });
    assert_eq!(&lease.unwrap().unwrap()[..4], b"ping");
}

#[tokio::test]
async fn readers_share_a_lease_with_each_other_and_with_peers_while_writes_wait() {
    let ((a, b), data) = (pair(), pattern(20_000, 1));
    let mr = b.pd.reg_mr(BytesMut::from(&*data), Access::all()).unwrap();
    let (first, second) = (mr.share(5000..15_000).await.unwrap(), mr.share(6000..7000).await);
    let read = perform(&a.qp, SendWr::read(1, BytesMut::zeroed(data.len()), mr.remote()));
    assert!(read.data() == Some(&data) && contents(&mr) == data && mr.try_lease(..).is_err());

    a.qp.post_send(SendWr::write(2, b"new", mr.remote().offset(6000))).unwrap();
    eventually("the write was refused", || a.qp.stats().counters.brnr_bits_received > 0);
    drop(first);
    assert_eq!(**second.as_ref().unwrap(), data[6000..7000]);
    drop(second);
    success(&a.cq);
    assert_eq!(&mr.dereg_mr().unwrap()[6000..6003], b"new");
}

#[tokio::test]
async fn a_retiring_region_finishes_its_reads_and_refuses_new_ones() {
    let open = Arc::new(AtomicBool::new(false));
    let is_open = Arc::clone(&open);
    let (a, b, _relay) = relayed(Profile::local(), move |datagram| {
        let held = datagram.len() > 1000 && !is_open.load(Ordering::Relaxed);
        if held { Fate::Lose } else { Fate::Pass }
    });
    let data = pattern(50_000, 1);
    let mr = b.pd().reg_bytes(data.clone()).unwrap();
    says(mr.write(0, b"x").unwrap_err(), "permission denied");
    let remote = mr.remote();
    a.post_send(SendWr::read(1, BytesMut::zeroed(data.len()), remote)).unwrap();
    eventually("the read was under way", || b.stats().counters.packets_sent > 0);

    let mut retiring = pin!(mr.retire());
    assert!(is_pending(retiring.as_mut()) && !data.is_unique());
    let [late, theirs] = [a.pd(), b.pd()].map(new_qp);
    wire(&late, &theirs);
    late.post_send(SendWr::read(2, BytesMut::zeroed(8), remote)).unwrap();
    assert_eq!(next(late.send_cq()).status, WcStatus::RemAccessErr);

    open.store(true, Ordering::Relaxed);
    timeout(PATIENCE, retiring).await.unwrap();
    assert!(success(a.send_cq()).data() == Some(&data) && data.is_unique());
}
