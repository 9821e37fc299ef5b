//! `metaroce ping`.

use serde_json::{Value, json};

use crate::processes::*;

/// Patient, but done as soon as all is answered.
const OPTIONS: &str = "--count 3 --interval 1ms --timeout 60s";

#[test]
fn every_plane_of_an_idle_server_answers() {
    let server = Server::start(&format!("--planes {},{}", address(), address()));
    for planes in [String::new(), format!("--planes {},{}", address(), address())] {
        let found = json(&format!("ping {} {OPTIONS} --size 1001 --qp 5 {planes}", server.device));
        for (index, to) in server.device.split(',').enumerate() {
            let plane = &found["planes"][index];
            let keys =
                ["to", "received", "loss", "active_ports", "qp_state"].map(|key| &plane[key]);
            assert_eq!(json!(keys), json!([to, 3, 0.0, [0, 1], "no such queue pair"]));
            assert_eq!(plane["mtu"], 4096);
            assert!(plane["min_us"].as_f64() > Some(0.0) && plane["flows"].as_u64() > Some(0));
        }
    }
}

#[test]
fn the_port_may_be_left_out() {
    let server = Server::start("");
    let text = stdout(&format!("ping {} {OPTIONS}", server.device.strip_suffix(":2766").unwrap()));
    assert!(text.contains("echo 3 from") && text.contains(" 0.0% "), "{text}");
}

#[test]
fn it_does_not_answer_itself() {
    let addr = address();
    let output = run(&format!("ping {addr} --planes {addr} --count 1 --timeout 200ms --json"));
    assert_fails(&output, 1, "no answer");
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(found["planes"][0]["loss"], 1.0);
}

#[test]
fn one_silent_plane_is_a_failure() {
    let (server, nobody) = (Server::start(""), address());
    let output = run(&format!("ping {},{nobody} --count 1", server.device));
    assert_fails(&output, 1, &format!("{nobody}:2766 on plane 1"));
}

#[test]
fn bad_options_are_status_2() {
    let [a, b, c] = [(); 3].map(|()| address());
    assert_fails(&run(&format!("ping {a},{b},{c} --planes {a},{b}")), 2, "as many as");
    for options in [":0", " --count 0", " --size 9001", " --qp 16777216"] {
        assert_eq!(run(&format!("ping {a}{options}")).status.code(), Some(2), "{options}");
    }
}
