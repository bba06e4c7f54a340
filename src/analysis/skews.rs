//! How late each rank came, over time, at the resolution of a plot.

use super::operations::Measured;
use crate::model::{Job, Nanos, Rank};

/// A plot has no room for more.
const MOST_ROWS: usize = 64;
const MOST_COLUMNS: usize = 120;

/// The ranks that share a row of a plot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RankBand {
    pub first: Rank,
    pub last: Rank,
}

impl RankBand {
    /// Shares out `ranks`, which are in order, among the rows of a plot.
    pub fn split(ranks: &[Rank]) -> Vec<RankBand> {
        let per_row = ranks.len().div_ceil(MOST_ROWS).max(1);
        ranks.chunks(per_row).map(|row| RankBand { first: row[0], last: row[row.len() - 1] }).collect()
    }

    /// The index of the band that has `rank`.
    pub fn find(bands: &[RankBand], rank: Rank) -> usize {
        bands.partition_point(|band| band.last < rank)
    }
}

pub struct SkewMap {
    pub rows: Vec<RankBand>,
    /// For each row and column, the most by which one of its ranks followed the first.
    pub cells: Vec<Vec<Option<Nanos>>>,
    pub collectives: usize,
}

pub fn map(job: &Job, operations: &[Measured]) -> SkewMap {
    let collectives = operations.iter().filter(|operation| !operation.op.is_p2p());
    let mut timed: Vec<_> = collectives.filter_map(|each| Some((each.arrivals?, each.entries))).collect();
    timed.sort_by_key(|(arrivals, _)| arrivals.last);
    let rows = RankBand::split(&Vec::from_iter(job.ranks.keys().copied()));
    let columns = timed.len().min(MOST_COLUMNS);
    let mut cells = vec![vec![None; columns]; rows.len()];
    for (index, (arrivals, entries)) in timed.iter().enumerate() {
        let column = index * columns / timed.len();
        for entry in *entries {
            let lateness = entry.earliest_start().map(|start| (start - arrivals.first).max(0));
            let cell = &mut cells[RankBand::find(&rows, entry.rank)][column];
            *cell = lateness.max(*cell);
        }
    }
    SkewMap { rows, cells, collectives: timed.len() }
}
