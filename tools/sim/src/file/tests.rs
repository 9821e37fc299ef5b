use serde_json::Value;

use super::parse;
use crate::Run;

const FABRIC: &str = "[topology]\nnodes = 8\nradix = 4\n";
const PAIR: &str = "[[traffic]]\npattern = 'pair'\nfrom = 0\nto = 7\nsize = '4MiB'\n";

fn simulate(text: &str, seed: u64) -> Value {
    serde_json::to_value(parse("test", text).unwrap().run("test", &Run::new(seed)).unwrap())
        .unwrap()
}

fn number(report: &Value, pointer: &str) -> f64 {
    report.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer}: {report}"))
}

#[test]
fn every_pattern_finishes_on_both_transports() {
    let patterns = [
        ("'pair'\nfrom = 0\nto = 7", 1),
        ("'incast'", 7),
        ("'permutation'", 8),
        ("'all-to-all'", 56),
    ];
    for transport in ["", "transport = 'rocev2'\nqps = 2\nturn = 4\n[switch]\npfc = true\n"] {
        for (pattern, connections) in patterns {
            let traffic =
                format!("[[traffic]]\npattern = {pattern}\nsize = 100001\nmessage = '64K'");
            let report = simulate(&format!("{transport}{FABRIC}{traffic}"), 1);
            assert_eq!(report["traffic"][0]["finished"], connections, "{report}");
            let bytes = number(&report, "/traffic/0/gbps")
                * number(&report, "/traffic/0/slowest_us")
                * 125.0;
            assert!((bytes - f64::from(connections) * 100_001.0).abs() < 1.0, "{report}");
        }
    }
}

#[test]
fn a_seed_replays_exactly_and_another_differs() {
    let text = format!(
        "seeds = 2\n{FABRIC}planes = 2\n[switch]\nloss = 0.01\n\
         [[traffic]]\npattern = 'permutation'\nsize = '2MiB'\n\
         [[fault]]\nat = '10us'\nplane = 1\nstate = 'lossy'\nloss = 0.2"
    );
    assert_eq!(simulate(&text, 7), simulate(&text, 7));
    assert_ne!(simulate(&text, 7)["traffic"], simulate(&text, 8)["traffic"]);
}

#[test]
fn a_transfer_goes_round_a_dead_switch_and_gives_up_on_a_dead_host() {
    let fault = |part| format!("{FABRIC}{PAIR}[[fault]]\nat = '20us'\n{part}\nstate = 'silent'");
    let report = simulate(&fault("switch = 4"), 1);
    assert_eq!(report["traffic"][0]["finished"], 1, "{report}");
    assert!(number(&report, "/network/lost") > 0.0);
    let report = simulate(&fault("host = 7"), 1);
    assert_eq!(report["traffic"][0]["failed"], 1, "{report}");
    assert!(report["traffic"][0]["slowest_us"].is_null());
}

#[test]
fn traffic_without_a_size_runs_from_its_start_to_the_end() {
    let endless = PAIR.replace("size = '4MiB'", "start = '0.5ms'");
    let report = simulate(&format!("duration = '1ms'\n{FABRIC}gbps = 100\n{endless}"), 1);
    assert!((90.0..97.3).contains(&number(&report, "/traffic/0/gbps")), "{report}");
    assert_eq!(number(&report, "/plots/0/series/0/points/48/1"), 0.0);
}

#[test]
fn connections_between_sites_get_the_long_distance_profile() {
    // The ports are no faster than the long link, so nothing is lost and any timeout is needless.
    let sites = "[topology]\nnodes = 8\nsites = 2\ngbps = 100\nlong_delay = '5ms'\n";
    let report = simulate(&format!("{sites}{PAIR}"), 1);
    assert!(number(&report, "/traffic/0/slowest_us") > 10_000.0);
    assert_eq!(report["traffic"][0]["timeouts"], 0, "the other profile would not wait so long");
}

#[test]
fn a_collective_runs_on_rails() {
    let text = "[topology]\ndesign = 'rail-only'\nnodes = 4\ngpus_per_node = 2\n\
                [collective]\nop = 'all-to-all'\nsize = '8MiB'\nplacement = 'random'";
    // A quarter of the ranks are in the same node, so the bus bandwidth can pass the port's rate.
    assert!((200.0..470.0).contains(&number(&simulate(text, 1), "/collective/bus_gbps")));
}

#[test]
fn the_examples_of_the_manual_are_valid() {
    let manual = include_str!("../../../../docs/simulator.md");
    let examples = manual.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
    let examples = examples.chain([include_str!("../../scenarios/1024-hosts.toml")]);
    let plans: Vec<_> = examples.map(|text| parse("example", text).unwrap()).collect();
    assert!(!plans.is_empty());
}

#[test]
fn each_flaw_is_named() {
    let whole = format!("{FABRIC}{PAIR}");
    let fault = "'4MiB'\n[[fault]]\nat = '1ms'\nstate = 'down'\n";
    for (from, to, message) in [
        ("radix", "raidx", "test:3: at `raidx = 4`: unknown key `raidx`; did you mean `radix`?"),
        ("'pair'", "'pear'", "unknown value `pear`; did you mean `pair`?"),
        ("[[traffic]]", "[traffic]", "each in double brackets"),
        ("nodes = 8\n", "", "missing key `nodes`"),
        ("[topology]", "version = 2\nnew = 1\n[topology]", "reads scenarios up to version 1"),
        ("[topology]", "qps = 4\n[topology]", "only RoCEv2 takes `qps`"),
        ("[topology]", "turn = 4\n[topology]", "only RoCEv2 takes `turn`"),
        ("[topology]", "duration = '1h'\n[topology]", "a time of up to 10s"),
        ("nodes = 8", "nodes = -8", "a whole number from 1"),
        ("nodes = 8", "nodes = '8'", "without quotes"),
        ("nodes = 8", "nodes =\u{a0}8", "use plain spaces"),
        ("'pair'", "“pair”", "use straight quotes"),
        ("[topology]", "```toml\n[topology]", "remove this Markdown fence"),
        ("nodes = 8", "nodes = 1", "nobody to send to"),
        ("nodes = 8", "nodes = 17", "test:1: at `[topology]`: a tree needs 17 endpoints"),
        ("8\nradix = 4", "20000", "20000 hosts; up to 16384"),
        ("radix = 4", "long_gbps = 10", "needs `sites = 2`"),
        ("radix = 4", "[switch]\nloss = 5", "a number from 0 to 1"),
        ("radix = 4", "[switch]\nmark_all = 9", "above the 9 of `mark_all`"),
        ("to = 7", "to = 8", "test:4: at `[[traffic]]`: there is no host 8"),
        ("to = 7", "to = 0", "the same host"),
        ("'pair'", "'permutation'", "remove `from`"),
        ("'4MiB'", "'4MB'", "a size such as"),
        ("'4MiB'", "'1TiB'\nmessage = 1", "packets; up to 1073741824"),
        ("size = '4MiB'", "", "it never ends"),
        ("'4MiB'", &format!("{fault}plane = 1"), "there is no plane 1"),
        ("'4MiB'", &format!("{fault}host = 1\nloss = 0.5"), "go together"),
        ("'4MiB'", fault, "a fault names"),
        (PAIR, "", "nothing is sent"),
        (&whole, "", "missing key `topology`"),
        (
            &whole,
            "[topology]\nnodes = 999\n[[traffic]]\npattern = 'all-to-all'\nsize = 1",
            "997002 queue",
        ),
    ] {
        let error = parse("test", &whole.replacen(from, to, 1)).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
