//! Spreading over unequal paths, and sharing one port.

use anyhow::Result;
use metaroce_toolkit::figures::fairness;
use metaroce_toolkit::target::Bound::{AtLeast, Under};

use super::{Lab, NO_MARKING, settled};
use crate::fabric::Topology;
use crate::traffic::{Outcome, Trial};

/// One plane with four spines, one of them at half speed.
pub(super) fn ecmp(lab: &mut Lab) -> Result<()> {
    let rate = lab.settings.rate;
    let spines = vec![rate, rate, rate, rate / 2];
    // The hosts' ports are faster than all spines together, so that only the spines limit.
    let fabric = lab.build(Topology { planes: 1, rate: rate * 8, spines, ..lab.standard() })?;
    let outcomes = lab.race(&fabric, &Trial::steady(lab.settings.phase))?;
    let gbps = lab.compare_rates("Rate", &outcomes, lab.first_phase());
    let capacity = fabric.payload_gbps(fabric.spines.iter().sum());
    lab.report.share("Of the spines' payload capacity", gbps, capacity, 85.0);
    Ok(())
}

/// Eight senders into one receiver.
pub(super) fn incast(lab: &mut Lab, ecn: bool) -> Result<()> {
    let fabric = lab.build(Topology { hosts: 9, ecn, ..lab.standard() })?;
    let phase = lab.first_phase();
    let outcomes = lab.race(&fabric, &Trial::steady(phase.end + lab.slack()))?;
    let gbps = lab.compare_rates("All senders", &outcomes, phase.clone());
    let index = lab.compare(("Fairness", "Jain's index"), &outcomes, |outcome: &Outcome| {
        let rates = outcome.transfers.iter().map(|transfer| transfer.gbps(&settled(&phase)));
        fairness(&rates.collect::<Vec<_>>())
    });
    let resent = lab.percent_resent()?;
    let (marks, report) = (lab.counter("cnp_received")?, &mut lab.report);
    // Without marks the only target is that the rate does not collapse.
    let least = if fabric.ecn { 85.0 } else { 70.0 };
    report.share("Of payload capacity", gbps, fabric.capacity(fabric.planes), least);
    if fabric.ecn {
        report.require("Marks reach the senders", marks > 0);
        report.hold("Jain's index", index, AtLeast(0.95), "");
        report.hold("Retransmitted", resent, Under(1.0), "%");
    } else {
        if ecn {
            report.skip("Marks reach the senders", NO_MARKING);
        }
        lab.compare(("Retransmitted", "%"), &outcomes[..1], |_| resent);
    }
    Ok(())
}
