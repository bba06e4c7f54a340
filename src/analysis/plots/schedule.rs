//! One step on a few ranks: their work, waits and transfers, a pipeline's passes, and the critical path.

use super::keep_largest;
use super::operation::key_of;
use crate::analysis::figures::micros;
use crate::analysis::stages::{BACKWARD, FORWARD, OPTIMIZER};
use crate::graph::path::{self, PathPart};
use crate::graph::{Graph, Node, RankGraph, Standing, StepSource, Timing};
use crate::model::{Interval, Job, Nanos, Rank, Time};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A plot has no room for more.
const MOST_LANES: usize = 16;
/// A bar takes about 130 bytes. A page has steps until they have so many bars, and one step may have half of them.
const MOST_BARS_IN_PAGE: usize = 4000;
const MOST_STEPS_IN_PAGE: usize = 64;
/// A step that is asked for may have more.
const MOST_ASKED_BARS: usize = 50_000;
/// The lanes of the ranks with findings must leave room for the others.
const MOST_SUSPECTS: usize = 4;

/// Its times count from `start`.
#[derive(Serialize)]
pub struct Schedule {
    step: u64,
    /// Since the start of the input.
    start: f64,
    lanes: Vec<Lane>,
    /// How many of the shortest bars are left out.
    left_out: usize,
    #[serde(skip)]
    pub interval: Interval,
}

#[derive(Serialize)]
struct Lane {
    rank: Rank,
    stage: Option<u64>,
    launches: Vec<Launch>,
    /// A pipeline's passes and the optimizer, if the job has spans for them.
    passes: Vec<Stretch>,
    /// Where the critical path runs through this rank.
    path: Vec<Stretch>,
}

/// A node of the graph: work from `ready` to `start`, a wait until `release`, and a transfer until `end`.
#[derive(Serialize)]
struct Launch {
    /// That of its operation. None for a run of kernels.
    key: Option<String>,
    ready: f64,
    /// The part of the work in which the GPU waited for its host.
    host: f64,
    start: f64,
    release: f64,
    end: f64,
}

#[derive(Serialize)]
struct Stretch {
    #[serde(skip_serializing_if = "str::is_empty")]
    name: &'static str,
    start: f64,
    end: f64,
}

struct Drawing<'a> {
    job: &'a Job,
    graph: &'a Graph,
    path: Vec<PathPart>,
    origin: Time,
}

/// The median step and the slowest of the `judged` ones, and as many further steps as a page has room for.
pub fn most_telling(job: &Job, graph: &Graph, judged: &[usize], suspects: &[Rank]) -> Vec<Schedule> {
    let mut by_time = judged.to_vec();
    by_time.sort_by(|&a, &b| graph.steps[b].measured.total_cmp(&graph.steps[a].measured));
    let median = by_time.get(by_time.len() / 2).copied();
    let mut seen = BTreeSet::new();
    let steps = median.into_iter().chain(by_time).chain(0..graph.steps.len()).filter(|&step| seen.insert(step));

    let drawing = Drawing::new(job, graph);
    let mut schedules = Vec::new();
    let mut bars = 0;
    for schedule in
        steps.take(MOST_STEPS_IN_PAGE).filter_map(|step| drawing.step(step, suspects, MOST_BARS_IN_PAGE / 2))
    {
        bars += schedule.lanes.iter().map(|lane| lane.launches.len() + lane.passes.len()).sum::<usize>();
        if bars > MOST_BARS_IN_PAGE {
            break;
        }
        schedules.push(schedule);
    }
    schedules
}

/// The step with that number, with a lane for each of the `wanted` ranks.
pub fn of_step(job: &Job, graph: &Graph, number: u64, wanted: &[Rank]) -> Option<Schedule> {
    let step = graph.steps.iter().position(|step| step.number == number)?;
    Drawing::new(job, graph).step(step, wanted, MOST_ASKED_BARS)
}

/// The time of the chosen steps since the start of the input, for a job whose steps have no marks to select them by.
pub fn unmarked_time(job: &Job, graph: &Graph, is_chosen: impl Fn(u64) -> bool) -> Option<Interval<Nanos>> {
    if graph.step_source == StepSource::Marks {
        return None;
    }
    let is_in =
        |node: &&Node| graph.place_of(node).step.is_some_and(|step| is_chosen(graph.steps[step as usize].number));
    let time = graph.ranks.iter().flat_map(|rank| &rank.nodes).filter(is_in).map(extent).reduce(Interval::hull)?;
    let origin = job.origin();
    Some(Interval::new(time.start - origin, time.end - origin))
}

/// What came before an opaque node is unknown, and is not drawn as work.
fn extent(node: &Node) -> Interval {
    Interval::new(if node.standing == Standing::Opaque { node.start } else { node.ready().min(node.start) }, node.end)
}

impl<'a> Drawing<'a> {
    fn new(job: &'a Job, graph: &'a Graph) -> Drawing<'a> {
        Drawing { job, graph, path: path::find(graph), origin: job.origin() }
    }

    fn is_in(&self, node: &Node, step: usize) -> bool {
        self.graph.place_of(node).step == Some(step as u32)
    }

    fn step(&self, step: usize, wanted: &[Rank], most_bars: usize) -> Option<Schedule> {
        let path = Vec::from_iter(self.path.iter().filter(|part| self.is_in(self.graph.node(part.node), step)));
        let ranks = self.choose_ranks(&path, wanted, self.room_for_lanes(step, most_bars));
        let nodes = ranks.iter().flat_map(|&rank| &self.graph.ranks[rank].nodes);
        let interval = nodes.filter(|node| self.is_in(node, step)).map(extent).reduce(Interval::hull)?;
        let mut schedule = Schedule {
            step: self.graph.steps[step].number,
            start: micros(interval.start - self.origin),
            lanes: Vec::new(),
            left_out: 0,
            interval,
        };
        let bars_per_lane = most_bars / ranks.len();
        for index in ranks {
            let rank = &self.graph.ranks[index];
            let mut lane = Lane {
                rank: rank.rank,
                stage: self.graph.stages[rank.stage],
                launches: self.launches(rank, step, interval.start),
                passes: self.passes(rank.rank, schedule.step, interval.start),
                path: joined(path.iter().filter(|part| part.node.rank as usize == index), interval.start),
            };
            let length = |stretch: &Stretch| stretch.end - stretch.start;
            // A pass that was left out would look like a bubble.
            if lane.passes.len() > bars_per_lane {
                lane.passes.clear();
            }
            let room = (bars_per_lane - lane.passes.len()).max(1);
            schedule.left_out += keep_largest(&mut lane.launches, room, |launch| launch.end - launch.ready);
            schedule.left_out += keep_largest(&mut lane.path, bars_per_lane, length);
            schedule.lanes.push(lane);
        }
        Some(schedule)
    }

    /// A few whole lanes say more than many that lack their short bars.
    fn room_for_lanes(&self, step: usize, most_bars: usize) -> usize {
        let bars_of = |rank: &RankGraph| {
            let passes = self.passes(rank.rank, self.graph.steps[step].number, self.origin);
            rank.nodes.iter().filter(|node| self.is_in(node, step)).count() + passes.len()
        };
        let bars_per_lane = self.graph.ranks.iter().take(MOST_LANES).map(bars_of).max().unwrap_or(0).max(1);
        (most_bars / bars_per_lane).max(self.graph.stages.len() + MOST_SUSPECTS).min(MOST_LANES)
    }

    /// The wanted ranks, one of each stage, those with the most time on the critical path, and then the first ones.
    /// They are indices into the graph's ranks, in order of stage.
    fn choose_ranks(&self, path: &[&PathPart], wanted: &[Rank], lanes: usize) -> Vec<usize> {
        let ranks = &self.graph.ranks;
        let mut on_path: BTreeMap<usize, f64> = BTreeMap::new();
        for part in path {
            *on_path.entry(part.node.rank as usize).or_default() += part.interval.nanos() as f64;
        }
        let mut by_path = Vec::from_iter(on_path.keys().copied());
        by_path.sort_by_key(|rank| Reverse(on_path[rank] as Nanos));
        let wanted = wanted.iter().filter_map(|&rank| self.graph.index_of(rank)).take(MOST_SUSPECTS);
        let candidates = Vec::from_iter(wanted.clone().chain(by_path).chain(0..ranks.len()));
        let mut stages = BTreeSet::new();
        let one_of_each_stage = candidates.iter().copied().filter(|&rank| stages.insert(ranks[rank].stage));

        let mut seen = BTreeSet::new();
        let in_order = wanted.chain(one_of_each_stage).chain(candidates.iter().copied());
        let mut chosen = Vec::from_iter(in_order.filter(|&rank| seen.insert(rank)).take(lanes));
        chosen.sort_by_key(|&rank| (ranks[rank].stage, rank));
        chosen
    }

    fn launches(&self, rank: &RankGraph, step: usize, zero: Time) -> Vec<Launch> {
        let mut launches = Vec::new();
        for (index, node) in rank.nodes.iter().enumerate().filter(|(_, node)| self.is_in(node, step)) {
            let instance =
                node.is_operation().then(|| &self.job.instances[rank.attendances_of(index)[0].instance as usize]);
            // A queued operation stood behind another, which is no work of the rank's.
            let is_work =
                node.standing != Standing::Queued && (!self.graph.has_kernels || node.timing == Timing::Kernels);
            let ready = if is_work { extent(node).start } else { node.start };
            launches.push(Launch {
                key: instance.map(|instance| key_of(self.job, instance)),
                ready: micros(ready - zero),
                host: micros((node.host as Nanos).min(node.start - ready)),
                start: micros(node.start - zero),
                release: micros((node.start + node.wait() as Nanos).min(node.end) - zero),
                end: micros(node.end - zero),
            });
        }
        launches
    }

    /// With a GPU only spans on streams count, since the host runs ahead.
    fn passes(&self, rank: Rank, step: u64, zero: Time) -> Vec<Stretch> {
        let data = &self.job.ranks[&rank];
        let mut passes = Vec::new();
        for span in data.user_spans.iter().filter(|span| span.step == Some(step) && span.on_stream == data.info.has_gpu)
        {
            if self.graph.step_source == StepSource::Marks && [FORWARD, BACKWARD, OPTIMIZER].contains(&span.name) {
                passes.push(Stretch::new(span.name, span.interval, zero));
            }
        }
        passes
    }
}

impl Stretch {
    fn new(name: &'static str, interval: Interval, zero: Time) -> Stretch {
        Stretch { name, start: micros(interval.start - zero), end: micros(interval.end - zero) }
    }
}

/// Joins the parts that follow each other directly.
fn joined<'a>(parts: impl Iterator<Item = &'a &'a PathPart>, zero: Time) -> Vec<Stretch> {
    /// A part's ends come from durations with seven digits.
    const ROUNDING: Nanos = 1000;
    let mut intervals: Vec<Interval> = Vec::new();
    for part in parts {
        match intervals.last_mut() {
            Some(last) if part.interval.start <= last.end + ROUNDING => *last = last.hull(part.interval),
            _ => intervals.push(part.interval),
        }
    }
    intervals.into_iter().map(|interval| Stretch::new("", interval, zero)).collect()
}
