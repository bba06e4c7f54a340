//! Finds the stages of a pipeline. Ranks of one stage run the same program, and those of two stages don't.

use crate::model::{Job, Rank};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// In a chain or a ring, a rank has one neighbour on each side.
const MOST_NEIGHBOURS: usize = 2;

type Neighbours = BTreeMap<Rank, BTreeSet<Rank>>;

/// The number of each rank's stage. It is empty for a job without a pipeline.
pub fn find(job: &Job) -> FxHashMap<Rank, u64> {
    let tagged = job.ranks.iter().map(|(&rank, data)| Some((rank, data.info.tags.get("pp")?.as_u64()?)));
    tagged.collect::<Option<_>>().unwrap_or_else(|| from_chains(neighbours(job)))
}

/// A pipeline passes data on by sends and receives, some of which have their launch to themselves. An all-to-all or a
/// ring exchange has none of those.
fn neighbours(job: &Job) -> Neighbours {
    let mut neighbours = Neighbours::new();
    let mut counts: FxHashMap<Rank, usize> = FxHashMap::default();
    let transfers = job.instances.iter().filter(|instance| instance.series.pair.is_some());
    for entry in transfers.flat_map(|instance| job.entries_of(instance)) {
        let Some(peer) = entry.peer.filter(|&peer| peer != entry.rank && !entry.shared) else { continue };
        *counts.entry(entry.rank).or_default() += 1;
        neighbours.entry(entry.rank).or_default().insert(peer);
        neighbours.entry(peer).or_default().insert(entry.rank);
    }
    // A single transfer, such as that of a job's settings, makes no pipeline.
    if counts.values().all(|&count| count < 2) { Neighbours::new() } else { neighbours }
}

/// In each chain or ring, the stages are in the order of their ranks, as frameworks lay them out.
fn from_chains(mut neighbours: Neighbours) -> FxHashMap<Rank, u64> {
    let mut stages = FxHashMap::default();
    while let Some((lowest, mut to_visit)) = neighbours.pop_first() {
        let mut members = BTreeSet::from([lowest]);
        let mut is_chain = to_visit.len() <= MOST_NEIGHBOURS;
        while let Some(rank) = to_visit.pop_first() {
            if let Some(further) = neighbours.remove(&rank) {
                is_chain &= further.len() <= MOST_NEIGHBOURS;
                members.insert(rank);
                to_visit.extend(further);
            }
        }
        if is_chain {
            stages.extend(members.into_iter().zip(0..));
        }
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stages(links: &[(u32, u32)]) -> BTreeMap<u32, u64> {
        let mut neighbours = Neighbours::new();
        for &(a, b) in links {
            neighbours.entry(Rank(a)).or_default().insert(Rank(b));
            neighbours.entry(Rank(b)).or_default().insert(Rank(a));
        }
        from_chains(neighbours).into_iter().map(|(rank, stage)| (rank.0, stage)).collect()
    }

    #[test]
    fn each_chain_is_a_pipeline_and_a_star_is_none() {
        assert_eq!(stages(&[(4, 2), (0, 2), (1, 3)]), BTreeMap::from([(0, 0), (2, 1), (4, 2), (1, 0), (3, 1)]));
        assert!(stages(&[(0, 1), (0, 2), (0, 3)]).is_empty());
    }
}
