//! Compares the work that the ranks of a stage do at each place.

use super::node::{Length, Node, RankGraph, Standing};
use super::places::Place;
use super::steps;
use crate::model::{Job, Nanos, RankData, Step, Time};
use rayon::prelude::*;

/// A rank may have so many operations of its own between two that its peers have too.
const MOST_EXTRA_OPERATIONS: usize = 4;

/// One rank's work at one place.
#[derive(Clone, Copy)]
struct Effort {
    work: Length,
    host: Length,
    /// If its host made the call before the previous operation had ended: the work that the host's own pace allows.
    host_pace: Option<Length>,
    standing: Standing,
}

/// Sets each node's share and standing, and each place's usual work.
pub fn compare(job: &Job, ranks: &mut [RankGraph], places: &mut [Place], poll_error: Nanos) {
    /// Bounds the memory for efforts that are yet to be sorted by place.
    const RANKS_AT_A_TIME: usize = 256;
    let mut efforts: Vec<Efforts> = vec![Efforts::default(); places.len()];
    for some in ranks.chunks_mut(RANKS_AT_A_TIME) {
        let found: Vec<_> = some.par_iter_mut().map(|rank| efforts_of(job, rank, places, poll_error)).collect();
        for (place, effort) in found.into_iter().flatten() {
            efforts[place as usize].add(effort);
        }
    }
    places.par_iter_mut().zip(efforts).for_each(|(place, efforts)| efforts.describe(place, poll_error));
}

/// A rank's work at a place is that of all nodes since its operation at the previous place.
fn efforts_of(job: &Job, rank: &mut RankGraph, places: &[Place], poll_error: Nanos) -> Vec<(u32, Effort)> {
    let data = &job.ranks[&rank.rank];
    let unmarked = unmarked_gaps(&data.steps);
    let mut efforts = Vec::new();
    let mut end = rank.nodes.len();
    while let Some(last) = end.checked_sub(1) {
        let place = rank.nodes[last].place;
        let mut operations = (0..last).rev().filter(|&node| rank.nodes[node].is_operation());
        let is_previous = |&node: &usize| Some(rank.nodes[node].place) == places[place as usize].previous;
        let in_line = operations.clone().take(MOST_EXTRA_OPERATIONS + 1).find(is_previous);
        let previous = in_line.or_else(|| operations.next());
        let first = previous.map_or(0, |previous| previous + 1);
        let host_pace = previous.and_then(|previous| host_pace(job, rank, previous, last, poll_error));

        let nodes = &mut rank.nodes[first..end];
        let standing = standing(nodes, data, &unmarked, in_line.is_some());
        let work = nodes.iter().map(|node| node.work).sum();
        efforts.push((place, Effort { work, host: nodes.iter().map(|node| node.host).sum(), host_pace, standing }));
        let count = nodes.len() as f32;
        for node in nodes {
            node.share = if work > 0.0 { node.work / work } else { 1.0 / count };
            node.place = place;
            if node.standing == Standing::Comparable && standing != Standing::Queued {
                node.standing = standing;
            }
        }
        end = first;
    }
    efforts
}

/// The starts of the steps whose predecessors the input doesn't have, in order.
fn unmarked_gaps(marks: &[Step]) -> Vec<Time> {
    let mut marks = marks.to_vec();
    marks.sort_by_key(|step| step.interval);
    let after_gap = marks.windows(2).filter(|pair| pair[0].number.checked_add(1) != Some(pair[1].number));
    after_gap.map(|pair| pair[1].interval.start).collect()
}

fn standing(nodes: &[Node], data: &RankData, unmarked: &[Time], is_in_line: bool) -> Standing {
    let from = nodes[0].ready();
    let to = nodes[nodes.len() - 1].start;
    let skips_steps = unmarked.get(unmarked.partition_point(|&start| start <= from)).is_some_and(|&start| start <= to);
    let has = |standing| nodes.iter().any(|node| node.standing == standing);
    if has(Standing::Opaque) || skips_steps || !steps::is_covered(data, from, to) {
        Standing::Opaque
    } else if has(Standing::Queued) {
        Standing::Queued
    } else if is_in_line && nodes[nodes.len() - 1].standing == Standing::Comparable {
        Standing::Comparable
    } else {
        Standing::OutOfLine
    }
}

fn host_pace(job: &Job, rank: &RankGraph, previous: usize, node: usize, poll_error: Nanos) -> Option<Length> {
    // A host that waits for the GPU calls right after the true end, which a poll sees later.
    let earliest_end = rank.nodes[previous].end - 2 * poll_error;
    let called = rank.called(node, job).filter(|&called| called < earliest_end)?;
    Some((called - rank.called(previous, job)?) as Length - rank.nodes[previous].transfer)
}

/// All ranks' work at one place.
#[derive(Clone, Default)]
struct Efforts {
    works: Vec<Length>,
    hosts: Vec<Length>,
    host_paces: Vec<Length>,
    out_of_line: Vec<Length>,
    queued: usize,
    /// Some rank's GPU waited for its host during most of its work.
    is_host_bound: bool,
}

impl Efforts {
    fn add(&mut self, effort: Effort) {
        match effort.standing {
            Standing::Comparable => {
                self.works.push(effort.work);
                self.hosts.push(effort.host);
                self.host_paces.extend(effort.host_pace);
                self.is_host_bound |= effort.host_pace.is_none() && 2.0 * effort.host > effort.work;
            }
            Standing::OutOfLine => self.out_of_line.push(effort.work),
            Standing::Queued => self.queued += 1,
            Standing::Opaque => {}
        }
    }

    fn describe(mut self, place: &mut Place, poll_error: Nanos) {
        let count = self.works.len();
        place.peers = count as u32;
        place.is_mostly_queued = self.queued >= count.max(1);
        if count == 0 {
            place.median = nth(&mut self.out_of_line, 2);
            place.usual = place.median;
            place.mean = place.median;
            return;
        }
        place.usual = smoothed(nth(&mut self.works, 4), &self.works, poll_error);
        place.median = smoothed(nth(&mut self.works, 2), &self.works, poll_error);
        place.mean = (self.works.iter().map(|&work| f64::from(work)).sum::<f64>() / count as f64) as Length;
        place.median_host = nth(&mut self.hosts, 2);
        // While a rank waits for a peer its host runs ahead, which hides the host's time. Without the wait it would show.
        if self.is_host_bound && 2 * self.host_paces.len() >= count {
            let slowest = self.works.iter().copied().fold(0.0, Length::max);
            let pace = nth(&mut self.host_paces, 2).min(slowest);
            place.usual = place.usual.max(pace);
            place.median = place.median.max(pace);
            place.mean = place.mean.max(pace);
        }
    }
}

/// The value that about one in `parts` of the values is below: the lower median for 2. It is 0 without values.
pub fn nth(values: &mut [Length], parts: usize) -> Length {
    if values.is_empty() {
        return 0.0;
    }
    let index = ((values.len() + 1) / parts).min((values.len() - 1) / 2);
    *values.select_nth_unstable_by(index, Length::total_cmp).1
}

/// Polled work comes in whole intervals, so its quantiles do too. The mean of the values near one is right on average.
fn smoothed(quantile: Length, works: &[Length], poll_error: Nanos) -> Length {
    /// Two polled durations of the same work differ by up to so many intervals.
    const REACH: Length = 1.5;
    if poll_error == 0 {
        return quantile;
    }
    let near = works.iter().filter(|&&work| (work - quantile).abs() <= REACH * poll_error as Length);
    (near.clone().map(|&work| f64::from(work)).sum::<f64>() / near.count() as f64) as Length
}
