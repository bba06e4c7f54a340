//! Each rank's delay and waits in each step.

use crate::graph::{Graph, RankGraph, Standing, Timing};
use crate::model::Job;
use rayon::prelude::*;
use serde::Serialize;

/// A cell takes two characters in each of two maps, so they have 1.8 MB at most.
const MOST_CELLS: usize = 450_000;
/// A plot has no room for more.
const MOST_COLUMNS: usize = 256;
const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
/// Two digits then reach from a nanosecond to an hour, to within 0.4%.
const LEVELS_PER_DOUBLING: f32 = 96.0;

#[derive(Serialize)]
pub struct HeatMap {
    columns: Vec<Column>,
    /// A cell has the largest value of so many steps.
    steps_per_column: usize,
    /// How many steps are left out, since they hold start-up or a profiler's start.
    set_up_steps: usize,
    /// By how much a rank's work took longer than its median peer's. For each of the job's ranks, a cell for each column.
    delay: String,
    /// How long a rank's operations waited for other ranks, likewise.
    wait: String,
}

/// The numbers of its steps.
#[derive(Serialize)]
struct Column {
    first: u64,
    last: u64,
}

/// In nanoseconds. None is unknown.
#[derive(Clone, Copy, Default)]
struct Cell {
    delay: Option<f32>,
    wait: Option<f32>,
}

impl HeatMap {
    pub fn new(job: &Job, graph: &Graph) -> Option<HeatMap> {
        let has_others = graph.steps.iter().any(|step| !step.is_set_up);
        let shown = Vec::from_iter((0..graph.steps.len()).filter(|&step| !has_others || !graph.steps[step].is_set_up));
        if shown.is_empty() || graph.ranks.len() < 2 {
            return None;
        }
        let steps_per_column = shown.len().div_ceil((MOST_CELLS / job.ranks.len()).clamp(1, MOST_COLUMNS));
        let runs = Vec::from_iter(shown.chunks(steps_per_column));
        let mut stage_sizes = vec![0; graph.stages.len()];
        for rank in &graph.ranks {
            stage_sizes[rank.stage] += 1;
        }
        let row_of = |rank: &RankGraph| {
            let cells = by_step(graph, rank, stage_sizes[rank.stage] > 1);
            Vec::from_iter(runs.iter().map(|run| largest(run.iter().map(|&step| cells[step]))))
        };
        let rows: Vec<Vec<Cell>> = graph.ranks.par_iter().map(row_of).collect();

        let number = |step: usize| graph.steps[step].number;
        let mut map = HeatMap {
            columns: runs
                .iter()
                .map(|run| Column { first: number(run[0]), last: number(run[run.len() - 1]) })
                .collect(),
            steps_per_column,
            set_up_steps: graph.steps.len() - shown.len(),
            delay: String::new(),
            wait: String::new(),
        };
        let unknown = vec![Cell::default(); runs.len()];
        for &rank in job.ranks.keys() {
            for cell in graph.index_of(rank).map_or(&unknown, |index| &rows[index]) {
                map.delay.extend(encoded(cell.delay));
                map.wait.extend(encoded(cell.wait));
            }
        }
        Some(map)
    }
}

/// A rank without peers has nobody to be later than.
fn by_step(graph: &Graph, rank: &RankGraph, has_peers: bool) -> Vec<Cell> {
    let mut cells = vec![Cell::default(); graph.steps.len()];
    for node in rank.nodes.iter().filter(|node| node.standing != Standing::Opaque) {
        let Some(step) = graph.place_of(node).step else { continue };
        let cell = &mut cells[step as usize];
        if has_peers && node.standing == Standing::Comparable {
            *cell.delay.get_or_insert(0.0) += graph.excess(node);
        }
        // As in the tables, a polled wait counts as the least that it may have been.
        let error = if node.timing == Timing::Polled { graph.poll_error as f32 } else { 0.0 };
        *cell.wait.get_or_insert(0.0) += (node.wait() - error).max(0.0);
    }
    cells
}

fn largest(cells: impl Iterator<Item = Cell> + Clone) -> Cell {
    Cell {
        delay: cells.clone().filter_map(|cell| cell.delay).reduce(f32::max),
        wait: cells.filter_map(|cell| cell.wait).reduce(f32::max),
    }
}

/// Level 0 is unknown, level 1 is no time, and the others grow by a fixed ratio. web/heat_cells.js reads them.
fn encoded(nanos: Option<f32>) -> [char; 2] {
    let level = nanos.map_or(0, |nanos| 1 + (nanos.max(1.0).log2() * LEVELS_PER_DOUBLING).round() as usize);
    let level = level.min(DIGITS.len() * DIGITS.len() - 1);
    [level / DIGITS.len(), level % DIGITS.len()].map(|digit| char::from(DIGITS[digit]))
}
