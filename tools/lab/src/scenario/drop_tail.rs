//! One link that marks nothing and drops when its queue is full: alone, in crowds and beside TCP.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use metaroce_toolkit::figures::fairness;
use metaroce_toolkit::target::Bound::{AtLeast, AtMost, Under};

use super::{Lab, settled};
use crate::fabric::{Fabric, Fault, Topology};
use crate::traffic::{Event, Outcome, Rival, SERVER, Tcp, Transport, Trial};

const KIB: u32 = 1 << 10;
/// The share of a link that each of two rivals must get.
const FAIR: f64 = 30.0;
/// The percentage of the links' capacity that a transfer must keep in spite of lost acks or jitter.
const UNDISTURBED: f64 = 80.0;

fn link(lab: &Lab, queue_kib: u32) -> Topology {
    Topology { planes: 1, mtu: 1500, ecn: false, queue: Some(queue_kib * KIB), ..lab.standard() }
}

/// Plays each of the `cases`, or with `--check` only the first.
fn each<T>(lab: &mut Lab, cases: &[T], play: impl Fn(&mut Lab, &T) -> Result<()>) -> Result<()> {
    let count = if lab.settings.check { 1 } else { cases.len() };
    cases[..count].iter().try_for_each(|case| play(lab, case))
}

/// The length of `count` phases, or with `--check` of one.
fn phases(lab: &Lab, count: u32) -> Duration {
    lab.settings.phase * if lab.settings.check { 1 } else { count }
}

fn line_gbps(fabric: &Fabric) -> f64 {
    f64::from(fabric.rate) / 1e3
}

fn settled_gbps(outcome: &Outcome, trial: &Trial) -> f64 {
    outcome.gbps(&settled(&(Duration::ZERO..trial.duration)))
}

/// Runs `trial` over TCP alone, if peers are to be measured.
fn over_tcp(lab: &Lab, fabric: &Fabric, trial: &Trial, tcp: Tcp) -> Result<Option<Outcome>> {
    let trial = Trial { tcp, ..trial.clone() };
    lab.settings.peers.then(|| trial.run(fabric, Transport::Tcp)).transpose()
}

/// Runs `trial` while a Cubic flow that started `ahead` of it goes on, and returns that one's rate too.
fn join_cubic(
    lab: &mut Lab,
    fabric: &Fabric,
    trial: &Trial,
    ahead: Duration,
) -> Result<(Outcome, f64)> {
    let rival = Rival::start(fabric, 0, ahead + trial.duration)?;
    thread::sleep(ahead);
    let outcome = lab.run(fabric, trial)?;
    Ok((outcome, rival.finish()?[0].gbps(&settled(&(ahead..ahead + trial.duration)))))
}

pub(super) fn beside_cubic(lab: &mut Lab) -> Result<()> {
    each(lab, &[(128, 1, 2), (32, 1, 2), (1024, 1, 5), (128, 64, 2)], |lab, &(kib, qps, count)| {
        let fabric = lab.build(link(lab, kib))?;
        let trial = Trial {
            qps: (qps > 1).then_some(qps),
            small: qps > 1,
            ..Trial::steady(phases(lab, count))
        };
        let (ours, theirs) = join_cubic(lab, &fabric, &trial, lab.settings.phase / 6)?;
        for (who, gbps) in [("metaroce", settled_gbps(&ours, &trial)), ("Cubic", theirs)] {
            let what = format!("{qps} QP, {kib} KiB of queue: {who}'s share");
            lab.report.share(&what, gbps, line_gbps(&fabric), FAIR);
        }
        Ok(())
    })
}

/// A latecomer behind a quarter of a second of queue.
pub(super) fn deep_queue(lab: &mut Lab) -> Result<()> {
    let fabric = lab.build(link(lab, 30 * lab.settings.rate))?;
    let (trial, rtt_ms) = (Trial::steady(phases(lab, 4)), 30.0 * f64::from(KIB) * 8.0 / 1e3);
    let ahead = if lab.settings.check { lab.settings.phase / 2 } else { phases(lab, 5) };
    let (ours, _) = join_cubic(lab, &fabric, &trial, ahead)?;
    lab.report.share("Share of the link", settled_gbps(&ours, &trial), line_gbps(&fabric), 20.0);
    let what = "Longest gap between completions";
    lab.report.hold(what, ours.max_stall_ms(), AtMost(3.0 * rtt_ms), " ms");
    Ok(())
}

/// Sixteen senders into one receiver.
pub(super) fn incast(lab: &mut Lab) -> Result<()> {
    each(lab, &[1500, 9000], |lab, &mtu| {
        let fabric = lab.build(Topology { hosts: 17, mtu, ..link(lab, 128) })?;
        let trial = Trial { small: true, ..Trial::steady(phases(lab, 3)) };
        let ours = lab.run(&fabric, &trial)?;
        let after_ours = fabric.traffic_to(SERVER)?;
        let window = settled(&(Duration::ZERO..trial.duration));
        let rates = Vec::from_iter(ours.transfers.iter().map(|it| it.gbps(&window)));
        lab.report.hold(&format!("MTU {mtu}: Jain's index"), fairness(&rates), AtLeast(0.9), "");
        if over_tcp(lab, &fabric, &trial, Tcp::Cubic)?.is_some() {
            let percent =
                |(sent, dropped): (u64, u64)| 100.0 * dropped as f64 / (sent + dropped) as f64;
            let all = fabric.traffic_to(SERVER)?;
            let (ours, theirs) =
                (percent(after_ours), percent((all.0 - after_ours.0, all.1 - after_ours.1)));
            let what = format!("MTU {mtu}: dropped, against twice Cubic's share");
            lab.report.hold(&what, ours, AtMost(2.0 * theirs), "%");
        }
        Ok(())
    })
}

pub(super) fn many_queue_pairs(lab: &mut Lab) -> Result<()> {
    let fabric = lab.build(link(lab, 128))?;
    let qps = if lab.settings.check { 100 } else { 500 };
    lab.run(&fabric, &Trial { qps: Some(qps), small: true, ..Trial::steady(phases(lab, 2)) })?;
    let resent = lab.percent_resent()?;
    lab.report.hold("Retransmitted", resent, Under(5.0), "%");
    Ok(())
}

fn long_link(lab: &Lab, rtt_ms: u64) -> Topology {
    Topology { delay: Some(Duration::from_millis(rtt_ms / 2)), ..link(lab, 1024) }
}

/// The first seconds on a long path.
pub(super) fn long_start(lab: &mut Lab) -> Result<()> {
    each(lab, &[50, 150, 300], |lab, &rtt| {
        let (fabric, trial) = (lab.build(long_link(lab, rtt))?, Trial::steady(phases(lab, 5) / 3));
        let (ours, all) = (lab.run(&fabric, &trial)?, Duration::ZERO..trial.duration);
        if let Some(theirs) = over_tcp(lab, &fabric, &trial, Tcp::Cubic)? {
            let what = format!("{rtt} ms round trip: of Cubic's rate");
            lab.report.share(&what, ours.gbps(&all), theirs.gbps(&all), 85.0);
        }
        Ok(())
    })
}

/// Random loss on a long path.
pub(super) fn long_loss(lab: &mut Lab) -> Result<()> {
    let fabric = lab.build(long_link(lab, 50))?;
    let schedule = vec![(Duration::ZERO, Event::Everywhere(Fault::Loss(1.0)))];
    let trial = Trial { schedule, ..Trial::steady(phases(lab, 3)) };
    let ours = settled_gbps(&lab.run(&fabric, &trial)?, &trial);
    if let Some(theirs) = over_tcp(lab, &fabric, &trial, Tcp::Bbr)? {
        lab.report.share("Of BBR's rate", ours, settled_gbps(&theirs, &trial), 90.0);
    }
    Ok(())
}

/// Four planes that share the link's rate, and lose 30% of what goes back to the sender.
pub(super) fn ack_loss(lab: &mut Lab) -> Result<()> {
    let fabric =
        lab.build(Topology { planes: 4, rate: lab.settings.rate / 4, ..link(lab, 128) })?;
    let lose = |plane| {
        (Duration::ZERO, Event::Plane { plane, host: Some(SERVER + 1), fault: Fault::Loss(30.0) })
    };
    let trial = Trial { schedule: (0..4).map(lose).collect(), ..Trial::steady(phases(lab, 2)) };
    let gbps = settled_gbps(&lab.run(&fabric, &trial)?, &trial);
    lab.report.share("Of payload capacity", gbps, fabric.capacity(4), UNDISTURBED);
    Ok(())
}

/// Up to 2 ms of random delay each way, which reorders packets.
pub(super) fn jitter(lab: &mut Lab) -> Result<()> {
    let fabric =
        lab.build(Topology { jitter: Some(Duration::from_millis(2)), ..long_link(lab, 2) })?;
    let trial = Trial::steady(phases(lab, 2));
    let gbps = settled_gbps(&lab.run(&fabric, &trial)?, &trial);
    lab.report.share("Of payload capacity", gbps, fabric.capacity(1), UNDISTURBED);
    Ok(())
}
