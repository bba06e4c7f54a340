//! Where the time goes, in a few facts.

use super::facts::{Costliest, Fact, Waiting};
use super::figures::total;
use super::performance::Group;
use super::ranks::GpuTimes;
use super::rules::Rules;
use crate::graph::{Graph, Standing, Timing};
use crate::model::{Job, Nanos};

/// What the summary is drawn from.
pub struct Measurements<'a> {
    pub job: &'a Job,
    pub groups: &'a [Group<'a>],
    pub graph: &'a Graph,
    pub gpu_times: &'a GpuTimes,
}

impl Measurements<'_> {
    pub fn facts(&self, rules: &Rules) -> Vec<Fact> {
        let latencies = total(self.groups.iter().map(|group| group.latencies.sample.sum()));
        let mut facts = Vec::new();
        // An input that has only durations has latencies, and so is not without GPU events.
        if latencies == 0 || !self.gpu_times.is_empty() {
            facts.push(of_gpus(self.gpu_times));
        }
        facts.extend(self.of_operations(latencies, rules));
        facts.extend(self.of_waits());
        facts.extend(in_kernels(self.job));
        facts
    }

    /// `all_nanos` is the sum of all latencies.
    fn of_operations(&self, all_nanos: Nanos, rules: &Rules) -> Option<Fact> {
        // A log of how communicators were set up doesn't say that they were never used.
        if self.job.entries.is_empty() && self.job.comms.iter().any(|comm| comm.shows.comm_setup) {
            return None;
        }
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

    fn of_waits(&self) -> Option<Fact> {
        let nodes = self.graph.ranks.iter().flat_map(|rank| &rank.nodes);
        let mut waiting = Waiting { nanos: 0, in_operations: 0, is_lower_bound: false };
        for node in nodes.filter(|node| node.timing != Timing::Calls && node.standing != Standing::Opaque) {
            let error = if node.timing == Timing::Polled { self.graph.poll_error } else { 0 };
            waiting.nanos = waiting.nanos.saturating_add((node.wait() as Nanos - error).max(0));
            waiting.in_operations = waiting.in_operations.saturating_add(node.end - node.start);
            waiting.is_lower_bound |= node.timing == Timing::Polled;
        }
        let has_peers = self.graph.meetings.iter().any(|meeting| meeting.size > 1);
        (has_peers && waiting.in_operations > 0).then_some(Fact::Waiting(waiting))
    }
}

fn is_mostly(unmeasured: usize, all: usize, rules: &Rules) -> bool {
    100 * unmeasured > rules.unmeasured_percent * all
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
