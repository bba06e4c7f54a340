//! Finds the stages of a pipeline. Ranks of one stage run the same program, and those of two stages don't.

use crate::model::{CommIndex, Job, Rank};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// In a chain or a ring, a rank has one neighbour on each side.
const MOST_NEIGHBOURS: usize = 2;
/// In a pipeline, at least one in so many transfers has its launch to itself: those that fill it and drain it.
const ALONE_PARTS: usize = 500;

type Neighbours = BTreeMap<Rank, BTreeSet<Rank>>;

/// The number of each rank's stage. It is empty for a job without a pipeline.
pub fn find(job: &Job) -> FxHashMap<Rank, u64> {
    let tagged = job.ranks.iter().map(|(&rank, data)| Some((rank, data.info.tags.get("pp")?.as_u64()?)));
    tagged.collect::<Option<_>>().unwrap_or_else(|| from_chains(neighbours(job)))
}

/// A pipeline passes data on by sends and receives, and a good part of them have their launch to themselves. An all-to-all
/// or a ring exchange has none of those, unless the rest of a launch was lost.
fn neighbours(job: &Job) -> Neighbours {
    #[derive(Default)]
    struct Count {
        all: usize,
        alone: usize,
    }
    let mut of_comms: FxHashMap<CommIndex, Count> = FxHashMap::default();
    let mut links: FxHashMap<(CommIndex, Rank, Rank), usize> = FxHashMap::default();
    let transfers = job.instances.iter().filter(|instance| instance.series.pair.is_some());
    for entry in transfers.flat_map(|instance| job.entries_of(instance)) {
        let Some(peer) = entry.peer.filter(|&peer| peer != entry.rank) else { continue };
        let count = of_comms.entry(entry.series.comm).or_default();
        count.all += 1;
        if !entry.shared && (entry.gpu.is_some() || job.lost_events == 0) {
            count.alone += 1;
            *links.entry((entry.series.comm, entry.rank, peer)).or_default() += 1;
        }
    }
    let mut neighbours = Neighbours::new();
    for ((comm, rank, peer), count) in links {
        // A single transfer, such as that of a job's settings, makes no pipeline.
        if count > 1 && ALONE_PARTS * of_comms[&comm].alone >= of_comms[&comm].all {
            neighbours.entry(rank).or_default().insert(peer);
            neighbours.entry(peer).or_default().insert(rank);
        }
    }
    neighbours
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
