//! How long each group's operations should take, and by whose account.

use super::baseline::Baseline;
use super::hardware::Hardware;
use super::shape::{Shape, members, middle, transfer_times};
use crate::analysis::comparison::{Comparison, Expected, Source, Unjudged};
use crate::analysis::performance::Group;
use crate::analysis::rules::Rules;
use crate::model::{Job, Op, Rank, op};
use std::collections::{BTreeMap, BTreeSet};

/// What is known of one group.
#[derive(Clone, Default)]
pub struct OfGroup {
    /// Those of its pure transfers, in ascending order.
    pub times: Vec<f64>,
    /// The bytes on the bus for each operation.
    pub bus_bytes: f64,
    /// From the baseline or the model, which also show what slows all communicators alike.
    pub absolute: Option<Expected>,
    /// What the table gives.
    pub best: Option<Expected>,
    /// A shortfall against `absolute` would be a finding.
    pub is_judged: bool,
}

impl OfGroup {
    fn expect(&self, nanos: f64, source: Source) -> Expected {
        Expected { nanos, bus_gbps: self.bus_bytes / nanos, source }
    }

    pub fn comparison(&self, group: &Group) -> Option<Comparison> {
        let bus_gbps = self.bus_bytes / middle(&self.times)?;
        Some(Comparison { workload: group.workload(), bus_gbps, expected: self.absolute.filter(|_| self.is_judged)? })
    }
}

pub struct Expectations {
    /// In the order of the groups.
    pub groups: Vec<OfGroup>,
    /// In the order of the communicators.
    pub(super) shapes: Vec<Option<Shape>>,
    pub(super) hardware: Vec<Option<Hardware>>,
    has_baseline: bool,
}

/// Communicators are peers for the operations that they have in one class.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Class<'a> {
    op: Op,
    bytes: u64,
    shape: Shape,
    role: Option<&'a str>,
    /// The distance between the first two members, which tells a job's groups apart where they have no role.
    stride: Option<u32>,
    gpu: Option<&'a str>,
}

impl Expectations {
    pub fn new(job: &Job, groups: &[Group], baseline: &Baseline, rules: &Rules) -> Expectations {
        let mut job_ranks: BTreeMap<&str, u32> = BTreeMap::new();
        for data in job.ranks.values() {
            *job_ranks.entry(data.info.host.as_deref().unwrap_or("")).or_default() += 1;
        }
        let mut all = Expectations {
            groups: Vec::new(),
            shapes: job.comms.iter().map(|comm| Shape::of(job, comm)).collect(),
            hardware: job.comms.iter().map(|comm| Hardware::of(job, comm, &job_ranks)).collect(),
            has_baseline: !baseline.is_empty(),
        };
        all.groups = groups.iter().map(|group| all.of_group(job, group, baseline, rules).unwrap_or_default()).collect();
        all.add_peers(job, groups, rules);
        all
    }

    fn of_group(&self, job: &Job, group: &Group, baseline: &Baseline, rules: &Rules) -> Option<OfGroup> {
        let first = group.first();
        let comm = first.series().comm;
        let shape = self.shapes[comm.0]?;
        let bytes = first.bytes.filter(|&bytes| bytes > 0 && first.op != op::UNKNOWN)?;
        let bus_bytes = bytes as f64 * op::bus_factor(first.op, shape.ranks);
        let mut own = OfGroup { times: transfer_times(job, group), bus_bytes, ..OfGroup::default() };
        let is_benchmark = job.comm(comm).is_benchmark;
        if let Some(nanos) = baseline.nanos(first.op, shape, bytes) {
            own.absolute = Some(own.expect(nanos, Source::Baseline));
            own.is_judged = true;
        } else if let Some(hardware) = self.hardware[comm.0] {
            own.absolute = hardware.nanos(first.op, bytes).map(|nanos| own.expect(nanos, Source::Model));
            // A job's other operations may be uneven or hold waits, and sends vary too much with NCCL's release.
            let is_even = op::synchronises(first.op) || is_benchmark && !first.op.is_p2p();
            own.is_judged = is_even && hardware.share_of_peak(first.op, bytes) >= Some(rules.large_message);
        }
        own.is_judged &= own.times.len() >= if is_benchmark { 1 } else { rules.least_transfers };
        own.best = own.absolute;
        Some(own)
    }

    fn class<'a>(&self, job: &'a Job, group: &Group) -> Option<Class<'a>> {
        let first = group.first();
        let comm = job.comm(first.series().comm);
        let stride = comm.members.first().zip(comm.members.iter().nth(1)).map(|(first, second)| second.0 - first.0);
        Some(Class {
            op: Some(first.op).filter(|op| comm.is_benchmark || !op.is_p2p())?,
            bytes: first.bytes?,
            shape: self.shapes[first.series().comm.0].filter(|shape| shape.hosts.is_some())?,
            role: comm.role.as_deref(),
            stride: stride.filter(|_| !comm.is_benchmark),
            gpu: members(job, comm).next()?.gpu_model(),
        })
    }

    fn add_peers(&mut self, job: &Job, groups: &[Group], rules: &Rules) {
        let mut classes: BTreeMap<Class, BTreeMap<&BTreeSet<Rank>, Vec<usize>>> = BTreeMap::new();
        for (index, group) in groups.iter().enumerate().filter(|&(index, _)| !self.groups[index].times.is_empty()) {
            if let Some(class) = self.class(job, group) {
                let members = &job.comm(group.first().series().comm).members;
                classes.entry(class).or_default().entry(members).or_default().push(index);
            }
        }
        for peers in classes.into_values().filter(|peers| peers.len() > 1) {
            let mut timed = Vec::from_iter(peers.into_values().map(|indices| (self.fastest(&indices), indices)));
            timed.sort_by(|a, b| a.0.total_cmp(&b.0));
            let middle = (timed.len() - 2) / 2;
            for (place, (_, indices)) in timed.iter().enumerate() {
                let of_others = timed[middle + usize::from(place <= middle)].0;
                for &index in indices {
                    self.offer_peers(index, of_others, rules);
                }
            }
        }
    }

    fn fastest(&self, indices: &[usize]) -> f64 {
        indices.iter().filter_map(|&index| middle(&self.groups[index].times)).fold(f64::INFINITY, f64::min)
    }

    /// Peers that are all far below the model are no measure.
    fn offer_peers(&mut self, index: usize, nanos: f64, rules: &Rules) {
        let own = &mut self.groups[index];
        let is_better = |known: Expected| {
            known.source == Source::Baseline || own.is_judged && known.nanos < rules.below_model * nanos
        };
        if !own.absolute.is_some_and(is_better) {
            own.best = Some(own.expect(nanos, Source::Peers));
        }
    }

    /// That of the judged group that takes the most time.
    pub fn costliest(&self, groups: &[Group]) -> Option<Comparison> {
        self.groups.iter().zip(groups).find_map(|(own, group)| own.comparison(group))
    }

    /// For the group that takes the most time, of those with a bandwidth.
    pub fn unjudged(&self, groups: &[Group]) -> Option<Unjudged> {
        let (own, group) = self.groups.iter().zip(groups).find(|(_, group)| group.bandwidths().bus > Some(0.0))?;
        let is_from_baseline = |own: &OfGroup| own.absolute.is_some_and(|known| known.source == Source::Baseline);
        let comm = group.first().series().comm;
        if self.has_baseline && !self.groups.iter().any(is_from_baseline) {
            Some(Unjudged::BaselineUnused)
        } else if own.is_judged {
            None
        } else if own.absolute.is_some() || self.hardware[comm.0].is_some() {
            self.costliest(groups).is_none().then_some(Unjudged::NoPureTransfers)
        } else if self.shapes[comm.0].is_some_and(|shape| shape.is_emulated) {
            Some(Unjudged::Emulated)
        } else {
            Some(Unjudged::UnknownHardware)
        }
    }
}
