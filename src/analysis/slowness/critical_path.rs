//! The critical path of the judged steps, by kind, rank and name.

use super::period::Period;
use crate::analysis::figures::{micros, percent};
use crate::analysis::table::table;
use crate::graph::path::{self, PathPart, Stretch};
use crate::graph::work_tasks;
use crate::model::{Interval, Job, Nanos, Rank, RankData, UserSpan};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

table! {
    /// The critical path is the chain of work and transfers, across ranks, that determines the step time. Each row is
    /// one part of it, and the longest part comes first.
    #[table(key = "critical_path", title = "The critical path, in the mean step")]
    pub struct PathRow {
        /// `compute`; `host`, when a GPU was waiting for its host; `transfer`; or `waiting`, for an operation in which
        /// some rank is missing from the input. If the input has neither calls nor kernels, time on the host counts as
        /// compute.
        pub kind: &'static str,
        /// The rank that the path runs through.
        pub rank: Rank,
        /// The kernel, span or operation. Work that has no name is named after the operation that follows it.
        pub name: String,
        /// The time that this part takes in the mean step.
        pub time_us: f64,
        /// This part's share of the critical path.
        pub percent: Option<f64>,
        /// Whether any of this part is on the path because of a dependency that was inferred from timestamps, and not
        /// recorded.
        pub inferred: bool,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PathKind {
    Compute,
    Host,
    Transfer,
    Waiting,
}

impl PathKind {
    pub const ALL: [PathKind; 4] = [PathKind::Compute, PathKind::Host, PathKind::Transfer, PathKind::Waiting];

    pub fn name(self) -> &'static str {
        match self {
            PathKind::Compute => "compute",
            PathKind::Host => "host",
            PathKind::Transfer => "transfer",
            PathKind::Waiting => "waiting",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Name<'a> {
    Own(&'a str),
    Before(&'static str),
}

#[derive(Default)]
struct Total {
    nanos: Nanos,
    is_inferred: bool,
}

pub struct CriticalPath<'a> {
    /// In order of time.
    pub parts: Vec<PathPart>,
    totals: FxHashMap<(PathKind, Rank, Name<'a>), Total>,
    steps: usize,
}

impl<'a> CriticalPath<'a> {
    pub fn new(job: &'a Job, period: &Period) -> CriticalPath<'a> {
        let graph = period.graph;
        let mut parts = path::find(graph);
        parts.retain(|part| period.position_of(graph.node(part.node)).is_some());
        let mut path = CriticalPath { parts: Vec::new(), totals: FxHashMap::default(), steps: period.steps.len() };
        let mut names: FxHashMap<Rank, Vec<Named>> = FxHashMap::default();
        for part in &parts {
            let rank = &graph.ranks[part.node.rank as usize];
            let next_operation = (part.node.node as usize..).find(|&node| rank.nodes[node].is_operation());
            let operation = next_operation.map_or("", |node| graph.operation_of(job, rank, node).name());
            let mut add = |kind, name, nanos| path.add((kind, rank.rank, name), nanos, part.is_inferred);
            match part.stretch {
                Stretch::Transfer => add(PathKind::Transfer, Name::Own(operation), part.interval.nanos()),
                Stretch::Waiting => add(PathKind::Waiting, Name::Own(operation), part.interval.nanos()),
                Stretch::Work => {
                    let host = (graph.node(part.node).host as Nanos).clamp(0, part.interval.nanos());
                    let named = names
                        .entry(rank.rank)
                        .or_insert_with(|| named_times(&job.ranks[&rank.rank], graph.has_kernels));
                    // Kernels have idle time all among them. Untraced work is taken to begin with the host's part.
                    let split = if graph.has_kernels { part.interval.start } else { part.interval.start + host };
                    let host_names = overlaps(named, Interval::new(part.interval.start, split));
                    share_out(host, host_names, operation, |name, nanos| add(PathKind::Host, name, nanos));
                    let compute_names = overlaps(named, Interval::new(split, part.interval.end));
                    let compute = part.interval.nanos() - host;
                    share_out(compute, compute_names, operation, |name, nanos| add(PathKind::Compute, name, nanos));
                }
            }
        }
        path.parts = parts;
        path
    }

    fn add(&mut self, key: (PathKind, Rank, Name<'a>), nanos: Nanos, is_inferred: bool) {
        if nanos > 0 {
            let total = self.totals.entry(key).or_default();
            total.nanos = total.nanos.saturating_add(nanos);
            total.is_inferred |= is_inferred;
        }
    }

    pub fn nanos(&self) -> f64 {
        self.totals.values().map(|total| i128::from(total.nanos)).sum::<i128>() as f64
    }

    pub fn share(&self, kind: PathKind) -> f64 {
        let of_kind = self.totals.iter().filter(|(key, _)| key.0 == kind).map(|(_, total)| i128::from(total.nanos));
        of_kind.sum::<i128>() as f64 / self.nanos().max(1.0)
    }

    pub fn rows(&self) -> Vec<PathRow> {
        let whole = self.nanos();
        let mut totals = Vec::from_iter(&self.totals);
        totals.sort_by_key(|&(key, total)| (Reverse(total.nanos), *key));
        let mut rows = Vec::new();
        for (&(kind, rank, name), total) in totals {
            rows.push(PathRow {
                kind: kind.name(),
                rank,
                name: match name {
                    Name::Own(name) => name.to_owned(),
                    Name::Before(operation) => format!("before {operation}"),
                },
                time_us: micros(total.nanos / self.steps.max(1) as Nanos),
                percent: percent(total.nanos as f64, whole),
                inferred: total.is_inferred,
            });
        }
        rows
    }
}

/// Gives each name its time, until `nanos` are used up. The rest is called after the operation.
fn share_out<'a>(
    mut nanos: Nanos,
    names: impl Iterator<Item = (&'a str, Nanos)>,
    operation: &'static str,
    mut add: impl FnMut(Name<'a>, Nanos),
) {
    for (name, own) in names {
        add(Name::Own(name), own.min(nanos));
        nanos -= own.min(nanos);
    }
    add(Name::Before(operation), nanos);
}

struct Named<'a> {
    name: &'a str,
    interval: Interval,
}

fn overlaps<'a>(named: &[Named<'a>], interval: Interval) -> impl Iterator<Item = (&'a str, Nanos)> {
    let first = named.partition_point(|each| each.interval.end <= interval.start);
    let met = named[first..].iter().take_while(move |each| each.interval.start < interval.end);
    met.map(move |each| (each.name, each.interval.end.min(interval.end) - each.interval.start.max(interval.start)))
}

/// What a rank was doing at each time: its kernel, or else its innermost span. They are in order and apart.
fn named_times(data: &RankData, has_kernels: bool) -> Vec<Named<'_>> {
    let mut named: Vec<Named> = Vec::new();
    let mut add = |name, interval: Interval| {
        let start = named.last().map_or(interval.start, |last| last.interval.end.max(interval.start));
        if start < interval.end {
            named.push(Named { name, interval: Interval::new(start, interval.end) });
        }
    };
    if has_kernels {
        for task in work_tasks(data) {
            add(&*task.name, task.interval);
        }
        return named;
    }
    let on_stream = data.user_spans.iter().any(|span| span.on_stream);
    let mut spans = Vec::from_iter(data.user_spans.iter().filter(|span| span.on_stream == on_stream));
    spans.sort_by_key(|span| (span.interval.start, Reverse(span.interval.end)));
    let mut open: Vec<&UserSpan> = Vec::new();
    for span in spans {
        while let Some(ended) = open.pop_if(|outer| outer.interval.end <= span.interval.start) {
            add(ended.name, ended.interval);
        }
        if let Some(outer) = open.last() {
            add(outer.name, Interval::new(outer.interval.start, span.interval.start));
        }
        open.push(span);
    }
    for span in open.into_iter().rev() {
        add(span.name, span.interval);
    }
    named
}
