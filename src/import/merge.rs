//! Several inputs may tell of the same operations. Each rank keeps those of the input that says most.

use crate::model::job::{Entry, Job, Source, State};
use std::collections::BTreeMap;

/// PyTorch's clock and the capture's are both the host's, and agree so closely.
const TOLERANCE_NANOS: i64 = 100_000;

/// A call that a capture has outside its windows gets its GPU time from the kernel that PyTorch saw for it.
fn lend_times(job: &mut Job) {
    let is_from = |entry: &Entry, source| job.comms[entry.series.comm].source == source;
    let mut kernels: BTreeMap<u32, Vec<Entry>> = BTreeMap::new();
    for entry in job.entries.iter().filter(|entry| is_from(entry, Source::PyTorch) && entry.call.is_some()) {
        kernels.entry(entry.rank).or_default().push(entry.clone());
    }
    kernels.values_mut().for_each(|kernels| kernels.sort_by_key(|kernel| kernel.call));
    for entry in job.entries.iter_mut().filter(|entry| {
        job.comms[entry.series.comm].source == Source::Capture && (entry.gpu.is_none() || entry.errors.any())
    }) {
        let (Some((called, _)), Some(kernels)) = (entry.call, kernels.get(&entry.rank)) else { continue };
        let distance =
            |kernel: &&Entry| kernel.call.map_or(i64::MAX, |(start, end)| (start - called).max(called - end).max(0));
        let near = kernels.partition_point(|kernel| kernel.call.is_some_and(|call| call.0 <= called));
        let alike =
            kernels[near.saturating_sub(2)..kernels.len().min(near + 2)].iter().filter(|kernel| kernel.op == entry.op);
        if let Some(kernel) = alike.min_by_key(distance).filter(|kernel| distance(kernel) <= TOLERANCE_NANOS) {
            entry.gpu = kernel.gpu;
            entry.errors = kernel.errors;
            entry.state = State::Done;
        }
    }
}

pub fn merge(job: &mut Job) {
    let mut best: BTreeMap<u32, Source> = BTreeMap::new();
    for entry in &job.entries {
        let source = job.comms[entry.series.comm].source;
        best.entry(entry.rank).and_modify(|best| *best = source.min(*best)).or_insert(source);
    }
    lend_times(job);
    // A trace can't tell of a hang, and a dump can.
    let is_kept = |entry: &Entry| {
        let (source, best) = (job.comms[entry.series.comm].source, best[&entry.rank]);
        source == best || (source == Source::FlightRecorder && best != Source::Capture && entry.state == State::Pending)
    };
    let kept: Vec<Entry> = std::mem::take(&mut job.entries).into_iter().filter(is_kept).collect();
    let mut is_used = vec![false; job.comms.len()];
    kept.iter().for_each(|entry| is_used[entry.series.comm] = true);
    job.comms
        .iter_mut()
        .zip(is_used)
        .filter(|(_, is_used)| !is_used)
        .for_each(|(comm, _)| (comm.size, comm.is_mixed) = (None, false));
    job.entries = kept;
}
