//! Chooses the steps that a job is judged by. Start-up and checkpoints are nobody's fault, so their steps are left out.

use super::excess::Excess;
use super::period::{Period, median};
use super::spread::latest_in;
use crate::analysis::rules::Rules;
use crate::graph::Graph;
use crate::model::{Interval, Job, Nanos, Rank};

/// A step is left out if a span with one of these in its name takes a good part of it.
const PAUSE_WORDS: [&str; 4] = ["checkpoint", "save", "evaluat", "validat"];

/// A rare, long step that was left out, and that one rank held up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LongStep {
    pub number: u64,
    pub rank: Rank,
    pub delay: Nanos,
}

pub struct Chosen<'a> {
    pub period: Period<'a>,
    pub excess: Excess,
    /// The worst of the steps that were left out although nothing in the input calls them a checkpoint, if they cost much.
    pub unexplained: Option<LongStep>,
}

/// `candidates` are indices into the graph's steps.
pub fn choose<'a>(
    job: &Job,
    graph: &'a Graph,
    unchanged: &'a [f64],
    candidates: Vec<usize>,
    rules: &Rules,
) -> Chosen<'a> {
    let all = Period::new(graph, unchanged, candidates);
    let excess = Excess::new(&all);
    let ranks = Vec::from_iter(0..graph.ranks.len());
    let durations = Vec::from_iter(all.steps.iter().map(|&step| graph.steps[step].measured));
    let usual = median(durations.iter().copied());

    let mut steps = all.steps.clone();
    let mut unexplained = Vec::new();
    for Long { position, is_rare } in long_steps(&durations, usual, rules).into_iter().rev() {
        let Some(latest) = latest_in(&excess, &ranks, position) else { continue };
        let rank = &graph.ranks[latest.rank];
        let extra = durations[position] - usual;
        let is_named = has_pause_span(job, &all, latest.rank, position, extra);
        // One rank of each stage writes a checkpoint, or many do. Any other rank that stalls alone is at fault.
        let also_late = ranks.iter().filter(|&&other| f64::from(excess.by_rank[other][position]) > latest.excess / 2.0);
        let is_one_rank = latest.excess > extra / 2.0 && also_late.count() == 1;
        let is_stall = is_one_rank && excess.stages[rank.stage][0] != latest.rank;
        if is_named || is_rare && !is_stall {
            steps.remove(position);
        }
        if !is_named && is_rare && !is_stall && is_one_rank {
            unexplained.push(LongStep { number: all.number(position), rank: rank.rank, delay: latest.excess as Nanos });
        }
    }
    // A long start-up must not make the delays look small.
    let delay: f64 = unexplained.iter().map(|step| step.delay as f64).sum();
    let cost = delay / (usual * durations.len() as f64 + delay);
    let unexplained = unexplained.into_iter().max_by_key(|step| step.delay).filter(|_| cost > rules.costly);
    if steps.len() == all.steps.len() {
        return Chosen { period: all, excess, unexplained };
    }
    let period = Period::new(graph, unchanged, steps);
    Chosen { excess: Excess::new(&period), period, unexplained }
}

/// A step that is much longer than the usual one.
struct Long {
    position: usize,
    /// Few other steps are about as long.
    is_rare: bool,
}

/// Those in a run of steps that are about as long are left out.
fn long_steps(durations: &[f64], usual: f64, rules: &Rules) -> Vec<Long> {
    let mut sorted = durations.to_vec();
    sorted.sort_by(f64::total_cmp);
    let mut long = Vec::new();
    for (position, &duration) in durations.iter().enumerate().filter(|(_, each)| **each > rules.long_step * usual) {
        let least = (rules.long_step * usual).max(f64::midpoint(usual, duration));
        let is_alike = |other: &&f64| **other > least;
        let before = durations[..position].iter().rev().take(rules.least_steps).take_while(is_alike).count();
        let from_here = durations[position..].iter().take(rules.least_steps).take_while(is_alike).count();
        if before + from_here < rules.least_steps {
            let alike = sorted.len() - sorted.partition_point(|&other| other <= least);
            let are_few = alike < rules.least_steps || (alike as f64) < rules.rare_steps * durations.len() as f64;
            long.push(Long { position, is_rare: are_few && durations.len() >= rules.steps_for_checkpoint });
        }
    }
    long
}

/// Whether a rank spent at least half of a step's extra time in a span that is named like a checkpoint.
fn has_pause_span(job: &Job, period: &Period, rank: usize, position: usize, extra: f64) -> bool {
    let rank = &period.graph.ranks[rank];
    let nodes = rank.nodes.iter().filter(|node| period.position_of(node) == Some(position));
    let Some(step) = nodes.map(|node| Interval::new(node.ready(), node.end)).reduce(Interval::hull) else {
        return false;
    };
    let spans = job.ranks[&rank.rank].user_spans.iter();
    let mut long = spans.filter(|span| span.interval.overlaps(step) && span.interval.nanos() as f64 > extra / 2.0);
    long.any(|span| PAUSE_WORDS.iter().any(|word| span.name.to_lowercase().contains(word)))
}
