//! Where the time goes, in a few facts.

use super::facts::{Costliest, Fact, Waiting};
use super::figures::total;
use super::performance::Group;
use super::ranks::GpuTimes;
use super::rules::Rules;
use super::waits::Wait;
use crate::model::{Job, Nanos, Rank};
use std::collections::BTreeMap;

/// What the summary is drawn from.
pub struct Measurements<'a> {
    pub job: &'a Job,
    pub groups: &'a [Group<'a>],
    pub waits: &'a [Wait<'a>],
    pub gpu_times: &'a GpuTimes,
    pub has_findings: bool,
}

impl Measurements<'_> {
    pub fn facts(&self, rules: &Rules) -> Vec<Fact> {
        let latencies = total(self.groups.iter().map(|group| group.latencies.sample.sum()));
        let mut facts = Vec::new();
        if !self.has_findings && !self.job.entries.is_empty() {
            facts.push(without_finding(self.job, rules));
        }
        // An input that has only durations has latencies, and so is not without GPU events.
        if latencies == 0 || !self.gpu_times.is_empty() {
            facts.push(of_gpus(self.gpu_times));
        }
        facts.extend(self.of_operations(latencies, rules));
        facts.extend(self.of_waits(rules));
        facts.extend(in_kernels(self.job));
        facts
    }

    /// `all_nanos` is the sum of all latencies.
    fn of_operations(&self, all_nanos: Nanos, rules: &Rules) -> Option<Fact> {
        let Some(costliest) = self.groups.first() else {
            return Some(if self.job.entries.is_empty() { Fact::NoCommunication } else { Fact::AllWarmup });
        };
        if let Some(fact) = too_short_for_polling(self.groups, rules) {
            return Some(fact);
        }
        let sample = &costliest.latencies.sample;
        (all_nanos != 0).then(|| {
            Fact::Costliest(Costliest {
                workload: costliest.workload(),
                count: sample.count(),
                mean: sample.mean().unwrap_or(0),
                nanos: sample.sum(),
                all_nanos,
                bus_gbps: costliest.bandwidths().bus,
            })
        })
    }

    fn of_waits(&self, rules: &Rules) -> Option<Fact> {
        if self.waits.is_empty() {
            return None;
        }
        let entries = &self.job.entries;
        let in_operations =
            total(entries.iter().filter_map(|entry| entry.gpu.map(|gpu| gpu.nanos()).or(entry.duration)));
        let nanos = total(self.waits.iter().map(|wait| wait.nanos));
        let needs_a_name = !self.has_findings && nanos > in_operations / rules.suspect_wait_parts;
        Some(Fact::Waiting(Waiting {
            nanos,
            in_operations,
            is_lower_bound: entries.iter().any(|entry| entry.errors.any()),
            suspect: if needs_a_name { self.rank_that_causes(nanos as f64 * rules.suspect_share) } else { None },
        }))
    }

    /// A rank that kept its equals waiting for more than `least` nanoseconds, unless the scheduler may be the cause.
    fn rank_that_causes(&self, least: f64) -> Option<Rank> {
        let mut caused: BTreeMap<Rank, f64> = BTreeMap::new();
        for wait in self.waits {
            for share in wait.causes.iter().filter(|share| share.cause.is_among_equals) {
                *caused.entry(share.cause.rank).or_default() += wait.nanos as f64 * share.amount;
            }
        }
        caused.retain(|rank, nanos| *nanos > least && !self.job.ranks[rank].info.is_emulated);
        caused.into_keys().next()
    }
}

fn is_mostly(unmeasured: usize, all: usize, rules: &Rules) -> bool {
    100 * unmeasured > rules.unmeasured_percent * all
}

/// The lack of a finding is no all-clear if most calls could not be looked at.
fn without_finding(job: &Job, rules: &Rules) -> Fact {
    let may_be_untimed = job.entries.iter().filter(|entry| job.comm(entry.series.comm).shows.untimed_calls);
    let calls = may_be_untimed.clone().count();
    let untimed = may_be_untimed.filter(|entry| entry.gpu.is_none()).count();
    if is_mostly(untimed, calls, rules) { Fact::MostlyUntimed { untimed, calls } } else { Fact::NoFinding }
}

fn of_gpus(times: &GpuTimes) -> Fact {
    let with_compute: Vec<_> = times.values().filter_map(|time| Some((time.span, time.breakdown?))).collect();
    if !with_compute.is_empty() {
        Fact::GpuTime {
            ranks: with_compute.len(),
            span: total(with_compute.iter().map(|(span, _)| *span)),
            compute: total(with_compute.iter().map(|(_, parts)| parts.compute)),
            exposed: total(with_compute.iter().map(|(_, parts)| parts.exposed)),
            idle: total(with_compute.iter().map(|(_, parts)| parts.idle)),
        }
    } else if !times.is_empty() {
        Fact::OperationTime {
            ranks: times.len(),
            span: total(times.values().map(|time| time.span)),
            in_operations: total(times.values().map(|time| time.communication)),
        }
    } else {
        Fact::NoGpuEvents
    }
}

/// The few operations that were long enough to be measured say nothing about where the time of all of them goes.
fn too_short_for_polling(groups: &[Group], rules: &Rules) -> Option<Fact> {
    let operations = groups.iter().map(|group| group.members.len()).sum();
    let without_latency = groups.iter().filter(|group| group.latencies.counted.is_empty());
    let too_short = without_latency.flat_map(|group| &group.members).filter(|each| each.is_polled).count();
    is_mostly(too_short, operations, rules).then_some(Fact::TooShortForPolling { too_short, operations })
}

fn in_kernels(job: &Job) -> Option<Fact> {
    let phases = job.ranks.values().filter_map(|data| data.phases);
    let wait = total(phases.clone().map(|phases| phases.wait));
    let copy = total(phases.map(|phases| phases.copy));
    (wait > 0 || copy > 0).then_some(Fact::InKernels { wait, copy })
}
