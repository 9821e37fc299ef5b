//! One rank's part in the measurement.

use std::time::{Duration, Instant};

use metaroce_collectives::schedule::Collective;
use metaroce_collectives::{Communicator, Op};

use super::Args;
use super::report::{Report, Row};
use super::value::Value;
use super::workload::Workload;
use crate::outcome::{Failure, Outcome};
use crate::units::micros;

/// The checked calls that fill windows and buffer pools before the clock starts.
const WARM_UP: u64 = 2;

pub(super) fn run<T: Value>(communicator: &mut Communicator, args: &Args) -> Outcome {
    let mut report = Report::start(args, communicator, T::TYPE)?;
    for size in args.sizes() {
        let unit = match args.collective() {
            Collective::AllToAll | Collective::Gather { .. } | Collective::Scatter { .. } => {
                communicator.size()
            }
            _ => 1,
        };
        let len = size.div_ceil(unit * size_of::<T>()).saturating_mul(unit);
        let workload = Workload::<T>::new(communicator, args.collective(), args.op(), len)?;
        report.add(Trial { communicator, workload, tally: Tally::default() }.run(args, len)?)?;
    }
    report.finish(communicator)
}

#[derive(Default)]
struct Tally {
    calls: u64,
    time: Duration,
    longest: Duration,
    checked: u64,
    wrong: usize,
}

/// The calls at one size.
struct Trial<'a, T> {
    communicator: &'a mut Communicator,
    workload: Workload<T>,
    tally: Tally,
}

impl<T: Value> Trial<'_, T> {
    fn run(mut self, args: &Args, len: usize) -> Result<Row, Failure> {
        (0..WARM_UP).try_for_each(|_| self.call(true).map(drop))?;
        self.communicator.barrier()?;
        match args.duration {
            Some(duration) => self.time_for(duration, args.verify)?,
            None => self.time(args.iters, args.verify)?,
        }
        self.call(true)?;

        let (algorithm, ranks) = (self.communicator.last_algorithm(), self.communicator.size());
        let Tally { calls, time, longest, checked, wrong } = self.tally;
        let (mut sums, mut longest) = ([micros(time), wrong as f64], [micros(longest)]);
        self.communicator.all_reduce(&mut sums, Op::Sum)?;
        self.communicator.all_reduce(&mut longest, Op::Max)?;
        let (bytes, time_us) = (len * size_of::<T>(), sums[0] / ranks as f64 / calls as f64);
        let algbw = if time_us > 0.0 { bytes as f64 / time_us / 1e3 } else { 0.0 };
        Ok(Row {
            bytes,
            elements: len,
            algorithm: algorithm.to_string(),
            iters: calls,
            time_us,
            max_us: longest[0],
            algbw,
            busbw: algbw * args.collective().bus_factor(ranks),
            checked,
            wrong: sums[1] as u64,
        })
    }

    /// Makes one call, and says how long it took. Filling and checking are not counted.
    fn call(&mut self, check: bool) -> Result<Duration, Failure> {
        if check {
            self.workload.fill();
        }
        let start = Instant::now();
        self.workload.call(self.communicator)?;
        let time = start.elapsed();
        if check {
            self.tally.checked += 1;
            self.tally.wrong += self.workload.wrong();
        }
        Ok(time)
    }

    fn time(&mut self, calls: u64, check: bool) -> Outcome {
        for _ in 0..calls {
            let time = self.call(check)?;
            self.tally.calls += 1;
            self.tally.time += time;
            self.tally.longest = self.tally.longest.max(time);
        }
        Ok(())
    }

    /// Clocks differ, so between batches the ranks agree on the time, and so on the next batch.
    fn time_for(&mut self, duration: Duration, check: bool) -> Outcome {
        let (start, mut batch) = (Instant::now(), 1);
        loop {
            self.time(batch, check)?;
            let mut spent = [start.elapsed().div_duration_f64(duration)];
            self.communicator.all_reduce(&mut spent, Op::Max)?;
            if spent[0] >= 1.0 {
                return Ok(());
            }
            // A twentieth of the run at most, which bounds the overrun if a fault slows it.
            let fitting = self.tally.calls as f64 / spent[0] * (1.0 - spent[0]).min(0.05);
            batch = (fitting as u64).clamp(1, 2 * batch);
        }
    }
}
