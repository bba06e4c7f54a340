//! Compares runs of nccl-tests on different hosts, and finds the hosts that the slow runs have in common.

use super::expected::Expectations;
use super::shape::{members, middle};
use crate::analysis::diagnosis::Workload;
use crate::analysis::performance::Group;
use crate::analysis::rules::Rules;
use crate::model::{CommIndex, Job};
use std::collections::{BTreeMap, BTreeSet};

type Hosts = BTreeSet<String>;

#[derive(Clone, Debug, PartialEq)]
pub struct SlowRun {
    pub comm: CommIndex,
    pub hosts: Hosts,
    pub workload: Workload,
    pub bus_gbps: f64,
    /// The upper quartile of the runs like it, since one bad host may be in half of them.
    pub usual_gbps: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlowRuns {
    /// The hosts of which every run is slow. Empty for runs that no host explains.
    pub common_hosts: Hosts,
    /// The slowest comes first. Several may be on the same hosts.
    pub runs: Vec<SlowRun>,
    /// How many sets of hosts were compared.
    pub compared: usize,
}

/// For each size, the best run of each set of hosts.
type Sweeps = BTreeMap<u64, BTreeMap<Hosts, SlowRun>>;

fn sweeps(job: &Job, groups: &[Group], expectations: &Expectations) -> Vec<Sweeps> {
    let mut classes: BTreeMap<_, Sweeps> = BTreeMap::new();
    for (group, own) in groups.iter().zip(&expectations.groups) {
        let first = group.first();
        let index = first.series().comm;
        let comm = job.comm(index);
        let shape = expectations.shapes[index.0]
            .filter(|shape| comm.is_benchmark && shape.hosts.is_some() && !shape.is_emulated);
        let (Some(shape), Some(bytes), Some(nanos)) = (shape, first.bytes, middle(&own.times)) else { continue };
        let hosts = Hosts::from_iter(members(job, comm).filter_map(|member| member.host.clone()));
        let gpu = members(job, comm).find_map(|member| member.gpu_model());
        let bus_gbps = own.bus_bytes / nanos;
        let run = SlowRun { comm: index, hosts: hosts.clone(), workload: group.workload(), bus_gbps, usual_gbps: 0.0 };
        let runs = classes.entry((first.op, shape, gpu)).or_default().entry(bytes).or_default();
        if runs.get(&hosts).is_none_or(|known| known.bus_gbps < bus_gbps) {
            runs.insert(hosts, run);
        }
    }
    classes.into_values().collect()
}

/// Each set of hosts is judged at its two largest sizes that others have too, and is slow only if it is at both.
fn judge(sweeps: Sweeps, rules: &Rules) -> BTreeMap<Hosts, Option<SlowRun>> {
    let mut largest: BTreeMap<Hosts, Vec<SlowRun>> = BTreeMap::new();
    for (_, runs) in sweeps.into_iter().rev().filter(|(bytes, runs)| runs.len() > 1 && *bytes >= rules.least_run_bytes)
    {
        let mut speeds = Vec::from_iter(runs.values().map(|run| run.bus_gbps));
        speeds.sort_by(|a, b| b.total_cmp(a));
        let usual_gbps = speeds[speeds.len() / 4];
        for (hosts, run) in runs {
            largest.entry(hosts).or_default().push(SlowRun { usual_gbps, ..run });
        }
    }
    let is_slow = |run: &SlowRun| run.bus_gbps < rules.below_runs * run.usual_gbps;
    let verdict = |mut runs: Vec<SlowRun>| runs.iter().take(2).all(is_slow).then(|| runs.swap_remove(0));
    largest.into_iter().map(|(hosts, runs)| (hosts, verdict(runs))).collect()
}

pub fn find(job: &Job, groups: &[Group], expectations: &Expectations, rules: &Rules) -> Vec<SlowRuns> {
    let mut compared = BTreeSet::new();
    let mut slow = Vec::new();
    for (hosts, verdict) in sweeps(job, groups, expectations).into_iter().flat_map(|sweeps| judge(sweeps, rules)) {
        compared.insert(hosts);
        slow.extend(verdict);
    }
    slow.sort_by(|a, b| (a.bus_gbps / a.usual_gbps).total_cmp(&(b.bus_gbps / b.usual_gbps)));
    let common_hosts = common_hosts(&compared, &slow.iter().map(|run| &run.hosts).collect());
    let (explained, others) = slow.into_iter().partition(|run| !run.hosts.is_disjoint(&common_hosts));
    let compared = compared.len();
    let both = [
        SlowRuns { common_hosts, runs: explained, compared },
        SlowRuns { common_hosts: Hosts::new(), runs: others, compared },
    ];
    both.into_iter().filter(|found| !found.runs.is_empty()).collect()
}

/// A host is to blame if it is slow by itself, or with each of two or more partners. The host with the most slow runs
/// explains those first, so that its partners aren't blamed for them.
fn common_hosts(compared: &BTreeSet<Hosts>, slow: &BTreeSet<&Hosts>) -> Hosts {
    let cleared =
        BTreeSet::from_iter(compared.iter().filter(|hosts| hosts.len() > 1 && !slow.contains(hosts)).flatten());
    let mut blamed =
        Hosts::from_iter(slow.iter().filter(|hosts| hosts.len() == 1).flat_map(|hosts| hosts.first()).cloned());
    loop {
        let mut counts: BTreeMap<&String, usize> = BTreeMap::new();
        let open = slow.iter().filter(|hosts| hosts.is_disjoint(&blamed));
        for host in open.copied().flatten().filter(|host| !cleared.contains(host)) {
            *counts.entry(host).or_default() += 1;
        }
        let Some(most) = counts.values().copied().max().filter(|&most| most > 1) else { return blamed };
        blamed.extend(counts.into_iter().filter(|&(_, count)| count == most).map(|(host, _)| host.clone()));
    }
}
