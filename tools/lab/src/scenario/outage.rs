//! Planes that fail, or are taken out of use, and come back.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use metaroce_toolkit::target::Bound::AtMost;

use super::Lab;
use crate::fabric::{Fabric, Fault};
use crate::plot;
use crate::report::Kind;
use crate::traffic::{Event, Outcome, SERVER, Trial};

const MAX_GAP_MS: f64 = 50.0;
const MAX_RETURN: Duration = Duration::from_secs(1);
/// More than probes could add up to.
const DATA_BYTES: u64 = 64 << 10;

/// Timers so long that a process which the scheduler holds up is not taken for a lost packet.
const PATIENT_TIMERS: &str = r#"
[profile.local.recovery]
min_rto = "2s"
max_rto = "2s"
eager = false
"#;

/// One plane's time out of use, as it really was.
struct Outage {
    plane: usize,
    during: Range<Duration>,
    healed: Duration,
}

/// A trial that takes `planes` out of use one after another, with `event(plane, out)`.
fn in_turn(
    planes: &[usize],
    out: Duration,
    rest: Duration,
    event: impl Fn(usize, bool) -> Event,
) -> Trial {
    let mut trial = Trial::steady(rest);
    for &plane in planes {
        trial.schedule.push((trial.duration, event(plane, true)));
        trial.schedule.push((trial.duration + out, event(plane, false)));
        trial.duration += out + rest;
    }
    trial
}

fn outages(planes: &[usize], outcome: &Outcome) -> Vec<Outage> {
    let outage = |(&plane, events): (_, &[Range<Duration>])| Outage {
        plane,
        during: events[0].end..events[1].start,
        healed: events[1].end,
    };
    planes.iter().zip(outcome.events.chunks(2)).map(outage).collect()
}

/// Breaks or heals a plane. A cable is pulled at the receiver on even planes, else at the sender.
fn strike(fault: Fault) -> impl Fn(usize, bool) -> Event {
    move |plane, out| Event::Plane {
        plane,
        host: (fault == Fault::Down).then_some(plane % 2),
        fault: if out { fault } else { Fault::Healed },
    }
}

pub(super) fn each_plane(lab: &mut Lab, fault: Fault) -> Result<()> {
    let (fabric, half) = (lab.build(lab.standard())?, lab.settings.phase / 2);
    let planes: Vec<_> = (0..fabric.planes).collect();
    let rest = if lab.settings.check { half } else { half.max(MAX_RETURN * 5 / 4) };
    survive(lab, &fabric, &planes, in_turn(&planes, half, rest, strike(fault))).map(drop)
}

/// The plane that set-up used goes silent once. This is the one that is plotted.
pub(super) fn first_plane(lab: &mut Lab) -> Result<()> {
    let (fabric, phase) = (lab.build(lab.standard())?, lab.settings.phase);
    let outcomes = survive(lab, &fabric, &[0], in_turn(&[0], phase, phase, strike(Fault::Silent)))?;
    let title = format!("One connection on four {} Mbit/s planes, one of which fails", fabric.rate);
    let (outage, capacity) = (phase..phase * 2, fabric.capacity(fabric.planes));
    lab.report.plot = Some(plot::outage(&title, &outcomes, phase * 3, outage, capacity));
    Ok(())
}

fn survive(
    lab: &mut Lab,
    fabric: &Fabric,
    planes: &[usize],
    mut trial: Trial,
) -> Result<Vec<Outcome>> {
    trial.duration += lab.slack();
    let outcomes = lab.race(fabric, &trial)?;
    judge_gap(lab, &outcomes);
    let worst = lab.compare(("In the worst outage", "Gbit/s"), &outcomes, |outcome| {
        let rates = outages(planes, outcome).into_iter().map(|outage| outcome.gbps(&outage.during));
        rates.fold(f64::INFINITY, f64::min)
    });
    lab.report.share(
        "Of the other planes' capacity",
        worst,
        fabric.capacity(fabric.planes - 1),
        90.0,
    );
    judge_return(lab, fabric, &outcomes[0], &outages(planes, &outcomes[0]));
    Ok(outcomes)
}

/// The link that set-up used goes down and up, again and again.
pub(super) fn flap(lab: &mut Lab) -> Result<()> {
    let (fabric, phase) = (lab.build(lab.standard())?, lab.settings.phase);
    let (flaps, step) = if lab.settings.check { (3, phase / 4) } else { (8, phase / 12) };
    let planes = vec![0; flaps];
    let mut trial = in_turn(&planes, step, step, strike(Fault::Down));
    let flapping = step..trial.duration - step;
    trial.duration += lab.slack().max(MAX_RETURN * 5 / 4);
    let outcomes = lab.race(&fabric, &trial)?;
    judge_gap(lab, &outcomes);
    lab.compare_rates("While it flaps", &outcomes, flapping);
    judge_return(lab, &fabric, &outcomes[0], &outages(&planes, &outcomes[0])[flaps - 1..]);
    Ok(())
}

/// The operator drains plane 0 at the receiver, and then plane 1 at the sender.
pub(super) fn drain(lab: &mut Lab) -> Result<()> {
    let (fabric, phase) = (lab.build(lab.standard())?, lab.settings.phase);
    let planes = [0, 1];
    let event = |plane, drained| Event::Drain { plane, host: SERVER + plane, drained };
    let mut trial = in_turn(&planes, phase.max(lab.slack()), phase / 2, event);
    trial.duration += lab.slack();
    if lab.settings.check {
        trial.profiles = (0..fabric.hosts).map(|host| (host, PATIENT_TIMERS.into())).collect();
    }
    let outcome = lab.run(&fabric, &trial)?;
    let outages = outages(&planes, &outcome);
    let empties = |Outage { plane, during, .. }: &Outage| {
        let last_quarter = during.end - (during.end - during.start) / 4..during.end;
        outcome.arrivals.bytes(*plane, &last_quarter) < DATA_BYTES
    };
    lab.report.require("A drained plane carries no data", outages.iter().all(empties));
    let retransmits = lab.counter("retransmits")?;
    lab.report.judge(Kind::Correctness, "Retransmissions", retransmits, 0, retransmits == 0);
    judge_return(lab, &fabric, &outcome, &outages);
    Ok(())
}

fn judge_gap(lab: &mut Lab, outcomes: &[Outcome]) {
    let what = "Longest gap between completions";
    let gap = lab.compare((what, "ms"), outcomes, Outcome::max_stall_ms);
    lab.report.hold(what, gap, AtMost(MAX_GAP_MS), " ms");
}

fn judge_return(
    lab: &mut Lab,
    fabric: &Fabric,
    Outcome { arrivals, .. }: &Outcome,
    outages: &[Outage],
) {
    let used = |o: &Outage| arrivals.bytes(o.plane, &(o.healed..Duration::MAX)) >= DATA_BYTES;
    lab.report.require("A healed plane is used again", outages.iter().all(used));
    let times = outages.iter().map(|o| arrivals.time_to_use(o.plane, o.healed, fabric.rate));
    let slowest = times.collect::<Option<Vec<_>>>().and_then(|times| times.into_iter().max());
    lab.report.judge(
        Kind::Rate,
        "Time until it is half full",
        slowest.map_or("never".into(), |time| format!("{} ms", time.as_millis())),
        format!("at most {} ms", MAX_RETURN.as_millis()),
        slowest.is_some_and(|time| time <= MAX_RETURN),
    );
}
