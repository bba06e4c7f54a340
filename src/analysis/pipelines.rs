//! Pipelines: chains or rings of ranks that pass data on by lone sends and receives. Their stages differ in their work.

use super::operations::{Measured, ends};
use crate::model::job::{Comm, Job};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

pub struct Pipelines {
    /// For each communicator, whether it has several stages of one.
    comms: Vec<bool>,
    /// When they were at work, if that is known.
    active: Option<(i64, i64)>,
}

impl Pipelines {
    pub fn find(job: &Job, operations: &[Measured]) -> Pipelines {
        let lone = || operations.iter().filter(|each| each.op.is_p2p() && each.entries(job).any(|entry| !entry.shared));
        let mut neighbours: BTreeMap<u32, BTreeSet<u32>> = BTreeMap::new();
        for (from, to) in
            lone().map(|each| ends(job, each)).filter_map(|[from, to]| from.zip(to)).filter(|(from, to)| from != to)
        {
            neighbours.entry(from).or_default().insert(to);
            neighbours.entry(to).or_default().insert(from);
        }
        // Each goes by its lowest rank.
        let mut pipeline_of = FxHashMap::default();
        while let Some((first, mut next)) = neighbours.pop_first() {
            let (mut members, mut is_chain) = (vec![first], next.len() <= 2);
            while let Some(rank) = next.pop_first() {
                let Some(further) = neighbours.remove(&rank) else { continue };
                is_chain &= further.len() <= 2;
                members.push(rank);
                next.extend(further);
            }
            pipeline_of.extend(members.into_iter().filter(|_| is_chain).map(|rank| (rank, first)));
        }
        let has_two = |comm: &Comm| {
            let mut seen = FxHashSet::default();
            comm.members.iter().filter_map(|rank| pipeline_of.get(rank)).any(|pipeline| !seen.insert(pipeline))
        };
        let starts = || lone().flat_map(|each| each.entries(job)).filter_map(|entry| entry.start());
        Pipelines { comms: job.comms.iter().map(has_two).collect(), active: starts().min().zip(starts().max()) }
    }

    /// A step goes on for a while after its last transfer.
    pub fn spans_stages(&self, operation: &Measured) -> bool {
        let is_meanwhile = |((first, last), (_, arrived, _)): ((i64, i64), (i64, i64, u32))| {
            arrived >= first && arrived - last <= last - first
        };
        self.comms[operation.instance.series.comm] && self.active.zip(operation.arrivals).is_none_or(is_meanwhile)
    }
}
