//! Finds stragglers whose GPUs were throttled while they were late.

use crate::analysis::rules::Rules;
use crate::analysis::slowness::problems::{Extent, Gain, LateCause, Problem, Slow};
use crate::graph::Graph;
use crate::model::setup::{GpuHealth, Throttling};
use crate::model::{Interval, Job, Rank, Time};
use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq)]
pub struct Throttled {
    pub ranks: BTreeSet<Rank>,
    /// The straggler's, if all its ranks are throttled.
    pub gain: Option<Gain>,
    pub extent: Extent,
    /// Of the first of these ranks, while it was late.
    pub samples: Samples,
    pub peers_clock_mhz: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Samples {
    pub count: usize,
    pub throttled: usize,
    pub reasons: Throttling,
    /// The median.
    pub clock_mhz: Option<u32>,
}

impl Samples {
    fn of<'a>(job: &Job, ranks: impl IntoIterator<Item = &'a Rank>, counts: impl Fn(Time) -> bool) -> Samples {
        let all = ranks.into_iter().filter_map(|rank| job.ranks.get(rank)).flat_map(|data| &data.health);
        let is_busy = |gpu: &&GpuHealth| !gpu.throttling.is_some_and(|reasons| reasons.has(Throttling::IDLE));
        let mut samples = Samples::default();
        let mut clocks = Vec::new();
        for gpu in all.filter(|sample| counts(sample.time)).map(|sample| &sample.gpu).filter(is_busy) {
            let reasons = gpu.throttling.unwrap_or_default();
            samples.count += 1;
            samples.throttled += usize::from(reasons.has(Throttling::FAULTS));
            samples.reasons.0 |= reasons.0;
            clocks.extend(gpu.clock_mhz);
        }
        clocks.sort_unstable();
        Samples { clock_mhz: clocks.get(clocks.len() / 2).copied(), ..samples }
    }

    fn is_mostly_throttled(&self) -> bool {
        2 * self.throttled > self.count
    }

    fn is_worse_than(&self, others: &Samples, rules: &Rules) -> bool {
        let clocks = self.clock_mhz.zip(others.clock_mhz);
        let is_slower = clocks.is_some_and(|(own, others)| f64::from(own) < rules.low_clock * f64::from(others));
        is_slower || self.is_mostly_throttled() && !others.is_mostly_throttled()
    }
}

/// From the rank's first operation in those steps to its last.
fn time_of(job: &Job, graph: &Graph, rank: Rank, extent: Extent) -> Option<Interval<Time>> {
    let own = graph.ranks.iter().find(|own| own.rank == rank)?;
    let numbers = extent.first_step.unwrap_or(0)..=extent.last_step.unwrap_or(u64::MAX);
    let within = own.nodes.iter().enumerate().filter(|(_, node)| {
        let step = graph.place_of(node).step.map(|step| &graph.steps[step as usize]);
        node.is_operation() && step.is_some_and(|step| numbers.contains(&step.number))
    });
    within.map(|(index, _)| own.entry(index, job)).filter_map(|entry| entry.gpu.or(entry.call)).reduce(Interval::hull)
}

fn explain(job: &Job, graph: &Graph, slow: &Slow, rules: &Rules) -> Option<Throttled> {
    let Problem::Late(late) = &slow.problem else { return None };
    if !matches!(late.cause, LateCause::SlowGpu | LateCause::GpuOrHost) {
        return None;
    }
    let time = time_of(job, graph, *late.ranks.first()?, slow.extent)?;
    let is_within = |moment: Time| (time.start..=time.end).contains(&moment);
    let peers = Samples::of(job, job.ranks.keys().filter(|rank| !late.ranks.contains(rank)), is_within);
    let agrees = |rank: &&Rank| {
        // A GPU that was as throttled while its rank kept up doesn't explain the delay.
        let otherwise = Samples::of(job, [*rank], |moment| !is_within(moment));
        let own = Samples::of(job, [*rank], is_within);
        let is_new = slow.extent == Extent::default() || otherwise.count == 0 || own.is_worse_than(&otherwise, rules);
        own.is_worse_than(&peers, rules) && is_new
    };
    let ranks = BTreeSet::from_iter(late.ranks.iter().filter(agrees).copied());
    Some(Throttled {
        samples: Samples::of(job, [ranks.first()?], is_within),
        gain: slow.gain.filter(|_| ranks == late.ranks),
        ranks,
        extent: slow.extent,
        peers_clock_mhz: peers.clock_mhz,
    })
}

pub fn find(job: &Job, graph: &Graph, findings: &[Slow], rules: &Rules) -> Vec<Throttled> {
    findings.iter().filter_map(|slow| explain(job, graph, slow, rules)).collect()
}

#[cfg(test)]
mod tests {
    use crate::analysis::bandwidth::Diagnosis::Throttled;
    use crate::analysis::synthetic::SyntheticJob;
    use crate::analysis::{Diagnosis, Options, Report};
    use crate::model::setup::{GpuHealth, HealthSample, Throttling};
    use crate::model::{Rank, Time};

    /// Rank 2 is late in every step. These ranks are throttled, so long after the job's operations began.
    fn blamed(throttled: &[u32], after: i64) -> Vec<Rank> {
        let mut synthetic = SyntheticJob::new(4);
        let comm = synthetic.comm(&[0, 1, 2, 3]);
        for step in 0..12 {
            synthetic.all_reduce(comm, &[10, 10, 50, 10].map(|work| 51 * step + work));
        }
        let mut job = synthetic.finish(612);
        let middle: Time = job.entries[job.entries.len() / 2].gpu.unwrap().start;
        for (rank, data) in &mut job.ranks {
            let reasons = if throttled.contains(&rank.0) { Throttling::THERMAL } else { Throttling::POWER_CAP };
            let gpu = GpuHealth { throttling: Some(reasons), ..GpuHealth::default() };
            data.health.push(HealthSample { time: middle + after, gpu, ports: Vec::new() });
        }
        let ranks = Report::new(&job, Options::default()).diagnoses.into_iter().filter_map(|found| match found {
            Diagnosis::Bandwidth(Throttled(found)) => Some(found.ranks),
            _ => None,
        });
        ranks.flatten().collect()
    }

    #[test]
    fn throttling_is_the_cause_only_on_the_late_rank_alone_and_at_that_time() {
        assert_eq!(blamed(&[2], 0), [Rank(2)]);
        assert_eq!([blamed(&[1], 0), blamed(&[0, 1, 2, 3], 0), blamed(&[2], 1 << 50)], [[]; 3]);
    }
}
