//! Reads, writes and atomics.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use metaroce_verbs::net::Error;
use metaroce_verbs::{Access, BytesMut, Key, Mtu, RemoteAddr};
use tokio::task::JoinSet;

use super::relayed::relayed;
use super::*;
use crate::lock::half_broken;
use crate::relay::Fate;

const SIZES: [usize; 7] = [0, 1, 16 << 10, 70_000, 1 << 20, (1 << 20) + 1, (40 << 20) + 5];

#[test]
fn reads_and_writes_of_any_size_move_the_right_bytes() {
    run(async {
        let (a, b) = connected_with(&options().max_mtu(Mtu::Mtu512)).await;
        for len in SIZES {
            let (data, mr) = (pattern(len, 1), region(b.pd(), len + 3));
            let at = mr.remote().offset(3);
            a.write(at, data.clone()).await.unwrap();
            assert!(contents(&mr)[3..] == data, "{len} bytes were written");
            assert!(a.read(at, len).await.unwrap() == data, "{len} bytes were read");
            let buffer = BytesMut::zeroed(len.min(3 << 20));
            let (place, buffer) = (buffer.as_ptr(), a.read_into(at, buffer).await.unwrap());
            assert!(buffer == data[..len.min(3 << 20)] && (len == 0 || buffer.as_ptr() == place));
        }
    });
}

#[test]
fn atomics_from_many_tasks_each_happen_once() {
    run(async {
        let (a, b) = connected().await;
        let mr = region(b.pd(), 8);
        let at = mr.remote();
        let add = |a: Connection| async move { a.fetch_add(at, 1).await.unwrap() };
        let mut found = JoinSet::from_iter((0..1000).map(|_| add(a.clone()))).join_all().await;
        found.sort_unstable();
        assert!(found.into_iter().eq(0..1000));
        assert_eq!(a.compare_swap(at, 1, 5).await, Ok(1000));
        assert_eq!(a.compare_swap(at, 1000, 7).await, Ok(1000));
        assert_eq!(contents(&mr), 7_u64.to_ne_bytes());
    });
}

#[test]
fn a_bad_request_of_any_kind_and_size_fails_alone() {
    run(async {
        let (a, b) = connected().await;
        let (data, stale) = (pattern(3 << 20, 1), region(b.pd(), 3 << 20).remote());
        let (source, target) = (b.pd().reg_bytes(data.clone()).unwrap(), region(b.pd(), 3 << 20));
        let (counter, end) = (region(b.pd(), 8), target.remote().offset(3 << 20));
        let no_rights = b.pd().reg_mr(BytesMut::zeroed(3 << 20), Access::empty()).unwrap();
        let unknown = RemoteAddr { addr: 0, rkey: Key(0) };
        let mut adds = 0..;
        for bad in [stale, end, no_rights.remote(), unknown] {
            for len in [8, 100_000, 3 << 20] {
                let part = data.slice(..len);
                let outcomes = tokio::join!(
                    a.write(target.remote(), part.clone()),
                    a.write(bad, part.clone()),
                    a.read(bad, len),
                    a.read(source.remote(), len),
                    a.fetch_add(bad, 1),
                    a.write(target.remote(), part.clone()),
                    a.fetch_add(counter.remote(), 1),
                );
                let (refused, count) = (Error::Refused, adds.next().unwrap());
                let (write, read) = (Err(refused.clone()), Err(refused.clone()));
                assert!(
                    outcomes == (Ok(()), write, read, Ok(part), Err(refused), Ok(()), Ok(count))
                );
            }
        }
        assert_eq!(a.write(source.remote(), "x").await, Err(Error::Refused));
        assert_eq!(a.fetch_add(target.remote().offset(4), 1).await, Err(Error::Misaligned));
        assert_eq!(a.read(source.remote(), 1 << 62).await, Err(Error::TooLarge(1 << 62)));
        assert!(contents(&target) == data && contents(&no_rights).iter().all(|&byte| byte == 0));
        assert_eq!(b.pd().context().stats().pinned_ranges, 0);
        assert_eq!(b.pd().context().get_async_event(Default::default()), None);
    });
}

#[test]
fn a_region_that_goes_or_fails_half_way_fails_only_its_read() {
    run(async {
        // Only the first packet of the response gets through, until the region has gone.
        let (gone, mut first) = (Arc::new(AtomicBool::new(false)), true);
        let is_gone = Arc::clone(&gone);
        let judge = move |datagram: &[u8]| {
            let passes =
                datagram.len() < 4096 || std::mem::take(&mut first) || is_gone.load(Relaxed);
            if passes { Fate::Pass } else { Fate::Lose }
        };
        let (a, b, _relay) = relayed(judge).await;
        let mr = b.pd().reg_bytes(vec![0; 3 << 20]).unwrap();
        let mut read = pin!(a.read(mr.remote(), mr.len()));
        assert!(is_pending(read.as_mut()));
        eventually("the read was under way", || a.stats().unwrap().counters.bytes_received > 0);
        drop(mr);
        gone.store(true, Relaxed);
        assert_eq!(read.await.map(drop), Err(Error::Refused));

        let mr = b.pd().reg_memory(0, half_broken(false), Access::all()).unwrap();
        assert_eq!(a.read(mr.remote(), 8192).await, Err(Error::Refused));
        assert_eq!(a.write(mr.remote(), vec![0; 8192]).await, Err(Error::Refused));
        assert_eq!(a.fetch_add(mr.remote().offset(4096), 1).await, Err(Error::Refused));
        assert_eq!(a.read(mr.remote(), 4096).await.unwrap(), vec![7; 4096]);
    });
}

#[test]
fn small_requests_and_messages_pass_a_large_read_and_a_large_write() {
    run(async {
        let (a, b) = connected().await;
        let (large, small) = (region(b.pd(), 4 << 20), region(b.pd(), 200_000));
        // The lease keeps the large ones under way for as long as the test needs.
        let lease = large.try_lease(..).unwrap();
        let mut read = pin!(a.read(large.remote(), 4 << 20));
        let mut write = pin!(a.write(large.remote(), vec![0; 4 << 20]));
        assert!(is_pending(read.as_mut()) && is_pending(write.as_mut()));
        for len in [4096, 200_000] {
            a.write(small.remote(), pattern(len, 1)).await.unwrap();
            assert!(a.read(small.remote(), len).await.unwrap() == pattern(len, 1));
            a.send(pattern(len, 2)).await.unwrap();
            assert!(b.recv().await.unwrap() == Some(pattern(len, 2)));
        }
        drop(lease);
        tokio::try_join!(read, write).unwrap();
    });
}

#[test]
fn cancelled_writes_do_not_pile_up() {
    run(async {
        let ((a, b), data) = (connected().await, pattern(100_000, 1));
        let mr = region(b.pd(), data.len());
        let lease = mr.try_lease(..).unwrap();
        let copies =
            Vec::from_iter((0..200).map(|_| metaroce_verbs::Bytes::copy_from_slice(&data)));
        for copy in &copies {
            let write = tokio::task::coop::unconstrained(a.write(mr.remote(), copy.clone()));
            assert!(is_pending(pin!(write)));
        }
        assert_eq!(copies.iter().filter(|copy| !copy.is_unique()).count(), 32);
        drop(lease);
        a.close().await.unwrap();
        assert!(contents(&mr) == data);
    });
}
