//! Whole operations through two engines: posts, packets, acks and completions, without sockets.

use criterion::{Criterion, Throughput};
use metaroce::wire::Mtu;
use metaroce_pipe::{DEPTH, Pipe, REGION, Verb};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("engine");
    for (name, verb, size, count, qps, lose_one_in) in [
        ("write-1m", Verb::Write, REGION, 1, 1, None),
        ("send-1m", Verb::Send, REGION, 1, 1, None),
        ("read-1m", Verb::Read, REGION, 1, 1, None),
        ("write-1m-with-loss", Verb::Write, REGION, 1, 1, Some(101)),
        ("send-64", Verb::Send, 64, 1, 1, None),
        ("fetch-add", Verb::FetchAdd, 8, 1, 1, None),
        ("write-64-batch", Verb::Write, 64, DEPTH, 1, None),
        ("write-4k-on-4000-qps", Verb::Write, 4096, 1, 4000, None),
    ] {
        group.throughput(match size {
            REGION => Throughput::Bytes(size as u64),
            _ => Throughput::Elements((count * qps) as u64),
        });
        let mut pipe = Pipe::new(qps, Mtu::Mtu4096, lose_one_in);
        group.bench_function(name, |bencher| bencher.iter(|| pipe.run(verb, size, count)));
    }
    group.finish();
    criterion.final_summary();
}
