//! Where each rank stands in the job's parallelism, and the communicators that follow from that.

use super::records::Record;
use crate::input::parsed::Comms;
use crate::model::{CommIndex, Rank, Tags};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// The ranks that a timer's communication is among.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Among {
    Pipeline,
    DataParallel,
    TensorParallel,
    /// The first and the last stage of a pipeline.
    Embedding,
    World,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Position {
    stage: u32,
    dp_rank: u32,
    /// Counts the ranks that have the same stage and data-parallel rank. Public traces keep only the first of them.
    slice: u32,
}

pub struct Grid {
    positions: BTreeMap<Rank, Position>,
    ranks: FxHashMap<Position, Rank>,
    pub stages: u64,
    /// How many chunks the model has, over all stages. That is more than `stages` with virtual stages.
    pub chunks: u64,
    has_slices: bool,
}

impl Grid {
    /// `records` are in order of their ranks.
    pub fn new(records: &[Record]) -> Grid {
        let mut positions = BTreeMap::new();
        let mut ranks = FxHashMap::default();
        let mut slices: FxHashMap<Position, u32> = FxHashMap::default();
        for first in records.chunk_by(|a, b| a.rank == b.rank).map(|of_rank| &of_rank[0]) {
            let first_slice = Position { stage: first.stage, dp_rank: first.dp_rank, slice: 0 };
            let count = slices.entry(first_slice).or_default();
            let position = Position { slice: *count, ..first_slice };
            *count += 1;
            positions.insert(first.rank, position);
            ranks.insert(position, first.rank);
        }
        let stages = count_up_to(positions.values().map(|position| position.stage));
        let chunks = stages.saturating_mul(count_up_to(records.iter().filter_map(|record| record.chunk_in_stage)));
        Grid { has_slices: slices.len() < positions.len(), positions, ranks, stages, chunks }
    }

    pub fn tags(&self, rank: Rank) -> Tags {
        let position = self.positions[&rank];
        Tags::from_iter([("pp".to_owned(), position.stage.into()), ("dp".to_owned(), position.dp_rank.into())])
    }

    /// The rank of that stage in the pipeline of `rank`.
    pub fn rank_in_stage(&self, rank: Rank, stage: u64) -> Option<Rank> {
        self.ranks.get(&Position { stage: stage.try_into().ok()?, ..self.positions[&rank] }).copied()
    }

    /// The communicator of that kind that `rank` is in, which gets `rank` as a member.
    pub fn join(&self, rank: Rank, among: Among, comms: &mut Comms) -> CommIndex {
        let Position { stage, dp_rank, slice } = self.positions[&rank];
        let slice = if self.has_slices { format!("-tp{slice}") } else { String::new() };
        let (role, place) = match among {
            Among::Pipeline => ("pp", format!("-dp{dp_rank}{slice}")),
            Among::DataParallel => ("dp", format!("-pp{stage}{slice}")),
            Among::TensorParallel => ("tp", format!("-pp{stage}-dp{dp_rank}")),
            Among::Embedding => ("embedding", format!("-dp{dp_rank}{slice}")),
            Among::World => ("world", String::new()),
        };
        let comm = comms.named(&format!("{role}{place}"));
        let info = &mut comms[comm];
        info.role = Some(role.to_owned());
        info.members.insert(rank);
        // The ranks that the file leaves out may be in any group but a pipeline.
        let is_whole = self.has_every_rank() || matches!(among, Among::Pipeline | Among::Embedding);
        info.size = is_whole.then_some(info.members.len() as u32);
        comm
    }

    fn has_every_rank(&self) -> bool {
        count_up_to(self.positions.keys().map(|rank| rank.0)) == self.positions.len() as u64
    }

    pub fn note(&self) -> Option<String> {
        let last = self.positions.keys().last().filter(|_| !self.has_every_rank())?;
        Some(format!(
            "The file has {} of the ranks from 0 to {last}. ndtimeline usually keeps one rank of each tensor-parallel \
             group, whose times include its waits for the rest of that group.",
            self.positions.len()
        ))
    }
}

/// How many things there are, if they are numbered from 0 and the last is among `numbers`.
fn count_up_to(numbers: impl Iterator<Item = u32>) -> u64 {
    u64::from(numbers.max().unwrap_or(0)) + 1
}
