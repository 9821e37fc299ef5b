//! The small version of each scenario meets the targets of the full one.

use super::Scenario;
use crate::{Report, Run};

fn small(name: &str) -> Report {
    let report = Scenario::built_in(name).unwrap().run(&Run::small(1)).unwrap();
    println!("seed 1\n{}", report.to_markdown());
    assert!(!report.targets.is_empty() && report.targets.iter().all(|target| target.met));
    assert!(report.plots.iter().all(|plot| plot.to_svg().contains("simulated")));
    report
}

fn figure(report: &Report, key: &str) -> f64 {
    report.figures[key].as_f64().unwrap()
}

#[test]
fn multiplane() {
    assert!(figure(&small("multiplane"), "one_way_gbps") < 778.0, "headers take their share");
}

#[test]
fn plane_failure_and_its_replay() {
    let report = small("plane-failure");
    assert!(figure(&report, "silent_during_gbps") < 681.0, "seven planes carry no more");
    assert_eq!(report, small("plane-failure"));
}

#[test]
fn scale_across() {
    assert!(figure(&small("scale-across"), "far_opens_ms") <= 2.0, "ten round trips");
}

#[test]
fn incast() {
    let report = small("incast");
    assert!(figure(&report, "no_hints_jain_index") < figure(&report, "hints_jain_index"));
}

#[test]
fn loss() {
    let report = small("loss");
    assert_eq!((figure(&report, "rate_gbps"), figure(&report, "rtt_us")), (800.0, 10.0));
    assert!((0.3..0.5).contains(&figure(&report, "defaults_kept_at_1pct")));
    assert!(figure(&report, "roce_kept_at_1pct") < 0.5);
    assert!(figure(&report, "roce_best_kept_at_1pct") > 0.6, "a fair baseline");
}
