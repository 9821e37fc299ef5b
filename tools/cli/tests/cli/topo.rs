//! `metaroce topo`.

use std::process::Output;

use serde_json::Value;

use crate::metaroce;

fn topo(args: &str) -> Output {
    metaroce().arg("topo").args(args.split_whitespace()).output().unwrap()
}

fn json(args: &str) -> Value {
    serde_json::from_slice(&topo(&format!("{args} --json")).stdout).unwrap()
}

#[test]
fn sizes_and_prices_a_fabric() {
    let fabric = "--design rail-only --nodes 128 --gpus-per-node 256 --radix 64";
    let plain = json(fabric);
    assert_eq!(["tiers", "switches", "transceivers"].map(|key| &plain[key]), [2, 1536, 131_072]);
    assert!(plain["cost"].is_null() && plain["watts"].is_null());

    let units = "--switch-cost 1000 --transceiver-cost 10 --link-cost 0.5 --switch-watts 500";
    let priced = json(&format!("{fabric} {units}"));
    assert_eq!(priced["cost"], 1_536_000.0 + 1_310_720.0 + 32_768.0);
    assert_eq!(priced["watts"], 768_000.0);
}

#[test]
fn a_port_that_is_broken_out_has_one_module() {
    // 64 GPUs fill one switch of 8 ports.
    let fabric = "--nodes 64 --radix 8 --breakout 8 --transceiver-cost 1 --transceiver-watts 1";
    for (twin, transceivers, modules) in [("", 128.0, 72.0), ("--twin-port", 96.0, 68.0)] {
        let found = json(&format!("{fabric} {twin}"));
        let found =
            ["transceivers", "modules", "cost", "watts"].map(|key| found[key].as_f64().unwrap());
        assert_eq!(found, [transceivers, modules, modules, modules]);
    }
}

#[test]
fn the_manual_shows_what_it_prints() {
    let manual = include_str!("../../../../docs/topologies.md");
    let examples: Vec<_> = manual.split("$ metaroce topo").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let example = example.split("```").next().unwrap().replace("\\\n", "");
        let (args, shown) = example.split_once('\n').unwrap();
        assert_eq!(String::from_utf8(topo(args).stdout).unwrap(), shown);
    }
}

#[test]
fn what_cannot_be_built_is_bad_usage() {
    for (args, cause) in [
        ("--nodes 65537 --radix 64", "reach 65536"),
        ("--nodes 4294967295 --gpus-per-node 4294967295 --radix 64", "number of nodes"),
        ("--nodes -1 --radix 64", "--nodes"),
        ("--nodes 8 --radix 64 --breakout 3", "1, 2, 4 or 8"),
        ("--nodes 8 --radix 64 --design rails", "rail-only"),
        ("--nodes 8 --radix 64 --switch-cost NaN", "from 0 to"),
        ("--nodes 8 --radix 64 --switch-watts -5", "from 0 to"),
    ] {
        let output = topo(args);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{args}");
        assert!(output.stdout.is_empty() && message.contains(cause), "{args}: {message}");
    }
}
