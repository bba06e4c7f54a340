//! Pipelines: chains or rings of ranks that pass data on by lone sends and receives. Their stages differ in their work.

use super::operations::Measured;
use crate::model::{Comm, Entry, Interval, Job, Rank};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// In a chain or a ring, a rank has one neighbour on each side.
const MOST_NEIGHBOURS: usize = 2;

type Neighbours = BTreeMap<Rank, BTreeSet<Rank>>;

pub struct Pipelines {
    /// For each communicator, whether it has several stages of one pipeline.
    has_stages: Vec<bool>,
    /// From the start of the first transfer to that of the last, if those are known.
    active: Option<Interval>,
}

impl Pipelines {
    pub fn find(job: &Job, operations: &[Measured]) -> Pipelines {
        let lone_transfers: Vec<&Measured> = operations
            .iter()
            .filter(|operation| operation.op.is_p2p() && operation.entries.iter().any(|entry| !entry.shared))
            .collect();
        let pipeline_of = chains(neighbours(&lone_transfers));
        let starts = lone_transfers.iter().flat_map(|transfer| transfer.entries).filter_map(Entry::start);
        Pipelines {
            has_stages: job.comms.iter().map(|comm| has_two_stages(comm, &pipeline_of)).collect(),
            active: starts.map(|start| Interval::new(start, start)).reduce(Interval::hull),
        }
    }

    /// Whether an operation's ranks are different stages of a pipeline that was at work then.
    pub fn spans_stages(&self, operation: &Measured) -> bool {
        // A step goes on for a while after its last transfer.
        let is_meanwhile = self.active.zip(operation.arrivals).is_none_or(|(active, arrivals)| {
            arrivals.last >= active.start && arrivals.last - active.end <= active.nanos()
        });
        self.has_stages[operation.series().comm.0] && is_meanwhile
    }
}

fn neighbours(transfers: &[&Measured]) -> Neighbours {
    let mut neighbours = Neighbours::new();
    for transfer in transfers {
        if let (Some(from), Some(to)) = (transfer.sender(), transfer.receiver())
            && from != to
        {
            neighbours.entry(from).or_default().insert(to);
            neighbours.entry(to).or_default().insert(from);
        }
    }
    neighbours
}

/// For each rank that is in a chain or a ring, the lowest rank of that.
fn chains(mut neighbours: Neighbours) -> FxHashMap<Rank, Rank> {
    let mut lowest_of = FxHashMap::default();
    while let Some((lowest, mut to_visit)) = neighbours.pop_first() {
        let mut members = vec![lowest];
        let mut is_chain = to_visit.len() <= MOST_NEIGHBOURS;
        while let Some(rank) = to_visit.pop_first() {
            if let Some(further) = neighbours.remove(&rank) {
                is_chain &= further.len() <= MOST_NEIGHBOURS;
                members.push(rank);
                to_visit.extend(further);
            }
        }
        if is_chain {
            lowest_of.extend(members.into_iter().map(|rank| (rank, lowest)));
        }
    }
    lowest_of
}

fn has_two_stages(comm: &Comm, pipeline_of: &FxHashMap<Rank, Rank>) -> bool {
    let mut seen = FxHashSet::default();
    comm.members.iter().filter_map(|rank| pipeline_of.get(rank)).any(|pipeline| !seen.insert(pipeline))
}
