//! `metaroce collective`, with ranks as threads and as processes.

use std::net::TcpListener;

use serde_json::Value;

use crate::processes::{Background, address, assert_fails, json, run, with_args};

fn results(arguments: &str) -> Vec<Value> {
    let report = json(&format!("collective {arguments}"));
    assert_eq!(report["verified"], true);
    report["results"].as_array().unwrap().clone()
}

#[test]
fn each_collective_is_swept_and_checked() {
    for (arguments, bus_factor) in [
        ("all-reduce --type bf16 --op product", 1.6),
        ("reduce-scatter --type f16 --op min", 0.8),
        ("all-gather --type i64", 0.8),
        ("broadcast --root 3", 1.0),
        ("all-to-all --type f64", 0.8),
        ("reduce --root 2 --type i8 --op max", 1.0),
        ("gather --root 4 --type i16", 0.8),
        ("scatter --root 1", 0.8),
    ] {
        let rows = results(&format!("{arguments} --ranks 5 -b 6 -e 1MiB -f 200 -n 2 --verify"));
        assert_eq!(rows.len(), 3);
        for row in rows {
            let number = |key: &str| row[key].as_f64().unwrap();
            assert!(
                (number("algbw") * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-9
            );
            assert!((number("busbw") / number("algbw") - bus_factor).abs() < 1e-9);
            assert_eq!((&row["iters"], &row["checked"]), (&2.into(), &5.into()));
        }
    }
    assert_eq!(results("barrier --ranks 3 --duration 20ms")[0]["algorithm"], "doubling");
}

#[test]
fn averages_bits_and_truth_values_are_checked() {
    for (data_type, ops) in [
        ("bf16", "avg"),
        ("f64", "average"),
        ("i32", "average and or xor"),
        ("u8", "max average and"),
        ("bool", "sum min xor"),
    ] {
        for op in ops.split(' ') {
            let rows = results(&format!("--type {data_type} --op {op} --ranks 5 --size 4KiB -n 1"));
            assert_eq!((&rows[0]["checked"], &rows[0]["wrong"]), (&3.into(), &0.into()));
        }
    }
    assert_fails(&run("collective --type f32 --op xor"), 2, "f32 has no reduction");
}

#[test]
fn bad_arguments_are_status_2() {
    for arguments in ["all-scatter", "--ranks 0", "-b 2 -e 1", "broadcast --ranks 2 --root 2"] {
        let output = run(&format!("collective {arguments}"));
        assert_eq!(output.status.code(), Some(2), "{arguments}");
    }
}

#[test]
fn a_killed_rank_is_named_by_all_others() {
    let host = address();
    let port = TcpListener::bind((&*host, 0)).unwrap().local_addr().unwrap().port();
    let start = |rank: usize| {
        let mut command = with_args("collective --size 1MiB --duration 10min");
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4");
        Background::start(command.env("MASTER_ADDR", &host).env("MASTER_PORT", port.to_string()))
    };
    let mut ranks: Vec<_> = (0..4).map(start).collect();
    assert_eq!(ranks[0].line_after("all-reduce (sum) of f32 on "), "4 ranks");
    ranks[2].await_load();
    drop(ranks.remove(2));
    for output in ranks.into_iter().map(Background::finish) {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(errors.lines().last(), Some("metaroce: rank 2 died or cannot be reached"));
        assert_eq!(output.status.code(), Some(1));
    }
}
