//! Divides the job into steps: by its marks, or else by the sequence of operations that it repeats.

use super::buckets;
use super::node::{RankGraph, Standing, Timing};
use super::periods::period_ends;
use super::places::Place;
use crate::model::{Interval, Job, Nanos, Op, Rank, RankData, Step, Time};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Collectives that are rarer than a step, such as those for logging, move less than this share of the bytes.
const NEGLIGIBLE_SHARE: f64 = 0.01;
/// A job that repeats nothing is cut into so many slices, which stand in for steps.
const SLICES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum StepSource {
    Marks,
    Repeats,
    #[default]
    Slices,
}

#[derive(Clone, Debug, Default)]
pub struct GraphStep {
    pub number: u64,
    /// Its duration on the mean rank, in nanoseconds.
    pub measured: f64,
    /// It holds start-up, warm-up or the start of a profiler, or the input doesn't show when it began.
    pub is_set_up: bool,
    /// Most of its operations have times from the GPU.
    pub is_timed: bool,
}

/// Sets each place's step, and returns the steps. All nodes must still be operations.
pub fn assign(job: &Job, ranks: &[RankGraph], places: &mut [Place]) -> (Vec<GraphStep>, StepSource) {
    if let Some(steps) = from_marks(job, ranks, places) {
        return (steps, StepSource::Marks);
    }
    let Some(reference) = ranks.first() else { return Default::default() };
    let (last_nodes, source) = match repeated_operation(&symbols(job, reference)) {
        Some(occurrences) => {
            (buckets::last_of_each_step(job, ranks, &occurrences).unwrap_or(occurrences), StepSource::Repeats)
        }
        None => (slices(reference.nodes.len()), StepSource::Slices),
    };
    (from_boundaries(job, ranks, places, &last_nodes), source)
}

/// A rank's marks, in order of time.
fn sorted_marks(data: &RankData) -> Vec<Step> {
    let mut marks = data.steps.clone();
    marks.sort_by_key(|step| step.on_host);
    marks
}

fn mark_of(job: &Job, rank: &RankGraph, node: usize, marks: &[Step]) -> Option<u64> {
    let called = rank.called(node, job);
    let time = called.unwrap_or(rank.nodes[node].start);
    let interval = |step: &Step| if called.is_some() { step.on_host } else { step.interval };
    let latest = marks[..marks.partition_point(|step| interval(step).start <= time)].last()?;
    (time <= interval(latest).end).then_some(latest.number)
}

/// None if most places are in no marked step.
fn from_marks(job: &Job, ranks: &[RankGraph], places: &mut [Place]) -> Option<Vec<GraphStep>> {
    let mut numbers: Vec<Option<u64>> = vec![None; places.len()];
    let mut durations: BTreeMap<u64, Vec<Nanos>> = BTreeMap::new();
    for rank in ranks {
        let marks = sorted_marks(&job.ranks[&rank.rank]);
        for mark in &marks {
            durations.entry(mark.number).or_default().push(mark.interval.nanos());
        }
        for (index, node) in rank.nodes.iter().enumerate().filter(|_| !marks.is_empty()) {
            let number = &mut numbers[node.place as usize];
            *number = number.or_else(|| mark_of(job, rank, index, &marks));
        }
    }
    if 2 * numbers.iter().flatten().count() <= places.len() {
        return None;
    }
    let mut used = Vec::from_iter(numbers.iter().flatten().copied());
    used.sort_unstable();
    used.dedup();
    for (place, number) in places.iter_mut().zip(numbers) {
        place.step = number.map(|number| used.partition_point(|&earlier| earlier < number) as u32);
    }
    let step = |&number: &u64| {
        let all = &durations[&number];
        let measured = all.iter().map(|&nanos| nanos as f64).sum::<f64>() / all.len() as f64;
        GraphStep { number, measured, ..GraphStep::default() }
    };
    Some(used.iter().map(step).collect())
}

/// What tells one operation of a step from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Symbol {
    comm: usize,
    op: Op,
    peer: Option<Rank>,
    comm_size: u32,
    bytes: Option<u64>,
}

fn symbols(job: &Job, rank: &RankGraph) -> Vec<Symbol> {
    let mut symbols = Vec::new();
    for node in 0..rank.nodes.len() {
        let entry = rank.entry(node, job);
        let comm_size = if entry.op.is_p2p() { 0 } else { job.comm(entry.series.comm).size.unwrap_or(0) };
        symbols.push(Symbol {
            comm: entry.series.comm.0,
            op: entry.op,
            peer: entry.peer,
            comm_size,
            bytes: entry.bytes,
        });
    }
    symbols
}

/// Where the operation occurs that ends each step. Sizes tell operations apart, unless they change from step to step.
fn repeated_operation(symbols: &[Symbol]) -> Option<Vec<usize>> {
    let weights = Vec::from_iter(symbols.iter().map(|symbol| symbol.bytes.unwrap_or(0) as f64 + 1.0));
    let without_sizes = || Vec::from_iter(symbols.iter().map(|&symbol| Symbol { bytes: None, ..symbol }));
    rarest_rhythm(symbols, &weights).or_else(|| rarest_rhythm(&without_sizes(), &weights))
}

/// Occurrences that follow each other directly, such as a step's buckets or microbatches, and that repeat as a whole.
struct Rhythm {
    /// The last occurrence in each period.
    ends: Vec<usize>,
    weight: f64,
    comm_size: u32,
    is_transfer: bool,
}

fn rarest_rhythm(symbols: &[Symbol], weights: &[f64]) -> Option<Vec<usize>> {
    let mut occurrences: FxHashMap<Symbol, Vec<usize>> = FxHashMap::default();
    for (index, &symbol) in symbols.iter().enumerate() {
        occurrences.entry(symbol).or_default().push(index);
    }
    let mut rhythms = Vec::new();
    for (symbol, all) in occurrences {
        if let Some(ends) = period_ends(&all, symbols.len()) {
            let weight = all.iter().map(|&index| weights[index]).sum();
            rhythms.push(Rhythm { ends, weight, comm_size: symbol.comm_size, is_transfer: symbol.op.is_p2p() });
        }
    }
    rhythms.sort_by_key(|rhythm| (rhythm.ends.len(), rhythm.ends[0]));
    let enough = NEGLIGIBLE_SHARE * weights.iter().sum::<f64>();
    let mut so_far = 0.0;
    let rarest = rhythms.iter().find(|rhythm| {
        so_far += rhythm.weight;
        so_far >= enough || rhythm.is_transfer
    });
    let count = rarest.or(rhythms.first())?.ends.len();
    // A step is best cut where all ranks meet. Start-up or a lost event may add an occurrence or take one away.
    let as_rare = rhythms.into_iter().filter(|rhythm| rhythm.ends.len().abs_diff(count) <= 1);
    as_rare.max_by_key(|rhythm| (rhythm.comm_size, rhythm.ends.last().copied())).map(|rhythm| rhythm.ends)
}

fn slices(nodes: usize) -> Vec<usize> {
    let count = nodes.min(SLICES);
    (1..=count).map(|slice| slice * nodes / count - 1).collect()
}

/// `last_nodes` are the nodes of the first rank that end a step.
fn from_boundaries(job: &Job, ranks: &[RankGraph], places: &mut [Place], last_nodes: &[usize]) -> Vec<GraphStep> {
    let reference = &ranks[0];
    let mut ends = Vec::from_iter(last_nodes.iter().map(|&node| reference.nodes[node].end));
    ends.sort_unstable();
    for place in places.iter_mut() {
        let node = place.example.node as usize;
        let step = if place.example.rank == 0 {
            last_nodes.partition_point(|&last| last < node)
        } else {
            let start = ranks[place.example.rank as usize].nodes[node].start;
            ends.partition_point(|&end| end < start)
        };
        place.step = (step < ends.len()).then_some(step as u32);
    }
    let data = &job.ranks[&reference.rank];
    let mut steps = Vec::new();
    let mut start = reference.nodes[0].start;
    for (number, end) in (0..).zip(ends) {
        let is_set_up = number == 0 || !is_covered(data, start, end);
        steps.push(GraphStep { number, measured: (end - start).max(0) as f64, is_set_up, is_timed: false });
        start = end;
    }
    steps
}

/// Whether the input follows a rank all the way from `start` to `end`. An input that has only windows of kernels doesn't.
pub fn is_covered(data: &RankData, start: Time, end: Time) -> bool {
    let windows = &data.info.traced;
    let is_followed_throughout = data.info.last_alive.is_some() || data.info.exited;
    let skips = |window: &Interval| start < window.start && window.start < end;
    let first = windows.iter().map(|window| window.start).min();
    is_followed_throughout || !windows.iter().any(|window| Some(window.start) != first && skips(window))
}

/// Says of each step whether it is timed, and marks those that hold an operation of the set-up.
pub fn describe(ranks: &[RankGraph], places: &[Place], steps: &mut [GraphStep]) {
    let mut timed_leads = vec![0i64; steps.len()];
    for node in ranks.iter().flat_map(|rank| &rank.nodes) {
        if let Some(step) = places[node.place as usize].step {
            timed_leads[step as usize] += if node.timing == Timing::Calls { -1 } else { 1 };
            steps[step as usize].is_set_up |= node.standing == Standing::Opaque;
        }
    }
    for (step, lead) in steps.iter_mut().zip(timed_leads) {
        step.is_timed = lead >= 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::op;

    /// Each letter is an operation. Capitals are large and span all ranks, and `l` is tiny.
    fn ends(letters: &str) -> Option<Vec<usize>> {
        let symbol = |letter: char| Symbol {
            comm: letter as usize,
            op: op::ALL_REDUCE,
            peer: None,
            comm_size: if letter.is_uppercase() { 8 } else { 2 },
            bytes: Some(if letter == 'l' { 4 } else { 1 << 20 }),
        };
        repeated_operation(&Vec::from_iter(letters.chars().map(symbol)))
    }

    #[test]
    fn a_step_ends_with_its_rarest_operation_and_not_with_each_layer() {
        assert_eq!(ends(&"ttttD".repeat(4)), Some(vec![4, 9, 14, 19]));
    }

    #[test]
    fn a_steps_buckets_are_one_occurrence() {
        assert_eq!(ends(&"ttttDtDtD".repeat(4)), Some(vec![8, 17, 26, 35]));
    }

    #[test]
    fn logging_in_one_step_leaves_the_steps_as_they_are() {
        let step = format!("{}D", "t".repeat(19));
        assert_eq!(ends(&format!("{}l{}", step.repeat(6), step.repeat(6))).map(|ends| ends.len()), Some(12));
    }

    #[test]
    fn a_sequence_that_repeats_nothing_has_no_steps() {
        assert_eq!(ends("abcdefg"), None);
    }
}
